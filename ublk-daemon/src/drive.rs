//! A machine's disk as both front ends see it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use overlaybd::Disk;
use parking_lot::{RwLock, RwLockWriteGuard};
use rustix::io::Errno;

use crate::cgroup::Cgroup;
use crate::error::is_lack_of_space;

/// How long a write waits for room on a full host. After that, a sandbox that has ended misleads less than one that hangs.
const SPACE_LIMIT: Duration = Duration::from_secs(60);
const SPACE_POLL: Duration = Duration::from_millis(100);

pub struct Drive {
    /// Shared by writes, and exclusive while a capture puts the next disk in its place.
    disk: RwLock<Arc<Disk>>,
    size: u64,
    owner: Cgroup,
    fault: OnceLock<String>,
    abandoned: AtomicBool,
    sync_wanted: AtomicBool,
}

impl Drive {
    pub fn new(disk: Disk, owner: Cgroup) -> Self {
        Self {
            size: disk.size(),
            disk: RwLock::new(disk.into()),
            owner,
            fault: OnceLock::new(),
            abandoned: AtomicBool::new(false),
            sync_wanted: AtomicBool::new(false),
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn disk(&self) -> Arc<Disk> {
        self.disk.read().clone()
    }

    /// Keeps writes waiting.
    pub fn hold(&self) -> RwLockWriteGuard<'_, Arc<Disk>> {
        self.disk.write()
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<(), Errno> {
        if self.abandoned.load(Ordering::Relaxed) {
            return Err(Errno::IO);
        }
        self.disk().read_at(buffer, offset).map_err(|error| self.fail(&error))
    }

    pub fn write(&self, data: &[u8], offset: u64) -> Result<(), Errno> {
        self.change(|disk| disk.write_at(data, offset))
    }

    pub fn discard(&self, offset: u64, length: u64) -> Result<(), Errno> {
        self.change(|disk| disk.discard(offset, length))
    }

    /// A write that has returned survives this process, and no running guest survives its host. So a flush has nothing
    /// to wait for, which also keeps a VMM's own flush at a capture from taking as long as the guest has written.
    pub fn flush(&self) -> Result<(), Errno> {
        self.sync_wanted.store(true, Ordering::Relaxed);
        self.fault().map_or(Ok(()), |_| Err(Errno::IO))
    }

    /// Syncs if the guest has asked for it, because only a sync tells that the host has failed to write something back.
    pub fn catch_up_on_flushes(&self) {
        let disk = self.disk();
        if self.sync_wanted.swap(false, Ordering::Relaxed)
            && disk.has_unsealed_changes()
            && let Err(error) = disk.flush()
            // The folder of a disk that is done with may be gone.
            && Arc::ptr_eq(&disk, &self.disk())
            && !self.abandoned.load(Ordering::Relaxed)
        {
            self.fail(&error);
        }
    }

    /// The machine is being destroyed: reads fail and writes are dropped, so that its VMM can exit at once.
    pub fn abandon(&self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }

    /// The first failure of the storage below.
    pub fn fault(&self) -> Option<&String> {
        self.fault.get()
    }

    fn change(&self, change: impl Fn(&Disk) -> overlaybd::Result<()>) -> Result<(), Errno> {
        let mut full_since = None;
        while !self.abandoned.load(Ordering::Relaxed) {
            let Err(error) = change(&self.disk.read()) else { break };
            if !is_lack_of_space(error.errno()) || full_since.get_or_insert_with(Instant::now).elapsed() > SPACE_LIMIT {
                return Err(self.fail(&error));
            }
            std::thread::sleep(SPACE_POLL);
        }
        Ok(())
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
