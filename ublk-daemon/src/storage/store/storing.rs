//! Making blobs survive a power cut: checksums, syncs, and the move out of the staging folder.
//!
//! Data and sums are both synced before either has its name, so a stored blob is whole or lacks a file.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::path::Path;

use aenv_proto::daemon::BLOBS_STORED_AT_ONCE;
use overlaybd::ChecksumWriter;
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use super::stage::WRITE_BUFFER;
use super::{BlobStore, Entry, Location, SUMS};
use crate::error::{Context, Error, Result, unless_absent};
use crate::ids::BlobId;

impl BlobStore {
    /// Makes these blobs durable, and calls `moved` for each that was not stored before.
    pub fn store(&self, blobs: &[BlobId], mut moved: impl FnMut(&BlobId)) -> Result<()> {
        for id in blobs {
            let lock = self.index.lock().entries.get(id).map(|entry| entry.storing.clone()).unwrap_or_default();
            let _storing = lock.lock();
            let (location, bytes) = self.location_and_size(id)?;
            let staged = self.path(id, location);
            let bytes = match location {
                Location::Stored | Location::Remote => continue,
                Location::Staged => self.store_in_place(id, &staged)?,
                Location::StagedTop => self.store_copy(id, bytes, |out| {
                    self.layer(id)?.write_to(out)?;
                    self.unless_lost(id, File::open(&staged).context(|| format!("open {id}"))?, written_back)
                })?,
            };
            self.enter(id, bytes);
            unless_absent(fs::remove_file(&staged)).context(|| format!("remove {}", staged.display()))?;
            moved(id);
        }
        Ok(())
    }

    /// Makes all blobs durable before the daemon exits. Failures are only logged.
    pub fn store_all(&self) {
        let ids = Mutex::new(Vec::from_iter(self.index.lock().entries.keys().cloned()));
        let store_some = || {
            for id in std::iter::from_fn(|| ids.lock().pop()) {
                if let Err(error) = self.store(&[id], |_| ()) {
                    tracing::warn!("a blob will be lost when the host restarts: {error}");
                }
            }
        };
        std::thread::scope(|scope| (0..BLOBS_STORED_AT_ONCE).for_each(|_| drop(scope.spawn(store_some))));
    }

    /// Stores one layer that equals `run`, and returns it with its size.
    pub fn merge(&self, run: &[BlobId]) -> Result<(BlobId, u64)> {
        let stack = self.stack_of(run, |id| self.layer(id))?;
        let expected = stack.data_ranges().map(|range| range.end - range.start).sum();
        // A failed write-back of a staged layer shows only after the layer has been read.
        let valid = |id: &BlobId| {
            let location =
                self.location_and_size(id).ok().map(|(location, _)| location).filter(|location| !location.is_stored());
            let staged = location.and_then(|location| File::open(self.path(id, location)).ok());
            staged.map_or(Ok(()), |file| self.unless_lost(id, file, written_back))
        };
        let id = BlobId::fresh();
        let bytes = self.store_copy(&id, expected, |out| {
            stack.write_merged(out)?;
            run.iter().try_for_each(valid)
        })?;
        self.enter(&id, bytes);
        Ok((id, bytes))
    }

    fn enter(&self, id: &BlobId, bytes: u64) {
        self.index.lock().replace(id, Some(Entry::new(Location::Stored, bytes)));
    }

    fn store_in_place(&self, id: &BlobId, staged: &Path) -> Result<u64> {
        let action = || format!("store {id}");
        let file = File::open(staged).context(action)?;
        let mut summed = ChecksumWriter::new(io::sink());
        let bytes = io::copy(&mut BufReader::with_capacity(WRITE_BUFFER, &file), &mut summed).context(action)?;
        self.unless_lost(id, file, File::sync_all)?;
        self.publish(id, staged, &summed.finish().context(action)?.1).context(action)?;
        Ok(bytes)
    }

    fn store_copy(
        &self,
        id: &BlobId,
        expected: u64,
        produce: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<u64> {
        self.require_space(expected)?;
        let action = || format!("store {id}");
        let data = NamedTempFile::new_in(&self.stored).context(action)?;
        let mut out = ChecksumWriter::new(BufWriter::with_capacity(WRITE_BUFFER, data.as_file()));
        produce(&mut out)?;
        let (_, sums) = out.finish().context(action)?;
        data.as_file().sync_all().and_then(|()| self.publish(id, data.path(), &sums)).context(action)?;
        Ok(data.as_file().metadata().context(action)?.len())
    }

    fn publish(&self, id: &BlobId, data: &Path, sums: &[u8]) -> io::Result<()> {
        let path = self.path(id, Location::Stored);
        let mut sums_file = NamedTempFile::new_in(&self.stored)?;
        sums_file.write_all(sums)?;
        sums_file.as_file().sync_all()?;
        unless_absent(fs::remove_file(&path))?;
        sums_file.persist(path.with_extension(SUMS))?;
        fs::hard_link(data, path)?;
        File::open(&self.stored)?.sync_all()
    }

    /// The kernel reports a failed write-back once, and may then serve holes in place of the data. A second attempt
    /// would give those checksums, so the blob is dropped, and whatever needs it fails by its name.
    fn unless_lost(&self, id: &BlobId, staged: File, check: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let Err(source) = check(&staged) else { return Ok(()) };
        self.delete(id)?;
        Err(Error::Stored { blob: id.clone(), source })
    }
}

/// Reports a failed write-back, and starts none.
fn written_back(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the call touches no memory of ours.
    match unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WAIT_BEFORE) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
