//! Runs one named group of checks: it is timed, its output goes to a log, and its failure stops no other group.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use xshell::{Cmd, Shell, cmd};

use crate::Result;
use crate::expected::Tool;
use crate::results::{Outcome, Record, Results};

const RESULTS_VARIABLE: &str = "AENV_TEST_RESULTS";
const GROUP_VARIABLE: &str = "AENV_TEST_GROUP";
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The results and the name of the group that started this process, if one did.
pub fn inherited() -> Option<(Results, String)> {
    Some((Results { file: std::env::var_os(RESULTS_VARIABLE)?.into() }, std::env::var(GROUP_VARIABLE).ok()?))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Echo {
    /// The output is shown as it comes.
    Live,
    /// The output of each command is shown in one piece when it ends, because another group runs beside this one.
    AtEnd,
}

pub struct Group<'a> {
    pub shell: Shell,
    name: String,
    results: &'a Results,
    echo: Echo,
}

/// Runs `body` as the group `name`, and returns whether it passed. Only a failure to record that is an error.
pub fn run(results: &Results, name: &str, echo: Echo, body: impl FnOnce(&Group) -> Result) -> Result<bool> {
    let group = Group { shell: Shell::new()?, name: name.into(), results, echo };
    group.shell.set_var(RESULTS_VARIABLE, &results.file);
    group.shell.set_var(GROUP_VARIABLE, name);
    match echo {
        Echo::Live => println!("==> {name}"),
        Echo::AtEnd => println!("==> {name} starts, and writes to {}", results.log_of(name).display()),
    }
    let start = Instant::now();
    let ended = body(&group);
    let seconds = start.elapsed().as_secs().to_string();
    match &ended {
        Ok(()) => {
            println!("==> {name} ended after {seconds} s");
            group.record(Outcome::GroupPassed, &seconds, "")?;
        }
        Err(error) => {
            println!("==> {name} FAILED after {seconds} s: {error}");
            group.record(Outcome::GroupFailed, &seconds, &error.to_string())?;
        }
    }
    Ok(ended.is_ok())
}

/// Turns an exit status other than 0 into an error.
pub fn require_success(status: ExitStatus) -> Result {
    if status.success() { Ok(()) } else { Err(format!("a command ended with {status}").into()) }
}

impl Group<'_> {
    pub fn record(&self, outcome: Outcome, name: &str, detail: &str) -> Result {
        self.results.append(&Record::new(outcome, &self.name, name, detail))
    }

    pub fn record_missing(&self, tool: Tool) -> Result {
        self.record(Outcome::Missing, tool.name, tool.remedy)
    }

    /// Runs `body` as a group inside this one, and returns whether it passed.
    pub fn subgroup(&self, name: &str, body: impl FnOnce(&Group) -> Result) -> Result<bool> {
        run(self.results, &format!("{}/{name}", self.name), self.echo, body)
    }

    /// A command that evaluates `script` with the functions of `integration-tests/common.sh`.
    pub fn bash(&self, script: &str) -> Cmd<'_> {
        let script = format!("set -euo pipefail; . integration-tests/common.sh; {script}");
        cmd!(self.shell, "bash -c {script} bash")
    }

    pub fn run(&self, command: Cmd) -> Result {
        require_success(self.capture(command)?.0)
    }

    /// Runs a test program, and records the results that `parse` finds in its output.
    pub fn run_tests(&self, command: Cmd, parse: fn(&str, &str) -> Vec<Record>) -> Result {
        let (status, output) = self.capture(command)?;
        let records = parse(&self.name, &output);
        records.iter().try_for_each(|record| self.results.append(record))?;
        require_success(status)?;
        if records.is_empty() { Err("no test ran".into()) } else { Ok(()) }
    }

    /// Runs a command, and returns its exit status and both of its output streams.
    pub fn capture(&self, command: Cmd) -> Result<(ExitStatus, String)> {
        // A pipe would stay open for as long as any service lives that a test has started.
        let path = self.results.log_of(&self.name);
        let writer = File::options().create(true).append(true).open(&path)?;
        let mut reader = File::open(&path)?;
        reader.read_to_end(&mut Vec::new())?;

        let mut command = Command::from(command);
        let started = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn();
        let mut child = started.map_err(|error| format!("cannot start {:?}: {error}", command.get_program()))?;
        let (mut output, mut shown) = (Vec::new(), 0);
        loop {
            let status = child.try_wait()?;
            reader.read_to_end(&mut output)?;
            if self.echo == Echo::Live || status.is_some() {
                let mut stdout = std::io::stdout().lock();
                stdout.write_all(&output[shown..])?;
                stdout.flush()?;
                shown = output.len();
            }
            match status {
                Some(status) => return Ok((status, String::from_utf8_lossy(&output).into_owned())),
                None => std::thread::sleep(POLL_INTERVAL),
            }
        }
    }
}
