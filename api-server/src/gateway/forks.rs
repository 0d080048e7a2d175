//! Forks. Children stay with their parent, unless so many are better off on other nodes.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_cluster::directory::Slot;
use aenv_cluster::schedule::{COLD_COST, Wish};
use aenv_cluster::wire::{Brood, Entry, Named, Seed};
use aenv_cluster::{Key, lines};
use axum::Json;
use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Gateway;
use super::call::{Call, REFUSALS};
use super::cluster::{Cluster, Placed};
use super::quotas::owner_of;
use crate::api::{Answer, Fork};
use crate::error::ApiError;

/// The parent's state must first go to the store.
const SPILL_COST: f32 = 3.0 * COLD_COST;

/// The parent's node keeps the capture in the store until this is dropped.
type Shared = BoxStream<'static, std::io::Result<Seed>>;

/// Kills the children of a fork whose caller has hung up before it heard of them, as one node does.
struct Unclaimed {
    cluster: Arc<Cluster>,
    call: Call,
    ids: Mutex<Vec<String>>,
}

impl Unclaimed {
    fn add(&self, children: &[Value]) {
        let ids = children.iter().filter_map(|child| child["sandbox"]["sandboxID"].as_str());
        self.ids.lock().extend(ids.map(str::to_owned));
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        for id in self.ids.get_mut().drain(..) {
            let (cluster, call) = (self.cluster.clone(), self.call.with_body(json!({})));
            tokio::spawn(async move {
                let kill = call.to(Method::DELETE, &format!("/sandboxes/{id}"))?;
                cluster.locate(&id).await?.0.send(&kill).await.checked()
            });
        }
    }
}

fn failed(error: &ApiError, count: usize) -> Vec<Value> {
    vec![json!({"error": error.body()}); count]
}

fn is_refused(child: &Value) -> bool {
    REFUSALS.iter().any(|status| child["error"]["code"] == status.as_u16())
}

impl Gateway {
    pub async fn fork(&self, call: &Call, id: &str) -> Answer<Response> {
        let fork = Fork::read(id, &call.headers, call.object()?, &self.image_metadata_key)?;
        let (way, entry) = self.cluster.locate(id).await?;
        let Some(parent) = entry.filter(|entry| call.team.sees(&owner_of(entry))) else {
            return Ok(way.send(call).await.into_response());
        };
        let (count, timeout) = (fork.count, fork.timeout);
        let timeout_seconds = timeout.as_secs();
        self.check_paused(&owner_of(&parent))?;
        let mut admitted = self.admit(&owner_of(&parent), parent.load(), count).await?;
        let (warm, fingerprint) = (Some(way.slot), Some(way.fingerprint.clone()));
        let mut wish = Wish { warm, fingerprint, cold_cost: SPILL_COST, ..Wish::new(Key::origin(&parent.team, id)) };
        // What finds no room is left for the parent's node to refuse.
        let place = |_| {
            let placed = (!parent.is_bound).then(|| self.cluster.place(&wish)).flatten();
            placed.unwrap_or_else(|| self.cluster.insist(wish.origin, way.clone()))
        };
        let (mut placed, mut children, mut shared) = (Vec::from_iter((0..admitted.count).map(place)), Vec::new(), None);
        let unclaimed = Unclaimed { cluster: self.cluster.clone(), call: call.clone(), ids: Mutex::default() };
        while !placed.is_empty() {
            let mut broods: HashMap<Slot, Vec<Placed>> = HashMap::new();
            placed.into_iter().for_each(|one| broods.entry(one.way.slot).or_default().push(one));
            wish.tried.extend(broods.keys());
            if shared.is_none() && broods.keys().all(|slot| *slot == way.slot) {
                let call = call.with_body(json!({"count": admitted.count, "timeout": timeout_seconds}));
                children = self.to_sandbox(&call, id).await?.checked()?.json()?;
            } else {
                let (seed, _) = match &shared {
                    Some(shared) => shared,
                    None => shared.insert(self.share_fork(&parent).await?),
                };
                let grow = async |placed: Vec<Placed>| {
                    let brood = Brood { seed: seed.clone(), count: placed.len(), timeout_seconds };
                    let started = placed[0].way.ask::<Vec<Value>>("start-children", &brood).await;
                    started
                        .inspect(|started| unclaimed.add(started))
                        .unwrap_or_else(|error| failed(&error, brood.count))
                };
                children.extend(join_all(broods.into_values().map(grow)).await.concat());
            }
            // All must start from the same moment of the parent.
            let may_retry = !parent.is_bound && (shared.is_some() || children.iter().all(is_refused));
            placed = Vec::new();
            children.retain(|child| {
                let again = (may_retry && is_refused(child)).then(|| self.cluster.place(&wish)).flatten();
                again.map(|again| placed.push(again)).is_none()
            });
        }
        unclaimed.ids.lock().clear();
        let refused = count - admitted.count;
        children.extend(admitted.limit.take().into_iter().flat_map(|limit| failed(&limit.into(), refused)));
        Ok((StatusCode::CREATED, Json(children)).into_response())
    }

    async fn share_fork(&self, parent: &Entry) -> Answer<(Seed, Shared)> {
        let named = Named { team: parent.team.clone(), id: parent.id.clone() };
        let (way, _, _visit) = self.cluster.visit(&parent.id).await?;
        let answer = way.channel.call("share-fork", lines::encode(&named).into()).await?;
        if !answer.status().is_success() {
            return Err(way.whole(Ok(answer)).await.error());
        }
        let mut shared: Shared = lines::decode(Body::new(answer.into_body()));
        let seed = shared.next().await.unwrap_or_else(|| Err(std::io::ErrorKind::UnexpectedEof.into()));
        Ok((seed.map_err(|error| way.channel.cut(error))?, shared))
    }
}
