//! What a store in a file system needs beyond object_store. All calls in this module block.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bytes::Bytes;
use jiff::Timestamp;
use tempfile::NamedTempFile;

use crate::Error;
use crate::objects::{Entry, TEMPORARY};

/// Uploads of pieces leave this much space free, so that records, pins and garbage collections still have space.
const RESERVE_MIB: u64 = 256;

pub struct Folder {
    root: PathBuf,
    identity: OnceLock<Bytes>,
}

#[derive(Default)]
pub struct Contents {
    pub files: Vec<Entry>,
    pub folders: Vec<Entry>,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        let root = std::path::absolute(path)?.join("v1");
        let missing = root.ancestors().take_while(|folder| !folder.exists()).count();
        fs::create_dir_all(&root)?;
        root.ancestors().skip(1).take(missing).try_for_each(sync)?;
        Ok(Self { root: root.canonicalize()?, identity: OnceLock::new() })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn expect_identity(&self, bytes: Bytes) {
        self.identity.get_or_init(|| bytes);
    }

    /// Checks that the store is present. Otherwise an unmounted mount point would look like an empty store and accept
    /// writes.
    pub fn check_present(&self) -> io::Result<()> {
        let present = match self.identity.get() {
            Some(identity) => found(fs::read(self.root.join(crate::IDENTITY)))?.is_some_and(|bytes| *identity == bytes),
            None => self.root.try_exists()?,
        };
        if present { Ok(()) } else { Err(io::Error::other("its folder is gone or was replaced; mount it again")) }
    }

    pub fn check_space(&self) -> io::Result<()> {
        self.check_present()?;
        let space = rustix::fs::statvfs(&self.root)?;
        // Some FUSE file systems report no size at all.
        if space.f_blocks != 0 && space.f_bavail.saturating_mul(space.f_frsize) < RESERVE_MIB << 20 {
            return Err(io::Error::new(ErrorKind::StorageFull, format!("less than {RESERVE_MIB} MiB are free")));
        }
        Ok(())
    }

    /// Lists one level of `folder`. If `steady`, returns `None` unless the folder had the same names before and after.
    pub fn read(&self, folder: &str, steady: bool) -> io::Result<Option<Contents>> {
        let names = self.names(folder)?;
        let mut contents = Contents::default();
        for name in &names {
            let name = format!("{folder}/{name}");
            let Some(metadata) = found(fs::metadata(self.root.join(&name)))? else { continue };
            let modified = Timestamp::try_from(metadata.modified()?).map_err(io::Error::other)?;
            let entry = Entry { name, size: metadata.len(), modified, tag: Some(metadata.ino().to_string()) };
            if metadata.is_dir() { contents.folders.push(entry) } else { contents.files.push(entry) }
        }
        let changed = steady && self.names(folder)? != names;
        self.check_present()?;
        Ok((!changed).then_some(contents))
    }

    fn names(&self, folder: &str) -> io::Result<BTreeSet<String>> {
        let entries = match fs::read_dir(self.root.join(folder)) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => None,
            entries => Some(entries?),
        };
        let mut names = BTreeSet::new();
        for entry in entries.into_iter().flatten() {
            // No object's name starts with a dot, but the temporary files of NFS and of file managers do.
            names.extend(entry?.file_name().into_string().ok().filter(|name| !name.starts_with('.')));
        }
        Ok(names)
    }

    /// Deletes durably, because a record that came back after a power cut could name blobs that were collected.
    pub fn delete(&self, names: &[String]) -> io::Result<()> {
        let mut parents = BTreeSet::new();
        for name in names {
            let path = self.root.join(name);
            if found(fs::remove_file(&path))?.is_some() {
                parents.extend(path.parent().map(Path::to_owned));
            }
        }
        parents.iter().try_for_each(|parent| found(sync(parent)).map(drop))?;
        self.check_present()
    }

    pub fn delete_if_empty(&self, folder: &str) -> io::Result<()> {
        match found(fs::remove_dir(self.root.join(folder))) {
            Err(error) if error.kind() != ErrorKind::DirectoryNotEmpty => Err(error),
            _ => Ok(()),
        }
    }

    /// Makes a piece's name durable, in case its writer died before doing so.
    pub fn sync_name(&self, name: &str) -> io::Result<()> {
        self.root.join(name).ancestors().skip(1).take_while(|folder| folder.starts_with(&self.root)).try_for_each(sync)
    }

    /// Returns a temporary file that shares `source`'s blocks, if the file system supports reflinks and `source` has
    /// `size` bytes.
    pub fn reflink(&self, source: &File, size: u64) -> io::Result<Option<NamedTempFile>> {
        self.check_space()?;
        let folder = self.root.join(TEMPORARY);
        fs::create_dir_all(&folder)?;
        // The file gets the same mode as other objects, for nodes that run as another user.
        let create = |path: &Path| File::create_new(path);
        let clone = tempfile::Builder::new().prefix("reflink-").make_in(folder, create)?;
        let cloned = rustix::fs::ioctl_ficlone(&clone, source).is_ok() && clone.as_file().metadata()?.len() == size;
        Ok(cloned.then_some(clone))
    }

    pub fn publish(&self, file: NamedTempFile, name: &str) -> io::Result<()> {
        let path = self.root.join(name);
        file.as_file().sync_all()?;
        self.check_present()?;
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        file.persist(path)?;
        self.sync_name(name)
    }
}

/// Returns the error for a denied access, if the folder at `location` belongs to another account. NFS compares uids by
/// number.
pub fn other_owner(location: &str) -> Option<Error> {
    let identity = Path::new(location).join("v1").join(crate::IDENTITY);
    let owner = identity.ancestors().find_map(|path| fs::metadata(path).ok())?.uid();
    let own = rustix::process::geteuid().as_raw();
    (owner != own).then(|| Error::OtherOwner { location: location.to_owned(), owner, own })
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
