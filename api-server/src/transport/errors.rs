//! Sends an error over HTTP.

use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};

use crate::control::error::{ApiError, Unfit};

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, self.headers(), self.is_unfit.then_some(Extension(Unfit)), Json(self.body())).into_response()
    }
}
