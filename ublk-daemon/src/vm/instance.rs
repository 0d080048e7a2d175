//! One microVM and all that it holds on the host.
//!
//! The place of each part follows from the machine's id, so one routine, [`remove`], cleans up after a failed start,
//! a kill and a crashed daemon alike. The record is written last: a folder without one belongs to nobody.

use std::fs;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use aenv_proto::daemon::{self as wire, Vmm};
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;

use super::context::Site;
use super::record::Record;
use crate::error::{Context, Error, Result, unless_absent};
use crate::frontend::ublk::Device;
use crate::ids::VmId;
use crate::isolation::console::Console;
use crate::isolation::jail::Jail;
use crate::isolation::network::Slot;
use crate::storage::drive::Drive;
use crate::storage::fault_domain::Owner;
use crate::storage::memory::{MemoryImage, PageHashes, Patch};
use crate::storage::store::Trace;

pub struct Machine {
    pub id: VmId,
    pub owner: Arc<Owner>,
    pub jail: Jail,
    pub slot: Slot,
    /// The root disk first.
    pub drives: Vec<Arc<Drive>>,
    /// One for each drive, or none.
    pub devices: Mutex<Vec<Device>>,
    /// Replaced, never held for long.
    pub record: Mutex<Arc<Record>>,
    /// Held throughout a capture, and whatever else changes the record or the disks' folders.
    pub changing: Mutex<PageHashes>,
    pub memory: Option<Arc<MemoryImage>>,
    pub trace: Option<Arc<Trace>>,
    /// Until it is applied.
    pub patch: Mutex<Option<Patch>>,
    pub console: Console,
    /// Absent if the VMM was gone before it could be looked for.
    pub process: Option<AsyncFd<OwnedFd>>,
}

impl Machine {
    pub fn record(&self) -> Arc<Record> {
        self.record.lock().clone()
    }

    pub fn needs_patch(&self) -> bool {
        self.patch.lock().is_some()
    }

    /// Works once. A daemon that has adopted the machine since its start refuses, so no guest runs on half of its memory.
    pub fn patch_memory(&self, vmm: Vmm) -> Result<()> {
        let mut hashes = self.changing.lock();
        let (patch, image) = self.patch.lock().take().zip(self.memory.as_ref()).ok_or(Error::Invalid {
            what: "a machine to patch",
            rule: "one that this daemon has just started and said so of",
        })?;
        // QEMU's copies of these pages will look changed.
        let hashes = (vmm != Vmm::Firecracker).then_some(&mut *hashes);
        let applied = self.owner.waiting(|| patch.apply(&self.owner.cgroup, self.record().uid, image, hashes));
        applied.map_err(|error| self.fault().map_or(error, Error::Fault))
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

    /// The first failure of its disks or its memory image.
    pub fn fault(&self) -> Option<String> {
        self.owner.fault().cloned().or_else(|| self.memory.as_ref()?.fault())
    }

    pub fn last_words(&self) -> wire::Console {
        let killed = "the host killed its VMM for lack of memory; run fewer sandboxes, or raise --reserve-mb";
        let cause = self.fault().or_else(|| self.owner.cgroup.has_met_oom_killer().then(|| killed.to_owned()));
        wire::Console { tail: self.console.tail(), storage_error: cause.unwrap_or_default() }
    }

    /// Safe to repeat, and to run twice at once.
    pub fn destroy(&self, site: &Site) -> Result<()> {
        self.owner.abandon()?;
        let _hurry = self.memory.as_deref().map(MemoryImage::hurry);
        let _no_capture = self.changing.lock();
        remove(site, &self.id, &mut self.devices.lock())
    }
}

/// Removes whatever exists of a machine. Its folder goes last, so that an interrupted removal is found again.
pub fn remove(site: &Site, id: &VmId, devices: &mut Vec<Device>) -> Result<()> {
    site.cgroup.child(id.as_str()).remove()?;
    while let Some(mut device) = devices.pop() {
        device.delete()?;
    }
    site.views.remove_machine(id);
    for folder in [site.folders.tops(), site.folders.machines()].map(|all| all.join(id.as_str())) {
        unless_absent(fs::remove_dir_all(&folder)).context(|| format!("remove {}", folder.display()))?;
    }
    Ok(())
}
