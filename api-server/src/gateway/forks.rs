//! Forks. Children stay with their parent, unless so many are better off on other nodes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aenv_cluster::Key;
use aenv_cluster::directory::NodeIndex;
use aenv_cluster::rpc::{CallError, IntoReply};
use aenv_cluster::schedule::{COLD_COST, PlacementRequest};
use aenv_cluster::wire::{
    ForkCapture, IdempotencyKey, ListChildrenRequest, SandboxSummary, StartChildrenRequest, TeamResource,
};
use aenv_orchestrator::{Error, NewFork, RequestKey};
use aenv_service::tasks::spawn_background;
use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Gateway;
use super::call::{Call, REFUSALS, from_json, refuse_query};
use super::cluster::{Cluster, ClusterView, NodeClient, Placed};
use super::quotas::owner_of;
use crate::api::{Answer, Fork};
use crate::error::ApiError;

/// The parent's state must first go to the store.
const SPILL_COST: f32 = 3.0 * COLD_COST;

/// The parent's node keeps the capture in the store until this is dropped.
type CaptureGuard = tonic::Streaming<ForkCapture>;

/// Kills the children of a fork whose caller has hung up before it heard of them, as one node does.
struct Unclaimed {
    cluster: Arc<Cluster>,
    call: Call,
    ids: Mutex<Vec<String>>,
}

impl Unclaimed {
    fn add(&self, children: &[Value]) {
        let ids = children.iter().filter_map(id_of);
        self.ids.lock().extend(ids.map(str::to_owned));
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        for id in self.ids.get_mut().drain(..) {
            let (cluster, call) = (self.cluster.clone(), self.call.with_body(json!({})));
            spawn_background("kill an unclaimed child", async move {
                let kill = call.to(Method::DELETE, &format!("/sandboxes/{id}"))?;
                cluster.locate(&id).await?.0.send(&kill).await.checked()
            });
        }
    }
}

fn failed(error: &ApiError, count: usize) -> Vec<Value> {
    vec![json!({"error": error.body()}); count]
}

fn id_of(child: &Value) -> Option<&str> {
    child["sandbox"]["sandboxID"].as_str()
}

fn is_refused(child: &Value) -> bool {
    REFUSALS.iter().any(|status| child["error"]["code"] == status.as_u16())
}

impl Gateway {
    pub async fn fork(&self, call: &Call, id: &str) -> Answer<Response> {
        refuse_query(&call.uri)?;
        let fork = Fork::read(id, &call.headers, call.object()?, &self.image_metadata_key)?;
        let (way, entry) = self.cluster.locate(id).await?;
        let Some(parent) = entry.filter(|entry| call.team.sees(&owner_of(entry))) else {
            return Ok(way.send(call).await.into_response());
        };
        let children = match &fork.request_key {
            Some(request_key) => {
                let _alone = self.cluster.turn(Key::request(&parent.team, &request_key.key)).await?;
                let mut children = self.earlier_children(&parent.team, request_key).await?;
                if children.is_empty() {
                    children = self.fork_anew(call, &parent, &fork).await?;
                }
                children.extend(failed(&Error::ChildGone.into(), fork.count.saturating_sub(children.len())));
                // So that both answers have the same order.
                children.sort_by_key(|child| id_of(child).map(str::to_owned).ok_or(()));
                children
            }
            None => self.fork_anew(call, &parent, &fork).await?,
        };
        Ok((StatusCode::CREATED, Json(children)).into_response())
    }

    /// Those of the fork that had this key, wherever they are now.
    async fn earlier_children(&self, team: &str, request_key: &RequestKey) -> Answer<Vec<Value>> {
        let holders = |view: &ClusterView| {
            let slots = HashSet::<&NodeIndex>::from_iter(view.directory.holders(Key::request(team, &request_key.key)));
            slots.into_iter().map(|slot| view.way(*slot)).collect::<Answer<Vec<NodeClient>>>()
        };
        let list = async |node: NodeClient| {
            let request =
                ListChildrenRequest { team: team.to_owned(), idempotency_key: Some(idempotency_key(request_key)) };
            from_json::<Vec<Value>>(&node.rpc().list_children(request).await.into_reply()?.json)
        };
        let mut children = try_join_all(self.cluster.look(holders).await?.into_iter().map(list)).await?.concat();
        // Several nodes may have a copy of a pause.
        let mut ids = HashSet::new();
        children.retain(|child| ids.insert(id_of(child).map(str::to_owned)));
        Ok(children)
    }

