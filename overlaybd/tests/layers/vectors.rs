//! Files written by the upstream tools, against values from an independent decoder.
//!
//! The hashes of the decompressed LSMT files need the private ZFile reader and are checked beside it.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use overlaybd::{FileSource, Layer, Stack};
use sha2::{Digest, Sha256};

use crate::vector_dir::vector_dir;
use crate::{commit, open, upstream_slots};

struct Expected {
    first_mib: &'static str,
    data: &'static str,
    data_sectors: u64,
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

fn check(layer: Arc<Layer>, expected: &Expected) {
    let stack = Stack::new(vec![layer]).unwrap();
    assert_eq!(stack.size(), 64 << 30);
    let mut buf = vec![0; 1 << 20];
    stack.read_at(&mut buf, 0).unwrap();
    assert_eq!(sha256(&buf), expected.first_mib);

    let (mut hash, mut total) = (Sha256::new(), 0);
    for range in stack.data_ranges() {
        for offset in range.clone().step_by(1 << 20) {
            let part = &mut buf[..(range.end - offset).min(1 << 20) as usize];
            stack.read_at(part, offset).unwrap();
            hash.update(&part);
            total += part.len() as u64;
        }
    }
    assert_eq!((hex::encode(hash.finalize()).as_str(), total), (expected.data, expected.data_sectors * 512));
}

#[test]
fn hello_world() {
    let Some(dir) = vector_dir() else { return };
    let path = dir.join("hello-world/layer.tar");
    let blob = std::fs::read(&path).unwrap();
    assert_eq!(sha256(&blob), "022231c3f1af70e0cc42f0c3781eabf174cff608210585bf93fc83e16d33672d");
    let expected = Expected {
        first_mib: "f1812ab378ea5eefc2eb8fab2a7a46f66d97d3ddc25144d0d7e937946373a166",
        data: "638252d7723b6261f654bf3d28bfacbd24cded56ef7d273d67c2bed2c7c96d2e",
        data_sectors: 139_664,
    };
    let layer = open(FileSource::open(&path).unwrap()).unwrap();
    check(Arc::clone(&layer), &expected);

    let rewritten = commit(&layer);
    assert_eq!(upstream_slots(&rewritten)[..2], [(0, 8448, 8, false), (12288, 256, 8456, false)]);
    let copy = open(rewritten).unwrap();
    check(Arc::clone(&copy), &expected);

    // The image holds one program, whose blocks are contiguous.
    let stack = Stack::new(vec![copy]).unwrap();
    let mut program = vec![0; 13_256];
    let start = stack.data_ranges().flat_map(|range| range.step_by(4096)).find(|&offset| {
        stack.read_at(&mut program[..4], offset).unwrap();
        program.starts_with(b"\x7fELF")
    });
    stack.read_at(&mut program, start.unwrap()).unwrap();
    assert_eq!(sha256(&program), "d3f7d10e296e5c626ea78539cb38cd8dffd043bea3627da35ce3b20c0ac68014");
}

#[test]
fn ext4_base_layer() {
    let Some(dir) = vector_dir() else { return };
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(File::open(dir.join("ext4_64.tar.gz")).unwrap()));
    let mut blob = Vec::new();
    archive.entries().unwrap().next().unwrap().unwrap().read_to_end(&mut blob).unwrap();
    let expected = Expected {
        first_mib: "7afc8295bdfac4e6189e2a10850384e91391d02e0e6d4931e1f7f09f9d54420b",
        data: "2dad44d0102924bae3ae56c6d426ecada6ffa5abe476eebc77ccd1741970cc27",
        data_sectors: 1_058_192,
    };
    check(open(blob).unwrap(), &expected);
}
