//! The handle to a sandbox. It sends commands to the sandbox's actor, and reads the status that the actor publishes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_proto::guest::{LogLine, Usage};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{Span, instrument};

use super::actor::{Command, Interrupt, Interruption, Reply, StateView, Status};
use super::dependencies::Dependencies;
use super::requests::{Pause, Resume};
use crate::model::{Error, Event, EventKind, OPERATION, Result, SandboxInfo, VmError};
use crate::storage::{Durability, ManifestRef};
use crate::vm::{Agent, GuestConnector, GuestStream};

const KEPT_EVENTS: usize = 256;
/// How long a guest may take to report its usage or its log.
const REPORT_LIMIT: Duration = Duration::from_secs(30);

pub struct Sandbox {
    commands: mpsc::Sender<(Command, Span)>,
    status: watch::Receiver<Status>,
    pub(super) interrupt: Interrupt,
    shared: Arc<Dependencies>,
    history: Mutex<VecDeque<(Timestamp, EventKind, String)>>,
    last_request: Mutex<Instant>,
}

impl Sandbox {
    pub(super) fn new(
        shared: Arc<Dependencies>,
        commands: mpsc::Sender<(Command, Span)>,
        status: watch::Receiver<Status>,
        interrupt: Interrupt,
    ) -> Self {
        Self { commands, status, interrupt, shared, history: Mutex::default(), last_request: Instant::now().into() }
    }

    pub fn info(&self) -> Arc<SandboxInfo> {
        self.status.borrow().info.clone()
    }

    /// What the pause would survive. It is `None` unless the sandbox is paused.
    pub fn durability(&self) -> Option<Durability> {
        if let StateView::Paused(manifest) = &self.status.borrow().state { Some(manifest.durability()) } else { None }
    }

    /// Whether the node has stopped the guest, for lack of memory or of its lease.
    pub fn is_held(&self) -> bool {
        matches!(self.status.borrow().state, StateView::Held(_))
    }

    /// The sandbox's last events since this server started, each with its detail.
    pub fn history(&self) -> Vec<(Timestamp, EventKind, String)> {
        self.history.lock().iter().cloned().collect()
    }

