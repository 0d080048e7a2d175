//! Cuts one page from a listing.

use aenv_api_types::{MAX_PAGE_SIZE, Page, SortTimes};

use super::{Answer, ApiError};

/// A time in nanoseconds and an id. An item's position in the order does not move when other items come and go.
pub type Position<'a> = (i128, &'a str);

/// The checked `limit` and `nextToken` of a query.
pub struct PageRequest<'a> {
    pub limit: usize,
    /// The position of the last item on the page before.
    pub after: Option<Position<'a>>,
}

pub fn token((time, id): Position) -> String {
    format!("{time}-{id}")
}

impl<'a> PageRequest<'a> {
    pub fn new(limit: Option<usize>, next_token: &'a Option<String>) -> Answer<Self> {
        let limit = limit.unwrap_or(MAX_PAGE_SIZE);
        if !(1..=MAX_PAGE_SIZE).contains(&limit) {
            return Err(ApiError::bad_request(format!("limit must be from 1 to {MAX_PAGE_SIZE}")));
        }
        let parse = |token: &'a str| {
            let position = token.split_once('-').and_then(|(time, id)| Some((time.parse().ok()?, id)));
            position.ok_or_else(|| ApiError::bad_request("nextToken is not one that this node gave out"))
        };
        Ok(Self { limit, after: next_token.as_deref().filter(|token| !token.is_empty()).map(parse).transpose()? })
    }

    /// `items` must be in the order of their positions.
    pub fn cut<T, V>(
        &self,
        mut items: &[T],
        ascending: bool,
        position: impl Fn(&T) -> Position<'_>,
        view: impl Fn(&T) -> V,
    ) -> Page<V> {
        if let Some(after) = self.after {
            let is_seen = |item: &T| if ascending { position(item) <= after } else { position(item) >= after };
            items = &items[items.partition_point(is_seen)..];
        }
        let shown = || items.iter().take(self.limit);
        Page {
            next_token: (items.len() > self.limit).then(|| token(position(&items[self.limit - 1]))),
            sort_times: SortTimes(shown().map(|item| position(item).0).collect()),
            items: shown().map(view).collect(),
        }
    }
}
