//! The calls that only gateways and other nodes make. The gateway has checked the team's key.

use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::Key;
use aenv_cluster::wire::{Brood, Census, Entry, Move, Named, PREFIX, Seed, Ticket};
use aenv_orchestrator::{Error, NewSnapshot, Resume, Roll, SandboxInfo, Team};
use aenv_store::Wanted;
use axum::body::Body;
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::{Member, entry, feed};
use crate::api::{self, Answer, views};
use crate::error::ApiError;

type Shared = State<Arc<Member>>;

pub fn router(member: Arc<Member>) -> Router {
    let calls = [
        ("follow", post(async |State(member): Shared, replies: Body| feed::follow(member, replies))),
        ("ticket", post(async |State(member): Shared, Json(ticket): Json<Ticket>| member.queues.join(ticket))),
        ("frames", post(frames)),
        ("census", post(census)),
        ("roll", post(roll)),
        ("dead-home", post(dead_home)),
        ("share-snapshot", post(share_snapshot)),
        ("share-pause", post(share_pause)),
        ("check-pause", post(check_pause)),
        ("take", post(take)),
        ("recover", post(recover)),
        ("sow", post(sow)),
        ("grow", post(grow)),
    ];
    let add = |router: Router<_>, (name, call)| router.route(&format!("{PREFIX}/{name}"), call);
    calls.into_iter().fold(Router::new(), add).with_state(member)
}

fn team(named: &Named) -> Answer<Team> {
    Ok(if named.team.is_empty() { Team::OPERATOR } else { Team::named(&named.team)? })
}

async fn frames(State(member): Shared, Json(wanted): Json<Wanted>) -> Answer<Vec<u8>> {
    Ok(member.node.store().serve(&wanted).await.map_err(Error::Store)?.concat())
}

async fn census(State(member): Shared) -> Answer<Json<Census>> {
    let alive = member.node.census().await?;
    member.feed.settle(false).await;
    Ok(Json(alive))
}

fn home_keys(roll: &Roll) -> impl Iterator<Item = Key> {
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

async fn dead_home(State(member): Shared, Json(key): Json<Key>) -> Answer<Json<Option<String>>> {
    Ok(Json(member.node.dead_node(|roll| home_keys(roll).any(|own| own == key)).await?))
}

async fn share_snapshot(State(member): Shared, Json(named): Json<Named>) -> Answer<Json<()>> {
    let info = member.node.snapshot(&team(&named)?, &named.id)?;
    Ok(Json(member.node.publish_snapshot(&info).await?))
}

async fn share_pause(State(member): Shared, Json(id): Json<String>) -> Answer<Json<()>> {
    Ok(Json(member.node.sandbox(&id)?.share().await?))
}

async fn check_pause(State(member): Shared, Json(id): Json<String>) -> Answer<Json<bool>> {
    Ok(Json(member.node.sandbox(&id)?.is_still_here().await))
}

async fn take(State(member): Shared, Json(Move { id, run_for_seconds }): Json<Move>) -> Answer<Json<()>> {
    let sandbox = member.node.find_sandbox(&id).await?;
    if let Some(seconds) = run_for_seconds {
        let _start = member.starts.clone();
        sandbox.ensure_running(Resume::new(Duration::from_secs(seconds))).await?;
    }
    member.feed.settle(false).await;
    Ok(Json(()))
}

async fn recover(State(member): Shared, Json(named): Json<Named>) -> Answer<Json<Value>> {
    let recovered = member.node.recover(&team(&named)?, &named.id).await?;
    member.feed.settle(false).await;
    Ok(Json(
        json!({"snapshotID": recovered.snapshot.as_deref().map(views::step_id), "takenAt": views::time(recovered.taken_at)}),
    ))
}

async fn sow(State(member): Shared, Json(named): Json<Named>) -> Answer<Json<Seed>> {
    let _visit = member.visits.begin(named.id.clone()).await;
    let (parent, mut new) = (member.node.find_sandbox_of(&team(&named)?, &named.id).await?, NewSnapshot::default());
    new.wait_for_store = true;
    let snapshot = parent.snapshot(new).await?.step.id.clone();
    Ok(Json(Seed { snapshot, parent: serde_json::to_value(&*parent.info()).map_err(Error::from)? }))
}

async fn grow(State(member): Shared, Json(Brood { seed, count, timeout_seconds }): Json<Brood>) -> Answer<Json<Value>> {
    let parent: SandboxInfo =
        serde_json::from_value(seed.parent).map_err(|error| ApiError::bad_request(error.to_string()))?;
    let starts = vec![member.starts.clone(); count];
    let started = member.node.fork_from(&parent, &seed.snapshot, count, Duration::from_secs(timeout_seconds)).await?;
    drop(starts);
    member.recent.lock().has_started(Key::origin(parent.team.as_str(), &parent.id));
    member.feed.settle(false).await;
    Ok(api::children(started, &member.domain))
}
