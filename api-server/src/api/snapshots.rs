//! Taking and listing snapshots, and rolling back to one.

use std::collections::BTreeMap;

use aenv_orchestrator::{CheckpointInfo, NewSnapshot};
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::extract::{Body, Caller, Id, Named, Parameters, Timeout, WaitFor, parse, request_key, untagged};
use super::listing::metadata_pairs;
use super::paging::{Paging, Position};
use super::sandboxes::check_metadata;
use super::{Answer, Shared, views};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Create {
    name: Option<String>,
    memory: Option<bool>,
    metadata: Option<BTreeMap<String, String>>,
    wait_for: Option<WaitFor>,
}

pub async fn create(
    Named(sandbox): Named,
    headers: HeaderMap,
    Body(body): Body<Map<String, Value>>,
) -> Answer<(StatusCode, Json<Value>)> {
    let mut new = NewSnapshot::default();
    new.request_key = request_key(&headers, ("snapshot", &sandbox.info().id, &body))?;
    let body: Create = parse(body)?;
    new.metadata = body.metadata.unwrap_or_default();
    check_metadata(&new.metadata)?;
    new.name = body.name.as_deref().map(|name| untagged(name).to_owned());
    new.memory = body.memory != Some(false);
    new.wait_for_disk = body.wait_for == Some(WaitFor::Disk);
    new.wait_for_store = body.wait_for == Some(WaitFor::Store);
    Ok((StatusCode::CREATED, Json(views::snapshot(&sandbox.snapshot(new).await?))))
}

#[derive(Deserialize)]
pub struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    metadata: Option<String>,
}

fn position(info: &CheckpointInfo) -> Position<'_> {
    (info.checkpoint.created_at.as_nanosecond(), &info.checkpoint.id)
}

/// A name without a tag finds all its tags.
fn is_called(info: &CheckpointInfo, wanted: &str) -> bool {
    let with_any_tag = |name: &str| name.split_once(':').is_some_and(|(name, _)| name == wanted);
    info.checkpoint.id == untagged(wanted)
        || info.name.as_deref().is_some_and(|name| name == untagged(wanted) || with_any_tag(name))
}

pub async fn list(
    State(api): Shared,
    Caller(team): Caller,
    Parameters(filter): Parameters<Filter>,
    Parameters(paging): Parameters<Paging>,
) -> Answer<Response> {
    let pairs = metadata_pairs(filter.metadata.as_deref().unwrap_or_default())?;
    let mut found = api.node.snapshots(&team).await?;
    found.retain(|info| {
        filter.sandbox.as_ref().is_none_or(|sandbox| *sandbox == info.checkpoint.sandbox)
            && filter.name.as_ref().is_none_or(|name| is_called(info, name))
            && pairs.iter().all(|(key, value)| info.checkpoint.metadata.get(key) == Some(value))
    });
    found.sort_by(|a, b| position(b).cmp(&position(a)));
    paging.answer(&found, false, position, views::snapshot)
}

pub async fn detail(State(api): Shared, Caller(team): Caller, Id(id): Id) -> Answer<Json<Value>> {
    Ok(Json(views::snapshot(&api.node.find_snapshot(&team, untagged(&id)).await?)))
}

#[derive(Deserialize)]
pub struct Rollback {
    #[serde(rename = "snapshotID")]
    snapshot: String,
    timeout: Option<Timeout>,
}

pub async fn rollback(State(api): Shared, Named(sandbox): Named, Body(body): Body<Rollback>) -> Answer<Json<Value>> {
    sandbox.rollback(untagged(&body.snapshot), body.timeout.map(|timeout| timeout.0)).await?;
    Ok(Json(views::access(&sandbox.info(), &api.domain)))
}
