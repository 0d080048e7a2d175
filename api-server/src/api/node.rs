//! The node itself, and its store.

use aenv_orchestrator::{Area, Collect, MemoryPressure, Problem, TemplateState};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::extract::{Body, Caller, Operator, Timeout, WaitFor};
use super::{Answer, Shared, views};
use crate::error::ApiError;

pub async fn describe(State(api): Shared, Caller(team): Caller) -> Answer<Json<Value>> {
    api.node.check_daemon().await?;
    let template = |(name, state)| match state {
        TemplateState::Ready => json!({"name": name, "status": "ready"}),
        TemplateState::Building { step } => json!({"name": name, "status": "building", "detail": step}),
        TemplateState::Failed { cause } => json!({"name": name, "status": "error", "detail": cause}),
    };
    let (platform, store) = (api.node.platform(), api.node.store_status().await?);
    let (pool, memory) = (api.node.pool_status(), api.node.memory_status());
    let room = match memory.pressure {
        MemoryPressure::Low => "plenty",
        MemoryPressure::High => "short",
        _ => "out",
    };
    Ok(Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "domain": api.domain,
        "team": views::team(&team),
        "keysProblem": api.keys.problem().filter(|_| team.is_operator()),
        "draining": api.node.is_draining(),
        "vmm": platform.vmm,
        "vmmVersion": platform.vmm_version,
        "vmmReason": platform.vmm_reason,
        "emulated": platform.emulated,
        "disks": platform.disks,
        "disksReason": platform.disks_reason,
        "templates": api.node.templates().into_iter().map(template).collect::<Vec<_>>(),
        "pool": {"size": pool.size, "sandboxes": pool.sandboxes, "shells": pool.shells},
        "memory": {
            "room": room,
            "availableMB": memory.available_mib,
            "promisedMB": memory.promised_mib,
            "heldSandboxes": memory.held,
            "reclaims": memory.reclaims,
        },
        "store": {
            "location": if team.is_operator() { &store.location } else { "" },
            "pendingRecords": store.pending_records,
            "requests": store.requests,
            "fetchedBytes": store.fetched_bytes,
            "uploadedBytes": store.uploaded_bytes,
        },
        "cache": {
            "limitBytes": store.cache_limit_bytes,
            "usedBytes": store.cache_used_bytes,
            "hits": store.cache_hits,
            "misses": store.cache_misses,
            "waitSeconds": store.wait.as_secs(),
        },
    })))
}

pub async fn authority(State(api): Shared) -> Answer<String> {
    api.authority.clone().ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "this node has a certificate of its own"))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Collection {
    dry_run: Option<bool>,
    min_age_seconds: Option<Timeout>,
    keep_cache_seconds: Option<Timeout>,
}

pub async fn collect(State(api): Shared, _: Operator, Body(body): Body<Collection>) -> Answer<Json<Value>> {
    let mut collect = Collect::default();
    collect.dry_run = body.dry_run == Some(true);
    collect.min_age = body.min_age_seconds.map_or(collect.min_age, |age| age.0);
    collect.keep_cache = body.keep_cache_seconds.map_or(collect.keep_cache, |age| age.0);
    let collected = api.node.collect(collect).await?;
    Ok(Json(json!({
        "dryRun": collect.dry_run,
        "cacheEntries": collected.cache_entries,
        "blobs": collected.blobs,
        "pieces": collected.pieces,
        "bytes": collected.bytes,
        "keptBytes": collected.kept_bytes,
    })))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Drain {
    wait_for: Option<WaitFor>,
}

pub async fn drain(State(api): Shared, _: Operator, Body(body): Body<Drain>) -> Answer<Json<Value>> {
    if body.wait_for == Some(WaitFor::Captured) {
        return Err(ApiError::bad_request("waitFor must be disk or store"));
    }
    let to_store = body.wait_for != Some(WaitFor::Disk);
    let (moves, drained) = match api.member.clone().filter(|_| to_store) {
        Some(member) => member.drain().await,
        None => (Default::default(), api.node.drain(to_store).await),
    };
    let failed = drained.failed.into_iter().map(|(id, error)| (id, error.to_string().into()));
    Ok(Json(json!({
        "moved": moves.moved,
        "paused": drained.paused,
        "waiting": moves.waiting,
        "failed": Map::from_iter(failed),
    })))
}

pub async fn reopen(State(api): Shared, _: Operator) -> StatusCode {
    api.node.reopen();
    StatusCode::NO_CONTENT
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fsck {
    read_store: Option<bool>,
}

pub async fn fsck(State(api): Shared, _: Operator, Body(body): Body<Fsck>) -> Answer<Json<Value>> {
    let checked = api.node.fsck(body.read_store == Some(true)).await?;
    let problem = |problem: &Problem| {
        let area = match problem.area {
            Area::Catalog => "catalog",
            Area::Layers => "layers",
            _ => "store",
        };
        json!({"area": area, "message": problem.message, "affects": problem.affects})
    };
    Ok(Json(json!({
        "localBlobs": checked.local_blobs,
        "storeRecords": checked.store_records,
        "storeBlobs": checked.store_blobs,
        "problems": Value::from_iter(checked.problems.iter().map(problem)),
    })))
}
