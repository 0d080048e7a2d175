//! Why a sandbox cannot be found, or refuses an operation.

use super::ErrorKind;
use crate::model::SandboxId;

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    /// `ended` says why, for a sandbox that neither was killed nor timed out.
    #[error("sandbox {id} was not found{}", ended.as_ref().map(|cause| format!(": it ended because {cause}")).unwrap_or_default())]
    NotFound { id: String, ended: Option<String> },
    /// SDKs tell by the words "was not found" that a sandbox does not run.
    #[error("sandbox {0} was not found running: it is paused; connect to it to resume it")]
    Paused(SandboxId),
    #[error("sandbox {0} is running already")]
    Running(SandboxId),
    #[error(
        "sandbox {0} was paused with its memory, so its disk alone may lack writes; resume it first, or keep the memory"
    )]
    DiskNotSynced(SandboxId),
    #[error("the session is over, as the sandbox has been paused since, or resumed for good")]
    NoSessions,
    #[error("this child did not start at the first request with that idempotency key, or has ended since")]
    ChildGone,
    #[error("the sandbox's volume '{0}' is on another node, or has been deleted; it runs only where that volume is")]
    VolumeElsewhere(String),
    #[error("volumeMounts: the volume '{0}' was not found, as it has just been deleted")]
    VolumeDeleted(String),
}

impl SandboxError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::VolumeDeleted(_) => ErrorKind::Invalid,
            Self::NotFound { .. } => ErrorKind::NotFound,
            Self::Paused(_)
            | Self::Running(_)
            | Self::DiskNotSynced(_)
            | Self::NoSessions
            | Self::VolumeElsewhere(_) => ErrorKind::Conflict,
            Self::ChildGone => ErrorKind::Gone,
        }
    }
}
