//! A writable disk over a read-only stack.
//!
//! A *top* is one of the disk's own layers: the writable layer, or an earlier one that has been sealed. The disk's
//! directory holds one sparse data file per top ([`top`]) and one log ([`log`]). A write goes to the sector's
//! position in the newest top ([`allocation`]) and then, if the top did not hold that range yet, appends a record.
//! [`flush`] describes the order of syncs, and [`recover`] describes what a restart trusts.
//!
//! Locks nest in the order of the fields of [`Disk`]. Readers take only the first and the last, and never across I/O,
//! so a read that waits for a remote layer blocks no other request.

mod allocation;
mod extents;
mod flush;
mod log;
mod recover;
mod storage;
#[cfg(test)]
mod tests;
mod top;
mod view;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use self::allocation::Allocation;
use self::flush::Synced;
use self::log::{Content, Log, Record};
use self::storage::{Directory, HostDirectory};
use self::top::{Health, Top};
use self::view::{Location, View, Writable};
use crate::error::Named;
use crate::lsmt::Mapping;
use crate::{Error, Layer, Result, Stack, Transfer, bounds};

/// A writable disk of whole sectors: a top that takes the writes, any tops sealed earlier, and a lower stack.
///
/// A write or discard that has returned survives the death of the process. After a power cut, whatever was flushed
/// is there, and each other sector holds its flushed value or one written later. As on hardware, requests that
/// overlap in both time and range have no defined order, and a failed one may have changed any of its sectors.
pub struct Disk {
    lower: RwLock<Arc<Stack>>,
    size: u64,
    dir: Box<dyn Directory>,
    health: Arc<Health>,
    rolled_back: bool,
    /// This lock is held throughout a flush. Writers and seals do not wait for it.
    synced: Mutex<Synced>,
    /// Writes and discards share this lock. Replacing the top layer or the log holds it exclusively.
    writers: RwLock<()>,
    /// A change that needs a record holds this lock from choosing its positions until the view reflects the record.
    log: Mutex<Log>,
    view: RwLock<View>,
}

impl Disk {
    /// Starts a disk of `size` bytes, at least the size of `lower`, in an empty directory that it then owns.
    ///
    /// Nothing is synced, so a power cut before the first [`flush`](Self::flush) may leave no disk.
    pub fn create(lower: Arc<Stack>, dir: &Path, size: u64) -> Result<Self> {
        Self::create_in(lower, Box::new(HostDirectory::lock(dir)?), size)
    }

    /// Opens a disk again, however its last user ended. `lower` must have the content it had at creation.
    pub fn open(lower: Arc<Stack>, dir: &Path) -> Result<Self> {
        Self::open_in(lower, Box::new(HostDirectory::lock(dir)?))
    }

    fn create_in(lower: Arc<Stack>, dir: Box<dyn Directory>, size: u64) -> Result<Self> {
        bounds::disk_size(size, lower.size())?;
        if !dir.list().named(dir.name())?.is_empty() {
            return Err(Error::NotEmpty { name: dir.name().to_owned() });
        }
        let health = Health::new(&*dir);
        let mut view = View::new(Writable::new(Allocation::new(size)));
        view.tops.push(Top::create(&*dir, 0, size, &health)?);
        let log = Log::create(&*dir, log::FILE, size, std::iter::empty())?;
        Ok(Self::assemble(lower, dir, health, log, view))
    }

    fn assemble(lower: Arc<Stack>, dir: Box<dyn Directory>, health: Arc<Health>, log: Log, view: View) -> Self {
        Self {
            lower: RwLock::new(lower),
            size: log.disk_size,
            dir,
            health,
            rolled_back: false,
            synced: Mutex::default(),
            writers: RwLock::new(()),
            log: Mutex::new(log),
            view: RwLock::new(view),
        }
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The stack below the disk's own top layers.
    pub fn lower(&self) -> Arc<Stack> {
        Arc::clone(&self.lower.read())
    }

    /// Reads from `lower` from now on. It must have the content of the stack that it replaces.
    pub fn replace_lower(&self, lower: Arc<Stack>) {
        *self.lower.write() = lower;
    }

    /// Whether anything was written or discarded since the last [`snapshot_runtime`](Self::snapshot_runtime).
    pub fn has_unsealed_changes(&self) -> bool {
        self.view.read().writable.contents.len() != 0
    }

    /// Whether [`open`](Self::open) found that unflushed writes and seals may be gone, because the host restarted
    /// or failed to store them. A guest that is still running must not be given such a disk.
    pub fn rolled_back(&self) -> bool {
        self.rolled_back
    }

    /// Every layer that [`snapshot_runtime`](Self::snapshot_runtime) has made of this disk, oldest first, including
    /// those from before it was reopened.
    pub fn sealed_layers(&self) -> Vec<Arc<Layer>> {
        self.view.read().seals.iter().map(|(_, layer)| Arc::clone(layer)).collect()
    }

    /// Fills `buf` from `offset`.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        let mut rest = bounds::sectors(offset, buf.len() as u64, self.size)?;
        while !rest.is_empty() {
            let (place, end) = self.view.read().locate(rest.clone());
            let part = &mut buf[(rest.start - offset) as usize..(end - offset) as usize];
            match place {
                Location::Top(top, position) => top.read(part, position)?,
                Location::Zeros => part.fill(0),
                Location::Lower => self.lower().read_extended(part, rest.start)?,
            }
            rest.start = end;
        }
        // This check comes last, to cover a sync that failed during the read.
        self.health.check()
    }

