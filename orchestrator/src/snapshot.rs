//! A snapshot's manifest. It is stored in the catalog, whose format version covers it.

use serde::{Deserialize, Serialize};

/// What a snapshot fixes about a machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub cpu_count: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

/// Stacks list digests, bottom layer first.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub shape: Shape,
    pub disk_layers: Vec<String>,
    pub memory_layers: Vec<String>,
    pub device_state: String,
    /// Of the host that took it: its VMM, CPU and guest kernel.
    pub fingerprint: String,
}

impl Snapshot {
    pub fn digests(&self) -> impl Iterator<Item = &String> {
        self.disk_layers.iter().chain(&self.memory_layers).chain([&self.device_state])
    }
}
