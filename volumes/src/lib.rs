//! Volumes: file trees that outlive sandboxes. The API reaches them by path, through a [`Volume`], and a sandbox
//! by connections that are handed to its [`Guest`]. Neither sees how they are stored.
//!
//! No name, link or owner that a client chooses reaches the host's file system. Each volume is a folder:
//!
//! | File | Holds |
//! |---|---|
//! | `<id>/volume.json` | The owner, the name and the token |
//! | `<id>/tree.db` | Names, attributes, link targets, locks and the latest replies, in SQLite |
//! | `<id>/data/<inode>` | A file's bytes |
//! | `<id>/uploads/` | Files that are still arriving |
//!
//! A folder named `<id>.void` is a volume that is half made or half deleted.

mod agents;
mod clients;
mod data;
mod error;
mod inode;
mod locks;
mod names;
mod nfs;
mod open_files;
mod paths;
mod replies;
mod tree;
mod unsynced;
mod upload;
mod volume;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use clients::Clients;
pub use clients::{Grant, Guest};
pub use error::{Error, Result};
pub use inode::{Inode, Kind};
pub use paths::{Entry, Ownership, VolumePath};
pub use upload::Upload;
pub use volume::Volume;

const MAX_VOLUMES: usize = 4096;
const MAX_VOLUME_NAME_BYTES: usize = 128;
/// The most guest calls that run at once. Each takes one of the blocking threads, which the rest of the server needs
/// too.
const CONCURRENT_CALLS: usize = 64;
const RECORD: &str = "volume.json";
const VOID: &str = "void";

#[derive(Clone, Serialize, Deserialize)]
pub struct VolumeInfo {
    pub id: String,
    /// The volume's owner. Each owner has its own namespace of volume names.
    #[serde(default)]
    pub owner: String,
    pub name: String,
    /// A token that gives access to this volume's content, and to nothing else.
    pub token: String,
}

impl VolumeInfo {
    pub fn accepts(&self, token: &[u8]) -> bool {
        self.token.as_bytes().ct_eq(token).into()
    }
}

/// `find`, `get`, `list`, `volume`, `hold`, `admit`, `set_stopped` and `sync_soon` never wait for the disk. The other
/// calls, and those of a [`Volume`], block.
pub struct Volumes {
    dir: PathBuf,
    max_bytes_each: u64,
    by_id: RwLock<HashMap<String, Arc<Volume>>>,
    /// This lock is held while a volume is made, so that no name is given twice.
    creating: Mutex<()>,
    /// How many [`VolumeGuard`]s each volume has.
    holds: Mutex<HashMap<String, usize>>,
    clients: Arc<Clients>,
    workers: Arc<Semaphore>,
    nfs: nfs::Server,
}

/// Keeps a volume from being deleted.
pub struct VolumeGuard {
    volumes: Arc<Volumes>,
    id: String,
}

impl Drop for VolumeGuard {
    fn drop(&mut self) {
        let mut holds = self.volumes.holds.lock();
        if let Some(count) = holds.remove(&self.id).filter(|&count| count > 1) {
            holds.insert(self.id.clone(), count - 1);
        }
    }
}

impl Volumes {
    /// Opens all volumes. `clients` names the clients that have outlived the previous server. The state of any other
    /// client is cleared.
    pub fn open(dir: &Path, max_bytes_each: u64, clients: impl IntoIterator<Item = String>) -> Result<Arc<Self>> {
        let clients = Arc::new(Clients::new(clients));
        // SQLite's integers are signed, and a query adds two sizes.
        let max_bytes_each = max_bytes_each.min(1 << 61);
        let listed: io::Result<Vec<_>> =
            DirBuilder::new().recursive(true).mode(0o700).create(dir).and_then(|()| fs::read_dir(dir)?.collect());
        let mut by_id = HashMap::new();
        for entry in listed.map_err(|error| Error::Folder(dir.into(), error))? {
            let folder = entry.path();
            if folder.extension().is_some_and(|extension| extension == VOID) {
                fs::remove_dir_all(&folder).map_err(|error| Error::Folder(folder, error))?;
            } else if entry.file_name().to_str().is_some_and(|name| hex::decode(name).is_ok()) {
                let record = folder.join(RECORD);
                let info = fs::read(&record).and_then(|text| Ok(serde_json::from_slice::<VolumeInfo>(&text)?));
                let info = info.map_err(|error| Error::Folder(record, error))?;
                by_id.insert(info.id.clone(), Arc::new(Volume::new(info, folder, max_bytes_each, clients.clone())));
            }
        }
        Ok(Arc::new(Self {
            dir: dir.into(),
            max_bytes_each,
            by_id: RwLock::new(by_id),
            creating: Mutex::default(),
            holds: Mutex::default(),
            clients,
            workers: Arc::new(Semaphore::new(CONCURRENT_CALLS)),
            nfs: nfs::Server::new(),
        }))
    }

