//! Turns a VM's changes into layers.
//!
//! The record takes the new layers of all disks in one step, and that of the memory in another. Only then is the source
//! of those changes discarded: the old top layers, Firecracker's file of pages, or the hashes of QEMU's pages. Wherever
//! a capture fails or the daemon dies, the next capture therefore takes all that is missing.

use std::fs;
use std::io::Read;
use std::sync::Arc;

use aenv_proto::daemon::jail::{MEMORY, SAVED_PAGES, SAVED_STATE};
use aenv_proto::daemon::{Blob, Blobs, Captured, PreparedCapture, Vmm};
use overlaybd::{Disk, Stack};
use parking_lot::RwLockWriteGuard;

use super::context::VmContext;
use super::instance::Vm;
use super::record::{MAX_LAYERS, Record};
use crate::error::{Context, Error, Result, unless_absent};
use crate::frontend::page_cache::WriteOut;
use crate::frontend::ublk::Device;
use crate::helper::Job;
use crate::ids::BlobId;
use crate::isolation::jail::{MAX_STATE_BYTES, tmpfs};
use crate::platform::Platform;
use crate::storage::drive::Drive;
use crate::storage::memory::{self, Mapped, PageHashes, Pages};
use crate::storage::store::Staged;

/// What one disk has sealed, and the disk that is to follow it.
struct Sealed<'a> {
    number: usize,
    layers: Vec<Staged<'a>>,
    next: Disk,
}

/// Returns how many bytes captures may take. Each ends up on the disk, and Firecracker's pass through the jails' tmpfs.
pub fn capture_space(context: &VmContext, vmm: Vmm) -> Result<u64> {
    let disk = context.store.spare_bytes()?;
    Ok(if vmm == Vmm::Firecracker { disk.min(tmpfs::spare_bytes()) } else { disk })
}

impl Vm {
    pub fn prepare_capture(&self, context: &VmContext, vmm: Vmm) -> Result<PreparedCapture> {
        // Firecracker must not add to its file of pages while a capture whose caller has gone is still reading it.
        drop(self.capture_lock.lock());
        let record = self.record();
        // A guest with a missing layer may still run well, but it could not be resumed after a pause.
        record.stacks().flatten().try_for_each(|layer| context.store.require(layer))?;
        let depth = record.stacks().map(<[_]>::len).fold(0, usize::max);
        if depth >= MAX_LAYERS {
            return Err(Error::TooDeep(self.id.clone(), depth));
        }
        // A VMM cannot stop while one of its writes waits for room.
        context.store.require_space(0)?;
        if vmm != Vmm::Firecracker {
            return Ok(PreparedCapture::default());
        }
        aenv_host::small_tmpfs_pages()?;
        // Firecracker gives a vCPU 30 seconds to stop, and one that waits for a page cannot.
        self.memory.iter().for_each(|image| image.await_waiting_reads(&self.domain));
        let space_for_pages = Some(tmpfs::resize(&context.folders.vms())?);
        Ok(PreparedCapture { space_for_pages, has_saved_pages: self.jail.has_saved(SAVED_PAGES) })
    }

    pub fn discard_saved_pages(&self) -> Result<()> {
        let _capture_lock = self.capture_lock.lock();
        self.jail.remove_saved(SAVED_PAGES)
    }

    pub fn capture(&self, context: &VmContext, platform: &Platform, with_memory: bool) -> Result<Captured> {
        let mut hashes = self.capture_lock.lock();
        if !self.jail.folder.exists() {
            return Err(Error::VmmExited(self.id.clone()));
        }
        // Firecracker writes through the page cache, which it syncs when it saves. It only logs a sync that fails, but
        // a write fails only together with the whole VM.
        let writable = |(device, drive): (&Device, &Arc<Drive>)| (!drive.is_read_only()).then(|| device.path());
        let devices: Vec<_> = self.devices.lock().iter().zip(&self.drives).filter_map(writable).collect();
        for path in devices.into_iter().filter(|_| platform.vmm == Vmm::Firecracker && !with_memory) {
            WriteOut { path }.run()?;
        }
        if let Some(fault) = self.fault() {
            return Err(Error::Fault(fault));
        }
        let mut added_bytes = self.seal_disks(context)?;
        if with_memory {
            added_bytes += self.take_memory(context, platform.vmm, &mut hashes)?;
        }
        let record = self.record();
        let (disk_layers, memory_layers) =
            (BlobId::texts(&record.disks[0].layers), BlobId::texts(&record.memory_layers));
        let drive_layers = record.disks[1..].iter().map(|disk| Blobs { ids: BlobId::texts(&disk.layers) }).collect();
        Ok(Captured { disk_layers, memory_layers, added_bytes, drive_layers, fingerprint: record.fingerprint.clone() })
    }

    /// Replaces the layers `run` by `merged`, in whichever stack has them.
    pub fn substitute(&self, context: &VmContext, run: &[BlobId], merged: &BlobId) -> Result<()> {
        let _capture_lock = self.capture_lock.lock();
        self.update(|record| {
            for stack in record.disks.iter_mut().map(|disk| &mut disk.layers).chain([&mut record.memory_layers]) {
                if let Some(first) = stack.windows(run.len()).position(|window| window == run) {
                    stack.splice(first..first + run.len(), [merged.clone()]);
                }
            }
        })?;
        self.domain.with_blocking_reads(|| self.reopen_disk_layers(context))
    }

