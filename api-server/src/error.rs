//! Errors in the one form that E2B's SDKs understand: `{code, message}`.

use aenv_oci::ErrorKind;
use aenv_orchestrator::Error;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    is_unfit: bool,
}

/// Marks the answer of a node whose VMM or CPU cannot restore a snapshot.
#[derive(Clone, Copy)]
pub struct Unfit;

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), is_unfit: false }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn body(&self) -> Value {
        json!({"code": self.status.as_u16(), "message": self.message})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        if let Error::Volumes(error) = error {
            return error.into();
        }
        let status = status_of(&error);
        if matches!(status, StatusCode::INTERNAL_SERVER_ERROR | StatusCode::INSUFFICIENT_STORAGE) {
            tracing::error!("{}", error.for_log());
        }
        Self { is_unfit: matches!(error.root(), Error::Unfit(_)), ..Self::new(status, error.to_string()) }
    }
}

impl From<aenv_cluster::Error> for ApiError {
    fn from(error: aenv_cluster::Error) -> Self {
        // SDKs retry a 503, which is safe only if nothing was sent.
        let is_unsent = matches!(error, aenv_cluster::Error::Unreachable(..));
        Self::new(
            if is_unsent { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::GATEWAY_TIMEOUT },
            error.to_string(),
        )
    }
}

fn status_of(error: &Error) -> StatusCode {
    match error.root() {
        Error::Image(error) => match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Io => StatusCode::INTERNAL_SERVER_ERROR,
            // Not 401, which SDKs would blame on the API key.
            _ => StatusCode::BAD_REQUEST,
        },
        Error::Store(error) if error.is_transient() => StatusCode::SERVICE_UNAVAILABLE,
        Error::UnknownBuild(_)
        | Error::UnknownTag { .. }
        | Error::UnknownTemplate { .. }
        | Error::UnknownSandbox { .. }
        | Error::UnknownSecret(_)
        | Error::UnknownSnapshot(_) => StatusCode::NOT_FOUND,
        Error::OtherShape { .. }
        | Error::SnapshotOfOtherShape
        | Error::Invalid { .. }
        | Error::DiskTooSmall(_)
        | Error::Policy(_)
        | Error::UnknownPlaceholder(_)
        | Error::NoFiles(_)
        | Error::CommandFailed { .. }
        | Error::VolumeDeleted(_)
        | Error::Refused { step: "/layer" | "/prepare" | "/volumes", .. } => StatusCode::BAD_REQUEST,
        Error::Paused(_)
        | Error::Running(_)
        | Error::DiskNotSynced(_)
        | Error::NameTaken(_)
        | Error::SecretExists(_)
        | Error::KeyReused(_)
        | Error::BuiltIn(_)
        | Error::BuildStarted(_)
        | Error::NotLost(_)
        | Error::VolumeElsewhere(_)
        | Error::Unfit(_) => StatusCode::CONFLICT,
        Error::Agent { .. } | Error::Refused { .. } => StatusCode::BAD_GATEWAY,
        Error::WithConsole { cause, .. } if matches!(**cause, Error::Agent { .. }) => StatusCode::BAD_GATEWAY,
        Error::TooSlow(_) => StatusCode::GATEWAY_TIMEOUT,
        Error::WithConsole { cause, .. } if matches!(**cause, Error::TooSlow(_)) => StatusCode::GATEWAY_TIMEOUT,
        Error::Lost | Error::Unrecoverable(_) | Error::OptedOut(_) => StatusCode::GONE,
        Error::OverQuota { .. } | Error::NeedsLogin => StatusCode::FORBIDDEN,
        Error::Full(_) | Error::TeamFull { .. } | Error::ShortOfMemory { .. } => StatusCode::TOO_MANY_REQUESTS,
        // SDKs retry this one. That is safe, as a call that reports one of these has changed nothing.
        Error::TemplateBuilding { .. }
        | Error::DaemonAway(_)
        | Error::Busy(_)
        | Error::Draining
        | Error::Unresponsive(_)
        | Error::Unclaimed(_)
        | Error::Unleased
        | Error::StoreSilent(_) => StatusCode::SERVICE_UNAVAILABLE,
        Error::DiskFull(_) => StatusCode::INSUFFICIENT_STORAGE,
        Error::NotOnDisk { cause, .. } if matches!(**cause, Error::DiskFull(_)) => StatusCode::INSUFFICIENT_STORAGE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, self.is_unfit.then_some(Extension(Unfit)), Json(self.body())).into_response()
    }
}
