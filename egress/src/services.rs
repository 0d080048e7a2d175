//! Where guests may connect: to addresses that are not closed, and to the services that the operator opens.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::str::FromStr;

use ipnet::Ipv4Net;
use sha2::{Digest, Sha256};

use crate::closed::Closed;
use crate::policy::{host_name, parse_block};

#[derive(Debug, thiserror::Error)]
pub enum InvalidService {
    #[error("{0:?} is neither NAME=ADDRESS[:PORT] nor ADDRESS[/PREFIX][:PORT], with an IPv4 address")]
    Form(String),
    #[error("the services {0} and {1} would have the same address in a guest; rename one")]
    Clash(String, String),
}

/// `NAME=ADDRESS[:PORT]` or `ADDRESS[/PREFIX][:PORT]`.
#[derive(Debug, Clone)]
pub struct Service {
    /// The service's name, with the address by which guests know it.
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
            // The address is the same on every node and after every restart, as snapshots remember it.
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
pub struct Services {
    opened: Vec<Service>,
    closed: Closed,
}

/// Where a guest's connection really leads.
pub(crate) struct Destination<'a> {
    pub address: SocketAddrV4,
    pub service: Option<&'a str>,
}

impl Services {
    pub fn new(services: Vec<Service>, closed: Closed) -> Result<Self, InvalidService> {
        let names = || services.iter().filter_map(|service| service.name.as_ref());
        match names().find_map(|a| names().find(|b| a.1 == b.1 && a.0 != b.0).map(|b| (a, b))) {
            Some((a, b)) => Err(InvalidService::Clash(a.0.clone(), b.0.clone())),
            None => Ok(Self { opened: services, closed }),
        }
    }

    /// Returns the address by which guests know a service, and its real one.
    pub(crate) fn named(&self, wanted: &str) -> Option<(Ipv4Addr, Ipv4Addr)> {
        let of = |service: &Service| service.name.as_ref().filter(|name| name.0 == wanted).map(|name| name.1);
        self.opened.iter().find_map(|service| Some((of(service)?, service.block.addr())))
    }

    /// Returns where an address leads, or `None` if the node keeps it closed.
    pub(crate) fn destination(&self, asked: SocketAddrV4) -> Option<Destination<'_>> {
        let opened = self.opened.iter().filter(|service| service.port.is_none_or(|port| port == asked.port()));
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
        (!self.closed.contains((*asked.ip()).into())).then_some(Destination { address: asked, service: None })
    }

    /// Returns whether guests may reach some port of the address.
    pub(crate) fn may_reveal(&self, address: Ipv4Addr) -> bool {
        self.opened.iter().any(|service| service.block.contains(&address) && !address.is_loopback())
            || !self.closed.contains(address.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_public_or_opened_is_a_destination() {
        let services = ["Trainer=127.0.0.1:18001", "10.1.0.0/16:80", "127.0.0.2", "198.51.100.1:80"]
            .map(|text| text.parse().unwrap());
        let closed = Closed::new(vec!["198.51.100.0/24".parse().unwrap()]);
        let services = Services::new(services.into(), closed).unwrap();
        let real = |asked: &str| services.destination(asked.parse().unwrap()).map(|found| found.address.to_string());
        let trainer = services.named("trainer").unwrap().0;
        assert_eq!(real(&format!("{trainer}:18001")).unwrap(), "127.0.0.1:18001");
        assert!(real("10.1.2.3:80").is_some() && real("203.0.113.1:1").is_some());
        let other_port = format!("{trainer}:8000");
        for closed in [&other_port, "10.1.2.3:81", "127.0.0.2:1", "0.0.0.0:1", "169.254.0.1:80", "255.255.255.255:1"] {
            assert_eq!(real(closed), None, "{closed}");
        }
        assert!(real("198.51.100.1:80").is_some() && real("198.51.100.2:80").is_none());
        assert!(!services.may_reveal("198.51.100.2".parse().unwrap()));
    }
}
