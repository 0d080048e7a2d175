//! Choosing the node for a start. Each node gets a cost, in units of about the time of one start, and the cheapest wins.

use aenv_proto::fingerprint::can_restore;

use crate::Key;
use crate::directory::{Directory, Node, NodeIndex, Reachability, remove_one};

/// A node starts this many sandboxes at once for each CPU.
const STARTS_PER_CPU: u32 = 2;
/// The cost of fetching what a template's start reads.
pub const COLD_COST: f32 = 8.0;
/// The cost of each doubling of a node's rank for the origin. It makes gateways agree on a node for a cold origin.
const RANK_COST: f32 = 0.4;
/// A full node costs the sum of these two. The first grows evenly and spreads the load, and the second sets in late.
const FULL_COST: f32 = 8.0;
const NEARLY_FULL_COST: f32 = 16.0;
/// A node without the store starts only what it has cached, which still serves when no node has the store.
const UNLEASED_COST: f32 = 1000.0;
/// The cost of a node whose last places are promised to starts under way. Those may yet fail, so only the node can refuse.
const PROMISED_COST: f32 = 2.0 * UNLEASED_COST;
/// What a sandbox that is still starting is taken to need of the host's memory.
const START_MIB: u64 = 64;

/// What the scheduler knows of a start.
#[derive(Debug, Clone)]
pub struct PlacementRequest {
    /// The template, image, snapshot or sandbox that the start restores.
    pub origin: Key,
    /// A node that has the origin, beside those that say so.
    pub warm: Option<NodeIndex>,
    pub cold_cost: f32,
    /// The fingerprint with which the origin was saved, if it is known.
    pub fingerprint: Option<String>,
    /// The fingerprints of the nodes that could not restore the origin.
    pub incompatible: Vec<String>,
    /// The nodes that have refused the start, or must not get it.
    pub tried: Vec<NodeIndex>,
}

impl PlacementRequest {
    pub fn new(origin: Key) -> Self {
        Self {
            origin,
            warm: None,
            cold_cost: COLD_COST,
            fingerprint: None,
            incompatible: Vec::new(),
            tried: Vec::new(),
        }
    }

    fn allows(&self, index: NodeIndex, node: &Node) -> bool {
        node.takes_starts()
            && self.fingerprint.as_ref().is_none_or(|saved| can_restore(&node.status.fingerprint, saved) != Some(false))
            && !self.incompatible.contains(&node.status.fingerprint)
            && !self.tried.contains(&index)
    }
}

impl Node {
    pub fn takes_starts(&self) -> bool {
        self.reachability == Reachability::Connected && self.status.is_ready && !self.status.is_draining
    }

    pub fn has_room(&self) -> bool {
        self.takes_starts() && self.cost().is_some()
    }

    /// Returns `None` if the node is full.
    fn cost(&self) -> Option<f32> {
        let (status, running) = (&self.status, self.usage.running[0] as u32);
        if running >= status.max_sandboxes || status.available_mib == 0 {
            return None;
        }
        if let Some(excess) = (running + self.pending).checked_sub(status.max_sandboxes) {
            return Some(PROMISED_COST + excess as f32);
        }
        // The status is a moment old. The other gateways have the same view, so they have probably chosen as this one has.
        let queue = status.starting.max(self.pending * status.gateways.max(1));
        let waiting = (queue + 1).saturating_sub(STARTS_PER_CPU * status.cpus) as f32 / status.cpus.max(1) as f32;
        let available =
            status.available_mib.saturating_sub(u64::from(queue) * START_MIB) as f32 / status.memory_mib as f32;
        let fullness = ((running + queue) as f32 / status.max_sandboxes as f32).max(1.0 - available);
        let lease_cost = if status.lacks_lease { UNLEASED_COST } else { 0.0 };
        Some(lease_cost + waiting + FULL_COST * fullness + NEARLY_FULL_COST * fullness.powi(4))
    }
}

impl Directory {
    /// The start counts against that node until [`Self::finish_start`] is called.
    pub fn place(&mut self, placement: &PlacementRequest) -> Option<NodeIndex> {
        let mut is_warm = vec![false; self.nodes.len()];
        let expected = self.expected.get(&placement.origin).into_iter().flatten();
        self.holders(placement.origin)
            .iter()
            .chain(expected)
            .chain(&placement.warm)
            .for_each(|index| is_warm[index.0] = true);
        let count = self.nodes.len() as u128;
        let cost = |(index, node): (NodeIndex, &Node)| {
            let rank = (u128::from(placement.origin.distance(node.key)) * count * 4) >> 64;
            let coldness = if is_warm[index.0] { 0.0 } else { placement.cold_cost };
            Some((node.cost()? + coldness + RANK_COST * (rank + 1).ilog2() as f32, index))
        };
        let costs = self.nodes().filter(|(index, node)| placement.allows(*index, node)).filter_map(cost);
        let (_, index) =
            costs.min_by(|a, b| a.0.total_cmp(&b.0).then_with(|| self.nearer(placement.origin, a.1, b.1)))?;
        self.begin_start(placement.origin, index);
        Some(index)
    }

