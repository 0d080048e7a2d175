//! Why a snapshot cannot be found, named or restored.

use super::ErrorKind;

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("snapshot '{0}' was not found")]
    NotFound(String),
    #[error("'{0}' is taken by a template or a snapshot; choose another name")]
    NameTaken(String),
    #[error("{what} must be {available}, as in the snapshot; only a template or an image can start in another size")]
    OtherSize { what: &'static str, available: u32 },
    #[error(
        "the snapshot has other CPUs, memory, disk size or drives than the sandbox; create a sandbox from it instead"
    )]
    DoesNotFitSandbox,
    #[error("part of the saved state is lost, to a power cut before it was on disk or to a failing disk; delete it")]
    Lost,
    /// The VMM or the CPU is not the one that took a snapshot.
    #[error("{0}")]
    Incompatible(String),
}

impl SnapshotError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::OtherSize { .. } | Self::DoesNotFitSandbox => ErrorKind::Invalid,
            Self::NotFound(_) => ErrorKind::NotFound,
            Self::NameTaken(_) | Self::Incompatible(_) => ErrorKind::Conflict,
            Self::Lost => ErrorKind::Gone,
        }
    }
}
