//! The tar that a build uploads, and the hash by which the node knows whether it already has that tar.

use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::path::PathBuf;

use aenv_cli::error::{Error, Result};
use aenv_dockerfile::context::{self, Files};
use sha2::{Digest, Sha256};

const BUFFER_BYTES: usize = 256 << 10;

pub enum Upload {
    Files(Files),
    /// A tar that is sent as it is, compressed or not.
    Archive(PathBuf),
}

fn hash_of(mut file: &File) -> io::Result<String> {
    let mut hash = Sha256::new();
    file.rewind()?;
    io::copy(&mut file, &mut hash)?;
    file.rewind().map(|()| hex::encode(hash.finalize()))
}

impl Upload {
    pub fn hash(&self) -> Result<String> {
        let Self::Files(files) = self else { return Ok(hash_of(&self.pack()?)?) };
        let mut hash = Sha256::new();
        files.write(&mut hash)?;
        Ok(hex::encode(hash.finalize()))
    }

    /// Returns a file that has this hash. It fails if the files have changed since they were hashed.
    pub fn pack_as(&self, hash: &str) -> Result<File> {
        let file = self.pack()?;
        if matches!(self, Self::Files(_)) && hash_of(&file)? != hash {
            return Err(context::Error::Changed.into());
        }
        Ok(file)
    }

    fn pack(&self) -> Result<File> {
        let local = |action, path| move |source| Error::Local { action, path, source };
        match self {
            Self::Archive(path) => File::open(path).map_err(local("read", path.clone())),
            Self::Files(files) => {
                let file = tempfile::tempfile().map_err(local("pack the files in", std::env::temp_dir()))?;
                files.write(BufWriter::with_capacity(BUFFER_BYTES, &file))?;
                Ok(file)
            }
        }
    }
}
