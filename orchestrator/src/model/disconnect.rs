//! Why the connections to a guest were cut, in words for the clients that had one.

/// E2B's SDKs tell by the words "was not found" that a sandbox does not run, and its tests look for the phrase that a
/// kill quotes.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Disconnect {
    #[error(
        "The sandbox was not found running: it was paused during this request. A command lives on in it; \
         connect to the sandbox to resume it, and then to the command's pid"
    )]
    Paused,
    #[error(
        "The sandbox was paused during this request, and the next one resumes it. A command lives on in it; \
         connect to the command's pid"
    )]
    PausedUntilTraffic,
    #[error("The sandbox was not found running: it was paused without its memory, which ended all its processes")]
    PausedWithoutMemory,
    #[error(
        "The sandbox was rolled back to a snapshot during this request, which undid what the request had done in it. \
         It is running, and takes new requests"
    )]
    RolledBack,
    #[error(
        "The sandbox was not found: a client killed it (\"sandbox was killed or reached its end of life\", in E2B's words)"
    )]
    Killed,
    #[error("The sandbox was not found: its timeout expired during this request")]
    TimedOut,
    /// The sandbox has failed with this cause, which may quote the guest's console.
    #[error("The sandbox was not found: it failed, and ended because {0}")]
    Failed(String),
    #[error(
        "The sandbox goes on from its last stored state on another node. If its node was drained, a command lives on \
         in it; connect to the command's pid"
    )]
    Moved,
}

impl Disconnect {
    /// Returns the name by which programs tell the reasons apart.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Paused | Self::PausedUntilTraffic => "paused",
            Self::PausedWithoutMemory => "paused-without-memory",
            Self::RolledBack => "rolled-back",
            Self::Killed => "killed",
            Self::TimedOut => "timed-out",
            Self::Failed(_) => "failed",
            Self::Moved => "moved",
        }
    }
}
