//! The state that all of one guest's connections share: its policy, its limits and its tun device.

use std::net::SocketAddrV4;
use std::pin::Pin;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::events::EventSink;
use crate::names::Names;
use crate::outside::Outside;
use crate::policy::Policy;
use crate::rate_limit::RateLimiter;
use crate::reports::Reports;
use crate::tun::Tun;

const MAX_LOOKUPS: usize = 8;
/// A guest's agent makes up to eight for all its mounts. Each may hold some MiB of the server's memory.
pub const MAX_VOLUME_CONNECTIONS: usize = 16;

/// Serves one of a guest's connections to its volumes.
pub type VolumeServer = Arc<dyn Fn(TcpStream) -> Pin<Box<dyn Future<Output = ()> + Send>> + Send + Sync>;

/// What one guest may reach.
#[derive(Clone)]
pub struct Access {
    /// The team whose secrets are added to the guest's requests.
    pub owner: String,
    /// Receives the guest's reports of out-of-memory kills.
    pub out_of_memory: Arc<Reports>,
    pub policy: watch::Receiver<Arc<Policy>>,
    /// The server of the guest's volumes, if it has any.
    pub volumes: Option<VolumeServer>,
}

pub struct Context {
    pub outside: Arc<Outside>,
    pub access: Access,
    pub events: Arc<dyn EventSink>,
    pub names: Names,
    pub lookups: Arc<Semaphore>,
    pub volume_connections: Semaphore,
    pub limiter: RateLimiter,
    pub tun: Tun,
    /// This is cancelled when the router stops, which ends all of its tasks.
    pub ended: CancellationToken,
}

impl Context {
    pub fn new(outside: Arc<Outside>, access: Access, events: Arc<dyn EventSink>, tun: Tun) -> Arc<Self> {
        Arc::new(Self {
            limiter: RateLimiter::new(outside.rate),
            outside,
            access,
            events,
            names: Names::default(),
            lookups: Semaphore::new(MAX_LOOKUPS).into(),
            volume_connections: Semaphore::new(MAX_VOLUME_CONNECTIONS),
            tun,
            ended: CancellationToken::new(),
        })
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.access.policy.borrow().clone()
    }

    /// Returns once the policy fails `test`.
    pub async fn revoked(&self, test: impl Fn(&Policy) -> bool) {
        let mut policy = self.access.policy.clone();
        let is_final = policy.wait_for(|policy| !test(policy)).await.is_err();
        if is_final {
            std::future::pending().await
        }
    }

    /// Returns the real address behind `asked`, if the policy allows it by its address or by `name`.
    pub fn route(&self, policy: &Policy, asked: SocketAddrV4, name: Option<&str>) -> Option<SocketAddrV4> {
        let destination = self.outside.services.destination(asked)?;
        policy.allows(*destination.address.ip(), destination.service.or(name)).then_some(destination.address)
    }
}
