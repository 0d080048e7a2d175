//! The calls that keep a sandbox's state and go back to it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Api, Sandbox, parse, send};
use crate::error::{Error, Result};

/// How far a state has got.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    #[value(skip)]
    Captured,
    Disk,
    Store,
}

#[derive(Clone)]
pub struct NewSnapshot {
    pub name: Option<String>,
    pub memory: bool,
    /// Answer only once the snapshot would outlive a crash of the host.
    pub wait_for_disk: bool,
    /// Answer only once other nodes could start from it.
    pub wait_for_store: bool,
}

impl Default for NewSnapshot {
    fn default() -> Self {
        Self { name: None, memory: true, wait_for_disk: false, wait_for_store: false }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    #[serde(rename = "snapshotID")]
    pub id: String,
    pub names: Vec<String>,
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(rename = "parentID")]
    pub parent_id: String,
    pub created_at: Timestamp,
    pub memory: bool,
    #[serde(default)]
    pub metadata: BTreeMap<String, String>,
    pub added_bytes: u64,
    pub durability: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Template,
    Snapshot,
    /// The one capture behind a fork call.
    Fork,
    Sandbox,
}

/// An entry of the lineage. Which of the optional fields it has depends on its kind.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Origin {
    pub id: String,
    pub kind: Kind,
    #[serde(rename = "parentID")]
    pub parent_id: Option<String>,
    #[serde(rename = "sandboxID", skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub names: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub added_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted: Option<bool>,
}

/// A sandbox that runs for as long as somebody works in it.
#[derive(Deserialize)]
pub struct Session {
    #[serde(flatten)]
    pub sandbox: Sandbox,
    /// `None` if it runs anyway.
    #[serde(rename = "sessionID")]
    pub id: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Child {
    Started { sandbox: Sandbox },
    Failed { error: Failure },
}

#[derive(Deserialize)]
struct Failure {
    code: u16,
    message: String,
}

impl Api {
    /// Without `memory`, only the disk is kept.
    pub async fn pause(&self, id: &str, memory: bool) -> Result<()> {
        self.pause_until(id, memory, Durability::Captured).await
    }

    pub async fn pause_until(&self, id: &str, memory: bool, wait_for: Durability) -> Result<()> {
        let request = self.unlimited(Method::POST, &["sandboxes", id, "pause"]);
        send(request.json(&json!({"memory": memory, "waitFor": wait_for}))).await.map(drop)
    }

    /// Without a timeout the sandbox keeps the time that it had left, and without `memory` it boots from its disk. One
    /// that is running is refused.
    pub async fn resume(&self, id: &str, timeout_seconds: impl Into<Option<u64>>, memory: bool) -> Result<Sandbox> {
        let body = json!({"timeout": timeout_seconds.into(), "memory": memory});
        parse(self.work(&["sandboxes", id, "resume"], body).await?).await
    }

    /// Resumes a paused sandbox until the session is closed, or has not been renewed for `seconds`.
    pub async fn open_session(&self, id: &str, seconds: u64) -> Result<Session> {
        parse(self.work(&["v2", "sandboxes", id, "connect"], json!({"timeout": seconds, "session": true})).await?).await
    }

    pub async fn renew_session(&self, id: &str, session: &str, seconds: u64) -> Result<()> {
        let request = self.request(Method::PUT, &["sandboxes", id, "sessions", session]);
        send(request.json(&json!({"timeout": seconds}))).await.map(drop)
    }

    pub async fn close_session(&self, id: &str, session: &str) -> Result<()> {
        send(self.request(Method::DELETE, &["sandboxes", id, "sessions", session])).await.map(drop)
    }

    pub async fn reclaim(&self, id: &str) -> Result<()> {
        self.work(&["sandboxes", id, "reclaim"], json!({})).await.map(drop)
    }

    /// Each child starts or fails by itself.
    pub async fn fork(&self, id: &str, count: u32, timeout_seconds: u64) -> Result<Vec<Result<Sandbox>>> {
        let body = json!({"count": count, "timeout": timeout_seconds});
        let children: Vec<Child> = parse(self.work(&["sandboxes", id, "fork"], body).await?).await?;
        let outcome = |child| match child {
            Child::Started { sandbox } => Ok(sandbox),
            Child::Failed { error } => Err(Error::Refused { status: error.code, message: error.message }),
        };
        Ok(children.into_iter().map(outcome).collect())
    }

    pub async fn snapshot(&self, id: &str, new: &NewSnapshot) -> Result<Snapshot> {
        let wait_for = match (new.wait_for_store, new.wait_for_disk) {
            (true, _) => Durability::Store,
            (_, true) => Durability::Disk,
            _ => Durability::Captured,
        };
        let mut body = json!({"memory": new.memory, "waitFor": wait_for});
        if let Some(name) = &new.name {
            body["name"] = json!(name);
        }
        self.transfer(&["sandboxes", id, "snapshots"], &body).await
    }

    /// Newest first: all of them, or those that one sandbox took.
    pub async fn snapshots(&self, sandbox: Option<&str>) -> Result<Vec<Snapshot>> {
        self.pages(&["snapshots"], &[("sandboxID", sandbox)]).await
    }

    pub async fn get_snapshot(&self, id_or_name: &str) -> Result<Snapshot> {
        parse(send(self.request(Method::GET, &["snapshots", id_or_name])).await?).await
    }

    pub async fn delete_snapshot(&self, id_or_name: &str) -> Result<()> {
        send(self.request(Method::DELETE, &["templates", id_or_name])).await.map(drop)
    }

    pub async fn rollback(&self, id: &str, snapshot: &str) -> Result<Sandbox> {
        parse(self.work(&["sandboxes", id, "rollback"], json!({"snapshotID": snapshot})).await?).await
    }

    /// Parents come before their children. With an `id`: that entry, its ancestors and its descendants.
    pub async fn lineage(&self, id: Option<&str>) -> Result<Vec<Origin>> {
        parse(send(self.request(Method::GET, &["lineage"]).query(&[("id", id)])).await?).await
    }
}
