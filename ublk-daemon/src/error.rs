//! The daemon's error type.

use std::io;
use std::path::PathBuf;

use crate::ids::{BlobId, InvalidId, VmId};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it makes jails and devices, so it needs root; start it with sudo")]
    NotRoot,
    #[error("another daemon is using {0}; stop it first")]
    AlreadyRunning(PathBuf),
    #[error("there is no account named {0}; create it, or pass --server-user")]
    UnknownUser(String),
    #[error(transparent)]
    Host(#[from] aenv_host::UnmetRequirement),
    #[error("{0}; or pass --allow-emulation, which is slow and no security boundary")]
    NoKvm(aenv_host::UnmetRequirement),
    #[error("cannot read {path}: {source}; `aenv prepare` makes the guest's files")]
    GuestFiles { path: PathBuf, source: io::Error },
    #[error("{what} must be {rule}")]
    Invalid { what: &'static str, rule: &'static str },
    #[error(transparent)]
    InvalidId(#[from] InvalidId),
    #[error("there is no VM {0}")]
    UnknownVm(VmId),
    #[error("VM {0} exists already")]
    VmExists(VmId),
    #[error(
        "the memory was captured with another VMM or CPU; start from the disk alone, \
         or restart aenv-server if it is a template's"
    )]
    ForeignSnapshot,
    #[error("all user ids for VMMs are taken; kill some sandboxes")]
    NoFreeUid,
    #[error("the VMM of VM {0} has exited")]
    VmmExited(VmId),
    #[error("cannot read {blob} from the store: {source}")]
    Stored { blob: BlobId, source: io::Error },
    #[error("{0} is only staged; store it first")]
    NotStored(BlobId),
    #[error("{blob} has {here} bytes on this node, not {said}")]
    WrongSize { blob: BlobId, here: u64, said: u64 },
    #[error("the disk that holds {0} is full; free some of it, for example by deleting snapshots")]
    DiskFull(PathBuf),
    #[error("VM {0} has {1} layers, as compaction is behind; try again shortly")]
    TooDeep(VmId, usize),
    #[error(transparent)]
    Layer(#[from] overlaybd::Error),
    /// An earlier failure of a disk or memory image, kept as it was reported.
    #[error("{0}")]
    Fault(String),
    #[error("{0}")]
    Helper(String),
    #[error("cannot {action}: {source}")]
    System { action: String, source: io::Error },
}

impl Error {
    pub fn is_lack_of_space(&self) -> bool {
        match self {
            Self::DiskFull(_) => true,
            Self::System { source, .. } => source.raw_os_error().is_some_and(is_lack_of_space),
            Self::Layer(error) => is_lack_of_space(error.errno()),
            _ => false,
        }
    }
}

pub fn is_lack_of_space(errno: i32) -> bool {
    matches!(errno, libc::ENOSPC | libc::EDQUOT)
}

/// Adds the purpose of a failed system call to its error.
pub trait Context<T> {
    fn context<A: Into<String>>(self, action: impl FnOnce() -> A) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context<A: Into<String>>(self, action: impl FnOnce() -> A) -> Result<T> {
        self.map_err(|error| Error::System { action: action().into(), source: error.into() })
    }
}

/// Treats a missing file as success, so that clean-up is safe to repeat.
pub fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(()),
        other => other,
    }
}
