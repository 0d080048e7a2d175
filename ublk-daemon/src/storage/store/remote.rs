//! Remote blobs, which the server supplies. Each has a local marker, `v1/<id>.remote`, with its size in decimal.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use aenv_proto::daemon::CHUNK_BYTES;
use overlaybd::Source;
use tempfile::NamedTempFile;

use super::{BlobStore, Entry, Location};
use crate::error::{Context, Error, Result};
use crate::ids::BlobId;
use crate::storage::cache::{self, PageCache};

const MAX_BYTES: u64 = 1 << 44;
/// A layer ends with its index, and a compressed one with 4 bytes for each block. The layer's size divided by this
/// covers most such tails.
const TAIL_SHARE: u64 = 512;
const MAX_TAIL: u64 = 1 << 20;

pub(super) fn size_in(marker: &Path) -> io::Result<Option<u64>> {
    Ok(String::from_utf8_lossy(&fs::read(marker)?).trim().parse().ok().filter(|size| *size <= MAX_BYTES))
}

impl BlobStore {
    /// Marks these blobs, given with their sizes, as remote. It is safe to repeat.
    pub fn mark_remote(&self, blobs: &[(BlobId, u64)]) -> Result<()> {
        let mut due = Vec::new();
        for (id, size) in blobs {
            match self.location_and_size(id).ok() {
                _ if *size > MAX_BYTES => return Err(Error::Invalid { what: "a blob", rule: "of at most 16 TiB" }),
                Some((Location::Staged | Location::StagedTop, _)) => return Err(Error::NotStored(id.clone())),
                Some((_, here)) if here != *size => {
                    return Err(Error::WrongSize { blob: id.clone(), here, said: *size });
                }
                Some((Location::Remote, _)) => {}
                _ => due.push((id, *size)),
            }
        }
        if due.is_empty() {
            return Ok(());
        }
        due.iter().for_each(|(id, size)| self.copy_to_cache(id, *size));

        let _marking = self.marking.lock();
        self.write_markers(&due).context(|| format!("write to {}", self.stored.display()))?;
        for (id, size) in due {
            let mut index = self.index.lock();
            let entry = index.entries.entry(id.clone()).or_insert_with(|| Entry::new(Location::Remote, size));
            let former = std::mem::replace(&mut entry.location, Location::Remote);
            // Closing a deleted file can take long, so the names outlast the descriptors.
            entry.sources.iter().filter_map(|source| source.upgrade()).for_each(|source| source.switch_to_cache());
            drop(index);
            if former == Location::Stored {
                self.remove_files(id, former)?;
            }
        }
        Ok(())
    }

    /// Copies a stored blob into the cache. What cannot be read here is fetched when it is needed.
    fn copy_to_cache(&self, id: &BlobId, size: u64) {
        let is_cached_above =
            self.index.lock().entries.get(id).and_then(|entry| entry.source(PageCache::Evict)).is_some();
        if let Ok((Location::Stored, source)) = self.source(id, PageCache::Keep) {
            let read = |chunk: &mut [u8], offset| {
                cache::ReadContext::default().run(cache::OnMiss::Fail, || source.read_exact_at(chunk, offset))
            };
            let page_cache = if is_cached_above { PageCache::Evict } else { PageCache::Keep };
            self.cache.copy_in(cache::Blob::new(id, size), read, page_cache);
        }
    }

    /// All markers are written before any is synced, so that one commit of the file system's journal covers them.
    fn write_markers(&self, blobs: &[(&BlobId, u64)]) -> io::Result<()> {
        let write = |(_, size): &(&BlobId, u64)| {
            let mut file = NamedTempFile::new_in(&self.stored)?;
            file.write_all(format!("{size}\n").as_bytes()).map(|()| file.into_temp_path())
        };
        let written = blobs.iter().map(write).collect::<io::Result<Vec<_>>>()?;
        written.iter().try_for_each(|path| File::open(path)?.sync_all())?;
        for (path, (id, _)) in written.into_iter().zip(blobs) {
            path.persist(self.path(id, Location::Remote))?;
        }
        File::open(&self.stored)?.sync_all()
    }

    pub fn remote(&self, id: &BlobId) -> Option<cache::Blob> {
        let entry = self.location_and_size(id).ok();
        entry.filter(|(location, _)| *location == Location::Remote).map(|(_, size)| cache::Blob::new(id, size))
    }

    /// Returns whether the whole blob can be read without a fetch.
    pub fn is_local(&self, id: &BlobId) -> bool {
        self.remote(id).is_none_or(|blob| self.cache.holds(blob, 0..blob.size()))
    }

    /// Requests a blob that is about to be read whole.
    pub fn prefetch(&self, id: &BlobId) {
        if let Some(blob) = self.remote(id) {
            self.cache.prefetch(blob, std::slice::from_ref(&(0..blob.size())));
        }
    }

    /// Marks the chunks that hold a layer's header and index as recently used.
    pub fn touch_ends(&self, layer: &BlobId) {
        if let Some(blob) = self.remote(layer) {
            let tail = cache::numbers(blob.size().saturating_sub(MAX_TAIL)..blob.size());
            self.cache.retain_missing(blob, &mut tail.chain([0]).collect());
        }
    }

    /// Requests in one batch the chunks that opening these layers would read one by one.
    pub fn prefetch_ends<'a>(&self, layers: impl IntoIterator<Item = &'a BlobId>) {
        let is_open =
            |id: &BlobId| self.index.lock().entries.get(id).is_some_and(|entry| entry.open.strong_count() > 0);
        for blob in layers.into_iter().filter(|id| !is_open(id)).filter_map(|id| self.remote(id)) {
            let size = blob.size();
            // If the last chunk is cached, the whole index probably is, and a guess would fetch only data.
            let is_known = self.cache.holds(blob, size.saturating_sub(1)..size);
            let tail = if is_known { 0 } else { (size / TAIL_SHARE).clamp(CHUNK_BYTES / 4, MAX_TAIL) };
            self.cache.prefetch(blob, &[0..size.min(1), size.saturating_sub(tail)..size]);
        }
    }
}
