//! From a file's packet to the bytes to send.

use xskit::Action;
use xskit::filter::Classifier;
use xskit::testing::capture::FilePacket;

use super::args::{FrameArgs, Truncated};
use crate::support::args::DEFAULT_DST_MAC;
use crate::support::framing::bytes_outside_mtu;

/// A packet is padded to no more: no socket sends so much.
const LONGEST: usize = 1 << 18;

/// Makes Ethernet frames of a file's packets, as the flags say.
pub struct Framer {
    classifier: Option<Classifier>,
    truncated: Truncated,
    /// The destination and the source, for a packet that has none.
    default_macs: [[u8; 6]; 2],
    /// These two replace the addresses of every packet.
    dst_mac: Option<[u8; 6]>,
    src_mac: Option<[u8; 6]>,
    frame: Vec<u8>,
}

impl Framer {
    pub fn new(args: &FrameArgs, own_mac: [u8; 6]) -> xskit::Result<Self> {
        Ok(Self {
            classifier: args.filter.classifier()?,
            truncated: args.truncated,
            default_macs: [DEFAULT_DST_MAC, own_mac],
            dst_mac: args.dst_mac,
            src_mac: args.src_mac,
            frame: Vec::new(),
        })
    }

    /// `None` if the filter leaves `packet` out. An error says why it cannot be sent.
    pub fn frame(
        &mut self,
        packet: &FilePacket<'_>,
        limits: &SizeLimits,
    ) -> Result<Option<&[u8]>, String> {
        let &FilePacket { bytes, len, .. } = packet;
        let frame = &mut self.frame;
        let whole = packet.to_ethernet(self.default_macs, frame)?;
        let kept = frame.len();
        // A filter must see the length that the packet had.
        if self.classifier.is_some() || self.truncated == Truncated::Pad {
            frame.resize(whole.min(LONGEST).max(kept), 0);
        }
        if let Some(classifier) = &self.classifier
            && classifier.verdict(frame).action != Action::Socket
        {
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
        if let Some(mac) = self.dst_mac {
            frame[..6].copy_from_slice(&mac);
        }
        if let Some(mac) = self.src_mac {
            frame[6..12].copy_from_slice(&mac);
        }
        Ok(Some(&frame[..sent]))
    }
}

/// Which packets an interface can send.
#[derive(Debug)]
pub struct SizeLimits {
    pub mtu: usize,
    pub max_mtu: usize,
    /// The most bytes that the socket takes in one packet.
    pub room: usize,
    pub multi_buffer: bool,
}

impl SizeLimits {
    /// Says why a packet of `len` bytes that begins with `start` cannot be sent, and what to do about it.
    pub fn check(&self, start: &[u8], len: usize) -> Result<(), String> {
        let Self { mtu, max_mtu, room, .. } = self;
        let payload = len.saturating_sub(bytes_outside_mtu(start));
        let limit_and_remedy = if payload > *max_mtu {
            format!(
                "any MTU of this interface, which ends at {max_mtu}; capture with GRO and TSO off"
            )
        } else if payload > *mtu {
            format!("the MTU of {mtu}; raise that to {payload}, or capture with GRO and TSO off")
        } else if len <= *room {
            return Ok(());
        } else if self.multi_buffer {
            format!("the driver, which takes {room}; try --copy")
        } else {
            format!("one frame of {room}; add --multi-buffer")
        };
        Err(format!("its {len} bytes are too large for {limit_and_remedy}"))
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
        args: FrameArgs,
    }

    fn frame(
        flags: &[&str],
        link_type: u16,
        bytes: &[u8],
        cut: usize,
    ) -> Result<Option<Vec<u8>>, String> {
        let args = Line::parse_from(["replay"].iter().chain(flags)).args;
        let limits = SizeLimits { mtu: 1500, max_mtu: 9000, room: 3840, multi_buffer: false };
        let packet = FilePacket { number: 1, link_type, time: None, len: bytes.len() + cut, bytes };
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

    #[test]
    fn each_objection_names_its_cause() {
        for (mtu, multi_buffer, is_tagged, len, words) in [
            (1500, false, false, 14, None),
            (1500, false, false, 1514, None),
            (1500, false, true, 1518, None),
            (1500, false, false, 1515, Some("MTU of 1500; raise that to 1501")),
            (1500, false, true, 1519, Some("raise that to 1501")),
            (1500, false, false, 9015, Some("any MTU of this interface, which ends at 9000")),
            (9000, false, false, 3841, Some("add --multi-buffer")),
            (9000, true, false, 3841, Some("try --copy")),
        ] {
            let start = [&[0; 12][..], &[if is_tagged { 0x81 } else { 0x08 }, 0]].concat();
            let limits = SizeLimits { mtu, max_mtu: 9000, room: 3840, multi_buffer };
            match (limits.check(&start, len).err(), words) {
                (Some(objection), Some(words)) => assert!(objection.contains(words), "{objection}"),
                (objection, words) => assert_eq!(objection.as_deref(), words),
            }
        }
    }
}
