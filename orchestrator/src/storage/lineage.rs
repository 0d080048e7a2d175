//! Snapshots, their names, and what each sandbox and snapshot came from.
//!
//! A snapshot and the capture behind a fork are both checkpoints. A checkpoint that has no data of its own, being a fork's or
//! deleted, stays for as long as something descends from it. So does a copy of a checkpoint that another node took.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::manifests::{Durability, LoadedManifests, ManifestRef};
use crate::catalog::{Catalog, Table};
use crate::concurrency::{Pinnable, Pinned};
use crate::model::{Checkpoint, CheckpointId, CheckpointKind, LineagePosition, Result, SnapshotError, Team};

/// The most checkpoints that travel with a record to another node.
const SHARED_ANCESTORS: usize = 1024;

/// A checkpoint as it is now.
#[derive(Debug, Clone)]
pub struct CheckpointInfo {
    pub checkpoint: Arc<Checkpoint>,
    pub name: Option<String>,
    /// `None` for a fork, and for a snapshot that was deleted.
    pub durability: Option<Durability>,
}

/// All that it takes to start a sandbox from a template, a snapshot or a fork. It keeps both the data and the checkpoint.
#[derive(Clone)]
pub(crate) struct Origin {
    pub manifest_ref: ManifestRef,
    /// The template or image at the root of the lineage.
    pub root: String,
    pub checkpoint: Option<Pinned<Checkpoint>>,
    pub env: BTreeMap<String, String>,
}

