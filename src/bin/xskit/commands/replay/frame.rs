//! From a file's packet to the bytes to send.

use xskit::{Action, Classifier};

use super::args::{PacketArgs, Truncated};
use super::file::Packet;
use super::limits::Limits;
use super::link::Link;
use crate::support::args::DEFAULT_DST_MAC;
use crate::support::framing::ETHERNET_HEADER;

/// A packet is padded to no more: no socket sends so much.
const LONGEST: usize = 1 << 18;

pub struct Framer {
    classifier: Option<Classifier>,
    truncated: Truncated,
    /// The destination and the source, for a packet that has none.
    default_macs: [[u8; 6]; 2],
    /// The same, for every packet.
    chosen_macs: [Option<[u8; 6]>; 2],
    frame: Vec<u8>,
}

impl Framer {
    pub fn new(args: &PacketArgs, own_mac: [u8; 6]) -> xskit::Result<Self> {
        Ok(Self {
            classifier: args.filter.filter().as_ref().map(Classifier::new).transpose()?,
            truncated: args.truncated,
            default_macs: [DEFAULT_DST_MAC, own_mac],
            chosen_macs: [args.dst_mac, args.src_mac],
            frame: Vec::new(),
        })
    }

    /// `None` if the filter leaves `packet` out. An error says why it cannot be sent.
    pub fn frame(&mut self, packet: &Packet<'_>, limits: &Limits) -> Result<Option<&[u8]>, String> {
        let (link, &Packet { bytes, len, .. }) = (Link::of(packet.link_type)?, packet);
        let Some(payload) = bytes.get(link.header_len()..) else {
            return Err(format!("its {} bytes are less than its link's header", bytes.len()));
        };
        let macs =
            if link == Link::Ethernet { &bytes[..12] } else { self.default_macs.as_flattened() };
        let frame = &mut self.frame;
        frame.clear();
        for part in [macs, &link.ether_type(bytes, len)?.to_be_bytes(), payload] {
            frame.extend_from_slice(part);
        }
        let (kept, whole) =
            (frame.len(), (len - link.header_len()).saturating_add(ETHERNET_HEADER));
        // A filter must see the length that the packet had.
        if self.classifier.is_some() || self.truncated == Truncated::Pad {
            frame.resize(whole.min(LONGEST).max(kept), 0);
        }
        if self.classifier.as_ref().is_some_and(|it| it.verdict(frame).action != Action::Socket) {
            return Ok(None);
        }
        let sent = match self.truncated {
            Truncated::Skip if kept < whole => {
                return Err(format!(
                    "it is truncated to {} of {len} bytes; add `--truncated pad` or `--truncated send`",
                    bytes.len()
                ));
            }
            Truncated::Pad => whole,
            _ => kept,
        };
        limits.check(frame, sent)?;
        for (place, chosen) in frame.as_chunks_mut().0.iter_mut().zip(self.chosen_macs) {
            *place = chosen.unwrap_or(*place);
        }
        Ok(Some(&frame[..sent]))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    const OWN: [u8; 6] = [2, 0, 0, 0, 0, 7];
    const V4: &[u8] = b"\x45packet";
    const V6: &[u8] = b"\x60packet";

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: PacketArgs,
    }

    fn frame(
        flags: &[&str],
        link_type: u16,
        bytes: &[u8],
        cut: usize,
    ) -> Result<Option<Vec<u8>>, String> {
        let args = Line::parse_from(["replay"].iter().chain(flags)).args;
        let limits = Limits { mtu: 1500, max_mtu: 9000, room: 3840, multi_buffer: false };
        let packet = Packet { number: 1, link_type, time: None, len: bytes.len() + cut, bytes };
        Ok(Framer::new(&args, OWN).unwrap().frame(&packet, &limits)?.map(<[u8]>::to_vec))
    }

    fn cooked(device: u16, protocol: u16) -> Vec<u8> {
        [&[0, 4][..], &device.to_be_bytes(), &[0, 6], &[9; 8], &protocol.to_be_bytes()].concat()
    }

    fn cooked_2(device: u16, protocol: u16) -> Vec<u8> {
        [&protocol.to_be_bytes()[..], &[0, 0, 0, 0, 0, 3], &device.to_be_bytes(), &[4, 6], &[9; 8]]
            .concat()
    }

    #[test]
    fn each_link_type_gets_its_ethernet_header() {
        for (link_type, header, payload, ether_type) in [
            (113, cooked(1, 0x0806), V4, 0x0806_u16),
            (113, cooked(1, 4), V4, 7),
            (276, cooked_2(0xfffe, 0x86dd), V6, 0x86dd),
            (101, vec![], V4, 0x0800),
            (101, vec![], V6, 0x86dd),
            (12, vec![], V4, 0x0800),
            (228, vec![], V4, 0x0800),
            (229, vec![], V6, 0x86dd),
            (0, vec![2, 0, 0, 0], V4, 0x0800),
            (0, vec![30, 0, 0, 0], V6, 0x86dd),
            (0, vec![0, 0, 0, 28], V6, 0x86dd),
            (108, vec![0, 0, 0, 24], V6, 0x86dd),
        ] {
            let expected =
                [&DEFAULT_DST_MAC[..], &OWN, &ether_type.to_be_bytes(), payload].concat();
            assert_eq!(frame(&[], link_type, &[&header, payload].concat(), 0), Ok(Some(expected)));
        }
    }

    #[test]
    fn what_cannot_become_ethernet_is_named() {
        for (link_type, bytes, words) in [
            (127, vec![0; 40], "127 (IEEE802_11_RADIOTAP)"),
            (113, cooked(824, 0x0800), "netlink"),
            (276, cooked_2(803, 4), "802.11"),
            (276, cooked_2(280, 12), "protocol 12"),
            (101, vec![0x50], "IP version 5"),
            (101, vec![], "IP version 0"),
            (0, vec![7, 0, 0, 0], "family 7"),
            (1, vec![0; 13], "13 bytes are less"),
            (276, vec![0; 19], "19 bytes are less"),
        ] {
            let error = frame(&[], link_type, &bytes, 0).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn the_flags_rewrite_pad_and_select() {
        let packet = [&[1; 6][..], &[3; 6], &[8, 0], V4].concat();
        let with = |flags: &[&str], cut| frame(flags, 1, &packet, cut);
        let changed = |at: usize| [&packet[..at], &[0xaa; 6], &packet[at + 6..]].concat();
        assert_eq!(with(&[], 0), Ok(Some(packet.clone())));
        assert_eq!(with(&["--dst-mac=aa:aa:aa:aa:aa:aa"], 0), Ok(Some(changed(0))));
        let as_recorded = ["--src-mac=aa:aa:aa:aa:aa:aa", "--filter=ether src 3:3:3:3:3:3"];
        assert_eq!(with(&as_recorded, 0), Ok(Some(changed(6))));

        assert!(
            with(&[], 9).unwrap_err().contains("truncated to 21 of 30 bytes; add `--truncated")
        );
        assert_eq!(with(&["--truncated=pad"], 9), Ok(Some([&packet[..], &[0; 9]].concat())));
        assert!(with(&["--truncated=pad"], 1 << 30).unwrap_err().contains("any MTU"));
        assert_eq!(
            with(&["--truncated=send", "--filter=len = 5021"], 5000),
            Ok(Some(packet.clone()))
        );
        assert_eq!(with(&["--filter=less 29"], 9), Ok(None));
    }
}
