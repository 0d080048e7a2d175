//! Publishing every change to the gateways that watch this node, and waiting until they have applied it.
//!
//! One task produces all updates, so each gateway gets a consistent initial state and then the changes in order.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aenv_cluster::Key;
use aenv_cluster::wire::{
    GatewayMessage, KeyChanges, MoveRequest, MoveResult, NodeStatus, SandboxSummary, Update, WatchRequest,
};
use aenv_orchestrator::{Event, EventKind, SandboxInfo, TemplateState};
use aenv_service::tasks::{spawn_background, spawn_essential};
use futures_util::future::join_all;
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{broadcast, mpsc, oneshot, watch};
use tokio::time::{MissedTickBehavior, timeout};
use tonic::Streaming;

use super::Member;
use crate::grpc;

/// The node sends its status this often.
const TICK: Duration = Duration::from_secs(1);
/// A gateway that takes longer to reach a barrier is not waited for again until it has caught up.
const BARRIER_LIMIT: Duration = Duration::from_secs(1);
/// A gateway that is this many batches behind loses its stream, and watches again from the start.
const BACKLOG: usize = 16_384;

/// Updates that all subscribers share.
type Batch = Arc<[Update]>;
/// Receives why no node has taken a sandbox, or `None` if one has.
type MoveWaiter = oneshot::Sender<Option<String>>;

/// The handle of the publishing task.
pub struct Publisher {
    commands: mpsc::UnboundedSender<Command>,
}

pub enum Command {
    Subscribe(mpsc::Sender<Batch>, Arc<Subscriber>),
    Republish(String),
    Sync { with_keys: bool, reply: oneshot::Sender<(u64, Vec<Arc<Subscriber>>)> },
    Move(MoveRequest, MoveWaiter),
}

/// A gateway that watches this node.
pub struct Subscriber {
    /// The last barrier that the gateway has reached.
    reached: watch::Receiver<u64>,
    /// The last barrier that the gateway did not reach in time.
    missed: AtomicU64,
    /// The moves that the gateway has been asked for, by sandbox.
    moves: Mutex<HashMap<String, MoveWaiter>>,
}

impl Publisher {
    /// Returns the handle, and the commands to give to [`run`].
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Command>) {
        let (commands, receiver) = mpsc::unbounded_channel();
        (Self { commands }, receiver)
    }

    fn send(&self, command: Command) {
        // The task lasts as long as the process.
        let _ = self.commands.send(command);
    }

    /// Publishes a sandbox again after a change that the orchestrator does not report, which is the start or end of a move.
    pub fn republish(&self, id: &str) {
        self.send(Command::Republish(id.to_owned()));
    }

    /// Asks one gateway to find another node for a sandbox. The channel closes if there is no gateway, or if it goes away.
    pub fn request_move(&self, request: MoveRequest) -> oneshot::Receiver<Option<String>> {
        let (waiter, failure) = oneshot::channel();
        self.send(Command::Move(request, waiter));
        failure
    }

    /// Waits until the gateways have applied all changes so far, and returns how many gateways there are.
    pub async fn sync(&self) -> usize {
        self.barrier(false).await
    }

    /// Does the same after a change to builds, volumes or secrets, whose keys are otherwise computed only once a tick.
    pub async fn sync_with_keys(&self) {
        self.barrier(true).await;
    }

    async fn barrier(&self, with_keys: bool) -> usize {
        let (reply, sent) = oneshot::channel();
        self.send(Command::Sync { with_keys, reply });
        let Ok((barrier, subscribers)) = sent.await else { return 0 };
        let wait = async |subscriber: Arc<Subscriber>| {
            let mut reached = subscriber.reached.clone();
            let is_keeping_up = *reached.borrow() >= subscriber.missed.load(Ordering::Relaxed);
            if is_keeping_up && timeout(BARRIER_LIMIT, reached.wait_for(|reached| *reached >= barrier)).await.is_err() {
                subscriber.missed.store(barrier, Ordering::Relaxed);
            }
        };
        join_all(subscribers.into_iter().map(wait)).await.len()
    }
}

