//! Snapshots, their names, and what each sandbox and snapshot came from.
//!
//! A snapshot and the capture behind a fork are both steps. A step that has no data of its own, being a fork's or
//! deleted, stays for as long as something descends from it. So does a copy of a step that another node took.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, Table};
use crate::create::RequestKey;
use crate::error::{Error, Result};
use crate::storage::{Durability, Found, Kept};
use crate::team::Team;

/// The most steps that travel with a record to another node.
const SHARED_ANCESTORS: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StepKind {
    Snapshot,
    Fork,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    pub id: String,
    #[serde(default)]
    pub team: Team,
    pub kind: StepKind,
    /// The sandbox that was captured.
    pub sandbox: String,
    pub place: Place,
    pub created_at: Timestamp,
    pub memory: bool,
    /// Only what the request for the snapshot gave, and none of the sandbox's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) request_key: Option<RequestKey>,
}

impl Step {
    pub fn idempotency_key(&self) -> Option<&str> {
        self.request_key.as_ref().map(|request| request.key.as_str())
    }
}

/// Where something is in the tree.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Place {
    /// The template at the root.
    pub root: String,
    /// The nearest step above, if there is one.
    pub parent: Option<String>,
    /// What captures have stored since then.
    pub added_bytes: u64,
}

/// A step as it is now.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StepInfo {
    pub step: Arc<Step>,
    pub name: Option<String>,
    /// `None` for a fork, and for a snapshot that was deleted.
    pub durability: Option<Durability>,
}

/// All that it takes to start a sandbox from a template, a snapshot or a fork. It keeps both the data and the step.
#[derive(Clone)]
pub(crate) struct Origin {
    pub kept: Arc<Kept>,
    pub root: String,
    pub step: Option<Arc<Step>>,
    pub env: BTreeMap<String, String>,
}

impl Origin {
    pub fn place(&self) -> Place {
        Place { root: self.root.clone(), parent: self.step.as_ref().map(|step| step.id.clone()), added_bytes: 0 }
    }
}

#[derive(Serialize, Deserialize)]
struct Row {
    step: Step,
    /// The key of a snapshot's manifest.
    manifest: Option<String>,
    #[serde(default)]
    is_foreign: bool,
    env: BTreeMap<String, String>,
}

struct Entry {
    /// Whoever holds a clone keeps the entry.
    step: Arc<Step>,
    name: Option<String>,
    content: Option<(Arc<Kept>, BTreeMap<String, String>)>,
    /// Another node took it, and the store may have its content.
    is_foreign: bool,
}

impl Entry {
    fn info(&self) -> StepInfo {
        let durability = self.content.as_ref().map(|(kept, _)| kept.durability());
        // A copy, which keeps nothing.
        StepInfo { step: Step::clone(&self.step).into(), name: self.name.clone(), durability }
    }
}

#[derive(Default)]
struct Tree {
    entries: HashMap<String, Entry>,
    /// The names are scoped by their teams.
    ids_by_name: HashMap<String, String>,
}

impl Tree {
    fn snapshot(&self, team: &Team, id_or_name: &str) -> Result<&Entry> {
        let live = |id: &str| self.entries.get(id).filter(|entry| entry.content.is_some());
        live(id_or_name)
            .or_else(|| live(self.ids_by_name.get(&team.scope(id_or_name))?))
            .filter(|entry| team.sees(&entry.step.team))
            .ok_or_else(|| Error::UnknownSnapshot(id_or_name.to_owned()))
    }

    fn name(&mut self, id: &str, team: &Team, name: String) {
        let former = self.ids_by_name.insert(team.scope(&name), id.to_owned());
        for (id, name) in [(former.as_deref(), None), (Some(id), Some(name))] {
            if let Some(entry) = id.and_then(|id| self.entries.get_mut(id)) {
                entry.name = name;
            }
        }
    }

    /// That step and those above it, nearest first.
    fn ancestry(&self, id: Option<&str>) -> impl Iterator<Item = &Entry> {
        let first = id.and_then(|id| self.entries.get(id));
        std::iter::successors(first, |entry| self.entries.get(entry.step.place.parent.as_ref()?))
    }

