//! A node among others: its lease, what becomes of its sandboxes if it dies, and what gateways need to know of it.
//!
//! `docs/cluster.md` says why no sandbox runs twice.

mod fallback;
mod lease;
mod leftovers;
mod recovery;
mod roll;
mod spill;
mod survey;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;

pub(crate) use self::fallback::{LastPause, check_recoverable};
pub(crate) use self::lease::Lease;
pub use self::recovery::Recovered;
pub use self::roll::Roll;
pub use self::spill::SharedFork;
pub use self::survey::DeadNode;
pub(crate) use self::survey::Surveys;
use crate::node::Node;
use crate::room::host_memory;

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Capacity {
    pub seats: usize,
    pub memory_mib: u64,
    /// What is available beyond the reserve.
    pub spare_mib: u64,
    /// Its VMM and CPU.
    pub fingerprint: String,
}

/// Of a sandbox that a drain has paused, and that goes on as soon as a node has room.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evicted {
    /// Of its timeout.
    pub left: Duration,
    /// Of the nodes that can restore it.
    pub fingerprint: String,
}

impl Node {
    /// Its name in the store.
    pub fn id(&self) -> &str {
        &self.site.remote.node
    }

    /// How operators know it, also once it has died.
    pub fn set_name(&self, name: &str) {
        self.lease().inspect(|lease| lease.set_name(name));
    }

    pub fn store(&self) -> &aenv_store::Store {
        &self.site.remote.store
    }

    pub fn capacity(&self) -> Capacity {
        let (memory_mib, available) = host_memory();
        let spare_mib = available.saturating_sub(self.admission.gauge.kept_free());
        Capacity {
            seats: self.admission.seat_count,
            memory_mib,
            spare_mib,
            fingerprint: self.site.host.fingerprint.clone(),
        }
    }

    /// It grows whenever this node has changed what the name of a template or a snapshot means.
    pub fn renamings(&self) -> u64 {
        self.shelf.renamings.load(Ordering::Relaxed)
    }

    /// Has it look up again what it last looked up before then.
    pub fn doubt_names(&self, renamed: Instant) {
        let mut doubted = self.shelf.doubted.lock();
        *doubted = doubted.max(Some(renamed));
    }

    /// From now on, the id of each sandbox that comes, goes, pauses or resumes.
    pub fn changes(&self) -> broadcast::Receiver<Arc<str>> {
        self.roster.changes.subscribe()
    }
}