/// Returns the updates for a gateway that sends these requests.
pub fn subscribe(member: Arc<Member>, mut requests: Streaming<WatchRequest>) -> impl Stream<Item = Update> {
    let ((sender, mut batches), (has_reached, reached)) = (mpsc::channel::<Batch>(BACKLOG), watch::channel(0));
    let subscriber = Arc::new(Subscriber { reached, missed: AtomicU64::new(0), moves: Mutex::default() });
    member.publisher.send(Command::Subscribe(sender, subscriber.clone()));
    // While this node was out of that gateway's reach, it was not told of deleted snapshots.
    let node = member.node.clone();
    spawn_background("look for deleted snapshots", async move { node.snapshots.follow_deletions().await });
    spawn_background("read a gateway's messages", async move {
        while let Some(Ok(WatchRequest { message })) = requests.next().await {
            match message {
                Some(GatewayMessage::BarrierReached(barrier)) => _ = has_reached.send(barrier),
                Some(GatewayMessage::Peers(list)) => member.peers.set(list.peers),
                Some(GatewayMessage::MoveResult(MoveResult { id, failure })) => {
                    _ = subscriber.moves.lock().remove(&id).map(|waiter| waiter.send(failure));
                }
                // A newer gateway sends it, and this node can do without it.
                None => {}
            }
        }
        subscriber.moves.lock().clear();
    });
    stream::poll_fn(move |context| batches.poll_recv(context)).map(|batch| batch.to_vec()).flat_map(stream::iter)
}

pub fn summary(info: &SandboxInfo) -> SandboxSummary {
    SandboxSummary {
        id: info.id.to_string(),
        team: info.team.to_string(),
        cpus: info.size.cpu_count,
        memory_mib: info.size.memory_mib,
        is_paused: info.is_paused(),
        is_moving: false,
        is_evicted: info.evicted.is_some(),
        wakes_on_traffic: info.lifecycle.auto_resume && info.paused_with_memory() == Some(true),
        needs_home_node: super::drain::needs_home_node(info),
        access_token: info.access_token.clone(),
        traffic_token: info.ingress.needs_token.then(|| info.traffic_token.clone()),
        request: info.idempotency_key().map(|key| Key::request(info.team.as_str(), key)),
    }
}

/// The state of the publishing task.
struct Task {
    member: Arc<Member>,
    subscribers: Vec<(mpsc::Sender<Batch>, Arc<Subscriber>)>,
    /// The ids of the sandboxes that have changed.
    changes: broadcast::Receiver<Arc<str>>,
    events: broadcast::Receiver<Arc<Event>>,
    /// The keys that the subscribers have been told of.
    keys: HashSet<Key>,
    /// The node's count of changes to names, when the subscribers were last told.
    name_changes: u64,
    has_daemon: watch::Receiver<bool>,
    unsent: Vec<Update>,
    barrier: u64,
    /// Nothing has changed since the last barrier, so a sync needs no new one.
    is_barrier_current: bool,
}

/// Publishes the node's state to the members that watch it, and never returns.
pub async fn run(member: Arc<Member>, mut commands: mpsc::UnboundedReceiver<Command>) {
    let (changes, events, (daemon, has_daemon)) =
        (member.node.sandboxes.changes(), member.node.sandboxes.events(), watch::channel(false));
    // These two only wake the task.
    let (mut changed, mut happened) = (changes.resubscribe(), events.resubscribe());
    spawn_essential("poll the daemon's cache", poll_daemon(member.clone(), daemon));
    let mut task = Task {
        member,
        subscribers: Vec::new(),
        changes,
        events,
        keys: HashSet::new(),
        name_changes: 0,
        has_daemon,
        unsent: Vec::new(),
        barrier: 0,
        is_barrier_current: true,
    };
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(command) = commands.recv() => task.handle(command),
            _ = changed.recv() => task.catch_up(false),
            _ = happened.recv() => task.catch_up(false),
            _ = ticks.tick() => {
                task.catch_up(true);
                task.unsent.push(task.status());
            }
        }
        task.flush();
    }
}

async fn poll_daemon(member: Arc<Member>, has_daemon: watch::Sender<bool>) {
    loop {
        let cache = timeout(10 * TICK, member.node.monitor.store_status()).await.ok().and_then(Result::ok);
        has_daemon.send_replace(cache.inspect(|cache| member.advertised.lock().expire_origins(cache)).is_some());
        tokio::time::sleep(TICK).await;
    }
}

