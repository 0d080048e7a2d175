//! The operations that start a new VM for a sandbox that exists: resumes and rollbacks.

use std::time::Duration;

use aenv_service::tasks::spawn_background;
use tracing::instrument;

use super::{Run, SandboxActor, State, unless_fenced};
use crate::model::{
    ClusterError, Disconnect, EventKind, OPERATION, RecordedState, Result, SandboxError, SandboxInfo, Sessions,
    VmError, random_id, stage,
};
use crate::sandbox::dependencies::{SandboxVm, Vms};
use crate::sandbox::requests::Resume;
use crate::storage::{ManifestRef, Origin};
use crate::vm::Start;

/// The least that a sandbox gets when it is resumed without a timeout.
const WAKE_TIMEOUT: Duration = Duration::from_secs(300);

/// How a sandbox goes on in a new VM.
struct Restart {
    manifest: ManifestRef,
    start: Start,
    /// The state is not where this sandbox left off, and may even be another sandbox's.
    new_identity: bool,
    /// The record that the sandbox will have.
    info: SandboxInfo,
    /// Without a timeout, the sandbox's countdown goes on as it is.
    timeout: Option<Duration>,
}

impl<V: Vms> SandboxActor<V> {
    pub(super) async fn ensure_running(&mut self, resume: Resume) -> Result<bool> {
        if self.info.is_paused() {
            return self.resume(resume, None).await.map(|()| true);
        }
        self.extend_timeout(resume.timeout).await?;
        if let Some(on_timeout) = resume.on_timeout {
            self.change(|info| info.lifecycle.on_timeout = on_timeout).await?;
        }
        Ok(false)
    }

    pub(super) async fn wake(&mut self) -> Result<()> {
        if !self.info.is_paused() {
            return Ok(());
        }
        self.resume(Resume::new(self.info.timeout.max(WAKE_TIMEOUT)), None).await
    }

    #[instrument(target = OPERATION, name = "resume", skip_all, fields(sandbox_id = self.info.id.as_str()))]
    pub(super) async fn resume(&mut self, resume: Resume, sessions: Option<Sessions>) -> Result<()> {
        let mut info = self.draft();
        let State::Paused(paused) = &self.state else { return Err(SandboxError::Running(info.id).into()) };
        info.lifecycle.on_timeout = resume.on_timeout.unwrap_or(info.lifecycle.on_timeout);
        // After a recovery, or in a record of the first release, only the last timeout is known.
        info.time_left = (!resume.may_shorten).then(|| info.time_left.unwrap_or(info.timeout));
        info.sessions = sessions.or(info.sessions);
        let (manifest, start) = (paused.manifest.clone(), if resume.memory { Start::ALONE } else { Start::Boot });
        self.claim_and_restart(Restart { manifest, start, new_identity: false, info, timeout: Some(resume.timeout) })
            .await?;
        self.handle.announce(EventKind::Resumed, "");
        Ok(())
    }

    #[instrument(target = OPERATION, name = "rollback", skip_all, fields(sandbox_id = self.info.id.as_str()))]
    pub(super) async fn rollback(&mut self, origin: Origin, timeout: Option<Duration>) -> Result<()> {
        let image = origin.manifest_ref.manifest().image.clone();
        let mut info = SandboxInfo { position: origin.position(), image, ..self.draft() };
        info.fall_back_to(origin.checkpoint.as_deref());
        let is_counting_down = !info.is_paused() && info.sessions.take().is_none();
        info.time_left = info.time_left.filter(|_| timeout.is_none());
        let timeout = timeout.or((!is_counting_down).then_some(info.timeout.max(WAKE_TIMEOUT)));
        let manifest = origin.manifest_ref;
        self.claim_and_restart(Restart { manifest, start: Start::ALONE, new_identity: true, info, timeout }).await?;
        self.handle.announce(EventKind::RolledBack, origin.checkpoint.as_ref().map_or("", |checkpoint| &checkpoint.id));
        self.parent = origin.checkpoint;
        Ok(())
    }

