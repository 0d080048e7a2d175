//! Runs the tests that need a node, against the one that `machine.sh` or `lab.sh` has started.

use xshell::{Shell, cmd};

use crate::expected::{self, Tool};
use crate::group::{self, Echo, Group};
use crate::results::{Outcome, Record, Results};
use crate::selection::{self, Level, Part};
use crate::{Result, output};

const SDK_FOLDER: &str = "integration-tests/sdk";
/// These tests create many sandboxes from one template, and none of them counts the node's VMs.
const POOL_TESTS: &[&str] = &["test_lifecycle.py", "test_rollback.py"];
/// The lab runs a shorter random chain of snapshots than the machine.
const LAB_CHAIN_STEPS: &str = "17";
const LAB_REASON: &str = "the lab is slow, so it runs only a part of the suite; AENV_LAB_TESTS=all runs the rest";

/// Runs each part as a group inside `parent`, and returns whether all passed.
pub fn run(results: &Results, parent: Option<&str>, parts: &[Part]) -> Result<bool> {
    let on_node = variable("AENV_ON_NODE").ok_or("there is no node; start the suite with machine.sh or lab.sh")?;
    let shell = Shell::new()?;
    let is_lab = cmd!(shell, "{on_node} test -e /lab-init").quiet().run().is_ok();
    let level = if is_lab { Level::parse(&variable("AENV_LAB_TESTS").unwrap_or_default())? } else { Level::All };
    let parent = parent.unwrap_or(if is_lab { "lab" } else { "machine" });
    let suite = Suite { on_node, level, has_firecracker: variable("AENV_FIRECRACKER_DIR").is_some() };

    let mut all_passed = group::run(results, &format!("{parent}/doctor"), Echo::Live, |group| {
        if is_lab && !suite.has_firecracker {
            group.record_missing(expected::FIRECRACKER)?;
        }
        group.run(cmd!(group.shell, "aenv doctor"))
    })?;
    for &part in parts {
        let name = format!("{parent}/{}", part.name());
        if level.runs(part) {
            all_passed &= group::run(results, &name, Echo::Live, |group| suite.run_part(part, group))?;
        } else {
            results.append(&Record::new(Outcome::Deselected, &name, &format!("the group {name}"), LAB_REASON))?;
        }
    }
    Ok(all_passed)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

struct Suite {
    /// The program that runs a command on the node's host.
    on_node: String,
    level: Level,
    has_firecracker: bool,
}

impl Suite {
    fn run_part(&self, part: Part, group: &Group) -> Result {
        let shell = &group.shell;
        // `isolate` in common.sh sets the variable of each tool that it finds.
        let tools: &[(&str, Tool)] = match part {
            Part::Python => &[("AENV_GRPCURL", expected::GRPCURL)],
            Part::Cluster => &[("AENV_WEED", expected::S3), ("AENV_KUBERNETES", expected::KUBERNETES)],
            Part::Store => &[("AENV_WEED", expected::S3)],
            Part::TypeScript | Part::Host | Part::Pool => &[],
        };
        for (_, tool) in tools.iter().filter(|(name, _)| variable(name).is_none()) {
            group.record_missing(*tool)?;
        }
        if self.level != Level::All {
            shell.set_var("AENV_CHAIN_STEPS", variable("AENV_CHAIN_STEPS").as_deref().unwrap_or(LAB_CHAIN_STEPS));
            shell.set_var("AENV_SKIP_MACHINE_ONLY", "1");
        }
        let target = shell.current_dir().join("target");
        shell.change_dir(SDK_FOLDER);

        // The plugin in outcomes.py records the result of each test.
        let pytest = |selection: &[&str]| {
            let python = target.join("test-env/bin/python");
            let markers = self.level.pytest_markers().into_iter().flat_map(|markers| ["-m", markers]);
            let command = cmd!(shell, "{python} -m pytest -p no:cacheprovider --timeout 600 --durations 5 -q");
            group.run(command.args(markers).args(selection).env("PYTHONDONTWRITEBYTECODE", "1"))
        };
        match part {
            Part::Python => pytest(&["--ignore", "store", "--ignore", "cluster"]),
            Part::Cluster => pytest(&["cluster"]),
            Part::Store => pytest(&["store"]),
            Part::Pool => pytest(POOL_TESTS),
            Part::TypeScript => group.run_tests(cmd!(shell, "npm test"), output::tap),
            Part::Host => self.run_host_tests(group, &target.join("node-tests")),
        }
    }

    fn run_host_tests(&self, group: &Group, program: &std::path::Path) -> Result {
        let (shell, on_node) = (&group.shell, &self.on_node);
        let listing = cmd!(shell, "{program} --ignored --list").read()?;
        let all: Vec<_> = listing.lines().filter_map(|line| line.strip_suffix(": test")).collect();
        for entry in selection::stale_entries(&all) {
            group.record(Outcome::Failed, entry, "xtask/src/selection.rs names this test, which does not exist")?;
        }
        let (chosen, others): (Vec<&str>, Vec<&str>) =
            all.iter().partition(|name| self.level.runs_host_test(name, self.has_firecracker));
        others.iter().try_for_each(|name| group.record(Outcome::Deselected, name, LAB_REASON))?;
        // A stack trace of this build has no line numbers, and only buries the error.
        let command =
            cmd!(shell, "{on_node} env RUST_LIB_BACKTRACE=0 node-tests --ignored --test-threads 1 --nocapture");
        group.run_tests(command.arg("--exact").args(chosen), output::rust)
    }
}
