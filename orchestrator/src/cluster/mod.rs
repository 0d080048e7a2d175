//! A node among others: its lease, what becomes of its sandboxes if it dies, and what gateways need to know of it.
//!
//! `docs/explanation/cluster.md` says why no sandbox runs twice.

mod claims;
mod fallback;
mod forks;
mod garbage;
mod lease;
mod lease_record;
mod membership;
mod pauses;
mod recovery;
mod survey;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use aenv_volumes::Volumes;

pub use self::claims::Claims;
pub use self::forks::SharedFork;
pub use self::lease::Lease;
pub use self::lease_record::LeaseRecord;
pub use self::recovery::Recovered;
pub use self::survey::{DeadNode, Surveys};
use crate::capacity::Admission;
use crate::model::NodeId;
use crate::sandbox::SandboxService;
use crate::secrets::Secrets;
use crate::snapshots::SnapshotService;
use crate::storage::{Lineage, SharedRecords};

/// A node's dealings with the other nodes on its store. Outside a cluster it has no lease, and only pauses are shared.
pub struct ClusterService {
    pub(crate) claims: Arc<Claims>,
    pub(crate) surveys: Surveys,
    pub(crate) sandboxes: Arc<SandboxService>,
    pub(crate) snapshots: Arc<SnapshotService>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) records: Arc<SharedRecords>,
    pub(crate) lineage: Arc<Lineage>,
}

impl ClusterService {
    /// The node's id in the store.
    pub fn node_id(&self) -> &NodeId {
        &self.claims.remote.node
    }

    /// Sets the name by which operators know the node, also once it has died.
    pub fn set_name(&self, name: &str) {
        self.lease().inspect(|lease| lease.set_name(name));
    }

    pub fn store(&self) -> &aenv_store::Store {
        &self.claims.remote.store
    }

    /// How often this node has changed what the name of a template or a snapshot means.
    pub fn name_changes(&self) -> u64 {
        self.records.name_changes.load(Ordering::Relaxed)
    }

    /// Another node has changed a name at that time, so this node no longer trusts what it looked up before.
    pub fn expire_names(&self, changed_at: Instant) {
        let mut latest = self.records.names_changed_at.lock();
        *latest = latest.max(Some(changed_at));
    }

    fn lease(&self) -> Option<&Lease> {
        self.claims.lease.as_deref()
    }
}
