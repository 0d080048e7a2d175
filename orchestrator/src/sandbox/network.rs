//! How a sandbox is reached, and what the node gives the gateways of its guests.

use std::sync::Arc;

use aenv_egress::{Policy, Provider};

use crate::model::{Result, Team};
use crate::node::Node;
use crate::secrets::Secrets;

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
