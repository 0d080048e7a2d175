//! The version of the cluster protocol. Members with different versions refuse each other, and name both versions.

use axum::Json;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::json;

/// `proto/cluster.proto` says what each version has changed.
pub const VERSION: u32 = 2;
pub(crate) const HEADER: &str = "aenv-cluster-version";
/// The version of the members that send no header.
const FIRST_VERSION: u32 = 1;
/// The call with which a gateway of version 1 begins.
const FIRST_VERSION_WATCH: &str = "/cluster/v1/follow";

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(
    "the node speaks version {node} of the cluster protocol and its caller version {caller}; \
     run the same release on all nodes and gateways"
)]
pub struct Mismatch {
    pub node: u32,
    pub caller: u32,
}

/// Says that a request or a response is of this version.
pub fn stamp(headers: &mut HeaderMap) {
    headers.insert(HEADER, HeaderValue::from(VERSION));
}

fn take(headers: &mut HeaderMap) -> u32 {
    headers.remove(HEADER).and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(FIRST_VERSION)
}

/// Checks a request to the cluster port, and removes the header so that no guest sees it.
pub fn check_request(headers: &mut HeaderMap) -> Result<(), Mismatch> {
    match take(headers) {
        VERSION => Ok(()),
        caller => Err(Mismatch { node: VERSION, caller }),
    }
}

pub(crate) fn check_response(headers: &mut HeaderMap) -> Result<(), Mismatch> {
    match take(headers) {
        VERSION => Ok(()),
        node => Err(Mismatch { node, caller: VERSION }),
    }
}

impl Mismatch {
    /// A node's answer to a request for `path` that [`check_request`] has refused.
    pub fn refusal(self, path: &str) -> Response {
        let status = StatusCode::SERVICE_UNAVAILABLE;
        let body = match path {
            // A gateway of version 1 ignores the status, and reads a JSON string as the name of an update. It knows no
            // update of this name, and so quotes the message in its log.
            FIRST_VERSION_WATCH => json!(self.to_string()),
            _ => json!({"code": status.as_u16(), "message": self.to_string()}),
        };
        let mut response = (status, Json(body)).into_response();
        stamp(response.headers_mut());
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_takes_only_its_own_version_and_hides_the_header() {
        let mut headers = HeaderMap::new();
        stamp(&mut headers);
        assert_eq!(check_request(&mut headers), Ok(()));
        assert_eq!(check_request(&mut headers), Err(Mismatch { node: VERSION, caller: 1 }));
        headers.insert(HEADER, (VERSION + 1).into());
        assert_eq!(check_request(&mut headers), Err(Mismatch { node: VERSION, caller: VERSION + 1 }));
    }

    #[tokio::test]
    async fn a_gateway_of_the_first_version_logs_why_it_was_refused() {
        /// That gateway reads each line into an enum such as this, and logs the error.
        #[derive(Debug, serde::Deserialize)]
        enum Update {
            Complete,
        }
        let mismatch = Mismatch { node: VERSION, caller: 1 };
        let body = axum::body::to_bytes(mismatch.refusal(FIRST_VERSION_WATCH).into_body(), 1000).await.unwrap();
        assert!(serde_json::from_slice::<Update>(&body).unwrap_err().to_string().contains(&mismatch.to_string()));
    }
}
