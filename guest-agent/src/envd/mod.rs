//! E2B's envd protocol: processes and files for the SDKs.

mod auth;
mod caller;
pub mod connect;
mod deadline;
mod error;
mod files;
mod process;
pub mod process_log;
mod reports;
mod usage;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};

pub use self::auth::has_token;
use self::error::ApiError;
pub use self::process_log::note;
pub use self::reports::reports;
use crate::cors;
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
        .route("/metrics", get(reports::metrics))
        .route("/files", get(files::download).post(files::upload))
        .route("/process.Process/{method}", post(process::call))
        .route("/filesystem.Filesystem/{method}", post(files::call))
        .fallback(async || ApiError::NoRoute.into_plain())
        .method_not_allowed_fallback(async || ApiError::WrongMethod.into_plain())
        .layer(middleware::from_fn_with_state(envd.clone(), admit))
        .layer(middleware::from_fn(cors::allow_any))
        .with_state(envd)
}

async fn admit(State(envd): Shared, request: Request, next: Next) -> Response {
    match auth::check(envd.sandbox.settings().access_token.as_deref(), &request) {
        Ok(()) => next.run(request).await,
        Err(error) if request.headers().contains_key("connect-protocol-version") => error.into_unary(),
        Err(error) => error.into_plain(),
    }
}
