//! Which packets an interface can send.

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
    /// Says why a packet of `len` bytes that begins with `start` cannot be sent, and what to do about it.
    pub fn check(&self, start: &[u8], len: usize) -> Result<(), String> {
        let Self { mtu, max_mtu, room, .. } = self;
        let is_tagged = matches!(start.get(12..ETHERNET_HEADER), Some([0x81, 0x00] | [0x88, 0xa8]));
        let payload = len.saturating_sub(ETHERNET_HEADER + if is_tagged { VLAN_TAG } else { 0 });
        Err(if payload > *max_mtu {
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
            return Ok(());
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
            let limits = Limits { mtu, max_mtu: 9000, room: 3840, multi_buffer };
            match (limits.check(&start, len).err(), words) {
                (Some(objection), Some(words)) => assert!(objection.contains(words), "{objection}"),
                (objection, words) => assert_eq!(objection.as_deref(), words),
            }
        }
    }
}
