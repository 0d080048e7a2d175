//! Which manifests the node needs. A blob is deleted when no manifest in memory, and no VM, has it.

mod compaction;
mod upkeep;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use aenv_proto::daemon::{BLOBS_STORED_AT_ONCE, Blobs, Empty, Inventory};
use aenv_service::tasks::spawn_background;
use parking_lot::Mutex;
use rapidhash::RapidHashSet;
use tokio::sync::{Notify, OwnedRwLockReadGuard, RwLock, Semaphore};

use super::remote::{RemoteBlobs, RemoteStorage};
use crate::catalog::{Catalog, Table};
use crate::concurrency::{Pinnable, Pinned};
use crate::daemon::Daemon;
use crate::model::{Error, Manifest, Result, SnapshotError};

/// Lets the answer to a capture, and the request that follows it, have the CPU first.
const PERSIST_DELAY: Duration = Duration::from_millis(250);
const PERSIST_RETRY: Duration = Duration::from_secs(5);

/// What a snapshot would survive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// Either service being killed.
    Captured,
    /// A power cut.
    Disk,
    /// The loss of the node.
    Store,
    /// Some of its data is gone.
    Lost,
}

/// A counted reference to a manifest. The manifest's row in the catalog, and then its data, go when the last one is dropped.
pub type ManifestRef = Arc<ManifestEntry>;

/// A manifest that somebody needs, and what is known of its data.
pub struct ManifestEntry {
    pub key: String,
    /// Compaction puts an equal one in its place.
    manifest: Mutex<Pinned<Manifest>>,
    durability: Mutex<Durability>,
    template: AtomicBool,
    /// When its bundles were last known to be cached. Held while they are fetched.
    pub prefetched: tokio::sync::Mutex<Option<Instant>>,
    /// Whether it has a row. Held while that is written.
    recorded: tokio::sync::Mutex<bool>,
    changed: Arc<Notify>,
}

impl ManifestEntry {
    /// Its blobs stay for as long as the result does.
    pub fn manifest(&self) -> Pinned<Manifest> {
        self.manifest.lock().clone()
    }

    pub fn intact_manifest(&self) -> Result<Pinned<Manifest>> {
        if self.durability() == Durability::Lost { Err(SnapshotError::Lost.into()) } else { Ok(self.manifest()) }
    }

    pub fn durability(&self) -> Durability {
        *self.durability.lock()
    }

    /// Raises the durability. It never falls again, unless data is lost.
    pub fn reach(&self, reached: Durability) {
        let mut durability = self.durability.lock();
        if matches!(*durability, Durability::Captured | Durability::Disk) {
            *durability = reached;
        }
    }

