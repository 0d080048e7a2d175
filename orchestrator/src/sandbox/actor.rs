//! The task that owns a sandbox: what it holds, what it waits for, and how it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use aenv_egress::Reports;
use aenv_proto::daemon::Console;
use futures_util::future::OptionFuture;
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{Gate, Job, Pause, Sandbox};
use crate::capacity::Permit;
use crate::catalog::Table;
use crate::daemon::RETRY_INTERVAL;
use crate::model::{
    Checkpoint, Disconnect, Error, EventKind, OnTimeout, Result, SandboxInfo, later, stage, time_until,
};
use crate::node::Node;
use crate::storage::ManifestRef;
use crate::vm::{Agent, GuestConnector, Vm, explain};

/// A sandbox that cannot be paused at its timeout, on a full disk say, goes on running and is tried again.
const PAUSE_RETRY: Duration = Duration::from_secs(5);
/// How far captures may leave a guest's clock behind.
const MAX_LAG: Duration = Duration::from_millis(25);

pub enum Life {
    Running(Box<Run>),
    Paused(ManifestRef),
}

pub struct Run {
    pub(super) vm: Vm,
    /// Set from stopping the guest until it is known to go on.
    pub(super) stopped: bool,
    /// Its place among the node's running sandboxes. One that was adopted may find none.
    pub(super) seat: Option<Permit>,
    exit: AbortOnDropHandle<Option<Console>>,
    /// How far its clock is behind, if that is known.
    pub(super) lag: Option<Duration>,
}

impl Life {
    pub fn running(node: &Node, vm: Vm, stopped: bool, seat: Option<Permit>) -> Self {
        let (daemon, id) = (node.context.daemon.clone(), vm.id.clone());
        let exit = AbortOnDropHandle::new(tokio::spawn(async move { daemon.wait(&id).await }));
        Self::Running(Box::new(Run { vm, stopped, seat, exit, lag: Some(Duration::ZERO) }))
    }

    pub(super) fn gate(&self) -> Gate {
        match self {
            Self::Running(run) => Gate::Open(run.vm.connector.clone()),
            Self::Paused(manifest_ref) => Gate::Paused(manifest_ref.clone()),
        }
    }

    /// What its guest says of kills for memory.
    fn out_of_memory(&self) -> Option<Arc<Reports>> {
        let Self::Running(run) = self else { return None };
        run.vm.egress.as_ref().map(|egress| egress.out_of_memory.clone())
    }

    /// Why its VM has ended.
    async fn exit(&mut self) -> Error {
        match self {
            Self::Running(run) => {
                (&mut run.exit).await.ok().flatten().map_or(Error::Vanished, |console| explain(Error::Stopped, console))
            }
            Self::Paused(_) => std::future::pending().await,
        }
    }
}

pub(super) struct SandboxActor {
    pub sandbox: Arc<Sandbox>,
    pub node: Arc<Node>,
    pub life: Life,
    /// Keeps the sandbox's ancestors in the lineage.
    pub parent: Option<Arc<Checkpoint>>,
    /// Destroys the VMs that it has left.
    retiring: TaskTracker,
    next_pause_attempt: Timestamp,
}

