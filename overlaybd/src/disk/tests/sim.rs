//! A directory in memory with a page cache, which can fail or crash at any call that changes something.
//!
//! It promises only that a sector is written whole and that a successful sync stores what came before it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rand::prelude::*;

use crate::disk::storage::{Directory, Epoch, StoredFile};

pub const INJECTED: &str = "injected fault";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The call fails, perhaps after doing part or all of its work. Later calls succeed.
    Error,
    /// The process dies in the call. The cache survives.
    Kill,
    /// The host dies in the call. Any subset of the unsynced changes survives, in any order.
    PowerCut,
}

#[derive(Clone)]
enum Change {
    /// Never crosses a sector boundary.
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Change {
    fn apply(&self, bytes: &mut Vec<u8>, gap_filler: u8) {
        match self {
            Self::Write(at, data) => {
                bytes.resize(bytes.len().max(at + data.len()), gap_filler);
                bytes[*at..at + data.len()].copy_from_slice(data);
            }
            Self::Resize(len) => bytes.resize(*len, 0),
        }
    }
}

#[derive(Default)]
struct Inode {
    cached: Vec<u8>,
    stored: Vec<u8>,
    unsynced: Vec<Change>,
}

impl Inode {
    fn change(&mut self, change: Change) {
        change.apply(&mut self.cached, 0);
        self.unsynced.push(change);
    }

    fn drop_cache(&mut self) {
        self.cached = self.stored.clone();
        self.unsynced.iter().for_each(|change| change.apply(&mut self.cached, 0));
    }
}

type Names = BTreeMap<String, usize>;
/// Names that change together, and the inode that each then has.
type Relink = Vec<(String, Option<usize>)>;

fn apply_relink(names: &mut Names, relink: &Relink) {
    for (name, inode) in relink {
        match inode {
            Some(inode) => names.insert(name.clone(), *inode),
            None => names.remove(name),
        };
    }
}

pub struct Host {
    rng: SmallRng,
    inodes: Vec<Inode>,
    names: Names,
    stored_names: Names,
    unsynced_names: Vec<Relink>,
    parent_synced: bool,
    boot: u8,
    can_release: bool,
    /// The fault, and how many calls succeed before it.
    pub plan: Option<(Fault, u64)>,
    pub crashed: Option<Fault>,
    pub syncs: u64,
    pub reads: u64,
    pub bytes_written: u64,
}

impl Host {
    /// Whether this call is the one that fails. Calls after a crash fail before they do anything.
    fn strikes(&mut self) -> io::Result<bool> {
        match &mut self.plan {
            _ if self.crashed.is_some() => outcome(true).map(|()| true),
            Some((fault, 0)) => {
                self.crashed = Some(*fault).filter(|&fault| fault != Fault::Error);
                self.plan = None;
                Ok(true)
            }
            Some((_, calls)) => {
                *calls -= 1;
                Ok(false)
            }
            None => Ok(false),
        }
    }

    fn relink(&mut self, relink: Relink) {
        apply_relink(&mut self.names, &relink);
        self.unsynced_names.push(relink);
    }

    /// Prepares for a new process, and first applies the power cut if that was the fault.
    pub fn restart(&mut self) {
        if self.crashed.take() != Some(Fault::PowerCut) {
            return;
        }
        self.boot += 1;
        let survival = *[0.0, 0.3, 0.7, 0.95, 1.0].choose(&mut self.rng).unwrap();
        for inode in &mut self.inodes {
            inode.unsynced.shuffle(&mut self.rng);
            for change in inode.unsynced.drain(..).filter(|_| self.rng.random_bool(survival)) {
                change.apply(&mut inode.stored, 0xA5);
            }
            inode.drop_cache();
        }
        for relink in self.unsynced_names.drain(..).filter(|_| self.rng.random()) {
            apply_relink(&mut self.stored_names, &relink);
        }
        if !self.parent_synced && self.rng.random() {
            self.stored_names.clear();
        }
        self.names = self.stored_names.clone();
    }

    pub fn wipe(&mut self) {
        self.names.clear();
        self.stored_names.clear();
        self.unsynced_names.clear();
    }

    pub fn file(&mut self, name: &str) -> &mut Vec<u8> {
        &mut self.inodes[self.names[name]].cached
    }
}

fn outcome(struck: bool) -> io::Result<()> {
    if struck { Err(io::Error::new(io::ErrorKind::StorageFull, INJECTED)) } else { Ok(()) }
}

type Hook = Box<dyn FnMut() + Send>;

#[derive(Clone)]
pub struct Sim {
    host: Arc<Mutex<Host>>,
    /// Runs after each sync of a file, standing in for a thread that works during a flush.
    pub after_sync: Arc<Mutex<Option<Hook>>>,
}

impl Sim {
    pub fn new(seed: u64) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let host = Host {
            can_release: rng.random_bool(0.8),
            rng,
            inodes: Vec::new(),
            names: Names::new(),
            stored_names: Names::new(),
            unsynced_names: Vec::new(),
            parent_synced: false,
            boot: 1,
            plan: None,
            crashed: None,
            syncs: 0,
            reads: 0,
            bytes_written: 0,
        };
        Self { host: Arc::new(Mutex::new(host)), after_sync: Arc::default() }
    }

