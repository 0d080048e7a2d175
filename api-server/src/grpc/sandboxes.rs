//! The calls that create, describe, pause, resume and end sandboxes.

use std::future::ready;
use std::sync::Arc;

use aenv_api_types as api;
use aenv_proto::public as pb;
use aenv_proto::public::create_request::Source;
use futures_util::{StreamExt, stream};
use tonic::Status;

use super::client::Client;
use super::fields::{self, given, given_list, missing, required, seconds, sorted, time, unsorted};
use super::{Answer, MessageStream, from_task, network};

const MAX_BATCH: usize = 1024;
const CREATES_AT_ONCE: usize = 32;

pub fn id(sandbox_id: String) -> Answer<String> {
    required("sandbox_id", sandbox_id)
}

pub fn timeout(timeout_seconds: Option<u32>) -> Answer<Option<api::Seconds>> {
    seconds("timeout_seconds", timeout_seconds)
}

fn required_timeout(timeout_seconds: Option<u32>) -> Answer<api::Seconds> {
    timeout(timeout_seconds)?.ok_or_else(|| missing("timeout_seconds"))
}

fn new_sandbox(request: pb::CreateRequest) -> Answer<api::NewSandbox> {
    let pb::CreateRequest {
        source,
        image_registry,
        cpu_count,
        memory_mb,
        disk_size_mb,
        metadata,
        env,
        timeout_seconds,
        auto_pause,
        auto_resume,
        allow_internet_access,
        allow_out,
        deny_out,
        dns_servers,
        header_rules,
        ingress,
        drives,
        volume_mounts,
        auto_pause_disk_only,
        paused_retention_seconds,
        entrypoint,
        rerun_entrypoint,
    } = request;
    let (template_id, image) = match source {
        Some(Source::Template(template)) => (Some(template), None),
        Some(Source::Image(image)) => (None, Some(image)),
        None => return Err(missing("template or image")),
    };
    let egress = pb::EgressPolicy { allow_internet_access: None, allow_out, deny_out, dns_servers, header_rules };
    let mount = |pb::VolumeMount { name, path, read_only }| api::VolumeMount { name, path, read_only: Some(read_only) };
    Ok(api::NewSandbox {
        template_id,
        image,
        image_registry: fields::registry(image_registry)?,
        entrypoint,
        rerun_entrypoint: Some(rerun_entrypoint),
        cpu_count,
        memory_mb,
        disk_size_mb,
        drives: fields::drives(drives)?,
        timeout: timeout(timeout_seconds)?,
        metadata: Some(sorted(metadata)),
        env_vars: Some(sorted(env)),
        auto_pause: Some(auto_pause),
        auto_pause_memory: auto_pause_disk_only.then_some(false),
        auto_resume: Some(api::AutoResume { enabled: Some(auto_resume) }),
        paused_retention_seconds: paused_retention_seconds.map(Into::into),
        network: Some(network::request(egress, ingress.unwrap_or_default())?),
        volume_mounts: given_list(volume_mounts.into_iter().map(mount).collect()),
        allow_internet_access,
        // Only E2B's first API reads this.
        secure: None,
    })
}

fn resume_options(timeout_seconds: Option<u32>, options: Option<pb::ResumeOptions>) -> Answer<api::ResumeOptions> {
    let pb::ResumeOptions { disk_only, auto_pause, cpu_count, memory_mb } = options.unwrap_or_default();
    let (timeout, memory) = (timeout(timeout_seconds)?, Some(!disk_only));
    Ok(api::ResumeOptions { timeout, memory, auto_pause, session: None, cpu_count, memory_mb })
}

fn with_identity(identity: api::SandboxIdentity, rest: pb::Sandbox) -> pb::Sandbox {
    // The two that are left out are constants for E2B's SDKs.
    let api::SandboxIdentity { sandbox_id, template_id, alias, cpu_count, memory_mb, client_id: _, envd_version: _ } =
        identity;
    pb::Sandbox { sandbox_id, template_id, alias, cpu_count, memory_mb, ..rest }
}

fn with_access(access: api::SandboxAccess, rest: pb::Sandbox) -> pb::Sandbox {
    let api::SandboxAccess { domain, envd_access_token, traffic_access_token } = access;
    pb::Sandbox { domain, envd_access_token, traffic_access_token: traffic_access_token.unwrap_or_default(), ..rest }
}

