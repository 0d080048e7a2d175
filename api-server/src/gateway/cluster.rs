//! The state that all parts of a gateway share, and finding the node that has something.
//!
//! A lookup waits for some seconds when its node is out of reach, so that clients do not notice a server's restart.

use std::time::Duration;

use aenv_api_types::{Operation, RawRequest, RawResponse, Spec, untagged};
use aenv_cluster::Key;
use aenv_cluster::in_flight::{InFlight, RequestGuard};
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::wire::SandboxSummary;
use aenv_orchestrator::likely_template_id;
use axum::http::StatusCode;
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::broadcast;
use tokio::time::Instant;

use super::client::{NodeClient, decode, is_not_found, unavailable};
use super::view::ClusterView;
use crate::control::{Answer, ApiError, Caller};
use crate::grpc::Relayed;

/// A server that restarts is back by then.
const REACH_LIMIT: Duration = Duration::from_secs(10);
const MOVE_LIMIT: Duration = Duration::from_secs(180);
pub const POLL: Duration = Duration::from_millis(20);
const EVENT_BACKLOG: usize = 65_536;

pub struct Cluster {
    pub view: RwLock<ClusterView>,
    pub events: broadcast::Sender<Relayed>,
    /// Sends the id of a sandbox at each change while it goes from one node to another.
    pub handovers: broadcast::Sender<String>,
    /// The requests for guests that have been given a node, and have no answer yet.
    pub routed: InFlight,
    /// A random number that tells this gateway from the others.
    pub id: u64,
}

/// A template's or a snapshot's name without its tag.
pub fn base_name(name: &str) -> &str {
    name.split(':').next().unwrap_or_default()
}

impl Cluster {
    pub fn new() -> Self {
        Self {
            view: ClusterView::new().into(),
            events: broadcast::Sender::new(EVENT_BACKLOG),
            handovers: broadcast::Sender::new(EVENT_BACKLOG),
            routed: InFlight::default(),
            id: rand::random(),
        }
    }

