//! Which packets go to the sockets.

use std::collections::BTreeSet;

/// Chooses the packets that the XDP program takes from the kernel and gives to the sockets.
/// All others go on to the kernel's network stack as usual.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Filter(pub(super) Selection);

#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) enum Selection {
    All,
    UdpPorts(BTreeSet<u16>),
}

impl Filter {
    /// Every packet. **The kernel then sees nothing on this interface**: no ARP, no ping, no SSH.
    pub fn all() -> Self {
        Self(Selection::All)
    }

    /// No packet. Some drivers need a program attached before they send in zero-copy mode.
    pub fn none() -> Self {
        Self::udp_ports([])
    }

    /// UDP to this port; see [`udp_ports`](Self::udp_ports).
    pub fn udp_port(port: u16) -> Self {
        Self::udp_ports([port])
    }

    /// UDP to any of these ports, at any address, over IPv4 and IPv6.
    ///
    /// IPv4 options and up to 64 bytes of IPv6 extension headers are skipped. Packets with a VLAN tag
    /// in them, and all fragments of a datagram, stay with the kernel.
    pub fn udp_ports(ports: impl IntoIterator<Item = u16>) -> Self {
        Self(Selection::UdpPorts(ports.into_iter().collect()))
    }
}
