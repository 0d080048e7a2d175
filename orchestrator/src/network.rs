//! How a sandbox is reached, and what the node gives the gateways of its guests.

use std::collections::BTreeSet;
use std::sync::Arc;

use aenv_egress::{Policy, Provider};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::node::Node;
use crate::secrets::Secrets;
use crate::team::Team;

/// The default is open to all who know the sandbox's id.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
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

pub(crate) struct Provisions {
    pub secrets: Arc<Secrets>,
}

impl Provider for Provisions {
    fn fill(&self, owner: &str, template: &str) -> std::result::Result<String, String> {
        // Not even a placeholder is shown, as a random one is a credential.
        self.secrets.fill(owner, template).map_err(|_| "its secret has been deleted, or is on another node".to_owned())
    }
}

impl Node {
    pub(crate) fn check_policy(&self, team: &Team, policy: &Policy) -> Result<()> {
        policy.check()?;
        let mut headers = policy.rules.values().flatten().flatten();
        headers.try_for_each(|(_, template)| self.secrets.fill(team.as_str(), template).map(drop))
    }
}
