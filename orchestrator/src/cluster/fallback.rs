//! The stored states that a sandbox descends from, and that it falls back to if it is lost.
//!
//! They are the snapshots above it in the lineage, and the last pause that it was resumed from through the store. That
//! pause keeps its record and its claim, so no node resumes it again unasked.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};

use super::ClusterService;
use crate::model::{CheckpointId, SANDBOXES, SandboxInfo, snapshot_key};
use crate::storage::PublishState;

/// The most snapshots in the store that a node's lease record names for one sandbox.
const STORED_SNAPSHOTS: usize = 64;
/// The store keeps the lease record of a dead node for the same time.
const KEPT_AFTER_FAILURE: SignedDuration = SignedDuration::from_hours(7 * 24);

impl ClusterService {
    /// The ids of the snapshots above it that may be in the store, nearest first.
    pub(super) fn fallback_snapshots(&self, info: &SandboxInfo) -> Vec<CheckpointId> {
        let (mut ids, mut stored) = (Vec::new(), 0);
        for id in self.lineage.snapshots_above(info.position.parent.as_ref()) {
            stored += usize::from(
                self.records.publish_state(&snapshot_key(&id)).is_none_or(|state| state == PublishState::Sent),
            );
            ids.push(id);
            if stored == STORED_SNAPSHOTS {
                break;
            }
        }
        ids
    }

    /// The keys of the pauses that this node's sandboxes are in or would fall back to, failed ones included.
    pub(crate) fn needed_pauses(&self) -> HashSet<String> {
        let mut needed = HashSet::new();
        for info in self.sandboxes.all() {
            needed
                .extend(info.pause_record().into_iter().chain(info.last_pause.as_ref().map(|pause| pause.key.clone())));
        }
        let failed = self.sandboxes.failures.remains_since(Timestamp::now() - KEPT_AFTER_FAILURE);
        needed.extend(failed.into_iter().filter_map(|info| Some(info.last_pause?.key)));
        needed
    }

    /// Lists this node's pauses in the store that it no longer needs, such as those of a failed sandbox whose time for
    /// a recovery is over.
    pub(crate) fn unneeded_pauses(&self) -> Vec<String> {
        let (mut keys, needed) = (self.records.local_keys(SANDBOXES), self.needed_pauses());
        keys.retain(|key| !needed.contains(key) && self.records.publish_state(key) == Some(PublishState::Sent));
        keys
    }
}
