//! Keeping the gateway's view of the cluster true: watching each node, and reading the leases of those out of reach.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cluster::directory::{NodeIndex, Reachability};
use aenv_cluster::members::Members;
use aenv_cluster::rpc::{CallError, IntoReply};
use aenv_cluster::wire::{
    ConfirmQuiescedRequest, GatewayMessage, KeyChanges, LeaseContents, MoveResult, NodeId, NodeStatus, Peer, PeerList,
    SandboxId, SandboxSummary, Update, WatchRequest, WatchResponse,
};
use aenv_cluster::{Channel, Key, Secret};
use aenv_service::tasks::{catch_panic, spawn_background, spawn_owned};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tonic::Streaming;

use super::client::NodeClient;
use super::cluster::Cluster;
use super::scheduler::Scheduler;
use super::view::ClusterView;
use crate::control::Answer;

/// How often the list of members is compared with the nodes that are watched.
const ROUND: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A node sends its status every second. One that is quiet gets no new sandboxes.
const QUIET_AFTER: Duration = Duration::from_secs(3);
const SILENT_AFTER: Duration = Duration::from_secs(15);
/// How long a barrier waits for other nodes to drop their stale copies of a paused sandbox.
const CHECK_LIMIT: Duration = Duration::from_millis(500);
const LEASE_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const LEASE_CHECK_LIMIT: Duration = Duration::from_secs(5);

/// Watches the members of the cluster, and never returns.
pub async fn run(cluster: Arc<Cluster>, secret: Secret, members: Members, domain: String) {
    let (mut watchers, peers, mut last_lease_check) = (HashMap::new(), watch::Sender::new(Vec::new()), None::<Instant>);
    loop {
        let addresses = members.borrow().clone();
        // A node that Kubernetes has dropped may still run, and is watched until it stops.
        let connected: HashSet<String> =
            cluster.read().channels.values().map(|channel| channel.address.clone()).collect();
        watchers.retain(|address, _| {
            connected.contains(address) || addresses.as_ref().is_some_and(|all| all.contains(address))
        });
        for address in addresses.iter().flatten() {
            watchers.entry(address.clone()).or_insert_with(|| {
                let channel = Channel::new(address.clone(), &secret).into();
                let watcher = Watcher { cluster: cluster.clone(), channel, domain: domain.clone(), index: None };
                spawn_owned(watcher.run(peers.subscribe()))
            });
        }
        tokio::time::sleep(ROUND).await;

        let now = peers_in(&cluster.read());
        let has_all = addresses.is_some_and(|all| !all.is_empty() && all.len() == now.len());
        peers.send_if_modified(|known| std::mem::replace(known, now) != *known);
        let is_due = last_lease_check.is_none_or(|when| when.elapsed() > LEASE_CHECK_INTERVAL);
        let has_checked = is_due && matches!(timeout(LEASE_CHECK_LIMIT, check_leases(&cluster)).await, Ok(Ok(())));
        last_lease_check = has_checked.then(Instant::now).or(last_lease_check);
        // The leases cannot be read while the store is down, so a connection to every member is enough.
        cluster.view.write().is_complete |= has_checked || has_all;
    }
}

fn peers_in(view: &ClusterView) -> Vec<Peer> {
    let mut peers = Vec::from_iter(view.channels.iter().map(|(index, channel)| Peer {
        id: view.directory.node(*index).status.id.clone(),
        address: channel.address.clone(),
    }));
    peers.sort_by(|a, b| a.id.cmp(&b.id));
    peers
}

/// Has a node read the leases in the store. It forgets the nodes whose leases have ended, and learns what the living ones
/// have that this gateway cannot reach.
async fn check_leases(cluster: &Cluster) -> Answer<()> {
    let reader = cluster.read().nearest(Key(rand::random()))?;
    let alive = HashSet::<String>::from_iter(reader.rpc().list_live_nodes(()).await.into_reply()?.names);
    // Only operators see this list, so the check goes on without it.
    if let Ok(dead) = reader.rpc().list_dead_nodes(()).await.into_reply() {
        cluster.view.write().dead = dead.nodes;
    }
    let unreachable = {
        let directory = &mut cluster.view.write().directory;
        let dead = directory.nodes().filter(|(_, node)| !node.is_reachable() && !alive.contains(&node.status.id));
        for (index, id) in Vec::from_iter(dead.map(|(index, node)| (index, node.status.id.clone()))) {
            tracing::warn!("node {id} counts as dead");
            directory.forget(index);
        }
        let reachable: HashSet<&String> =
            directory.nodes().filter(|(_, node)| node.is_reachable()).map(|(_, node)| &node.status.id).collect();
        Vec::from_iter(alive.iter().filter(|id| !reachable.contains(id)))
    };
    for id in unreachable {
        // All gateways ask the same node, so that only one adopts the paused sandboxes.
        let adopter = cluster.read().nearest(Key::of(&[id]))?;
        let adopted =
            adopter.rpc().adopt_drained_node(NodeId { id: id.clone() }).await.into_reply().unwrap_or_default();
        let LeaseContents { sandboxes, keys } =
            reader.rpc().get_lease_record(NodeId { id: id.clone() }).await.into_reply()?;
        let directory = &mut cluster.view.write().directory;
        let index = match directory.index_of(id).map(|index| (index, directory.node(index).reachability)) {
            Some((index, Reachability::Unreachable)) => index,
            None | Some((_, Reachability::Dead)) => directory.replace(id, Reachability::Unreachable, []),
            Some(_) => continue,
        };
        directory.apply(index, Update::Keys(KeyChanges { added: keys, removed: Vec::new() }));
        // What this gateway has seen itself may be newer.
        let known: HashSet<String> = directory.node(index).sandboxes().map(|sandbox| sandbox.id.clone()).collect();
        let unknown = sandboxes.into_iter().filter(|sandbox| !known.contains(&sandbox.id));
        unknown.for_each(|sandbox| directory.apply(index, Update::Sandbox(sandbox)));
        adopted.names.into_iter().for_each(|id| directory.apply(index, Update::SandboxGone(id)));
    }
    Ok(())
}

