//! Joins a VM's network slot to the outside, until the guest's connections are cut.

use std::sync::Arc;

use aenv_egress::{Access, Policy, Reports, Router};
use aenv_proto::daemon::{DIAL_EGRESS, DIAL_GUEST};
use aenv_service::tasks::spawn_background;
use tokio::net::TcpSocket;
use tokio::sync::watch;

use super::agent::Agent;
use super::connector::GuestConnector;
use super::instance::VmContext;
use super::mounts::Mounts;
use crate::daemon::RETRY_INTERVAL;
use crate::model::{Error, Result, Team};

#[derive(Clone)]
pub struct EgressPort {
    context: VmContext,
    connector: GuestConnector,
    team: Team,
    pub out_of_memory: Arc<Reports>,
    policy: watch::Sender<Arc<Policy>>,
    volumes: Mounts,
}

impl EgressPort {
    pub fn new(context: &VmContext, connector: &GuestConnector, team: &Team, policy: &Policy, volumes: Mounts) -> Self {
        let policy = watch::Sender::new(policy.clone().into());
        Self {
            context: context.clone(),
            connector: connector.clone(),
            team: team.clone(),
            out_of_memory: Arc::default(),
            policy,
            volumes,
        }
    }

    /// Makes the guest's packets wait from now on, until the port opens.
    pub async fn prepare(connector: &GuestConnector) -> Result<Router> {
        let (tun, socket) = (connector.dial(DIAL_EGRESS).await?, connector.dial(DIAL_GUEST).await?);
        Router::new(tun, TcpSocket::from_std_stream(socket.into())).map_err(Error::io("open a guest's way out"))
    }

    pub fn open(&self, router: Router) {
        let access = Access {
            owner: self.team.to_string(),
            out_of_memory: self.out_of_memory.clone(),
            policy: self.policy.subscribe(),
            volumes: self.volumes.server.clone(),
        };
        let running = router.run(self.context.outside.clone(), access);
        let connector = self.connector.clone();
        spawn_background("a guest's egress", async move {
            if let Some(Err(error)) = connector.until_disconnected(running).await {
                tracing::warn!("VM {} has lost its network: {error}", connector.name());
            }
        });
    }

    /// Gives a guest what its policy and its volumes need. The egress port must be open.
    pub async fn equip(&self, agent: &mut Agent, had_volumes: bool) -> Result<()> {
        if !self.policy.borrow().rules.is_empty() {
            agent.trust(self.context.outside.certificate()).await?;
        }
        if had_volumes || !self.volumes.list.is_empty() {
            agent.mount_volumes(&self.volumes.list).await?;
            // The agent's protocol level is known only after it has answered.
            self.volumes.require_support(agent.protocol())?;
        }
        Ok(())
    }

    /// Applies a policy, and ends the connections that it no longer allows.
    pub fn set_policy(&self, policy: Policy) {
        self.policy.send_replace(policy.into());
    }

    /// Opens the port again for a VM whose connections ended with the former server.
    pub fn reopen(&self) {
        let egress = self.clone();
        let reopening = async move {
            let router = loop {
                match Self::prepare(&egress.connector).await {
                    Ok(router) => break router,
                    Err(error) => tracing::debug!("VM {} has no network yet: {error}", egress.connector.name()),
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            };
            let hang_up = async { Agent::connect(&egress.connector).await?.hang_up().await };
            // A guest that does not hear of it is told when it next sends.
            let _ = tokio::time::timeout(40 * RETRY_INTERVAL, hang_up).await;
            egress.open(router);
        };
        let connector = self.connector.clone();
        spawn_background("a guest's egress", async move { connector.until_disconnected(reopening).await });
    }
}
