//! Errors as gRPC statuses.

use aenv_orchestrator::{Error, VmError};
use tonic::{Code, Status};

use crate::control::ApiError;

/// A message travels percent-encoded in a header, and clients drop a call whose headers pass 8 KiB.
const MAX_MESSAGE_BYTES: usize = 2000;

pub fn bounded(code: Code, message: &str) -> Status {
    match (0..=MAX_MESSAGE_BYTES).rfind(|end| message.is_char_boundary(*end)) {
        Some(end) if end < message.len() => Status::new(code, format!("{}...", &message[..end])),
        _ => Status::new(code, message),
    }
}

pub fn of_http(status: u16, message: &str) -> Status {
    let code = match status {
        400 | 413 | 422 => Code::InvalidArgument,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::NotFound,
        405 | 501 => Code::Unimplemented,
        409 => Code::FailedPrecondition,
        410 => Code::DataLoss,
        429 | 507 => Code::ResourceExhausted,
        502 | 503 => Code::Unavailable,
        408 | 504 => Code::DeadlineExceeded,
        _ => Code::Internal,
    };
    bounded(code, message)
}

pub fn of_node(error: Error) -> Status {
    if matches!(error, Error::Vm(VmError::PortClosed(_) | VmError::Connect { .. } | VmError::Stopped)) {
        return bounded(Code::Unavailable, &format!("cannot reach the guest's agent: {error}"));
    }
    let error = ApiError::from(error);
    of_http(error.status.as_u16(), &error.message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_is_cut_between_letters() {
        assert_eq!(bounded(Code::Internal, "short").message(), "short");
        assert_eq!(bounded(Code::Internal, &"€".repeat(1000)).message(), "€".repeat(666) + "...");
    }
}
