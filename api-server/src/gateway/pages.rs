//! Merging the pages of many nodes into one. A page token is a position in an order that all nodes share, so each node
//! is given the same token.

use std::collections::{BTreeMap, HashSet};

use aenv_api_types::{FailedSandbox, ListedSandbox, Page, Snapshot, SortTimes, Template, Time, untagged};

use crate::control::paging;

/// A time in nanoseconds and an id.
type Position = (i128, String);

/// An item of a listing.
pub trait Listed: Send {
    fn id(&self) -> &str;

    /// The time that orders the item in a listing without pages.
    fn time(&self) -> Time;
}

macro_rules! listed {
    ($($item:ty: $($id:ident).+, $time:ident;)*) => {$(
        impl Listed for $item {
            fn id(&self) -> &str {
                untagged(&self.$($id).+)
            }

            fn time(&self) -> Time {
                self.$time
            }
        }
    )*};
}

listed! {
    ListedSandbox: identity.sandbox_id, started_at;
    FailedSandbox: sandbox_id, failed_at;
    Snapshot: snapshot_id, created_at;
    Template: template_id, created_at;
}

/// One node's items, in their order. An item that has been discarded still marks how far the page reaches.
pub struct NodePage<T> {
    items: Vec<(Position, Option<T>)>,
    has_more: bool,
}

impl<T: Listed> From<Page<T>> for NodePage<T> {
    fn from(page: Page<T>) -> Self {
        let mut times = page.sort_times.0.into_iter();
        let positioned = |item: T| {
            let time = times.next().unwrap_or_else(|| item.time().0.as_nanosecond());
            ((time, item.id().to_owned()), Some(item))
        };
        Self { items: page.items.into_iter().map(positioned).collect(), has_more: page.next_token.is_some() }
    }
}

impl<T: Listed> From<Vec<T>> for NodePage<T> {
    fn from(items: Vec<T>) -> Self {
        Page { items, next_token: None, sort_times: SortTimes::default() }.into()
    }
}

impl<T> NodePage<T> {
    /// Discards the items whose ids `keeps` turns down.
    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        self.items.iter_mut().filter(|((_, id), _)| !keeps(id)).for_each(|(_, item)| *item = None);
    }
}

/// Returns the first `limit` items, each once.
pub fn merge<T>(pages: Vec<NodePage<T>>, is_ascending: bool, limit: usize) -> Page<T> {
    let (items, next) = merge_positions(pages, is_ascending, limit);
    Page { items, next_token: next.map(|(time, id)| paging::token((time, &id))), sort_times: SortTimes::default() }
}

/// Merges the nodes' pages, and returns the position after which the next page begins, if there may be one.
fn merge_positions<T>(pages: Vec<NodePage<T>>, is_ascending: bool, limit: usize) -> (Vec<T>, Option<Position>) {
    let ends = pages.iter().filter(|page| page.has_more).filter_map(|page| Some(page.items.last()?.0.clone()));
    // Beyond this position, some node has items that it has not shown.
    let horizon = if is_ascending { ends.min() } else { ends.max() };
    let is_near = |at: &Position| horizon.as_ref().is_none_or(|end| if is_ascending { at <= end } else { at >= end });
    let items = pages.into_iter().flat_map(|page| page.items).filter_map(|(at, item)| Some((at, item?)));
    let mut items = Vec::from_iter(BTreeMap::from_iter(items.filter(|(at, _)| is_near(at))));
    if !is_ascending {
        items.reverse();
    }
    let mut ids = HashSet::new();
    items.retain(|((_, id), _)| ids.insert(id.clone()));
    let next = if items.len() > limit { Some(items[limit - 1].0.clone()) } else { horizon };
    (items.into_iter().take(limit).map(|(_, item)| item).collect(), next)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn pages_give_each_item_once_and_in_order_whatever_the_nodes_repeat_or_hide() {
        let mut rng = SmallRng::seed_from_u64(1);
        for round in 0..500 {
            let (is_ascending, limit) = (round % 2 == 0, rng.random_range(1..6));
            let mut all =
                Vec::from_iter((0..rng.random_range(0..30)).map(|id| (rng.random_range(0..9), format!("{id:02}"))));
            all.sort_by(|a, b| if is_ascending { a.cmp(b) } else { b.cmp(a) });
            let mut nodes: [Vec<(Position, Option<String>)>; 3] = Default::default();
            for at in &all {
                let own = rng.random_range(0..3);
                nodes[own].push((at.clone(), Some(at.1.clone())));
                if rng.random() {
                    nodes[(own + 1) % 3].push((at.clone(), rng.random::<bool>().then(|| at.1.clone())));
                }
            }
            let (mut listed, mut last) = (Vec::new(), None::<Position>);
            loop {
                let is_new =
                    |at: &Position| last.as_ref().is_none_or(|last| if is_ascending { at > last } else { at < last });
                let page = |node: &Vec<(Position, _)>| {
                    let rest = Vec::from_iter(node.iter().filter(|(at, _)| is_new(at)).cloned());
                    NodePage { has_more: rest.len() > limit, items: rest.into_iter().take(limit).collect() }
                };
                let (items, next) = merge_positions(nodes.iter().map(page).collect(), is_ascending, limit);
                assert!(items.len() <= limit);
                listed.extend(items);
                last = next;
                if last.is_none() {
                    break;
                }
            }
            assert_eq!(listed, Vec::from_iter(all.iter().map(|(_, id)| id.clone())));
        }
    }
}
