//! Who may reach a sandbox's ports, and how.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// The default is open to all who know the sandbox's id.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ingress {
    /// Ports other than the agent's want the traffic token.
    pub needs_token: bool,
    /// The interpreter runs code without the access token, as E2B's 1.x SDKs need.
    #[serde(default)]
    pub open_interpreter: bool,
    /// Servers that listen on the guest's loopback alone cannot be reached.
    pub hides_loopback: bool,
    /// The `Host` that the guest is shown, with `${PORT}` for the port.
    pub host_mask: Option<String>,
    /// Where the guest speaks TLS.
    pub tls_ports: BTreeSet<u16>,
}