impl SandboxActor {
    pub fn new(sandbox: Arc<Sandbox>, life: Life) -> Self {
        let node = sandbox.node.clone();
        let parent = sandbox.info().position.parent.as_ref().and_then(|id| node.lineage.pin(id));
        Self { sandbox, node, life, parent, retiring: TaskTracker::new(), next_pause_attempt: Timestamp::MIN }
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Job>) {
        let sandbox = self.sandbox.clone();
        let id = &sandbox.info().id;
        // Requests that queued up behind one that began before the deadline. They may yet move it.
        let mut in_time = 0_usize;
        let (ending, failure) = loop {
            self.resume_vcpus().await;
            let info = sandbox.info();
            let (end_of_run, on_timeout) = info.end_of_run();
            let deadline = match &self.life {
                Life::Running(_) => end_of_run.max(self.next_pause_attempt),
                Life::Paused(_) => info.expires_at().unwrap_or(Timestamp::MAX),
            };
            let left = time_until(deadline);
            let stopped = matches!(&self.life, Life::Running(run) if run.stopped && !sandbox.is_held());
            let (held, out_of_memory) = (self.held_link(), self.life.out_of_memory());
            tokio::select! {
                biased;
                () = sandbox.killed.cancelled() => {
                    let taken = sandbox.taken.load(Ordering::Relaxed);
                    tracing::info!(sandbox_id = id, "sandbox {id} was {}", if taken { "taken by another node" } else { "killed" });
                    break (EventKind::Killed, None);
                }
                cause = self.life.exit() => {
                    self.node.failures.add(&info, cause.to_string()).await;
                    tracing::warn!(sandbox_id = id, "sandbox {id} ended because {}", cause.for_log());
                    break (EventKind::Failed, Some(cause.to_string()));
                }
                () = tokio::time::sleep(left), if in_time == 0 => match on_timeout {
                    OnTimeout::Pause { memory } if !info.is_paused() => self.pause_at_timeout(memory).await,
                    // Another node may have given it longer.
                    _ if self.check_offer().await.is_ok() && sandbox.info().expires_at() != info.expires_at() => {}
                    _ => {
                        tracing::info!(sandbox_id = id, "sandbox {id} timed out");
                        break (EventKind::TimedOut, None);
                    }
                },
                Some(report) = OptionFuture::from(out_of_memory.as_deref().map(Reports::next)) => {
                    sandbox.announce(EventKind::OutOfMemory, report);
                }
                Some(job) = inbox.recv() => {
                    job(&mut self).await;
                    in_time = if left.is_zero() { in_time.saturating_sub(1) } else { inbox.len() };
                }
                Some(()) = OptionFuture::from(held.as_ref().map(GuestConnector::traffic)) => self.release().await,
                () = tokio::time::sleep(RETRY_INTERVAL), if stopped => {}
            }
        };
        // Or it could be taken up from the store again. If the server dies now, the next one finds it gone.
        if let Some(offer) = sandbox.info().pause_record()
            && !self.node.withdraw(offer, sandbox.taken.load(Ordering::Relaxed)).await
        {
            sandbox.taken.store(true, Ordering::Relaxed);
        }
        // Out of the table first: a client whose stream is cut asks at once whether the sandbox still runs.
        self.node.index.leave(id);
        let ending = if sandbox.taken.load(Ordering::Relaxed) { EventKind::Moved } else { ending };
        sandbox.announce(ending, failure.clone().unwrap_or_default());
        drop(inbox);
        let cut = match (ending, failure) {
            (EventKind::Moved, _) => Disconnect::Moved,
            (EventKind::TimedOut, _) => Disconnect::TimedOut,
            (_, failure) => failure.map_or(Disconnect::Killed, Disconnect::Failed),
        };
        let (node, info) = (self.node.clone(), sandbox.info());
        tokio::join!(self.end(id, cut), node.note_end(&info, ending));
        sandbox.gone.cancel();
    }

    pub fn info(&self) -> SandboxInfo {
        SandboxInfo::clone(&self.sandbox.info())
    }

    /// Takes effect only if the catalog has it.
    pub async fn commit(&self, info: SandboxInfo) -> Result<()> {
        stage!("catalog", self.node.catalog.put(Table::Sandboxes, &info.id, &info))?;
        let former = self.sandbox.info();
        let has_changed_state = info.is_paused() != former.is_paused() || info.evicted != former.evicted;
        let outdated = former.last_pause.as_ref().filter(|_| info.last_pause != former.last_pause);
        *self.sandbox.info.write() = info.into();
        if has_changed_state {
            self.node.index.enter(&self.sandbox);
        }
        if let Some(pause) = outdated {
            self.node.drop_pause(pause).await;
        }
        Ok(())
    }

    pub async fn change(&mut self, change: impl FnOnce(&mut SandboxInfo)) -> Result<()> {
        let mut info = self.info();
        change(&mut info);
        self.commit(info).await
    }

