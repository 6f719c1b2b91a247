//! Which packets an interface can send.

use super::file::{ETHERNET, Packet};
use crate::support::framing::{ETHERNET_HEADER, VLAN_TAG};

#[derive(Debug)]
pub struct Limits {
    pub mtu: usize,
    pub max_mtu: usize,
    /// The most bytes that the socket takes in one packet.
    pub room: usize,
    pub multi_buffer: bool,
}

impl Limits {
    /// Why `packet` cannot be sent, and what to do about it.
    pub fn objection(&self, packet: &Packet<'_>) -> Option<String> {
        let (len, kept, Self { mtu, max_mtu, room, .. }) = (packet.len, packet.bytes.len(), self);
        let is_tagged =
            matches!(packet.bytes.get(12..ETHERNET_HEADER), Some([0x81, 0x00] | [0x88, 0xa8]));
        let payload = len.saturating_sub(ETHERNET_HEADER + if is_tagged { VLAN_TAG } else { 0 });
        Some(if packet.link_type != ETHERNET {
            wrong_link(packet.link_type)
        } else if kept < len {
            format!("it is truncated to {kept} of {len} bytes; capture with a larger snap length")
        } else if len < ETHERNET_HEADER {
            format!("its {len} bytes are less than an Ethernet header; remove it with `editcap`")
        } else if payload > *max_mtu {
            format!(
                "its {len} bytes are too large for any MTU of this interface, which ends at {max_mtu}; \
                 capture with GRO and TSO off"
            )
        } else if payload > *mtu {
            format!(
                "its {len} bytes are too large for the MTU of {mtu}; raise that to {payload}, or \
                 capture with GRO and TSO off"
            )
        } else if len > *room && self.multi_buffer {
            format!("its {len} bytes are too large for the driver, which takes {room}; try --copy")
        } else if len > *room {
            format!("its {len} bytes are too large for one frame of {room}; add --multi-buffer")
        } else {
            return None;
        })
    }
}

pub fn wrong_link(link_type: u16) -> String {
    let name = format!("{:?}", pcap_file::DataLink::from(u32::from(link_type)));
    let name = name.split('(').next().unwrap_or_default();
    format!(
        "its link type is {link_type} ({name}), not Ethernet; convert the file with \
         `tcprewrite --dlt=enet`"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_objection_names_its_cause() {
        let mut tagged = [0; 9100];
        tagged[12] = 0x81;
        for (mtu, multi_buffer, link_type, len, bytes, words) in [
            (1500, false, 1, 14, &[0; 14][..], None),
            (1500, false, 1, 1514, &[0; 1514], None),
            (1500, false, 1, 1518, &tagged[..1518], None),
            (1500, false, 1, 1515, &[0; 1515], Some("MTU of 1500; raise that to 1501")),
            (1500, false, 1, 1519, &tagged[..1519], Some("raise that to 1501")),
            (
                1500,
                false,
                1,
                9015,
                &[0; 9015],
                Some("any MTU of this interface, which ends at 9000"),
            ),
            (1500, false, 1, 13, &[0; 13], Some("less than an Ethernet header")),
            (1500, false, 1, 61, &[0; 60], Some("truncated to 60 of 61")),
            (1500, false, 113, 60, &[0; 60], Some("113 (LINUX_SLL), not Ethernet")),
            (9000, false, 1, 3841, &[0; 3841], Some("add --multi-buffer")),
            (9000, true, 1, 3841, &[0; 3841], Some("try --copy")),
        ] {
            let packet = Packet { number: 1, link_type, time: None, len, bytes };
            match (
                Limits { mtu, max_mtu: 9000, room: 3840, multi_buffer }.objection(&packet),
                words,
            ) {
                (Some(objection), Some(words)) => assert!(objection.contains(words), "{objection}"),
                (objection, words) => assert_eq!(objection.as_deref(), words),
            }
        }
    }
}
