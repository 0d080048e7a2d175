//! All that a sandbox's actor needs from the rest of the node. Its tests put fakes behind these traits.

use std::sync::Arc;
use std::time::Duration;

use aenv_egress::Policy;
use aenv_proto::guest::Protocol;
use async_trait::async_trait;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use super::index::SandboxIndex;
use crate::capacity::Admission;
use crate::concurrency::{KeyGuard, Pinned};
use crate::model::{
    Checkpoint, CheckpointId, Error, Event, EventKind, LastPause, Manifest, RequestKey, Result, SandboxId, SandboxInfo,
    Team, VmId,
};
use crate::storage::{CheckpointInfo, ManifestRef, Origin};
use crate::vm::{Capture, CaptureTurn, GuestConnector, Start};

/// What the actors of a node share, apart from [`Vms`].
pub struct Dependencies {
    pub records: Arc<dyn Records>,
    pub ownership: Arc<dyn Ownership>,
    pub clock: Arc<dyn Clock>,
    pub admission: Arc<Admission>,
    pub index: Arc<SandboxIndex>,
    pub events: broadcast::Sender<Arc<Event>>,
}

/// The wall clock, by which deadlines are stored.
pub trait Clock: Send + Sync {
    fn now(&self) -> Timestamp;
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }
}

/// Makes VMs, and tells the volume server what has become of their guests.
#[async_trait]
pub trait Vms: Send + Sync + 'static {
    type Vm: SandboxVm;

    /// Names a VM, and starts nothing. `abort` ends any start or capture of that VM.
    fn new_vm(&self, abort: CancellationToken) -> Self::Vm;
    /// Does the same for a VM that may come from the warm pool, and that the caller must then start in this way.
    fn vm_for(&self, manifest: &ManifestRef, start: Start, abort: CancellationToken) -> Self::Vm;
    /// Waits in the start queue. The start has its turn until the result is dropped.
    async fn wait_to_start(&self, manifest: &ManifestRef) -> Box<dyn Send>;
    /// Hosts with the same fingerprint can restore each other's snapshots.
    fn fingerprint(&self) -> String;

    /// Fails unless this node has every volume that the sandbox mounts.
    fn require_volumes(&self, sandbox: &SandboxInfo) -> Result<()>;
    /// While a guest is stopped, others may take its locks.
    fn set_volumes_stopped(&self, sandbox: &SandboxInfo, is_stopped: bool);
    fn sync_volumes_soon(&self, sandbox: &SandboxInfo);
    /// Frees the locks and open files of a guest that will never run again.
    async fn forget_volume_client(&self, sandbox: &SandboxInfo);
}

/// One VM, from its start until it is destroyed.
#[async_trait]
pub trait SandboxVm: Send + Sync + Sized + 'static {
    fn id(&self) -> &VmId;
    fn connector(&self) -> &GuestConnector;

    /// Starts the sandbox's guest, and returns the protocol level of its agent. With `new_identity` the guest gets the
    /// sandbox's token and variables even if it was restored. A start that fails leaves nothing behind.
    async fn start_as(
        &mut self,
        sandbox: &SandboxInfo,
        manifest: &ManifestRef,
        start: Start,
        new_identity: bool,
    ) -> Result<Protocol>;
    /// Loads a capture of `former` into the same network slot, and leaves the guest stopped.
    async fn load_beside(&self, former: &Self, manifest: &ManifestRef) -> Result<()>;
    /// Takes the connections of `former`, after [`Self::load_beside`]. Returns whether packets reach this VM already.
    async fn take_network_of(&mut self, former: &mut Self) -> bool;

    /// Waits, while the guest runs on, until it can be captured. This is safe to cancel.
    async fn wait_to_capture(&self, outline: &Manifest, memory: bool) -> Result<CaptureTurn>;
    /// Stops the guest and takes what it has changed. Whatever the outcome, `stopped` then says whether it is stopped.
    async fn capture(&self, turn: CaptureTurn, outline: &Manifest, stopped: &mut bool) -> Result<Capture>;
    async fn stop_vcpus(&self) -> Result<()>;
    /// Returns how long the guest's clock stood still, if that is known. It can be tried again.
    async fn resume_vcpus(&self) -> Result<Option<Duration>>;
    /// Moves the guest's clock forward by `lag` in the background, or sets it if the lag is unknown.
    fn correct_clock(&self, lag: Option<Duration>);
    async fn ask_agent(&self, request: AgentRequest) -> Result<()>;
    fn set_policy(&self, policy: Policy);

    /// Waits for the guest's next report of a process that it has killed for lack of memory.
    async fn out_of_memory(&self) -> String;
    /// Resolves, with the cause, when the VM has ended.
    fn exit(&self) -> BoxFuture<'static, Error>;
    async fn destroy(&self);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AgentRequest {
    CheckHealth,
    SyncDisk,
    /// Makes the guest trust the authority that signs intercepted hosts.
    TrustAuthority,
}

