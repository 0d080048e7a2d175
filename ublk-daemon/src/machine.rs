//! One microVM and all that it holds on the host.
//!
//! The place of each part follows from the machine's id, so one routine, [`remove`], cleans up after a failed start,
//! a kill and a crashed daemon alike. The record is written last: a folder without one belongs to nobody.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use aenv_proto::daemon::{self as wire, Vmm};
use overlaybd::Disk;
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;

use crate::cgroup::Cgroup;
use crate::console::Console;
use crate::drive::Drive;
use crate::error::{Context, Error, Result, unless_absent};
use crate::fuse::Views;
use crate::jail::{DiskFile, Jail, MAX_STATE_BYTES, Restore};
use crate::memory::{MemoryImage, PageHashes, Patch};
use crate::names::VmId;
use crate::network::Slot;
use crate::platform::Platform;
use crate::record::{Record, Spec, Start};
use crate::settings::Folders;
use crate::store::Store;
use crate::ublk::Device;

/// What all machines share.
pub struct Site {
    pub folders: Folders,
    pub cgroup: Cgroup,
    pub store: Store,
    pub views: Arc<Views>,
}

impl Site {
    /// A machine has a new disk after each capture, in the folder with the next number.
    pub fn top(&self, id: &VmId, number: u64) -> PathBuf {
        self.folders.tops().join(id.as_str()).join(number.to_string())
    }
}

pub struct Machine {
    pub id: VmId,
    pub jail: Jail,
    pub slot: Slot,
    pub drive: Arc<Drive>,
    pub device: Mutex<Option<Device>>,
    /// Replaced, never held for long.
    pub record: Mutex<Arc<Record>>,
    /// Held throughout a capture, and whatever else changes the record or the disk's folders.
    pub changing: Mutex<PageHashes>,
    pub memory: Option<Arc<MemoryImage>>,
    /// Until it is applied.
    patch: Mutex<Option<Patch>>,
    console: Console,
    /// Absent if the VMM was gone before it could be looked for.
    process: Option<AsyncFd<OwnedFd>>,
}

impl Machine {
    /// On failure nothing is left.
    pub fn start(site: &Site, platform: &Platform, id: &VmId, spec: Spec, uid: u32) -> Result<Self> {
        let mut device = None;
        Self::assemble(site, platform, id, Record::new(spec, uid), &mut device).inspect_err(|_| {
            if let Err(error) = remove(site, id, &mut device) {
                tracing::error!("cleaning up after machine {id}: {error}");
            }
        })
    }

    fn assemble(
        site: &Site,
        platform: &Platform,
        id: &VmId,
        mut record: Record,
        device: &mut Option<Device>,
    ) -> Result<Self> {
        let spec = &record.spec;
        let jail = Jail::at(&site.folders.machines(), id, record.uid);
        jail.create()?;
        let cgroup = site.cgroup.child(id.as_str());
        cgroup.create()?;

        let (memory, restore, patch) = match &spec.start {
            Start::Boot { .. } => (None, None, None),
            Start::Restore { memory_layers, device_state, template, max_patch_bytes } => {
                let is_cached = |layers: &[_]| site.views.has_memory(layers);
                let limit = if platform.allows_patches() { *max_patch_bytes } else { 0 };
                let (mapped, patch) = Patch::plan(memory_layers, limit, &site.store, is_cached)?;
                let (image, memory_view) = site.views.memory(mapped, &site.store)?;
                if image.size() != spec.memory_bytes() {
                    return Err(Error::Invalid { what: "the memory size", rule: "that of the snapshot" });
                }
                if *template {
                    image.read_in(&memory_view, &site.store)?;
                }
                record.mapped_layers = mapped.to_vec();
                let device_state = site.store.read(device_state, MAX_STATE_BYTES)?;
                (Some(image), Some(Restore { memory_view, device_state }), patch)
            }
        };

        let top = site.top(id, record.top);
        [&site.folders.tops().join(id.as_str()), &top]
            .into_iter()
            .try_for_each(fs::create_dir)
            .context(|| format!("create {}", top.display()))?;
        let disk = Disk::create(site.store.stack(&spec.disk_layers)?, &top, spec.disk_bytes())?;
        let drive = Arc::new(Drive::new(disk, cgroup.clone()));
        // Both spend their time in the kernel, under different locks.
        let (slot, disk_file) = std::thread::scope(|scope| {
            let slot = scope.spawn(|| Slot::create(record.uid));
            let disk_file = if platform.ublk {
                Device::create(&site.folders, id, drive.clone())
                    .map(|made| DiskFile::Device(device.insert(made).path()))
            } else {
                Ok(DiskFile::View(site.views.add_disk(id, drive.clone())))
            };
            (slot.join().expect("making a slot does not panic"), disk_file)
        });
        let (slot, disk_file) = (slot?, disk_file?);

        let console = Console::follow(&jail.console())?;
        jail.launch(platform, spec, (&cgroup, &slot), &disk_file, restore.as_ref())?;
        let process = cgroup.process().map(|(_, process)| watch(process)).transpose()?;

        record.ublk_device = device.as_ref().map(|device| device.number);
        record.save(&jail.folder)?;
        let (device, record, changing) = (device.take().into(), Arc::new(record).into(), Mutex::default());
        Ok(Self {
            id: id.clone(),
            jail,
            slot,
            drive,
            device,
            record,
            changing,
            memory,
            patch: patch.into(),
            console,
            process,
        })
    }

