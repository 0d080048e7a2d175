//! What a machine can be started from. Templates, snapshots, paused sandboxes and forks all have one.

use aenv_proto::guest::Prepare;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// What a snapshot fixes about a machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub cpu_count: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

impl Shape {
    /// Fails if a caller wants another size.
    pub fn require(&self, cpu_count: Option<u32>, memory_mib: Option<u32>) -> Result<()> {
        let sizes = [("cpuCount", cpu_count, self.cpu_count), ("memoryMB", memory_mib, self.memory_mib)];
        match sizes.into_iter().find(|(_, wanted, available)| wanted.is_some_and(|wanted| wanted != *available)) {
            Some((what, _, available)) => Err(Error::OtherShape { what, available }),
            None => Ok(()),
        }
    }
}

/// Stacks list blobs, bottom layer first. It is stored in the catalog, whose format version covers it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub shape: Shape,
    /// What a guest that boots from the disk must be told about its image.
    pub image: Prepare,
    pub disk_layers: Vec<String>,
    pub memory: Option<Memory>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub layers: Vec<String>,
    pub device_state: String,
    /// Of the host that took it: its VMM and CPU.
    pub fingerprint: String,
}

impl Manifest {
    pub fn stacks(&self) -> impl Iterator<Item = &Vec<String>> {
        [&self.disk_layers].into_iter().chain(self.memory.iter().map(|memory| &memory.layers))
    }

    pub fn blobs(&self) -> impl Iterator<Item = &String> {
        self.stacks().flatten().chain(self.memory.iter().map(|memory| &memory.device_state))
    }

    /// The same with `merged` in the place of the layers of `run`, if it has those.
    pub fn with_merged(&self, run: &[String], merged: &str) -> Option<Self> {
        let find = |stack: &[String]| stack.windows(run.len()).position(|window| window == run);
        let (index, first) = self.stacks().enumerate().find_map(|(index, stack)| Some((index, find(stack)?)))?;
        let mut next = self.clone();
        let stack = if index == 0 { &mut next.disk_layers } else { &mut next.memory.as_mut()?.layers };
        stack.splice(first..first + run.len(), [merged.to_owned()]);
        Some(next)
    }
}
