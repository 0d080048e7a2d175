//! The three ways in which a request names a sandbox.

use aenv_orchestrator::Node;
use aenv_proto::guest::ENVD_PORT;
use axum::extract::Query;
use axum::http::{HeaderMap, Method, Request, StatusCode, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::control::ApiError;

#[derive(Debug, PartialEq, Eq)]
pub struct Target {
    pub id: String,
    pub port: u16,
}

pub fn without_port(host: &str) -> &str {
    host.split_once(':').map_or(host, |(name, _)| name)
}

/// Reads the headers that SDKs send under `E2B_SANDBOX_URL`.
pub fn by_headers(headers: &HeaderMap) -> Option<Result<Target, ApiError>> {
    let id = String::from_utf8_lossy(headers.get("e2b-sandbox-id")?.as_bytes()).into_owned();
    let port = match headers.get("e2b-sandbox-port") {
        Some(port) => port.to_str().ok().and_then(|port| port.parse().ok()).filter(|port| *port != 0),
        None => Some(ENVD_PORT),
    };
    Some(
        port.map(|port| Target { id, port })
            .ok_or_else(|| ApiError::bad_request("E2b-Sandbox-Port must be 1 to 65535")),
    )
}

/// Reads a host of the form `<port>-<id>.<domain>`, which `get_host` returns.
pub fn by_host(headers: &HeaderMap, suffix: &str) -> Option<Target> {
    let (label, rest) = without_port(headers.get(header::HOST)?.to_str().ok()?).split_once('.')?;
    let (port, id) = label.split_once('-').filter(|_| rest.eq_ignore_ascii_case(suffix))?;
    Some(Target { id: id.to_ascii_lowercase(), port: port.parse().ok()? })
}

#[derive(Deserialize)]
struct Signed {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: String,
    signature_expiration: Option<String>,
}

/// If the request is signed, a test of whether an access token has signed it.
pub fn signature<B>(request: &Request<B>) -> Option<impl Fn(&str) -> bool + use<B>> {
    if request.uri().path() != "/files" {
        return None;
    }
    let Query(signed) = Query::<Signed>::try_from_uri(request.uri()).ok()?;
    let operation = if request.method() == Method::POST { "write" } else { "read" };
    let expiry = signed.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
    Some(move |token: &str| {
        let text = format!("{}:{operation}:{}:{token}{expiry}", signed.path, signed.username);
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(text)));
        // A `+` that a client left unescaped has become a space.
        expected.as_bytes().ct_eq(signed.signature.replace(' ', "+").as_bytes()).into()
    })
}

/// A signed upload or download URL holds no id, so the sandbox is the one whose token made the signature. The agent
/// checks it again, and its expiry too.
pub fn by_signature<B>(request: &Request<B>, node: &Node) -> Option<Result<Target, ApiError>> {
    let is_by = signature(request)?;
    let signer = node.sandboxes.all().into_iter().find(|info| is_by(&info.access_token));
    let unknown = || ApiError::new(StatusCode::UNAUTHORIZED, "the signature is that of no sandbox");
    Some(signer.map(|info| Target { id: info.id.to_string(), port: ENVD_PORT }).ok_or_else(unknown))
}

/// Whether the request has the sandbox's access token, or a signature by that.
pub fn is_authorised<B>(request: &Request<B>, access_token: &str) -> bool {
    request.headers().get("x-access-token").is_some_and(|token| token.as_bytes().ct_eq(access_token.as_bytes()).into())
        || signature(request).is_some_and(|is_by| is_by(access_token))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_under_the_domain_lead_to_a_sandbox() {
        let route =
            |host: &str| by_host(&HeaderMap::from_iter([(header::HOST, host.parse().unwrap())]), "sbx.localhost");
        assert_eq!(route("3000-Abc1.SBX.localhost:8000"), Some(Target { id: "abc1".to_owned(), port: 3000 }));
        for host in ["127.0.0.1:8000", "[::1]:8000", "10-0.nodes.example", "api.sbx.localhost", "70000-a.sbx.localhost"]
        {
            assert_eq!(route(host), None, "{host}");
        }
    }
}
