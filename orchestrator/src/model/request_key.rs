//! Idempotency keys.

use serde::{Deserialize, Serialize};

/// Requests with the same key give the same sandboxes or snapshot, for as long as those last.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestKey {
    pub key: String,
    /// Of all that the request asks for, which must then be the same too.
    pub digest: String,
}
