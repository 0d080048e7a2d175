//! What a gateway knows of the nodes and their sandboxes. All of it comes from the nodes' updates.

use std::collections::{HashMap, HashSet};

use crate::Key;
use crate::wire::{KeyChanges, Load, NodeStatus, SandboxSummary, Update};

/// A node's index in the directory. The index of a dead node is used again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct NodeIndex(pub usize);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reachability {
    /// The node's lease has ended, and the directory has forgotten it.
    #[default]
    Dead,
    /// The node still has its lease, so it may well be running the sandboxes that it last reported.
    Unreachable,
    /// The node is connected, but has sent nothing for some seconds.
    Quiet,
    Connected,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub running: Load,
    pub paused: u64,
}

impl Usage {
    fn count(&mut self, sandbox: &SandboxSummary, step: fn(u64, u64) -> u64) {
        match sandbox.is_paused {
            true => self.paused = step(self.paused, 1),
            false => {
                self.running = std::array::from_fn(|resource| step(self.running[resource], sandbox.load()[resource]))
            }
        }
    }
}

#[derive(Default)]
pub struct Node {
    pub status: NodeStatus,
    pub reachability: Reachability,
    pub usage: Usage,
    pub(crate) key: Key,
    /// Starts that this gateway has placed there, and that have not been answered.
    pub(crate) pending: u32,
    /// The keys that the node advertises.
    keys: HashSet<Key>,
    sandboxes: HashMap<String, SandboxSummary>,
    teams: HashMap<String, Usage>,
}

impl Node {
    pub fn is_reachable(&self) -> bool {
        self.reachability >= Reachability::Quiet
    }

    pub fn usage_of(&self, team: &str) -> Usage {
        self.teams.get(team).copied().unwrap_or_default()
    }

    pub fn sandboxes(&self) -> impl Iterator<Item = &SandboxSummary> {
        self.sandboxes.values()
    }
}

#[derive(Default)]
pub struct Directory {
    pub(crate) nodes: Vec<Node>,
    /// Several nodes may have a copy of a paused sandbox.
    locations: HashMap<String, Vec<NodeIndex>>,
    holders: HashMap<Key, Vec<NodeIndex>>,
    /// The nodes with pending starts of each origin. A node is listed once for each start.
    pub(crate) expected: HashMap<Key, Vec<NodeIndex>>,
}

/// Removes one occurrence of `index` from the key's list.
pub(crate) fn remove_one<K: Eq + std::hash::Hash>(lists: &mut HashMap<K, Vec<NodeIndex>>, key: &K, index: NodeIndex) {
    let Some(list) = lists.get_mut(key) else { return };
    list.iter().position(|listed| *listed == index).map(|position| list.swap_remove(position));
    if list.is_empty() {
        lists.remove(key);
    }
}

impl Directory {
    /// Relocations all that is known of the node with that id.
    pub fn replace(
        &mut self,
        id: &str,
        reachability: Reachability,
        updates: impl IntoIterator<Item = Update>,
    ) -> NodeIndex {
        let free = || {
            self.nodes
                .iter()
                .position(|node| node.reachability == Reachability::Dead && node.pending == 0)
                .map(NodeIndex)
        };
        let index = self.index_of(id).or_else(free).unwrap_or_else(|| {
            self.nodes.push(Node::default());
            NodeIndex(self.nodes.len() - 1)
        });
        self.forget(index);
        let node = &mut self.nodes[index.0];
        (node.status, node.key, node.reachability) =
            (NodeStatus { id: id.to_owned(), ..NodeStatus::default() }, Key::of(&[id]), reachability);
        updates.into_iter().for_each(|update| self.apply(index, update));
        index
    }

    pub fn forget(&mut self, index: NodeIndex) {
        let node = &mut self.nodes[index.0];
        let (removed, ids) = (node.keys.iter().copied().collect(), Vec::from_iter(node.sandboxes.keys().cloned()));
        node.reachability = Reachability::Dead;
        self.apply(index, Update::Keys(KeyChanges { added: Vec::new(), removed }));
        ids.iter().for_each(|id| self.remove(index, id));
    }

    pub fn set_reachability(&mut self, index: NodeIndex, reachability: Reachability) {
        self.nodes[index.0].reachability = reachability;
    }

    pub fn apply(&mut self, index: NodeIndex, update: Update) {
        let node = &mut self.nodes[index.0];
        match update {
            Update::Status(status) => node.status = status,
            Update::Keys(KeyChanges { added, removed }) => {
                for key in removed.into_iter().filter(|key| node.keys.remove(key)) {
                    remove_one(&mut self.holders, &key, index);
                }
                for key in added.into_iter().filter(|key| node.keys.insert(*key)) {
                    self.holders.entry(key).or_default().push(index);
                }
            }
            Update::Sandbox(sandbox) => {
                self.remove(index, &sandbox.id);
                let node = &mut self.nodes[index.0];
                for usage in [&mut node.usage, node.teams.entry(sandbox.team.clone()).or_default()] {
                    usage.count(&sandbox, u64::saturating_add);
                }
                self.locations.entry(sandbox.id.clone()).or_default().push(index);
                sandbox.request.inspect(|key| self.holders.entry(*key).or_default().push(index));
                node.sandboxes.insert(sandbox.id.clone(), sandbox);
            }
            Update::SandboxGone(id) => self.remove(index, &id),
            Update::InitialStateSent(())
            | Update::Event(_)
            | Update::NamesChanged(())
            | Update::Barrier(_)
            | Update::MoveSandbox(_) => {}
        }
    }

