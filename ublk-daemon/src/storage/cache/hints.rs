//! The slots of chunks that count as used, and their checksums, in tables that reads consult without a lock.
//!
//! A hint is only ever a guess: a read checks what it finds in the slot.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{CHUNK, Key};

/// So many bytes have one checksum.
pub const BLOCK: usize = 4096;
const BLOCKS: usize = CHUNK / BLOCK;
/// 2 MiB, for 16 GiB of chunks. Two chunks with the same place take turns.
const PLACES: usize = 1 << 18;
/// The part of an entry that comes from the key's hash. The rest is the slot.
const MARK: u64 = u64::MAX << 32;
/// Checksums take 128 bytes for each place, so their room is made for this many slots at a time.
const SHELF: usize = 512;

pub type Sums = [u64; BLOCKS];
type Shelf = Box<[[AtomicU64; BLOCKS]]>;

pub struct Hints {
    slots: Box<[AtomicU64]>,
    sums: Box<[OnceLock<Shelf>]>,
}

fn filled<T: Default>(count: usize) -> Box<[T]> {
    std::iter::repeat_with(T::default).take(count).collect()
}

impl Default for Hints {
    fn default() -> Self {
        Self { slots: filled(PLACES), sums: filled(PLACES / SHELF) }
    }
}

impl Hints {
    pub fn get(&self, key: Key) -> Option<u32> {
        let (place, mark) = self.place(key);
        let entry = place.load(Ordering::Relaxed);
        (entry & MARK == mark).then_some(entry as u32)
    }

    pub fn set(&self, key: Key, slot: u32) {
        let (place, mark) = self.place(key);
        place.store(mark | u64::from(slot), Ordering::Relaxed);
    }

    pub fn clear(&self, key: Key) {
        self.place(key).0.store(0, Ordering::Relaxed);
    }

    pub fn sums(&self, slot: u32) -> Option<Sums> {
        let shelf = self.sums[slot as usize % PLACES / SHELF].get()?;
        Some(shelf[slot as usize % SHELF].each_ref().map(|sum| sum.load(Ordering::Relaxed)))
    }

    pub fn set_sums(&self, slot: u32, sums: Sums) {
        let shelf = self.sums[slot as usize % PLACES / SHELF].get_or_init(|| filled(SHELF));
        shelf[slot as usize % SHELF].iter().zip(sums).for_each(|(place, sum)| place.store(sum, Ordering::Relaxed));
    }

    /// No mark is that of an empty place.
    fn place(&self, key: Key) -> (&AtomicU64, u64) {
        let hash = xxh3_64_with_seed(&key.blob, key.number.into());
        (&self.slots[hash as usize % PLACES], hash & MARK | 1 << 63)
    }
}
