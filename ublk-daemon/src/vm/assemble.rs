//! Putting a machine together: in a shell, or from what an earlier daemon left.

use std::fs;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use overlaybd::Disk;
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;

use super::context::Site;
use super::instance::Machine;
use super::prepared::{Identity, Shell};
use super::record::{Record, Spec, Start};
use crate::error::{Context, Error, Result};
use crate::frontend::ublk::Device;
use crate::ids::VmId;
use crate::isolation::console::Console;
use crate::isolation::jail::{Jail, MAX_STATE_BYTES, Restore, Source};
use crate::isolation::network::Slot;
use crate::platform::Platform;
use crate::storage::drive::Drive;
use crate::storage::fault_domain::Owner;
use crate::storage::memory::{MemoryImage, Patch};
use crate::storage::store::Trace;

/// A machine's storage, as far as it has been set up.
struct Parts<'a> {
    site: &'a Site,
    id: &'a VmId,
    owner: &'a Arc<Owner>,
    record: Record,
    trace: Option<Arc<Trace>>,
    drives: Vec<Arc<Drive>>,
    devices: Vec<Device>,
    memory: Option<Arc<MemoryImage>>,
    patch: Option<Patch>,
}

/// What its VMM runs in.
struct Cell {
    jail: Jail,
    slot: Slot,
    console: Console,
    process: Option<OwnedFd>,
}

impl Machine {
    /// On failure nothing is left.
    pub fn start(site: &Site, platform: &Platform, who: &Identity, spec: &Spec, shell: Shell) -> Result<Self> {
        let mut parts = Parts::new(site, &who.id, &who.owner, Record::new(spec, who.uid));
        let cell = who.owner.waiting(|| parts.launch(platform, spec, shell));
        cell.and_then(|cell| parts.finish(cell)).inspect_err(|_| who.clear_away(site, &mut parts.devices))
    }

    /// Takes over a machine that an earlier daemon started. It must not touch the FUSE mount, which nobody serves yet.
    pub fn adopt(site: &Site, id: &VmId, owner: &Arc<Owner>) -> Result<Self> {
        let mut parts = Parts::new(site, id, owner, Record::load(&site.folders.machines().join(id.as_str()))?);
        site.views.add_owner(id, parts.record.uid, owner.clone());
        owner.waiting(|| parts.recover()).and_then(|cell| parts.finish(cell))
    }
}

impl<'a> Parts<'a> {
    fn new(site: &'a Site, id: &'a VmId, owner: &'a Arc<Owner>, record: Record) -> Self {
        site.store.prefetch_ends(record.stacks().flatten().chain(&record.mapped_layers));
        let trace = record.trace.then(Arc::default);
        Self { site, id, owner, record, trace, drives: Vec::new(), devices: Vec::new(), memory: None, patch: None }
    }

    fn launch(&mut self, platform: &Platform, spec: &Spec, shell: Shell) -> Result<Cell> {
        let (site, cgroup) = (self.site, &self.owner.cgroup);
        let Shell { jail, slot, console, drives, files, devices, has_vmm, .. } = shell;
        (self.drives, self.devices, self.record.has_second_tap) = (drives, devices, slot.has_second_tap);
        for (disk, device) in self.record.disks.iter_mut().zip(&self.devices) {
            disk.ublk_device = Some(device.number);
        }
        let restore = self.restore(platform, &spec.start)?;
        for (number, (disk, drive)) in spec.disks.iter().zip(&self.drives).enumerate() {
            let top = site.folders.top(self.id, number, disk.top);
            fs::create_dir_all(&top).context(|| format!("create {}", top.display()))?;
            drive.insert(Disk::create(
                site.store.traced_stack(&disk.layers, self.trace.as_ref())?,
                &top,
                disk.bytes(),
            )?);
        }
        let config = spec.vmm_config();
        match &restore {
            Some(restore) if has_vmm => jail.hand_in(cgroup, restore)?,
            Some(restore) => jail.launch(platform, &config, (cgroup, &slot), &files, Source::Snapshot(restore))?,
            None => jail.launch(platform, &config, (cgroup, &slot), &files, Source::Kernel)?,
        }
        self.record.fingerprint = Some(platform.description.fingerprint.clone());
        self.record.save(&jail.folder)?;
        Ok(Cell { jail, slot, console, process: cgroup.process().map(|(_, process)| process) })
    }

