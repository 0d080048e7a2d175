//! E2B's envd protocol: processes and files for the SDKs.

mod auth;
mod caller;
pub mod connect;
mod error;
mod files;
mod process;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};

use self::error::ApiError;
use crate::sandbox::Sandbox;

#[derive(Default)]
struct Envd {
    sandbox: Arc<Sandbox>,
    processes: Arc<process::Table>,
    watchers: files::Watchers,
}

type Shared = State<Arc<Envd>>;

pub fn router(sandbox: Arc<Sandbox>) -> Router {
    let envd = Arc::new(Envd { sandbox, ..Envd::default() });
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/envs", get(async |State(envd): Shared| Json(envd.sandbox.settings().variables())))
        .route("/files", get(files::download).post(files::upload))
        .route("/process.Process/{method}", post(process::call))
        .route("/filesystem.Filesystem/{method}", post(files::call))
        .fallback(async || ApiError::NoRoute.into_plain())
        .method_not_allowed_fallback(async || ApiError::WrongMethod.into_plain())
        .layer(middleware::from_fn_with_state(envd.clone(), admit))
        .with_state(envd)
}

/// Any origin may call, because the credential is a header or a signature and never a cookie.
async fn admit(State(envd): Shared, request: Request, next: Next) -> Response {
    const ANY: HeaderValue = HeaderValue::from_static("*");
    let mut response = if request.method() == Method::OPTIONS {
        // A wildcard would not cover `Authorization`.
        let wanted = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned().unwrap_or(ANY);
        let allowed = [
            (header::ACCESS_CONTROL_ALLOW_METHODS, ANY),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, wanted),
            (header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("7200")),
        ];
        (StatusCode::NO_CONTENT, allowed).into_response()
    } else {
        match auth::check(envd.sandbox.settings().access_token.as_deref(), &request) {
            Ok(()) => next.run(request).await,
            Err(error) if request.headers().contains_key("connect-protocol-version") => error.into_unary(),
            Err(error) => error.into_plain(),
        }
    };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, ANY);
    response.headers_mut().insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, ANY);
    response
}
