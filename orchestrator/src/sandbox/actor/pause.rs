//! Pausing a sandbox, and following what other nodes do to the pause.

use tracing::instrument;

use super::{PausedState, SandboxActor, State};
use crate::model::{
    Disconnect, Error, EventKind, Evicted, OPERATION, Result, SandboxInfo, VmError, pause_key, time_between,
};
use crate::sandbox::dependencies::{AgentRequest, SandboxVm, Vms};
use crate::sandbox::requests::Pause;
use crate::storage::ManifestRef;

impl<V: Vms> SandboxActor<V> {
    /// Returns the capture, and the key of the pause's shared record.
    #[instrument(target = OPERATION, name = "pause", skip_all, fields(sandbox_id = self.info.id.as_str()))]
    pub(super) async fn pause(&mut self, pause: Pause) -> Result<(ManifestRef, String)> {
        if let State::Paused(paused) = &self.state {
            return self.end_eviction(paused.clone()).await;
        }
        self.release().await;
        self.delay_traffic();
        let (info, paused) = self.commit_pause(pause).await.inspect_err(|_| self.publish())?;

        let disconnect = match paused.has_memory {
            true if pause.is_eviction => Disconnect::Moved,
            true if info.lifecycle.auto_resume => Disconnect::PausedUntilTraffic,
            true => Disconnect::Paused,
            false => Disconnect::PausedWithoutMemory,
        };
        let former = std::mem::replace(&mut self.state, State::Paused(paused.clone()));
        // This frees the permit before anybody hears of the pause.
        let vm = former.into_vm();
        self.take_effect(info).await;
        if let Some(vm) = vm {
            vm.connector().disconnect_for(disconnect);
            self.retire(vm);
        }
        self.shared.records.persist_soon(&paused.manifest);
        tracing::info!("sandbox {} was paused", self.info.id);
        self.handle.announce(EventKind::Paused, "");
        Ok((paused.manifest, pause_key(&self.info.id, &paused.id)))
    }

    /// Captures the guest, which stays stopped, and saves the record of the paused sandbox.
    async fn commit_pause(&mut self, pause: Pause) -> Result<(SandboxInfo, PausedState)> {
        let evicted = pause.is_eviction.then(|| Evicted {
            left: time_between(self.now(), self.info.end_of_run().0),
            fingerprint: self.vms.fingerprint(),
        });
        if pause.require_healthy_guest {
            self.ask_agent(AgentRequest::CheckHealth).await?;
        }
        let manifest = self.capture(pause.memory).await?;
        let paused = PausedState { manifest, has_memory: pause.memory, id: self.shared.ownership.new_pause_id() };
        let (mut info, now) = (SandboxInfo { state: paused.recorded(), evicted, ..self.draft() }, self.now());
        // The sessions of an evicted sandbox go on with it on its next node.
        info.sessions = info.sessions.filter(|_| pause.is_eviction);
        info.time_left = info.time_left.or(Some(time_between(now, info.ends_at)));
        info.ends_at = now;
        // The shared record comes first, so a paused sandbox without one is known to have gone to another node.
        self.shared.ownership.share_pause(&info, &paused.manifest).await?;
        if let Err(error) = self.save(&info).await {
            return self.shared.ownership.forget_pause(&pause_key(&info.id, &paused.id)).await.and(Err(error));
        }
        Ok((info, paused))
    }

    /// Makes a sandbox that a drain has paused stay paused, as its client has asked for that.
    async fn end_eviction(&mut self, paused: PausedState) -> Result<(ManifestRef, String)> {
        let key = pause_key(&self.info.id, &paused.id);
        self.change(|info| (info.evicted, info.sessions) = (None, None)).await?;
        self.shared.ownership.share_pause(&self.info, &paused.manifest).await?;
        self.shared.ownership.settle_pause(&key).await;
        Ok((paused.manifest, key))
    }

    /// Pauses at a timeout or at the end of the last session. A guest that does not sync its disk keeps its memory
    /// instead, and so loses nothing.
    pub(super) async fn pause_unasked(&mut self, memory: bool) -> Result<()> {
        let mut outcome = self.pause(Pause { memory, ..Pause::default() }).await;
        if matches!(outcome, Err(Error::Vm(VmError::Unresponsive(_)))) {
            outcome = self.pause(Pause::default()).await;
        }
        outcome.map(drop)
    }

    /// Takes on what other nodes have changed of the pause, or ends the sandbox here if one of them has taken it.
    pub(super) async fn reread_pause(&mut self) -> Result<()> {
        let Some(key) = self.info.pause_record() else { return Ok(()) };
        let stored = self.shared.ownership.reread_pause(&key).await?.ok_or_else(|| self.relinquish())?;
        let (retention, evicted) = (stored.lifecycle.paused_retention, stored.evicted);
        if (retention, &evicted) == (self.info.lifecycle.paused_retention, &self.info.evicted) {
            return Ok(());
        }
        self.change(|info| (info.lifecycle.paused_retention, info.evicted) = (retention, evicted)).await
    }
}
