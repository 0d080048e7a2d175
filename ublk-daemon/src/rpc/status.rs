//! Turns the outcome of the daemon's work into a gRPC response or status.

use tonic::{Code, Response, Status};

use crate::error::{Error, Result};
use crate::ids::InvalidId;

pub type RpcResult<T> = std::result::Result<Response<T>, Status>;

/// Runs `work` on a blocking thread. It finishes even if its caller goes away, and a panic fails only this call.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> RpcResult<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    Ok(Response::new(outcome.map_err(|panic| Status::internal(panic.to_string()))??))
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Invalid { .. } | Error::InvalidId(_) | Error::NotStored(_) | Error::WrongSize { .. } => {
                Code::InvalidArgument
            }
            Error::UnknownVm(_) => Code::NotFound,
            Error::VmExists(_) => Code::AlreadyExists,
            Error::ForeignSnapshot => Code::FailedPrecondition,
            Error::TooDeep(..) => Code::Aborted,
            _ if error.is_lack_of_space() => Code::ResourceExhausted,
            _ => Code::Internal,
        };
        Status::new(code, error.to_string())
    }
}

impl From<InvalidId> for Status {
    fn from(error: InvalidId) -> Self {
        Error::from(error).into()
    }
}
