//! Snapshots that are asked for again with an idempotency key, as after an answer that was lost.

use super::SnapshotService;
use crate::model::{Error, RequestKey, Result, SandboxInfo, Team};
use crate::storage::{CheckpointInfo, Origin};

impl SnapshotService {
    /// The snapshot that this node took for a request with this key, unless it has been deleted.
    pub(crate) fn taken_here_for(
        &self,
        team: &Team,
        wanted: Option<&RequestKey>,
    ) -> Result<Option<(Origin, CheckpointInfo)>> {
        let Some(wanted) = wanted else { return Ok(None) };
        let found = taken_for(self.checkpoints(team), team, wanted)?;
        Ok(found.and_then(|info| Some((self.lineage.origin(team, &info.checkpoint.id).ok()?, info))))
    }

    /// Looks for that earlier snapshot among those of all nodes on the store, if the sandbox has been on another node.
    pub(crate) async fn taken_elsewhere_for(
        &self,
        sandbox: &SandboxInfo,
        wanted: Option<&RequestKey>,
    ) -> Result<Option<CheckpointInfo>> {
        let Some(wanted) = wanted.filter(|_| !sandbox.incarnation.is_empty()) else { return Ok(None) };
        taken_for(self.list(&sandbox.team).await?, &sandbox.team, wanted)
    }
}

fn taken_for(all: Vec<CheckpointInfo>, team: &Team, wanted: &RequestKey) -> Result<Option<CheckpointInfo>> {
    let has_key = |info: &CheckpointInfo| info.checkpoint.request_key.as_ref().is_some_and(|own| own.key == wanted.key);
    match all.into_iter().find(|info| info.durability.is_some() && info.checkpoint.team == *team && has_key(info)) {
        Some(other) if other.checkpoint.request_key.as_ref() != Some(wanted) => {
            Err(Error::KeyReused(format!("snapshot {}", other.checkpoint.id)))
        }
        found => Ok(found),
    }
}
