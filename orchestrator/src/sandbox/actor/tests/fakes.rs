//! A node without VMs, disks or a store. Each call that can fail is a step, which a test may make fail or panic.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_egress::Policy;
use aenv_proto::guest::Protocol;
use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use rand::prelude::*;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::concurrency::{KeyedLocks, Pinned};
use crate::daemon::Daemon;
use crate::model::{
    Checkpoint, CheckpointId, DaemonError, Error, EventKind, LastPause, Manifest, Memory, RequestKey, Result,
    SandboxError, SandboxId, SandboxInfo, Team, VmError, VmId, random_id,
};
use crate::sandbox::dependencies::{AgentRequest, Claim, Clock, Ownership, Records, SandboxVm, Vms};
use crate::storage::{CheckpointInfo, ManifestEntry, ManifestRef, Origin};
use crate::vm::{Capture, CaptureTurn, GuestConnector, Start};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Error,
    Panic,
}

#[derive(Default)]
pub struct World {
    /// The steps so far, by name.
    pub steps: Vec<&'static str>,
    /// What happens at the step with that number.
    pub faults: HashMap<usize, Fault>,
    /// The VMs that exist, by id.
    pub vms: HashMap<VmId, VmState>,
    pub record: Option<SandboxInfo>,
    pub failure: Option<String>,
    /// The shared records of pauses, by key.
    pub pauses: HashMap<String, SharedPause>,
    pub is_fenced: bool,
}

pub struct VmState {
    pub is_running: bool,
    pub exit: CancellationToken,
}

pub struct SharedPause {
    info: SandboxInfo,
    pub claimant: Option<Claimant>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Claimant {
    ThisNode,
    Another,
}

#[derive(Clone)]
pub struct FakeNode {
    pub world: Arc<Mutex<World>>,
    rng: Arc<Mutex<SmallRng>>,
    started: Instant,
    daemon: Daemon,
}

impl FakeNode {
    /// The seed decides how long each step takes.
    pub fn new(seed: u64) -> Self {
        let (rng, daemon) = (Mutex::new(SmallRng::seed_from_u64(seed)), Daemon::at(Path::new("/nonexistent")).unwrap());
        Self { world: Arc::default(), rng: rng.into(), started: Instant::now(), daemon }
    }

    async fn step(&self, name: &'static str) -> Result<()> {
        let millis = self.rng.lock().random_range(0..20);
        tokio::time::sleep(Duration::from_millis(millis)).await;
        let fault = {
            let mut world = self.world.lock();
            world.steps.push(name);
            world.faults.get(&(world.steps.len() - 1)).copied()
        };
        match fault {
            None => Ok(()),
            Some(Fault::Error) => Err(DaemonError::Failed(format!("{name} was made to fail")).into()),
            // Unlike `panic!`, this prints nothing.
            Some(Fault::Panic) => std::panic::resume_unwind(Box::new(format!("{name} was made to panic"))),
        }
    }

    pub fn vm_named(&self, id: VmId, abort: CancellationToken) -> FakeVm {
        let connector = GuestConnector::new(self.daemon.clone(), id.clone());
        FakeVm { id, node: self.clone(), connector, abort, exit: CancellationToken::new() }
    }
}

pub fn manifest(outline: Manifest, with_memory: bool) -> ManifestRef {
    let memory = Memory { layers: Vec::new(), device_state: String::new(), fingerprint: String::new() };
    ManifestEntry::fake(&random_id(), Manifest { memory: with_memory.then_some(memory), ..outline })
}

impl Clock for FakeNode {
    fn now(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + self.started.elapsed()
    }
}

pub struct FakeVm {
    id: VmId,
    node: FakeNode,
    connector: GuestConnector,
    abort: CancellationToken,
    exit: CancellationToken,
}

impl FakeVm {
    pub fn launch(&self, is_running: bool) {
        self.node.world.lock().vms.insert(self.id.clone(), VmState { is_running, exit: self.exit.clone() });
    }

    async fn step(&self, name: &'static str) -> Result<()> {
        let outcome = self.abort.run_until_cancelled(self.node.step(name)).await;
        outcome.filter(|_| !self.exit.is_cancelled()).unwrap_or(Err(VmError::Stopped.into()))
    }

