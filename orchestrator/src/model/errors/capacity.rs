//! Why the node or a team has no room.

use super::ErrorKind;
use crate::model::Team;

#[derive(Debug, thiserror::Error)]
pub enum CapacityError {
    #[error("the maximum number of concurrent sandboxes ({0}) is reached; kill or pause one, or raise --max-sandboxes")]
    NodeFull(usize),
    /// Harbor queues on the same first words.
    #[error(
        "the maximum number of concurrent sandboxes is reached for now: the host has {available} MiB of memory left, \
         and keeps {reserve}; kill or pause one, or lower --reserve-mb"
    )]
    ShortOfMemory { available: u64, reserve: u64 },
    #[error(
        "the maximum number of concurrent sandboxes is reached for team {team}, whose quota of {what} is {most}; \
         kill or pause one, or ask the operator for more"
    )]
    TeamFull { team: Team, what: &'static str, most: u64 },
    #[error(
        "that would take team {team} over its quota of {what}, which is {most}; use less, or ask the operator for more"
    )]
    OverQuota { team: Team, what: &'static str, most: u64 },
    #[error(
        "the guest has changed more memory than the {space_mib} MiB that the host has left to capture it; it runs on, \
         so end other sandboxes and try again, or keep only its disk"
    )]
    CaptureTooLarge { space_mib: u64 },
    #[error("this node is being drained; use another, or run `aenv node reopen`")]
    Draining,
    /// Trying again shortly will do.
    #[error("{0}")]
    Busy(String),
}

impl CapacityError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::OverQuota { .. } => ErrorKind::Forbidden,
            Self::NodeFull(_) | Self::TeamFull { .. } | Self::ShortOfMemory { .. } => ErrorKind::Full,
            Self::CaptureTooLarge { .. } | Self::Draining | Self::Busy(_) => ErrorKind::Unavailable,
        }
    }
}
