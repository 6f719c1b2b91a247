//! A socket's settings, and the sizes that follow from them.

use crate::error::{Error, ErrorKind, Result};
use crate::sys::abi::DEFAULT_TX_BUDGET;
use crate::umem::Census;
use crate::want::Want;

pub(super) const OPERATION: &str = "bind a socket";
const MAX_RING: u32 = 1 << 24;
const DEFAULT_RING: u32 = 2048;
/// Frames beyond the RX ring and the driver's ring, for drivers that refill in bursts.
const FILL_MARGIN: u32 = 128;

/// Settings for the sockets of a [`Binding`](crate::Binding) or a [`Port`](crate::Port).
///
/// Ring sizes are powers of two, up to 2^24.
#[derive(Clone, Debug)]
#[must_use]
pub struct SocketOptions {
    rx_ring: Option<u32>,
    tx_ring: u32,
    fill_ring: Option<u32>,
    comp_ring: Option<u32>,
    fill_frames: Option<u32>,
    pub(super) tx_budget: Option<u32>,
    pub(crate) zero_copy: Want,
    pub(super) need_wakeup: bool,
    pub(super) drop_oversize: bool,
    pub(super) checksum_offload: Want,
    pub(super) xmit_batch: Option<u32>,
    /// How many sockets will share the fill and completion rings.
    pub(crate) sharers: u32,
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
            zero_copy: Want::Preferred,
            need_wakeup: true,
            drop_oversize: false,
            checksum_offload: Want::Preferred,
            xmit_batch: None,
            sharers: 1,
        }
    }
}

/// Which rings a socket has, besides the fill and completion rings that the kernel always wants.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Directions {
    Rx,
    Tx,
    Both,
}

impl Directions {
    pub(super) fn receives(self) -> bool {
        self != Self::Tx
    }

    pub(super) fn sends(self) -> bool {
        self != Self::Rx
    }
}

