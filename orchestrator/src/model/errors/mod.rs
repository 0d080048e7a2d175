//! What can go wrong in a node. Each subject has an enum of its own, and [`Error`] is the sum of them.
//!
//! The enums are not nested by folder, because a cause would then have a different shape for each path that it can take
//! upward. Here a caller finds a cause, such as a daemon that does not answer, with one pattern.

mod capacity;
mod cluster;
mod daemon;
mod kind;
mod sandbox;
mod secret;
mod snapshot;
mod storage;
mod template;
mod vm;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

pub use self::capacity::CapacityError;
pub use self::cluster::ClusterError;
pub use self::daemon::DaemonError;
pub use self::kind::ErrorKind;
pub use self::sandbox::SandboxError;
pub use self::secret::SecretError;
pub use self::snapshot::SnapshotError;
pub use self::storage::StorageError;
pub use self::template::TemplateError;
pub use self::vm::VmError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Template(#[from] TemplateError),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    #[error(transparent)]
    Capacity(#[from] CapacityError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Secret(#[from] SecretError),
    #[error(transparent)]
    Vm(#[from] VmError),
    #[error(transparent)]
    Daemon(#[from] DaemonError),
    #[error(transparent)]
    Storage(#[from] StorageError),

    // These causes belong to no one subject.
    #[error("{what} must be {rule}")]
    Invalid { what: &'static str, rule: &'static str },
    #[error("{what} failed: {cause}")]
    Within { what: String, cause: Box<Error> },
    /// The outcome of work that several callers waited for.
    #[error(transparent)]
    Shared(Arc<Error>),
    #[error("{done}, but is not on disk yet: {cause}")]
    NotOnDisk { done: String, cause: Box<Error> },
    #[error("{done}, but is not in the store yet, and will follow: {cause}")]
    NotInStore { done: String, cause: Box<Error> },
    #[error(transparent)]
    Policy(#[from] aenv_egress::InvalidPolicy),
    #[error(transparent)]
    Volumes(#[from] aenv_volumes::Error),
    #[error("the idempotency key has been used for another request, which made {0}")]
    KeyReused(String),
    #[error("the node hit a bug of its own, which its log has more about: {0}")]
    Panicked(String),
    #[error(transparent)]
    Image(#[from] aenv_oci::Error),
    #[error(transparent)]
    Store(#[from] aenv_store::Error),
    #[error("cannot {action}: {source}")]
    Io { action: &'static str, source: io::Error },
    #[error("cannot open {path}: {source}")]
    Folder { path: PathBuf, source: io::Error },
    #[error("another aenv-server is using {0}; stop it first")]
    AlreadyRunning(PathBuf),
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Template(error) => error.kind(),
            Self::Snapshot(error) => error.kind(),
            Self::Sandbox(error) => error.kind(),
            Self::Capacity(error) => error.kind(),
            Self::Cluster(error) => error.kind(),
            Self::Secret(error) => error.kind(),
            Self::Vm(error) => error.kind(),
            Self::Daemon(error) => error.kind(),
            Self::Storage(error) => error.kind(),

            Self::Shared(cause) => cause.kind(),
            Self::Within { cause, .. } => cause.kind(),
            Self::NotOnDisk { cause, .. } if matches!(**cause, Self::Storage(StorageError::DiskFull(_))) => {
                ErrorKind::DiskFull
            }
            Self::Store(error) if error.is_transient() => ErrorKind::Unavailable,
            Self::Image(error) => match error.kind() {
                aenv_oci::ErrorKind::NotFound => ErrorKind::NotFound,
                aenv_oci::ErrorKind::Unavailable => ErrorKind::Unavailable,
                aenv_oci::ErrorKind::Io => ErrorKind::Internal,
                // That includes a registry's refusal of a login, which is not about the caller's API key.
                _ => ErrorKind::Invalid,
            },
            Self::Invalid { .. } | Self::Policy(_) => ErrorKind::Invalid,
            Self::KeyReused(_) => ErrorKind::Conflict,
            Self::NotOnDisk { .. }
            | Self::NotInStore { .. }
            | Self::Volumes(_)
            | Self::Panicked(_)
            | Self::Store(_)
            | Self::Io { .. }
            | Self::Folder { .. }
            | Self::AlreadyRunning(_) => ErrorKind::Internal,
        }
    }

    /// Returns the innermost error, without the wrappers that only add context.
    pub fn root(&self) -> &Self {
        match self {
            Self::Shared(cause) => cause.root(),
            Self::Within { cause, .. } => cause.root(),
            _ => self,
        }
    }

    /// Returns the message without what a guest has said or was told to run, because that may hold a user's secrets.
    pub fn for_log(&self) -> String {
        match self.root() {
            Self::Vm(VmError::WithConsole { cause, .. }) => cause.for_log(),
            Self::Vm(VmError::Agent { step, .. } | VmError::Refused { step, .. }) => {
                format!("the guest agent failed at {step}")
            }
            Self::Vm(VmError::Unresponsive(_)) => "the guest's agent does not answer".to_owned(),
            Self::Template(TemplateError::CommandFailed { outcome, .. }) => format!("a command {outcome}"),
            other => other.to_string(),
        }
    }

    pub(crate) fn within(what: impl Into<String>) -> impl FnOnce(Self) -> Self {
        |cause| match cause {
            Self::Template(TemplateError::CommandFailed { .. }) => cause,
            _ => Self::Within { what: what.into(), cause: cause.into() },
        }
    }

    pub(crate) fn io(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { action, source }
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        let message = status.message().to_owned();
        match status.code() {
            // Only a status that was made on this side, from a broken connection, has a source.
            _ if std::error::Error::source(&status).is_some() => DaemonError::Unreachable(message).into(),
            tonic::Code::ResourceExhausted => StorageError::DiskFull(message).into(),
            tonic::Code::FailedPrecondition => SnapshotError::Incompatible(message).into(),
            tonic::Code::Aborted => CapacityError::Busy(message).into(),
            _ => DaemonError::Failed(message).into(),
        }
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::Storage(match error.sqlite_error_code() {
            Some(rusqlite::ErrorCode::DiskFull) => {
                StorageError::DiskFull("the disk that holds the catalog is full; free some of it".to_owned())
            }
            _ => StorageError::Catalog(error),
        })
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        StorageError::CatalogRecord(error).into()
    }
}
