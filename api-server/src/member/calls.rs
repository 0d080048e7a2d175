//! The calls that only gateways and other nodes make. The gateway has checked the team's key.

use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::wire::{Brood, Census, Cleared, Dead, Entry, Move, Named, PREFIX, Repeat, Seed, Ticket};
use aenv_cluster::{Key, lines};
use aenv_orchestrator::{DeadNode, Error, LeaseRecord, NewFork, Resume, SandboxInfo, Team};
use aenv_store::Wanted;
use axum::body::Body;
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Member, entry, feed, inventory};
use crate::api::{self, Answer, views};

pub type Shared = State<Arc<Member>>;

const TAKEN_AT_ONCE: usize = 16;

pub fn router(member: Arc<Member>) -> Router {
    let calls = [
        ("follow", post(async |State(member): Shared, replies: Body| feed::follow(member, replies))),
        ("ticket", post(async |State(member): Shared, Json(ticket): Json<Ticket>| member.queues.join(ticket))),
        ("frames", post(frames)),
        ("census", post(census)),
        ("roll", post(roll)),
        ("relieve", post(relieve)),
        ("dead-home", post(dead_home)),
        ("dead-nodes", post(dead_nodes)),
        ("snapshots", post(inventory::snapshots)),
        ("snapshot-ids", post(inventory::snapshot_ids)),
        ("template-names", post(inventory::template_names)),
        ("is-snapshot", post(inventory::is_snapshot)),
        ("is-template", post(inventory::is_template)),
        ("forget-snapshot", post(inventory::forget_snapshot)),
        ("cleared", post(cleared)),
        ("share-snapshot", post(share_snapshot)),
        ("share-pause", post(share_pause)),
        ("check-pause", post(check_pause)),
        ("take", post(take)),
        ("recover", post(recover)),
        ("share-fork", post(share_fork)),
        ("children", post(children)),
        ("start-children", post(start_children)),
    ];
    let add = |router: Router<_>, (name, call)| router.route(&format!("{PREFIX}/{name}"), call);
    calls.into_iter().fold(Router::new(), add).with_state(member)
}

pub fn team(name: &str) -> Answer<Team> {
    Ok(if name.is_empty() { Team::OPERATOR } else { Team::named(name)? })
}

async fn frames(State(member): Shared, Json(wanted): Json<Wanted>) -> Answer<Vec<u8>> {
    Ok(member.node.store().serve(&wanted).await.map_err(Error::Store)?.concat())
}

async fn census(State(member): Shared) -> Answer<Json<Census>> {
    let alive = member.node.census().await?;
    member.feed.settle(false).await;
    Ok(Json(alive))
}

fn home_keys(roll: &LeaseRecord) -> impl Iterator<Item = Key> {
    roll.homes.iter().map(|team| Key::home(team)).chain(roll.volumes.iter().map(|id| Key::volume(id)))
}

async fn roll(State(member): Shared, Json(node): Json<String>) -> Answer<Json<(Vec<Entry>, Vec<Key>)>> {
    let roll = member.node.roll_of(&node).await?.unwrap_or_default();
    let stored = |(id, team): (&String, &Team)| Entry {
        id: id.clone(),
        team: team.to_string(),
        is_paused: true,
        ..Entry::default()
    };
    let entries = roll.sandboxes.iter().map(entry).chain(roll.stored.iter().map(stored));
    Ok(Json((entries.collect(), home_keys(&roll).collect())))
}

/// A node that was drained and is out of reach is not about to come back for its pauses. Gives the ids of those that
/// are here now, or have ended.
async fn relieve(State(member): Shared, Json(node): Json<String>) -> Answer<Json<Vec<String>>> {
    let roll = member.node.roll_of(&node).await?.filter(|roll| roll.is_draining).unwrap_or_default();
    let node = &member.node;
    let take_up = |id: String| async move {
        let is_relieved = node.sandbox(&id).is_ok()
            || matches!(node.find_sandbox(&id).await, Ok(_) | Err(Error::UnknownSandbox { .. }));
        is_relieved.then_some(id)
    };
    let ids: Vec<_> =
        stream::iter(roll.stored.into_keys()).map(take_up).buffer_unordered(TAKEN_AT_ONCE).collect().await;
    member.feed.settle(false).await;
    Ok(Json(ids.into_iter().flatten().collect()))
}

