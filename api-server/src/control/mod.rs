//! The control API as Rust traits, with the checks that every implementation shares.
//!
//! REST and gRPC decode a request into an operation and hand it to [`call`]. A node and a gateway each implement
//! [`ControlPlane`]. This folder knows neither axum nor tonic.

mod caller;
pub mod error;
pub mod paging;
mod plane;
mod transfers;
pub mod validate;
pub mod views;

pub use self::caller::{Caller, Credential, Forwarded, OnlySandbox};
pub use self::error::{Answer, ApiError};
pub use self::plane::*;
pub use self::transfers::*;

/// The limit of a request's body as JSON. The checks in [`validate`] count on it.
pub const MAX_BODY_BYTES: usize = 1 << 20;
/// The headers that go with a call from gRPC to the control plane, and from a gateway to its node.
pub const CALL_HEADERS: [&str; 4] = [aenv_api_types::API_KEY_HEADER, "x-request-id", "traceparent", "tracestate"];

/// Reads a type of the public API that a message between a gateway and a node carries.
pub fn from_json<T: serde::de::DeserializeOwned>(json: &[u8]) -> Answer<T> {
    Ok(serde_json::from_slice(json).map_err(aenv_cluster::Error::from)?)
}
