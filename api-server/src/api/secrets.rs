//! Secrets. No route gives a value back.

use std::collections::BTreeMap;

use aenv_orchestrator::SecretInfo;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Caller, Id, Parameters};
use super::paging::{Paging, Position};
use super::{Answer, Shared, views};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct New {
    name: String,
    value: String,
    metadata: Option<BTreeMap<String, String>>,
    randomized_placeholder: Option<bool>,
}

#[derive(Deserialize)]
pub struct Update {
    value: String,
    metadata: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reading {
    include_placeholder: Option<bool>,
}

fn view(info: &SecretInfo, with_placeholder: bool) -> Value {
    let mut view = json!({
        "secretID": info.id,
        "name": info.name,
        "currentVersion": info.version,
        "metadata": info.metadata,
        "createdAt": views::time(info.created_at),
        "updatedAt": views::time(info.updated_at),
        "randomizedPlaceholder": info.is_randomized,
    });
    if with_placeholder {
        view["placeholder"] = json!(info.placeholder);
    }
    view
}

fn position(info: &SecretInfo) -> Position<'_> {
    (info.created_at.as_nanosecond(), &info.id)
}

pub async fn create(
    State(api): Shared,
    Caller(team): Caller,
    Body(new): Body<New>,
) -> Answer<(StatusCode, Json<Value>)> {
    let (metadata, is_randomized) = (new.metadata.unwrap_or_default(), new.randomized_placeholder == Some(true));
    let info = api.node.secrets().create(&team, &new.name, new.value, metadata, is_randomized).await?;
    Ok((StatusCode::CREATED, Json(view(&info, true))))
}

pub async fn list(
    State(api): Shared,
    Caller(team): Caller,
    Parameters(paging): Parameters<Paging>,
) -> Answer<Response> {
    let mut all = api.node.secrets().list(&team);
    all.sort_by(|a, b| position(b).cmp(&position(a)));
    paging.answer(&all, false, position, |info| view(info, true))
}

pub async fn detail(
    State(api): Shared,
    Caller(team): Caller,
    Id(id): Id,
    Parameters(reading): Parameters<Reading>,
) -> Answer<Json<Value>> {
    Ok(Json(view(&api.node.secrets().find(&team, &id)?, reading.include_placeholder != Some(false))))
}

pub async fn update(
    State(api): Shared,
    Caller(team): Caller,
    Id(id): Id,
    Body(update): Body<Update>,
) -> Answer<Json<Value>> {
    Ok(Json(view(&api.node.secrets().update(&team, &id, update.value, update.metadata).await?, false)))
}

pub async fn delete(State(api): Shared, Caller(team): Caller, Id(id): Id) -> Answer<StatusCode> {
    api.node.secrets().delete(&team, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