    pub fn read(&self) -> RwLockReadGuard<'_, ClusterView> {
        self.view.read()
    }

    /// Repeats a lookup in the complete view until it succeeds, or some seconds have passed.
    pub async fn wait_for<T>(&self, lookup: impl Fn(&ClusterView) -> Answer<T>) -> Answer<T> {
        let deadline = Instant::now() + REACH_LIMIT;
        loop {
            let outcome = {
                let view = self.read();
                view.require_complete().and_then(|()| lookup(&view))
            };
            if outcome.is_ok() || Instant::now() > deadline {
                return outcome;
            }
            tokio::time::sleep(POLL).await;
        }
    }

    pub async fn any_node(&self) -> Answer<NodeClient> {
        self.node_for(Key(rand::random())).await
    }

    /// All nodes that can be reached, of which there is at least one.
    pub async fn reachable_nodes(&self) -> Answer<Vec<NodeClient>> {
        self.wait_for(|view| {
            view.nearest(Key::default())?;
            let reachable = view.directory.nodes().filter(|(_, node)| node.is_reachable());
            reachable.map(|(index, _)| view.client(index)).collect()
        })
        .await
    }

    /// The node that advertises the key, or else the one that would get it.
    pub async fn node_for(&self, key: Key) -> Answer<NodeClient> {
        self.wait_for(|view| view.directory.holder(key).map_or_else(|| view.nearest(key), |index| view.client(index)))
            .await
    }

    /// Finds the node of a volume or a secret. No other node can stand in for it, even when it is dead.
    pub async fn home_node(&self, key: Key) -> Answer<NodeClient> {
        let node = self.node_for(key).await?;
        if self.read().directory.holder(key).is_none()
            && let Some(dead) = node.rpc().find_dead_home(key).await.into_reply()?.node_id
        {
            return Err(unavailable(format!(
                "the team's volumes and secrets are on node {dead}, which is down; start it again, \
                 or give them up by deleting records/rosters/{dead} from the store"
            )));
        }
        Ok(node)
    }

    /// The node that took a snapshot, or that builds a template. Any other node knows only what has reached the store.
    pub async fn node_for_name(&self, team: &str, name: &str) -> Answer<NodeClient> {
        let builds = Key::builds(team, &likely_template_id(base_name(name)));
        self.wait_for(|view| {
            let holder = view.reachable_holder(Key::snapshot(untagged(name))).or_else(|| view.reachable_holder(builds));
            holder.map_or_else(|| view.nearest(builds), Ok)
        })
        .await
    }

    /// The node that a request names, by its name or its id.
    pub fn named_node(&self, name: &str) -> Answer<NodeClient> {
        let view = self.read();
        let named = view.directory.nodes().filter(|(_, node)| node.status.name == name || node.status.id == name);
        let unknown =
            || ApiError::new(StatusCode::NOT_FOUND, format!("there is no node {name:?}; `aenv node ls` shows them"));
        view.client(named.max_by_key(|(_, node)| node.reachability).ok_or_else(unknown)?.0)
    }

    /// The node to ask about a sandbox, with what is known of the sandbox there. It waits for the end of a move. For a
    /// sandbox that no node has, it gives the node on which that failed, or else any node.
    pub async fn locate(&self, id: &str) -> Answer<(NodeClient, Option<SandboxSummary>)> {
        let deadline = Instant::now() + MOVE_LIMIT;
        while self.read().directory.find(id).is_some_and(|(_, sandbox)| sandbox.is_moving) && Instant::now() < deadline
        {
            tokio::time::sleep(POLL).await;
        }
        self.wait_for(|view| match view.directory.find(id) {
            Some((index, sandbox)) => Ok((view.client(index)?.for_sandbox(id), Some(sandbox.clone()))),
            None => {
                Ok((view.reachable_holder(Key::failure(id)).map_or_else(|| view.nearest(Key::of(&[id])), Ok)?, None))
            }
        })
        .await
    }

    /// Locates a sandbox for a request that cannot be sent twice. A move of the sandbox waits until the guard is
    /// dropped.
    pub async fn locate_and_guard(&self, id: &str) -> Answer<(NodeClient, Option<SandboxSummary>, RequestGuard)> {
        let deadline = Instant::now() + REACH_LIMIT;
        loop {
            let (node, sandbox) = self.locate(id).await?;
            if sandbox.as_ref().is_some_and(|sandbox| sandbox.is_evicted && !sandbox.is_moving) {
                if Instant::now() > deadline {
                    return Err(unavailable(format!(
                        "sandbox {id} has left a node that was drained, and goes on as soon as a node has room for it; \
                         try again, kill or pause another, or add a node"
                    )));
                }
                tokio::time::sleep(POLL).await;
                continue;
            }
            // A move that begins from here on waits for the guard, and one that began before is seen below.
            let guard = self.routed.begin(id.to_owned()).await;
            let now = self.read().directory.find(id).map(|(index, sandbox)| (index, sandbox.is_moving));
            if now == sandbox.as_ref().map(|sandbox| (node.index, sandbox.is_moving)) {
                return Ok((node, sandbox, guard));
            }
        }
    }

    /// Makes a call at a sandbox's node. If the sandbox has just left that node, the call follows it.
    pub async fn call_sandbox<O: Operation>(&self, caller: &Caller, id: &str, operation: &O) -> Answer<O::Response> {
        decode::<O>(self.call_sandbox_raw(caller, id, O::SPEC, operation.encode()).await?)
    }

    async fn call_sandbox_raw(&self, caller: &Caller, id: &str, spec: &Spec, raw: RawRequest) -> Answer<RawResponse> {
        let (mut node, mut asked) = (self.locate(id).await?.0, Vec::new());
        loop {
            let outcome = node.call_raw(caller, spec, raw.clone()).await;
            asked.push(node.index);
            if !is_not_found(&outcome) {
                return outcome;
            }
            match self.locate(id).await? {
                (next, Some(_)) if !asked.contains(&next.index) => node = next,
                // The node that had taken the sandbox may have died meanwhile, and only a later answer says so.
                (next, None) if node.sandbox.is_some() => node = next,
                _ => return outcome,
            }
        }
    }
}
