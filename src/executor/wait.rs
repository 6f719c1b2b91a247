//! The ways to wait for packets.

/// How a worker waits for packets.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Wait {
    /// Reads the rings in a loop with no system call, while the kernel works on another core. The
    /// highest rate, for two cores a queue. Steer the queue's interrupt away from the worker's core.
    Spin,
    /// Runs the driver's receive loop on the worker's own core, so that one core does it all. Needs
    /// `CAP_NET_ADMIN` and a driver that has it;
    /// [`Handle::is_busy_polling`](super::Handle::is_busy_polling) tells. Otherwise it spins.
    BusyPoll,
    /// Blocks in the kernel. An idle worker costs nothing, and each burst pays for a wake-up.
    Sleep,
    /// Spins for 50 µs after the last packet, and then sleeps.
    Adaptive,
    /// Lets packets wait for up to [a delay](super::Executor::coalesce), so that one wake-up serves
    /// many; see [`Socket::coalesce`](crate::Socket::coalesce). The least CPU for each packet.
    #[default]
    Coalesce,
}