    fn nearer(&self, key: Key, a: NodeIndex, b: NodeIndex) -> std::cmp::Ordering {
        key.distance(self.node(a).key).cmp(&key.distance(self.node(b).key))
    }

    /// Counts a start that has no choice of node.
    pub fn begin_start(&mut self, origin: Key, index: NodeIndex) {
        self.nodes[index.0].pending += 1;
        self.expected.entry(origin).or_default().push(index);
    }

    pub fn finish_start(&mut self, origin: Key, index: NodeIndex) {
        self.nodes[index.0].pending -= 1;
        remove_one(&mut self.expected, &origin, index);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use super::*;
    use crate::wire::{KeyChanges, NodeStatus, SandboxSummary, Update};

    /// Each gateway has met the nodes in another order.
    fn gateways(count: u32, change: impl Fn(usize, &mut NodeStatus)) -> Vec<Directory> {
        let directory = |gateway| {
            let mut directory = Directory::default();
            for number in (0..20).map(|number| (number + 7 * gateway as usize) % 20) {
                let (id, memory_mib, available_mib) = (number.to_string(), 1 << 18, 1 << 18);
                let mut status =
                    NodeStatus { id, cpus: 8, max_sandboxes: 200, memory_mib, available_mib, ..NodeStatus::default() };
                (status.is_ready, status.gateways) = (true, count);
                change(number, &mut status);
                directory.replace(&number.to_string(), Reachability::Connected, [Update::Status(status)]);
            }
            directory
        };
        (0..count).map(directory).collect()
    }

    /// None of them has been answered, so no gateway knows of another's.
    fn burst(gateways: &mut [Directory], placement: &PlacementRequest, size: usize) -> HashMap<String, usize> {
        let mut counts = HashMap::new();
        for number in 0..size {
            let directory = &mut gateways[number % gateways.len()];
            let id = directory.place(placement).map(|index| directory.node(index).status.id.clone());
            *counts.entry(id.unwrap_or("none".to_owned())).or_default() += 1;
        }
        counts
    }

    #[test]
    fn a_group_lands_together_through_any_gateway_and_other_groups_elsewhere() {
        let groups = (0..40).map(|key| {
            burst(&mut gateways(4, |_, _| {}), &PlacementRequest::new(Key::origin("", &key.to_string())), 16)
        });
        let nodes: Vec<Vec<String>> = groups.map(|counts| counts.into_keys().collect()).collect();
        assert!(nodes.iter().all(|nodes| nodes.len() == 1), "{nodes:?}");
        assert!(HashSet::<&Vec<String>>::from_iter(&nodes).len() >= 12);
    }

    #[test]
    fn a_burst_through_many_gateways_piles_up_no_more_than_through_one() {
        let most = |count| {
            burst(&mut gateways(count, |_, _| {}), &PlacementRequest::new(Key(1)), 512).into_values().max().unwrap()
        };
        assert!(most(1) < 80 && most(8) <= most(1) + 8, "{} {}", most(1), most(8));
    }

    #[test]
    fn a_warm_node_wins_until_it_is_nearly_full() {
        for (available_mib, wins) in [(1 << 18, true), (1 << 14, false)] {
            let mut all =
                gateways(1, |number, status| status.available_mib = if number == 3 { available_mib } else { 1 << 18 });
            all[0].apply(NodeIndex(3), Update::Keys(KeyChanges { added: vec![Key(1)], removed: Vec::new() }));
            assert_eq!(all[0].place(&PlacementRequest::new(Key(1))) == Some(NodeIndex(3)), wins);
        }
    }

    #[test]
    fn a_node_without_the_store_is_the_last_choice() {
        let mut all = gateways(1, |number, status| (status.max_sandboxes, status.lacks_lease) = (1, number != 3));
        assert_eq!(all[0].place(&PlacementRequest::new(Key(1))), Some(NodeIndex(3)));
        assert!(all[0].place(&PlacementRequest::new(Key(1))).is_some());
    }

    #[test]
    fn only_nodes_that_fit_and_have_room_get_any() {
        let mut all = gateways(1, |number, status| {
            (status.max_sandboxes, status.fingerprint) = (2, format!("{}+{}", number / 4, number % 2 * 2 + 1));
            (status.is_draining, status.available_mib) = (number == 0, if number == 1 { 0 } else { 1 << 18 });
        });
        let placement = PlacementRequest { fingerprint: Some("0+1".to_owned()), ..PlacementRequest::new(Key(1)) };
        let each = |count| HashMap::from(["2", "3"].map(|id| (id.to_owned(), count)));
        assert_eq!(burst(&mut all, &placement, 4), each(2));
        all[0].finish_start(Key(1), NodeIndex(3));
        assert_eq!(all[0].place(&placement), Some(NodeIndex(3)));

        // Starts under way may fail, and keep no other from being tried. Sandboxes that run do.
        assert_eq!(burst(&mut all, &placement, 2), each(1));
        for (index, id) in [(2, "a"), (2, "b"), (3, "c"), (3, "d")] {
            all[0].apply(
                NodeIndex(index),
                Update::Sandbox(SandboxSummary { id: id.to_owned(), ..SandboxSummary::default() }),
            );
        }
        assert_eq!(all[0].place(&placement), None);
    }
}
