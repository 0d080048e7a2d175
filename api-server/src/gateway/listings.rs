//! One listing from those of many nodes. A token is a place in an order that all share, so each node takes the same one.

use std::collections::{BTreeMap, HashSet};

use aenv_cluster::directory::{Node, NodeIndex};
use aenv_cluster::wire::{POSITIONS_HEADER, SandboxSummary};
use axum::Json;
use axum::response::{AppendHeaders, IntoResponse, Response};
use futures_util::future::{join_all, try_join_all};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Gateway;
use super::call::{Call, Reply};
use super::cluster::{ClusterView, NodeClient, name_of};
use super::quotas::owner_of;
use crate::api::Answer;
use crate::api::extract::untagged;
use crate::api::paging::Paging;

type Position = (i128, String);

/// A node's items in their order, and whether it has more.
struct Page {
    items: Vec<(Position, Option<Value>)>,
    has_more: bool,
}

impl Page {
    /// What `keeps` turns down still marks how far the node's page reaches.
    fn of(reply: &Reply, id_field: &str, keeps: impl Fn(&str) -> bool) -> Answer<Self> {
        let times = reply.headers.get(POSITIONS_HEADER).and_then(|times| times.to_str().ok()).unwrap_or_default();
        let mut times = times.split(' ').map(|time| time.parse().ok());
        let item = |item: Value| {
            let id = untagged(item[id_field].as_str().unwrap_or_default()).to_owned();
            // A listing without pages.
            let shown = || item["startedAt"].as_str().or(item["createdAt"].as_str())?.parse::<jiff::Timestamp>().ok();
            let time = times.next().flatten().or_else(|| shown().map(jiff::Timestamp::as_nanosecond)).unwrap_or(0);
            ((time, id.clone()), keeps(&id).then_some(item))
        };
        let items = reply.json::<Vec<Value>>()?.into_iter().map(item).collect();
        Ok(Self { items, has_more: reply.headers.contains_key("x-next-token") })
    }
}

