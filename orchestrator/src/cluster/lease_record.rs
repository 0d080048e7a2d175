//! The record in which a node names its sandboxes. Writing it renews the node's lease.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::{CheckpointId, NodeId, SandboxId, SandboxInfo, Team};

pub const LEASES: &str = "rosters";

/// The store's format version covers it.
#[derive(Default, Serialize, Deserialize)]
pub struct LeaseRecord {
    pub lease_seconds: u64,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub is_draining: bool,
    /// The sandboxes that would be lost with the node.
    pub sandboxes: Vec<SandboxInfo>,
    /// For the id of each sandbox that can be recovered, the snapshots that it descends from, nearest first.
    #[serde(default)]
    pub fallbacks: BTreeMap<SandboxId, Vec<CheckpointId>>,
    /// The teams of those whose pause is in the store, by id.
    pub stored: BTreeMap<SandboxId, Team>,
    /// The teams whose volumes and secrets it has.
    pub homes: BTreeSet<String>,
    /// The ids of its volumes.
    pub volumes: BTreeSet<String>,
}

pub fn lease_key(node: &NodeId) -> String {
    format!("{LEASES}/{node}")
}

pub fn takeovers(node: &NodeId) -> String {
    format!("takeovers/{node}")
}

/// Whoever creates this record has the sandbox. It is about one incarnation of the sandbox, and is never deleted.
pub fn takeover_key(node: &NodeId, info: &SandboxInfo) -> String {
    format!("{}/{}-{}", takeovers(node), info.id, info.incarnation)
}
