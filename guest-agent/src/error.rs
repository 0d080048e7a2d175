//! System call failures that say what was being attempted.

use std::fmt::Display;
use std::io;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {source}")]
pub struct OsError {
    action: String,
    pub source: io::Error,
}

pub trait Context<T> {
    /// `action` completes the sentence "cannot ...".
    fn context(self, action: impl Display) -> Result<T, OsError>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T, OsError> {
        self.map_err(|source| OsError { action: action.to_string(), source: source.into() })
    }
}

/// Runs blocking work off the runtime's only thread. The work finishes even if the caller stops waiting.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