    fn remove(&mut self, index: NodeIndex, id: &str) {
        let node = &mut self.nodes[index.0];
        let Some(sandbox) = node.sandboxes.remove(id) else { return };
        for usage in [Some(&mut node.usage), node.teams.get_mut(&sandbox.team)].into_iter().flatten() {
            usage.count(&sandbox, u64::saturating_sub);
        }
        remove_one(&mut self.locations, &sandbox.id, index);
        sandbox.request.inspect(|key| remove_one(&mut self.holders, key, index));
    }

    pub fn node(&self, index: NodeIndex) -> &Node {
        &self.nodes[index.0]
    }

    /// Lists the nodes that are not dead.
    pub fn nodes(&self) -> impl Iterator<Item = (NodeIndex, &Node)> {
        (0..).map(NodeIndex).zip(&self.nodes).filter(|(_, node)| node.reachability != Reachability::Dead)
    }

    pub fn index_of(&self, id: &str) -> Option<NodeIndex> {
        self.nodes.iter().position(|node| node.status.id == id).map(NodeIndex)
    }

    pub fn copies<'a>(&'a self, id: &str) -> impl Iterator<Item = (NodeIndex, &'a SandboxSummary)> {
        self.locations.get(id).into_iter().flatten().map(move |index| (*index, &self.node(*index).sandboxes[id]))
    }

    /// Finds the node that runs the sandbox, or else the most useful paused copy. A node without its lease comes last,
    /// because it may not know that the sandbox was recovered elsewhere.
    pub fn find(&self, id: &str) -> Option<(NodeIndex, &SandboxSummary)> {
        self.copies(id).max_by_key(|(index, sandbox)| {
            let node = self.node(*index);
            let is_at_home = sandbox.needs_home_node && node.keys.contains(&Key::home(&sandbox.team));
            (
                !node.status.lacks_lease,
                !sandbox.is_paused,
                node.is_reachable(),
                is_at_home,
                sandbox.is_moving,
                !node.status.is_draining,
                node.key.0,
            )
        })
    }

    /// Whether a listing would miss one of these sandboxes without that node.
    pub fn is_needed_for(&self, index: NodeIndex, is_wanted: impl Fn(&SandboxSummary) -> bool) -> bool {
        let is_found_there = |sandbox: &SandboxSummary| self.find(&sandbox.id).is_some_and(|(found, _)| found == index);
        self.node(index).sandboxes().any(|sandbox| is_wanted(sandbox) && is_found_there(sandbox))
    }

    pub fn holders(&self, key: Key) -> &[NodeIndex] {
        self.holders.get(&key).map_or(&[], Vec::as_slice)
    }

    /// The best of the nodes that advertise the key, if any does.
    pub fn holder(&self, key: Key) -> Option<NodeIndex> {
        let rank = |node: &Node| (!node.is_reachable(), key.distance(node.key));
        self.holders(key).iter().copied().min_by_key(|index| rank(self.node(*index)))
    }

    /// The node that all gateways choose for a key that no node advertises yet.
    pub fn nearest(&self, key: Key) -> Option<NodeIndex> {
        let rank = |node: &Node| {
            (
                node.reachability != Reachability::Connected,
                node.status.lacks_lease,
                node.status.is_draining,
                key.distance(node.key),
            )
        };
        self.nodes().filter(|(_, node)| node.is_reachable()).min_by_key(|(_, node)| rank(node)).map(|(index, _)| index)
    }

    pub fn usage_of(&self, team: &str) -> Usage {
        self.nodes().map(|(_, node)| node.usage_of(team)).fold(Usage::default(), |sum, own| Usage {
            running: std::array::from_fn(|resource| sum.running[resource] + own.running[resource]),
            paused: sum.paused + own.paused,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sandbox(is_paused: bool) -> Update {
        let (id, team, request) = ("s".to_owned(), "red".to_owned(), Some(Key(7)));
        Update::Sandbox(SandboxSummary {
            id,
            team,
            request,
            cpus: 2,
            memory_mib: 512,
            is_paused,
            ..SandboxSummary::default()
        })
    }

    #[test]
    fn a_sandbox_is_where_it_runs_even_if_only_a_stale_copy_can_be_reached() {
        let mut directory = Directory::default();
        let [first, second] = ["a", "b"].map(|id| directory.replace(id, Reachability::Connected, [sandbox(true)]));
        directory.apply(second, sandbox(false));
        directory.set_reachability(second, Reachability::Unreachable);
        assert_eq!(directory.find("s").unwrap().0, second);
        assert_eq!(directory.usage_of("red"), Usage { running: [1, 2, 512], paused: 1 });
        directory.apply(first, sandbox(false));
        assert_eq!(directory.find("s").unwrap().0, first);
    }

    #[test]
    fn a_stopped_node_is_needed_only_for_what_no_other_has() {
        let mut directory = Directory::default();
        let stopped = directory.replace("a", Reachability::Unreachable, [sandbox(true)]);
        assert!(directory.is_needed_for(stopped, |_| true) && !directory.is_needed_for(stopped, |_| false));
        directory.replace("b", Reachability::Connected, [sandbox(true)]);
        assert!(!directory.is_needed_for(stopped, |_| true));
    }

    #[test]
    fn a_node_that_is_described_again_or_forgotten_leaves_nothing() {
        let mut directory = Directory::default();
        let all = || [sandbox(false), Update::Keys(KeyChanges { added: vec![Key(1)], removed: Vec::new() })];
        let index = directory.replace("a", Reachability::Connected, all());
        assert_eq!(directory.replace("a", Reachability::Connected, all()), index);
        assert_eq!([directory.holders(Key(1)), directory.holders(Key(7))], [[index]; 2]);
        directory.forget(index);
        assert!(directory.locations.is_empty() && directory.holders.is_empty());
        assert_eq!(directory.node(index).usage, Usage::default());
        assert_eq!(directory.replace("b", Reachability::Connected, []), index);
    }
}
