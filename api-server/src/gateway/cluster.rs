//! The directory with the ways to its nodes, and waiting until it has an answer.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aenv_cluster::directory::{Directory, Node, NodeIndex};
use aenv_cluster::in_flight::{InFlight, RequestGuard};
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::schedule::PlacementRequest;
use aenv_cluster::wire::{DeadNode, SandboxSummary};
use aenv_cluster::{Channel, Key};
use axum::http::{HeaderValue, StatusCode};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::broadcast;
use tokio::time::Instant;

use crate::api::Answer;
use crate::error::ApiError;
use crate::grpc::Relayed;

/// A server that restarts is back by then.
const REACH_LIMIT: Duration = Duration::from_secs(10);
const MOVE_LIMIT: Duration = Duration::from_secs(180);
pub const POLL: Duration = Duration::from_millis(20);
const EVENT_BACKLOG: usize = 65_536;

#[derive(Default)]
pub struct ClusterView {
    pub directory: Directory,
    /// Of the nodes that can be reached.
    pub channels: HashMap<NodeIndex, Arc<Channel>>,
    /// As of the last census.
    pub dead: Vec<DeadNode>,
    /// Why the node at each of these addresses cannot be watched.
    pub watch_failures: BTreeMap<String, String>,
}

pub struct Cluster {
    pub view: RwLock<ClusterView>,
    /// Every node that is alive has been heard, or heard of.
    pub is_complete: AtomicBool,
    /// When a name may last have changed its meaning.
    pub renamed: Mutex<Instant>,
    pub events: broadcast::Sender<Relayed>,
    /// The id of a sandbox, at each change while it goes from one node to another.
    pub handovers: broadcast::Sender<String>,
    /// The requests for guests that have been given a node, and have no answer yet.
    pub routed: InFlight,
    /// Tells this gateway from the others.
    pub id: u64,
}

/// A node that can be reached.
#[derive(Clone)]
pub struct NodeClient {
    pub slot: NodeIndex,
    pub channel: Arc<Channel>,
    pub id: String,
    pub name: String,
    pub fingerprint: String,
    /// The one that it was found for.
    pub sandbox: Option<HeaderValue>,
}

/// A start that counts against its node until this is dropped.
pub struct Placed {
    pub way: NodeClient,
    pub origin: Key,
    cluster: Arc<Cluster>,
}

impl Drop for Placed {
    fn drop(&mut self) {
        self.cluster.view.write().directory.finish_start(self.origin, self.way.slot);
    }
}

pub fn unavailable(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
}

/// A node's name, or else its id.
pub fn name_of(node: &Node) -> &str {
    if node.status.name.is_empty() { &node.status.id } else { &node.status.name }
}

impl ClusterView {
    /// The error for a request that finds no node, with the first known cause.
    pub fn no_node(&self, message: &str) -> ApiError {
        let cause = self.watch_failures.values().next().map(|cause| format!(" ({cause})"));
        unavailable(format!("{message}{}", cause.unwrap_or_default()))
    }

    pub fn way(&self, slot: NodeIndex) -> Answer<NodeClient> {
        let node = self.directory.node(slot);
        let channel = self.channels.get(&slot).cloned().ok_or_else(|| {
            unavailable(format!(
                "node {} cannot be reached; it comes back, or counts as dead when its lease ends",
                name_of(node)
            ))
        })?;
        Ok(NodeClient {
            slot,
            channel,
            id: node.status.id.clone(),
            name: name_of(node).to_owned(),
            fingerprint: node.status.fingerprint.clone(),
            sandbox: None,
        })
    }

    pub fn nearest(&self, key: Key) -> Answer<NodeClient> {
        self.way(
            self.directory
                .nearest(key)
                .ok_or_else(|| self.no_node("no node can be reached; `aenv node ls` shows them"))?,
        )
    }

    pub fn ways(&self, is_wanted: impl Fn(&Node) -> bool) -> Answer<Vec<NodeClient>> {
        self.directory.nodes().filter(|(_, node)| is_wanted(node)).map(|(slot, _)| self.way(slot)).collect()
    }
}

impl Cluster {
    pub fn new() -> Self {
        Self {
            view: RwLock::default(),
            is_complete: AtomicBool::new(false),
            renamed: Instant::now().into(),
            events: broadcast::Sender::new(EVENT_BACKLOG),
            handovers: broadcast::Sender::new(EVENT_BACKLOG),
            routed: InFlight::default(),
            id: rand::random(),
        }
    }