    pub fn find(&self, owner: &str, name: &str) -> Option<VolumeInfo> {
        self.by_id.read().values().map(|volume| volume.info()).find(|it| it.owner == owner && it.name == name).cloned()
    }

    pub fn get(&self, id: &str) -> Option<VolumeInfo> {
        self.by_id.read().get(id).map(|volume| volume.info().clone())
    }

    /// Lists the volumes of all owners, in no order.
    pub fn all(&self) -> Vec<VolumeInfo> {
        self.by_id.read().values().map(|volume| volume.info().clone()).collect()
    }

    /// Lists the owner's volumes, sorted by name.
    pub fn list(&self, owner: &str) -> Vec<VolumeInfo> {
        let mut all: Vec<_> =
            self.by_id.read().values().map(|volume| volume.info()).filter(|it| it.owner == owner).cloned().collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    pub fn volume(&self, id: &str) -> Result<Arc<Volume>> {
        self.by_id.read().get(id).cloned().ok_or_else(|| Error::UnknownVolume(id.into()))
    }

    /// Starts to sync the changes that guests have made to the volume.
    pub fn sync_soon(&self, id: &str) {
        if let Ok(volume) = self.volume(id) {
            volume.sync_soon();
        }
    }

    pub fn create(&self, owner: &str, name: &str) -> Result<VolumeInfo> {
        let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        if !(1..=MAX_VOLUME_NAME_BYTES).contains(&name.len()) || !name.bytes().all(fits) {
            return Err(Error::VolumeName);
        }
        let _creating = self.creating.lock();
        if self.find(owner, name).is_some() {
            return Err(Error::NameTaken(name.into()));
        }
        if self.by_id.read().len() >= MAX_VOLUMES {
            return Err(Error::TooManyVolumes);
        }
        let (id, token) = (hex::encode(rand::random::<[u8; 10]>()), hex::encode(rand::random::<[u8; 32]>()));
        let info = VolumeInfo { id, owner: owner.into(), name: name.into(), token };
        let folder = self.dir.join(&info.id);
        let draft = folder.with_extension(VOID);
        fs::create_dir(&draft)?;
        Volume::format(&draft)?;
        let mut record = File::create(draft.join(RECORD))?;
        record.write_all(&serde_json::to_vec(&info).map_err(io::Error::from)?)?;
        record.sync_all()?;
        sync(&draft)?;
        fs::rename(&draft, &folder)?;
        let volume = Arc::new(Volume::new(info.clone(), folder, self.max_bytes_each, self.clients.clone()));
        self.by_id.write().insert(info.id.clone(), volume);
        sync(&self.dir)?;
        Ok(info)
    }

    /// Keeps a volume from being deleted. Returns `None` if there is no such volume.
    pub fn hold(self: &Arc<Self>, id: &str) -> Option<VolumeGuard> {
        let mut holds = self.holds.lock();
        self.by_id.read().get(id)?;
        *holds.entry(id.into()).or_default() += 1;
        Some(VolumeGuard { volumes: self.clone(), id: id.into() })
    }

    /// Deletes a volume, unless it is held or `user` names a sandbox that mounts it. No hold changes while `user` runs.
    pub fn delete(&self, id: &str, user: impl FnOnce() -> Option<String>) -> Result<()> {
        // The volume's name stays taken until the volume is known to be gone.
        let creating = self.creating.lock();
        let volume = {
            let holds = self.holds.lock();
            if let Some(sandbox) = user() {
                return Err(Error::Mounted { volume: id.into(), sandbox });
            }
            if holds.contains_key(id) {
                return Err(Error::InUse(id.into()));
            }
            self.by_id.write().remove(id).ok_or_else(|| Error::UnknownVolume(id.into()))?
        };
        let void = self.dir.join(id).with_extension(VOID);
        volume.retire(&void).inspect_err(|_| drop(self.by_id.write().insert(id.into(), volume.clone())))?;
        drop(creating);
        sync(&self.dir)?;
        Ok(fs::remove_dir_all(void)?)
    }
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
