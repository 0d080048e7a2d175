//! The one task that deletes and merges blobs.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use aenv_proto::daemon::{Blobs, Inventory};

use super::{Storage, compaction};
use crate::catalog::Table;
use crate::error::Result;

/// A burst of changes is dealt with at once.
const DELAY: Duration = Duration::from_secs(1);
/// A pass looks at every manifest. However many there are, that takes no more than a tenth of the time.
const REST_PER_WORK: u32 = 10;
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const MERGE_RETRY: Duration = Duration::from_secs(60);
const IDLE_INTERVAL: Duration = Duration::from_secs(60);

impl Storage {
    /// Runs for ever. `also` comes before each round. Whatever was found at the start must be claimed by now.
    pub async fn keep_tidy<Also: Future<Output = Result<()>>>(self: &Arc<Self>, also: impl Fn() -> Also) {
        self.all_kept().iter().for_each(|kept| self.store_later(kept));
        loop {
            let (rest, patience) = match self.tidy(also()).await {
                Ok(work) => (DELAY.max(work * REST_PER_WORK), IDLE_INTERVAL),
                Err(error) => {
                    tracing::warn!("cannot tidy the store: {error}");
                    (DELAY, RETRY_INTERVAL)
                }
            };
            let _ = tokio::time::timeout(patience, self.changed.notified()).await;
            tokio::time::sleep(rest).await;
        }
    }

    /// Returns how long the last look at all manifests took.
    async fn tidy(&self, also: impl Future<Output = Result<()>>) -> Result<Duration> {
        // On a full disk this may fail, and deleting must not wait for it.
        let mut outcome = also.await;
        loop {
            // Only here. One that is dropped later has perhaps passed its layers to a machine that the inventory lacks.
            self.register.lock().manifests.retain(|manifest| Arc::strong_count(manifest) > 1);
            let inventory = self.inventory().await?;
            self.settle_captures().await;
            let began = Instant::now();
            let (garbage, run) = (self.garbage(&inventory), self.next_merge(&inventory));
            let work = began.elapsed();
            if !garbage.is_empty() {
                // Or a power cut could bring back a row that names them.
                self.catalog.sync().await?;
                self.daemon.rpc().delete_blobs(Blobs { ids: garbage }).await?;
            }
            outcome = outcome.and(self.forget_dropped().await);
            match run {
                Some(run) => self.merge(run).await?,
                None => return outcome.map(|()| work),
            }
        }
    }

    /// Waits for the captures that are under way, whose blobs no manifest has yet. It holds up no new one.
    async fn settle_captures(&self) {
        let earlier = std::mem::take(&mut *self.captures.lock());
        drop(earlier.write().await);
    }

    fn garbage(&self, inventory: &Inventory) -> Vec<String> {
        let manifests = self.register.lock().manifests.clone();
        let of_machines = inventory.stacks.iter().flat_map(|stack| &stack.ids);
        let needed: HashSet<&String> =
            manifests.iter().flat_map(|manifest| manifest.blobs()).chain(of_machines).collect();
        inventory.blobs.iter().map(|blob| &blob.id).filter(|id| !needed.contains(id)).cloned().collect()
    }

    async fn forget_dropped(&self) -> Result<()> {
        let dropped = |(key, kept): (&String, &Weak<_>)| (kept.strong_count() == 0).then(|| key.clone());
        let keys: Vec<String> = self.register.lock().kept.iter().filter_map(dropped).collect();
        for key in keys {
            self.catalog.delete(Table::Manifests, &key).await?;
            self.register.lock().kept.remove(&key);
        }
        Ok(())
    }

    fn next_merge(&self, inventory: &Inventory) -> Option<Vec<String>> {
        let mut unmergeable = self.unmergeable.lock();
        unmergeable.retain(|_, failed| failed.elapsed() < MERGE_RETRY);
        let manifests: Vec<_> = self.all_kept().iter().map(|kept| (kept.is_template(), kept.manifest())).collect();
        let fixed = manifests.iter().filter(|(template, _)| *template).flat_map(|(_, manifest)| manifest.blobs());
        let mut sizes: HashMap<&String, u64> = inventory.blobs.iter().map(|blob| (&blob.id, blob.bytes)).collect();
        for blob in fixed.chain(unmergeable.keys()) {
            sizes.remove(blob);
        }
        let stacks = manifests.iter().flat_map(|(_, manifest)| manifest.stacks());
        let stacks: Vec<&[String]> =
            stacks.chain(inventory.stacks.iter().map(|stack| &stack.ids)).map(Vec::as_slice).collect();
        compaction::next_merge(&stacks, &sizes).map(<[_]>::to_vec)
    }

    async fn merge(&self, run: Vec<String>) -> Result<()> {
        let merged = match self.daemon.rpc().merge_layers(Blobs { ids: run.clone() }).await {
            Ok(merged) => merged.into_inner().id,
            Err(status) => {
                self.unmergeable.lock().extend(run.into_iter().map(|layer| (layer, Instant::now())));
                return Err(status.into());
            }
        };
        self.settle_captures().await;
        for kept in self.all_kept() {
            let recorded = kept.recorded.lock().await;
            if let Some(manifest) = kept.manifest().with_merged(&run, &merged) {
                if *recorded {
                    self.catalog.put(Table::Manifests, &kept.key, &manifest).await?;
                }
                *kept.manifest.lock() = self.enter_version(manifest);
            }
        }
        Ok(())
    }
}
