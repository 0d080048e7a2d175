//! Choosing the node for a start. Each costs something, in about the time of one start, and the cheapest wins.

use crate::Key;
use crate::directory::{Directory, Node, Reach, Slot, unlist};

/// A node starts so many at once for each CPU.
const STARTS_PER_CPU: u32 = 2;
/// Fetching what a template's start reads.
pub const COLD_COST: f32 = 8.0;
/// For each halving of a node's rank for the origin. It is what makes gateways agree on a node for a cold one.
const RANK_COST: f32 = 0.4;
/// Of a full node: a part that spreads the load, and one that sets in late.
const FULL_COST: f32 = 8.0;
const BRIMMING_COST: f32 = 16.0;
/// A node without the store starts only what it has cached, which still serves when no node has the store.
const UNLEASED_COST: f32 = 1000.0;
/// Of a node whose last places are promised to starts under way. Those may yet fail, so only the node can refuse.
const PROMISED_COST: f32 = 2.0 * UNLEASED_COST;
/// What a sandbox that is still starting is taken to need of the host's memory.
const START_MIB: u64 = 64;

#[derive(Debug, Clone)]
pub struct Wish {
    pub origin: Key,
    /// A node that has the origin, beside those that say so.
    pub warm: Option<Slot>,
    pub cold_cost: f32,
    /// Where that is known, of the nodes that can restore it.
    pub fingerprint: Option<String>,
    /// Fingerprints that have refused it.
    pub unfit: Vec<String>,
    pub tried: Vec<Slot>,
}

impl Wish {
    pub fn new(origin: Key) -> Self {
        Self { origin, warm: None, cold_cost: COLD_COST, fingerprint: None, unfit: Vec::new(), tried: Vec::new() }
    }

    fn allows(&self, slot: Slot, node: &Node) -> bool {
        node.takes_starts()
            && self.fingerprint.as_ref().is_none_or(|wanted| *wanted == node.status.fingerprint)
            && !self.unfit.contains(&node.status.fingerprint)
            && !self.tried.contains(&slot)
    }
}

impl Node {
    pub fn takes_starts(&self) -> bool {
        self.reach == Reach::Followed && self.status.is_ready && !self.status.is_draining
    }

    pub fn has_room(&self) -> bool {
        self.takes_starts() && self.cost().is_some()
    }

    /// `None` if it is full.
    fn cost(&self) -> Option<f32> {
        let (status, running) = (&self.status, self.usage.running[0] as u32);
        if running >= status.seats || status.spare_mib == 0 {
            return None;
        }
        if let Some(excess) = (running + self.pending).checked_sub(status.seats) {
            return Some(PROMISED_COST + excess as f32);
        }
        // Its word is a moment old. The other gateways have chosen by the same picture, and so likely as this one has.
        let queue = status.starting.max(self.pending * status.gateways.max(1));
        let waiting = (queue + 1).saturating_sub(STARTS_PER_CPU * status.cpus) as f32 / status.cpus.max(1) as f32;
        let spare = status.spare_mib.saturating_sub(u64::from(queue) * START_MIB) as f32 / status.memory_mib as f32;
        let fullness = ((running + queue) as f32 / status.seats as f32).max(1.0 - spare);
        let doubt = if status.lacks_lease { UNLEASED_COST } else { 0.0 };
        Some(doubt + waiting + FULL_COST * fullness + BRIMMING_COST * fullness.powi(4))
    }
}

impl Directory {
    /// The start counts against that node until it is [`Self::settled`].
    pub fn place(&mut self, wish: &Wish) -> Option<Slot> {
        let mut is_warm = vec![false; self.nodes.len()];
        let expected = self.expected.get(&wish.origin).into_iter().flatten();
        self.holders(wish.origin).iter().chain(expected).chain(&wish.warm).for_each(|slot| is_warm[slot.0] = true);
        let count = self.nodes.len() as u128;
        let cost = |(slot, node): (Slot, &Node)| {
            let rank = (u128::from(wish.origin.distance(node.key)) * count * 4) >> 64;
            let coldness = if is_warm[slot.0] { 0.0 } else { wish.cold_cost };
            Some((node.cost()? + coldness + RANK_COST * (rank + 1).ilog2() as f32, slot))
        };
        let costs = self.nodes().filter(|(slot, node)| wish.allows(*slot, node)).filter_map(cost);
        let (_, slot) = costs.min_by(|a, b| a.0.total_cmp(&b.0).then_with(|| self.nearer(wish.origin, a.1, b.1)))?;
        self.expect(wish.origin, slot);
        Some(slot)
    }

    fn nearer(&self, key: Key, a: Slot, b: Slot) -> std::cmp::Ordering {
        key.distance(self.node(a).key).cmp(&key.distance(self.node(b).key))
    }

