//! The tree of templates, snapshots, forks and sandboxes, as a flat list.

use std::collections::{BTreeSet, HashMap, HashSet};

use aenv_orchestrator::{CheckpointInfo, CheckpointKind, Error, LineagePosition, Node, SandboxInfo, Team};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Caller, Parameters, untagged};
use super::images::image_name;
use super::views::{self, with};
use super::{Answer, Shared};
use crate::error::ApiError;

#[derive(Deserialize)]
pub struct Filter {
    id: Option<String>,
}

struct Entry {
    id: String,
    parent: Option<String>,
    created_at: Timestamp,
    fields: Value,
}

fn entry(id: String, place: &LineagePosition, created_at: Timestamp, fields: Value) -> Entry {
    let fields = with(fields, json!({"createdAt": views::time(created_at), "addedBytes": place.added_bytes}));
    Entry { id, parent: Some(views::parent_id(place)), created_at, fields }
}

fn of_step(CheckpointInfo { checkpoint: step, name, durability, .. }: &CheckpointInfo) -> Entry {
    let fields = match step.kind {
        CheckpointKind::Fork => json!({"kind": "fork"}),
        CheckpointKind::Snapshot => {
            json!({"kind": "snapshot", "names": name.as_slice(), "memory": step.memory, "deleted": durability.is_none()})
        }
    };
    entry(views::step_id(&step.id), &step.position, step.created_at, with(fields, json!({"sandboxID": step.sandbox})))
}

fn of_template(id: String) -> Entry {
    Entry { id, parent: None, created_at: Timestamp::MIN, fields: json!({"kind": "template"}) }
}

fn of_sandbox(info: &SandboxInfo) -> Entry {
    entry(info.id.clone(), &info.position, info.started_at, json!({"kind": "sandbox", "state": views::state(info)}))
}

/// Depth first. A chain may be far too long for recursion.
fn tree(node: &Node, team: &Team) -> Vec<Entry> {
    // In this order, so that a sandbox that takes a step meanwhile still has its parent listed.
    let (sandboxes, steps) = (node.sandboxes_of(team), node.checkpoints(team));
    let places = sandboxes.iter().map(|info| &info.position).chain(steps.iter().map(|info| &info.checkpoint.position));
    let roots: BTreeSet<String> = node.templates().into_keys().chain(places.map(|place| place.root.clone())).collect();

    let mut entries: Vec<Entry> =
        steps.iter().map(of_step).chain(sandboxes.iter().map(|info| of_sandbox(info))).collect();
    entries.sort_by(|a, b| (b.created_at, &b.id).cmp(&(a.created_at, &a.id)));
    let mut children: HashMap<Option<String>, Vec<Entry>> = HashMap::new();
    for entry in entries {
        children.entry(entry.parent.clone()).or_default().push(entry);
    }
    let (mut pending, mut ordered): (Vec<Entry>, _) = (roots.into_iter().rev().map(of_template).collect(), Vec::new());
    while let Some(entry) = pending.pop() {
        pending.extend(children.remove(&Some(entry.id.clone())).unwrap_or_default());
        ordered.push(entry);
    }
    ordered
}

/// The entry with that id, its descendants and its ancestors.
fn relatives(tree: &[Entry], id: &str) -> HashSet<String> {
    let (mut found, mut wanted) = (HashSet::new(), Some(id));
    for entry in tree {
        if entry.id == id || entry.parent.as_ref().is_some_and(|parent| found.contains(parent)) {
            found.insert(entry.id.clone());
        }
    }
    for entry in tree.iter().rev() {
        if wanted == Some(&entry.id) {
            found.insert(entry.id.clone());
            wanted = entry.parent.as_deref();
        }
    }
    found
}

/// The root that sandboxes get when they are created from `given`, if that is a template's id or name, with any tag.
async fn template_name(node: &Node, team: &Team, given: &str) -> Answer<Option<String>> {
    match node.library().ready(team, given).await {
        Ok(id) => Ok(Some(node.library().template(team, &id).await?.name)),
        Err(Error::UnknownTemplate { .. } | Error::UnknownTag { .. } | Error::Invalid { .. }) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

pub async fn show(
    State(api): Shared,
    Caller(team): Caller,
    Parameters(filter): Parameters<Filter>,
) -> Answer<Json<Value>> {
    let mut tree = tree(&api.node, &team);
    if let Some(given) = &filter.id {
        let name = api
            .node
            .snapshot(&team, untagged(given))
            .map_or_else(|_| untagged(given).to_owned(), |info| info.checkpoint.id.clone());
        let image = image_name(&team, given, None).ok().map(|image| image.reference.to_string());
        let id = match tree.iter().find(|entry| untagged(&entry.id) == name) {
            Some(entry) => entry.id.clone(),
            None => {
                let known_image = image.filter(|image| tree.iter().any(|entry| entry.id == *image));
                template_name(&api.node, &team, &name).await?.or(known_image).ok_or_else(|| {
                    ApiError::new(
                        StatusCode::NOT_FOUND,
                        format!("no sandbox, snapshot or template '{given}' was found"),
                    )
                })?
            }
        };
        if tree.iter().all(|entry| entry.id != id) {
            // A template that nothing has been made from.
            tree.push(of_template(id.clone()));
        }
        let kept = relatives(&tree, &id);
        tree.retain(|entry| kept.contains(&entry.id));
    }
    let view = |entry: Entry| with(json!({"id": entry.id, "parentID": entry.parent}), entry.fields);
    Ok(Json(tree.into_iter().map(view).collect()))
}
