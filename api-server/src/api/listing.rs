//! Listing sandboxes: filters, order and pages.

use std::sync::Arc;

use aenv_orchestrator::SandboxInfo;
use axum::Json;
use axum::extract::State;
use axum::response::{AppendHeaders, IntoResponse, Response};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;

use super::extract::Parameters;
use super::{Answer, Api, Shared, views};
use crate::error::ApiError;

const MAX_PAGE: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<Timestamp>,
    order: Option<Order>,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

/// A place in the order that does not move when sandboxes come and go.
fn position(info: &SandboxInfo) -> (i128, &str) {
    (info.started_at.as_nanosecond(), &info.id)
}

/// SDKs encode each key and value twice before they join them, and the whole once more as a query.
fn metadata_pairs(filter: &str) -> Answer<Vec<(String, String)>> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pair = |pair: &str| match pair.split_once('=') {
        Some((key, value)) => Ok((decode(&decode(key)), decode(&decode(value)))),
        None => Err(ApiError::bad_request(format!("the metadata filter {pair:?} is not key=value"))),
    };
    filter.split('&').filter(|pair| !pair.is_empty()).map(pair).collect()
}

impl Listing {
    fn select(&self, api: &Api) -> Answer<Vec<Arc<SandboxInfo>>> {
        let pairs = metadata_pairs(self.metadata.as_deref().unwrap_or_default())?;
        let states: Vec<&str> = self.state.iter().flat_map(|list| list.split_terminator(',')).collect();
        if let Some(state) = states.iter().find(|state| !matches!(**state, "running" | "paused")) {
            return Err(ApiError::bad_request(format!("the state {state:?} is neither running nor paused")));
        }
        let mut found = api.node.sandboxes();
        found.retain(|info| {
            (states.is_empty() || states.contains(&"running"))
                && self.template.as_ref().is_none_or(|template| *template == info.template)
                && self.started_after.is_none_or(|time| info.started_at >= time)
                && pairs.iter().all(|(key, value)| info.metadata.get(key) == Some(value))
        });
        found.sort_by(|a, b| position(a).cmp(&position(b)));
        if self.order != Some(Order::Asc) {
            found.reverse();
        }
        Ok(found)
    }
}

fn array(sandboxes: &[Arc<SandboxInfo>]) -> Json<Value> {
    Json(sandboxes.iter().map(|info| views::listed(info)).collect())
}

pub async fn list_v1(State(api): Shared, Parameters(listing): Parameters<Listing>) -> Answer<Json<Value>> {
    Ok(array(&listing.select(&api)?))
}

pub async fn list_v2(State(api): Shared, Parameters(listing): Parameters<Listing>) -> Answer<Response> {
    let limit = listing.limit.unwrap_or(MAX_PAGE);
    if !(1..=MAX_PAGE).contains(&limit) {
        return Err(ApiError::bad_request(format!("limit must be from 1 to {MAX_PAGE}")));
    }
    let mut found = listing.select(&api)?;
    if let Some(token) = listing.next_token.as_deref().filter(|token| !token.is_empty()) {
        let last = token.split_once('-').and_then(|(time, id)| Some((time.parse().ok()?, id)));
        let last = last.ok_or_else(|| ApiError::bad_request("nextToken is not one that this node gave out"))?;
        found.retain(
            |info| if listing.order == Some(Order::Asc) { position(info) > last } else { position(info) < last },
        );
    }
    let next = (found.len() > limit).then(|| {
        let (time, id) = position(&found[limit - 1]);
        ("x-next-token", format!("{time}-{id}"))
    });
    found.truncate(limit);
    Ok((AppendHeaders(next), array(&found)).into_response())
}
