//! The chunks of remote blobs: a bounded cache on local disk, and the reads that wait for what it lacks.

mod counter;
mod fetches;
mod hints;
mod read_context;
mod slab;
mod slots;
#[cfg(test)]
pub mod tests;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_proto::daemon::{self as wire, CHUNK_BYTES};
use tokio::sync::mpsc::UnboundedReceiver;

use self::counter::StripedCounter;
use self::fetches::{Fetch, PendingFetches};
pub use self::read_context::{Cancellation, OnMiss, ReadContext};
use self::slab::Slab;
use self::slots::Heat;
use crate::error::{Context, Error, Result, unless_absent};
use crate::ids::BlobId;

const CHUNK: usize = CHUNK_BYTES as usize;
/// Read-ahead takes at most the cache's size divided by this. A prefetch of a known range may take four times as much.
const AHEAD_SHARE: u32 = 16;
/// The chunks at a layer's end that are copied first, as no other is of use without its index.
const INDEX_CHUNKS: u32 = 4;

/// A blob's id as bytes.
pub type BlobKey = [u8; 16];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub blob: BlobKey,
    pub number: u32,
}

/// A blob and its size.
#[derive(Clone, Copy)]
pub struct Blob {
    name: BlobKey,
    size: u64,
}

impl Blob {
    pub fn new(id: &BlobId, size: u64) -> Self {
        Self { name: id.bytes(), size }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    fn key(&self, number: u32) -> Key {
        Key { blob: self.name, number }
    }

    fn chunks(&self) -> u32 {
        self.size.div_ceil(CHUNK_BYTES) as u32
    }

    fn chunk_len(&self, number: u32) -> usize {
        self.size.saturating_sub(start_of(number)).min(CHUNK_BYTES) as usize
    }
}

fn start_of(number: u32) -> u64 {
    u64::from(number) * CHUNK_BYTES
}

/// Returns the numbers of the chunks that these bytes lie in.
pub fn numbers(range: Range<u64>) -> Range<u32> {
    if range.is_empty() { 0..0 } else { (range.start / CHUNK_BYTES) as u32..range.end.div_ceil(CHUNK_BYTES) as u32 }
}

/// Whether what is read stays in the host's page cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PageCache {
    Keep,
    /// The pages are dropped after the read, because a layer above caches the data.
    Evict,
}

pub struct Cache {
    slab: Slab,
    fetches: PendingFetches,
    limit: u64,
    timeout: Duration,
    hits: StripedCounter,
    misses: StripedCounter,
}

impl Cache {
    pub fn open(dir: &Path, limit: u64, timeout: Duration) -> Result<Self> {
        let action = || format!("open {}", dir.display());
        // The first format has other checksums, and all that it cached can be fetched again.
        unless_absent(std::fs::remove_dir_all(dir.join("v1"))).context(action)?;
        let slab = Slab::open(&dir.join("v2"), limit).context(action)?;
        let (fetches, hits, misses) = Default::default();
        Ok(Self { slab, fetches, limit, timeout, hits, misses })
    }

    pub fn describe(&self) -> wire::Cache {
        let (wait_seconds, hits, misses) = (self.timeout.as_secs() as u32, self.hits.total(), self.misses.total());
        wire::Cache { limit_bytes: self.limit, used_bytes: self.slab.used_bytes(), wait_seconds, hits, misses }
    }

    /// Reads from a blob. This thread's [`ReadContext`] decides what happens when a chunk is missing.
    pub fn read(&self, blob: Blob, buffer: &mut [u8], offset: u64, page_cache: PageCache) -> io::Result<()> {
        let end = offset.checked_add(buffer.len() as u64).filter(|end| *end <= blob.size);
        let end = end.ok_or(io::ErrorKind::UnexpectedEof)?;
        // This gives a chunk's range in the buffer, and the offset in the chunk at which that range starts.
        let place = |number| {
            let (from, to) = (start_of(number).max(offset), start_of(number + 1).min(end));
            ((from - offset) as usize..(to - offset) as usize, (from - start_of(number)) as usize)
        };
        let lacks = |number, buffer: &mut [u8]| {
            let (part, skip) = place(number);
            let is_here = self.slab.read(blob.key(number), blob.chunk_len(number), &mut buffer[part], skip, page_cache);
            if is_here {
                self.hits.increment(number);
            }
            !is_here
        };
        let mut lacking: Vec<u32> = numbers(offset..end).filter(|&number| lacks(number, buffer)).collect();
        while !lacking.is_empty() {
            let fetches = ReadContext::obtain(blob, &lacking, |numbers| self.ask(blob, numbers))?;
            let began = Instant::now();
            for fetch in &fetches {
                let (part, skip) = place(fetch.key.number);
                let data = self.fetches.wait(fetch, &fetches, began, self.timeout)?;
                buffer[part.clone()].copy_from_slice(&data[skip..skip + part.len()]);
            }
            // The others were cached in between.
            lacking.retain(|&number| fetches.iter().all(|fetch| fetch.key.number != number) && lacks(number, buffer));
        }
        Ok(())
    }

