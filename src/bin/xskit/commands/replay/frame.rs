//! From a file's packet to the bytes to send.

use xskit::Action;
use xskit::filter::Classifier;

use super::args::{FrameArgs, Truncated};
use super::file::FilePacket;
use crate::support::args::DEFAULT_DST_MAC;
use crate::support::framing::{ETHERNET_HEADER, VLAN_TAG};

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
        let link = LinkType::of(packet.link_type)?;
        let &FilePacket { bytes, len, .. } = packet;
        let Some(payload) = bytes.get(link.header_len()..) else {
            return Err(format!("its {} bytes are less than its link's header", bytes.len()));
        };
        let macs = if link == LinkType::Ethernet {
            &bytes[..12]
        } else {
            self.default_macs.as_flattened()
        };
        let ether_type = link.ether_type(bytes, len)?;
        let frame = &mut self.frame;
        frame.clear();
        frame.extend_from_slice(macs);
        frame.extend_from_slice(&ether_type.to_be_bytes());
        frame.extend_from_slice(payload);

        let kept = frame.len();
        let whole = (len - link.header_len()).saturating_add(ETHERNET_HEADER);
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

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
/// Below this, Ethernet's field holds a length, and Linux has protocol numbers of its own.
const FIRST_ETHER_TYPE: u16 = 0x0600;
/// The devices whose protocol field means something else, by their `ARPHRD_` numbers.
const FOREIGN_DEVICES: [(u16, &str); 5] =
    [(770, "Frame Relay"), (801, "802.11"), (802, "802.11"), (803, "802.11"), (824, "netlink")];

/// The link types that can become Ethernet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkType {
    Ethernet,
    /// Linux's header for `tcpdump -i any`: its length, and where it has the protocol and the kind of device.
    Cooked {
        len: usize,
        protocol: usize,
        device: usize,
    },
    /// IP with no header before it.
    Raw,
    /// BSD's: an address family in four bytes of either order.
    Loopback,
}

impl LinkType {
    /// By the `LINKTYPE_` number in a file.
    pub fn of(link_type: u16) -> Result<Self, String> {
        match link_type {
            1 => Ok(Self::Ethernet),
            113 => Ok(Self::Cooked { len: 16, protocol: 14, device: 2 }),
            276 => Ok(Self::Cooked { len: 20, protocol: 0, device: 8 }),
            // Old writers put their system's own number for raw IP, 12 or 14.
            12 | 14 | 101 | 228 | 229 => Ok(Self::Raw),
            0 | 108 => Ok(Self::Loopback),
            _ => {
                let name = format!("{:?}", pcap_file::DataLink::from(u32::from(link_type)));
                let name = name.split('(').next().unwrap_or_default();
                Err(format!(
                    "its link type is {link_type} ({name}), which cannot become Ethernet; capture on an \
                     Ethernet, IP or loopback interface, or on `any`"
                ))
            }
        }
    }

    pub fn header_len(self) -> usize {
        match self {
            Self::Ethernet => ETHERNET_HEADER,
            Self::Cooked { len, .. } => len,
            Self::Raw => 0,
            Self::Loopback => 4,
        }
    }

    /// What goes after the Ethernet addresses. `bytes` hold the whole header, of a packet of `len` bytes.
    pub fn ether_type(self, bytes: &[u8], len: usize) -> Result<u16, String> {
        let u16_at = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let foreign = |what: String| Err(format!("it carries {what}, which Ethernet does not"));
        if let Self::Cooked { device, .. } = self
            && let Some((_, name)) =
                FOREIGN_DEVICES.iter().find(|(kind, _)| *kind == u16_at(device))
        {
            return foreign((*name).into());
        }
        match self {
            Self::Ethernet => Ok(u16_at(12)),
            Self::Cooked { len: header, protocol, .. } => match (u16_at(protocol), len - header) {
                (ether_type @ FIRST_ETHER_TYPE.., _) => Ok(ether_type),
                // 802.3, without LLC and with it.
                (1 | 4, payload @ ..=1500) => Ok(payload as u16),
                (other, _) => foreign(format!("Linux's protocol {other}")),
            },
            Self::Raw => match bytes.first().map_or(0, |byte| byte >> 4) {
                4 => Ok(IPV4),
                6 => Ok(IPV6),
                other => foreign(format!("IP version {other}")),
            },
            Self::Loopback => match bytes[..4] {
                [family, 0, 0, 0] | [0, 0, 0, family] => match family {
                    2 => Ok(IPV4),
                    // Linux, Windows, NetBSD and OpenBSD, FreeBSD, and macOS.
                    10 | 23 | 24 | 28 | 30 => Ok(IPV6),
                    other => foreign(format!("the address family {other}")),
                },
                _ => foreign("an unknown address family".into()),
            },
        }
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
        let is_tagged = matches!(start.get(12..ETHERNET_HEADER), Some([0x81, 0x00] | [0x88, 0xa8]));
        let tag = if is_tagged { VLAN_TAG } else { 0 };
        let payload = len.saturating_sub(ETHERNET_HEADER + tag);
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
