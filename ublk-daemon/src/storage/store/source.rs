//! A blob's bytes, wherever they are.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use aenv_proto::daemon::{BlobChunks, BlobData, Chunks, MAX_READ_BYTES};
use overlaybd::{Checked, FileSource, Source};
use parking_lot::{Mutex, RwLock};

use super::{Form, SUMS, Store};
use crate::error::{Error, Result};
use crate::ids::BlobId;
use crate::storage::cache::{self, Cache, Pages};

const RECENT_SOURCES: usize = 16;

/// A stored or remote blob. All its readers share it, so that they can be moved off its file.
pub(super) struct Shared {
    pub id: BlobId,
    pub pages: Pages,
    blob: cache::Blob,
    file: RwLock<Option<Arc<Checked>>>,
    cache: Arc<Cache>,
}

impl Shared {
    /// Reads that are under way finish on the file.
    pub fn leave_file(&self) {
        *self.file.write() = None;
    }

    fn file(&self) -> Option<Arc<Checked>> {
        self.file.read().clone()
    }
}

impl Source for Shared {
    fn size(&self) -> u64 {
        self.blob.size()
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match self.file() {
            Some(file) => file.read_exact_at(buffer, offset),
            None => self.cache.read(self.blob, buffer, offset, self.pages),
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

/// The chunks that one machine has read.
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

impl Store {
    pub(super) fn source(&self, id: &BlobId, pages: Pages) -> Result<(Form, Arc<dyn Source>)> {
        self.open_source(id, pages).map_err(|source| Error::Stored { blob: id.clone(), source })
    }

    pub(super) fn traced_source(&self, id: &BlobId, trace: Option<&Arc<Trace>>) -> Result<Arc<dyn Source>> {
        let (_, source) = self.source(id, Pages::Kept)?;
        Ok(match trace {
            Some(trace) => Arc::new(Traced { id: id.clone(), source, trace: trace.clone() }),
            None => source,
        })
    }

    fn open_source(&self, id: &BlobId, pages: Pages) -> io::Result<(Form, Arc<dyn Source>)> {
        let open = if pages == Pages::Kept { FileSource::open } else { FileSource::open_uncached };
        // Files are opened under the lock, or they could move away in between.
        let index = self.index.lock();
        let entry = index.entries.get(id).ok_or(io::ErrorKind::NotFound)?;
        let (form, size, path) = (entry.form, entry.bytes, self.path(id, entry.form));
        let files = match (entry.source(pages), form) {
            (Some(shared), _) => return Ok((form, shared)),
            (None, Form::Staged | Form::StagedTop) => return Ok((form, Arc::new(open(&path)?))),
            (None, Form::Stored) => Some((open(&path)?, File::open(path.with_extension(SUMS))?)),
            (None, Form::Remote) => None,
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
        let shared = entry.source(pages).unwrap_or_else(|| {
            let (blob, file) = (cache::Blob::new(id, size), file.filter(|_| entry.form == Form::Stored).into());
            Arc::new(Shared { id: id.clone(), pages, blob, file, cache: self.cache.clone() })
        });
        entry.sources[pages as usize] = Arc::downgrade(&shared);
        Ok((entry.form, shared))
    }

    /// Reads a whole blob of at most `limit` bytes.
    pub fn read(&self, id: &BlobId, limit: u64, trace: Option<&Arc<Trace>>) -> Result<Vec<u8>> {
        let source = self.traced_source(id, trace)?;
        if source.size() > limit {
            return Err(Error::Invalid { what: "a device state", rule: "the id of one, not of a layer" });
        }
        read_part(id, &*source, 0..source.size())
    }

    /// Cut short at the blob's end.
    pub fn read_range(&self, id: &BlobId, offset: u64, length: u32) -> Result<BlobData> {
        if length > MAX_READ_BYTES {
            return Err(Error::Invalid { what: "a read of a blob", rule: "of at most 4 MiB" });
        }
        let (form, source) = self.source(id, Pages::Kept)?;
        if !form.is_stored() {
            return Err(Error::NotStored(id.clone()));
        }
        self.keep_open(id);
        let size = source.size();
        let data = read_part(id, &*source, offset.min(size)..offset.saturating_add(length.into()).min(size))?;
        Ok(BlobData { data, size })
    }

    /// An upload is many reads, which should not each load all of the blob's checksums.
    fn keep_open(&self, id: &BlobId) {
        let mut index = self.index.lock();
        if let Some(shared) = index.entries.get(id).and_then(|entry| entry.source(Pages::Kept)) {
            index.being_read.retain(|other| other.id != *id);
            index.being_read.truncate(RECENT_SOURCES - 1);
            index.being_read.push_front(shared);
        }
    }

    pub fn evict(&self, id: &BlobId) -> Result<()> {
        let dropped = rustix::fs::fadvise(self.open_file(id)?, 0, None, rustix::fs::Advice::DontNeed);
        dropped.map_err(|errno| Error::Stored { blob: id.clone(), source: errno.into() })
    }

    /// A stored blob's own file, unchecked.
    pub fn open_file(&self, id: &BlobId) -> Result<File> {
        let index = self.index.lock();
        let file = match index.entries.get(id).map(|entry| entry.form) {
            Some(Form::Stored) => File::open(self.path(id, Form::Stored)),
            Some(Form::Remote) => Err(io::Error::other("it is remote, and has no file")),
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
