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

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Semaphore;

use super::lineage::Lineage;
use super::manifests::{Durability, LoadedManifests, ManifestRef, Storage};
use super::remote::{RemoteBlobs, RemoteStorage};
use crate::catalog::{Catalog, Table};
use crate::concurrency::{KeyGuard, KeyedLocks, Pinned};
use crate::model::{Checkpoint, CheckpointId, Manifest, Result, StorageError};

/// Most snapshots of a search, and most pauses between two turns, are gone before this has passed.
pub const UPLOAD_DELAY: Duration = Duration::from_secs(5);
/// Uploads that nobody waits for leave the CPU to the guests.
const BACKGROUND_UPLOADS: usize = 2;

/// A record in the store, whose format version covers it.
#[derive(Serialize, Deserialize)]
struct StoredRecord {
    /// Tells one write from another.
    written: Timestamp,
    value: Value,
    manifest: Option<Manifest>,
    template: bool,
    blobs: RemoteBlobs,
    /// In a cluster, this holds the checkpoint that the record is or descends from, and that checkpoint's ancestors.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ancestry: Vec<Checkpoint>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PublishState {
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
    stage: PublishState,
    #[serde(default, rename = "step")]
    checkpoint: Option<CheckpointId>,
    /// It replaces a value that is known to have reached the store.
    #[serde(default)]
    is_update: bool,
}

#[derive(Clone)]
struct Entry {
    row: Row,
    manifest_ref: Option<ManifestRef>,
    /// Within this time the store was last seen to have the same.
    checked: Option<Range<Instant>>,
    /// Keeps the ancestry of another node's record in the lineage.
    _checkpoint: Option<Pinned<Checkpoint>>,
}

pub struct SharedRecord<T> {
    pub value: T,
    pub manifest_ref: Option<ManifestRef>,
    pub written: Timestamp,
}

/// How a record goes to the store.
#[derive(Default)]
pub struct PutOptions {
    pub manifest_ref: Option<ManifestRef>,
    pub after: Option<String>,
    /// The checkpoint that it is or descends from.
    pub checkpoint: Option<CheckpointId>,
    pub delay: Duration,
}

/// Has its say before a sandbox's state reaches the store. In a cluster this is the node's lease.
#[async_trait]
pub trait PublishGuard: Send + Sync {
    /// The record with that key is not sent, but tried again later, if this fails.
    async fn before_publishing(&self, key: &str) -> Result<()>;
}

pub struct SharedRecords {
    /// Only a node in a cluster has a guard.
    guard: Option<Arc<dyn PublishGuard>>,
    catalog: Catalog,
    storage: Arc<Storage>,
    remote: Arc<RemoteStorage>,
    lineage: Arc<Lineage>,
    entries: Mutex<BTreeMap<String, Entry>>,
    /// Held while an entry changes, so that the catalog and the map agree on the order.
    changing: tokio::sync::Mutex<()>,
    /// Held while a record travels to or from the store.
    in_transit: KeyedLocks,
    uploads: Semaphore,
    /// The values of records that have only been listed, with the time that the store gave them.
    listed: Mutex<BTreeMap<String, (Timestamp, Value)>>,
    /// How often this node has changed a template or a name in the store.
    pub name_changes: AtomicU64,
    /// When another node was last known to have done so.
    pub names_changed_at: Mutex<Option<Instant>>,
}

pub fn parse<T: DeserializeOwned>(key: &str, value: &Value) -> Result<T> {
    T::deserialize(value)
        .map_err(|error| StorageError::StoreRecord { key: key.to_owned(), cause: error.to_string() }.into())
}

/// The blobs that a record needs from the store. Others stay in their registry.
pub fn stored_blobs(key: &str, record: aenv_store::Record) -> Result<Vec<String>> {
    if record.blobs.is_empty() {
        return Ok(Vec::new());
    }
    let blobs = parse::<StoredRecord>(key, &record.body)?.blobs.into_iter();
    Ok(blobs.filter(|(_, blob)| blob.registry.is_none()).map(|(id, _)| id).collect())
}

impl SharedRecords {
    pub async fn open(
        catalog: Catalog,
        storage: Arc<Storage>,
        remote: Arc<RemoteStorage>,
        lineage: Arc<Lineage>,
        guard: Option<Arc<dyn PublishGuard>>,
        found: &LoadedManifests,
    ) -> Result<Arc<Self>> {
        let mut entries = BTreeMap::new();
        for (key, row) in catalog.all::<Row, Vec<_>>(Table::SharedRecords).await? {
            let manifest_ref = row.manifest.as_ref().and_then(|manifest| found.get(manifest)).cloned();
            if row.manifest.is_some() && manifest_ref.is_none() {
                catalog.delete(Table::SharedRecords, &key).await?;
                continue;
            }
            manifest_ref
                .iter()
                .filter(|_| row.template)
                .for_each(|manifest_ref| storage.mark_as_template(manifest_ref));
            manifest_ref
                .iter()
                .filter(|_| row.stage == PublishState::Sent)
                .for_each(|manifest_ref| manifest_ref.reach(Durability::Store));
            let _checkpoint = row.checkpoint.as_ref().filter(|_| guard.is_some()).and_then(|id| lineage.pin(id));
            entries.insert(key, Entry { row, manifest_ref, checked: None, _checkpoint });
        }
        let ((changing, in_transit, listed, name_changes, names_changed_at), uploads) =
            (Default::default(), Semaphore::new(BACKGROUND_UPLOADS));
        Ok(Arc::new(Self {
            guard,
            catalog,
            storage,
            remote,
            lineage,
            entries: entries.into(),
            changing,
            in_transit,
            uploads,
            listed,
            name_changes,
            names_changed_at,
        }))
    }

