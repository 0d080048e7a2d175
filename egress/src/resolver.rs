//! Where the addresses of the names that guests ask for come from.

use std::net::{IpAddr, Ipv4Addr};

use dns_lookup::{AddrFamily, AddrInfoHints, LookupErrorKind, SockType};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum LookupError {
    #[error("the sandbox's policy does not allow the name, or the node does not allow its addresses")]
    Denied,
    #[error("there is no such name")]
    NotFound,
    #[error("the resolver has failed")]
    Failed,
}

/// A router asks this only for names that the policy allows, and leaves closed addresses out of the result.
pub trait Resolver: Send + Sync {
    /// Returns the addresses of a host name. It may block, as it runs on a thread for that purpose.
    fn look_up(&self, name: &str) -> Result<Vec<Ipv4Addr>, LookupError>;
}

/// The default resolver, which is the host's `getaddrinfo`.
pub struct HostResolver;

impl Resolver for HostResolver {
    fn look_up(&self, name: &str) -> Result<Vec<Ipv4Addr>, LookupError> {
        let hints =
            AddrInfoHints { address: AddrFamily::Inet.into(), socktype: SockType::Stream.into(), ..Default::default() };
        let found = dns_lookup::getaddrinfo(Some(name), None, Some(hints)).map_err(|error| match error.kind() {
            LookupErrorKind::NoName | LookupErrorKind::NoData => LookupError::NotFound,
            _ => LookupError::Failed,
        })?;
        let only_v4 = |address| if let IpAddr::V4(address) = address { Some(address) } else { None };
        Ok(found.flatten().filter_map(|entry| only_v4(entry.sockaddr.ip())).collect())
    }
}
