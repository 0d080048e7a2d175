//! The gRPC client of a node's cluster service, and how a failure crosses the wire.
//!
//! The client runs over [`Channel`] and not over tonic's own transport, which cannot say whether a failed call was sent.

use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::Body;
use axum::http::{HeaderValue, Request, Response, StatusCode};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use prost::Message;
use tonic::{Code, Status};

use crate::wire::node_client::NodeClient;
use crate::wire::{CALL_HEADER, FailureDetails};
use crate::{Channel, Error, version};

/// The limit for a request, and for one message of a stream. The answer to a single call has none, as lists are not paged.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub type Client = NodeClient<Transport>;

impl Channel {
    /// A client for calls with a single answer.
    pub fn rpc(self: &Arc<Self>) -> Client {
        NodeClient::new(Transport(self.clone())).max_decoding_message_size(usize::MAX)
    }

    /// A client for calls whose answer is a stream.
    pub fn streaming_rpc(self: &Arc<Self>) -> Client {
        self.rpc().max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

/// Sends tonic's requests over a channel. Its errors are statuses that convert to [`CallError`].
#[derive(Clone)]
pub struct Transport(Arc<Channel>);

impl tonic::codegen::Service<Request<tonic::body::Body>> for Transport {
    type Response = Response<tonic::body::Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Self::Response, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<tonic::body::Body>) -> Self::Future {
        let (channel, status) = (self.0.clone(), |error: Error| Status::from(CallError::from(error)));
        request.headers_mut().insert(CALL_HEADER, HeaderValue::from_static("1"));
        async move {
            let mut response = channel.send(request.map(Body::new)).await.map_err(status)?;
            if let Err(mismatch) = version::check_response(response.headers_mut()) {
                return Err(status(Error::OtherVersion(channel.address.clone(), mismatch)));
            }
            let disconnected = move |cause: hyper::Error| status(channel.disconnected(cause));
            Ok(response.map(|body| tonic::body::Body::new(body.map_err(disconnected))))
        }
        .boxed()
    }
}

/// Why a call to a node has failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct CallError {
    /// The status that the public API gives. For a transport failure, it is 503 if the node has not acted on the call, and
    /// 504 if the outcome is unknown. SDKs repeat a call only after the first.
    pub status: StatusCode,
    pub message: String,
    /// The node's VMM or CPU cannot restore the snapshot.
    pub is_incompatible: bool,
    /// The error is not the node's answer to the call.
    pub is_transport_failure: bool,
}

impl CallError {
    fn of_transport(status: StatusCode, message: String) -> Self {
        Self { status, message, is_incompatible: false, is_transport_failure: true }
    }
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Unreachable(..) | Error::OtherVersion(..) => StatusCode::SERVICE_UNAVAILABLE,
            Error::Disconnected(..) | Error::Malformed(_) => StatusCode::GATEWAY_TIMEOUT,
            Error::SecretFile(..) | Error::ShortSecret | Error::Kubernetes(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::of_transport(status, error.to_string())
    }
}

impl From<CallError> for Status {
    fn from(CallError { status, message, is_incompatible, is_transport_failure }: CallError) -> Self {
        let details = FailureDetails { http_status: status.as_u16().into(), is_incompatible, is_transport_failure };
        // Members go by the details, as gRPC's codes cannot tell all HTTP statuses apart.
        Self::with_details(Code::Unknown, message, details.encode_to_vec().into())
    }
}

impl From<Status> for CallError {
    fn from(failure: Status) -> Self {
        let FailureDetails { http_status, is_incompatible, is_transport_failure } =
            FailureDetails::decode(failure.details()).unwrap_or_default();
        let message = failure.message().to_owned();
        match u16::try_from(http_status).ok().and_then(|status| StatusCode::from_u16(status).ok()) {
            Some(status) => Self { status, message, is_incompatible, is_transport_failure },
            None => Self::of_transport(
                StatusCode::GATEWAY_TIMEOUT,
                format!("a call to a node has ended without an answer ({:?}): {message}", failure.code()),
            ),
        }
    }
}

/// Takes the outcome of a call out of tonic's types.
pub trait IntoReply<T> {
    fn into_reply(self) -> Result<T, CallError>;
}

