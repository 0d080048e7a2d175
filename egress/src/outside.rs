//! The settings and services that all routers of a node share.

use std::io;
use std::net::SocketAddrV4;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;

use crate::certificates::Certificates;
use crate::resolver::{HostResolver, LookupError, Resolver};
use crate::services::Services;
use crate::upstream::{HostNetwork, Upstream};

/// What routers need of their node.
pub trait Provider: Send + Sync {
    /// Returns a header's value, with the owner's secrets in place of their placeholders. An error's text is shown to
    /// the guest.
    fn fill(&self, owner: &str, template: &str) -> Result<String, String>;
}

/// What all routers of a node share.
pub struct Outside {
    pub(crate) services: Services,
    pub(crate) certificates: Certificates,
    pub(crate) provider: Box<dyn Provider>,
    pub(crate) resolver: Arc<dyn Resolver>,
    pub(crate) upstream: Arc<dyn Upstream>,
    pub(crate) rate: Option<NonZeroU64>,
}

impl Outside {
    /// `authority` is the file of the [`crate::Authority`] that signs for intercepted hosts.
    pub fn open(services: Services, authority: &Path, provider: impl Provider + 'static) -> io::Result<Self> {
        Ok(Self {
            services,
            certificates: Certificates::open(authority)?,
            provider: Box::new(provider),
            resolver: Arc::new(HostResolver),
            upstream: Arc::new(HostNetwork),
            rate: None,
        })
    }

    /// Replaces the host's resolver.
    pub fn with_resolver(self, resolver: Arc<dyn Resolver>) -> Self {
        Self { resolver, ..self }
    }

    /// Replaces the host's network.
    pub fn with_upstream(self, upstream: Arc<dyn Upstream>) -> Self {
        Self { upstream, ..self }
    }

    /// Limits each guest to this many bytes a second, in both directions together.
    pub fn limited(self, rate: Option<NonZeroU64>) -> Self {
        Self { rate, ..self }
    }

    /// Returns where a guest without a policy would get to, if it connected to this host and port. This may block.
    pub fn locate(&self, host: &str, port: u16) -> Result<Vec<SocketAddrV4>, LookupError> {
        let known = host.parse().ok().or_else(|| self.services.named(host).map(|(for_guests, _)| for_guests));
        let found = known.map_or_else(|| self.resolver.look_up(host), |address| Ok(vec![address]))?;
        let open = found.into_iter().filter_map(|address| self.services.destination(SocketAddrV4::new(address, port)));
        let open = Vec::from_iter(open.map(|destination| destination.address));
        if open.is_empty() { Err(LookupError::Denied) } else { Ok(open) }
    }

    /// Returns the certificate that a guest with rules must trust, in PEM.
    pub fn certificate(&self) -> &str {
        self.certificates.authority.certificate()
    }
}