fn listed(sandbox: api::ListedSandbox) -> pb::Sandbox {
    let api::ListedSandbox {
        identity,
        state,
        team,
        started_at,
        end_at,
        disk_size_mb,
        metadata,
        volume_mounts,
        paused_retention_seconds,
        expires_at,
        parent_id,
        node,
    } = sandbox;
    let mount =
        |api::VolumeMount { name, path, read_only }| pb::VolumeMount { name, path, read_only: read_only == Some(true) };
    let message = pb::Sandbox {
        state: fields::state(state),
        team: team.unwrap_or_default(),
        started_at: Some(time(started_at)),
        end_at: Some(time(end_at)),
        disk_size_mb,
        metadata: unsorted(metadata),
        volume_mounts: volume_mounts.into_iter().map(mount).collect(),
        paused_retention_seconds,
        expires_at: expires_at.map(time),
        parent_id,
        node: node.unwrap_or_default(),
        // `with_identity` sets these.
        sandbox_id: String::new(),
        template_id: String::new(),
        alias: String::new(),
        cpu_count: 0,
        memory_mb: 0,
        // A listing has none of these.
        domain: String::new(),
        envd_access_token: String::new(),
        traffic_access_token: String::new(),
        lifecycle: None,
        egress: None,
        ingress: None,
        pause: None,
    };
    with_identity(identity, message)
}

fn detailed(sandbox: api::SandboxDetail) -> pb::Sandbox {
    let api::SandboxDetail {
        listed: summary,
        access,
        allow_internet_access,
        network,
        lifecycle,
        pause_mode,
        durability,
    } = sandbox;
    let api::Lifecycle { auto_resume, on_timeout } = lifecycle;
    let (egress, ingress) =
        network::messages(api::Network { allow_internet_access: Some(allow_internet_access), ..network });
    let pause = pause_mode.map(|mode| pb::PauseInfo {
        disk_only: mode == api::PauseMode::Filesystem,
        durability: fields::durability(durability),
    });
    let lifecycle = Some(pb::Lifecycle { auto_pause: on_timeout == api::OnTimeout::Pause, auto_resume });
    with_access(
        access,
        pb::Sandbox { lifecycle, egress: Some(egress), ingress: Some(ingress), pause, ..listed(summary) },
    )
}

/// Completes the short answer to a start. The start has succeeded even if the sandbox has ended since.
pub async fn started(client: &Client, sandbox: api::Sandbox) -> pb::Sandbox {
    // Connect and Recover have the other two in their own responses.
    let api::Sandbox { identity, access, session_id: _, recovered_from: _ } = sandbox;
    match client.call(api::GetSandbox { id: identity.sandbox_id.clone() }).await {
        Ok(detail) => detailed(detail),
        Err(_) => with_access(access, with_identity(identity, pb::Sandbox::default())),
    }
}

pub fn outcome(index: u32, result: Answer<pb::Sandbox>) -> pb::Outcome {
    let result = match result {
        Ok(sandbox) => pb::outcome::Result::Sandbox(sandbox),
        Err(status) => {
            pb::outcome::Result::Error(pb::Failure { code: status.code().into(), message: status.message().into() })
        }
    };
    pb::Outcome { index, result: Some(result) }
}

pub async fn create(client: Client, request: pb::CreateRequest) -> Answer<pb::Sandbox> {
    let sandbox = client.call(api::CreateSandbox { body: new_sandbox(request)? }).await?;
    Ok(started(&client, sandbox).await)
}

pub async fn batch_create(client: Client, batch: pb::BatchCreateRequest) -> Answer<MessageStream<pb::Outcome>> {
    let pb::BatchCreateRequest { requests, copies } = batch;
    let (requests, copies) = (Arc::new(requests), copies.unwrap_or(1) as usize);
    let total = requests.len().saturating_mul(copies);
    if !(1..=MAX_BATCH).contains(&total) {
        return Err(Status::invalid_argument(format!("requests times copies must be from 1 to {MAX_BATCH}")));
    }
    // The channel has room for every result, so that a slow reader holds up no create.
    Ok(from_task(total, async move |results| {
        let make = |number: usize| {
            let index = number / copies;
            let (client, requests, results) =
                (client.for_batch_member(index, number % copies), requests.clone(), results.clone());
            async move {
                if !results.is_closed() {
                    let _ = results.try_send(outcome(index as u32, create(client, requests[index].clone()).await));
                }
            }
        };
        stream::iter(0..total).map(make).buffer_unordered(CREATES_AT_ONCE).for_each(ready).await;
        Ok(())
    }))
}

pub async fn get_size(client: Client, request: pb::CreateRequest) -> Answer<pb::SandboxSize> {
    let api::SandboxSize { cpu_count, memory_mb } = client.call(api::GetSize { body: new_sandbox(request)? }).await?;
    Ok(pb::SandboxSize { cpu_count, memory_mb })
}

pub async fn get(client: Client, pb::SandboxRequest { sandbox_id }: pb::SandboxRequest) -> Answer<pb::Sandbox> {
    client.call(api::GetSandbox { id: id(sandbox_id)? }).await.map(detailed)
}

