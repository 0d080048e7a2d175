//! Tests of the disk over simulated storage.

mod cases;
mod model;
#[path = "../../../tests/layers/seeds.rs"]
mod seeds;
mod sim;

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use self::seeds::seeds;
use crate::{Disk, Layer, LayerWriter, SECTOR, Stack};

const SECTORS: u64 = 48;
const SIZE: u64 = SECTORS * SECTOR;

/// Sectors filled with their own number and the number of the write. Write 0 stands for zeros.
fn stamped(sectors: Range<u64>, write: u64) -> Vec<u8> {
    let word = |sector: u64| if write == 0 { 0 } else { sector << 32 | write };
    sectors.map(|sector| word(sector).to_le_bytes().repeat(64)).collect::<Vec<_>>().concat()
}

/// The write that each sector came from. Panics on one that is torn, misplaced or garbage.
fn stamps(bytes: &[u8], first: u64) -> Vec<u64> {
    let stamp = |(bytes, sector): (&[u8], u64)| {
        let write = crate::fields::u32_at(bytes, 0).into();
        let owner = u64::from(crate::fields::u32_at(bytes, 4));
        assert!(bytes[8..] == bytes[..504] && owner == if write == 0 { 0 } else { sector }, "garbage in {sector}");
        write
    };
    bytes.chunks(512).zip(first..).map(stamp).collect()
}

fn read_stamps(disk: &Disk, sectors: Range<u64>) -> Vec<u64> {
    let mut bytes = vec![0xEE; (sectors.end - sectors.start) as usize * 512];
    disk.read_at(&mut bytes, sectors.start * SECTOR).unwrap();
    stamps(&bytes, sectors.start)
}

fn stack_stamps(stack: &Stack) -> Vec<u64> {
    let mut bytes = vec![0; SIZE as usize];
    stack.read_at(&mut bytes[..stack.size() as usize], 0).unwrap();
    stamps(&bytes, 0)
}

/// A layer smaller than the disk and mostly full, so that a hole in a top cannot pass for what lies below.
fn lower() -> Arc<Layer> {
    static LAYER: LazyLock<Arc<Layer>> = LazyLock::new(|| {
        let mut writer = LayerWriter::new(Vec::new(), 44 * SECTOR).unwrap();
        writer.write(0, &stamped(0..20, 1)).unwrap();
        writer.write(23 * SECTOR, &stamped(23..44, 1)).unwrap();
        Arc::new(Layer::open("lower", Arc::new(writer.finish().unwrap())).unwrap())
    });
    Arc::clone(&LAYER)
}
