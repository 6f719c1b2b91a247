//! What a driver can do with XDP, as the kernel's netdev family reports it.

#[cfg(doc)]
use super::facts::Device;
use crate::sys::netlink::{attribute_u32, attribute_u64};

const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_A_DEV_XDP_ZC_MAX_SEGS: u16 = 4;
const NETDEV_A_DEV_XDP_RX_METADATA_FEATURES: u16 = 5;
const NETDEV_A_DEV_XSK_FEATURES: u16 = 6;

/// What an interface's driver says that it can do, from [`Device::features`].
///
/// Generic mode needs none of these. An attach or a bind can still fail for another reason, such as
/// the MTU.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Features {
    /// The driver runs XDP programs itself.
    pub native: bool,
    /// A native program can redirect packets, which is how they reach a socket.
    pub redirect: bool,
    /// The interface can send packets that a program on another one redirects to it.
    pub redirect_target: bool,
    /// A native program can receive packets that span several buffers.
    pub multi_buffer: bool,
    /// Sockets can bind in zero-copy mode.
    pub zero_copy: bool,
    /// The most frames that one packet may span in zero-copy mode. It is 1 without multi-buffer
    /// support there, and 0 without zero-copy.
    pub zero_copy_max_pieces: usize,
    /// A program can read a packet's receive timestamp. `None` if the kernel does not say.
    pub rx_timestamp: Option<bool>,
    /// A program can read a packet's flow hash. `None` if the kernel does not say.
    pub rx_hash: Option<bool>,
    /// A program can read a VLAN tag that the NIC stripped. `None` if the kernel does not say.
    pub rx_vlan: Option<bool>,
    /// The driver reports when a packet was sent, if TX metadata asks.
    pub tx_timestamp: bool,
    /// The NIC finishes a packet's checksum, if TX metadata asks.
    pub tx_checksum: bool,
    /// The NIC holds a packet until the launch time in its TX metadata.
    pub tx_launch_time: bool,
}

impl Features {
    /// The bits are those of `enum netdev_xdp_act`, `netdev_xdp_rx_metadata` and `netdev_xsk_flags`.
    pub(super) fn parse(list: &[u8]) -> Option<Self> {
        let has = |set: u64, bit: u32| set >> bit & 1 == 1;
        let xdp = attribute_u64(list, NETDEV_A_DEV_XDP_FEATURES)?;
        // Kernels had RX metadata before they had the attribute that reports it, so without that
        // attribute it is unknown. The TX features and multi-buffer zero-copy came together with
        // their attributes, so without those they are absent.
        let rx = attribute_u64(list, NETDEV_A_DEV_XDP_RX_METADATA_FEATURES);
        let tx = attribute_u64(list, NETDEV_A_DEV_XSK_FEATURES).unwrap_or(0);
        let pieces = attribute_u32(list, NETDEV_A_DEV_XDP_ZC_MAX_SEGS).unwrap_or(1);
        let zero_copy = has(xdp, 3);
        Some(Self {
            native: has(xdp, 0),
            redirect: has(xdp, 1),
            redirect_target: has(xdp, 2),
            multi_buffer: has(xdp, 5),
            zero_copy,
            zero_copy_max_pieces: if zero_copy { pieces as usize } else { 0 },
            rx_timestamp: rx.map(|rx| has(rx, 0)),
            rx_hash: rx.map(|rx| has(rx, 1)),
            rx_vlan: rx.map(|rx| has(rx, 2)),
            tx_timestamp: has(tx, 0),
            tx_checksum: has(tx, 1),
            tx_launch_time: has(tx, 2),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Features;

    fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
        [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
    }

    #[test]
    fn an_early_kernel_leaves_rx_metadata_unknown() {
        let features = Features::parse(&attribute(3, &0b1011_u64.to_ne_bytes())).unwrap();
        assert!(features.zero_copy);
        assert_eq!(features.zero_copy_max_pieces, 1);
        assert_eq!(features.rx_hash, None);
        assert!(!features.tx_checksum);
        assert_eq!(Features::parse(&[]), None);
    }

    #[test]
    fn each_tx_feature_has_its_own_bit() {
        for bit in 0..3 {
            let list = [
                attribute(3, &0b1011_u64.to_ne_bytes()),
                attribute(4, &8_u32.to_ne_bytes()),
                attribute(6, &(1_u64 << bit).to_ne_bytes()),
            ];
            let found = Features::parse(&list.concat()).unwrap();
            assert_eq!(
                [found.tx_timestamp, found.tx_checksum, found.tx_launch_time],
                [bit == 0, bit == 1, bit == 2]
            );
            assert_eq!(found.zero_copy_max_pieces, 8);
        }
    }
}