/// With the place after which the next page begins, if there may be one.
fn merge(pages: Vec<Page>, is_ascending: bool, limit: usize) -> (Vec<Value>, Option<Position>) {
    let ends = pages.iter().filter(|page| page.has_more).filter_map(|page| Some(page.items.last()?.0.clone()));
    // Beyond it, some node has items that it has not shown.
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

pub async fn ask_all(ways: &[NodeClient], call: &Call) -> Vec<Reply> {
    join_all(ways.iter().map(|way| way.send(call))).await
}

async fn pages_of(
    ways: &[NodeClient],
    call: &Call,
    id_field: &str,
    keeps: &(dyn Fn(&NodeClient, &str) -> bool + Sync),
) -> Answer<Vec<Page>> {
    let page = |(way, reply): (&NodeClient, Reply)| Page::of(&reply.checked()?, id_field, |id| keeps(way, id));
    ways.iter().zip(ask_all(ways, call).await).map(page).collect()
}

fn answer(call: &Call, pages: Vec<Page>, has_pages: bool) -> Answer<Response> {
    #[derive(Deserialize)]
    struct Order {
        order: Option<String>,
    }
    let is_ascending =
        call.uri.path().ends_with("/sandboxes") && call.query::<Order>()?.order.as_deref() == Some("asc");
    let limit = if has_pages { call.query::<Paging>()?.limit()? } else { usize::MAX };
    let (items, next) = merge(pages, is_ascending, limit);
    Ok((AppendHeaders(next.map(|(time, id)| ("x-next-token", format!("{time}-{id}")))), Json(items)).into_response())
}

impl Gateway {
    /// It fails rather than leave out a node that has some.
    pub async fn nodes_of(&self, call: &Call) -> Answer<Vec<NodeClient>> {
        let usage = |node: &Node| if call.team.is_operator() { node.usage } else { node.usage_of(call.team.as_str()) };
        let with_any = |view: &ClusterView| {
            let is_seen = |entry: &SandboxSummary| call.team.sees(&owner_of(entry));
            // Other nodes have the pauses of one that was drained.
            let is_needed = |(slot, node): &(NodeIndex, &Node)| match node.is_reachable() {
                true => usage(node) != Default::default(),
                false => view.directory.is_needed_for(*slot, is_seen),
            };
            view.directory
                .nodes()
                .filter(is_needed)
                .map(|(slot, _)| view.way(slot))
                .collect::<Answer<Vec<NodeClient>>>()
        };
        let ways = self.cluster.look(with_any).await?;
        // One must check the request.
        Ok(if ways.is_empty() { vec![self.cluster.home(aenv_cluster::Key(rand::random())).await?] } else { ways })
    }

    pub async fn reachable(&self) -> Answer<Vec<NodeClient>> {
        self.cluster.look(|view| view.nearest(Default::default()).and(view.ways(Node::is_reachable))).await
    }

    pub async fn list_sandboxes(&self, call: &Call, has_pages: bool) -> Answer<Response> {
        let call = &self.with_snapshot_id(call).await?;
        let mut handovers = self.cluster.handovers.subscribe();
        let mut unsettled: HashSet<String> = {
            let view = self.cluster.read();
            let draining = view.directory.nodes().filter(|(_, node)| node.status.is_draining);
            let moving = draining.flat_map(|(_, node)| node.sandboxes()).filter(|entry| entry.is_moving);
            moving.map(|entry| entry.id.clone()).collect()
        };
        // Several nodes may have a copy of a pause.
        let is_its_own = |way: &NodeClient, id: &str| {
            self.cluster.read().directory.find(id).is_none_or(|(slot, _)| slot == way.slot)
        };
        let mut pages = pages_of(&self.nodes_of(call).await?, call, "sandboxID", &is_its_own).await?;

        // One that changed hands meanwhile may be on no page, or be shown as paused.
        unsettled.extend(std::iter::from_fn(|| handovers.try_recv().ok()));
        let items = pages.iter_mut().flat_map(|page| &mut page.items);
        items.filter(|((_, id), _)| unsettled.contains(id)).for_each(|(_, item)| *item = None);
        pages.extend(try_join_all(unsettled.iter().map(|id| self.page_of_one(call, id))).await?.into_iter().flatten());
        for ((_, id), item) in pages.iter_mut().flat_map(|page| &mut page.items) {
            item.iter_mut().for_each(|item| self.name_node(call, id, item));
        }
        answer(call, pages, has_pages)
    }

    /// Only the node that took a snapshot knows it by its name.
    async fn with_snapshot_id(&self, call: &Call) -> Answer<Call> {
        #[derive(Deserialize)]
        struct Filter {
            template: Option<String>,
        }
        let Some(name) = call.query::<Filter>()?.template else { return Ok(call.clone()) };
        match self.find_snapshot(call, &name).await?.checked() {
            Ok(found) => call.with_parameter("template", found.json::<Value>()?["snapshotID"].as_str()),
            Err(_) => Ok(call.clone()),
        }
    }

    /// Tells the operator where a sandbox is.
    pub fn name_node(&self, call: &Call, id: &str, sandbox: &mut Value) {
        let directory = &self.cluster.read().directory;
        if let Some((slot, _)) = directory.find(id).filter(|_| call.team.is_operator()) {
            sandbox["node"] = name_of(directory.node(slot)).into();
        }
    }

    async fn page_of_one(&self, call: &Call, id: &str) -> Answer<Option<Page>> {
        let is_seen =
            || self.cluster.read().directory.find(id).is_some_and(|(_, entry)| call.team.sees(&owner_of(entry)));
        while is_seen()
            && let (way, Some(_)) = self.cluster.locate(id).await?
        {
            let page = Page::of(&way.send(call).await.checked()?, "sandboxID", |_| true)?;
            if self.cluster.read().directory.find(id).is_some_and(|(slot, _)| slot == way.slot) {
                return Ok(Some(page));
            }
        }
        Ok(None)
    }

    pub async fn list_failed(&self, call: &Call) -> Answer<Response> {
        let has_ended = |_: &NodeClient, id: &str| self.cluster.read().directory.find(id).is_none();
        answer(call, pages_of(&self.reachable().await?, call, "sandboxID", &has_ended).await?, true)
    }

    /// Each node lists the store's, and its own that are not there yet.
    pub async fn list_everywhere(&self, call: &Call, id_field: &str) -> Answer<Response> {
        let pages = pages_of(&self.reachable().await?, call, id_field, &|_, _| true).await?;
        answer(call, pages, call.uri.path() != "/templates")
    }

    pub async fn metrics_of_several(&self, call: &Call) -> Answer<Response> {
        let mut all = Map::new();
        for reply in ask_all(&self.nodes_of(call).await?, call).await {
            all.extend(reply.checked()?.json::<BTreeMap<String, Map<_, _>>>()?.into_values().flatten());
        }
        Ok(Json(json!({"sandboxes": all})).into_response())
    }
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
            let mut nodes: [Vec<(Position, Option<Value>)>; 3] = Default::default();
            for at in &all {
                let own = rng.random_range(0..3);
                nodes[own].push((at.clone(), Some(json!(at.1))));
                if rng.random() {
                    nodes[(own + 1) % 3].push((at.clone(), rng.random::<bool>().then(|| json!(at.1))));
                }
            }
            let (mut listed, mut last) = (Vec::new(), None::<Position>);
            loop {
                let is_new =
                    |at: &Position| last.as_ref().is_none_or(|last| if is_ascending { at > last } else { at < last });
                let page = |node: &Vec<(Position, _)>| {
                    let rest = Vec::from_iter(node.iter().filter(|(at, _)| is_new(at)).cloned());
                    Page { has_more: rest.len() > limit, items: rest.into_iter().take(limit).collect() }
                };
                let (items, next) = merge(nodes.iter().map(page).collect(), is_ascending, limit);
                assert!(items.len() <= limit);
                listed.extend(items);
                last = next;
                if last.is_none() {
                    break;
                }
            }
            assert_eq!(listed, Vec::from_iter(all.iter().map(|(_, id)| json!(id))));
        }
    }
}