/// A sandbox that runs or has ended on one node may still have paused copies on others. This has those nodes look in the
/// store. Each channel closes when its node has answered.
fn check_copies(view: &ClusterView, own: NodeIndex, update: &Update) -> Vec<oneshot::Receiver<()>> {
    let (Update::SandboxGone(id) | Update::Sandbox(SandboxSummary { id, is_paused: false, .. })) = update else {
        return Vec::new();
    };
    let paused = view.directory.copies(id).filter(|(index, sandbox)| *index != own && sandbox.is_paused);
    let check = |node: NodeClient| {
        let (id, (done, is_done)) = (id.clone(), oneshot::channel());
        spawn_background("check a paused copy", async move {
            let _ = node.rpc().check_pause(SandboxId { id }).await;
            drop(done);
        });
        is_done
    };
    paused.flat_map(|(index, _)| view.client(index)).map(check).collect()
}

/// Tells a node that is about to move a sandbox when all requests that this gateway has routed there have arrived.
async fn confirm_quiesced(cluster: Arc<Cluster>, node: NodeClient, sandbox_id: String) {
    // Once the view can be read it has the move, and no further request is routed there.
    drop(cluster.read());
    cluster.routed.wait_until_idle(&sandbox_id).await;
    let _ = node.rpc().confirm_quiesced(ConfirmQuiescedRequest { sandbox_id, gateway: cluster.id }).await;
}

#[derive(Debug, thiserror::Error)]
enum WatchError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("the node has hung up")]
    Closed,
    #[error("the node has sent nothing for {SILENT_AFTER:?}")]
    Silent,
    #[error("the node did not begin with its status")]
    NoStatus,
    #[error("the node's domain is {node}, and this gateway's is {gateway}; give all members the same one")]
    OtherDomain { node: String, gateway: String },
    #[error("the node has the same id as the one at {0}; give each node a state folder of its own")]
    SameId(String),
}

/// Skips the updates of a newer node that this gateway does not know. A caller that stops waiting loses no update.
async fn next_update(responses: &mut Streaming<WatchResponse>) -> Result<Update, WatchError> {
    loop {
        if let Some(update) = responses.message().await.map_err(CallError::from)?.ok_or(WatchError::Closed)?.update {
            return Ok(update);
        }
    }
}

/// Applies the updates of the node at one address to the view.
struct Watcher {
    cluster: Arc<Cluster>,
    channel: Arc<Channel>,
    domain: String,
    /// The node's index, while it is connected.
    index: Option<NodeIndex>,
}

