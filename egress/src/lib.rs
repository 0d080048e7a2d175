//! Carries a guest's traffic to the outside, as far as its policy allows.
//!
//! A slot's default route leads into a tun device, which a [`Gateway`] reads. For each connection that is allowed it
//! opens an ordinary socket on the host. So no packet of a guest's ever reaches a real network, nothing here needs a
//! privilege, and the host's routes and firewall stay as they are.

mod authority;
mod closed;
mod connection;
mod dns;
mod exchange;
mod fragments;
mod gateway;
mod greeting;
mod http;
mod intercept;
mod meter;
mod packet;
mod policy;
mod relay;
mod reports;
mod services;
mod tcp;
mod udp;
mod wire;

use std::io;
use std::num::NonZeroU64;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;

use tokio::net::TcpStream;

pub use self::authority::{Authority, with_defaults};
pub use self::closed::{AddressRange, Closed, InvalidRange};
pub use self::gateway::{Access, Gateway};
use self::intercept::Interceptor;
pub use self::policy::{Domain, Headers, InvalidPolicy, Policy, Target};
pub use self::reports::Reports;
pub use self::services::{InvalidService, Service, Services};

/// What gateways need of their node.
pub trait Provider: Send + Sync {
    /// A header's value, with the owner's secrets in place of their placeholders. An error's text is shown to the guest.
    fn fill(&self, owner: &str, template: &str) -> Result<String, String>;
}

/// Serves one of a guest's connections to its volumes.
pub type VolumeServer = Arc<dyn Fn(TcpStream) -> Pin<Box<dyn Future<Output = ()> + Send>> + Send + Sync>;

/// What all gateways of a node share.
pub struct Outside {
    services: Services,
    interceptor: Interceptor,
    node: Box<dyn Provider>,
    rate: Option<NonZeroU64>,
}

impl Outside {
    /// `authority` is the file of the [`Authority`] that signs for intercepted hosts.
    pub fn open(services: Services, authority: &Path, node: impl Provider + 'static) -> io::Result<Self> {
        Ok(Self { services, interceptor: Interceptor::open(authority)?, node: Box::new(node), rate: None })
    }

    /// Holds each guest to so many bytes a second, in both directions together.
    pub fn limited(self, rate: Option<NonZeroU64>) -> Self {
        Self { rate, ..self }
    }

    /// What a guest with rules must trust, in PEM.
    pub fn certificate(&self) -> &str {
        self.interceptor.authority.certificate()
    }
}
