//! What a sandbox's task does on request. Each operation takes effect with one write to the catalog, and a failure or a
//! crash before that leaves the sandbox as it was.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aenv_egress::Policy;
use jiff::Timestamp;
use tracing::instrument;

use super::actor::{Life, SandboxActor};
use super::{Gate, NewSnapshot, Pause, Resume};
use crate::model::{
    Checkpoint, CheckpointKind, Error, EventKind, Evicted, OPERATION, RecordedState, Result, SandboxInfo, Sessions,
    later, random_id, stage, time_until,
};
use crate::storage::{CheckpointInfo, ManifestRef, Origin};
use crate::vm::{Agent, Start, Vm};

const HEALTH_LIMIT: Duration = Duration::from_secs(10);
const SYNC_LIMIT: Duration = Duration::from_secs(120);
/// The least that a sandbox gets when it is resumed without a timeout.
const WAKE_TIMEOUT: Duration = Duration::from_secs(300);

impl SandboxActor {
    pub async fn set_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.require_running()?;
        self.change(|info| info.restart_timeout(timeout)).await
    }

    pub async fn extend_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.require_running()?;
        if self.sandbox.info().has_sessions() {
            let for_good = |info: &mut SandboxInfo| {
                info.sessions = None;
                info.continue_countdown(timeout);
            };
            self.change(for_good).await?;
        } else if later(Timestamp::now(), timeout) > self.sandbox.info().ends_at {
            self.set_timeout(timeout).await?;
        }
        Ok(())
    }

    pub async fn ensure_running(&mut self, resume: Resume) -> Result<bool> {
        let info = self.sandbox.info();
        if info.is_paused() {
            self.resume(resume).await?;
        } else {
            self.extend_timeout(resume.timeout).await?;
            if let Some(on_timeout) = resume.on_timeout {
                self.change(|info| info.lifecycle.on_timeout = on_timeout).await?;
            }
        }
        Ok(info.is_paused())
    }

    pub async fn set_policy(&mut self, policy: Policy) -> Result<()> {
        self.require_running()?;
        if self.sandbox.info().policy.rules.is_empty() && !policy.rules.is_empty() {
            let outside = self.node.context.outside.clone();
            self.tell_agent(SYNC_LIMIT, async |mut agent| agent.trust(outside.certificate()).await).await?;
        }
        self.change(|info| info.policy = policy.clone()).await?;
        if let Life::Running(run) = &self.life
            && let Some(egress) = &run.vm.egress
        {
            egress.set_policy(policy);
        }
        Ok(())
    }

    /// For traffic.
    pub async fn wake(&mut self) -> Result<()> {
        let info = self.sandbox.info();
        match info.paused_with_memory() {
            None => Ok(()),
            Some(true) if info.lifecycle.auto_resume => self.resume(Resume::new(info.timeout.max(WAKE_TIMEOUT))).await,
            Some(_) => Err(Error::Paused(info.id.clone())),
        }
    }

    pub async fn set_paused_retention(&mut self, retention: Option<Duration>) -> Result<()> {
        self.change(|info| info.lifecycle.paused_retention = retention).await?;
        match &self.life {
            Life::Paused(manifest_ref) => self.node.offer(&self.info(), manifest_ref).await,
            Life::Running(_) => Ok(()),
        }
    }

    /// Follows what other nodes have done to a paused sandbox.
    pub async fn check_offer(&mut self) -> Result<()> {
        let info = self.sandbox.info();
        let Some(key) = info.pause_record() else { return Ok(()) };
        match self.node.check_offer(&key).await?.map(|shared| (shared.lifecycle.paused_retention, shared.evicted)) {
            Some(shared) if shared == (info.lifecycle.paused_retention, info.evicted.clone()) => Ok(()),
            Some(shared) => self.change(|info| (info.lifecycle.paused_retention, info.evicted) = shared).await,
            None => Err(self.give_way()),
        }
    }

    /// Returns its state, and the key of its record in the store.
    #[instrument(target = OPERATION, name = "pause", skip_all, fields(sandbox_id = self.sandbox.info().id))]
    pub async fn pause(&mut self, pause: Pause) -> Result<(ManifestRef, String)> {
        // To its client an evicted sandbox still runs. From now on it stays paused.
        if let (Life::Paused(manifest_ref), Some(offer)) = (&self.life, self.sandbox.info().pause_record())
            && self.sandbox.info().evicted.is_some()
            && !pause.is_eviction
        {
            let manifest_ref = manifest_ref.clone();
            self.change(|info| (info.evicted, info.sessions) = (None, None)).await?;
            self.node.offer(&self.info(), &manifest_ref).await?;
            self.node.records.settle(&offer).await;
            return Ok((manifest_ref, offer));
        }
        let evicted = pause.is_eviction.then(|| Evicted {
            left: time_until(self.sandbox.info().end_of_run().0),
            fingerprint: self.node.context.host.fingerprint.clone(),
        });
        self.require_running()?;
        self.release().await;
        self.sandbox.gate.send_replace(Gate::Changing);
        let work = async {
            if pause.require_healthy_guest {
                self.tell_agent(HEALTH_LIMIT, async |mut agent| agent.check_health().await).await?;
            }
            let manifest_ref = self.capture(pause.memory).await?;
            let state = RecordedState::Paused {
                manifest: manifest_ref.key.clone(),
                memory: pause.memory,
                pause: self.node.new_pause_id(),
            };
            let mut info = SandboxInfo { state, evicted, ..self.info() };
            // They go on with it on its next node.
            info.sessions = info.sessions.filter(|_| pause.is_eviction);
            info.time_left = info.time_left.or(Some(time_until(info.ends_at)));
            info.ends_at = Timestamp::now();
            let offer = info.pause_record().unwrap_or_default();
            self.node.offer(&info, &manifest_ref).await?;
            if let Err(error) = self.commit(info).await {
                return self.node.records.forget(&offer).await.and(Err(error));
            }
            Ok((manifest_ref, offer))
        };
        let (manifest_ref, offer) = work.await.inspect_err(|_| self.open_gate())?;
        self.go_over_to(Life::Paused(manifest_ref.clone()));
        self.node.context.storage.store_later(&manifest_ref);
        tracing::info!("sandbox {} was paused", self.sandbox.info().id);
        self.sandbox.announce(EventKind::Paused, "");
        Ok((manifest_ref, offer))
    }

    pub async fn resume(&mut self, resume: Resume) -> Result<()> {
        self.resume_for(resume, None).await
    }

    #[instrument(target = OPERATION, name = "resume", skip_all, fields(sandbox_id = self.sandbox.info().id))]
    pub async fn resume_for(&mut self, resume: Resume, sessions: Option<Sessions>) -> Result<()> {
        let mut info = self.info();
        let Life::Paused(manifest_ref) = &self.life else { return Err(Error::Running(info.id)) };
        info.lifecycle.on_timeout = resume.on_timeout.unwrap_or(info.lifecycle.on_timeout);
        // After a recovery, or in an older record, only the last timeout is known.
        info.time_left = (!resume.may_shorten).then(|| info.time_left.unwrap_or(info.timeout));
        info.sessions = sessions.or(info.sessions);
        let start = if resume.memory { Start::ALONE } else { Start::Boot };
        self.restart(&manifest_ref.clone(), start, false, info, Some(resume.timeout)).await?;
        self.sandbox.announce(EventKind::Resumed, "");
        Ok(())
    }

    #[instrument(target = OPERATION, name = "rollback", skip_all, fields(sandbox_id = self.sandbox.info().id))]
    pub async fn rollback(&mut self, origin: Origin, timeout: Option<Duration>) -> Result<()> {
        let manifest = origin.manifest_ref.manifest();
        let mut info = SandboxInfo { position: origin.position(), image: manifest.image.clone(), ..self.info() };
        info.fall_back_to(origin.checkpoint.as_deref());
        if manifest.size != info.size || manifest.empty_drives() != info.drives {
            return Err(Error::SnapshotOfOtherSize);
        }
        let is_counting = !info.is_paused() && info.sessions.take().is_none();
        info.time_left = info.time_left.filter(|_| timeout.is_none());
        let timeout = timeout.or((!is_counting).then_some(info.timeout.max(WAKE_TIMEOUT)));
        self.restart(&origin.manifest_ref, Start::ALONE, true, info, timeout).await?;
        self.sandbox
            .announce(EventKind::RolledBack, origin.checkpoint.as_ref().map_or("", |checkpoint| &checkpoint.id));
        self.parent = origin.checkpoint;
        Ok(())
    }

    #[instrument(target = OPERATION, name = "snapshot", skip_all, fields(sandbox_id = self.sandbox.info().id))]
    pub async fn snapshot(&mut self, new: NewSnapshot) -> Result<(Origin, CheckpointInfo)> {
        // A repeat may have queued behind the first request.
        if let Some(taken) = self.node.own_snapshot_for(&self.sandbox.info().team, new.request_key.as_ref())? {
            return Ok(taken);
        }
        let paused_with_memory = self.sandbox.info().paused_with_memory();
        if !new.memory && paused_with_memory == Some(true) {
            return Err(Error::DiskNotSynced(self.info().id));
        }
        let (origin, checkpoint) = self.take_checkpoint(CheckpointKind::Snapshot, new).await?;
        if paused_with_memory.is_some() {
            // It shares the data of the pause, and is reported as on disk whenever that is.
            self.node.catalog.sync().await?;
        }
        self.node.context.storage.store_later(&origin.manifest_ref);
        if let Err(error) = self.node.share_snapshot(&checkpoint).await {
            tracing::warn!(
                "snapshot {} goes to the store only after the next start: {error}",
                checkpoint.checkpoint.id
            );
        }
        Ok((origin, checkpoint))
    }

    pub async fn fork_point(&mut self) -> Result<Origin> {
        self.take_checkpoint(CheckpointKind::Fork, NewSnapshot::default()).await.map(|(origin, _)| origin)
    }

    async fn take_checkpoint(&mut self, kind: CheckpointKind, new: NewSnapshot) -> Result<(Origin, CheckpointInfo)> {
        let NewSnapshot { name, memory, metadata, request_key, .. } = new;
        self.release().await;
        let captured = self.capture(memory).await;
        self.resume_vcpus().await;
        let (manifest_ref, mut info) = (captured?, self.info());
        let memory = manifest_ref.intact_manifest()?.memory.is_some();
        if kind == CheckpointKind::Snapshot {
            self.node.context.storage.record(&manifest_ref).await?;
        }
        let (sandbox, position) = (info.id.clone(), info.position.clone());
        let (id, team, created_at) = (random_id(), info.team.clone(), Timestamp::now());
        let checkpoint =
            Arc::new(Checkpoint { id, team, kind, sandbox, position, created_at, memory, metadata, request_key });
        let origin = Origin {
            manifest_ref,
            root: info.position.root.clone(),
            checkpoint: Some(checkpoint),
            env: info.env.clone(),
        };
        let checkpoint = self.node.lineage.add(&origin, name).await?;

        (self.parent, info.position) = (origin.checkpoint.clone(), origin.position());
        info.has_snapshot |= kind == CheckpointKind::Snapshot;
        // The step exists whatever happens here. At worst the next server shows the sandbox under the one before.
        if let Err(error) = self.commit(info.clone()).await {
            tracing::warn!("the record of sandbox {} is behind: {error}", info.id);
            *self.sandbox.info.write() = info.into();
        }
        let event = if kind == CheckpointKind::Snapshot { EventKind::Snapshotted } else { EventKind::Forked };
        self.sandbox.announce(event, &checkpoint.checkpoint.id);
        Ok((origin, checkpoint))
    }

    /// The sandbox's present state. A running guest is left stopped.
    pub(super) async fn capture(&mut self, memory: bool) -> Result<ManifestRef> {
        if !memory {
            self.tell_agent(SYNC_LIMIT, async |mut agent| agent.sync().await).await?;
        }
        let mut info = self.info();
        let run = match &mut self.life {
            Life::Running(run) => run,
            Life::Paused(manifest_ref) => return Ok(manifest_ref.clone()),
        };
        let capture = run.vm.capture(&info.outline(), memory, &mut run.stopped).await?;
        self.node.sync_volumes_soon(&info);
        info.position.added_bytes += capture.added_bytes;
        *self.sandbox.info.write() = info.into();
        Ok(capture.manifest_ref)
    }

    /// A paused sandbox must first be this node's alone.
    async fn restart(
        &mut self,
        manifest_ref: &ManifestRef,
        start: Start,
        new_identity: bool,
        mut info: SandboxInfo,
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.node.require_volumes(&info)?;
        let Some(offer) = info.pause_record() else {
            return self.move_on(manifest_ref, start, new_identity, info, timeout).await;
        };
        // While a claim stands, a node that does have room finds no sandbox.
        drop(self.node.admission.seat(&info.team, info.size)?);
        let claim = stage!("claim", self.node.claim(offer))?.ok_or_else(|| self.give_way())?;
        let is_fallback = claim.in_store && !new_identity && self.node.lease().is_some() && info.wants_recovery();
        if is_fallback {
            info.keep_pause(claim.key.clone());
        }
        // A recovery goes back in time as a rollback does, and perhaps to another sandbox's snapshot.
        let new_identity = info.recovered_from.take().is_some() || new_identity;
        info.evicted = None;
        let outcome = self.move_on(manifest_ref, start, new_identity, info, timeout).await;
        if outcome.is_err() {
            self.node.release(claim).await;
        } else if !is_fallback && let Err(error) = self.node.records.retract(&claim.key).await {
            tracing::warn!("{} stays in the store until the next start: {error}", claim.key);
        }
        outcome
    }

    /// Moves the sandbox to a new VM. The former one, if any, runs until that has worked.
    async fn move_on(
        &mut self,
        manifest_ref: &ManifestRef,
        start: Start,
        new_identity: bool,
        mut info: SandboxInfo,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let (node, killed) = (self.node.clone(), self.sandbox.killed.clone());
        let turn = killed.run_until_cancelled(node.turn_to_start(manifest_ref));
        let _turn = node.unless_fenced(&info, turn).await?.ok_or(Error::Stopped)?;
        let new_seat = info.is_paused().then(|| self.node.admission.seat(&info.team, info.size)).transpose()?;
        let former_client = info.volume_client();
        if new_identity || start == Start::Boot || manifest_ref.manifest().memory.is_none() {
            info.history = random_id();
        }
        let (client, volumes) = (info.volume_client(), info.volumes.clone());
        let vm = self.next_vm().with_egress(&info.team, &info.policy, node.mounts(&client, &volumes));
        let _fence = node.lease().map(|_| node.abort_if_fenced(info.clone(), vm.abort.clone()));
        self.sandbox.gate.send_replace(Gate::Changing);
        let work = async {
            let protocol = OnceLock::new();
            let greet = async |mut agent: Agent, restored: bool| {
                if restored && !new_identity {
                    stage!("identity", agent.resume())?;
                } else {
                    stage!("identity", agent.identify_as(&info))?;
                }
                protocol.get_or_init(|| agent.protocol());
                Ok(())
            };
            // Each future around this one would have copies of it, which together overflow a thread's stack.
            let started = Box::pin(vm.start(manifest_ref, start, greet)).await;
            started.map_err(|error| if node.is_fenced(&info) { Error::Unleased } else { error })?;
            info.state = RecordedState::Running { vm: vm.id.clone() };
            info.protocol = protocol.into_inner().unwrap_or_default();
            if let Some(timeout) = timeout {
                info.continue_countdown(timeout);
            }
            let committed = self.commit(info).await;
            if committed.is_err() {
                vm.destroy().await;
            }
            committed
        };
        let outcome = work.await;
        if client != former_client {
            node.forget_volume_client(if outcome.is_ok() { former_client } else { client }, &volumes).await;
        }
        outcome.inspect_err(|_| self.open_gate())?;
        // Or a power cut could bring it back paused, in a state that it has left.
        let catalog = node.catalog.clone();
        tokio::spawn(async move { catalog.sync().await });
        let seat = if let Life::Running(run) = &mut self.life { run.seat.take() } else { new_seat };
        tracing::info!("sandbox {} runs on machine {}", self.sandbox.info().id, vm.id);
        self.go_over_to(Life::running(&self.node, vm, false, seat));
        self.release().await;
        Ok(())
    }

    pub(super) fn next_vm(&self) -> Vm {
        // A VM's parts are named after it, and those of the former one may not be gone yet.
        let id = self.sandbox.info().id.clone() + &random_id()[..8];
        Vm::new(&self.node.context, id, self.sandbox.killed.child_token()).limited(self.node.disk_rate)
    }

    /// Does nothing to a paused sandbox.
    async fn tell_agent<Call: Future<Output = Result<()>>>(
        &mut self,
        limit: Duration,
        call: impl FnOnce(Agent) -> Call,
    ) -> Result<()> {
        self.release().await;
        let Life::Running(run) = &self.life else { return Ok(()) };
        let work = async { call(Agent::connect(&run.vm.connector).await?).await };
        self.node.unless_fenced(&self.sandbox.info(), run.vm.within(limit, work)).await?.map_err(|error| match error {
            Error::DaemonAway(_) => error,
            _ => Error::Unresponsive(error.into()),
        })
    }

    fn require_running(&self) -> Result<()> {
        let info = self.sandbox.info();
        if info.is_paused() { Err(Error::Paused(info.id.clone())) } else { Ok(()) }
    }
}
