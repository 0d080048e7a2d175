//! The guest that a build works in. It is a restore of a guest on standby, so a size boots once and an image never.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_egress::Policy;
use aenv_proto::guest::{ImageSettings, Role};
use aenv_service::tasks::spawn_background;
use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

use super::making::Making;
use super::queue::Permit;
use super::{BuildLog, Builder, Disk, Queue, key};
use crate::model::{Error, Manifest, Result, Team, VmError, VmId};
use crate::storage::ManifestRef;
use crate::vm::{Agent, Start, Vm, explain};

/// Lets a closed connection die down. A snapshot must hold none to a host that is no longer there.
pub const SETTLING: Duration = Duration::from_millis(300);

/// One build's means: its build log, its limits, and at times a guest.
pub struct BuildWorker<'a> {
    pub builder: &'a Builder,
    pub team: Team,
    pub build_log: Arc<BuildLog>,
    pub cancel: CancellationToken,
    pub step_limit: Duration,
    /// The cache mounts as this build has left them, by their keys.
    pub(super) caches: HashMap<String, Disk>,
    queue: &'a Queue,
    permit: Option<Permit>,
    guest: Option<Arc<Vm>>,
}

pub(super) enum Claim {
    Cached(Disk),
    /// The caller makes it, and may start a guest for that at once.
    Missing(Making),
}

impl<'a> BuildWorker<'a> {
    pub fn new(builder: &'a Builder, queue: &'a Queue, team: Team, step_limit: Duration) -> Self {
        let (build_log, cancel, caches) = Default::default();
        Self { builder, team, build_log, cancel, step_limit, caches, queue, permit: None, guest: None }
    }

    pub fn vm(&self) -> Vm {
        Vm::new(&self.builder.context, VmId::random(), self.cancel.clone())
    }

    /// Finds an entry, or gets the right to make it. Without `max_age`, one that is cached does not count.
    ///
    /// Nobody waits in a queue while holding that right, or a create that needs the same entry would wait behind builds.
    pub(super) async fn claim(&mut self, key: &str, max_age: Option<Duration>) -> Result<Claim> {
        let (builder, cancel) = (self.builder, self.cancel.clone());
        let cached = async || match max_age {
            Some(max_age) => builder.cached_within(key, max_age).await,
            None => Ok(None),
        };
        let mut held = None;
        loop {
            if let Some(disk) = cached().await? {
                self.leave().await;
                return Ok(Claim::Cached(disk));
            }
            if self.take_permit().now_or_never().transpose()?.is_none() {
                held = None;
                self.take_permit().await?;
            }
            let Some(_on_this_node) = held.take().or_else(|| builder.making.try_lock(key)) else {
                self.leave().await;
                held = Some(cancel.run_until_cancelled(builder.making.lock(key)).await.ok_or(VmError::Stopped)?);
                continue;
            };
            match Box::pin(builder.try_turn(key)).await {
                // Somebody may have made it since the first look.
                Ok(_in_the_cluster) if cached().await?.is_none() => {
                    return Ok(Claim::Missing(Making { _on_this_node, _in_the_cluster }));
                }
                Ok(_) => {}
                Err(()) => {
                    self.build_log
                        .say(format!("[{}] Waiting for another node that makes the same", self.build_log.step()));
                    self.leave().await;
                    let finished = Box::pin(builder.wait_for_other_node(key));
                    cancel.run_until_cancelled(finished).await.ok_or(VmError::Stopped)?;
                }
            }
            held = Some(_on_this_node);
        }
    }

    pub(super) async fn take_permit(&mut self) -> Result<()> {
        if self.permit.is_none() {
            let permit = self.cancel.run_until_cancelled(self.queue.enter(&self.team)).await;
            self.permit = Some(permit.ok_or(VmError::Stopped)?);
        }
        Ok(())
    }

    /// The present guest, or else a new one on the disks of `outline`.
    pub(super) async fn guest(&mut self, outline: &Manifest, role: Role) -> Result<Arc<Vm>> {
        if let Some(vm) = &self.guest {
            return Ok(vm.clone());
        }
        let (standby, context) = (self.standby(outline).await?, &self.builder.context);
        let memory = standby.manifest().memory.clone();
        let layers = memory.iter().flat_map(|memory| memory.layers.clone()).collect();
        if let Err(error) = context.remote.warm(layers).await {
            tracing::debug!("a guest on standby is fetched as it is read: {error}");
        }
        let start = context.storage.keep(Manifest { memory, ..outline.clone() });
        context.storage.mark_as_template(&start);
        let mut vm = self.vm();
        if role == Role::Sandbox {
            vm.attach_egress(&self.team, &Policy::default(), "", &[]);
        }
        let vm = Arc::new(vm);
        let wake = async |agent: Agent, _| {
            agent.wake(role).await?;
            Agent::after_boot(&vm.connector).await.map(drop)
        };
        vm.start(&start, Start::Shared, wake).await?;
        self.guest = Some(vm.clone());
        Ok(vm)
    }

    /// Lets the guest go after a failure, and adds what the daemon knows of that.
    pub(super) async fn or_dismiss<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let Some(vm) = self.guest.take_if(|_| outcome.is_err()) else { return outcome };
        let mut console = vm.destroy().await;
        outcome.map_err(|error| {
            if !matches!(error, Error::Vm(VmError::Stopped | VmError::Agent { .. })) {
                console.tail.clear();
            }
            explain(error, console)
        })
    }

    pub(super) async fn dismiss(&mut self) {
        if let Some(vm) = self.guest.take() {
            vm.destroy().await;
        }
    }

    /// Ends the worker's guest, which lets the next build in the queue have one.
    pub(super) async fn leave(&mut self) {
        self.dismiss().await;
        self.permit = None;
    }

    async fn standby(&self, outline: &Manifest) -> Result<ManifestRef> {
        let (builder, host) = (self.builder, &self.builder.context.host);
        let empty =
            Manifest { drives: outline.empty_drives(), ..Manifest::new(outline.size, ImageSettings::default()) };
        let key = key("standby", (&host.fingerprint, &host.guest_fingerprint, &empty));
        let _making = (builder.making.lock(&key).await, Box::pin(builder.turn(&key)).await);
        if let Some(cached) = builder.cached(&key).await? {
            return Ok(cached.manifest_ref);
        }
        self.build_log.say(format!("[{}] Booting the first guest of this size", self.build_log.step()));
        let vm = self.vm();
        let capture = async |agent: Agent| {
            drop(agent);
            tokio::time::sleep(SETTLING).await;
            vm.capture_whole(&empty).await
        };
        let manifest_ref = vm.boot(&empty, true, capture).await?.manifest_ref;
        vm.destroy().await;
        builder.remember(&key, manifest_ref, 0).await.map(|cached| cached.manifest_ref)
    }
}

impl Drop for BuildWorker<'_> {
    fn drop(&mut self) {
        if let Some(vm) = self.guest.take() {
            spawn_background("destroying a build's VM", async move { vm.destroy().await });
        }
    }
}
