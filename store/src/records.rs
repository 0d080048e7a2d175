//! Records, which are small JSON documents that keep blobs alive.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::keys::{self, RECORDS};
use crate::{Result, Store, concurrently, envelope, random_name};

const CLAIM_TTL: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The blobs that the record keeps alive. An id with no recipe is ignored.
    pub blobs: Vec<String>,
    pub body: serde_json::Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub key: String,
    /// When the record was last written, by the store's clock.
    pub modified: Timestamp,
}

impl Record {
    fn encode(&self) -> Bytes {
        #[derive(Serialize)]
        struct Stored<'a> {
            /// A random value that tells this write from any other write of the same record.
            write: String,
            #[serde(flatten)]
            record: &'a Record,
        }
        envelope::to_json(&Stored { write: random_name(), record: self })
    }
}

impl Store {
    pub async fn put_record(&self, key: &str, record: &Record) -> Result<()> {
        self.objects.put(&keys::object_name(key)?, record.encode()).await
    }

    /// Atomically writes the record unless it exists, and returns whether it did. After an error, the record may or may
    /// not have been written. This fails on a store that would let several writers win.
    pub async fn create_record(&self, key: &str, record: &Record) -> Result<bool> {
        self.check_conditional_writes().await?;
        let bytes = record.encode();
        Ok(self.objects.create(&keys::object_name(key)?, bytes.clone()).await? == bytes)
    }

    pub async fn record(&self, key: &str) -> Result<Option<Record>> {
        self.record_at(&keys::object_name(key)?).await
    }

    /// Deletes the record. A missing record is not an error.
    pub async fn delete_record(&self, key: &str) -> Result<()> {
        self.objects.delete(&[keys::object_name(key)?]).await
    }

    /// Lists the records at any depth below `folder`, which may end in a slash. The keys are complete and sorted.
    pub async fn list_records(&self, folder: &str) -> Result<Vec<Listed>> {
        let folder = match folder.strip_suffix('/').unwrap_or(folder) {
            "" => RECORDS.to_owned(),
            folder => keys::object_name(folder)?,
        };
        let entries = self.objects.list(&folder).await?.into_iter();
        let mut listed = Vec::from_iter(
            entries.filter_map(|entry| Some(Listed { key: keys::key(&entry.name)?, modified: entry.modified })),
        );
        listed.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(listed)
    }

    /// Deletes expired records and returns their keys. A dry run only returns the keys.
    ///
    /// A record under `cache/` expires after `keep_cache` if it names a blob that no record outside `cache/` names. A
    /// record under `images/` always expires after `keep_cache`. Records under `rosters/`, `heirs/` and `making/`
    /// expire after 7 days. So does one under `claims/`, if the matching record under `sandboxes/` is gone.
    pub async fn expire(&self, keep_cache: Duration, dry_run: bool) -> Result<Vec<String>> {
        let now = self.objects.now().await?;
        let (mut expired, mut old_cache, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for entry in self.objects.list(RECORDS).await? {
            match entry.name.split('/').collect::<Vec<_>>()[..] {
                [_, "cache", _, ..] if entry.age(now) >= keep_cache => old_cache.push(entry.name),
                [_, "images", _] if entry.age(now) >= keep_cache => expired.push(entry.name),
                [_, "cache" | "images", _, ..] => {}
                [_, "claims" | "rosters" | "heirs" | "making", _, ..] if entry.age(now) >= CLAIM_TTL => {
                    expired.push(entry.name)
                }
                _ => others.push(entry.name),
            }
        }
        let standing: HashSet<&String> = others.iter().collect();
        expired.retain(|claim| !standing.contains(&claim.replacen("/claims/", "/sandboxes/", 1)));
        if !old_cache.is_empty() {
            let named = concurrently(others.iter().map(|name| self.blobs_of(name))).await?;
            let named: HashSet<_> = named.into_iter().flatten().collect();
            let cached = concurrently(old_cache.iter().map(|name| self.blobs_of(name))).await?;
            let unused = old_cache.into_iter().zip(cached).filter(|(_, ids)| ids.iter().any(|id| !named.contains(id)));
            expired.extend(unused.map(|(name, _)| name));
        }
        if !dry_run {
            self.objects.delete(&expired).await?;
        }
        let mut keys = Vec::from_iter(expired.iter().filter_map(|name| keys::key(name)));
        keys.sort();
        Ok(keys)
    }

    /// Returns the blobs that a record names, which are none if the record is gone.
    pub(crate) async fn blobs_of(&self, name: &str) -> Result<Vec<String>> {
        Ok(self.record_at(name).await?.map(|record| record.blobs).unwrap_or_default())
    }

    async fn record_at(&self, name: &str) -> Result<Option<Record>> {
        self.objects.get(name).await?.map(|bytes| envelope::from_json(name, &bytes)).transpose()
    }
}
