//! Resets the TCP connections to the outside. After a restore their peers are gone, and a reader would wait for ever.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};
use std::ops::Range;
use std::os::fd::OwnedFd;

use aenv_proto::guest::{GUEST_ADDRESS, HOST_ADDRESS};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use crate::error::{Context, OsError};

/// From `linux/sock_diag.h`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
/// ESTABLISHED, FIN_WAIT1, FIN_WAIT2, CLOSE_WAIT, LAST_ACK and CLOSING. A connection in SYN_SENT sends its SYN again.
const STATES: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8 | 1 << 9 | 1 << 11;

const HEADER_BYTES: usize = 16;
/// The `inet_diag_sockid` in an `inet_diag_msg`, and the peer's address in that.
const ID: Range<usize> = 4..52;
const PEER: Range<usize> = 20..36;
/// The kernel fits each part of a listing to the reader's buffer, if that holds a page.
const BUFFER_BYTES: usize = 8 << 10;

type SocketId = [u8; ID.end - ID.start];

pub fn outside_connections() -> Result<(), OsError> {
    reset_where(is_outside).context("reset the connections to the outside")
}

fn reset_where(is_gone: impl Fn(Ipv4Addr) -> bool) -> io::Result<()> {
    let kernel = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    for family in [libc::AF_INET, libc::AF_INET6] {
        for id in ask(&kernel, SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, family, &[0; size_of::<SocketId>()])? {
            if peer(family, &id).is_some_and(&is_gone) {
                match ask(&kernel, SOCK_DESTROY, libc::NLM_F_ACK, family, &id) {
                    // It has ended in the meantime.
                    Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {}
                    reset => drop(reset?),
                }
            }
        }
    }
    Ok(())
}

/// Only IPv4 leaves the guest, though sockets of either family speak it.
fn peer(family: i32, id: &SocketId) -> Option<Ipv4Addr> {
    match family {
        libc::AF_INET => id[PEER].first_chunk::<4>().copied().map(Ipv4Addr::from),
        _ => Ipv6Addr::from(*id[PEER].first_chunk::<16>()?).to_ipv4_mapped(),
    }
}

/// Connecting a UDP socket sends nothing, and shows which of the guest's addresses the route to `peer` starts from.
fn is_outside(peer: Ipv4Addr) -> bool {
    let source = || {
        let probe = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        probe.connect((peer, 9)).and_then(|()| probe.local_addr())
    };
    !peer.is_loopback()
        && ![HOST_ADDRESS, GUEST_ADDRESS].contains(&peer)
        && source().is_ok_and(|source| source.ip() == GUEST_ADDRESS)
}

/// Sends an `inet_diag_req_v2`, and returns the sockets that the answer lists.
fn ask(kernel: &OwnedFd, kind: u16, flags: i32, family: i32, id: &SocketId) -> io::Result<Vec<SocketId>> {
    let body = [&[family as u8, libc::IPPROTO_TCP as u8, 0, 0][..], &STATES.to_ne_bytes(), id].concat();
    let (length, flags) = ((HEADER_BYTES + body.len()) as u32, (libc::NLM_F_REQUEST | flags) as u16);
    let request = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat();
    rustix::net::send(kernel, &request, SendFlags::empty())?;

    let cut_short = || io::Error::other("the kernel's answer is cut short");
    let (mut sockets, mut buffer) = (Vec::new(), [0; BUFFER_BYTES]);
    loop {
        let (received, _) = rustix::net::recv(kernel, &mut buffer, RecvFlags::empty())?;
        let mut rest = &buffer[..received];
        while let Some(&[a, b, c, d, low, high]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let body = rest.get(HEADER_BYTES..length).ok_or_else(cut_short)?;
            if matches!(u16::from_ne_bytes([low, high]).into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                return match i32::from_ne_bytes(*body.first_chunk().ok_or_else(cut_short)?) {
                    0 => Ok(sockets),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            sockets.push(*body.get(ID).and_then(<[u8]>::first_chunk).ok_or_else(cut_short)?);
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
