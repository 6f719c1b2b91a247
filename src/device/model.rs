//! An interface that exists only in memory, for the driver profiles and for tests.

use super::features::Features;
use crate::sys::ethtool::{Channels, Rings};

/// Its facts. It is switched on, and is called `memory`.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "testing"), expect(dead_code))]
pub(crate) struct Model {
    /// As ethtool gives it.
    pub(crate) driver: &'static str,
    pub(crate) mtu: u32,
    pub(crate) max_mtu: u32,
    pub(crate) has_carrier: bool,
    pub(crate) channels: Channels,
    pub(crate) rings: Rings,
    /// Whether LRO is on.
    pub(crate) merges: bool,
    pub(crate) features: Features,
}

impl Default for Model {
    fn default() -> Self {
        Self {
            driver: "",
            mtu: 1500,
            max_mtu: 9000,
            has_carrier: true,
            channels: Channels { rx: 1, tx: 1, combined: 1, max: 8 },
            rings: Rings { rx: 512, tx: 512 },
            merges: false,
            features: Features {
                native: true,
                redirect: true,
                redirect_target: true,
                multi_buffer: false,
                zero_copy: true,
                zero_copy_max_pieces: 1,
                rx_timestamp: Some(false),
                rx_hash: Some(false),
                rx_vlan: Some(false),
                tx_timestamp: false,
                tx_checksum: false,
                tx_launch_time: false,
            },
        }
    }
}
