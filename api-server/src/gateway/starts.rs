//! Creates, resumes and all else that needs a node with room.

use std::sync::Arc;

use aenv_cluster::Key;
use aenv_cluster::directory::NodeIndex;
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::schedule::PlacementRequest;
use aenv_cluster::wire::{MoveRequest, ORIGIN_HEADER, SandboxId, SandboxSummary, TeamResource, timestamp};
use aenv_orchestrator::PLACEHOLDER_START;
use axum::http::{Method, StatusCode};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use super::Gateway;
use super::call::{Call, Reply, refuse_query};
use super::cluster::{Cluster, NodeClient, Placed};
use crate::api::extract::untagged;
use crate::api::{Answer, views};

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
        mut placement: PlacementRequest,
        mut refusal: Option<Reply>,
        attempt: impl Fn(Placed) -> BoxFuture<'a, Reply>,
    ) -> Reply {
        let mut refusals = 0;
        while refusals < MAX_REFUSALS
            && let Some(placed) = self.place(&placement)
        {
            let way = placed.way.clone();
            let reply = attempt(placed).await;
            match reply.is_unfit() {
                _ if !reply.is_refusal() => return reply,
                true => placement.incompatible.push(way.fingerprint),
                false => placement.tried.push(way.slot),
            }
            refusals += usize::from(reply.status == StatusCode::SERVICE_UNAVAILABLE);
            // If a node that fits is full, that is the one to tell of.
            refusal = refusal.filter(|_| reply.is_unfit()).or(Some(reply));
        }
        refusal.unwrap_or_else(|| self.no_room().into())
    }

    /// Where traffic is to resume a sandbox: on its node if that has room, or else on one that then has the pause.
    pub async fn place_to_wake(self: &Arc<Self>, paused: &SandboxSummary, own: NodeClient) -> Placed {
        let (id, origin) = (&paused.id, Key::of(&[&paused.id]));
        let placement = PlacementRequest {
            fingerprint: Some(own.fingerprint.clone()),
            tried: vec![own.slot],
            ..PlacementRequest::new(origin)
        };
        let stays = paused.is_pinned || self.read().directory.node(own.slot).has_room();
        if !stays
            && let Some(placed) = self.place(&placement)
            && own.rpc().publish_pause(SandboxId { id: id.clone() }).await.is_ok()
            && placed.way.rpc().adopt_sandbox(MoveRequest { id: id.clone(), ..MoveRequest::default() }).await.is_ok()
        {
            return placed;
        }
        self.insist(origin, own)
    }

    /// For a node that is being drained.
    pub async fn take_off(self: &Arc<Self>, from: NodeIndex, wanted: &MoveRequest) -> Answer<()> {
        let key = Key::of(&[&wanted.id]);
        if wanted.run_for_seconds.is_none() {
            // A copy of a pause needs no room.
            let way = self.read().nearest(key)?;
            return Ok(way.rpc().adopt_sandbox(wanted.clone()).await.into_reply()?);
        }
        let own = || Some(self.read().directory.node(from).status.fingerprint.clone());
        let placement = PlacementRequest {
            fingerprint: wanted.fingerprint.clone().or_else(own),
            tried: vec![from],
            ..PlacementRequest::new(key)
        };
        let take = |placed: Placed| {
            async move { Reply::from(placed.way.rpc().adopt_sandbox(wanted.clone()).await.into_reply()) }.boxed()
        };
        self.start(placement, None, take).await.checked().map(drop)
    }
}

impl Gateway {
    pub async fn create(&self, call: &Call) -> Answer<Reply> {
        let (team, body) = (call.team.as_str(), Value::from(call.object()?));
        let names = [&body["image"], &body["metadata"][&self.image_metadata_key], &body["templateID"]];
        let name = untagged(names.into_iter().find_map(Value::as_str).unwrap_or_default());
        let mut placement = PlacementRequest::new(Key::origin(team, name));

        let key = call.idempotency_key().map(|key| Key::request(team, key));
        let _alone = match key {
            Some(key) => Some(self.cluster.turn(key).await?),
            None => None,
        };
        if let Some(key) = key.filter(|key| self.cluster.read().directory.holder(*key).is_some()) {
            return Ok(self.cluster.home(key).await?.send(call).await);
        }

        let has = |value: &Value| value.as_array().is_some_and(|list| !list.is_empty());
        let is_pinned = has(&body["volumeMounts"]) || body["network"]["rules"].to_string().contains(PLACEHOLDER_START);
        let home = if is_pinned { Some(self.cluster.lasting_home(Key::home(team)).await?) } else { None };
        let taker = self.taker_of(name).await?;
        let _admitted = self.admit_create(call, name, home.as_ref(), taker.as_ref()).await?;
        if let Some(home) = home {
            self.share(call, name, taker.as_ref(), &home).await?;
            return Ok(self.cluster.insist(placement.origin, home).send(call).await);
        }
        (placement.warm, placement.fingerprint) = taker.as_ref().map(|way| (way.slot, way.fingerprint.clone())).unzip();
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
        Ok(self.cluster.start(placement, None, create).await)
    }