impl Origin {
    pub fn position(&self) -> LineagePosition {
        LineagePosition {
            root: self.root.clone(),
            parent: self.checkpoint.as_ref().map(|checkpoint| checkpoint.id.clone()),
            added_bytes: 0,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Row {
    #[serde(rename = "step")]
    checkpoint: Checkpoint,
    /// The key of a snapshot's manifest.
    manifest: Option<String>,
    #[serde(default)]
    is_foreign: bool,
    env: BTreeMap<String, String>,
}

struct Entry {
    /// The entry stays while this is pinned.
    checkpoint: Pinnable<Checkpoint>,
    name: Option<String>,
    content: Option<(ManifestRef, BTreeMap<String, String>)>,
    /// Another node took it, and the store may have its content.
    is_foreign: bool,
}

impl Entry {
    fn info(&self) -> CheckpointInfo {
        let durability = self.content.as_ref().map(|(manifest_ref, _)| manifest_ref.durability());
        CheckpointInfo { checkpoint: self.checkpoint.value(), name: self.name.clone(), durability }
    }
}

#[derive(Default)]
struct Tree {
    entries: HashMap<CheckpointId, Entry>,
    /// The names are scoped by their teams.
    ids_by_name: HashMap<String, CheckpointId>,
}

impl Tree {
    fn snapshot(&self, team: &Team, id_or_name: &str) -> Result<&Entry> {
        let live = |id: &str| self.entries.get(id).filter(|entry| entry.content.is_some());
        live(id_or_name)
            .or_else(|| live(self.ids_by_name.get(&team.scope(id_or_name))?))
            .filter(|entry| team.sees(&entry.checkpoint.team))
            .ok_or_else(|| SnapshotError::NotFound(id_or_name.to_owned()).into())
    }

    fn name(&mut self, id: &CheckpointId, team: &Team, name: String) {
        let former = self.ids_by_name.insert(team.scope(&name), id.clone());
        for (id, name) in [(former.as_ref(), None), (Some(id), Some(name))] {
            if let Some(entry) = id.and_then(|id| self.entries.get_mut(id)) {
                entry.name = name;
            }
        }
    }

    /// That checkpoint and those above it, nearest first.
    fn ancestry(&self, id: Option<&CheckpointId>) -> impl Iterator<Item = &Entry> {
        let first = id.and_then(|id| self.entries.get(id));
        std::iter::successors(first, |entry| self.entries.get(entry.checkpoint.position.parent.as_ref()?))
    }

    fn needed(&self) -> HashSet<&CheckpointId> {
        let mut needed = HashSet::new();
        for entry in self.entries.values().filter(|entry| entry.content.is_some() || entry.checkpoint.is_pinned()) {
            let mut next = Some(entry);
            while let Some(entry) = next.filter(|entry| needed.insert(&entry.checkpoint.id)) {
                next = entry.checkpoint.position.parent.as_ref().and_then(|parent| self.entries.get(parent));
            }
        }
        needed
    }
}

pub(crate) struct Lineage {
    catalog: Catalog,
    tree: RwLock<Tree>,
    /// Held while names or snapshots change, so that the catalog and the tree agree on the order.
    changing: tokio::sync::Mutex<()>,
    /// Held while checkpoints are pruned or imported, as an import may need one that is about to go.
    pruning: tokio::sync::Mutex<()>,
}

impl Lineage {
    pub async fn open(catalog: Catalog, found: &LoadedManifests) -> Result<Self> {
        let mut tree = Tree::default();
        for (id, Row { checkpoint, manifest, is_foreign, env }) in catalog.all::<_, Vec<_>>(Table::Checkpoints).await? {
            let content = manifest.and_then(|key| Some((found.get(&key)?.clone(), env)));
            tree.entries.insert(
                CheckpointId::new(id),
                Entry { checkpoint: Pinnable::new(checkpoint), name: None, content, is_foreign },
            );
        }
        for (name, id) in catalog.all::<CheckpointId, Vec<_>>(Table::Names).await? {
            let (team, name) = Team::unscope(&name);
            if tree.snapshot(&team, &id).is_ok() {
                tree.name(&id, &team, name.to_owned());
            }
        }
        Ok(Self { catalog, tree: tree.into(), changing: Default::default(), pruning: Default::default() })
    }

    /// `origin` must have its checkpoint. A snapshot's manifest must be recorded. A name that is taken moves.
    pub async fn add(&self, origin: &Origin, name: Option<String>) -> Result<CheckpointInfo> {
        let checkpoint = origin.checkpoint.clone().expect("only a template has no checkpoint");
        let content =
            (checkpoint.kind == CheckpointKind::Snapshot).then(|| (origin.manifest_ref.clone(), origin.env.clone()));
        let (manifest, env) = content
            .as_ref()
            .map(|(manifest_ref, env)| (Some(manifest_ref.key.clone()), env.clone()))
            .unwrap_or_default();
        let row = Row { checkpoint: Checkpoint::clone(&checkpoint), manifest, is_foreign: false, env };

        let _changing = self.changing.lock().await;
        let mut rows = vec![(Table::Checkpoints, checkpoint.id.to_string(), serde_json::to_string(&row)?)];
        if let Some(name) = &name {
            rows.push((Table::Names, checkpoint.team.scope(name), serde_json::to_string(&checkpoint.id)?));
        }
        self.catalog.put_all(rows).await?;
        let mut tree = self.tree.write();
        tree.entries.insert(
            checkpoint.id.clone(),
            Entry { checkpoint: checkpoint.pinnable(), name: None, content, is_foreign: false },
        );
        if let Some(name) = name {
            tree.name(&checkpoint.id, &checkpoint.team, name);
        }
        Ok(tree.entries[&checkpoint.id].info())
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        let _changing = self.changing.lock().await;
        let CheckpointInfo { checkpoint, name, .. } = self.snapshot(&Team::Operator, id)?;
        let name = name.map(|name| checkpoint.team.scope(&name));
        let row =
            Row { checkpoint: Checkpoint::clone(&checkpoint), manifest: None, is_foreign: false, env: BTreeMap::new() };
        self.catalog.put(Table::Checkpoints, &checkpoint.id, &row).await?;
        {
            let mut tree = self.tree.write();
            tree.entries.entry(checkpoint.id.clone()).and_modify(|entry| (entry.name, entry.content) = (None, None));
            name.as_ref().map(|name| tree.ids_by_name.remove(name));
        }
        if let Some(name) = name {
            // A name without a snapshot is ignored.
            let _ = self.catalog.delete(Table::Names, &name).await;
        }
        Ok(())
    }

    pub fn snapshot(&self, team: &Team, id_or_name: &str) -> Result<CheckpointInfo> {
        self.tree.read().snapshot(team, id_or_name).map(Entry::info)
    }

    pub fn origin(&self, team: &Team, id_or_name: &str) -> Result<Origin> {
        let tree = self.tree.read();
        let Entry { checkpoint, content, .. } = tree.snapshot(team, id_or_name)?;
        let (manifest_ref, env) = content.clone().expect("a snapshot has content");
        Ok(Origin { manifest_ref, root: checkpoint.position.root.clone(), checkpoint: Some(checkpoint.pin()), env })
    }

    /// Takes the name from a snapshot after another node has moved or deleted that name.
    pub async fn unname(&self, id: &CheckpointId) -> Result<()> {
        let _changing = self.changing.lock().await;
        let Ok(CheckpointInfo { checkpoint, name: Some(name), .. }) = self.snapshot(&Team::Operator, id) else {
            return Ok(());
        };
        let name = checkpoint.team.scope(&name);
        self.catalog.delete(Table::Names, &name).await?;
        let mut tree = self.tree.write();
        tree.ids_by_name.remove(&name);
        tree.entries.entry(checkpoint.id.clone()).and_modify(|entry| entry.name = None);
        Ok(())
    }

    /// The ids of the snapshots that may still exist, from that checkpoint upwards.
    pub fn snapshots_above(&self, id: Option<&CheckpointId>) -> Vec<CheckpointId> {
        let may_exist = |entry: &&Entry| {
            entry.content.is_some() || entry.is_foreign && entry.checkpoint.kind == CheckpointKind::Snapshot
        };
        self.tree.read().ancestry(id).filter(may_exist).map(|entry| entry.checkpoint.id.clone()).collect()
    }

    /// That checkpoint and the nearest above it, for another node to import.
    pub fn export(&self, id: Option<&CheckpointId>) -> Vec<Checkpoint> {
        let bare = |entry: &Entry| Checkpoint {
            metadata: BTreeMap::new(),
            request_key: None,
            ..Checkpoint::clone(&entry.checkpoint)
        };
        self.tree.read().ancestry(id).take(SHARED_ANCESTORS).map(bare).collect()
    }

    /// Adds the checkpoints that it lacks. They stay for as long as the result does, which is the first of them.
    pub async fn import(&self, mut checkpoints: Vec<Checkpoint>) -> Result<Option<Pinned<Checkpoint>>> {
        let Some(first) = checkpoints.first().map(|checkpoint| checkpoint.id.clone()) else { return Ok(None) };
        let _pruning = self.pruning.lock().await;
        checkpoints.truncate(
            checkpoints.iter().position(|checkpoint| self.pin(&checkpoint.id).is_some()).unwrap_or(checkpoints.len()),
        );
        if let Some(last) = checkpoints.last_mut() {
            last.position.parent.take_if(|parent| self.pin(parent).is_none());
            let row = |checkpoint: &Checkpoint| -> Result<_> {
                let row =
                    Row { checkpoint: checkpoint.clone(), manifest: None, is_foreign: true, env: BTreeMap::new() };
                Ok((Table::Checkpoints, checkpoint.id.to_string(), serde_json::to_string(&row)?))
            };
            self.catalog.put_all(checkpoints.iter().map(row).collect::<Result<Vec<_>>>()?).await?;
        }
        let entry = |checkpoint: Checkpoint| {
            (
                checkpoint.id.clone(),
                Entry { checkpoint: Pinnable::new(checkpoint), name: None, content: None, is_foreign: true },
            )
        };
        self.tree.write().entries.extend(checkpoints.into_iter().map(entry));
        Ok(self.pin(&first))
    }

    /// The checkpoint stays for as long as the result does.
    pub fn pin(&self, id: &CheckpointId) -> Option<Pinned<Checkpoint>> {
        self.tree.read().entries.get(id).map(|entry| entry.checkpoint.pin())
    }

    /// Lists all checkpoints in no particular order.
    pub fn checkpoints(&self) -> Vec<CheckpointInfo> {
        let tree = self.tree.read();
        tree.needed().into_iter().map(|id| tree.entries[id].info()).collect()
    }

    /// Forgets the checkpoints that nothing descends from.
    pub async fn prune(&self) -> Result<()> {
        let _pruning = self.pruning.lock().await;
        let dead: Vec<CheckpointId> = {
            let tree = self.tree.read();
            let needed = tree.needed();
            tree.entries.keys().filter(|id| !needed.contains(id)).cloned().collect()
        };
        for id in dead {
            self.catalog.delete(Table::Checkpoints, &id).await?;
            self.tree.write().entries.remove(&id);
        }
        Ok(())
    }
}

#[test]
fn stored_records_keep_their_fields() {
    use crate::model::samples;

    samples::assert_table::<Row>("Steps");
}
