//! Packets as a tun device has them: a `virtio_net_hdr`, then IPv4.

use std::net::SocketAddrV4;

use etherparse::checksum::Sum16BitWords;
use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{
    Icmpv4Type, IpHeaders, IpNumber, Ipv4Header, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket,
    TransportSlice,
};

pub const PREFIX_BYTES: usize = 10;
pub const MAX_BYTES: usize = PREFIX_BYTES + u16::MAX as usize;
const NEEDS_CHECKSUM: u8 = 1;
const TCP_CHECKSUM_OFFSET: u16 = 16;
/// An IP header without options, and the eight bytes by which a guest finds its socket.
const QUOTED_BYTES: usize = 28;
const TTL: u8 = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Endpoints {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
}

impl Endpoints {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from }
    }
}

#[derive(Clone, Copy)]
pub struct Segment {
    pub sequence: u32,
    pub opens: bool,
    pub resets: bool,
    acknowledges: Option<u32>,
}

pub enum Packet<'a> {
    Tcp(Endpoints, Segment),
    Udp(Endpoints, &'a [u8]),
    /// A ping or another protocol. Its ports are 0.
    Other(Endpoints),
}

/// Returns `None` for a packet that gets no answer.
pub fn parse(frame: &[u8]) -> Option<Packet<'_>> {
    let packet = SlicedPacket::from_ip(frame.get(PREFIX_BYTES..)?).ok()?;
    let Some(NetSlice::Ipv4(ip)) = packet.net else { return None };
    let header = ip.header();
    if !header.options().is_empty() || header.fragments_offset().value() != 0 || ip.extensions().auth.is_some() {
        return None;
    }
    let endpoints = |from, to| Endpoints {
        from: SocketAddrV4::new(header.source_addr(), from),
        to: SocketAddrV4::new(header.destination_addr(), to),
    };
    Some(match packet.transport {
        Some(TransportSlice::Tcp(tcp)) => {
            let segment = Segment {
                sequence: tcp.sequence_number(),
                opens: tcp.syn() && !tcp.ack() && !tcp.rst(),
                resets: tcp.rst(),
                acknowledges: tcp.ack().then(|| tcp.acknowledgment_number()),
            };
            Packet::Tcp(endpoints(tcp.source_port(), tcp.destination_port()), segment)
        }
        Some(TransportSlice::Udp(udp)) => {
            Packet::Udp(endpoints(udp.source_port(), udp.destination_port()), udp.payload())
        }
        Some(TransportSlice::Icmpv4(icmp)) if !matches!(icmp.icmp_type(), Icmpv4Type::EchoRequest(_)) => return None,
        _ => Packet::Other(endpoints(0, 0)),
    })
}

/// Changes the endpoints of a packet that [`parse`] has found to be TCP. The checksum over its data is left to the
/// kernel.
pub fn readdress(frame: &mut [u8], Endpoints { from, to }: Endpoints) {
    let (prefix, rest) = frame.split_at_mut(PREFIX_BYTES);
    let (ip, tcp) = rest.split_at_mut(Ipv4Header::MIN_LEN);
    prefix[0] = NEEDS_CHECKSUM;
    prefix[6..8].copy_from_slice(&(Ipv4Header::MIN_LEN as u16).to_ne_bytes());
    prefix[8..10].copy_from_slice(&TCP_CHECKSUM_OFFSET.to_ne_bytes());

    ip[10..12].fill(0);
    ip[12..16].copy_from_slice(&from.ip().octets());
    ip[16..20].copy_from_slice(&to.ip().octets());
    let sum = Sum16BitWords::new().add_slice(ip).ones_complement();
    ip[10..12].copy_from_slice(&sum.to_ne_bytes());

    tcp[0..2].copy_from_slice(&from.port().to_be_bytes());
    tcp[2..4].copy_from_slice(&to.port().to_be_bytes());
    let pseudo_header = Sum16BitWords::new()
        .add_slice(&ip[12..20])
        .add_2bytes([0, IpNumber::TCP.0])
        .add_2bytes((tcp.len() as u16).to_be_bytes());
    tcp[usize::from(TCP_CHECKSUM_OFFSET)..][..2].copy_from_slice(&(!pseudo_header.ones_complement()).to_ne_bytes());
}

fn header(Endpoints { from, to }: Endpoints) -> PacketBuilderStep<IpHeaders> {
    let header = Ipv4Header {
        source: from.ip().octets(),
        destination: to.ip().octets(),
        time_to_live: TTL,
        // The slot's kernel splits a large datagram for the guest.
        dont_fragment: false,
        identification: rand::random(),
        ..Ipv4Header::default()
    };
    PacketBuilder::ip(IpHeaders::Ipv4(header, Default::default()))
}

/// Returns the RST that answers a segment with these endpoints.
pub fn reset(endpoints: Endpoints, segment: Segment) -> Option<Vec<u8>> {
    let sequence = segment.acknowledges.unwrap_or(0);
    let mut tcp = header(endpoints.reversed()).tcp(endpoints.to.port(), endpoints.from.port(), sequence, 0).rst();
    if segment.acknowledges.is_none() {
        tcp = tcp.ack(segment.sequence.wrapping_add(1));
    }
    let mut frame = vec![0; PREFIX_BYTES];
    tcp.write(&mut frame, &[]).ok().filter(|()| !segment.resets).map(|()| frame)
}

pub fn datagram(endpoints: Endpoints, data: &[u8]) -> Option<Vec<u8>> {
    let mut frame = vec![0; PREFIX_BYTES];
    header(endpoints).udp(endpoints.from.port(), endpoints.to.port()).write(&mut frame, data).ok().map(|()| frame)
}

/// Returns the ICMP error that answers a frame with these endpoints.
pub fn unreachable(endpoints: Endpoints, refused: &[u8], why: DestUnreachableHeader) -> Option<Vec<u8>> {
    let (mut frame, quoted) = (vec![0; PREFIX_BYTES], refused.get(PREFIX_BYTES..PREFIX_BYTES + QUOTED_BYTES)?);
    header(endpoints.reversed()).icmpv4(Icmpv4Type::DestinationUnreachable(why)).write(&mut frame, quoted).ok()?;
    Some(frame)
}
