//! VMs that are made ahead of starts, as many as were lately asked for at once. None has had a tenant, and none
//! has a record, so the next server destroys them.

mod demand;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::instrument;

use self::demand::Demand;
use super::admission::Admission;
use super::memory::MemoryPressure;
use super::start_queue::StartQueue;
use crate::model::{OPERATION, Result, VmId, VmSize};
use crate::storage::{ManifestEntry, ManifestRef};
use crate::vm::{Restored, Start, Vm, VmContext};

const INTERVAL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(10);
const DESTROYS_AT_ONCE: usize = 8;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Kind {
    /// Restored from the manifest with this key, and stopped.
    Restored(String),
    /// A jail, a network slot, a disk device and, where it can wait for its snapshot, a VMM.
    Prepared(VmSize),
}

#[derive(Default)]
struct Queue {
    demand: Demand,
    manifest_ref: Weak<ManifestEntry>,
    /// Whether the guest has turned out to be one that must not wait in the pool.
    is_unfit: bool,
    /// How many VMs it should have.
    target: usize,
    vms: VecDeque<(Instant, PooledVm)>,
}

pub(crate) struct PooledVm {
    pub vm: Vm,
    pub restored: Option<Restored>,
}

pub(crate) struct WarmPool {
    context: VmContext,
    admission: Arc<Admission>,
    start_queue: Arc<StartQueue>,
    size: usize,
    /// How long demand is remembered, and a VM is kept.
    retention: Duration,
    queues: Mutex<HashMap<Kind, Queue>>,
    /// How many starts got a restored VM, a prepared VM, and nothing.
    takes: [AtomicU64; 3],
}

#[derive(Debug, Clone, Copy, Default)]
pub struct PoolStatus {
    pub size: usize,
    pub sandboxes: usize,
    pub prepared_vms: usize,
    /// The counts cover the starts since the server started.
    pub sandboxes_taken: u64,
    pub prepared_vms_taken: u64,
    pub misses: u64,
}

impl WarmPool {
    pub fn new(
        size: usize,
        retention: Duration,
        context: VmContext,
        admission: Arc<Admission>,
        start_queue: Arc<StartQueue>,
    ) -> Self {
        Self { context, admission, start_queue, size, retention, queues: Mutex::default(), takes: Default::default() }
    }

    /// Notes a start, and gives what suits it best. Only a [`Start::Shared`] can get a VM that is restored already.
    pub fn take(&self, manifest_ref: &ManifestRef, start: Start, asked: Instant) -> Option<PooledVm> {
        let manifest = manifest_ref.intact_manifest().ok()?;
        if self.size == 0 || start == Start::Boot || manifest.memory.is_none() {
            return None;
        }
        let restored = (start == Start::Shared).then(|| Kind::Restored(manifest_ref.key.clone()));
        let prepared = manifest.drives.is_empty().then_some(Kind::Prepared(manifest.size));
        let mut queues = self.queues.lock();
        let pooled = restored.into_iter().chain(prepared).find_map(|kind| {
            let queue = queues.entry(kind).or_default();
            queue.manifest_ref = Arc::downgrade(manifest_ref);
            queue.demand.note(asked);
            queue.vms.pop_front().map(|(_, pooled)| pooled)
        });
        self.takes[pooled.as_ref().map_or(2, |pooled| usize::from(pooled.restored.is_none()))]
            .fetch_add(1, Ordering::Relaxed);
        pooled
    }

