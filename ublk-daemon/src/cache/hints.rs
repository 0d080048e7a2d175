//! The slots of chunks that count as used, in a table that reads consult without a lock.
//!
//! A hint is only ever a guess: a read checks what it finds in the slot.

use std::sync::atomic::{AtomicU64, Ordering};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Key;

/// 2 MiB, for 16 GiB of chunks. Two chunks with the same place take turns.
const PLACES: usize = 1 << 18;
/// The part of an entry that comes from the key's hash. The rest is the slot.
const MARK: u64 = u64::MAX << 32;

pub struct Hints(Box<[AtomicU64]>);

impl Default for Hints {
    fn default() -> Self {
        Self(std::iter::repeat_with(AtomicU64::default).take(PLACES).collect())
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

    /// No mark is that of an empty place.
    fn place(&self, key: Key) -> (&AtomicU64, u64) {
        let hash = xxh3_64_with_seed(&key.blob, key.number.into());
        (&self.0[hash as usize % PLACES], hash & MARK | 1 << 63)
    }
}
