//! Adding a blob, as fast as the page cache takes it.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::sync::Arc;

use overlaybd::Layer;

use super::{BlobStore, Entry, Location};
use crate::error::{Context, Result};
use crate::ids::BlobId;

/// The buffer is small enough to stay in the CPU's cache.
pub(super) const WRITE_BUFFER: usize = 256 << 10;

/// A new blob that cannot be found or deleted until [`Staged::keep`] is called. Dropping it before that removes its
/// file.
pub struct Staged<'a> {
    store: &'a BlobStore,
    id: BlobId,
    entry: Option<Entry>,
}

impl BlobStore {
    pub fn stage(&self, produce: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Staged<'_>> {
        let action = || format!("write to {}", self.staged.display());
        let mut staged = Staged { store: self, id: BlobId::fresh(), entry: Some(Entry::new(Location::Staged, 0)) };
        let file = File::create_new(self.path(&staged.id, Location::Staged)).context(action)?;
        let mut out = BufWriter::with_capacity(WRITE_BUFFER, &file);
        produce(&mut out)?;
        let bytes = out.flush().and_then(|()| file.metadata()).context(action)?.len();
        staged.entry = Some(Entry::new(Location::Staged, bytes));
        Ok(staged)
    }

    /// Stages a sealed top layer by making a hard link to its file.
    pub fn stage_top(&self, top: &Arc<Layer>) -> Result<Staged<'_>> {
        let id = BlobId::fresh();
        fs::hard_link(top.name(), self.path(&id, Location::StagedTop)).context(|| format!("link {}", top.name()))?;
        let entry = Entry { open: Arc::downgrade(top), ..Entry::new(Location::StagedTop, top.data_bytes()) };
        Ok(Staged { store: self, id, entry: Some(entry) })
    }
}

impl Staged<'_> {
    pub fn id(&self) -> &BlobId {
        &self.id
    }

    pub fn bytes(&self) -> u64 {
        self.entry.as_ref().map_or(0, |entry| entry.bytes)
    }

    pub fn keep(mut self) -> BlobId {
        self.store.index.lock().entries.extend(self.entry.take().map(|entry| (self.id.clone(), entry)));
        self.id.clone()
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if let Some(entry) = &self.entry {
            // If this fails, the next daemon lists the file, and it is deleted as unreferenced.
            let _ = fs::remove_file(self.store.path(&self.id, entry.location));
        }
    }
}
