//! A gateway's picture of the cluster. All of it comes from the nodes' updates.

use std::collections::{HashMap, HashSet};

use crate::Key;
use crate::wire::{Entry, Load, Status, Update};

/// A node's place in the directory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Slot(pub usize);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// Its lease has run out, and nothing is known of it.
    #[default]
    Gone,
    /// It may well be running what is known of it.
    Unreachable,
    /// It is connected, but has said nothing for some seconds.
    Quiet,
    Followed,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub running: Load,
    pub paused: u64,
}

impl Usage {
    fn count(&mut self, entry: &Entry, step: fn(u64, u64) -> u64) {
        match entry.is_paused {
            true => self.paused = step(self.paused, 1),
            false => self.running = std::array::from_fn(|index| step(self.running[index], entry.load()[index])),
        }
    }
}

#[derive(Default)]
pub struct Node {
    pub status: Status,
    pub reach: Reach,
    pub usage: Usage,
    pub(crate) key: Key,
    /// Starts that this gateway has placed there, and that have not been answered.
    pub(crate) pending: u32,
    holds: HashSet<Key>,
    sandboxes: HashMap<String, Entry>,
    teams: HashMap<String, Usage>,
}

impl Node {
    pub fn is_reachable(&self) -> bool {
        self.reach >= Reach::Quiet
    }

    pub fn usage_of(&self, team: &str) -> Usage {
        self.teams.get(team).copied().unwrap_or_default()
    }

    pub fn sandboxes(&self) -> impl Iterator<Item = &Entry> {
        self.sandboxes.values()
    }
}

#[derive(Default)]
pub struct Directory {
    pub(crate) nodes: Vec<Node>,
    /// Several nodes may have a copy of a paused sandbox.
    places: HashMap<String, Vec<Slot>>,
    holders: HashMap<Key, Vec<Slot>>,
    /// With a slot once for each pending start.
    pub(crate) expected: HashMap<Key, Vec<Slot>>,
}

/// Removes one mention of `slot`.
pub(crate) fn unlist<K: Eq + std::hash::Hash>(lists: &mut HashMap<K, Vec<Slot>>, key: &K, slot: Slot) {
    let Some(list) = lists.get_mut(key) else { return };
    list.iter().position(|listed| *listed == slot).map(|index| list.swap_remove(index));
    if list.is_empty() {
        lists.remove(key);
    }
}

impl Directory {
    /// Replaces all that is known of the node with that id.
    pub fn replace(&mut self, id: &str, reach: Reach, updates: impl IntoIterator<Item = Update>) -> Slot {
        let free = || self.nodes.iter().position(|node| node.reach == Reach::Gone && node.pending == 0).map(Slot);
        let slot = self.slot_of(id).or_else(free).unwrap_or_else(|| {
            self.nodes.push(Node::default());
            Slot(self.nodes.len() - 1)
        });
        self.forget(slot);
        let node = &mut self.nodes[slot.0];
        (node.status, node.key, node.reach) =
            (Status { id: id.to_owned(), ..Status::default() }, Key::of(&[id]), reach);
        updates.into_iter().for_each(|update| self.apply(slot, update));
        slot
    }

    pub fn forget(&mut self, slot: Slot) {
        let node = &mut self.nodes[slot.0];
        let (removed, ids) = (node.holds.iter().copied().collect(), Vec::from_iter(node.sandboxes.keys().cloned()));
        node.reach = Reach::Gone;
        self.apply(slot, Update::Holds { added: Vec::new(), removed });
        ids.iter().for_each(|id| self.remove(slot, id));
    }

    pub fn set_reach(&mut self, slot: Slot, reach: Reach) {
        self.nodes[slot.0].reach = reach;
    }

    pub fn apply(&mut self, slot: Slot, update: Update) {
        let node = &mut self.nodes[slot.0];
        match update {
            Update::Status(status) => node.status = status,
            Update::Holds { added, removed } => {
                for key in removed.into_iter().filter(|key| node.holds.remove(key)) {
                    unlist(&mut self.holders, &key, slot);
                }
                for key in added.into_iter().filter(|key| node.holds.insert(*key)) {
                    self.holders.entry(key).or_default().push(slot);
                }
            }
            Update::Sandbox(entry) => {
                self.remove(slot, &entry.id);
                let node = &mut self.nodes[slot.0];
                for usage in [&mut node.usage, node.teams.entry(entry.team.clone()).or_default()] {
                    usage.count(&entry, u64::saturating_add);
                }
                self.places.entry(entry.id.clone()).or_default().push(slot);
                entry.request.inspect(|key| self.holders.entry(*key).or_default().push(slot));
                node.sandboxes.insert(entry.id.clone(), entry);
            }
            Update::Gone(id) => self.remove(slot, &id),
            Update::Complete | Update::Event(_) | Update::Renamed | Update::Mark(_) | Update::Move(_) => {}
        }
    }

    fn remove(&mut self, slot: Slot, id: &str) {
        let node = &mut self.nodes[slot.0];
        let Some(entry) = node.sandboxes.remove(id) else { return };
        for usage in [Some(&mut node.usage), node.teams.get_mut(&entry.team)].into_iter().flatten() {
            usage.count(&entry, u64::saturating_sub);
        }
        unlist(&mut self.places, &entry.id, slot);
        entry.request.inspect(|key| unlist(&mut self.holders, key, slot));
    }

