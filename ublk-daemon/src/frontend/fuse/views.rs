//! The views, which are the files on the FUSE mount. Each shows one disk or one memory image.
//!
//! A view is named by its inode number, which is derived from what it shows. The numbers therefore survive a restart of
//! the daemon, and all restores of one snapshot map one inode and share its page cache.

use std::collections::HashMap;
use std::ffi::CStr;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::daemon::MAX_DRIVES;
use fuse_backend_rs::abi::fuse_abi::{Attr, FsOptions, OpenOptions, ROOT_ID, stat64};
use fuse_backend_rs::api::filesystem::{Context, Entry, FileSystem};
use parking_lot::RwLock;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use crate::error::Result;
use crate::frontend::page_cache;
use crate::ids::{BlobId, VmId};
use crate::storage::drive::Drive;
use crate::storage::fault_domain::FaultDomain;
use crate::storage::memory::MemoryImage;
use crate::storage::store::{BlobStore, Trace};

/// Nothing about a view ever changes.
const VALID_FOR: Duration = Duration::from_secs(365 * 86_400);

/// The smallest range that a guest reports as free, which is also the size of the largest folio.
const REPORTED_BLOCK: u64 = 2 << 20;

#[derive(Clone)]
pub(super) enum View {
    Memory(Arc<MemoryImage>),
    Disk(Arc<Drive>),
}

impl View {
    pub fn size(&self) -> u64 {
        match self {
            Self::Memory(image) => image.size(),
            Self::Disk(drive) => drive.size(),
        }
    }
}

pub struct Views {
    mount: PathBuf,
    table: RwLock<HashMap<u64, View>>,
    /// The VMs by the uid of their VMM. Only the uid says whose page fault caused a read of shared memory.
    domains: RwLock<HashMap<u32, (VmId, Arc<FaultDomain>)>>,
}

fn node_id(description: &str) -> u64 {
    let hash = Sha256::digest(description);
    // The top bit keeps the number distinct from the root's.
    u64::from_be_bytes(std::array::from_fn(|index| hash[index])) | 1 << 63
}

fn memory_node(layers: &[BlobId]) -> u64 {
    node_id(&layers.iter().fold("memory".to_owned(), |text, layer| text + " " + layer.as_str()))
}

fn disk_node(vm: &VmId, number: usize) -> u64 {
    node_id(&format!("disk {vm} {number}"))
}

fn traced_node(vm: &VmId) -> u64 {
    node_id(&format!("traced memory {vm}"))
}

impl Views {
    pub fn new(mount: PathBuf) -> Self {
        Self { mount, table: RwLock::default(), domains: RwLock::default() }
    }

    fn path(&self, node: u64) -> PathBuf {
        self.mount.join(node.to_string())
    }

    /// Returns the view of a memory stack. The view and its cached pages remain after its last user has gone.
    pub fn memory(&self, layers: &[BlobId], store: &BlobStore) -> Result<(Arc<MemoryImage>, PathBuf)> {
        let node = memory_node(layers);
        let valid = |table: &HashMap<u64, View>| match table.get(&node) {
            Some(View::Memory(image)) if image.fault().is_none() => Some(image.clone()),
            _ => None,
        };
        if let Some(image) = valid(&self.table.read()) {
            image.note_use();
            return Ok((image, self.path(node)));
        }
        let opened = Arc::new(MemoryImage::open(node, layers, store, None)?);
        let mut table = self.table.write();
        let image = valid(&table).unwrap_or(opened);
        table.insert(node, View::Memory(image.clone()));
        Ok((image, self.path(node)))
    }

    /// Returns a view that shares no cached page with any other, and is removed with its VM.
    pub fn traced_memory(
        &self,
        vm: &VmId,
        layers: &[BlobId],
        store: &BlobStore,
        trace: &Arc<Trace>,
    ) -> Result<(Arc<MemoryImage>, PathBuf)> {
        let node = traced_node(vm);
        let image = Arc::new(MemoryImage::open(node, layers, store, Some(trace))?);
        self.table.write().insert(node, View::Memory(image.clone()));
        Ok((image, self.path(node)))
    }

    pub fn has_memory(&self, layers: &[BlobId]) -> bool {
        self.table.read().contains_key(&memory_node(layers))
    }

    pub fn memory_images(&self) -> Vec<Arc<MemoryImage>> {
        let image = |view: &View| if let View::Memory(image) = view { Some(image.clone()) } else { None };
        self.table.read().values().filter_map(image).collect()
    }

    /// Removes the memory views that no VM maps and that `obsolete` selects, and frees their cached pages.
    pub fn drop_memory(&self, obsolete: impl Fn(&MemoryImage) -> bool) {
        let unused = |view: &View| matches!(view, View::Memory(image) if Arc::strong_count(image) == 1);
        let picked = |view: &View| unused(view) && matches!(view, View::Memory(image) if obsolete(image));
        let nodes: Vec<u64> =
            self.table.read().iter().filter(|(_, view)| picked(view)).map(|(node, _)| *node).collect();
        self.forget(&nodes);
        self.table.write().retain(|node, view| !(unused(view) && nodes.contains(node)));
    }

    /// Frees the cached pages that no VMM maps, in the views that `picked` selects.
    pub fn evict_unmapped_pages(&self, picked: impl Fn(&MemoryImage) -> bool) {
        self.forget(&Vec::from_iter(
            self.memory_images().iter().filter(|image| picked(image)).map(|image| image.inode()),
        ));
    }

