//! A create that names an image, sizes or drives.

use serde::Serialize;
use serde_json::json;

use super::{Api, Lifecycle, Login, Sandbox, Shape};
use crate::error::Result;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    /// It may be a snapshot's id or name.
    #[serde(rename = "templateID", skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_registry: Option<Login>,
    #[serde(flatten)]
    pub shape: Shape,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub drives: Vec<Drive>,
}

impl NewSandbox {
    pub fn source(&self) -> &str {
        self.image.as_deref().or(self.template.as_deref()).unwrap_or_default()
    }
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Drive {
    pub image: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount_path: Option<String>,
    pub read_only: bool,
    #[serde(rename = "sizeMB", skip_serializing_if = "Option::is_none")]
    pub size_mb: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_registry: Option<Login>,
}

impl Api {
    /// Waits for any image to be converted.
    pub async fn create_new(&self, new: &NewSandbox, timeout_seconds: u64, lifecycle: Lifecycle) -> Result<Sandbox> {
        let mut body = json!(new);
        body["timeout"] = json!(timeout_seconds);
        body["autoPause"] = json!(lifecycle.pause_on_timeout);
        body["autoResume"] = json!({"enabled": lifecycle.resume_on_traffic});
        self.transfer(&["v2", "sandboxes"], &body).await
    }
}
