//! How a call to the daemon has failed.

use super::ErrorKind;

#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    #[error("uvm-ublk-daemon does not answer ({0}); start it")]
    Unreachable(String),
    #[error("uvm-ublk-daemon failed: {0}")]
    Failed(String),
}

impl DaemonError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Unreachable(_) => ErrorKind::Unavailable,
            Self::Failed(_) => ErrorKind::Internal,
        }
    }
}
