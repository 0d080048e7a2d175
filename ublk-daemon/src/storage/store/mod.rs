//! Immutable data on local disk: layers and VMM device states, together called blobs.
//!
//! A capture leaves a blob in `staged/<boot id>`, unsynced and without checksums. There it survives a killed daemon,
//! and after a power cut it is in the folder of another boot, which nobody reads. Later it moves to `v1/<id>`, with its
//! block checksums in `v1/<id>.sums`, and every byte is checked each time it is read. Once the server can supply
//! it, only a marker stays, and it is read through the cache.

mod layers;
mod remote;
mod source;
mod stage;
mod storing;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use aenv_proto::daemon::Blob;
use overlaybd::{Layer, Stack};
use parking_lot::Mutex;

use self::source::SharedSource;
pub use self::source::Trace;
pub use self::stage::Staged;
use crate::error::{Context, Error, Result, unless_absent};
use crate::ids::BlobId;
use crate::storage::cache::{self, Cache, PageCache};

const SUMS: &str = "sums";
const TOP: &str = "top";
const REMOTE: &str = "remote";
/// The disk space that stays free for the writes of running guests and for the catalog.
pub const RESERVE: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Location {
    /// A disk's top, sealed in place: a sparse file as long as the disk.
    StagedTop,
    Staged,
    Stored,
    Remote,
}

impl Location {
    fn is_stored(self) -> bool {
        matches!(self, Self::Stored | Self::Remote)
    }
}

struct Entry {
    location: Location,
    bytes: u64,
    open: Weak<Layer>,
    /// There is one source for each [`PageCache`] setting.
    sources: [Weak<SharedSource>; 2],
    /// This is held while the blob moves out of staging, so that it moves once.
    storing: Arc<Mutex<()>>,
}

impl Entry {
    fn new(location: Location, bytes: u64) -> Self {
        Self { location, bytes, open: Weak::new(), sources: Default::default(), storing: Arc::default() }
    }

    fn source(&self, page_cache: PageCache) -> Option<Arc<SharedSource>> {
        self.sources[page_cache as usize].upgrade()
    }
}

#[derive(Default)]
struct Index {
    entries: HashMap<BlobId, Entry>,
    /// The recently used stacks, newest last. VMs on the same layers share a stack, so their starts build no index.
    stacks: VecDeque<(Vec<BlobId>, Arc<Stack>)>,
    being_read: VecDeque<Arc<SharedSource>>,
}

impl Index {
    fn recent_stack(&mut self, layers: &[BlobId]) -> Option<Arc<Stack>> {
        let found = self.stacks.remove(self.stacks.iter().position(|(ids, _)| ids == layers)?)?;
        let stack = found.1.clone();
        self.stacks.push_back(found);
        Some(stack)
    }

    /// Changes or removes an entry. Stacks that are made from now on do not use its old file.
    fn replace(&mut self, id: &BlobId, entry: Option<Entry>) -> Option<Entry> {
        self.stacks.retain(|(layers, _)| !layers.contains(id));
        self.being_read.retain(|source| source.id != *id);
        match entry {
            Some(entry) => self.entries.insert(id.clone(), entry),
            None => self.entries.remove(id),
        }
    }
}

pub struct BlobStore {
    pub cache: Arc<Cache>,
    stored: PathBuf,
    staged: PathBuf,
    index: Mutex<Index>,
    /// This is held while a remote marker and its entry change.
    marking: Mutex<()>,
}