impl Watcher {
    /// Watches one node, and never returns. After any failure, a panic included, it starts again from the beginning.
    async fn run(mut self, peers: watch::Receiver<Vec<Peer>>) {
        loop {
            let cause = match catch_panic(self.watch(peers.clone())).await {
                Ok(Err(error)) => error.to_string(),
                Err(panic) => format!("the task has panicked: {panic}"),
            };
            let address = &self.channel.address;
            let former = self.cluster.view.write().watch_failures.insert(address.clone(), cause.clone());
            if former.as_ref() != Some(&cause) {
                tracing::warn!("cannot follow the node at {address}: {cause}");
            }
            self.disconnect();
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    async fn watch(&mut self, mut peers: watch::Receiver<Vec<Peer>>) -> Result<Infallible, WatchError> {
        let (messages, mut outbox) = mpsc::unbounded_channel::<GatewayMessage>();
        let send = |message| messages.send(message).map_err(|_| WatchError::Closed);
        let requests = stream::poll_fn(move |context| outbox.poll_recv(context));
        let requests = requests.map(|message| WatchRequest { message: Some(message) });
        let opened = timeout(SILENT_AFTER, self.channel.streaming_rpc().watch(requests)).await;
        let (mut responses, mut initial_state) = (opened.map_err(|_| WatchError::Silent)?.into_reply()?, Vec::new());
        while !matches!(initial_state.last(), Some(Update::InitialStateSent(()))) {
            let update = timeout(SILENT_AFTER, next_update(&mut responses)).await;
            initial_state.push(update.map_err(|_| WatchError::Silent)??);
        }
        let index = self.connect(initial_state)?;
        peers.mark_changed();
        let (mut last_heard, mut checks) = (Instant::now(), Vec::new());
        loop {
            let update = tokio::select! {
                update = timeout(QUIET_AFTER, next_update(&mut responses)) => update,
                Ok(()) = peers.changed() => {
                    send(GatewayMessage::Peers(PeerList { peers: peers.borrow_and_update().clone() }))?;
                    continue;
                }
            };
            let Ok(update) = update else {
                self.cluster.view.write().directory.set_reachability(index, Reachability::Quiet);
                if last_heard.elapsed() > SILENT_AFTER {
                    return Err(WatchError::Silent);
                }
                continue;
            };
            last_heard = Instant::now();
            match update? {
                Update::Barrier(barrier) => {
                    let _ = timeout(CHECK_LIMIT, join_all(checks.drain(..))).await;
                    send(GatewayMessage::BarrierReached(barrier))?;
                }
                Update::Event(event) => _ = self.cluster.events.send(Some(Arc::new(event.into()))),
                Update::NamesChanged(()) => self.cluster.view.write().names_changed = Instant::now().into(),
                Update::MoveSandbox(request) => {
                    let (scheduler, messages) = (Scheduler(self.cluster.clone()), messages.clone());
                    spawn_background("move a sandbox", async move {
                        let failure = scheduler.move_sandbox(index, &request).await.err().map(|error| error.message);
                        let _ = messages.send(GatewayMessage::MoveResult(MoveResult { id: request.id, failure }));
                    });
                }
                update => self.apply(index, update, &mut checks),
            }
        }
    }

    /// Puts the node into the view.
    fn connect(&mut self, initial_state: Vec<Update>) -> Result<NodeIndex, WatchError> {
        let Some(Update::Status(NodeStatus { id, name, domain, .. })) = initial_state.first().cloned() else {
            return Err(WatchError::NoStatus);
        };
        if domain != self.domain {
            return Err(WatchError::OtherDomain { node: domain, gateway: self.domain.clone() });
        }
        let mut view = self.cluster.view.write();
        if let Some(other) = view.directory.index_of(&id).and_then(|index| view.channels.get(&index)) {
            return Err(WatchError::SameId(other.address.clone()));
        }
        let index = view.directory.replace(&id, Reachability::Connected, initial_state);
        view.channels.insert(index, self.channel.clone());
        view.watch_failures.remove(&self.channel.address);
        drop(view);
        tracing::info!("following node {name} at {}", self.channel.address);
        Ok(*self.index.insert(index))
    }

    /// Applies a change to the directory. The next barrier waits for the checks that this adds.
    fn apply(&self, index: NodeIndex, update: Update, checks: &mut Vec<oneshot::Receiver<()>>) {
        let mut view = self.cluster.view.write();
        checks.retain_mut(|check| check.try_recv() == Err(TryRecvError::Empty));
        checks.extend(check_copies(&view, index, &update));
        if let Update::SandboxGone(id) | Update::Sandbox(SandboxSummary { id, .. }) = &update
            && view.directory.copies(id).any(|(other, sandbox)| other != index || sandbox.is_moving)
        {
            let _ = self.cluster.handovers.send(id.clone());
        }
        if let Update::Sandbox(SandboxSummary { id, is_moving: true, .. }) = &update
            && let Ok(node) = view.client(index)
        {
            spawn_background("quiesce a moving sandbox", confirm_quiesced(self.cluster.clone(), node, id.clone()));
        }
        view.directory.set_reachability(index, Reachability::Connected);
        view.directory.apply(index, update);
    }

    /// Marks the node as unreachable. What is known of it stays until its lease ends.
    fn disconnect(&mut self) {
        let Some(index) = self.index.take() else { return };
        let mut view = self.cluster.view.write();
        view.channels.remove(&index);
        view.directory.set_reachability(index, Reachability::Unreachable);
        let moving = view.directory.node(index).sandboxes().filter(|sandbox| sandbox.is_moving);
        for sandbox in Vec::from_iter(moving.cloned()) {
            view.directory.apply(index, Update::Sandbox(SandboxSummary { is_moving: false, ..sandbox }));
        }
        // Watchers of events are told of a gap, unless the node was drained and so has no events to lose.
        if !view.directory.node(index).status.is_draining {
            let _ = self.cluster.events.send(None);
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.disconnect();
        self.cluster.view.write().watch_failures.remove(&self.channel.address);
    }
}
