//! Snapshots, forks, rollbacks, recoveries and their lineage.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::display_as_json;
use super::{
    Durability, ErrorBody, MAX_PAGE_SIZE, MetadataFilter, Sandbox, SandboxState, Seconds, Strings, Time, WaitFor,
};

pub const MAX_FORKS: usize = 256;

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ForkOptions {
    #[schemars(range(min = 1, max = MAX_FORKS), extend("default" = 1))]
    pub count: Option<usize>,
    pub timeout: Option<Seconds>,
    /// Added to the parent's.
    pub metadata: Option<Strings>,
    /// Added to the parent's.
    pub env_vars: Option<Strings>,
}

/// One child of a fork, or the reason why it did not start.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForkOutcome {
    Sandbox(Box<Sandbox>),
    Error(ErrorBody),
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NewSnapshot {
    pub name: Option<String>,
    #[schemars(extend("default" = true))]
    pub memory: Option<bool>,
    pub metadata: Option<Strings>,
    pub wait_for: Option<WaitFor>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RollbackOptions {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    pub timeout: Option<Seconds>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct RecoverOptions {
    pub timeout: Option<Seconds>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RecoveredFrom {
    /// Null if the sandbox came back from its last pause.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: Option<String>,
    pub taken_at: Time,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotQuery {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: Option<String>,
    pub name: Option<String>,
    /// key=value pairs joined by &, each side percent-encoded twice. All must match.
    pub metadata: Option<MetadataFilter>,
    #[schemars(range(min = 1, max = MAX_PAGE_SIZE), extend("default" = MAX_PAGE_SIZE))]
    pub limit: Option<usize>,
    /// From X-Next-Token.
    #[serde(rename = "nextToken")]
    pub next_token: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    pub names: Vec<String>,
    /// Null for the operator.
    pub team: Option<String>,
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "parentID")]
    pub parent_id: String,
    pub created_at: Time,
    pub memory: bool,
    pub metadata: Strings,
    pub added_bytes: u64,
    pub durability: Option<Durability>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct LineageQuery {
    /// Keeps this entry, its ancestors and its descendants.
    pub id: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LineageKind {
    Template,
    Snapshot,
    Fork,
    Sandbox,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LineageEntry {
    pub id: String,
    pub kind: LineageKind,
    #[serde(rename = "parentID")]
    pub parent_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub added_bytes: Option<u64>,
    #[serde(rename = "sandboxID", skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub names: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<SandboxState>,
}

impl LineageEntry {
    /// An entry without a parent or any optional field, as a template has it.
    pub fn new(id: String, kind: LineageKind) -> Self {
        Self {
            id,
            kind,
            parent_id: None,
            created_at: None,
            added_bytes: None,
            sandbox_id: None,
            names: None,
            memory: None,
            deleted: None,
            state: None,
        }
    }
}

display_as_json!(LineageKind);
