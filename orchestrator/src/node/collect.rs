//! Keeping up with the other nodes on the store, and collecting its garbage.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::run_to_completion;
use aenv_store::Collection;
use serde::de::IgnoredAny;

use crate::catalog::Catalog;
use crate::cluster::ClusterService;
use crate::model::{Error, Result, SANDBOXES, TEMPLATES};
use crate::storage::{Lineage, SharedRecords};
use crate::templates::{CACHE, TemplateService};
use crate::vm::VmContext;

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

/// Collects the store's garbage, keeps up with what other nodes have deleted, and checks the node's data.
pub struct Maintenance {
    pub(super) context: VmContext,
    pub(super) catalog: Catalog,
    pub(super) records: Arc<SharedRecords>,
    pub(super) lineage: Arc<Lineage>,
    pub(super) templates: Arc<TemplateService>,
    pub(super) cluster: Arc<ClusterService>,
}

impl Maintenance {
    /// Deletes from the store what no record names and no node needs.
    pub async fn collect(self: &Arc<Self>, collect: Collect) -> Result<Collected> {
        let maintenance = self.clone();
        run_to_completion(async move { maintenance.collect_now(collect).await }).await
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
            self.cluster.collect_lost_pauses(&expired).await?;
            self.cluster.collect_claims(min_age).await?;
        }
        let collected = store.collect(Collection { min_age, dry_run, ignored_records, own_pins }).await?;
        let aenv_store::Collected { blobs, pieces, bytes, kept_bytes } = collected;
        let cache_entries = expired.iter().filter(|key| key.starts_with(CACHE)).count();
        Ok(Collected { cache_entries, blobs, pieces, bytes, kept_bytes })
    }

    /// Does the periodic maintenance, and never returns. It collects the store only if that is the node's own, because
    /// no other node then uses it.
    pub(crate) async fn keep_up(self: Arc<Self>, mut orphans: Vec<String>, owns_store: bool) {
        if let Err(error) = self.cluster.drop_earlier_forks().await {
            tracing::warn!("the captures of unfinished forks stay in the store until the next start: {error}");
        }
        for round in 1_u32.. {
            let upkeep = async {
                self.templates.files.delete_old().map_err(Error::io("delete old uploads"))?;
                self.templates.forget_old_jobs().await?;
                if orphans.is_empty() {
                    orphans = self.cluster.unneeded_pauses();
                }
                while let Some(key) = orphans.last() {
                    self.cluster.let_go_of_pause(key).await?;
                    orphans.pop();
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
            if let Err(error) = upkeep.await {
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
            if let Some(Ok(sandbox)) = key.split('/').nth(1).map(|id| self.cluster.sandboxes.get(id)) {
                sandbox.is_still_here().await;
            }
        }
        self.cluster.forget_finished_forks().await?;
        self.cluster.snapshots.follow_deletions().await
    }
}
