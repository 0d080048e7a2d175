//! The one description of aenv's control API.
//!
//! The table in `operations.rs` lists every operation. It makes a struct for each, such as [`PauseSandbox`], which
//! implements [`Operation`]. The server's `ControlPlane` trait, its REST routes, the OpenAPI document and the calls of
//! clients all come from that table. This crate does no I/O, and knows neither a web framework nor the orchestrator.
//!
//! To add an operation, add its structs to `types/` and a row to the table. The compiler then names each place that
//! must implement it.

pub mod client;
pub mod openapi;
mod operation;
mod operations;
mod response;
pub mod strict;
mod types;

pub use self::operation::{Access, Operation, RawRequest, RequestBody, Spec};
pub use self::operations::*;
pub use self::response::{Certificate, Connected, OpenMetrics, Page, RawResponse, ResponseBody, SortTimes, Unparsed};
pub use self::strict::InvalidRequest;
pub use self::types::*;

pub const API_KEY_HEADER: &str = "x-api-key";
pub const IDEMPOTENCY_HEADER: &str = "idempotency-key";
pub const NEXT_TOKEN_HEADER: &str = "x-next-token";
