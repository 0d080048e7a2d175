//! The record in which a node names its sandboxes. Writing it renews the node's lease.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::{SandboxInfo, Team};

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
    pub fallbacks: BTreeMap<String, Vec<String>>,
    /// The teams of those whose pause is in the store, by id.
    pub stored: BTreeMap<String, Team>,
    /// The teams whose volumes and secrets it has.
    pub homes: BTreeSet<String>,
    /// The ids of its volumes.
    pub volumes: BTreeSet<String>,
}

pub fn lease_key(node: &str) -> String {
    format!("{LEASES}/{node}")
}

pub fn takeovers(node: &str) -> String {
    format!("takeovers/{node}")
}

/// Whoever creates this record has the sandbox. It is about one incarnation of the sandbox, and is never deleted.
pub fn takeover_key(node: &str, info: &SandboxInfo) -> String {
    format!("{}/{}-{}", takeovers(node), info.id, info.incarnation)
}
