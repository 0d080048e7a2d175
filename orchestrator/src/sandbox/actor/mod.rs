//! The actor that owns one sandbox.
//!
//! ```text
//!             pause                  hold
//!   Paused <--------- Running --------------> Held
//!          ---------> |     ^ <--------------
//!     resume,         |_____|    release, traffic
//!     rollback     rollback, reclaim
//!
//!   Any of them --> Ended: a kill, a timeout, the VM's exit, a panic, or another node's takeover
//! ```
//!
//! The actor alone holds the [`State`]. Commands, the deadline and the VM's events reach it one at a time, so any two of
//! them happen in some order, and the sandbox ends exactly once. Only an [`Interrupt`] overtakes them.
//!
//! Each operation prepares, then commits with one write of the sandbox's record, and only then changes the state. If it
//! fails or the server dies before that write, the sandbox is as it was. A snapshot or a fork changes no state, and
//! commits by adding its checkpoint.

mod checkpoints;
mod command;
mod interrupt;
mod memory;
mod pause;
mod settings;
mod start;
mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::{catch_panic, spawn_background};
use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span};

pub use self::command::{Command, Reclaimed, Reply};
pub use self::interrupt::{Interrupt, Interruption};
use self::state::{EndReason, VmEvent};
pub use self::state::{PausedState, Run, State, StateView, Status};
use super::dependencies::{AgentRequest, Dependencies, Ownership, SandboxVm, Vms};
use super::handle::Sandbox;
use crate::concurrency::Pinned;
use crate::model::{
    Checkpoint, ClusterError, DaemonError, Disconnect, Error, EventKind, OnTimeout, Result, SandboxInfo, VmError,
    later, stage, time_between,
};

/// How many commands may wait before their callers have to.
const INBOX_SIZE: usize = 16;
/// A sandbox that cannot be paused at its timeout, on a full disk say, goes on running and is tried again after this.
const PAUSE_RETRY: Duration = Duration::from_secs(5);
/// Between two attempts to resume vCPUs, and between two looks at whether a sandbox is fenced.
const POLL: Duration = Duration::from_millis(200);

/// Commands, each with the span of its caller.
type Inbox = mpsc::Receiver<(Command, Span)>;

struct SandboxActor<V: Vms> {
    state: State<V::Vm>,
    /// The record as it was last committed.
    info: Arc<SandboxInfo>,
    /// A VM that an operation is starting. It is here so that it is destroyed even if that operation panics.
    starting: Option<V::Vm>,
    /// Keeps the sandbox's ancestors in the lineage.
    parent: Option<Pinned<Checkpoint>>,
    /// Destroys the VMs that the sandbox has left.
    retiring: TaskTracker,
    next_pause_attempt: Timestamp,
    handle: Arc<Sandbox>,
    vms: Arc<V>,
    shared: Arc<Dependencies>,
    /// Handles take the closing of this channel to mean that all else is free, so it is the last field.
    status: watch::Sender<Status>,
}

/// Enters a sandbox in the index and starts its actor. `info` must be its record, and agree with `state`.
pub fn spawn_actor<V: Vms>(
    shared: &Arc<Dependencies>,
    vms: &Arc<V>,
    info: SandboxInfo,
    state: State<V::Vm>,
    interrupt: Interrupt,
    is_new: bool,
) -> Arc<Sandbox> {
    let (info, (commands, inbox)) = (Arc::new(info), mpsc::channel(INBOX_SIZE));
    let status = watch::Sender::new(Status { info: info.clone(), state: state.view(), is_changing: false });
    let handle = Arc::new(Sandbox::new(shared.clone(), commands, status.subscribe(), interrupt));
    shared.index.insert(&handle);
    if is_new {
        handle.announce(EventKind::Created, &info.template);
    }
    let actor = SandboxActor {
        parent: info.position.parent.as_ref().and_then(|id| shared.records.pin_checkpoint(id)),
        state,
        info,
        starting: None,
        retiring: TaskTracker::new(),
        next_pause_attempt: Timestamp::MIN,
        handle: handle.clone(),
        vms: vms.clone(),
        shared: shared.clone(),
        status,
    };
    spawn_background("a sandbox's actor", actor.run(inbox));
    handle
}

impl<V: Vms> SandboxActor<V> {
    /// A panic in an operation fails this sandbox, and no other.
    async fn run(mut self, mut inbox: Inbox) {
        let served = catch_panic(self.serve(&mut inbox)).await;
        let outcome = served.unwrap_or_else(|panic| Err(Error::Panicked(panic)));
        if let Err(panic) = catch_panic(self.end(outcome, inbox)).await {
            tracing::error!("the next server must clean up after sandbox {}: {panic}", self.info.id);
            self.shared.index.remove(&self.info.id);
            self.state = State::Ended;
            self.publish();
        }
    }