    /// Takes over a machine that an earlier daemon started. It must not touch the FUSE mount, which nobody serves yet.
    pub fn adopt(site: &Site, id: &VmId) -> Result<Self> {
        let record = Record::load(&site.folders.machines().join(id.as_str()))?;
        let jail = Jail::at(&site.folders.machines(), id, record.uid);
        let cgroup = site.cgroup.child(id.as_str());
        let (pid, process) = cgroup.process().ok_or_else(|| Error::VmmExited(id.clone()))?;
        let (slot, process) = (Slot::of_process(pid)?, Some(watch(process)?));
        let console = Console::follow(&jail.console())?;

        let memory = match &record.mapped_layers[..] {
            [] => None,
            layers => Some(site.views.memory(layers, &site.store)?.0),
        };
        let disk = Disk::open(site.store.stack(&record.disk_layers)?, &site.top(id, record.top))?;
        if disk.rolled_back() {
            return Err(Error::Fault("its disk has lost writes that the guest relies on".to_owned()));
        }
        let drive = Arc::new(Drive::new(disk, cgroup));
        let device =
            record.ublk_device.map(|number| Device::recover(&site.folders, number, drive.clone())).transpose()?;
        if device.is_none() {
            site.views.add_disk(id, drive.clone());
        }
        let (device, record, changing) = (device.into(), Arc::new(record).into(), Mutex::default());
        Ok(Self {
            id: id.clone(),
            jail,
            slot,
            drive,
            device,
            record,
            changing,
            memory,
            patch: None.into(),
            console,
            process,
        })
    }

    pub fn record(&self) -> Arc<Record> {
        self.record.lock().clone()
    }

    pub fn needs_patch(&self) -> bool {
        self.patch.lock().is_some()
    }

    /// Works once. A daemon that has adopted the machine since its start refuses, so no guest runs on half of its memory.
    pub fn patch_memory(&self, site: &Site, vmm: Vmm) -> Result<()> {
        let mut hashes = self.changing.lock();
        let (patch, image) = self.patch.lock().take().zip(self.memory.as_ref()).ok_or(Error::Invalid {
            what: "a machine to patch",
            rule: "one that this daemon has just started and said so of",
        })?;
        // QEMU's copies of these pages will look changed.
        patch.apply(&site.cgroup.child(self.id.as_str()), image, (vmm != Vmm::Firecracker).then_some(&mut hashes))
    }

    /// Resolves when the VMM has exited, or can no longer get at its memory.
    pub async fn ended(&self) {
        let Some(process) = &self.process else { return };
        match &self.memory {
            Some(memory) => tokio::select! {
                _ = process.readable() => {}
                () = memory.faulted() => {}
            },
            None => drop(process.readable().await),
        }
    }

    /// The first failure of its disk or its memory image.
    pub fn fault(&self) -> Option<String> {
        self.drive.fault().cloned().or_else(|| self.memory.as_ref()?.fault())
    }

    pub fn last_words(&self) -> wire::Console {
        wire::Console { tail: self.console.tail(), storage_error: self.fault().unwrap_or_default() }
    }

    /// Safe to repeat, and to run twice at once.
    pub fn destroy(&self, site: &Site) -> Result<()> {
        // Killed first, so that the guest cannot act on the errors of its abandoned disk.
        site.cgroup.child(self.id.as_str()).kill()?;
        self.drive.abandon();
        let _no_capture = self.changing.lock();
        remove(site, &self.id, &mut self.device.lock())
    }
}

fn watch(process: OwnedFd) -> Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open and the same for as long as its wrapper lives.
    unsafe { AsyncFd::register_with_interest(process, tokio::io::Interest::READABLE) }.context(|| "watch a VMM")
}

/// Removes whatever exists of a machine. Its folder goes last, so that an interrupted removal is found again.
pub fn remove(site: &Site, id: &VmId, device: &mut Option<Device>) -> Result<()> {
    site.cgroup.child(id.as_str()).remove()?;
    if let Some(mut device) = device.take() {
        device.delete()?;
    }
    site.views.remove_disk(id);
    for folder in [site.folders.tops(), site.folders.machines()].map(|all| all.join(id.as_str())) {
        unless_absent(fs::remove_dir_all(&folder)).context(|| format!("remove {}", folder.display()))?;
    }
    Ok(())
}
