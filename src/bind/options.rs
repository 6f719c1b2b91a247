//! A socket's settings.

use std::sync::Arc;

use crate::device::{Device, Quirk};
use crate::error::{Error, Result};
use crate::queue::BondMember;
use crate::sys::abi::DEFAULT_TX_BUDGET;
use crate::want::Want;

pub(super) const OPERATION: &str = "bind a socket";
pub(super) const MAX_RING: u32 = 1 << 24;
pub(super) const DEFAULT_RING: u32 = 2048;

/// Settings for the sockets of a [`Binding`](crate::Binding) or a [`Port`](crate::Port).
///
/// Ring sizes are powers of two, up to 2^24.
///
/// ```no_run
/// use xskit::{Filter, Port, SocketOptions};
///
/// let options = SocketOptions::new().rx_ring(4096).fill_frames(6000);
/// let port = Port::builder("eth0", Filter::udp_port(7777)).options(options).open()?;
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SocketOptions {
    pub(super) rx_ring: Option<u32>,
    pub(super) tx_ring: u32,
    pub(super) fill_ring: Option<u32>,
    pub(super) comp_ring: Option<u32>,
    pub(super) fill_frames: Option<u32>,
    pub(super) tx_budget: Option<u32>,
    /// `None` until it is set, so that these options do not undo a port's own setting.
    pub(crate) zero_copy: Option<Want>,
    need_wakeup: bool,
    pub(crate) drop_oversize: bool,
    pub(super) checksum_offload: Want,
    pub(super) xmit_batch: Option<u32>,
    /// How many sockets will share the fill and completion rings.
    pub(crate) sharers: u32,
    /// Whether the port was told to attach no native program, which zero-copy mode needs.
    pub(crate) forbids_native: bool,
    /// Whether the RX ring is by default as deep as is of use in the mode that the bind gets.
    pub(crate) has_deepest_rx_ring: bool,
    /// Set by a `Port` that binds the interface in the place of its bond.
    pub(crate) bond_member: Option<Arc<BondMember>>,
}

impl Default for SocketOptions {
    fn default() -> Self {
        Self {
            rx_ring: None,
            tx_ring: DEFAULT_RING,
            fill_ring: None,
            comp_ring: None,
            fill_frames: None,
            tx_budget: None,
            zero_copy: None,
            need_wakeup: true,
            drop_oversize: false,
            checksum_offload: Want::Preferred,
            xmit_batch: None,
            sharers: 1,
            forbids_native: false,
            has_deepest_rx_ring: false,
            bond_member: None,
        }
    }
}

/// Which rings a socket has, besides the fill and completion rings that the kernel always wants.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Directions {
    Rx,
    Tx,
    Both,
}

impl Directions {
    pub(crate) fn receives(self) -> bool {
        self != Self::Tx
    }

    pub(crate) fn sends(self) -> bool {
        self != Self::Rx
    }
}

