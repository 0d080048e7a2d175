//! Volumes and the files in them.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::display_as_json;

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct NewVolume {
    #[schemars(pattern(r"^[A-Za-z0-9_-]{1,128}$"))]
    pub name: String,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ListedVolume {
    #[serde(rename = "volumeID")]
    pub volume_id: String,
    pub name: String,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    #[serde(rename = "volumeID")]
    pub volume_id: String,
    pub name: String,
    pub token: String,
    pub domain: String,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VolumeMount {
    pub name: String,
    pub path: String,
    /// The node refuses every change.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = false))]
    pub read_only: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct PathQuery {
    /// From the volume's root.
    pub path: String,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct DirectoryQuery {
    /// From the volume's root.
    pub path: String,
    #[schemars(range(min = 1), extend("default" = 1))]
    pub depth: Option<u32>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct NewPathQuery {
    /// From the volume's root.
    pub path: String,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    /// In decimal.
    #[schemars(range(max = 4095))]
    pub mode: Option<u32>,
    /// For a file: replaces a file, and makes missing directories. For a directory: as mkdir -p.
    pub force: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct PathUpdate {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    #[schemars(range(max = 4095))]
    pub mode: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum VolumeEntryKind {
    File,
    Directory,
    Symlink,
    Unknown,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct VolumeEntry {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: VolumeEntryKind,
    pub path: String,
    pub size: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub atime: Timestamp,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

display_as_json!(VolumeEntryKind);
