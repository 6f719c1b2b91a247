//! The queue of packets to send.

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::{Kick, SocketInfo};
use crate::error::Result;
use crate::ring::Producer;
use crate::sys::abi::Desc;
use crate::umem::{Batch, Framing, SingleBuffer};

/// Without the FCS.
const MIN_ETHERNET_LEN: usize = 60;

/// Hands packets to the kernel for sending. Their frames come back through the
/// [`CompQueue`](super::CompQueue).
///
/// NICs pad a short packet to Ethernet's minimum. igb in zero-copy mode does not, and completes it
/// unsent, so there this queue adds the zeros.
#[derive(Debug)]
pub struct TxQueue<F: Framing = SingleBuffer> {
    ring: Producer<Desc>,
    pub(crate) info: Arc<SocketInfo>,
    framing: PhantomData<F>,
}

impl<F: Framing> TxQueue<F> {
    pub(super) fn new(ring: Producer<Desc>, info: Arc<SocketInfo>) -> Self {
        Self { ring, info, framing: PhantomData }
    }

    /// Moves packets from the front of `batch` into the ring, and says how many. If the ring fills
    /// up, the rest stay in the batch. They leave after a [`kick`](Self::kick).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ForeignUmem`](crate::ErrorKind::ForeignUmem). The batch is unchanged.
    #[inline]
    pub fn send(&mut self, batch: &mut Batch<F>) -> Result<usize> {
        self.send_up_to(batch, usize::MAX)
    }

    #[inline]
    pub(crate) fn send_up_to(&mut self, batch: &mut Batch<F>, max: usize) -> Result<usize> {
        self.info.region.check_same(batch.region())?;
        if self.info.needs_padding {
            batch.pad_to(MIN_ETHERNET_LEN);
        }
        // A batch holds valid descriptors only, so there is nothing to check for each packet.
        let descs = batch.descs();
        let count = self.ring.produce(descs.len().min(max), |done, slots| {
            slots.copy_from_slice(&descs[done..][..slots.len()]);
        });
        batch.disown_front(count);
        Ok(count)
    }

    /// Has the kernel send what is in the ring. It never blocks.
    ///
    /// In copy mode the packets are sent inside this call, which repeats the system call for as
    /// long as that makes progress. In zero-copy mode it makes one only if the driver is asleep.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::DeviceGone`](crate::ErrorKind::DeviceGone), or
    /// [`ErrorKind::Unsupported`](crate::ErrorKind::Unsupported) from a zero-copy driver that
    /// needs a program attached.
    #[inline]
    pub fn kick(&mut self) -> Result<Kick> {
        self.info.kick_tx()
    }

    /// Facts and counters of the socket.
    pub fn info(&self) -> &SocketInfo {
        &self.info
    }
}

impl<F: Framing> AsFd for TxQueue<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.info.as_fd()
    }
}
