//! A checkpoint is a capture that sandboxes descend from: a snapshot, or the moment of a fork.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::ids::{CheckpointId, SandboxId};
use super::request_key::RequestKey;
use super::team::Team;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CheckpointKind {
    Snapshot,
    Fork,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    pub id: CheckpointId,
    #[serde(default = "Team::of_old_record")]
    pub team: Team,
    pub kind: CheckpointKind,
    /// The sandbox that was captured.
    pub sandbox: SandboxId,
    #[serde(rename = "place")]
    pub position: LineagePosition,
    pub created_at: Timestamp,
    pub memory: bool,
    /// This holds only the metadata of the request for the snapshot, and none of the sandbox's.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) request_key: Option<RequestKey>,
}

impl Checkpoint {
    pub fn idempotency_key(&self) -> Option<&str> {
        self.request_key.as_ref().map(|request| request.key.as_str())
    }
}

/// Where a sandbox or a checkpoint is in the tree of its ancestors.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LineagePosition {
    /// The template at the root.
    pub root: String,
    /// The nearest checkpoint above, if there is one.
    pub parent: Option<CheckpointId>,
    /// What captures have stored since then.
    pub added_bytes: u64,
}
