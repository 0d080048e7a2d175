//! Telling gateways of every change, and waiting until they have heard.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aenv_cluster::wire::{Entry, Move, Reply, Status, Update};
use aenv_cluster::{Key, lines};
use aenv_orchestrator::{Event, EventKind, SandboxInfo, TemplateState};
use axum::body::{Body, Bytes};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{broadcast, mpsc, oneshot, watch};
use tokio::time::{MissedTickBehavior, timeout};

use super::Member;
use crate::grpc;

const TICK: Duration = Duration::from_secs(1);
/// A gateway that takes longer is not waited for until it has caught up.
const SEEN_LIMIT: Duration = Duration::from_secs(1);
/// One that is so many messages behind starts again.
const BACKLOG: usize = 16_384;

pub struct Feed {
    orders: mpsc::UnboundedSender<Order>,
}

pub enum Order {
    Join(mpsc::Sender<Bytes>, Arc<Follower>),
    Touch(String),
    Settle {
        with_holdings: bool,
        marked: oneshot::Sender<(u64, Vec<Arc<Follower>>)>,
    },
    /// Has no answer if there is no gateway, or if that goes away.
    Move(Move, oneshot::Sender<Option<String>>),
}

pub struct Follower {
    seen: watch::Receiver<u64>,
    missed: AtomicU64,
    moves: Mutex<HashMap<String, oneshot::Sender<Option<String>>>>,
}

impl Feed {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Order>) {
        let (orders, receiver) = mpsc::unbounded_channel();
        (Self { orders }, receiver)
    }

    pub fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }

    /// Returns how many gateways there are.
    pub async fn settle(&self, with_holdings: bool) -> usize {
        let (marked, mark) = oneshot::channel();
        self.order(Order::Settle { with_holdings, marked });
        let Ok((mark, followers)) = mark.await else { return 0 };
        let wait = async |follower: Arc<Follower>| {
            let mut seen = follower.seen.clone();
            let is_keeping_up = *seen.borrow() >= follower.missed.load(Ordering::Relaxed);
            if is_keeping_up && timeout(SEEN_LIMIT, seen.wait_for(|seen| *seen >= mark)).await.is_err() {
                follower.missed.store(mark, Ordering::Relaxed);
            }
        };
        join_all(followers.into_iter().map(wait)).await.len()
    }
}

/// The updates for a gateway that sends these replies.
pub fn follow(member: Arc<Member>, replies: Body) -> Body {
    let ((sender, mut updates), (has_seen, seen)) = (mpsc::channel(BACKLOG), watch::channel(0));
    let follower = Arc::new(Follower { seen, missed: AtomicU64::new(0), moves: Mutex::default() });
    member.feed.order(Order::Join(sender, follower.clone()));
    // While it was out of that gateway's reach, it has not been told of deletions.
    let node = member.node.clone();
    tokio::spawn(async move { node.follow_deletions().await });
    tokio::spawn(async move {
        let mut replies = lines::decode(replies);
        while let Some(Ok(reply)) = replies.next().await {
            match reply {
                Reply::Seen(mark) => _ = has_seen.send(mark),
                Reply::Peers(all) => member.peers.set(all),
                Reply::Moved { id, failure } => _ = follower.moves.lock().remove(&id).map(|asker| asker.send(failure)),
            }
        }
        follower.moves.lock().clear();
    });
    lines::body(stream::poll_fn(move |context| updates.poll_recv(context)))
}

pub fn entry(info: &SandboxInfo) -> Entry {
    Entry {
        id: info.id.clone(),
        team: info.team.to_string(),
        cpus: info.size.cpu_count,
        memory_mib: info.size.memory_mib,
        is_paused: info.is_paused(),
        is_moving: false,
        is_evicted: info.evicted.is_some(),
        wakes_on_traffic: info.lifecycle.auto_resume && info.paused_with_memory() == Some(true),
        is_bound: super::drain::is_bound(info),
        access_token: info.access_token.clone(),
        request: info.idempotency_key().map(|key| Key::request(info.team.as_str(), key)),
    }
}

struct Publisher {
    member: Arc<Member>,
    followers: Vec<(mpsc::Sender<Bytes>, Arc<Follower>)>,
    changes: broadcast::Receiver<Arc<str>>,
    events: broadcast::Receiver<Arc<Event>>,
    holds: HashSet<Key>,
    renamings: u64,
    has_daemon: watch::Receiver<bool>,
    /// Not sent yet.
    pending: Vec<Update>,
    mark: u64,
    is_marked: bool,
}

/// Runs for ever.
pub async fn publish(member: Arc<Member>, mut orders: mpsc::UnboundedReceiver<Order>) {
    let (changes, events, (daemon, has_daemon)) = (member.node.changes(), member.node.events(), watch::channel(false));
    // These only wake it.
    let (mut changed, mut happened) = (changes.resubscribe(), events.resubscribe());
    tokio::spawn(follow_daemon(member.clone(), daemon));
    let (followers, holds, renamings, pending) = Default::default();
    let mut publisher = Publisher {
        member,
        followers,
        changes,
        events,
        holds,
        renamings,
        has_daemon,
        pending,
        mark: 0,
        is_marked: true,
    };
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(order) = orders.recv() => publisher.obey(order),
            _ = changed.recv() => publisher.catch_up(false),
            _ = happened.recv() => publisher.catch_up(false),
            _ = ticks.tick() => {
                publisher.catch_up(true);
                publisher.pending.push(publisher.status());
            }
        }
        publisher.send();
    }
}

