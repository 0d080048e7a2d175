//! `aenv` is the command-line client of a node's public API.

mod arguments;
mod doctor;
mod environment;
mod images;
mod listing;
mod logs;
mod node;
mod prepare;
mod session;
mod terminal;
mod top;
mod transfer;
mod tree;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use aenv_api_types::{AutoResume, NewSandbox, NewSnapshot};
use aenv_cli::api::{Api, Sandbox, seconds, template_name};
use aenv_cli::bench;
use aenv_cli::credentials::Credentials;
use aenv_cli::error::{Error, Result};
use aenv_cli::files::Files;
use aenv_cli::process::Launch;
use aenv_cli::table::printable;
use clap::{CommandFactory, Parser, ValueEnum};
use serde::Serialize;

use crate::arguments::{Arguments, Command, SnapshotCommand};
use crate::images::arguments::TemplateCommand;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Arguments::parse().command).await {
        Ok(status) => ExitCode::from(status),
        // The reader has closed the pipe. A shell reports 141 for a program that SIGPIPE killed.
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::from(141),
        Err(Error::Interrupted) => ExitCode::from(terminal::INTERRUPTED),
        Err(error) => {
            // The message may quote a guest, so its control characters are escaped.
            eprintln!("aenv: {}", error.to_string().lines().map(printable).collect::<Vec<_>>().join("\n"));
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> Result<u8> {
    let api = || Credentials::load().map(Api::new);
    let mut out = io::stdout();
    match command {
        Command::Auth { url } => auth(&url).await?,
        Command::Env { tls: false } => environment::plain(&Credentials::load()?)?,
        Command::Env { tls: true } => environment::tls(&api()?).await?,
        Command::Start { source, detach: true, timeout, pause_on_timeout, resume_on_traffic } => {
            let api = api()?;
            let new = NewSandbox {
                auto_pause: Some(pause_on_timeout),
                auto_resume: Some(AutoResume { enabled: Some(resume_on_traffic) }),
                ..images::new_sandbox(source)?
            };
            writeln!(out, "{}", create(&api, &new, timeout).await?.id)?
        }
        Command::Start { source, timeout, .. } => {
            return start(&api()?, &images::new_sandbox(source)?, timeout).await;
        }
        Command::Exec { user, cwd, env, stdin, no_stdin, id, command } => {
            let mut launch = terminal::shell();
            if !command.is_empty() {
                let stdin = stdin || !(no_stdin || io::stdin().is_terminal());
                // The command runs in a login shell, as in the SDKs, but the shell passes the arguments on unchanged.
                launch = Launch { stdin, ..Launch::script(r#"exec -- "$@""#) };
                launch.arguments.extend(["aenv".to_owned()].into_iter().chain(command));
            }
            (launch.user, launch.cwd) = (user, cwd);
            launch.env.extend(env);
            return session::within(&api()?, &id, false, async |envd| terminal::attach(&envd, launch).await).await;
        }
        Command::Connect { user, id } => {
            let shell = Launch { user, ..terminal::shell() };
            return session::within(&api()?, &id, true, async |envd| terminal::attach(&envd, shell).await).await;
        }
        Command::Upload { user, id, source, destination } => {
            let upload = async |envd| {
                terminal::interruptible(transfer::upload(&Files { envd, user }, &source, &destination)).await
            };
            session::within(&api()?, &id, false, upload).await?
        }
        Command::Download { user, id, source, destination } => {
            let download = async |envd| {
                terminal::interruptible(transfer::download(&Files { envd, user }, &source, &destination)).await
            };
            session::within(&api()?, &id, false, download).await?
        }
        Command::Logs { id, follow, json } => logs::run(&api()?, &id, follow, json).await?,
        Command::Completions { shell } => {
            // The generator panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "aenv", &mut script);
            out.write_all(&script)?
        }
        Command::Ls { failed: true, json, quiet } => match api()?.failed().await? {
            all if json => print_json(&all)?,
            all if quiet => all.iter().try_for_each(|one| writeln!(out, "{}", one.sandbox_id))?,
            all => listing::failed(all)?,
        },
        Command::Ls { json: true, .. } => print_json(&api()?.list().await?)?,
        Command::Ls { quiet: true, .. } => {
            api()?.list().await?.iter().try_for_each(|one| writeln!(out, "{}", one.identity.sandbox_id))?
        }
        Command::Ls { .. } => listing::sandboxes(api()?.list().await?)?,
        Command::Timeout { id, duration } => api()?.set_timeout(&id, duration).await?,
        Command::Delete { ids } => return each(&ids, async |api, id| api.kill(id).await).await,
        Command::Pause { ids, disk_only, wait } => {
            let until = wait.wait_for();
            return each(&ids, async |api, id| api.pause_until(id, !disk_only, until).await).await;
        }
        Command::Resume { id, timeout, reboot } => drop(api()?.resume(&id, timeout, !reboot).await?),
        Command::Fork { id, count, timeout } => return fork(&api()?, &id, count, timeout).await,
        Command::Snapshot(SnapshotCommand::Create { id, name, disk_only, wait }) => {
            let new = NewSnapshot { name, memory: Some(!disk_only), metadata: None, wait_for: Some(wait.wait_for()) };
            writeln!(out, "{}", api()?.snapshot(&id, &new).await?.snapshot_id)?
        }
        Command::Snapshot(SnapshotCommand::Ls { sandbox, json, quiet }) => {
            match api()?.snapshots(sandbox.as_deref()).await? {
                all if json => print_json(&all)?,
                all if quiet => all.iter().try_for_each(|one| writeln!(out, "{}", one.snapshot_id))?,
                all => listing::snapshots(all)?,
            }
        }
        Command::Snapshot(SnapshotCommand::Rm { snapshots }) => {
            return each(&snapshots, async |api, id| api.delete_snapshot(id).await).await;
        }
        Command::Rollback { id, snapshot } => drop(api()?.rollback(&id, &snapshot).await?),
        Command::Tree { id, json } => {
            let lineage = api()?.lineage(id.as_deref()).await?;
            if json { print_json(&lineage)? } else { tree::print(&lineage)? }
        }
        Command::Pull(pull) => images::pull::run(&api()?, pull).await?,
        Command::Build(build) => images::build::run(api, build).await?,
        Command::Push { source, image, account } => images::push(&api()?, &source, &image, &account).await?,
        Command::Template(TemplateCommand::Ls { json, quiet }) => match api()?.templates().await? {
            all if json => print_json(&all)?,
            all if quiet => all.iter().try_for_each(|one| writeln!(out, "{}", template_name(one)))?,
            all => listing::templates(all)?,
        },
        Command::Template(TemplateCommand::Rm { templates }) => return each(&templates, Api::delete_template).await,
        Command::Template(TemplateCommand::Warm { templates, no_entrypoint, sizes, drive }) => {
            return each(&templates, async |api, name| images::warm(api, name, no_entrypoint, sizes, &drive).await)
                .await;
        }
        Command::Store(command) => images::store::run(&api()?, command).await?,
        Command::Node(command) => return node::run(&api()?, command).await,
        Command::Top(options) => top::run(&api()?, options).await?,
        Command::Prepare(options) => return prepare::run(options),
        Command::Recover { id, timeout } => return node::recover(&api()?, &id, timeout).await,
        Command::Fsck { read_store, node, json } => return node::fsck(&api()?.at_node(node), read_store, json).await,
        Command::Doctor { json, firecracker_dir } => return Ok(u8::from(!doctor::run(&firecracker_dir, json).await?)),
        Command::Bench { template, only, count, concurrency, sizes, json, report } => {
            let groups = if only.is_empty() { bench::Group::value_variants() } else { &only };
            let plan = bench::Plan { groups, template: &template, fork_template: &template, sizes };
            let api = api()?;
            let results = bench::run(&api, &plan, count, concurrency).await?;
            match (json, report) {
                (true, _) => print_json(&results)?,
                (_, true) => writeln!(io::stdout(), "{}", results.page(&api.credentials().url))?,
                _ => results.print()?,
            }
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

fn image_or_template(new: &NewSandbox) -> &str {
    new.image.as_deref().or(new.template_id.as_deref()).unwrap_or_default()
}

async fn create(api: &Api, new: &NewSandbox, timeout: u64) -> Result<Sandbox> {
    let creating = api.create_with(NewSandbox { timeout: Some(seconds(timeout)?), ..new.clone() });
    images::progress::spin(format!("Starting {}", image_or_template(new)), creating).await
}

async fn start(api: &Api, new: &NewSandbox, timeout: u64) -> Result<u8> {
    let sandbox = create(api, new, timeout.max(session::RENEW_SECONDS)).await?;
    eprintln!("Sandbox {} is running {}. It ends with this shell.", sandbox.id, image_or_template(new));
    let keep_running = async || drop(api.refresh(&sandbox.id, session::RENEW_SECONDS).await);
    let status = session::repeating(keep_running, terminal::attach(&api.envd(&sandbox), terminal::shell())).await;
    // A pause or a rollback disconnects the shell. Whoever requested it wants to keep the sandbox, so it is not killed.
    if matches!(status, Err(Error::Lost | Error::Cut(_) | Error::NotResumed { .. } | Error::NotResumable { .. })) {
        return status;
    }
    let killed = api.kill(&sandbox.id).await;
    status.and_then(|status| killed.map(|()| status))
}

/// Applies `action` to each id, and continues with the others if one fails.
async fn each(ids: &[String], action: impl AsyncFn(&Api, &str) -> Result<()>) -> Result<u8> {
    let api = Api::new(Credentials::load()?);
    let mut status = 0;
    for id in ids {
        if let Err(error) = action(&api, id).await {
            eprintln!("aenv: {error}");
            status = 1;
        }
    }
    Ok(status)
}

async fn fork(api: &Api, id: &str, count: u32, timeout: u64) -> Result<u8> {
    let mut status = 0;
    for (number, child) in (1..).zip(api.fork(id, count, timeout).await?) {
        match child {
            Ok(child) => writeln!(io::stdout(), "{}", child.id)?,
            Err(error) => {
                eprintln!("aenv: child {number} of {count}: {error}");
                status = 1;
            }
        }
    }
    Ok(status)
}

fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}