    /// Like a real VM, it exists while it starts, and destroys itself if that fails.
    async fn start(&self, name: &'static str, is_running: bool) -> Result<()> {
        self.launch(is_running);
        let outcome = self.step(name).await;
        if outcome.is_err() {
            self.destroy().await;
        }
        outcome
    }

    fn set_running(&self, is_running: bool) {
        self.node.world.lock().vms.get_mut(&self.id).expect("the VM exists").is_running = is_running;
    }
}

#[async_trait]
impl Vms for FakeNode {
    type Vm = FakeVm;

    fn new_vm(&self, abort: CancellationToken) -> FakeVm {
        self.vm_named(VmId::random(), abort)
    }

    fn vm_for(&self, _: &ManifestRef, _: Start, abort: CancellationToken) -> FakeVm {
        self.new_vm(abort)
    }

    async fn wait_to_start(&self, _: &ManifestRef) -> Box<dyn Send> {
        Box::new(())
    }

    fn fingerprint(&self) -> String {
        String::new()
    }

    fn require_volumes(&self, _: &SandboxInfo) -> Result<()> {
        Ok(())
    }

    fn set_volumes_stopped(&self, _: &SandboxInfo, _: bool) {}

    fn sync_volumes_soon(&self, _: &SandboxInfo) {}

    async fn forget_volume_client(&self, _: &SandboxInfo) {}
}

#[async_trait]
impl SandboxVm for FakeVm {
    fn id(&self) -> &VmId {
        &self.id
    }

    fn connector(&self) -> &GuestConnector {
        &self.connector
    }

    async fn start_as(&mut self, info: &SandboxInfo, _: &ManifestRef, _: Start, _: bool) -> Result<Protocol> {
        if let Some(pause) = info.pause_record() {
            let claimant = self.node.world.lock().pauses[&pause].claimant;
            assert_eq!(claimant, Some(Claimant::ThisNode), "a pause was started without its claim");
        }
        self.start("start", true).await.map(|()| Protocol::CURRENT)
    }

    async fn load_beside(&self, _: &Self, _: &ManifestRef) -> Result<()> {
        self.start("load", false).await
    }

    async fn take_network_of(&mut self, former: &mut Self) -> bool {
        std::mem::swap(&mut self.connector, &mut former.connector);
        self.step("take the network").await.is_ok()
    }

    async fn wait_to_capture(&self, _: &Manifest, memory: bool) -> Result<CaptureTurn> {
        self.step("wait to capture").await.map(|()| CaptureTurn::at_once(memory))
    }

    async fn capture(&self, turn: CaptureTurn, outline: &Manifest, stopped: &mut bool) -> Result<Capture> {
        *stopped = true;
        self.set_running(false);
        self.step("capture").await?;
        Ok(Capture { manifest_ref: manifest(outline.clone(), turn.with_memory), added_bytes: 0 })
    }

    async fn stop_vcpus(&self) -> Result<()> {
        self.set_running(false);
        self.step("stop").await
    }

    async fn resume_vcpus(&self) -> Result<Option<Duration>> {
        self.step("resume the vCPUs").await?;
        self.set_running(true);
        Ok(Some(Duration::ZERO))
    }

    fn correct_clock(&self, _: Option<Duration>) {}

    async fn ask_agent(&self, _: AgentRequest) -> Result<()> {
        self.step("ask the agent").await
    }

    fn set_policy(&self, _: Policy) {}

    async fn out_of_memory(&self) -> String {
        std::future::pending().await
    }

    fn exit(&self) -> BoxFuture<'static, Error> {
        self.exit.clone().cancelled_owned().map(|()| VmError::Stopped.into()).boxed()
    }

    async fn destroy(&self) {
        self.exit.cancel();
        self.node.world.lock().vms.remove(&self.id);
    }
}

#[async_trait]
impl Records for FakeNode {
    async fn save(&self, sandbox: &SandboxInfo) -> Result<()> {
        self.step("save").await?;
        self.world.lock().record = Some(sandbox.clone());
        Ok(())
    }

