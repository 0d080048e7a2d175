//! Stopping and resuming a guest's vCPUs, and moving the guest to win its memory back. None of it cuts a connection.

use std::time::Duration;

use futures_util::FutureExt;
use tracing::instrument;

use super::{Reclaimed, SandboxActor, State};
use crate::model::{EventKind, OPERATION, RecordedState, Result, SandboxInfo, VmError};
use crate::sandbox::dependencies::{SandboxVm, Vms};
use crate::storage::ManifestRef;

/// How far captures may leave a guest's clock behind before it is corrected.
const MAX_CLOCK_LAG: Duration = Duration::from_millis(25);

impl<V: Vms> SandboxActor<V> {
    /// Stops the guest until there is traffic for it, or a release.
    pub(super) async fn hold(&mut self) -> Result<()> {
        let Some(run) = self.state.run_mut() else { return Ok(()) };
        // Only traffic from now on counts.
        run.vm.connector().traffic().now_or_never();
        run.vcpus_are_stopped = true;
        run.vm.stop_vcpus().await?;
        self.set_held(true);
        Ok(())
    }

    pub(super) async fn release(&mut self) {
        if !self.must_stay_stopped() {
            self.set_held(false);
            self.resume_vcpus().await;
        }
    }

    /// Lets a guest run that a capture has stopped. Only the actor may, or the guest could run during its next capture.
    pub(super) async fn resume_vcpus(&mut self) {
        if !matches!(&self.state, State::Running(run) if run.vcpus_are_stopped) || self.must_stay_stopped() {
            return;
        }
        let Some(run) = self.state.run_mut() else { return };
        let stopped_for = match run.vm.resume_vcpus().await {
            Ok(stopped_for) => stopped_for,
            Err(error) => return tracing::debug!("VM {} may still be stopped: {error}", run.vm.id()),
        };
        let lag = stopped_for.zip(run.clock_lag).map(|(lag, earlier)| lag.saturating_add(earlier));
        (run.vcpus_are_stopped, run.clock_lag) = (false, lag);
        if lag.is_none_or(|lag| lag > MAX_CLOCK_LAG) {
            run.vm.correct_clock(lag);
            run.clock_lag = Some(Duration::ZERO);
        }
    }

    /// The former guest stays stopped from the capture on, and the next one until the commit. So whatever fails or
    /// dies, only one of the two ever goes on.
    #[instrument(target = OPERATION, name = "reclaim", skip_all, fields(sandbox_id = self.info.id.as_str()))]
    pub(super) async fn reclaim(&mut self, then_hold: bool) -> Result<Reclaimed> {
        // A network slot has two taps, and the VM before the present one may still hold the other.
        self.handle.interrupt.token().run_until_cancelled(self.await_retired()).await.ok_or(VmError::Stopped)?;
        self.state.run().ok_or(VmError::Stopped)?.vm.connector().traffic().now_or_never();
        self.delay_traffic();
        let outcome = self.load_copy_and_commit().await;
        let (info, manifest) = outcome.inspect_err(|_| {
            self.starting = None;
            self.publish();
        })?;

        let (Some(run), Some(vm)) = (self.state.run_mut(), &mut self.starting) else {
            return Err(VmError::Stopped.into());
        };
        // If packets do not reach the new VM yet, resuming its vCPUs tries again.
        let has_network = vm.take_network_of(&mut run.vm).await;
        let former = run.replace_vm(self.starting.take().expect("it was there a moment ago"));
        (run.vcpus_are_stopped, run.clock_lag) = (true, None);
        self.take_effect(info).await;
        self.set_held(then_hold && has_network);
        let former_vm = self.retire(former);
        self.resume_vcpus().await;
        Ok(Reclaimed { manifest, former_vm })
    }

    /// Leaves the copy in `starting`. After a failure that VM is gone.
    async fn load_copy_and_commit(&mut self) -> Result<(SandboxInfo, ManifestRef)> {
        let manifest = self.capture(true).await?;
        let vm = self.vms.new_vm(self.handle.interrupt.token().child_token());
        let info = SandboxInfo { state: RecordedState::Running { vm: vm.id().clone() }, ..self.draft() };
        let former = &self.state.run().ok_or(VmError::Stopped)?.vm;
        self.starting.insert(vm).load_beside(former, &manifest).await?;
        let saved = self.save(&info).await;
        if let (Err(_), Some(vm)) = (&saved, &self.starting) {
            vm.destroy().await;
        }
        saved.map(|()| (info, manifest))
    }

    fn set_held(&mut self, is_held: bool) {
        if self.state.set_held(is_held) {
            self.vms.set_volumes_stopped(&self.info, is_held);
            self.status.send_modify(|status| status.state = self.state.view());
            self.handle.announce(if is_held { EventKind::Held } else { EventKind::Released }, "");
        }
    }

    fn must_stay_stopped(&self) -> bool {
        self.shared.ownership.is_fenced(&self.info) || self.is_taken()
    }
}
