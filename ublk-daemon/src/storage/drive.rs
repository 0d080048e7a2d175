//! One of a machine's disks as both front ends see it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use overlaybd::{Disk, Mover};
use parking_lot::{RwLock, RwLockWriteGuard};
use rustix::io::Errno;

use crate::error::is_lack_of_space;
use crate::storage::cache::{Errand, Mode};
use crate::storage::fault_domain::Owner;

/// How long a write waits for room on a full host. After that, a sandbox that has ended misleads less than one that hangs.
const SPACE_LIMIT: Duration = Duration::from_secs(60);
const SPACE_POLL: Duration = Duration::from_millis(100);

pub struct Drive {
    /// Shared by writes, and exclusive while a capture puts the next disk in its place.
    disk: OnceLock<RwLock<Arc<Disk>>>,
    size: u64,
    read_only: bool,
    owner: Arc<Owner>,
    sync_wanted: AtomicBool,
    /// Set by the front end that has a cache above it.
    pub was_used: AtomicBool,
}

impl Drive {
    /// Its requests fail until it has a disk, so that nothing can cache what it does not hold.
    pub fn empty(size: u64, read_only: bool, owner: Arc<Owner>) -> Self {
        let (disk, sync_wanted, was_used) = Default::default();
        Self { size, disk, read_only, owner, sync_wanted, was_used }
    }

    pub fn insert(&self, disk: Disk) {
        assert!(self.disk.set(RwLock::new(disk.into())).is_ok(), "a drive gets its first disk once");
    }

    fn inserted(&self) -> &RwLock<Arc<Disk>> {
        self.disk.get().expect("a machine's drives have disks")
    }

    fn require_disk(&self) -> Result<(), Errno> {
        self.disk.get().map(drop).ok_or(Errno::IO)
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn disk(&self) -> Arc<Disk> {
        self.inserted().read().clone()
    }

    /// Keeps writes waiting.
    pub fn hold(&self) -> RwLockWriteGuard<'_, Arc<Disk>> {
        self.inserted().write()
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
        self.require_disk()?;
        errand.run(mode, || self.disk().read_at(buffer, offset)).map_err(|error| match mode {
            Mode::Ask | Mode::Local if error.would_block() => Errno::AGAIN,
            _ => self.owner.fail(&error),
        })
    }

    pub fn write(&self, data: &[u8], offset: u64) -> Result<(), Errno> {
        self.change(|disk| disk.write_at(data, offset))
    }

    /// Tells whether it could: see [`Disk::read_with`].
    pub fn read_with(&self, offset: u64, length: u64, mover: impl Mover) -> Result<bool, Errno> {
        self.require_disk()?;
        self.disk().read_with(offset, length, mover).map_err(|error| self.owner.fail(&error))
    }

    /// On a full host, `mover` is tried again.
    pub fn write_with(
        &self,
        offset: u64,
        length: u64,
        mut mover: impl FnMut(BorrowedFd<'_>, u64) -> io::Result<()>,
    ) -> Result<(), Errno> {
        self.change(|disk| disk.write_with(offset, length, &mut mover))
    }

    /// For a front end that could not pass a request's bytes on.
    pub fn fail(&self, name: String, source: io::Error) -> Errno {
        self.owner.fail(&overlaybd::Error::Io { name, source })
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

    fn change(&self, mut change: impl FnMut(&Disk) -> overlaybd::Result<()>) -> Result<(), Errno> {
        if self.read_only {
            return Err(Errno::ROFS);
        }
        self.require_disk()?;
        let mut full_since = None;
        while !self.owner.is_abandoned() {
            let Err(error) = change(&self.inserted().read()) else { break };
            if !is_lack_of_space(error.errno()) || full_since.get_or_insert_with(Instant::now).elapsed() > SPACE_LIMIT {
                return Err(self.owner.fail(&error));
            }
            std::thread::sleep(SPACE_POLL);
        }
        Ok(())
    }
}
