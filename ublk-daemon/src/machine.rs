//! One microVM and all that it holds on the host.
//!
//! The place of each part follows from the machine's id, so one routine, [`remove`], cleans up after a failed start,
//! a kill and a crashed daemon alike. The record is written last: a folder without one belongs to nobody.

use std::fs;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use aenv_proto::daemon::{self as wire, jail::MEMORY, jail::STATE};
use overlaybd::Disk;
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;

use crate::cgroup::Cgroup;
use crate::console::Console;
use crate::drive::Drive;
use crate::error::{Context, Error, Result, unless_absent};
use crate::fuse::Views;
use crate::helper::Job;
use crate::jail::{DiskFile, Jail, MAX_STATE_BYTES, Restore};
use crate::memory::{self, MemoryImage};
use crate::names::{Digest, VmId};
use crate::network::Slot;
use crate::platform::Platform;
use crate::settings::Folders;
use crate::store::Store;
use crate::ublk::Device;

const MIB: u64 = 1 << 20;
const RECORD: &str = "record-v1.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    pub cpu_count: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub disk_layers: Vec<Digest>,
    pub start: Start,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Start {
    Boot { builder: bool },
    Restore { memory_layers: Vec<Digest>, device_state: Digest },
}

/// What the next daemon needs to adopt a machine.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub spec: Spec,
    pub uid: u32,
    ublk_device: Option<u32>,
}

/// What all machines share.
pub struct Site {
    pub folders: Folders,
    pub cgroup: Cgroup,
    pub store: Store,
    pub views: Arc<Views>,
}

pub struct Machine {
    pub id: VmId,
    pub record: Record,
    pub jail: Jail,
    pub slot: Slot,
    drive: Arc<Drive>,
    device: parking_lot::Mutex<Option<Device>>,
    memory: Option<Arc<MemoryImage>>,
    console: Console,
    /// Absent if the VMM was gone before it could be looked for.
    process: Option<AsyncFd<OwnedFd>>,
}

impl Spec {
    pub fn digests(&self) -> impl Iterator<Item = &Digest> {
        let (memory, state) = match &self.start {
            Start::Boot { .. } => (&[][..], None),
            Start::Restore { memory_layers, device_state } => (&memory_layers[..], Some(device_state)),
        };
        self.disk_layers.iter().chain(memory).chain(state)
    }
}

