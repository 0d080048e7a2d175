//! Errors in the one form that E2B's SDKs understand: `{code, message}`.

use aenv_orchestrator::Error;
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::UnknownTemplate { .. } | Error::UnknownSandbox { .. } => StatusCode::NOT_FOUND,
            Error::OtherShape { .. } => StatusCode::BAD_REQUEST,
            Error::Full(_) => StatusCode::TOO_MANY_REQUESTS,
            // SDKs retry this one. That is safe, as a create that reports an error has left no sandbox.
            Error::TemplateBuilding { .. } | Error::DaemonAway(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => {
                tracing::error!("{error}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        Self::new(status, error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"code": self.status.as_u16(), "message": self.message}))).into_response()
    }
}
