//! Creating and forking sandboxes, and the plain routes about one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_orchestrator::{Lifecycle, NewFork, NewSandbox, OnTimeout, Sandbox, Team};
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Map, Number, Value, json};

use super::extract::{Body, Caller, Named, Timeout, V1_TIMEOUT, V2_TIMEOUT, parse, request_key};
use super::images::{MACHINE_KEYS, Parts};
use super::network::Network;
use super::{Answer, Api, Shared, pausing, views, volumes};
use crate::error::ApiError;

const MAX_FORKS: usize = 256;
const MAX_METADATA_BYTES: usize = 64 << 10;
/// Linux starts no program with a longer variable.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;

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
    network: Option<Network>,
    volume_mounts: Option<Vec<volumes::Mount>>,
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    allow_internet_access: Option<bool>,
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// Its [`Parts`].
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: Option<bool>,
}

pub fn check_metadata<'a>(metadata: impl IntoIterator<Item = (&'a String, &'a String)>) -> Answer<()> {
    if metadata.into_iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA_BYTES {
        return Err(ApiError::bad_request("metadata is larger than the limit of 64 KiB"));
    }
    Ok(())
}

fn check_variables(env: &BTreeMap<String, String>) -> Answer<()> {
    for (name, value) in env {
        let too_long = name.len() + value.len() > MAX_VARIABLE_BYTES;
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') || too_long {
            let rule = "a variable has a name without `=`, holds no NUL and is shorter than 128 KiB";
            return Err(ApiError::bad_request(format!("envVars: cannot set {name:?}: {rule}")));
        }
    }
    Ok(())
}

impl Create {
    fn lifecycle(&self, api: &Api) -> Answer<Lifecycle> {
        let mut lifecycle = Lifecycle::default();
        if self.auto_pause == Some(true) {
            lifecycle.on_timeout = OnTimeout::Pause { memory: self.auto_pause_memory != Some(false) };
        } else if self.auto_pause_memory == Some(false) {
            return Err(ApiError::bad_request("autoPauseMemory goes only with autoPause: true; leave it out"));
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

    fn checked(self, api: &Api, team: Team, default_timeout: Duration) -> Answer<NewSandbox> {
        let mut new = NewSandbox::default();
        new.lifecycle = self.lifecycle(api)?;
        new.timeout = self.timeout.map_or(default_timeout, |timeout| timeout.0);
        (new.metadata, new.env) = (self.metadata.unwrap_or_default(), self.env_vars.unwrap_or_default());
        (new.policy, new.ingress) = self.network.unwrap_or_default().checked()?;
        new.policy.offline |= self.allow_internet_access == Some(false);
        new.volumes = volumes::mounts(api, &team, self.volume_mounts.unwrap_or_default())?;
        new.team = team;
        parse::<Parts>(self.other)?.fill(&mut new, &api.image_metadata_key)?;
        check_metadata(&new.metadata)?;
        check_variables(&new.env)?;
        Ok(new)
    }
}

type Created = Answer<(StatusCode, Json<Value>)>;

async fn create(
    api: &Api,
    team: Team,
    headers: &HeaderMap,
    body: Map<String, Value>,
    default_timeout: Duration,
    open_interpreter: bool,
) -> Created {
    let request_key = request_key(headers, &body)?;
    let mut new = parse::<Create>(body)?.checked(api, team, default_timeout)?;
    new.request_key = request_key;
    new.ingress.open_interpreter = open_interpreter;
    let sandbox = api.node.create(new).await?;
    Ok((StatusCode::CREATED, Json(views::access(&sandbox.info(), &api.domain))))
}

/// Every sandbox has a token. Clients that do not ask for `secure` may be of 1.x, and send none to the interpreter.
pub async fn create_v1(
    State(api): Shared,
    Caller(team): Caller,
    headers: HeaderMap,
    Body(body): Body<Map<String, Value>>,
) -> Created {
    let is_secure = body.get("secure") == Some(&Value::Bool(true));
    create(&api, team, &headers, body, V1_TIMEOUT, !is_secure).await
}

pub async fn create_v2(
    State(api): Shared,
    Caller(team): Caller,
    headers: HeaderMap,
    Body(body): Body<Map<String, Value>>,
) -> Created {
    create(&api, team, &headers, body, V2_TIMEOUT, false).await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fork {
    count: Option<usize>,
    timeout: Option<Timeout>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
}

impl Fork {
    /// What a request to fork the sandbox `parent` asks for. `image_key` is the node's `--image-metadata-key`.
    pub fn read(parent: &str, headers: &HeaderMap, body: Map<String, Value>, image_key: &str) -> Answer<NewFork> {
        let request_key = request_key(headers, ("fork", parent, &body))?;
        let Self { count, timeout, metadata, env_vars } = parse(body)?;
        let mut new = NewFork::new(count.unwrap_or(1), timeout.map_or(V1_TIMEOUT, |timeout| timeout.0));
        if !(1..=MAX_FORKS).contains(&new.count) {
            return Err(ApiError::bad_request(format!("count must be from 1 to {MAX_FORKS}")));
        }
        (new.metadata, new.env) = (metadata.unwrap_or_default(), env_vars.unwrap_or_default());
        new.request_key = request_key;
        if let Some(key) = MACHINE_KEYS.into_iter().chain([image_key]).find(|key| new.metadata.contains_key(*key)) {
            let rule = "a fork has its parent's image, sizes and drives; leave it out";
            return Err(ApiError::bad_request(format!("metadata {key}: {rule}")));
        }
        check_metadata(&new.metadata)?;
        check_variables(&new.env)?;
        Ok(new)
    }
}

pub async fn fork(
    State(api): Shared,
    Named(parent): Named,
    headers: HeaderMap,
    Body(body): Body<Map<String, Value>>,
) -> Answer<(StatusCode, Json<Value>)> {
    let info = parent.info();
    let new = Fork::read(&info.id, &headers, body, &api.image_metadata_key)?;
    check_metadata(info.metadata.iter().chain(&new.metadata).collect::<BTreeMap<_, _>>())?;
    let started = api.node.fork(&parent, new).await?;
    Ok((StatusCode::CREATED, children(started, &api.domain)))
}

pub fn children(started: Vec<aenv_orchestrator::Result<Arc<Sandbox>>>, domain: &str) -> Json<Value> {
    let entries = started.into_iter().map(|child| match child {
        Ok(child) => json!({"sandbox": views::access(&child.info(), domain)}),
        Err(error) => json!({"error": ApiError::from(error).body()}),
    });
    Json(entries.collect())
}

/// Of the sandbox that a create with this body would make.
pub async fn size(State(api): Shared, Caller(team): Caller, Body(body): Body<Create>) -> Answer<Json<Value>> {
    let (cpu_count, memory_mib) = api.node.size_of(&body.checked(&api, team, V2_TIMEOUT)?).await?;
    Ok(Json(json!({"cpuCount": cpu_count, "memoryMB": memory_mib})))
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