    fn ask(&self, blob: Blob, numbers: &[u32]) -> Vec<Arc<Fetch>> {
        numbers.iter().for_each(|number| self.misses.increment(*number));
        self.fetches.ask(blob, numbers, self.slab.usable_chunks() / AHEAD_SHARE, |key| self.slab.holds(key))
    }

    /// Requests chunks that are about to be read, and does not wait for them.
    pub fn prefetch(&self, blob: Blob, ranges: &[Range<u64>]) {
        if ReadContext::may_fetch() {
            let most = (self.slab.usable_chunks() / AHEAD_SHARE * 4) as usize;
            let keys = ranges.iter().cloned().flat_map(numbers).take(most).map(|number| blob.key(number));
            self.fetches.prefetch(keys, |key| self.slab.holds(key));
        }
    }

    pub fn holds(&self, blob: Blob, range: Range<u64>) -> bool {
        numbers(range).all(|number| self.slab.holds(blob.key(number)))
    }

    /// Keeps in `numbers` only the chunks that are not cached. The cached ones are marked as recently used.
    pub fn retain_missing(&self, blob: Blob, numbers: &mut Vec<u32>) {
        numbers.retain(|&number| number < blob.chunks() && !self.slab.touch(blob.key(number)));
    }

    /// Returns the stream of chunk requests, which begins with all that are pending. It ends any earlier stream.
    pub fn subscribe(&self) -> UnboundedReceiver<Vec<Key>> {
        self.fetches.subscribe()
    }

    /// A blob without a `size` has been deleted, and only reads that were under way get its chunks.
    pub fn deliver(&self, id: &BlobId, size: Option<u64>, numbers: &[u32], data: &[u8]) -> Result<()> {
        let blob = size.map(|size| Blob::new(id, size));
        let fits = |(number, chunk): (&u32, &[u8])| blob.is_none_or(|blob| blob.chunk_len(*number) == chunk.len());
        if numbers.len() != data.len().div_ceil(CHUNK) || !numbers.iter().zip(data.chunks(CHUNK)).all(fits) {
            return Err(Error::Invalid { what: "a delivery", rule: "exactly the chunks that it names" });
        }
        let name = id.bytes();
        let chunks = || numbers.iter().map(|&number| Key { blob: name, number }).zip(data.chunks(CHUNK));
        // Waiting reads get their data first, so that none of them depends on the cache's disk.
        chunks().for_each(|(key, chunk)| self.fetches.hand_over(key, chunk));
        for (key, chunk) in chunks() {
            if blob.is_some() {
                self.slab.put(key, chunk, Heat::Hot, PageCache::Keep);
            }
            self.fetches.close(key, chunk);
        }
        Ok(())
    }

    pub fn report(&self, id: &BlobId, numbers: &[u32], cause: &str, permanent: bool) {
        let blob = id.bytes();
        numbers.iter().for_each(|&number| self.fetches.report(Key { blob, number }, cause, permanent));
    }

    /// Copies in a blob that nobody has asked for, as far as it can be read and fits beside what is in use.
    pub fn copy_in(&self, blob: Blob, read: impl Fn(&mut [u8], u64) -> io::Result<()>, page_cache: PageCache) {
        let (mut buffer, index) = (vec![0; CHUNK], blob.chunks().saturating_sub(INDEX_CHUNKS));
        for number in (index..blob.chunks()).chain(0..index) {
            let chunk = &mut buffer[..blob.chunk_len(number)];
            if read(chunk, start_of(number)).is_ok() && !self.slab.put(blob.key(number), chunk, Heat::Cold, page_cache)
            {
                break;
            }
        }
    }

    /// Drops all chunks of the blobs that `unwanted` picks.
    pub fn forget_all(&self, unwanted: impl Fn(&BlobKey) -> bool) {
        self.slab.blobs().into_iter().filter(unwanted).for_each(|name| self.slab.forget(&name));
    }

    pub fn forget(&self, blob: Blob) {
        self.slab.forget(&blob.name);
    }

    /// Frees about this many bytes of the host's disk, if the cache holds that many.
    pub fn reclaim(&self, bytes: u64) {
        self.slab.reclaim(bytes.div_ceil(CHUNK_BYTES));
    }

    /// Drops leftover pages and stale requests. Call this every few seconds.
    pub fn maintain(&self) {
        self.slab.drop_pages_again();
        self.fetches.prune();
    }
}