async fn follow_daemon(member: Arc<Member>, has_daemon: watch::Sender<bool>) {
    loop {
        let cache = timeout(10 * TICK, member.node.store_status()).await.ok().and_then(Result::ok);
        has_daemon.send_replace(cache.inspect(|cache| member.recent.lock().follow_cache(cache)).is_some());
        tokio::time::sleep(TICK).await;
    }
}

impl Publisher {
    fn obey(&mut self, order: Order) {
        match order {
            Order::Join(sender, follower) => {
                self.catch_up(true);
                self.send();
                let sandboxes = self.member.node.sandboxes().into_iter().map(|info| self.sandbox(&info.id));
                let holds = Update::Holds { added: self.holds.iter().copied().collect(), removed: Vec::new() };
                let last = [Update::Complete, Update::Mark(self.mark)];
                let _ = sender
                    .try_send(encode(Vec::from_iter([self.status(), holds].into_iter().chain(sandboxes).chain(last))));
                self.followers.push((sender, follower));
            }
            Order::Touch(id) => {
                self.pending.push(self.sandbox(&id));
                self.is_marked = false;
            }
            Order::Settle { with_holdings, marked } => {
                self.catch_up(with_holdings);
                self.followers.retain(|(sender, _)| !sender.is_closed());
                if !std::mem::replace(&mut self.is_marked, true) || with_holdings {
                    self.mark += 1;
                    self.pending.extend([self.status(), Update::Mark(self.mark)]);
                }
                let _ = marked.send((self.mark, self.followers.iter().map(|(_, follower)| follower.clone()).collect()));
            }
            Order::Move(wanted, outcome) => {
                self.followers.retain(|(sender, _)| !sender.is_closed());
                // They take turns, so that one which is stuck is not asked again at once.
                let Some((sender, follower)) = self.followers.first() else { return };
                follower.moves.lock().insert(wanted.id.clone(), outcome);
                let _ = sender.try_send(lines::encode(&Update::Move(wanted)));
                self.followers.rotate_left(1);
            }
        }
    }

    fn catch_up(&mut self, with_holdings: bool) {
        let (Some(events), Some(changes)) = (all_of(&mut self.events), all_of(&mut self.changes)) else {
            return self.followers.clear();
        };
        let (before, node, mut recent) = (self.pending.len(), &self.member.node, self.member.recent.lock());
        for event in &events {
            match event.kind {
                EventKind::Snapshotted => recent.has_taken(&event.detail),
                EventKind::Failed => recent.has_failed(&event.sandbox.id),
                _ => {}
            }
        }
        if recent.has_changed || with_holdings {
            let former = std::mem::replace(&mut self.holds, recent.keys(node));
            if former != self.holds {
                let [added, removed] =
                    [(&self.holds, &former), (&former, &self.holds)].map(|(a, b)| Vec::from_iter(a - b));
                self.pending.push(Update::Holds { added, removed });
            }
        }
        drop(recent);
        if std::mem::replace(&mut self.renamings, node.name_changes()) != self.renamings {
            self.pending.push(Update::Renamed);
        }
        let sandboxes = Vec::from_iter(changes.iter().map(|id| self.sandbox(id)));
        self.pending
            .extend(sandboxes.into_iter().chain(events.iter().map(|event| Update::Event(grpc::relayed(event)))));
        self.is_marked &= self.pending.len() == before;
    }

    fn sandbox(&self, id: &str) -> Update {
        match self.member.node.sandbox(id) {
            Ok(sandbox) => {
                Update::Sandbox(Entry { is_moving: self.member.visits.is_moving(id), ..entry(&sandbox.info()) })
            }
            Err(_) => Update::Gone(id.to_owned()),
        }
    }

    fn status(&self) -> Update {
        let (Member { node, name, domain, starts, .. }, capacity) = (&*self.member, self.member.node.capacity());
        Update::Status(Status {
            id: node.id().to_owned(),
            name: name.clone(),
            domain: domain.clone(),
            fingerprint: capacity.fingerprint,
            cpus: std::thread::available_parallelism().map_or(1, usize::from) as u32,
            seats: capacity.seats as u32,
            memory_mib: capacity.memory_mib,
            spare_mib: capacity.spare_mib,
            starting: Arc::strong_count(starts) as u32 - 1,
            gateways: self.followers.len() as u32,
            is_ready: *self.has_daemon.borrow()
                && node.templates().values().all(|state| *state == TemplateState::Ready),
            is_draining: node.is_draining(),
            lacks_lease: !node.has_lease(),
        })
    }

    fn send(&mut self) {
        if !self.pending.is_empty() {
            let bytes = encode(std::mem::take(&mut self.pending));
            self.followers.retain(|(sender, _)| sender.try_send(bytes.clone()).is_ok());
        }
    }
}

fn encode(updates: Vec<Update>) -> Bytes {
    Vec::from_iter(updates.iter().map(lines::encode)).concat().into()
}

/// `None` if some have been missed.
fn all_of<T: Clone>(receiver: &mut broadcast::Receiver<T>) -> Option<Vec<T>> {
    let mut all = Vec::new();
    loop {
        match receiver.try_recv() {
            Ok(one) => all.push(one),
            Err(TryRecvError::Lagged(_)) => return None,
            Err(_) => return Some(all),
        }
    }
}
