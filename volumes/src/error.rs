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
    /// The volume is full, or the node's disk is.
    pub fn is_full(&self) -> bool {
        match self {
            Self::Full { .. } => true,
            Self::Io(error) => matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded),
            Self::Database(error) => error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull),
            _ => false,
        }
    }
}
