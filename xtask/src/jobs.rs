//! Carries out a plan, with the jobs of each stage in two lanes.

use std::sync::Mutex;

use xshell::cmd;

use crate::group::{self, Echo, Group};
use crate::plan::{Job, Plan};
use crate::results::{Outcome, Record, Results};
use crate::{Result, expected, lints, unit};

/// Each lane keeps about one CPU busy. The nodes of the second lane give their VMMs other user ids than the default.
const FIRST_UID_OF_LANE: [Option<u32>; 2] = [None, Some(0x7f00_0000)];
/// The default of `AENV_POOL_SIZE`. Other test nodes have no warm pool, so that leaks show.
const DEFAULT_POOL_SIZE: &str = "64";
/// With this exit status, `acceptance/run.sh` says that it cannot install the frameworks.
const SKIPPED_STATUS: i32 = 77;

pub fn run(plan: &Plan, results: &Results) -> Result {
    for name in &plan.left_out {
        let test = format!("the group {name}");
        results.append(&Record::new(Outcome::Deselected, name, &test, "the command line does not name it"))?;
    }
    let passed = Mutex::new(Vec::new());
    for stage in &plan.stages {
        let echo = if stage.len() == 1 { Echo::Live } else { Echo::AtEnd };
        let queue = Mutex::new(stage.iter().copied());
        let next = || queue.lock().unwrap().next();
        let lane = |first_uid: Option<u32>| -> Result {
            while let Some(job) = next() {
                if let Some(failed) = job.prerequisite().filter(|needed| !passed.lock().unwrap().contains(needed)) {
                    let (test, reason) =
                        (format!("the group {}", job.name()), format!("{} did not pass", failed.name()));
                    results.append(&Record::new(Outcome::Deselected, job.name(), &test, &reason))?;
                } else if group::run(results, job.name(), echo, |group| run_job(job, plan, group, first_uid))? {
                    passed.lock().unwrap().push(job);
                }
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let lanes = FIRST_UID_OF_LANE.map(|uid| scope.spawn(move || lane(uid).map_err(|error| error.to_string())));
            lanes.into_iter().try_for_each(|lane| lane.join().expect("a lane panicked"))
        })?;
    }
    Ok(())
}

fn run_job(job: Job, plan: &Plan, group: &Group, first_uid: Option<u32>) -> Result {
    let shell = &group.shell;
    if let Some(uid) = first_uid {
        shell.set_var("AENV_FIRST_UID", uid.to_string());
    }
    let suite = || cmd!(shell, "integration-tests/machine.sh integration-tests/suite.sh");
    match job {
        Job::Setup => {
            let extras = [Job::Lab, Job::Acceptance].into_iter().filter(|job| plan.has(*job)).map(Job::name);
            group.run(cmd!(shell, "integration-tests/setup.sh {extras...}"))
        }
        Job::TestPrograms => unit::compile(group),
        Job::Templates => group.run(cmd!(shell, "integration-tests/machine.sh true")),
        Job::Lint => lints::run(group),
        Job::Unit => unit::run(group),
        Job::UnitOffline => unit::run_offline(group),
        Job::UnitAsRoot => unit::run_as_root(group),
        Job::MachinePython => group.run(suite().arg("python")),
        Job::MachineRest => group.run(suite().args(["cluster", "rest"])),
        Job::MachinePool => group.run(suite().arg("pool").env("AENV_POOL_SIZE", DEFAULT_POOL_SIZE)),
        Job::Lab => group.run(cmd!(shell, "integration-tests/lab.sh")),
        Job::Acceptance => {
            let reason = "`integration-tests/acceptance/run.sh full` runs it";
            group.record(Outcome::Deselected, "the full form of the acceptance scenarios", reason)?;
            match group.capture(cmd!(shell, "integration-tests/acceptance/run.sh quick"))?.0 {
                status if status.code() == Some(SKIPPED_STATUS) => group.record_missing(expected::FRAMEWORKS),
                status => group::require_success(status),
            }
        }
    }
}
