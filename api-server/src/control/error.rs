//! Errors in the one form that E2B's SDKs understand: `{code, message}`.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use aenv_api_types::{ErrorBody, InvalidRequest};
use aenv_orchestrator::{CapacityError, Error, ErrorKind, SandboxError, SnapshotError};
use http::{HeaderMap, HeaderValue, StatusCode, header};

pub type Answer<T> = Result<T, ApiError>;

/// E2B's SDKs repeat a call after 429, 502, 503 and 504, unless this is `false`.
pub const RETRY_HEADER: &str = "should-retry";
/// It varies, so that the clients of one burst do not all come back at once.
const RETRY_AFTER_SECONDS: RangeInclusive<u16> = 1..=3;
/// A message may quote a request, whose values can be as long as its body.
const MAX_WORD_BYTES: usize = 300;
const MAX_MESSAGE_BYTES: usize = 3000;

#[derive(Debug, Clone)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// Whether this node's VMM or CPU cannot restore the snapshot, so that another node may do better.
    pub is_unfit: bool,
}

/// Marks the answer of a node whose VMM or CPU cannot restore a snapshot.
#[derive(Clone, Copy)]
pub struct Unfit;

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: abridged(&message.into()), is_unfit: false }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn body(&self) -> ErrorBody {
        ErrorBody { code: self.status.as_u16(), message: self.message.clone() }
    }

    /// Whether and when to try again.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                headers.insert(header::RETRY_AFTER, rand::random_range(RETRY_AFTER_SECONDS).into())
            }
            // The call may have taken effect.
            StatusCode::GATEWAY_TIMEOUT => headers.insert(RETRY_HEADER, HeaderValue::from_static("false")),
            _ => None,
        };
        headers
    }
}

/// Leaves out the middle of each word that is too long, and then that of the whole.
pub fn abridged(message: &str) -> String {
    let words = message.split_inclusive(char::is_whitespace).map(|word| without_middle(word, MAX_WORD_BYTES));
    without_middle(&words.collect::<String>(), MAX_MESSAGE_BYTES).into_owned()
}

fn without_middle(text: &str, most: usize) -> Cow<'_, str> {
    const GAP: &str = "[...]";
    if text.len() <= most {
        return text.into();
    }
    let (kept, is_boundary) = (most - GAP.len(), |index: &usize| text.is_char_boundary(*index));
    // The end of a message has the remedy, or a console's last lines.
    let head = (0..=kept / 3).rfind(is_boundary).unwrap_or(0);
    let tail = (text.len() - (kept - head)..).find(is_boundary).unwrap_or(text.len());
    [&text[..head], GAP, &text[tail..]].concat().into()
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        if let Error::Volumes(error) = error {
            return error.into();
        }
        let status = status_of(error.kind());
        if matches!(status, StatusCode::INTERNAL_SERVER_ERROR | StatusCode::INSUFFICIENT_STORAGE) {
            tracing::error!("{}", error.for_log());
        }
        Self {
            is_unfit: matches!(error.root(), Error::Snapshot(SnapshotError::Incompatible(_))),
            ..Self::new(status, error.to_string())
        }
    }
}

/// A gateway makes some of the same refusals as a node.
macro_rules! through_node_error {
    ($($subject:ty),*) => {$(
        impl From<$subject> for ApiError {
            fn from(error: $subject) -> Self {
                Error::from(error).into()
            }
        }
    )*};
}

through_node_error!(CapacityError, SandboxError, SnapshotError);

fn status_of(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Conflict => StatusCode::CONFLICT,
        ErrorKind::Gone => StatusCode::GONE,
        ErrorKind::Forbidden => StatusCode::FORBIDDEN,
        ErrorKind::Full => StatusCode::TOO_MANY_REQUESTS,
        // SDKs retry this one, which is safe because such a call has changed nothing.
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::GuestFailed => StatusCode::BAD_GATEWAY,
        ErrorKind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
        ErrorKind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
        ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl From<aenv_volumes::Error> for ApiError {
    fn from(error: aenv_volumes::Error) -> Self {
        use aenv_volumes::Error;
        let status = match error {
            Error::UnknownVolume(_) | Error::NotFound => StatusCode::NOT_FOUND,
            Error::VolumeName | Error::NameTooLong | Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::NameTaken(_) | Error::TooManyVolumes | Error::Exists | Error::IsDirectory | Error::NotDirectory => {
                StatusCode::CONFLICT
            }
            Error::Mounted { .. } | Error::InUse(_) => StatusCode::CONFLICT,
            _ if error.is_full() => StatusCode::INSUFFICIENT_STORAGE,
            _ => {
                tracing::error!("{error}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        Self::new(status, error.to_string())
    }
}

impl From<InvalidRequest> for ApiError {
    fn from(error: InvalidRequest) -> Self {
        Self::bad_request(error.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_keeps_its_ends_but_not_all_that_it_quotes() {
        for (quoted, most) in [("€".repeat(200_000), 400), ("a €\n".repeat(200_000), MAX_MESSAGE_BYTES)] {
            let message = ApiError::bad_request(format!("template '{quoted}' does not exist")).message;
            assert!(message.starts_with("template '") && message.ends_with("' does not exist"));
            assert!(message.len() <= most);
            assert_eq!(abridged(&message), message);
        }
    }

    #[test]
    fn a_client_is_told_when_to_repeat_a_refused_call_and_not_to_repeat_one_whose_outcome_is_unknown() {
        let headers = |error: ApiError| error.headers();
        for refused in [CapacityError::NodeFull(1), CapacityError::Draining] {
            let headers = headers(refused.into());
            assert!(headers.contains_key(header::RETRY_AFTER) && !headers.contains_key(RETRY_HEADER));
        }
        assert_eq!(headers(ApiError::new(StatusCode::GATEWAY_TIMEOUT, "the answer was lost"))[RETRY_HEADER], "false");
    }
}
