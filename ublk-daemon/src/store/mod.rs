//! Immutable data on local disk: layers and VMM device states, together called blobs.
//!
//! A capture leaves a blob in `staged/<boot id>`, unsynced and without checksums. There it survives a killed daemon,
//! and after a power cut it is in the folder of another boot, which nobody reads. Later it moves to `v1/<id>`, with its
//! block checksums in `v1/<id>.sums`, and every byte is checked each time it is read.

mod stage;
mod storing;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use overlaybd::{Checked, FileSource, Layer, Source, Stack};
use parking_lot::Mutex;

pub use self::stage::Staged;
use crate::error::{Context, Error, Result, unless_absent};
use crate::names::BlobId;

const SUMS: &str = "sums";
const TOP: &str = "top";
const RECENT_STACKS: usize = 64;
/// Left free for the writes of running guests and for the catalog.
const RESERVE: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    /// A disk's top, sealed in place: a sparse file as long as the disk.
    StagedTop,
    Staged,
    Stored,
}

struct Entry {
    form: Form,
    bytes: u64,
    open: Weak<Layer>,
}

#[derive(Default)]
struct Index {
    entries: HashMap<BlobId, Entry>,
    /// The last used at the back. Machines on the same layers share a stack, and their starts build no index.
    stacks: VecDeque<(Vec<BlobId>, Arc<Stack>)>,
}

impl Index {
    /// Changes or removes an entry. Stacks that are made from now on do not use its old file.
    fn replace(&mut self, id: &BlobId, entry: Option<Entry>) -> Option<Entry> {
        self.stacks.retain(|(layers, _)| !layers.contains(id));
        match entry {
            Some(entry) => self.entries.insert(id.clone(), entry),
            None => self.entries.remove(id),
        }
    }
}

