//! The structs in requests and responses. Their doc comments are their descriptions in the OpenAPI document.
//!
//! E2B's Python SDK fails on a response that lacks a field which it expects. A response therefore sends `None` as null,
//! unless the field says that it is skipped.

mod builds;
mod common;
mod images;
mod monitoring;
mod network;
mod nodes;
mod pauses;
mod sandboxes;
mod secrets;
mod snapshots;
mod templates;
mod volumes;

pub use self::builds::*;
pub use self::common::*;
pub use self::images::*;
pub use self::monitoring::*;
pub use self::network::*;
pub use self::nodes::*;
pub use self::pauses::*;
pub use self::sandboxes::*;
pub use self::secrets::*;
pub use self::snapshots::*;
pub use self::templates::*;
pub use self::volumes::*;
