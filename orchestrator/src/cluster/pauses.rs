//! Finding a sandbox that any node has paused into the store, and letting go of the pauses that this node does not need.

use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::run_to_completion;

use super::ClusterService;
use crate::model::{Error, RecordedState, Result, SANDBOXES, SandboxError, SandboxInfo, Team, is_random_id, random_id};
use crate::sandbox::{PausedState, Sandbox};
use crate::storage::{PublishState, SharedRecord};

impl ClusterService {
    /// Finds a sandbox of the team. Another team's sandbox is reported as unknown.
    pub async fn find_sandbox_of(self: &Arc<Self>, team: &Team, id: &str) -> Result<Arc<Sandbox>> {
        match self.find_sandbox(id).await {
            Ok(sandbox) if team.sees(&sandbox.info().team) => Ok(sandbox),
            Ok(_) | Err(Error::Sandbox(SandboxError::NotFound { .. })) => {
                let ended = match self.sandboxes.failures.cause(team, id) {
                    None => Box::pin(self.cause_of_loss(team, id)).await,
                    known => known,
                };
                Err(SandboxError::NotFound { id: id.to_owned(), ended }.into())
            }
            Err(error) => Err(error),
        }
    }

    /// Finds a sandbox of this node, or one that any node on the store has paused.
    pub async fn find_sandbox(self: &Arc<Self>, id: &str) -> Result<Arc<Sandbox>> {
        let unknown = match self.sandboxes.get(id) {
            Ok(sandbox) if sandbox.is_still_here().await => return Ok(sandbox),
            Err(failed @ Error::Sandbox(SandboxError::NotFound { ended: Some(_), .. })) if self.lease().is_none() => {
                return Err(failed);
            }
            Err(unknown) => unknown,
            _ => SandboxError::NotFound { id: id.to_owned(), ended: None }.into(),
        };
        if !is_random_id(id) {
            return Err(unknown);
        }
        let (cluster, id) = (self.clone(), id.to_owned());
        run_to_completion(async move { cluster.import_pause(&id).await }).await?.ok_or(unknown)
    }

    /// Makes the sandbox a paused one of this node, if the store has a pause of it that no node has claimed.
    pub(super) async fn import_pause(&self, id: &str) -> Result<Option<Arc<Sandbox>>> {
        let folder = format!("{SANDBOXES}/{id}");
        let _one_at_a_time = self.records.lock(&folder).await;
        if let Ok(sandbox) = self.sandboxes.get(id) {
            return Ok(Some(sandbox));
        }
        for listed in self.store().list_records(&folder).await? {
            if self.claims.claimant(&listed.key).await?.is_none()
                && let Some(SharedRecord::<SandboxInfo> { value: mut info, manifest_ref: Some(manifest), .. }) =
                    self.records.get(&listed.key, Duration::ZERO).await?
                && let RecordedState::Paused { memory, pause, .. } = info.state.clone()
            {
                info.incarnation = random_id();
                info.position.parent.take_if(|checkpoint| self.lineage.pin(checkpoint).is_none());
                let sandbox =
                    self.sandboxes.import(info, PausedState { manifest, has_memory: memory, id: pause }).await?;
                tracing::info!("sandbox {id} was taken up from the store");
                return Ok(Some(sandbox));
            }
        }
        Ok(None)
    }

    /// Returns the keys of the pauses that a crash has left without a sandbox. Those that no other node can have seen
    /// are dropped instead.
    pub(crate) async fn orphaned_pauses(&self) -> Result<Vec<String>> {
        let (needed, mut orphans) = (self.needed_pauses(), Vec::new());
        for key in self.records.local_keys(SANDBOXES).into_iter().filter(|key| !needed.contains(key)) {
            if self.records.publish_state(&key) == Some(PublishState::Unsent) {
                self.records.forget(&key).await?
            } else {
                orphans.push(key)
            }
        }
        Ok(orphans)
    }

    /// Deletes the pause if this node has resumed it. Any other stays in the store for whoever asks for the sandbox.
    pub(crate) async fn let_go_of_pause(&self, key: &str) -> Result<()> {
        let _no_import = self.records.lock(key.rsplit_once('/').map_or(key, |(folder, _)| folder)).await;
        match self.claims.claimant(key).await? {
            _ if self.needed_pauses().contains(key) => Ok(()),
            Some(node) if node == *self.node_id() => self.records.delete(key).await,
            _ => self.records.forget(key).await,
        }
    }
}
