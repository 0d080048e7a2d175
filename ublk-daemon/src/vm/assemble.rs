//! Assembles a VM, either from a prepared one or from what an earlier daemon left.

use std::fs;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use overlaybd::Disk;
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;

use super::context::VmContext;
use super::instance::Vm;
use super::prepared::{HostIdentity, PreparedVm};
use super::record::{Record, Spec, Start};
use crate::error::{Context, Error, Result};
use crate::frontend::ublk::Device;
use crate::ids::VmId;
use crate::isolation::console::Console;
use crate::isolation::jail::{Jail, MAX_STATE_BYTES, Restore, Source};
use crate::isolation::network::Slot;
use crate::platform::Platform;
use crate::storage::drive::Drive;
use crate::storage::fault_domain::FaultDomain;
use crate::storage::memory::{MemoryImage, Patch};
use crate::storage::store::Trace;

/// A VM's storage, as far as it has been set up.
struct Parts<'a> {
    context: &'a VmContext,
    id: &'a VmId,
    domain: &'a Arc<FaultDomain>,
    record: Record,
    trace: Option<Arc<Trace>>,
    drives: Vec<Arc<Drive>>,
    devices: Vec<Device>,
    memory: Option<Arc<MemoryImage>>,
    patch: Option<Patch>,
}

/// The jail, network slot, console and process of a VM's VMM.
struct Confinement {
    jail: Jail,
    slot: Slot,
    console: Console,
    process: Option<OwnedFd>,
}

impl Vm {
    /// Starts a VM from its prepared parts. A failure leaves nothing behind.
    pub fn start(
        context: &VmContext,
        platform: &Platform,
        identity: &HostIdentity,
        spec: &Spec,
        prepared: PreparedVm,
    ) -> Result<Self> {
        let mut parts = Parts::new(context, &identity.id, &identity.domain, Record::new(spec, identity.uid));
        let confinement = identity.domain.with_blocking_reads(|| parts.launch(platform, spec, prepared));
        confinement
            .and_then(|confinement| parts.finish(confinement))
            .inspect_err(|_| identity.clean_up(context, &mut parts.devices))
    }

    /// Takes over a VM that an earlier daemon started. It must not touch the FUSE mount, which nobody serves yet.
    pub fn adopt(context: &VmContext, id: &VmId, domain: &Arc<FaultDomain>) -> Result<Self> {
        let mut parts = Parts::new(context, id, domain, Record::load(&context.folders.vms().join(id.as_str()))?);
        context.views.add_domain(id, parts.record.uid, domain.clone());
        domain.with_blocking_reads(|| parts.recover()).and_then(|confinement| parts.finish(confinement))
    }
}

impl<'a> Parts<'a> {
    fn new(context: &'a VmContext, id: &'a VmId, domain: &'a Arc<FaultDomain>, record: Record) -> Self {
        context.store.prefetch_ends(record.stacks().flatten().chain(&record.mapped_layers));
        let trace = record.trace.then(Arc::default);
        Self { context, id, domain, record, trace, drives: Vec::new(), devices: Vec::new(), memory: None, patch: None }
    }

    fn launch(&mut self, platform: &Platform, spec: &Spec, prepared: PreparedVm) -> Result<Confinement> {
        let (context, cgroup) = (self.context, &self.domain.cgroup);
        let PreparedVm { jail, slot, console, drives, files, devices, has_vmm, .. } = prepared;
        (self.drives, self.devices, self.record.has_second_tap) = (drives, devices, slot.has_second_tap);
        for (disk, device) in self.record.disks.iter_mut().zip(&self.devices) {
            disk.ublk_device = Some(device.number);
        }
        let restore = self.restore(platform, &spec.start)?;
        for (number, (disk, drive)) in spec.disks.iter().zip(&self.drives).enumerate() {
            let top = context.folders.top(self.id, number, disk.top);
            fs::create_dir_all(&top).context(|| format!("create {}", top.display()))?;
            drive.insert(Disk::create(
                context.store.traced_stack(&disk.layers, self.trace.as_ref())?,
                &top,
                disk.bytes(),
            )?);
        }
        let config = spec.vmm_config();
        match &restore {
            Some(restore) if has_vmm => jail.attach_snapshot(cgroup, restore)?,
            Some(restore) => jail.launch(platform, &config, (cgroup, &slot), &files, Source::Snapshot(restore))?,
            None => jail.launch(platform, &config, (cgroup, &slot), &files, Source::Kernel)?,
        }
        self.record.fingerprint = Some(platform.description.fingerprint.clone());
        self.record.save(&jail.folder)?;
        Ok(Confinement { jail, slot, console, process: cgroup.process().map(|(_, process)| process) })
    }

    fn restore(&mut self, platform: &Platform, start: &Start) -> Result<Option<Restore>> {
        let Start::Restore { memory_layers, device_state, template, max_patch_bytes } = start else { return Ok(None) };
        let VmContext { store, views, .. } = self.context;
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
            image.preload(&memory_view, store)?;
        }
        self.record.mapped_layers = image.layers().to_vec();
        self.memory = Some(image);
        Ok(Some(Restore { memory_view, device_state: store.read(device_state, MAX_STATE_BYTES, self.trace.as_ref())? }))
    }

    fn recover(&mut self) -> Result<Confinement> {
        let (context, id) = (self.context, self.id);
        let jail = Jail::at(&context.folders.vms(), id, self.record.uid);
        if self.record.trace {
            return Err(Error::Fault("its trace has ended with the daemon that kept it".to_owned()));
        }
        let (pid, process) = self.domain.cgroup.process().ok_or_else(|| Error::VmmExited(id.clone()))?;
        let (slot, console) = (Slot::of_process(pid, self.record.has_second_tap)?, Console::follow(&jail.console())?);
        if !self.record.mapped_layers.is_empty() {
            self.memory = Some(context.views.memory(&self.record.mapped_layers, &context.store)?.0);
        }
        for (number, disk) in self.record.disks.iter().enumerate() {
            let opened = Disk::open(context.store.stack(&disk.layers)?, &context.folders.top(id, number, disk.top))?;
            if opened.rolled_back() {
                return Err(Error::Fault("its disk has lost writes that the guest relies on".to_owned()));
            }
            let drive = Drive::empty(disk.bytes(), disk.read_only, self.domain.clone());
            drive.insert(opened);
            self.drives.push(drive.into());
        }
        for (number, (disk, drive)) in self.record.disks.iter().zip(self.drives.iter().cloned()).enumerate() {
            match disk.ublk_device {
                Some(device) => self.devices.push(Device::recover(&context.folders, device, drive)?),
                None => drop(context.views.add_disk(id, number, drive)),
            }
        }
        Ok(Confinement { jail, slot, console, process: Some(process) })
    }

    fn finish(&mut self, Confinement { jail, slot, console, process }: Confinement) -> Result<Vm> {
        let process = process.map(watch).transpose()?;
        Ok(Vm {
            id: self.id.clone(),
            domain: self.domain.clone(),
            jail,
            slot,
            drives: std::mem::take(&mut self.drives),
            devices: std::mem::take(&mut self.devices).into(),
            record: Arc::new(self.record.clone()).into(),
            capture_lock: Mutex::default(),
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
