//! A sandbox's control port.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use aenv_proto::guest::{Identity, ImageSettings, PROTOCOL_HEADER, Protocol, Trust};
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};

use crate::accounts::AccountError;
use crate::connections::Connection;
use crate::error::{OsError, blocking};
use crate::interpreter::{Interpreter, InterpreterError};
use crate::sandbox::{InvalidVariable, Sandbox, check_variables};
use crate::systemd::{Boot, Systemd};
use crate::volumes::Volumes;
use crate::warm_up::{self, WarmUpError};
use crate::{disk, envd, hang_up, steps, system, trim, trust, workload};

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("the body is not what this route takes; the node and the agent may be of different versions: {0}")]
    Body(#[from] serde_json::Error),
    #[error(transparent)]
    Variable(#[from] InvalidVariable),
    #[error(transparent)]
    Account(#[from] AccountError),
    #[error(transparent)]
    Os(OsError),
    #[error("{0}; the disk is full, so ask for a larger disk (diskSizeMB)")]
    DiskFull(OsError),
    #[error(transparent)]
    WarmUp(#[from] WarmUpError),
    #[error(transparent)]
    Interpreter(#[from] InterpreterError),
}

impl From<OsError> for ControlError {
    fn from(error: OsError) -> Self {
        if error.source.kind() == ErrorKind::StorageFull { Self::DiskFull(error) } else { Self::Os(error) }
    }
}

impl IntoResponse for ControlError {
    fn into_response(self) -> Response {
        let status = match &self {
            Self::Body(_) | Self::Variable(_) | Self::Account(_) => StatusCode::BAD_REQUEST,
            Self::Os(error) if matches!(error.source.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) => {
                StatusCode::BAD_REQUEST
            }
            Self::DiskFull(_) => StatusCode::INSUFFICIENT_STORAGE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, self.to_string()).into_response()
    }
}

pub fn router(sandbox: Arc<Sandbox>, interpreter: Arc<Interpreter>, systemd: Arc<Systemd>) -> Router {
    let mounted = Arc::new(Volumes::default());
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/prepare", post(prepare).with_state((sandbox.clone(), interpreter, systemd.clone())))
        .route("/image", post(image).with_state((sandbox.clone(), systemd)))
        .route("/identity", post(identity))
        .route("/resume", post(resume))
        .route("/clock", post(clock))
        .route("/catch-up", post(catch_up))
        .route("/hang-up", post(hang_up).with_state(mounted.clone()))
        .route("/trust", post(trust))
        .route("/volumes", post(volumes).with_state(mounted.clone()))
        .route("/sync", post(sync_with_volumes).with_state(mounted))
        .route("/trim", post(trim))
        .route("/exercise", post(exercise))
        .route("/programs", get(programs))
        .route("/rehearse", post(rehearse))
        .route("/run", post(steps::run))
        .route("/account", post(steps::account))
        .route("/freeze", post(steps::freeze))
        .with_state(sandbox)
        .merge(envd::reports())
        .layer(middleware::map_response(async |answer: Response| ([(PROTOCOL_HEADER, Protocol::CURRENT.0)], answer)))
}

async fn prepare(
    State((sandbox, interpreter, systemd)): State<(Arc<Sandbox>, Arc<Interpreter>, Arc<Systemd>)>,
    body: Bytes,
) -> Result<StatusCode, ControlError> {
    let image = parse_image(&body)?;
    let (with_interpreter, mounts) = (image.interpreter, image.mounts.clone());
    blocking(disk::thaw).await?;
    blocking(steps::top_folders::reset_root).await?;
    // An image whose /etc cannot take the account still runs commands as its own users.
    if let Err(error) = blocking(crate::additions::add_user).await {
        eprintln!("aenv-guest-agent: {error}");
    }
    take_image(&sandbox, image, Some(systemd)).await?;
    let settings = sandbox.settings();
    blocking(move || steps::top_folders::give_drives_to(settings.default_user(), &mounts)).await?;
    warm_up::envd(sandbox.settings()).await?;
    if with_interpreter {
        interpreter.warm_up().await?;
    }
    trim::note_baseline()?;
    Ok(sync().await)
}

async fn image(
    State((sandbox, systemd)): State<(Arc<Sandbox>, Arc<Systemd>)>,
    body: Bytes,
) -> Result<StatusCode, ControlError> {
    // A guest from a standby snapshot gets this call for a build's step. As under Docker, a step runs without an init.
    let systemd = (!system::boots_to_standby()).then_some(systemd);
    take_image(&sandbox, parse_image(&body)?, systemd).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn take_image(sandbox: &Sandbox, image: ImageSettings, systemd: Option<Arc<Systemd>>) -> Result<(), OsError> {
    let (mounts, variables) = (image.mounts.clone(), image.env.clone());
    blocking(move || {
        let boot = systemd.map_or(Ok(None), |systemd| systemd.prepare(&variables))?;
        disk::mount_drives(&mounts)?;
        boot.map_or(Ok(()), Boot::run)
    })
    .await?;
    sandbox.set_image(image);
    Ok(())
}

async fn exercise(State(sandbox): State<Arc<Sandbox>>) -> Result<StatusCode, ControlError> {
    blocking(disk::thaw).await?;
    warm_up::exercise(&sandbox.settings()).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn programs() -> Result<Json<usize>, ControlError> {
    Ok(Json(workload::count_programs()?))
}

async fn rehearse(State(sandbox): State<Arc<Sandbox>>) -> Result<StatusCode, ControlError> {
    warm_up::rehearse(&sandbox.settings()).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn parse_image(body: &[u8]) -> Result<ImageSettings, ControlError> {
    let image: ImageSettings = serde_json::from_slice(body)?;
    check_variables(&image.env)?;
    Ok(image)
}

/// Every sandbox's start waits for this, so it touches no disk and never leaves the runtime's thread.
async fn identity(
    State(sandbox): State<Arc<Sandbox>>,
    Extension(connection): Extension<Connection>,
    body: Bytes,
) -> Result<StatusCode, ControlError> {
    let identity: Identity = serde_json::from_slice(&body)?;
    check_variables(&identity.env)?;
    system::set_clock(identity.clock)?;
    system::reseed(identity.entropy)?;
    system::set_hostname(&identity.hostname)?;
    sandbox.set_identity(identity);
    connection.end_older();
    Ok(StatusCode::NO_CONTENT)
}

async fn resume(Extension(connection): Extension<Connection>, body: Bytes) -> Result<StatusCode, ControlError> {
    system::set_clock(serde_json::from_slice(&body)?)?;
    connection.end_older();
    Ok(StatusCode::NO_CONTENT)
}

async fn clock(body: Bytes) -> Result<StatusCode, ControlError> {
    system::set_clock(serde_json::from_slice(&body)?)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn catch_up(body: Bytes) -> Result<StatusCode, ControlError> {
    system::advance_clock(serde_json::from_slice(&body)?)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn hang_up(State(volumes): State<Arc<Volumes>>) -> Result<Json<bool>, ControlError> {
    hang_up::outside_connections()?;
    let has_volumes = volumes.may_have_any();
    if has_volumes {
        hang_up::volume_connections()?;
    }
    Ok(Json(has_volumes))
}

async fn trust(State(sandbox): State<Arc<Sandbox>>, body: Bytes) -> Result<StatusCode, ControlError> {
    let Trust { certificate } = serde_json::from_slice(&body)?;
    sandbox.set_trust(blocking(move || trust::install(Path::new("/"), &certificate)).await?);
    Ok(StatusCode::NO_CONTENT)
}

async fn volumes(State(volumes): State<Arc<Volumes>>, body: Bytes) -> Result<StatusCode, ControlError> {
    let wanted = serde_json::from_slice(&body)?;
    blocking(move || volumes.set(wanted)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn trim() -> Result<StatusCode, ControlError> {
    blocking(trim::page_cache).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn sync_with_volumes(State(volumes): State<Arc<Volumes>>) -> StatusCode {
    if volumes.may_have_any() {
        blocking(move || volumes.flush_buffered()).await;
    }
    sync().await
}

async fn sync() -> StatusCode {
    blocking(rustix::fs::sync).await;
    StatusCode::NO_CONTENT
}
