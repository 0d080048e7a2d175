//! Turns the groups that a command line names into jobs, and orders those.

use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Job {
    /// Installs and builds all that needs the network or root.
    Setup,
    /// Compiles the unit tests.
    TestPrograms,
    /// Builds the default templates, from which every test node starts.
    Templates,
    Lint,
    /// Runs the unit tests as they are, which needs no root.
    Unit,
    /// Runs the unit tests in a network namespace with no route out.
    UnitOffline,
    UnitAsRoot,
    MachinePython,
    MachineRest,
    MachinePool,
    Lab,
    Acceptance,
}

impl Job {
    pub fn name(self) -> &'static str {
        match self {
            Job::Setup => "setup",
            Job::TestPrograms => "test-programs",
            Job::Templates => "templates",
            Job::Lint => "lint",
            Job::Unit | Job::UnitOffline => "unit",
            Job::UnitAsRoot => "unit-as-root",
            Job::MachinePython => "machine-python",
            Job::MachineRest => "machine-rest",
            Job::MachinePool => "machine-pool",
            Job::Lab => "lab",
            Job::Acceptance => "acceptance",
        }
    }

    /// The job of an earlier stage that must have passed before this one can run.
    pub fn prerequisite(self) -> Option<Job> {
        match self {
            Job::Setup | Job::Lint | Job::Unit => None,
            Job::TestPrograms | Job::Templates => Some(Job::Setup),
            Job::UnitOffline | Job::UnitAsRoot => Some(Job::TestPrograms),
            Job::MachinePython | Job::MachineRest | Job::MachinePool | Job::Lab | Job::Acceptance => {
                Some(Job::Templates)
            }
        }
    }
}

#[derive(Debug)]
pub struct Plan {
    /// The stages run one after the other. The jobs of one stage may run side by side.
    pub stages: Vec<Vec<Job>>,
    /// The groups that run by default, but that the command line left out.
    pub left_out: Vec<&'static str>,
}

impl Plan {
    pub fn has(&self, job: Job) -> bool {
        self.stages.iter().any(|stage| stage.contains(&job))
    }
}

/// The plan of `.ci/check`, which needs no images, root or VM.
pub fn check(names: &[&str]) -> Result<Plan> {
    // Cargo runs one build at a time, so Clippy works while the tests run.
    let stages: &[&[_]] = &[&[(Job::Unit, "unit"), (Job::Lint, "lint")]];
    select(stages, &["lint", "unit"], names).ok_or_else(|| "usage: .ci/check [lint] [unit]".into())
}

/// The plan of `integration-tests/run.sh`.
pub fn test(names: &[&str]) -> Result<Plan> {
    const AS_NEEDED: &str = "";
    let stages: &[&[_]] = &[
        &[(Job::Setup, AS_NEEDED)],
        &[(Job::Templates, AS_NEEDED), (Job::TestPrograms, AS_NEEDED), (Job::Lint, "lint")],
        // The longest jobs come first, so that the lanes end at about the same time.
        &[
            (Job::MachinePython, "machine"),
            (Job::MachineRest, "machine"),
            (Job::Acceptance, "acceptance"),
            (Job::Lab, "lab"),
            (Job::UnitOffline, "unit"),
            (Job::MachinePool, "machine"),
            (Job::UnitAsRoot, "unit"),
        ],
    ];
    select(stages, &["unit", "machine", "lab", "acceptance"], names)
        .ok_or_else(|| "usage: integration-tests/run.sh [lint] [unit] [machine] [lab] [acceptance]".into())
}

/// Keeps the jobs of the named groups, with their prerequisites. Returns `None` if a name is no group.
fn select(stages: &[&[(Job, &str)]], defaults: &[&'static str], names: &[&str]) -> Option<Plan> {
    let names = if names.is_empty() { defaults } else { names };
    let all = stages.concat();
    if !names.iter().all(|name| !name.is_empty() && all.iter().any(|(_, group)| group == name)) {
        return None;
    }
    let named = all.iter().filter(|(_, group)| names.contains(group));
    let needed: Vec<_> =
        named.flat_map(|&(job, _)| std::iter::successors(Some(job), |job| job.prerequisite())).collect();
    let keep = |stage: &&[(Job, &str)]| stage.iter().map(|&(job, _)| job).filter(|job| needed.contains(job)).collect();
    Some(Plan {
        stages: stages.iter().map(keep).filter(|stage: &Vec<_>| !stage.is_empty()).collect(),
        left_out: defaults.iter().copied().filter(|group| !names.contains(group)).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::Job::*;
    use super::*;

    #[test]
    fn no_name_means_every_test_after_its_prerequisite() {
        let plan = test(&[]).unwrap();
        let tests = vec![MachinePython, MachineRest, Acceptance, Lab, UnitOffline, MachinePool, UnitAsRoot];
        assert_eq!(plan.stages, [vec![Setup], vec![Templates, TestPrograms], tests]);
        assert!(plan.left_out.is_empty());
    }

    #[test]
    fn a_group_brings_only_what_it_needs() {
        let plan = test(&["unit"]).unwrap();
        assert_eq!(plan.stages, [vec![Setup], vec![TestPrograms], vec![UnitOffline, UnitAsRoot]]);
        assert_eq!(plan.left_out, ["machine", "lab", "acceptance"]);
        assert_eq!(test(&["lab", "lint"]).unwrap().stages, [vec![Setup], vec![Templates, Lint], vec![Lab]]);
    }

    #[test]
    fn the_quick_check_needs_no_setup() {
        assert_eq!(check(&[]).unwrap().stages, [[Unit, Lint]]);
    }

    #[test]
    fn an_unknown_name_is_refused() {
        assert!(test(&["unit", "labs"]).is_err() && test(&[""]).is_err() && check(&["lab"]).is_err());
    }
}
