//! What happens to sandboxes, for those who follow the node and for each sandbox's log.

use std::sync::Arc;

use jiff::Timestamp;

use super::sandbox_info::SandboxInfo;

/// How far a follower may fall behind before it is told that it has missed some.
pub(crate) const BACKLOG: usize = 16_384;

#[derive(Clone)]
pub struct Event {
    pub time: Timestamp,
    /// The sandbox as it was just after the event.
    pub sandbox: Arc<SandboxInfo>,
    pub kind: EventKind,
    /// The template, the snapshot or the cause, where there is one.
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    Created,
    Paused,
    Resumed,
    Snapshotted,
    Forked,
    RolledBack,
    Killed,
    TimedOut,
    Failed,
    /// Another node has resumed or killed it.
    Moved,
    /// The node has stopped its guest: it is out of memory, until there is traffic or room, or has lost its lease.
    Held,
    Released,
    /// Its guest's kernel has killed a process for lack of memory.
    OutOfMemory,
}

impl EventKind {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Created => "Sandbox created",
            Self::Paused => "Sandbox paused",
            Self::Resumed => "Sandbox resumed",
            Self::Snapshotted => "Snapshot taken",
            Self::Forked => "Sandbox forked",
            Self::RolledBack => "Sandbox rolled back",
            Self::Killed => "Sandbox killed",
            Self::TimedOut => "Sandbox timed out",
            Self::Failed => "Sandbox failed",
            Self::Moved => "Sandbox taken by another node",
            Self::Held => "Sandbox stopped, as its node lacks memory or its lease",
            Self::Released => "Sandbox goes on",
            Self::OutOfMemory => "Sandbox ran out of memory",
        }
    }
}
