//! What a guest sends into its slot, and the answers that are made from it.
#![no_main]

#[allow(dead_code)]
#[rustfmt::skip]
#[path = "../../egress/src/packet.rs"]
mod packet;

use etherparse::icmpv4::DestUnreachableHeader;
use packet::Packet;

libfuzzer_sys::fuzz_target!(|frame: &[u8]| {
    match packet::parse(frame) {
        Some(Packet::Tcp(ends, segment)) => {
            packet::reset(ends, segment);
            let mut turned = frame.to_vec();
            packet::readdress(&mut turned, ends.reversed());
            assert!(matches!(packet::parse(&turned), Some(Packet::Tcp(found, _)) if found == ends.reversed()));
        }
        Some(Packet::Udp(ends, data)) => drop(packet::datagram(ends, data)),
        Some(Packet::Other(ends)) => drop(packet::unreachable(ends, frame, DestUnreachableHeader::Port)),
        None => {}
    }
});
