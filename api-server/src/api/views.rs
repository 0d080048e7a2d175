//! A sandbox as E2B's API shows it. The Python SDK fails on any field that it expects and does not find.

use aenv_orchestrator::SandboxInfo;
use aenv_proto::guest::ENVD_VERSION;
use serde_json::{Value, json};

fn with(mut base: Value, more: Value) -> Value {
    if let (Some(base), Value::Object(more)) = (base.as_object_mut(), more) {
        base.extend(more);
    }
    base
}

fn identity(info: &SandboxInfo) -> Value {
    json!({
        "sandboxID": info.id,
        "templateID": info.template,
        "alias": info.template,
        "clientID": "aenv",
        "envdVersion": ENVD_VERSION,
        "cpuCount": info.shape.cpu_count,
        "memoryMB": info.shape.memory_mib,
    })
}

/// The answer to create and connect.
pub fn access(info: &SandboxInfo, domain: &str) -> Value {
    with(identity(info), json!({"domain": domain, "envdAccessToken": info.access_token}))
}

pub fn listed(info: &SandboxInfo) -> Value {
    // Older Python versions parse no more than microseconds.
    let time = |time: jiff::Timestamp| format!("{time:.6}");
    let state = json!({
        "state": "running",
        "startedAt": time(info.started_at),
        "endAt": time(info.ends_at),
        "diskSizeMB": info.shape.disk_mib,
        "metadata": info.metadata,
        "pausedRetentionSeconds": null,
        "expiresAt": null,
    });
    with(identity(info), state)
}

pub fn detail(info: &SandboxInfo, domain: &str) -> Value {
    let policy = json!({"allowInternetAccess": false, "lifecycle": {"autoResume": false, "onTimeout": "kill"}});
    with(with(listed(info), access(info, domain)), policy)
}
