//! Keeping up with the other nodes on the store, and collecting its garbage.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_store::Collection;
use serde::de::IgnoredAny;

use super::Node;
use crate::model::{Error, Result, SANDBOXES, TEMPLATES};
use crate::templates::CACHE;

const INTERVAL: Duration = Duration::from_secs(120);
/// Rounds between two collections of a store that is this node's alone.
const ROUNDS_PER_COLLECTION: u32 = 5;

#[derive(Debug, Clone, Copy)]
pub struct Collect {
    pub dry_run: bool,
    /// Younger data is left, so that an upload which was cut short can still be resumed.
    pub min_age: Duration,
    /// How long a conversion, a step or a snapshot that no template needs stays after its last use.
    pub keep_cache: Duration,
}

impl Default for Collect {
    fn default() -> Self {
        Self { dry_run: false, min_age: Duration::from_secs(600), keep_cache: Duration::from_secs(7 * 86_400) }
    }
}

/// What was deleted, or would be.
#[derive(Debug, Clone, Copy)]
pub struct Collected {
    pub cache_entries: usize,
    pub blobs: u64,
    pub pieces: u64,
    pub bytes: u64,
    pub kept_bytes: u64,
}

/// Counts are since the server started.
#[derive(Debug, Clone)]
pub struct StoreStatus {
    pub location: String,
    pub pending_records: usize,
    pub requests: u64,
    pub fetched_bytes: u64,
    pub uploaded_bytes: u64,
    pub cache_limit_bytes: u64,
    pub cache_used_bytes: u64,
    /// Since the daemon started: reads of a chunk that was there, and chunks that a read had to send for.
    pub cache_hits: u64,
    pub cache_misses: u64,
    /// How long a read waits for a chunk.
    pub wait: Duration,
}

impl Node {
    pub async fn store_status(&self) -> Result<StoreStatus> {
        let (cache, counters) = (self.context.remote.cache().await?, self.context.remote.store.counters());
        Ok(StoreStatus {
            location: self.context.remote.store.location().to_owned(),
            pending_records: self.records.backlog(),
            requests: counters.requests,
            fetched_bytes: counters.fetched_bytes,
            uploaded_bytes: counters.uploaded_bytes,
            cache_limit_bytes: cache.limit_bytes,
            cache_used_bytes: cache.used_bytes,
            cache_hits: cache.hits,
            cache_misses: cache.misses,
            wait: Duration::from_secs(cache.wait_seconds.into()),
        })
    }

    /// Deletes from the store what no record names and no node needs.
    pub async fn collect(self: &Arc<Self>, collect: Collect) -> Result<Collected> {
        let node = self.clone();
        // A task of its own, so that a caller who hangs up cannot leave it half done.
        tokio::spawn(async move { node.collect_now(collect).await }).await.unwrap_or(Err(Error::Stopped))
    }

    async fn collect_now(&self, Collect { dry_run, min_age, keep_cache }: Collect) -> Result<Collected> {
        let (store, storage) = (&self.context.remote.store, &self.context.storage);
        let expired = store.expire(keep_cache, dry_run).await?;
        self.catch_up().await?;
        storage.tidy(self.lineage.prune()).await?;
        let (mut ignored_records, mut own_pins) = (HashSet::new(), None);
        if dry_run {
            let manifest_ref =
                expired.iter().filter_map(|key| self.records.local::<IgnoredAny>(key).ok()??.manifest_ref);
            own_pins = Some(storage.needed_without(manifest_ref.collect()).await?);
            ignored_records.extend(expired.iter().cloned());
        } else {
            self.context.remote.repin().await?;
            self.collect_lost_pauses(&expired).await?;
            self.collect_claims(min_age).await?;
        }
        let collected = store.collect(Collection { min_age, dry_run, ignored_records, own_pins }).await?;
        let aenv_store::Collected { blobs, pieces, bytes, kept_bytes } = collected;
        let cache_entries = expired.iter().filter(|key| key.starts_with(CACHE)).count();
        Ok(Collected { cache_entries, blobs, pieces, bytes, kept_bytes })
    }

    /// Runs for ever. Only a store of the node's own is collected unasked, as nobody else knows of it.
    pub(crate) async fn keep_up(self: Arc<Self>, mut strays: Vec<String>, owns_store: bool) {
        if let Err(error) = self.drop_earlier_forks().await {
            tracing::warn!("the captures of unfinished forks stay in the store until the next start: {error}");
        }
        for round in 1_u32.. {
            let chores = async {
                self.templates.files.delete_old().map_err(Error::io("delete old uploads"))?;
                self.templates.forget_old_jobs().await?;
                if strays.is_empty() {
                    strays = self.unneeded_pauses();
                }
                while let Some(key) = strays.last() {
                    self.settle_stray(key).await?;
                    strays.pop();
                }
                self.context.remote.repin().await?;
                self.catch_up().await?;
                for manifest_ref in self.context.storage.merged_since_upload() {
                    self.records.upload(&manifest_ref).await?;
                }
                if owns_store && round % ROUNDS_PER_COLLECTION == 0 {
                    self.collect_now(Collect::default()).await?;
                }
                Ok::<_, Error>(())
            };
            if let Err(error) = chores.await {
                tracing::warn!("cannot keep up with the store: {error}");
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// Lets go of what has been deleted from the store.
    async fn catch_up(&self) -> Result<()> {
        for folder in [CACHE, TEMPLATES] {
            self.records.forget_deleted(folder).await?;
        }
        for key in self.records.forget_deleted(SANDBOXES).await? {
            if let Some(Ok(sandbox)) = key.split('/').nth(1).map(|id| self.sandbox(id)) {
                sandbox.is_still_here().await;
            }
        }
        self.forget_finished_forks().await?;
        self.follow_deletions().await
    }
}
