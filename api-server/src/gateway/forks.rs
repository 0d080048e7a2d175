//! Forks. Children stay with their parent, unless so many are better off on other nodes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aenv_cluster::directory::Slot;
use aenv_cluster::schedule::{COLD_COST, Wish};
use aenv_cluster::wire::{Brood, Entry, Named, Repeat, Seed};
use aenv_cluster::{Key, lines};
use aenv_orchestrator::{Error, NewFork, RequestKey};
use axum::Json;
use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::future::{join_all, try_join_all};
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Gateway;
use super::call::{Call, REFUSALS, refuse_query};
use super::cluster::{Cluster, Picture, Placed, Way};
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
        let ids = children.iter().filter_map(id_of);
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
        let holders = |picture: &Picture| {
            let slots = HashSet::<&Slot>::from_iter(picture.directory.holders(Key::request(team, &request_key.key)));
            slots.into_iter().map(|slot| picture.way(*slot)).collect::<Answer<Vec<Way>>>()
        };
        let (ways, repeat) =
            (self.cluster.look(holders).await?, Repeat { team: team.to_owned(), request_key: json!(request_key) });
        let mut children =
            try_join_all(ways.iter().map(|way| way.ask::<Vec<Value>>("children", &repeat))).await?.concat();
        // Several nodes may have a copy of a pause.
        let mut ids = HashSet::new();
        children.retain(|child| ids.insert(id_of(child).map(str::to_owned)));
        Ok(children)
    }

    async fn fork_anew(&self, call: &Call, parent: &Entry, fork: &NewFork) -> Answer<Vec<Value>> {
        let (id, count) = (parent.id.as_str(), fork.count);
        self.check_paused(&owner_of(parent))?;
        let mut admitted = self.admit(&owner_of(parent), parent.load(), count).await?;
        let way = self.cluster.locate(id).await?.0;
        // A node would take a request with another count for another request than its repeat.
        let can_pass_on = admitted.count == count || fork.request_key.is_none();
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
            if can_pass_on && shared.is_none() && broods.keys().all(|slot| *slot == way.slot) {
                let mut body = call.object()?;
                if admitted.count < count {
                    body.insert("count".to_owned(), admitted.count.into());
                }
                children = self.to_sandbox(&call.with_body(body), id).await?.checked()?.json()?;
            } else {
                let (seed, _) = match &shared {
                    Some(shared) => shared,
                    None => shared.insert(self.share_fork(parent).await?),
                };
                let grow = async |placed: Vec<Placed>| {
                    let mut share = fork.clone();
                    share.count = placed.len();
                    let brood = Brood { seed: seed.clone(), fork: json!(share) };
                    let started = placed[0].way.ask::<Vec<Value>>("start-children", &brood).await;
                    started
                        .inspect(|started| unclaimed.add(started))
                        .unwrap_or_else(|error| failed(&error, placed.len()))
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
        Ok(children)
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