    async fn fork_anew(&self, call: &Call, parent: &SandboxSummary, fork: &NewFork) -> Answer<Vec<Value>> {
        let (id, count) = (parent.id.as_str(), fork.count);
        self.check_paused(&owner_of(parent))?;
        let mut admitted = self.admit(&owner_of(parent), parent.load(), count).await?;
        let way = self.cluster.locate(id).await?.0;
        // A node would take a request with another count for another request than its repeat.
        let can_pass_on = admitted.count == count || fork.request_key.is_none();
        let (warm, fingerprint) = (Some(way.slot), Some(way.fingerprint.clone()));
        let mut placement = PlacementRequest {
            warm,
            fingerprint,
            cold_cost: SPILL_COST,
            ..PlacementRequest::new(Key::origin(&parent.team, id))
        };
        // What finds no room is left for the parent's node to refuse.
        let place = |_| {
            let placed = (!parent.is_pinned).then(|| self.cluster.place(&placement)).flatten();
            placed.unwrap_or_else(|| self.cluster.insist(placement.origin, way.clone()))
        };
        let (mut placed, mut children, mut shared) = (Vec::from_iter((0..admitted.count).map(place)), Vec::new(), None);
        let unclaimed = Unclaimed { cluster: self.cluster.clone(), call: call.clone(), ids: Mutex::default() };
        while !placed.is_empty() {
            let mut by_node: HashMap<NodeIndex, Vec<Placed>> = HashMap::new();
            placed.into_iter().for_each(|one| by_node.entry(one.way.slot).or_default().push(one));
            placement.tried.extend(by_node.keys());
            if can_pass_on && shared.is_none() && by_node.keys().all(|slot| *slot == way.slot) {
                let mut body = call.object()?;
                if admitted.count < count {
                    body.insert("count".to_owned(), admitted.count.into());
                }
                children = self.to_sandbox(&call.with_body(body), id).await?.checked()?.json()?;
            } else {
                let capture = match &shared {
                    Some((capture, _)) => capture,
                    None => &shared.insert(self.prepare_fork(parent).await?).0,
                };
                let start_share = async |placed: Vec<Placed>| {
                    let started = start_children(&placed[0].way, capture, fork, placed.len()).await;
                    started
                        .inspect(|started| unclaimed.add(started))
                        .unwrap_or_else(|error| failed(&error, placed.len()))
                };
                children.extend(join_all(by_node.into_values().map(start_share)).await.concat());
            }
            // All must start from the same moment of the parent.
            let may_retry = !parent.is_pinned && (shared.is_some() || children.iter().all(is_refused));
            placed = Vec::new();
            children.retain(|child| {
                let again = (may_retry && is_refused(child)).then(|| self.cluster.place(&placement)).flatten();
                again.map(|again| placed.push(again)).is_none()
            });
        }
        unclaimed.ids.lock().clear();
        let refused = count - admitted.count;
        children.extend(admitted.limit.take().into_iter().flat_map(|limit| failed(&limit.into(), refused)));
        Ok(children)
    }

    async fn prepare_fork(&self, parent: &SandboxSummary) -> Answer<(ForkCapture, CaptureGuard)> {
        let request = TeamResource { team: parent.team.clone(), id: parent.id.clone() };
        let (node, _, _guard) = self.cluster.visit(&parent.id).await?;
        let mut stream = node.channel.streaming_rpc().prepare_fork(request).await.into_reply()?;
        let capture = stream.message().await.map_err(CallError::from)?;
        Ok((capture.ok_or_else(|| node.channel.disconnected("it sent no capture"))?, stream))
    }
}

fn idempotency_key(RequestKey { key, digest }: &RequestKey) -> IdempotencyKey {
    IdempotencyKey { key: key.clone(), digest: digest.clone() }
}

async fn start_children(node: &NodeClient, capture: &ForkCapture, fork: &NewFork, count: usize) -> Answer<Vec<Value>> {
    let request = StartChildrenRequest {
        capture: Some(capture.clone()),
        count: count as u32,
        timeout_ms: fork.timeout.as_millis() as u64,
        metadata: fork.metadata.clone(),
        env: fork.env.clone(),
        idempotency_key: fork.request_key.as_ref().map(idempotency_key),
    };
    from_json(&node.rpc().start_children(request).await.into_reply()?.json)
}
