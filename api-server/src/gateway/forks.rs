//! Forks. Children start on their parent's node, unless there are so many that some are better off on other nodes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aenv_api_types::{ForkOutcome, ForkSandbox, KillSandbox};
use aenv_cluster::Key;
use aenv_cluster::directory::NodeIndex;
use aenv_cluster::rpc::{CallError, IntoReply};
use aenv_cluster::schedule::{COLD_COST, PlacementRequest};
use aenv_cluster::wire::{
    ForkCapture, IdempotencyKey, ListChildrenRequest, SandboxSummary, StartChildrenRequest, TeamResource,
};
use aenv_orchestrator::{NewFork, RequestKey, SandboxError};
use aenv_service::tasks::spawn_background;
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tonic::Streaming;

use super::client::{NodeClient, is_refusal};
use super::cluster::Cluster;
use super::quotas::Quotas;
use super::reservation::Reservation;
use super::scheduler::{PendingStart, Scheduler};
use super::view::{ClusterView, owner_of};
use crate::control::{Answer, ApiError, Caller, from_json, validate};

/// The cost of starting a child on another node, for which the parent's state must first go to the store.
const SPILL_COST: f32 = 3.0 * COLD_COST;

#[derive(Clone)]
pub struct Forks {
    pub cluster: Arc<Cluster>,
    pub scheduler: Scheduler,
    pub quotas: Quotas,
    pub image_metadata_key: Arc<str>,
}

/// A capture of the parent in the store. The parent's node deletes it when the stream is dropped.
struct PreparedFork {
    capture: ForkCapture,
    _stream: Streaming<ForkCapture>,
}

/// Kills the children of a fork whose caller has hung up before it heard of them, as a single node does.
struct OrphanGuard {
    cluster: Arc<Cluster>,
    caller: Caller,
    ids: Mutex<Vec<String>>,
}

impl Drop for OrphanGuard {
    fn drop(&mut self) {
        for id in self.ids.get_mut().drain(..) {
            let (cluster, caller) = (self.cluster.clone(), self.caller.clone());
            spawn_background("kill an orphaned child", async move {
                cluster.call_sandbox(&caller, &id, &KillSandbox { id: id.clone() }).await
            });
        }
    }
}

fn failed(error: &ApiError, count: usize) -> Vec<ForkOutcome> {
    vec![ForkOutcome::Error(error.body()); count]
}

fn id_of(child: &ForkOutcome) -> Option<String> {
    match child {
        ForkOutcome::Sandbox(sandbox) => Some(sandbox.identity.sandbox_id.clone()),
        ForkOutcome::Error(_) => None,
    }
}

fn is_refused(child: &ForkOutcome) -> bool {
    matches!(child, ForkOutcome::Error(error) if is_refusal(error.code))
}

fn idempotency_key(RequestKey { key, digest }: &RequestKey) -> IdempotencyKey {
    IdempotencyKey { key: key.clone(), digest: digest.clone() }
}

/// Starts one node's share of the children.
async fn start_children(
    starts: Vec<PendingStart>,
    capture: &ForkCapture,
    fork: &NewFork,
    orphans: &OrphanGuard,
) -> Vec<ForkOutcome> {
    let request = StartChildrenRequest {
        capture: Some(capture.clone()),
        count: starts.len() as u32,
        timeout_ms: fork.timeout.as_millis() as u64,
        metadata: fork.metadata.clone(),
        env: fork.env.clone(),
        idempotency_key: fork.request_key.as_ref().map(idempotency_key),
    };
    let results = starts[0].node.rpc().start_children(request).await.into_reply();
    let children = results.map_err(ApiError::from).and_then(|results| from_json(&results.json));
    let children: Vec<ForkOutcome> = children.unwrap_or_else(|error| failed(&error, starts.len()));
    orphans.ids.lock().extend(children.iter().filter_map(id_of));
    children
}

impl Forks {
    pub async fn fork(&self, caller: &Caller, request: &ForkSandbox) -> Answer<Vec<ForkOutcome>> {
        let (team, fork) = (caller.team()?, validate::new_fork(caller, request.clone(), &self.image_metadata_key)?);
        let (node, parent) = self.cluster.locate(&request.id).await?;
        let Some(parent) = parent.filter(|parent| team.sees(&owner_of(parent))) else {
            // The node says why there is no such sandbox.
            return node.call(caller, request).await;
        };
        let Some(request_key) = &fork.request_key else { return self.fork_anew(caller, request, &parent, &fork).await };
        let _lock = Reservation::lock(&self.cluster, Key::request(&parent.team, &request_key.key)).await?;
        let mut children = self.earlier_children(&parent.team, request_key).await?;
        if children.is_empty() {
            children = self.fork_anew(caller, request, &parent, &fork).await?;
        }
        children.extend(failed(&SandboxError::ChildGone.into(), fork.count.saturating_sub(children.len())));
        // The first answer and a repeat must have the same order, with the errors last.
        children.sort_by_cached_key(|child| id_of(child).ok_or(()));
        Ok(children)
    }