impl Machine {
    /// On failure nothing is left.
    pub fn start(site: &Site, platform: &Platform, id: &VmId, spec: Spec, uid: u32) -> Result<Self> {
        let mut device = None;
        Self::assemble(site, platform, id, Record { spec, uid, ublk_device: None }, &mut device).inspect_err(|_| {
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

        let (memory, restore) = match &spec.start {
            Start::Boot { .. } => (None, None),
            Start::Restore { memory_layers, device_state } => {
                let (image, memory_view) = site.views.memory(memory_layers, &site.store)?;
                if image.size() != u64::from(spec.memory_mib) * MIB {
                    return Err(Error::Invalid { what: "the memory size", rule: "that of the snapshot" });
                }
                image.read_in(&memory_view)?;
                let device_state = site.store.read(device_state, MAX_STATE_BYTES)?;
                (Some(image), Some(Restore { memory_view, device_state }))
            }
        };

        let top = top(site, id);
        fs::create_dir(&top).context(|| format!("create {}", top.display()))?;
        let disk = Disk::create(site.store.disk_stack(&spec.disk_layers)?, &top, u64::from(spec.disk_mib) * MIB)?;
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
        let action = || format!("record machine {id}");
        fs::write(jail.folder.join(RECORD), serde_json::to_vec(&record).context(action)?).context(action)?;
        Ok(Self { id: id.clone(), record, jail, slot, drive, device: device.take().into(), memory, console, process })
    }

    /// Takes over a machine that an earlier daemon started. It must not touch the FUSE mount, which nobody serves yet.
    pub fn adopt(site: &Site, id: &VmId) -> Result<Self> {
        let action = || format!("read the record of machine {id}");
        let record = fs::read(site.folders.machines().join(id.as_str()).join(RECORD)).context(action)?;
        let record: Record = serde_json::from_slice(&record).context(action)?;
        let jail = Jail::at(&site.folders.machines(), id, record.uid);
        let cgroup = site.cgroup.child(id.as_str());
        let (pid, process) = cgroup.process().ok_or_else(|| Error::VmmExited(id.clone()))?;
        let (slot, process) = (Slot::of_process(pid)?, Some(watch(process)?));
        let console = Console::follow(&jail.console())?;

        let memory = match &record.spec.start {
            Start::Boot { .. } => None,
            Start::Restore { memory_layers, .. } => Some(site.views.memory(memory_layers, &site.store)?.0),
        };
        let disk = Disk::open(site.store.disk_stack(&record.spec.disk_layers)?, &top(site, id))?;
        if disk.rolled_back() {
            return Err(Error::Fault("its disk has lost writes that the guest relies on".to_owned()));
        }
        let drive = Arc::new(Drive::new(disk, cgroup));
        let device =
            record.ublk_device.map(|number| Device::recover(&site.folders, number, drive.clone())).transpose()?;
        if device.is_none() {
            site.views.add_disk(id, drive.clone());
        }
        Ok(Self { id: id.clone(), record, jail, slot, drive, device: device.into(), memory, console, process })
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

    pub fn last_words(&self) -> wire::Console {
        let fault = self.drive.fault().cloned().or_else(|| self.memory.as_ref()?.fault());
        wire::Console { tail: self.console.tail(), storage_error: fault.unwrap_or_default() }
    }

    pub fn seal_disk(&self, store: &Store) -> Result<Digest> {
        // Firecracker only logs a failed flush, so the daemon flushes for itself and looks at every earlier write.
        let device = self.device.lock().as_ref().map(Device::path);
        if let Some(path) = device {
            Job::WriteOut { path }.run(Stdio::null())?;
        }
        if let Some(fault) = self.drive.fault() {
            return Err(Error::Fault(fault.clone()));
        }
        let layer = self.drive.disk.snapshot_runtime()?;
        store.add(|out| Ok(layer.write_to(out)?))
    }

    pub fn collect_snapshot(&self, store: &Store, fingerprint: &str) -> Result<wire::Snapshot> {
        if self.memory.is_some() {
            return Err(Error::Invalid { what: "a machine to collect from", rule: "one that was booted" });
        }
        let mut state = Vec::new();
        let saved = self.jail.open_saved(STATE)?;
        saved.take(MAX_STATE_BYTES + 1).read_to_end(&mut state).context(|| "read the saved device state")?;
        if !(1..=MAX_STATE_BYTES).contains(&(state.len() as u64)) {
            return Err(Error::Invalid { what: "a device state", rule: "between 1 byte and 1 MiB" });
        }
        let device_state = store.add(|out| out.write_all(&state).context(|| "store the device state"))?;
        let (image, size) = (self.jail.open_saved(MEMORY)?, u64::from(self.record.spec.memory_mib) * MIB);
        let layer = store.add(|out| memory::write_layer(&image, size, out))?;
        Ok(wire::Snapshot {
            memory_layers: vec![layer.to_string()],
            device_state: device_state.to_string(),
            fingerprint: fingerprint.to_owned(),
        })
    }

    /// Safe to repeat, and to run twice at once.
    pub fn destroy(&self, site: &Site) -> Result<()> {
        let mut device = self.device.lock();
        // Killed first, so that the guest cannot act on the errors of its abandoned disk.
        site.cgroup.child(self.id.as_str()).kill()?;
        self.drive.abandon();
        remove(site, &self.id, &mut device)
    }
}

fn top(site: &Site, id: &VmId) -> PathBuf {
    site.folders.tops().join(id.as_str())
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
    for folder in [top(site, id), site.folders.machines().join(id.as_str())] {
        unless_absent(fs::remove_dir_all(&folder)).context(|| format!("remove {}", folder.display()))?;
    }
    Ok(())
}
