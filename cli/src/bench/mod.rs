//! Times a node as a client sees it.

mod capture;
mod create;
mod fork;
mod page;
mod plan;
mod report;
mod restore;
mod scratch;
mod stages;
mod summary;

use std::time::{Duration, Instant};

use serde::Serialize;

pub use self::create::sample;
pub use self::plan::{Group, Plan, Sizes};
pub use self::report::{Ratio, Report, print_ratios, print_times};
use self::scratch::Scratch;
pub use self::stages::Breakdowns;
pub use self::summary::Summary;
use crate::api::Api;
use crate::error::{Error, Result};
use crate::process::Envd;

const COMMAND: &str = "echo ready";
/// The benchmark waits this long before it starts a sandbox, so that the host can finish cleaning up the previous one.
pub const SETTLE: Duration = Duration::from_secs(1);

/// The results of all groups except `Create`. Groups that the user did not select are left out.
#[derive(Default, Serialize)]
pub struct States {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capture: Option<capture::Captures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writes: Option<capture::Writes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<capture::Steps>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore: Option<restore::Restores>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chain: Option<restore::Chain>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fork: Option<fork::Forks>,
    pub stages: Breakdowns,
}

/// Runs the command that every benchmark uses, and checks its output.
pub async fn command(envd: &Envd) -> Result<Duration> {
    let started = Instant::now();
    match envd.run(COMMAND).await? {
        output if output.ends_with("ready\n") => Ok(started.elapsed()),
        output => {
            Err(Error::Command { command: COMMAND.to_owned(), status: 0, stderr: format!("it printed {output:?}") })
        }
    }
}

pub async fn run(api: &Api, plan: &Plan<'_>, count: u32, concurrency: u32) -> Result<Report> {
    let node = api.node().await?;
    let (mut creates, mut stages) = (None, Breakdowns::default());
    if plan.begin(Group::Create) {
        // A node's first restore of a template reads its snapshot from disk, so the benchmark discards that sample.
        sample(api, plan.template).await?;
        creates = Some(stages.record(api, Group::Create, create::run(api, plan.template, count, concurrency)).await?);
    }
    let mut states = states(api, plan, async |_| Ok::<_, Error>(())).await?;
    states.stages.0.splice(..0, stages.0);
    Ok(Report { node, template: plan.template.to_owned(), creates, sizes: plan.sizes, ratios: states.ratios(), states })
}

/// Measures all selected groups except `Create`. It calls `baseline` after each round of a group that has a baseline,
/// so that the two measurements alternate.
///
/// This function installs signal handlers for the rest of the process's life, since it has to clean up after a signal.
pub async fn states<E: From<Error>>(
    api: &Api,
    plan: &Plan<'_>,
    mut baseline: impl AsyncFnMut(Group) -> std::result::Result<(), E>,
) -> std::result::Result<States, E> {
    let scratch = &Scratch::new(api, Duration::from_secs(plan.sizes.rest));
    let measures = async {
        let mut states = States::default();
        if plan.begin(Group::Capture) {
            states.capture =
                Some(states.stages.record(api, Group::Capture, capture::idle(scratch, plan, &mut baseline)).await?);
        }
        if plan.begin(Group::Restore) {
            states.restore =
                Some(states.stages.record(api, Group::Restore, restore::fresh(scratch, plan, &mut baseline)).await?);
        }
        if plan.begin(Group::Fork) {
            states.fork = Some(states.stages.record(api, Group::Fork, fork::run(scratch, plan)).await?);
        }
        if plan.begin(Group::Chain) {
            states.chain =
                Some(states.stages.record(api, Group::Chain, restore::chain(scratch, plan, &mut baseline)).await?);
        }
        // These two groups run last, because they leave the node with the most data to write out and delete.
        if plan.begin(Group::Steps) {
            states.steps = Some(states.stages.record(api, Group::Steps, capture::steps(scratch, plan)).await?);
        }
        if plan.begin(Group::Writes) {
            states.writes = Some(states.stages.record(api, Group::Writes, capture::writes(scratch, plan)).await?);
        }
        Ok(states)
    };
    scratch.clear_after(measures).await
}
