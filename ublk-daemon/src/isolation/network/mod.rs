//! A network slot: a namespace that holds a guest's tap device, and perhaps a tun device that the server reads.
//!
//! No link joins it to the host or to another slot, so the host's addresses, routes and firewall stay untouched. The
//! server gets in with sockets that are made here. A slot never serves another sandbox, and lasts as long as a
//! descriptor, socket or process refers to it.

mod tap;
mod tun;

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use aenv_proto::daemon::jail::{SECOND_TAP, TAP};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::error::{Context, Result, unless_absent};

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

pub struct Slot {
    namespace: File,
    pub has_second_tap: bool,
}

impl Slot {
    /// Creates a slot whose tap only the uid `owner` may attach to.
    pub fn create(owner: u32) -> Result<Self> {
        restoring_namespace(|| {
            // SAFETY: the flag concerns the network alone; descriptors stay shared with the other threads.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET)? };
            // This path shows the calling thread's namespace. A kernel without IPv6 lacks it.
            unless_absent(std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1"))?;
            tap::add(TAP, owner).and_then(|()| tap::bring_up(TAP))?;
            Ok(Self { namespace: File::open(OWN_NAMESPACE)?, has_second_tap: false })
        })
        .context(|| "make a network slot")
    }

    /// Returns the same namespace with its other tap, which stays down until [`Self::take`].
    pub fn join(&self, owner: u32) -> Result<Self> {
        restoring_namespace(|| {
            let joined = Self { namespace: self.namespace.try_clone()?, has_second_tap: !self.has_second_tap };
            enter(&self.namespace).and_then(|()| tap::add(joined.tap(), owner)).map(|()| joined)
        })
        .context(|| "join a network slot")
    }

    pub fn take(&self) -> Result<()> {
        let other = if self.has_second_tap { TAP } else { SECOND_TAP };
        restoring_namespace(|| {
            enter(&self.namespace)?;
            // In this order the host's address never leaves the namespace, and no socket notices.
            if tap::is_up(other)? { tap::bring_up(self.tap()).and_then(|()| tap::bring_down(other)) } else { Ok(()) }
        })
        .context(|| "take a network slot over")
    }

    pub fn of_process(pid: Pid, has_second_tap: bool) -> Result<Self> {
        let namespace = File::open(format!("/proc/{}/ns/net", pid.as_raw_nonzero()));
        Ok(Self { namespace: namespace.context(|| "open a VMM's network slot")?, has_second_tap })
    }

    pub fn tap(&self) -> &'static str {
        if self.has_second_tap { SECOND_TAP } else { TAP }
    }

    /// Returns a path by which a helper can open the namespace.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd()).into()
    }

    /// Returns an unconnected TCP socket that can reach this slot's guest, and nothing else.
    pub fn socket(&self) -> Result<OwnedFd> {
        restoring_namespace(|| {
            enter(&self.namespace)?;
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            Ok(rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?)
        })
        .context(|| "make a socket in a network slot")
    }

    pub fn open_tun(&self) -> Result<OwnedFd> {
        restoring_namespace(|| enter(&self.namespace).and_then(|()| tun::open()))
            .context(|| "open a network slot's tun device")
    }
}

pub fn enter(namespace: &File) -> io::Result<()> {
    Ok(rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// Runs `work`, which may change this thread's network namespace, and changes it back.
fn restoring_namespace<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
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

fn padded<const N: usize>(bytes: &[u8]) -> [libc::c_char; N] {
    std::array::from_fn(|index| bytes.get(index).map_or(0, |byte| *byte as libc::c_char))
}

fn inet_address(address: Ipv4Addr) -> libc::sockaddr {
    // Two bytes of port come first.
    let [a, b, c, d] = address.octets();
    libc::sockaddr { sa_family: libc::AF_INET as u16, sa_data: padded(&[0, 0, a, b, c, d]) }
}