    fn restore(&mut self, platform: &Platform, start: &Start) -> Result<Option<Restore>> {
        let Start::Restore { memory_layers, device_state, template, max_patch_bytes } = start else { return Ok(None) };
        let Site { store, views, .. } = self.site;
        store.prefetch(device_state);
        let (image, memory_view) = match &self.trace {
            Some(trace) => views.traced_memory(self.id, memory_layers, store, trace)?,
            None => {
                let limit = if platform.allows_patches() { *max_patch_bytes } else { 0 };
                let (mapped, patch) = Patch::plan(memory_layers, limit, store, |layers| views.has_memory(layers))?;
                self.patch = patch;
                views.memory(mapped, store)?
            }
        };
        if image.size() != self.record.memory_bytes() {
            return Err(Error::Invalid { what: "the memory size", rule: "that of the snapshot" });
        }
        if *template && self.trace.is_none() {
            image.read_in(&memory_view, store)?;
        }
        self.record.mapped_layers = image.layers().to_vec();
        self.memory = Some(image);
        Ok(Some(Restore { memory_view, device_state: store.read(device_state, MAX_STATE_BYTES, self.trace.as_ref())? }))
    }

    fn recover(&mut self) -> Result<Cell> {
        let (site, id) = (self.site, self.id);
        let jail = Jail::at(&site.folders.machines(), id, self.record.uid);
        if self.record.trace {
            return Err(Error::Fault("its trace has ended with the daemon that kept it".to_owned()));
        }
        let (pid, process) = self.owner.cgroup.process().ok_or_else(|| Error::VmmExited(id.clone()))?;
        let (slot, console) = (Slot::of_process(pid, self.record.has_second_tap)?, Console::follow(&jail.console())?);
        if !self.record.mapped_layers.is_empty() {
            self.memory = Some(site.views.memory(&self.record.mapped_layers, &site.store)?.0);
        }
        for (number, disk) in self.record.disks.iter().enumerate() {
            let opened = Disk::open(site.store.stack(&disk.layers)?, &site.folders.top(id, number, disk.top))?;
            if opened.rolled_back() {
                return Err(Error::Fault("its disk has lost writes that the guest relies on".to_owned()));
            }
            let drive = Drive::empty(disk.bytes(), disk.read_only, self.owner.clone());
            drive.insert(opened);
            self.drives.push(drive.into());
        }
        for (number, (disk, drive)) in self.record.disks.iter().zip(self.drives.iter().cloned()).enumerate() {
            match disk.ublk_device {
                Some(device) => self.devices.push(Device::recover(&site.folders, device, drive)?),
                None => drop(site.views.add_disk(id, number, drive)),
            }
        }
        Ok(Cell { jail, slot, console, process: Some(process) })
    }

    fn finish(&mut self, Cell { jail, slot, console, process }: Cell) -> Result<Machine> {
        let process = process.map(watch).transpose()?;
        Ok(Machine {
            id: self.id.clone(),
            owner: self.owner.clone(),
            jail,
            slot,
            drives: std::mem::take(&mut self.drives),
            devices: std::mem::take(&mut self.devices).into(),
            record: Arc::new(self.record.clone()).into(),
            changing: Mutex::default(),
            memory: self.memory.take(),
            trace: self.trace.take(),
            patch: self.patch.take().into(),
            console,
            process,
        })
    }
}

fn watch(process: OwnedFd) -> Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open and the same for as long as its wrapper lives.
    unsafe { AsyncFd::register_with_interest(process, tokio::io::Interest::READABLE) }.context(|| "watch a VMM")
}
