//! Turning what a machine has changed into layers.
//!
//! The disk and the memory each move to the record in one step, and only then is the evidence of their changes given
//! up: the old top, Firecracker's file of pages, the hashes of QEMU's. So wherever a capture fails or the daemon dies,
//! the next one takes all that is missing.

use std::fs;
use std::io::Read;
use std::process::Stdio;
use std::sync::Arc;

use aenv_proto::daemon::jail::{MEMORY, SAVED_PAGES, SAVED_STATE};
use aenv_proto::daemon::{Blob, Captured, Vmm};
use overlaybd::{Disk, Stack};

use crate::error::{Context, Error, Result, unless_absent};
use crate::helper::Job;
use crate::jail::MAX_STATE_BYTES;
use crate::machine::{Machine, Site};
use crate::memory::{self, Mapped, PageHashes, Pages};
use crate::names::BlobId;
use crate::platform::Platform;
use crate::record::{MAX_LAYERS, Record};
use crate::store::Staged;
use crate::ublk::Device;

impl Machine {
    pub fn prepare_capture(&self, site: &Site) -> Result<()> {
        // Firecracker must not add to its file of pages while a capture whose caller has gone is still reading it.
        drop(self.changing.lock());
        let record = self.record();
        // The guest may still be sound, but a pause would be the end of it.
        record.stacks().into_iter().flatten().try_for_each(|layer| site.store.require(layer))?;
        let depth = record.stacks().map(<[_]>::len).into_iter().fold(0, usize::max);
        if depth >= MAX_LAYERS {
            return Err(Error::TooDeep(self.id.clone(), depth));
        }
        // A VMM cannot stop while one of its writes waits for room.
        site.store.require_room(0)
    }

    pub fn capture(&self, site: &Site, platform: &Platform, with_memory: bool) -> Result<Captured> {
        let mut hashes = self.changing.lock();
        if !self.jail.folder.exists() {
            return Err(Error::VmmExited(self.id.clone()));
        }
        // Firecracker writes through the page cache, and only logs a flush that fails.
        let device = self.device.lock().as_ref().map(Device::path);
        if let Some(path) = device.filter(|_| platform.vmm == Vmm::Firecracker) {
            Job::WriteOut { path }.run(Stdio::null())?;
        }
        if let Some(fault) = self.fault() {
            return Err(Error::Fault(fault));
        }
        let mut added_bytes = self.seal_disk(site)?;
        if with_memory {
            added_bytes += self.take_memory(site, platform.vmm, &mut hashes)?;
        }
        let [disk_layers, memory_layers] = self.record().stacks().map(BlobId::texts);
        Ok(Captured { disk_layers, memory_layers, added_bytes })
    }

    /// Puts `merged` in the place of `run`, in whichever stack has it.
    pub fn substitute(&self, site: &Site, run: &[BlobId], merged: &BlobId) -> Result<()> {
        let _changing = self.changing.lock();
        self.update(|record| {
            for stack in [&mut record.disk_layers, &mut record.memory_layers] {
                if let Some(first) = stack.windows(run.len()).position(|window| window == run) {
                    stack.splice(first..first + run.len(), [merged.clone()]);
                }
            }
        })?;
        self.reopen_disk_layers(site)
    }

    /// Lets go of files that the store has replaced. The caller holds `changing`.
    pub fn reopen_disk_layers(&self, site: &Site) -> Result<()> {
        self.drive.disk().replace_lower(site.store.stack(&self.record().disk_layers)?);
        Ok(())
    }

    fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = Record::clone(&self.record());
        change(&mut record);
        record.save(&self.jail.folder)?;
        *self.record.lock() = record.into();
        Ok(())
    }

    /// The sealed top moves to the store as it is, and the guest goes on with a new disk over it. So a disk holds on to
    /// no layer that compaction has done away with.
    fn seal_disk(&self, site: &Site) -> Result<u64> {
        let mut disk = self.drive.hold();
        if disk.has_unsealed_changes() {
            disk.snapshot_runtime()?;
        }
        // More than one after a failed capture.
        let sealed = disk.sealed_layers();
        if sealed.is_empty() {
            return Ok(0);
        }
        let staged = sealed.iter().map(|layer| site.store.stage_top(layer)).collect::<Result<Vec<_>>>()?;
        let lower = Stack::new([disk.lower().layers(), &sealed].concat())?;

        let number = self.record().top;
        let folder = site.top(&self.id, number + 1);
        let made = unless_absent(fs::remove_dir_all(&folder)).and_then(|()| fs::create_dir(&folder));
        made.context(|| format!("create {}", folder.display()))?;
        let next = Disk::create(lower.into(), &folder, disk.size())?;
        self.update(|record| {
            record.top += 1;
            record.disk_layers.extend(staged.iter().map(|layer| layer.id().clone()));
        })?;
        *disk = Arc::new(next);
        drop(disk);

        let bytes = staged.iter().map(Staged::bytes).sum();
        staged.into_iter().for_each(|layer| drop(layer.keep()));
        // If this fails, the folder goes with the machine.
        let _ = fs::remove_dir_all(site.top(&self.id, number));
        Ok(bytes)
    }

    pub fn collect_state(&self, site: &Site) -> Result<Blob> {
        let mut state = Vec::new();
        let saved = self.jail.open_saved(SAVED_STATE)?;
        saved.take(MAX_STATE_BYTES + 1).read_to_end(&mut state).context(|| "read the saved device state")?;
        // It must never be paired with the memory of a later instant.
        self.jail.remove_saved(SAVED_STATE)?;
        if !(1..=MAX_STATE_BYTES).contains(&(state.len() as u64)) {
            return Err(Error::Invalid { what: "a device state", rule: "between 1 byte and 1 MiB" });
        }
        let staged = site.store.stage(|out| out.write_all(&state).context(|| "store the device state"))?;
        Ok(Blob { bytes: staged.bytes(), id: staged.keep().to_string() })
    }

    fn take_memory(&self, site: &Site, vmm: Vmm, hashes: &mut PageHashes) -> Result<u64> {
        let record = self.record();
        let size = record.spec.memory_bytes();
        let pages = match (vmm, &self.memory) {
            (Vmm::Firecracker, _) => Pages::in_file(self.jail.open_saved(SAVED_PAGES)?, size)?,
            (_, None) => Pages::in_file(self.jail.open_saved(MEMORY)?, size)?,
            (_, Some(image)) => {
                Pages::private_to(Mapped::find(&site.cgroup.child(self.id.as_str()), image.inode(), size)?)?
            }
        };
        // Only Firecracker knows which pages have changed since the previous capture.
        let known = (vmm != Vmm::Firecracker).then_some(&*hashes);
        let mut taken = Vec::new();
        let layer = site.store.stage(|out| {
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
