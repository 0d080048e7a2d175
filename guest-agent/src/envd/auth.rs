//! Access tokens, and the signatures that stand in for them in file URLs.

use axum::extract::Query;
use axum::http::{HeaderMap, Method, Request};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::error::ApiError;

#[derive(Deserialize)]
struct Signed {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

const TOKEN_HEADER: &str = "x-access-token";

pub fn has_token(headers: &HeaderMap, token: &str) -> bool {
    headers.get(TOKEN_HEADER).is_some_and(|offered| offered.as_bytes().ct_eq(token.as_bytes()).into())
}

pub fn check<B>(token: Option<&str>, request: &Request<B>) -> Result<(), ApiError> {
    let Some(token) = token else { return Ok(()) };
    match (request.uri().path(), request.headers().get(TOKEN_HEADER)) {
        ("/health", _) => Ok(()),
        _ if has_token(request.headers(), token) => Ok(()),
        ("/files", None) => check_signature(token, request),
        _ => Err(ApiError::BadToken),
    }
}

fn check_signature<B>(token: &str, request: &Request<B>) -> Result<(), ApiError> {
    let Query(Signed { path, username, signature, signature_expiration }) =
        Query::try_from_uri(request.uri()).map_err(ApiError::malformed)?;
    // A `+` that a client left unescaped has become a space.
    let offered = signature.ok_or(ApiError::BadToken)?.replace(' ', "+");
    let operation = if request.method() == Method::POST { "write" } else { "read" };
    let expiry = signature_expiration.map(|seconds| format!(":{seconds}")).unwrap_or_default();
    let digest = Sha256::digest(format!("{path}:{operation}:{username}:{token}{expiry}"));
    let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest));
    if !bool::from(offered.as_bytes().ct_eq(expected.as_bytes())) {
        return Err(ApiError::BadSignature);
    }
    match signature_expiration {
        Some(seconds) if seconds < jiff::Timestamp::now().as_second() => Err(ApiError::ExpiredSignature),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(method: Method, uri: &str, header: Option<&str>) -> Result<(), ApiError> {
        let request = header.iter().fold(Request::builder(), |request, token| request.header("x-access-token", *token));
        check(Some("secret"), &request.method(method).uri(uri).body(()).unwrap())
    }

    #[test]
    fn only_health_is_open() {
        assert!(verdict(Method::GET, "/health", None).is_ok());
        for uri in ["/envs", "/files?path=a", "/process.Process/List", "/unknown"] {
            assert!(verdict(Method::POST, uri, Some("secret")).is_ok());
            for wrong in [None, Some(""), Some("secre"), Some("secret2")] {
                assert!(matches!(verdict(Method::POST, uri, wrong), Err(ApiError::BadToken)));
            }
        }
    }

    /// The signatures were made by the Python SDK's `get_signature`.
    #[test]
    fn a_signature_covers_one_path_user_and_operation() {
        let signed = "/files?path=a+b&username=user&signature=v1_DpAl1eP7GCSz1yL%2Bl3ErE%2F1K3VtI%2FIBIvF2liuanNyM";
        assert!(verdict(Method::GET, signed, None).is_ok());
        assert!(verdict(Method::GET, &signed.replace("%2B", "+"), None).is_ok());
        assert!(matches!(verdict(Method::POST, signed, None), Err(ApiError::BadSignature)));
        for altered in
            [signed.replace("a+b", "c"), signed.replace("=user", "=root"), format!("{signed}&signature_expiration=9")]
        {
            assert!(matches!(verdict(Method::GET, &altered, None), Err(ApiError::BadSignature)));
        }
        assert!(matches!(verdict(Method::GET, &signed.replace("/files", "/envs"), None), Err(ApiError::BadToken)));

        let expired = "/files?path=a&signature=v1_%2Bzd9yGaoqGgW%2Bf1Pr8Y7RfQKvtrKJjypfY7X3Nbf8Nc\
                       &signature_expiration=1698191302";
        assert!(matches!(verdict(Method::POST, expired, None), Err(ApiError::ExpiredSignature)));
    }
}
