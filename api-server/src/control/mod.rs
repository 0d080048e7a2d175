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

pub use self::caller::{Caller, Credential, OnlySandbox};
pub use self::error::{Answer, ApiError};
pub use self::plane::*;
pub use self::transfers::*;
