//! The lints for Rust, shell and Python.

use xshell::cmd;

use crate::group::Group;
use crate::results::Outcome;
use crate::{Result, expected, unit};

const PYTHON: &str = "target/lint-env/bin/python";
const SHELL_SCRIPTS: &[&str] = &[
    "*.sh",
    ".ci/run",
    ".ci/check",
    "packaging/debian/p*",
    "packaging/systemd/at-shutdown",
    "packaging/systemd/pause-waiting-guests",
];
const TYPED_PYTHON: &[&str] =
    &["*.py", ":!integration-tests/sdk", ":!integration-tests/operators", ":!integration-tests/acceptance"];

type Lint = fn(&Group) -> Result;

pub fn run(group: &Group) -> Result {
    let lints: [(&str, Lint); 6] = [
        ("rustfmt", |group| group.run(cmd!(group.shell, "cargo fmt --check"))),
        ("shellcheck", shellcheck),
        ("ruff-check", |group| python(group, &["ruff", "check", "--no-cache"], &[])),
        ("ruff-format", |group| python(group, &["ruff", "format", "--check", "--no-cache", "--exclude", "*.md"], &[])),
        ("mypy", mypy),
        ("clippy", clippy),
    ];
    let mut all_passed = true;
    for (name, lint) in lints {
        if name == "shellcheck" && group.bash("command -v shellcheck").read().is_err() {
            group.record_missing(expected::SHELLCHECK)?;
            continue;
        }
        all_passed &=
            group.subgroup(name, |group| lint(group).and_then(|()| group.record(Outcome::Passed, name, "")))?;
    }
    if all_passed { Ok(()) } else { Err("a lint failed".into()) }
}

/// Clippy uses the profile of the tests, so that the C libraries and the macros are compiled only once. The feature
/// has it compile the fuzz targets too, which include the sources of other crates by path.
fn clippy(group: &Group) -> Result {
    let options = [unit::CARGO_OPTIONS, &["--all-targets", "--keep-going"]].concat();
    group.run(cmd!(group.shell, "cargo clippy {options...} --features aenv-fuzz/targets -- -D warnings"))
}

fn shellcheck(group: &Group) -> Result {
    let scripts = tracked_files(group, SHELL_SCRIPTS)?;
    group.run(cmd!(group.shell, "shellcheck --external-sources {scripts...}"))
}

fn mypy(group: &Group) -> Result {
    let command = ["mypy", "--strict", "--ignore-missing-imports", "--cache-dir", "target/mypy"];
    python(group, &command, &tracked_files(group, TYPED_PYTHON)?)
}

/// Runs a Python module from `.ci/requirements.txt`, which it first installs if necessary.
fn python(group: &Group, command: &[&str], files: &[String]) -> Result {
    group.run(
        group.bash(r#"once target/lint-env "$(stamp_of .ci/requirements.txt)" python_env .ci/requirements.txt"#),
    )?;
    group.run(cmd!(group.shell, "{PYTHON} -m {command...} {files...}"))
}

fn tracked_files(group: &Group, patterns: &[&str]) -> Result<Vec<String>> {
    Ok(cmd!(group.shell, "git ls-files -z {patterns...}").read()?.split_terminator('\0').map(String::from).collect())
}