    /// Reopens the disks' layers, so that files which the store has replaced are closed. The caller holds
    /// `capture_lock`.
    pub fn reopen_disk_layers(&self, context: &VmContext) -> Result<()> {
        for (drive, disk) in self.drives.iter().zip(&self.record().disks) {
            drive.disk().replace_lower(context.store.traced_stack(&disk.layers, self.trace.as_ref())?);
        }
        Ok(())
    }

    fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = Record::clone(&self.record());
        change(&mut record);
        record.save(&self.jail.folder)?;
        *self.record.lock() = record.into();
        Ok(())
    }

    /// A sealed top layer moves to the store as it is, and the guest continues with a new disk over it. A disk
    /// therefore keeps no layer open that compaction has removed.
    fn seal_disks(&self, context: &VmContext) -> Result<u64> {
        let (mut held, before): (Vec<_>, _) = (self.drives.iter().map(|drive| drive.hold()).collect(), self.record());
        let seal = |(number, disk): (usize, &RwLockWriteGuard<Arc<Disk>>)| self.seal(context, number, disk).transpose();
        let sealed = held.iter().enumerate().filter_map(seal).collect::<Result<Vec<_>>>()?;
        if sealed.is_empty() {
            return Ok(0);
        }
        self.update(|record| {
            for Sealed { number, layers, .. } in &sealed {
                record.disks[*number].top += 1;
                record.disks[*number].layers.extend(layers.iter().map(|layer| layer.id().clone()));
            }
        })?;
        let (mut bytes, mut obsolete) = (0, Vec::new());
        for Sealed { number, layers, next } in sealed {
            *held[number] = Arc::new(next);
            bytes += layers.iter().map(Staged::bytes).sum::<u64>();
            layers.into_iter().for_each(|layer| drop(layer.keep()));
            obsolete.push(context.folders.top(&self.id, number, before.disks[number].top));
        }
        drop(held);
        // If this fails, the folder goes with the VM.
        obsolete.into_iter().for_each(|folder| _ = fs::remove_dir_all(folder));
        Ok(bytes)
    }

    fn seal<'a>(&self, context: &'a VmContext, number: usize, disk: &Disk) -> Result<Option<Sealed<'a>>> {
        if disk.has_unsealed_changes() {
            disk.snapshot_runtime()?;
        }
        // There is more than one sealed layer after a failed capture.
        let sealed = disk.sealed_layers();
        if sealed.is_empty() {
            return Ok(None);
        }
        let layers = sealed.iter().map(|layer| context.store.stage_top(layer)).collect::<Result<_>>()?;
        let lower = Stack::new([disk.lower().layers(), &sealed].concat())?;
        let folder = context.folders.top(&self.id, number, self.record().disks[number].top + 1);
        let made = unless_absent(fs::remove_dir_all(&folder)).and_then(|()| fs::create_dir(&folder));
        made.context(|| format!("create {}", folder.display()))?;
        Ok(Some(Sealed { number, layers, next: Disk::create(lower.into(), &folder, disk.size())? }))
    }

    pub fn collect_state(&self, context: &VmContext) -> Result<Blob> {
        let mut state = Vec::new();
        let saved = self.jail.open_saved(SAVED_STATE)?;
        saved.take(MAX_STATE_BYTES + 1).read_to_end(&mut state).context(|| "read the saved device state")?;
        // This state must never be paired with the memory of a later instant.
        self.jail.remove_saved(SAVED_STATE)?;
        if !(1..=MAX_STATE_BYTES).contains(&(state.len() as u64)) {
            return Err(Error::Invalid { what: "a device state", rule: "between 1 byte and 1 MiB" });
        }
        let staged = context.store.stage(|out| out.write_all(&state).context(|| "store the device state"))?;
        Ok(Blob { bytes: staged.bytes(), id: staged.keep().to_string(), remote: false })
    }

    fn take_memory(&self, context: &VmContext, vmm: Vmm, hashes: &mut PageHashes) -> Result<u64> {
        let record = self.record();
        let size = record.memory_bytes();
        let pages = match (vmm, &self.memory) {
            (Vmm::Firecracker, _) => Pages::in_file(self.jail.open_saved(SAVED_PAGES)?, size)?,
            (_, None) => Pages::in_file(self.jail.open_saved(MEMORY)?, size)?,
            (_, Some(image)) => Pages::private_to(Mapped::find(&self.domain.cgroup, image.inode(), size)?)?,
        };
        // Only Firecracker knows which pages have changed since the previous capture.
        let known = (vmm != Vmm::Firecracker).then_some(&*hashes);
        let mut taken = Vec::new();
        let layer = context.store.stage(|out| {
            memory::write_layer(&pages, known, record.memory_layers.is_empty(), out).map(|hashes| taken = hashes)
        })?;
        self.update(|record| record.memory_layers.push(layer.id().clone()))?;
        let bytes = layer.bytes();
        layer.keep();
        hashes.remember(taken);
        if vmm == Vmm::Firecracker {
            self.jail.remove_saved(SAVED_PAGES)?;
        }
        Ok(bytes)
    }
}
