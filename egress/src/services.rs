//! What the node keeps closed to every sandbox, and the services that its operator opens.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::str::FromStr;

use ipnet::Ipv4Net;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use sha2::{Digest, Sha256};

use crate::policy::{host_name, parse_block};

const fn block(a: u8, b: u8, c: u8, d: u8, length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), length)
}

/// Private, shared, loopback, link-local and reserved ranges, and the one public address that is a cloud's own service.
const CLOSED: [Ipv4Net; 11] = [
    block(0, 0, 0, 0, 8),
    block(10, 0, 0, 0, 8),
    block(100, 64, 0, 0, 10),
    block(127, 0, 0, 0, 8),
    block(168, 63, 129, 16, 32),
    block(169, 254, 0, 0, 16),
    block(172, 16, 0, 0, 12),
    block(192, 0, 0, 0, 24),
    block(192, 168, 0, 0, 16),
    block(198, 18, 0, 0, 15),
    block(224, 0, 0, 0, 3),
];

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidService {
    #[error("{0:?} is neither NAME=ADDRESS[:PORT] nor ADDRESS[/PREFIX][:PORT], with an IPv4 address")]
    Form(String),
    #[error("the services {0} and {1} would have the same address in a guest; rename one")]
    Clash(String, String),
}

/// `NAME=ADDRESS[:PORT]` or `ADDRESS[/PREFIX][:PORT]`.
#[derive(Debug, Clone)]
pub struct Service {
    /// With the address that guests know it by.
    name: Option<(String, Ipv4Addr)>,
    block: Ipv4Net,
    port: Option<u16>,
}

impl FromStr for Service {
    type Err = InvalidService;

    fn from_str(text: &str) -> Result<Self, InvalidService> {
        let parse = |text: &str| {
            let (name, place) = match text.split_once('=') {
                Some((name, place)) => (Some(host_name(name)?), place),
                None => (None, text),
            };
            let (block, port) = match place.split_once(':') {
                Some((block, port)) => (parse_block(block)?, Some(port.parse().ok().filter(|port| *port != 0)?)),
                None => (parse_block(place)?, None),
            };
            // The same on every node and after every restart, as snapshots remember it.
            let name = name.map(|name| {
                let hash = Sha256::digest(&name);
                (name, Ipv4Addr::new(198, 18, hash[0], hash[1].clamp(1, 254)))
            });
            (name.is_none() || block.prefix_len() == 32).then_some(Self { name, block, port })
        };
        parse(text.trim()).ok_or_else(|| InvalidService::Form(text.to_owned()))
    }
}

#[derive(Debug, Clone, Default)]
pub struct Services(Vec<Service>);

/// Where a guest's connection really leads.
pub(crate) struct Destination<'a> {
    pub address: SocketAddrV4,
    pub service: Option<&'a str>,
}

impl Services {
    pub fn new(services: Vec<Service>) -> Result<Self, InvalidService> {
        let names = || services.iter().filter_map(|service| service.name.as_ref());
        match names().find_map(|a| names().find(|b| a.1 == b.1 && a.0 != b.0).map(|b| (a, b))) {
            Some((a, b)) => Err(InvalidService::Clash(a.0.clone(), b.0.clone())),
            None => Ok(Self(services)),
        }
    }

    /// The address that guests know it by, and a real one.
    pub(crate) fn named(&self, wanted: &str) -> Option<(Ipv4Addr, Ipv4Addr)> {
        let of = |service: &Service| service.name.as_ref().filter(|name| name.0 == wanted).map(|name| name.1);
        self.0.iter().find_map(|service| Some((of(service)?, service.block.addr())))
    }

    /// `None` if the node keeps it closed.
    pub(crate) fn destination(&self, asked: SocketAddrV4) -> Option<Destination<'_>> {
        let opened = self.0.iter().filter(|service| service.port.is_none_or(|port| port == asked.port()));
        for Service { name, block, .. } in opened {
            let service = name.as_ref().map(|name| name.0.as_str());
            if name.as_ref().is_some_and(|name| name.1 == *asked.ip()) {
                return Some(Destination { address: SocketAddrV4::new(block.addr(), asked.port()), service });
            }
            // A guest has its own loopback, so only a name leads to the host's.
            if block.contains(asked.ip()) && !asked.ip().is_loopback() && !asked.ip().is_unspecified() {
                return Some(Destination { address: asked, service });
            }
        }
        is_public(*asked.ip()).then_some(Destination { address: asked, service: None })
    }

    /// Whether some port of it is open.
    pub(crate) fn may_reveal(&self, address: Ipv4Addr) -> bool {
        self.0.iter().any(|service| service.block.contains(&address) && !address.is_loopback()) || is_public(address)
    }
}

fn is_public(address: Ipv4Addr) -> bool {
    !CLOSED.iter().any(|block| block.contains(&address)) && !may_be_own(address)
}

/// Asked of the kernel each time, as addresses come and go. This option takes only an address of the host, and unlike
/// `bind` it does so whatever `ip_nonlocal_bind` says.
fn may_be_own(address: Ipv4Addr) -> bool {
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    socket.and_then(|socket| rustix::net::sockopt::set_ip_multicast_if(socket, &address)) != Err(Errno::ADDRNOTAVAIL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_public_or_opened_is_a_destination() {
        let services = ["Trainer=127.0.0.1:18001", "10.1.0.0/16:80", "127.0.0.2"].map(|text| text.parse().unwrap());
        let services = Services::new(services.into()).unwrap();
        let real = |asked: &str| services.destination(asked.parse().unwrap()).map(|found| found.address.to_string());
        let trainer = services.named("trainer").unwrap().0;
        assert_eq!(real(&format!("{trainer}:18001")).unwrap(), "127.0.0.1:18001");
        assert!(real("10.1.2.3:80").is_some() && real("203.0.113.1:1").is_some());
        let other_port = format!("{trainer}:8000");
        for closed in [&other_port, "10.1.2.3:81", "127.0.0.2:1", "0.0.0.0:1", "169.254.0.1:80", "255.255.255.255:1"] {
            assert_eq!(real(closed), None, "{closed}");
        }
        assert!(may_be_own(Ipv4Addr::LOCALHOST));
    }
}
