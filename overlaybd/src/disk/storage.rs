//! Everything that a disk asks of the host, behind traits so that tests can crash it between any two calls.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
use rustix::io::Errno;

use crate::error::Named;
use crate::fields::put;
use crate::{Error, Result};

const BOOT_ID_PATH: &str = "/proc/sys/kernel/random/boot_id";

/// Identifies one lifetime of the page cache. While it is unchanged, all unsynced writes are intact and in order.
pub(super) type Epoch = [u8; 24];

pub(super) trait Directory: Send + Sync {
    /// How errors refer to the directory.
    fn name(&self) -> &str;
    fn epoch(&self) -> Epoch;
    fn list(&self) -> io::Result<Vec<String>>;
    /// Creates a file, or empties the one that has this name.
    fn create(&self, file: &str) -> io::Result<Arc<dyn StoredFile>>;
    fn open(&self, file: &str) -> io::Result<Arc<dyn StoredFile>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, file: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Makes the directory's own name durable.
    fn sync_parent(&self) -> io::Result<()>;

    /// How errors refer to a file in the directory.
    fn name_of(&self, file: &str) -> String {
        format!("{}/{file}", self.name())
    }
}

pub(super) trait StoredFile: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    fn read(&self, buf: &mut [u8], offset: u64) -> io::Result<()>;
    fn write(&self, data: &[u8], offset: u64) -> io::Result<()>;
    fn resize(&self, size: u64) -> io::Result<()>;
    /// Gives the space back, after which the range reads as zeros, or does nothing where the host cannot.
    fn release(&self, offset: u64, len: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Forgets cached pages that the kernel counts as written. After a failed sync, some of them are not.
    fn drop_cache(&self) -> io::Result<()>;

    fn descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A real directory, locked against other disks for as long as this lives.
pub(super) struct HostDirectory {
    path: PathBuf,
    name: String,
    handle: File,
    epoch: Epoch,
}

impl HostDirectory {
    pub fn lock(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let handle = File::open(path).named(&name)?;
        let mut epoch = Epoch::default();
        put(&mut epoch, 0, boot_id().named(BOOT_ID_PATH)?.to_le_bytes());
        // The epoch includes the device, because an unsynced image of the file system that is mounted elsewhere has
        // lost writes just as after a power cut.
        put(&mut epoch, 16, handle.metadata().named(&name)?.dev().to_le_bytes());
        match handle.try_lock() {
            Ok(()) => Ok(Self { path: path.to_owned(), name, handle, epoch }),
            Err(fs::TryLockError::WouldBlock) => Err(Error::InUse { name }),
            Err(fs::TryLockError::Error(source)) => Err(Error::Io { name, source }),
        }
    }

    fn open_with(&self, file: &str, create: bool) -> io::Result<Arc<dyn StoredFile>> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(create).truncate(create).mode(0o600);
        Ok(Arc::new(options.open(self.path.join(file))?))
    }
}

impl Drop for HostDirectory {
    fn drop(&mut self) {
        // Closing is not enough: a child between fork and exec shares the descriptor, and with it the lock.
        let _ = self.handle.unlock();
    }
}

fn boot_id() -> io::Result<u128> {
    static BOOT_ID: OnceLock<u128> = OnceLock::new();
    if let Some(&id) = BOOT_ID.get() {
        return Ok(id);
    }
    let digits = fs::read_to_string(BOOT_ID_PATH)?.trim().replace('-', "");
    let id = u128::from_str_radix(&digits, 16).map_err(io::Error::other)?;
    Ok(*BOOT_ID.get_or_init(|| id))
}

impl Directory for HostDirectory {
    fn name(&self) -> &str {
        &self.name
    }

    fn epoch(&self) -> Epoch {
        self.epoch
    }

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn create(&self, file: &str) -> io::Result<Arc<dyn StoredFile>> {
        self.open_with(file, true)
    }

    fn open(&self, file: &str) -> io::Result<Arc<dyn StoredFile>> {
        self.open_with(file, false)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, file: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(file))
    }

    fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    fn sync_parent(&self) -> io::Result<()> {
        File::open(self.path.join(".."))?.sync_all()
    }
}

impl StoredFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buf, offset)
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(data, offset)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn release(&self, offset: u64, len: u64) -> io::Result<()> {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match rustix::io::retry_on_intr(|| fallocate(self, mode, offset, len)) {
            Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn drop_cache(&self) -> io::Result<()> {
        Ok(fadvise(self, 0, None, Advice::DontNeed)?)
    }

    fn descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.as_fd())
    }
}
