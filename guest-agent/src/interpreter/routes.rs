//! The interpreter's HTTP routes. Errors are plain text.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router, middleware};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::context::{Context, Start};
use super::jupyter::Cell;
use super::{Interpreter, InterpreterError, language, lines};
use crate::sandbox::{Variables, check_variables};
use crate::{cors, envd, fields};

const MAX_REQUEST_BYTES: usize = 8 << 20;

type Shared = State<Arc<Interpreter>>;

pub fn router(interpreter: Arc<Interpreter>) -> Router {
    Router::new()
        .route("/health", get("OK"))
        .route("/execute", post(execute))
        .route("/contexts", get(list).post(create))
        .route("/contexts/{id}", delete(remove))
        .route("/contexts/{id}/restart", post(restart))
        .layer(middleware::from_fn(cors::allow_any))
        .with_state(interpreter)
}

impl IntoResponse for InterpreterError {
    fn into_response(self) -> Response {
        let status = match self {
            Self::BadToken => StatusCode::UNAUTHORIZED,
            Self::NoContext(_) => StatusCode::NOT_FOUND,
            Self::TooManyContexts | Self::QueueFull => StatusCode::TOO_MANY_REQUESTS,
            Self::Start(_) | Self::WarmUp(_) | Self::Os(_) => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        (status, self.to_string()).into_response()
    }
}

#[derive(Deserialize)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<Variables>,
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
    /// Makes a bash context start as a command of this user does. An empty name means the default user.
    user: Option<String>,
}

async fn parse<T: DeserializeOwned>(body: Body) -> Result<T, InterpreterError> {
    let bytes = axum::body::to_bytes(body, MAX_REQUEST_BYTES).await.map_err(|error| {
        InterpreterError::Malformed(format!("{error}; a request may take {} MiB", MAX_REQUEST_BYTES >> 20))
    })?;
    let text: &[u8] = if bytes.is_empty() { b"{}" } else { &bytes };
    fields::parse(text).map_err(|error| InterpreterError::Malformed(error.to_string()))
}

fn describe(context: &Context) -> Value {
    json!({"id": context.id, "language": context.language.name, "cwd": context.origin.cwd})
}

async fn execute(State(interpreter): Shared, headers: HeaderMap, body: Body) -> Result<Response, InterpreterError> {
    let settings = interpreter.sandbox.settings();
    let token = settings.access_token.as_deref().filter(|_| !settings.open_interpreter);
    if token.is_some_and(|token| !envd::has_token(&headers, token)) {
        return Err(InterpreterError::BadToken);
    }
    let request: Execute = parse(body).await?;
    let variables = request.env_vars.unwrap_or_default();
    check_variables(&variables)?;
    let context = match (request.context_id, request.language) {
        (Some(_), Some(_)) => return Err(InterpreterError::ContextAndLanguage),
        (Some(id), None) => interpreter.find(&id)?,
        (None, name) => {
            let name = language::canonical(name.as_deref());
            // This is its own task, so that the kernel keeps starting for the retry of a client that gave up.
            let found = tokio::spawn(async move { interpreter.default_context(&name, Start::Now).await }).await;
            found.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?
        }
    };
    let source = context.execute(Cell { code: request.code, variables, counted: true })?;
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], lines::body(source)).into_response())
}

async fn create(State(interpreter): Shared, body: Body) -> Result<Json<Value>, InterpreterError> {
    let request: NewContext = parse(body).await?;
    let (name, cwd) = (language::canonical(request.language.as_deref()), request.cwd.filter(|cwd| !cwd.is_empty()));
    Ok(Json(describe(&interpreter.create(&name, cwd, request.user, Start::Now).await?)))
}

async fn list(State(interpreter): Shared) -> Json<Value> {
    Json(interpreter.list().iter().map(describe).collect())
}

async fn restart(State(interpreter): Shared, Path(id): Path<String>) -> Result<(), InterpreterError> {
    interpreter.find(&id)?.restart().await
}

async fn remove(State(interpreter): Shared, Path(id): Path<String>) -> Result<(), InterpreterError> {
    interpreter.remove(&id).await
}
