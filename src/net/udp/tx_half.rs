//! Where packets leave on one queue.

use std::ptr;
use std::time::Instant;

use super::counters::{LaneCounts, count};
use super::interface::TX_RING;
use super::wire::Headers;
use crate::error::Result;
use crate::socket::{SendOnly, Socket};
use crate::umem::Batch;

#[derive(Debug)]
pub(super) struct TxHalf {
    /// Packets that count as sent, and are not yet in the TX ring. Only as many come here as that has
    /// room for, so a flush leaves some only if sockets share the ring.
    pub(super) outbox: Batch,
    socket: Socket<SendOnly>,
    /// The index that routes name, which for a bond's member is that of the bond.
    pub(super) interface: u32,
}

impl TxHalf {
    pub(super) fn new(socket: Socket<SendOnly>, interface: u32) -> Self {
        Self { outbox: socket.batch(TX_RING as usize), socket, interface }
    }

    /// False on a member that the bond does not use. It sends there too, but copies each packet.
    #[inline]
    pub(super) fn is_active(&self) -> bool {
        self.socket.info.device_queue().idle_member().is_none()
    }

    #[cfg(feature = "quinn-0_11")]
    pub(super) fn is_zero_copy(&self) -> bool {
        self.socket.info.is_zero_copy()
    }

    /// Whether it can send the frames of `batch` as they are.
    #[inline]
    pub(super) fn shares_umem_with(&self, batch: &Batch) -> bool {
        ptr::eq(&*self.socket.info.region, &**batch.region())
    }

    /// How many more packets it takes.
    #[inline]
    pub(super) fn room(&self) -> usize {
        self.socket.info.tx_room().min(TX_RING as usize).saturating_sub(self.outbox.len())
    }

    /// Adds a packet, for which there is room. False if no frame is free, or it does not fit one.
    #[inline]
    pub(super) fn copy(&mut self, headers: &Headers, payload: &[u8]) -> Result<bool> {
        let last = self.outbox.len();
        let len = headers.len() + payload.len();
        if len <= self.socket.info.region.layout.max_packet_len() {
            self.socket.try_alloc_unzeroed(&mut self.outbox, 1, len)?;
        }
        let Some(mut packet) = self.outbox.get_mut(last) else { return Ok(false) };
        packet[headers.len()..].copy_from_slice(payload);
        headers.write(&mut packet);
        Ok(true)
    }

    /// Sends the outbox, and says whether packets are left that need another call.
    #[inline]
    pub(super) fn flush(&mut self) -> Result<bool> {
        Ok(self.socket.send_some(&mut self.outbox)?.needs_kick || !self.outbox.is_empty())
    }

    /// Gives the driver until `deadline`, and counts what is lost.
    pub(super) fn close(mut self, deadline: Instant, counters: &LaneCounts) {
        let left = deadline.saturating_duration_since(Instant::now());
        let _ = self.flush().and_then(|_| self.socket.flush_timeout(left));
        count(&counters.send_failed, self.outbox.len() + self.socket.info.occupancy().tx);
    }
}
