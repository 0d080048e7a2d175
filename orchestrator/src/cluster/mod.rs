//! A node among others: its lease, what becomes of its sandboxes if it dies, and what gateways need to know of it.
//!
//! `docs/how-to/deploy-a-cluster.md` says why no sandbox runs twice.

mod claims;
mod fallback;
mod lease;
mod lease_record;
mod leftovers;
mod recovery;
mod spill;
mod survey;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use tokio::sync::broadcast;

pub use self::lease::Lease;
pub use self::lease_record::LeaseRecord;
pub use self::recovery::Recovered;
pub use self::spill::SharedFork;
pub use self::survey::{DeadNode, Surveys};
use crate::capacity::host_memory;
use crate::node::Node;

#[derive(Debug, Clone)]
pub struct Capacity {
    pub seats: usize,
    pub memory_mib: u64,
    /// What is available beyond the reserve.
    pub spare_mib: u64,
    /// Its VMM and CPU.
    pub fingerprint: String,
}

impl Node {
    /// Its name in the store.
    pub fn id(&self) -> &str {
        &self.context.remote.node
    }

    /// How operators know it, also once it has died.
    pub fn set_name(&self, name: &str) {
        self.lease().inspect(|lease| lease.set_name(name));
    }

    pub fn store(&self) -> &aenv_store::Store {
        &self.context.remote.store
    }

    pub fn capacity(&self) -> Capacity {
        let (memory_mib, available) = host_memory();
        let spare_mib = available.saturating_sub(self.admission.gauge.kept_free());
        Capacity {
            seats: self.admission.seat_count,
            memory_mib,
            spare_mib,
            fingerprint: self.context.host.fingerprint.clone(),
        }
    }

    /// It grows whenever this node has changed what the name of a template or a snapshot means.
    pub fn name_changes(&self) -> u64 {
        self.records.name_changes.load(Ordering::Relaxed)
    }

    /// Has it look up again what it last looked up before then.
    pub fn doubt_names(&self, renamed: Instant) {
        let mut names_changed_at = self.records.names_changed_at.lock();
        *names_changed_at = names_changed_at.max(Some(renamed));
    }

    /// From now on, the id of each sandbox that comes, goes, pauses or resumes.
    pub fn changes(&self) -> broadcast::Receiver<Arc<str>> {
        self.index.changes.subscribe()
    }
}
