//! The HTTP API's answers as messages.

use aenv_proto::public::{Durability, Failure, Outcome, Sandbox, Snapshot, State, Timestamp, outcome};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Answer;

/// Views differ in which fields they have, and protobuf shows a missing one as its default.
pub fn field<T: DeserializeOwned + Default>(view: &Value, name: &str) -> T {
    T::deserialize(&view[name]).unwrap_or_default()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn time(time: jiff::Timestamp) -> Timestamp {
    Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

pub fn sandbox(view: &Value) -> Sandbox {
    let state = match view["state"].as_str() {
        Some("running") => State::Running,
        Some("paused") => State::Paused,
        _ => State::Unspecified,
    };
    Sandbox {
        sandbox_id: field(view, "sandboxID"),
        template_id: field(view, "templateID"),
        alias: field(view, "alias"),
        state: state.into(),
        cpu_count: field(view, "cpuCount"),
        memory_mb: field(view, "memoryMB"),
        disk_size_mb: field(view, "diskSizeMB"),
        metadata: field(view, "metadata"),
        started_at: field::<Option<_>>(view, "startedAt").map(time),
        end_at: field::<Option<_>>(view, "endAt").map(time),
        parent_id: field(view, "parentID"),
        domain: field(view, "domain"),
        envd_access_token: field(view, "envdAccessToken"),
    }
}

pub fn snapshot(view: &Value) -> Snapshot {
    let durability = match view["durability"].as_str() {
        Some("captured") => Durability::Captured,
        Some("disk") => Durability::Disk,
        Some("store") => Durability::Store,
        Some("lost") => Durability::Lost,
        _ => Durability::Unspecified,
    };
    Snapshot {
        snapshot_id: field(view, "snapshotID"),
        names: field(view, "names"),
        sandbox_id: field(view, "sandboxID"),
        template_id: field(view, "templateID"),
        parent_id: field(view, "parentID"),
        created_at: field::<Option<_>>(view, "createdAt").map(time),
        disk_only: view["memory"] == false,
        added_bytes: field(view, "addedBytes"),
        durability: durability.into(),
        metadata: field(view, "metadata"),
    }
}

pub fn outcome(index: u32, result: Answer<Sandbox>) -> Outcome {
    let result = match result {
        Ok(sandbox) => outcome::Result::Sandbox(sandbox),
        Err(status) => outcome::Result::Error(Failure { code: status.code().into(), message: status.message().into() }),
    };
    Outcome { index, result: Some(result) }
}