    /// For a start that has no choice.
    pub fn expect(&mut self, origin: Key, slot: Slot) {
        self.nodes[slot.0].pending += 1;
        self.expected.entry(origin).or_default().push(slot);
    }

    pub fn settled(&mut self, origin: Key, slot: Slot) {
        self.nodes[slot.0].pending -= 1;
        unlist(&mut self.expected, &origin, slot);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use super::*;
    use crate::wire::{Entry, Status, Update};

    /// Each gateway has met the nodes in another order.
    fn gateways(count: u32, change: impl Fn(usize, &mut Status)) -> Vec<Directory> {
        let directory = |gateway| {
            let mut directory = Directory::default();
            for number in (0..20).map(|number| (number + 7 * gateway as usize) % 20) {
                let (id, memory_mib, spare_mib) = (number.to_string(), 1 << 18, 1 << 18);
                let mut status = Status { id, cpus: 8, seats: 200, memory_mib, spare_mib, ..Status::default() };
                (status.is_ready, status.gateways) = (true, count);
                change(number, &mut status);
                directory.replace(&number.to_string(), Reach::Followed, [Update::Status(status)]);
            }
            directory
        };
        (0..count).map(directory).collect()
    }

    /// None of them has been answered, so no gateway knows of another's.
    fn burst(gateways: &mut [Directory], wish: &Wish, size: usize) -> HashMap<String, usize> {
        let mut counts = HashMap::new();
        for number in 0..size {
            let directory = &mut gateways[number % gateways.len()];
            let id = directory.place(wish).map(|slot| directory.node(slot).status.id.clone());
            *counts.entry(id.unwrap_or("none".to_owned())).or_default() += 1;
        }
        counts
    }

    #[test]
    fn a_group_lands_together_through_any_gateway_and_other_groups_elsewhere() {
        let groups =
            (0..40).map(|key| burst(&mut gateways(4, |_, _| {}), &Wish::new(Key::origin("", &key.to_string())), 16));
        let nodes: Vec<Vec<String>> = groups.map(|counts| counts.into_keys().collect()).collect();
        assert!(nodes.iter().all(|nodes| nodes.len() == 1), "{nodes:?}");
        assert!(HashSet::<&Vec<String>>::from_iter(&nodes).len() >= 12);
    }

    #[test]
    fn a_burst_through_many_gateways_piles_up_no_more_than_through_one() {
        let most = |count| burst(&mut gateways(count, |_, _| {}), &Wish::new(Key(1)), 512).into_values().max().unwrap();
        assert!(most(1) < 80 && most(8) <= most(1) + 8, "{} {}", most(1), most(8));
    }

    #[test]
    fn a_warm_node_wins_until_it_is_nearly_full() {
        for (spare_mib, wins) in [(1 << 18, true), (1 << 14, false)] {
            let mut all =
                gateways(1, |number, status| status.spare_mib = if number == 3 { spare_mib } else { 1 << 18 });
            all[0].apply(Slot(3), Update::Holds { added: vec![Key(1)], removed: Vec::new() });
            assert_eq!(all[0].place(&Wish::new(Key(1))) == Some(Slot(3)), wins);
        }
    }

    #[test]
    fn a_node_without_the_store_is_the_last_choice() {
        let mut all = gateways(1, |number, status| (status.seats, status.lacks_lease) = (1, number != 3));
        assert_eq!(all[0].place(&Wish::new(Key(1))), Some(Slot(3)));
        assert!(all[0].place(&Wish::new(Key(1))).is_some());
    }

    #[test]
    fn only_nodes_that_fit_and_have_room_get_any() {
        let mut all = gateways(1, |number, status| {
            (status.seats, status.fingerprint) = (2, (number / 4).to_string());
            (status.is_draining, status.spare_mib) = (number == 0, if number == 1 { 0 } else { 1 << 18 });
        });
        let wish = Wish { fingerprint: Some("0".to_owned()), ..Wish::new(Key(1)) };
        let each = |count| HashMap::from(["2", "3"].map(|id| (id.to_owned(), count)));
        assert_eq!(burst(&mut all, &wish, 4), each(2));
        all[0].settled(Key(1), Slot(3));
        assert_eq!(all[0].place(&wish), Some(Slot(3)));

        // Starts under way may fail, and keep no other from being tried. Sandboxes that run do.
        assert_eq!(burst(&mut all, &wish, 2), each(1));
        for (slot, id) in [(2, "a"), (2, "b"), (3, "c"), (3, "d")] {
            all[0].apply(Slot(slot), Update::Sandbox(Entry { id: id.to_owned(), ..Entry::default() }));
        }
        assert_eq!(all[0].place(&wish), None);
    }
}
