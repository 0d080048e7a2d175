//! A stack of memory layers, as the file that VMMs map.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use aenv_proto::daemon::CHUNK_BYTES;
use overlaybd::Stack;
use parking_lot::{Mutex, RwLock};
use rustix::io::Errno;
use tokio::sync::watch;

use super::{PAGE, ReadIn};
use crate::error::{Context, Error, Result};
use crate::helper::Job;
use crate::ids::BlobId;
use crate::storage::cache::{Errand, Mode, Patience};
use crate::storage::fault_domain::Owner;
use crate::storage::store::{Store, Trace};

/// Gaps smaller than this part of an image are read in too, which saves requests.
const READ_IN_BLOCKS: u64 = 4096;
/// How long after its last restore an image that nobody maps is still worth its cached pages.
const KEPT_FOR: Duration = Duration::from_secs(30);
const TEMPLATE_KEPT_FOR: Duration = Duration::from_secs(600);

pub struct MemoryImage {
    inode: u64,
    layers: Vec<BlobId>,
    template: AtomicBool,
    stack: RwLock<Arc<Stack>>,
    fault: watch::Sender<Option<String>>,
    last_restore: Mutex<Instant>,
    read_in: Mutex<bool>,
    trace: Option<Arc<Trace>>,
    /// That of readers which are no VMM, and the number of [`Hurry`]s that keep it ended.
    strangers: Mutex<(Arc<Patience>, usize)>,
}

/// While it lives, only reads by VMMs wait for chunks.
pub struct Hurry<'a>(&'a MemoryImage);

impl Drop for Hurry<'_> {
    fn drop(&mut self) {
        let (patience, hurries) = &mut *self.0.strangers.lock();
        *hurries -= 1;
        if *hurries == 0 {
            *patience = Arc::default();
        }
    }
}

impl MemoryImage {
    pub fn open(inode: u64, layers: &[BlobId], store: &Store, trace: Option<&Arc<Trace>>) -> Result<Self> {
        Ok(Self {
            inode,
            layers: layers.to_vec(),
            template: AtomicBool::new(false),
            stack: store.traced_stack(layers, trace)?.into(),
            fault: watch::Sender::new(None),
            last_restore: Instant::now().into(),
            read_in: Mutex::new(false),
            trace: trace.cloned(),
            strangers: Mutex::default(),
        })
    }

    /// Lets go of files that the store has replaced.
    pub fn reopen(&self, store: &Store) -> Result<()> {
        let stack = match self.is_template() {
            true => store.uncached_stack(&self.layers)?,
            false => store.traced_stack(&self.layers, self.trace.as_ref())?,
        };
        *self.stack.write() = stack;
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
        self.last_restore.lock().elapsed() > if self.is_template() { TEMPLATE_KEPT_FOR } else { KEPT_FOR }
    }

    /// For a reader that is no VMM.
    pub fn errand(&self) -> Errand {
        Errand::new(self.strangers.lock().0.clone())
    }

    /// A VMM cannot exit while KVM's worker waits for one of its pages, and nothing tells whose worker that is. Those of
    /// its siblings come to no harm, as their guests just fault again.
    pub fn hurry(&self) -> Hurry<'_> {
        let (patience, hurries) = &mut *self.strangers.lock();
        *hurries += 1;
        patience.end();
        Hurry(self)
    }

    /// Fails with `AGAIN` where the mode keeps it from waiting. A chunk that does not come ends only the `reader`, if
    /// that is known: its siblings may never need it.
    pub fn read(
        &self,
        buffer: &mut [u8],
        offset: u64,
        (errand, mode): (&mut Errand, Mode),
        reader: Option<&Owner>,
    ) -> std::result::Result<(), Errno> {
        let stack = self.stack.read().clone();
        let Err(error) = errand.run(mode, || stack.read_at(buffer, offset)) else { return Ok(()) };
        let errno = Errno::from_raw_os_error(error.errno());
        match (&error, reader) {
            _ if mode != Mode::Wait && error.would_block() => return Err(Errno::AGAIN),
            _ if errno == Errno::INVAL || errand.is_given_up() => {}
            (overlaybd::Error::Io { .. }, Some(reader)) => _ = reader.fail(&error),
            _ if self.fault.send_replace(Some(error.to_string())).is_none() => tracing::error!("{error}"),
            _ => {}
        }
        Err(errno)
    }

    pub fn fault(&self) -> Option<String> {
        self.fault.borrow().clone()
    }

    pub async fn faulted(&self) {
        let _ = self.fault.subscribe().wait_for(Option::is_some).await;
    }

    /// Makes it a template's, and once fills the page cache of its `view` with what is on this host. KVM turns a fault that
    /// has to wait for a read into a private copy of the page, which siblings cannot share.
    pub fn read_in(&self, view: &Path, store: &Store) -> Result<()> {
        let mut done = self.read_in.lock();
        if !*done {
            self.template.store(true, Ordering::Relaxed);
            // If an index has been evicted since, the stack that is open will do.
            match Errand::default().run(Mode::Local, || self.reopen(store)) {
                Err(Error::Layer(error)) if error.would_block() => {}
                outcome => outcome?,
            }
            let stack = self.stack.read().clone();
            let ranges = coarsen(stack.data_ranges(), stack.size() / READ_IN_BLOCKS);
            let ranges = without(ranges, &stack.remote_ranges(CHUNK_BYTES));
            let list = serde_json::to_vec(&ranges).context(|| "list the ranges to read in")?;
            let outcome = ReadIn { path: view.to_owned() }
                .feed(|out| out.write_all(&list).context(|| "pass on the ranges to read in"));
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

/// Takes the pages that `holes` touch out of `ranges`. Both are ascending.
fn without(ranges: Vec<Range<u64>>, holes: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut left = Vec::new();
    for Range { mut start, end } in ranges {
        let first = holes.partition_point(|hole| hole.end <= start);
        for hole in holes[first..].iter().take_while(|hole| hole.start < end) {
            left.push(start..hole.start - hole.start % PAGE);
            start = hole.end.next_multiple_of(PAGE);
        }
        left.push(start..end);
    }
    left.retain(|range| !range.is_empty());
    left
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_ranges_are_joined() {
        assert_eq!(coarsen([0..1, 3..4, 14..15, 16..20].into_iter(), 10), [0..4, 14..20]);
    }

    #[test]
    fn remote_pages_are_left_out() {
        let pages = |range: Range<u64>| range.start * PAGE..range.end * PAGE;
        let holes = [pages(0..1), 3 * PAGE + 512..4 * PAGE + 512, pages(9..12)];
        assert_eq!(without([0..10, 11..20].map(pages).to_vec(), &holes), [1..3, 5..9, 12..20].map(pages));
    }
}
