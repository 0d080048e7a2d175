//! One of a machine's disks as both front ends see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use overlaybd::Disk;
use parking_lot::{RwLock, RwLockWriteGuard};
use rustix::io::Errno;

use crate::cache::{Errand, Mode};
use crate::error::is_lack_of_space;
use crate::owner::Owner;

/// How long a write waits for room on a full host. After that, a sandbox that has ended misleads less than one that hangs.
const SPACE_LIMIT: Duration = Duration::from_secs(60);
const SPACE_POLL: Duration = Duration::from_millis(100);

pub struct Drive {
    /// Shared by writes, and exclusive while a capture puts the next disk in its place.
    disk: RwLock<Arc<Disk>>,
    size: u64,
    read_only: bool,
    owner: Arc<Owner>,
    sync_wanted: AtomicBool,
}

impl Drive {
    pub fn new(disk: Disk, read_only: bool, owner: Arc<Owner>) -> Self {
        Self {
            size: disk.size(),
            disk: RwLock::new(disk.into()),
            read_only,
            owner,
            sync_wanted: AtomicBool::new(false),
        }
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only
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

    pub fn errand(&self) -> Errand {
        self.owner.errand()
    }

    /// Sends for all that it lacks before it waits for any of it.
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<(), Errno> {
        let mut errand = self.errand();
        match self.read_as(buffer, offset, (&mut errand, Mode::Ask)) {
            Err(Errno::AGAIN) => self.read_as(buffer, offset, (&mut errand, Mode::Wait)),
            outcome => outcome,
        }
    }

    /// Fails with `AGAIN` where the mode keeps it from waiting.
    pub fn read_as(&self, buffer: &mut [u8], offset: u64, (errand, mode): (&mut Errand, Mode)) -> Result<(), Errno> {
        if self.owner.is_abandoned() {
            return Err(Errno::IO);
        }
        errand.run(mode, || self.disk().read_at(buffer, offset)).map_err(|error| match mode {
            Mode::Ask | Mode::Local if error.would_block() => Errno::AGAIN,
            _ => self.owner.fail(&error),
        })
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
        self.owner.fault().map_or(Ok(()), |_| Err(Errno::IO))
    }

    /// Syncs if the guest has asked for it, because only a sync tells that the host has failed to write something back.
    pub fn catch_up_on_flushes(&self) {
        let disk = self.disk();
        if self.sync_wanted.swap(false, Ordering::Relaxed)
            && disk.has_unsealed_changes()
            && let Err(error) = disk.flush()
            // The folder of a disk that is done with may be gone.
            && Arc::ptr_eq(&disk, &self.disk())
        {
            self.owner.fail(&error);
        }
    }

    fn change(&self, change: impl Fn(&Disk) -> overlaybd::Result<()>) -> Result<(), Errno> {
        if self.read_only {
            return Err(Errno::ROFS);
        }
        let mut full_since = None;
        while !self.owner.is_abandoned() {
            let Err(error) = change(&self.disk.read()) else { break };
            if !is_lack_of_space(error.errno()) || full_since.get_or_insert_with(Instant::now).elapsed() > SPACE_LIMIT {
                return Err(self.owner.fail(&error));
            }
            std::thread::sleep(SPACE_POLL);
        }
        Ok(())
    }
}
