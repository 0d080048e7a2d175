//! Deleting and merging blobs.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use aenv_proto::daemon::{Blobs, Empty, Inventory};
use rapidhash::{RapidHashMap, RapidHashSet};

use super::{Durability, ManifestRef, Storage, compaction};
use crate::catalog::Table;
use crate::model::{Error, Result, StorageError};

/// A burst of changes is dealt with at once.
const DELAY: Duration = Duration::from_secs(1);
/// A pass looks at every manifest. With a rest in proportion, its share of the CPU does not grow with their number.
const REST_PER_MANIFEST: Duration = Duration::from_millis(3);
/// Space and merges must not wait for longer.
const LONGEST_REST: Duration = Duration::from_secs(30);
/// This depth is well below the 255 layers at which captures are refused.
pub const URGENT_DEPTH: usize = 96;
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const MERGE_RETRY: Duration = Duration::from_secs(60);
const FETCH_LIMIT: Duration = Duration::from_secs(10);
const IDLE_INTERVAL: Duration = Duration::from_secs(60);

impl Storage {
    /// Deletes and merges blobs, and never returns. `also` runs before each round. All manifests that were loaded at
    /// the start must be claimed before this call.
    pub async fn keep_tidy<Also: Future<Output = Result<()>>>(self: &Arc<Self>, also: impl Fn() -> Also) {
        self.all_refs().iter().for_each(|manifest_ref| self.persist_soon(manifest_ref));
        loop {
            let (rest, patience) = match self.tidy(also()).await {
                Ok(()) => {
                    let rest = REST_PER_MANIFEST * self.register.lock().entries.len() as u32;
                    (rest.min(LONGEST_REST), IDLE_INTERVAL)
                }
                Err(error) => {
                    tracing::warn!("cannot tidy the node's blobs: {error}");
                    (DELAY, RETRY_INTERVAL)
                }
            };
            let _ = tokio::time::timeout(patience, self.changed.notified()).await;
            let _ = tokio::join!(tokio::time::sleep(DELAY), tokio::time::timeout(rest, self.urgent.notified()));
        }
    }

    pub async fn tidy(&self, also: impl Future<Output = Result<()>>) -> Result<()> {
        let _tidying = self.tidying.lock().await;
        // On a full disk this may fail, and deleting must not wait for it.
        let mut outcome = also.await;
        loop {
            // Manifests are released only at this point. One that is dropped later may have passed its layers to a VM
            // that the inventory lacks.
            self.register.lock().manifests.retain(|manifest| manifest.is_pinned());
            let inventory = self.inventory().await?;
            self.settle_captures().await;
            let no_adoptions = self.adoptions.write().await;
            let (needed, run) = (self.needed(&inventory), self.next_merge(&inventory));
            let present = || inventory.blobs.iter().map(|blob| &blob.id);
            let garbage: Vec<String> = present().filter(|id| !needed.contains(*id)).cloned().collect();
            if !garbage.is_empty() {
                // Without this sync, a power cut could bring back a row that names the deleted blobs.
                self.catalog.sync().await?;
                self.daemon.rpc().delete_blobs(Blobs { ids: garbage }).await?;
            }
            // The daemon keeps what a VMM still maps, so only it can tell what is left.
            let left = self.daemon.rpc().list_blobs(Empty {}).await?.into_inner().blobs;
            let in_use = needed.into_iter().chain(left.into_iter().map(|blob| blob.id)).collect();
            outcome = outcome.and(self.forget_dropped().await).and(self.remote.retain(&in_use).await);
            drop(no_adoptions);
            match run {
                Some(run) => self.merge(run).await?,
                None => return outcome,
            }
        }
    }

    /// Waits for the captures that are under way, whose blobs no manifest has yet. It holds up no new one.
    async fn settle_captures(&self) {
        let earlier = std::mem::take(&mut *self.captures.lock());
        drop(earlier.write().await);
    }

    fn needed(&self, inventory: &Inventory) -> HashSet<String> {
        let manifests = self.register.lock().manifests.clone();
        let of_vms = inventory.stacks.iter().flat_map(|stack| &stack.ids);
        let needed: RapidHashSet<&String> =
            manifests.iter().flat_map(|manifest| manifest.blobs_and_bundles()).chain(of_vms).collect();
        needed.into_iter().cloned().collect()
    }

