//! A call of the control API, read whole so that it can go to several nodes, and the answers to it.

use aenv_cluster::rpc::{CallError, Client};
use aenv_cluster::wire::{POSITIONS_HEADER, SANDBOX_HEADER, UNFIT_HEADER};
use aenv_orchestrator::Team;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Query, Request};
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::cluster::NodeClient;
use crate::api::{Answer, extract};
use crate::error::ApiError;

/// From a node that is full, or has just begun to drain.
pub const REFUSALS: [StatusCode; 2] = [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE];

#[derive(Clone)]
pub struct Call {
    pub team: Team,
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub fn with_parameter(uri: &Uri, name: &str, value: Option<&str>) -> Answer<Uri> {
    let own = value.map(|value| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC)));
    let others = uri.query().unwrap_or_default().split('&').filter(|pair| pair.split('=').next() != Some(name));
    let query = Vec::from_iter(others.filter(|pair| !pair.is_empty()).chain(own.as_deref())).join("&");
    let mark = if query.is_empty() { "" } else { "?" };
    format!("{}{mark}{query}", uri.path()).parse().map_err(|_| ApiError::bad_request("the query is too long"))
}

/// For the routes whose query no node gets to check.
pub fn refuse_query(uri: &Uri) -> Answer<()> {
    let given = Query::<Vec<(String, String)>>::try_from_uri(uri);
    match given.map_err(|error| ApiError::bad_request(error.body_text()))?.iter().find(|(_, value)| !value.is_empty()) {
        Some((name, _)) => Err(extract::unsupported(&format!("the query parameter {name}"))),
        None => Ok(()),
    }
}

impl Call {
    pub async fn read(team: Team, request: Request) -> Answer<Self> {
        let (mut head, body) = request.into_parts();
        head.headers.remove(header::CONTENT_LENGTH);
        Ok(Self {
            team,
            method: head.method,
            uri: head.uri,
            headers: head.headers,
            body: extract::whole(body).await?.into(),
        })
    }

    pub fn object(&self) -> Answer<Map<String, Value>> {
        extract::object(&self.body)
    }

    pub fn query<T: DeserializeOwned>(&self) -> Answer<T> {
        Query::try_from_uri(&self.uri)
            .map(|Query(query)| query)
            .map_err(|error| ApiError::bad_request(error.body_text()))
    }

    pub fn idempotency_key(&self) -> Option<&str> {
        self.headers.get(extract::IDEMPOTENCY_HEADER)?.to_str().ok()
    }

    pub fn with_body(&self, body: impl Serialize) -> Self {
        Self { body: serde_json::to_vec(&body).expect("the body is plain data").into(), ..self.clone() }
    }

    /// With another value for that query parameter, or without it.
    pub fn with_parameter(&self, name: &str, value: Option<&str>) -> Answer<Self> {
        Ok(Self { uri: with_parameter(&self.uri, name, value)?, ..self.clone() })
    }

    /// Another call with the same key.
    pub fn to(&self, method: Method, path: &str) -> Answer<Self> {
        let uri = path.parse().map_err(|_| ApiError::bad_request("an id has characters that none has"))?;
        Ok(Self { method, uri, ..self.clone() })
    }
}

impl Reply {
    pub fn json<T: DeserializeOwned>(&self) -> Answer<T> {
        from_json(&self.body)
    }

    pub fn checked(self) -> Answer<Self> {
        if self.status.is_success() { Ok(self) } else { Err(self.error()) }
    }

    pub fn error(&self) -> ApiError {
        let message = self.json::<Value>().ok().and_then(|body| Some(body["message"].as_str()?.to_owned()));
        ApiError::new(self.status, message.unwrap_or_else(|| String::from_utf8_lossy(&self.body).into_owned()))
    }

    pub fn with_body(mut self, body: &Value) -> Self {
        self.headers.remove(header::CONTENT_LENGTH);
        Self { body: body.to_string().into(), ..self }
    }

    /// Whether nothing has changed, and another node may do better.
    pub fn is_refusal(&self) -> bool {
        REFUSALS.contains(&self.status) || self.is_unfit()
    }

    pub fn is_unfit(&self) -> bool {
        self.headers.contains_key(UNFIT_HEADER)
    }
}

pub fn from_json<T: DeserializeOwned>(json: &[u8]) -> Answer<T> {
    Ok(serde_json::from_slice(json).map_err(aenv_cluster::Error::from)?)
}

impl From<CallError> for ApiError {
    fn from(error: CallError) -> Self {
        Self::new(error.status, error.message)
    }
}

impl From<Result<(), CallError>> for Reply {
    fn from(outcome: Result<(), CallError>) -> Self {
        let done = |()| Self { status: StatusCode::NO_CONTENT, headers: HeaderMap::new(), body: Bytes::new() };
        outcome.map_or_else(|error| ApiError::from(error).into(), done)
    }
}

impl From<ApiError> for Reply {
    fn from(error: ApiError) -> Self {
        let mut headers = error.headers();
        headers.insert(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"));
        Self { status: error.status, headers, body: error.body().to_string().into() }
    }
}

impl IntoResponse for Reply {
    fn into_response(mut self) -> Response {
        for name in [POSITIONS_HEADER, UNFIT_HEADER] {
            self.headers.remove(name);
        }
        (self.status, self.headers, Body::from(self.body)).into_response()
    }
}

impl NodeClient {
    /// A node that cannot be reached gives an error reply too.
    pub async fn send(&self, call: &Call) -> Reply {
        let mut request = Request::new(Body::from(call.body.clone()));
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
            (call.method.clone(), call.uri.clone(), call.headers.clone());
        self.whole(self.channel.send(self.labelled(request)).await).await
    }

    pub fn labelled(&self, mut request: Request) -> Request {
        request.headers_mut().extend(self.sandbox.clone().map(|id| (HeaderName::from_static(SANDBOX_HEADER), id)));
        request
    }

    pub fn rpc(&self) -> Client {
        self.channel.rpc()
    }

    pub async fn whole(&self, answer: aenv_cluster::Result<Response<Incoming>>) -> Reply {
        let read = async {
            let (head, body) = answer?.into_parts();
            let body = to_bytes(Body::new(body), usize::MAX).await.map_err(|error| self.channel.disconnected(error))?;
            Ok::<_, aenv_cluster::Error>(Reply { status: head.status, headers: head.headers, body })
        };
        read.await.unwrap_or_else(|error| ApiError::from(error).into())
    }
}
