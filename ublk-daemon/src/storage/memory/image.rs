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

use super::{PAGE, Preload};
use crate::error::{Context, Error, Result};
use crate::helper::Job;
use crate::ids::BlobId;
use crate::storage::cache::{Cancellation, OnMiss, ReadContext};
use crate::storage::fault_domain::FaultDomain;
use crate::storage::panics::contain_panic;
use crate::storage::store::{BlobStore, Trace};

/// A gap smaller than the image's size divided by this is preloaded too, which saves requests.
const PRELOAD_GAP_DIVISOR: u64 = 4096;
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
    preload: Mutex<bool>,
    trace: Option<Arc<Trace>>,
    /// The cancellation for readers that are not VMMs, and the number of guards that keep it cancelled.
    kernel_reads: Mutex<(Arc<Cancellation>, usize)>,
    /// When each read began that waits for a chunk.
    waiting_reads: Mutex<Vec<Instant>>,
}

/// While this guard lives, only reads by VMMs wait for chunks.
pub struct KernelReadsCancelled<'a>(&'a MemoryImage);

impl Drop for KernelReadsCancelled<'_> {
    fn drop(&mut self) {
        let (cancellation, guards) = &mut *self.0.kernel_reads.lock();
        *guards -= 1;
        if *guards == 0 {
            *cancellation = Arc::default();
        }
    }
}

impl MemoryImage {
    pub fn open(inode: u64, layers: &[BlobId], store: &BlobStore, trace: Option<&Arc<Trace>>) -> Result<Self> {
        Ok(Self {
            inode,
            layers: layers.to_vec(),
            template: AtomicBool::new(false),
            stack: store.traced_stack(layers, trace)?.into(),
            fault: watch::Sender::new(None),
            last_restore: Instant::now().into(),
            preload: Mutex::new(false),
            trace: trace.cloned(),
            kernel_reads: Mutex::default(),
            waiting_reads: Mutex::default(),
        })
    }

    /// Reopens the layers, so that files which the store has replaced are closed.
    pub fn reopen(&self, store: &BlobStore) -> Result<()> {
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

    /// Returns the context for a reader that is not a VMM.
    pub fn read_context(&self) -> ReadContext {
        ReadContext::new(self.kernel_reads.lock().0.clone())
    }

    /// Cancels the reads that no VMM can be named for. A VMM cannot exit while KVM's worker waits for one of its pages,
    /// and nothing says whose worker that is. Other VMs come to no harm, as their guests just fault again.
    pub fn cancel_kernel_reads(&self) -> KernelReadsCancelled<'_> {
        let (cancellation, guards) = &mut *self.kernel_reads.lock();
        *guards += 1;
        cancellation.cancel();
        KernelReadsCancelled(self)
    }

    /// Fails with `AGAIN` if `on_miss` forbids waiting. A chunk that does not come ends only the `reader`, if that is
    /// known: its siblings may never need it.
    pub fn read(
        &self,
        buffer: &mut [u8],
        offset: u64,
        (read_context, on_miss): (&mut ReadContext, OnMiss),
        reader: Option<&FaultDomain>,
    ) -> std::result::Result<(), Errno> {
        let stack = self.stack.read().clone();
        let mut read = || read_context.run(on_miss, || contain_panic(|| stack.read_at(buffer, offset)));
        let Err(error) = (if on_miss == OnMiss::Wait { self.while_waiting(read) } else { read() }) else {
            return Ok(());
        };
        let errno = Errno::from_raw_os_error(error.errno());
        match (&error, reader) {
            _ if on_miss != OnMiss::Wait && error.would_block() => return Err(Errno::AGAIN),
            _ if errno == Errno::INVAL || read_context.is_cancelled() => {}
            (overlaybd::Error::Io { .. }, Some(reader)) => _ = reader.fail(&error),
            _ if self.fault.send_replace(Some(error.to_string())).is_none() => tracing::error!("{error}"),
            _ => {}
        }
        Err(errno)
    }

    fn while_waiting<T>(&self, read: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        self.waiting_reads.lock().push(began);
        let outcome = read();
        let mut waiting = self.waiting_reads.lock();
        waiting.iter().position(|time| *time == began).map(|index| waiting.swap_remove(index));
        outcome
    }

    /// Returns when the reads that wait for a chunk now have ended, or the VM has. Its siblings' reads count too,
    /// because a VM that needs the same page waits for such a read without making one of its own.
    pub fn await_waiting_reads(&self, vm: &FaultDomain) {
        let asked = Instant::now();
        while self.waiting_reads.lock().iter().any(|began| *began <= asked) && !vm.is_abandoned() {
            std::thread::sleep((Duration::from_millis(1) + asked.elapsed() / 8).min(Duration::from_millis(100)));
        }
    }

    pub fn fault(&self) -> Option<String> {
        self.fault.borrow().clone()
    }

    pub async fn faulted(&self) {
        let _ = self.fault.subscribe().wait_for(Option::is_some).await;
    }

    /// Marks the image as a template's and, the first time, fills the page cache of its `view` with the local data. KVM
    /// turns a fault that has to wait for a read into a private copy of the page, which siblings cannot share.
    pub fn preload(&self, view: &Path, store: &BlobStore) -> Result<()> {
        let mut done = self.preload.lock();
        if !*done {
            self.template.store(true, Ordering::Relaxed);
            // If an index has been evicted since, the stack that is open will do.
            match ReadContext::default().run(OnMiss::Fail, || self.reopen(store)) {
                Err(Error::Layer(error)) if error.would_block() => {}
                outcome => outcome?,
            }
            let stack = self.stack.read().clone();
            let ranges = coarsen(stack.data_ranges(), stack.size() / PRELOAD_GAP_DIVISOR);
            let ranges = without(ranges, &stack.remote_ranges(CHUNK_BYTES));
            let list = serde_json::to_vec(&ranges).context(|| "list the ranges to preload")?;
            let outcome = Preload { path: view.to_owned() }
                .feed(|out| out.write_all(&list).context(|| "pass on the ranges to preload"));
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
