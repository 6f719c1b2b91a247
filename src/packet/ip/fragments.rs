//! Cutting an IPv4 packet into fragments.

use etherparse::Ipv4Slice;

use crate::checksum::Checksum;

const FIXED_LEN: usize = 20;
const MAX_HEADER_LEN: usize = 60;
/// Fragment offsets count in these.
const UNIT: usize = 8;
const MORE_FRAGMENTS: u16 = 0x2000;
const END_OF_OPTIONS: u8 = 0;
const NO_OPERATION: u8 = 1;
/// An option whose type has this bit goes in every fragment, and any other only in the first.
const COPIED: u8 = 0x80;

/// The fragments of one packet, which may be a fragment itself.
pub(crate) struct Fragments<'a> {
    header: [u8; MAX_HEADER_LEN],
    header_len: usize,
    /// What no fragment has had yet, and where that lies in the datagram.
    rest: &'a [u8],
    offset: usize,
    /// Whether the datagram goes on after the packet.
    has_more: bool,
    /// The most payload in one fragment.
    room: usize,
    is_first: bool,
}

impl<'a> Fragments<'a> {
    /// `None` unless `packet` is IPv4, may be fragmented, and has a header that leaves room within `mtu`.
    pub(crate) fn new(packet: &'a [u8], mtu: usize) -> Option<Self> {
        let ip = Ipv4Slice::from_slice(packet).ok()?;
        let original = ip.header();
        let header_len = original.slice().len();
        let room = mtu.checked_sub(header_len)? / UNIT * UNIT;
        let offset = usize::from(original.fragments_offset().value()) * UNIT;
        let rest = &packet[header_len..usize::from(original.total_len())];
        if original.dont_fragment() || room == 0 || offset + rest.len() > u16::MAX.into() {
            return None;
        }
        let mut header = [0; MAX_HEADER_LEN];
        header[..header_len].copy_from_slice(original.slice());
        // A raw socket takes an identification of 0 for a blank, and would give each fragment another.
        if original.identification() == 0 {
            header[4] = 0x80;
        }
        let has_more = original.more_fragments();
        Some(Self { header, header_len, rest, offset, has_more, room, is_first: true })
    }

    /// The header and the payload of the next fragment.
    pub(crate) fn next(&mut self) -> Option<(&[u8], &'a [u8])> {
        let header = &mut self.header[..self.header_len];
        if self.rest.is_empty() {
            return None;
        }
        if !self.is_first {
            blank_uncopied_options(&mut header[FIXED_LEN..]);
        }
        self.is_first = false;
        let (payload, rest) = self.rest.split_at(self.room.min(self.rest.len()));
        let mut flags_and_offset = (self.offset / UNIT) as u16;
        if self.has_more || !rest.is_empty() {
            flags_and_offset |= MORE_FRAGMENTS;
        }
        self.rest = rest;
        self.offset += payload.len();

        let total_len = (header.len() + payload.len()) as u16;
        header[2..4].copy_from_slice(&total_len.to_be_bytes());
        header[6..8].copy_from_slice(&flags_and_offset.to_be_bytes());
        header[10..12].fill(0);
        let sum = Checksum::default().add(header).finish();
        header[10..12].copy_from_slice(&sum);
        Some((header, payload))
    }
}

fn blank_uncopied_options(mut options: &mut [u8]) {
    loop {
        let len = match *options {
            [NO_OPERATION, ..] => 1,
            [kind, len, ..] if kind != END_OF_OPTIONS && len >= 2 => usize::from(len),
            _ => return,
        };
        let Some(option) = options.split_off_mut(..len) else { return };
        if option[0] & COPIED == 0 {
            option.fill(NO_OPERATION);
        }
    }
}

#[cfg(test)]
mod tests {
    use etherparse::{IpFragOffset, IpNumber, Ipv4Header};

    use super::*;

    #[test]
    fn a_fragment_with_options_is_cut_again() {
        const ROUTER_ALERT: [u8; 4] = [0x94, 4, 0, 0];
        const RECORD_ROUTE: [u8; 4] = [7, 3, 4, END_OF_OPTIONS];
        let payload: Vec<u8> = (0..=199).collect();
        let mut header = Ipv4Header::new(0, 9, IpNumber::UDP, [1; 4], [2; 4]).unwrap();
        header.options = [ROUTER_ALERT, RECORD_ROUTE].as_flattened().try_into().unwrap();
        header.set_payload_len(payload.len()).unwrap();
        header.dont_fragment = false;
        header.more_fragments = true;
        header.fragment_offset = IpFragOffset::try_new(10).unwrap();
        let packet = [&header.to_bytes()[..], &payload].concat();

        let mut fragments = Fragments::new(&packet, 115).unwrap();
        let mut seen = Vec::new();
        let mut joined = Vec::new();
        while let Some((header, payload)) = fragments.next() {
            let (header, _) = Ipv4Header::from_slice(header).unwrap();
            assert_eq!(header.header_checksum, header.calc_header_checksum());
            assert!(header.more_fragments && header.identification != 0);
            assert_eq!(header.options[..4], ROUTER_ALERT);
            seen.push((header.fragment_offset.value(), header.total_len, header.options[4]));
            joined.extend_from_slice(payload);
        }
        assert_eq!(seen, [(10, 108, 7), (20, 108, NO_OPERATION), (30, 68, NO_OPERATION)]);
        assert_eq!(joined, payload);
        assert!(Fragments::new(&packet, 35).is_none());
    }
}