/// What this node remembers: sandboxes, checkpoints and failures.
#[async_trait]
pub trait Records: Send + Sync {
    /// Writes a sandbox's record. This is the one write with which an operation takes effect.
    async fn save(&self, sandbox: &SandboxInfo) -> Result<()>;
    async fn delete(&self, id: &SandboxId) -> Result<()>;
    /// Returns when the writes so far would survive a power cut.
    async fn sync(&self) -> Result<()>;

    /// Returns when the data of a capture would survive a power cut.
    async fn persist(&self, manifest: &ManifestRef) -> Result<()>;
    fn persist_soon(&self, manifest: &ManifestRef);
    fn collect_garbage_soon(&self);

    fn pin_checkpoint(&self, id: &CheckpointId) -> Option<Pinned<Checkpoint>>;
    async fn add_checkpoint(&self, origin: &Origin, name: Option<String>) -> Result<CheckpointInfo>;
    /// Sends a snapshot on its way to the store.
    async fn share_snapshot(&self, snapshot: &CheckpointInfo) -> Result<()>;
    /// The snapshot that an earlier request with the same idempotency key has taken here.
    fn snapshot_for(&self, team: &Team, key: Option<&RequestKey>) -> Result<Option<(Origin, CheckpointInfo)>>;

    async fn add_failure(&self, sandbox: &SandboxInfo, cause: String);
    /// The error for a sandbox that has ended, with the cause if it has failed.
    fn not_found(&self, id: &str) -> Error;
}

/// Keeps two nodes from running one sandbox. Each pause has a shared record, which `pause` names by its key, and a
/// node must claim that record before it resumes or ends the pause.
#[async_trait]
pub trait Ownership: Send + Sync {
    /// Whether other nodes would recover this one's sandboxes if it died.
    fn is_in_cluster(&self) -> bool;
    /// Whether the sandbox must stay stopped, because another node may be about to recover it.
    fn is_fenced(&self, sandbox: &SandboxInfo) -> bool;

    fn new_pause_id(&self) -> String;
    /// Writes the shared record of a paused sandbox, which reaches the store later.
    async fn share_pause(&self, sandbox: &SandboxInfo, manifest: &ManifestRef) -> Result<()>;
    /// Returns when the store has the record.
    async fn publish_pause(&self, pause: &str) -> Result<()>;
    /// Gives a change of the record a moment to reach the store.
    async fn settle_pause(&self, pause: &str);
    /// Drops this node's copy of the record, and leaves the store alone.
    async fn forget_pause(&self, pause: &str) -> Result<()>;
    /// Deletes the record of a pause that this node has resumed.
    async fn retract_pause(&self, pause: &str) -> Result<()>;
    /// Deletes a pause that was kept for a recovery.
    async fn delete_last_pause(&self, pause: &LastPause);
    fn may_be_known_elsewhere(&self, pause: &str) -> bool;
    /// The record as it is now, or `None` if another node has resumed or killed the sandbox.
    async fn reread_pause(&self, pause: &str) -> Result<Option<SandboxInfo>>;

    /// `None` if another node has resumed or killed the sandbox.
    async fn claim(&self, pause: String) -> Result<Option<Claim>>;
    /// After a resume has failed, lets another node try.
    async fn release_claim(&self, claim: Claim);
    /// Ends a pause for good. Returns false if another node had taken the sandbox first.
    async fn withdraw(&self, pause: String, is_known_taken: bool) -> bool;

    /// Returns when a recovery would no longer give the branch that a rollback has left.
    async fn note_rollback(&self, sandbox: &SandboxInfo) -> Result<()>;
    /// Keeps a sandbox that has ended from being recovered later.
    async fn note_end(&self, sandbox: &SandboxInfo, ending: EventKind);
}

/// The right to resume a pause.
pub struct Claim {
    /// The key of the pause's record.
    pub pause: String,
    pub is_in_store: bool,
    /// Keeps the record from being sent or fetched meanwhile.
    pub _lock: KeyGuard,
}