impl SocketOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Slots in the RX ring. The default is 2048, or less if there are few
    /// [fill frames](Self::fill_frames).
    pub fn rx_ring(mut self, slots: u32) -> Self {
        self.rx_ring = Some(slots);
        self
    }

    /// Slots in the TX ring. The default is 2048. In zero-copy mode a queue's first socket gets at
    /// least as many as the NIC's ring, or twice the completion ring if that is smaller.
    pub fn tx_ring(mut self, slots: u32) -> Self {
        self.tx_ring = slots;
        self
    }

    /// Slots in the fill ring. The default holds the [fill frames](Self::fill_frames) with room
    /// to spare.
    pub fn fill_ring(mut self, slots: u32) -> Self {
        self.fill_ring = Some(slots);
        self
    }

    /// Slots in the completion ring. The default is the size of the TX ring. igc in zero-copy mode
    /// gets at most half as many as its own ring has.
    pub fn comp_ring(mut self, slots: u32) -> Self {
        self.comp_ring = Some(slots);
        self
    }

    /// How many frames the kernel gets for receiving before the bind. A
    /// [`Socket`](crate::Socket) keeps it at that number. While frames are plentiful, it may replace
    /// those of waiting packets early.
    ///
    /// The default is more than the RX ring and the driver's own ring hold together, so that in
    /// zero-copy mode a stalled reader does not cut off the kernel's traffic. On a socket that also
    /// sends it leaves a quarter of the pool, so that receiving cannot starve sending.
    ///
    /// If it must be lower because frames are in use elsewhere or lost, the socket reports a
    /// [fallback](crate::FallbackKind::Frames). A number that is set here is required.
    pub fn fill_frames(mut self, frames: u32) -> Self {
        self.fill_frames = Some(frames);
        self
    }

    /// Requires that one copy-mode system call can send this many packets: from 32 to the size of
    /// the TX ring. By default it is the whole ring on Linux 6.17 and later, and 32 before.
    pub fn tx_budget(mut self, packets: u32) -> Self {
        self.tx_budget = Some(packets);
        self
    }

    /// Whether the NIC reads and writes the UMEM itself. Preferred by default.
    ///
    /// For a port, [`PortBuilder::zero_copy`](crate::PortBuilder::zero_copy) is the same setting.
    pub fn zero_copy(mut self, want: Want) -> Self {
        self.zero_copy = Some(want);
        self
    }

    /// Whether the driver may sleep until it is kicked, which saves its core and most system
    /// calls. On by default, and always on ENA.
    pub fn need_wakeup(mut self, on: bool) -> Self {
        self.need_wakeup = on;
        self
    }

    /// Binds even if the MTU allows packets that do not fit a frame. The kernel drops those, and
    /// some drivers do not count them. Off by default.
    pub fn drop_oversize(mut self, on: bool) -> Self {
        self.drop_oversize = on;
        self
    }

    /// Whether [requested checksums](crate::Packet::request_checksum) are left to the kernel and the
    /// NIC. Otherwise xskit computes them. Preferred by default.
    pub fn checksum_offload(mut self, want: Want) -> Self {
        self.checksum_offload = want;
        self
    }

    /// Requires `XDP_GENERIC_XMIT_BATCH`, which has copy mode hand the driver this many packets at
    /// once: from 1 to the [TX budget](Self::tx_budget).
    ///
    /// This is a proposed patch that no released kernel has, and xskit has never been run on a
    /// patched one. It is asked for only where the kernel's BTF shows the patch.
    pub fn xmit_batch(mut self, packets: u32) -> Self {
        self.xmit_batch = Some(packets);
        self
    }

    pub(crate) fn wants_zero_copy(&self) -> Want {
        self.zero_copy.unwrap_or(Want::Preferred)
    }

    pub(crate) fn needs_wakeup_on(&self, device: &Device) -> bool {
        self.need_wakeup || device.has(Quirk::SleepsWhenStarved)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let rings = [
            ("rx_ring", self.rx_ring),
            ("tx_ring", Some(self.tx_ring)),
            ("fill_ring", self.fill_ring),
            ("comp_ring", self.comp_ring),
        ];
        for (name, size) in rings {
            if let Some(size) = size
                && (!size.is_power_of_two() || size > MAX_RING)
            {
                let remedy = format!("choose a power of two up to {MAX_RING}");
                return Err(Error::invalid(OPERATION, format!("{name} is {size}"), remedy));
            }
        }
        let fill_ring = self.fill_ring.unwrap_or(MAX_RING);
        if let Some(frames) = self.fill_frames
            && !(1..=fill_ring).contains(&frames)
        {
            let remedy = format!("choose from 1 to the size of the fill ring, {fill_ring}");
            return Err(Error::invalid(OPERATION, format!("fill_frames is {frames}"), remedy));
        }
        if let Some(budget) = self.tx_budget
            && !(DEFAULT_TX_BUDGET..=self.tx_ring).contains(&budget)
        {
            let remedy = format!("choose from 32 to the size of the TX ring, {}", self.tx_ring);
            return Err(Error::invalid(OPERATION, format!("tx_budget is {budget}"), remedy));
        }
        let budget = self.tx_budget.unwrap_or(self.tx_ring);
        if let Some(packets) = self.xmit_batch
            && !(1..=budget).contains(&packets)
        {
            let remedy = format!("choose from 1 to the TX budget, {budget}");
            return Err(Error::invalid(OPERATION, format!("xmit_batch is {packets}"), remedy));
        }
        Ok(())
    }
}
