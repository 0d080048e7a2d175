//! Why a node may not run or recover a sandbox that other nodes know of.

use super::{Error, ErrorKind};
use crate::model::SandboxId;

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("the sandbox is in the store, which must answer so that no two nodes resume it: {0}")]
    Unclaimed(Box<Error>),
    #[error("this node has lost touch with the store, so another may be taking the sandbox over; try again shortly")]
    Unleased,
    #[error("sandbox {0} is not lost; only one that has failed, or whose node has died, is recovered")]
    NotLost(SandboxId),
    #[error("sandbox {0} had no snapshot in the store when it was lost; create a new one")]
    Unrecoverable(SandboxId),
    #[error(
        "sandbox {0} has opted out of recovery with the metadata aenv.recoverable; create a new one from a snapshot"
    )]
    OptedOut(SandboxId),
}

impl ClusterError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NotLost(_) => ErrorKind::Conflict,
            Self::Unrecoverable(_) | Self::OptedOut(_) => ErrorKind::Gone,
            Self::Unclaimed(_) | Self::Unleased => ErrorKind::Unavailable,
        }
    }
}