    /// The node that took the snapshot with this id lately, if it can be reached.
    async fn taker_of(&self, id: &str) -> Answer<Option<NodeClient>> {
        self.cluster
            .look(|view| Ok(view.directory.holder(Key::snapshot(id)).and_then(|slot| view.way(slot).ok())))
            .await
    }

    /// Returns when `user` can find the snapshot.
    pub async fn share(&self, call: &Call, id: &str, taker: Option<&NodeClient>, user: &NodeClient) -> Answer<()> {
        let Some(taker) = taker.filter(|taker| taker.slot != user.slot) else { return Ok(()) };
        let reply = Reply::from(
            taker
                .rpc()
                .publish_snapshot(TeamResource { team: call.team.to_string(), id: id.to_owned() })
                .await
                .into_reply(),
        );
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
            let _ = way.rpc().adopt_sandbox(MoveRequest { id: id.to_owned(), ..MoveRequest::default() }).await;
            (way, entry) = self.cluster.locate(id).await?;
        }
        let Some(paused) = entry.filter(|entry| entry.is_paused) else {
            return self.to_sandbox(call, id).await.map(Some);
        };
        if paused.is_pinned {
            way = self.cluster.lasting_home(Key::home(&paused.team)).await?;
        }
        let (_admitted, origin) = (self.admit_resume(call, Some(&paused)).await?, Key::of(&[id]));
        let mut reply = {
            let _start = self.cluster.insist(origin, way.clone());
            way.send(call).await
        };
        if reply.is_refusal() && !paused.is_pinned {
            match Reply::from(way.rpc().publish_pause(SandboxId { id: id.to_owned() }).await.into_reply()).status {
                StatusCode::NOT_FOUND => return Ok(None),
                status if !status.is_success() => return Ok(Some(reply)),
                _ => {}
            }
            let mut placement = PlacementRequest { tried: vec![way.slot], ..PlacementRequest::new(origin) };
            placement.incompatible.extend(reply.is_unfit().then_some(way.fingerprint));
            reply = self
                .cluster
                .start(placement, Some(reply), |placed| async move { placed.way.send(call).await }.boxed())
                .await;
        }
        Ok(Some(reply).filter(|reply| reply.status != StatusCode::NOT_FOUND))
    }

    pub async fn recover(&self, call: &Call, id: &str) -> Answer<Reply> {
        // Checked now, as there is no way back afterwards.
        refuse_query(&call.uri)?;
        crate::api::extract::parse::<Recovery>(call.object()?)?;
        let (way, named) =
            (self.cluster.locate(id).await?.0, TeamResource { team: call.team.to_string(), id: id.to_owned() });
        let from = way.rpc().recover_sandbox(named).await.into_reply()?;
        let resumed = self.resume(&call.to(Method::POST, &format!("/v2/sandboxes/{id}/connect"))?, id).await;
        let reply = resumed.and_then(Reply::checked).map_err(|mut error| {
            error.message = format!("sandbox {id} is recovered, and paused until you connect to it: {}", error.message);
            error
        })?;
        let mut body: Value = reply.json()?;
        body["recoveredFrom"] = json!({"snapshotID": from.snapshot_id.as_deref().map(views::step_id), "takenAt": views::time(timestamp(from.taken_at_unix_nanos))});
        Ok(reply.with_body(&body))
    }
}

#[derive(serde::Deserialize)]
struct Recovery {
    #[serde(rename = "timeout")]
    _timeout: Option<crate::api::extract::Timeout>,
}
