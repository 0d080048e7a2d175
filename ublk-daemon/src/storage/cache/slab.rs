//! The cache's two files: `chunks`, a sparse row of 64 KiB slots, and `headers`, with an entry for each slot.
//!
//! An entry has the blob's id (16 bytes), the chunk's number and its length (u32 each, little-endian; a length of zero
//! marks a free slot), and a rapidhash V3 (u64) of each 4 KiB, whose secrets come from the XXH3 of those three. Every
//! read checks it. So nothing is synced and no lock is held during I/O: a race with eviction, a power cut and a damaged
//! disk all end in a miss.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use aenv_proto::daemon::CHUNK_BYTES;
use parking_lot::Mutex;
use rapidhash::v3::{RapidSecrets, rapidhash_v3_seeded};
use rustix::fs::{Advice, FallocateFlags};
use xxhash_rust::xxh3::xxh3_64;

use super::hints::{BLOCK, Hints, Sums};
use super::slots::{Heat, Slots};
use super::{BlobKey, CHUNK, Key, PageCache, start_of};
use crate::storage::store::RESERVE;

const LABEL: usize = 24;
const HEADER: usize = LABEL + size_of::<Sums>();
const SLOT_COST: u64 = (CHUNK + HEADER) as u64;
/// The files stop growing well before the store would have them shrink.
const LEFT_FREE: u64 = 2 * RESERVE;

type Header = [u8; HEADER];

pub struct Slab {
    chunks: File,
    /// The same file, without the kernel's read-ahead.
    uncached: File,
    headers: File,
    capacity: u32,
    slots: Mutex<Slots>,
    hints: Arc<Hints>,
    /// How many chunks the host's disk last had room for.
    usable_chunks: AtomicU32,
    /// Slots that may have been dirty when their pages were to be dropped.
    dirty_slots: Mutex<HashSet<u32>>,
}

fn label(key: Key, len: usize) -> [u8; LABEL] {
    let mut label = [0; LABEL];
    label[..16].copy_from_slice(&key.blob);
    label[16..20].copy_from_slice(&key.number.to_le_bytes());
    label[20..].copy_from_slice(&(len as u32).to_le_bytes());
    label
}

fn key_in(header: &Header) -> Option<Key> {
    let (blob, rest) = header.split_first_chunk()?;
    let key = Key { blob: *blob, number: u32::from_le_bytes(*rest.first_chunk()?) };
    (header[20..LABEL] != [0; 4]).then_some(key)
}

/// Returns the checksum of each block.
fn sums(label: &[u8], data: &[u8]) -> impl Iterator<Item = u64> {
    let secrets = RapidSecrets::seed(xxh3_64(label));
    data.chunks(BLOCK).map(move |block| rapidhash_v3_seeded(block, &secrets))
}

fn header_at(slot: u32) -> u64 {
    u64::from(slot) * HEADER as u64
}

impl Slab {
    /// Opens the files, and keeps as much of their content as `limit` allows.
    pub fn open(dir: &Path, limit: u64) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let open = |name| File::options().read(true).write(true).create(true).truncate(false).open(dir.join(name));
        let (chunks, uncached, headers) = (open("chunks")?, open("chunks")?, open("headers")?);
        rustix::fs::fadvise(&uncached, 0, None, Advice::Random)?;

