//! From disks to the snapshot of a guest that is ready for its first request.

use std::collections::HashSet;
use std::time::Duration;

use aenv_egress::Policy;
use aenv_proto::guest::Role;
use serde::Serialize;

use super::worker::{Claim, SETTLING};
use super::{BuildWorker, CHECK_INTERVAL, OfCreate, Startup, key};
use crate::daemon::vm_id;
use crate::model::{Manifest, Result};
use crate::storage::{ManifestRef, plan_bundles};
use crate::vm::{Agent, Start, Vm};

/// Enough for the interpreter's on a CPU that is emulated twice over.
const WARM_UP_LIMIT: Duration = Duration::from_secs(3600);

/// All that a template's snapshot depends on, the host aside.
#[derive(Serialize)]
pub struct Plan {
    /// The manifest has the disks, but no memory.
    pub outline: Manifest,
    pub startup: Startup,
    /// The id of the build whose commands those are. What they fetch or generate is for its sandboxes alone.
    build: Option<String>,
    /// The create for which the entry point runs. A build's has the default network policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    create: Option<OfCreate>,
}

impl Plan {
    pub fn new(outline: Manifest) -> Self {
        Self { outline, startup: Startup::default(), build: None, create: None }
    }

    pub fn starting(self, startup: Startup, build: &str) -> Self {
        Self { build: startup.has_commands().then(|| build.to_owned()), startup, ..self }
    }

    pub fn for_create(self, create: Option<OfCreate>) -> Self {
        Self { create: create.filter(|_| self.startup != Startup::default()), ..self }
    }
}

impl BuildWorker<'_> {
    pub async fn snapshot(&mut self, plan: &Plan, force: bool) -> Result<ManifestRef> {
        let (builder, host) = (self.builder, &self.builder.context.host);
        // An image's units and login scripts run before the capture too, so no two teams share one.
        let key = key("snapshots", (&host.fingerprint, &host.guest_fingerprint, &self.team, plan));
        self.build_log.begin("finalize");
        let _making = match self.claim(&key, (!force).then_some(CHECK_INTERVAL)).await? {
            Claim::Cached(cached) => {
                self.build_log.say("[finalize] CACHED snapshot");
                return Ok(cached.manifest_ref);
            }
            Claim::Missing(making) => making,
        };
        self.build_log.say("[finalize] Warming up");
        let vm = self.guest(&plan.outline, Role::Sandbox).await?;
        let captured = self.capture(&vm, plan).await;
        let captured = self.or_dismiss(captured).await?;
        self.dismiss().await;
        self.build_log.say("[finalize] Trying the snapshot");
        let traced = self.trace(&captured, plan).await?;
        self.leave().await;
        builder.remember(&key, traced, 0).await.map(|cached| cached.manifest_ref)
    }

    async fn capture(&self, vm: &Vm, Plan { outline, startup, create, .. }: &Plan) -> Result<ManifestRef> {
        let warm_up = async {
            let mut agent = Agent::connect(&vm.connector).await?;
            if let Some((egress, create)) = vm.egress.as_ref().zip(create.as_ref()) {
                egress.set_policy(create.policy.clone());
                egress.equip(&mut agent, false).await?;
            }
            agent.prepare(&outline.image).await
        };
        vm.while_alive(WARM_UP_LIMIT, warm_up).await?;
        Box::pin(self.start_up(vm, startup, create.as_ref())).await?;
        // Its connections to the outside end now, and not unnoticed in every sandbox.
        vm.egress.iter().for_each(|egress| egress.set_policy(Policy::offline()));
        let hang_up = async { Agent::connect(&vm.connector).await?.hang_up().await };
        vm.while_alive(WARM_UP_LIMIT, hang_up).await?;
        tokio::time::sleep(SETTLING).await;
        Ok(vm.capture_whole(outline).await?.manifest_ref)
    }

    /// Notes what a start reads. A snapshot that does not restore also fails here, and not in a create.
    async fn trace(&self, captured: &ManifestRef, plan: &Plan) -> Result<ManifestRef> {
        let (context, trial) = (&self.builder.context, self.vm());
        let exercise = async |mut agent: Agent, _| {
            agent.identify("trial", Default::default()).await?;
            agent.exercise().await
        };
        trial.start(captured, Start::Traced, exercise).await?;
        let trace = context.daemon.rpc().get_trace(vm_id(&trial.id)).await;
        trial.destroy().await;

        let manifest = captured.manifest();
        let standby = manifest.memory.iter().flat_map(|memory| memory.layers.first());
        let shared: HashSet<&String> = plan.outline.blobs().chain(standby).collect();
        let known = context.storage.templates();
        let bundles = plan_bundles(trace?.into_inner().blobs, &shared, &known);
        Ok(context.storage.keep(Manifest { bundles, ..Manifest::clone(&manifest) }))
    }
}

/// The key of a cached snapshot is a hash of this text. If it changes, every node makes all of its snapshots again.
#[test]
fn a_plan_keeps_its_bytes() {
    let size = crate::model::VmSize { cpu_count: 1, memory_mib: 2, disk_mib: 3 };
    let plan = Plan::new(Manifest::new(size, aenv_proto::guest::ImageSettings::default()));
    let expected = concat!(
        r#"{"outline":{"shape":{"cpu_count":1,"memory_mib":2,"disk_mib":3},"#,
        r#""image":{"env":{},"user":null,"workdir":null,"interpreter":false},"#,
        r#""disk_layers":[],"memory":null,"protocol":2},"startup":{"start":null,"ready":null},"build":null}"#,
    );
    assert_eq!(serde_json::to_string(&plan).unwrap(), expected);
}
