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

use self::counter::Tally;
use self::fetches::{Want, Wants};
pub use self::read_context::{Errand, Mode, Patience};
use self::slab::Slab;
use self::slots::Heat;
use crate::error::{Context, Error, Result, unless_absent};
use crate::ids::BlobId;

const CHUNK: usize = CHUNK_BYTES as usize;
/// Read-ahead takes at most this part of the cache at once, and a range that is sure to be read four times as much.
const AHEAD_SHARE: u32 = 16;
/// The chunks at a layer's end that are copied first, as no other is of use without its index.
const INDEX_CHUNKS: u32 = 4;

/// A blob's id as bytes.
pub type Name = [u8; 16];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub blob: Name,
    pub number: u32,
}

/// A blob and its size.
#[derive(Clone, Copy)]
pub struct Blob {
    name: Name,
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

/// The chunks that these bytes lie in.
pub fn numbers(range: Range<u64>) -> Range<u32> {
    if range.is_empty() { 0..0 } else { (range.start / CHUNK_BYTES) as u32..range.end.div_ceil(CHUNK_BYTES) as u32 }
}

/// Whether what is read stays in the host's page cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pages {
    Kept,
    /// For data that is cached further up.
    Dropped,
}

pub struct Cache {
    slab: Slab,
    wants: Wants,
    limit: u64,
    timeout: Duration,
    hits: Tally,
    misses: Tally,
}

impl Cache {
    pub fn open(dir: &Path, limit: u64, timeout: Duration) -> Result<Self> {
        let action = || format!("open {}", dir.display());
        // Its checksums are of another kind, and all that it held is in the store.
        unless_absent(std::fs::remove_dir_all(dir.join("v1"))).context(action)?;
        let slab = Slab::open(&dir.join("v2"), limit).context(action)?;
        let (wants, hits, misses) = Default::default();
        Ok(Self { slab, wants, limit, timeout, hits, misses })
    }

    pub fn describe(&self) -> wire::Cache {
        let (wait_seconds, hits, misses) = (self.timeout.as_secs() as u32, self.hits.total(), self.misses.total());
        wire::Cache { limit_bytes: self.limit, used_bytes: self.slab.used_bytes(), wait_seconds, hits, misses }
    }

    /// What is missing is dealt with as this thread's [`Errand`] says.
    pub fn read(&self, blob: Blob, buffer: &mut [u8], offset: u64, pages: Pages) -> io::Result<()> {
        let end = offset.checked_add(buffer.len() as u64).filter(|end| *end <= blob.size);
        let end = end.ok_or(io::ErrorKind::UnexpectedEof)?;
        // Where a chunk's part goes in the buffer, and where in the chunk it starts.
        let place = |number| {
            let (from, to) = (start_of(number).max(offset), start_of(number + 1).min(end));
            ((from - offset) as usize..(to - offset) as usize, (from - start_of(number)) as usize)
        };
        let lacks = |number, buffer: &mut [u8]| {
            let (part, skip) = place(number);
            let is_here = self.slab.read(blob.key(number), blob.chunk_len(number), &mut buffer[part], skip, pages);
            if is_here {
                self.hits.count(number);
            }
            !is_here
        };
        let mut lacking: Vec<u32> = numbers(offset..end).filter(|&number| lacks(number, buffer)).collect();
        while !lacking.is_empty() {
            let wants = Errand::obtain(blob, &lacking, |numbers| self.ask(blob, numbers))?;
            let began = Instant::now();
            for want in &wants {
                let (part, skip) = place(want.key.number);
                let data = self.wants.wait(want, &wants, began, self.timeout)?;
                buffer[part.clone()].copy_from_slice(&data[skip..skip + part.len()]);
            }
            // The others were cached in between.
            lacking.retain(|&number| wants.iter().all(|want| want.key.number != number) && lacks(number, buffer));
        }
        Ok(())
    }

    fn ask(&self, blob: Blob, numbers: &[u32]) -> Vec<Arc<Want>> {
        numbers.iter().for_each(|number| self.misses.count(*number));
        self.wants.ask(blob, numbers, self.slab.room() / AHEAD_SHARE, |key| self.slab.holds(key))
    }

    /// Sends for chunks that are about to be read, and does not wait.
    pub fn prefetch(&self, blob: Blob, ranges: &[Range<u64>]) {
        if Errand::may_ask() {
            let most = (self.slab.room() / AHEAD_SHARE * 4) as usize;
            let keys = ranges.iter().cloned().flat_map(numbers).take(most).map(|number| blob.key(number));
            self.wants.foresee(keys, |key| self.slab.holds(key));
        }
    }

    pub fn holds(&self, blob: Blob, range: Range<u64>) -> bool {
        numbers(range).all(|number| self.slab.holds(blob.key(number)))
    }

    /// Leaves those of the blob's chunks that are not cached. The others count as just used.
    pub fn keep_lacking(&self, blob: Blob, numbers: &mut Vec<u32>) {
        numbers.retain(|&number| number < blob.chunks() && !self.slab.touch(blob.key(number)));
    }

    /// What is wanted from now on, beginning with all that reads wait for. It ends an earlier stream.
    pub fn subscribe(&self) -> UnboundedReceiver<Vec<Key>> {
        self.wants.subscribe()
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
        // No read waits for the disk, or depends on it.
        chunks().for_each(|(key, chunk)| self.wants.hand_over(key, chunk));
        for (key, chunk) in chunks() {
            if blob.is_some() {
                self.slab.put(key, chunk, Heat::Used, Pages::Kept);
            }
            self.wants.close(key, chunk);
        }
        Ok(())
    }

    pub fn report(&self, id: &BlobId, numbers: &[u32], cause: &str, permanent: bool) {
        let blob = id.bytes();
        numbers.iter().for_each(|&number| self.wants.report(Key { blob, number }, cause, permanent));
    }

    /// Copies in a blob that nobody has asked for, as far as it can be read and fits beside what is in use.
    pub fn take_in(&self, blob: Blob, read: impl Fn(&mut [u8], u64) -> io::Result<()>, pages: Pages) {
        let (mut buffer, index) = (vec![0; CHUNK], blob.chunks().saturating_sub(INDEX_CHUNKS));
        for number in (index..blob.chunks()).chain(0..index) {
            let chunk = &mut buffer[..blob.chunk_len(number)];
            if read(chunk, start_of(number)).is_ok() && !self.slab.put(blob.key(number), chunk, Heat::Cold, pages) {
                break;
            }
        }
    }

    /// Drops all chunks of the blobs that `doomed` picks.
    pub fn forget_all(&self, doomed: impl Fn(&Name) -> bool) {
        self.slab.blobs().into_iter().filter(doomed).for_each(|name| self.slab.forget(&name));
    }

    pub fn forget(&self, blob: Blob) {
        self.slab.forget(&blob.name);
    }

    /// Gives up about this many bytes of the host's disk, if it has them.
    pub fn shed(&self, bytes: u64) {
        self.slab.shed(bytes.div_ceil(CHUNK_BYTES));
    }

    /// To be called every few seconds.
    pub fn tidy(&self) {
        self.slab.drop_pages_again();
        self.wants.prune();
    }
}
