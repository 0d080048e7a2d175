//! The HTTP API, called in process with a caller's key.

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{HeaderMap, HeaderValue, Method, Request};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tonic::Status;
use tower::ServiceExt;

use super::{Answer, status};
use crate::api::extract::IDEMPOTENCY_HEADER;
use crate::key;

#[derive(Clone)]
pub struct Rest {
    api: Router,
    key: Option<HeaderValue>,
    idempotency_key: Option<HeaderValue>,
}

pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// Leaves out the parameters that are empty.
pub fn with_query(path: &str, parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    format!("{path}?{}", given.map(|(name, value)| format!("{name}={}", encode(value))).collect::<Vec<_>>().join("&"))
}

/// Protobuf cannot tell an empty string from a missing one.
pub fn required<'a>(field: &str, value: &'a str) -> Answer<&'a str> {
    if value.is_empty() { Err(Status::invalid_argument(format!("{field} is missing"))) } else { Ok(value) }
}

impl Rest {
    pub fn new(api: Router, metadata: &HeaderMap) -> Self {
        let [key, idempotency_key] = [key::HEADER, IDEMPOTENCY_HEADER].map(|name| metadata.get(name).cloned());
        Self { api, key, idempotency_key }
    }

    /// For one sandbox of a batch, which needs an idempotency key of its own.
    pub fn for_member(&self, request: usize, copy: usize) -> Self {
        // The hash leaves room for the suffix.
        let own = |key: &HeaderValue| format!("{}-{request}-{copy}", hex::encode(Sha256::digest(key)));
        let idempotency_key = self.idempotency_key.as_ref().map(|key| own(key).try_into().expect("it is plain ASCII"));
        Self { idempotency_key, ..self.clone() }
    }

    pub async fn get(&self, path: &str) -> Answer<Value> {
        Ok(self.page(path).await?.0)
    }

    /// With the token of the next page, which is empty after the last.
    pub async fn page(&self, path: &str) -> Answer<(Value, String)> {
        self.call(Method::GET, path, Body::empty()).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Answer<Value> {
        Ok(self.call(Method::POST, path, body.to_string().into()).await?.0)
    }

    pub async fn delete(&self, path: &str) -> Answer<()> {
        self.call(Method::DELETE, path, Body::empty()).await.map(drop)
    }

    async fn call(&self, method: Method, path: &str, body: Body) -> Answer<(Value, String)> {
        let request = Request::builder().method(method).uri(path).body(body);
        let mut request = request.map_err(|_| Status::invalid_argument("an id or a filter is over 64 KiB encoded"))?;
        for (name, value) in [(key::HEADER, &self.key), (IDEMPOTENCY_HEADER, &self.idempotency_key)] {
            if let Some(value) = value {
                request.headers_mut().insert(name, value.clone());
            }
        }
        let Ok(response) = self.api.clone().oneshot(request).await;
        let (head, body) = response.into_parts();
        let bytes = to_bytes(body, usize::MAX).await.map_err(|error| Status::internal(error.to_string()))?;
        let answer: Value = serde_json::from_slice(if bytes.is_empty() { b"null" } else { &bytes })
            .map_err(|error| Status::internal(format!("{path} answered {} without JSON: {error}", head.status)))?;
        if !head.status.is_success() {
            return Err(status::of_http(head.status.as_u16(), answer["message"].as_str().unwrap_or_default()));
        }
        let next = head.headers.get("x-next-token").and_then(|token| token.to_str().ok());
        Ok((answer, next.unwrap_or_default().to_owned()))
    }
}
