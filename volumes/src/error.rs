use std::io;
use std::path::PathBuf;

use crate::inode::{MAX_NAME_BYTES, MAX_PATH_BYTES};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no volume {0}")]
    UnknownVolume(String),
    #[error("a volume named {0} exists; delete it, or choose another name")]
    NameTaken(String),
    #[error("a volume's name is 1 to {} letters, digits, _ and -", crate::MAX_VOLUME_NAME_BYTES)]
    VolumeName,
    #[error("this node has {} volumes, which is its limit; delete some", crate::MAX_VOLUMES)]
    TooManyVolumes,
    #[error("volume {volume} is mounted in sandbox {sandbox}; kill that first")]
    Mounted { volume: String, sandbox: String },
    #[error("volume {0} is mounted in a sandbox that is starting; wait for it, and kill that first")]
    InUse(String),

    #[error("no such file or directory")]
    NotFound,
    #[error("it has been deleted")]
    Stale,
    #[error("it already exists")]
    Exists,
    #[error("not a directory")]
    NotDirectory,
    #[error("it is a directory")]
    IsDirectory,
    #[error("the directory is not empty")]
    NotEmpty,
    #[error("its mode does not allow that")]
    Denied,
    #[error("only its owner or root may do that")]
    NotOwner,
    #[error("a link or a move cannot leave its volume")]
    OtherVolume,
    #[error("a name is limited to {MAX_NAME_BYTES} bytes, and a path to {MAX_PATH_BYTES}")]
    NameTooLong,
    #[error("{0}")]
    Invalid(&'static str),
    #[error("the volume would exceed its limit of {limit} {unit}; delete files from it")]
    Full { limit: u64, unit: &'static str },
    #[error("the volume is mounted read-only")]
    ReadOnly,
    #[error("a volume cannot hold a device")]
    Device,
    #[error("the mount has too many locks")]
    TooManyLocks,
    #[error("the mount has too many open files")]
    TooManyOpenFiles,
    #[error("the call came on a connection that its guest has given up")]
    Superseded,

    #[error("{} has lost data, as a file may that is open when its host stops; delete or replace the file", .0.display())]
    Damaged(PathBuf),
    #[error("{} has format {found}, which only a later version of aenv reads", path.display())]
    LaterFormat { path: PathBuf, found: u32 },
    #[error("cannot use {}: {}", .0.display(), .1)]
    Folder(PathBuf, io::Error),
    #[error("cannot use the volume's files on the node: {0}")]
    Io(#[from] io::Error),
    #[error("cannot use the volume's database on the node: {0}")]
    Database(#[from] rusqlite::Error),
}

impl Error {
    /// The error number that a guest's program gets.
    pub(crate) fn number(&self) -> i32 {
        match self {
            Self::NotOwner | Self::Device => libc::EPERM,
            Self::NotFound => libc::ENOENT,
            Self::Denied => libc::EACCES,
            Self::Exists => libc::EEXIST,
            Self::OtherVolume => libc::EXDEV,
            Self::NotDirectory => libc::ENOTDIR,
            Self::IsDirectory => libc::EISDIR,
            Self::Invalid(_) => libc::EINVAL,
            _ if self.is_full() => libc::ENOSPC,
            Self::ReadOnly => libc::EROFS,
            Self::NameTooLong => libc::ENAMETOOLONG,
            Self::NotEmpty => libc::ENOTEMPTY,
            Self::TooManyLocks => libc::ENOLCK,
            Self::TooManyOpenFiles => libc::ENFILE,
            Self::Stale | Self::UnknownVolume(_) | Self::Superseded => libc::ESTALE,
            _ => libc::EIO,
        }
    }

    /// Whether the volume or the node's disk is full.
    pub fn is_full(&self) -> bool {
        match self {
            Self::Full { .. } => true,
            Self::Io(error) => matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded),
            Self::Database(error) => error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull),
            _ => false,
        }
    }
}
