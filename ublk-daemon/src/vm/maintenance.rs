//! Work on stored data that no guest waits for. The server decides what to store, merge and delete.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use aenv_proto::daemon::{Blob, Blobs, Inventory, Vmm};

use super::instance::Machine;
use super::manager::Node;
use super::record::MAX_LAYERS;
use crate::error::{Context, Error, Result};
use crate::frontend::page_cache;
use crate::ids::BlobId;
use crate::storage::cache::{Errand, Mode};

const INTERVAL: Duration = Duration::from_secs(5);
/// About a tenth of a guest's share of a busy CPU: out of the way, but never starved.
const NICENESS: i32 = 10;

/// Starts the chores that go by the clock.
pub fn start(node: Arc<Node>) -> Result<()> {
    if node.platform.ublk && node.platform.vmm == Vmm::Firecracker {
        // On a thread of its own, as it waits for writes that may be waiting for the chores below.
        every_interval("uncache", node.clone(), uncache_devices)?;
    }
    every_interval("upkeep", node, |node| {
        node.site.views.drop_memory(|image| image.is_stale());
        node.site.store.cache.tidy();
        // An index is read only once, but the next daemon serves no guest until it has read them all again.
        let mapped = node.machines().into_iter().flat_map(|machine| machine.record().mapped_layers.clone());
        let layers: HashSet<BlobId> = mapped.chain(node.blobs_in_use()).collect();
        layers.iter().for_each(|layer| node.site.store.touch_ends(layer));
        // The cache makes way for what guests write. On a disk that stays full, their writes report it.
        let _ = node.site.store.require_room(0);
        let drives: Vec<_> =
            node.machines().iter().flat_map(|machine| machine.drives.iter().map(Arc::downgrade)).collect();
        drives.iter().filter_map(|drive| drive.upgrade()).for_each(|drive| drive.catch_up_on_flushes());
    })
}

fn every_interval(name: &str, node: Arc<Node>, chores: fn(&Node)) -> Result<()> {
    let forever = move || loop {
        std::thread::sleep(INTERVAL);
        chores(&node);
    };
    std::thread::Builder::new().name(name.to_owned()).spawn(forever).map(drop).context(|| "start a thread")
}

/// Firecracker cannot bypass a device's page cache, where each machine would keep its own copy of what the layers share.
fn uncache_devices(node: &Node) {
    let mut paths = Vec::new();
    for machine in node.machines() {
        // It is locked for long only by a destroy.
        let Some(devices) = machine.devices.try_lock() else { continue };
        let used =
            devices.iter().zip(&machine.drives).filter(|(_, drive)| drive.was_used.swap(false, Ordering::Relaxed));
        paths.extend(used.map(|(device, _)| device.path()));
    }
    page_cache::drop_pages(&paths);
}

pub fn inventory(node: &Node) -> Inventory {
    let of_machine = |machine: Arc<Machine>| -> Vec<Blobs> {
        machine.record().stacks().map(|stack| Blobs { ids: BlobId::texts(stack) }).collect()
    };
    // First, so that every layer in them is listed.
    let stacks = node.machines().into_iter().flat_map(of_machine).collect();
    Inventory { blobs: node.site.store.list(), stacks }
}

pub fn store(node: &Node, blobs: &[BlobId]) -> Result<()> {
    let site = &node.site;
    let mut moved = HashSet::new();
    let outcome = politely(|| site.store.store(blobs, |id| moved.extend([id.clone()])));
    // From now on their reads are checked, and the space of the staged files is freed.
    let affected = |layers: &[BlobId]| layers.iter().any(|layer| moved.contains(layer));
    for machine in
        node.machines().iter().filter(|machine| machine.record().disks.iter().any(|disk| affected(&disk.layers)))
    {
        let _changing = machine.changing.lock();
        carry_on(locally(|| machine.reopen_disk_layers(site)));
    }
    for image in site.views.memory_images().iter().filter(|image| affected(image.layers())) {
        carry_on(locally(|| image.reopen(&site.store)));
    }
    outcome
}

/// Storing must work while nothing can be fetched.
fn locally<T>(work: impl FnOnce() -> T) -> T {
    Errand::default().run(Mode::Local, work)
}

pub fn evict(node: &Node, blobs: &[BlobId]) -> Result<()> {
    node.site.views.thin_memory(|image| image.layers().last().is_some_and(|top| blobs.contains(top)));
    blobs.iter().try_for_each(|blob| node.site.store.evict(blob))
}

pub fn merge(node: &Node, run: &[BlobId]) -> Result<Blob> {
    if !(2..=MAX_LAYERS).contains(&run.len()) {
        return Err(Error::Invalid { what: "a merge", rule: "of 2 to 255 layers" });
    }
    let _tidying = node.tidying.lock();
    let (merged, bytes) = politely(|| node.site.store.merge(run))?;
    for machine in node.machines() {
        if machine.record().stacks().any(|stack| stack.contains(&run[0])) {
            carry_on(machine.substitute(&node.site, run, &merged));
        }
    }
    Ok(Blob { id: merged.to_string(), bytes, remote: false })
}

pub fn delete(node: &Node, blobs: Vec<BlobId>) -> Result<()> {
    let _tidying = node.tidying.lock();
    let used = node.blobs_in_use();
    let mut doomed: HashSet<BlobId> = blobs.into_iter().filter(|blob| !used.contains(blob)).collect();
    node.site.views.drop_memory(|image| image.layers().iter().any(|layer| doomed.contains(layer)));
    // The views that are left are mapped, or may be from now on.
    for image in node.site.views.memory_images() {
        image.layers().iter().for_each(|layer| _ = doomed.remove(layer));
    }
    doomed.iter().try_for_each(|blob| node.site.store.delete(blob))
}

/// Whatever failed to move on to new files still has the old ones, which say the same. Most often it has just ended.
fn carry_on(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::debug!("{error}");
    }
}

/// On a thread of its own, as priority is per thread and the runtime would reuse this one.
fn politely<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let lowered = || {
        let _ = rustix::process::nice(NICENESS);
        work()
    };
    std::thread::scope(|scope| scope.spawn(lowered).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
