use std::io;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;

use crate::Digest;
use crate::documents::{MAX_DOCUMENT_BYTES, MAX_LAYERS};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// The reference, architecture or format is bad, or a layer is a decompression bomb.
    Invalid,
    NotFound,
    Denied,
    /// The registry failed, and a retry may succeed.
    Unavailable,
    Damaged,
    Io,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{text:?} is not an image reference: {cause}")]
    Reference { text: String, cause: &'static str },
    #[error("{0:?} is not a digest: write sha256: and 64 lowercase hex digits")]
    NotADigest(String),
    #[error("{0:?} does not name a registry: write host or host:port, with no scheme")]
    NotARegistry(String),
    #[error("{0:?} does not name a mirror: write REGISTRY=HOST[:PORT][/PREFIX], with no scheme")]
    NotAMirror(String),
    #[error(
        "{host} has a private address, which is closed to teams; \
         the operator can open it by adding it to the setting private_registries"
    )]
    Closed { host: String },
    #[error("{what} cannot be used: {cause}")]
    Format { what: String, cause: String },
    #[error("{0} is larger than the limit of {limit} MiB", limit = MAX_DOCUMENT_BYTES >> 20)]
    LargeDocument(String),
    #[error("the image has {0} layers and the limit is {MAX_LAYERS}: squash some of them")]
    Layers(usize),
    #[error("{image} is not built for the architecture linux/amd64; it offers {offered}")]
    Architecture { image: String, offered: String },
    #[error("{place} holds several images; name one of: {offered}")]
    Ambiguous { place: String, offered: String },
    #[error("{name} is refused as a decompression bomb: its {size} bytes expand to more than {limit}")]
    Bomb { name: String, size: u64, limit: u64 },
    #[error("the registry {registry} {cause}")]
    Protocol { registry: String, cause: String },
    #[error("HTTP cannot be set up (for HTTPS, install the ca-certificates package): {0}")]
    Setup(String),

    #[error("{what} was not found{detail}")]
    NotFound { what: String, detail: String },

    #[error("access to {repository} was denied{detail}: it needs credentials, or it does not exist")]
    NeedsCredentials { repository: String, detail: String },
    #[error(
        "the credentials of {username:?} were refused for {repository}{detail}: check them and the repository's name"
    )]
    BadCredentials { repository: String, username: String, detail: String },
    #[error("the credentials in {path} cannot be read: {cause}")]
    DockerConfig { path: PathBuf, cause: String },

    #[error("the registry {registry} cannot be reached: {cause}")]
    Unreachable { registry: String, cause: String },
    #[error("the registry {registry} is unavailable: it answered {answer}{}", asked_wait(retry_after))]
    Busy { registry: String, answer: String, retry_after: Option<Duration> },
    #[error("a transfer with the registry {registry} was truncated: {cause}")]
    Broken { registry: String, cause: String },

    #[error("{what} is damaged: its digest is {actual}, not {expected}")]
    WrongDigest { what: String, expected: Digest, actual: Digest },
    #[error("{what} is truncated: it has fewer than {size} bytes")]
    Truncated { what: String, size: u64 },
    #[error("{what} is damaged: it is longer than the {size} bytes declared with its digest")]
    Oversized { what: String, size: u64 },
    #[error("{what} is damaged or truncated: {cause}")]
    Corrupt { what: String, cause: String },

    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
}

fn asked_wait(wait: &Option<Duration>) -> String {
    wait.map(|wait| format!(" and asks for a wait of {} s", wait.as_secs())).unwrap_or_default()
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Reference { .. }
            | Self::NotADigest(_)
            | Self::NotARegistry(_)
            | Self::NotAMirror(_)
            | Self::Closed { .. }
            | Self::Format { .. }
            | Self::LargeDocument(_)
            | Self::Layers(_)
            | Self::Architecture { .. }
            | Self::Ambiguous { .. }
            | Self::Bomb { .. }
            | Self::Protocol { .. } => ErrorKind::Invalid,
            Self::NotFound { .. } => ErrorKind::NotFound,
            Self::NeedsCredentials { .. } | Self::BadCredentials { .. } | Self::DockerConfig { .. } => {
                ErrorKind::Denied
            }
            Self::Unreachable { .. } | Self::Busy { .. } | Self::Broken { .. } => ErrorKind::Unavailable,
            Self::WrongDigest { .. } | Self::Truncated { .. } | Self::Oversized { .. } | Self::Corrupt { .. } => {
                ErrorKind::Damaged
            }
            Self::Setup(_) | Self::Io { .. } => ErrorKind::Io,
        }
    }

    pub(crate) fn format(what: impl ToString, cause: impl ToString) -> Self {
        Self::Format { what: what.to_string(), cause: cause.to_string() }
    }

    pub(crate) fn closed(url: &Url) -> Self {
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        Self::Closed { host: format!("{}{port}", url.host_str().unwrap_or_default()) }
    }

    pub(crate) fn io(action: impl ToString, cause: impl Into<io::Error>) -> Self {
        Self::Io { action: action.to_string(), cause: cause.into() }
    }

    /// Wraps the error of a parser or a decoder. Among those, only the system's errors carry an error number.
    pub(crate) fn decoding(what: impl ToString, cause: io::Error) -> Self {
        let what = what.to_string();
        match cause.raw_os_error() {
            Some(_) => Self::io(format!("read {what}"), cause),
            None => Self::Corrupt { what, cause: printable(&cause.to_string()) },
        }
    }
}

/// Makes text from a registry or an image safe for a terminal and a log line.
pub(crate) fn printable(text: &str) -> String {
    text.trim().chars().take(500).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}

pub(crate) fn check_size(what: impl ToString, size: u64, actual: u64) -> Result<()> {
    match actual.cmp(&size) {
        std::cmp::Ordering::Less => Err(Error::Truncated { what: what.to_string(), size }),
        std::cmp::Ordering::Equal => Ok(()),
        std::cmp::Ordering::Greater => Err(Error::Oversized { what: what.to_string(), size }),
    }
}
