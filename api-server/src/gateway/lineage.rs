//! One lineage from those of many nodes. Each knows its own steps and sandboxes, and the steps above them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use aenv_cluster::Key;
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::wire::TeamName;
use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Gateway;
use super::call::{Call, from_json};
use super::listings::ask_all;
use crate::api::extract::untagged;
use crate::api::{Answer, views};

fn text<'a>(entry: &'a Value, field: &str) -> &'a str {
    entry[field].as_str().unwrap_or_default()
}

/// The entries by id.
#[derive(Default)]
struct Tree(BTreeMap<String, Value>);

impl Tree {
    /// To all nodes but its own, a snapshot looks deleted.
    fn add(&mut self, entry: Value) {
        if entry["deleted"] != true || !self.0.contains_key(text(&entry, "id")) {
            self.0.insert(text(&entry, "id").to_owned(), entry);
        }
    }

    /// The store also has the snapshots of nodes that have gone, and knows what each is called now.
    fn add_snapshots(&mut self, snapshots: &[Value]) {
        for snapshot in snapshots {
            let id = text(snapshot, "snapshotID");
            let entry = self.0.entry(id.to_owned()).or_insert_with(|| {
                let fields = ["parentID", "sandboxID", "createdAt", "memory", "addedBytes"];
                let fields = Value::from_iter(fields.map(|field| (field, snapshot[field].clone())));
                views::with(json!({"id": id, "kind": "snapshot"}), fields)
            });
            (entry["names"], entry["deleted"]) = (snapshot["names"].clone(), false.into());
        }
        for snapshot in snapshots {
            let (id, root) = (text(snapshot, "snapshotID"), text(snapshot, "templateID"));
            if !self.0.contains_key(text(&self.0[id], "parentID")) {
                self.0.entry(id.to_owned()).and_modify(|entry| entry["parentID"] = root.into());
                self.add(json!({"id": root, "parentID": null, "kind": "template"}));
            }
        }
    }

    /// Depth first, and the oldest of siblings first, as on one node.
    fn below<'a>(&'a self, tops: impl DoubleEndedIterator<Item = &'a Value>) -> Vec<&'a Value> {
        let mut children: HashMap<&str, BTreeSet<(&str, &str)>> = HashMap::new();
        for (id, entry) in &self.0 {
            children.entry(text(entry, "parentID")).or_default().insert((text(entry, "createdAt"), id));
        }
        let (mut pending, mut ordered) = (Vec::from_iter(tops.rev()), Vec::new());
        while let Some(entry) = pending.pop() {
            pending.extend(children.remove(text(entry, "id")).into_iter().flatten().rev().map(|(_, id)| &self.0[id]));
            ordered.push(entry);
        }
        ordered
    }

    fn whole(&self) -> Vec<&Value> {
        self.below(self.0.values().filter(|entry| entry["parentID"].is_null()))
    }

    /// With its ancestors and its descendants.
    fn around<'a>(&'a self, entry: &'a Value) -> Vec<&'a Value> {
        let parent_of = |entry: &Value| self.0.get(text(entry, "parentID"));
        let mut relatives = Vec::from_iter(std::iter::successors(parent_of(entry), |entry| parent_of(entry)));
        relatives.reverse();
        relatives.extend(self.below([entry].into_iter()));
        relatives
    }

    fn find(&self, given: &str) -> Option<&Value> {
        self.0.values().find(|entry| untagged(text(entry, "id")) == untagged(given))
    }
}

impl Gateway {
    pub async fn lineage(&self, call: &Call) -> Answer<Response> {
        #[derive(Deserialize)]
        struct Filter {
            id: Option<String>,
        }
        self.nodes_of(call).await?;
        let (ways, mut tree, mut sandboxes) = (self.reachable().await?, Tree::default(), HashSet::new());
        let wanted = call.query::<Filter>()?.id;
        for (way, reply) in ways.iter().zip(ask_all(&ways, &call.with_parameter("id", None)?).await) {
            for entry in reply.checked()?.json::<Vec<Value>>()? {
                // Several nodes may have a copy of a pause.
                let is_its_own =
                    || self.cluster.read().directory.find(text(&entry, "id")).is_some_and(|(slot, _)| slot == way.slot);
                if entry["kind"] != "sandbox" || sandboxes.insert(text(&entry, "id").to_owned()) || is_its_own() {
                    tree.add(entry);
                }
            }
        }
        let any = self.cluster.home(Key(rand::random())).await?;
        // Without the store, the nodes' own word must do.
        if let Ok(snapshots) = any.rpc().list_snapshots(TeamName { team: call.team.to_string() }).await.into_reply() {
            tree.add_snapshots(&from_json::<Vec<Value>>(&snapshots.json)?);
        }

        let Some(given) = wanted else { return Ok(Json(tree.whole()).into_response()) };
        if let Some(entry) = tree.find(&given) {
            return Ok(Json(tree.around(entry)).into_response());
        }
        let snapshot = self.find_snapshot(call, &given).await?;
        let id = match snapshot.status {
            // Nodes know a template's other names, and say what is wrong with the rest.
            StatusCode::NOT_FOUND => {
                let replies = ask_all(&ways, &call.to(Method::GET, &call.uri.to_string())?).await;
                let best = replies.into_iter().min_by_key(|reply| reply.status).expect("a node can be reached");
                best.checked()?.json::<Value>()?[0]["id"].take()
            }
            _ => snapshot.checked()?.json::<Value>()?["snapshotID"].take(),
        };
        let entry = id.as_str().and_then(|id| tree.find(id));
        Ok(Json(entry.map(|entry| tree.around(entry)).unwrap_or_default()).into_response())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(id: &str, parent: Option<&str>, time: &str, deleted: bool) -> Value {
        json!({"id": id, "parentID": parent, "createdAt": time, "deleted": deleted})
    }

    fn ids(entries: Vec<&Value>) -> Vec<&str> {
        entries.into_iter().map(|entry| text(entry, "id")).collect()
    }

    #[test]
    fn the_parts_of_several_nodes_and_the_store_make_one_tree() {
        let mut tree = Tree::default();
        let first =
            [entry("base", None, "", false), entry("s", Some("base"), "1", false), entry("z", Some("s"), "2", false)];
        let second =
            [entry("base", None, "", false), entry("s", Some("base"), "1", true), entry("a", Some("s"), "3", false)];
        first.into_iter().chain(second).for_each(|entry| tree.add(entry));
        assert_eq!(tree.0["s"]["deleted"], false);

        let stored = |id, parent, root| json!({"snapshotID": id, "parentID": parent, "templateID": root, "createdAt": "4", "names": [id]});
        tree.add_snapshots(&[stored("t", "s", "base"), stored("orphan", "unknown", "other")]);
        assert_eq!(ids(tree.whole()), ["base", "s", "z", "a", "t", "other", "orphan"]);
        assert_eq!(ids(tree.around(&tree.0["a"])), ["base", "s", "a"]);
        assert_eq!(ids(tree.around(&tree.0["s"])), ["base", "s", "z", "a", "t"]);
    }
}
