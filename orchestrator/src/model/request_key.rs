//! Idempotency keys.

use serde::{Deserialize, Serialize};

/// Requests with the same key give the same sandboxes or snapshot, for as long as those last.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestKey {
    pub key: String,
    /// The digest of all that the request asks for. A repeat must have the same one.
    pub digest: String,
}
