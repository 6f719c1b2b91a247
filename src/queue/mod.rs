//! The data path: a device queue, the sockets on it, and our end of each of their rings.
//!
//! Frames change owner here: what is published in the fill or TX ring is the kernel's, and what is
//! taken from the RX or completion ring is ours again. Making all of this is the job of `bind`.

// Start with the four queues, in the order that a frame meets them: `fill.rs`, `rx.rs`, `tx.rs` and
// `comp.rs`. Then:
//
// - `info.rs`: what the queues of one socket share. Its `flags.rs` switch on any work beyond moving
//   descriptors, such as that of `counters.rs`.
// - `device_queue.rs`: what the sockets on one queue of a device share.
// - `kick.rs`: the system calls that have the kernel work on a ring.
// - `miscount.rs`: the guard against a driver that reports too many completions.
// - `kernel_send.rs`: sending where the TX ring would lose the packets.
// - `xskmap.rs`: keeping packets from a socket that closes.

#![allow(unsafe_code)]

mod comp;
mod counters;
mod device_queue;
mod fill;
mod flags;
mod info;
mod kernel_send;
mod kick;
mod miscount;
mod rx;
mod tx;
mod xskmap;

use std::sync::Arc;

pub use comp::CompQueue;
#[cfg(feature = "udp")]
pub(crate) use counters::SocketCounters;
pub(crate) use device_queue::{Account, DeviceQueue, Location, Receiving, Sending};
pub use fill::FillQueue;
pub(crate) use fill::fill_from_pool;
pub(crate) use flags::SocketFlag;
pub use info::{Occupancy, SocketInfo};
pub(crate) use kernel_send::BondMember;
pub use kick::Kick;
pub(crate) use miscount::UNWRITTEN;
pub use rx::RxQueue;
pub use tx::TxQueue;
pub(crate) use xskmap::MapEntry;
#[cfg(feature = "udp")]
pub(crate) use xskmap::await_packets_in_progress;

use crate::ring::{Consumer, Producer};
use crate::umem::{Framing, SingleBuffer};

/// The queues of a socket that receives and sends, in the order that
/// [`Binding::rx_tx`](crate::Binding::rx_tx) gives them.
pub type Queues<F = SingleBuffer> = (FillQueue<F>, CompQueue<F>, RxQueue<F>, TxQueue<F>);

/// The queues of a new socket, as far as it has their rings. One that joined a device queue has no
/// fill or completion queue.
pub(crate) struct SocketQueues<F: Framing> {
    pub(crate) info: Arc<SocketInfo>,
    pub(crate) fill: Option<FillQueue<F>>,
    pub(crate) comp: Option<CompQueue<F>>,
    pub(crate) rx: Option<RxQueue<F>>,
    pub(crate) tx: Option<TxQueue<F>>,
}

impl<F: Framing> SocketQueues<F> {
    /// Makes our end of each ring.
    ///
    /// # Safety
    ///
    /// No other `SocketInfo` was made for the same socket.
    pub(crate) unsafe fn new(info: SocketInfo) -> Self {
        let info = Arc::new(info);
        let device_queue = info.device_queue();
        let mut queues =
            Self { info: Arc::clone(&info), fill: None, comp: None, rx: None, tx: None };
        if info.is_first() {
            // SAFETY: the first socket made this ring, and by the contract gets its queues only once.
            let fill = unsafe { Producer::new(device_queue.fill().clone()) };
            queues.fill = Some(FillQueue::new(fill, Arc::clone(&info)));
            // SAFETY: as for the fill ring.
            let comp = unsafe { Consumer::new(device_queue.comp().clone()) };
            queues.comp = Some(CompQueue::new(comp, Arc::clone(&info)));
        }
        if let Some(ring) = &info.socket.rx {
            // SAFETY: the ring is the socket's own, and by the contract has no consumer yet.
            let rx = unsafe { Consumer::new(ring.clone()) };
            queues.rx = Some(RxQueue::new(rx, Arc::clone(&info)));
        }
        if let Some(ring) = &info.socket.tx {
            let own_tx = match device_queue.shared_tx {
                Some(_) => None,
                // SAFETY: the ring is not shared, and by the contract has no producer yet.
                None => Some(unsafe { Producer::new(ring.clone()) }),
            };
            queues.tx = Some(TxQueue::new(own_tx, Arc::clone(&info)));
        }
        queues
    }

    /// All four, of a first socket that receives and sends.
    pub(crate) fn into_all(self) -> Queues<F> {
        let Self { fill: Some(fill), comp: Some(comp), rx: Some(rx), tx: Some(tx), .. } = self
        else {
            panic!("the socket was not bound first, to receive and send");
        };
        (fill, comp, rx, tx)
    }
}
