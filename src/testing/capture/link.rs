//! Making Ethernet frames of the packets of other links.

use super::FilePacket;
use crate::packet::ETHERNET_LEN;

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
/// Below this, Ethernet's field holds a length, and Linux has protocol numbers of its own.
const FIRST_ETHER_TYPE: u16 = 0x0600;
/// The devices whose protocol field means something else, by their `ARPHRD_` numbers.
const FOREIGN_DEVICES: [(u16, &str); 5] =
    [(770, "Frame Relay"), (801, "802.11"), (802, "802.11"), (803, "802.11"), (824, "netlink")];

impl FilePacket<'_> {
    /// Writes the packet to `frame` with an Ethernet header, and gives the length that it would have had on
    /// Ethernet before any cut. If it has no Ethernet addresses, it gets `macs`: the destination, then the source.
    ///
    /// # Errors
    ///
    /// Why Ethernet cannot carry it, in words.
    pub fn to_ethernet(&self, macs: [[u8; 6]; 2], frame: &mut Vec<u8>) -> Result<usize, String> {
        let link = LinkType::of(self.link_type)?;
        let bytes = self.bytes;
        let Some(payload) = bytes.get(link.header_len()..) else {
            return Err(format!("its {} bytes are less than its link's header", bytes.len()));
        };
        let len = self.len.max(bytes.len());
        let macs = if link == LinkType::Ethernet { &bytes[..12] } else { macs.as_flattened() };
        let ether_type = link.ether_type(bytes, len)?;
        frame.clear();
        frame.extend_from_slice(macs);
        frame.extend_from_slice(&ether_type.to_be_bytes());
        frame.extend_from_slice(payload);
        Ok((len - link.header_len()).saturating_add(ETHERNET_LEN))
    }
}

/// The link types that can become Ethernet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LinkType {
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
    pub(super) fn of(link_type: u16) -> Result<Self, String> {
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

    fn header_len(self) -> usize {
        match self {
            Self::Ethernet => ETHERNET_LEN,
            Self::Cooked { len, .. } => len,
            Self::Raw => 0,
            Self::Loopback => 4,
        }
    }

    /// What goes after the Ethernet addresses. `bytes` hold the whole header, of a packet of `len` bytes.
    fn ether_type(self, bytes: &[u8], len: usize) -> Result<u16, String> {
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
