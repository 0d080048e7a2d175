//! The real VMs behind the traits [`Vms`] and [`SandboxVm`].

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use aenv_egress::Policy;
use aenv_proto::guest::Protocol;
use aenv_service::tasks::spawn_background;
use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::dependencies::{AgentRequest, SandboxVm, Vms};
use crate::capacity::{StartQueue, WarmPool};
use crate::model::{Error, Manifest, Result, SandboxInfo, VmId, stage};
use crate::storage::ManifestRef;
use crate::vm::{Agent, Capture, CaptureTurn, GuestConnector, Start, Vm, VmContext};

const HEALTH_LIMIT: Duration = Duration::from_secs(10);
/// The time limit for requests that write to the guest's disk.
const WRITE_LIMIT: Duration = Duration::from_secs(120);

pub struct NodeVms {
    pub context: VmContext,
    pub start_queue: Arc<StartQueue>,
    pub(crate) pool: Arc<WarmPool>,
}

#[async_trait]
impl Vms for NodeVms {
    type Vm = Vm;

    fn new_vm(&self, abort: CancellationToken) -> Vm {
        Vm::for_sandbox(&self.context, VmId::random(), abort)
    }

    fn vm_for(&self, manifest: &ManifestRef, start: Start, abort: CancellationToken) -> Vm {
        let pooled = self.pool.take(manifest, start, Instant::now());
        Vm::for_sandbox(&self.context, pooled.map_or_else(VmId::random, |pooled| pooled.vm.id), abort)
    }

    async fn wait_to_start(&self, manifest: &ManifestRef) -> Box<dyn Send> {
        Box::new(self.start_queue.wait(manifest).await)
    }

    fn fingerprint(&self) -> String {
        self.context.host.fingerprint.clone()
    }

    fn require_volumes(&self, sandbox: &SandboxInfo) -> Result<()> {
        self.context.volumes.require(&sandbox.volumes)
    }

    fn set_volumes_stopped(&self, sandbox: &SandboxInfo, is_stopped: bool) {
        self.context.volumes.set_stopped(sandbox, is_stopped);
    }

    fn sync_volumes_soon(&self, sandbox: &SandboxInfo) {
        self.context.volumes.sync_soon(sandbox);
    }

    async fn forget_volume_client(&self, sandbox: &SandboxInfo) {
        self.context.volumes.forget_client(sandbox.volume_client(), &sandbox.volumes).await;
    }
}

#[async_trait]
impl SandboxVm for Vm {
    fn id(&self) -> &VmId {
        &self.id
    }

    fn connector(&self) -> &GuestConnector {
        &self.connector
    }

    async fn start_as(
        &mut self,
        sandbox: &SandboxInfo,
        manifest: &ManifestRef,
        start: Start,
        new_identity: bool,
    ) -> Result<Protocol> {
        self.attach_egress(&sandbox.team, &sandbox.policy, &sandbox.volume_client(), &sandbox.volumes);
        let protocol = OnceLock::new();
        let greet = async |mut agent: Agent, was_restored: bool| {
            if was_restored && !new_identity {
                stage!("identity", agent.resume())?;
            } else {
                stage!("identity", agent.identify_as(sandbox))?;
            }
            protocol.get_or_init(|| agent.protocol());
            Ok(())
        };
        self.start(manifest, start, greet).await?;
        Ok(protocol.into_inner().unwrap_or_default())
    }

    async fn load_beside(&self, former: &Self, manifest: &ManifestRef) -> Result<()> {
        Vm::load_beside(self, former, manifest).await
    }

    async fn take_network_of(&mut self, former: &mut Self) -> bool {
        self.inherit(former);
        self.take_slot().await.is_ok()
    }

    async fn wait_to_capture(&self, outline: &Manifest, memory: bool) -> Result<CaptureTurn> {
        Vm::wait_to_capture(self, outline, memory).await
    }

    async fn capture(&self, turn: CaptureTurn, outline: &Manifest, stopped: &mut bool) -> Result<Capture> {
        Vm::capture(self, turn, outline, stopped).await
    }

    async fn stop_vcpus(&self) -> Result<()> {
        self.stop().await
    }

    async fn resume_vcpus(&self) -> Result<Option<Duration>> {
        Vm::resume_vcpus(self).await
    }

    fn correct_clock(&self, lag: Option<Duration>) {
        let connector = self.connector.clone();
        spawn_background("correcting a guest's clock", async move {
            let mut agent = Agent::connect(&connector).await?;
            match lag {
                // Unlike a time of day, a lag cannot arrive late and turn the clock back.
                Some(lag) => agent.catch_up(lag).await,
                None => agent.set_clock_surely().await,
            }
        });
    }

    async fn ask_agent(&self, request: AgentRequest) -> Result<()> {
        let call = async {
            let mut agent = Agent::connect(&self.connector).await?;
            match request {
                AgentRequest::CheckHealth => agent.check_health().await,
                AgentRequest::SyncDisk => agent.sync().await,
                AgentRequest::TrustAuthority => agent.trust(self.context.outside.certificate()).await,
            }
        };
        self.within(if request == AgentRequest::CheckHealth { HEALTH_LIMIT } else { WRITE_LIMIT }, call).await
    }

    fn set_policy(&self, policy: Policy) {
        if let Some(egress) = &self.egress {
            egress.set_policy(policy);
        }
    }

    async fn out_of_memory(&self) -> String {
        match &self.egress {
            Some(egress) => egress.out_of_memory.next().await,
            None => std::future::pending().await,
        }
    }

    fn exit(&self) -> BoxFuture<'static, Error> {
        Vm::exit(self).boxed()
    }

    async fn destroy(&self) {
        Vm::destroy(self).await;
    }
}
