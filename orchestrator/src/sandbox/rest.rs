//! What the node does to a running sandbox to win memory back. None of it cuts a connection.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use aenv_proto::daemon::{Blobs, Console};
use futures_util::FutureExt;
use tokio::task::JoinHandle;
use tracing::instrument;

use super::actor::{Life, SandboxActor};
use super::{Gate, Sandbox};
use crate::model::{Error, EventKind, OPERATION, RecordedState, Result, SandboxInfo};
use crate::storage::ManifestRef;
use crate::vm::GuestConnector;

/// By then a moved guest has faulted in what it needs to idle, and with that much that it does not.
const SETTLED_AFTER: Duration = Duration::from_secs(15);

impl Sandbox {
    /// Whether the node has stopped its guest for lack of memory.
    pub fn is_held(&self) -> bool {
        self.is_held.load(Ordering::Relaxed)
    }

    pub(crate) fn last_request(&self) -> Instant {
        *self.last_request.lock()
    }

    /// Stops its guest until there is traffic for it, or a release.
    pub(crate) async fn hold(&self) -> Result<()> {
        self.ask(|owner| owner.hold().boxed()).await
    }

    pub(crate) async fn release(&self) -> Result<()> {
        self.ask(|owner| owner.release().map(Ok).boxed()).await
    }

    /// Moves its guest to a new VMM, which has none of the pages in RAM that the guest has written. The node does so
    /// unasked when it is idle.
    pub async fn reclaim(self: &Arc<Self>) -> Result<()> {
        let sandbox = self.clone();
        // A guest that was held may not have run on its VMM yet.
        let work = async move { sandbox.release().await.and(sandbox.shed(false).await) };
        tokio::spawn(work).await.unwrap_or(Err(Error::Stopped))
    }

    pub(crate) async fn shed(&self, then_hold: bool) -> Result<()> {
        let (manifest_ref, retiring) = self.ask(move |owner| owner.shed(then_hold).boxed()).await?;
        if let Some(retiring) = retiring {
            let _ = retiring.await;
        }
        self.node.reclaims.fetch_add(1, Ordering::Relaxed);
        self.node.context.storage.store(&manifest_ref).await?;
        let ids =
            Vec::from_iter(manifest_ref.manifest().memory.iter().filter_map(|memory| memory.layers.last().cloned()));
        let (mut daemon, blobs) = (self.node.context.daemon.rpc(), Blobs { ids });
        daemon.evict_blobs(blobs.clone()).await?;
        // The layer may be gone by then.
        tokio::spawn(tokio::time::sleep(SETTLED_AFTER).then(async move |()| daemon.evict_blobs(blobs).await));
        Ok(())
    }
}

impl SandboxActor {
    pub fn held_link(&self) -> Option<GuestConnector> {
        match &self.life {
            Life::Running(run) if self.sandbox.is_held() => Some(run.vm.connector.clone()),
            _ => None,
        }
    }

    async fn hold(&mut self) -> Result<()> {
        let Life::Running(run) = &mut self.life else { return Ok(()) };
        // Only traffic from now on counts.
        run.vm.connector.traffic().now_or_never();
        run.stopped = true;
        run.vm.stop().await?;
        self.set_held(true);
        Ok(())
    }

    pub async fn release(&mut self) {
        if self.sandbox.must_stand_still() {
            return;
        }
        self.set_held(false);
        self.resume_vcpus().await;
    }

    fn set_held(&self, is_held: bool) {
        self.node.set_volume_client_stopped(&self.sandbox.info(), is_held);
        if self.sandbox.is_held.swap(is_held, Ordering::Relaxed) != is_held {
            self.sandbox.announce(if is_held { EventKind::Held } else { EventKind::Released }, "");
        }
    }

    /// The former guest stays stopped from the capture on, and the next one until it is recorded. So whatever fails or
    /// dies, only one of them ever goes on.
    #[instrument(target = OPERATION, name = "reclaim", skip_all, fields(sandbox_id = self.sandbox.info().id))]
    async fn shed(&mut self, then_hold: bool) -> Result<(ManifestRef, Option<JoinHandle<Console>>)> {
        let Gate::Open(connector) = self.life.gate() else { return Err(Error::Paused(self.info().id)) };
        // A slot has two taps, and the VM before the present one may still hold the other.
        self.sandbox.killed.run_until_cancelled(self.await_retired()).await.ok_or(Error::Stopped)?;
        connector.traffic().now_or_never();
        self.sandbox.gate.send_replace(Gate::Changing);
        let mut vm = self.next_vm();
        let work = async {
            let manifest_ref = self.capture(true).await?;
            let Life::Running(former) = &self.life else { return Err(Error::Stopped) };
            vm.succeed(&former.vm, &manifest_ref).await?;
            let info = SandboxInfo { state: RecordedState::Running { vm: vm.id.clone() }, ..self.info() };
            if let Err(error) = self.commit(info).await {
                vm.destroy().await;
                return Err(error);
            }
            Ok(manifest_ref)
        };
        let manifest_ref = work.await.inspect_err(|_| self.open_gate())?;
        let Life::Running(former) = &mut self.life else { return Err(Error::Stopped) };
        vm.inherit(&mut former.vm);
        // Going on tries it again.
        let has_slot = vm.take_slot().await.is_ok();
        let mut life = Life::running(&self.node, vm, true, former.seat.take());
        if let Life::Running(run) = &mut life {
            run.lag = None;
        }
        self.set_held(then_hold && has_slot);
        let retiring = self.go_over_to(life);
        self.resume_vcpus().await;
        Ok((manifest_ref, retiring))
    }
}