    /// Finds the children of the fork that had this key, wherever they are now.
    async fn earlier_children(&self, team: &str, request_key: &RequestKey) -> Answer<Vec<ForkOutcome>> {
        let holders = |view: &ClusterView| {
            let indices =
                HashSet::<&NodeIndex>::from_iter(view.directory.holders(Key::request(team, &request_key.key)));
            indices.into_iter().map(|index| view.client(*index)).collect::<Answer<Vec<NodeClient>>>()
        };
        let list = |node: NodeClient| async move {
            let request =
                ListChildrenRequest { team: team.to_owned(), idempotency_key: Some(idempotency_key(request_key)) };
            from_json::<Vec<ForkOutcome>>(&node.rpc().list_children(request).await.into_reply()?.json)
        };
        let mut children = try_join_all(self.cluster.wait_for(holders).await?.into_iter().map(list)).await?.concat();
        // Several nodes may have a copy of a paused child.
        let mut ids = HashSet::new();
        children.retain(|child| ids.insert(id_of(child)));
        Ok(children)
    }

    async fn fork_anew(
        &self,
        caller: &Caller,
        request: &ForkSandbox,
        parent: &SandboxSummary,
        fork: &NewFork,
    ) -> Answer<Vec<ForkOutcome>> {
        self.quotas.check_paused(&owner_of(parent))?;
        let mut admission = self.quotas.admit(&owner_of(parent), parent.load(), fork.count).await?;
        let own = self.cluster.locate(&parent.id).await?.0;
        // With another count, the node would not recognize a repeat of the request.
        let can_forward = admission.count == fork.count || fork.request_key.is_none();
        let mut placement = PlacementRequest {
            warm: Some(own.index),
            fingerprint: Some(own.fingerprint.clone()),
            cold_cost: SPILL_COST,
            ..PlacementRequest::new(Key::origin(&parent.team, &parent.id))
        };
        // A child that finds no room is left for the parent's node to refuse.
        let place = |_| {
            let start = (!parent.needs_home_node).then(|| self.scheduler.place(&placement)).flatten();
            start.unwrap_or_else(|| self.scheduler.place_on(placement.origin, own.clone()))
        };
        let mut starts = Vec::from_iter((0..admission.count).map(place));
        let (mut children, mut prepared) = (Vec::new(), None::<PreparedFork>);
        let orphans = OrphanGuard { cluster: self.cluster.clone(), caller: caller.clone(), ids: Mutex::default() };
        while !starts.is_empty() {
            let mut by_node: HashMap<NodeIndex, Vec<PendingStart>> = HashMap::new();
            starts.into_iter().for_each(|start| by_node.entry(start.node.index).or_default().push(start));
            placement.tried.extend(by_node.keys());
            if can_forward && prepared.is_none() && by_node.keys().all(|index| *index == own.index) {
                let mut request = request.clone();
                if admission.count < fork.count {
                    request.body.count = Some(admission.count);
                }
                children = self.cluster.call_sandbox(caller, &parent.id, &request).await?;
            } else {
                let capture = match &prepared {
                    Some(prepared) => &prepared.capture,
                    None => &prepared.insert(self.prepare_fork(parent, fork).await?).capture,
                };
                let shares = by_node.into_values().map(|starts| start_children(starts, capture, fork, &orphans));
                children.extend(join_all(shares).await.concat());
            }
            // All children must start from the same capture. So a refused one is tried elsewhere only if that capture is
            // in the store, or if no child has started yet.
            let may_retry = !parent.needs_home_node && (prepared.is_some() || children.iter().all(is_refused));
            starts = Vec::new();
            children.retain(|child| {
                let retry = (may_retry && is_refused(child)).then(|| self.scheduler.place(&placement)).flatten();
                retry.map(|retry| starts.push(retry)).is_none()
            });
        }
        orphans.ids.lock().clear();
        let over_quota = fork.count - admission.count;
        children.extend(admission.limit.take().into_iter().flat_map(|limit| failed(&limit.into(), over_quota)));
        Ok(children)
    }

    async fn prepare_fork(&self, parent: &SandboxSummary, fork: &NewFork) -> Answer<PreparedFork> {
        let request = TeamResource { team: parent.team.clone(), id: parent.id.clone() };
        let (node, _, _guard) = self.cluster.locate_and_guard(&parent.id).await?;
        let mut stream = node.channel.streaming_rpc().prepare_fork(request).await.into_reply()?;
        let capture = stream.message().await.map_err(CallError::from)?;
        let capture = capture.ok_or_else(|| node.channel.disconnected("it sent no capture"))?;
        validate::check_child_metadata(&from_json(&capture.parent_json)?, fork)?;
        Ok(PreparedFork { capture, _stream: stream })
    }
}