pub struct Store {
    stored: PathBuf,
    staged: PathBuf,
    index: Mutex<Index>,
    /// Held while blobs move, so that each does so once.
    storing: Mutex<()>,
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").context(|| "read the boot id")?;
        Self::open_in_boot(dir, boot.trim()).context(|| format!("open {}", dir.display()))
    }

    fn open_in_boot(dir: &Path, boot: &str) -> io::Result<Self> {
        let (stored, staged) = (dir.join("v1"), dir.join("staged").join(boot));
        fs::create_dir_all(&stored).and_then(|()| fs::create_dir_all(&staged))?;
        for folder in fs::read_dir(dir.join("staged"))? {
            let folder = folder?.path();
            if folder != staged {
                fs::remove_dir_all(folder)?;
            }
        }
        let mut entries = HashMap::new();
        for file in fs::read_dir(&stored)?.chain(fs::read_dir(&staged)?) {
            let path = file?.path();
            let id = BlobId::try_from(path.file_stem().unwrap_or_default().to_string_lossy().into_owned()).ok();
            let extension = path.extension().and_then(|extension| extension.to_str());
            let form = match (path.starts_with(&stored), extension) {
                (true, Some(SUMS)) if path.with_extension("").exists() => continue,
                (true, None) if path.with_extension(SUMS).exists() => Some(Form::Stored),
                (false, None) => Some(Form::Staged),
                (false, Some(TOP)) => Some(Form::StagedTop),
                _ => None,
            };
            match id.zip(form) {
                Some((id, form)) if !entries.contains_key(&id) => {
                    let metadata = fs::metadata(path)?;
                    let bytes = metadata.len().min(metadata.blocks() * 512);
                    entries.insert(id, Entry { form, bytes, open: Weak::new() });
                }
                // What a move that was cut short left behind.
                _ => fs::remove_file(path)?,
            }
        }
        Ok(Self { stored, staged, index: Index { entries, ..Index::default() }.into(), storing: Mutex::default() })
    }

    fn path(&self, id: &BlobId, form: Form) -> PathBuf {
        match form {
            Form::StagedTop => self.staged.join(id.as_str()).with_extension(TOP),
            Form::Staged => self.staged.join(id.as_str()),
            Form::Stored => self.stored.join(id.as_str()),
        }
    }

    fn source(&self, id: &BlobId, open: fn(&Path) -> io::Result<FileSource>) -> Result<(Form, Arc<dyn Source>)> {
        let attempt = || -> io::Result<(Form, Arc<dyn Source>)> {
            // Under the lock, or the file could move away in between.
            let index = self.index.lock();
            let form = index.entries.get(id).ok_or(io::ErrorKind::NotFound)?.form;
            let file = open(&self.path(id, form))?;
            drop(index);
            Ok(match form {
                Form::Stored => {
                    (form, Arc::new(Checked::new(file, &fs::read(self.path(id, form).with_extension(SUMS))?)?))
                }
                _ => (form, Arc::new(file)),
            })
        };
        attempt().map_err(|source| Error::Stored { blob: id.clone(), source })
    }

    pub fn layer(&self, id: &BlobId) -> Result<Arc<Layer>> {
        if let Some(layer) = self.index.lock().entries.get(id).and_then(|entry| entry.open.upgrade()) {
            return Ok(layer);
        }
        let (form, source) = self.source(id, FileSource::open)?;
        let layer = Arc::new(Layer::open(id.as_str(), source)?);
        if let Some(entry) = self.index.lock().entries.get_mut(id).filter(|entry| entry.form == form) {
            entry.open = Arc::downgrade(&layer);
        }
        Ok(layer)
    }

    /// Its data is cached in the layer files, where all stacks on those layers share it.
    pub fn stack(&self, layers: &[BlobId]) -> Result<Arc<Stack>> {
        {
            let stacks = &mut self.index.lock().stacks;
            if let Some(found) = stacks.iter().position(|(ids, _)| ids == layers).and_then(|at| stacks.remove(at)) {
                let stack = found.1.clone();
                stacks.push_back(found);
                return Ok(stack);
            }
        }
        let stack = Arc::new(Stack::new(layers.iter().map(|id| self.layer(id)).collect::<Result<_>>()?)?);
        let mut index = self.index.lock();
        let is_current =
            |(id, layer)| index.entries.get(id).is_some_and(|entry| entry.open.as_ptr() == Arc::as_ptr(layer));
        if layers.iter().zip(stack.layers()).all(is_current) {
            if index.stacks.len() == RECENT_STACKS {
                index.stacks.pop_front();
            }
            index.stacks.push_back((layers.to_vec(), stack.clone()));
        }
        Ok(stack)
    }

    /// For an image that is cached whole in its view, and so should not be in its layer files too.
    pub fn uncached_stack(&self, layers: &[BlobId]) -> Result<Arc<Stack>> {
        let layer =
            |id: &BlobId| Ok(Arc::new(Layer::open(id.as_str(), self.source(id, FileSource::open_uncached)?.1)?));
        Ok(Arc::new(Stack::new(layers.iter().map(layer).collect::<Result<_>>()?)?))
    }

    /// Reads a whole blob of at most `limit` bytes.
    pub fn read(&self, id: &BlobId, limit: u64) -> Result<Vec<u8>> {
        let (_, source) = self.source(id, FileSource::open)?;
        if source.size() > limit {
            return Err(Error::Invalid { what: "a device state", rule: "the id of one, not of a layer" });
        }
        let mut data = vec![0; source.size() as usize];
        source.read_exact_at(&mut data, 0).map_err(|source| Error::Stored { blob: id.clone(), source })?;
        Ok(data)
    }

    pub fn require(&self, id: &BlobId) -> Result<()> {
        self.form_and_size(id).map(drop)
    }

    fn form_and_size(&self, id: &BlobId) -> Result<(Form, u64)> {
        let found = self.index.lock().entries.get(id).map(|entry| (entry.form, entry.bytes));
        found.ok_or_else(|| Error::Stored { blob: id.clone(), source: io::ErrorKind::NotFound.into() })
    }

    /// With their sizes.
    pub fn list(&self) -> Vec<(BlobId, u64)> {
        self.index.lock().entries.iter().map(|(id, entry)| (id.clone(), entry.bytes)).collect()
    }

    pub fn delete(&self, id: &BlobId) -> Result<()> {
        let Some(entry) = self.index.lock().replace(id, None) else { return Ok(()) };
        let path = self.path(id, entry.form);
        let removed =
            [path.with_extension(SUMS), path].iter().try_for_each(|file| unless_absent(fs::remove_file(file)));
        removed.context(|| format!("delete {id}"))
    }

    pub fn require_room(&self, bytes: u64) -> Result<()> {
        let space = rustix::fs::statvfs(&self.stored).context(|| format!("look at {}", self.stored.display()))?;
        if space.f_bavail.saturating_mul(space.f_frsize) < bytes + RESERVE {
            return Err(Error::DiskFull(self.stored.clone()));
        }
        Ok(())
    }
}
