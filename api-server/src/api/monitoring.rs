//! What monitors ask: readiness, metrics and the load.

use aenv_orchestrator::{Error, SandboxLoad, TemplateState};
use axum::Json;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::extract::{Caller, Operator};
use super::{Answer, Shared, views};
use crate::error::ApiError;
use crate::{key, telemetry};

/// It needs no key, so it names nothing.
pub async fn ready(State(api): Shared) -> Answer<StatusCode> {
    let not_ready = |cause: &str| Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause));
    let has = |state: fn(&TemplateState) -> bool| api.node.templates().values().any(state);
    match api.node.check_daemon().await {
        Err(_) => not_ready("uvm-ublk-daemon does not answer"),
        _ if api.node.is_draining() => Err(Error::Draining.into()),
        _ if has(|state| matches!(state, TemplateState::Failed { .. })) => {
            not_ready("a default template has failed; `aenv doctor` says why")
        }
        _ if has(|state| matches!(state, TemplateState::Building { .. })) => {
            not_ready("the default templates are being built")
        }
        Ok(()) => Ok(StatusCode::NO_CONTENT),
    }
}

/// Every scraper can send a bearer token, and not every one a header of another name.
pub fn take_bearer_as_key(request: &mut Request) {
    let token =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    if request.uri().path() == "/metrics"
        && let Some(token) = token.and_then(|token| HeaderValue::from_bytes(token).ok())
    {
        request.headers_mut().entry(key::HEADER).or_insert(token);
    }
}

pub async fn metrics(State(api): Shared, _: Operator) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, telemetry::CONTENT_TYPE)], api.meters.scrape(&api.node).await)
}

pub async fn load(State(api): Shared, Caller(team): Caller) -> Answer<Json<Value>> {
    let load = api.node.load(&team).await?;
    let view = |SandboxLoad { info, cpu_time, private_bytes, is_held, .. }: &SandboxLoad| {
        json!({
            "sandboxID": info.id,
            "alias": views::alias(info),
            "memoryMB": info.size.memory_mib,
            "cpuSeconds": cpu_time.as_secs_f64(),
            "privateBytes": private_bytes,
            "held": is_held,
        })
    };
    Ok(Json(json!({
        "cpuCount": load.cpu_count,
        "memoryMB": load.memory_mib,
        "paused": load.paused,
        "running": Value::from_iter(load.running.iter().map(view)),
    })))
}
