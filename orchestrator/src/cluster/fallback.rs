//! The stored states that a sandbox descends from, and that it falls back to if it is lost.
//!
//! They are the snapshots above it in the lineage, and the last pause that it was resumed from through the store. That
//! pause keeps its record and its claim, so no node resumes it again unasked.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::events::EventKind;
use crate::handover::SANDBOXES;
use crate::lineage::Step;
use crate::node::Node;
use crate::sandbox::SandboxInfo;
use crate::shelf::Stage;
use crate::snapshots::snapshot_key;

/// The key in a sandbox's metadata by which it opts out of recovery. Stock SDKs have no other way to say so.
const RECOVERABLE_KEY: &str = "aenv.recoverable";
/// The most snapshots in the store that a node's roll names for one sandbox.
const STORED_SNAPSHOTS: usize = 64;
/// As long as the store keeps the roll of a dead node.
const KEPT_AFTER_FAILURE: SignedDuration = SignedDuration::from_hours(7 * 24);
const STRIKE_LIMIT: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LastPause {
    /// Of its record.
    pub key: String,
    pub taken_at: Timestamp,
    /// By the clock of the node that has had the sandbox since.
    resumed_at: Timestamp,
}

impl LastPause {
    /// A rollback to any other step drops the pause, so each later step of the sandbox descends from it.
    pub fn precedes(&self, sandbox: &str, step: &Step) -> bool {
        step.sandbox == sandbox && step.created_at > self.resumed_at
    }
}

fn wants_recovery(metadata: &BTreeMap<String, String>) -> Result<bool> {
    let Some(value) = metadata.get(RECOVERABLE_KEY) else { return Ok(true) };
    let invalid = |_| Error::Invalid { what: "the metadata aenv.recoverable", rule: "true or false" };
    value.to_ascii_lowercase().parse().map_err(invalid)
}

/// A misspelt value must not pass for either.
pub(crate) fn check_recoverable(metadata: &BTreeMap<String, String>) -> Result<()> {
    wants_recovery(metadata).map(drop)
}

impl SandboxInfo {
    pub(crate) fn wants_recovery(&self) -> bool {
        wants_recovery(&self.metadata).unwrap_or(true)
    }

    /// Whether another node may have a state to recover it from, beside its present pause.
    pub(crate) fn has_fallback(&self) -> bool {
        self.wants_recovery() && (self.has_snapshot || self.last_pause.is_some())
    }

    /// Forgets a pause that a rollback to `step` abandons.
    pub(crate) fn fall_back_to(&mut self, step: Option<&Step>) {
        self.has_snapshot = true;
        self.last_pause.take_if(|pause| !step.is_some_and(|step| pause.precedes(&self.id, step)));
    }

    /// For a paused sandbox that is about to be resumed from the store.
    pub(crate) fn keep_pause(&mut self, key: String) {
        let taken_at = self.recovered_from.unwrap_or(self.ends_at);
        self.last_pause = Some(LastPause { key, taken_at, resumed_at: Timestamp::now() });
    }
}

impl Node {
    /// The ids of the snapshots above it that may be in the store, nearest first.
    pub(super) fn fallback_snapshots(&self, info: &SandboxInfo) -> Vec<String> {
        let (mut ids, mut stored) = (Vec::new(), 0);
        for id in self.lineage.snapshots_above(info.place.parent.as_deref()) {
            stored += usize::from(self.shelf.stage(&snapshot_key(&id)).is_none_or(|stage| stage == Stage::Sent));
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
        for info in self.sandboxes() {
            needed.extend(info.offer().into_iter().chain(info.last_pause.as_ref().map(|pause| pause.key.clone())));
        }
        let failed = self.failures.remains_since(Timestamp::now() - KEPT_AFTER_FAILURE);
        needed.extend(failed.into_iter().filter_map(|info| Some(info.last_pause?.key)));
        needed
    }

    /// Those in the store that it has and does not need, as when the time to recover a failed sandbox is over.
    pub(crate) fn unneeded_pauses(&self) -> Vec<String> {
        let (mut keys, needed) = (self.shelf.local_keys(SANDBOXES), self.needed_pauses());
        keys.retain(|key| !needed.contains(key) && self.shelf.stage(key) == Some(Stage::Sent));
        keys
    }

    pub(crate) async fn drop_pause(&self, pause: &LastPause) {
        if let Err(error) = self.shelf.delete(&pause.key).await {
            tracing::warn!("{} stays in the store for now: {error}", pause.key);
        }
    }

    /// Returns when a recovery would go by the sandbox as it is now.
    pub(crate) async fn note_rollback(&self, info: &SandboxInfo) -> Result<()> {
        let Some(lease) = self.lease().filter(|_| info.wants_recovery()) else { return Ok(()) };
        let done = "the sandbox is rolled back".to_owned();
        lease.renew().await.map_err(|cause| Error::NotInStore { done, cause: cause.into() })
    }

    /// For a sandbox that has left the roster. One that was killed or has timed out must not be lost with the node later.
    pub(crate) async fn note_end(&self, info: &SandboxInfo, ending: EventKind) {
        match (ending, &info.last_pause) {
            (EventKind::Failed, _) | (EventKind::Moved, None) => return,
            // It is now for the node that has the sandbox to delete.
            (EventKind::Moved, Some(pause)) => return drop(self.shelf.forget(&pause.key).await),
            (_, Some(pause)) => self.drop_pause(pause).await,
            (_, None) => {}
        }
        if let Some(lease) = self.lease().filter(|lease| lease.is_valid() && lease.may_name(&info.id)) {
            let _ = tokio::time::timeout(STRIKE_LIMIT, lease.renew()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_true_and_false_say_whether_to_recover() {
        let with = |value: &str| wants_recovery(&[(RECOVERABLE_KEY.to_owned(), value.to_owned())].into()).ok();
        assert_eq!(["true", "false", "False", "no", ""].map(with), [Some(true), Some(false), Some(false), None, None]);
        assert!(wants_recovery(&BTreeMap::new()).unwrap());
    }
}
