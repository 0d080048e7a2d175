//! One page of a listing.

use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::Value;

use super::Answer;
use crate::error::ApiError;

const MAX_PAGE: usize = 100;

/// A time in nanoseconds and an id: a place in the order that does not move when others come and go.
pub type Position<'a> = (i128, &'a str);

/// Of a page's positions, which its JSON has only in microseconds.
#[derive(Clone)]
pub struct Times(pub Vec<i128>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    limit: Option<usize>,
    next_token: Option<String>,
}

impl Paging {
    pub fn limit(&self) -> Answer<usize> {
        let limit = Some(self.limit.unwrap_or(MAX_PAGE)).filter(|limit| (1..=MAX_PAGE).contains(limit));
        limit.ok_or_else(|| ApiError::bad_request(format!("limit must be from 1 to {MAX_PAGE}")))
    }

    /// Of the page before.
    pub fn last(&self) -> Answer<Option<Position<'_>>> {
        let Some(token) = self.next_token.as_deref().filter(|token| !token.is_empty()) else { return Ok(None) };
        let last = token.split_once('-').and_then(|(time, id)| Some((time.parse().ok()?, id)));
        last.map(Some).ok_or_else(|| ApiError::bad_request("nextToken is not one that this node gave out"))
    }

    /// `items` must be in the order of their positions.
    pub fn answer<T>(
        &self,
        mut items: &[T],
        ascending: bool,
        position: impl Fn(&T) -> Position<'_>,
        view: impl Fn(&T) -> Value,
    ) -> Answer<Response> {
        let limit = self.limit()?;
        if let Some(last) = self.last()? {
            let seen = |item: &T| if ascending { position(item) <= last } else { position(item) >= last };
            items = &items[items.partition_point(seen)..];
        }
        let next = (items.len() > limit).then(|| {
            let (time, id) = position(&items[limit - 1]);
            ("x-next-token", format!("{time}-{id}"))
        });
        let times = Times(items.iter().take(limit).map(|item| position(item).0).collect());
        Ok((AppendHeaders(next), Extension(times), Json(items.iter().take(limit).map(view).collect::<Value>()))
            .into_response())
    }
}
