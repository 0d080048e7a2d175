//! How a VM, its VMM or its guest agent has failed.

use std::io;
use std::time::Duration;

use super::{Error, ErrorKind};

#[derive(Debug, thiserror::Error)]
pub enum VmError {
    #[error("the guest's agent does not answer ({0}); a pause or snapshot with memory does not need it")]
    Unresponsive(Box<Error>),
    #[error("the sandbox is running, but the port is not open: nothing listens on {0}")]
    PortClosed(u16),
    #[error("cannot connect to port {port} of the guest: {source}")]
    Connect { port: u16, source: io::Error },
    #[error("the VMM failed at {step}: {cause}")]
    Vmm { step: String, cause: String },
    #[error(
        "one of its vCPUs did not stop within 30 seconds, after which Firecracker cannot capture it; \
         the vCPU probably waited for its memory, so check the store"
    )]
    StuckVcpu,
    #[error("the host's memory ran out while Firecracker saved the guest's changed pages; try again")]
    NoSpaceForPages,
    #[error("the guest agent failed at {step}: {cause}")]
    Agent { step: &'static str, cause: String },
    /// The agent answered, with this reason.
    #[error("{cause}")]
    Refused { step: &'static str, cause: String },
    /// The manual of the first release quotes these words, so a program may look for them.
    #[error("the machine stopped")]
    Stopped,
    #[error("its VM is gone: the host lost power or was restarted, or its VMM ended while the daemon was away")]
    Vanished,
    #[error("the VM took more than {0:?}; the host may be overloaded, or the guest's agent stuck")]
    TooSlow(Duration),
    /// Damaged or full storage, or a lack of memory, as the daemon reported it.
    #[error("{0}")]
    Storage(String),
    #[error("{cause}; its console ends with:\n{console}")]
    WithConsole { cause: Box<Error>, console: String },
}

impl VmError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::WithConsole { cause, .. } if matches!(**cause, Error::Vm(Self::Agent { .. } | Self::TooSlow(_))) => {
                cause.kind()
            }
            Self::Refused { step: "/layer" | "/prepare" | "/volumes", .. } => ErrorKind::Invalid,
            Self::Unresponsive(_) | Self::NoSpaceForPages => ErrorKind::Unavailable,
            Self::Agent { .. } | Self::Refused { .. } => ErrorKind::GuestFailed,
            Self::TooSlow(_) => ErrorKind::TimedOut,
            Self::PortClosed(_)
            | Self::Connect { .. }
            | Self::Vmm { .. }
            | Self::StuckVcpu
            | Self::Stopped
            | Self::Vanished
            | Self::Storage(_)
            | Self::WithConsole { .. } => ErrorKind::Internal,
        }
    }
}