    /// A paused sandbox must first be this node's alone.
    async fn claim_and_restart(&mut self, mut restart: Restart) -> Result<()> {
        let (ownership, info) = (self.shared.ownership.clone(), &mut restart.info);
        self.vms.require_volumes(info)?;
        let Some(pause) = info.pause_record() else { return self.restart(restart).await };
        // A node without room must not claim the pause, as one that has room would then find no sandbox.
        drop(self.shared.admission.admit(&info.team, info.size)?);
        let claim = stage!("claim", ownership.claim(pause))?.ok_or_else(|| self.relinquish())?;
        let is_kept_for_recovery =
            claim.is_in_store && !restart.new_identity && ownership.is_in_cluster() && info.wants_recovery();
        if is_kept_for_recovery {
            info.keep_pause(claim.pause.clone(), self.now());
        }
        // A recovery goes back in time as a rollback does, and perhaps to another sandbox's snapshot.
        restart.new_identity |= info.recovered_from.take().is_some();
        info.evicted = None;
        let outcome = self.restart(restart).await;
        if outcome.is_err() {
            ownership.release_claim(claim).await;
        } else if !is_kept_for_recovery && let Err(error) = ownership.retract_pause(&claim.pause).await {
            tracing::warn!("{} stays in the store until the next start: {error}", claim.pause);
        }
        outcome
    }

    /// Moves the sandbox to a new VM. The former VM, if there is one, runs until that has been committed.
    async fn restart(&mut self, mut restart: Restart) -> Result<()> {
        let (shared, vms) = (self.shared.clone(), self.vms.clone());
        let turn = self.handle.interrupt.token().run_until_cancelled(vms.wait_to_start(&restart.manifest));
        let _turn = unless_fenced(&*shared.ownership, &restart.info, turn).await?.ok_or(VmError::Stopped)?;
        let permit =
            self.info.is_paused().then(|| shared.admission.admit(&self.info.team, self.info.size)).transpose()?;
        if restart.new_identity || restart.start == Start::Boot || restart.manifest.manifest().memory.is_none() {
            restart.info.history = random_id();
        }
        self.delay_traffic();
        let outcome = self.start_and_commit(&mut restart).await;
        if restart.info.history != self.info.history {
            // The guest of one of the two histories will never run again.
            vms.forget_volume_client(if outcome.is_ok() { &self.info } else { &restart.info }).await;
        }
        let vm = self.starting.take().expect("a start leaves its VM there");
        outcome.inspect_err(|_| self.publish())?;

        // Without this sync, a power cut could bring the sandbox back paused, in a state that it has left.
        let records = shared.records.clone();
        spawn_background("syncing the catalog", async move { records.sync().await });
        tracing::info!("sandbox {} runs on VM {}", self.info.id, vm.id());
        let former = match (permit, self.state.run_mut()) {
            (None, Some(run)) => Some(run.replace_vm(vm)),
            (permit, _) => {
                self.state = State::Running(Run::new(vm, permit.expect("a paused sandbox has been admitted")));
                None
            }
        };
        let was_held = self.state.set_held(false);
        self.take_effect(restart.info).await;
        if let Some(vm) = former {
            vm.connector().disconnect_for(Disconnect::RolledBack);
            self.retire(vm);
        }
        if was_held {
            self.handle.announce(EventKind::Released, "");
        }
        Ok(())
    }

    /// Leaves the VM in `starting`. After a failure that VM is gone.
    async fn start_and_commit(&mut self, restart: &mut Restart) -> Result<()> {
        let (Restart { manifest, start, new_identity, info, timeout }, shared) = (restart, self.shared.clone());
        let abort = self.handle.interrupt.token().child_token();
        let vm = self.starting.insert(self.vms.vm_for(manifest, *start, abort.clone()));
        let started = {
            let mut starting = vm.start_as(info, manifest, *start, *new_identity);
            match unless_fenced(&*shared.ownership, info, &mut starting).await {
                Ok(started) => started,
                // A start is never dropped, because it must undo its own steps.
                Err(_) => {
                    abort.cancel();
                    starting.await
                }
            }
        };
        info.protocol = started
            .map_err(|error| if shared.ownership.is_fenced(info) { ClusterError::Unleased.into() } else { error })?;
        info.state = RecordedState::Running { vm: vm.id().clone() };
        if let Some(timeout) = *timeout {
            info.continue_countdown(shared.clock.now(), timeout);
        }
        // Once its token is cancelled, a VM can no longer be stopped or captured.
        let is_abandoned = abort.is_cancelled() && self.handle.interrupt.reason().is_none();
        let saved = if is_abandoned { Err(ClusterError::Unleased.into()) } else { self.save(info).await };
        if let (Err(_), Some(vm)) = (&saved, &self.starting) {
            vm.destroy().await;
        }
        saved
    }
}
