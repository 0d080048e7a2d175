//! Tests through the public interface, in one binary so that they link once.

mod corruption;
mod disk;
mod formats;
mod samples;
mod seeds;
mod stack;
mod vector_dir;
mod vectors;

use std::io::Write;
use std::sync::Arc;

use overlaybd::{Checked, ChecksumWriter, Codec, Layer, LayerWriter, Result, Source, Stack, TarWriter, ZFileWriter};
use rand::prelude::*;

/// Paints a random layer over `image` and returns its LSMT file. The data is partly compressible.
fn random_layer(rng: &mut SmallRng, image: &mut [u8]) -> Vec<u8> {
    let mut writer = LayerWriter::new(Vec::new(), image.len() as u64).unwrap();
    let mut start = 0;
    while start < image.len() {
        let end = image.len().min(start + 512 * rng.random_range(1..24));
        let part = &mut image[start..end];
        match rng.random_range(0..6) {
            0 => {
                part.fill(0);
                writer.zero(start as u64, part.len() as u64).unwrap();
            }
            kind @ (1 | 2) => {
                if kind == 1 {
                    rng.fill_bytes(part)
                } else {
                    part.fill(rng.random_range(1..=255))
                }
                writer.write(start as u64, part).unwrap();
            }
            _ => {}
        }
        start = end;
    }
    writer.finish().unwrap()
}

fn zfile(payload: &[u8], codec: Codec, block_size: u32) -> Vec<u8> {
    let mut writer = ZFileWriter::new(Vec::new(), codec, block_size).unwrap();
    writer.write_all(payload).unwrap();
    writer.finish().unwrap()
}

fn tar(payload: &[u8]) -> Vec<u8> {
    let mut writer = TarWriter::new(Vec::new(), payload.len() as u64).unwrap();
    writer.write_all(payload).unwrap();
    writer.finish().unwrap()
}

fn sidecar(file: &[u8]) -> Vec<u8> {
    let mut writer = ChecksumWriter::new(std::io::sink());
    file.chunks(1000).for_each(|chunk| writer.write_all(chunk).unwrap());
    writer.finish().unwrap().1
}

fn checked(file: &[u8]) -> Checked {
    Checked::new(file.to_vec(), &sidecar(file)).unwrap()
}

const NAME: &str = "layer-under-test";

fn open(source: impl Source + 'static) -> Result<Arc<Layer>> {
    Layer::open(NAME, Arc::new(source)).map(Arc::new)
}

fn contents(layers: Vec<Arc<Layer>>) -> Result<Vec<u8>> {
    let stack = Stack::new(layers)?;
    let mut image = vec![0xEE; stack.size() as usize];
    stack.read_at(&mut image, 0)?;
    Ok(image)
}

fn commit(layer: &Layer) -> Vec<u8> {
    let mut file = Vec::new();
    layer.write_to(&mut file).unwrap();
    file
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap())
}

/// Asserts the rules by which upstream accepts an LSMT file, sharing no code with the crate's reader.
/// Returns the slots as (offset, length, position, zeroed), in sectors.
fn upstream_slots(file: &[u8]) -> Vec<(u64, u64, u64, bool)> {
    let trailer = &file[file.len() - 4096..];
    let magic = hex::decode("4c534d5400010200657e63d29444084ca2d2c8ec4fcfae8a").unwrap();
    assert!(file.starts_with(&magic) && trailer.starts_with(&magic));
    assert_eq!((file[28] & 3, trailer[28] & 7), (3, 6));
    let (index, count) = (u64_at(trailer, 32) as usize, u64_at(trailer, 40) as usize);
    assert!(count <= 1_000_000 && index + 16 * count <= file.len() - 4096);
    let (data_end, mut free_from, mut slots) = (index as u64 / 512, 0, Vec::new());
    for slot in file[index..][..16 * count].chunks(16) {
        let (a, b) = (u64_at(slot, 0), u64_at(slot, 8));
        let (offset, length, position, zeroed) = (a % (1 << 50), a >> 50, b % (1 << 55), b >> 55 & 1 == 1);
        if offset != (1 << 50) - 1 {
            assert!(offset >= free_from && length > 0 && position >= 8);
            assert!(position + if zeroed { 0 } else { length } <= data_end);
            free_from = offset + length;
            slots.push((offset, length, position, zeroed));
        }
    }
    slots
}
