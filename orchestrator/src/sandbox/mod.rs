//! A sandbox, running or paused. One task owns it: requests, its deadline and its VMM's exit reach that task as events,
//! so any two of them happen in some order, and the sandbox ends exactly once. Only a kill overtakes.

mod actor;
mod create;
mod failures;
mod index;
mod network;
mod operations;
mod reclaim;
mod repeats;
mod reports;
mod rest;
mod sessions;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use aenv_egress::Policy;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, instrument};

pub use self::actor::Life;
use self::actor::SandboxActor;
pub(crate) use self::create::Started;
pub use self::create::{NewFork, NewSandbox};
pub use self::failures::Failure;
pub(crate) use self::failures::Failures;
pub(crate) use self::index::SandboxIndex;
pub use self::index::{Label, Position, Search};
pub(crate) use self::network::Provisions;
pub use self::reclaim::MemoryStatus;
use crate::model::{Error, EventKind, OPERATION, OnTimeout, RequestKey, Result, SandboxInfo};
use crate::node::Node;
use crate::storage::{CheckpointInfo, Durability, ManifestRef, Origin, PublishState};
use crate::vm::{GuestConnector, GuestStream};

#[derive(Debug, Clone, Copy)]
pub struct Pause {
    /// Without it only the disk is kept, and a resume boots.
    pub memory: bool,
    /// Refuse if the guest's agent does not answer.
    pub require_healthy_guest: bool,
    /// For a drain in a cluster: it is to go on as soon as a node has room.
    pub is_eviction: bool,
    /// Return only when it would survive a power cut.
    pub wait_for_disk: bool,
    /// Return only when other nodes can use it.
    pub wait_for_store: bool,
}

impl Default for Pause {
    fn default() -> Self {
        Self {
            memory: true,
            require_healthy_guest: false,
            is_eviction: false,
            wait_for_disk: false,
            wait_for_store: false,
        }
    }
}

#[derive(Debug, Clone)]
pub struct NewSnapshot {
    pub name: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub request_key: Option<RequestKey>,
    /// Without it only the disk is kept, and a start from it boots.
    pub memory: bool,
    /// Return only when it would survive a power cut.
    pub wait_for_disk: bool,
    /// Return only when other nodes can use it.
    pub wait_for_store: bool,
}

impl Default for NewSnapshot {
    fn default() -> Self {
        let (name, metadata, request_key) = Default::default();
        Self { name, metadata, request_key, memory: true, wait_for_disk: false, wait_for_store: false }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Resume {
    /// The least that it gets. If it had more left when it was paused, it keeps that.
    pub timeout: Duration,
    /// It gets the timeout whatever it had left.
    pub may_shorten: bool,
    /// Without it the guest boots from its disk.
    pub memory: bool,
    /// Replaces what the sandbox had.
    pub on_timeout: Option<OnTimeout>,
}

impl Resume {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, may_shorten: false, memory: true, on_timeout: None }
    }
}

/// What traffic meets.
#[derive(Clone)]
enum Gate {
    Open(GuestConnector),
    /// It waits for the outcome.
    Changing,
    Paused(ManifestRef),
    Ended,
}

type Job = Box<dyn for<'a> FnOnce(&'a mut SandboxActor) -> BoxFuture<'a, ()> + Send>;

pub struct Sandbox {
    info: RwLock<Arc<SandboxInfo>>,
    gate: watch::Sender<Gate>,
    jobs: mpsc::Sender<Job>,
    node: Arc<Node>,
    history: Mutex<VecDeque<(Timestamp, EventKind, String)>>,
    last_request: Mutex<Instant>,
    is_held: AtomicBool,
    has_killer: AtomicBool,
    /// Another node has resumed or killed it.
    taken: AtomicBool,
    killed: CancellationToken,
    gone: CancellationToken,
}

impl Sandbox {
    /// Enters a sandbox in the node's table and starts its task. Its VM must be one that `killed` aborts.
    pub(crate) fn run(
        node: &Arc<Node>,
        info: SandboxInfo,
        life: Life,
        killed: CancellationToken,
        is_new: bool,
    ) -> Arc<Self> {
        let (jobs, inbox) = mpsc::channel(16);
        let sandbox = Arc::new(Self {
            info: RwLock::new(info.into()),
            gate: watch::Sender::new(life.gate()),
            jobs,
            node: node.clone(),
            history: Mutex::default(),
            last_request: Instant::now().into(),
            is_held: AtomicBool::new(false),
            has_killer: AtomicBool::new(false),
            taken: AtomicBool::new(false),
            killed,
            gone: CancellationToken::new(),
        });
        node.index.enter(&sandbox);
        if is_new {
            sandbox.announce(EventKind::Created, &sandbox.info().template);
        }
        tokio::spawn(SandboxActor::new(sandbox.clone(), life).run(inbox));
        sandbox
    }