pub async fn list(client: Client, request: pb::ListRequest) -> Answer<pb::ListResponse> {
    let pb::ListRequest { metadata, state, template, started_after, oldest_first, page_size, page_token } = request;
    let state = match fields::named("state", state)? {
        pb::State::Unspecified => None,
        pb::State::Running => Some(api::SandboxState::Running),
        pb::State::Paused => Some(api::SandboxState::Paused),
    };
    let query = api::SandboxQuery {
        metadata: fields::metadata_filter(metadata),
        state: state.map(|state| api::CommaSeparated(vec![state])),
        template: given(template),
        started_after: fields::read_time("started_after", started_after)?,
        order: Some(if oldest_first { api::Order::Asc } else { api::Order::Desc }),
        limit: fields::limit(page_size),
        next_token: given(page_token),
    };
    let (sandboxes, next_page_token) = fields::page(client.call(api::ListSandboxes { query }).await?, listed);
    Ok(pb::ListResponse { sandboxes, next_page_token })
}

pub async fn kill(client: Client, pb::SandboxRequest { sandbox_id }: pb::SandboxRequest) -> Answer<()> {
    client.call(api::KillSandbox { id: id(sandbox_id)? }).await
}

pub async fn set_timeout(client: Client, request: pb::SetTimeoutRequest) -> Answer<()> {
    let pb::SetTimeoutRequest { sandbox_id, timeout_seconds } = request;
    let body = api::NewTimeout { timeout: required_timeout(timeout_seconds)? };
    client.call(api::SetTimeout { id: id(sandbox_id)?, body }).await
}

pub async fn extend_timeout(client: Client, request: pb::SetTimeoutRequest) -> Answer<()> {
    let pb::SetTimeoutRequest { sandbox_id, timeout_seconds } = request;
    let body = api::RefreshOptions { duration: Some(required_timeout(timeout_seconds)?) };
    client.call(api::RefreshSandbox { id: id(sandbox_id)?, body }).await
}

pub async fn pause(client: Client, request: pb::PauseRequest) -> Answer<()> {
    let pb::PauseRequest { sandbox_id, disk_only, wait_for, require_healthy_guest } = request;
    let body = api::PauseOptions {
        memory: Some(!disk_only),
        require_healthy_guest: Some(require_healthy_guest),
        wait_for: Some(fields::wait_for(wait_for)?),
    };
    client.call(api::PauseSandbox { id: id(sandbox_id)?, body }).await
}

pub async fn resume(client: Client, request: pb::ResumeRequest) -> Answer<pb::Sandbox> {
    let pb::ResumeRequest { sandbox_id, timeout_seconds, options } = request;
    let body = resume_options(timeout_seconds, options)?;
    let sandbox = client.call(api::ResumeSandbox { id: id(sandbox_id)?, body }).await?;
    Ok(started(&client, sandbox).await)
}

pub async fn connect(client: Client, request: pb::ConnectRequest) -> Answer<pb::ConnectResponse> {
    let pb::ConnectRequest { sandbox_id, timeout_seconds, options, session } = request;
    let body = api::ResumeOptions { session: Some(session), ..resume_options(timeout_seconds, options)? };
    let api::Connected { mut sandbox, resumed } =
        client.call(api::ConnectSandbox { id: id(sandbox_id)?, body }).await?;
    let session_id = sandbox.session_id.take().unwrap_or_default();
    Ok(pb::ConnectResponse { sandbox: Some(started(&client, sandbox).await), resumed, session_id })
}

pub async fn renew_session(client: Client, request: pb::RenewSessionRequest) -> Answer<()> {
    let pb::RenewSessionRequest { sandbox_id, session_id, timeout_seconds } = request;
    let body = api::NewTimeout { timeout: required_timeout(timeout_seconds)? };
    client.call(api::RenewSession { id: id(sandbox_id)?, session: required("session_id", session_id)?, body }).await
}

pub async fn close_session(client: Client, request: pb::CloseSessionRequest) -> Answer<()> {
    let pb::CloseSessionRequest { sandbox_id, session_id } = request;
    client.call(api::CloseSession { id: id(sandbox_id)?, session: required("session_id", session_id)? }).await
}

pub async fn set_paused_retention(client: Client, request: pb::SetPausedRetentionRequest) -> Answer<()> {
    let pb::SetPausedRetentionRequest { sandbox_id, paused_retention_seconds } = request;
    let body = api::NewRetention { paused_retention_seconds: paused_retention_seconds.map(Into::into) };
    client.call(api::SetPausedRetention { id: id(sandbox_id)?, body }).await
}

pub async fn set_egress_policy(client: Client, request: pb::SetEgressPolicyRequest) -> Answer<()> {
    let pb::SetEgressPolicyRequest { sandbox_id, policy } = request;
    let body = network::request(policy.ok_or_else(|| missing("policy"))?, pb::Ingress::default())?;
    client.call(api::SetNetwork { id: id(sandbox_id)?, body }).await
}

pub async fn reclaim(client: Client, pb::SandboxRequest { sandbox_id }: pb::SandboxRequest) -> Answer<()> {
    client.call(api::Reclaim { id: id(sandbox_id)? }).await
}
