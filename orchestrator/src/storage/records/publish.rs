//! Sending records to the store, each after all the data that it names.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use aenv_service::tasks::{run_to_completion, spawn_background};
use aenv_store::Record;

use super::{Entry, PublishState, Row, SharedRecords, StoredRecord};
use crate::concurrency::Pinned;
use crate::model::{Error, Manifest, NAMES, Result, SANDBOXES, SnapshotError, TEMPLATES};
use crate::storage::manifests::{Durability, ManifestRef};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// How long after the first failure a caller stops waiting for the store.
const PATIENCE: Duration = Duration::from_secs(30);
const SETTLE_LIMIT: Duration = Duration::from_secs(3);

impl SharedRecords {
    /// Takes up what an earlier run left unsent.
    pub fn resume_publishing(self: &Arc<Self>) {
        for (key, _) in self.entries.lock().iter().filter(|(_, entry)| entry.row.stage != PublishState::Sent) {
            self.publish_later(key.clone(), Duration::ZERO);
        }
    }

    /// Returns when the store has the record as it is now. After a failure it still follows later.
    pub async fn publish(self: &Arc<Self>, key: &str) -> Result<()> {
        let (records, key) = (self.clone(), key.to_owned());
        let insist = async move {
            let mut first_failure = None;
            loop {
                match records.send(&key).await {
                    Err(Error::Store(error))
                        if error.is_transient()
                            && first_failure.get_or_insert_with(Instant::now).elapsed() < PATIENCE => {}
                    outcome => return outcome,
                }
                tokio::time::sleep(FIRST_PAUSE).await;
            }
        };
        run_to_completion(insist).await
    }

    /// Gives a small change a moment to reach the store, so that other nodes see it once the caller has its answer.
    pub async fn settle(self: &Arc<Self>, key: &str) {
        let _ = tokio::time::timeout(SETTLE_LIMIT, self.publish(key)).await;
    }

    pub(super) fn publish_later(self: &Arc<Self>, key: String, delay: Duration) {
        let records = self.clone();
        spawn_background("publishing a record", async move {
            tokio::time::sleep(delay).await;
            let mut pause = FIRST_PAUSE;
            loop {
                // A tag or a deletion need not queue behind large uploads.
                let has_data =
                    records.entry(&key).is_some_and(|entry| entry.manifest_ref.is_some() || entry.row.after.is_some());
                let turn = if has_data { records.uploads.acquire().await.ok() } else { None };
                match records.send(&key).await {
                    Ok(()) | Err(Error::Snapshot(SnapshotError::Lost)) => return,
                    Err(error) if pause == FIRST_PAUSE => tracing::warn!("{key} is not in the store yet: {error}"),
                    Err(_) => {}
                }
                drop(turn);
                tokio::time::sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        });
    }

    /// Returns the manifest whose data is now in the store.
    pub async fn upload(&self, manifest_ref: &ManifestRef) -> Result<Pinned<Manifest>> {
        // Compaction may replace it at any time. A layer that it makes is on disk from the start.
        self.storage.persist(manifest_ref).await?;
        let manifest = manifest_ref.intact_manifest()?;
        self.remote.upload(&manifest, manifest_ref.is_template()).await?;
        Ok(manifest)
    }

    async fn send(&self, key: &str) -> Result<()> {
        while let Some(Entry { row, manifest_ref, .. }) =
            self.entry(key).filter(|entry| entry.row.stage != PublishState::Sent)
        {
            if let Some(first) = &row.after {
                Box::pin(self.send(first)).await?;
            }
            let uploaded = match &manifest_ref {
                Some(manifest_ref) => Some(self.upload(manifest_ref).await?),
                None => None,
            };
            if let Some(guard) = &self.guard
                && manifest_ref.as_ref().is_some_and(|manifest_ref| !manifest_ref.is_template())
            {
                guard.before_publishing(key).await?;
            }
            let _in_transit = self.lock(key).await;
            // A pause that another node has ended must not come back, as its claim may have been collected.
            let updates_a_pause = row.is_update && row.value.is_some() && key.starts_with(SANDBOXES);
            if updates_a_pause && self.remote.store.record(key).await?.is_none() {
                self.forget_if(key, |now| now.written == row.written).await?;
                continue;
            }
            if !self.advance(key, &row, PublishState::Sending).await? {
                continue;
            }
            // Another node may act on the record once it is sent, so the catalog must remember that even after a power
            // cut.
            self.catalog.sync().await?;
            match row.value.clone() {
                Some(value) => {
                    self.remote.store.put_record(key, &self.record(&row, value, uploaded.as_deref())?).await?
                }
                None => self.remote.store.delete_record(key).await?,
            }
            if matches!(key.split('/').next(), Some(TEMPLATES | NAMES)) {
                self.name_changes.fetch_add(1, Ordering::Relaxed);
            }
            manifest_ref.iter().for_each(|manifest_ref| manifest_ref.reach(Durability::Store));
            match row.value {
                Some(_) => self.advance(key, &row, PublishState::Sent).await?,
                None => self.forget_if(key, |now| now.written == row.written).await?,
            };
        }
        Ok(())
    }

    /// Moves an entry to `stage`. Returns `false` if the entry has been changed or sent meanwhile.
    async fn advance(&self, key: &str, row: &Row, stage: PublishState) -> Result<bool> {
        let _changing = self.changing.lock().await;
        let is_due = |entry: &Entry| entry.row.written == row.written && entry.row.stage != PublishState::Sent;
        let Some(mut entry) = self.entry(key).filter(is_due) else { return Ok(false) };
        (entry.row.stage, entry.checked) = (stage, Some(Instant::now()..Instant::now()));
        self.save(key, entry).await.map(|()| true)
    }

    fn record(&self, row: &Row, value: serde_json::Value, manifest: Option<&Manifest>) -> Result<Record> {
        let manifest = manifest.map(|manifest| self.with_bundles(manifest));
        let blobs = manifest.as_ref().map(|manifest| self.remote.blobs_of(manifest)).unwrap_or_default();
        let ids = blobs.keys().cloned().collect();
        let ancestry = self.lineage.export(row.checkpoint.as_ref().filter(|_| self.is_in_cluster()));
        let envelope = StoredRecord { written: row.written, value, manifest, template: row.template, blobs, ancestry };
        Ok(Record { blobs: ids, body: serde_json::to_value(envelope)? })
    }

    /// A snapshot's start reads much the same as its template's.
    fn with_bundles(&self, manifest: &Manifest) -> Manifest {
        let mut manifest = manifest.clone();
        let is_its_template = |template: &&Pinned<Manifest>| match (&template.memory, &manifest.memory) {
            (Some(below), Some(own)) => !template.bundles.is_empty() && own.layers.starts_with(&below.layers),
            _ => false,
        };
        if let Some(template) = self.storage.templates().iter().find(is_its_template) {
            manifest.bundles = template.bundles.clone();
            manifest.bundles.retain(|bundle| self.remote.blob(&bundle.id).is_some());
        }
        manifest
    }
}
