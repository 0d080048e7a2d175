//! Reporting a node's health and load. Nothing here changes anything, or wakes a guest.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use aenv_proto::daemon::{Empty, Host, Vmm};

use crate::capacity::{Admission, MemoryPressure, PoolStatus, WarmPool};
use crate::catalog::Catalog;
use crate::model::{RecordedState, Result, SandboxInfo, Team};
use crate::sandbox::{Label, Sandbox, SandboxIndex, SandboxService};
use crate::storage::SharedRecords;
use crate::vm::VmContext;

/// What the daemon chose to run guests with, and why.
#[derive(Debug, Clone, Copy)]
pub struct Platform<'a> {
    pub vmm: &'a str,
    pub vmm_version: &'a str,
    pub vmm_reason: &'a str,
    pub emulated: bool,
    pub disks: &'a str,
    pub disks_reason: &'a str,
}

/// Counts are since the server started.
#[derive(Debug, Clone)]
pub struct StoreStatus {
    pub location: String,
    pub pending_records: usize,
    pub requests: u64,
    pub fetched_bytes: u64,
    pub uploaded_bytes: u64,
    pub cache_limit_bytes: u64,
    pub cache_used_bytes: u64,
    /// Since the daemon started: reads of a chunk that was there, and chunks that a read had to send for.
    pub cache_hits: u64,
    pub cache_misses: u64,
    /// How long a read waits for a chunk.
    pub wait: Duration,
}

#[derive(Debug, Clone, Copy)]
pub struct MemoryStatus {
    pub pressure: MemoryPressure,
    pub available_mib: u64,
    /// The sizes of all running guests.
    pub promised_mib: u64,
    pub held: usize,
    /// How often a guest has given its memory back since the server started.
    pub reclaims: u64,
}

#[derive(Debug, Clone)]
pub struct Capacity {
    pub max_sandboxes: usize,
    pub memory_mib: u64,
    /// What is available beyond the reserve.
    pub spare_mib: u64,
    /// Its VMM and CPU.
    pub fingerprint: String,
}

pub struct SandboxLoad {
    pub info: Arc<SandboxInfo>,
    /// The CPU time of the sandbox's present VMM, which starts again after a resume, a rollback or a move.
    pub cpu_time: Duration,
    /// What it shares with no other.
    pub private_bytes: u64,
    pub is_held: bool,
}

pub struct NodeLoad {
    pub cpu_count: usize,
    pub memory_mib: u64,
    pub paused: usize,
    pub running: Vec<SandboxLoad>,
}

pub struct Monitor {
    pub(super) context: VmContext,
    pub(super) catalog: Catalog,
    pub(super) records: Arc<SharedRecords>,
    pub(super) admission: Arc<Admission>,
    pub(super) pool: Arc<WarmPool>,
    pub(super) index: Arc<SandboxIndex>,
    pub(super) sandboxes: Arc<SandboxService>,
}

impl Monitor {
    pub fn platform(&self) -> Platform<'_> {
        let Host { vmm_version, vmm_reason, disks, disks_reason, .. } = &*self.context.host;
        let vmm = if self.context.host.vmm() == Vmm::Firecracker { "firecracker" } else { "qemu" };
        Platform {
            vmm,
            vmm_version,
            vmm_reason,
            emulated: self.context.host.vmm() == Vmm::QemuEmulated,
            disks,
            disks_reason,
        }
    }

    /// Fails while the daemon is away.
    pub async fn check_daemon(&self) -> Result<()> {
        Ok(self.context.daemon.rpc().describe(Empty {}).await.map(drop)?)
    }

    /// Returns when the catalog has done what was asked of it so far.
    pub async fn check_catalog(&self) -> Result<()> {
        self.catalog.run(|_| Ok(())).await
    }

    pub async fn store_status(&self) -> Result<StoreStatus> {
        let (cache, counters) = (self.context.remote.cache().await?, self.context.remote.store.counters());
        Ok(StoreStatus {
            location: self.context.remote.store.location().to_owned(),
            pending_records: self.records.backlog(),
            requests: counters.requests,
            fetched_bytes: counters.fetched_bytes,
            uploaded_bytes: counters.uploaded_bytes,
            cache_limit_bytes: cache.limit_bytes,
            cache_used_bytes: cache.used_bytes,
            cache_hits: cache.hits,
            cache_misses: cache.misses,
            wait: Duration::from_secs(cache.wait_seconds.into()),
        })
    }

    /// Measures the node's load, with the sandboxes that the team may see.
    pub async fn load(&self, team: &Team) -> Result<NodeLoad> {
        let loads = self.context.daemon.rpc().measure_vms(Empty {}).await?.into_inner().vms;
        let of = |sandbox: &Arc<Sandbox>| {
            let info = Some(sandbox.info()).filter(|info| team.sees(&info.team))?;
            let RecordedState::Running { vm } = &info.state else { return None };
            let load = loads.get(vm.as_str()).copied().unwrap_or_default();
            let (cpu_time, is_held) = (Duration::from_micros(load.cpu_micros), sandbox.is_held());
            Some(SandboxLoad { info, cpu_time, private_bytes: load.private_bytes, is_held })
        };
        let paused = if team.is_operator() { Label::Paused(true) } else { Label::PausedOf(team.clone()) };
        Ok(NodeLoad {
            cpu_count: aenv_host::cpu_count(),
            memory_mib: aenv_host::memory_mib().0,
            paused: self.index.count(&paused),
            running: self.index.with(&Label::Paused(false)).iter().filter_map(of).collect(),
        })
    }

    pub fn pool_status(&self) -> PoolStatus {
        self.pool.status()
    }

    pub fn memory_status(&self) -> MemoryStatus {
        let running = self.index.with(&Label::Paused(false));
        MemoryStatus {
            pressure: self.admission.memory.pressure(),
            available_mib: aenv_host::memory_mib().1,
            promised_mib: running.iter().map(|sandbox| u64::from(sandbox.info().size.memory_mib)).sum(),
            held: running.iter().filter(|sandbox| sandbox.is_held()).count(),
            reclaims: self.sandboxes.reclaims.load(Ordering::Relaxed),
        }
    }

    /// Whether this node can restore memory that was saved with that fingerprint.
    pub fn can_restore(&self, fingerprint: &str) -> bool {
        self.context.host.can_restore(fingerprint)
    }

    /// What a gateway needs to know to place sandboxes.
    pub fn capacity(&self) -> Capacity {
        let (memory_mib, available) = aenv_host::memory_mib();
        let spare_mib = available.saturating_sub(self.admission.memory.kept_free());
        let fingerprint = self.context.host.fingerprint.clone();
        Capacity { max_sandboxes: self.admission.max_sandboxes, memory_mib, spare_mib, fingerprint }
    }
}
