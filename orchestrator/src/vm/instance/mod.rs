//! One run of a VMM.

mod start;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aenv_egress::{Outside, Policy};
use aenv_proto::daemon::{self as wire, CaptureRequest, Console, Host};
use aenv_proto::guest::{Protocol, VolumeMount};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use self::start::{Restored, Start};
use super::connector::GuestConnector;
use super::egress::EgressPort;
use super::mounts::VolumeMounter;
use super::vmm::{DiskRate, Driver};
use crate::daemon::{Daemon, vm_id};
use crate::model::{Drive, Error, Manifest, Memory, Result, Team, VmError, VmId, stage};
use crate::storage::{ManifestRef, RemoteStorage, Storage};

/// A capture takes as long as copying the memory that has changed.
const CAPTURE_LIMIT: Duration = Duration::from_secs(600);
const CONSOLE_LINES: usize = 15;

/// What all VMs share.
#[derive(Clone)]
pub struct VmContext {
    pub daemon: Daemon,
    pub host: Arc<Host>,
    pub storage: Arc<Storage>,
    pub remote: Arc<RemoteStorage>,
    pub outside: Arc<Outside>,
    pub volumes: VolumeMounter,
    /// The limit on each disk of a sandbox. The VMs of builds have none.
    pub disk_rate: DiskRate,
}

pub struct Vm {
    pub id: VmId,
    pub connector: GuestConnector,
    /// Without an egress port, the guest's packets have nowhere to go.
    pub egress: Option<EgressPort>,
    pub context: VmContext,
    disk_rate: DiskRate,
    /// Kept between uses that went well, so that a stopped guest can go on even while the daemon is away.
    driver: Mutex<Option<Driver>>,
    /// Ends a start or a capture that is under way.
    pub abort: CancellationToken,
    /// Its slot's packets may still go to a predecessor.
    lacks_slot: AtomicBool,
}

pub struct Capture {
    pub manifest_ref: ManifestRef,
    pub added_bytes: u64,
}

impl Vm {
    /// Starts nothing.
    pub fn new(context: &VmContext, id: VmId, abort: CancellationToken) -> Self {
        let connector = GuestConnector::new(context.daemon.clone(), id.clone());
        let (egress, disk_rate, driver, lacks_slot) = Default::default();
        Self { connector, id, egress, context: context.clone(), disk_rate, driver, abort, lacks_slot }
    }

    /// Describes the VM of a sandbox, whose disks have a rate limit. This starts nothing.
    pub fn for_sandbox(context: &VmContext, id: VmId, abort: CancellationToken) -> Self {
        Self { disk_rate: context.disk_rate, ..Self::new(context, id, abort) }
    }

    /// Gives the guest a way out under that policy, and its volumes under the name `client`. This comes before its start.
    pub fn attach_egress(&mut self, team: &Team, policy: &Policy, client: &str, volumes: &[VolumeMount]) {
        let mounts = self.context.volumes.mounts(client, volumes);
        self.egress = Some(EgressPort::new(&self.context, &self.connector, team, policy, mounts));
    }

    /// Takes over a VM that an earlier server started.
    pub fn adopted(self, protocol: Protocol) -> Self {
        self.connector.set_protocol(protocol);
        Self { lacks_slot: true.into(), ..self }
    }

    /// Takes the connections of a VM whose slot it has joined, so that they outlive that.
    pub fn inherit(&mut self, former: &mut Self) {
        std::mem::swap(&mut self.connector, &mut former.connector);
        self.connector.pass_to(&self.id);
        (self.egress, self.lacks_slot) = (former.egress.take(), true.into());
    }

    pub async fn take_slot(&self) -> Result<()> {
        if self.lacks_slot.load(Ordering::Relaxed) {
            self.context.daemon.rpc().take_slot(vm_id(&self.id)).await?;
            self.lacks_slot.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Stops the guest, and takes what it has changed. Whatever the outcome, `stopped` then says if it has to be let go on.
    /// `outline` gives all of the manifest but its data.
    pub async fn capture(&self, outline: &Manifest, memory: bool, stopped: &mut bool) -> Result<Capture> {
        let steps = async {
            // Nothing is flushed here. The stage has that name in the released metrics.
            stage!("flush", self.context.daemon.rpc().prepare_capture(vm_id(&self.id)))?;
            let mut driver = self.take_driver().await?;
            *stopped = true;
            stage!("stop", driver.stop())?;
            if !memory {
                self.put_back(driver);
                return stage!("capture", self.capture_disk(outline));
            }
            let _capturing = self.context.storage.capturing().await;
            let captured = stage!("capture", driver.save(self.take_layers(true)));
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

    pub async fn stop(&self) -> Result<()> {
        let steps = async {
            let mut driver = self.take_driver().await?;
            driver.stop().await.inspect(|()| self.put_back(driver))
        };
        self.within(CAPTURE_LIMIT, steps).await
    }

    /// Lets the guest go on, and returns how far its clock has fallen behind, if that is known. It can be tried again.
    pub async fn resume_vcpus(&self) -> Result<Option<Duration>> {
        let steps = async {
            self.take_slot().await?;
            let mut driver = self.take_driver().await?;
            stage!("continue", driver.resume_vcpus()).inspect(|_| self.put_back(driver))
        };
        self.within(CAPTURE_LIMIT, steps).await
    }

    /// Runs `steps` until they end, `limit` passes or the VM is no longer wanted.
    pub async fn within<T>(&self, limit: Duration, steps: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.abort.run_until_cancelled(tokio::time::timeout(limit, steps)).await;
        outcome.ok_or(VmError::Stopped)?.unwrap_or(Err(VmError::TooSlow(limit).into()))
    }

    /// Works like [`Self::within`], and also ends when the VMM exits.
    pub async fn while_alive<T>(&self, limit: Duration, steps: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = self.within(limit, steps) => outcome,
            _ = self.context.daemon.wait(&self.id) => Err(VmError::Stopped.into()),
        }
    }

    pub async fn destroy(&self) -> Console {
        self.connector.disconnect();
        let console = self.context.daemon.destroy(&self.id).await;
        self.context.storage.tidy_soon();
        console
    }

    async fn take_layers(&self, memory: bool) -> Result<wire::Captured> {
        Ok(self.context.daemon.rpc().capture(CaptureRequest { id: self.id.to_string(), memory }).await?.into_inner())
    }

    async fn take_driver(&self) -> Result<Driver> {
        let kept = self.driver.lock().take();
        match kept {
            Some(driver) => Ok(driver),
            None => Driver::connect(&self.context.daemon, &self.context.host, &self.id).await,
        }
    }

    fn put_back(&self, driver: Driver) {
        *self.driver.lock() = Some(driver);
    }
}

/// Adds what the daemon knows to an error. A storage error is the cause of whatever else was seen.
pub fn explain(error: Error, console: Console) -> Error {
    if !console.storage_error.is_empty() {
        return VmError::Storage(console.storage_error).into();
    }
    let printable = printable(&console.tail);
    let mut lines: Vec<&str> = printable.lines().filter(|line| !line.is_empty()).collect();
    // The stack trace that follows a panic would push its reason out.
    if let Some(panic) = lines.iter().rposition(|line| line.contains("Kernel panic")) {
        lines.truncate(panic + 1);
    }
    match &lines[lines.len().saturating_sub(CONSOLE_LINES)..] {
        [] => error,
        last => VmError::WithConsole { cause: error.into(), console: last.join("\n") }.into(),
    }
}

/// Makes text that a guest chose safe for logs and terminals.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "")
}
