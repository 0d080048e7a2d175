//! Listing sandboxes: filters and order.

use std::sync::Arc;

use aenv_orchestrator::{Failure, Label, SandboxInfo, Search, Team};
use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;

use super::extract::{Caller, Parameters, untagged};
use super::paging::{Paging, Position};
use super::{Answer, Api, Shared, views};
use crate::error::ApiError;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<Timestamp>,
    order: Option<Order>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

/// The one sandbox that a gateway asks about.
#[derive(Clone)]
pub struct Only(pub String);

type Narrowed = Option<Extension<Only>>;

fn position(info: &Arc<SandboxInfo>) -> Position<'_> {
    (info.started_at.as_nanosecond(), &info.id)
}

/// SDKs encode each key and value twice before they join them, and the whole once more as a query.
pub fn metadata_pairs(filter: &str) -> Answer<Vec<(String, String)>> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pair = |pair: &str| match pair.split_once('=') {
        Some((key, value)) => Ok((decode(&decode(key)), decode(&decode(value)))),
        None => Err(ApiError::bad_request(format!("the metadata filter {pair:?} is not key=value"))),
    };
    filter.split('&').filter(|pair| !pair.is_empty()).map(pair).collect()
}

impl Listing {
    fn select(&self, api: &Api, team: &Team, mut search: Search, one: Narrowed) -> Answer<Vec<Arc<SandboxInfo>>> {
        let pairs = metadata_pairs(self.metadata.as_deref().unwrap_or_default())?;
        let states: Vec<&str> = self.state.iter().flat_map(|list| list.split_terminator(',')).collect();
        if let Some(state) = states.iter().find(|state| !matches!(**state, "running" | "paused")) {
            return Err(ApiError::bad_request(format!("the state {state:?} is neither running nor paused")));
        }
        let template = self.template.as_deref().map(untagged);
        let snapshot = template.and_then(|name| api.node.snapshot(team, name).ok());
        let template = snapshot.as_ref().map(|snapshot| snapshot.checkpoint.id.as_str()).or(template);
        search.ascending = self.order == Some(Order::Asc);
        search.labels.extend(pairs.into_iter().map(|(key, value)| Label::Metadata(key, value)));
        let only = states.first().filter(|first| states.iter().all(|state| state == *first));
        search.labels.extend(only.map(|state| Label::Paused(*state == "paused")));
        Ok(api.node.search(search, |info| {
            one.as_ref().is_none_or(|Extension(Only(id))| *id == info.id)
                && template.is_none_or(|template| template == info.template || template == views::alias(info))
                && self.started_after.is_none_or(|time| info.started_at >= time)
        }))
    }
}

pub async fn list_v1(
    State(api): Shared,
    Caller(team): Caller,
    Parameters(listing): Parameters<Listing>,
    one: Narrowed,
) -> Answer<Json<Value>> {
    let mut search = Search::by(&team);
    search.labels.push(Label::Paused(false));
    Ok(Json(listing.select(&api, &team, search, one)?.iter().map(|info| views::listed(info)).collect()))
}

pub async fn list_v2(
    State(api): Shared,
    Caller(team): Caller,
    Parameters(listing): Parameters<Listing>,
    one: Narrowed,
    Parameters(paging): Parameters<Paging>,
) -> Answer<Response> {
    let mut search = Search::by(&team);
    // One more tells whether a page follows.
    (search.limit, search.after) = (paging.limit()? + 1, paging.last()?.map(|(time, id)| (time, id.to_owned())));
    let found = listing.select(&api, &team, search, one)?;
    paging.answer(&found, listing.order == Some(Order::Asc), position, |info| views::listed(info))
}

#[derive(Deserialize)]
pub struct Failures {
    metadata: Option<String>,
}

/// SDKs know only two states, so these have a listing of their own.
pub async fn failed(
    State(api): Shared,
    Caller(team): Caller,
    Parameters(filter): Parameters<Failures>,
    Parameters(paging): Parameters<Paging>,
) -> Answer<Response> {
    fn position(failure: &Arc<Failure>) -> Position<'_> {
        (failure.failed_at.as_nanosecond(), &failure.id)
    }
    let (pairs, mut found) = (metadata_pairs(filter.metadata.as_deref().unwrap_or_default())?, api.node.failed(&team));
    found.extend(api.node.lost(&team).await?);
    found.retain(|failure| pairs.iter().all(|(key, value)| failure.metadata.get(key) == Some(value)));
    found.sort_by(|a, b| position(b).cmp(&position(a)));
    paging.answer(&found, false, position, |failure| views::failed(failure))
}
