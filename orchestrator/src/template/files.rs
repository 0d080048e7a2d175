//! What clients upload for their builds: the tars of COPY steps, and image archives.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::error::{Error, Result};
use crate::team::Team;

const MAX_BYTES: u64 = 64 << 30;
const KEPT_FOR: Duration = Duration::from_secs(86_400);

/// A folder of files, each named by a hash that its client chose, and by its team.
pub struct Files(PathBuf);

impl Files {
    pub(crate) fn open(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder).map_err(|source| Error::Folder { path: folder.clone(), source })?;
        Ok(Self(folder))
    }

    /// One that is there stays for another day.
    pub fn has(&self, team: &Team, hash: &str) -> Result<bool> {
        Ok(File::open(self.path(team, hash)?).and_then(|file| file.set_modified(SystemTime::now())).is_ok())
    }

    /// It appears whole or not at all.
    pub async fn save(&self, team: &Team, hash: &str, content: impl AsyncRead + Unpin) -> Result<()> {
        let path = self.path(team, hash)?;
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::StorageFull => {
                Error::DiskFull("the disk that holds uploads is full; free some of it".to_owned())
            }
            _ => Error::io("save an upload")(error),
        };
        let (file, partial) = tempfile::NamedTempFile::new_in(&self.0).map_err(failed)?.into_parts();
        let mut file = tokio::fs::File::from_std(file);
        let mut content = tokio::io::BufReader::with_capacity(1 << 20, content.take(MAX_BYTES + 1));
        if tokio::io::copy_buf(&mut content, &mut file).await.map_err(failed)? > MAX_BYTES {
            return Err(Error::Invalid { what: "an upload", rule: "at most 64 GiB" });
        }
        file.sync_all().await.map_err(failed)?;
        partial.persist(path).map_err(|error| failed(error.error))
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0
    }

    fn path(&self, team: &Team, hash: &str) -> Result<PathBuf> {
        if hash.len() != 64 || !hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::Invalid { what: "the hash of an upload", rule: "64 hex digits" });
        }
        Ok(self.0.join(team.scope_hash(hash)))
    }

    pub(crate) fn delete_old(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > KEPT_FOR) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}
