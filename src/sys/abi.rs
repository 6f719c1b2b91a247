//! The parts of `linux/if_xdp.h` that libc lacks, or has in a form that does not serve.
//!
//! No struct has implicit padding: the kernel grows its structs into theirs.

use std::ffi::c_int;

pub(crate) use libc::{XDP_PKT_CONTD, XDP_TX_METADATA};

pub(crate) const XDP_TXMD_TIMESTAMP: u16 = libc::XDP_TXMD_FLAGS_TIMESTAMP as u16;
pub(crate) const XDP_TXMD_CHECKSUM: u16 = libc::XDP_TXMD_FLAGS_CHECKSUM as u16;
pub(crate) const XDP_TXMD_LAUNCH_TIME: u16 = 1 << 2;

pub(crate) const XDP_MAX_TX_SKB_BUDGET: c_int = 9;
/// Only proposed: no released kernel has it.
pub(crate) const XDP_GENERIC_XMIT_BATCH: c_int = 10;

/// Room that the kernel leaves in front of each received packet.
pub(crate) const XDP_PACKET_HEADROOM: u32 = 256;
/// With unaligned chunks, an RX address keeps its offset above this many bits.
pub(crate) const UNALIGNED_OFFSET_SHIFT: u32 = 48;
/// Descriptors that one copy-mode kick sends, unless the budget is raised.
pub(crate) const DEFAULT_TX_BUDGET: u32 = 32;

/// One of a socket's four rings.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RingKind {
    Rx,
    Tx,
    Fill,
    Comp,
}

impl RingKind {
    pub(crate) fn size_option(self) -> c_int {
        match self {
            Self::Rx => libc::XDP_RX_RING,
            Self::Tx => libc::XDP_TX_RING,
            Self::Fill => libc::XDP_UMEM_FILL_RING,
            Self::Comp => libc::XDP_UMEM_COMPLETION_RING,
        }
    }

    /// `XDP_PGOFF_*`, some of which libc cuts to 32 bits on such targets.
    pub(crate) fn file_offset(self) -> i64 {
        match self {
            Self::Rx => 0,
            Self::Tx => 0x8000_0000,
            Self::Fill => 0x1_0000_0000,
            Self::Comp => 0x1_8000_0000,
        }
    }
}

/// A slot of the RX or TX ring: `struct xdp_desc`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Desc {
    pub(crate) addr: u64,
    pub(crate) len: u32,
    pub(crate) options: u32,
}

/// The size of `struct skb_shared_info`, in which a driver lists a packet's pieces.
pub(crate) const FRAGMENT_LIST: u64 = 320;

/// What lies just before a packet that has [`XDP_TX_METADATA`].
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct TxMetadata {
    pub(crate) flags: u64,
    /// The start, the offset and padding. The kernel writes a timestamp over all four.
    pub(crate) checksum: [u16; 4],
    pub(crate) launch_time: u64,
}

/// Where the parts of a ring lie in its mapping.
#[derive(Clone, Copy)]
pub(crate) struct RingOffsets {
    pub(crate) producer: u64,
    pub(crate) consumer: u64,
    pub(crate) slots: u64,
    pub(crate) flags: u64,
}

/// A type that the kernel may overwrite.
///
/// # Safety
///
/// It has no padding, and every bit pattern is a value.
pub(crate) unsafe trait Plain: Copy + Default + Send + Sync + 'static {}

// SAFETY: an integer.
unsafe impl Plain for u32 {}
// SAFETY: an integer.
unsafe impl Plain for u64 {}
// SAFETY: `repr(C)` integers of 8, 4 and 4 bytes.
unsafe impl Plain for Desc {}
// SAFETY: integers.
unsafe impl<const LEN: usize> Plain for [u32; LEN] where Self: Default {}
