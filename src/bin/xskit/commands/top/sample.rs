//! What the kernel tells of one AF_XDP socket at one moment.

#[derive(Clone, Copy, Debug, Default)]
pub struct Ring {
    /// 0 if the socket has none.
    pub size: u32,
    /// How many slots were ever produced and consumed, modulo 2^32.
    pub indices: Option<[u32; 2]>,
}

/// The latest descriptors of a ring, which stand for all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lengths {
    pub descriptors: u64,
    pub packets: u64,
    pub bytes: u64,
}

/// The names of [`Sample::drops`], as the tool's other reports have them.
pub const DROPS: [&str; 4] = ["rx_ring_full", "rx_dropped", "rx_invalid", "tx_invalid"];
/// The names of [`Sample::rings`].
pub const RINGS: [&str; 4] = ["rx", "tx", "fill", "comp"];

#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub inode: u64,
    /// Those that have it open.
    pub processes: Vec<u32>,
    pub ifindex: u32,
    pub queue: u32,
    pub is_zero_copy: bool,
    pub drops: [u64; 4],
    /// Times that the kernel found the queue's fill ring empty.
    pub fill_empty: u64,
    pub rings: [Ring; 4],
    /// Of the RX ring and the TX ring.
    pub lengths: [Lengths; 2],
}
