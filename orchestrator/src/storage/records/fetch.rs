//! Reading records that other nodes may have written or changed.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use aenv_store::Listed;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Entry, PublishState, Row, SharedRecord, SharedRecords, StoredRecord, parse};
use crate::model::{Error, Result, StorageError};
use crate::storage::manifests::Durability;

/// How long the store may take to answer where this node has a copy to go by.
const CHECK_LIMIT: Duration = Duration::from_secs(1);
/// Stores give times in whole seconds, so a record that is newer than this can change and keep its time.
const SETTLED_AFTER: SignedDuration = SignedDuration::from_secs(10);
const PARALLEL_READS: usize = 32;

impl SharedRecords {
    /// Returns a record as the store had it at most `max_age` ago. While the store does not answer, it returns the
    /// record as this node last saw it.
    pub async fn get<T: DeserializeOwned>(&self, key: &str, max_age: Duration) -> Result<Option<SharedRecord<T>>> {
        let asked = Instant::now();
        let is_current = || {
            let is_recent = |checked: Range<Instant>| {
                checked.end + max_age >= asked && Some(checked.start) > *self.names_changed_at.lock()
            };
            self.entry(key)
                .is_some_and(|entry| entry.row.stage != PublishState::Sent || entry.checked.is_some_and(is_recent))
        };
        if is_current() {
            return self.local(key);
        }
        let _in_transit = match self.in_transit.try_lock(key) {
            Some(held) => held,
            None => {
                drop(self.lock(key).await);
                // If whoever went first found nothing, or no store, the others do not take turns to learn the same.
                if self.entry(key).is_none() && self.envelope(key).await?.is_none() {
                    return self.local(key);
                }
                self.lock(key).await
            }
        };
        if is_current() {
            return self.local(key);
        }
        let known = self.entry(key).map(|entry| entry.row.written);
        let envelope = match known {
            Some(_) => tokio::time::timeout(CHECK_LIMIT, self.envelope(key)).await,
            None => Ok(self.envelope(key).await),
        };
        match envelope.unwrap_or(Err(StorageError::StoreSilent(CHECK_LIMIT).into())) {
            Ok(None) => drop(self.forget_if(key, |row| row.stage == PublishState::Sent).await?),
            Ok(Some(envelope)) if Some(envelope.written) != known => Box::pin(self.adopt(key, envelope)).await?,
            Ok(Some(_)) => {}
            Err(error @ (Error::Store(_) | Error::Storage(StorageError::StoreSilent(_)))) if known.is_some() => {
                tracing::debug!("going by the last copy of {key}: {error}");
            }
            Err(error) => return Err(error),
        }
        self.entries.lock().entry(key.to_owned()).and_modify(|entry| entry.checked = Some(asked..Instant::now()));
        self.local(key)
    }

    /// The values below a folder, by key. While the store does not answer, those that this node has, if it has any.
    pub async fn list<T: DeserializeOwned>(&self, folder: &str) -> Result<BTreeMap<String, T>> {
        self.list_or_recall(folder, true).await
    }

    /// Lists a folder completely or fails, for callers whose decision a missing record would make wrong.
    pub async fn list_whole<T: DeserializeOwned>(&self, folder: &str) -> Result<BTreeMap<String, T>> {
        self.list_or_recall(folder, false).await
    }

    async fn list_or_recall<T: DeserializeOwned>(&self, folder: &str, recall: bool) -> Result<BTreeMap<String, T>> {
        let before = self.under(folder);
        let mut values = match self.list_in_store(folder).await {
            Ok(values) => values,
            Err(Error::Store(error)) if recall && error.is_transient() && !before.is_empty() => {
                before.iter().filter_map(|(key, entry)| Some((key.clone(), entry.row.value.clone()?))).collect()
            }
            Err(error) => return Err(error),
        };
        // This includes the records that were sent while the store was making its list.
        for (key, Entry { row, .. }) in before.into_iter().chain(self.under(folder)) {
            match row.value {
                _ if row.stage == PublishState::Sent => None,
                Some(value) => values.insert(key, value),
                None => values.remove(&key),
            };
        }
        values.into_iter().map(|(key, value)| Ok((key.clone(), parse(&key, &value)?))).collect()
    }

