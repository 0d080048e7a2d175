//! A guest's tap device, in the calling thread's namespace.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use aenv_proto::guest::{AGENT_ADDRESS, AGENT_MAC, GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, HOST_MAC, PREFIX_LENGTH};
use libc::__c_anonymous_ifr_ifru as Value;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::{inet_address, ioctl, padded};

/// Creates a tap for the uid `owner`, or reassigns an existing one that no VMM holds any more.
pub fn add(name: &str, owner: u32) -> io::Result<()> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    let mut kind = with_flags(name, libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR);
    // SAFETY: the first request takes a pointer to an ifreq with flags, and the other two take a number.
    unsafe {
        ioctl(&tun, libc::TUNSETIFF, &raw mut kind)?;
        ioctl(&tun, libc::TUNSETOWNER, libc::c_ulong::from(owner))?;
        ioctl(&tun, libc::TUNSETPERSIST, 1 as libc::c_ulong)
    }
}

pub fn bring_up(device: &str) -> io::Result<()> {
    let (name, socket) = (padded(device.as_bytes()), socket()?);
    let netmask = Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX_LENGTH));
    for (request, value) in [
        (libc::SIOCSIFHWADDR, Value { ifru_hwaddr: hardware_address(HOST_MAC) }),
        (libc::SIOCSIFADDR, Value { ifru_addr: inet_address(HOST_ADDRESS) }),
        (libc::SIOCSIFNETMASK, Value { ifru_netmask: inet_address(netmask) }),
        (libc::SIOCSIFFLAGS, Value { ifru_flags: libc::IFF_UP as i16 }),
    ] {
        let mut interface = libc::ifreq { ifr_name: name, ifr_ifru: value };
        // SAFETY: each of these requests takes a pointer to an ifreq, with the member that is set beside it.
        unsafe { ioctl(&socket, request, &raw mut interface)? };
    }
    // A static neighbour entry saves the first connection a round trip, and the one-second delay of a lost ARP request.
    for (address, mac) in [(GUEST_ADDRESS, GUEST_MAC), (AGENT_ADDRESS, AGENT_MAC)] {
        let neighbour = libc::arpreq {
            arp_pa: inet_address(address),
            arp_ha: hardware_address(mac),
            arp_flags: libc::ATF_COM | libc::ATF_PERM,
            arp_netmask: inet_address(Ipv4Addr::BROADCAST),
            arp_dev: name,
        };
        // SAFETY: the request takes a pointer to an arpreq.
        unsafe { ioctl(&socket, libc::SIOCSARP, &raw const neighbour)? };
    }
    add_route(device, AGENT_ADDRESS, Ipv4Addr::BROADCAST)
}

/// Adds a route, unless the device has it already. Another device may have the same one.
pub fn add_route(device: &str, destination: Ipv4Addr, netmask: Ipv4Addr) -> io::Result<()> {
    let mut name = padded::<{ libc::IFNAMSIZ }>(device.as_bytes());
    // SAFETY: it holds only integers and a pointer.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    (route.rt_dst, route.rt_genmask) = (inet_address(destination), inet_address(netmask));
    (route.rt_flags, route.rt_dev) = (libc::RTF_UP, name.as_mut_ptr());
    // SAFETY: the request takes a pointer to an rtentry, and reads a name of this length from the pointer in it.
    match unsafe { ioctl(socket()?, libc::SIOCADDRT, &raw const route) } {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        added => added,
    }
}

pub fn bring_down(name: &str) -> io::Result<()> {
    let mut down = with_flags(name, 0);
    // SAFETY: the request takes a pointer to an ifreq with flags.
    unsafe { ioctl(socket()?, libc::SIOCSIFFLAGS, &raw mut down) }
}

pub fn is_up(name: &str) -> io::Result<bool> {
    let mut found = with_flags(name, 0);
    // SAFETY: the request takes a pointer to an ifreq and sets its flags, which were set before too.
    match unsafe { ioctl(socket()?, libc::SIOCGIFFLAGS, &raw mut found).map(|()| found.ifr_ifru.ifru_flags) } {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(false),
        flags => Ok(i32::from(flags?) & libc::IFF_UP != 0),
    }
}

pub fn with_flags(name: &str, flags: i32) -> libc::ifreq {
    libc::ifreq { ifr_name: padded(name.as_bytes()), ifr_ifru: Value { ifru_flags: flags as i16 } }
}

/// Returns a socket on which to make requests about devices.
pub fn socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)
}

fn hardware_address(mac: &str) -> libc::sockaddr {
    let bytes = hex::decode(mac.replace(':', "")).expect("the addresses are constants");
    libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: padded(&bytes) }
}
