//! Creating a sandbox, and the routes about one.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_orchestrator::{NewSandbox, Sandbox};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::Value;

use super::extract::{Body, Named, Timeout};
use super::{Answer, Api, Shared, views};
use crate::error::ApiError;

const V1_TIMEOUT: Duration = Duration::from_secs(15);
const V2_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_METADATA_BYTES: usize = 64 << 10;
/// Linux starts no program with a longer variable.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;

/// Fields that ask for something this node cannot do. Ignoring one would give a sandbox other than the one asked for.
const UNSUPPORTED: [&str; 7] =
    ["autoPause", "autoResume", "pausedRetentionSeconds", "network", "volumeMounts", "mcp", "iam"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<Timeout>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    #[serde(flatten)]
    other: BTreeMap<String, Value>,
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
    fn checked(self, default_timeout: Duration) -> Answer<NewSandbox> {
        if let Some(field) = UNSUPPORTED.into_iter().find(|field| self.other.get(*field).is_some_and(is_wanted)) {
            return Err(ApiError::bad_request(format!("{field} is not supported by this node; leave it out")));
        }
        let mut new = NewSandbox::default();
        new.template = self.template.strip_suffix(":default").unwrap_or(&self.template).to_owned();
        new.timeout = self.timeout.map_or(default_timeout, |timeout| timeout.0);
        (new.metadata, new.env) = (self.metadata.unwrap_or_default(), self.env_vars.unwrap_or_default());
        (new.cpu_count, new.memory_mib) = (self.cpu_count, self.memory_mb);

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
    create(&api, request.checked(V1_TIMEOUT)?).await
}

pub async fn create_v2(State(api): Shared, Body(request): Body<Create>) -> Answer<(StatusCode, Json<Value>)> {
    create(&api, request.checked(V2_TIMEOUT)?).await
}

#[derive(Deserialize)]
pub struct Required {
    timeout: Timeout,
}

#[derive(Deserialize)]
pub struct Optional {
    timeout: Option<Timeout>,
}

async fn connect(api: &Api, sandbox: &Sandbox, timeout: Duration) -> Answer<Json<Value>> {
    sandbox.extend(timeout).await?;
    Ok(Json(views::access(&sandbox.info(), &api.domain)))
}

pub async fn connect_v1(State(api): Shared, Named(sandbox): Named, Body(body): Body<Required>) -> Answer<Json<Value>> {
    connect(&api, &sandbox, body.timeout.0).await
}

pub async fn connect_v2(State(api): Shared, Named(sandbox): Named, Body(body): Body<Optional>) -> Answer<Json<Value>> {
    connect(&api, &sandbox, body.timeout.map_or(V2_TIMEOUT, |timeout| timeout.0)).await
}

pub async fn set_timeout(Named(sandbox): Named, Body(body): Body<Required>) -> Answer<StatusCode> {
    sandbox.set_timeout(body.timeout.0).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn detail(State(api): Shared, Named(sandbox): Named) -> Json<Value> {
    Json(views::detail(&sandbox.info(), &api.domain))
}

pub async fn kill(Named(sandbox): Named) -> Answer<StatusCode> {
    sandbox.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}
