//! Files as each version of our own formats has them. They never change: a new version gets a sample beside them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use overlaybd::{Checked, Disk, Stack};
use tempfile::TempDir;

use crate::open;

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/layers/samples").join(name)
}

/// Copies a sample disk. The layer below has 1 in its first six sectors.
fn copy_of(disk: &str) -> (Arc<Stack>, TempDir) {
    let read = |name| fs::read(sample(name)).unwrap();
    let layer = open(Checked::new(read("layer.lsmt"), &read("layer.sums-1")).unwrap()).unwrap();
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(sample(disk)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    (Arc::new(Stack::new(vec![layer]).unwrap()), copy)
}

/// The value that fills each sector.
fn sectors(disk: &Disk) -> Vec<u8> {
    let mut image = vec![0xEE; disk.size() as usize];
    disk.read_at(&mut image, 0).unwrap();
    image.chunks(512).inspect(|sector| assert!(sector[1..] == sector[..511])).map(|sector| sector[0]).collect()
}

/// The disk wrote 2 to the second sector, discarded the third, was sealed, and wrote 3 to the fourth.
#[test]
fn a_writable_disk_of_version_1_opens_over_a_layer_with_its_sidecar() {
    let (lower, copy) = copy_of("disk-1");
    let disk = Disk::open(lower, copy.path()).unwrap();
    assert_eq!(sectors(&disk), [1, 2, 0, 3, 1, 1, 0, 0]);
    assert_eq!(disk.sealed_layers().len(), 1);
}

/// The disk wrote 2 to the tenth sector and 3 to the second, and then did the same with 4 and 5 and the next sectors.
#[test]
fn a_writable_disk_of_version_1_keeps_its_positions_through_seals_and_the_compaction_of_its_log() {
    let (lower, copy) = copy_of("disk-1-large");
    let mut expected = vec![1, 3, 5, 1, 1, 1, 0, 0, 0, 2, 4, 0, 0, 0, 0, 0];
    for (round, rewrites) in [(10, 1), (20, 1), (30, 100), (40, 1)] {
        let disk = Disk::open(lower.clone(), copy.path()).unwrap();
        assert_eq!(sectors(&disk), expected);
        if round != 10 {
            disk.snapshot_runtime().unwrap();
        }
        for sector in [11 + round / 10, 3 + round / 10].repeat(rewrites) {
            disk.discard(sector as u64 * 512, 512).unwrap();
            disk.write_at(&[round as u8; 512], sector as u64 * 512).unwrap();
            expected[sector] = round as u8;
        }
    }
    assert_eq!(sectors(&Disk::open(lower, copy.path()).unwrap()), expected);
    assert_eq!(fs::read(copy.path().join("log")).unwrap()[8], 2, "the compacted log has version 2");
}

/// The disk did what the large one of version 1 did, with a seal in between. Its log was then compacted.
#[test]
fn a_writable_disk_of_version_2_opens() {
    let (lower, copy) = copy_of("disk-2");
    let disk = Disk::open(lower, copy.path()).unwrap();
    assert_eq!(sectors(&disk), [1, 3, 5, 1, 1, 1, 0, 0, 0, 2, 4, 0, 0, 0, 0, 0]);
    assert_eq!(disk.sealed_layers().len(), 1);
}
