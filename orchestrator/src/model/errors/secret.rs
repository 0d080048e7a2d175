//! Why a secret cannot be found, made or used.

use super::ErrorKind;

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("secret '{0}' was not found")]
    NotFound(String),
    #[error("a secret named '{0}' exists already; update it, or choose another name")]
    Exists(String),
    #[error("{0} stands for no secret of this node; create the secret first (identity tokens are not supported)")]
    UnknownPlaceholder(String),
}

impl SecretError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::UnknownPlaceholder(_) => ErrorKind::Invalid,
            Self::NotFound(_) => ErrorKind::NotFound,
            Self::Exists(_) => ErrorKind::Conflict,
        }
    }
}
