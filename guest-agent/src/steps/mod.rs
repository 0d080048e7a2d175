//! The control routes with which the host builds a template.

mod cgroup;
mod copy;
mod pattern;
mod run;
pub mod top_folders;

use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_proto::guest::{CopyFiles, Run};
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::StatusCode;
use tokio::sync::mpsc;

use self::run::Running;
use crate::accounts::Accounts;
use crate::archive::Received;
use crate::control::ControlError;
use crate::error::{Context, blocking};
use crate::execution::ExecContext;
use crate::sandbox::{Sandbox, Settings};
use crate::{additions, disk, paths};

const QUEUED_EVENTS: usize = 32;
const MAX_COPY_REQUEST_BYTES: u64 = 64 << 10;

pub async fn run(State(sandbox): State<Arc<Sandbox>>, body: Bytes) -> Result<Body, ControlError> {
    let request: Run = serde_json::from_slice(&body)?;
    let settings = sandbox.settings();
    let (sender, mut events) = mpsc::channel(QUEUED_EVENTS);
    // This is one piece of blocking work, so that a host that leaves halfway cannot strand the process.
    blocking(move || -> Result<(), ControlError> {
        disk::thaw()?;
        top_folders::reset_root()?;
        let named = request.user.as_deref().filter(|user| !user.is_empty());
        let context = context_for(settings, named)?;
        let workdir = working_directory(&context);
        paths::make_folder(&workdir, None).context(format_args!("create the WORKDIR {}", workdir.display()))?;
        let running = Running::start(request, &context, workdir);
        tokio::spawn(running.context("start the command")?.follow(sender));
        Ok(())
    })
    .await?;
    Ok(Body::from_stream(futures_util::stream::poll_fn(move |context| {
        events.poll_recv(context).map(|event| Some(serde_json::to_string(&event?).map(|line| line + "\n")))
    })))
}

pub async fn copy(State(sandbox): State<Arc<Sandbox>>, body: Body) -> Result<StatusCode, ControlError> {
    let (settings, mut body) = (sandbox.settings(), Received::new(body));
    blocking(move || {
        let copied = copy_from(&settings, &mut body);
        let drained = body.drain().context("receive the files");
        copied?;
        Ok(drained.map(|()| StatusCode::NO_CONTENT)?)
    })
    .await
}

fn copy_from(settings: &Arc<Settings>, body: &mut Received) -> Result<(), ControlError> {
    let mut line = Vec::new();
    body.take(MAX_COPY_REQUEST_BYTES).read_until(b'\n', &mut line).context("receive the request")?;
    let request: CopyFiles = serde_json::from_slice(&line)?;
    disk::thaw()?;
    let owner = request.owner.as_deref().filter(|owner| !owner.is_empty());
    let owner = match owner {
        Some(owner) => {
            add_implied_user(owner)?;
            Accounts::read()?.owner(owner)?
        }
        None => (0, 0),
    };
    // A Dockerfile may name its USER before it creates the account.
    let workdir = match settings.workdir().filter(|workdir| workdir.starts_with('/')) {
        Some(workdir) => workdir.into(),
        None if request.destination.starts_with('/') => "/".into(),
        None => working_directory(&context_for(settings.clone(), None)?),
    };
    Ok(copy::copy(&request, &workdir, owner, body)?)
}

pub async fn workdir(State(sandbox): State<Arc<Sandbox>>) -> Result<StatusCode, ControlError> {
    let settings = sandbox.settings();
    blocking(move || {
        disk::thaw()?;
        let context = context_for(settings, None)?;
        let workdir = working_directory(&context);
        paths::make_folder(&workdir, Some((context.user.uid, context.user.gid)))
            .context(format_args!("create the WORKDIR {}", workdir.display()))?;
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}

pub async fn account(body: Bytes) -> Result<StatusCode, ControlError> {
    let name: String = serde_json::from_slice(&body)?;
    blocking(move || {
        disk::thaw()?;
        additions::add_named(&name)?;
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}

pub async fn freeze() -> Result<StatusCode, ControlError> {
    blocking(disk::freeze).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Adds the account `user` if `spec` names it, because SDKs use it in their steps without creating it.
fn add_implied_user(spec: &str) -> Result<(), ControlError> {
    if spec.split(':').next() == Some("user") {
        additions::add_user()?;
    }
    Ok(())
}

fn context_for(settings: Arc<Settings>, user: Option<&str>) -> Result<ExecContext, ControlError> {
    add_implied_user(user.unwrap_or(settings.default_user()))?;
    ExecContext::new(settings, user)
}

/// Returns the working directory that an SDK's command gets if it names none.
fn working_directory(ExecContext { settings, user, .. }: &ExecContext) -> PathBuf {
    let home = Path::new(&user.home);
    match settings.workdir() {
        Some(workdir) => home.join(workdir),
        None if home.is_dir() => home.into(),
        None => "/".into(),
    }
}
