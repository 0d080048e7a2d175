//! Pausing a sandbox, and the routes that resume one.

use std::time::Duration;

use aenv_orchestrator::{OnTimeout, Pause, Resume, Sandbox};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Number, Value, json};

use super::extract::{Body, Id, Named, Timeout, V2_TIMEOUT, WaitFor, unsupported};
use super::{Answer, Api, Shared, views};
use crate::error::ApiError;

const MAX_RETENTION_SECONDS: u32 = 100 * 365 * 86_400;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PauseRequest {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
    wait_for: Option<WaitFor>,
}

pub async fn pause(Named(sandbox): Named, Body(body): Body<PauseRequest>) -> Answer<StatusCode> {
    let mut pause = Pause::default();
    pause.memory = body.memory != Some(false);
    pause.require_healthy_guest = body.require_healthy_guest == Some(true);
    pause.wait_for_disk = body.wait_for == Some(WaitFor::Disk);
    pause.wait_for_store = body.wait_for == Some(WaitFor::Store);
    sandbox.pause(pause).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn reclaim(Named(sandbox): Named) -> Answer<StatusCode> {
    sandbox.reclaim().await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResumeRequest {
    timeout: Option<Timeout>,
    memory: Option<bool>,
    auto_pause: Option<bool>,
    session: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

impl ResumeRequest {
    fn checked(&self, sandbox: &Sandbox) -> Answer<Resume> {
        sandbox.info().size.require(self.cpu_count, self.memory_mb)?;
        let mut resume = Resume::new(self.timeout.map_or(V2_TIMEOUT, |timeout| timeout.0));
        resume.memory = self.memory != Some(false);
        resume.on_timeout =
            self.auto_pause.map(|pause| if pause { OnTimeout::Pause { memory: true } } else { OnTimeout::Kill });
        Ok(resume)
    }
}

type Access = Answer<(StatusCode, Json<Value>)>;

async fn connect(api: &Api, sandbox: &Sandbox, request: &ResumeRequest) -> Access {
    let resume = request.checked(sandbox)?;
    let (session, resumed) = match request.session {
        Some(true) if resume.on_timeout.is_some() => return Err(unsupported("autoPause with a session")),
        Some(true) => sandbox.open_session(resume).await?,
        _ => (None, sandbox.ensure_running(resume).await?),
    };
    let mut answer = views::access(&sandbox.info(), &api.domain);
    if let Some(session) = session {
        answer["sessionID"] = json!(session);
    }
    Ok((if resumed { StatusCode::CREATED } else { StatusCode::OK }, Json(answer)))
}

pub async fn connect_v1(State(api): Shared, Named(sandbox): Named, Body(body): Body<ResumeRequest>) -> Access {
    body.timeout.ok_or_else(|| ApiError::bad_request("invalid request: missing field `timeout`"))?;
    connect(&api, &sandbox, &body).await
}

pub async fn connect_v2(State(api): Shared, Named(sandbox): Named, Body(body): Body<ResumeRequest>) -> Access {
    connect(&api, &sandbox, &body).await
}

pub async fn resume(State(api): Shared, Named(sandbox): Named, Body(body): Body<ResumeRequest>) -> Access {
    if body.session == Some(true) {
        return Err(ApiError::bad_request("session goes only with connect; call that instead"));
    }
    let mut resume = body.checked(&sandbox)?;
    resume.may_shorten = body.timeout.is_some();
    sandbox.resume(resume).await?;
    Ok((StatusCode::CREATED, Json(views::access(&sandbox.info(), &api.domain))))
}

#[derive(Deserialize)]
pub struct Renewal {
    timeout: Timeout,
}

pub async fn renew_session(
    Named(sandbox): Named,
    Id((_, session)): Id<(String, String)>,
    Body(body): Body<Renewal>,
) -> Answer<StatusCode> {
    sandbox.renew_session(session, body.timeout.0).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn close_session(Named(sandbox): Named, Id((_, session)): Id<(String, String)>) -> Answer<StatusCode> {
    sandbox.close_session(session).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub fn retention(api: &Api, seconds: Option<&Number>) -> Answer<Option<Duration>> {
    let Some(seconds) = seconds else { return Ok(None) };
    let (min, max) = (api.min_paused_retention, MAX_RETENTION_SECONDS);
    match seconds.as_f64() {
        Some(seconds) if seconds.fract() == 0.0 && (min.into()..=max.into()).contains(&seconds) => {
            Ok(Some(Duration::from_secs_f64(seconds)))
        }
        _ => Err(ApiError::bad_request(format!(
            "pausedRetentionSeconds must be null or a whole number from {min} to {max}"
        ))),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RetentionRequest {
    /// Null asks for something, so a body without it is refused.
    #[serde(deserialize_with = "Option::deserialize")]
    paused_retention_seconds: Option<Number>,
}

pub async fn set_retention(
    State(api): Shared,
    Named(sandbox): Named,
    Body(body): Body<RetentionRequest>,
) -> Answer<StatusCode> {
    sandbox.set_paused_retention(retention(&api, body.paused_retention_seconds.as_ref())?).await?;
    Ok(StatusCode::NO_CONTENT)
}
