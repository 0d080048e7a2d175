//! Taking over a sandbox whose node has died, or that has failed on this one.

use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::run_to_completion;
use jiff::Timestamp;

use super::ClusterService;
use super::claims::naming;
use super::lease_record::takeover_key;
use crate::model::{
    CheckpointId, ClusterError, Error, LineagePosition, NodeId, Result, SANDBOXES, SandboxId, SandboxInfo,
    SnapshotError, Team, claim_key, random_id,
};
use crate::sandbox::{Ownership, PausedState, Vms};
use crate::storage::{Origin, SharedRecord};

const POLL: Duration = Duration::from_secs(1);

/// The state that a recovered sandbox has gone back to.
#[derive(Debug, Clone)]
pub struct Recovered {
    /// This is `None` if the state is the sandbox's last pause.
    pub snapshot: Option<CheckpointId>,
    pub taken_at: Timestamp,
}

type Fallback = (Origin, LineagePosition, Recovered);

impl ClusterService {
    /// Makes a lost sandbox a paused one of this node, under its id and with its tokens. Of all callers, one succeeds.
    pub async fn recover(self: &Arc<Self>, team: &Team, id: &str) -> Result<Recovered> {
        let (cluster, team, id) = (self.clone(), team.clone(), id.to_owned());
        run_to_completion(async move { cluster.take_over(&team, &id).await }).await
    }

    async fn take_over(self: &Arc<Self>, team: &Team, id: &str) -> Result<Recovered> {
        // Half way through, the sandbox is neither lost nor here.
        let _one_at_a_time = self.records.lock(&format!("recoveries/{id}")).await;
        self.forget_survey().await;
        let lost = self.survey().await?.and_then(|survey| survey.lost.get(id).cloned());
        let lost = lost.map(|(dead, info)| {
            // The lease record of release 0.1 has none, and tells only of the nearest checkpoint.
            let snapshots =
                dead.record.fallbacks.get(id).cloned().unwrap_or_else(|| Vec::from_iter(info.position.parent.clone()));
            (dead.id.clone(), Some(dead.last_seen), snapshots, info)
        });
        let lost = lost.or_else(|| {
            let info = self.sandboxes.failures.remains(id)?;
            Some((self.node_id().clone(), None, self.fallback_snapshots(&info), info))
        });
        let Some((dead, last_seen, snapshots, mut info)) = lost.filter(|(.., info)| team.sees(&info.team)) else {
            return self.find_sandbox_of(team, id).await.and(Err(ClusterError::NotLost(SandboxId::new(id)).into()));
        };
        if !info.wants_recovery() {
            return Err(ClusterError::OptedOut(info.id).into());
        }
        self.sandboxes.vms.require_volumes(&info)?;
        let (origin, position, recovered) = self.last_state(&dead, &info, &snapshots).await?;
        // The dead node's last write may yet arrive, and offer its pause to all nodes.
        if let Some(pause_key) = info.pause_record() {
            self.claims.claim_for(&pause_key, &dead).await?;
            if self.claims.claimant(&pause_key).await?.as_ref() != Some(&dead) {
                return Err(ClusterError::NotLost(info.id).into());
            }
        }
        if !self.store().create_record(&takeover_key(&dead, &info), &naming(self.node_id())).await? {
            return Err(ClusterError::NotLost(info.id).into());
        }
        // There is no way back now.
        while let Some(last_seen) = last_seen {
            match self.has_let_go(&dead, last_seen, &info.id).await {
                Ok(Handover::Released) => break,
                Ok(Handover::HandedOn) => {
                    let _ = self.find_sandbox(id).await;
                    return Err(ClusterError::NotLost(info.id).into());
                }
                Ok(Handover::NotYet) | Err(_) => tokio::time::sleep(POLL).await,
            }
        }

        let (manifest_ref, former) =
            (origin.manifest_ref.clone(), [info.pause_record(), info.last_pause.take().map(|pause| pause.key)]);
        let memory = manifest_ref.manifest().memory.is_some();
        let paused = PausedState { manifest: manifest_ref.clone(), has_memory: memory, id: self.claims.new_pause_id() };
        info.state = paused.recorded();
        (info.ends_at, info.incarnation, info.position, info.evicted) = (Timestamp::now(), random_id(), position, None);
        (info.image, info.recovered_from) = (manifest_ref.manifest().image.clone(), Some(recovered.taken_at));
        info.sessions = None;
        self.claims.share_pause(&info, &manifest_ref).await?;
        let sandbox = self.sandboxes.import(info, paused).await?;
        // A pause goes only once the new one has taken its place in the store, in case this node dies too.
        if recovered.snapshot.is_some() || sandbox.share().await.is_ok() {
            for key in former.into_iter().flatten() {
                self.records.delete(&key).await?;
            }
        }
        tracing::info!(sandbox_id = id, "sandbox {id} was recovered from node {dead}");
        self.forget_survey().await;
        Ok(recovered)
    }

