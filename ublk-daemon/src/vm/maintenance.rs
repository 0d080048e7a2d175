//! Work on stored data that no guest waits for. The server decides what to store, merge and delete.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use aenv_proto::daemon::{Blob, Blobs, Inventory, Vmm};
use aenv_service::threads;

use super::instance::Vm;
use super::manager::VmManager;
use super::record::MAX_LAYERS;
use crate::error::{Context, Error, Result};
use crate::frontend::page_cache;
use crate::ids::BlobId;
use crate::storage::cache::{OnMiss, ReadContext};

const INTERVAL: Duration = Duration::from_secs(5);
/// This gives about a tenth of a guest's share of a busy CPU, so the work yields to guests and is never starved.
const NICENESS: i32 = 10;

/// Starts the periodic work.
pub fn start(manager: Arc<VmManager>) -> Result<()> {
    if manager.platform.ublk && manager.platform.vmm == Vmm::Firecracker {
        // This has its own thread, as it waits for writes that may be waiting for the work below.
        every_interval("uncache", manager.clone(), uncache_devices)?;
    }
    every_interval("maintenance", manager, |manager| {
        manager.context.views.drop_memory(|image| image.is_stale());
        manager.context.store.cache.maintain();
        // An index is read only once, but the next daemon serves no guest until it has read them all again.
        let mapped = manager.vms().into_iter().flat_map(|vm| vm.record().mapped_layers.clone());
        let layers: HashSet<BlobId> = mapped.chain(manager.blobs_in_use()).collect();
        layers.iter().for_each(|layer| manager.context.store.touch_ends(layer));
        // The cache shrinks to make space for what guests write. If the disk stays full, their writes report it.
        let _ = manager.context.store.require_space(0);
        let drives: Vec<_> = manager.vms().iter().flat_map(|vm| vm.drives.iter().map(Arc::downgrade)).collect();
        drives.iter().filter_map(|drive| drive.upgrade()).for_each(|drive| drive.sync_if_flushed());
    })
}

fn every_interval(name: &str, manager: Arc<VmManager>, work: fn(&VmManager)) -> Result<()> {
    let forever = move || loop {
        std::thread::sleep(INTERVAL);
        work(&manager);
    };
    threads::spawn_essential(std::thread::Builder::new().name(name.to_owned()), forever)
        .map(drop)
        .context(|| "start a thread")
}

/// Firecracker cannot bypass a device's page cache, where each VM would keep its own copy of what the layers share.
fn uncache_devices(manager: &VmManager) {
    let mut paths = Vec::new();
    for vm in manager.vms() {
        // Only a destroy holds this lock for long.
        let Some(devices) = vm.devices.try_lock() else { continue };
        let used = devices.iter().zip(&vm.drives).filter(|(_, drive)| drive.was_used.swap(false, Ordering::Relaxed));
        paths.extend(used.map(|(device, _)| device.path()));
    }
    page_cache::drop_pages(&paths);
}

pub fn inventory(manager: &VmManager) -> Inventory {
    let of_vm =
        |vm: Arc<Vm>| -> Vec<Blobs> { vm.record().stacks().map(|stack| Blobs { ids: BlobId::texts(stack) }).collect() };
    // The stacks are read first, so that every layer in them is listed.
    let stacks = manager.vms().into_iter().flat_map(of_vm).collect();
    Inventory { blobs: manager.context.store.list(), stacks }
}

pub fn store(manager: &VmManager, blobs: &[BlobId]) -> Result<()> {
    let context = &manager.context;
    let mut moved = HashSet::new();
    let outcome = at_low_priority(|| context.store.store(blobs, |id| moved.extend([id.clone()])));
    // After reopening, reads of these layers are verified and the space of the staged files is freed.
    let affected = |layers: &[BlobId]| layers.iter().any(|layer| moved.contains(layer));
    for vm in manager.vms().iter().filter(|vm| vm.record().disks.iter().any(|disk| affected(&disk.layers))) {
        let _capture_lock = vm.capture_lock.lock();
        log_failure(without_fetching(|| vm.reopen_disk_layers(context)));
    }
    for image in context.views.memory_images().iter().filter(|image| affected(image.layers())) {
        log_failure(without_fetching(|| image.reopen(&context.store)));
    }
    outcome
}

/// Runs `work` with local data only, because storing must succeed while nothing can be fetched.
fn without_fetching<T>(work: impl FnOnce() -> T) -> T {
    ReadContext::default().run(OnMiss::Fail, work)
}

pub fn evict(manager: &VmManager, blobs: &[BlobId]) -> Result<()> {
    manager.context.views.evict_unmapped_pages(|image| image.layers().last().is_some_and(|top| blobs.contains(top)));
    blobs.iter().try_for_each(|blob| manager.context.store.evict(blob))
}

pub fn merge(manager: &VmManager, run: &[BlobId]) -> Result<Blob> {
    if !(2..=MAX_LAYERS).contains(&run.len()) {
        return Err(Error::Invalid { what: "a merge", rule: "of 2 to 255 layers" });
    }
    let _tidying = manager.maintenance_lock.lock();
    let (merged, bytes) = at_low_priority(|| manager.context.store.merge(run))?;
    for vm in manager.vms() {
        if vm.record().stacks().any(|stack| stack.contains(&run[0])) {
            log_failure(vm.substitute(&manager.context, run, &merged));
        }
    }
    Ok(Blob { id: merged.to_string(), bytes, remote: false })
}

pub fn delete(manager: &VmManager, blobs: Vec<BlobId>) -> Result<()> {
    let _tidying = manager.maintenance_lock.lock();
    let used = manager.blobs_in_use();
    let mut unwanted: HashSet<BlobId> = blobs.into_iter().filter(|blob| !used.contains(blob)).collect();
    manager.context.views.drop_memory(|image| image.layers().iter().any(|layer| unwanted.contains(layer)));
    // The views that are left are mapped, or may be from now on.
    for image in manager.context.views.memory_images() {
        image.layers().iter().for_each(|layer| _ = unwanted.remove(layer));
    }
    unwanted.iter().try_for_each(|blob| manager.context.store.delete(blob))
}

/// A VM or image that fails to switch to new files keeps the old ones, which hold the same data. The usual cause is
/// that it has just ended.
fn log_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::debug!("{error}");
    }
}

/// Runs `work` on a new thread of low priority. Priority is per thread, and the runtime would reuse the calling one.
fn at_low_priority<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let lowered = || {
        let _ = rustix::process::nice(NICENESS);
        work()
    };
    std::thread::scope(|scope| scope.spawn(lowered).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