    /// Returns when the sandbox must end. An error is the cause of its failure.
    async fn serve(&mut self, inbox: &mut Inbox) -> Result<EndReason> {
        let interrupted = self.handle.interrupt.token().clone();
        // The commands that queued up behind one that began before the deadline. They may yet move the deadline.
        let mut in_time = 0_usize;
        loop {
            self.resume_vcpus().await;
            let left = time_between(self.now(), self.deadline());
            let must_retry = matches!(&self.state, State::Running(run) if run.vcpus_are_stopped);
            tokio::select! {
                biased;
                () = interrupted.cancelled() => return Ok(EndReason::Killed),
                event = self.state.next_event() => match event {
                    VmEvent::Exited(cause) => return Err(cause),
                    VmEvent::OutOfMemory(report) => self.handle.announce(EventKind::OutOfMemory, report),
                    VmEvent::Traffic => self.release().await,
                },
                () = tokio::time::sleep(left), if in_time == 0 => {
                    if self.must_end_at_deadline().await {
                        return Ok(EndReason::TimedOut);
                    }
                }
                Some((command, caller)) = inbox.recv() => {
                    self.obey(command).instrument(caller).await;
                    in_time = if left.is_zero() { in_time.saturating_sub(1) } else { inbox.len() };
                }
                () = tokio::time::sleep(POLL), if must_retry => {}
            }
        }
    }

    /// The command runs to its end even if its caller has stopped waiting.
    async fn obey(&mut self, command: Command) {
        let accepted = command.check(&self.info);
        macro_rules! answer {
            ($reply:expr, $operation:expr) => {
                drop($reply.send(match accepted {
                    // Boxed, so that an idle actor does not carry room for its largest operation.
                    Ok(()) => Box::pin($operation).await,
                    Err(refusal) => Err(refusal),
                }))
            };
        }
        match command {
            Command::SetTimeout(timeout, reply) => answer!(reply, self.set_timeout(timeout)),
            Command::ExtendTimeout(timeout, reply) => answer!(reply, self.extend_timeout(timeout)),
            Command::SetPausedRetention(retention, reply) => answer!(reply, self.set_paused_retention(retention)),
            Command::SetPolicy(policy, reply) => answer!(reply, self.set_policy(policy)),
            Command::Pause(pause, reply) => answer!(reply, self.pause(pause)),
            Command::Resume(resume, reply) => answer!(reply, self.resume(resume, None)),
            Command::EnsureRunning(resume, reply) => answer!(reply, self.ensure_running(resume)),
            Command::Wake(reply) => answer!(reply, self.wake()),
            Command::RereadPause(reply) => answer!(reply, self.reread_pause()),
            Command::OpenSession(resume, reply) => answer!(reply, self.open_session(resume)),
            Command::RenewSession(id, timeout, reply) => answer!(reply, self.set_session(id, Some(timeout))),
            Command::CloseSession(id, reply) => answer!(reply, self.close_session(id)),
            Command::Snapshot(new, _reservations, reply) => answer!(reply, self.snapshot(new)),
            Command::PrepareFork(reply) => answer!(reply, self.prepare_fork()),
            Command::Rollback(origin, timeout, reply) => answer!(reply, self.rollback(origin, timeout)),
            Command::Hold(reply) => answer!(reply, self.hold()),
            Command::Release(reply) => answer!(reply, self.release().map(Ok)),
            Command::Reclaim { then_hold, reply } => answer!(reply, self.reclaim(then_hold)),
        }
    }

    fn deadline(&self) -> Timestamp {
        match self.state {
            State::Paused(_) => self.info.expires_at().unwrap_or(Timestamp::MAX),
            _ => self.info.end_of_run().0.max(self.next_pause_attempt),
        }
    }

    /// Pauses the sandbox instead, if it has asked for that.
    async fn must_end_at_deadline(&mut self) -> bool {
        if let (OnTimeout::Pause { memory }, Some(_)) = (self.info.end_of_run().1, self.state.run()) {
            if let Err(error) = Box::pin(self.pause_unasked(memory)).await {
                tracing::warn!("sandbox {} has timed out, but cannot be paused yet: {}", self.info.id, error.for_log());
                self.next_pause_attempt = later(self.now(), PAUSE_RETRY);
            }
            return false;
        }
        // Another node may have given a paused sandbox longer.
        let expiry = self.info.expires_at();
        self.reread_pause().await.is_err() || self.info.expires_at() == expiry
    }

