//! `aenv`: a client of a node's public API.

mod arguments;
mod doctor;
mod table;
mod terminal;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use aenv_cli::api::{Api, Listed};
use aenv_cli::bench::{self, Report};
use aenv_cli::credentials::Credentials;
use aenv_cli::error::{Error, Result};
use aenv_cli::process::Launch;
use clap::Parser;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use crate::arguments::{Arguments, Command};

/// While a shell is open, its sandbox is kept alive this far ahead.
const SHELL_LEASE_SECONDS: u64 = 60;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Arguments::parse().command).await {
        Ok(status) => ExitCode::from(status),
        // As for any program whose reader has had enough.
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::from(141),
        Err(error) => {
            eprintln!("aenv: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> Result<u8> {
    let api = || Credentials::load().map(Api::new);
    let mut out = io::stdout();
    match command {
        Command::Auth { url } => auth(&url).await?,
        Command::Env => {
            let Credentials { url, key, .. } = Credentials::load()?;
            for (name, value) in [("E2B_API_URL", &url), ("E2B_SANDBOX_URL", &url), ("E2B_API_KEY", &key)] {
                writeln!(out, "export {name}={}", shlex::try_quote(value).map_err(io::Error::other)?)?;
            }
        }
        Command::Start { template, detach: true, timeout } => {
            writeln!(out, "{}", api()?.create(&template, timeout).await?.id)?
        }
        Command::Start { template, detach: false, timeout } => return start(&api()?, &template, timeout).await,
        Command::Exec { user, cwd, env, stdin, id, command } => {
            let mut launch = terminal::shell();
            if !command.is_empty() {
                // A login shell, as in the SDKs, but one that only passes the words on.
                launch = Launch { stdin, ..Launch::script(r#"exec -- "$@""#) };
                launch.arguments.extend(["aenv".to_owned()].into_iter().chain(command));
            }
            (launch.user, launch.cwd) = (user, cwd);
            launch.env.extend(env);
            let api = api()?;
            return terminal::attach(&api.envd(&api.get(&id).await?), launch).await;
        }
        Command::Ls { json: true, .. } => print_json(&api()?.list().await?)?,
        Command::Ls { quiet: true, .. } => {
            api()?.list().await?.iter().try_for_each(|one| writeln!(out, "{}", one.id))?
        }
        Command::Ls { .. } => print_sandboxes(api()?.list().await?)?,
        Command::Timeout { id, duration } => api()?.set_timeout(&id, duration).await?,
        Command::Delete { ids } => return Ok(delete(&api()?, &ids).await),
        Command::Doctor { json, firecracker_dir } => return Ok(u8::from(!doctor::run(&firecracker_dir, json).await?)),
        Command::Bench { template, count, concurrency, json } => {
            let report = bench::run(&api()?, &template, count, concurrency).await?;
            if json { print_json(&report)? } else { print_report(&report)? }
        }
    }
    Ok(0)
}

async fn auth(url: &str) -> Result<()> {
    let mut key = String::new();
    if io::stdin().is_terminal() {
        key = rpassword::prompt_password("API key (on the node, in /var/lib/aenv/server/api-key): ")?;
    } else {
        io::stdin().read_line(&mut key)?;
    }
    let api = Api::new(Credentials::new(url, &key)?);
    api.node().await?;
    eprintln!("Signed in to {url}. The key is saved in {}.", api.credentials().save()?.display());
    Ok(())
}

async fn start(api: &Api, template: &str, timeout: u64) -> Result<u8> {
    let sandbox = api.create(template, timeout.max(SHELL_LEASE_SECONDS)).await?;
    eprintln!("Sandbox {} is running {template}. It ends with this shell.", sandbox.id);
    let keep_alive = async {
        loop {
            tokio::time::sleep(Duration::from_secs(SHELL_LEASE_SECONDS / 3)).await;
            let _ = api.extend(&sandbox.id, SHELL_LEASE_SECONDS).await;
        }
    };
    let envd = api.envd(&sandbox);
    let status = tokio::select! {
        status = terminal::attach(&envd, terminal::shell()) => status,
        never = keep_alive => never,
    };
    let killed = api.kill(&sandbox.id).await;
    status.and_then(|status| killed.map(|()| status))
}

/// One unknown id does not save the others.
async fn delete(api: &Api, ids: &[String]) -> u8 {
    let mut status = 0;
    for id in ids {
        if let Err(error) = api.kill(id).await {
            eprintln!("aenv: {error}");
            status = 1;
        }
    }
    status
}

fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

fn print_sandboxes(sandboxes: Vec<Listed>) -> io::Result<()> {
    let now = Timestamp::now();
    let span =
        |from: Timestamp, to| format!("{:#}", SignedDuration::from_secs(from.duration_until(to).as_secs().max(0)));
    let row = |one: Listed| {
        let metadata: Vec<String> = one.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let size = format!("{} CPU, {} MiB", one.cpu_count, one.memory_mb);
        [one.id, one.template, one.state, size, span(one.started_at, now), span(now, one.end_at), metadata.join(" ")]
    };
    table::print(["ID", "TEMPLATE", "STATE", "SIZE", "AGE", "ENDS IN", "METADATA"], sandboxes.into_iter().map(row))
}

fn print_report(report: &Report) -> io::Result<()> {
    let Report { node, template, count, concurrency, .. } = report;
    let emulated = if node.emulated { " (EMULATED CPU)" } else { "" };
    let platform = format!("{} {}{emulated} with {} disks", node.vmm, node.vmm_version, node.disks);
    writeln!(io::stdout(), "{count} sandboxes of {template}, {concurrency} at a time, on {platform}")?;
    let rows = [
        ("create", report.create),
        ("create to first result", report.create_to_first_result),
        ("next command", report.next_command),
        ("kill", report.kill),
    ];
    let row = |(name, times): (&str, bench::Summary)| {
        let [p50, p99, min, max] =
            [times.p50_ms, times.p99_ms, times.min_ms, times.max_ms].map(|ms| format!("{ms:.1}"));
        [name.to_owned(), p50, p99, min, max]
    };
    table::print(["MILLISECONDS", "P50", "P99", "MIN", "MAX"], rows.map(row))
}
