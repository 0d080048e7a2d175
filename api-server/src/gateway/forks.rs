//! Forks. Children stay with their parent, unless so many are better off on other nodes.

use std::collections::HashMap;

use aenv_cluster::Key;
use aenv_cluster::directory::Slot;
use aenv_cluster::schedule::{COLD_COST, Wish};
use aenv_cluster::wire::{Brood, Named, Seed};
use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Gateway;
use super::call::Call;
use super::cluster::{Placed, Way};
use super::quotas::owner_of;
use crate::api::extract::{Timeout, V1_TIMEOUT, parse};
use crate::api::{Answer, MAX_FORKS};
use crate::error::ApiError;

/// The parent's state must first go to the store.
const SPILL_COST: f32 = 3.0 * COLD_COST;

#[derive(Deserialize)]
struct Fork {
    count: Option<usize>,
    timeout: Option<Timeout>,
}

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

impl Gateway {
    pub async fn fork(&self, call: &Call, id: &str) -> Answer<Response> {
        let (Fork { count, timeout }, (way, entry)) = (parse(call.object()?)?, self.cluster.locate(id).await?);
        let (count, timeout_seconds) = (count.unwrap_or(1), timeout.map_or(V1_TIMEOUT, |timeout| timeout.0).as_secs());
        let Some(parent) = entry.filter(|entry| call.team.sees(&owner_of(entry)) && (1..=MAX_FORKS).contains(&count))
        else {
            return Ok(way.send(call).await.into_response());
        };
        self.check_paused(&owner_of(&parent))?;
        let mut admitted = self.admit(&owner_of(&parent), parent.load(), count).await?;
        let (warm, fingerprint) = (Some(way.slot), Some(way.fingerprint.clone()));
        let wish = Wish { warm, fingerprint, cold_cost: SPILL_COST, ..Wish::new(Key::origin(&parent.team, id)) };
        let mut broods: HashMap<Slot, Vec<Placed>> = HashMap::new();
        for _ in 0..admitted.count {
            // What finds no room is left for the parent's node to refuse.
            let placed = (!parent.is_bound).then(|| self.cluster.place(&wish)).flatten();
            let placed = placed.unwrap_or_else(|| self.cluster.insist(wish.origin, way.clone()));
            broods.entry(placed.way.slot).or_default().push(placed);
        }

        let mut children = Vec::new();
        if broods.keys().any(|slot| *slot != way.slot) {
            let (named, mut deletion) = (Named { team: parent.team, id: id.to_owned() }, call.clone());
            let sow = tokio::spawn(async move {
                let seed: Seed = way.ask("sow", &named).await?;
                deletion = deletion.to(Method::DELETE, &format!("/templates/{}", seed.snapshot))?;
                Answer::Ok((seed, Sown(Way { sandbox: None, ..way }, deletion)))
            });
            let (seed, _sown) = sow.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?;
            let grow = async |placed: Vec<Placed>| {
                let brood = Brood { seed: seed.clone(), count: placed.len(), timeout_seconds };
                placed[0].way.ask("grow", &brood).await.unwrap_or_else(|error| failed(&error, brood.count))
            };
            children = join_all(broods.into_values().map(grow)).await.concat();
        } else if admitted.count > 0 {
            let call = call.with_body(json!({"count": admitted.count, "timeout": timeout_seconds}));
            children = self.to_sandbox(&call, id).await?.checked()?.json()?;
        }
        let refused = count - admitted.count;
        children.extend(admitted.limit.take().into_iter().flat_map(|limit| failed(&limit.into(), refused)));
        Ok((StatusCode::CREATED, Json(children)).into_response())
    }
}
