//! How clients know a node or a gateway.

use std::sync::Arc;

use crate::auth::Keys;

#[derive(Clone)]
pub struct ServerInfo {
    pub keys: Arc<Keys>,
    /// Sandboxes' ports are served under this domain.
    pub domain: String,
    /// The certificate of the generated CA. A server with the operator's certificate has none.
    pub authority: Option<String>,
}