    fn needed(&self) -> HashSet<&String> {
        let mut needed = HashSet::new();
        for entry in self.entries.values().filter(|entry| entry.content.is_some() || Arc::strong_count(&entry.step) > 1)
        {
            let mut next = Some(entry);
            while let Some(entry) = next.filter(|entry| needed.insert(&entry.step.id)) {
                next = entry.step.place.parent.as_ref().and_then(|parent| self.entries.get(parent));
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
    /// Held while steps are pruned or imported, as an import may need one that is about to go.
    pruning: tokio::sync::Mutex<()>,
}

impl Lineage {
    pub async fn open(catalog: Catalog, found: &Found) -> Result<Self> {
        let mut tree = Tree::default();
        for (id, Row { step, manifest, is_foreign, env }) in catalog.all::<_, Vec<_>>(Table::Steps).await? {
            let content = manifest.and_then(|key| Some((found.get(&key)?.clone(), env)));
            tree.entries.insert(id, Entry { step: step.into(), name: None, content, is_foreign });
        }
        for (name, id) in catalog.all::<String, Vec<_>>(Table::Names).await? {
            let (team, name) = Team::unscope(&name);
            if tree.snapshot(&team, &id).is_ok() {
                tree.name(&id, &team, name.to_owned());
            }
        }
        Ok(Self { catalog, tree: tree.into(), changing: Default::default(), pruning: Default::default() })
    }

    /// `origin` must have its step. A snapshot's manifest must be recorded. A name that is taken moves.
    pub async fn add(&self, origin: &Origin, name: Option<String>) -> Result<StepInfo> {
        let step = origin.step.clone().expect("only a template has no step");
        let content = (step.kind == StepKind::Snapshot).then(|| (origin.kept.clone(), origin.env.clone()));
        let (manifest, env) =
            content.as_ref().map(|(kept, env)| (Some(kept.key.clone()), env.clone())).unwrap_or_default();
        let row = Row { step: Step::clone(&step), manifest, is_foreign: false, env };

        let _changing = self.changing.lock().await;
        let mut rows = vec![(Table::Steps, step.id.clone(), serde_json::to_string(&row)?)];
        if let Some(name) = &name {
            rows.push((Table::Names, step.team.scope(name), serde_json::to_string(&step.id)?));
        }
        self.catalog.put_all(rows).await?;
        let mut tree = self.tree.write();
        tree.entries.insert(step.id.clone(), Entry { step: step.clone(), name: None, content, is_foreign: false });
        if let Some(name) = name {
            tree.name(&step.id, &step.team, name);
        }
        Ok(tree.entries[&step.id].info())
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        let _changing = self.changing.lock().await;
        let StepInfo { step, name, .. } = self.snapshot(&Team::OPERATOR, id)?;
        let name = name.map(|name| step.team.scope(&name));
        let row = Row { step: Step::clone(&step), manifest: None, is_foreign: false, env: BTreeMap::new() };
        self.catalog.put(Table::Steps, &step.id, &row).await?;
        {
            let mut tree = self.tree.write();
            tree.entries.entry(step.id.clone()).and_modify(|entry| (entry.name, entry.content) = (None, None));
            name.as_ref().map(|name| tree.ids_by_name.remove(name));
        }
        if let Some(name) = name {
            // A name without a snapshot is ignored.
            let _ = self.catalog.delete(Table::Names, &name).await;
        }
        Ok(())
    }

    pub fn snapshot(&self, team: &Team, id_or_name: &str) -> Result<StepInfo> {
        self.tree.read().snapshot(team, id_or_name).map(Entry::info)
    }

    pub fn origin(&self, team: &Team, id_or_name: &str) -> Result<Origin> {
        let tree = self.tree.read();
        let Entry { step, content, .. } = tree.snapshot(team, id_or_name)?;
        let (kept, env) = content.clone().expect("a snapshot has content");
        Ok(Origin { kept, root: step.place.root.clone(), step: Some(step.clone()), env })
    }

    /// For a snapshot whose name another node has moved or deleted.
    pub async fn unname(&self, id: &str) -> Result<()> {
        let _changing = self.changing.lock().await;
        let Ok(StepInfo { step, name: Some(name), .. }) = self.snapshot(&Team::OPERATOR, id) else { return Ok(()) };
        let name = step.team.scope(&name);
        self.catalog.delete(Table::Names, &name).await?;
        let mut tree = self.tree.write();
        tree.ids_by_name.remove(&name);
        tree.entries.entry(step.id.clone()).and_modify(|entry| entry.name = None);
        Ok(())
    }

    /// The ids of the snapshots that may still exist, from that step upwards.
    pub fn snapshots_above(&self, id: Option<&str>) -> Vec<String> {
        let may_exist =
            |entry: &&Entry| entry.content.is_some() || entry.is_foreign && entry.step.kind == StepKind::Snapshot;
        self.tree.read().ancestry(id).filter(may_exist).map(|entry| entry.step.id.clone()).collect()
    }

    /// That step and the nearest above it, for another node to import.
    pub fn export(&self, id: Option<&str>) -> Vec<Step> {
        let bare = |entry: &Entry| Step { metadata: BTreeMap::new(), request_key: None, ..Step::clone(&entry.step) };
        self.tree.read().ancestry(id).take(SHARED_ANCESTORS).map(bare).collect()
    }

    /// Adds the steps that it lacks. They stay for as long as the result does, which is the first of them.
    pub async fn import(&self, mut steps: Vec<Step>) -> Result<Option<Arc<Step>>> {
        let Some(first) = steps.first().map(|step| step.id.clone()) else { return Ok(None) };
        let _pruning = self.pruning.lock().await;
        steps.truncate(steps.iter().position(|step| self.pin(&step.id).is_some()).unwrap_or(steps.len()));
        if let Some(last) = steps.last_mut() {
            last.place.parent.take_if(|parent| self.pin(parent).is_none());
            let row = |step: &Step| -> Result<_> {
                let row = Row { step: step.clone(), manifest: None, is_foreign: true, env: BTreeMap::new() };
                Ok((Table::Steps, step.id.clone(), serde_json::to_string(&row)?))
            };
            self.catalog.put_all(steps.iter().map(row).collect::<Result<Vec<_>>>()?).await?;
        }
        let entry =
            |step: Step| (step.id.clone(), Entry { step: step.into(), name: None, content: None, is_foreign: true });
        self.tree.write().entries.extend(steps.into_iter().map(entry));
        Ok(self.pin(&first))
    }

    /// The step stays for as long as the result does.
    pub fn pin(&self, id: &str) -> Option<Arc<Step>> {
        self.tree.read().entries.get(id).map(|entry| entry.step.clone())
    }

    /// In no order.
    pub fn steps(&self) -> Vec<StepInfo> {
        let tree = self.tree.read();
        tree.needed().into_iter().map(|id| tree.entries[id].info()).collect()
    }

    /// Forgets the steps that nothing descends from.
    pub async fn prune(&self) -> Result<()> {
        let _pruning = self.pruning.lock().await;
        let dead: Vec<String> = {
            let tree = self.tree.read();
            let needed = tree.needed();
            tree.entries.keys().filter(|id| !needed.contains(id)).cloned().collect()
        };
        for id in dead {
            self.catalog.delete(Table::Steps, &id).await?;
            self.tree.write().entries.remove(&id);
        }
        Ok(())
    }
}
