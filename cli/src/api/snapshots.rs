//! The calls that save a sandbox's state and restore it.

use aenv_api_types::{
    CreateSnapshot, DeleteTemplate, ErrorBody, ForkOptions, ForkOutcome, ForkSandbox, GetLineage, GetSnapshot,
    LineageEntry, LineageQuery, ListSnapshots, NewSnapshot, RecoverOptions, RecoverSandbox, RecoveredFrom, RollBack,
    RollbackOptions, Snapshot, SnapshotQuery,
};
use serde::de::Error as _;

use super::{Api, Sandbox, WORK_LIMIT, seconds};
use crate::error::{Error, Result};

impl Api {
    /// Forks a sandbox. Each child has its own result, because one can fail while the others start.
    pub async fn fork(&self, id: &str, count: u32, timeout_seconds: u64) -> Result<Vec<Result<Sandbox>>> {
        let (count, timeout) = (Some(count as usize), Some(seconds(timeout_seconds)?));
        let fork = ForkSandbox { id: id.to_owned(), body: ForkOptions { count, timeout, ..ForkOptions::default() } };
        let outcome = |child| match child {
            ForkOutcome::Sandbox(sandbox) => Ok(Sandbox::from(*sandbox)),
            ForkOutcome::Error(ErrorBody { code, message }) => Err(Error::Refused { status: code, message }),
        };
        Ok(self.call_within(WORK_LIMIT, fork).await?.into_iter().map(outcome).collect())
    }

    pub async fn snapshot(&self, id: &str, new: &NewSnapshot) -> Result<Snapshot> {
        self.call_without_limit(CreateSnapshot { id: id.to_owned(), body: new.clone() }).await
    }

    /// Lists all snapshots, or those that one sandbox took, newest first.
    pub async fn snapshots(&self, sandbox: Option<&str>) -> Result<Vec<Snapshot>> {
        let query =
            |next_token| SnapshotQuery { sandbox_id: sandbox.map(str::to_owned), next_token, ..Default::default() };
        self.all_pages(|next_token| ListSnapshots { query: query(next_token) }).await
    }

    pub async fn get_snapshot(&self, id_or_name: &str) -> Result<Snapshot> {
        self.call(GetSnapshot { id: id_or_name.to_owned() }).await
    }

    pub async fn delete_snapshot(&self, id_or_name: &str) -> Result<()> {
        self.call(DeleteTemplate { id: id_or_name.to_owned() }).await
    }

    pub async fn rollback(&self, id: &str, snapshot: &str) -> Result<Sandbox> {
        let body = RollbackOptions { snapshot_id: snapshot.to_owned(), timeout: None };
        self.call_within(WORK_LIMIT, RollBack { id: id.to_owned(), body }).await.map(Sandbox::from)
    }

    pub async fn recover(&self, id: &str, timeout_seconds: u64) -> Result<RecoveredFrom> {
        let body = RecoverOptions { timeout: Some(seconds(timeout_seconds)?) };
        let recovered = self.call_without_limit(RecoverSandbox { id: id.to_owned(), body }).await?;
        Ok(recovered.sandbox.recovered_from.ok_or_else(|| serde_json::Error::missing_field("recoveredFrom"))?)
    }

    /// Returns the lineage with parents before their children. With an `id`, it returns only that entry, its ancestors
    /// and its descendants.
    pub async fn lineage(&self, id: Option<&str>) -> Result<Vec<LineageEntry>> {
        self.call(GetLineage { query: LineageQuery { id: id.map(str::to_owned) } }).await
    }
}
