//! What a machine was started from, what it has become, and the file that tells the next daemon.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::names::BlobId;

pub const MAX_LAYERS: usize = 255;
const FILE: &str = "record-v1.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    pub cpu_count: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub disk_layers: Vec<BlobId>,
    pub start: Start,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Start {
    Boot { builder: bool },
    Restore { memory_layers: Vec<BlobId>, device_state: BlobId, template: bool, max_patch_bytes: u64 },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub spec: Spec,
    pub uid: u32,
    pub ublk_device: Option<u32>,
    /// The number of the folder that holds the disk's writable top.
    pub top: u64,
    /// What lies under that top.
    pub disk_layers: Vec<BlobId>,
    /// The guest's memory as of the last capture that took it.
    pub memory_layers: Vec<BlobId>,
    /// Those in the file that its VMM maps. None if it was booted.
    pub mapped_layers: Vec<BlobId>,
}

impl Spec {
    pub fn memory_layers(&self) -> &[BlobId] {
        match &self.start {
            Start::Boot { .. } => &[],
            Start::Restore { memory_layers, .. } => memory_layers,
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    pub fn disk_bytes(&self) -> u64 {
        u64::from(self.disk_mib) << 20
    }
}

impl Record {
    pub fn new(spec: Spec, uid: u32) -> Self {
        let (disk_layers, memory_layers) = (spec.disk_layers.clone(), spec.memory_layers().to_vec());
        Self { spec, uid, ublk_device: None, top: 0, disk_layers, memory_layers, mapped_layers: Vec::new() }
    }

    pub fn stacks(&self) -> [&[BlobId]; 2] {
        [&self.disk_layers, &self.memory_layers]
    }

    pub fn load(folder: &Path) -> Result<Self> {
        let action = || format!("read the record in {}", folder.display());
        serde_json::from_slice(&fs::read(folder.join(FILE)).context(action)?).context(action)
    }

    /// Takes effect wholly or not at all.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let action = || format!("write the record in {}", folder.display());
        let next = folder.join("record.next");
        fs::write(&next, serde_json::to_vec(self).context(action)?).context(action)?;
        fs::rename(next, folder.join(FILE)).context(action)
    }
}
