//! Reserving, starting and watching a template's build.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::{MAX_CPUS, MAX_SIZE_MB, MIN_DISK_MB, MIN_MEMORY_MB, display_as_json};
use super::{CommaSeparated, Durability, MAX_PAGE_SIZE, NodeChoice, Registry, Seconds, Strings, Time};

pub const MAX_BUILD_LOG_PAGE: usize = 1000;

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("required" = ["name"]))]
pub struct NewBuild {
    pub name: Option<String>,
    /// The name, in older SDKs.
    #[schemars(skip)]
    pub alias: Option<String>,
    pub tags: Option<Vec<String>>,
    #[schemars(range(min = 1, max = MAX_CPUS))]
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    #[schemars(range(min = MIN_MEMORY_MB, max = MAX_SIZE_MB))]
    pub memory_mb: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    #[schemars(range(min = MIN_DISK_MB, max = MAX_SIZE_MB))]
    pub disk_size_mb: Option<u32>,
    pub min_free_disk_mb: Option<u32>,
    /// The server refuses this and `max_memory_mb`, and says why.
    #[schemars(skip)]
    pub max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    #[schemars(skip)]
    pub max_memory_mb: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReservedBuild {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub public: bool,
    pub names: Vec<String>,
    pub aliases: Vec<String>,
    pub tags: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct UploadLink {
    pub present: bool,
    pub url: String,
}

impl UploadLink {
    /// The token and the query in the link, from which a caller makes an `UploadFiles`.
    pub fn parts(&self) -> Option<(String, NodeChoice)> {
        let (path, query) = self.url.split_once('?').unwrap_or((&self.url, ""));
        Some((path.rsplit_once("/uploads/")?.1.to_owned(), serde_urlencoded::from_str(query).ok()?))
    }
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Recipe {
    pub from_image: Option<String>,
    pub from_image_registry: Option<Registry>,
    pub from_template: Option<String>,
    /// The hash of an uploaded docker save or OCI archive.
    pub from_archive: Option<String>,
    /// It takes the place of the other bases, and of the steps.
    pub from_dockerfile: Option<Dockerfile>,
    /// Whether the image's ENTRYPOINT runs, and its HEALTHCHECK is waited for. The default is true for a Dockerfile
    /// or a template, and false otherwise.
    pub entrypoint: Option<bool>,
    pub force: Option<bool>,
    pub steps: Option<Vec<BuildStep>>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    pub step_timeout_seconds: Option<Seconds>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Dockerfile {
    pub text: String,
    /// The hash of an uploaded tar, which may be compressed. The default is an empty context.
    pub context: Option<String>,
    /// Rules that take the place of the context's .dockerignore.
    pub ignore: Option<String>,
    /// The stage to build. The default is the last one.
    pub target: Option<String>,
    pub build_args: Option<Strings>,
    /// The values of RUN --mount=type=secret, by id.
    pub secrets: Option<Strings>,
    /// The credentials for its images, by the host of their registry.
    pub image_registries: Option<BTreeMap<String, Registry>>,
}

/// args: COPY [source, destination, owner, mode], RUN [command, user], ENV [name, value, ...].
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildStep {
    #[serde(rename = "type")]
    #[schemars(extend("enum" = ["COPY", "ADD", "RUN", "ENV", "WORKDIR", "USER"]))]
    pub kind: String,
    pub args: Option<Vec<String>>,
    pub files_hash: Option<String>,
    /// Stands for the upload in the cache of steps, instead of filesHash
    pub content_hash: Option<String>,
    pub force: Option<bool>,
    /// SDKs send this and the next two, and have acted on them themselves when they packed the files.
    #[schemars(skip)]
    pub force_upload: Option<bool>,
    #[schemars(skip)]
    pub resolve_symlinks: Option<bool>,
    #[schemars(skip)]
    pub gzip: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildLogQuery {
    pub logs_offset: Option<usize>,
    #[schemars(range(max = MAX_BUILD_LOG_PAGE), extend("default" = 100))]
    pub limit: Option<usize>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct BuildQuery {
    /// Joined by commas.
    pub statuses: Option<CommaSeparated<String>>,
    /// Joined by commas.
    pub tags: Option<CommaSeparated<String>>,
    #[schemars(range(min = 1, max = MAX_PAGE_SIZE), extend("default" = MAX_PAGE_SIZE))]
    pub limit: Option<usize>,
    /// From X-Next-Token.
    #[serde(rename = "nextToken")]
    pub next_token: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BuildState {
    Waiting,
    Building,
    Ready,
    Error,
}

// The fields that a build and its template both show.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildSizes {
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    pub envd_version: String,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Build {
    #[serde(flatten)]
    pub sizes: BuildSizes,
    pub status: BuildState,
    pub created_at: Time,
    pub updated_at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
    pub tags: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildStatus {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub status: BuildState,
    /// Always empty. E2B's SDKs expect the field.
    pub logs: Vec<String>,
    pub log_entries: Vec<BuildLogEntry>,
    pub progress: Vec<BuildProgress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durability: Option<Durability>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<BuildFailure>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BuildLogLevel {
    Info,
    Warn,
    Error,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct BuildLogEntry {
    pub timestamp: Time,
    pub level: BuildLogLevel,
    pub message: String,
    pub step: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BuildPhase {
    Waiting,
    Downloading,
    Converting,
    Uploading,
    Cached,
    Done,
}

/// The progress of one layer or upload, in bytes.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct BuildProgress {
    pub name: String,
    pub phase: BuildPhase,
    pub done: u64,
    pub total: u64,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildFailure {
    pub message: String,
    pub step: String,
    pub log_entries: Vec<BuildLogEntry>,
}

display_as_json!(BuildState, BuildLogLevel, BuildPhase);
