//! Nodes and their store.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::display_as_json;
use super::{Seconds, Strings, Time};

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct NodeChoice {
    /// At a gateway, the name or id of one of its nodes. A node refuses it.
    pub node: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub version: String,
    pub domain: String,
    /// Null for the operator.
    pub team: Option<String>,
    /// Why a changed file of keys is not in use.
    pub keys_problem: Option<String>,
    pub draining: bool,
    pub vmm: String,
    pub vmm_version: String,
    pub vmm_reason: String,
    pub emulated: bool,
    pub disks: String,
    pub disks_reason: String,
    pub templates: Vec<DefaultTemplate>,
    pub pool: PoolStatus,
    pub memory: MemoryStatus,
    pub store: StoreStatus,
    pub cache: CacheStatus,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DefaultTemplateState {
    Ready,
    Building,
    Error,
}

/// A template that comes from the node's images folder.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct DefaultTemplate {
    pub name: String,
    pub status: DefaultTemplateState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct PoolStatus {
    pub size: usize,
    pub sandboxes: usize,
    /// VMs that are prepared, but hold no guest yet.
    #[serde(rename = "shells")]
    pub prepared_vms: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MemoryRoom {
    Plenty,
    Short,
    Out,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MemoryStatus {
    pub room: MemoryRoom,
    #[serde(rename = "availableMB")]
    pub available_mb: u64,
    #[serde(rename = "promisedMB")]
    pub promised_mb: u64,
    pub held_sandboxes: usize,
    /// Since the server started.
    pub reclaims: u64,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoreStatus {
    pub location: String,
    pub pending_records: usize,
    pub requests: u64,
    pub fetched_bytes: u64,
    pub uploaded_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CacheStatus {
    pub limit_bytes: u64,
    pub used_bytes: u64,
    pub hits: u64,
    pub misses: u64,
    pub wait_seconds: u64,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeLoad {
    pub cpu_count: usize,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
    pub paused: usize,
    pub running: Vec<SandboxLoad>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxLoad {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    pub alias: String,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// It starts again after a resume, a rollback or a move.
    pub cpu_seconds: f64,
    pub private_bytes: u64,
    pub held: bool,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxSize {
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Ready,
    Starting,
    Draining,
    Unleased,
    Quiet,
    Unreachable,
    Dead,
}

/// A node as a gateway sees it.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterNode {
    pub name: String,
    pub id: String,
    pub address: Option<String>,
    pub state: NodeState,
    /// Nodes with the same fingerprint can restore each other's snapshots. A dead node has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<String>,
    /// When a dead node last renewed its lease.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_seen: Option<Time>,
    pub running: u64,
    pub paused: u64,
    pub max_sandboxes: u32,
    #[serde(rename = "spareMB")]
    pub spare_mb: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DrainUntil {
    Disk,
    Store,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(deny_unknown_fields)]
pub struct DrainOptions {
    #[schemars(extend("default" = "store"))]
    pub wait_for: Option<DrainUntil>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Drained {
    /// Those that run on other nodes now.
    pub moved: Vec<String>,
    pub paused: Vec<String>,
    /// In a cluster, why each of these has not moved. They are paused until a node has room.
    pub waiting: Strings,
    /// The cause for each id.
    pub failed: Strings,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(deny_unknown_fields)]
pub struct CheckOptions {
    pub read_store: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CheckReport {
    pub local_blobs: usize,
    pub store_records: usize,
    pub store_blobs: usize,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProblemArea {
    Catalog,
    Layers,
    Store,
    Node,
}

#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub area: ProblemArea,
    /// At a gateway, the node that has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub message: String,
    pub affects: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(deny_unknown_fields)]
pub struct CollectOptions {
    pub dry_run: Option<bool>,
    pub min_age_seconds: Option<Seconds>,
    pub keep_cache_seconds: Option<Seconds>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Collected {
    pub dry_run: bool,
    pub cache_entries: usize,
    pub blobs: u64,
    pub pieces: u64,
    pub bytes: u64,
    pub kept_bytes: u64,
}

display_as_json!(DefaultTemplateState, MemoryRoom, NodeState, ProblemArea);
