//! Turns the orchestrator's sandboxes and snapshots into the API's responses.

use std::sync::Arc;

use aenv_api_types::{self as api, DEFAULT_TAG, Time};
use aenv_egress::Headers;
use aenv_orchestrator::{
    CheckpointInfo, Durability, Failure, LineagePosition, OnTimeout, Sandbox, SandboxInfo, Team, template_id,
};
use aenv_proto::guest::{ENVD_VERSION, VolumeMount};

use super::ApiError;

/// The operator has no team name.
pub fn team(team: &Team) -> Option<String> {
    (!team.is_operator()).then(|| team.to_string())
}

/// E2B's SDKs expect a snapshot's id to have a tag.
pub fn snapshot_id(id: &str) -> String {
    format!("{id}{DEFAULT_TAG}")
}

pub fn parent_id(position: &LineagePosition) -> String {
    position.parent.as_deref().map_or_else(|| position.root.clone(), snapshot_id)
}

pub fn state(info: &SandboxInfo) -> api::SandboxState {
    if info.is_paused() { api::SandboxState::Paused } else { api::SandboxState::Running }
}

fn durability(durability: Durability) -> api::Durability {
    match durability {
        Durability::Lost => api::Durability::Lost,
        Durability::Captured => api::Durability::Captured,
        Durability::Store => api::Durability::Store,
        Durability::Disk => api::Durability::Disk,
    }
}

/// The name of the sandbox's template if it was created from one, and otherwise what it was created from.
pub fn alias(info: &SandboxInfo) -> &str {
    if info.template == template_id(&info.position.root) { &info.position.root } else { &info.template }
}

fn identity(info: &SandboxInfo) -> api::SandboxIdentity {
    api::SandboxIdentity {
        sandbox_id: info.id.to_string(),
        template_id: info.template.clone(),
        alias: alias(info).to_owned(),
        client_id: "aenv".to_owned(),
        envd_version: ENVD_VERSION.to_owned(),
        cpu_count: info.size.cpu_count,
        memory_mb: info.size.memory_mib,
    }
}

fn access(info: &SandboxInfo, domain: &str) -> api::SandboxAccess {
    api::SandboxAccess {
        domain: domain.to_owned(),
        envd_access_token: info.access_token.clone(),
        traffic_access_token: info.ingress.needs_token.then(|| info.traffic_token.clone()),
    }
}

/// The response to a create and a connect.
pub fn sandbox(info: &SandboxInfo, domain: &str) -> api::Sandbox {
    api::Sandbox { identity: identity(info), access: access(info, domain), session_id: None, recovered_from: None }
}

pub fn fork_outcomes(children: Vec<aenv_orchestrator::Result<Arc<Sandbox>>>, domain: &str) -> Vec<api::ForkOutcome> {
    let outcomes = children.into_iter().map(|child| match child {
        Ok(child) => api::ForkOutcome::Sandbox(sandbox(&child.info(), domain).into()),
        Err(error) => api::ForkOutcome::Error(ApiError::from(error).body()),
    });
    outcomes.collect()
}

/// A writable mount shows only E2B's fields.
fn volume_mount(VolumeMount { name, path, read_only, .. }: &VolumeMount) -> api::VolumeMount {
    api::VolumeMount { name: name.clone(), path: path.clone(), read_only: read_only.then_some(true) }
}

pub fn listed(info: &SandboxInfo) -> api::ListedSandbox {
    api::ListedSandbox {
        identity: identity(info),
        state: state(info),
        team: team(&info.team),
        started_at: Time(info.started_at),
        end_at: Time(info.ends_at),
        disk_size_mb: info.size.disk_mib,
        metadata: info.metadata.clone(),
        volume_mounts: info.volumes.iter().map(volume_mount).collect(),
        paused_retention_seconds: info.lifecycle.paused_retention.map(|retention| retention.as_secs()),
        expires_at: info.expires_at().map(Time),
        parent_id: parent_id(&info.position),
        node: None,
    }
}

/// Collects the items, unless there are none.
fn if_any<T, C: FromIterator<T>>(items: impl ExactSizeIterator<Item = T>) -> Option<C> {
    (items.len() > 0).then(|| items.collect())
}

fn network(SandboxInfo { policy, ingress, .. }: &SandboxInfo) -> api::Network {
    let rule = |headers: &Headers| api::Rule { transform: Some(api::Transform { headers: Some(headers.clone()) }) };
    api::Network {
        allow_out: if_any(policy.allow.iter().cloned().map(String::from)),
        deny_out: if_any(policy.deny.iter().cloned().map(String::from)),
        dns_servers: if_any(policy.dns_servers.iter().copied()),
        rules: if_any(
            policy.rules.iter().map(|(domain, rules)| (domain.to_string(), rules.iter().map(rule).collect())),
        ),
        allow_internet_access: None,
        allow_public_traffic: Some(!ingress.needs_token),
        expose_localhost_ports: Some(!ingress.hides_loopback),
        mask_request_host: ingress.host_mask.clone().filter(|mask| !mask.is_empty()),
        https_ports: (!ingress.tls_ports.is_empty())
            .then(|| ingress.tls_ports.iter().copied().filter_map(std::num::NonZero::new).collect()),
    }
}

pub fn detail(sandbox: &Sandbox, domain: &str) -> api::SandboxDetail {
    let info = &sandbox.info();
    let is_killed = info.lifecycle.on_timeout == OnTimeout::Kill;
    let with_memory = info.paused_with_memory();
    api::SandboxDetail {
        listed: listed(info),
        access: access(info, domain),
        allow_internet_access: !info.policy.offline,
        network: network(info),
        lifecycle: api::Lifecycle {
            auto_resume: info.lifecycle.auto_resume,
            on_timeout: if is_killed { api::OnTimeout::Kill } else { api::OnTimeout::Pause },
        },
        pause_mode: with_memory.map(|memory| if memory { api::PauseMode::Full } else { api::PauseMode::Filesystem }),
        durability: with_memory.map(|_| durability(sandbox.durability().unwrap_or(Durability::Captured))),
    }
}

pub fn failed(failure: &Failure) -> api::FailedSandbox {
    api::FailedSandbox {
        sandbox_id: failure.id.to_string(),
        template_id: failure.template.clone(),
        state: api::FailedState::Failed,
        team: team(&failure.team),
        metadata: failure.metadata.clone(),
        started_at: Time(failure.started_at),
        failed_at: Time(failure.failed_at),
        cause: failure.cause.clone(),
    }
}

pub fn snapshot(info: &CheckpointInfo) -> api::Snapshot {
    let taken = &info.checkpoint;
    api::Snapshot {
        snapshot_id: snapshot_id(&taken.id),
        names: info.name.as_slice().to_vec(),
        team: team(&taken.team),
        sandbox_id: taken.sandbox.to_string(),
        template_id: taken.position.root.clone(),
        parent_id: parent_id(&taken.position),
        created_at: Time(taken.created_at),
        memory: taken.memory,
        metadata: taken.metadata.clone(),
        added_bytes: taken.position.added_bytes,
        durability: info.durability.map(durability),
    }
}
