//! A stack of memory layers, as the file that VMMs map.

use std::ops::Range;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use overlaybd::Stack;
use parking_lot::{Mutex, RwLock};
use rustix::io::Errno;
use tokio::sync::watch;

use crate::error::{Error, Result};
use crate::helper::Job;
use crate::names::BlobId;
use crate::store::Store;

/// A helper's job travels as one argument, of at most 128 KiB. Reading in by blocks of this size keeps the list short.
const READ_IN_BLOCKS: u64 = 4096;
/// How long after its last restore an image that nobody maps is still worth its cached pages.
const KEPT_FOR: Duration = Duration::from_secs(30);

pub struct MemoryImage {
    inode: u64,
    layers: Vec<BlobId>,
    template: AtomicBool,
    stack: RwLock<Arc<Stack>>,
    fault: watch::Sender<Option<String>>,
    last_restore: Mutex<Instant>,
    read_in: Mutex<bool>,
}

impl MemoryImage {
    pub fn open(inode: u64, layers: &[BlobId], store: &Store) -> Result<Self> {
        Ok(Self {
            inode,
            layers: layers.to_vec(),
            template: AtomicBool::new(false),
            stack: store.stack(layers)?.into(),
            fault: watch::Sender::new(None),
            last_restore: Instant::now().into(),
            read_in: Mutex::new(false),
        })
    }

    /// Lets go of files that the store has replaced.
    pub fn reopen(&self, store: &Store) -> Result<()> {
        let open = if self.is_template() { Store::uncached_stack } else { Store::stack };
        *self.stack.write() = open(store, &self.layers)?;
        Ok(())
    }

    pub fn inode(&self) -> u64 {
        self.inode
    }

    pub fn layers(&self) -> &[BlobId] {
        &self.layers
    }

    pub fn size(&self) -> u64 {
        self.stack.read().size()
    }

    fn is_template(&self) -> bool {
        self.template.load(Ordering::Relaxed)
    }

    pub fn note_use(&self) {
        *self.last_restore.lock() = Instant::now();
    }

    pub fn is_stale(&self) -> bool {
        !self.is_template() && self.last_restore.lock().elapsed() > KEPT_FOR
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> std::result::Result<(), Errno> {
        let stack = self.stack.read().clone();
        stack.read_at(buffer, offset).map_err(|error| {
            let errno = Errno::from_raw_os_error(error.errno());
            if errno != Errno::INVAL && self.fault.send_replace(Some(error.to_string())).is_none() {
                tracing::error!("{error}");
            }
            errno
        })
    }

    pub fn fault(&self) -> Option<String> {
        self.fault.borrow().clone()
    }

    pub async fn faulted(&self) {
        let _ = self.fault.subscribe().wait_for(Option::is_some).await;
    }

    /// Makes it a template's, and fills the page cache of its `view` once. KVM turns a fault that has to wait for a read
    /// into a private copy of the page, which siblings cannot share.
    pub fn read_in(&self, view: &Path, store: &Store) -> Result<()> {
        let mut done = self.read_in.lock();
        if !*done {
            self.template.store(true, Ordering::Relaxed);
            self.reopen(store)?;
            let stack = self.stack.read().clone();
            let ranges = coarsen(stack.data_ranges(), stack.size() / READ_IN_BLOCKS);
            let outcome = Job::ReadIn { path: view.to_owned(), ranges }.run(Stdio::null());
            outcome.map_err(|error| self.fault().map_or(error, Error::Fault))?;
            *done = true;
        }
        Ok(())
    }
}

/// Joins ascending ranges that are less than `gap` apart.
fn coarsen(ranges: impl Iterator<Item = Range<u64>>, gap: u64) -> Vec<Range<u64>> {
    let mut joined: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start - last.end < gap => last.end = range.end,
            _ => joined.push(range),
        }
    }
    joined
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_ranges_are_joined() {
        assert_eq!(coarsen([0..1, 3..4, 14..15, 16..20].into_iter(), 10), [0..4, 14..20]);
    }
}
