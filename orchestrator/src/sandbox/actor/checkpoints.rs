//! Capturing a sandbox for a snapshot or a fork. The sandbox goes on as it was.

use std::sync::Arc;

use tracing::instrument;

use super::{SandboxActor, State, unless_fenced};
use crate::concurrency::Pinned;
use crate::model::{Checkpoint, CheckpointId, CheckpointKind, EventKind, OPERATION, Result, VmError};
use crate::sandbox::dependencies::{AgentRequest, SandboxVm, Vms};
use crate::sandbox::requests::NewSnapshot;
use crate::storage::{CheckpointInfo, ManifestRef, Origin};

impl<V: Vms> SandboxActor<V> {
    #[instrument(target = OPERATION, name = "snapshot", skip_all, fields(sandbox_id = self.info.id.as_str()))]
    pub(super) async fn snapshot(&mut self, new: NewSnapshot) -> Result<(Origin, CheckpointInfo)> {
        let records = self.shared.records.clone();
        // A repeat of a request may have queued behind the first.
        if let Some(taken) = records.snapshot_for(&self.info.team, new.request_key.as_ref())? {
            return Ok(taken);
        }
        let (origin, snapshot) = self.take_checkpoint(CheckpointKind::Snapshot, new).await?;
        if self.info.is_paused() {
            // The snapshot shares the data of the pause, and is reported as on disk whenever that is.
            records.sync().await?;
        }
        records.persist_soon(&origin.manifest_ref);
        if let Err(error) = records.share_snapshot(&snapshot).await {
            tracing::warn!("snapshot {} goes to the store only after the next start: {error}", snapshot.checkpoint.id);
        }
        Ok((origin, snapshot))
    }

    pub(super) async fn prepare_fork(&mut self) -> Result<Origin> {
        self.take_checkpoint(CheckpointKind::Fork, NewSnapshot::default()).await.map(|(origin, _)| origin)
    }

    async fn take_checkpoint(&mut self, kind: CheckpointKind, new: NewSnapshot) -> Result<(Origin, CheckpointInfo)> {
        self.release().await;
        let captured = self.capture(new.memory).await;
        self.resume_vcpus().await;
        let (manifest_ref, mut info) = (captured?, self.draft());
        let checkpoint = Pinned::new(Checkpoint {
            id: CheckpointId::random(),
            team: info.team.clone(),
            kind,
            sandbox: info.id.clone(),
            position: info.position.clone(),
            created_at: self.now(),
            memory: manifest_ref.intact_manifest()?.memory.is_some(),
            metadata: new.metadata,
            request_key: new.request_key,
        });
        let (root, env) = (info.position.root.clone(), info.env.clone());
        let origin = Origin { manifest_ref, root, checkpoint: Some(checkpoint), env };
        // This is the commit.
        let added = self.shared.records.add_checkpoint(&origin, new.name).await?;

        (self.parent, info.position) = (origin.checkpoint.clone(), origin.position());
        info.has_snapshot |= kind == CheckpointKind::Snapshot;
        // If this fails, the next server at worst shows the sandbox under the checkpoint before.
        if let Err(error) = self.save(&info).await {
            tracing::warn!("the record of sandbox {} is behind: {error}", info.id);
        }
        self.take_effect(info).await;
        let event = if kind == CheckpointKind::Snapshot { EventKind::Snapshotted } else { EventKind::Forked };
        self.handle.announce(event, added.checkpoint.id.as_str());
        Ok((origin, added))
    }

    /// Returns the sandbox's present disks, with its memory if that is asked for. A running guest is left stopped.
    pub(super) async fn capture(&mut self, memory: bool) -> Result<ManifestRef> {
        if !memory {
            self.ask_agent(AgentRequest::SyncDisk).await?;
        }
        if let State::Paused(paused) = &self.state {
            return Ok(paused.manifest.clone());
        }
        let (run, outline) = (self.state.run_mut().ok_or(VmError::Stopped)?, self.info.outline());
        let turn =
            match unless_fenced(&*self.shared.ownership, &self.info, run.vm.wait_to_capture(&outline, memory)).await {
                Ok(turn) => turn?,
                // The guest must not run during the rest of the wait.
                Err(_) => {
                    run.vcpus_are_stopped = true;
                    run.vm.stop_vcpus().await?;
                    run.vm.wait_to_capture(&outline, memory).await?
                }
            };
        let capture = run.vm.capture(turn, &outline, &mut run.vcpus_are_stopped).await?;
        self.vms.sync_volumes_soon(&self.info);
        // The operation's commit saves this, or else a later one.
        Arc::make_mut(&mut self.info).position.added_bytes += capture.added_bytes;
        Ok(capture.manifest_ref)
    }
}