impl Task {
    fn handle(&mut self, command: Command) {
        match command {
            Command::Subscribe(sender, subscriber) => {
                self.catch_up(true);
                self.flush();
                let keys = Update::Keys(KeyChanges { added: self.keys.iter().copied().collect(), removed: Vec::new() });
                let sandboxes = self.member.node.sandboxes.all().into_iter().map(|info| self.sandbox(&info.id));
                let last = [Update::InitialStateSent(()), Update::Barrier(self.barrier)];
                let _ = sender.try_send([self.status(), keys].into_iter().chain(sandboxes).chain(last).collect());
                self.subscribers.push((sender, subscriber));
            }
            Command::Republish(id) => {
                self.unsent.push(self.sandbox(&id));
                self.is_barrier_current = false;
            }
            Command::Sync { with_keys, reply } => {
                self.catch_up(with_keys);
                self.subscribers.retain(|(sender, _)| !sender.is_closed());
                if !std::mem::replace(&mut self.is_barrier_current, true) || with_keys {
                    self.barrier += 1;
                    self.unsent.extend([self.status(), Update::Barrier(self.barrier)]);
                }
                let subscribers = self.subscribers.iter().map(|(_, subscriber)| subscriber.clone());
                let _ = reply.send((self.barrier, subscribers.collect()));
            }
            Command::Move(request, waiter) => {
                self.subscribers.retain(|(sender, _)| !sender.is_closed());
                // The gateways take turns, so that one which is stuck is not asked again at once.
                let Some((sender, subscriber)) = self.subscribers.first() else { return };
                subscriber.moves.lock().insert(request.id.clone(), waiter);
                let _ = sender.try_send([Update::MoveSandbox(request)].into());
                self.subscribers.rotate_left(1);
            }
        }
    }

    /// Turns all that has happened on the node into updates.
    fn catch_up(&mut self, with_keys: bool) {
        let (Some(events), Some(changes)) = (receive_all(&mut self.events), receive_all(&mut self.changes)) else {
            // The gateways would have a gap, so they must watch again from the start.
            return self.subscribers.clear();
        };
        let (before, node, mut advertised) = (self.unsent.len(), &self.member.node, self.member.advertised.lock());
        for event in &events {
            match event.kind {
                EventKind::Snapshotted => advertised.add_snapshot(&event.detail),
                EventKind::Failed => advertised.add_failure(&event.sandbox.id),
                _ => {}
            }
        }
        if advertised.has_changed || with_keys {
            let former = std::mem::replace(&mut self.keys, advertised.keys(node));
            if former != self.keys {
                let (added, removed) = (Vec::from_iter(&self.keys - &former), Vec::from_iter(&former - &self.keys));
                self.unsent.push(Update::Keys(KeyChanges { added, removed }));
            }
        }
        drop(advertised);
        if std::mem::replace(&mut self.name_changes, node.cluster.name_changes()) != self.name_changes {
            self.unsent.push(Update::NamesChanged(()));
        }
        let sandboxes = Vec::from_iter(changes.iter().map(|id| self.sandbox(id)));
        self.unsent.extend(sandboxes);
        self.unsent.extend(events.iter().map(|event| Update::Event(grpc::relayed(event).into())));
        self.is_barrier_current &= self.unsent.len() == before;
    }

    fn sandbox(&self, id: &str) -> Update {
        let Ok(sandbox) = self.member.node.sandboxes.get(id) else { return Update::SandboxGone(id.to_owned()) };
        Update::Sandbox(SandboxSummary { is_moving: self.member.in_flight.is_moving(id), ..summary(&sandbox.info()) })
    }

    fn status(&self) -> Update {
        let Member { node, name, domain, starting, .. } = &*self.member;
        let capacity = node.monitor.capacity();
        Update::Status(NodeStatus {
            id: node.cluster.node_id().to_string(),
            name: name.clone(),
            domain: domain.clone(),
            fingerprint: capacity.fingerprint,
            cpus: aenv_host::cpu_count() as u32,
            max_sandboxes: capacity.max_sandboxes as u32,
            memory_mib: capacity.memory_mib,
            available_mib: capacity.spare_mib,
            starting: starting.load(Ordering::Relaxed),
            gateways: self.subscribers.len() as u32,
            is_ready: *self.has_daemon.borrow()
                && node.templates.built_in_states().values().all(|state| *state == TemplateState::Ready),
            is_draining: node.admission.is_draining(),
            lacks_lease: !node.cluster.has_lease(),
        })
    }

    fn flush(&mut self) {
        if !self.unsent.is_empty() {
            let batch = Batch::from(std::mem::take(&mut self.unsent));
            self.subscribers.retain(|(sender, _)| sender.try_send(batch.clone()).is_ok());
        }
    }
}

/// Returns all that is waiting in the channel, or `None` if some of it has been overwritten.
fn receive_all<T: Clone>(receiver: &mut broadcast::Receiver<T>) -> Option<Vec<T>> {
    let mut all = Vec::new();
    loop {
        match receiver.try_recv() {
            Ok(one) => all.push(one),
            Err(TryRecvError::Lagged(_)) => return None,
            Err(_) => return Some(all),
        }
    }
}
