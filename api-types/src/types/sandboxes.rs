//! Creating, describing and listing sandboxes.

use std::str::FromStr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Number;

use super::common::{MAX_CPUS, MAX_SIZE_MB, MIN_DISK_MB, MIN_MEMORY_MB, display_as_json};
use super::{
    CommaSeparated, Drive, Durability, MAX_PAGE_SIZE, MetadataFilter, Network, RecoveredFrom, Registry, Seconds,
    Strings, Time, VolumeMount,
};

/// It needs templateID or image.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct NewSandbox {
    /// An id, a name, name:tag, a snapshot or docker://IMAGE.
    #[serde(rename = "templateID")]
    pub template_id: Option<String>,
    /// An OCI reference. It wins over templateID.
    pub image: Option<String>,
    pub image_registry: Option<Registry>,
    /// Whether the image's ENTRYPOINT runs, and its HEALTHCHECK is waited for.
    #[schemars(extend("default" = true))]
    pub entrypoint: Option<bool>,
    /// Runs the entry point or start command with this create's envVars and network policy, for a snapshot that only
    /// creates with the same ones share.
    pub rerun_entrypoint: Option<bool>,
    #[schemars(range(min = 1, max = MAX_CPUS))]
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    #[schemars(range(min = MIN_MEMORY_MB, max = MAX_SIZE_MB))]
    pub memory_mb: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    #[schemars(range(min = MIN_DISK_MB, max = MAX_SIZE_MB))]
    pub disk_size_mb: Option<u32>,
    pub drives: Option<Vec<Drive>>,
    pub timeout: Option<Seconds>,
    pub metadata: Option<Strings>,
    pub env_vars: Option<Strings>,
    pub auto_pause: Option<bool>,
    #[schemars(extend("default" = true))]
    pub auto_pause_memory: Option<bool>,
    pub auto_resume: Option<AutoResume>,
    /// Seconds from a pause until the sandbox is deleted. Null is never.
    #[schemars(with = "Option<i64>")]
    pub paused_retention_seconds: Option<Number>,
    pub network: Option<Network>,
    #[schemars(length(max = 16))]
    pub volume_mounts: Option<Vec<VolumeMount>>,
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    pub allow_internet_access: Option<bool>,
    /// Every sandbox has an access token. POST /sandboxes without this lets the interpreter run code without it.
    pub secure: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct AutoResume {
    pub enabled: Option<bool>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NewTimeout {
    pub timeout: Seconds,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct RefreshOptions {
    #[schemars(extend("default" = 15))]
    pub duration: Option<Seconds>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SandboxState {
    Running,
    Paused,
}

impl FromStr for SandboxState {
    type Err = String;

    fn from_str(state: &str) -> Result<Self, String> {
        match state {
            "running" => Ok(Self::Running),
            "paused" => Ok(Self::Paused),
            _ => Err(format!("the state {state:?} is neither running nor paused")),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    Asc,
    Desc,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxFilter {
    /// key=value pairs joined by &, each side percent-encoded twice. All must match.
    pub metadata: Option<MetadataFilter>,
    /// running, paused or both, joined by a comma.
    pub state: Option<CommaSeparated<SandboxState>>,
    pub template: Option<String>,
    pub started_after: Option<Timestamp>,
    #[schemars(extend("default" = "desc"))]
    pub order: Option<Order>,
}

// This repeats the fields of `SandboxFilter`, because a flattened struct would hide unknown parameters from `strict`.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxQuery {
    /// key=value pairs joined by &, each side percent-encoded twice. All must match.
    pub metadata: Option<MetadataFilter>,
    /// running, paused or both, joined by a comma.
    pub state: Option<CommaSeparated<SandboxState>>,
    pub template: Option<String>,
    pub started_after: Option<Timestamp>,
    #[schemars(extend("default" = "desc"))]
    pub order: Option<Order>,
    #[schemars(range(min = 1, max = MAX_PAGE_SIZE), extend("default" = MAX_PAGE_SIZE))]
    pub limit: Option<usize>,
    /// From X-Next-Token.
    #[serde(rename = "nextToken")]
    pub next_token: Option<String>,
}

impl SandboxQuery {
    /// The query without its paging.
    pub fn filter(&self) -> SandboxFilter {
        let Self { metadata, state, template, started_after, order, limit: _, next_token: _ } = self.clone();
        SandboxFilter { metadata, state, template, started_after, order }
    }
}

// The fields that every description of a sandbox has.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxIdentity {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub alias: String,
    #[serde(rename = "clientID")]
    pub client_id: String,
    pub envd_version: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
}

// What a client needs to reach a sandbox.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxAccess {
    /// Its ports are served as `<port>-<sandboxID>.<domain>`.
    pub domain: String,
    /// For X-Access-Token on port 49983.
    pub envd_access_token: String,
    /// For E2B-Traffic-Access-Token. Null unless allowPublicTraffic is false.
    pub traffic_access_token: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    #[serde(flatten)]
    pub identity: SandboxIdentity,
    #[serde(flatten)]
    pub access: SandboxAccess,
    /// From a connect that has opened a session.
    #[serde(rename = "sessionID", skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    /// From a recovery.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovered_from: Option<RecoveredFrom>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ListedSandbox {
    #[serde(flatten)]
    pub identity: SandboxIdentity,
    pub state: SandboxState,
    /// Null for the operator.
    pub team: Option<String>,
    pub started_at: Time,
    pub end_at: Time,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    pub metadata: Strings,
    #[schemars(length(max = 16))]
    pub volume_mounts: Vec<VolumeMount>,
    /// Seconds from a pause until the sandbox is deleted. Null is never.
    pub paused_retention_seconds: Option<u64>,
    pub expires_at: Option<Time>,
    #[serde(rename = "parentID")]
    pub parent_id: String,
    /// The node that has the sandbox. A gateway tells it to the operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxDetail {
    #[serde(flatten)]
    pub listed: ListedSandbox,
    #[serde(flatten)]
    pub access: SandboxAccess,
    pub allow_internet_access: bool,
    pub network: Network,
    pub lifecycle: Lifecycle,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<PauseMode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durability: Option<Durability>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    pub auto_resume: bool,
    pub on_timeout: OnTimeout,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    Kill,
    Pause,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PauseMode {
    Full,
    Filesystem,
}

display_as_json!(SandboxState, OnTimeout, PauseMode);
