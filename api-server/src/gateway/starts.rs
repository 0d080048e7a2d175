//! Creates, resumes and all else that needs a node with room.

use std::sync::Arc;

use aenv_cluster::Key;
use aenv_cluster::directory::Slot;
use aenv_cluster::schedule::Wish;
use aenv_cluster::wire::{Entry, Move, Named, ORIGIN_HEADER};
use aenv_orchestrator::PLACEHOLDER_START;
use axum::http::{Method, StatusCode};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::Value;

use super::Gateway;
use super::call::{Call, Reply, refuse_query};
use super::cluster::{Cluster, Placed, Way};
use crate::api::Answer;
use crate::api::extract::untagged;

/// How often a resume is tried while other nodes claim the pause.
const RACES: usize = 3;
const CLAIM_WAIT: std::time::Duration = std::time::Duration::from_millis(200);

/// Nodes that may turn one start down, beside those that are full or cannot restore it.
const MAX_REFUSALS: usize = 4;

impl Placed {
    pub async fn send(&self, call: &Call) -> Reply {
        let mut call = call.clone();
        call.headers.insert(ORIGIN_HEADER, self.origin.0.into());
        self.way.send(&call).await
    }
}

impl Cluster {
    /// Tries the best node, and after a refusal the next.
    async fn start<'a>(
        self: &Arc<Self>,
        mut wish: Wish,
        mut refusal: Option<Reply>,
        attempt: impl Fn(Placed) -> BoxFuture<'a, Reply>,
    ) -> Reply {
        let mut refusals = 0;
        while refusals < MAX_REFUSALS
            && let Some(placed) = self.place(&wish)
        {
            let way = placed.way.clone();
            let reply = attempt(placed).await;
            match reply.is_unfit() {
                _ if !reply.is_refusal() => return reply,
                true => wish.unfit.push(way.fingerprint),
                false => wish.tried.push(way.slot),
            }
            refusals += usize::from(reply.status == StatusCode::SERVICE_UNAVAILABLE);
            // If a node that fits is full, that is the one to tell of.
            refusal = refusal.filter(|_| reply.is_unfit()).or(Some(reply));
        }
        refusal.unwrap_or_else(|| self.no_room().into())
    }

    /// Where traffic is to resume a sandbox: on its node if that has room, or else on one that then has the pause.
    pub async fn place_to_wake(self: &Arc<Self>, paused: &Entry, own: Way) -> Placed {
        let (id, origin) = (&paused.id, Key::of(&[&paused.id]));
        let wish = Wish { fingerprint: Some(own.fingerprint.clone()), tried: vec![own.slot], ..Wish::new(origin) };
        let stays = paused.is_bound || self.read().directory.node(own.slot).has_room();
        if !stays
            && let Some(placed) = self.place(&wish)
            && own.tell("share-pause", id).await.status.is_success()
            && placed.way.tell("take", &Move { id: id.clone(), ..Move::default() }).await.status.is_success()
        {
            return placed;
        }
        self.insist(origin, own)
    }

    /// For a node that is being drained.
    pub async fn take_off(self: &Arc<Self>, from: Slot, wanted: &Move) -> Answer<()> {
        let key = Key::of(&[&wanted.id]);
        if wanted.run_for_seconds.is_none() {
            // A copy of a pause needs no room.
            let way = self.read().nearest(key)?;
            return way.tell("take", wanted).await.checked().map(drop);
        }
        let own = || Some(self.read().directory.node(from).status.fingerprint.clone());
        let wish = Wish { fingerprint: wanted.fingerprint.clone().or_else(own), tried: vec![from], ..Wish::new(key) };
        let take = |placed: Placed| async move { placed.way.tell("take", wanted).await }.boxed();
        self.start(wish, None, take).await.checked().map(drop)
    }
}

impl Gateway {
    pub async fn create(&self, call: &Call) -> Answer<Reply> {
        let (team, body) = (call.team.as_str(), Value::from(call.object()?));
        let names = [&body["image"], &body["metadata"][&self.image_metadata_key], &body["templateID"]];
        let name = untagged(names.into_iter().find_map(Value::as_str).unwrap_or_default());
        let mut wish = Wish::new(Key::origin(team, name));

        let key = call.idempotency_key().map(|key| Key::request(team, key));
        let _alone = match key {
            Some(key) => Some(self.cluster.turn(key).await?),
            None => None,
        };
        if let Some(key) = key.filter(|key| self.cluster.read().directory.holder(*key).is_some()) {
            return Ok(self.cluster.home(key).await?.send(call).await);
        }

        let has = |value: &Value| value.as_array().is_some_and(|list| !list.is_empty());
        let is_bound = has(&body["volumeMounts"]) || body["network"]["rules"].to_string().contains(PLACEHOLDER_START);
        let home = if is_bound { Some(self.cluster.lasting_home(Key::home(team)).await?) } else { None };
        let taker = self.taker_of(name).await?;
        let _admitted = self.admit_create(call, name, home.as_ref(), taker.as_ref()).await?;
        if let Some(home) = home {
            self.share(call, name, taker.as_ref(), &home).await?;
            return Ok(self.cluster.insist(wish.origin, home).send(call).await);
        }
        (wish.warm, wish.fingerprint) = taker.as_ref().map(|way| (way.slot, way.fingerprint.clone())).unzip();
        let taker = taker.as_ref();
        let create = |placed: Placed| {
            async move {
                match self.share(call, name, taker, &placed.way).await {
                    Ok(()) => placed.send(call).await,
                    Err(error) => error.into(),
                }
            }
            .boxed()
        };
        Ok(self.cluster.start(wish, None, create).await)
    }