async fn dead_home(State(member): Shared, Json(key): Json<Key>) -> Answer<Json<Option<String>>> {
    Ok(Json(member.node.dead_node(|roll| home_keys(roll).any(|own| own == key)).await?))
}

async fn dead_nodes(State(member): Shared) -> Answer<Json<Vec<Dead>>> {
    let view = |DeadNode { id, name, last_seen, .. }| Dead { id, name, last_seen };
    Ok(Json(member.node.dead_nodes().await?.into_iter().map(view).collect()))
}

async fn cleared(State(member): Shared, Json(Cleared { sandbox, gateway }): Json<Cleared>) {
    member.visits.clear(&sandbox, gateway);
}

async fn share_snapshot(State(member): Shared, Json(named): Json<Named>) -> Answer<Json<()>> {
    let info = member.node.snapshot(&team(&named.team)?, &named.id)?;
    Ok(Json(member.node.publish_snapshot(&info).await?))
}

async fn share_pause(State(member): Shared, Json(id): Json<String>) -> Answer<Json<()>> {
    Ok(Json(member.node.sandbox(&id)?.share().await?))
}

async fn check_pause(State(member): Shared, Json(id): Json<String>) -> Answer<Json<bool>> {
    Ok(Json(member.node.sandbox(&id)?.is_still_here().await))
}

async fn take(State(member): Shared, Json(wanted): Json<Move>) -> Answer<Json<()>> {
    let sandbox = member.node.find_sandbox(&wanted.id).await?;
    if let Some(seconds) =
        wanted.run_for_seconds.filter(|_| !wanted.only_if_evicted || sandbox.info().evicted.is_some())
    {
        let _start = member.starts.clone();
        sandbox.ensure_running(Resume::new(Duration::from_secs(seconds))).await?;
    }
    member.feed.settle(false).await;
    Ok(Json(()))
}

async fn recover(State(member): Shared, Json(named): Json<Named>) -> Answer<Json<Value>> {
    let recovered = member.node.recover(&team(&named.team)?, &named.id).await?;
    member.feed.settle(false).await;
    Ok(Json(
        json!({"snapshotID": recovered.snapshot.as_deref().map(views::step_id), "takenAt": views::time(recovered.taken_at)}),
    ))
}

/// The capture is deleted when the gateway closes the stream, or dies.
async fn share_fork(State(member): Shared, Json(named): Json<Named>) -> Answer<Body> {
    let _visit = member.visits.begin(named.id.clone()).await;
    let parent = member.node.find_sandbox_of(&team(&named.team)?, &named.id).await?;
    let shared = member.node.share_fork(parent.clone()).await?;
    let seed = Seed { key: shared.key.clone(), parent: serde_json::to_value(&*parent.info()).map_err(Error::from)? };
    let held = stream::once(async move {
        let _shared = shared;
        std::future::pending().await
    });
    Ok(lines::body(stream::iter([lines::encode(&seed)]).chain(held)))
}

async fn start_children(State(member): Shared, Json(Brood { seed, fork }): Json<Brood>) -> Answer<Json<Value>> {
    let (parent, fork): (SandboxInfo, NewFork) = (read(seed.parent)?, read(fork)?);
    let starts = vec![member.starts.clone(); fork.count];
    let started = member.node.fork_from(&parent, &seed.key, fork).await?;
    drop(starts);
    member.recent.lock().has_started(Key::origin(parent.team.as_str(), &parent.id));
    member.feed.settle(false).await;
    Ok(api::children(started, &member.domain))
}

async fn children(State(member): Shared, Json(repeat): Json<Repeat>) -> Answer<Json<Value>> {
    let children = member.node.children_for(&team(&repeat.team)?, &read(repeat.request_key)?)?;
    Ok(api::children(children.into_iter().map(Ok).collect(), &member.domain))
}

fn read<T: DeserializeOwned>(value: Value) -> Answer<T> {
    Ok(serde_json::from_value(value).map_err(aenv_cluster::Error::from)?)
}
