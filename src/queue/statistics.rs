//! The counters of a socket, and how full its rings are.

use std::iter::Sum;

use rustix::net::xdp::XdpStatistics;

/// A socket's counters since it was bound. Those of several sockets can be summed.
///
/// ```no_run
/// use xskit::{Filter, Port, Statistics};
///
/// let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
/// let each = port.sockets().iter().map(|socket| socket.info().statistics());
/// let total: Statistics = each.sum::<xskit::Result<_>>()?;
/// println!("{} dropped", total.rx_dropped + total.rx_ring_full);
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Statistics {
    /// Packets dropped because the fill ring was empty or they did not fit a frame. In zero-copy
    /// mode the NIC drops and counts these itself.
    pub rx_dropped: u64,
    /// Packets dropped because the RX ring was full.
    pub rx_ring_full: u64,
    /// Times that the kernel found the fill ring empty.
    pub rx_fill_empty: u64,
    /// Fill addresses that the kernel rejected.
    pub rx_invalid: u64,
    /// Packets that the device refused during a copy-mode kick: it had no carrier, they were
    /// shorter than a header or over the MTU, or a veth peer was full. The kernel also sends while
    /// a thread waits on the socket, and does not report refusals then.
    pub tx_dropped: u64,
    /// TX descriptors that the kernel rejected.
    pub tx_invalid: u64,
    /// Times that the kernel found the TX ring empty.
    pub tx_ring_empty: u64,
    /// Completions that a zero-copy driver reported for no frame, and that xskit discarded. Before
    /// each was caught, a frame may have been reused while the NIC still read it. Counted on the
    /// first socket of the queue, modulo 2^32.
    pub spurious_completions: u64,
}

impl Statistics {
    pub(super) fn of_kernel(kernel: &XdpStatistics) -> Self {
        Self {
            rx_dropped: kernel.rx_dropped,
            rx_ring_full: kernel.rx_ring_full.unwrap_or(0),
            rx_fill_empty: kernel.rx_fill_ring_empty_descs.unwrap_or(0),
            rx_invalid: kernel.rx_invalid_descs,
            tx_invalid: kernel.tx_invalid_descs,
            tx_ring_empty: kernel.tx_ring_empty_descs.unwrap_or(0),
            ..Self::default()
        }
    }
}

/// The kernel counts `rx_fill_empty` once for a device queue, so each of its sockets repeats it.
impl Sum for Statistics {
    fn sum<I: Iterator<Item = Self>>(each: I) -> Self {
        each.fold(Self::default(), |total, one| Self {
            rx_dropped: total.rx_dropped.saturating_add(one.rx_dropped),
            rx_ring_full: total.rx_ring_full.saturating_add(one.rx_ring_full),
            rx_fill_empty: total.rx_fill_empty.saturating_add(one.rx_fill_empty),
            rx_invalid: total.rx_invalid.saturating_add(one.rx_invalid),
            tx_dropped: total.tx_dropped.saturating_add(one.tx_dropped),
            tx_invalid: total.tx_invalid.saturating_add(one.tx_invalid),
            tx_ring_empty: total.tx_ring_empty.saturating_add(one.tx_ring_empty),
            spurious_completions: total
                .spurious_completions
                .saturating_add(one.spurious_completions),
        })
    }
}

impl<'a> Sum<&'a Self> for Statistics {
    fn sum<I: Iterator<Item = &'a Self>>(each: I) -> Self {
        each.copied().sum()
    }
}

/// How many entries wait in each ring. A ring that the socket lacks counts as empty.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Occupancy {
    /// Free frames that the kernel has yet to take.
    pub fill: usize,
    /// Received packets that have yet to be read.
    pub rx: usize,
    /// Packets that the kernel has yet to take.
    pub tx: usize,
    /// Completions that have yet to be reaped.
    pub comp: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_counter_is_summed_by_itself() {
        let times = |n| Statistics {
            rx_dropped: n,
            rx_ring_full: 2 * n,
            rx_fill_empty: 3 * n,
            rx_invalid: 4 * n,
            tx_dropped: 5 * n,
            tx_invalid: 6 * n,
            tx_ring_empty: 7 * n,
            spurious_completions: 8 * n,
        };
        assert_eq!([times(1), times(10)].iter().sum::<Statistics>(), times(11));
    }
}
