//! Templates and their tags.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Build, BuildSizes, BuildState, Drive, Registry, Time};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Template {
    #[serde(flatten)]
    pub sizes: BuildSizes,
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub public: bool,
    pub aliases: Vec<String>,
    pub names: Vec<String>,
    pub tags: Vec<String>,
    pub created_at: Time,
    pub updated_at: Time,
    /// Always null. E2B's SDKs expect the field.
    pub created_by: (),
    /// Always null. E2B's SDKs expect the field.
    pub last_spawned_at: (),
    /// Always 0, because a node keeps no count of a template's sandboxes.
    pub spawn_count: u64,
    pub build_count: usize,
    pub build_status: BuildState,
    pub is_default: bool,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateDetail {
    #[serde(flatten)]
    pub template: Template,
    pub builds: Vec<Build>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_build: Option<Build>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FoundTemplate {
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub public: bool,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct NewTags {
    pub target: String,
    pub tags: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AssignedTags {
    pub tags: Vec<String>,
    #[serde(rename = "buildID")]
    pub build_id: String,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct TagRemoval {
    pub name: String,
    pub tags: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tag {
    pub tag: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub created_at: Time,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PushOptions {
    pub image: String,
    pub image_registry: Option<Registry>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pushed {
    pub image: String,
    pub digest: String,
    pub layers: usize,
    pub uploaded_bytes: u64,
}

/// The sizes and drives of the creates that are to come.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WarmOptions {
    pub image_registry: Option<Registry>,
    pub entrypoint: Option<bool>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: Option<u32>,
    pub drives: Option<Vec<Drive>>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Warmed {
    pub bytes: u64,
    pub fetched_bytes: u64,
}
