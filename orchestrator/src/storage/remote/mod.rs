//! Blobs that live in the store or in a registry, and that the daemon reads through its cache.

mod bundles;
mod registries;
mod supply;
mod upload;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use aenv_oci::{Digest, Reference};
use aenv_proto::daemon::{Blob, SizedBlobs};
use aenv_store::Store;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub use self::bundles::plan_bundles;
pub use self::registries::{ImageName, Registries, RegistrySettings};
pub use self::upload::DaemonBlob;
use crate::catalog::{Catalog, Table};
use crate::concurrency::KeyedLocks;
use crate::daemon::Daemon;
use crate::model::{Manifest, NodeId, Result, StorageError};

const IDENTITY_LIMIT: Duration = Duration::from_secs(2);
/// How long a restart waits for the check of a store that it knows. Guests may be waiting for chunks meanwhile.
const RECHECK_LIMIT: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RemoteBlob {
    pub bytes: u64,
    /// It is or was a template's, and is never merged.
    pub fixed: bool,
    /// Set for a layer that stays in its registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub registry: Option<(Reference, Digest)>,
    /// A team has named that registry, which therefore must not lead to a closed address.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub confined: bool,
}

pub type RemoteBlobs = BTreeMap<String, RemoteBlob>;

pub struct RemoteStorage {
    pub store: Store,
    pub node: NodeId,
    pub registries: Registries,
    daemon: Daemon,
    catalog: Catalog,
    blobs: RwLock<HashMap<String, RemoteBlob>>,
    /// The blobs whose upload has begun, which the store must keep like the others.
    begun: Mutex<HashSet<String>>,
    uploads: KeyedLocks,
    /// The fetches that reads wait for: their blobs, and when they began.
    fetches: Mutex<Vec<Weak<(String, Instant)>>>,
}

impl RemoteStorage {
    /// The store need not answer, unless this is the first start with that location.
    pub async fn open(
        location: &str,
        registries: RegistrySettings,
        daemon: Daemon,
        catalog: Catalog,
    ) -> Result<Arc<Self>> {
        let facts: HashMap<String, String> = catalog.all(Table::Facts).await?;
        let node = NodeId::new(facts.get("node").cloned().unwrap_or_else(|| hex::encode(rand::random::<[u8; 16]>())));
        let store = Store::open(location, &node)?;
        let registries = Registries::open(registries, store.clone(), catalog.clone()).await?;
        let blobs: HashMap<String, RemoteBlob> = catalog.all(Table::RemoteBlobs).await?;
        // Even the same location may be another store, such as the empty folder under a missing mount.
        let is_known = facts.get("location").is_some_and(|known| known == location);
        let identity = match is_known {
            true => tokio::time::timeout(IDENTITY_LIMIT, store.identity()).await.ok().and_then(|answer| answer.ok()),
            false => Some(store.identity().await?),
        };
        store.check_shareable(if is_known { RECHECK_LIMIT } else { Duration::MAX }).await?;
        if let Some(identity) = identity.filter(|identity| !is_known || facts.get("store") != Some(identity)) {
            if !blobs.is_empty() && facts.get("store") != Some(&identity) {
                return Err(StorageError::OtherStore(facts.get("location").cloned().unwrap_or_default()).into());
            }
            for (fact, value) in [("node", node.as_str()), ("store", &identity), ("location", location)] {
                catalog.put(Table::Facts, fact, &value).await?;
            }
            catalog.sync().await?;
        }
        let (begun, uploads, fetches) = Default::default();
        Ok(Arc::new(Self { store, node, registries, daemon, catalog, blobs: blobs.into(), begun, uploads, fetches }))
    }

    pub fn blob(&self, id: &str) -> Option<RemoteBlob> {
        self.blobs.read().get(id).cloned()
    }

    /// Returns those of the manifest's blobs and bundles that are remote.
    pub fn blobs_of(&self, manifest: &Manifest) -> RemoteBlobs {
        manifest.blobs_and_bundles().filter_map(|id| Some((id.clone(), self.blob(id)?))).collect()
    }

    /// Makes the blobs of a manifest from elsewhere readable here.
    pub async fn learn(&self, manifest: &Manifest, blobs: &RemoteBlobs) -> Result<()> {
        self.enter(blobs.clone()).await?;
        self.mark(manifest.blobs()).await
    }

    /// Tells the daemon of those among these blobs that are remote.
    pub async fn mark(&self, ids: impl Iterator<Item = &String>) -> Result<()> {
        let sized = |id: &String| Some(Blob { id: id.clone(), bytes: self.blob(id)?.bytes, remote: true });
        let blobs: Vec<Blob> = ids.filter_map(sized).collect();
        if !blobs.is_empty() {
            self.daemon.rpc().mark_remote(SizedBlobs { blobs }).await?;
        }
        Ok(())
    }

    /// Forgets all others.
    pub async fn retain(&self, in_use: &HashSet<String>) -> Result<()> {
        self.begun.lock().retain(|id| in_use.contains(id));
        let unused: Vec<String> = self.blobs.read().keys().filter(|id| !in_use.contains(*id)).cloned().collect();
        for id in unused {
            self.catalog.delete(Table::RemoteBlobs, &id).await?;
            self.blobs.write().remove(&id);
        }
        Ok(())
    }

    /// Tells the store's collector what this node needs now.
    pub async fn repin(&self) -> Result<()> {
        let needed = || {
            let begun = self.begun.lock().clone();
            begun.into_iter().chain(self.blobs.read().keys().cloned()).collect()
        };
        Ok(self.store.repin(needed).await?)
    }

    async fn enter(&self, mut blobs: RemoteBlobs) -> Result<()> {
        blobs.retain(|id, blob| self.blob(id).is_none_or(|known| blob.fixed && !known.fixed));
        let row = |(id, blob): (&String, _)| Ok((Table::RemoteBlobs, id.clone(), serde_json::to_string(blob)?));
        if !blobs.is_empty() {
            self.catalog.put_all(blobs.iter().map(row).collect::<Result<_>>()?).await?;
            self.blobs.write().extend(blobs);
        }
        Ok(())
    }
}
