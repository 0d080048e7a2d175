//! One run of a VMM.

mod capture;
mod start;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use aenv_egress::{Outside, Policy};
use aenv_proto::daemon::{Console, Host};
use aenv_proto::guest::{Protocol, VolumeMount};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use self::capture::{Capture, CaptureTurn};
pub use self::start::{Restored, Start};
use super::capture_queue::CaptureQueue;
use super::connector::GuestConnector;
use super::egress::EgressPort;
use super::mounts::VolumeMounter;
use super::vmm::{DiskRate, Driver};
use crate::daemon::{Daemon, vm_id};
use crate::model::{Error, Result, Team, VmError, VmId, stage};
use crate::storage::{RemoteStorage, Storage};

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
    pub captures: Arc<CaptureQueue>,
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
    /// The bytes into which its changed pages did not fit at the last capture, or 0.
    space_that_was_too_little: AtomicU64,
    /// This is cancelled once the VMM can no longer stop or resume the guest.
    stuck: CancellationToken,
}

impl Vm {
    /// Starts nothing.
    pub fn new(context: &VmContext, id: VmId, abort: CancellationToken) -> Self {
        let connector = GuestConnector::new(context.daemon.clone(), id.clone());
        let (egress, disk_rate, driver, lacks_slot, space_that_was_too_little, stuck) = Default::default();
        let context = context.clone();
        Self { connector, id, egress, context, disk_rate, driver, abort, lacks_slot, space_that_was_too_little, stuck }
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
        if let Some(Ok(Err(Error::Vm(VmError::StuckVcpu)))) = outcome {
            self.stuck.cancel();
        }
        outcome.ok_or(VmError::Stopped)?.unwrap_or(Err(VmError::TooSlow(limit).into()))
    }

    /// Resolves, with the cause, when the VM has ended or is of no more use.
    pub fn exit(&self) -> impl Future<Output = Error> + use<> {
        let (daemon, id, stuck) = (self.context.daemon.clone(), self.id.clone(), self.stuck.clone());
        async move {
            match stuck.run_until_cancelled(daemon.wait(&id)).await {
                Some(Some(console)) => explain(VmError::Stopped.into(), console),
                Some(None) => VmError::Vanished.into(),
                None => VmError::StuckVcpu.into(),
            }
        }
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