    /// Cuts the connections to the former VM, if there was one, and destroys it in the background.
    pub fn go_over_to(&mut self, life: Life) -> Option<JoinHandle<Console>> {
        let former = std::mem::replace(&mut self.life, life);
        self.open_gate();
        let Life::Running(run) = former else { return None };
        let vm = run.vm;
        // A guest that is moved to give its memory back has taken its connections along, so this cuts none of those.
        let info = self.sandbox.info();
        vm.connector.disconnect_for(match info.paused_with_memory() {
            Some(true) if info.evicted.is_some() => Disconnect::Moved,
            Some(true) if info.lifecycle.auto_resume => Disconnect::PausedUntilTraffic,
            Some(true) => Disconnect::Paused,
            Some(false) => Disconnect::PausedWithoutMemory,
            None => Disconnect::RolledBack,
        });
        Some(self.retiring.spawn(async move { vm.destroy().await }))
    }

    /// Returns when the VMs that it has left are gone.
    pub async fn await_retired(&self) {
        self.retiring.close();
        self.retiring.wait().await;
        self.retiring.reopen();
    }

    /// Ends it here, and leaves its record in the store to the node that has it now.
    pub fn give_way(&mut self) -> Error {
        self.sandbox.give_way();
        Error::Stopped
    }

    pub fn open_gate(&self) {
        self.sandbox.gate.send_replace(self.life.gate());
    }

    /// Lets a stopped guest go on. Only this task may, or the guest could start in the middle of its next capture.
    pub async fn resume_vcpus(&mut self) {
        let Life::Running(run) = &mut self.life else { return };
        if !run.stopped || self.sandbox.is_held() || self.sandbox.must_stand_still() {
            return;
        }
        let lag = match run.vm.resume_vcpus().await {
            Ok(lag) => lag.zip(run.lag.replace(Duration::ZERO)).map(|(lag, earlier)| lag.saturating_add(earlier)),
            Err(error) => return tracing::debug!("machine {} may still be stopped: {error}", run.vm.id),
        };
        run.stopped = false;
        if lag.is_some_and(|lag| lag <= MAX_LAG) {
            run.lag = lag;
            return;
        }
        let connector = run.vm.connector.clone();
        tokio::spawn(async move {
            let mut agent = Agent::connect(&connector).await?;
            match lag {
                // Unlike a time of day, this cannot arrive late and turn the clock back.
                Some(lag) => agent.catch_up(lag).await,
                None => agent.set_clock_surely().await,
            }
        });
    }

    /// A guest that does not sync its disk keeps its memory instead, and so loses nothing.
    pub async fn pause_unasked(&mut self, memory: bool) -> Result<()> {
        let mut outcome = self.pause(Pause { memory, ..Pause::default() }).await;
        if matches!(outcome, Err(Error::Unresponsive(_))) {
            outcome = self.pause(Pause::default()).await;
        }
        outcome.map(drop)
    }

    async fn pause_at_timeout(&mut self, memory: bool) {
        if let Err(error) = self.pause_unasked(memory).await {
            tracing::warn!(
                "sandbox {} has timed out, but cannot be paused yet: {}",
                self.sandbox.info().id,
                error.for_log()
            );
            self.next_pause_attempt = later(Timestamp::now(), PAUSE_RETRY);
        }
    }

    async fn end(self, id: &str, cut: Disconnect) {
        self.sandbox.gate.send_replace(Gate::Ended);
        if let Life::Running(run) = &self.life {
            run.vm.connector.disconnect_for(cut);
        }
        let info = self.sandbox.info();
        self.node.forget_volume_client(info.volume_client(), &info.volumes).await;
        // If the server dies between these two, the next one destroys the VM, as nobody's.
        if let Err(error) = self.node.catalog.delete(Table::Sandboxes, id).await {
            tracing::warn!("the record of sandbox {id} stays until the next start: {error}");
        }
        if let Life::Running(run) = &self.life {
            run.vm.destroy().await;
        }
        self.await_retired().await;
        self.node.context.storage.tidy_soon();
    }
}