    pub fn read(&self) -> RwLockReadGuard<'_, ClusterView> {
        self.view.read()
    }

    /// Gives `look` some seconds to succeed. Until the view is complete, what it lacks means nothing.
    pub async fn look<T>(&self, look: impl Fn(&ClusterView) -> Answer<T>) -> Answer<T> {
        let deadline = Instant::now() + REACH_LIMIT;
        loop {
            let outcome = match self.is_complete.load(Ordering::Relaxed) {
                true => look(&self.read()),
                false => Err(self.read().no_node("this gateway has not heard from the nodes yet; try again shortly")),
            };
            if outcome.is_ok() || Instant::now() > deadline {
                return outcome;
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// The node that has it, or else the one that would get it.
    pub async fn home(&self, key: Key) -> Answer<NodeClient> {
        self.look(|view| view.directory.holder(key).map_or_else(|| view.nearest(key), |slot| view.way(slot))).await
    }

    /// The same for volumes and secrets, which no other node can stand in for.
    pub async fn lasting_home(&self, key: Key) -> Answer<NodeClient> {
        let way = self.home(key).await?;
        if self.read().directory.holder(key).is_none()
            && let Some(dead) = way.rpc().find_dead_home(key).await.into_reply()?.node_id
        {
            return Err(unavailable(format!(
                "the team's volumes and secrets are on node {dead}, which is down; start it again, \
                 or give them up by deleting records/rosters/{dead} from the store"
            )));
        }
        Ok(way)
    }

    /// The node to ask about a sandbox, with what is known of it there. Any node answers for one that none has.
    pub async fn locate(&self, id: &str) -> Answer<(NodeClient, Option<SandboxSummary>)> {
        let deadline = Instant::now() + MOVE_LIMIT;
        while self.read().directory.find(id).is_some_and(|(_, entry)| entry.is_moving) && Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
        }
        self.look(|view| match view.directory.find(id) {
            Some((slot, entry)) => {
                Ok((NodeClient { sandbox: id.parse().ok(), ..view.way(slot)? }, Some(entry.clone())))
            }
            None => {
                let witness = view.directory.holder(Key::failure(id)).and_then(|slot| view.way(slot).ok());
                Ok((witness.map_or_else(|| view.nearest(Key::of(&[id])), Ok)?, None))
            }
        })
        .await
    }

    /// The same for a request that cannot be sent twice. The sandbox stays on that node while the visit lasts.
    pub async fn visit(&self, id: &str) -> Answer<(NodeClient, Option<SandboxSummary>, RequestGuard)> {
        let deadline = Instant::now() + REACH_LIMIT;
        loop {
            let (way, entry) = self.locate(id).await?;
            if entry.as_ref().is_some_and(|entry| entry.is_evicted && !entry.is_moving) {
                if Instant::now() > deadline {
                    return Err(unavailable(format!(
                        "sandbox {id} has left a node that was drained, and goes on as soon as a node has room for it; \
                         try again, kill or pause another, or add a node"
                    )));
                }
                tokio::time::sleep(POLL).await;
                continue;
            }
            // A move that begins from here on waits for the visit, and one that began before is seen below.
            let visit = self.routed.begin(id.to_owned()).await;
            let now = self.read().directory.find(id).map(|(slot, entry)| (slot, entry.is_moving));
            if now == entry.as_ref().map(|entry| (way.slot, entry.is_moving)) {
                return Ok((way, entry, visit));
            }
        }
    }

    /// `None` if no node has room.
    pub fn place(self: &Arc<Self>, placement: &PlacementRequest) -> Option<Placed> {
        let mut view = self.view.write();
        let slot = view.directory.place(placement)?;
        let way = view.way(slot).expect("a node that takes starts has a channel");
        Some(Placed { way, origin: placement.origin, cluster: self.clone() })
    }

    pub fn insist(self: &Arc<Self>, origin: Key, way: NodeClient) -> Placed {
        self.view.write().directory.begin_start(origin, way.slot);
        Placed { way, origin, cluster: self.clone() }
    }

    /// Harbor queues on its first words.
    pub fn no_room(&self) -> ApiError {
        match self.read().directory.nodes().any(|(_, node)| node.takes_starts()) {
            true => ApiError::new(
                StatusCode::TOO_MANY_REQUESTS,
                "the maximum number of concurrent sandboxes is reached on every node that could run this one; \
                 kill or pause one, or add a node",
            ),
            false => unavailable("no node takes new sandboxes; `aenv node ls` shows them"),
        }
    }
}
