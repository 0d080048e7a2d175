//! Creating and forking sandboxes, and the plain routes about one.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_orchestrator::{Lifecycle, NewSandbox, OnTimeout};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Number, Value, json};

use super::extract::{Body, Named, Timeout, V1_TIMEOUT, V2_TIMEOUT, parse};
use super::images::Parts;
use super::{Answer, Api, Shared, pausing, views};
use crate::error::ApiError;

const MAX_FORKS: usize = 256;
const MAX_METADATA_BYTES: usize = 64 << 10;
/// Linux starts no program with a longer variable.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;

/// Fields that ask for something this node cannot do. Ignoring one would give a sandbox other than the one asked for.
const UNSUPPORTED: [&str; 4] = ["network", "volumeMounts", "mcp", "iam"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Create {
    timeout: Option<Timeout>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<Number>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: Option<bool>,
}

/// SDKs spell "not wanted" as null, false, or an empty or switched-off object.
fn is_wanted(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.iter().any(|(name, value)| match name.as_str() {
            // These are on by default, so here it is `false` that asks for something.
            "allowPublicTraffic" | "exposeLocalhostPorts" => *value == false,
            _ => is_wanted(value),
        }),
        _ => true,
    }
}

impl Create {
    fn lifecycle(&self, api: &Api) -> Answer<Lifecycle> {
        let mut lifecycle = Lifecycle::default();
        if self.auto_pause == Some(true) {
            lifecycle.on_timeout = OnTimeout::Pause { memory: self.auto_pause_memory != Some(false) };
        }
        lifecycle.auto_resume = self.auto_resume.as_ref().is_some_and(|resume| resume.enabled == Some(true));
        lifecycle.paused_retention = pausing::retention(api, self.paused_retention_seconds.as_ref())?;
        if lifecycle.auto_resume && lifecycle.on_timeout == (OnTimeout::Pause { memory: false }) {
            return Err(ApiError::bad_request(
                "autoResume needs the memory that autoPauseMemory: false drops; leave one out",
            ));
        }
        Ok(lifecycle)
    }

    fn checked(self, api: &Api, default_timeout: Duration) -> Answer<NewSandbox> {
        if let Some(field) = UNSUPPORTED.into_iter().find(|field| self.other.get(*field).is_some_and(is_wanted)) {
            return Err(ApiError::bad_request(format!("{field} is not supported by this node; leave it out")));
        }
        let mut new = NewSandbox::default();
        new.lifecycle = self.lifecycle(api)?;
        new.timeout = self.timeout.map_or(default_timeout, |timeout| timeout.0);
        (new.metadata, new.env) = (self.metadata.unwrap_or_default(), self.env_vars.unwrap_or_default());
        parse::<Parts>(self.other)?.fill(&mut new, &api.image_metadata_key)?;

        if new.metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA_BYTES {
            return Err(ApiError::bad_request("metadata is larger than the limit of 64 KiB"));
        }
        for (name, value) in &new.env {
            let too_long = name.len() + value.len() > MAX_VARIABLE_BYTES;
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') || too_long {
                let rule = "a variable has a name without `=`, holds no NUL and is shorter than 128 KiB";
                return Err(ApiError::bad_request(format!("envVars: cannot set {name:?}: {rule}")));
            }
        }
        Ok(new)
    }
}

async fn create(api: &Api, new: NewSandbox) -> Answer<(StatusCode, Json<Value>)> {
    let sandbox = api.node.create(new).await?;
    Ok((StatusCode::CREATED, Json(views::access(&sandbox.info(), &api.domain))))
}

/// `secure` makes no difference: every sandbox has a token, and clients of this route send the one they are given.
pub async fn create_v1(State(api): Shared, Body(request): Body<Create>) -> Answer<(StatusCode, Json<Value>)> {
    create(&api, request.checked(&api, V1_TIMEOUT)?).await
}

pub async fn create_v2(State(api): Shared, Body(request): Body<Create>) -> Answer<(StatusCode, Json<Value>)> {
    create(&api, request.checked(&api, V2_TIMEOUT)?).await
}

#[derive(Deserialize)]
pub struct Fork {
    count: Option<usize>,
    timeout: Option<Timeout>,
}

pub async fn fork(
    State(api): Shared,
    Named(parent): Named,
    Body(body): Body<Fork>,
) -> Answer<(StatusCode, Json<Value>)> {
    let count = body.count.unwrap_or(1);
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(ApiError::bad_request(format!("count must be from 1 to {MAX_FORKS}")));
    }
    let children = api.node.fork(&parent, count, body.timeout.map_or(V1_TIMEOUT, |timeout| timeout.0)).await?;
    let entries = children.into_iter().map(|child| match child {
        Ok(child) => json!({"sandbox": views::access(&child.info(), &api.domain)}),
        Err(error) => json!({"error": ApiError::from(error).body()}),
    });
    Ok((StatusCode::CREATED, Json(entries.collect())))
}

#[derive(Deserialize)]
pub struct NewTimeout {
    timeout: Timeout,
}

pub async fn set_timeout(Named(sandbox): Named, Body(body): Body<NewTimeout>) -> Answer<StatusCode> {
    sandbox.set_timeout(body.timeout.0).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Refresh {
    duration: Option<Timeout>,
}

pub async fn refresh(Named(sandbox): Named, Body(body): Body<Refresh>) -> Answer<StatusCode> {
    sandbox.extend_timeout(body.duration.map_or(V1_TIMEOUT, |duration| duration.0)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn detail(State(api): Shared, Named(sandbox): Named) -> Json<Value> {
    Json(views::detail(&sandbox, &api.domain))
}

pub async fn kill(Named(sandbox): Named) -> Answer<StatusCode> {
    sandbox.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}
