//! What is known about a sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_egress::Policy;
use aenv_proto::guest::{ImageSettings, Protocol, VolumeMount};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::checkpoint::LineagePosition;
use super::ids::{SandboxId, VmId};
use super::ingress::Ingress;
use super::manifest::{Drive, Manifest, VmSize};
use super::record_keys::pause_key;
use super::recovery::{Evicted, LastPause};
use super::request_key::RequestKey;
use super::team::Team;

/// A sandbox's record, in the catalog and in the store.
#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxInfo {
    pub id: SandboxId,
    #[serde(default = "Team::of_old_record")]
    pub team: Team,
    /// The template, image or snapshot that it, or the sandbox that it was forked from, was created with.
    pub template: String,
    #[serde(rename = "shape")]
    pub size: VmSize,
    /// That of its guest's agent, which is as old as the snapshot that it began with.
    #[serde(default)]
    pub protocol: Protocol,
    pub access_token: String,
    pub traffic_token: String,
    pub metadata: BTreeMap<String, String>,
    pub started_at: Timestamp,
    /// When its run times out, or when it was paused.
    pub ends_at: Timestamp,
    pub lifecycle: Lifecycle,
    #[serde(rename = "place")]
    pub position: LineagePosition,
    pub policy: Policy,
    pub ingress: Ingress,
    pub volumes: Vec<VolumeMount>,
    pub(crate) request_key: Option<RequestKey>,
    pub(crate) state: RecordedState,
    /// The last that it was given.
    pub(crate) timeout: Duration,
    /// What remained of its timeout when a pause stopped the countdown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) time_left: Option<Duration>,
    /// Set while it runs only for these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sessions: Option<Sessions>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) image: ImageSettings,
    /// The descriptions of the drives, without their data.
    #[serde(default)]
    pub(crate) drives: Vec<Drive>,
    /// One has been taken of it, or it was rolled back to one, from which another node could recover it.
    #[serde(default)]
    pub(crate) has_snapshot: bool,
    /// In a cluster, this is the last pause in the store that the sandbox descends from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) last_pause: Option<LastPause>,
    /// Between a recovery and its resume: when that state was taken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) recovered_from: Option<Timestamp>,
    /// It is paused only until a node has room for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evicted: Option<Evicted>,
    /// Changes each time that the sandbox comes to a node. It is empty on the node that created the sandbox.
    #[serde(default, rename = "stay")]
    pub(crate) incarnation: String,
    /// Changes whenever the guest does not go on from where it was: at a rollback, and when it boots anew.
    #[serde(default)]
    pub(crate) history: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum RecordedState {
    Running {
        #[serde(rename = "machine")]
        vm: VmId,
    },
    /// `pause` tells this pause from its others, on all nodes.
    Paused { manifest: String, memory: bool, pause: String },
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Lifecycle {
    pub on_timeout: OnTimeout,
    /// Traffic resumes it, if it was paused with its memory.
    pub auto_resume: bool,
    /// How long after a pause it is deleted.
    pub paused_retention: Option<Duration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnTimeout {
    #[default]
    Kill,
    Pause {
        memory: bool,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sessions {
    /// When each runs out, by its id.
    pub ends: BTreeMap<String, Timestamp>,
    /// Whether the sandbox was paused with its memory, and so will be again.
    pub memory: bool,
}

impl Sessions {
    pub fn last_end(&self) -> Timestamp {
        self.ends.values().copied().max().unwrap_or(Timestamp::MIN)
    }
}

impl SandboxInfo {
    pub fn is_paused(&self) -> bool {
        self.paused_with_memory().is_some()
    }

    /// `None` while it runs.
    pub fn paused_with_memory(&self) -> Option<bool> {
        if let RecordedState::Paused { memory, .. } = self.state { Some(memory) } else { None }
    }

    /// The key of its pause's shared record, if it is paused.
    pub(crate) fn pause_record(&self) -> Option<String> {
        if let RecordedState::Paused { pause, .. } = &self.state { Some(pause_key(&self.id, pause)) } else { None }
    }

    /// The name under which volumes keep its locks and replies.
    pub(crate) fn volume_client(&self) -> String {
        format!("{}{}", self.id, self.history)
    }

    pub fn idempotency_key(&self) -> Option<&str> {
        self.request_key.as_ref().map(|request| request.key.as_str())
    }

    /// When a paused sandbox will be deleted.
    pub fn expires_at(&self) -> Option<Timestamp> {
        let retention = self.lifecycle.paused_retention.filter(|_| self.is_paused() && self.evicted.is_none());
        retention.map(|retention| later(self.ends_at, retention))
    }

    /// Its manifest, but for the data.
    pub(crate) fn outline(&self) -> Manifest {
        let (drives, protocol) = (self.drives.clone(), self.protocol);
        Manifest { drives, protocol, ..Manifest::new(self.size, self.image.clone()) }
    }

    pub(crate) fn restart_timeout(&mut self, now: Timestamp, timeout: Duration) {
        (self.timeout, self.ends_at) = (timeout, later(now, timeout));
        (self.time_left, self.sessions) = (None, None);
    }

    /// After a pause, gives it the time that it had left or `least`, whichever is longer. Its sessions get `least`.
    pub(crate) fn continue_countdown(&mut self, now: Timestamp, least: Duration) {
        let left = self.time_left.unwrap_or_default();
        match &mut self.sessions {
            Some(sessions) => sessions.ends.values_mut().for_each(|end| *end = later(now, least)),
            None => self.restart_timeout(now, least),
        }
        self.ends_at = later(now, least.max(left));
    }

    /// Whether it will be paused again when the sessions that it was resumed for are over.
    pub fn has_sessions(&self) -> bool {
        self.sessions.is_some()
    }

    /// When it must stop running, and what becomes of it then.
    pub(crate) fn end_of_run(&self) -> (Timestamp, OnTimeout) {
        match &self.sessions {
            Some(sessions) => (sessions.last_end(), OnTimeout::Pause { memory: sessions.memory }),
            None => (self.ends_at, self.lifecycle.on_timeout),
        }
    }

    /// Its own, and those that say which sandbox it is.
    pub(crate) fn variables(&self) -> BTreeMap<String, String> {
        let identity = [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &self.id), ("E2B_TEMPLATE_ID", &self.template)];
        self.env.clone().into_iter().chain(identity.map(|(name, value)| (name.to_owned(), value.to_owned()))).collect()
    }
}

/// The time from `now` until `time`, which is zero once that has passed.
pub(crate) fn time_between(now: Timestamp, time: Timestamp) -> Duration {
    Duration::try_from(now.duration_until(time)).unwrap_or_default()
}

pub(crate) fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
impl SandboxInfo {
    /// A running sandbox, read from a record as the first release wrote it.
    pub(crate) fn sample(id: &str) -> Self {
        let mut info: Self = serde_json::from_value(crate::model::samples::record("Sandboxes")).unwrap();
        (info.id, info.state) = (SandboxId::new(id), RecordedState::Running { vm: VmId::new(id) });
        Self { volumes: Vec::new(), policy: Policy::default(), has_snapshot: false, ..info }
    }
}
