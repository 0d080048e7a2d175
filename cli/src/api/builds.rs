//! The calls that build a template.

use std::fs::File;

use aenv_oci::Credentials;
use reqwest::Method;
use reqwest::header::CONTENT_LENGTH;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::{Api, parse, send};
use crate::error::Result;

const UPLOAD_CHUNK: usize = 256 << 10;
pub const LOG_PAGE: usize = 100;

/// The node chooses what is left out.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Shape {
    #[serde(rename = "cpuCount", skip_serializing_if = "Option::is_none")]
    pub cpus: Option<u32>,
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_mb: Option<u32>,
}

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Login {
    Registry(Credentials),
}

#[derive(Deserialize)]
pub struct Build {
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(rename = "buildID")]
    pub id: String,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Recipe {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image_registry: Option<Login>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_template: Option<String>,
    /// An upload's hash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_archive: Option<String>,
    pub steps: Vec<Step>,
    pub force: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_cmd: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_cmd: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step_timeout_seconds: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files_hash: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_hash: Option<String>,
}

#[derive(Deserialize)]
pub struct UploadLink {
    pub present: bool,
    pub url: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BuildStatus {
    pub status: String,
    pub log_entries: Vec<LogEntry>,
    pub reason: Option<Reason>,
    #[serde(default)]
    pub progress: Vec<Progress>,
    pub durability: Option<String>,
}

#[derive(Deserialize)]
pub struct LogEntry {
    pub level: String,
    pub message: String,
    pub step: Option<String>,
}

#[derive(Deserialize)]
pub struct Reason {
    pub message: String,
    /// `base`, a step's number from 1, or `finalize`.
    pub step: Option<String>,
}

#[derive(Deserialize)]
pub struct Progress {
    pub name: String,
    pub phase: String,
    pub done: u64,
    pub total: u64,
}

impl Api {
    /// `name` may end in `:tag`.
    pub async fn new_build(&self, name: &str, tags: &[String], shape: Shape) -> Result<Build> {
        let mut body = json!(shape);
        body["name"] = json!(name);
        if !tags.is_empty() {
            body["tags"] = json!(tags);
        }
        parse(send(self.request(Method::POST, &["v3", "templates"]).json(&body)).await?).await
    }

    pub async fn upload_link(&self, build: &Build, hash: &str) -> Result<UploadLink> {
        parse(send(self.request(Method::GET, &["templates", &build.template, "files", hash])).await?).await
    }

    /// `progress` gets the bytes sent so far. The link is its own permit, so the API key is not sent.
    pub async fn upload(&self, url: &str, file: File, progress: impl Fn(u64) + Send + 'static) -> Result<()> {
        let length = file.metadata()?.len();
        let start = (tokio::fs::File::from_std(file), 0, progress);
        let chunks = futures_util::stream::try_unfold(start, async |(mut file, sent, progress)| {
            progress(sent);
            let mut chunk = Vec::with_capacity(UPLOAD_CHUNK);
            let count = file.read_buf(&mut chunk).await? as u64;
            std::io::Result::Ok((count > 0).then_some((chunk, (file, sent + count, progress))))
        });
        let request = self.client.put(url).header(CONTENT_LENGTH, length);
        send(request.body(reqwest::Body::wrap_stream(chunks))).await.map(drop)
    }

    pub async fn start_build(&self, build: &Build, recipe: &Recipe) -> Result<()> {
        self.work(&["v2", "templates", &build.template, "builds", &build.id], json!(recipe)).await.map(drop)
    }

    /// With up to [`LOG_PAGE`] log entries, after the first `logs_offset`.
    pub async fn build_status(&self, build: &Build, logs_offset: usize) -> Result<BuildStatus> {
        let request = self.request(Method::GET, &["templates", &build.template, "builds", &build.id, "status"]);
        parse(send(request.query(&[("logsOffset", logs_offset), ("limit", LOG_PAGE)])).await?).await
    }
}
