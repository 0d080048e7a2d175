#[path = "../../tests/layers/vector_dir.rs"]
mod vector_dir;

use std::io::{Read, Write};
use std::sync::Arc;

use rand::prelude::*;
use sha2::{Digest, Sha256};

use self::vector_dir::vector_dir;
use super::{BLOCK_CRC_SEED, Codec, ZFile, ZFileWriter, crc};
use crate::{Source, tar_wrapper};

fn sha256(source: &dyn Source) -> String {
    let (mut hash, mut buf) = (Sha256::new(), vec![0; 1 << 20]);
    for offset in (0..source.size()).step_by(1 << 20) {
        let part = &mut buf[..(source.size() - offset).min(1 << 20) as usize];
        source.read_exact_at(part, offset).unwrap();
        hash.update(part);
    }
    hex::encode(hash.finalize())
}

#[test]
fn crc_matches_upstream_check_values() {
    assert_eq!(crc(0, b"123456789"), 0x58E3_FA20);
    assert_eq!(crc(BLOCK_CRC_SEED, b"123456789"), 0x3C9B_D4E0);
}

#[test]
fn hello_world_unwraps_to_its_stated_hashes() {
    let Some(dir) = vector_dir() else { return };
    let blob = std::fs::read(dir.join("hello-world/layer.tar")).unwrap();
    let first = *blob.first_chunk().unwrap();
    let stored = tar_wrapper::payload(Arc::new(blob), &first).unwrap();
    assert_eq!(sha256(&stored), "37b0ba86de2513f006690d25611d15e5aaa232f42aa31e4f0b896cd10ed186e1");
    let expanded = ZFile::open(stored).unwrap();
    assert_eq!(sha256(&expanded), "39195424aa10572fe002262190877b4306a66be9c62c8f1594141b01dc79c2ea");
}

#[test]
fn ext4_base_layer_expands_to_its_stated_hash() {
    let Some(dir) = vector_dir() else { return };
    let packed = std::fs::read(dir.join("ext4_64.tar.gz")).unwrap();
    assert_eq!(sha256(&packed), "08f7cf8ab96f34b9f537362677ed218faf079040b5f6ea4f1b23fe2ca40b2781");
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&packed[..]));
    let mut stored = Vec::new();
    archive.entries().unwrap().next().unwrap().unwrap().read_to_end(&mut stored).unwrap();
    assert_eq!(sha256(&stored), "c3a417552a6cf9ffa959b541850bab7d7f08f4255425bf8b48c85f7b36b378d9");
    let expanded = ZFile::open(Arc::new(stored)).unwrap();
    assert_eq!(sha256(&expanded), "799dbd74cbcfbd7f37611057130b20fda0e1e671280df97cc3a05d73620d5ac7");
}

#[test]
fn every_codec_block_size_and_last_block_round_trips() {
    let mut rng = SmallRng::seed_from_u64(1);
    let mut content = vec![7; 700_000];
    content.chunks_mut(70_000).step_by(2).for_each(|incompressible| rng.fill_bytes(incompressible));
    for codec in [Codec::Lz4, Codec::Zstd] {
        for block_size in [4096, 8192, 16384, 32768, 65536] {
            for len in [0, 1, block_size - 1, block_size, block_size + 1, content.len()] {
                let mut writer = ZFileWriter::new(Vec::new(), codec, block_size as u32).unwrap();
                for chunk in content[..len].chunks(5000) {
                    writer.write_all(chunk).unwrap();
                    writer.flush().unwrap();
                }
                let file = ZFile::open(Arc::new(writer.finish().unwrap())).unwrap();
                assert_eq!(file.size(), len as u64);
                assert!(file.read_exact_at(&mut [0], len as u64).is_err());
                for round in 0..20 {
                    let start = if round == 0 { 0 } else { rng.random_range(0..=len) };
                    let end = if round < 2 { len } else { rng.random_range(start..=len) };
                    let mut buf = vec![0; end - start];
                    file.read_exact_at(&mut buf, start as u64).unwrap();
                    assert!(buf == content[start..end], "{codec:?}, {block_size}, {len}, {start}..{end}");
                }
            }
        }
    }
}
