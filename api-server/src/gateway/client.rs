//! Calling one node. The cluster's own calls use gRPC. The operations of the public API go to the node's REST routes, so
//! that the node checks the key, and counts and traces the request, as it does for a client.

use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::{IDEMPOTENCY_HEADER, Operation, RawRequest, RawResponse, ResponseBody, SortTimes, Spec, client};
use aenv_cluster::directory::NodeIndex;
use aenv_cluster::rpc::{CallError, Client};
use aenv_cluster::wire::{
    NAMES_CHANGED_HEADER, ORIGIN_HEADER, REQUEST_HEADER, SANDBOX_HEADER, SORT_TIMES_HEADER, UNFIT_HEADER,
};
use aenv_cluster::{Channel, Key};
use axum::body::{Body, to_bytes};
use axum::http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use tokio::time::Instant;

use crate::control::{Answer, ApiError, CALL_HEADERS, Caller, Credential};

/// By then, no node uses a name that it had looked up before.
const NAMES_EXPIRE_AFTER: Duration = Duration::from_secs(65);

/// A node that the gateway is connected to.
#[derive(Clone)]
pub struct NodeClient {
    pub index: NodeIndex,
    pub channel: Arc<Channel>,
    pub id: String,
    pub name: String,
    pub fingerprint: String,
    /// When a name may last have changed its meaning, on any node.
    pub names_changed: Instant,
    /// The sandbox that the requests are for. The node does not move it while they are in flight.
    pub sandbox: Option<HeaderValue>,
    /// What the requests start a sandbox from. The node advertises it afterwards.
    pub origin: Option<Key>,
}

impl NodeClient {
    pub fn for_sandbox(self, id: &str) -> Self {
        Self { sandbox: id.parse().ok(), ..self }
    }

    pub fn for_origin(self, origin: Key) -> Self {
        Self { origin: Some(origin), ..self }
    }

    pub fn rpc(&self) -> Client {
        self.channel.rpc()
    }

    /// Makes a call of the public API on behalf of `caller`.
    pub async fn call<O: Operation>(&self, caller: &Caller, operation: &O) -> Answer<O::Response> {
        decode::<O>(self.call_raw(caller, O::SPEC, operation.encode()).await?)
    }

    /// Does the part of a call that is the same for every operation, and so is compiled only once.
    pub async fn call_raw(&self, caller: &Caller, spec: &Spec, raw: RawRequest) -> Answer<RawResponse> {
        self.read(self.channel.send(self.request(caller, spec, raw)?).await?).await
    }

    pub fn request(&self, caller: &Caller, spec: &Spec, raw: RawRequest) -> Answer<Request<Body>> {
        let mut request = client::raw_request(spec, raw)?.map(Body::from);
        let headers = request.headers_mut();
        for name in CALL_HEADERS.into_iter().chain(["host"]) {
            caller.headers.get(name).map(|value| headers.insert(name, value.clone()));
        }
        if let Credential::VolumeToken(token) = &caller.credential {
            headers.insert(header::AUTHORIZATION, header_value("the volume's token", &format!("Bearer {token}"))?);
        }
        if let Some(key) = caller.idempotency_key.as_ref().filter(|_| spec.is_idempotent) {
            headers.insert(IDEMPOTENCY_HEADER, header_value("Idempotency-Key", key)?);
            if self.origin.is_some() {
                headers.insert(REQUEST_HEADER, Key::request(caller.team()?.as_str(), key).0.into());
            }
        }
        let ago = self.names_changed.elapsed();
        if ago < NAMES_EXPIRE_AFTER {
            headers.insert(NAMES_CHANGED_HEADER, (ago.as_millis() as u64).into());
        }
        self.origin.map(|origin| headers.insert(ORIGIN_HEADER, origin.0.into()));
        self.name_sandbox(headers);
        Ok(request)
    }

    pub fn name_sandbox(&self, headers: &mut HeaderMap) {
        self.sandbox.clone().map(|id| headers.insert(SANDBOX_HEADER, id));
    }

    /// Reads the whole of a response that is a success, or else the node's error.
    pub async fn read(&self, response: Response<Incoming>) -> Answer<RawResponse> {
        let mut response = self.read_whole(self.check(response).await?).await?;
        let times = response.headers().get(SORT_TIMES_HEADER).and_then(|times| times.to_str().ok()).unwrap_or_default();
        let times = SortTimes(times.split(' ').map_while(|time| time.parse().ok()).collect());
        response.extensions_mut().insert(times);
        Ok(response)
    }

    /// Turns a response that is not a success into the node's error.
    pub async fn check(&self, response: Response<Incoming>) -> Answer<Response<Incoming>> {
        if response.status().is_success() {
            return Ok(response);
        }
        let response = self.read_whole(response).await?;
        let is_unfit = response.headers().contains_key(UNFIT_HEADER);
        Err(ApiError { is_unfit, ..ApiError::new(response.status(), client::error_message(response.body())) })
    }

    async fn read_whole(&self, response: Response<Incoming>) -> Answer<RawResponse> {
        let (head, body) = response.into_parts();
        let body = to_bytes(Body::new(body), usize::MAX).await.map_err(|error| self.channel.disconnected(error))?;
        Ok(RawResponse::from_parts(head, body.into()))
    }
}

pub fn decode<O: Operation>(response: RawResponse) -> Answer<O::Response> {
    Ok(O::Response::decode(response).map_err(aenv_cluster::Error::from)?)
}

fn header_value(what: &str, text: &str) -> Answer<HeaderValue> {
    text.parse().map_err(|_| ApiError::bad_request(format!("{what} must not have control characters")))
}

/// Whether this is the answer of a node that is full, has begun to drain, or was not reached. Such a call has changed nothing.
pub fn is_refusal(status: u16) -> bool {
    [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].iter().any(|refusal| *refusal == status)
}

/// Whether the call has changed nothing, and another node may do better.
pub fn may_try_elsewhere(error: &ApiError) -> bool {
    is_refusal(error.status.as_u16()) || error.is_unfit
}

pub fn is_not_found<T>(outcome: &Answer<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.status == StatusCode::NOT_FOUND)
}

pub fn unavailable(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
}

impl From<aenv_cluster::Error> for ApiError {
    fn from(error: aenv_cluster::Error) -> Self {
        CallError::from(error).into()
    }
}

impl From<CallError> for ApiError {
    fn from(error: CallError) -> Self {
        Self { is_unfit: error.is_incompatible, ..Self::new(error.status, error.message) }
    }
}