/// The settings with every default worked out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub(super) rx: Option<u32>,
    pub(super) tx: Option<u32>,
    pub(super) fill: u32,
    pub(super) comp: u32,
    pub(super) fill_frames: u32,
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

    /// Slots in the TX ring. The default is 2048.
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

    /// Slots in the completion ring. The default is the size of the TX ring.
    pub fn comp_ring(mut self, slots: u32) -> Self {
        self.comp_ring = Some(slots);
        self
    }

    /// How many frames the kernel gets for receiving before the bind. A
    /// [`Socket`](crate::Socket) keeps it at that number.
    ///
    /// The default is more than the RX ring and the driver's own ring hold together, so that in
    /// zero-copy mode a stalled reader does not cut off the kernel's traffic. On a socket that also
    /// sends it leaves a quarter of the pool, so that receiving cannot starve sending.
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
    pub fn zero_copy(mut self, want: Want) -> Self {
        self.zero_copy = want;
        self
    }

    /// Whether the driver may sleep until it is kicked, which saves its core and most system
    /// calls. On by default.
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

    pub(crate) fn validate(&self) -> Result<()> {
        let rings = [
            ("rx_ring", self.rx_ring),
            ("tx_ring", Some(self.tx_ring)),
            ("fill_ring", self.fill_ring),
            ("comp_ring", self.comp_ring),
        ];
        for (name, size) in rings {
            if let Some(size) = size.filter(|&size| !size.is_power_of_two() || size > MAX_RING) {
                let remedy = format!("choose a power of two up to {MAX_RING}");
                return Err(Error::invalid(OPERATION, format!("{name} is {size}"), remedy));
            }
        }
        let fill_ring = self.fill_ring.unwrap_or(MAX_RING);
        if let Some(frames) = self.fill_frames.filter(|frames| !(1..=fill_ring).contains(frames)) {
            let remedy = format!("choose from 1 to the size of the fill ring, {fill_ring}");
            return Err(Error::invalid(OPERATION, format!("fill_frames is {frames}"), remedy));
        }
        let budgets = DEFAULT_TX_BUDGET..=self.tx_ring;
        if let Some(budget) = self.tx_budget.filter(|budget| !budgets.contains(budget)) {
            let remedy = format!("choose from 32 to the size of the TX ring, {}", self.tx_ring);
            return Err(Error::invalid(OPERATION, format!("tx_budget is {budget}"), remedy));
        }
        let budget = self.tx_budget.unwrap_or(self.tx_ring);
        if let Some(packets) = self.xmit_batch.filter(|packets| !(1..=budget).contains(packets)) {
            let remedy = format!("choose from 1 to the TX budget, {budget}");
            return Err(Error::invalid(OPERATION, format!("xmit_batch is {packets}"), remedy));
        }
        Ok(())
    }

    /// A socket that joins a queue has no fill or completion ring of its own.
    pub(super) fn sizes_to_join(&self, to: Directions, owner_rx: Option<u32>) -> Sizes {
        let rx = to.receives().then(|| self.rx_ring.or(owner_rx).unwrap_or(DEFAULT_RING));
        Sizes { rx, tx: to.sends().then_some(self.tx_ring), fill: 0, comp: 0, fill_frames: 0 }
    }

    /// `driver_ring` is how many frames the driver will keep, which is none in copy mode.
    pub(super) fn sizes(&self, to: Directions, frames: Census, driver_ring: u32) -> Result<Sizes> {
        let free = frames.pool as u32;
        let rx_rings = self.rx_ring.map(|slots| slots.saturating_mul(self.sharers).min(MAX_RING));
        let rx_wanted = if to.receives() { rx_rings.unwrap_or(DEFAULT_RING) } else { 0 };
        // A zero-copy socket takes over the queue's buffers even if it only sends.
        let fill_frames = if rx_wanted + driver_ring == 0 {
            0
        } else {
            let affordable = if to.sends() { free - free / 4 } else { free };
            let most = self.fill_ring.unwrap_or(MAX_RING).min(affordable).max(1);
            self.fill_frames.unwrap_or((rx_wanted + driver_ring + FILL_MARGIN).min(most))
        };
        if free < fill_frames || (free == 0 && frames.user + frames.kernel == 0) {
            return Err(too_few_frames(frames, fill_frames.max(1)));
        }
        let beyond_driver = fill_frames.saturating_sub(driver_ring).max(fill_frames / 8);
        let rx_default =
            DEFAULT_RING.min(1 << (beyond_driver.saturating_sub(1) / self.sharers).max(1).ilog2());
        Ok(Sizes {
            rx: to.receives().then(|| self.rx_ring.unwrap_or(rx_default)),
            tx: to.sends().then_some(self.tx_ring),
            // The kernel frees fill slots late, so a ring of just `fill_frames` would look full.
            fill: self
                .fill_ring
                .unwrap_or((fill_frames + FILL_MARGIN).next_power_of_two().min(MAX_RING)),
            comp: self.comp_ring.unwrap_or(if to.sends() {
                self.tx_ring.saturating_mul(self.sharers.next_power_of_two()).min(MAX_RING)
            } else {
                1
            }),
            fill_frames,
        })
    }
}

pub(super) fn too_few_frames(frames: Census, needed: u32) -> Error {
    let Census { pool, user, kernel, lost } = frames;
    let reason = format!(
        "it needs {needed} free frames, and the Umem has {pool}: {user} are with the program, \
         {kernel} with open sockets, and {lost} stayed with the kernel when sockets closed"
    );
    let remedy = if lost > 0 {
        "make a new Umem"
    } else {
        "give the Umem more frames, or lower `SocketOptions::fill_frames`"
    };
    Error::new(ErrorKind::OutOfFrames, OPERATION, reason, remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_reader_leaves_the_driver_its_ring() {
        for (pool, driver_ring) in
            [(8192, 256), (8192, 511), (8192, 4096), (1536, 512), (1024, 256)]
        {
            let frames = Census { pool, user: 0, kernel: 0, lost: 0 };
            let sizes = SocketOptions::new().sizes(Directions::Both, frames, driver_ring).unwrap();
            assert!(sizes.fill_frames > sizes.rx.unwrap() + driver_ring, "{sizes:?}");
            assert!(sizes.fill_frames as usize <= pool - pool / 4, "{sizes:?}");
            assert!(sizes.fill > sizes.fill_frames, "{sizes:?}");
        }
    }
}
