//! Checks requests, and turns them into what the orchestrator takes. Nothing here looks at a node's state.

mod builds;
mod idempotency;
mod images;
mod network;
mod sandboxes;

pub use self::builds::{new_build, recipe};
pub use self::idempotency::{is_valid_key, request_key};
pub use self::images::{IMAGE_SCHEME, image_name};
pub use self::network::{network, sets_ingress};
pub use self::sandboxes::{Rules, V1_TIMEOUT, V2_TIMEOUT, check_child_metadata, new_fork, new_snapshot, pause, resume};
