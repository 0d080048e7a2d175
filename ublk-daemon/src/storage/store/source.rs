//! A blob's bytes, wherever they are.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use aenv_proto::daemon::{BlobChunks, BlobData, Chunks, MAX_READ_BYTES};
use overlaybd::{Checked, FileSource, Source};
use parking_lot::{Mutex, RwLock};

use super::{BlobStore, Location, SUMS};
use crate::error::{Error, Result};
use crate::ids::BlobId;
use crate::storage::cache::{self, Cache, PageCache};

const RECENT_SOURCES: usize = 16;

/// A stored or remote blob. All its readers share it, so that they can be moved off its file.
pub(super) struct SharedSource {
    pub id: BlobId,
    pub page_cache: PageCache,
    blob: cache::Blob,
    file: RwLock<Option<Arc<Checked>>>,
    cache: Arc<Cache>,
}

impl SharedSource {
    /// Sends new reads to the cache. Reads that are in progress finish on the file.
    pub fn switch_to_cache(&self) {
        *self.file.write() = None;
    }

    fn file(&self) -> Option<Arc<Checked>> {
        self.file.read().clone()
    }
}

impl Source for SharedSource {
    fn size(&self) -> u64 {
        self.blob.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match self.file() {
            Some(file) => file.read_exact_at(buffer, offset),
            None => self.cache.read(self.blob, buffer, offset, self.page_cache),
        }
    }

    fn prefetch(&self, range: Range<u64>) {
        if self.file().is_none() {
            self.cache.prefetch(self.blob, &[range]);
        }
    }

    fn is_local(&self, range: Range<u64>) -> bool {
        self.file().is_some() || self.cache.holds(self.blob, range)
    }

    fn distrust(&self) {
        self.cache.forget(self.blob);
    }
}

/// The chunks that one VM has read.
#[derive(Default)]
pub struct Trace(Mutex<HashMap<BlobId, BTreeSet<u32>>>);

impl Trace {
    pub fn chunks(&self) -> Chunks {
        let of_blob = |(id, numbers): (&BlobId, &BTreeSet<u32>)| BlobChunks {
            id: id.to_string(),
            numbers: numbers.iter().copied().collect(),
        };
        Chunks { blobs: self.0.lock().iter().map(of_blob).collect() }
    }
}

struct Traced {
    id: BlobId,
    source: Arc<dyn Source>,
    trace: Arc<Trace>,
}

impl Source for Traced {
    fn size(&self) -> u64 {
        self.source.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.source.read_exact_at(buffer, offset)?;
        let numbers = cache::numbers(offset..offset + buffer.len() as u64);
        self.trace.0.lock().entry(self.id.clone()).or_default().extend(numbers);
        Ok(())
    }

    fn prefetch(&self, range: Range<u64>) {
        self.source.prefetch(range);
    }

    fn is_local(&self, range: Range<u64>) -> bool {
        self.source.is_local(range)
    }

    fn distrust(&self) {
        self.source.distrust();
    }
}

impl BlobStore {
    pub(super) fn source(&self, id: &BlobId, page_cache: PageCache) -> Result<(Location, Arc<dyn Source>)> {
        self.open_source(id, page_cache).map_err(|source| Error::Stored { blob: id.clone(), source })
    }

    pub(super) fn traced_source(&self, id: &BlobId, trace: Option<&Arc<Trace>>) -> Result<Arc<dyn Source>> {
        let (_, source) = self.source(id, PageCache::Keep)?;
        Ok(match trace {
            Some(trace) => Arc::new(Traced { id: id.clone(), source, trace: trace.clone() }),
            None => source,
        })
    }

