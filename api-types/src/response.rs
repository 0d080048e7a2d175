//! How each kind of response travels over HTTP, and how the OpenAPI document describes it.

use std::any::TypeId;
use std::marker::PhantomData;

use http::{HeaderValue, StatusCode, header};
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::NEXT_TOKEN_HEADER;
use crate::client::encode_body;
use crate::types::Sandbox;

const JSON: &str = "application/json";

pub type RawResponse = http::Response<Vec<u8>>;

/// The response of an operation that has succeeded. `status` is the status in the operation's row.
pub trait ResponseBody: Serialize + DeserializeOwned + Send + 'static {
    fn encode(self, status: StatusCode) -> RawResponse;

    fn decode(raw: RawResponse) -> serde_json::Result<Self>;

    /// The OpenAPI responses, by status.
    fn describe(generator: &mut SchemaGenerator, status: StatusCode) -> Value;
}

fn respond(status: StatusCode, content_type: Option<&'static str>, body: Vec<u8>) -> RawResponse {
    let mut response = RawResponse::new(body);
    *response.status_mut() = status;
    response.headers_mut().extend(content_type.map(|name| (header::CONTENT_TYPE, HeaderValue::from_static(name))));
    response
}

/// `content` has the OpenAPI media type object for each content type.
fn described(status: StatusCode, content: Option<Value>) -> Value {
    let reason = if status == StatusCode::NO_CONTENT { Some("Done") } else { status.canonical_reason() };
    let mut response = json!({"description": reason});
    if let Some(content) = content {
        response["content"] = content;
    }
    json!({status.as_str(): response})
}

fn is_unit<T: 'static>() -> bool {
    TypeId::of::<T>() == TypeId::of::<()>()
}

/// A plain type is sent as JSON, and `()` as no body at all.
impl<T: Serialize + DeserializeOwned + JsonSchema + Send + 'static> ResponseBody for T {
    fn encode(self, status: StatusCode) -> RawResponse {
        if is_unit::<T>() { respond(status, None, Vec::new()) } else { respond(status, Some(JSON), encode_body(&self)) }
    }

    fn decode(raw: RawResponse) -> serde_json::Result<Self> {
        serde_json::from_slice(if is_unit::<T>() { b"null" } else { raw.body() })
    }

    fn describe(generator: &mut SchemaGenerator, status: StatusCode) -> Value {
        described(status, (!is_unit::<T>()).then(|| json!({JSON: {"schema": generator.subschema_for::<T>()}})))
    }
}

/// One page of a listing. Over HTTP the items are the body, and the token is a header.
#[derive(Clone, Serialize, Deserialize)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Asks for the next page. The last page has none.
    pub next_token: Option<String>,
    pub sort_times: SortTimes,
}

/// The times by which a page's items are ordered, in nanoseconds.
///
/// JSON shows only microseconds, which is too coarse for a gateway that merges pages. These times are an extension of
/// a [`RawResponse`], so a client does not get them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SortTimes(pub Vec<i128>);

impl<T> ResponseBody for Page<T>
where
    T: Serialize + DeserializeOwned + JsonSchema + Send + 'static,
{
    fn encode(self, status: StatusCode) -> RawResponse {
        let mut response = self.items.encode(status);
        if let Some(token) = self.next_token {
            let token = token.try_into().expect("a token is a number and an id, which fit a header");
            response.headers_mut().insert(NEXT_TOKEN_HEADER, token);
        }
        response.extensions_mut().insert(self.sort_times);
        response
    }

    fn decode(mut raw: RawResponse) -> serde_json::Result<Self> {
        let token = raw.headers().get(NEXT_TOKEN_HEADER).and_then(|token| token.to_str().ok());
        let (next_token, sort_times) = (token.map(str::to_owned), raw.extensions_mut().remove().unwrap_or_default());
        Ok(Self { items: Vec::decode(raw)?, next_token, sort_times })
    }

    fn describe(generator: &mut SchemaGenerator, status: StatusCode) -> Value {
        let mut responses = Vec::<T>::describe(generator, status);
        let token = json!({"description": "Present only if there is another page.", "schema": {"type": "string"}});
        responses[status.as_str()]["headers"] = json!({"X-Next-Token": token});
        responses
    }
}

/// A sandbox that runs now. Over HTTP the status is 201 if the call has resumed it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Connected {
    pub sandbox: Sandbox,
    pub resumed: bool,
}

impl ResponseBody for Connected {
    fn encode(self, status: StatusCode) -> RawResponse {
        self.sandbox.encode(if self.resumed { StatusCode::CREATED } else { status })
    }

    fn decode(raw: RawResponse) -> serde_json::Result<Self> {
        Ok(Self { resumed: raw.status() == StatusCode::CREATED, sandbox: Sandbox::decode(raw)? })
    }

    fn describe(generator: &mut SchemaGenerator, status: StatusCode) -> Value {
        let mut responses = Sandbox::describe(generator, status);
        responses["201"] = json!({"description": "Resumed", "content": responses[status.as_str()]["content"]});
        responses
    }
}

pub trait MediaType: Send + 'static {
    const CONTENT_TYPE: &'static str;
}

macro_rules! media_types {
    ($($name:ident $content_type:literal,)*) => {$(
        pub struct $name;

        impl MediaType for $name {
            const CONTENT_TYPE: &'static str = $content_type;
        }
    )*};
}

media_types! {
    AnyMedia "*/*",
    Binary "application/octet-stream",
    Html "text/html; charset=utf-8",
    OpenMetricsText "application/openmetrics-text; version=1.0.0; charset=utf-8",
    PlainText "text/plain; charset=utf-8",
}

/// A body that is not JSON.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Unparsed<M> {
    pub bytes: Vec<u8>,
    media_type: PhantomData<M>,
}

/// A certificate in PEM.
pub type Certificate = Unparsed<PlainText>;
pub type OpenMetrics = Unparsed<OpenMetricsText>;

impl<M> Unparsed<M> {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self { bytes: bytes.into(), media_type: PhantomData }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

impl<M: MediaType> ResponseBody for Unparsed<M> {
    fn encode(self, status: StatusCode) -> RawResponse {
        respond(status, Some(M::CONTENT_TYPE), self.bytes)
    }

    fn decode(raw: RawResponse) -> serde_json::Result<Self> {
        Ok(Self::new(raw.into_body()))
    }

    fn describe(_: &mut SchemaGenerator, status: StatusCode) -> Value {
        let content = match M::CONTENT_TYPE.split_once(';') {
            Some((text_type, _charset)) => json!({text_type: {"schema": {"type": "string"}}}),
            None => json!({M::CONTENT_TYPE: {}}),
        };
        described(status, Some(content))
    }
}
