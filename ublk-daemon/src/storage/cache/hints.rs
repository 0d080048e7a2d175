//! The slots of recently used chunks, and their checksums, in tables that reads consult without a lock.
//!
//! A hint is only ever a guess: a read checks what it finds in the slot.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{CHUNK, Key};

/// The number of bytes that one checksum covers.
pub const BLOCK: usize = 4096;
const BLOCKS: usize = CHUNK / BLOCK;
/// The table takes 2 MiB and covers 16 GiB of chunks. Two chunks in the same bucket displace each other.
const BUCKETS: usize = 1 << 18;
/// The part of an entry that comes from the key's hash. The rest is the slot.
const MARK: u64 = u64::MAX << 32;
/// Checksums take 128 bytes for each slot, so their memory is allocated for this many slots at a time.
const SLOTS_PER_GROUP: usize = 512;

pub type Sums = [u64; BLOCKS];
type SumGroup = Box<[[AtomicU64; BLOCKS]]>;

pub struct Hints {
    slots: Box<[AtomicU64]>,
    sums: Box<[OnceLock<SumGroup>]>,
}

fn filled<T: Default>(count: usize) -> Box<[T]> {
    std::iter::repeat_with(T::default).take(count).collect()
}

impl Default for Hints {
    fn default() -> Self {
        Self { slots: filled(BUCKETS), sums: filled(BUCKETS / SLOTS_PER_GROUP) }
    }
}

impl Hints {
    pub fn get(&self, key: Key) -> Option<u32> {
        let (bucket, mark) = self.bucket(key);
        let entry = bucket.load(Ordering::Relaxed);
        (entry & MARK == mark).then_some(entry as u32)
    }

    pub fn set(&self, key: Key, slot: u32) {
        let (bucket, mark) = self.bucket(key);
        bucket.store(mark | u64::from(slot), Ordering::Relaxed);
    }

    pub fn clear(&self, key: Key) {
        self.bucket(key).0.store(0, Ordering::Relaxed);
    }

    pub fn sums(&self, slot: u32) -> Option<Sums> {
        let group = self.sums[slot as usize % BUCKETS / SLOTS_PER_GROUP].get()?;
        Some(group[slot as usize % SLOTS_PER_GROUP].each_ref().map(|sum| sum.load(Ordering::Relaxed)))
    }

    pub fn set_sums(&self, slot: u32, sums: Sums) {
        let group = self.sums[slot as usize % BUCKETS / SLOTS_PER_GROUP].get_or_init(|| filled(SLOTS_PER_GROUP));
        group[slot as usize % SLOTS_PER_GROUP]
            .iter()
            .zip(sums)
            .for_each(|(bucket, sum)| bucket.store(sum, Ordering::Relaxed));
    }

    /// Returns a key's bucket and mark. The top bit keeps every mark distinct from an empty bucket.
    fn bucket(&self, key: Key) -> (&AtomicU64, u64) {
        let hash = xxh3_64_with_seed(&key.blob, key.number.into());
        (&self.slots[hash as usize % BUCKETS], hash & MARK | 1 << 63)
    }
}
