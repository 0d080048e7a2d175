//! The specification that a VM starts from, and the record by which the next daemon adopts it.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::ids::{BlobId, VmId};
use crate::isolation::jail::VmmConfig;

pub const MAX_LAYERS: usize = 255;
const FILE: &str = "record-v2.json";

pub struct Spec {
    pub cpu_count: u32,
    pub memory_mib: u32,
    /// The disks, starting with the root disk.
    pub disks: Vec<DiskRecord>,
    pub start: Start,
    pub trace: bool,
    pub predecessor: Option<VmId>,
}

pub enum Start {
    Boot { standby: bool },
    Restore { memory_layers: Vec<BlobId>, device_state: BlobId, template: bool, max_patch_bytes: u64 },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DiskRecord {
    pub size_mib: u32,
    pub read_only: bool,
    /// The immutable layers below the disk's writable top layer.
    pub layers: Vec<BlobId>,
    /// The number of the folder that holds its writable top.
    pub top: u64,
    pub ublk_device: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub uid: u32,
    pub cpu_count: u32,
    pub memory_mib: u32,
    pub trace: bool,
    /// The disks, starting with the root disk.
    pub disks: Vec<DiskRecord>,
    /// The guest's memory as of the last capture that took it.
    pub memory_layers: Vec<BlobId>,
    /// The layers of the view that the VMM maps. This is empty if the VM was booted.
    pub mapped_layers: Vec<BlobId>,
    /// The device state that the VM was restored with.
    pub device_state: Option<BlobId>,
    #[serde(default)]
    pub has_second_tap: bool,
    /// The fingerprint of the VMM that runs the VM. After an upgrade it may differ from the daemon's own.
    #[serde(default)]
    pub fingerprint: Option<String>,
}

impl Spec {
    pub fn memory(&self) -> (&[BlobId], Option<&BlobId>) {
        match &self.start {
            Start::Boot { .. } => (&[], None),
            Start::Restore { memory_layers, device_state, .. } => (memory_layers, Some(device_state)),
        }
    }

    /// Returns the sizes of the CPUs, the memory and the disks, each with whether it is read-only.
    pub fn sizes(&self) -> Vec<(u32, bool)> {
        let disks = self.disks.iter().map(|disk| (disk.size_mib, disk.read_only));
        [(self.cpu_count, false), (self.memory_mib, false)].into_iter().chain(disks).collect()
    }

    pub fn vmm_config(&self) -> VmmConfig {
        VmmConfig {
            cpu_count: self.cpu_count,
            memory_mib: self.memory_mib,
            read_only_disks: self.disks.iter().map(|disk| disk.read_only).collect(),
            standby: matches!(self.start, Start::Boot { standby: true }),
        }
    }

    pub fn blobs(&self) -> Vec<BlobId> {
        let (layers, device_state) = self.memory();
        self.disks.iter().flat_map(|disk| &disk.layers).chain(layers).chain(device_state).cloned().collect()
    }
}

impl DiskRecord {
    pub fn bytes(&self) -> u64 {
        u64::from(self.size_mib) << 20
    }
}

impl Record {
    pub fn new(spec: &Spec, uid: u32) -> Self {
        let (&Spec { cpu_count, memory_mib, trace, .. }, (layers, device_state)) = (spec, spec.memory());
        let (disks, memory_layers, device_state) = (spec.disks.clone(), layers.to_vec(), device_state.cloned());
        let (mapped_layers, has_second_tap, fingerprint) = Default::default();
        Self {
            uid,
            cpu_count,
            memory_mib,
            trace,
            disks,
            memory_layers,
            mapped_layers,
            device_state,
            has_second_tap,
            fingerprint,
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    /// Returns the layer stacks of the disks, followed by that of the memory.
    pub fn stacks(&self) -> impl Iterator<Item = &[BlobId]> {
        self.disks.iter().map(|disk| &disk.layers[..]).chain([&self.memory_layers[..]])
    }

    pub fn load(folder: &Path) -> Result<Self> {
        let action = || format!("read the record in {}", folder.display());
        serde_json::from_slice(&fs::read(folder.join(FILE)).context(action)?).context(action)
    }

    /// Replaces the record's file atomically.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let action = || format!("write the record in {}", folder.display());
        let next = folder.join("record.next");
        fs::write(&next, serde_json::to_vec(self).context(action)?).context(action)?;
        fs::rename(next, folder.join(FILE)).context(action)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An upgraded daemon adopts running VMs by their records.
    #[test]
    fn the_sample_of_version_2_is_read() {
        let record = Record::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("samples")).unwrap();
        assert_eq!((record.uid, record.cpu_count, record.memory_mib, record.trace), (1_879_048_193, 2, 512, false));
        let disks = record.disks.iter().map(|disk| (disk.size_mib, disk.read_only, disk.top, disk.ublk_device));
        assert_eq!(Vec::from_iter(disks), [(64, false, 3, Some(7)), (16, true, 0, None)]);
        let marks = |ids: &[BlobId]| Vec::from_iter(ids.iter().map(|id| id.bytes()[15]));
        assert_eq!(Vec::from_iter(record.stacks().map(marks)), [vec![1, 2], vec![3], vec![4, 5]]);
        assert_eq!((marks(&record.mapped_layers), marks(record.device_state.as_slice())), (vec![4], vec![6]));
    }

    #[test]
    fn a_record_is_written_with_the_bytes_and_the_name_of_version_2() {
        let (samples, dir) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("samples"), tempfile::tempdir().unwrap());
        let mut record = Record::load(&samples).unwrap();
        assert_eq!((record.has_second_tap, &record.fingerprint), (false, &None));
        (record.has_second_tap, record.fingerprint) = (true, Some("abc".to_owned()));
        record.save(dir.path()).unwrap();

        let [sample, written] =
            [&samples, dir.path()].map(|dir| fs::read_to_string(dir.join("record-v2.json")).unwrap());
        let first_fields = sample.trim_end().strip_suffix('}').unwrap();
        assert_eq!(written, format!(r#"{first_fields},"has_second_tap":true,"fingerprint":"abc"}}"#));
    }
}
