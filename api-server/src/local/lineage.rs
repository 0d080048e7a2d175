//! The tree of templates, snapshots, forks and sandboxes, as a flat list.

use std::collections::{BTreeSet, HashMap, HashSet};

use aenv_api_types::{LineageEntry, LineageKind, Time, untagged};
use aenv_orchestrator::{
    CheckpointInfo, CheckpointKind, Error, LineagePosition, Node, SandboxInfo, Team, TemplateError,
};
use http::StatusCode;
use jiff::Timestamp;

use crate::control::validate::image_name;
use crate::control::{Answer, ApiError, views};

fn entry(id: String, kind: LineageKind, position: &LineagePosition, created_at: Timestamp) -> LineageEntry {
    LineageEntry {
        parent_id: Some(views::parent_id(position)),
        created_at: Some(Time(created_at)),
        added_bytes: Some(position.added_bytes),
        ..LineageEntry::new(id, kind)
    }
}

fn of_checkpoint(CheckpointInfo { checkpoint, name, durability }: &CheckpointInfo) -> LineageEntry {
    let common = |kind| LineageEntry {
        sandbox_id: Some(checkpoint.sandbox.to_string()),
        ..entry(views::snapshot_id(&checkpoint.id), kind, &checkpoint.position, checkpoint.created_at)
    };
    match checkpoint.kind {
        CheckpointKind::Fork => common(LineageKind::Fork),
        CheckpointKind::Snapshot => LineageEntry {
            names: Some(name.as_slice().to_vec()),
            memory: Some(checkpoint.memory),
            deleted: Some(durability.is_none()),
            ..common(LineageKind::Snapshot)
        },
    }
}

fn of_template(id: String) -> LineageEntry {
    LineageEntry::new(id, LineageKind::Template)
}

fn of_sandbox(info: &SandboxInfo) -> LineageEntry {
    LineageEntry {
        state: Some(views::state(info)),
        ..entry(info.id.to_string(), LineageKind::Sandbox, &info.position, info.started_at)
    }
}

/// Lists the entries depth first. A chain may be far too long for recursion.
fn tree(node: &Node, team: &Team) -> Vec<LineageEntry> {
    // Sandboxes are read first, so that a sandbox that takes a checkpoint meanwhile still has its parent listed.
    let (sandboxes, checkpoints) = (node.sandboxes.visible_to(team), node.snapshots.checkpoints(team));
    let positions =
        sandboxes.iter().map(|info| &info.position).chain(checkpoints.iter().map(|info| &info.checkpoint.position));
    let roots: BTreeSet<String> =
        node.templates.built_in_states().into_keys().chain(positions.map(|position| position.root.clone())).collect();

    let mut entries: Vec<LineageEntry> =
        checkpoints.iter().map(of_checkpoint).chain(sandboxes.iter().map(|info| of_sandbox(info))).collect();
    entries.sort_by(|a, b| (b.created_at, &b.id).cmp(&(a.created_at, &a.id)));
    let mut children: HashMap<Option<String>, Vec<LineageEntry>> = HashMap::new();
    for entry in entries {
        children.entry(entry.parent_id.clone()).or_default().push(entry);
    }
    let (mut pending, mut ordered): (Vec<LineageEntry>, _) =
        (roots.into_iter().rev().map(of_template).collect(), Vec::new());
    while let Some(entry) = pending.pop() {
        pending.extend(children.remove(&Some(entry.id.clone())).unwrap_or_default());
        ordered.push(entry);
    }
    ordered
}

/// The entry with that id, its descendants and its ancestors.
fn relatives(tree: &[LineageEntry], id: &str) -> HashSet<String> {
    let (mut found, mut wanted) = (HashSet::new(), Some(id));
    for entry in tree {
        if entry.id == id || entry.parent_id.as_ref().is_some_and(|parent| found.contains(parent)) {
            found.insert(entry.id.clone());
        }
    }
    for entry in tree.iter().rev() {
        if wanted == Some(&entry.id) {
            found.insert(entry.id.clone());
            wanted = entry.parent_id.as_deref();
        }
    }
    found
}

/// The root that sandboxes get when they are created from `given`, if that is a template's id or name, with any tag.
async fn template_name(node: &Node, team: &Team, given: &str) -> Answer<Option<String>> {
    match node.templates.ready(team, given).await {
        Ok(id) => Ok(Some(node.templates.template(team, &id).await?.name)),
        Err(
            Error::Template(TemplateError::NotFound { .. } | TemplateError::TagNotFound { .. }) | Error::Invalid { .. },
        ) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Lists the whole tree, or only the relatives of what `given` names.
pub async fn list(node: &Node, team: &Team, given: Option<&str>) -> Answer<Vec<LineageEntry>> {
    let mut tree = tree(node, team);
    let Some(given) = given else { return Ok(tree) };
    let snapshot = node.snapshots.get_local(team, untagged(given));
    let name = snapshot.map_or_else(|_| untagged(given).to_owned(), |info| info.checkpoint.id.to_string());
    let id = match tree.iter().find(|entry| untagged(&entry.id) == name) {
        Some(entry) => entry.id.clone(),
        None => {
            let image = image_name(team, given, None).ok().map(|image| image.reference.to_string());
            let known_image = image.filter(|image| tree.iter().any(|entry| entry.id == *image));
            template_name(node, team, &name).await?.or(known_image).ok_or_else(|| {
                ApiError::new(StatusCode::NOT_FOUND, format!("no sandbox, snapshot or template '{given}' was found"))
            })?
        }
    };
    if tree.iter().all(|entry| entry.id != id) {
        // Nothing has been made from this template yet.
        tree.push(of_template(id.clone()));
    }
    let related = relatives(&tree, &id);
    tree.retain(|entry| related.contains(&entry.id));
    Ok(tree)
}
