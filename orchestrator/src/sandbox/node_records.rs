//! The catalog and the node's storage behind the trait [`Records`].

use std::sync::Arc;

use async_trait::async_trait;

use super::dependencies::Records;
use super::failures::Failures;
use crate::catalog::{Catalog, Table};
use crate::concurrency::Pinned;
use crate::model::{
    Checkpoint, CheckpointId, CheckpointKind, Error, RequestKey, Result, SandboxError, SandboxId, SandboxInfo, Team,
};
use crate::snapshots::SnapshotService;
use crate::storage::{CheckpointInfo, Lineage, ManifestRef, Origin, Storage};

pub struct NodeRecords {
    pub catalog: Catalog,
    pub storage: Arc<Storage>,
    pub lineage: Arc<Lineage>,
    pub snapshots: Arc<SnapshotService>,
    pub failures: Arc<Failures>,
}

#[async_trait]
impl Records for NodeRecords {
    async fn save(&self, sandbox: &SandboxInfo) -> Result<()> {
        self.catalog.put(Table::Sandboxes, &sandbox.id, sandbox).await
    }

    async fn delete(&self, id: &SandboxId) -> Result<()> {
        self.catalog.delete(Table::Sandboxes, id).await
    }

    async fn sync(&self) -> Result<()> {
        self.catalog.sync().await
    }

    async fn persist(&self, manifest: &ManifestRef) -> Result<()> {
        self.storage.persist(manifest).await
    }

    fn persist_soon(&self, manifest: &ManifestRef) {
        self.storage.persist_soon(manifest);
    }

    fn collect_garbage_soon(&self) {
        self.storage.tidy_soon();
    }

    fn pin_checkpoint(&self, id: &CheckpointId) -> Option<Pinned<Checkpoint>> {
        self.lineage.pin(id)
    }

    async fn add_checkpoint(&self, origin: &Origin, name: Option<String>) -> Result<CheckpointInfo> {
        // Only a snapshot keeps its data, and so needs its manifest in the catalog.
        if origin.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.kind == CheckpointKind::Snapshot) {
            self.storage.record(&origin.manifest_ref).await?;
        }
        self.lineage.add(origin, name).await
    }

    async fn share_snapshot(&self, snapshot: &CheckpointInfo) -> Result<()> {
        self.snapshots.share(snapshot).await
    }

    fn snapshot_for(&self, team: &Team, key: Option<&RequestKey>) -> Result<Option<(Origin, CheckpointInfo)>> {
        self.snapshots.taken_here_for(team, key)
    }

    async fn add_failure(&self, sandbox: &SandboxInfo, cause: String) {
        self.failures.add(sandbox, cause).await;
    }

    fn not_found(&self, id: &str) -> Error {
        SandboxError::NotFound { id: id.to_owned(), ended: self.failures.cause(&Team::Operator, id) }.into()
    }
}