    /// Forgets the records below a folder that have gone from the store, and returns their keys.
    pub async fn forget_deleted(&self, folder: &str) -> Result<Vec<String>> {
        let mut sent = self.under(folder);
        sent.retain(|(_, entry)| entry.row.stage == PublishState::Sent);
        if sent.is_empty() {
            return Ok(Vec::new());
        }
        let there: HashSet<String> =
            self.remote.store.list_records(folder).await?.into_iter().map(|listed| listed.key).collect();
        let mut forgotten = Vec::new();
        for (key, entry) in sent.into_iter().filter(|(key, _)| !there.contains(key)) {
            if self.forget_if(&key, |row| row.written == entry.row.written).await? {
                forgotten.push(key);
            }
        }
        Ok(forgotten)
    }

    async fn envelope(&self, key: &str) -> Result<Option<StoredRecord>> {
        Box::pin(self.remote.store.record(key)).await?.map(|record| parse(key, &record.body)).transpose()
    }

    async fn adopt(&self, key: &str, envelope: StoredRecord) -> Result<()> {
        let StoredRecord { written, value, manifest, template, blobs, ancestry } = envelope;
        let mut manifest_ref = None;
        if let Some(manifest) = manifest {
            let adopted = self.storage.adopt(manifest, &blobs).await?;
            self.remote.store.pin(&blobs.into_keys().collect::<Vec<_>>()).await?;
            // A collector that has missed the pin has then seen the record.
            match self.envelope(key).await? {
                Some(now) if now.written == written => {}
                Some(now) => return Box::pin(self.adopt(key, now)).await,
                None => return self.forget_if(key, |row| row.stage == PublishState::Sent).await.map(drop),
            }
            adopted.reach(Durability::Store);
            if template {
                self.storage.mark_as_template(&adopted);
            }
            manifest_ref = Some(adopted);
        }
        let manifest = manifest_ref.as_ref().map(|manifest_ref| manifest_ref.key.clone());
        let _checkpoint = self.lineage.import(ancestry).await?;
        let (value, checkpoint) = (Some(value), _checkpoint.as_ref().map(|checkpoint| checkpoint.id.clone()));
        let row = Row {
            written,
            value,
            manifest,
            template,
            after: None,
            stage: PublishState::Sent,
            checkpoint,
            is_update: false,
        };
        let _changing = self.changing.lock().await;
        match self.publish_state(key) {
            None | Some(PublishState::Sent) => {
                self.save(key, Entry { row, manifest_ref, checked: None, _checkpoint }).await
            }
            Some(_) => Ok(()),
        }
    }

    async fn list_in_store(&self, folder: &str) -> Result<BTreeMap<String, Value>> {
        let listing = self.remote.store.list_records(folder).await?;
        let reads = stream::iter(listing).map(|listed| self.listed_value(listed)).buffer_unordered(PARALLEL_READS);
        let values: BTreeMap<_, _> = reads.try_collect::<Vec<_>>().await?.into_iter().flatten().collect();
        let prefix = format!("{folder}/");
        self.listed.lock().retain(|key, _| !key.starts_with(&prefix) || values.contains_key(key));
        Ok(values)
    }

    async fn listed_value(&self, Listed { key, modified }: Listed) -> Result<Option<(String, Value)>> {
        if let Some((_, value)) = self.listed.lock().get(&key).filter(|(time, _)| *time == modified) {
            return Ok(Some((key, value.clone())));
        }
        let is_settled = Timestamp::now().duration_since(modified) > SETTLED_AFTER;
        let Some(StoredRecord { value, .. }) = self.envelope(&key).await? else { return Ok(None) };
        if is_settled {
            self.listed.lock().insert(key.clone(), (modified, value.clone()));
        }
        Ok(Some((key, value)))
    }
}
