//! A sandbox's control port.

use std::sync::Arc;

use aenv_proto::guest::{Identity, Prepare};
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};

use crate::connections::Connection;
use crate::error::{OsError, blocking};
use crate::interpreter::{Interpreter, InterpreterError};
use crate::machine;
use crate::sandbox::{InvalidVariable, Sandbox, check_variables};
use crate::warm_up::{self, WarmUpError};

#[derive(Debug, thiserror::Error)]
enum ControlError {
    #[error("the body is not what this route takes; the node and the agent may be of different versions: {0}")]
    Body(#[from] serde_json::Error),
    #[error(transparent)]
    Variable(#[from] InvalidVariable),
    #[error(transparent)]
    Os(#[from] OsError),
    #[error(transparent)]
    WarmUp(#[from] WarmUpError),
    #[error(transparent)]
    Interpreter(#[from] InterpreterError),
}

impl IntoResponse for ControlError {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Body(_) | Self::Variable(_) => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, self.to_string()).into_response()
    }
}

pub fn router(sandbox: Arc<Sandbox>, interpreter: Arc<Interpreter>) -> Router {
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/prepare", post(prepare).with_state((sandbox.clone(), interpreter)))
        .route("/image", post(image))
        .route("/identity", post(identity))
        .route("/resume", post(resume))
        .route("/clock", post(clock))
        .route("/catch-up", post(catch_up))
        .route("/sync", post(sync))
        .with_state(sandbox)
}

async fn prepare(
    State((sandbox, interpreter)): State<(Arc<Sandbox>, Arc<Interpreter>)>,
    body: Bytes,
) -> Result<StatusCode, ControlError> {
    let image = parse_image(&body)?;
    let with_interpreter = image.interpreter;
    sandbox.set_image(image);
    warm_up::envd(sandbox.settings()).await?;
    if with_interpreter {
        interpreter.warm_up().await?;
    }
    Ok(sync().await)
}

async fn image(State(sandbox): State<Arc<Sandbox>>, body: Bytes) -> Result<StatusCode, ControlError> {
    sandbox.set_image(parse_image(&body)?);
    Ok(StatusCode::NO_CONTENT)
}

fn parse_image(body: &[u8]) -> Result<Prepare, ControlError> {
    let image: Prepare = serde_json::from_slice(body)?;
    check_variables(&image.env)?;
    Ok(image)
}

/// Every sandbox's start waits for this, so it touches no disk and leaves the runtime's thread for nothing.
async fn identity(
    State(sandbox): State<Arc<Sandbox>>,
    Extension(connection): Extension<Connection>,
    body: Bytes,
) -> Result<StatusCode, ControlError> {
    let identity: Identity = serde_json::from_slice(&body)?;
    check_variables(&identity.env)?;
    machine::set_clock(identity.clock)?;
    machine::reseed(identity.entropy)?;
    machine::set_hostname(&identity.hostname)?;
    sandbox.set_identity(identity.access_token, identity.env);
    connection.end_older();
    Ok(StatusCode::NO_CONTENT)
}

async fn resume(Extension(connection): Extension<Connection>, body: Bytes) -> Result<StatusCode, ControlError> {
    machine::set_clock(serde_json::from_slice(&body)?)?;
    connection.end_older();
    Ok(StatusCode::NO_CONTENT)
}

async fn clock(body: Bytes) -> Result<StatusCode, ControlError> {
    machine::set_clock(serde_json::from_slice(&body)?)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn catch_up(body: Bytes) -> Result<StatusCode, ControlError> {
    machine::advance_clock(serde_json::from_slice(&body)?)?;
    Ok(StatusCode::NO_CONTENT)
}

async fn sync() -> StatusCode {
    blocking(rustix::fs::sync).await;
    StatusCode::NO_CONTENT
}