impl BlobStore {
    pub fn open(dir: &Path, cache: Cache) -> Result<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").context(|| "read the boot id")?;
        Self::open_in_boot(dir, boot.trim(), cache).context(|| format!("open {}", dir.display()))
    }

    fn open_in_boot(dir: &Path, boot: &str, cache: Cache) -> io::Result<Self> {
        let (stored, staged) = (dir.join("v1"), dir.join("staged").join(boot));
        fs::create_dir_all(&stored).and_then(|()| fs::create_dir_all(&staged))?;
        for folder in fs::read_dir(dir.join("staged"))? {
            let folder = folder?.path();
            if folder != staged {
                fs::remove_dir_all(folder)?;
            }
        }
        let mut files = fs::read_dir(&stored)?
            .chain(fs::read_dir(&staged)?)
            .map(|file| Ok(file?.path()))
            .collect::<io::Result<Vec<_>>>()?;
        // The first location that is found for a blob counts, so remote markers come first.
        files.sort_by_key(|path| path.extension().is_none_or(|extension| extension != REMOTE));
        let mut entries: HashMap<BlobId, Entry> = HashMap::new();
        for path in files {
            let id = BlobId::try_from(path.file_stem().unwrap_or_default().to_string_lossy().into_owned()).ok();
            let known = id.as_ref().and_then(|id| entries.get(id)).map(|entry| entry.location);
            let extension = path.extension().and_then(|extension| extension.to_str());
            let entry = match (path.starts_with(&stored), extension) {
                (true, Some(SUMS)) if known != Some(Location::Remote) && path.with_extension("").exists() => continue,
                _ if known.is_some() => None,
                (true, Some(REMOTE)) => remote::size_in(&path)?.map(|size| Entry::new(Location::Remote, size)),
                (true, None) if path.with_extension(SUMS).exists() => {
                    Some(Entry::new(Location::Stored, path.metadata()?.len()))
                }
                (false, None) => Some(Entry::new(Location::Staged, path.metadata()?.len())),
                (false, Some(TOP)) => Some(Entry::new(Location::StagedTop, path.metadata()?.blocks() * 512)),
                _ => None,
            };
            match id.zip(entry) {
                Some((id, entry)) => drop(entries.insert(id, entry)),
                // An interrupted move left this file behind.
                None => fs::remove_file(path)?,
            }
        }
        let remote: HashSet<_> =
            entries.iter().filter(|(_, entry)| entry.location == Location::Remote).map(|(id, _)| id.bytes()).collect();
        cache.forget_all(|name| !remote.contains(name));
        let (cache, index) = (cache.into(), Index { entries, ..Index::default() }.into());
        Ok(Self { cache, stored, staged, index, marking: Mutex::default() })
    }

    fn path(&self, id: &BlobId, location: Location) -> PathBuf {
        match location {
            Location::StagedTop => self.staged.join(id.as_str()).with_extension(TOP),
            Location::Staged => self.staged.join(id.as_str()),
            Location::Stored => self.stored.join(id.as_str()),
            Location::Remote => self.stored.join(id.as_str()).with_extension(REMOTE),
        }
    }

    pub fn require(&self, id: &BlobId) -> Result<()> {
        self.location_and_size(id).map(drop)
    }

    fn location_and_size(&self, id: &BlobId) -> Result<(Location, u64)> {
        let found = self.index.lock().entries.get(id).map(|entry| (entry.location, entry.bytes));
        found.ok_or_else(|| Error::Stored { blob: id.clone(), source: io::ErrorKind::NotFound.into() })
    }

    pub fn list(&self) -> Vec<Blob> {
        let listed = |(id, entry): (&BlobId, &Entry)| Blob {
            id: id.to_string(),
            bytes: entry.bytes,
            remote: entry.location == Location::Remote,
        };
        self.index.lock().entries.iter().map(listed).collect()
    }

    pub fn delete(&self, id: &BlobId) -> Result<()> {
        let marking = self.marking.lock();
        let Some(entry) = self.index.lock().replace(id, None) else { return Ok(()) };
        // Only a marker is removed under the lock, since a large file is slow to remove.
        let marking = Some(marking).filter(|_| entry.location == Location::Remote);
        let removed = self.remove_files(id, entry.location);
        drop(marking);
        self.cache.forget(cache::Blob::new(id, entry.bytes));
        removed
    }

    fn remove_files(&self, id: &BlobId, location: Location) -> Result<()> {
        let path = self.path(id, location);
        let removed =
            [path.with_extension(SUMS), path].iter().try_for_each(|file| unless_absent(fs::remove_file(file)));
        removed.context(|| format!("delete {id}"))
    }

    fn free_bytes(&self) -> Result<u64> {
        let space = rustix::fs::statvfs(&self.stored).context(|| format!("look at {}", self.stored.display()))?;
        Ok(space.f_bavail.saturating_mul(space.f_frsize))
    }

    /// Returns how much of the disk is free beyond its reserve.
    pub fn spare_bytes(&self) -> Result<u64> {
        Ok(self.free_bytes()?.saturating_sub(RESERVE))
    }

    /// Fails unless the disk has `bytes` to spare. Cached chunks are evicted to make space, as they can be fetched
    /// again.
    pub fn require_space(&self, bytes: u64) -> Result<()> {
        let lack = || self.free_bytes().map(|free| (bytes + RESERVE).saturating_sub(free));
        match lack()? {
            0 => return Ok(()),
            // An eviction that cannot free enough would only leave a cold cache on a full disk.
            lacking if lacking <= self.cache.describe().used_bytes => self.cache.reclaim(lacking + RESERVE / 2),
            _ => {}
        }
        if lack()? == 0 { Ok(()) } else { Err(Error::DiskFull(self.stored.clone())) }
    }
}
