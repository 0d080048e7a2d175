//! Finding this node's sandboxes, and the operations on one that also need other services.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aenv_egress::Policy;
use aenv_proto::daemon::Blobs;
use aenv_service::tasks::{run_to_completion, spawn_background};
use futures_util::future::BoxFuture;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use super::actor::{Command, Interrupt, PausedState, Reclaimed, Run, State, spawn_actor};
use super::dependencies::Dependencies;
use super::failures::{Failure, Failures};
use super::handle::Sandbox;
use super::index::Search;
use super::node_vms::NodeVms;
use super::requests::NewSnapshot;
use crate::concurrency::{KeyedLocks, SingleFlight};
use crate::model::{Error, Event, RecordedState, Result, SandboxInfo, Team};
use crate::secrets::Secrets;
use crate::snapshots::SnapshotService;
use crate::storage::{CheckpointInfo, Durability, LoadedManifests};
use crate::templates::TemplateService;
use crate::vm::{EgressPort, Vm};

/// By then a guest that was moved has faulted in what it needs to idle, and with that much that it does not need.
const SETTLED_AFTER: Duration = Duration::from_secs(15);
const FENCE_POLL: Duration = Duration::from_millis(200);

pub struct SandboxService {
    pub(crate) shared: Arc<Dependencies>,
    pub(crate) vms: Arc<NodeVms>,
    pub(crate) failures: Arc<Failures>,
    pub(crate) templates: Arc<TemplateService>,
    pub(crate) snapshots: Arc<SnapshotService>,
    pub(crate) secrets: Arc<Secrets>,
    /// The creates under way that have an idempotency key.
    pub(crate) creates: SingleFlight<Arc<Sandbox>>,
    /// These locks do the same for forks.
    pub(crate) forks: KeyedLocks,
    /// How often a guest has given its memory back since the server started.
    pub(crate) reclaims: AtomicU64,
}

impl SandboxService {
    /// Finds a sandbox of any team. The error may quote the guest's console, and so is not for strangers.
    pub fn get(&self, id: &str) -> Result<Arc<Sandbox>> {
        self.shared.index.get(id).ok_or_else(|| self.shared.records.not_found(id))
    }

    pub fn all(&self) -> Vec<Arc<SandboxInfo>> {
        self.visible_to(&Team::Operator)
    }

    pub fn visible_to(&self, team: &Team) -> Vec<Arc<SandboxInfo>> {
        self.search(Search::by(team), |_| true)
    }

    pub fn search(&self, search: Search, fits: impl Fn(&SandboxInfo) -> bool) -> Vec<Arc<SandboxInfo>> {
        self.shared.index.search(search, fits)
    }

    /// The failed sandboxes that the team may see, in no order.
    pub fn failed(&self, team: &Team) -> Vec<Arc<Failure>> {
        self.failures.list(team)
    }

    /// Finds a failed sandbox of any team.
    pub fn failure(&self, id: &str) -> Option<Arc<Failure>> {
        self.failures.get(id)
    }

    /// The events of all sandboxes from now on.
    pub fn events(&self) -> broadcast::Receiver<Arc<Event>> {
        self.shared.events.subscribe()
    }

    /// Yields from now on the id of each sandbox that starts, ends, pauses or resumes.
    pub fn changes(&self) -> broadcast::Receiver<Arc<str>> {
        self.shared.index.changes.subscribe()
    }

    /// Replaces what the sandbox may reach, also for the connections that it has.
    pub async fn set_policy(&self, sandbox: &Sandbox, policy: Policy) -> Result<()> {
        self.secrets.check_policy(&sandbox.info().team, &policy)?;
        sandbox.ask(|reply| Command::SetPolicy(policy, reply)).await
    }

    pub async fn snapshot(&self, sandbox: &Sandbox, new: NewSnapshot) -> Result<CheckpointInfo> {
        let (NewSnapshot { wait_for_disk, wait_for_store, .. }, info) = (new.clone(), sandbox.info());
        let (origin, mut snapshot) = match self.snapshots.taken_here_for(&info.team, new.request_key.as_ref())? {
            Some(taken) => taken,
            None => {
                if let Some(stored) = self.snapshots.taken_elsewhere_for(&info, new.request_key.as_ref()).await? {
                    return Ok(stored);
                }
                let quota = self.snapshots.admit(&info.team, new.name.as_deref()).await?;
                let name = self.templates.reserve_for_snapshot(&info.team, new.name.as_deref()).await?;
                sandbox.ask(|reply| Command::Snapshot(new, Box::new((quota, name)), reply)).await?
            }
        };
        let done = format!("snapshot {} was taken", snapshot.checkpoint.id);
        if wait_for_disk {
            let stored = self.shared.records.persist(&origin.manifest_ref).await;
            stored.map_err(|cause| Error::NotOnDisk { done: done.clone(), cause: cause.into() })?;
            snapshot.durability = Some(Durability::Disk);
        }
        if wait_for_store {
            self.snapshots.publish(&snapshot).await.map_err(|cause| Error::NotInStore { done, cause: cause.into() })?;
            snapshot.durability = Some(Durability::Store);
        } else if snapshot.durability == Some(Durability::Store) {
            // The snapshot has the data of a stored pause, and only its own records are on their way.
            snapshot = self.snapshots.find(&info.team, &snapshot.checkpoint.id).await.unwrap_or(snapshot);
        }
        Ok(snapshot)
    }

