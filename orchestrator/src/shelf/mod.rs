//! Records that all nodes on a store share, each a value with perhaps a manifest.
//!
//! A change takes effect here at once, with a write to the catalog, and follows to the store for as long as that takes.
//! A record from the store is kept in the catalog too, so what a node has used once works while the store is down.

mod fetch;
mod publish;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::catalog::{Catalog, Table};
use crate::error::{Error, Result};
use crate::flights::{Held, Locks};
use crate::lineage::{Lineage, Step};
use crate::manifest::Manifest;
use crate::remote::{Remote, RemoteBlobs};
use crate::storage::{Durability, Found, Kept, Storage};

/// Uploads that nobody waits for leave the CPU to the guests.
const BACKGROUND_UPLOADS: usize = 2;

/// A record in the store, whose format version covers it.
#[derive(Serialize, Deserialize)]
struct Envelope {
    /// Tells one write from another.
    written: Timestamp,
    value: Value,
    manifest: Option<Manifest>,
    template: bool,
    blobs: RemoteBlobs,
    /// In a cluster, the step that the record is or descends from, and those above it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ancestry: Vec<Step>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// No other node can have seen this node's record.
    Unsent,
    Sending,
    Sent,
}

#[derive(Clone, Serialize, Deserialize)]
struct Row {
    written: Timestamp,
    /// `None` until a deletion has reached the store.
    value: Option<Value>,
    manifest: Option<String>,
    template: bool,
    /// The key of a record that must be in the store first.
    after: Option<String>,
    stage: Stage,
    #[serde(default)]
    step: Option<String>,
    /// It replaces a value that is known to have reached the store.
    #[serde(default)]
    is_update: bool,
}

#[derive(Clone)]
struct Entry {
    row: Row,
    kept: Option<Arc<Kept>>,
    /// Within this time the store was last seen to have the same.
    checked: Option<Range<Instant>>,
    /// Keeps the ancestry of another node's record in the lineage.
    _step: Option<Arc<Step>>,
}

pub struct Item<T> {
    pub value: T,
    pub kept: Option<Arc<Kept>>,
    pub written: Timestamp,
}

/// How a record goes to the store.
#[derive(Default)]
pub struct Put {
    pub kept: Option<Arc<Kept>>,
    pub after: Option<String>,
    /// The step that it is or descends from.
    pub step: Option<String>,
    pub delay: Duration,
}

pub struct Shelf {
    catalog: Catalog,
    storage: Arc<Storage>,
    remote: Arc<Remote>,
    lineage: Arc<Lineage>,
    entries: Mutex<BTreeMap<String, Entry>>,
    /// Held while an entry changes, so that the catalog and the map agree on the order.
    changing: tokio::sync::Mutex<()>,
    /// Held while a record travels to or from the store.
    in_transit: Locks,
    uploads: Semaphore,
    /// The values of records that have only been listed, with the time that the store gave them.
    listed: Mutex<BTreeMap<String, (Timestamp, Value)>>,
    /// How often this node has changed a template or a name in the store.
    pub renamings: AtomicU64,
    /// When another node was last known to have done so.
    pub doubted: Mutex<Option<Instant>>,
}

pub fn parse<T: DeserializeOwned>(key: &str, value: &Value) -> Result<T> {
    T::deserialize(value).map_err(|error| Error::StoreRecord { key: key.to_owned(), cause: error.to_string() })
}

/// The blobs that a record needs from the store. Others stay in their registry.
pub fn stored_blobs(key: &str, record: aenv_store::Record) -> Result<Vec<String>> {
    if record.blobs.is_empty() {
        return Ok(Vec::new());
    }
    let blobs = parse::<Envelope>(key, &record.body)?.blobs.into_iter();
    Ok(blobs.filter(|(_, blob)| blob.registry.is_none()).map(|(id, _)| id).collect())
}

impl Shelf {
    pub async fn open(
        catalog: Catalog,
        storage: Arc<Storage>,
        remote: Arc<Remote>,
        lineage: Arc<Lineage>,
        found: &Found,
    ) -> Result<Arc<Self>> {
        let mut entries = BTreeMap::new();
        for (key, row) in catalog.all::<Row, Vec<_>>(Table::Shelf).await? {
            let kept = row.manifest.as_ref().and_then(|manifest| found.get(manifest)).cloned();
            if row.manifest.is_some() && kept.is_none() {
                catalog.delete(Table::Shelf, &key).await?;
                continue;
            }
            kept.iter().filter(|_| row.template).for_each(|kept| kept.mark_as_template());
            kept.iter().filter(|_| row.stage == Stage::Sent).for_each(|kept| kept.reach(Durability::Store));
            let _step = row.step.as_deref().filter(|_| remote.lease.is_some()).and_then(|id| lineage.pin(id));
            entries.insert(key, Entry { row, kept, checked: None, _step });
        }
        let ((changing, in_transit, listed, renamings, doubted), uploads) =
            (Default::default(), Semaphore::new(BACKGROUND_UPLOADS));
        Ok(Arc::new(Self {
            catalog,
            storage,
            remote,
            lineage,
            entries: entries.into(),
            changing,
            in_transit,
            uploads,
            listed,
            renamings,
            doubted,
        }))
    }

