//! One lineage from those of many nodes. Each node knows its own checkpoints and sandboxes, and their ancestors.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use aenv_api_types::{GetLineage, LineageEntry, LineageKind, LineageQuery, Snapshot, Time, untagged};
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::wire::TeamName;

use super::client::{NodeClient, is_not_found};
use super::cluster::Cluster;
use super::listings::{Listings, call_all};
use super::names::Names;
use crate::control::{Answer, Caller, from_json};

pub struct Lineage {
    pub cluster: Arc<Cluster>,
    pub names: Names,
    pub listings: Listings,
}

impl Lineage {
    pub async fn get(&self, caller: &Caller, request: &GetLineage) -> Answer<Vec<LineageEntry>> {
        // This fails if the lineage would lack the sandboxes of a node that cannot be reached.
        self.listings.nodes_with_sandboxes(caller.team()?).await?;
        let nodes = self.cluster.reachable_nodes().await?;
        let mut tree = self.whole_tree(caller, &nodes).await?;
        let Some(given) = &request.query.id else { return Ok(tree.whole().into_iter().cloned().collect()) };
        let id = match tree.find(given) {
            Some(entry) => Some(entry.id.clone()),
            None => self.id_of_name(caller, &nodes, given, &mut tree).await?,
        };
        Ok(id.and_then(|id| tree.find(&id)).into_iter().flat_map(|entry| tree.around(entry)).cloned().collect())
    }

    async fn whole_tree(&self, caller: &Caller, nodes: &[NodeClient]) -> Answer<Tree> {
        let (mut tree, request) = (Tree::default(), GetLineage { query: LineageQuery::default() });
        for (node, entries) in nodes.iter().zip(call_all(nodes, caller, &request).await) {
            for entry in entries? {
                // Several nodes may have a copy of a paused sandbox, and the one that answers for it has the last word.
                let is_copy = entry.kind == LineageKind::Sandbox
                    && tree.0.contains_key(&entry.id)
                    && self.cluster.read().location(&entry.id) != Some(node.index);
                if !is_copy {
                    tree.add(entry);
                }
            }
        }
        let (node, team) = (self.cluster.any_node().await?, TeamName { team: caller.team()?.to_string() });
        // While the store is down, what the nodes have said must do.
        if let Ok(snapshots) = node.rpc().list_snapshots(team).await.into_reply() {
            tree.add_snapshots(&from_json::<Vec<Snapshot>>(&snapshots.json)?);
        }
        Ok(tree)
    }

    /// A template from which nothing has been made yet is added to the tree.
    async fn id_of_name(
        &self,
        caller: &Caller,
        nodes: &[NodeClient],
        name: &str,
        tree: &mut Tree,
    ) -> Answer<Option<String>> {
        let snapshot = self.names.find_snapshot(caller, name).await;
        if !is_not_found(&snapshot) {
            return Ok(Some(snapshot?.snapshot_id));
        }
        // Nodes know a template's other names, and say what is wrong with any other name.
        let answers = call_all(nodes, caller, &GetLineage { query: LineageQuery { id: Some(name.to_owned()) } }).await;
        let best = answers.into_iter().min_by_key(|answer| answer.as_ref().err().map(|error| error.status));
        let root = best.transpose()?.into_iter().flatten().next();
        Ok(root.map(|root| tree.0.entry(root.id.clone()).or_insert(root).id.clone()))
    }
}

/// The entries by id.
#[derive(Default)]
struct Tree(BTreeMap<String, LineageEntry>);

impl Tree {
    /// A snapshot looks deleted to all nodes but its own, so an entry that says so replaces no other.
    fn add(&mut self, entry: LineageEntry) {
        if entry.deleted != Some(true) || !self.0.contains_key(&entry.id) {
            self.0.insert(entry.id.clone(), entry);
        }
    }

