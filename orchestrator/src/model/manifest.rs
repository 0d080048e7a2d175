//! What a VM can be started from. Templates, snapshots, paused sandboxes and forks all have one.

use std::ops::Range;

use aenv_proto::guest::{ImageSettings, Protocol};
use serde::{Deserialize, Serialize};

use super::errors::{Result, SnapshotError};

/// What a snapshot fixes about a VM.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VmSize {
    pub cpu_count: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

impl VmSize {
    /// Fails if a caller wants another size.
    pub fn require(&self, cpu_count: Option<u32>, memory_mib: Option<u32>) -> Result<()> {
        let sizes = [("cpuCount", cpu_count, self.cpu_count), ("memoryMB", memory_mib, self.memory_mib)];
        match sizes.into_iter().find(|(_, wanted, available)| wanted.is_some_and(|wanted| wanted != *available)) {
            Some((what, _, available)) => Err(SnapshotError::OtherSize { what, available }.into()),
            None => Ok(()),
        }
    }
}

/// Stacks list blobs, bottom layer first. It is stored in the catalog, whose format version covers it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(rename = "shape")]
    pub size: VmSize,
    /// What a guest that boots from the disk must be told about its image.
    pub image: ImageSettings,
    pub disk_layers: Vec<String>,
    pub memory: Option<Memory>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drives: Vec<Drive>,
    /// What a start reads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bundles: Vec<Bundle>,
    /// That of the agent in its memory.
    #[serde(default)]
    pub protocol: Protocol,
}

/// A disk beside the root disk.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drive {
    pub size_mib: u32,
    pub read_only: bool,
    pub layers: Vec<String>,
}

/// A blob in the store that is a copy of some chunks of others, so that a few requests bring them all.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle {
    pub id: String,
    /// Each blob with ascending runs of chunks, in the bundle's order. A short chunk is filled up with zeros.
    pub parts: Vec<(String, Vec<Range<u32>>)>,
}

impl Bundle {
    pub fn chunks(&self) -> impl Iterator<Item = (&String, u32)> {
        self.parts.iter().flat_map(|(blob, runs)| runs.iter().cloned().flatten().map(move |number| (blob, number)))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub layers: Vec<String>,
    pub device_state: String,
    /// Identifies the VMM and the CPU of the host that took the snapshot.
    pub fingerprint: String,
}

impl Manifest {
    /// Returns the manifest of a VM with an empty disk.
    pub fn new(size: VmSize, image: ImageSettings) -> Self {
        let (disk_layers, memory, drives, bundles) = Default::default();
        Self { size, image, disk_layers, memory, drives, bundles, protocol: Protocol::CURRENT }
    }

    /// That of the agent which a start from it gives. A boot takes this release's.
    pub fn protocol(&self) -> Protocol {
        if self.memory.is_some() { self.protocol } else { Protocol::CURRENT }
    }

    /// The drives without their data.
    pub fn empty_drives(&self) -> Vec<Drive> {
        self.drives.iter().map(|drive| Drive { layers: Vec::new(), ..*drive }).collect()
    }

    pub fn stacks(&self) -> impl Iterator<Item = &Vec<String>> {
        let drives = self.drives.iter().map(|drive| &drive.layers);
        [&self.disk_layers].into_iter().chain(drives).chain(self.memory.iter().map(|memory| &memory.layers))
    }

    fn stacks_mut(&mut self) -> impl Iterator<Item = &mut Vec<String>> {
        let drives = self.drives.iter_mut().map(|drive| &mut drive.layers);
        [&mut self.disk_layers].into_iter().chain(drives).chain(self.memory.iter_mut().map(|memory| &mut memory.layers))
    }

    /// Lists the blobs that the daemon must have.
    pub fn blobs(&self) -> impl Iterator<Item = &String> {
        self.stacks().flatten().chain(self.memory.iter().map(|memory| &memory.device_state))
    }

    pub fn blobs_and_bundles(&self) -> impl Iterator<Item = &String> {
        self.blobs().chain(self.bundles.iter().map(|bundle| &bundle.id))
    }

    /// Returns a copy with `merged` in the place of the layers of `run`, if the manifest has those.
    pub fn with_merged(&self, run: &[String], merged: &str) -> Option<Self> {
        let find = |stack: &[String]| stack.windows(run.len()).position(|window| window == run);
        self.stacks().find_map(|stack| find(stack))?;
        let mut next = self.clone();
        for stack in next.stacks_mut() {
            if let Some(first) = find(stack) {
                stack.splice(first..first + run.len(), [merged.to_owned()]);
            }
        }
        Some(next)
    }
}