    pub fn node(&self, slot: Slot) -> &Node {
        &self.nodes[slot.0]
    }

    /// But for those that are gone.
    pub fn nodes(&self) -> impl Iterator<Item = (Slot, &Node)> {
        (0..).map(Slot).zip(&self.nodes).filter(|(_, node)| node.reach != Reach::Gone)
    }

    pub fn slot_of(&self, id: &str) -> Option<Slot> {
        self.nodes.iter().position(|node| node.status.id == id).map(Slot)
    }

    pub fn copies<'a>(&'a self, id: &str) -> impl Iterator<Item = (Slot, &'a Entry)> {
        self.places.get(id).into_iter().flatten().map(move |slot| (*slot, &self.node(*slot).sandboxes[id]))
    }

    /// Where it runs, or else the copy that is of most use. A node without its lease may not know that it was recovered.
    pub fn find(&self, id: &str) -> Option<(Slot, &Entry)> {
        self.copies(id).max_by_key(|(slot, entry)| {
            let node = self.node(*slot);
            let is_at_home = entry.is_bound && node.holds.contains(&Key::home(&entry.team));
            (
                !node.status.lacks_lease,
                !entry.is_paused,
                node.is_reachable(),
                is_at_home,
                entry.is_moving,
                !node.status.is_draining,
                node.key.0,
            )
        })
    }

    /// Whether a listing would miss one of these sandboxes without that node.
    pub fn is_needed_for(&self, slot: Slot, is_wanted: impl Fn(&Entry) -> bool) -> bool {
        let is_found_there = |entry: &Entry| self.find(&entry.id).is_some_and(|(found, _)| found == slot);
        self.node(slot).sandboxes().any(|entry| is_wanted(entry) && is_found_there(entry))
    }

    pub fn holders(&self, key: Key) -> &[Slot] {
        self.holders.get(&key).map_or(&[], Vec::as_slice)
    }

    /// The node that has it, if any does.
    pub fn holder(&self, key: Key) -> Option<Slot> {
        let rank = |node: &Node| (!node.is_reachable(), key.distance(node.key));
        self.holders(key).iter().copied().min_by_key(|slot| rank(self.node(*slot)))
    }

    /// The node that all gateways give something to which none has yet.
    pub fn nearest(&self, key: Key) -> Option<Slot> {
        let rank = |node: &Node| {
            (node.reach != Reach::Followed, node.status.lacks_lease, node.status.is_draining, key.distance(node.key))
        };
        self.nodes().filter(|(_, node)| node.is_reachable()).min_by_key(|(_, node)| rank(node)).map(|(slot, _)| slot)
    }

    pub fn usage_of(&self, team: &str) -> Usage {
        self.nodes().map(|(_, node)| node.usage_of(team)).fold(Usage::default(), |sum, own| Usage {
            running: std::array::from_fn(|index| sum.running[index] + own.running[index]),
            paused: sum.paused + own.paused,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sandbox(is_paused: bool) -> Update {
        let (id, team, request) = ("s".to_owned(), "red".to_owned(), Some(Key(7)));
        Update::Sandbox(Entry { id, team, request, cpus: 2, memory_mib: 512, is_paused, ..Entry::default() })
    }

    #[test]
    fn a_sandbox_is_where_it_runs_even_if_only_a_stale_copy_can_be_reached() {
        let mut directory = Directory::default();
        let [first, second] = ["a", "b"].map(|id| directory.replace(id, Reach::Followed, [sandbox(true)]));
        directory.apply(second, sandbox(false));
        directory.set_reach(second, Reach::Unreachable);
        assert_eq!(directory.find("s").unwrap().0, second);
        assert_eq!(directory.usage_of("red"), Usage { running: [1, 2, 512], paused: 1 });
        directory.apply(first, sandbox(false));
        assert_eq!(directory.find("s").unwrap().0, first);
    }

    #[test]
    fn a_stopped_node_is_needed_only_for_what_no_other_has() {
        let mut directory = Directory::default();
        let stopped = directory.replace("a", Reach::Unreachable, [sandbox(true)]);
        assert!(directory.is_needed_for(stopped, |_| true) && !directory.is_needed_for(stopped, |_| false));
        directory.replace("b", Reach::Followed, [sandbox(true)]);
        assert!(!directory.is_needed_for(stopped, |_| true));
    }

    #[test]
    fn a_node_that_is_described_again_or_forgotten_leaves_nothing() {
        let mut directory = Directory::default();
        let all = || [sandbox(false), Update::Holds { added: vec![Key(1)], removed: Vec::new() }];
        let slot = directory.replace("a", Reach::Followed, all());
        assert_eq!(directory.replace("a", Reach::Followed, all()), slot);
        assert_eq!([directory.holders(Key(1)), directory.holders(Key(7))], [[slot]; 2]);
        directory.forget(slot);
        assert!(directory.places.is_empty() && directory.holders.is_empty());
        assert_eq!(directory.node(slot).usage, Usage::default());
        assert_eq!(directory.replace("b", Reach::Followed, []), slot);
    }
}