    pub fn info(&self) -> Arc<SandboxInfo> {
        self.info.read().clone()
    }

    /// Of a paused sandbox.
    pub fn durability(&self) -> Option<Durability> {
        if let Gate::Paused(manifest_ref) = &*self.gate.borrow() { Some(manifest_ref.durability()) } else { None }
    }

    /// Counts from now, and may shorten the sandbox's life.
    pub async fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.ask(move |owner| owner.set_timeout(timeout).boxed()).await
    }

    /// Counts from now, and never shortens the sandbox's life.
    pub async fn extend_timeout(&self, timeout: Duration) -> Result<()> {
        self.ask(move |owner| owner.extend_timeout(timeout).boxed()).await
    }

    /// Replaces what it may reach, also for the connections that it has.
    pub async fn set_policy(&self, policy: Policy) -> Result<()> {
        self.node.check_policy(&self.info().team, &policy)?;
        self.ask(move |owner| owner.set_policy(policy).boxed()).await
    }

    pub async fn set_paused_retention(&self, retention: Option<Duration>) -> Result<()> {
        self.ask(move |owner| owner.set_paused_retention(retention).boxed()).await
    }

    /// Makes sure that it runs for at least the timeout. Tells whether it had to be resumed.
    pub async fn ensure_running(&self, resume: Resume) -> Result<bool> {
        self.ask(move |owner| owner.ensure_running(resume).boxed()).await
    }

    /// Fails unless it is paused. After any failure it is as it was.
    pub async fn resume(&self, resume: Resume) -> Result<()> {
        self.ask(move |owner| owner.resume(resume).boxed()).await
    }

    /// If this fails to capture it, it goes on running.
    pub async fn pause(&self, pause: Pause) -> Result<()> {
        let (manifest_ref, offer) = self.ask(move |owner| owner.pause(pause).boxed()).await?;
        self.await_durability(&manifest_ref, &offer, pause).await
    }

    /// Waits until a paused sandbox is on disk, and perhaps in the store.
    pub(crate) async fn secure(&self, wait_for_store: bool) -> Result<()> {
        let (Gate::Paused(manifest_ref), Some(offer)) = (self.gate.borrow().clone(), self.info().pause_record()) else {
            return Ok(());
        };
        self.await_durability(&manifest_ref, &offer, Pause { wait_for_disk: true, wait_for_store, ..Pause::default() })
            .await
    }

    async fn await_durability(&self, manifest_ref: &ManifestRef, offer: &str, pause: Pause) -> Result<()> {
        let done = || "the sandbox is paused".to_owned();
        if pause.wait_for_disk {
            self.store(manifest_ref, done()).await?;
        }
        if pause.wait_for_store {
            let published = self.node.records.publish(offer).await;
            published.map_err(|cause| Error::NotInStore { done: done(), cause: cause.into() })?;
        }
        Ok(())
    }

    /// Returns when its pause is in the store.
    pub async fn share(&self) -> Result<()> {
        self.secure(true).await
    }

    /// Ends it here, as another node has it.
    pub(crate) fn give_way(&self) {
        self.taken.store(true, Ordering::Relaxed);
        self.killed.cancel();
    }

    fn must_stand_still(&self) -> bool {
        self.node.is_fenced(&self.info()) || self.taken.load(Ordering::Relaxed)
    }

    /// Ends a paused sandbox that another node has resumed or killed.
    pub async fn is_still_here(&self) -> bool {
        let is_shared = self
            .info()
            .pause_record()
            .is_some_and(|key| self.node.records.publish_state(&key) != Some(PublishState::Unsent));
        if is_shared && self.ask(|owner| owner.check_offer().boxed()).await.is_err() && self.killed.is_cancelled() {
            self.gone.cancelled().await;
            return false;
        }
        true
    }

    pub async fn snapshot(&self, new: NewSnapshot) -> Result<CheckpointInfo> {
        let (NewSnapshot { wait_for_disk, wait_for_store, .. }, sandbox) = (new.clone(), self.info());
        let (origin, mut info) = match self.node.own_snapshot_for(&sandbox.team, new.request_key.as_ref())? {
            Some(taken) => taken,
            None => {
                if let Some(stored) = self.node.earlier_snapshot_for(&sandbox, new.request_key.as_ref()).await? {
                    return Ok(stored);
                }
                let room = self.node.admit_snapshot(&sandbox.team, new.name.as_deref()).await?;
                let name = self.node.templates.reserve_for_snapshot(&sandbox.team, new.name.as_deref()).await?;
                // The snapshot is taken even if the caller hangs up, so the reservations go with it.
                self.ask(move |owner| owner.snapshot(new).inspect(move |_| drop((room, name))).boxed()).await?
            }
        };
        let done = format!("snapshot {} was taken", info.checkpoint.id);
        if wait_for_disk {
            self.store(&origin.manifest_ref, done.clone()).await?;
            info.durability = Some(Durability::Disk);
        }
        if wait_for_store {
            self.node.publish_snapshot(&info).await.map_err(|cause| Error::NotInStore { done, cause: cause.into() })?;
            info.durability = Some(Durability::Store);
        } else if info.durability == Some(Durability::Store) {
            // It has the data of a stored pause, and only its own records are on their way.
            info = self.node.find_snapshot(&sandbox.team, &info.checkpoint.id).await.unwrap_or(info);
        }
        Ok(info)
    }

    /// Puts it in the state of a snapshot, running. After a failure it is as it was.
    pub async fn rollback(&self, snapshot: &str, timeout: Option<Duration>) -> Result<()> {
        let (_, origin) = self.node.snapshot_origin(&self.info().team, snapshot).await?;
        self.ask(move |owner| owner.rollback(origin, timeout).boxed()).await?;
        self.node.note_rollback(&self.info()).await
    }

    pub(crate) async fn fork_point(&self) -> Result<Origin> {
        self.ask(|owner| owner.fork_point().boxed()).await
    }

    /// Returns when all that it held is free. Of several callers, one succeeds.
    #[instrument(target = OPERATION, name = "kill", skip_all, fields(sandbox_id = self.info().id))]
    pub async fn kill(&self) -> Result<()> {
        let first = !self.has_killer.swap(true, Ordering::Relaxed);
        self.killed.cancel();
        self.gone.cancelled().await;
        if first && !self.taken.load(Ordering::Relaxed) { Ok(()) } else { Err(self.not_found()) }
    }

    /// Connects to a port in the guest, also one that is bound to its loopback only, unless it hides those.
    pub async fn connect(&self, port: u16) -> Result<GuestStream> {
        self.connector().await?.connect_for_user(port, !self.info().ingress.hides_loopback).await
    }

    /// Waits until traffic can reach the guest, which may take a resume.
    pub async fn connector(&self) -> Result<GuestConnector> {
        *self.last_request.lock() = Instant::now();
        loop {
            let mut gate = self.gate.subscribe();
            let gate = gate.wait_for(|gate| !matches!(gate, Gate::Changing)).await.map(|gate| gate.clone());
            match gate {
                Ok(Gate::Open(connector)) => return Ok(connector),
                Ok(Gate::Paused(_)) => self.ask(|owner| owner.wake().boxed()).await?,
                _ => return Err(self.not_found()),
            }
        }
    }

    async fn store(&self, manifest_ref: &ManifestRef, done: String) -> Result<()> {
        self.node
            .context
            .storage
            .store(manifest_ref)
            .await
            .map_err(|cause| Error::NotOnDisk { done, cause: cause.into() })
    }

    /// The work runs to its end even if the caller stops waiting.
    async fn ask<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut SandboxActor) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        let ((reply, outcome), caller) = (oneshot::channel(), Span::current());
        let job: Job = Box::new(|owner| work(owner).instrument(caller).map(|result| drop(reply.send(result))).boxed());
        let _ = self.jobs.send(job).await;
        match outcome.await {
            Ok(Err(_)) if self.killed.is_cancelled() => Err(self.not_found()),
            Ok(result) => result,
            Err(_) => Err(self.not_found()),
        }
    }

    fn not_found(&self) -> Error {
        self.node.not_found(&self.info().id)
    }
}
