//! Reads a request and its caller. The framework's own extractors refuse with plain text, which SDKs cannot parse.

use aenv_api_types::{API_KEY_HEADER, Access, Operation, RawRequest, Spec};
use axum::body::Body;
use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body_util::BodyExt;

use crate::auth::Keys;
use crate::control::{Answer, ApiError, Caller, Credential, Forwarded, MAX_BODY_BYTES, OnlySandbox};
use crate::transport::listener::Encrypted;

/// A client that is still sending when the connection closes sees a reset instead of our answer.
const MAX_DRAINED_BYTES: usize = 64 << 20;

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

fn credential(keys: &Keys, spec: &Spec, headers: &mut HeaderMap) -> Answer<Credential> {
    // Every scraper can send a bearer token, but not every one a header of another name.
    if spec.name == aenv_api_types::GetNodeMetrics::SPEC.name
        && let Some(token) = bearer_token(headers).and_then(|token| HeaderValue::from_str(token).ok())
    {
        headers.entry(API_KEY_HEADER).or_insert(token);
    }
    Ok(match spec.access {
        Access::Anyone => Credential::None,
        Access::Team | Access::Operator => Credential::Key(keys.team_of(headers)?),
        Access::VolumeToken => Credential::VolumeToken(bearer_token(headers).unwrap_or_default().to_owned()),
    })
}

/// Checks the API key, and reads all of the request but its body.
pub async fn read_head(keys: &Keys, spec: &Spec, mut head: Parts) -> Answer<(Caller, RawRequest)> {
    let credential = credential(keys, spec, &mut head.headers)?;
    let path = RawPathParams::from_request_parts(&mut head, &()).await;
    let path = path.map_err(|error| ApiError::bad_request(error.body_text()))?;
    let raw = RawRequest {
        path_values: path.iter().map(|(_, value)| value.to_owned()).collect(),
        query: head.uri.query().unwrap_or_default().to_owned(),
        body: Vec::new(),
    };
    let caller = Caller {
        is_encrypted: head.extensions.get::<Encrypted>().is_some(),
        only_sandbox: head.extensions.remove().map(|OnlySandbox(id)| id),
        ..Caller::new(credential, head.headers)
    };
    Ok((caller, raw))
}

pub async fn read(keys: &Keys, spec: &Spec, request: Request) -> Answer<(Caller, RawRequest)> {
    let (head, body) = request.into_parts();
    // A gateway has applied the limit to what its client sent. It then writes out every field, which takes more room.
    let limit = if head.extensions.get::<Forwarded>().is_some() { MAX_DRAINED_BYTES } else { MAX_BODY_BYTES };
    let (caller, raw) = read_head(keys, spec, head).await?;
    Ok((caller, RawRequest { body: read_body(body, limit).await?, ..raw }))
}

pub async fn decode<O: Operation>(keys: &Keys, request: Request) -> Answer<(Caller, O)> {
    let (caller, raw) = read(keys, O::SPEC, request).await?;
    Ok((caller, O::decode(raw)?))
}

async fn read_body(mut body: Body, limit: usize) -> Answer<Vec<u8>> {
    let (mut bytes, mut length) = (Vec::new(), 0);
    while length <= MAX_DRAINED_BYTES
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|error| ApiError::bad_request(format!("cannot read the body: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        length += data.len();
        if length <= limit {
            bytes.extend_from_slice(&data);
        }
    }
    if length > limit {
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than the limit of 1 MiB"));
    }
    Ok(bytes)
}