    async fn delete(&self, _: &SandboxId) -> Result<()> {
        self.world.lock().record = None;
        Ok(())
    }

    async fn sync(&self) -> Result<()> {
        Ok(())
    }

    async fn persist(&self, _: &ManifestRef) -> Result<()> {
        Ok(())
    }

    fn persist_soon(&self, _: &ManifestRef) {}

    fn collect_garbage_soon(&self) {}

    fn pin_checkpoint(&self, _: &CheckpointId) -> Option<Pinned<Checkpoint>> {
        None
    }

    async fn add_checkpoint(&self, origin: &Origin, name: Option<String>) -> Result<CheckpointInfo> {
        self.step("add the checkpoint").await?;
        let checkpoint = origin.checkpoint.as_ref().unwrap().pinnable().value();
        Ok(CheckpointInfo { checkpoint, name, durability: None })
    }

    async fn share_snapshot(&self, _: &CheckpointInfo) -> Result<()> {
        self.step("share the snapshot").await
    }

    fn snapshot_for(&self, _: &Team, _: Option<&RequestKey>) -> Result<Option<(Origin, CheckpointInfo)>> {
        Ok(None)
    }

    async fn add_failure(&self, _: &SandboxInfo, cause: String) {
        self.world.lock().failure = Some(cause);
    }

    fn not_found(&self, id: &str) -> Error {
        SandboxError::NotFound { id: id.to_owned(), ended: self.world.lock().failure.clone() }.into()
    }
}

#[async_trait]
impl Ownership for FakeNode {
    fn is_in_cluster(&self) -> bool {
        true
    }

    fn is_fenced(&self, _: &SandboxInfo) -> bool {
        self.world.lock().is_fenced
    }

    fn new_pause_id(&self) -> String {
        random_id()
    }

    async fn share_pause(&self, sandbox: &SandboxInfo, _: &ManifestRef) -> Result<()> {
        self.step("share the pause").await?;
        let (pauses, key) = (&mut self.world.lock().pauses, sandbox.pause_record().unwrap());
        let claimant = pauses.get(&key).and_then(|pause| pause.claimant);
        pauses.insert(key, SharedPause { info: sandbox.clone(), claimant });
        Ok(())
    }

    async fn publish_pause(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn settle_pause(&self, _: &str) {}

    async fn forget_pause(&self, pause: &str) -> Result<()> {
        self.world.lock().pauses.remove(pause);
        Ok(())
    }

    async fn retract_pause(&self, pause: &str) -> Result<()> {
        self.forget_pause(pause).await
    }

    async fn delete_last_pause(&self, pause: &LastPause) {
        self.world.lock().pauses.remove(&pause.key);
    }

    fn may_be_known_elsewhere(&self, _: &str) -> bool {
        true
    }

    async fn reread_pause(&self, pause: &str) -> Result<Option<SandboxInfo>> {
        self.step("reread the pause").await?;
        let shared = &self.world.lock().pauses[pause];
        Ok((shared.claimant != Some(Claimant::Another)).then(|| shared.info.clone()))
    }

    async fn claim(&self, pause: String) -> Result<Option<Claim>> {
        self.step("claim").await?;
        let _lock = KeyedLocks::default().lock(&pause).await;
        let claimant = *self.world.lock().pauses.get_mut(&pause).unwrap().claimant.get_or_insert(Claimant::ThisNode);
        Ok((claimant == Claimant::ThisNode).then_some(Claim { pause, is_in_store: true, _lock }))
    }

    async fn release_claim(&self, claim: Claim) {
        self.world.lock().pauses.get_mut(&claim.pause).unwrap().claimant = None;
    }

    async fn withdraw(&self, pause: String, is_known_taken: bool) -> bool {
        let shared = self.world.lock().pauses.remove(&pause).unwrap();
        !is_known_taken && shared.claimant != Some(Claimant::Another)
    }

    async fn note_rollback(&self, _: &SandboxInfo) -> Result<()> {
        Ok(())
    }

    async fn note_end(&self, sandbox: &SandboxInfo, _: EventKind) {
        if let Some(pause) = &sandbox.last_pause {
            self.delete_last_pause(pause).await;
        }
    }
}
