//! The control routes with which the host builds a template.

mod cgroup;
mod mounts;
mod run;
pub mod top_folders;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_proto::guest::Run;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::StatusCode;
use tokio::sync::mpsc;

use self::run::Running;
use crate::control::ControlError;
use crate::error::{Context, blocking};
use crate::execution::ExecContext;
use crate::sandbox::{Sandbox, Settings, check_variables};
use crate::{additions, disk, paths};

const QUEUED_EVENTS: usize = 32;

pub async fn run(State(sandbox): State<Arc<Sandbox>>, body: Bytes) -> Result<Body, ControlError> {
    let request: Run = serde_json::from_slice(&body)?;
    check_variables(&request.variables)?;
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
        tokio::spawn(Running::start(request, &context, workdir)?.follow(sender));
        Ok(())
    })
    .await?;
    Ok(Body::from_stream(futures_util::stream::poll_fn(move |context| {
        events.poll_recv(context).map(|event| Some(serde_json::to_string(&event?).map(|line| line + "\n")))
    })))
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
pub fn add_implied_user(spec: &str) -> Result<(), ControlError> {
    if spec.split(':').next() == Some("user") {
        additions::add_user()?;
    }
    Ok(())
}

pub fn context_for(settings: Arc<Settings>, user: Option<&str>) -> Result<ExecContext, ControlError> {
    add_implied_user(user.unwrap_or(settings.default_user()))?;
    ExecContext::new(settings, user)
}

/// Returns the working directory that an SDK's command gets if it names none.
pub fn working_directory(ExecContext { settings, user, .. }: &ExecContext) -> PathBuf {
    let home = Path::new(&user.home);
    match settings.workdir() {
        Some(workdir) => home.join(workdir),
        None if home.is_dir() => home.into(),
        None => "/".into(),
    }
}