    pub fn is_template(&self) -> bool {
        self.template.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
impl ManifestEntry {
    /// A reference that no [`Storage`] knows of.
    pub fn fake(key: &str, manifest: Manifest) -> ManifestRef {
        let (template, prefetched, recorded, changed) = Default::default();
        let (manifest, durability) = (Pinned::new(manifest).into(), Durability::Captured.into());
        Arc::new(Self { key: key.to_owned(), manifest, durability, template, prefetched, recorded, changed })
    }
}

impl Drop for ManifestEntry {
    fn drop(&mut self) {
        self.changed.notify_one();
    }
}

#[derive(Default)]
struct Register {
    entries: HashMap<String, Weak<ManifestEntry>>,
    /// All that anybody has held since the last inventory, also those that compaction has replaced.
    manifests: Vec<Pinnable<Manifest>>,
    /// The few entries that belong to templates. Every published pause and snapshot looks at these.
    templates: Vec<Weak<ManifestEntry>>,
}

pub struct Storage {
    daemon: Daemon,
    catalog: Catalog,
    remote: Arc<RemoteStorage>,
    register: Mutex<Register>,
    /// Held for reading by the captures under way.
    captures: Mutex<Arc<RwLock<()>>>,
    /// Held for writing from finding garbage until it is gone, as an adoption can make any blob needed again.
    adoptions: RwLock<()>,
    tidying: tokio::sync::Mutex<()>,
    persisting: Semaphore,
    /// Layers whose merge failed, and when. One that is damaged or too large must not hold up all others.
    unmergeable: Mutex<HashMap<String, Instant>>,
    /// A stack is so deep that its merge cannot wait.
    urgent: Notify,
    changed: Arc<Notify>,
}

/// The manifests of an earlier run, by key, for their owners to claim.
pub type LoadedManifests = HashMap<String, ManifestRef>;

impl Storage {
    pub async fn open(
        daemon: Daemon,
        catalog: Catalog,
        remote: Arc<RemoteStorage>,
    ) -> Result<(Arc<Self>, LoadedManifests)> {
        let rows: Vec<(String, Manifest)> = catalog.all(Table::Manifests).await?;
        let (register, captures, adoptions, tidying, unmergeable, changed) = Default::default();
        let persisting = Semaphore::new(BLOBS_STORED_AT_ONCE);
        let storage = Arc::new(Self {
            daemon,
            catalog,
            remote,
            register,
            captures,
            adoptions,
            tidying,
            persisting,
            unmergeable,
            urgent: Notify::new(),
            changed,
        });
        let found = rows.into_iter().map(|(key, manifest)| (key.clone(), storage.enter(key, manifest, true))).collect();
        storage.inventory().await?;
        Ok((storage, found))
    }

    /// The caller holds this guard from when it asks the daemon for a capture until the manifest is registered.
    pub async fn capturing(&self) -> OwnedRwLockReadGuard<()> {
        let captures = self.captures.lock().clone();
        captures.read_owned().await
    }

    pub fn keep(&self, manifest: Manifest) -> ManifestRef {
        if manifest.stacks().any(|stack| stack.len() > upkeep::URGENT_DEPTH) {
            self.urgent.notify_one();
        }
        self.tidy_soon();
        self.enter(hex::encode(rand::random::<[u8; 16]>()), manifest, false)
    }

    /// Keeps a manifest whose data is in the store or in a registry.
    pub async fn adopt(&self, manifest: Manifest, blobs: &RemoteBlobs) -> Result<ManifestRef> {
        let _adopting = self.adoptions.read().await;
        self.remote.learn(&manifest, blobs).await?;
        Ok(self.keep(manifest))
    }

    /// A template's layers are shared by all that is made from it, so they are never merged.
    pub fn mark_as_template(&self, manifest_ref: &ManifestRef) {
        if !manifest_ref.template.swap(true, Ordering::Relaxed) {
            self.register.lock().templates.push(Arc::downgrade(manifest_ref));
        }
    }

    pub fn templates(&self) -> Vec<Pinned<Manifest>> {
        let refs = Vec::from_iter(self.register.lock().templates.iter().filter_map(Weak::upgrade));
        refs.iter().map(|manifest_ref| manifest_ref.manifest()).collect()
    }

    /// Writes the manifest's row. This must come before any other row that names the manifest.
    pub async fn record(&self, manifest_ref: &ManifestRef) -> Result<()> {
        let mut recorded = manifest_ref.recorded.lock().await;
        if !*recorded {
            self.catalog.put(Table::Manifests, &manifest_ref.key, &*manifest_ref.manifest()).await?;
            *recorded = true;
        }
        Ok(())
    }

    /// Returns when the manifest's data, and all that the catalog has been told, would survive a power cut.
    pub async fn persist(&self, manifest_ref: &ManifestRef) -> Result<()> {
        let manifest = manifest_ref.intact_manifest()?;
        self.daemon.rpc().store_blobs(Blobs { ids: manifest.blobs().cloned().collect() }).await?;
        self.catalog.sync().await?;
        manifest_ref.reach(Durability::Disk);
        Ok(())
    }

    /// Persists the manifest in the background. It tries until that works, or nobody needs the manifest any more.
    pub fn persist_soon(self: &Arc<Self>, manifest_ref: &ManifestRef) {
        let (storage, manifest_ref) = (self.clone(), Arc::downgrade(manifest_ref));
        spawn_background("writing a capture to disk", async move {
            tokio::time::sleep(PERSIST_DELAY).await;
            loop {
                let turn = storage.persisting.acquire().await;
                let Some(manifest_ref) = manifest_ref.upgrade() else { return };
                match storage.persist(&manifest_ref).await {
                    Ok(()) | Err(Error::Snapshot(SnapshotError::Lost)) => return,
                    Err(error) => tracing::warn!("a snapshot is not on disk yet: {error}"),
                }
                drop((turn, manifest_ref));
                tokio::time::sleep(PERSIST_RETRY).await;
            }
        });
    }

    /// Something may have become garbage, or worth merging.
    pub fn tidy_soon(&self) {
        self.changed.notify_one();
    }

    fn enter(&self, key: String, manifest: Manifest, recorded: bool) -> ManifestRef {
        let manifest_ref = Arc::new(ManifestEntry {
            key,
            manifest: self.enter_version(manifest).into(),
            durability: Durability::Captured.into(),
            template: AtomicBool::new(false),
            prefetched: None.into(),
            recorded: recorded.into(),
            changed: self.changed.clone(),
        });
        self.register.lock().entries.insert(manifest_ref.key.clone(), Arc::downgrade(&manifest_ref));
        manifest_ref
    }

    fn enter_version(&self, manifest: Manifest) -> Pinned<Manifest> {
        let manifest = Pinned::new(manifest);
        self.register.lock().manifests.push(manifest.pinnable());
        manifest
    }

    fn all_refs(&self) -> Vec<ManifestRef> {
        self.register.lock().entries.values().filter_map(Weak::upgrade).collect()
    }

    /// What the daemon has. Whatever needs more than that and the store can give is marked as lost.
    async fn inventory(&self) -> Result<Inventory> {
        let earlier = self.all_refs();
        let inventory = self.daemon.rpc().list_blobs(Empty {}).await?.into_inner();
        let present: RapidHashSet<&String> = inventory.blobs.iter().map(|blob| &blob.id).collect();
        for manifest_ref in earlier.iter().filter(|manifest_ref| manifest_ref.durability() != Durability::Lost) {
            let manifest = manifest_ref.manifest();
            let absent = Vec::from_iter(manifest.blobs().filter(|blob| !present.contains(blob)));
            self.remote.mark(absent.iter().copied()).await?;
            if let Some(blob) = absent.iter().find(|blob| self.remote.blob(blob).is_none()) {
                tracing::warn!("a snapshot is lost, as the daemon lacks {blob}");
                *manifest_ref.durability.lock() = Durability::Lost;
            }
        }
        Ok(inventory)
    }
}