    /// The newest state in the store that the sandbox descends from, with its place in the lineage.
    async fn last_state(&self, dead: &NodeId, info: &SandboxInfo, snapshots: &[CheckpointId]) -> Result<Fallback> {
        if let Some(pause_key) = info.pause_record()
            && self.claims.claimant(&pause_key).await?.as_ref() == Some(dead)
            && let Some(pause) = self.stored_pause(&pause_key, info.recovered_from.unwrap_or(info.ends_at)).await?
        {
            return Ok(pause);
        }
        let pause = match &info.last_pause {
            Some(last) => self.stored_pause(&last.key, last.taken_at).await?.map(|pause| (last, pause)),
            None => None,
        };
        // One without a fallback was not stopped when its node lost its lease, and may still run.
        for id in snapshots.iter().filter(|_| info.has_fallback()) {
            let found = async {
                Ok((self.snapshots.find(&Team::Operator, id).await?, self.snapshots.origin(&Team::Operator, id).await?))
            };
            let (checkpoint, origin) = match found.await {
                Ok((snapshot, (_, origin))) => (snapshot.checkpoint, origin),
                Err(Error::Snapshot(SnapshotError::NotFound(_))) => continue,
                Err(error) => return Err(error),
            };
            if pause.as_ref().is_some_and(|(last, _)| !last.precedes(&info.id, &checkpoint)) {
                break;
            }
            let position = origin.position();
            return Ok((origin, position, Recovered { snapshot: Some(id.clone()), taken_at: checkpoint.created_at }));
        }
        pause.map(|(_, pause)| pause).ok_or_else(|| ClusterError::Unrecoverable(info.id.clone()).into())
    }

    async fn stored_pause(&self, key: &str, taken_at: Timestamp) -> Result<Option<Fallback>> {
        let Some(SharedRecord::<SandboxInfo> {
            value: SandboxInfo { mut position, env, .. },
            manifest_ref: Some(manifest_ref),
            ..
        }) = self.records.get(key, Duration::ZERO).await?
        else {
            return Ok(None);
        };
        let checkpoint = position.parent.as_ref().and_then(|id| self.lineage.pin(id));
        position.parent = position.parent.filter(|_| checkpoint.is_some());
        let origin = Origin { manifest_ref, root: position.root.clone(), checkpoint, env };
        Ok(Some((origin, position, Recovered { snapshot: None, taken_at })))
    }

    async fn has_let_go(&self, node: &NodeId, last_seen: Timestamp, sandbox: &SandboxId) -> Result<Handover> {
        let age = self.ages().await?.into_iter().find(|(id, ..)| id == node).map_or(Duration::MAX, |(.., age)| age);
        let Some(record) = self.lease_record_of(node).await? else { return Ok(Handover::Released) };
        if age.as_secs() <= record.lease_seconds && record.sandboxes.iter().any(|info| info.id == *sandbox) {
            return Ok(Handover::NotYet);
        }
        // A claim comes before its pause is deleted, and so is listed after it.
        let (folder, away) =
            (format!("{SANDBOXES}/{sandbox}"), last_seen + Duration::from_secs(record.lease_seconds / 2));
        for listed in
            [self.store().list_records(&folder).await?, self.store().list_records(&claim_key(&folder)).await?].concat()
        {
            if listed.modified > away && self.claims.claimant(&listed.key).await?.as_ref() != Some(node) {
                return Ok(Handover::HandedOn);
            }
        }
        Ok(Handover::Released)
    }
}

enum Handover {
    NotYet,
    /// Its lease is still over, or it has come back and has ended the sandbox.
    Released,
    /// It has come back just in time to pause the sandbox into the store.
    HandedOn,
}