    /// The timeout counts from now, and may shorten the sandbox's life.
    pub async fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.ask(|reply| Command::SetTimeout(timeout, reply)).await
    }

    /// The timeout counts from now, and never shortens the sandbox's life.
    pub async fn extend_timeout(&self, timeout: Duration) -> Result<()> {
        self.ask(|reply| Command::ExtendTimeout(timeout, reply)).await
    }

    pub async fn set_paused_retention(&self, retention: Option<Duration>) -> Result<()> {
        self.ask(|reply| Command::SetPausedRetention(retention, reply)).await
    }

    /// Makes sure that the sandbox runs for at least the timeout. Returns whether it had to be resumed.
    pub async fn ensure_running(&self, resume: Resume) -> Result<bool> {
        self.ask(|reply| Command::EnsureRunning(resume, reply)).await
    }

    /// Fails unless the sandbox is paused. After any failure it is as it was.
    pub async fn resume(&self, resume: Resume) -> Result<()> {
        self.ask(|reply| Command::Resume(resume, reply)).await
    }

    /// If the capture fails, the sandbox goes on running.
    pub async fn pause(&self, pause: Pause) -> Result<()> {
        let (manifest, key) = self.ask(|reply| Command::Pause(pause, reply)).await?;
        self.await_durability(&manifest, &key, pause).await
    }

    /// Returns when the sandbox's pause is in the store, where other nodes can resume it.
    pub async fn share(&self) -> Result<()> {
        self.make_pause_durable(true).await
    }

    /// Resumes a paused sandbox only for as long as somebody works in it. Its countdown stays stopped meanwhile, and it
    /// is paused again when its last session is closed or runs out.
    ///
    /// Returns the id of a session that lasts for the timeout, and whether the sandbox had to be resumed. A sandbox that
    /// runs without sessions gets none, and is left as it is.
    pub async fn open_session(&self, resume: Resume) -> Result<(Option<String>, bool)> {
        self.ask(|reply| Command::OpenSession(resume, reply)).await
    }

    /// The timeout counts from now.
    pub async fn renew_session(&self, id: String, timeout: Duration) -> Result<()> {
        self.ask(|reply| Command::RenewSession(id, timeout, reply)).await
    }

    /// Pauses the sandbox if that was its last session. Closing a session that is over does nothing.
    pub async fn close_session(&self, id: String) -> Result<()> {
        self.ask(|reply| Command::CloseSession(id, reply)).await
    }

    /// Returns when all that the sandbox held is free. Of several callers, one succeeds.
    #[instrument(target = OPERATION, name = "kill", skip_all, fields(sandbox_id = self.info().id.as_str()))]
    pub async fn kill(&self) -> Result<()> {
        let is_first = self.interrupt.raise(Interruption::Killed);
        self.until_gone().await;
        if is_first && self.interrupt.reason() == Some(Interruption::Killed) { Ok(()) } else { Err(self.not_found()) }
    }

    /// Returns false if another node has resumed or killed the paused sandbox, which has then ended here.
    pub async fn is_still_here(&self) -> bool {
        let is_shared =
            self.info().pause_record().is_some_and(|key| self.shared.ownership.may_be_known_elsewhere(&key));
        if is_shared && self.ask(Command::RereadPause).await.is_err() && self.interrupt.reason().is_some() {
            self.until_gone().await;
            return false;
        }
        true
    }

    /// Waits until traffic can reach the guest, which may take a resume. The result is another connector whenever
    /// earlier connections have been cut.
    pub async fn connector(&self) -> Result<GuestConnector> {
        *self.last_request.lock() = Instant::now();
        let mut status = self.status.clone();
        loop {
            let state = status.wait_for(|status| !status.is_changing).await.map(|status| status.state.clone());
            match state {
                Ok(StateView::Running(connector) | StateView::Held(connector)) => return Ok(connector),
                Ok(StateView::Paused(_)) => self.ask(Command::Wake).await?,
                Ok(StateView::Ended) | Err(_) => return Err(self.not_found()),
            }
        }
    }

    /// Connects to a port in the guest. That includes ports on its loopback, unless the sandbox hides those.
    pub async fn connect(&self, port: u16) -> Result<GuestStream> {
        self.connector().await?.connect_for_user(port, !self.info().ingress.hides_loopback).await
    }

    /// `None` unless the guest runs. Asking neither resumes a sandbox nor releases a held one.
    pub async fn usage(&self) -> Result<Option<Usage>> {
        if self.is_held() {
            return Ok(None);
        }
        self.report(async |mut agent| agent.usage().await).await
    }

    /// The log is empty while the sandbox is paused.
    pub async fn guest_log(&self) -> Result<Vec<LogLine>> {
        self.report(async |mut agent| agent.log().await).await.map(Option::unwrap_or_default)
    }

    /// Has the guest free its page cache.
    pub(super) async fn trim(&self) -> Result<()> {
        self.report(async |mut agent| agent.trim().await).await.map(drop)
    }

    /// Stops the guest until there is traffic for it, or a release.
    pub(crate) async fn hold(&self) -> Result<()> {
        self.ask(Command::Hold).await
    }

    /// Ends the sandbox on this node, as another has it.
    pub(crate) fn relinquish(&self) {
        self.interrupt.raise(Interruption::Taken);
    }

    /// Waits until a paused sandbox is on disk, and perhaps in the store.
    pub(super) async fn make_pause_durable(&self, wait_for_store: bool) -> Result<()> {
        let Status { info, state, .. } = self.status.borrow().clone();
        let (StateView::Paused(manifest), Some(key)) = (state, info.pause_record()) else { return Ok(()) };
        self.await_durability(&manifest, &key, Pause { wait_for_disk: true, wait_for_store, ..Pause::default() }).await
    }

    pub(super) fn last_request(&self) -> Instant {
        *self.last_request.lock()
    }

    pub(super) fn announce(&self, kind: EventKind, detail: impl Into<String>) {
        let (time, detail) = (self.shared.clock.now(), detail.into());
        {
            let mut history = self.history.lock();
            if history.len() == KEPT_EVENTS {
                history.pop_front();
            }
            history.push_back((time, kind, detail.clone()));
        }
        let _ = self.shared.events.send(Arc::new(Event { time, sandbox: self.info(), kind, detail }));
    }

    /// Sends a command, and waits for its answer. Once it is sent, it runs even if the caller stops waiting.
    pub(super) async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send((command(reply), Span::current())).await;
        match answer.await {
            Ok(Err(_)) if self.interrupt.reason().is_some() => Err(self.not_found()),
            Ok(outcome) => outcome,
            // The sandbox is ending. Once it has, the cause is known.
            Err(_) => {
                let _ = self.status.clone().wait_for(|status| matches!(status.state, StateView::Ended)).await;
                Err(self.not_found())
            }
        }
    }

    async fn await_durability(&self, manifest: &ManifestRef, key: &str, pause: Pause) -> Result<()> {
        let done = || "the sandbox is paused".to_owned();
        if pause.wait_for_disk {
            let stored = self.shared.records.persist(manifest).await;
            stored.map_err(|cause| Error::NotOnDisk { done: done(), cause: cause.into() })?;
        }
        if pause.wait_for_store {
            let published = self.shared.ownership.publish_pause(key).await;
            published.map_err(|cause| Error::NotInStore { done: done(), cause: cause.into() })?;
        }
        Ok(())
    }

    /// Asks the guest's agent without going through the actor. `None` unless the sandbox is in a VM and stays there.
    async fn report<T, Call: Future<Output = Result<T>>>(&self, call: impl FnOnce(Agent) -> Call) -> Result<Option<T>> {
        let Status { state: StateView::Running(connector) | StateView::Held(connector), is_changing: false, .. } =
            self.status.borrow().clone()
        else {
            return Ok(None);
        };
        let asked = tokio::time::timeout(REPORT_LIMIT, async { call(Agent::connect(&connector).await?).await }).await;
        match asked.unwrap_or(Err(VmError::TooSlow(REPORT_LIMIT).into())) {
            Ok(answer) => Ok(Some(answer)),
            Err(_) if connector.is_disconnected() => Ok(None),
            Err(error) => Err(VmError::Unresponsive(error.into()).into()),
        }
    }

    /// The actor closes the status channel when it has freed everything.
    async fn until_gone(&self) {
        let _ = self.status.clone().wait_for(|_| false).await;
    }

    fn not_found(&self) -> Error {
        self.shared.records.not_found(&self.info().id)
    }
}
