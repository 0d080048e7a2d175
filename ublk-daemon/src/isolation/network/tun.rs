//! A slot's way out: a tun device with its default route. Whoever holds the device decides what a packet leads to.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use aenv_proto::daemon::TUN;

use super::ioctl;
use super::tap::{add_route, socket, with_flags};

/// Makes it in the calling thread's namespace, unless it is there. It outlasts the descriptor, so that while the server
/// is away a guest's packets are lost and sent again, not refused.
pub fn open() -> io::Result<OwnedFd> {
    let tun = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    let socket = socket()?;
    let (mut kind, mut up) =
        (with_flags(TUN, libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR), with_flags(TUN, libc::IFF_UP));
    // SAFETY: the first and the last request take a pointer to an ifreq with flags, and the others take a number.
    unsafe {
        ioctl(&tun, libc::TUNSETIFF, &raw mut kind)?;
        ioctl(&tun, libc::TUNSETPERSIST, 1 as libc::c_ulong)?;
        // Segments of up to 64 KiB then pass whole, and nobody sums their data.
        ioctl(&tun, libc::TUNSETOFFLOAD, libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4))?;
        ioctl(&socket, libc::SIOCSIFFLAGS, &raw mut up)?;
    }

    add_route(TUN, Ipv4Addr::UNSPECIFIED, Ipv4Addr::UNSPECIFIED)?;
    // This path shows the calling thread's namespace.
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    Ok(tun.into())
}
