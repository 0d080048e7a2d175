//! A network slot: a namespace that holds a guest's tap device, and perhaps a tun device that the server reads.
//!
//! No link joins it to the host or to another slot, so the host's addresses, routes and firewall stay untouched. The
//! server gets in with sockets that are made here. A slot is never reused, and lasts as long as a descriptor, socket or
//! process refers to it.

mod outlet;

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use aenv_proto::daemon::jail::TAP;
use aenv_proto::guest::{GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, HOST_MAC, PREFIX_LENGTH};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::error::{Context, Result, unless_absent};

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

pub struct Slot(File);

impl Slot {
    /// Only `owner` may attach to the tap.
    pub fn create(owner: u32) -> Result<Self> {
        and_return(|| {
            // SAFETY: the flag concerns the network alone; descriptors stay shared with the other threads.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET)? };
            make_tap(owner)?;
            File::open(OWN_NAMESPACE).map(Self)
        })
        .context(|| "make a network slot")
    }

    pub fn of_process(pid: Pid) -> Result<Self> {
        File::open(format!("/proc/{}/ns/net", pid.as_raw_nonzero())).map(Self).context(|| "open a VMM's network slot")
    }

    /// A name by which a helper can open the namespace.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }

    /// An unconnected TCP socket that can reach this slot's guest, and nothing else.
    pub fn socket(&self) -> Result<OwnedFd> {
        and_return(|| {
            enter(&self.0)?;
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            Ok(rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?)
        })
        .context(|| "make a socket in a network slot")
    }

    pub fn outlet(&self) -> Result<OwnedFd> {
        and_return(|| enter(&self.0).and_then(|()| outlet::open())).context(|| "open a network slot's way out")
    }
}

pub fn enter(namespace: &File) -> io::Result<()> {
    Ok(rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// Runs `work`, which may change this thread's network namespace, and changes it back.
fn and_return<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let home = File::open(OWN_NAMESPACE)?;
    let outcome = work();
    enter(&home).expect("root can always return to a namespace that it holds open");
    outcome
}

/// # Safety
/// `argument` must be what the kernel expects for `request`.
unsafe fn ioctl<T>(fd: impl AsFd, request: libc::Ioctl, argument: T) -> io::Result<()> {
    // SAFETY: the caller vouches for the argument, and the descriptor is open.
    match unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, argument) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

fn make_tap(owner: u32) -> io::Result<()> {
    use libc::__c_anonymous_ifr_ifru as Value;
    // This path shows the calling thread's namespace. A kernel without IPv6 lacks it.
    unless_absent(std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1"))?;

    let name = padded(TAP.as_bytes());
    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let kind = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as i16;
    let netmask = Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX_LENGTH));
    for (fd, request, value) in [
        (tun.as_fd(), libc::TUNSETIFF, Value { ifru_flags: kind }),
        (socket.as_fd(), libc::SIOCSIFHWADDR, Value { ifru_hwaddr: hardware_address(HOST_MAC) }),
        (socket.as_fd(), libc::SIOCSIFADDR, Value { ifru_addr: inet_address(HOST_ADDRESS) }),
        (socket.as_fd(), libc::SIOCSIFNETMASK, Value { ifru_netmask: inet_address(netmask) }),
        (socket.as_fd(), libc::SIOCSIFFLAGS, Value { ifru_flags: libc::IFF_UP as i16 }),
    ] {
        let mut interface = libc::ifreq { ifr_name: name, ifr_ifru: value };
        // SAFETY: each of these requests takes a pointer to an ifreq, with the member that is set beside it.
        unsafe { ioctl(fd, request, &raw mut interface)? };
    }
    // A fixed neighbour saves the first connection a round trip, and the second that a lost ARP request costs.
    let neighbour = libc::arpreq {
        arp_pa: inet_address(GUEST_ADDRESS),
        arp_ha: hardware_address(GUEST_MAC),
        arp_flags: libc::ATF_COM | libc::ATF_PERM,
        arp_netmask: inet_address(Ipv4Addr::BROADCAST),
        arp_dev: name,
    };
    // SAFETY: the first request takes a pointer to an arpreq, and the other two take a number.
    unsafe {
        ioctl(&socket, libc::SIOCSARP, &raw const neighbour)?;
        ioctl(&tun, libc::TUNSETOWNER, libc::c_ulong::from(owner))?;
        ioctl(&tun, libc::TUNSETPERSIST, 1 as libc::c_ulong)
    }
}

fn padded<const N: usize>(bytes: &[u8]) -> [libc::c_char; N] {
    std::array::from_fn(|index| bytes.get(index).map_or(0, |byte| *byte as libc::c_char))
}

fn inet_address(address: Ipv4Addr) -> libc::sockaddr {
    // Two bytes of port come first.
    let [a, b, c, d] = address.octets();
    libc::sockaddr { sa_family: libc::AF_INET as u16, sa_data: padded(&[0, 0, a, b, c, d]) }
}

fn hardware_address(mac: &str) -> libc::sockaddr {
    let bytes = hex::decode(mac.replace(':', "")).expect("the addresses are constants");
    libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: padded(&bytes) }
}
