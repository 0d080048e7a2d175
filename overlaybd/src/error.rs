use std::io;

use rustix::io::Errno;

/// The result of an operation on a layer, a stack or a disk.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an operation failed. `name` is a layer's name or a file's path.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The host or a [`Source`](crate::Source) failed. A retry may succeed.
    #[error("I/O on {name} failed: {source}; check the health and free space of the storage behind it")]
    Io { name: String, source: io::Error },
    /// The stored bytes break their format or fail a checksum. A retry will not help.
    #[error("{name} is damaged: {defect}; replace it with a good copy")]
    Damaged { name: String, defect: String },
    /// The file uses a format or a feature that this crate does not read.
    #[error("{name} uses {feature}, which this version cannot read; convert it or upgrade")]
    Unsupported { name: String, feature: String },
    /// A request reaches past the end of the disk.
    #[error("{len} bytes at offset {offset} reach past the end of a {size}-byte disk")]
    OutOfRange { offset: u64, len: u64, size: u64 },
    /// A request does not cover whole sectors.
    #[error("{len} bytes at offset {offset} are not whole sectors; use multiples of 512")]
    Unaligned { offset: u64, len: u64 },
    /// A [`LayerWriter`](crate::LayerWriter) was given a range before the end of the previous one.
    #[error("offset {offset} comes before {next}, where the previous range ended; write in ascending order")]
    OutOfOrder { offset: u64, next: u64 },
    /// A disk or a layer cannot have this size.
    #[error("a disk cannot have {size} bytes; use a multiple of 512 from {min} to {max}")]
    InvalidSize { size: u64, min: u64, max: u64 },
    /// A stack has too many layers.
    #[error("a stack of {layers} layers exceeds the limit of 255; merge some of them")]
    TooDeep { layers: usize },
    /// The directory for a new disk already holds something.
    #[error("{name} is not empty; give each new disk an empty directory")]
    NotEmpty { name: String },
    /// Another [`Disk`](crate::Disk), in this process or another, has the directory open.
    #[error("the disk in {name} is already open; close it there first")]
    InUse { name: String },
    /// The directory has no disk, which is also what a power cut before the first flush may leave.
    #[error("{name} holds no disk: it was removed, or lost before its first flush; create it again")]
    NoDisk { name: String },
    /// The host failed to store earlier writes, so the disk has stopped serving.
    #[error("the host may have lost writes to {name}; repair its storage, then reopen the disk at its last flush")]
    WritesLost { name: String },
}

impl Error {
    /// Whether a [`Source`](crate::Source) has only declined to wait for its bytes.
    pub fn would_block(&self) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == io::ErrorKind::WouldBlock)
    }

    /// The positive error number that a block front end should answer with.
    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::Io { source, .. } if source.kind() == io::ErrorKind::StorageFull => Errno::NOSPC,
            Self::Io { source, .. } if source.kind() == io::ErrorKind::QuotaExceeded => Errno::DQUOT,
            Self::OutOfRange { .. } | Self::Unaligned { .. } | Self::OutOfOrder { .. } => Errno::INVAL,
            _ => Errno::IO,
        };
        errno.raw_os_error()
    }
}

/// A defect in a file's bytes. It travels inside an `io::Error` up to the caller that knows the file's name.
#[derive(Debug, thiserror::Error)]
enum FormatError {
    #[error("{0}")]
    Damaged(String),
    #[error("unsupported: {0}")]
    Unsupported(String),
}

pub(crate) fn damaged(defect: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, FormatError::Damaged(defect.into()))
}

pub(crate) fn unsupported(feature: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, FormatError::Unsupported(feature.into()))
}

/// Fails with [`damaged`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($defect:tt)+) => {
        if !$condition {
            return Err($crate::error::damaged(format!($($defect)+)));
        }
    };
}
pub(crate) use require;

pub(crate) trait Named<T> {
    /// Attributes a failure to the layer or file called `name`.
    fn named(self, name: &str) -> Result<T>;
}

impl<T> Named<T> for io::Result<T> {
    fn named(self, name: &str) -> Result<T> {
        self.map_err(|error| {
            let name = name.to_owned();
            match error.downcast::<FormatError>() {
                Ok(FormatError::Damaged(defect)) => Error::Damaged { name, defect },
                Ok(FormatError::Unsupported(feature)) => Error::Unsupported { name, feature },
                Err(source) => Error::Io { name, source },
            }
        })
    }
}
