//! The calls about finished templates, and about the store that holds them.

use jiff::Timestamp;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Api, Login, parse, send};
use crate::error::Result;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedTemplate {
    #[serde(rename = "templateID")]
    pub id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub names: Vec<String>,
    pub tags: Vec<String>,
    pub build_status: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_mb: u32,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

impl ListedTemplate {
    pub fn name(&self) -> &str {
        self.names.first().unwrap_or(&self.id)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pushed {
    pub image: String,
    pub digest: String,
    pub layers: u64,
    pub uploaded_bytes: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Warmed {
    pub bytes: u64,
    pub fetched_bytes: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Collection {
    pub dry_run: bool,
    pub min_age_seconds: u64,
    pub keep_cache_seconds: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Collected {
    pub dry_run: bool,
    pub cache_entries: u64,
    pub blobs: u64,
    pub pieces: u64,
    pub bytes: u64,
    pub kept_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Storage {
    pub store: StoreStatus,
    pub cache: CacheStatus,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoreStatus {
    pub location: String,
    pub pending_records: u64,
    pub requests: u64,
    pub fetched_bytes: u64,
    pub uploaded_bytes: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CacheStatus {
    pub limit_bytes: u64,
    pub used_bytes: u64,
    pub wait_seconds: f64,
}

impl Api {
    /// By name.
    pub async fn templates(&self) -> Result<Vec<ListedTemplate>> {
        let mut all: Vec<ListedTemplate> = self.pages(&["v2", "templates"], &[]).await?;
        all.sort_by(|one, other| one.name().cmp(other.name()));
        Ok(all)
    }

    /// `name:tag` removes only that tag.
    pub async fn delete_template(&self, name: &str) -> Result<()> {
        send(self.request(Method::DELETE, &["templates", name])).await.map(drop)
    }

    pub async fn push(&self, source: &str, image: &str, login: Option<Login>) -> Result<Pushed> {
        self.transfer(&["templates", source, "push"], &json!({"image": image, "imageRegistry": login})).await
    }

    pub async fn warm(&self, source: &str, parts: &super::NewSandbox) -> Result<Warmed> {
        self.transfer(&["templates", source, "warm"], parts).await
    }

    pub async fn collect_garbage(&self, collection: &Collection) -> Result<Collected> {
        self.transfer(&["store", "gc"], collection).await
    }

    pub async fn storage(&self) -> Result<Storage> {
        parse(send(self.request(Method::GET, &["node"])).await?).await
    }
}
