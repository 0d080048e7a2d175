//! The addresses that guests may not reach, because they are not on the public Internet.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

const fn block(a: u8, b: u8, c: u8, d: u8, length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), length)
}

const fn block_v6(a: u16, b: u16, length: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), length)
}

/// Private, shared, loopback, link-local and reserved ranges, and the public ones that a cloud uses inside.
const ALWAYS: [Ipv4Net; 12] = [
    block(0, 0, 0, 0, 8),
    block(10, 0, 0, 0, 8),
    // The Services of a GKE cluster.
    block(34, 118, 224, 0, 20),
    block(100, 64, 0, 0, 10),
    block(127, 0, 0, 0, 8),
    // Azure's platform.
    block(168, 63, 129, 16, 32),
    block(169, 254, 0, 0, 16),
    block(172, 16, 0, 0, 12),
    block(192, 0, 0, 0, 24),
    block(192, 168, 0, 0, 16),
    block(198, 18, 0, 0, 15),
    block(224, 0, 0, 0, 3),
];
const GLOBAL_UNICAST: Ipv6Net = block_v6(0x2000, 0, 3);
/// Teredo and 6to4, which lead to IPv4 addresses of any kind.
const TUNNELS: [Ipv6Net; 2] = [block_v6(0x2001, 0, 32), block_v6(0x2002, 0, 16)];
/// The last 32 bits are the IPv4 address that a NAT64 gateway connects to.
const NAT64: Ipv6Net = block_v6(0x64, 0xff9b, 96);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not ADDRESS[/PREFIX]")]
pub struct InvalidRange(String);

/// `ADDRESS[/PREFIX]`, of either family.
#[derive(Debug, Clone, Copy)]
pub struct AddressRange(IpNet);

impl FromStr for AddressRange {
    type Err = InvalidRange;

    fn from_str(text: &str) -> Result<Self, InvalidRange> {
        let text = text.trim();
        let range = text.parse().or_else(|_| IpAddr::from_str(text).map(IpNet::from));
        range.map(Self).map_err(|_| InvalidRange(text.to_owned()))
    }
}

/// The ranges that are closed everywhere, the host's own addresses, and the ranges that its operator adds.
#[derive(Debug, Clone, Default)]
pub struct Closed(Vec<AddressRange>);

impl Closed {
    pub fn new(further: Vec<AddressRange>) -> Self {
        Self(further)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let address = match address.to_canonical() {
            IpAddr::V6(address) if NAT64.contains(&address) => Ipv4Addr::from_bits(address.to_bits() as u32).into(),
            address => address,
        };
        self.0.iter().any(|range| range.0.contains(&address))
            || match address {
                IpAddr::V4(address) => ALWAYS.iter().any(|block| block.contains(&address)) || may_be_own(address),
                IpAddr::V6(address) => {
                    !GLOBAL_UNICAST.contains(&address)
                        || TUNNELS.iter().any(|block| block.contains(&address))
                        || may_be_own_v6(address)
                }
            }
    }
}

/// Asks the kernel each time, as addresses come and go. This socket option takes only an address of the host, and
/// unlike `bind` it does so whatever `ip_nonlocal_bind` says.
fn may_be_own(address: Ipv4Addr) -> bool {
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    socket.and_then(|socket| rustix::net::sockopt::set_ip_multicast_if(socket, &address)) != Err(Errno::ADDRNOTAVAIL)
}

fn may_be_own_v6(address: Ipv6Addr) -> bool {
    let digits = format!("{:032x}", address.to_bits());
    match std::fs::read_to_string("/proc/self/net/if_inet6") {
        Ok(table) => table.lines().any(|line| line.starts_with(&digits)),
        // A host without IPv6 has no such file.
        Err(error) => error.kind() != ErrorKind::NotFound,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn closed_among<'a>(closed: &Closed, addresses: &'a str) -> Vec<&'a str> {
        addresses.split_whitespace().filter(|address| closed.contains(address.parse().unwrap())).collect()
    }

    #[test]
    fn the_services_of_gke_are_closed_and_their_neighbours_are_not() {
        let addresses = "34.118.223.255 34.118.224.0 34.118.239.255 34.118.240.0";
        assert_eq!(closed_among(&Closed::default(), addresses), ["34.118.224.0", "34.118.239.255"]);
    }

    #[test]
    fn an_operator_closes_further_addresses() {
        let closed =
            Closed::new(["203.0.113.7", " 198.51.100.9/24", "2001:db8:1::/48"].map(|t| t.parse().unwrap()).into());
        let addresses = "203.0.113.7 203.0.113.8 ::ffff:198.51.100.1 2001:db8:1::5 2001:db8:2::5";
        assert_eq!(closed_among(&closed, addresses), ["203.0.113.7", "::ffff:198.51.100.1", "2001:db8:1::5"]);
        assert!(["", "a.test", "10.0.0.0/33", "10.0.0.1:80"].iter().all(|text| text.parse::<AddressRange>().is_err()));
    }

    #[test]
    fn ipv6_is_no_way_around_a_closed_range() {
        let private =
            ":: ::1 fe80::1 fd00::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1";
        assert_eq!(closed_among(&Closed::default(), private).join(" "), private);
        assert_eq!(closed_among(&Closed::default(), "2001:db8::1 ::ffff:203.0.113.1 64:ff9b::203.0.113.1"), [""; 0]);
    }

    #[test]
    fn the_host_knows_its_own_address() {
        assert!(may_be_own(Ipv4Addr::LOCALHOST));
    }
}