    /// The node that took the snapshot with this id lately, if it can be reached.
    async fn taker_of(&self, id: &str) -> Answer<Option<Way>> {
        self.cluster
            .look(|picture| Ok(picture.directory.holder(Key::snapshot(id)).and_then(|slot| picture.way(slot).ok())))
            .await
    }

    /// Returns when `user` can find the snapshot.
    pub async fn share(&self, call: &Call, id: &str, taker: Option<&Way>, user: &Way) -> Answer<()> {
        let Some(taker) = taker.filter(|taker| taker.slot != user.slot) else { return Ok(()) };
        let reply = taker.tell("share-snapshot", &Named { team: call.team.to_string(), id: id.to_owned() }).await;
        // The call itself says that better.
        if reply.status == StatusCode::NOT_FOUND { Ok(()) } else { reply.checked().map(drop) }
    }

    pub async fn roll_back(&self, call: &Call, id: &str) -> Answer<Reply> {
        let body = Value::from(call.object()?);
        let snapshot = untagged(body["snapshotID"].as_str().unwrap_or_default());
        let (way, entry) = self.cluster.locate(id).await?;
        self.share(call, snapshot, self.taker_of(snapshot).await?.as_ref(), &way).await?;
        let _admitted = self.admit_resume(call, entry.as_ref()).await?;
        self.to_sandbox(call, id).await
    }

    pub async fn resume(&self, call: &Call, id: &str) -> Answer<Reply> {
        for _ in 0..RACES {
            if let Some(reply) = self.resume_unless_claimed(call, id).await? {
                return Ok(reply);
            }
            tokio::time::sleep(CLAIM_WAIT).await;
        }
        self.to_sandbox(call, id).await
    }

    /// A paused sandbox stays on its node if that takes it. `None` if another node has claimed the pause, which may
    /// resume it or let it go again.
    async fn resume_unless_claimed(&self, call: &Call, id: &str) -> Answer<Option<Reply>> {
        let (mut way, mut entry) = self.cluster.locate(id).await?;
        if entry.is_none() {
            // It may be in the store. Any call about it has the node take it up.
            way.tell("take", &Move { id: id.to_owned(), ..Move::default() }).await;
            (way, entry) = self.cluster.locate(id).await?;
        }
        let Some(paused) = entry.filter(|entry| entry.is_paused) else {
            return self.to_sandbox(call, id).await.map(Some);
        };
        if paused.is_bound {
            way = self.cluster.lasting_home(Key::home(&paused.team)).await?;
        }
        let (_admitted, origin) = (self.admit_resume(call, Some(&paused)).await?, Key::of(&[id]));
        let mut reply = {
            let _start = self.cluster.insist(origin, way.clone());
            way.send(call).await
        };
        if reply.is_refusal() && !paused.is_bound {
            match way.tell("share-pause", &id).await.status {
                StatusCode::NOT_FOUND => return Ok(None),
                status if !status.is_success() => return Ok(Some(reply)),
                _ => {}
            }
            let mut wish = Wish { tried: vec![way.slot], ..Wish::new(origin) };
            wish.unfit.extend(reply.is_unfit().then_some(way.fingerprint));
            reply = self
                .cluster
                .start(wish, Some(reply), |placed| async move { placed.way.send(call).await }.boxed())
                .await;
        }
        Ok(Some(reply).filter(|reply| reply.status != StatusCode::NOT_FOUND))
    }

    pub async fn recover(&self, call: &Call, id: &str) -> Answer<Reply> {
        // Checked now, as there is no way back afterwards.
        refuse_query(&call.uri)?;
        crate::api::extract::parse::<Recovery>(call.object()?)?;
        let (way, named) = (self.cluster.locate(id).await?.0, Named { team: call.team.to_string(), id: id.to_owned() });
        let from: Value = way.ask("recover", &named).await?;
        let resumed = self.resume(&call.to(Method::POST, &format!("/v2/sandboxes/{id}/connect"))?, id).await;
        let reply = resumed.and_then(Reply::checked).map_err(|mut error| {
            error.message = format!("sandbox {id} is recovered, and paused until you connect to it: {}", error.message);
            error
        })?;
        let mut body: Value = reply.json()?;
        body["recoveredFrom"] = from;
        Ok(reply.with_body(&body))
    }
}

#[derive(serde::Deserialize)]
struct Recovery {
    #[serde(rename = "timeout")]
    _timeout: Option<crate::api::extract::Timeout>,
}
