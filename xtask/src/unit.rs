//! The Rust tests that need no node.

use xshell::{Cmd, cmd};

use crate::group::Group;
use crate::results::Outcome;
use crate::{Result, expected, output};

/// The test programs whose ignored tests need root. `compile` copies each to `target/NAME-tests`.
const ROOT_PROGRAMS: [&str; 2] = ["aenv-guest-agent", "store"];
const S3_TEST: &str = "on_seaweedfs";

/// The whole workspace is always selected, because any other selection compiles the dependencies with other features.
pub const CARGO_OPTIONS: &[&str] =
    &["--release", "--locked", "--workspace", "--target-dir", "target/unit", "--config", "xtask/unoptimized.toml"];

pub fn compile(group: &Group) -> Result {
    let shell = &group.shell;
    group.run(cmd!(shell, "cargo test {CARGO_OPTIONS...} --no-run"))?;
    let artifacts = cmd!(shell, "cargo test {CARGO_OPTIONS...} --no-run --quiet --message-format json").read()?;
    for name in ROOT_PROGRAMS {
        let filter = "select(.profile.test and .target.name == $name) | .executable";
        let program = cmd!(shell, "jq -r --arg name {name} {filter}").stdin(&artifacts).read()?;
        shell.copy_file(program, format!("target/{name}-tests"))?;
    }
    Ok(())
}

pub fn run(group: &Group) -> Result {
    group.run_tests(cmd!(group.shell, "cargo test {CARGO_OPTIONS...} --no-fail-fast"), output::rust)
}

pub fn run_offline(group: &Group) -> Result {
    let cargo = group.bash(r#"offline "$(id -u)" cargo test "$@""#);
    group.run_tests(cargo.args(CARGO_OPTIONS).args(["--offline", "--no-fail-fast"]), output::rust)
}

pub fn run_as_root(group: &Group) -> Result {
    let [agent, store] = ROOT_PROGRAMS;
    let agent_passed = group.subgroup(agent, |group| group.run_tests(ignored_tests(group, agent), output::rust))?;
    let store_passed = group.subgroup(store, |group| {
        let command = match group.bash(r#"find_weed && echo "$AENV_WEED""#).read() {
            Ok(weed) => ignored_tests(group, store).env("AENV_WEED", weed),
            Err(_) => {
                group.record_missing(expected::S3)?;
                group.record(Outcome::Deselected, S3_TEST, "there is no SeaweedFS")?;
                ignored_tests(group, store).args(["--skip", S3_TEST])
            }
        };
        group.run_tests(command, output::rust)
    })?;
    if agent_passed && store_passed { Ok(()) } else { Err("a test failed".into()) }
}

fn ignored_tests<'a>(group: &'a Group, program: &str) -> Cmd<'a> {
    group.bash(r#"offline 0 "$@" "#).arg(format!("target/{program}-tests")).arg("--ignored")
}
