//! The errors of envd requests, and the three formats in which clients expect them.

use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::accounts::AccountError;
use crate::error::OsError;
use crate::sandbox::InvalidVariable;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("the access token is missing or wrong; send this sandbox's token in X-Access-Token, or use a signed URL")]
    BadToken,
    #[error("the signature does not match this path, user and operation")]
    BadSignature,
    /// Clients match on this error's text, so it must not change.
    #[error("signature is already expired")]
    ExpiredSignature,
    #[error(transparent)]
    Account(#[from] AccountError),

    #[error("this agent has no such route")]
    NoRoute,
    #[error("this route does not take that HTTP method")]
    WrongMethod,
    #[error("this agent does not implement {0}")]
    Unimplemented(String),
    #[error("malformed request: {0}")]
    Malformed(String),
    #[error(transparent)]
    Variable(#[from] InvalidVariable),
    #[error("the limit of {limit} {what} is reached; {remedy}")]
    Limit { limit: usize, what: &'static str, remedy: &'static str },
    #[error("the call ran past its timeout; pass a longer one, or 0 for none")]
    Deadline,
    #[error("the stream's source stopped without a result")]
    StreamBroken,

    #[error("no running process has {0}")]
    NoProcess(String),
    #[error("the output from offset {offset} is not there; the guest has that from {} to {}", kept.start(), kept.end())]
    OutputGone { offset: u64, kept: RangeInclusive<u64> },
    #[error("process {0} began before a rollback or a fork, so offsets do not apply to it; connect without one")]
    OtherBranch(u32),
    #[error("the working directory {0} does not exist or is not a directory")]
    BadCwd(PathBuf),
    #[error("{0}")]
    NotStartable(OsError),
    #[error("the standard input of process {0} is not open; start the command with stdin enabled")]
    NoStdin(u32),
    #[error("process {0} has no terminal")]
    NoTerminal(u32),

    #[error("the directory {0} already exists")]
    DirectoryExists(PathBuf),
    #[error("{0} is not a directory")]
    NotDirectory(PathBuf),
    #[error("{0} is a directory or a special file, not a regular file")]
    NotFile(PathBuf),
    #[error("no watcher has the id {0:?}")]
    NoWatcher(String),
    #[error("{0} is on a network file system, where remote changes go unseen; allow network mounts to watch it anyway")]
    NetworkMount(PathBuf),
    #[error("events were lost because they came faster than they were read; start a new watch")]
    EventsLost,
    #[error(transparent)]
    Os(#[from] OsError),
}

impl ApiError {
    pub fn malformed(reason: impl ToString) -> Self {
        Self::Malformed(reason.to_string())
    }

    /// The Connect code and its HTTP status.
    fn class(&self) -> (&'static str, StatusCode) {
        const INVALID: (&str, StatusCode) = ("invalid_argument", StatusCode::BAD_REQUEST);
        const NOT_FOUND: (&str, StatusCode) = ("not_found", StatusCode::NOT_FOUND);
        const INTERNAL: (&str, StatusCode) = ("internal", StatusCode::INTERNAL_SERVER_ERROR);
        match self {
            Self::BadToken | Self::BadSignature | Self::ExpiredSignature | Self::Account(_) => {
                ("unauthenticated", StatusCode::UNAUTHORIZED)
            }
            Self::NoRoute | Self::NoProcess(_) | Self::NoWatcher(_) => NOT_FOUND,
            Self::WrongMethod => ("unimplemented", StatusCode::METHOD_NOT_ALLOWED),
            Self::Unimplemented(_) => ("unimplemented", StatusCode::NOT_IMPLEMENTED),
            Self::Malformed(_) | Self::Variable(_) | Self::BadCwd(_) | Self::NotStartable(_) => INVALID,
            Self::NotDirectory(_) | Self::NotFile(_) | Self::NetworkMount(_) => INVALID,
            Self::Limit { .. } => ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS),
            Self::Deadline => ("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT),
            Self::OutputGone { .. } => ("data_loss", StatusCode::GONE),
            Self::OtherBranch(_) => ("aborted", StatusCode::CONFLICT),
            Self::DirectoryExists(_) => ("already_exists", StatusCode::CONFLICT),
            Self::StreamBroken | Self::NoStdin(_) | Self::NoTerminal(_) | Self::EventsLost => INTERNAL,
            Self::Os(error) => match error.source.kind() {
                ErrorKind::NotFound | ErrorKind::NotADirectory => NOT_FOUND,
                ErrorKind::InvalidInput | ErrorKind::InvalidFilename | ErrorKind::IsADirectory => INVALID,
                // This error comes from a truncated gzip upload.
                ErrorKind::UnexpectedEof => INVALID,
                _ => INTERNAL,
            },
        }
    }

    pub fn to_connect(&self) -> Value {
        json!({"code": self.class().0, "message": self.to_string()})
    }

    pub fn into_unary(self) -> Response {
        (self.class().1, Json(self.to_connect())).into_response()
    }

    /// Returns the error in the form of the routes that are not RPCs.
    pub fn into_plain(self) -> Response {
        let status = match &self {
            Self::Os(error) if matches!(error.source.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                StatusCode::INSUFFICIENT_STORAGE
            }
            _ => self.class().1,
        };
        (status, Json(json!({"code": status.as_u16(), "message": self.to_string()}))).into_response()
    }
}
