//! Capturing a VM: waiting for its turn, stopping its guest, and turning what that has changed into a manifest.

use std::sync::atomic::Ordering;

use aenv_proto::daemon::{self as wire, CaptureRequest, Empty, PreparedCapture};

use super::{CAPTURE_LIMIT, Vm};
use crate::daemon::vm_id;
use crate::model::{CapacityError, Drive, Error, Manifest, Memory, Result, VmError, stage};
use crate::storage::ManifestRef;
use crate::vm::capture_queue::Charge;
use crate::vm::vmm::Driver;

pub struct Capture {
    pub manifest_ref: ManifestRef,
    pub added_bytes: u64,
}

/// The right to capture a VM now.
pub struct CaptureTurn {
    pub with_memory: bool,
    /// Whether the guest is larger than what the host has left for its changed pages.
    may_not_fit: bool,
    _charge: Option<Charge>,
}

impl CaptureTurn {
    /// A turn that is charged nothing.
    pub fn at_once(with_memory: bool) -> Self {
        Self { with_memory, may_not_fit: false, _charge: None }
    }
}

impl Vm {
    /// Waits until the guest can be stopped at once, and the host has space for its capture. The guest runs meanwhile.
    pub async fn wait_to_capture(&self, outline: &Manifest, with_memory: bool) -> Result<CaptureTurn> {
        let steps = async {
            let mut prepared = self.prepare_capture().await?;
            if !with_memory {
                // Sealing a disk copies nothing.
                return Ok(CaptureTurn::at_once(false));
            }
            let space = async || {
                let measured = self.context.daemon.rpc().measure_capture_space(Empty {}).await;
                measured.map_or(0, |space| space.get_ref().bytes)
            };
            let size = u64::from(outline.size.memory_mib) << 20;
            let charge = self.context.captures.charge(size, space).await;
            if charge.has_waited {
                prepared = self.prepare_capture().await?;
            }
            let short = prepared.space_for_pages.filter(|space| *space < size);
            // The changed pages only become more, and each attempt takes the host's last memory for a moment.
            let too_little = self.space_that_was_too_little.load(Ordering::Relaxed);
            if let Some(space) = short.filter(|space| *space < too_little + too_little / 4) {
                return Err(CapacityError::CaptureTooLarge { space_mib: space >> 20 }.into());
            }
            Ok(CaptureTurn { with_memory, may_not_fit: short.is_some(), _charge: Some(charge) })
        };
        // Nothing is flushed here. The stage has that name in the released metrics.
        stage!("flush", self.abort.run_until_cancelled(steps)).ok_or(VmError::Stopped)?
    }

    /// Stops the guest, and takes what it has changed. Whatever the outcome, `stopped` then says if it has to be let go on.
    /// `outline` gives all of the manifest but its data.
    pub async fn capture(&self, turn: CaptureTurn, outline: &Manifest, stopped: &mut bool) -> Result<Capture> {
        let steps = async {
            let mut driver = self.take_driver().await?;
            *stopped = true;
            stage!("stop", driver.stop())?;
            if !turn.with_memory {
                self.put_back(driver);
                return stage!("capture", self.capture_disk(outline));
            }
            let _capturing = self.context.storage.capturing().await;
            let captured = stage!("capture", self.save(&mut driver, turn.may_not_fit));
            // It is the daemon that is more likely to fail.
            if !matches!(captured, Err(Error::Vm(VmError::Vmm { .. }))) {
                self.put_back(driver);
            }
            let mut captured = captured?;
            let state = self.context.daemon.rpc().collect_state(vm_id(&self.id)).await?.into_inner();
            let layers = std::mem::take(&mut captured.memory_layers);
            // The VMM may have been upgraded since this VM, or this server, started.
            let fingerprint = captured.fingerprint.take().unwrap_or_else(|| self.context.host.fingerprint.clone());
            captured.added_bytes += state.bytes;
            Ok(self.keep(outline, captured, Some(Memory { layers, device_state: state.id, fingerprint })))
        };
        self.within(CAPTURE_LIMIT, steps).await
    }

    /// Captures a guest with its memory, and leaves it stopped.
    pub async fn capture_whole(&self, outline: &Manifest) -> Result<Capture> {
        self.capture(self.wait_to_capture(outline, true).await?, outline, &mut false).await
    }

    /// If the guest's changed pages do not fit, this frees those that were saved, and fails by name.
    async fn save(&self, driver: &mut Driver, may_not_fit: bool) -> Result<wire::Captured> {
        // Only now that the VMM has stopped the guest is it sure to have finished any earlier save.
        let before = if may_not_fit { Some(self.prepare_capture().await?) } else { None };
        match (driver.save(self.take_layers(true)).await, before) {
            (Err(Error::Vm(VmError::NoSpaceForPages)), Some(before)) => {
                if !before.has_saved_pages {
                    self.context.daemon.rpc().discard_saved_pages(vm_id(&self.id)).await?;
                }
                self.space_that_was_too_little.store(before.space_for_pages(), Ordering::Relaxed);
                Err(CapacityError::CaptureTooLarge { space_mib: before.space_for_pages() >> 20 }.into())
            }
            (outcome, _) => outcome.inspect(|_| self.space_that_was_too_little.store(0, Ordering::Relaxed)),
        }
    }

    async fn prepare_capture(&self) -> Result<PreparedCapture> {
        Ok(self.context.daemon.rpc().prepare_capture(vm_id(&self.id)).await?.into_inner())
    }

    /// Captures the disks of a guest that is stopped, or is known to write nothing.
    pub async fn capture_disk(&self, outline: &Manifest) -> Result<Capture> {
        let _capturing = self.context.storage.capturing().await;
        Ok(self.keep(outline, self.take_layers(false).await?, None))
    }

    fn keep(&self, outline: &Manifest, captured: wire::Captured, memory: Option<Memory>) -> Capture {
        let wire::Captured { disk_layers, drive_layers, added_bytes, .. } = captured;
        let drives =
            outline.drives.iter().zip(drive_layers).map(|(drive, stack)| Drive { layers: stack.ids, ..*drive });
        let empty = Manifest { protocol: outline.protocol, ..Manifest::new(outline.size, outline.image.clone()) };
        let manifest_ref =
            self.context.storage.keep(Manifest { disk_layers, memory, drives: drives.collect(), ..empty });
        Capture { manifest_ref, added_bytes }
    }

    async fn take_layers(&self, memory: bool) -> Result<wire::Captured> {
        Ok(self.context.daemon.rpc().capture(CaptureRequest { id: self.id.to_string(), memory }).await?.into_inner())
    }
}
