//! The operator's calls about a node as a whole.

use std::collections::BTreeMap;

use jiff::Timestamp;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Api, Durability, send};
use crate::error::Result;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failed {
    #[serde(rename = "sandboxID")]
    pub id: String,
    #[serde(rename = "templateID")]
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    pub started_at: Timestamp,
    pub failed_at: Timestamp,
    pub cause: String,
}

#[derive(Serialize, Deserialize)]
pub struct Drained {
    /// Those that run on other nodes now.
    #[serde(default)]
    pub moved: Vec<String>,
    pub paused: Vec<String>,
    /// In a cluster, why each of these has not moved. They are paused until a node has room.
    #[serde(default)]
    pub waiting: BTreeMap<String, String>,
    /// The cause for each id.
    pub failed: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checked {
    pub local_blobs: u64,
    pub store_records: u64,
    pub store_blobs: u64,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub area: String,
    /// Behind a gateway, the one that has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub message: String,
    pub affects: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pool {
    pub size: usize,
    pub sandboxes: usize,
    pub shells: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Memory {
    pub room: String,
    #[serde(rename = "availableMB")]
    pub available_mb: u64,
    #[serde(rename = "promisedMB")]
    pub promised_mb: u64,
    pub held_sandboxes: usize,
    pub reclaims: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ListedNode {
    pub name: String,
    pub id: String,
    pub address: Option<String>,
    pub state: String,
    pub running: u64,
    pub paused: u64,
    #[serde(rename = "spareMB")]
    pub spare_mb: u64,
}

/// The state that a recovered sandbox has gone back to.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RecoveredFrom {
    /// `None` for its last pause.
    #[serde(rename = "snapshotID")]
    pub snapshot: Option<String>,
    pub taken_at: Timestamp,
}

impl Api {
    /// For the operator's calls, at a gateway.
    pub fn at_node(&self, node: Option<String>) -> Self {
        Self { node, ..self.clone() }
    }

    pub async fn nodes(&self) -> Result<Vec<ListedNode>> {
        self.pages(&["nodes"], &[]).await
    }

    pub async fn recover(&self, id: &str, timeout: u64) -> Result<RecoveredFrom> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Recovered {
            recovered_from: RecoveredFrom,
        }
        let answer: Recovered = self.transfer(&["sandboxes", id, "recover"], &json!({"timeout": timeout})).await?;
        Ok(answer.recovered_from)
    }

    /// Newest first.
    pub async fn failed(&self) -> Result<Vec<Failed>> {
        self.pages(&["sandboxes", "failed"], &[]).await
    }

    pub async fn drain(&self, until: Durability) -> Result<Drained> {
        self.transfer(&["node", "drain"], &json!({"waitFor": until})).await
    }

    pub async fn reopen(&self) -> Result<()> {
        send(self.request(Method::DELETE, &["node", "drain"])).await.map(drop)
    }

    pub async fn fsck(&self, read_store: bool) -> Result<Checked> {
        self.transfer(&["node", "fsck"], &json!({"readStore": read_store})).await
    }
}
