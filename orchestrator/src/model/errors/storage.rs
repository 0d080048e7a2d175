//! How the catalog, the disk or the shared records have failed.

use std::io;
use std::time::Duration;

use super::ErrorKind;

#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error("{0}")]
    DiskFull(String),
    #[error("the store did not answer within {0:?}")]
    StoreSilent(Duration),
    #[error("the store's record {key} cannot be read: {cause}; if a later release wrote it, upgrade aenv")]
    StoreRecord { key: String, cause: String },
    #[error(
        "this node's data is in the store that was at {0}, and --store leads to another; \
         mount that one or copy all of it there, or start with empty state folders"
    )]
    OtherStore(String),
    #[error("the catalog failed: {0}")]
    Catalog(rusqlite::Error),
    #[error("cannot sync the catalog: {0}")]
    CatalogSync(io::Error),
    #[error("the catalog holds a record that cannot be read: {0}")]
    CatalogRecord(serde_json::Error),
    #[error("the catalog has format {0}, which is from a later release; upgrade aenv")]
    CatalogVersion(u32),
}

impl StorageError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::StoreSilent(_) => ErrorKind::Unavailable,
            Self::DiskFull(_) => ErrorKind::DiskFull,
            Self::StoreRecord { .. }
            | Self::OtherStore(_)
            | Self::Catalog(_)
            | Self::CatalogSync(_)
            | Self::CatalogRecord(_)
            | Self::CatalogVersion(_) => ErrorKind::Internal,
        }
    }
}