    /// Sets each queue's target anew, and takes out the VMs that are too many or too old.
    fn review(&self, is_wanted: bool) -> Vec<PooledVm> {
        let (mut queues, mut surplus, now) = (self.queues.lock(), Vec::new(), Instant::now());
        let has_one_template = queues.keys().filter(|kind| matches!(kind, Kind::Restored(_))).count() == 1;
        queues.retain(|kind, queue| {
            queue.demand.forget_older_than(self.retention, now);
            queue.target = match kind {
                _ if !is_wanted => 0,
                Kind::Restored(_) if queue.is_unfit || queue.manifest_ref.strong_count() == 0 => 0,
                Kind::Restored(_) => queue.demand.likely_again(has_one_template, now),
                Kind::Prepared(_) => queue.demand.largest(),
            };
            let too_many = queue.vms.len().saturating_sub(queue.target);
            let too_old = queue.vms.partition_point(|(made, _)| now - *made > self.retention);
            surplus.extend(queue.vms.drain(..too_many.max(too_old)).map(|(_, pooled)| pooled));
            queue.demand.largest() > 0
        });
        surplus
    }

    /// Returns up to `count` orders for the emptiest queue. Restored VMs come first, as each also spares a prepared one.
    fn next_orders(&self, count: usize) -> Vec<(Kind, Weak<ManifestEntry>)> {
        let queues = self.queues.lock();
        let room = self.size.saturating_sub(queues.values().map(|queue| queue.vms.len()).sum());
        let lacking = queues.iter().filter(|(_, queue)| queue.vms.len() < queue.target);
        let rank =
            |(kind, queue): &(&Kind, &Queue)| (matches!(kind, Kind::Prepared(_)), queue.vms.len() * 100 / queue.target);
        let Some((kind, queue)) = lacking.min_by_key(rank) else { return Vec::new() };
        vec![(kind.clone(), queue.manifest_ref.clone()); count.min(room).min(queue.target - queue.vms.len())]
    }

    pub fn status(&self) -> PoolStatus {
        let [sandboxes_taken, prepared_vms_taken, misses] =
            self.takes.each_ref().map(|count| count.load(Ordering::Relaxed));
        let mut status =
            PoolStatus { size: self.size, sandboxes_taken, prepared_vms_taken, misses, ..PoolStatus::default() };
        for (kind, queue) in &*self.queues.lock() {
            *if matches!(kind, Kind::Restored(_)) { &mut status.sandboxes } else { &mut status.prepared_vms } +=
                queue.vms.len();
        }
        status
    }

    /// Starts nothing.
    pub(crate) fn new_vm(&self) -> Vm {
        Vm::for_sandbox(&self.context, VmId::random(), CancellationToken::new())
    }

    /// Refills the pool and never returns. It uses only the CPUs that starts leave to it.
    pub(crate) async fn keep_filled(self: Arc<Self>) {
        loop {
            let is_wanted = !self.admission.is_draining() && self.admission.memory.pressure() == MemoryPressure::Low;
            let destroy = async |pooled: PooledVm| drop(pooled.vm.destroy().await);
            stream::iter(self.review(is_wanted)).for_each_concurrent(DESTROYS_AT_ONCE, destroy).await;
            let orders = self.next_orders(self.start_queue.spare_cpus());
            if orders.is_empty() {
                tokio::time::sleep(INTERVAL).await;
            }
            let outcomes =
                join_all(orders.into_iter().map(|(kind, manifest_ref)| self.make_vm(kind, manifest_ref))).await;
            if let Some(error) = outcomes.into_iter().find_map(Result::err) {
                tracing::warn!("cannot fill a pool: {}", error.for_log());
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    #[instrument(target = OPERATION, name = "prepare", skip_all)]
    async fn make_vm(&self, kind: Kind, manifest_ref: Weak<ManifestEntry>) -> Result<()> {
        let vm = self.new_vm();
        let restored = match (&kind, manifest_ref.upgrade()) {
            (Kind::Restored(_), Some(manifest_ref)) => match vm.restore_ahead(&manifest_ref).await? {
                None => {
                    self.queues.lock().entry(kind).or_default().is_unfit = true;
                    return Ok(());
                }
                restored => restored,
            },
            (Kind::Restored(_), None) => return Ok(()),
            (Kind::Prepared(size), _) => vm.prepare(*size).await.map(|()| None)?,
        };
        let pooled = (Instant::now(), PooledVm { vm, restored });
        self.queues.lock().entry(kind).or_default().vms.push_back(pooled);
        Ok(())
    }
}
