//! Checking the catalog, the layers on this node and the store. It changes nothing, and may run beside anything.

use std::collections::{BTreeMap, BTreeSet};

use aenv_proto::daemon::{BlobRange, MAX_READ_BYTES};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::collect::Maintenance;
use crate::model::{DaemonError, Error, Result, SnapshotError};
use crate::storage::{Durability, stored_blobs};

const AT_ONCE: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Area {
    Catalog,
    Layers,
    Store,
}

#[derive(Debug)]
pub struct Problem {
    pub area: Area,
    pub message: String,
    /// Keys of records, such as `snapshots/<id>`.
    pub affects: BTreeSet<String>,
}

#[derive(Debug, Default)]
pub struct Checked {
    pub local_blobs: usize,
    pub store_records: usize,
    pub store_blobs: usize,
    pub problems: Vec<Problem>,
}

/// The keys of the records that need each blob.
type Users = BTreeMap<String, BTreeSet<String>>;

impl Checked {
    fn note(&mut self, area: Area, message: impl ToString, affects: impl IntoIterator<Item = String>) {
        self.problems.push(Problem { area, message: message.to_string(), affects: affects.into_iter().collect() });
    }
}

impl Maintenance {
    /// Local layers are always read whole. With `read_store` so are those in the store.
    pub async fn fsck(&self, read_store: bool) -> Result<Checked> {
        let mut checked = Checked::default();
        for defect in self.catalog.defects().await.unwrap_or_else(|error| vec![error.to_string()]) {
            checked.note(Area::Catalog, defect, None);
        }
        let (mut local, mut remote) = (Users::new(), Users::new());
        // These keep their blobs from being deleted meanwhile.
        let mut manifests = Vec::new();
        for (key, manifest_ref) in self.records.holdings() {
            let manifest = manifest_ref.manifest();
            if manifest_ref.durability() == Durability::Lost {
                checked.note(Area::Layers, SnapshotError::Lost, [key]);
                continue;
            }
            for id in manifest.blobs() {
                let users = match self.context.remote.blob(id) {
                    // It may have no checksums yet.
                    None if manifest_ref.durability() == Durability::Captured => continue,
                    None => &mut local,
                    Some(blob) if blob.registry.is_none() => &mut remote,
                    Some(_) => continue,
                };
                users.entry(id.clone()).or_default().insert(key.clone());
            }
            manifests.push(manifest);
        }
        checked.local_blobs = local.len();
        for (id, users) in local {
            match self.read_whole(&id).await {
                Err(away @ Error::Daemon(DaemonError::Unreachable(_))) => return Err(away),
                Err(error) => checked.note(Area::Layers, error, users),
                Ok(()) => {}
            }
        }
        if let Err(error) = self.check_store(remote, read_store, &mut checked).await {
            checked.note(Area::Store, format!("the store was not checked to the end: {error}"), None);
        }
        Ok(checked)
    }

    async fn read_whole(&self, id: &str) -> Result<()> {
        let (mut daemon, mut offset) = (self.context.daemon.rpc(), 0);
        loop {
            let part = daemon.read_blob(BlobRange { id: id.to_owned(), offset, length: MAX_READ_BYTES }).await?;
            offset += u64::from(MAX_READ_BYTES);
            if offset >= part.get_ref().size {
                return Ok(());
            }
        }
    }

    async fn check_store(&self, own: Users, read_data: bool, checked: &mut Checked) -> Result<()> {
        let (store, mut users) = (&self.context.remote.store, own.clone());
        let fetch = |key: String| async move {
            match store.record(&key).await {
                Err(error) if error.is_transient() => Err(error),
                found => Ok((key, found)),
            }
        };
        let keys = Vec::from_iter(store.list_records("").await?.into_iter().map(|listed| listed.key));
        let mut records = stream::iter(keys).map(fetch).buffered(AT_ONCE);
        while let Some((key, found)) = records.try_next().await? {
            checked.store_records += 1;
            match found.map_err(Error::from).and_then(|found| found.map_or(Ok(vec![]), |it| stored_blobs(&key, it))) {
                Ok(ids) => ids.into_iter().for_each(|id| _ = users.entry(id).or_default().insert(key.clone())),
                Err(error) => checked.note(Area::Store, error, [key]),
            }
        }
        checked.store_blobs = users.len();
        let check = |(id, keys): (String, _)| async move { (store.check(&id, read_data).await, id, keys) };
        let mut outcomes = stream::iter(users).map(check).buffered(AT_ONCE);
        while let Some((outcome, id, keys)) = outcomes.next().await {
            let Err(error) = outcome else { continue };
            if error.is_transient() {
                return Err(error.into());
            }
            // A record may have been deleted, and its data collected, since it was read.
            let mut affects = own.get(&id).cloned().unwrap_or_default();
            for key in keys {
                if store.record(&key).await?.is_some_and(|record| record.blobs.contains(&id)) {
                    affects.insert(key);
                }
            }
            if !affects.is_empty() {
                checked.note(Area::Store, error, affects);
            }
        }
        Ok(())
    }
}
