//! The tun device that has a slot's default route. The process that holds it decides where each packet goes.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use aenv_proto::daemon::TUN;

use super::ioctl;
use super::tap::{add_route, socket, with_flags};

/// Opens the device in the calling thread's namespace, and creates it if necessary. The device outlasts the descriptor,
/// so while the server is away a guest's packets are lost and retransmitted instead of refused.
pub fn open() -> io::Result<OwnedFd> {
    let tun = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    let socket = socket()?;
    let (mut kind, mut up) =
        (with_flags(TUN, libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR), with_flags(TUN, libc::IFF_UP));
    // SAFETY: the first and the last request take a pointer to an ifreq with flags, and the others take a number.
    unsafe {
        ioctl(&tun, libc::TUNSETIFF, &raw mut kind)?;
        ioctl(&tun, libc::TUNSETPERSIST, 1 as libc::c_ulong)?;
        // Segments of up to 64 KiB then pass whole, and their data needs no checksum.
        ioctl(&tun, libc::TUNSETOFFLOAD, libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4))?;
        ioctl(&socket, libc::SIOCSIFFLAGS, &raw mut up)?;
    }

    add_route(TUN, Ipv4Addr::UNSPECIFIED, Ipv4Addr::UNSPECIFIED)?;
    // This path shows the calling thread's namespace.
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    Ok(tun.into())
}
