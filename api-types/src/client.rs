//! Calls an operation over HTTP, with any HTTP client: send [`request`] with a key, and hand the answer to [`response`].

use http::{HeaderValue, StatusCode, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode_byte, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::OPERATIONS;
use crate::operation::{Operation, RawRequest, Spec};
use crate::response::{RawResponse, ResponseBody};
use crate::strict::InvalidRequest;

/// The characters that are escaped in a part of a path.
pub(crate) const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The server has answered with an error.
    #[error("{message}")]
    Failed { status: StatusCode, message: String },
    #[error("the answer to {operation} cannot be read: {cause}")]
    Unreadable { operation: &'static str, cause: serde_json::Error },
}

/// The request's URI has only a path and a query.
pub fn request<O: Operation>(operation: &O) -> Result<http::Request<Vec<u8>>, InvalidRequest> {
    raw_request(O::SPEC, operation.encode())
}

pub fn raw_request(spec: &Spec, raw: RawRequest) -> Result<http::Request<Vec<u8>>, InvalidRequest> {
    let mut uri = spec.path.to_owned();
    for (name, value) in spec.placeholders().zip(&raw.path_values) {
        if value.is_empty() {
            return Err(InvalidRequest::missing(name));
        }
        uri = uri.replace(&format!("{{{name}}}"), &encode_path_value(value));
    }
    if !raw.query.is_empty() {
        uri = format!("{uri}?{}", raw.query);
    }
    let mut request = http::Request::builder().method(&spec.method).uri(uri);
    if !raw.body.is_empty() {
        request = request.header(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    request.body(raw.body).map_err(|_| InvalidRequest("an id or a filter is over 64 KiB encoded".to_owned()))
}

/// A value that is also a fixed part of some path, such as `failed`, is escaped so that it cannot lead to that route.
fn encode_path_value(value: &str) -> String {
    match OPERATIONS.iter().any(|spec| spec.path.split('/').any(|part| part == value)) {
        true => value.bytes().map(percent_encode_byte).collect(),
        false => utf8_percent_encode(value, ESCAPED).to_string(),
    }
}

pub fn response<O: Operation>(raw: RawResponse) -> Result<O::Response, CallError> {
    if !raw.status().is_success() {
        return Err(CallError::Failed { status: raw.status(), message: error_message(raw.body()) });
    }
    O::Response::decode(raw).map_err(|cause| CallError::Unreadable { operation: O::SPEC.name, cause })
}

/// The message in an error's body. A proxy in between may have sent plain text instead.
pub fn error_message(body: &[u8]) -> String {
    #[derive(Deserialize)]
    struct WithMessage {
        message: String,
    }
    serde_json::from_slice(body).map_or_else(|_| String::from_utf8_lossy(body).into(), |it: WithMessage| it.message)
}

pub(crate) fn encode_query<T: Serialize>(query: &T) -> String {
    serde_urlencoded::to_string(query).expect("a query has only flat fields")
}

pub(crate) fn encode_body<T: Serialize>(body: &T) -> Vec<u8> {
    serde_json::to_vec(body).expect("the keys of the API's maps are strings")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::*;

    #[test]
    fn a_request_survives_the_way_to_the_server() {
        let pairs = vec![("a&b".to_owned(), "c=%41 é".to_owned())];
        let query =
            SnapshotQuery { metadata: Some(MetadataFilter(pairs.clone())), limit: Some(3), ..Default::default() };
        let received = ListSnapshots::decode(ListSnapshots { query }.encode()).unwrap().query;
        assert_eq!((received.metadata.unwrap().0, received.limit, received.name), (pairs, Some(3), None));

        let sent = request(&CloseSession { id: "a/{session}".into(), session: "b c".into() }).unwrap();
        assert_eq!(sent.uri(), "/sandboxes/a%2F%7Bsession%7D/sessions/b%20c");
        assert_eq!(request(&DeleteTemplate { id: "tags".into() }).unwrap().uri(), "/templates/%74%61%67%73");
        assert!(request(&KillSandbox { id: String::new() }).is_err());
    }

    #[test]
    fn a_page_keeps_its_token_and_an_error_its_message() {
        let page = Page::<Secret> { items: vec![], next_token: Some("1-a".into()), sort_times: Default::default() };
        assert_eq!(response::<ListSecrets>(page.encode(StatusCode::OK)).unwrap().next_token.unwrap(), "1-a");

        let refusal = ErrorBody { code: 404, message: "gone".into() }.encode(StatusCode::NOT_FOUND);
        assert_eq!(response::<KillSandbox>(refusal).unwrap_err().to_string(), "gone");
    }
}
