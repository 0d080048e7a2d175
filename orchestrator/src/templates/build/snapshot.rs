//! From disks to the snapshot of a guest that is ready for its first request.

use std::collections::HashSet;
use std::time::Duration;

use aenv_egress::Policy;
use aenv_proto::guest::{Role, Run, RunKind};
use serde::{Deserialize, Serialize};

use super::worker::{Claim, SETTLING};
use super::{BuildWorker, CHECK_INTERVAL, key};
use crate::daemon::vm_id;
use crate::model::{Manifest, Result};
use crate::storage::{ManifestRef, plan_bundles};
use crate::vm::{Agent, Start, Vm};

/// Enough for the interpreter's on a CPU that is emulated twice over.
const WARM_UP_LIMIT: Duration = Duration::from_secs(3600);
const READY_LIMIT: Duration = Duration::from_secs(600);
const READY_INTERVAL: Duration = Duration::from_millis(500);

/// What runs in every sandbox of a template.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Startup {
    pub start: Option<String>,
    /// Repeated until it succeeds.
    pub ready: Option<String>,
}

/// All that a template's snapshot depends on, the host aside.
#[derive(Serialize)]
pub struct Plan {
    /// The manifest has the disks, but no memory.
    pub outline: Manifest,
    pub startup: Startup,
    /// The id of the build whose commands those are. What they fetch or generate is for its sandboxes alone.
    build: Option<String>,
}

impl Plan {
    pub fn new(outline: Manifest) -> Self {
        Self { outline, startup: Startup::default(), build: None }
    }

    pub fn starting(self, startup: Startup, build: &str) -> Self {
        Self { build: (startup != Startup::default()).then(|| build.to_owned()), startup, ..self }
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

    async fn capture(&self, vm: &Vm, Plan { outline, startup, .. }: &Plan) -> Result<ManifestRef> {
        let warm_up = async { Agent::connect(&vm.connector).await?.prepare(&outline.image).await };
        vm.while_alive(WARM_UP_LIMIT, warm_up).await?;
        if *startup != Startup::default() {
            let what = match &startup.ready {
                Some(ready) => format!("the ready command ({ready})"),
                None => "the start command".to_owned(),
            };
            let started = vm.while_alive(self.step_limit.min(READY_LIMIT), self.start_up(vm, startup)).await;
            self.in_time(&what, started)?;
        }
        // Its connections to the outside end now, and not unnoticed in every sandbox.
        vm.egress.iter().for_each(|egress| egress.set_policy(Policy::offline()));
        let hang_up = async { Agent::connect(&vm.connector).await?.hang_up().await };
        vm.while_alive(WARM_UP_LIMIT, hang_up).await?;
        tokio::time::sleep(SETTLING).await;
        Ok(vm.capture_whole(outline).await?.manifest_ref)
    }

    async fn start_up(&self, vm: &Vm, startup: &Startup) -> Result<()> {
        let run = async |command: &String, kind| {
            let run = Run { command: command.clone(), user: None, kind };
            Agent::connect(&vm.connector).await?.run(&run, |text| self.build_log.output(&text)).await
        };
        let start = async {
            if let Some(command) = &startup.start {
                self.build_log.say(format!("[finalize] Starting {command}"));
                self.require_success(&format!("the start command ({command})"), run(command, RunKind::Start).await?)?;
            }
            // It may have left a server in the background.
            std::future::pending().await
        };
        let ready = async {
            loop {
                tokio::time::sleep(READY_INTERVAL).await;
                match &startup.ready {
                    Some(command) if run(command, RunKind::Ready).await? != 0 => {}
                    _ => return Ok(()),
                }
            }
        };
        tokio::select! {
            biased;
            failure = start => failure,
            outcome = ready => outcome,
        }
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
