//! Reading requests. The framework's own extractors refuse with plain text, which SDKs cannot parse.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use aenv_orchestrator::{RequestKey, Sandbox, Team};
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_ignored::Path as Ignored;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Api;
use crate::error::ApiError;

pub const DEFAULT_TAG: &str = ":default";
/// When a request to E2B's first API names none.
pub const V1_TIMEOUT: Duration = Duration::from_secs(15);
pub const V2_TIMEOUT: Duration = Duration::from_secs(300);
pub const IDEMPOTENCY_HEADER: &str = "idempotency-key";
const MAX_KEY_BYTES: usize = 255;
const MAX_BODY_BYTES: usize = 1 << 20;
/// A client that is still sending when the connection closes sees a reset instead of our answer.
const MAX_DRAINED_BYTES: usize = 64 << 20;
const MAX_TIMEOUT_SECONDS: u64 = 365 * 86_400;

/// A JSON object, whatever the content type. An empty body counts as `{}`.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let bytes = whole(request.into_body()).await?;
        parse(object(&bytes)?).map(Self)
    }
}

pub async fn whole(mut body: axum::body::Body) -> Result<Vec<u8>, ApiError> {
    let (mut bytes, mut length) = (Vec::new(), 0);
    while length <= MAX_DRAINED_BYTES
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|error| ApiError::bad_request(format!("cannot read the body: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        length += data.len();
        if length <= MAX_BODY_BYTES {
            bytes.extend_from_slice(&data);
        }
    }
    if length > MAX_BODY_BYTES {
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than the limit of 1 MiB"));
    }
    Ok(bytes)
}

pub fn object(bytes: &[u8]) -> Result<serde_json::Map<String, Value>, ApiError> {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
    serde_json::from_slice(if text.is_empty() { b"{}" } else { text })
        .map_err(|error| ApiError::bad_request(format!("the body is not a JSON object: {error}")))
}

/// Clients spell "not wanted" as null, or as something empty.
pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

pub fn unsupported(what: &str) -> ApiError {
    ApiError::bad_request(format!("{what} is not supported by this node; leave it out"))
}

/// An error names the field. So does the refusal of one, at any depth, that is set and that `T` does not have.
///
/// Serde hides the fields of a flattened struct and of an internally tagged enum from this check.
pub fn parse<T: DeserializeOwned>(value: impl Into<Value>) -> Result<T, ApiError> {
    let (value, mut unused) = (value.into(), None);
    let mut note = |path: Ignored| {
        let (name, given) = locate(&value, &path);
        if is_set(given) {
            unused.get_or_insert(name);
        }
    };
    let parsed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&value, &mut note));
    match unused {
        Some(name) => Err(unsupported(&name)),
        None => parsed.map_err(|error| ApiError::bad_request(format!("invalid request: {error}"))),
    }
}

/// The name of a field, such as `volumeMounts[0].path`, and its value.
fn locate<'a>(root: &'a Value, path: &Ignored) -> (String, &'a Value) {
    match path {
        Ignored::Root => (String::new(), root),
        Ignored::Seq { parent, index } => {
            let (name, list) = locate(root, parent);
            (format!("{name}[{index}]"), &list[*index])
        }
        Ignored::Map { parent, key } => {
            let (name, object) = locate(root, parent);
            (if name.is_empty() { key.clone() } else { format!("{name}.{key}") }, &object[key])
        }
        Ignored::Some { parent } | Ignored::NewtypeStruct { parent } | Ignored::NewtypeVariant { parent } => {
            locate(root, parent)
        }
    }
}

/// The `Idempotency-Key` header. `asked` is all that a repeat must have in common with the first request.
pub fn request_key(headers: &HeaderMap, asked: impl Serialize) -> Result<Option<RequestKey>, ApiError> {
    let Some(key) = headers.get(IDEMPOTENCY_HEADER) else { return Ok(None) };
    let key = key.to_str().ok().filter(|key| (1..=MAX_KEY_BYTES).contains(&key.len()));
    let key = key.ok_or_else(|| ApiError::bad_request("Idempotency-Key must be 1 to 255 characters of ASCII"))?;
    Ok(Some(RequestKey { key: key.to_owned(), digest: hex::encode(Sha256::digest(json!(asked).to_string())) }))
}

pub struct Parameters<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Parameters<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let Query(parameters) =
            Query::try_from_uri(&parts.uri).map_err(|error| ApiError::bad_request(error.body_text()))?;
        Ok(Self(parameters))
    }
}

/// The id or name in the path, or a tuple of them.
pub struct Id<T = String>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Id<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let path = Path::<T>::from_request_parts(parts, state).await;
        path.map(|Path(id)| Self(id)).map_err(|error| ApiError::bad_request(error.body_text()))
    }
}

/// Whose key the request has.
pub struct Caller(pub Team);

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(parts.extensions.get::<Team>().expect("the route is behind the check of the key").clone()))
    }
}

/// Refuses a team's key.
pub struct Operator;

impl Operator {
    pub fn require(team: &Team) -> Result<Self, ApiError> {
        let refusal =
            || ApiError::new(StatusCode::FORBIDDEN, format!("this needs the operator's key, not team {team}'s"));
        team.is_operator().then_some(Self).ok_or_else(refusal)
    }
}

impl<S: Sync> FromRequestParts<S> for Operator {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let Ok(Caller(team)) = Caller::from_request_parts(parts, state).await;
        Self::require(&team)
    }
}

/// The sandbox that the path names, if the caller may see it.
pub struct Named(pub Arc<Sandbox>);

impl FromRequestParts<Arc<Api>> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, ApiError> {
        let Ok(Caller(team)) = Caller::from_request_parts(parts, api).await;
        #[derive(Deserialize)]
        struct InPath {
            id: String,
        }
        let Id(InPath { id }) = Id::from_request_parts(parts, api).await?;
        Ok(Self(api.node.find_sandbox_of(&team, &id).await?))
    }
}

/// A template or snapshot without the tag that E2B gives to those that have none.
pub fn untagged(name: &str) -> &str {
    name.strip_suffix(DEFAULT_TAG).unwrap_or(name)
}

/// How durable a capture must be before the call answers.
#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum WaitFor {
    Captured,
    Disk,
    Store,
}

/// Whole seconds, up to a year.
#[derive(Deserialize, Clone, Copy)]
#[serde(try_from = "serde_json::Number")]
pub struct Timeout(pub Duration);

impl TryFrom<serde_json::Number> for Timeout {
    type Error = String;

    fn try_from(number: serde_json::Number) -> Result<Self, String> {
        // Python sends 300.0 for a float.
        match number.as_f64() {
            Some(seconds) if seconds.fract() == 0.0 && (0.0..=MAX_TIMEOUT_SECONDS as f64).contains(&seconds) => {
                Ok(Self(Duration::from_secs_f64(seconds.abs())))
            }
            _ => Err(format!("{number} is not a whole number of seconds from 0 to {MAX_TIMEOUT_SECONDS}")),
        }
    }
}
