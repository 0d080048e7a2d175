//! Immutable data on local disk, named by its SHA-256: layers and VMM device states.
//!
//! `v1/<digest>` is the data and `v1/<digest>.sums` its block checksums. The sums are synced and named first, so a
//! crash leaves either a whole entry or litter that `retain` removes. Every byte is checked each time it is read.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use overlaybd::{Checked, ChecksumWriter, FileSource, Layer, Source, Stack};
use parking_lot::{Mutex, RwLock};
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;

use crate::error::{Context, Error, Result};
use crate::names::Digest;

const SUMS: &str = "sums";

pub struct Store {
    dir: PathBuf,
    /// Shared by all disks on the same layers, so that a start builds no index.
    disk_stacks: Mutex<HashMap<Vec<Digest>, Arc<Stack>>>,
    /// Held for reading while an entry is being added, so that `retain` takes no live file for litter.
    adding: RwLock<()>,
}

struct Hashing<W> {
    out: W,
    hash: Sha256,
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let written = self.out.write(data)?;
        self.hash.update(&data[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self> {
        let dir = dir.join("v1");
        fs::create_dir_all(&dir).context(|| format!("create {}", dir.display()))?;
        Ok(Self { dir, disk_stacks: Mutex::default(), adding: RwLock::default() })
    }

    /// Stores what `produce` writes. It is on disk when this returns.
    pub fn add(&self, produce: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Digest> {
        let _adding = self.adding.read();
        let action = || format!("write to {}", self.dir.display());
        let data = NamedTempFile::new_in(&self.dir).context(action)?;
        let buffered = BufWriter::with_capacity(1 << 20, data.as_file());
        let mut out = ChecksumWriter::new(Hashing { out: buffered, hash: Sha256::new() });
        produce(&mut out)?;
        let (Hashing { out, hash }, sums) = out.finish().context(action)?;
        out.into_inner().context(action)?;
        let digest = Digest::from(hash);
        self.publish(&digest, data, &sums).context(action)?;
        Ok(digest)
    }

    fn publish(&self, digest: &Digest, data: NamedTempFile, sums: &[u8]) -> io::Result<()> {
        let path = self.dir.join(digest.as_str());
        let mut sums_file = NamedTempFile::new_in(&self.dir)?;
        sums_file.write_all(sums)?;
        for (file, path) in [(sums_file, path.with_extension(SUMS)), (data, path)] {
            file.as_file().sync_all()?;
            file.persist(path)?;
            File::open(&self.dir)?.sync_all()?;
        }
        Ok(())
    }

    fn checked(&self, digest: &Digest, open: fn(&Path) -> io::Result<FileSource>) -> Result<Checked> {
        let path = self.dir.join(digest.as_str());
        open(&path)
            .and_then(|source| Checked::new(source, &fs::read(path.with_extension(SUMS))?))
            .map_err(|source| Error::Stored { digest: digest.clone(), source })
    }

    fn stack(&self, layers: &[Digest], open: fn(&Path) -> io::Result<FileSource>) -> Result<Stack> {
        let layer =
            |digest: &Digest| Ok(Arc::new(Layer::open(digest.as_str(), Arc::new(self.checked(digest, open)?))?));
        Ok(Stack::new(layers.iter().map(layer).collect::<Result<_>>()?)?)
    }

    /// Disks cache their data in the layer files, where siblings share it.
    pub fn disk_stack(&self, layers: &[Digest]) -> Result<Arc<Stack>> {
        if let Some(stack) = self.disk_stacks.lock().get(layers) {
            return Ok(stack.clone());
        }
        let stack = Arc::new(self.stack(layers, FileSource::open)?);
        Ok(self.disk_stacks.lock().entry(layers.to_vec()).or_insert(stack).clone())
    }

    /// Memory images are cached in their view, so their layer files stay out of the page cache.
    pub fn memory_stack(&self, layers: &[Digest]) -> Result<Stack> {
        self.stack(layers, FileSource::open_uncached)
    }

    /// Reads a whole entry of at most `limit` bytes.
    pub fn read(&self, digest: &Digest, limit: u64) -> Result<Vec<u8>> {
        let source = self.checked(digest, FileSource::open)?;
        if source.size() > limit {
            return Err(Error::Invalid { what: "a device state", rule: "the digest of one, not of a layer" });
        }
        let mut data = vec![0; source.size() as usize];
        source.read_exact_at(&mut data, 0).map_err(|source| Error::Stored { digest: digest.clone(), source })?;
        Ok(data)
    }

    pub fn has(&self, digest: &Digest) -> bool {
        let path = self.dir.join(digest.as_str());
        path.exists() && path.with_extension(SUMS).exists()
    }

    /// Deletes everything else.
    pub fn retain(&self, keep: &HashSet<Digest>) -> Result<()> {
        let _alone = self.adding.write();
        self.disk_stacks.lock().clear();
        let action = || format!("clean {}", self.dir.display());
        for entry in fs::read_dir(&self.dir).context(action)? {
            let path = entry.context(action)?.path();
            let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            if !Digest::try_from(stem).is_ok_and(|digest| keep.contains(&digest)) {
                fs::remove_file(path).context(action)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(store: &Store, data: &[u8]) -> Digest {
        store.add(|out| out.write_all(data).context(|| "write")).unwrap()
    }

    #[test]
    fn damage_is_an_error_that_names_the_entry() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let digest = add(&store, b"device state");
        assert_eq!(digest, Digest::of(b"device state"));
        assert_eq!(store.read(&digest, 100).unwrap(), b"device state");

        fs::write(store.dir.join(digest.as_str()), b"device stale").unwrap();
        let error = store.read(&digest, 100).unwrap_err().to_string();
        assert!(error.contains(digest.as_str()), "{error}");
    }

    #[test]
    fn retain_and_failed_adds_leave_only_what_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let (kept, dropped) = (add(&store, b"kept"), add(&store, b"dropped"));
        assert!(store.add(|_| Err(Error::NoFreeUid)).is_err());
        assert_eq!(fs::read_dir(&store.dir).unwrap().count(), 4);

        store.retain(&HashSet::from([kept.clone()])).unwrap();
        assert!(store.has(&kept) && !store.has(&dropped));
        assert_eq!(fs::read_dir(&store.dir).unwrap().count(), 2);
    }
}
