//! Resets the TCP connections to the outside. After a restore their peers are gone, and a reader would wait for ever.

use std::collections::HashSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4, UdpSocket};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::{io, thread};

use aenv_proto::guest::{GUEST_ADDRESS, HOST_ADDRESS, VOLUMES_ADDRESS};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use crate::error::{Context, OsError};
use crate::uplink;

/// From `linux/sock_diag.h`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
/// ESTABLISHED, FIN_WAIT1, FIN_WAIT2, CLOSE_WAIT, LAST_ACK and CLOSING. A connection in SYN_SENT sends its SYN again.
const STATES: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8 | 1 << 9 | 1 << 11;

const HEADER_BYTES: usize = 16;
/// The `inet_diag_sockid` in an `inet_diag_msg`, and the peer's port and address in that.
const ID: Range<usize> = 4..52;
const PEER_PORT: Range<usize> = 2..4;
const PEER: Range<usize> = 20..36;
/// The kernel fits each part of a listing to the reader's buffer, if that holds a page.
const BUFFER_BYTES: usize = 8 << 10;

type SocketId = [u8; ID.end - ID.start];

pub fn outside_connections() -> Result<(), OsError> {
    let translated = translated_peers();
    // Only the guest's own address leads outside, so other namespaces can have outside connections only through NAT.
    // The workload can unmount or cover /proc, and that must not make its resume fail.
    if !translated.is_empty()
        && let Err(error) = reset_in_other_namespaces(&translated)
    {
        eprintln!("aenv-guest-agent: cannot reset the connections of other network namespaces: {error}");
    }
    reset_where(|peer| is_outside(*peer.ip()) || translated.contains(&peer))
        .context("reset the connections to the outside")
}

pub fn volume_connections() -> Result<(), OsError> {
    uplink::within(|| reset_where(|peer| *peer.ip() == VOLUMES_ADDRESS)).context("reset the connections of volumes")
}

/// Returns the outside peers that are reached through NAT, such as a container's, as the connecting sockets know them.
fn translated_peers() -> HashSet<SocketAddrV4> {
    // There is no table until something has loaded its module.
    let table = fs::read_to_string("/proc/1/net/nf_conntrack").unwrap_or_default();
    let peers: HashSet<_> = table.lines().filter_map(translation).collect();
    peers.into_iter().filter(|(_, real)| is_outside(*real)).map(|(known, _)| known).collect()
}

/// Parses a conntrack entry, which has the endpoints of each direction with the opener's first. For a TCP connection
/// that NAT has changed and whose replies come to the guest's address, it returns the peer as the connecting socket
/// knows it, and that peer's real address.
fn translation(entry: &str) -> Option<(SocketAddrV4, Ipv4Addr)> {
    let values = |key: &'static str| entry.split_whitespace().filter_map(move |word| word.strip_prefix(key));
    let ends = |address, port| {
        let mut ends =
            values(address).zip(values(port)).map(|(address, port)| format!("{address}:{port}").parse().ok());
        Some((ends.next()??, ends.next()??))
    };
    let (from, reply_from): (SocketAddrV4, SocketAddrV4) = ends("src=", "sport=")?;
    let (to, reply_to) = ends("dst=", "dport=")?;
    let is_tcp = entry.split_whitespace().nth(2) == Some("tcp");
    (is_tcp && *reply_to.ip() == GUEST_ADDRESS && (from, to) != (reply_to, reply_from))
        .then_some((to, *reply_from.ip()))
}

/// Resets these peers' connections in every network namespace that has a thread, however many translations lie between
/// it and the guest's own.
fn reset_in_other_namespaces(peers: &HashSet<SocketAddrV4>) -> io::Result<()> {
    let mut seen = HashSet::from([fs::read_link("/proc/1/ns/net")?]);
    // Processes come and go meanwhile.
    let threads = fs::read_dir("/proc")?.flatten().filter_map(|process| fs::read_dir(process.path().join("task")).ok());
    let links = threads.flatten().flatten().map(|thread| thread.path().join("ns/net"));
    let visit = || {
        for link in links {
            if let Ok(name) = fs::read_link(&link)
                && !seen.contains(&name)
                && let Ok(namespace) = File::open(&link)
            {
                seen.insert(name);
                uplink::enter(&namespace)?;
                reset_where(|peer| peers.contains(&peer))?;
            }
        }
        Ok(())
    };
    // This runs on its own thread, which ends in whichever namespace came last.
    thread::scope(|scope| {
        let visitor = thread::Builder::new().spawn_scoped(scope, visit)?;
        visitor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Resets the matching connections in this thread's network namespace.
fn reset_where(is_gone: impl Fn(SocketAddrV4) -> bool) -> io::Result<()> {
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
                    // The connection has ended in the meantime.
                    Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {}
                    reset => drop(reset?),
                }
            }
        }
    }
    Ok(())
}

/// Only IPv4 leaves the guest, but IPv6 sockets can carry IPv4 connections too.
fn peer(family: i32, id: &SocketId) -> Option<SocketAddrV4> {
    let address = match family {
        libc::AF_INET => id[PEER].first_chunk::<4>().copied().map(Ipv4Addr::from),
        _ => Ipv6Addr::from(*id[PEER].first_chunk::<16>()?).to_ipv4_mapped(),
    };
    Some(SocketAddrV4::new(address?, u16::from_be_bytes(*id[PEER_PORT].first_chunk()?)))
}

/// Connecting a UDP socket sends nothing, and shows which of the guest's addresses the route to `peer` starts from.
/// There is no route while the workload has its link down, and that may come up again.
fn is_outside(peer: Ipv4Addr) -> bool {
    let source = || {
        let probe = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        probe.connect((peer, 9)).and_then(|()| probe.local_addr())
    };
    !peer.is_loopback()
        && ![HOST_ADDRESS, GUEST_ADDRESS].contains(&peer)
        && source()
            .map_or_else(|error| error.kind() == io::ErrorKind::NetworkUnreachable, |own| own.ip() == GUEST_ADDRESS)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tcp_that_leaves_the_guest_through_nat_is_a_translation() {
        let entry = |protocol: &str, ends: [&str; 4]| {
            let [(a, a_port), (b, b_port), (c, c_port), (d, d_port)] = ends.map(|end| end.split_once(':').unwrap());
            let entry = format!(
                "ipv4     2 {protocol}      6 431999 ESTABLISHED src={a} dst={b} sport={a_port} dport={b_port} \
                 src={c} dst={d} sport={c_port} dport={d_port} [ASSURED] mark=0 zone=0 use=2"
            );
            translation(&entry).map(|(known, real)| format!("{known} {real}"))
        };
        let (guest, inner, far, service) =
            (&format!("{GUEST_ADDRESS}:9")[..], "10.0.0.2:9", "203.0.113.1:80", "10.1.0.1:81");
        assert_eq!(entry("tcp", [inner, far, far, guest]).unwrap(), "203.0.113.1:80 203.0.113.1");
        assert_eq!(entry("tcp", [guest, service, far, guest]).unwrap(), "10.1.0.1:81 203.0.113.1");
        assert_eq!(entry("udp", [inner, far, far, guest]), None);
        assert_eq!(entry("tcp", [guest, far, far, guest]), None);
        assert_eq!(entry("tcp", [inner, service, service, "10.1.0.2:9"]), None);
    }
}
