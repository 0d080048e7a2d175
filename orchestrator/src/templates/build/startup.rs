//! What is started before a template's snapshot, and so runs in each of its sandboxes.

use std::collections::BTreeMap;
use std::future::pending;
use std::time::Duration;

use aenv_egress::Policy;
use aenv_oci::{Config, HealthCheck};
use aenv_proto::guest::{Command, OWN_BASH, Run, RunKind};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{BuildWorker, Level};
use crate::model::{Error, Result, VmError};
use crate::vm::{Agent, Vm};

const READY_LIMIT: Duration = Duration::from_secs(600);
const READY_INTERVAL: Duration = Duration::from_millis(500);
/// A create waits for its snapshot, and E2B's SDKs give it a minute.
const HEALTH_LIMIT_OF_A_CREATE: Duration = Duration::from_secs(30);
/// An entry point that runs a server in the foreground never gets to its command.
const SET_UP_LIMIT: Duration = Duration::from_secs(15);
/// Task harnesses give a container this command, in place of its image's CMD.
const WAITING_COMMAND: [&str; 3] = ["sh", "-c", "sleep infinity"];
const AWAIT_WAITING_COMMAND: &str = r#"while :; do
    for file in /proc/[0-9]*/cmdline; do mapfile -d '' words <"$file" && [[ ${words[*]} =~ (^|/)sleep\ infinity$ ]] && exit 0; done
    /.aenv/busybox sleep 0.1
done 2>/dev/null"#;
const SHOWN_CHARS: usize = 500;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Startup {
    pub start: Option<String>,
    /// Repeated until it succeeds.
    pub ready: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_check: Option<HealthCheck>,
}

/// What a create gives an entry point that runs for it. Only creates that give the same share the snapshot.
#[derive(Clone, Default, PartialEq, Eq, Serialize)]
pub struct OfCreate {
    pub policy: Policy,
    pub variables: BTreeMap<String, String>,
}

impl Startup {
    pub fn of_image(config: &Config) -> Self {
        Self { entrypoint: config.entrypoint.clone(), health_check: config.health_check.clone(), ..Self::default() }
    }

    pub fn has_commands(&self) -> bool {
        self.start.is_some() || self.ready.is_some()
    }
}

