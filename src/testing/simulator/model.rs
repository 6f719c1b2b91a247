//! An interface that exists only in memory, for the driver profiles and for unit tests.

use std::sync::Arc;

use crate::device::{Device, Facts, Features, LiveFacts, ProgramMode, Stacking};
use crate::error::Result;
use crate::sys::ethtool::{Channels, Rings};

/// The facts in which one made-up interface differs from the next. Each is switched on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Model {
    pub(crate) name: &'static str,
    /// As ethtool gives it.
    pub(crate) driver: &'static str,
    pub(crate) mtu: u32,
    pub(crate) max_mtu: u32,
    pub(crate) has_carrier: bool,
    pub(crate) channels: Channels,
    pub(crate) rings: Rings,
    /// Whether LRO is on.
    pub(crate) merges: bool,
    pub(crate) is_used_by_host: bool,
    pub(crate) features: Features,
    /// Where the attached XDP program runs, if there is one.
    pub(crate) program: Option<ProgramMode>,
}

impl Default for Model {
    /// A NIC with one queue, native and zero-copy mode, and no quirk.
    fn default() -> Self {
        Self {
            name: "memory",
            driver: "",
            mtu: 1500,
            max_mtu: 9000,
            has_carrier: true,
            channels: Channels { rx: 1, tx: 1, combined: 1, max: 8 },
            rings: Rings { rx: 512, tx: 512 },
            merges: false,
            is_used_by_host: false,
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
            program: None,
        }
    }
}

impl Model {
    pub(crate) fn device(self) -> Device {
        let carrier = if self.has_carrier { libc::IFF_LOWER_UP } else { 0 };
        let facts = Facts {
            name: self.name.to_owned(),
            index: 0,
            namespace: None,
            flags: (libc::IFF_UP | carrier) as u32,
            mtu: self.mtu,
            max_mtu: self.max_mtu,
            mac: Some([2, 0, 0, 0, 0, 1]),
            is_ethernet: true,
            driver: Some(self.driver.to_owned()),
            channels: self.channels,
            rings: Some(self.rings),
            stacking: Stacking::default(),
            promiscuity: 0,
            program: self.program.map(|mode| (1, mode)),
            // A model is the same on any machine.
            page_size: 4096,
        };
        Device::from_facts(facts, Arc::new(self))
    }
}

impl LiveFacts for Model {
    fn features(&self, _: &Device) -> Result<Option<Features>> {
        Ok(Some(self.features))
    }

    fn merging_offloads(&self, _: &Device) -> Vec<&'static str> {
        if self.merges { vec!["lro"] } else { Vec::new() }
    }

    fn has_bounce_buffers(&self) -> bool {
        false
    }

    fn is_used_by_host(&self, _: &Device) -> bool {
        self.is_used_by_host
    }
}
