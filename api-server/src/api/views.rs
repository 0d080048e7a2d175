//! Sandboxes and snapshots as the API shows them. The Python SDK fails on any field that it expects and does not find.

use aenv_orchestrator::{
    CheckpointInfo, Durability, Failure, LineagePosition, OnTimeout, Sandbox, SandboxInfo, Team, template_id,
};
use aenv_proto::guest::ENVD_VERSION;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::extract::DEFAULT_TAG;

pub fn with(mut base: Value, more: Value) -> Value {
    if let (Some(base), Value::Object(more)) = (base.as_object_mut(), more) {
        base.extend(more);
    }
    base
}

/// Older Python versions parse no more than microseconds.
pub fn time(time: Timestamp) -> String {
    format!("{time:.6}")
}

/// The operator is none.
pub fn team(team: &Team) -> Option<&Team> {
    Some(team).filter(|team| !team.is_operator())
}

pub fn step_id(id: &str) -> String {
    format!("{id}{DEFAULT_TAG}")
}

pub fn parent_id(place: &LineagePosition) -> String {
    place.parent.as_deref().map_or_else(|| place.root.clone(), step_id)
}

pub fn state(info: &SandboxInfo) -> &'static str {
    if info.is_paused() { "paused" } else { "running" }
}

fn durability(durability: Durability) -> &'static str {
    match durability {
        Durability::Lost => "lost",
        Durability::Captured => "captured",
        Durability::Store => "store",
        _ => "disk",
    }
}

/// The name of its template, where it has that template's id.
pub fn alias(info: &SandboxInfo) -> &str {
    if info.template == template_id(&info.position.root) { &info.position.root } else { &info.template }
}

fn identity(info: &SandboxInfo) -> Value {
    json!({
        "sandboxID": info.id,
        "templateID": info.template,
        "alias": alias(info),
        "clientID": "aenv",
        "envdVersion": ENVD_VERSION,
        "cpuCount": info.size.cpu_count,
        "memoryMB": info.size.memory_mib,
    })
}

/// The answer to create and connect.
pub fn access(info: &SandboxInfo, domain: &str) -> Value {
    let traffic_token = info.ingress.needs_token.then_some(&info.traffic_token);
    with(
        identity(info),
        json!({"domain": domain, "envdAccessToken": info.access_token, "trafficAccessToken": traffic_token}),
    )
}

pub fn listed(info: &SandboxInfo) -> Value {
    let state = json!({
        "state": state(info),
        "team": team(&info.team),
        "startedAt": time(info.started_at),
        "endAt": time(info.ends_at),
        "diskSizeMB": info.size.disk_mib,
        "metadata": info.metadata,
        "volumeMounts": Value::from_iter(info.volumes.iter().map(super::volumes::mount_view)),
        "pausedRetentionSeconds": info.lifecycle.paused_retention.map(|retention| retention.as_secs()),
        "expiresAt": info.expires_at().map(time),
        "parentID": parent_id(&info.position),
    });
    with(identity(info), state)
}

pub fn detail(sandbox: &Sandbox, domain: &str) -> Value {
    let info = &sandbox.info();
    let on_timeout = if info.lifecycle.on_timeout == OnTimeout::Kill { "kill" } else { "pause" };
    let lifecycle = json!({"autoResume": info.lifecycle.auto_resume, "onTimeout": on_timeout});
    let paused = info.paused_with_memory().map(|memory| {
        let durability = durability(sandbox.durability().unwrap_or(Durability::Captured));
        json!({"pauseMode": if memory { "full" } else { "filesystem" }, "durability": durability})
    });
    let parts = [access(info, domain), super::network::view(info), json!({"lifecycle": lifecycle})];
    parts.into_iter().chain(paused).fold(listed(info), with)
}

pub fn failed(failure: &Failure) -> Value {
    json!({
        "sandboxID": failure.id,
        "templateID": failure.template,
        "state": "failed",
        "team": team(&failure.team),
        "metadata": failure.metadata,
        "startedAt": time(failure.started_at),
        "failedAt": time(failure.failed_at),
        "cause": failure.cause,
    })
}

pub fn snapshot(info: &CheckpointInfo) -> Value {
    let step = &info.checkpoint;
    json!({
        "snapshotID": step_id(&step.id),
        "names": info.name.as_slice(),
        "team": team(&step.team),
        "sandboxID": step.sandbox,
        "templateID": step.position.root,
        "parentID": parent_id(&step.position),
        "createdAt": time(step.created_at),
        "memory": step.memory,
        "metadata": step.metadata,
        "addedBytes": step.position.added_bytes,
        "durability": info.durability.map(durability),
    })
}
