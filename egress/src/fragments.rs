//! Joins the fragments of a guest's large datagrams. Nothing on their way reorders them, so a gap is a loss.

use std::collections::VecDeque;
use std::ops::Range;

use etherparse::{IpNumber, Ipv4Header, Ipv4Slice};

use crate::packet::{MAX_BYTES, PREFIX_BYTES};

/// Several senders' fragments may alternate. Beyond this many, the oldest unfinished datagram is lost.
const MAX_UNFINISHED: usize = 8;
const HEADERS_BYTES: usize = PREFIX_BYTES + Ipv4Header::MIN_LEN;
const TOTAL_LENGTH: Range<usize> = PREFIX_BYTES + 2..PREFIX_BYTES + 4;
const FLAGS_AND_OFFSET: Range<usize> = PREFIX_BYTES + 6..PREFIX_BYTES + 8;

/// Source, destination and identification.
type Key = ([u8; 4], [u8; 4], u16);

/// Each unfinished datagram as a frame.
#[derive(Default)]
pub struct Fragments(VecDeque<(Key, Vec<u8>)>);

impl Fragments {
    /// Says whether `frame` is to be passed on. The last fragment of a datagram is replaced by the whole.
    pub fn complete(&mut self, frame: &mut Vec<u8>) -> bool {
        let Some(Ok(packet)) = frame.get(PREFIX_BYTES..).map(Ipv4Slice::from_slice) else { return true };
        let (header, part) = (packet.header(), packet.payload().payload);
        if !header.is_fragmenting_payload() || header.protocol() != IpNumber::UDP || !header.options().is_empty() {
            return true;
        }
        let key = (header.source(), header.destination(), header.identification());
        let offset = 8 * usize::from(header.fragments_offset().value());
        let begun = self.0.iter().position(|(other, _)| *other == key).and_then(|at| self.0.remove(at));
        let mut whole = match begun {
            _ if offset == 0 => frame[..HEADERS_BYTES].to_vec(),
            Some((_, begun)) if begun.len() == HEADERS_BYTES + offset && begun.len() + part.len() <= MAX_BYTES => begun,
            _ => return false,
        };
        whole.extend_from_slice(part);
        if header.more_fragments() {
            self.0.push_front((key, whole));
            self.0.truncate(MAX_UNFINISHED);
            return false;
        }
        let length = (whole.len() - PREFIX_BYTES) as u16;
        whole[TOTAL_LENGTH].copy_from_slice(&length.to_be_bytes());
        whole[FLAGS_AND_OFFSET].fill(0);
        frame.clear();
        frame.extend(whole);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::{self, Endpoints, Packet};

    /// Returns the fragments of a datagram that repeats `byte` 3,000 times.
    fn fragments(byte: u8) -> Vec<Vec<u8>> {
        let endpoints = Endpoints { from: "198.19.255.2:1".parse().unwrap(), to: "203.0.113.1:2".parse().unwrap() };
        let whole = packet::datagram(endpoints, &[byte; 3000]).unwrap();
        let (mut header, payload) = Ipv4Header::from_slice(&whole[PREFIX_BYTES..]).unwrap();
        header.identification = byte.into();
        let fragment = |(number, part): (u16, &[u8])| {
            (header.fragment_offset, header.more_fragments) = ((number * 185).try_into().unwrap(), number < 2);
            header.set_payload_len(part.len()).unwrap();
            [&[0; PREFIX_BYTES][..], &header.to_bytes(), part].concat()
        };
        (0..).zip(payload.chunks(185 * 8)).map(fragment).collect()
    }

    fn datagrams(frames: &[&Vec<u8>]) -> Vec<Vec<u8>> {
        let mut unfinished = Fragments::default();
        let datagram = |frame: &&Vec<u8>| {
            let mut frame = frame.to_vec();
            unfinished.complete(&mut frame).then(|| match packet::parse(&frame) {
                Some(Packet::Udp(_, data)) => data.to_vec(),
                _ => panic!("that is no datagram"),
            })
        };
        frames.iter().filter_map(datagram).collect()
    }

    #[test]
    fn alternating_fragments_are_joined_and_a_gap_loses_only_its_datagram() {
        let (a, b) = (fragments(1), fragments(2));
        assert_eq!(datagrams(&[&a[0], &b[0], &a[1], &b[1], &b[2], &a[2]]), [[2; 3000], [1; 3000]]);
        assert_eq!(datagrams(&[&a[0], &b[0], &b[1], &a[2], &b[2], &a[1], &a[2]]), [[2; 3000]]);
    }

    #[test]
    fn few_unfinished_datagrams_are_kept() {
        let mut unfinished = Fragments::default();
        assert!((0..100).all(|byte| !unfinished.complete(&mut fragments(byte)[0])));
        assert_eq!(unfinished.0.len(), MAX_UNFINISHED);
    }
}