    /// The store also has the snapshots of nodes that have gone, and knows what each snapshot is called now.
    fn add_snapshots(&mut self, snapshots: &[Snapshot]) {
        for snapshot in snapshots {
            let entry = self.0.entry(snapshot.snapshot_id.clone()).or_insert_with(|| LineageEntry {
                parent_id: Some(snapshot.parent_id.clone()),
                sandbox_id: Some(snapshot.sandbox_id.clone()),
                created_at: Some(snapshot.created_at),
                memory: Some(snapshot.memory),
                added_bytes: Some(snapshot.added_bytes),
                ..LineageEntry::new(snapshot.snapshot_id.clone(), LineageKind::Snapshot)
            });
            (entry.names, entry.deleted) = (Some(snapshot.names.clone()), Some(false));
        }
        // A snapshot whose parent is unknown goes directly below its template.
        for Snapshot { snapshot_id, template_id, .. } in snapshots {
            if self.parent_of(&self.0[snapshot_id]).is_none() {
                self.0.entry(snapshot_id.clone()).and_modify(|entry| entry.parent_id = Some(template_id.clone()));
                self.add(LineageEntry::new(template_id.clone(), LineageKind::Template));
            }
        }
    }

    fn parent_of(&self, entry: &LineageEntry) -> Option<&LineageEntry> {
        self.0.get(entry.parent_id.as_ref()?)
    }

    /// Lists these entries and their descendants as a node does: depth first, and the oldest of siblings first.
    fn below<'a>(&'a self, tops: impl DoubleEndedIterator<Item = &'a LineageEntry>) -> Vec<&'a LineageEntry> {
        let mut children: HashMap<Option<&String>, BTreeSet<(Option<Time>, &str)>> = HashMap::new();
        for (id, entry) in &self.0 {
            children.entry(entry.parent_id.as_ref()).or_default().insert((entry.created_at, id));
        }
        let (mut pending, mut ordered) = (Vec::from_iter(tops.rev()), Vec::new());
        while let Some(entry) = pending.pop() {
            pending.extend(children.remove(&Some(&entry.id)).into_iter().flatten().rev().map(|(_, id)| &self.0[id]));
            ordered.push(entry);
        }
        ordered
    }

    fn whole(&self) -> Vec<&LineageEntry> {
        self.below(self.0.values().filter(|entry| entry.parent_id.is_none()))
    }

    /// Lists an entry with its ancestors and its descendants.
    fn around<'a>(&'a self, entry: &'a LineageEntry) -> Vec<&'a LineageEntry> {
        let mut relatives = Vec::from_iter(std::iter::successors(self.parent_of(entry), |entry| self.parent_of(entry)));
        relatives.reverse();
        relatives.extend(self.below([entry].into_iter()));
        relatives
    }

    fn find(&self, id: &str) -> Option<&LineageEntry> {
        self.0.values().find(|entry| untagged(&entry.id) == untagged(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time(second: i64) -> Time {
        Time(jiff::Timestamp::from_second(second).unwrap())
    }

    fn entry(id: &str, parent: Option<&str>, second: i64, deleted: bool) -> LineageEntry {
        let (parent_id, created_at, deleted) = (parent.map(str::to_owned), Some(time(second)), Some(deleted));
        LineageEntry { parent_id, created_at, deleted, ..LineageEntry::new(id.to_owned(), LineageKind::Snapshot) }
    }

    fn stored(id: &str, parent: &str, template: &str) -> Snapshot {
        Snapshot {
            snapshot_id: id.to_owned(),
            names: vec![id.to_owned()],
            team: None,
            sandbox_id: String::new(),
            template_id: template.to_owned(),
            parent_id: parent.to_owned(),
            created_at: time(4),
            memory: true,
            metadata: BTreeMap::new(),
            added_bytes: 0,
            durability: None,
        }
    }

    fn ids(entries: Vec<&LineageEntry>) -> Vec<&str> {
        entries.into_iter().map(|entry| entry.id.as_str()).collect()
    }

    #[test]
    fn the_parts_of_several_nodes_and_the_store_make_one_tree() {
        let mut tree = Tree::default();
        let first =
            [entry("base", None, 0, false), entry("s", Some("base"), 1, false), entry("z", Some("s"), 2, false)];
        let second =
            [entry("base", None, 0, false), entry("s", Some("base"), 1, true), entry("a", Some("s"), 3, false)];
        first.into_iter().chain(second).for_each(|entry| tree.add(entry));
        assert_eq!(tree.0["s"].deleted, Some(false));

        tree.add_snapshots(&[stored("t", "s", "base"), stored("orphan", "unknown", "other")]);
        assert_eq!(ids(tree.whole()), ["base", "s", "z", "a", "t", "other", "orphan"]);
        assert_eq!(ids(tree.around(&tree.0["a"])), ["base", "s", "a"]);
        assert_eq!(ids(tree.around(&tree.0["s"])), ["base", "s", "z", "a", "t"]);
    }
}
