//! Forks. Children stay with their parent, unless so many are better off on other nodes.

use std::collections::HashMap;

use aenv_cluster::Key;
use aenv_cluster::directory::Slot;
use aenv_cluster::schedule::{COLD_COST, Wish};
use aenv_cluster::wire::{Brood, Entry, Named, Seed};
use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::Gateway;
use super::call::{Call, REFUSALS};
use super::cluster::{Placed, Way};
use super::quotas::owner_of;
use crate::api::extract::parse;
use crate::api::{Answer, Fork};
use crate::error::ApiError;

/// The parent's state must first go to the store.
const SPILL_COST: f32 = 3.0 * COLD_COST;

/// Deletes the snapshot behind a fork, also if its caller hangs up.
struct Sown(Way, Call);

impl Drop for Sown {
    fn drop(&mut self) {
        let (way, call) = (self.0.clone(), self.1.clone());
        tokio::spawn(async move { way.send(&call).await.status });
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
        let (fork, (way, entry)) = (parse::<Fork>(call.object()?)?, self.cluster.locate(id).await?);
        let Some(parent) = entry.filter(|entry| call.team.sees(&owner_of(entry))) else {
            return Ok(way.send(call).await.into_response());
        };
        let (count, timeout) = fork.checked()?;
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
        let (mut placed, mut children, mut sown) = (Vec::from_iter((0..admitted.count).map(place)), Vec::new(), None);
        while !placed.is_empty() {
            let mut broods: HashMap<Slot, Vec<Placed>> = HashMap::new();
            placed.into_iter().for_each(|one| broods.entry(one.way.slot).or_default().push(one));
            wish.tried.extend(broods.keys());
            if sown.is_none() && broods.keys().all(|slot| *slot == way.slot) {
                let call = call.with_body(json!({"count": admitted.count, "timeout": timeout_seconds}));
                children = self.to_sandbox(&call, id).await?.checked()?.json()?;
            } else {
                let (seed, _) = match &sown {
                    Some(sown) => sown,
                    None => sown.insert(self.sow(call, &parent).await?),
                };
                let grow = async |placed: Vec<Placed>| {
                    let brood = Brood { seed: seed.clone(), count: placed.len(), timeout_seconds };
                    placed[0].way.ask("grow", &brood).await.unwrap_or_else(|error| failed(&error, brood.count))
                };
                children.extend(join_all(broods.into_values().map(grow)).await.concat());
            }
            // All must start from the same moment of the parent.
            let may_retry = !parent.is_bound && (sown.is_some() || children.iter().all(is_refused));
            placed = Vec::new();
            children.retain(|child| {
                let again = (may_retry && is_refused(child)).then(|| self.cluster.place(&wish)).flatten();
                again.map(|again| placed.push(again)).is_none()
            });
        }
        let refused = count - admitted.count;
        children.extend(admitted.limit.take().into_iter().flat_map(|limit| failed(&limit.into(), refused)));
        Ok((StatusCode::CREATED, Json(children)).into_response())
    }

    async fn sow(&self, call: &Call, parent: &Entry) -> Answer<(Seed, Sown)> {
        let (way, call) = (self.cluster.locate(&parent.id).await?.0, call.clone());
        let named = Named { team: parent.team.clone(), id: parent.id.clone() };
        // A task of its own, so that a caller who hangs up leaves no snapshot.
        let sow = tokio::spawn(async move {
            let seed: Seed = way.ask("sow", &named).await?;
            let deletion = call.to(Method::DELETE, &format!("/templates/{}", seed.snapshot))?;
            Ok((seed, Sown(Way { sandbox: None, ..way }, deletion)))
        });
        sow.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}