    pub fn host(&self) -> MutexGuard<'_, Host> {
        self.host.lock()
    }

    /// Runs a call that either completes or, if the fault hits it, has no effect.
    fn atomically<T>(&self, call: impl FnOnce(&mut Host) -> T) -> io::Result<T> {
        let mut host = self.host();
        outcome(host.strikes()?)?;
        Ok(call(&mut host))
    }

    fn handle(&self, inode: usize) -> Arc<dyn StoredFile> {
        Arc::new(SimFile { sim: self.clone(), inode })
    }
}

impl Directory for Sim {
    fn name(&self) -> &str {
        "sim"
    }

    fn epoch(&self) -> Epoch {
        [self.host().boot; _]
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.host().names.keys().cloned().collect())
    }

    fn create(&self, file: &str) -> io::Result<Arc<dyn StoredFile>> {
        let inode = self.atomically(|host| {
            if !host.names.contains_key(file) {
                host.relink(vec![(file.to_owned(), Some(host.inodes.len()))]);
                host.inodes.push(Inode::default());
            }
            let inode = host.names[file];
            host.inodes[inode].change(Change::Resize(0));
            inode
        })?;
        Ok(self.handle(inode))
    }

    fn open(&self, file: &str) -> io::Result<Arc<dyn StoredFile>> {
        Ok(self.handle(*self.host().names.get(file).ok_or(io::ErrorKind::NotFound)?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.atomically(|host| host.relink(vec![(to.to_owned(), Some(host.names[from])), (from.to_owned(), None)]))
    }

    fn remove(&self, file: &str) -> io::Result<()> {
        self.atomically(|host| host.relink(vec![(file.to_owned(), None)]))
    }

    fn sync(&self) -> io::Result<()> {
        self.atomically(|host| {
            host.syncs += 1;
            host.stored_names = host.names.clone();
            host.unsynced_names.clear();
        })
    }

    fn sync_parent(&self) -> io::Result<()> {
        self.atomically(|host| {
            host.syncs += 1;
            host.parent_synced = true;
        })
    }
}

struct SimFile {
    sim: Sim,
    inode: usize,
}

impl StoredFile for SimFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.sim.host().inodes[self.inode].cached.len() as u64)
    }

    fn read(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let mut host = self.sim.host();
        host.reads += 1;
        crate::Source::read_exact_at(&host.inodes[self.inode].cached, buf, offset)
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        let host = &mut *self.sim.host();
        let struck = host.strikes()?;
        let (inode, offset) = (&mut host.inodes[self.inode], offset as usize);
        let mut len = data.len();
        if struck && host.rng.random_bool(0.7) {
            // An append can stop at any byte, an overwrite only between sectors.
            let unit = if offset >= inode.cached.len() { 1 } else { 512 };
            len = host.rng.random_range(0..=len) / unit * unit;
        }
        host.bytes_written += len as u64;
        for (sector, at) in data[..len].chunks(512).zip((offset..).step_by(512)) {
            assert!(at % 512 + sector.len() <= 512);
            inode.change(Change::Write(at, sector.to_vec()));
        }
        outcome(struck)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.sim.atomically(|host| host.inodes[self.inode].change(Change::Resize(size as usize)))
    }

    fn release(&self, offset: u64, len: u64) -> io::Result<()> {
        let can_release = self.sim.host().can_release;
        if can_release { self.write(&vec![0; len as usize], offset) } else { Ok(()) }
    }

    fn sync(&self) -> io::Result<()> {
        let struck = {
            let host = &mut *self.sim.host();
            let struck = host.strikes()?;
            outcome(host.crashed.is_some())?;
            host.syncs += 1;
            let inode = &mut host.inodes[self.inode];
            // Like Linux, a failed sync forgets the pages it could not write, and may or may not evict them.
            for change in inode.unsynced.drain(..) {
                if !struck || matches!(change, Change::Resize(_)) || host.rng.random() {
                    change.apply(&mut inode.stored, 0);
                }
            }
            if struck && host.rng.random() {
                inode.drop_cache();
            }
            struck
        };
        if let Some(hook) = &mut *self.sim.after_sync.lock() {
            hook();
        }
        outcome(struck)
    }

    fn drop_cache(&self) -> io::Result<()> {
        self.sim.atomically(|host| host.inodes[self.inode].drop_cache())
    }
}
