//! One microVM and all that it holds on the host.
//!
//! The place of each part follows from the VM's id, so one routine, [`remove`], cleans up after a failed start,
//! a kill and a crashed daemon alike. The record is written last: a folder without one belongs to nobody.

use std::fs;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use aenv_proto::daemon::{self as wire, Vmm};
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;

use super::context::VmContext;
use super::record::Record;
use crate::error::{Context, Error, Result, unless_absent};
use crate::frontend::ublk::Device;
use crate::ids::VmId;
use crate::isolation::console::Console;
use crate::isolation::jail::Jail;
use crate::isolation::network::Slot;
use crate::storage::drive::Drive;
use crate::storage::fault_domain::FaultDomain;
use crate::storage::memory::{MemoryImage, PageHashes, Patch};
use crate::storage::store::Trace;

pub struct Vm {
    pub id: VmId,
    pub domain: Arc<FaultDomain>,
    pub jail: Jail,
    pub slot: Slot,
    /// The drives, starting with the root disk.
    pub drives: Vec<Arc<Drive>>,
    /// The ublk device of each drive. This is empty if the disks are served through FUSE.
    pub devices: Mutex<Vec<Device>>,
    /// The record is replaced as a whole, so this lock is never held for long.
    pub record: Mutex<Arc<Record>>,
    /// This is held throughout a capture, and during any other change to the record or the disks' folders.
    pub capture_lock: Mutex<PageHashes>,
    pub memory: Option<Arc<MemoryImage>>,
    pub trace: Option<Arc<Trace>>,
    /// The pages that the mapped memory lacks, until they are applied.
    pub patch: Mutex<Option<Patch>>,
    pub console: Console,
    /// The VMM's pidfd. It is absent if the VMM exited before it could be found.
    pub process: Option<AsyncFd<OwnedFd>>,
}

impl Vm {
    pub fn record(&self) -> Arc<Record> {
        self.record.lock().clone()
    }

    pub fn needs_patch(&self) -> bool {
        self.patch.lock().is_some()
    }

    /// Applies the memory patch, which works only once. A daemon that has adopted the VM since its start refuses,
    /// so no guest runs on half of its memory.
    pub fn patch_memory(&self, vmm: Vmm) -> Result<()> {
        let mut hashes = self.capture_lock.lock();
        let (patch, image) = self.patch.lock().take().zip(self.memory.as_ref()).ok_or(Error::Invalid {
            what: "a VM to patch",
            rule: "one that this daemon has just started with `needs_patch`",
        })?;
        // QEMU's copies of these pages will look changed.
        let hashes = (vmm != Vmm::Firecracker).then_some(&mut *hashes);
        let applied =
            self.domain.with_blocking_reads(|| patch.apply(&self.domain.cgroup, self.record().uid, image, hashes));
        applied.map_err(|error| self.fault().map_or(error, Error::Fault))
    }

    /// Resolves when the VMM has exited, or its memory image has failed.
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

    /// Returns the first failure of the VM's disks or memory image.
    pub fn fault(&self) -> Option<String> {
        self.domain.fault().cloned().or_else(|| self.memory.as_ref()?.fault())
    }

    pub fn exit_report(&self) -> wire::Console {
        let killed = "the host killed its VMM for lack of memory; run fewer sandboxes, or raise --reserve-mb";
        let cause = self.fault().or_else(|| self.domain.cgroup.has_met_oom_killer().then(|| killed.to_owned()));
        wire::Console { tail: self.console.tail(), storage_error: cause.unwrap_or_default() }
    }

    /// Kills the VMM and removes the VM. It is safe to repeat, and to run twice at once.
    pub fn destroy(&self, context: &VmContext) -> Result<()> {
        self.domain.abandon()?;
        let _kernel_reads_cancelled = self.memory.as_deref().map(MemoryImage::cancel_kernel_reads);
        let _no_capture = self.capture_lock.lock();
        remove(context, &self.id, &mut self.devices.lock())
    }
}

/// Removes whatever exists of a VM. Its folder goes last, so that an interrupted removal is found again.
pub fn remove(context: &VmContext, id: &VmId, devices: &mut Vec<Device>) -> Result<()> {
    context.cgroup.child(id.as_str()).remove()?;
    while let Some(mut device) = devices.pop() {
        device.delete()?;
    }
    context.views.remove_vm(id);
    for folder in [context.folders.tops(), context.folders.vms()].map(|all| all.join(id.as_str())) {
        unless_absent(fs::remove_dir_all(&folder)).context(|| format!("remove {}", folder.display()))?;
    }
    Ok(())
}