    /// Stores `data` at `offset`.
    pub fn write_at(&self, data: &[u8], offset: u64) -> Result<()> {
        let range = bounds::sectors(offset, data.len() as u64, self.size)?;
        let part = |piece: &Mapping| &data[(piece.start - offset) as usize..(piece.end - offset) as usize];
        let write = |top: &Top, pieces: &[Mapping]| {
            pieces.iter().try_for_each(|piece| top.write(part(piece), piece.position())).map(|()| true)
        };
        self.change(&range, Content::Data, write).map(drop)
    }

    /// Reads without a buffer, if the range is contiguous in a file that has no checksums. Returns whether it did.
    pub fn read_with(&self, offset: u64, len: u64, transfer: impl Transfer) -> Result<bool> {
        let range = bounds::sectors(offset, len, self.size)?;
        if range.is_empty() {
            return Ok(false);
        }
        let (place, end) = self.view.read().locate(range.clone());
        let is_read = match place {
            Location::Top(top, position) if end == range.end => top.transfer(position, transfer).map(|()| true)?,
            Location::Lower if end == range.end => self.lower().read_with(range, transfer)?,
            _ => false,
        };
        self.health.check().map(|()| is_read)
    }

    /// Stores what `transfer` writes, if the range is contiguous in the top's file. Returns whether it did.
    pub fn write_with(&self, offset: u64, len: u64, transfer: impl Transfer) -> Result<bool> {
        let range = bounds::sectors(offset, len, self.size)?;
        self.change(&range, Content::Data, |top, pieces| match pieces {
            [whole] => top.transfer(whole.position(), transfer).map(|()| true),
            _ => Ok(false),
        })
    }

    /// Makes a range read as zeros, whatever lies below, and gives its space in the top back to the host.
    pub fn discard(&self, offset: u64, len: u64) -> Result<()> {
        let range = bounds::sectors(offset, len, self.size)?;
        let release =
            |top: &Top, pieces: &[Mapping]| pieces.iter().try_for_each(|piece| top.release(piece)).map(|()| true);
        self.change(&range, Content::Zeros, release).map(drop)
    }

    /// Seals the top in place as a layer, puts a fresh top over it and returns the layer.
    ///
    /// The layer holds every write and discard that returned before the call, and each concurrent one wholly or not
    /// at all. No data is copied and nothing is synced: the next [`flush`](Self::flush) covers it. After an error
    /// the disk carries on with the same top. The layer stays readable after the disk and its directory are gone.
    pub fn snapshot_runtime(&self) -> Result<Arc<Layer>> {
        let _no_writers = self.writers.write();
        self.health.check()?;
        let number = self.view.read().tops.len();
        // The files of a failed attempt need no cleaning: without the record they mean nothing, and both the next
        // attempt and recovery overwrite them.
        let fresh = Top::create(&*self.dir, number, self.size, &self.health)?;
        let (seal, layer) = {
            let view = self.view.read();
            view.writable_top().seal(view.writable.mappings())?
        };
        let layer = Arc::new(layer);
        let mut log = self.log.lock();
        self.append(&mut log, &Record::Seal(seal))?;
        let mut view = self.view.write();
        view.seal(seal, Arc::clone(&layer));
        view.tops.push(fresh);
        view.writable = Writable::new(log.first_allocation());
        Ok(layer)
    }

    /// Changes the data file and then the log. In the other order a kill could leave a record without its data.
    ///
    /// `apply` gets the range's pieces in the file. It may decline by returning `false`, which is then the result.
    fn change(
        &self,
        range: &Range<u64>,
        content: Content,
        apply: impl FnOnce(&Top, &[Mapping]) -> Result<bool>,
    ) -> Result<bool> {
        let writer = self.writers.read();
        self.health.check()?;
        if range.is_empty() {
            return Ok(true);
        }
        let needs_record = !self.view.read().writable.contents.covers(range.clone(), content);
        let log = needs_record.then(|| self.log.lock());
        let (top, pieces) = {
            let view = self.view.read();
            let pieces = match content {
                Content::Data => view.writable.allocation.plan(range),
                Content::Zeros => view.writable.allocation.allocated(range).collect(),
            };
            (view.writable_top(), pieces)
        };
        let is_applied = apply(&top, &pieces)?;
        let Some(mut log) = log.filter(|_| is_applied) else { return Ok(is_applied) };
        self.append(&mut log, &Record::Set(range.clone(), content))?;
        let mut view = self.view.write();
        view.writable.set(range, content);
        let is_overgrown = log.is_overgrown(view.record_count());
        drop((view, log, writer));
        if is_overgrown {
            self.shorten_log()?;
        }
        Ok(true)
    }

    fn append(&self, log: &mut Log, record: &Record) -> Result<()> {
        self.health.check()?;
        log.append(record).inspect_err(|_| {
            // The record must be removed. Otherwise a replay would apply it, although the view never did, and overwrite
            // later acknowledged writes.
            if log.drop_tail().is_err() {
                self.mark_failed(log);
            }
        })
    }

    fn mark_failed(&self, log: &mut Log) {
        self.health.mark_lost();
        log.invalidate_epoch();
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk").field("dir", &self.dir.name()).field("size", &self.size).finish_non_exhaustive()
    }
}
