//! What is known of each driver, and cannot be asked of it.

/// By their source. Many others restart their queues for each program: bnxt_en, mana and qede do, and
/// igc in Linux 6.12.
const SWAP_IN_PLACE: [&str; 20] = [
    "ena",
    "i40e",
    "ice",
    "idpf",
    "igb",
    "ionic",
    "ixgbe",
    "ixgbevf",
    "mlx4_en",
    "mlx5_core",
    "mvneta",
    "mvpp2",
    "nfp",
    "sfc",
    "st_gmac",
    "st_xgmac",
    "tun",
    "veth",
    "virtio_net",
    "vmxnet3",
];

/// How a driver departs from the usual. The default is that it does not.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Quirks {
    /// The largest MTU at which it runs a single-buffer program, with 4096-byte pages.
    pub(crate) native_mtu_limit: Option<u32>,
    /// What to do when it refuses a native program.
    pub(crate) native_remedy: Option<&'static str>,
    /// One XDP program replaces another with no packet lost.
    pub(crate) swaps_in_place: bool,
    /// It sets half of its queues aside for XDP.
    pub(crate) halves_queues: bool,
    /// In zero-copy mode it rounds a frame's room down to a multiple of this, and cuts longer
    /// packets in two without marking them.
    pub(crate) rx_room_step: Option<usize>,
    /// In zero-copy mode it loses a packet below Ethernet's minimum length.
    pub(crate) needs_padding: bool,
    /// In copy mode its skbs point into the UMEM, with a fragment for each page that a piece
    /// touches. Some kernels ignore TX requests on that path.
    pub(crate) sends_from_umem: bool,
    /// It is one end of a software pair: there is no link to negotiate, and packets arrive as the
    /// other end's offloads left them.
    pub(crate) is_pair: bool,
}

impl Quirks {
    pub(super) fn of(driver: &str) -> Self {
        let usual = Self { swaps_in_place: SWAP_IN_PLACE.contains(&driver), ..Self::default() };
        let mtu = |limit| Self { native_mtu_limit: Some(limit), ..usual };
        match driver {
            "ena" => Self { halves_queues: true, ..mtu(3498) },
            "gve" => Self { halves_queues: true, ..mtu(2032) },
            "i40e" | "ice" => mtu(3046),
            "igb" => Self { rx_room_step: Some(1024), needs_padding: true, ..usual },
            "ixgbe" => mtu(3050),
            "mlx5_core" => mtu(3498),
            "veth" => Self {
                native_remedy: Some("give it at least as many RX queues as its peer has TX queues"),
                is_pair: true,
                ..mtu(3506)
            },
            "virtio_net" => Self {
                native_remedy: Some(
                    "switch off the host's GRO and checksum offloads for this NIC, and give it \
                     more queues",
                ),
                sends_from_umem: true,
                ..mtu(3506)
            },
            _ => usual,
        }
    }
}
