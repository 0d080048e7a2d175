//! Files as version 1 of our own formats has them. They never change: a new version gets a sample beside them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use overlaybd::{Checked, Disk, Stack};

use crate::open;

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/layers/samples").join(name)
}

/// The layer has 1 in its first six sectors. The disk wrote 2 to the second, discarded the third, was sealed, and wrote 3
/// to the fourth.
#[test]
fn a_writable_disk_opens_over_a_layer_with_its_sidecar() {
    let read = |name| fs::read(sample(name)).unwrap();
    let layer = open(Checked::new(read("layer.lsmt"), &read("layer.sums-1")).unwrap()).unwrap();
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(sample("disk-1")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    let disk = Disk::open(Arc::new(Stack::new(vec![layer]).unwrap()), copy.path()).unwrap();
    let mut image = vec![0xEE; disk.size() as usize];
    disk.read_at(&mut image, 0).unwrap();
    assert!(image == [1, 2, 0, 3, 1, 1, 0, 0].map(|byte| [byte; 512]).concat());
    assert_eq!(disk.sealed_layers().len(), 1);
}