        let capacity = u32::try_from(limit.saturating_sub(BLOCK as u64) / SLOT_COST).unwrap_or(u32::MAX);
        let (mut reader, mut header) = (BufReader::with_capacity(1 << 20, &headers), [0; HEADER]);
        let written = chunks.metadata()?.len().div_ceil(CHUNK_BYTES).min(capacity.into());
        let found: Vec<_> =
            (0..written).map_while(|_| reader.read_exact(&mut header).ok().map(|()| key_in(&header))).collect();
        chunks.set_len(start_of(found.len() as u32))?;
        headers.set_len(header_at(found.len() as u32))?;
        let (hints, dirty_slots): (Arc<Hints>, _) = Default::default();
        let slots = Slots::new(capacity, found, hints.clone()).into();
        Ok(Self { chunks, uncached, headers, capacity, slots, hints, usable_chunks: capacity.into(), dirty_slots })
    }

    pub fn used_bytes(&self) -> u64 {
        u64::from(self.slots.lock().count()) * SLOT_COST
    }

    /// Returns how many chunks the cache can hold at present.
    pub fn usable_chunks(&self) -> u32 {
        self.usable_chunks.load(Ordering::Relaxed)
    }

    pub fn blobs(&self) -> Vec<BlobKey> {
        self.slots.lock().blobs()
    }

    pub fn holds(&self, key: Key) -> bool {
        self.slots.lock().find(key).is_some()
    }

    pub fn touch(&self, key: Key) -> bool {
        self.slots.lock().touch(key).is_some()
    }

    /// Fills `out` from `skip` bytes into a chunk of `len` bytes, and tells whether it could.
    pub fn read(&self, key: Key, len: usize, out: &mut [u8], skip: usize, page_cache: PageCache) -> bool {
        let hint = self.hints.get(key);
        let Some(slot) = hint.or_else(|| self.slots.lock().touch(key)) else { return false };
        let mut read = |kept| self.read_slot((slot, &kept), &label(key, len), len, (out, skip), page_cache);
        let is_valid =
            hint.and_then(|slot| read(self.hints.sums(slot)?)).or_else(|| read(self.load_sums(slot)?)).is_some();
        if !is_valid {
            self.hints.clear(key);
            let damaged = self.slots.lock().take_if_in(key, slot);
            damaged.into_iter().for_each(|slot| self.free(slot));
        } else if page_cache == PageCache::Evict {
            self.drop_pages(slot);
        }
        is_valid
    }

    fn load_sums(&self, slot: u32) -> Option<Sums> {
        let mut header = [0; HEADER];
        self.headers.read_exact_at(&mut header, header_at(slot)).ok()?;
        let kept = std::array::from_fn(|block| u64::from_le_bytes(header[LABEL..].as_chunks().0[block]));
        self.hints.set_sums(slot, kept);
        Some(kept)
    }

    /// Reads and verifies a part of a slot. Blocks that are needed only in part pass through a buffer on the stack.
    fn read_slot(
        &self,
        (slot, kept): (u32, &Sums),
        label: &[u8],
        len: usize,
        wanted: (&mut [u8], usize),
        page_cache: PageCache,
    ) -> Option<()> {
        let file = if page_cache == PageCache::Keep { &self.chunks } else { &self.uncached };
        let read = |data: &mut [u8], at: usize| {
            file.read_exact_at(data, start_of(slot) + at as u64).ok()?;
            sums(label, data).zip(&kept[at / BLOCK..]).all(|(sum, kept)| sum == *kept).then_some(())
        };
        let (mut out, mut at) = wanted;
        while !out.is_empty() {
            let (skip, whole) = (at % BLOCK, out.len() - out.len() % BLOCK);
            let is_aligned = skip == 0 && whole != 0;
            let part = out.split_off_mut(..if is_aligned { whole } else { out.len().min(BLOCK - skip) })?;
            if is_aligned {
                read(part, at)?;
            } else {
                let block = &mut [0; BLOCK][..BLOCK.min(len - (at - skip))];
                read(block, at - skip)?;
                part.copy_from_slice(&block[skip..skip + part.len()]);
            }
            at += part.len();
        }
        Some(())
    }

    /// Stores a chunk, and returns whether it is cached now. A cold chunk displaces only cold chunks of other blobs.
    pub fn put(&self, key: Key, data: &[u8], heat: Heat, page_cache: PageCache) -> bool {
        self.holds(key) || self.take_slot(key, heat).is_some_and(|slot| self.fill(slot, key, data, heat, page_cache))
    }

    fn take_slot(&self, key: Key, heat: Heat) -> Option<u32> {
        let space = rustix::fs::fstatvfs(&self.chunks);
        let may_grow = space.is_ok_and(|space| space.f_bavail.saturating_mul(space.f_frsize) > LEFT_FREE);
        let mut slots = self.slots.lock();
        self.usable_chunks.store(if may_grow { self.capacity } else { slots.count() }, Ordering::Relaxed);
        may_grow.then(|| slots.take_free()).flatten().or_else(|| match heat {
            Heat::Hot => slots.take_coldest(),
            Heat::Cold => slots.take_cold(&key.blob),
        })
    }

    fn fill(&self, slot: u32, key: Key, data: &[u8], heat: Heat, page_cache: PageCache) -> bool {
        let label = label(key, data.len());
        let mut header: Vec<u8> = label.into_iter().chain(sums(&label, data).flat_map(u64::to_le_bytes)).collect();
        header.resize(HEADER, 0);
        let is_written = self.chunks.write_all_at(data, start_of(slot)).is_ok()
            && self.headers.write_all_at(&header, header_at(slot)).is_ok();
        if !(is_written && self.slots.lock().fill(slot, key, heat)) {
            self.free(slot);
        } else if page_cache == PageCache::Evict {
            self.drop_pages(slot);
        }
        is_written
    }

    pub fn forget(&self, blob: &BlobKey) {
        let slots = self.slots.lock().take_all(blob);
        slots.into_iter().for_each(|slot| self.free(slot));
    }

    pub fn reclaim(&self, chunks: u64) {
        (0..chunks).map_while(|_| self.slots.lock().take_coldest()).for_each(|slot| self.free(slot));
    }

    /// Empties a slot. Errors are ignored, since they cost only space that the limit allows for.
    fn free(&self, slot: u32) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(&self.chunks, punch, start_of(slot), CHUNK_BYTES);
        let _ = self.headers.write_all_at(&[0; HEADER], header_at(slot));
        self.slots.lock().release(slot);
    }

    /// Drops a whole slot from the page cache, as it may be one folio. For dirty pages this only starts the write-back.
    fn drop_pages(&self, slot: u32) {
        self.evict_pages(slot);
        self.dirty_slots.lock().insert(slot);
    }

    pub fn drop_pages_again(&self) {
        let slots = std::mem::take(&mut *self.dirty_slots.lock());
        slots.into_iter().for_each(|slot| self.evict_pages(slot));
    }

    fn evict_pages(&self, slot: u32) {
        let _ = rustix::fs::fadvise(&self.uncached, start_of(slot), NonZeroU64::new(CHUNK_BYTES), Advice::DontNeed);
    }
}
