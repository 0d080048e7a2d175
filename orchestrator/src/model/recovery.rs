//! What a sandbox's record says about moving it to another node, and about recovering it there.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use super::errors::{Error, Result};
use super::ids::SandboxId;
use super::sandbox_info::SandboxInfo;

/// The key in a sandbox's metadata by which it opts out of recovery. Stock SDKs have no other way to say so.
const RECOVERABLE_KEY: &str = "aenv.recoverable";

/// Describes a sandbox that a drain has paused, and that resumes as soon as a node has room.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Evicted {
    /// What was left of the sandbox's timeout.
    pub left: Duration,
    /// The fingerprint of the nodes that can restore the sandbox.
    pub fingerprint: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LastPause {
    /// The key of the pause's record.
    pub key: String,
    pub taken_at: Timestamp,
    /// This time is by the clock of the node that has had the sandbox since.
    resumed_at: Timestamp,
}

impl LastPause {
    /// A rollback to any other checkpoint drops the pause, so each later checkpoint of the sandbox descends from it.
    pub fn precedes(&self, sandbox: &SandboxId, checkpoint: &Checkpoint) -> bool {
        checkpoint.sandbox == *sandbox && checkpoint.created_at > self.resumed_at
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

    /// Forgets a pause that a rollback to `checkpoint` abandons.
    pub(crate) fn fall_back_to(&mut self, checkpoint: Option<&Checkpoint>) {
        self.has_snapshot = true;
        self.last_pause.take_if(|pause| !checkpoint.is_some_and(|checkpoint| pause.precedes(&self.id, checkpoint)));
    }

    /// Notes the pause in the store from which the sandbox is about to be resumed.
    pub(crate) fn keep_pause(&mut self, key: String, now: Timestamp) {
        let taken_at = self.recovered_from.unwrap_or(self.ends_at);
        self.last_pause = Some(LastPause { key, taken_at, resumed_at: now });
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