    fn open_source(&self, id: &BlobId, page_cache: PageCache) -> io::Result<(Location, Arc<dyn Source>)> {
        let open = if page_cache == PageCache::Keep { FileSource::open } else { FileSource::open_uncached };
        // Files are opened under the lock, or they could move away in between.
        let index = self.index.lock();
        let entry = index.entries.get(id).ok_or(io::ErrorKind::NotFound)?;
        let (location, size, path) = (entry.location, entry.bytes, self.path(id, entry.location));
        let files = match (entry.source(page_cache), location) {
            (Some(shared), _) => return Ok((location, shared)),
            (None, Location::Staged | Location::StagedTop) => return Ok((location, Arc::new(open(&path)?))),
            (None, Location::Stored) => Some((open(&path)?, File::open(path.with_extension(SUMS))?)),
            (None, Location::Remote) => None,
        };
        drop(index);
        let check = |(data, mut sums): (FileSource, File)| {
            let mut sidecar = Vec::new();
            io::Read::read_to_end(&mut sums, &mut sidecar)?;
            Checked::new(data, &sidecar).map(Arc::new)
        };
        let file = files.map(check).transpose()?;

        let mut index = self.index.lock();
        let entry = index.entries.get_mut(id).ok_or(io::ErrorKind::NotFound)?;
        let shared = entry.source(page_cache).unwrap_or_else(|| {
            let (blob, file) = (cache::Blob::new(id, size), file.filter(|_| entry.location == Location::Stored).into());
            Arc::new(SharedSource { id: id.clone(), page_cache, blob, file, cache: self.cache.clone() })
        });
        entry.sources[page_cache as usize] = Arc::downgrade(&shared);
        Ok((entry.location, shared))
    }

    /// Reads a whole blob of at most `limit` bytes.
    pub fn read(&self, id: &BlobId, limit: u64, trace: Option<&Arc<Trace>>) -> Result<Vec<u8>> {
        let source = self.traced_source(id, trace)?;
        if source.size() > limit {
            return Err(Error::Invalid { what: "a device state", rule: "the id of one, not of a layer" });
        }
        read_part(id, &*source, 0..source.size())
    }

    /// Reads a range of a stored or remote blob. The range is cut short at the blob's end.
    pub fn read_range(&self, id: &BlobId, offset: u64, length: u32) -> Result<BlobData> {
        if length > MAX_READ_BYTES {
            return Err(Error::Invalid { what: "a read of a blob", rule: "of at most 4 MiB" });
        }
        let (location, source) = self.source(id, PageCache::Keep)?;
        if !location.is_stored() {
            return Err(Error::NotStored(id.clone()));
        }
        self.keep_open(id);
        let size = source.size();
        let data = read_part(id, &*source, offset.min(size)..offset.saturating_add(length.into()).min(size))?;
        Ok(BlobData { data, size })
    }

    /// Keeps a blob open between reads, so that an upload does not load all of its checksums for each one.
    fn keep_open(&self, id: &BlobId) {
        let mut index = self.index.lock();
        if let Some(shared) = index.entries.get(id).and_then(|entry| entry.source(PageCache::Keep)) {
            index.being_read.retain(|other| other.id != *id);
            index.being_read.truncate(RECENT_SOURCES - 1);
            index.being_read.push_front(shared);
        }
    }

    pub fn evict(&self, id: &BlobId) -> Result<()> {
        let dropped = rustix::fs::fadvise(self.open_file(id)?, 0, None, rustix::fs::Advice::DontNeed);
        dropped.map_err(|errno| Error::Stored { blob: id.clone(), source: errno.into() })
    }

    /// Opens a stored blob's own file, whose bytes are not verified.
    pub fn open_file(&self, id: &BlobId) -> Result<File> {
        let index = self.index.lock();
        let file = match index.entries.get(id).map(|entry| entry.location) {
            Some(Location::Stored) => File::open(self.path(id, Location::Stored)),
            Some(Location::Remote) => Err(io::Error::other("it is remote, and has no file")),
            Some(_) => return Err(Error::NotStored(id.clone())),
            None => Err(io::ErrorKind::NotFound.into()),
        };
        file.map_err(|source| Error::Stored { blob: id.clone(), source })
    }
}

fn read_part(id: &BlobId, source: &dyn Source, range: Range<u64>) -> Result<Vec<u8>> {
    let mut data = vec![0; (range.end - range.start) as usize];
    source.read_exact_at(&mut data, range.start).map_err(|source| Error::Stored { blob: id.clone(), source })?;
    Ok(data)
}
