pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. `object` is a name below `v1/`.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A location, a key, an id or a range is not acceptable.
    #[error("{0}")]
    Invalid(String),
    /// The store is down, slow, throttling, or its bucket or folder is gone.
    #[error("the store at {location} is unavailable: {cause}")]
    Unavailable { location: String, cause: String },
    #[error("the store at {location} denied access: {cause}; check the credentials and their permissions")]
    Denied { location: String, cause: String },
    #[error(
        "the store at {location} denied access: its files belong to uid {owner}, and this server runs as uid {own}; \
         give the server's account the same uid on all nodes that share the folder, and make it the folder's owner"
    )]
    OtherOwner { location: String, owner: u32, own: u32 },
    #[error("the store at {location} is full: {cause}; make room or collect its garbage")]
    Full { location: String, cause: String },
    #[error(
        "the store at {location} let several writers create one object, so a sandbox could run twice; \
         use one that honours If-None-Match, or gs:// for a bucket of Google's"
    )]
    Unconditional { location: String },
    /// Other users of the store kept undoing a step.
    #[error("the store is too busy to {action}; try again")]
    Busy { action: String },
    /// The work took so long that finishing it would not be safe.
    #[error("{work} took more than {hours} hours and was given up; try again")]
    Overdue { work: &'static str, hours: u64 },
    /// The [`BlobSource`](crate::BlobSource) failed.
    #[error("cannot read blob {id} to upload it: {cause}")]
    Source { id: String, cause: String, transient: bool },
    /// The host refused a thread, or is shutting down.
    #[error("cannot run the store's work on this host: {0}")]
    Host(String),
    #[error("v1/{object} is missing from the store; restore it, or rebuild what it belongs to")]
    Missing { object: String },
    #[error("v1/{object} in the store is corrupt: {defect}; restore it, or delete it and rebuild what it belongs to")]
    Corrupt { object: String, defect: String },
    #[error(
        "v1/{object} in the store is truncated: it has fewer than {needed} bytes; restore it, or delete it and rebuild \
         what it belongs to"
    )]
    Truncated { object: String, needed: u64 },
    #[error("v1/{object} in the store has format version {version}, which this version cannot read; upgrade this node")]
    LaterFormat { object: String, version: u32 },
}

impl Error {
    /// Whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unavailable { .. }
            | Self::Denied { .. }
            | Self::OtherOwner { .. }
            | Self::Full { .. }
            | Self::Busy { .. }
            | Self::Overdue { .. }
            | Self::Host(_) => true,
            Self::Source { transient, .. } => *transient,
            Self::Invalid(_)
            | Self::Unconditional { .. }
            | Self::Missing { .. }
            | Self::Corrupt { .. }
            | Self::Truncated { .. }
            | Self::LaterFormat { .. } => false,
        }
    }

    pub(crate) fn corrupt(object: &str, defect: impl ToString) -> Self {
        Self::Corrupt { object: object.to_owned(), defect: defect.to_string() }
    }

    pub(crate) fn host(cause: impl ToString) -> Self {
        Self::Host(cause.to_string())
    }
}
