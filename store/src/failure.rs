//! Converts the errors of object_store into this crate's errors.

use std::error::Error as StdError;
use std::io::{self, ErrorKind};

use crate::Error;

/// Whether the store answered that this one object is not there, as opposed to its bucket.
pub fn is_absent(error: &object_store::Error) -> bool {
    let lacks_bucket = |text: String| text.contains("<Code>NoSuchBucket<") || text.contains("<Code>ContainerNotFound<");
    matches!(error, object_store::Error::NotFound { .. }) && !lacks_bucket(error.to_string())
}

pub fn classify(location: &str, error: &(dyn StdError + 'static)) -> Error {
    let chain = || std::iter::successors(Some(error), |&error| error.source());
    let kind = chain().find_map(|error| error.downcast_ref::<io::Error>()).map(io::Error::kind);
    let refused = matches!(
        error.downcast_ref(),
        Some(object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. })
    );
    let mut cause = error.to_string();
    if let Some(root) = chain().last().map(ToString::to_string).filter(|root| !cause.contains(root)) {
        cause = format!("{cause}: {root}");
    }
    let (location, cause) = (location.to_owned(), without_body(&cause));
    match kind {
        Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => Error::Full { location, cause },
        _ if cause.contains("status code: 507") => Error::Full { location, cause },
        Some(ErrorKind::PermissionDenied) => Error::Denied { location, cause },
        _ if refused || cause.contains("status code: 403") => Error::Denied { location, cause },
        _ => Error::Unavailable { location, cause },
    }
}

/// Keeps only the code of a server's answer: the rest may echo the request, with its key id and session token.
fn without_body(text: &str) -> String {
    let body = ["status code: ", "error response"].iter().find_map(|lead| {
        let start = text.find(lead)? + lead.len();
        Some(start + text[start..].find(':')?)
    });
    let Some((head, body)) = body.map(|at| text.split_at(at)) else { return text.to_owned() };
    match body.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')) {
        Some((code, _)) => format!("{head} ({code})"),
        None => head.to_owned(),
    }
}