    /// Whether other nodes stand in for this one when it dies, and so need more than its records' values.
    pub fn is_in_cluster(&self) -> bool {
        self.guard.is_some()
    }

    pub async fn put(self: &Arc<Self>, key: &str, value: &impl Serialize, put: PutOptions) -> Result<()> {
        self.write(key, Some(serde_json::to_value(value)?), put).await
    }

    /// Deletes a record from this node and from the store.
    pub async fn delete(self: &Arc<Self>, key: &str) -> Result<()> {
        self.write(key, None, PutOptions::default()).await
    }

    /// Deletes a record whose key no other node can know of until it is sent.
    pub async fn retract(self: &Arc<Self>, key: &str) -> Result<()> {
        self.forget_if(key, |row| row.stage == PublishState::Unsent).await?;
        if self.publish_state(key).is_some() { self.delete(key).await } else { Ok(()) }
    }

    /// Leaves the store as it is.
    pub async fn forget(&self, key: &str) -> Result<()> {
        self.forget_if(key, |_| true).await.map(drop)
    }

    pub fn publish_state(&self, key: &str) -> Option<PublishState> {
        self.entries.lock().get(key).map(|entry| entry.row.stage)
    }

    /// Whether the store has had the record, so that its absence there means that another node has deleted it.
    pub fn was_in_store(&self, key: &str) -> bool {
        self.entries.lock().get(key).is_some_and(|entry| entry.row.stage == PublishState::Sent || entry.row.is_update)
    }

    /// Keeps a record from being sent or fetched.
    pub async fn lock(&self, key: &str) -> KeyGuard {
        self.in_transit.lock(key).await
    }

    /// Returns this node's copy of a record, without asking the store.
    pub fn local<T: DeserializeOwned>(&self, key: &str) -> Result<Option<SharedRecord<T>>> {
        let Some(Entry { row, manifest_ref, .. }) = self.entry(key) else { return Ok(None) };
        row.value
            .map(|value| Ok(SharedRecord { value: parse(key, &value)?, manifest_ref, written: row.written }))
            .transpose()
    }

    /// Lists the keys that this node has below a folder, without asking the store.
    pub fn local_keys(&self, folder: &str) -> Vec<String> {
        let live = self.under(folder).into_iter().filter(|(_, entry)| entry.row.value.is_some());
        live.map(|(key, _)| key).collect()
    }

    /// A record whose deletion has not reached the store counts too.
    pub fn has_any(&self, folder: &str) -> bool {
        !self.under(folder).is_empty()
    }

    /// The records that have data, by key.
    pub fn holdings(&self) -> Vec<(String, ManifestRef)> {
        self.entries.lock().iter().filter_map(|(key, entry)| Some((key.clone(), entry.manifest_ref.clone()?))).collect()
    }

    /// How many changes have yet to reach the store.
    pub fn backlog(&self) -> usize {
        self.entries.lock().values().filter(|entry| entry.row.stage != PublishState::Sent).count()
    }

    fn entry(&self, key: &str) -> Option<Entry> {
        self.entries.lock().get(key).cloned()
    }

    fn under(&self, folder: &str) -> Vec<(String, Entry)> {
        // `0` follows `/`.
        let (entries, keys) = (self.entries.lock(), format!("{folder}/")..format!("{folder}0"));
        entries.range(keys).map(|(key, entry)| (key.clone(), entry.clone())).collect()
    }

    async fn write(self: &Arc<Self>, key: &str, value: Option<Value>, put: PutOptions) -> Result<()> {
        let PutOptions { manifest_ref, after, checkpoint, delay } = put;
        let _changing = self.changing.lock().await;
        let stage = self
            .publish_state(key)
            .filter(|stage| *stage != PublishState::Unsent)
            .map_or(PublishState::Unsent, |_| PublishState::Sending);
        let (manifest, template) = manifest_ref
            .as_ref()
            .map(|manifest_ref| (Some(manifest_ref.key.clone()), manifest_ref.is_template()))
            .unwrap_or_default();
        let is_update = self.was_in_store(key);
        let row = Row { written: Timestamp::now(), value, manifest, template, after, stage, checkpoint, is_update };
        self.save(key, Entry { row, manifest_ref, checked: None, _checkpoint: None }).await?;
        self.publish_later(key.to_owned(), delay);
        Ok(())
    }

    /// The caller holds `changing`.
    async fn save(&self, key: &str, entry: Entry) -> Result<()> {
        if let Some(manifest_ref) = &entry.manifest_ref {
            self.storage.record(manifest_ref).await?;
        }
        self.catalog.put(Table::SharedRecords, key, &entry.row).await?;
        self.entries.lock().insert(key.to_owned(), entry);
        Ok(())
    }

    async fn forget_if(&self, key: &str, condition: impl FnOnce(&Row) -> bool) -> Result<bool> {
        let _changing = self.changing.lock().await;
        let holds = self.entry(key).is_some_and(|entry| condition(&entry.row));
        if holds {
            // The entry goes first, so that it is not sent even if the catalog fails.
            let _referenced_until_the_row_has_gone = self.entries.lock().remove(key);
            self.catalog.delete(Table::SharedRecords, key).await?;
        }
        Ok(holds)
    }
}

#[test]
fn stored_records_keep_their_fields() {
    use crate::model::samples;

    samples::assert_table::<Row>("Shelf");
    let mut row = samples::record("Shelf");
    row["step"] = "an id".into();
    samples::assert_round_trip::<Row>(&row);
}