    fn forget(&self, nodes: &[u64]) {
        page_cache::drop_pages(&Vec::from_iter(nodes.iter().map(|node| self.path(*node))));
    }

    pub fn add_disk(&self, vm: &VmId, number: usize, drive: Arc<Drive>) -> PathBuf {
        let node = disk_node(vm, number);
        self.table.write().insert(node, View::Disk(drive));
        self.path(node)
    }

    pub fn add_domain(&self, vm: &VmId, uid: u32, domain: Arc<FaultDomain>) {
        self.domains.write().insert(uid, (vm.clone(), domain));
    }

    pub fn remove_vm(&self, vm: &VmId) {
        let traced = traced_node(vm);
        if self.view(traced).is_ok() {
            self.forget(&[traced]);
        }
        for node in (0..=MAX_DRIVES).map(|number| disk_node(vm, number)).chain([traced]) {
            self.table.write().remove(&node);
        }
        self.domains.write().retain(|_, (id, _)| id != vm);
    }

    pub(super) fn domain(&self, uid: u32) -> Option<Arc<FaultDomain>> {
        self.domains.read().get(&uid).map(|(_, domain)| domain.clone())
    }

    pub(super) fn view(&self, node: u64) -> rustix::io::Result<View> {
        self.table.read().get(&node).cloned().ok_or(Errno::NOENT)
    }

    /// Returns the drive behind a view that is to be written. A memory image is immutable, whatever a VMM asks of it.
    pub(super) fn drive(&self, node: u64) -> rustix::io::Result<Arc<Drive>> {
        match self.view(node)? {
            View::Disk(drive) => Ok(drive),
            View::Memory(_) => Err(Errno::ROFS),
        }
    }

    /// A view is open to all: it can be reached only from the one jail that it is mounted into.
    fn attributes(&self, node: u64) -> io::Result<stat64> {
        let (mode, size) = match node {
            ROOT_ID => (libc::S_IFDIR | 0o700, 0),
            _ => (libc::S_IFREG | 0o666, self.view(node)?.size()),
        };
        Ok(Attr { ino: node, size, blocks: size / 512, mode, nlink: 1, blksize: 4096, ..Attr::default() }.into())
    }
}

/// This handles all requests except reads, which may be answered later, and writes, which it would copy once more.
impl FileSystem for Views {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, _: FsOptions) -> io::Result<FsOptions> {
        Ok(FsOptions::ASYNC_READ
            | FsOptions::ASYNC_DIO
            | FsOptions::BIG_WRITES
            | FsOptions::MAX_PAGES
            | FsOptions::PARALLEL_DIROPS)
    }

    fn lookup(&self, _: &Context, _: u64, name: &CStr) -> io::Result<Entry> {
        let inode = name.to_str().ok().and_then(|name| name.parse().ok()).ok_or(Errno::NOENT)?;
        let attr = self.attributes(inode)?;
        Ok(Entry { inode, attr, attr_timeout: VALID_FOR, entry_timeout: VALID_FOR, ..Entry::default() })
    }

    fn getattr(&self, _: &Context, node: u64, _: Option<u64>) -> io::Result<(stat64, Duration)> {
        Ok((self.attributes(node)?, VALID_FOR))
    }

    fn open(&self, _: &Context, node: u64, _: u32, _: u32) -> io::Result<(Option<u64>, OpenOptions, Option<u32>)> {
        let options = match self.view(node)? {
            // Without this, each open would drop the pages of every sibling.
            View::Memory(_) => OpenOptions::KEEP_CACHE,
            // The layer files are cached already, and a write must have reached the top when it is acknowledged.
            View::Disk(_) => OpenOptions::DIRECT_IO,
        };
        Ok((None, options, None))
    }

    fn release(&self, _: &Context, _: u64, _: u32, _: u64, _: bool, _: bool, _: Option<u64>) -> io::Result<()> {
        Ok(())
    }

    fn fsync(&self, _: &Context, node: u64, _: bool, _: u64) -> io::Result<()> {
        match self.view(node)? {
            View::Disk(drive) => Ok(drive.flush()?),
            View::Memory(_) => Ok(()),
        }
    }

    /// QEMU frees the pages that its guest reports only after it has punched a hole for them in its memory file. That
    /// is answered with success and changes nothing: the kernel then empties the range of the page cache, and siblings
    /// read it again. But the kernel would zero a part of a folio under all of them, so that is refused.
    fn fallocate(&self, _: &Context, node: u64, _: u64, mode: u32, offset: u64, length: u64) -> io::Result<()> {
        let is_punch = mode == (FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE).bits();
        if is_punch && (offset | length).is_multiple_of(REPORTED_BLOCK) && matches!(self.view(node)?, View::Memory(_)) {
            return Ok(());
        }
        let drive = self.drive(node)?;
        if !FallocateFlags::from_bits_retain(mode).intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE) {
            return Err(Errno::OPNOTSUPP.into());
        }
        Ok(drive.discard(offset, length)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A running VMM has its files open by these numbers while the daemon is upgraded.
    #[test]
    fn inode_numbers_do_not_change() {
        let layers = BlobId::parse_all(vec!["1".repeat(32), "2".repeat(32)]).unwrap();
        assert_eq!(memory_node(&layers), 0xa713ec43d515b73e);
        assert_eq!(disk_node(&VmId::parse("abc").unwrap(), 1), 0xb3bc78b53d575fab);
    }
}