impl<T> IntoReply<T> for Result<tonic::Response<T>, Status> {
    fn into_reply(self) -> Result<T, CallError> {
        Ok(self?.into_inner())
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::convert::Infallible;
    use std::io;

    use axum::http::HeaderMap;
    use bytes::Bytes;
    use futures_util::stream;
    use hyper::body::Frame;
    use hyper::server::conn::http2;
    use hyper::service::service_fn;
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use tokio::net::TcpListener;

    use super::*;
    use crate::Secret;
    use crate::version::{Mismatch, VERSION};
    use crate::wire::Names;

    pub fn secret() -> Secret {
        Secret::new(&"s".repeat(32)).unwrap()
    }

    /// Starts a node that gives this answer to every request, or none, and returns its address.
    pub async fn fake_node(answer: impl Fn() -> Option<Response<Body>> + Send + 'static) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let service = service_fn(move |_| {
            let answer = answer();
            async move {
                let Some(answer) = answer else { return std::future::pending().await };
                Ok::<_, Infallible>(answer)
            }
        });
        tokio::spawn(async move {
            let stream = secret().acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
            http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await
        });
        address
    }

    fn stamped(mut response: Response<Body>) -> Response<Body> {
        version::stamp(response.headers_mut());
        response
    }

    pub fn success(message: &impl Message) -> Response<Body> {
        let framed = [&[0][..], &(message.encoded_len() as u32).to_be_bytes(), &message.encode_to_vec()].concat();
        let mut trailers = HeaderMap::new();
        Status::ok("").add_header(&mut trailers).unwrap();
        let frames = [Frame::data(Bytes::from(framed)), Frame::trailers(trailers)].map(Ok::<_, Infallible>);
        stamped(Response::new(Body::new(http_body_util::StreamBody::new(stream::iter(frames)))))
    }

    pub fn failure(error: CallError) -> Response<Body> {
        stamped(Status::from(error).into_http())
    }

    async fn call(address: String) -> Result<Names, CallError> {
        Arc::new(Channel::new(address, &secret())).rpc().list_live_nodes(()).await.into_reply()
    }

    async fn error_for(answer: fn() -> Response<Body>) -> CallError {
        call(fake_node(move || Some(answer())).await).await.unwrap_err()
    }

    #[tokio::test]
    async fn a_call_that_was_not_sent_is_told_from_one_whose_outcome_is_unknown() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (unsent, _) = tokio::join!(call(listener.local_addr().unwrap().to_string()), async {
            drop(listener.accept().await);
        });
        assert_eq!(unsent.unwrap_err().status, StatusCode::SERVICE_UNAVAILABLE);

        let reset = || stamped(Response::new(Body::from_stream(stream::iter([Err::<Bytes, _>(io::Error::other(""))]))));
        let truncated = || stamped(Response::new(Body::empty()));
        let without_details = || stamped(Status::unavailable("").into_http());
        for answer in [reset, truncated, without_details] {
            let error = error_for(answer).await;
            assert_eq!((error.status, error.is_transport_failure), (StatusCode::GATEWAY_TIMEOUT, true), "{error}");
        }
    }

    #[tokio::test]
    async fn a_node_s_own_error_arrives_whole() {
        fn error() -> CallError {
            let message = "€ 100%41\n".repeat(270);
            CallError { status: StatusCode::CONFLICT, message, is_incompatible: true, is_transport_failure: false }
        }
        assert_eq!(error_for(|| failure(error())).await, error());
    }

    #[tokio::test]
    async fn a_node_of_another_version_is_refused_by_name() {
        fn newer() -> Response<Body> {
            let mut response = Mismatch { node: VERSION + 1, caller: VERSION }.refusal("/");
            response.headers_mut().insert(version::HEADER, (VERSION + 1).into());
            response
        }
        let first = || Response::builder().status(StatusCode::NOT_FOUND).body(Body::empty()).unwrap();
        for (node, error) in [(1, error_for(first).await), (VERSION + 1, error_for(newer).await)] {
            assert_eq!(error.status, StatusCode::SERVICE_UNAVAILABLE);
            assert!(error.message.ends_with(&Mismatch { node, caller: VERSION }.to_string()), "{error}");
        }
    }
}
