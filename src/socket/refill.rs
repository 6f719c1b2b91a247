//! Keeping the kernel supplied with frames to receive into.

use std::sync::Arc;

use super::shareable::Shareable;
use crate::error::Result;
use crate::queue::{CompQueue, DeviceQueue, FillQueue, RxQueue};
use crate::umem::Framing;

/// One socket's use of its device queue's fill ring.
#[derive(Debug)]
pub(super) struct Refill<F: Framing> {
    pub(super) fill: Shareable<FillQueue<F>>,
    /// Frames that have left the fill ring and that this socket is to replace: mostly one for each packet
    /// received since the last top-up. It takes no more from the pool, which leaves the rest for sending.
    pub(super) to_replace: usize,
    /// How many it has given in advance. The fill ring is short of `to_replace - advance` frames.
    pub(super) advance: usize,
    /// When many frames complete together, an advance lets one top-up serve several batches.
    max_advance: usize,
    device_queue: Arc<DeviceQueue>,
}

impl<F: Framing> Refill<F> {
    pub(super) fn new(fill: FillQueue<F>) -> Self {
        let device_queue = Arc::clone(fill.info.device_queue());
        // This counts the frames of any sockets that have closed, too.
        device_queue.take_fill_shortfall();
        let to_replace =
            device_queue.receiving.fill_frames.saturating_sub(device_queue.rx_frames());
        let max_advance = device_queue.receiving.fill_frames / 8;
        Self { fill: Shareable::Own(fill), to_replace, advance: 0, max_advance, device_queue }
    }

    /// Whether the kernel has fewer frames than it should.
    #[inline]
    pub(super) fn is_short(&self) -> bool {
        self.to_replace > self.advance
    }

    /// Gives the kernel the frames that it [is short of](Self::is_short): first completed ones, which
    /// skip the pool, and then free ones from the pool.
    #[inline(always)]
    pub(super) fn top_up(
        &mut self,
        completions: &mut Shareable<CompQueue<F>>,
        rx: &RxQueue<F>,
    ) -> Result<()> {
        if !self.is_short() {
            return Ok(());
        }
        let wanted = self.to_replace - self.advance;
        // An advance is given only for packets that already wait, and only while the pool has plenty,
        // since a sender may need the spare frames.
        let spare = self.device_queue.region().free_frames() / 4;
        let most = wanted + self.max_advance.min(rx.seen_waiting()).min(spare);
        let given = self.fill.count_if_unlocked(
            #[inline(always)]
            move |fill| {
                let reaping = &mut *fill;
                let passed = completions.count_if_unlocked(
                    #[inline(always)]
                    move |comp| comp.reap_into_up_to(reaping, most),
                )?;
                Ok(if passed < wanted { passed + fill.refill(wanted - passed)? } else { passed })
            },
        )?;
        self.to_replace = wanted.saturating_sub(given);
        self.advance = given.saturating_sub(wanted);
        Ok(())
    }

    /// A use of the same fill ring, for a socket that joins the device queue.
    pub(super) fn share(&mut self) -> Self {
        let device_queue = Arc::clone(&self.device_queue);
        // The advances of many sockets would add up.
        self.max_advance = 0;
        let fill = self.fill.share();
        let mut shared = Self { fill, to_replace: 0, advance: 0, max_advance: 0, device_queue };
        shared.make_up_for_closed_sockets();
        shared
    }

    /// Refills now, since the sockets that remain may be asleep, or have no reader. What the pool
    /// cannot give is left to whichever of them receives next.
    fn make_up_for_closed_sockets(&mut self) {
        let wanted = self.device_queue.take_fill_shortfall();
        let given = self.fill.with_if_shared(|fill| {
            let given = fill.refill(wanted).unwrap_or(0);
            // A driver that ran out of frames sleeps until it is told. This fails only if the device is gone.
            let _ = fill.info.kick_fill();
            given
        });
        self.device_queue.add_fill_shortfall(wanted - given.unwrap_or(0));
    }
}

impl<F: Framing> Drop for Refill<F> {
    fn drop(&mut self) {
        // In a forked child, a thread that is gone may hold the lock.
        if !self.device_queue.region().is_inherited() {
            self.device_queue.add_fill_shortfall(self.to_replace.saturating_sub(self.advance));
            self.make_up_for_closed_sockets();
        }
    }
}