    /// Puts the sandbox in the state of a snapshot, running. After a failure it is as it was.
    pub async fn rollback(&self, sandbox: &Sandbox, snapshot: &str, timeout: Option<Duration>) -> Result<()> {
        let (_, origin) = self.snapshots.origin(&sandbox.info().team, snapshot).await?;
        sandbox.ask(|reply| Command::Rollback(origin, timeout, reply)).await?;
        self.shared.ownership.note_rollback(&sandbox.info()).await
    }

    /// Moves the guest to a new VM, which has none of the pages in RAM that the guest has written. The node does so
    /// unasked when the guest is idle.
    pub async fn reclaim(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let (service, sandbox) = (self.clone(), sandbox.clone());
        run_to_completion(async move {
            // A guest that was held may not have run in its VM yet.
            sandbox.ask(Command::Release).await.and(service.move_guest(&sandbox, false).await)
        })
        .await
    }

    pub(super) async fn move_guest(&self, sandbox: &Sandbox, then_hold: bool) -> Result<()> {
        let Reclaimed { manifest, former_vm } = sandbox.ask(|reply| Command::Reclaim { then_hold, reply }).await?;
        let _ = former_vm.await;
        self.reclaims.fetch_add(1, Ordering::Relaxed);
        // The new layer can leave the page cache only once it is on disk.
        self.shared.records.persist(&manifest).await?;
        let ids = Vec::from_iter(manifest.manifest().memory.iter().filter_map(|memory| memory.layers.last().cloned()));
        let (mut daemon, blobs) = (self.vms.context.daemon.rpc(), Blobs { ids });
        daemon.evict_blobs(blobs.clone()).await?;
        spawn_background("evicting a moved guest's layer", async move {
            tokio::time::sleep(SETTLED_AFTER).await;
            // The layer may be gone by now.
            daemon.evict_blobs(blobs).await
        });
        Ok(())
    }

    /// Takes on a sandbox of an earlier server. If its VM has gone meanwhile, its actor ends it.
    pub(crate) async fn adopt(&self, info: SandboxInfo, manifests: &LoadedManifests, is_taken: bool) -> Result<()> {
        let interrupt = Interrupt::new(CancellationToken::new());
        if is_taken {
            interrupt.raise(super::actor::Interruption::Taken);
        }
        let state = match info.state.clone() {
            RecordedState::Running { vm } => {
                let mut vm = Vm::new(&self.vms.context, vm, interrupt.token().clone()).adopted(info.protocol);
                vm.attach_egress(&info.team, &info.policy, &info.volume_client(), &info.volumes);
                if let Some(egress) = vm.egress.clone().filter(|_| !is_taken) {
                    self.reopen_egress(&info, egress, interrupt.token().clone());
                }
                let mut run = Run::new(vm, self.shared.admission.admit_adopted(&info.team, info.size));
                // The earlier server may have died in the middle of a capture.
                run.vcpus_are_stopped = true;
                State::Running(run)
            }
            RecordedState::Paused { manifest, memory, pause } => match manifests.get(&manifest) {
                Some(manifest) => {
                    State::Paused(PausedState { manifest: manifest.clone(), has_memory: memory, id: pause })
                }
                // The sandbox was killed at a time when its record could not be deleted.
                None => return self.shared.records.delete(&info.id).await,
            },
        };
        spawn_actor(&self.shared, &self.vms, info, state, interrupt, false);
        Ok(())
    }

    /// Makes a sandbox that another node had a paused one of this node.
    pub(crate) fn import(&self, mut info: SandboxInfo, paused: PausedState) -> BoxFuture<'_, Result<Arc<Sandbox>>> {
        Box::pin(async move {
            info.state = paused.recorded();
            self.shared.records.save(&info).await?;
            self.failures.remove(&info.id).await;
            let interrupt = Interrupt::new(CancellationToken::new());
            Ok(spawn_actor(&self.shared, &self.vms, info, State::Paused(paused), interrupt, false))
        })
    }

    /// Gives an adopted guest its network back, once it is sure that no other node has the sandbox.
    fn reopen_egress(&self, info: &SandboxInfo, egress: EgressPort, interrupted: CancellationToken) {
        let (ownership, info) = (self.shared.ownership.clone(), info.clone());
        if !ownership.is_fenced(&info) {
            return egress.reopen();
        }
        let reopen = interrupted.clone().run_until_cancelled_owned(async move {
            while ownership.is_fenced(&info) || interrupted.is_cancelled() {
                tokio::time::sleep(FENCE_POLL).await;
            }
            egress.reopen();
        });
        spawn_background("reopening a fenced guest's network", reopen);
    }
}
