//! One of a VM's disks as both front ends see it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use overlaybd::{Disk, Transfer};
use parking_lot::{RwLock, RwLockWriteGuard};
use rustix::io::Errno;

use crate::error::is_lack_of_space;
use crate::storage::cache::{OnMiss, ReadContext};
use crate::storage::fault_domain::FaultDomain;
use crate::storage::panics::contain_panic;

/// How long a write waits for room on a full host. After that, a sandbox that has ended misleads less than one that hangs.
const SPACE_LIMIT: Duration = Duration::from_secs(60);
const SPACE_POLL: Duration = Duration::from_millis(100);

pub struct Drive {
    /// Writes share this lock. A capture holds it exclusively while it swaps in the next disk.
    disk: OnceLock<RwLock<Arc<Disk>>>,
    size: u64,
    read_only: bool,
    domain: Arc<FaultDomain>,
    sync_wanted: AtomicBool,
    /// The ublk front end sets this, so that the page cache above a used device is dropped.
    pub was_used: AtomicBool,
}

impl Drive {
    /// Creates a drive without a disk. Its requests fail until it has one, so that nothing can cache wrong data.
    pub fn empty(size: u64, read_only: bool, domain: Arc<FaultDomain>) -> Self {
        let (disk, sync_wanted, was_used) = Default::default();
        Self { size, disk, read_only, domain, sync_wanted, was_used }
    }

    pub fn insert(&self, disk: Disk) {
        assert!(self.disk.set(RwLock::new(disk.into())).is_ok(), "a drive gets its first disk once");
    }

    fn inserted(&self) -> &RwLock<Arc<Disk>> {
        self.disk.get().expect("a VM's drives have disks")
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

    /// Blocks writes until the guard is dropped.
    pub fn hold(&self) -> RwLockWriteGuard<'_, Arc<Disk>> {
        self.inserted().write()
    }

    pub fn read_context(&self) -> ReadContext {
        self.domain.read_context()
    }

    /// Reads from the disk. It requests all missing chunks before it waits for any of them.
    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<(), Errno> {
        let mut read_context = self.read_context();
        match self.read_as(buffer, offset, (&mut read_context, OnMiss::Fetch)) {
            Err(Errno::AGAIN) => self.read_as(buffer, offset, (&mut read_context, OnMiss::Wait)),
            outcome => outcome,
        }
    }

    /// Fails with `AGAIN` if a chunk is missing and `on_miss` forbids waiting.
    pub fn read_as(
        &self,
        buffer: &mut [u8],
        offset: u64,
        (read_context, on_miss): (&mut ReadContext, OnMiss),
    ) -> Result<(), Errno> {
        if self.domain.is_abandoned() {
            return Err(Errno::IO);
        }
        self.require_disk()?;
        read_context.run(on_miss, || contain_panic(|| self.disk().read_at(buffer, offset))).map_err(|error| {
            match on_miss {
                OnMiss::Fetch | OnMiss::Fail if error.would_block() => Errno::AGAIN,
                _ => self.domain.fail(&error),
            }
        })
    }

    pub fn write(&self, data: &[u8], offset: u64) -> Result<(), Errno> {
        self.change(|disk| disk.write_at(data, offset))
    }

    /// Reads without a copy, and returns whether that was possible. See [`Disk::read_with`].
    pub fn read_with(&self, offset: u64, length: u64, transfer: impl Transfer) -> Result<bool, Errno> {
        self.require_disk()?;
        contain_panic(|| self.disk().read_with(offset, length, transfer)).map_err(|error| self.domain.fail(&error))
    }

    /// Writes without a copy, and returns whether that was possible. If the host's disk is full, `transfer` is called
    /// again later.
    pub fn write_with(
        &self,
        offset: u64,
        length: u64,
        mut transfer: impl FnMut(BorrowedFd<'_>, u64) -> io::Result<()>,
    ) -> Result<bool, Errno> {
        self.change(|disk| disk.write_with(offset, length, &mut transfer))
    }

    /// Ends the VM because a front end could not transfer a request's bytes.
    pub fn fail(&self, name: String, source: io::Error) -> Errno {
        self.domain.fail(&overlaybd::Error::Io { name, source })
    }

    pub fn discard(&self, offset: u64, length: u64) -> Result<(), Errno> {
        self.change(|disk| disk.discard(offset, length))
    }

    /// A write that has returned survives this process, and no running guest survives its host. So a flush has nothing
    /// to wait for, which also keeps a VMM's own flush at a capture from taking as long as the guest has written.
    pub fn flush(&self) -> Result<(), Errno> {
        self.sync_wanted.store(true, Ordering::Relaxed);
        self.domain.fault().map_or(Ok(()), |_| Err(Errno::IO))
    }

    /// Syncs if the guest has asked for it, because only a sync tells that the host has failed to write something back.
    pub fn sync_if_flushed(&self) {
        let disk = self.disk();
        if self.sync_wanted.swap(false, Ordering::Relaxed)
            && disk.has_unsealed_changes()
            && let Err(error) = disk.flush()
            // A disk that a capture has replaced may have lost its folder, which is no fault.
            && Arc::ptr_eq(&disk, &self.disk())
        {
            self.domain.fail(&error);
        }
    }

    /// Drops the change if the VM is being destroyed.
    fn change<T: Default>(&self, mut change: impl FnMut(&Disk) -> overlaybd::Result<T>) -> Result<T, Errno> {
        if self.read_only {
            return Err(Errno::ROFS);
        }
        self.require_disk()?;
        let mut full_since = None;
        while !self.domain.is_abandoned() {
            let error = match contain_panic(|| change(&self.inserted().read())) {
                Ok(outcome) => return Ok(outcome),
                Err(error) => error,
            };
            if !is_lack_of_space(error.errno()) || full_since.get_or_insert_with(Instant::now).elapsed() > SPACE_LIMIT {
                return Err(self.domain.fail(&error));
            }
            std::thread::sleep(SPACE_POLL);
        }
        Ok(T::default())
    }
}
