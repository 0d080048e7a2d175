//! The node's sandboxes, indexed so that no call has to look at all of them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use parking_lot::RwLock;
use tokio::sync::broadcast;

use super::Sandbox;
use crate::model::{SandboxId, SandboxInfo, Team};

/// When it started, in nanoseconds since 1970, and its id.
pub type Position = (i128, String);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Label {
    Any,
    Team(Team),
    Paused(bool),
    PausedOf(Team),
    /// Paused by a drain, until a node has room.
    Evicted,
    Metadata(String, String),
    Volume(String),
    RequestKey(Team, String),
}

fn labels(info: &SandboxInfo) -> Vec<Label> {
    let mut labels = vec![Label::Any, Label::Team(info.team.clone()), Label::Paused(info.is_paused())];
    labels.extend(info.is_paused().then(|| Label::PausedOf(info.team.clone())));
    labels.extend(info.evicted.as_ref().map(|_| Label::Evicted));
    labels.extend(info.metadata.iter().map(|(key, value)| Label::Metadata(key.clone(), value.clone())));
    labels.extend(info.volumes.iter().map(|mount| Label::Volume(mount.id.clone())));
    labels.extend(info.request_key.iter().map(|own| Label::RequestKey(info.team.clone(), own.key.clone())));
    labels
}

pub(crate) struct SandboxIndex {
    tables: RwLock<Tables>,
    pub changes: broadcast::Sender<Arc<str>>,
}

impl Default for SandboxIndex {
    fn default() -> Self {
        Self { tables: RwLock::default(), changes: broadcast::Sender::new(crate::model::BACKLOG) }
    }
}

#[derive(Default)]
struct Tables {
    /// Each sandbox is kept with the record that it was indexed by.
    by_id: HashMap<SandboxId, (Arc<Sandbox>, Arc<SandboxInfo>)>,
    by_label: HashMap<Label, BTreeMap<Position, Arc<Sandbox>>>,
}

impl Tables {
    fn remove(&mut self, id: &SandboxId) {
        let Some((_, info)) = self.by_id.remove(id) else { return };
        for label in labels(&info) {
            let members = self.by_label.entry(label.clone()).or_default();
            members.remove(&info.position());
            if members.is_empty() {
                self.by_label.remove(&label);
            }
        }
    }
}

impl SandboxInfo {
    fn position(&self) -> Position {
        (self.started_at.as_nanosecond(), self.id.to_string())
    }
}

impl SandboxIndex {
    /// Again whenever its labels may have changed.
    pub fn insert(&self, sandbox: &Arc<Sandbox>) {
        let (mut tables, info) = (self.tables.write(), sandbox.info());
        tables.remove(&info.id);
        for label in labels(&info) {
            tables.by_label.entry(label).or_default().insert(info.position(), sandbox.clone());
        }
        let _ = self.changes.send(info.id.as_str().into());
        tables.by_id.insert(info.id.clone(), (sandbox.clone(), info));
    }

    pub fn remove(&self, id: &SandboxId) {
        self.tables.write().remove(id);
        let _ = self.changes.send(id.as_str().into());
    }

    pub fn get(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.tables.read().by_id.get(id).map(|(sandbox, _)| sandbox.clone())
    }

    pub fn count(&self, label: &Label) -> usize {
        self.tables.read().by_label.get(label).map_or(0, BTreeMap::len)
    }

    pub fn with(&self, label: &Label) -> Vec<Arc<Sandbox>> {
        self.tables.read().by_label.get(label).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }
}

/// A page of the sandboxes that have all the labels, by their positions.
#[derive(Debug, Clone)]
pub struct Search {
    pub labels: Vec<Label>,
    pub ascending: bool,
    /// The last of the page before.
    pub after: Option<Position>,
    pub limit: usize,
}

impl Search {
    /// Returns a search for all sandboxes that the team may see, the newest first.
    pub fn by(team: &Team) -> Self {
        let label = if team.is_operator() { Label::Any } else { Label::Team(team.clone()) };
        Self { labels: vec![label], ascending: false, after: None, limit: usize::MAX }
    }
}

impl SandboxIndex {
    /// It takes as long as the page and those that `fits` or a further label turns down.
    pub fn search(&self, search: Search, fits: impl Fn(&SandboxInfo) -> bool) -> Vec<Arc<SandboxInfo>> {
        let tables = self.tables.read();
        let mut sets: Vec<_> =
            search.labels.iter().map(|label| tables.by_label.get(label)).collect::<Option<_>>().unwrap_or_default();
        sets.sort_by_key(|members| members.len());
        let Some((smallest, others)) = sets.split_first() else { return Vec::new() };
        let edge = search.after.map_or(Unbounded, Excluded);
        let members: Box<dyn Iterator<Item = _>> = match search.ascending {
            true => Box::new(smallest.range((edge, Unbounded))),
            false => Box::new(smallest.range((Unbounded, edge)).rev()),
        };
        let labelled = members.filter(|(position, _)| others.iter().all(|members| members.contains_key(position)));
        labelled.map(|(_, sandbox)| sandbox.info()).filter(|info| fits(info)).take(search.limit).collect()
    }
}
