//! The errors of the command-line client.

use std::io;
use std::path::PathBuf;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not signed in; run `aenv auth`, or set E2B_API_URL and E2B_API_KEY")]
    NotSignedIn,
    #[error("{0:?} is not an http:// or https:// URL")]
    Url(String),
    #[error("an API key is one word of printable ASCII")]
    Key,
    #[error("cannot use {path}: {source}; run `aenv auth` again")]
    Credentials { path: PathBuf, source: io::Error },
    #[error("cannot reach the node at {url}: {cause}; is it running? `aenv doctor` checks")]
    Unreachable { url: String, cause: String },
    #[error(
        "cannot trust the node at {url}: {cause}; `aenv env --tls`, over http://, fetches its CA for SSL_CERT_FILE"
    )]
    Untrusted { url: String, cause: String },
    #[error("{message}")]
    Refused { status: u16, message: String },
    #[error("the connection to the sandbox was lost, as at a pause or rollback; `aenv ls` shows its state")]
    Lost,
    /// The node has ended a stream, and this is the reason that it gave.
    #[error("{0}")]
    Cut(String),
    #[error("{cause}; connecting again failed: {refusal}")]
    NotResumed { cause: Box<Error>, refusal: Box<Error> },
    #[error("{cause}; the guest is from an older snapshot and cannot repeat output, so process {pid} was left alone")]
    NotResumable { cause: Box<Error>, pid: u64 },
    #[error("the guest's agent broke its protocol; a process of the guest may have replaced it")]
    Garbled,
    #[error("the download was cut short: the file shrank, or the connection to the sandbox was lost")]
    CutShort,
    #[error("cannot {action} {path}: {source}")]
    Local { action: &'static str, path: PathBuf, source: io::Error },
    #[error("{0} exists; a folder is downloaded only to a new name or into an empty folder")]
    Exists(PathBuf),
    #[error("{0} is a link, which a download neither follows nor replaces; name a file, or - for standard output")]
    Link(PathBuf),
    #[error("the answer is over {0} bytes, and so is not one of an aenv node")]
    Oversized(usize),
    #[error("the answer is not one of an aenv node: {0}")]
    Answer(#[from] serde_json::Error),
    #[error("`{command}` ended with status {status}: {stderr}")]
    Command { command: String, status: i32, stderr: String },
    #[error("{0}")]
    Usage(&'static str),
    #[error(transparent)]
    Request(#[from] aenv_api_types::InvalidRequest),
    /// A build failed. The message includes the Dockerfile's line if one is to blame.
    #[error("{0}")]
    Build(String),
    #[error(transparent)]
    Context(#[from] aenv_dockerfile::context::Error),
    #[error(transparent)]
    Image(#[from] aenv_oci::Error),
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    Io(#[from] io::Error),
}
