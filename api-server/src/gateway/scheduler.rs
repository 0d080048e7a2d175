//! Placing starts on nodes, and trying another node after a refusal. `aenv_cluster::schedule` ranks the nodes.

use std::sync::Arc;

use aenv_cluster::Key;
use aenv_cluster::directory::NodeIndex;
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::schedule::PlacementRequest;
use aenv_cluster::wire::{MoveRequest, SandboxId, SandboxSummary};
use axum::http::StatusCode;

use super::client::{NodeClient, may_try_elsewhere, unavailable};
use super::cluster::Cluster;
use crate::control::{Answer, ApiError};

/// How many nodes may turn one start down, not counting those that are full or cannot restore it.
const MAX_REFUSALS: usize = 4;

#[derive(Clone)]
pub struct Scheduler(pub Arc<Cluster>);

/// A start that counts against its node until this is dropped.
pub struct PendingStart {
    pub node: NodeClient,
    origin: Key,
    cluster: Arc<Cluster>,
}

impl Drop for PendingStart {
    fn drop(&mut self) {
        self.cluster.view.write().directory.finish_start(self.origin, self.node.index);
    }
}

/// Asks a node to take a paused sandbox from the store, and to leave it paused.
pub fn adopt_paused(id: &str) -> MoveRequest {
    MoveRequest { id: id.to_owned(), ..MoveRequest::default() }
}

impl Scheduler {
    /// Chooses the best node. Returns `None` if no node has room.
    pub fn place(&self, request: &PlacementRequest) -> Option<PendingStart> {
        let mut view = self.0.view.write();
        let index = view.directory.place(request)?;
        let node = view.client(index).expect("a node that takes starts has a channel");
        Some(PendingStart { node, origin: request.origin, cluster: self.0.clone() })
    }

    /// Counts a start that has to be on this node, whether or not that has room.
    pub fn place_on(&self, origin: Key, node: NodeClient) -> PendingStart {
        self.0.view.write().directory.begin_start(origin, node.index);
        PendingStart { node, origin, cluster: self.0.clone() }
    }

    /// Tries the best node, and after a refusal the next best. `refusal` is that of a node that was tried before.
    pub async fn try_nodes<T, F: Future<Output = Answer<T>>>(
        &self,
        mut request: PlacementRequest,
        mut refusal: Option<ApiError>,
        attempt: impl Fn(NodeClient) -> F,
    ) -> Answer<T> {
        let mut refusals = 0;
        while refusals < MAX_REFUSALS
            && let Some(start) = self.place(&request)
        {
            let error = match attempt(start.node.clone()).await {
                Err(error) if may_try_elsewhere(&error) => error,
                outcome => return outcome,
            };
            match error.is_unfit {
                true => request.incompatible.push(start.node.fingerprint.clone()),
                false => request.tried.push(start.node.index),
            }
            refusals += usize::from(error.status == StatusCode::SERVICE_UNAVAILABLE);
            // The client should rather hear that a compatible node is full than that another node is not compatible.
            refusal = refusal.filter(|_| error.is_unfit).or(Some(error));
        }
        Err(refusal.unwrap_or_else(|| self.no_room()))
    }

    /// Chooses where traffic resumes a sandbox: on its own node if that has room, or else on one that adopts it first.
    pub async fn place_to_wake(&self, paused: &SandboxSummary, own: NodeClient) -> PendingStart {
        let (origin, fingerprint) = (Key::of(&[&paused.id]), Some(own.fingerprint.clone()));
        let request = PlacementRequest { fingerprint, tried: vec![own.index], ..PlacementRequest::new(origin) };
        let stays = paused.needs_home_node || self.0.read().directory.node(own.index).has_room();
        if !stays
            && let Some(start) = self.place(&request)
            && own.rpc().publish_pause(SandboxId { id: paused.id.clone() }).await.is_ok()
            && start.node.rpc().adopt_sandbox(adopt_paused(&paused.id)).await.is_ok()
        {
            return start;
        }
        self.place_on(origin, own)
    }

    /// Has another node adopt a sandbox of the node `from`, which is being drained.
    pub async fn move_sandbox(&self, from: NodeIndex, request: &MoveRequest) -> Answer<()> {
        let key = Key::of(&[&request.id]);
        let adopt = |node: NodeClient| async move { Ok(node.rpc().adopt_sandbox(request.clone()).await.into_reply()?) };
        if request.run_for_seconds.is_none() {
            // A sandbox that stays paused needs no room.
            let node = self.0.read().nearest(key)?;
            return adopt(node).await;
        }
        let own_fingerprint = || Some(self.0.read().directory.node(from).status.fingerprint.clone());
        let fingerprint = request.fingerprint.clone().or_else(own_fingerprint);
        let placement = PlacementRequest { fingerprint, tried: vec![from], ..PlacementRequest::new(key) };
        self.try_nodes(placement, None, adopt).await
    }

    fn no_room(&self) -> ApiError {
        match self.0.read().directory.nodes().any(|(_, node)| node.takes_starts()) {
            // The Harbor framework recognizes the first words of this message, and then queues its request.
            true => ApiError::new(
                StatusCode::TOO_MANY_REQUESTS,
                "the maximum number of concurrent sandboxes is reached on every node that could run this one; \
                 kill or pause one, or add a node",
            ),
            false => unavailable("no node takes new sandboxes; `aenv node ls` shows them"),
        }
    }
}