    async fn end(&mut self, outcome: Result<EndReason>, inbox: Inbox) {
        let (shared, info) = (self.shared.clone(), self.info.clone());
        let id = &info.id;
        let reason = match outcome {
            Ok(reason) => reason,
            Err(cause) => {
                shared.records.add_failure(&info, cause.to_string()).await;
                tracing::warn!(sandbox_id = id.as_str(), "sandbox {id} ended because {}", cause.for_log());
                EndReason::Failed(cause.to_string())
            }
        };
        // Otherwise another node could resume the sandbox from the store. If the server dies after this, the next one
        // finds the sandbox gone.
        if let Some(pause) = info.pause_record()
            && !shared.ownership.withdraw(pause, self.is_taken()).await
        {
            self.handle.relinquish();
        }
        let reason = if self.is_taken() { EndReason::Moved } else { reason };
        match reason {
            EndReason::Killed => tracing::info!(sandbox_id = id.as_str(), "sandbox {id} was killed"),
            EndReason::TimedOut => tracing::info!(sandbox_id = id.as_str(), "sandbox {id} timed out"),
            EndReason::Moved => tracing::info!(sandbox_id = id.as_str(), "sandbox {id} was taken by another node"),
            EndReason::Failed(_) => {}
        }
        // The index comes first, because a client whose stream is cut asks at once whether the sandbox still runs.
        shared.index.remove(id);
        let (event, detail, disconnect) = reason.into_news();
        self.handle.announce(event, detail);
        drop(inbox);
        tokio::join!(self.free_resources(disconnect), shared.ownership.note_end(&info, event));
    }

    async fn free_resources(&mut self, disconnect: Disconnect) {
        let former = std::mem::replace(&mut self.state, State::Ended);
        self.publish();
        if let Some(run) = former.run() {
            run.vm.connector().disconnect_for(disconnect);
        }
        self.vms.forget_volume_client(&self.info).await;
        // If the server dies between the record and the VM, the next one destroys the VM, as no sandbox has it.
        if let Err(error) = self.shared.records.delete(&self.info.id).await {
            tracing::warn!("the record of sandbox {} stays until the next start: {error}", self.info.id);
        }
        for vm in former.run().map(|run| &run.vm).into_iter().chain(&self.starting) {
            vm.destroy().await;
        }
        self.await_retired().await;
        self.shared.records.collect_garbage_soon();
    }

    /// A copy of the record, for an operation to change and commit.
    fn draft(&self) -> SandboxInfo {
        SandboxInfo::clone(&self.info)
    }

    /// Commits a change that leaves the state as it is.
    async fn change(&mut self, change: impl FnOnce(&mut SandboxInfo)) -> Result<()> {
        let mut info = self.draft();
        change(&mut info);
        self.save(&info).await?;
        self.take_effect(info).await;
        Ok(())
    }

    /// The commit. An operation that changes the state does so between this and [`Self::take_effect`].
    async fn save(&self, info: &SandboxInfo) -> Result<()> {
        stage!("catalog", self.shared.records.save(info))
    }

    /// Shows callers the record that was just saved, together with the present state.
    async fn take_effect(&mut self, info: SandboxInfo) {
        let former = std::mem::replace(&mut self.info, info.into());
        self.publish();
        if self.info.is_paused() != former.is_paused() || self.info.evicted != former.evicted {
            self.shared.index.insert(&self.handle);
        }
        if let Some(pause) = former.last_pause.as_ref().filter(|_| self.info.last_pause != former.last_pause) {
            self.shared.ownership.delete_last_pause(pause).await;
        }
    }

    /// Shows the present state to the handle, which also lets waiting traffic go on.
    fn publish(&self) {
        self.status.send_replace(Status { info: self.info.clone(), state: self.state.view(), is_changing: false });
    }

    /// Makes traffic wait until the next [`Self::publish`].
    fn delay_traffic(&self) {
        self.status.send_modify(|status| status.is_changing = true);
    }

    /// Destroys a VM that the sandbox has left, in the background.
    fn retire(&self, vm: V::Vm) -> JoinHandle<()> {
        self.retiring.spawn(async move { vm.destroy().await })
    }

    async fn await_retired(&self) {
        self.retiring.close();
        self.retiring.wait().await;
        self.retiring.reopen();
    }

    /// Does nothing to a paused sandbox.
    async fn ask_agent(&mut self, request: AgentRequest) -> Result<()> {
        self.release().await;
        let Some(run) = self.state.run() else { return Ok(()) };
        match unless_fenced(&*self.shared.ownership, &self.info, run.vm.ask_agent(request)).await? {
            Err(error) if !matches!(error, Error::Daemon(DaemonError::Unreachable(_))) => {
                Err(VmError::Unresponsive(error.into()).into())
            }
            outcome => outcome,
        }
    }

    fn is_taken(&self) -> bool {
        self.handle.interrupt.reason() == Some(Interruption::Taken)
    }

    /// Ends the sandbox here, and leaves its shared record to the node that has it now.
    fn relinquish(&self) -> Error {
        self.handle.relinquish();
        VmError::Stopped.into()
    }

    fn now(&self) -> Timestamp {
        self.shared.clock.now()
    }
}

/// Gives up a long wait once the sandbox is fenced, because only its actor can stop the guest.
async fn unless_fenced<T>(ownership: &dyn Ownership, info: &SandboxInfo, wait: impl Future<Output = T>) -> Result<T> {
    let fenced = async {
        while !ownership.is_fenced(info) {
            tokio::time::sleep(POLL).await;
        }
    };
    tokio::select! {
        biased;
        () = fenced, if ownership.is_in_cluster() => Err(ClusterError::Unleased.into()),
        outcome = wait => Ok(outcome),
    }
}