    /// What would be needed if one holder let go of each of these.
    pub async fn needed_without(&self, released: Vec<ManifestRef>) -> Result<HashSet<String>> {
        let mut holders = HashMap::new();
        released.iter().for_each(|manifest_ref| *holders.entry(manifest_ref.key.clone()).or_insert(0) += 1);
        drop(released);
        let stacks = self.daemon.rpc().list_blobs(Empty {}).await?.into_inner().stacks;
        let held = |manifest_ref: &ManifestRef| {
            Arc::strong_count(manifest_ref) - 1 > holders.get(&manifest_ref.key).copied().unwrap_or(0)
        };
        let manifests: Vec<_> = self
            .all_refs()
            .iter()
            .filter(|manifest_ref| held(manifest_ref))
            .map(|manifest_ref| manifest_ref.manifest())
            .collect();
        let of_manifests = manifests.iter().flat_map(|manifest| manifest.blobs_and_bundles()).cloned();
        Ok(of_manifests.chain(stacks.into_iter().flat_map(|stack| stack.ids)).collect())
    }

    /// Returns the manifests that are in the store except for a merged layer, which must stay on the local disk until
    /// it is uploaded too.
    pub fn merged_since_upload(&self) -> Vec<ManifestRef> {
        let is_behind =
            |manifest_ref: &ManifestRef| manifest_ref.manifest().blobs().any(|blob| self.remote.blob(blob).is_none());
        self.all_refs()
            .into_iter()
            .filter(|manifest_ref| manifest_ref.durability() == Durability::Store)
            .filter(is_behind)
            .collect()
    }

    async fn forget_dropped(&self) -> Result<()> {
        self.register.lock().templates.retain(|manifest_ref| manifest_ref.strong_count() > 0);
        let dropped =
            |(key, manifest_ref): (&String, &Weak<_>)| (manifest_ref.strong_count() == 0).then(|| key.clone());
        let keys: Vec<String> = self.register.lock().entries.iter().filter_map(dropped).collect();
        for key in keys {
            self.catalog.delete(Table::Manifests, &key).await?;
            self.register.lock().entries.remove(&key);
        }
        Ok(())
    }

    fn next_merge(&self, inventory: &Inventory) -> Option<Vec<String>> {
        let mut unmergeable = self.unmergeable.lock();
        unmergeable.retain(|_, failed| failed.elapsed() < MERGE_RETRY);
        let manifests = Vec::from_iter(self.all_refs().iter().map(|manifest_ref| manifest_ref.manifest()));
        let templates = self.templates();
        let fixed = templates.iter().flat_map(|manifest| manifest.blobs());
        let mut sizes: RapidHashMap<&String, u64> = inventory.blobs.iter().map(|blob| (&blob.id, blob.bytes)).collect();
        for blob in fixed.chain(unmergeable.keys()) {
            sizes.remove(blob);
        }
        sizes.retain(|blob, _| self.remote.blob(blob).is_none_or(|remote| !remote.fixed));
        let stacks = manifests.iter().flat_map(|manifest| manifest.stacks());
        let stacks: Vec<&[String]> =
            stacks.chain(inventory.stacks.iter().map(|stack| &stack.ids)).map(Vec::as_slice).collect();
        compaction::next_merge(&stacks, &sizes).map(<[_]>::to_vec)
    }

    async fn merge(&self, run: Vec<String>) -> Result<()> {
        let merge = async {
            // Deleting waits for a merge, which must therefore not wait long for the store.
            match tokio::time::timeout(FETCH_LIMIT, self.remote.warm(run.clone())).await {
                Ok(Ok(_) | Err(Error::Invalid { .. })) => {}
                Ok(Err(error)) => return Err(error),
                Err(_) => return Err(StorageError::StoreSilent(FETCH_LIMIT).into()),
            }
            Ok(self.daemon.rpc().merge_layers(Blobs { ids: run.clone() }).await?.into_inner().id)
        };
        let merged = merge.await.inspect_err(|_| {
            self.unmergeable.lock().extend(run.iter().map(|layer| (layer.clone(), Instant::now())));
        })?;
        self.settle_captures().await;
        for manifest_ref in self.all_refs() {
            let recorded = manifest_ref.recorded.lock().await;
            if let Some(manifest) = manifest_ref.manifest().with_merged(&run, &merged) {
                if *recorded {
                    self.catalog.put(Table::Manifests, &manifest_ref.key, &manifest).await?;
                }
                *manifest_ref.manifest.lock() = self.enter_version(manifest);
            }
        }
        Ok(())
    }
}