impl BuildWorker<'_> {
    /// Only the start command and the ready command can fail. What the image itself does wrong is logged.
    pub(super) async fn start_up(&self, vm: &Vm, startup: &Startup, create: Option<&OfCreate>) -> Result<()> {
        let variables = create.map(|create| create.variables.clone()).unwrap_or_default();
        let run = |command, kind| Run { variables: variables.clone(), ..Run::new(command, kind) };
        let ended = CancellationToken::new();
        let entry_point = async {
            if !startup.entrypoint.is_empty() {
                self.build_log.say(format!("[finalize] Starting the entry point {}", startup.entrypoint.join(" ")));
                let program = [&startup.entrypoint[..], &WAITING_COMMAND.map(str::to_owned)].concat();
                self.follow_entry_point(vm, &run(Command::Program(program), RunKind::Start)).await?;
            }
            ended.cancel();
            pending().await
        };
        let rest = async {
            if startup.health_check.is_none() && !startup.entrypoint.is_empty() {
                ended.run_until_cancelled(self.await_set_up(vm)).await.transpose()?;
            }
            if startup.has_commands() {
                let what = match &startup.ready {
                    Some(ready) => format!("the ready command ({ready})"),
                    None => "the start command".to_owned(),
                };
                self.in_time(
                    &what,
                    vm.within(self.step_limit.min(READY_LIMIT), self.run_commands(vm, startup, run)).await,
                )?;
            }
            let Some(check) = &startup.health_check else { return Ok(()) };
            let limit = if create.is_some() { HEALTH_LIMIT_OF_A_CREATE } else { self.step_limit.min(READY_LIMIT) };
            let may_recover = || startup.start.is_some() || !ended.is_cancelled();
            let probe = run(Command::Program(check.program.clone()), RunKind::Ready);
            self.await_health(vm, check, &probe, limit.min(check.patience()), may_recover).await
        };
        let both = async {
            tokio::select! {
                biased;
                failure = entry_point => failure,
                outcome = rest => outcome,
            }
        };
        vm.while_alive(3 * READY_LIMIT, both).await
    }

    async fn run_logged(&self, vm: &Vm, run: &Run) -> Result<i32> {
        Agent::connect(&vm.connector).await?.run(run, |text| self.build_log.output(&text)).await
    }

    async fn run_commands(&self, vm: &Vm, startup: &Startup, run: impl Fn(Command, RunKind) -> Run) -> Result<()> {
        let run =
            async |command: &String, kind| self.run_logged(vm, &run(Command::Script(command.clone()), kind)).await;
        let start = async {
            if let Some(command) = &startup.start {
                self.build_log.say(format!("[finalize] Starting {command}"));
                self.require_success(&format!("the start command ({command})"), run(command, RunKind::Start).await?)?;
            }
            // It may have left a server in the background.
            pending().await
        };
        let ready = async {
            loop {
                sleep(READY_INTERVAL).await;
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

    /// Returns once the entry point has exited, or could not be started.
    async fn follow_entry_point(&self, vm: &Vm, run: &Run) -> Result<()> {
        match self.run_logged(vm, run).await {
            Ok(code) => self.warn(&format!("The entry point has exited with code {code}"), ""),
            Err(Error::Vm(VmError::Refused { cause, .. })) => self.warn("The entry point did not start", &cause),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Most entry points set something up, and then run their command.
    async fn await_set_up(&self, vm: &Vm) -> Result<()> {
        let program = [OWN_BASH, "--norc", "-c", AWAIT_WAITING_COMMAND].map(str::to_owned).into();
        let variables = [("BASH_ENV".to_owned(), String::new())].into();
        let run = Run { user: Some("0".to_owned()), variables, ..Run::new(Command::Program(program), RunKind::Ready) };
        match timeout(SET_UP_LIMIT, Agent::connect(&vm.connector).await?.run(&run, drop)).await {
            Ok(outcome) => drop(outcome?),
            Err(_) => self.build_log.say(format!("[finalize] The entry point is still at work after {SET_UP_LIMIT:?}")),
        }
        Ok(())
    }

    /// Repeats the check until it passes. Once nothing runs that could make it pass, it gets one more try.
    async fn await_health(
        &self,
        vm: &Vm,
        check: &HealthCheck,
        probe: &Run,
        limit: Duration,
        may_recover: impl Fn() -> bool,
    ) -> Result<()> {
        self.build_log.say(format!("[finalize] Waiting up to {limit:?} for the health check"));
        let mut said = String::new();
        let attempts = async {
            loop {
                let (is_last, mut agent) = (!may_recover(), Agent::connect(&vm.connector).await?);
                match timeout(check.timeout, agent.run(probe, |text| said = text)).await {
                    Ok(Ok(0)) => return Ok(true),
                    Ok(Err(Error::Vm(VmError::Refused { cause, .. }))) => said = cause,
                    Ok(Err(error)) => return Err(error),
                    Ok(Ok(_)) | Err(_) => {}
                }
                if is_last {
                    return Ok(false);
                }
                drop(agent);
                sleep(READY_INTERVAL.min(check.interval)).await;
            }
        };
        match timeout(limit, attempts).await.unwrap_or(Ok(false))? {
            true => self.build_log.say("[finalize] The health check has passed"),
            false => self.warn("The health check has not passed; it may probe what CMD would start", &said),
        }
        Ok(())
    }

    /// A create has no log of its own, so the server's gets it too, without the guest's words.
    fn warn(&self, message: &str, detail: &str) {
        tracing::warn!("while making a snapshot for team {}: {message}", self.team);
        let detail = crate::vm::printable(detail.trim());
        let separator = if detail.is_empty() { "" } else { ": " };
        self.build_log.log(Level::Warn, format!("[finalize] {message}{separator}{detail:.SHOWN_CHARS$}"));
    }
}
