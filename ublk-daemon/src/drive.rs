//! A machine's disk as both front ends see it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use overlaybd::Disk;
use rustix::io::Errno;

use crate::cgroup::Cgroup;

pub struct Drive {
    pub disk: Disk,
    owner: Cgroup,
    fault: OnceLock<String>,
    abandoned: AtomicBool,
}

impl Drive {
    pub fn new(disk: Disk, owner: Cgroup) -> Self {
        Self { disk, owner, fault: OnceLock::new(), abandoned: AtomicBool::new(false) }
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<(), Errno> {
        if self.abandoned.load(Ordering::Relaxed) {
            return Err(Errno::IO);
        }
        self.disk.read_at(buffer, offset).map_err(|error| self.fail(&error))
    }

    pub fn write(&self, data: &[u8], offset: u64) -> Result<(), Errno> {
        self.change(|disk| disk.write_at(data, offset))
    }

    pub fn discard(&self, offset: u64, length: u64) -> Result<(), Errno> {
        self.change(|disk| disk.discard(offset, length))
    }

    pub fn flush(&self) -> Result<(), Errno> {
        self.change(Disk::flush)
    }

    /// The machine is being destroyed: reads fail and writes are dropped, so that its VMM can exit at once.
    pub fn abandon(&self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }

    /// The first failure of the storage below.
    pub fn fault(&self) -> Option<&String> {
        self.fault.get()
    }

    fn change(&self, change: impl FnOnce(&Disk) -> overlaybd::Result<()>) -> Result<(), Errno> {
        if self.abandoned.load(Ordering::Relaxed) {
            return Ok(());
        }
        change(&self.disk).map_err(|error| self.fail(&error))
    }

    /// A guest that saw the host's I/O error would turn it into a failed test, and so into a wrong reward. The VMM is
    /// killed before it gets the answer, and the client sees a sandbox that ended, with the cause.
    fn fail(&self, error: &overlaybd::Error) -> Errno {
        let errno = Errno::from_raw_os_error(error.errno());
        if errno == Errno::INVAL {
            // Only the request was bad.
            return errno;
        }
        let first = self.fault.set(error.to_string()).is_ok();
        if let Err(error) = self.owner.kill() {
            tracing::error!("{error}");
        }
        if first {
            tracing::error!("ended {}: {error}", self.owner.path().display());
        }
        errno
    }
}