    pub async fn put(self: &Arc<Self>, key: &str, value: &impl Serialize, put: Put) -> Result<()> {
        self.write(key, Some(serde_json::to_value(value)?), put).await
    }

    /// From the store too.
    pub async fn delete(self: &Arc<Self>, key: &str) -> Result<()> {
        self.write(key, None, Put::default()).await
    }

    /// Deletes a record whose key no other node can know of until it is sent.
    pub async fn retract(self: &Arc<Self>, key: &str) -> Result<()> {
        self.forget_if(key, |row| row.stage == Stage::Unsent).await?;
        if self.stage(key).is_some() { self.delete(key).await } else { Ok(()) }
    }

    /// Leaves the store as it is.
    pub async fn forget(&self, key: &str) -> Result<()> {
        self.forget_if(key, |_| true).await.map(drop)
    }

    pub fn stage(&self, key: &str) -> Option<Stage> {
        self.entries.lock().get(key).map(|entry| entry.row.stage)
    }

    /// Whether the store has had the record, so that its absence there means that another node has deleted it.
    pub fn was_in_store(&self, key: &str) -> bool {
        self.entries.lock().get(key).is_some_and(|entry| entry.row.stage == Stage::Sent || entry.row.is_update)
    }

    /// Keeps a record from being sent or fetched.
    pub async fn hold(&self, key: &str) -> Held {
        self.in_transit.lock(key).await
    }

    /// Without asking the store.
    pub fn local<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Item<T>>> {
        let Some(Entry { row, kept, .. }) = self.entry(key) else { return Ok(None) };
        row.value.map(|value| Ok(Item { value: parse(key, &value)?, kept, written: row.written })).transpose()
    }

    /// Without asking the store.
    pub fn local_keys(&self, folder: &str) -> Vec<String> {
        let live = self.under(folder).into_iter().filter(|(_, entry)| entry.row.value.is_some());
        live.map(|(key, _)| key).collect()
    }

    /// Also one whose deletion has not reached the store.
    pub fn has_any(&self, folder: &str) -> bool {
        !self.under(folder).is_empty()
    }

    /// The records that have data, by key.
    pub fn holdings(&self) -> Vec<(String, Arc<Kept>)> {
        self.entries.lock().iter().filter_map(|(key, entry)| Some((key.clone(), entry.kept.clone()?))).collect()
    }

    /// How many changes have yet to reach the store.
    pub fn backlog(&self) -> usize {
        self.entries.lock().values().filter(|entry| entry.row.stage != Stage::Sent).count()
    }

    fn entry(&self, key: &str) -> Option<Entry> {
        self.entries.lock().get(key).cloned()
    }

    fn under(&self, folder: &str) -> Vec<(String, Entry)> {
        // `0` follows `/`.
        let (entries, keys) = (self.entries.lock(), format!("{folder}/")..format!("{folder}0"));
        entries.range(keys).map(|(key, entry)| (key.clone(), entry.clone())).collect()
    }

    async fn write(self: &Arc<Self>, key: &str, value: Option<Value>, put: Put) -> Result<()> {
        let Put { kept, after, step, delay } = put;
        let _changing = self.changing.lock().await;
        let stage = self.stage(key).filter(|stage| *stage != Stage::Unsent).map_or(Stage::Unsent, |_| Stage::Sending);
        let (manifest, template) =
            kept.as_ref().map(|kept| (Some(kept.key.clone()), kept.is_template())).unwrap_or_default();
        let is_update = self.was_in_store(key);
        let row = Row { written: Timestamp::now(), value, manifest, template, after, stage, step, is_update };
        self.save(key, Entry { row, kept, checked: None, _step: None }).await?;
        self.publish_later(key.to_owned(), delay);
        Ok(())
    }

    /// The caller holds `changing`.
    async fn save(&self, key: &str, entry: Entry) -> Result<()> {
        if let Some(kept) = &entry.kept {
            self.storage.record(kept).await?;
        }
        self.catalog.put(Table::Shelf, key, &entry.row).await?;
        self.entries.lock().insert(key.to_owned(), entry);
        Ok(())
    }

    async fn forget_if(&self, key: &str, condition: impl FnOnce(&Row) -> bool) -> Result<bool> {
        let _changing = self.changing.lock().await;
        let holds = self.entry(key).is_some_and(|entry| condition(&entry.row));
        if holds {
            // First, so that it is not sent even if the catalog fails.
            let _kept_until_the_row_has_gone = self.entries.lock().remove(key);
            self.catalog.delete(Table::Shelf, key).await?;
        }
        Ok(holds)
    }
}
