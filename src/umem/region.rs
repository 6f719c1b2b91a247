//! What every handle on one UMEM shares: the memory, the pool, and the account of the kernel's frames.

use std::cell::UnsafeCell;
use std::os::fd::BorrowedFd;
use std::panic::RefUnwindSafe;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use super::account::{AccountId, Accounts, LockedAccounts};
use super::census::Census;
use super::layout::Layout;
use super::memory::{Memory, Pages};
use super::metadata::format::Format;
use super::metadata::tables::{Request, Table};
use super::pool::Pool;
use crate::error::{ErrorKind, Fixed, Result};
use crate::sys::abi::Desc;
use crate::sys::mapping::HUGE_PAGE;
use crate::sys::{process, xsk};

const FOREIGN: Fixed = Fixed {
    kind: ErrorKind::ForeignUmem,
    operation: "hand over frames",
    reason: "they belong to a different Umem",
    remedy: "take the batch from the receiving side's own Umem, or copy the bytes with `Batch::push`",
};

const FORKED: Fixed = Fixed {
    kind: ErrorKind::Forked,
    operation: "use a Umem",
    reason: "it was made before this process forked, and stays with the parent",
    remedy: "drop what was inherited and open it again, or fork first",
};

/// A descriptor that belongs to whoever owns the frame of the same index.
#[derive(Default)]
pub(super) struct NextPiece(pub(super) UnsafeCell<Desc>);

// SAFETY: it is reached only through its frame's owner, and handing a frame over orders the accesses.
unsafe impl Sync for NextPiece {}
impl RefUnwindSafe for NextPiece {}

pub(crate) struct Region {
    pub(crate) layout: Layout,
    pub(super) pool: Pool,
    /// The frames in use. The layout may have more, which straddle huge pages.
    pub(super) frames: usize,
    /// Empty without TX metadata.
    pub(super) requests: Box<[Request]>,
    pub(super) received: Option<Table>,
    /// Links the pieces of a `Frame`, which so needs no memory of its own. Empty for single buffers.
    pub(super) next_pieces: Box<[NextPiece]>,
    pub(super) memory: Memory,
    queues: Mutex<Accounts>,
}

impl Region {
    pub(super) fn new(layout: Layout, memory: Memory, rx_format: Option<Format>) -> Self {
        // Each batch can hold one chain of free frames in reserve. Chains are short in a small pool, so
        // that a few batches cannot empty it that way.
        let pool = Pool::new(layout.frames, (layout.frames / 64).clamp(1, 64));
        if memory.pages == Pages::ExplicitHuge {
            let mut chain = Default::default();
            let all: Vec<_> = std::iter::from_fn(|| {
                pool.replenish(&mut chain);
                pool.unlink(&mut chain)
            })
            .collect();
            pool.put(all.into_iter().filter(|&index| !layout.straddles(index, HUGE_PAGE)));
        }
        let requests = (0..if layout.has_tx_metadata() { layout.frames } else { 0 })
            .map(|_| Request::default());
        Self {
            layout,
            frames: pool.free(),
            pool,
            requests: requests.collect(),
            received: rx_format.map(|format| Table::new(format, layout.frames)),
            next_pieces: (0..if layout.multi_buffer { layout.frames } else { 0 })
                .map(|_| NextPiece::default())
                .collect(),
            memory,
            queues: Mutex::default(),
        }
    }

    /// Whether any frame lies in two pages of the usual size.
    pub(crate) fn has_frames_across_pages(&self) -> bool {
        let page = process::page_size() as usize;
        (0..self.layout.frames).any(|index| self.layout.straddles(index, page))
    }

    /// Whether each frame is in one piece in physical memory all the same. Transparent huge pages do
    /// not count, since they can be split until they are pinned.
    pub(crate) fn has_explicit_huge_pages(&self) -> bool {
        self.memory.pages == Pages::ExplicitHuge
    }

    #[inline]
    pub(crate) fn base(&self) -> NonNull<u8> {
        self.memory.mapping.base()
    }

    /// Pins the memory and makes it the UMEM of `socket`. It says whether the kernel will read TX
    /// metadata, which an older one refuses.
    pub(crate) fn register(&self, socket: BorrowedFd<'_>) -> nix::Result<bool> {
        let alignment =
            if self.layout.is_aligned() { 0 } else { libc::XDP_UMEM_UNALIGNED_CHUNK_FLAG };
        let register = |tx_metadata_len| {
            let umem = libc::xdp_umem_reg {
                addr: self.base().as_ptr().expose_provenance() as u64,
                // Not the rest of a last huge page, which would count against the memlock limit.
                len: self.layout.bytes().next_multiple_of(process::page_size().into()),
                chunk_size: self.layout.frame_size,
                headroom: self.layout.headroom,
                flags: alignment
                    | if tx_metadata_len > 0 { libc::XDP_UMEM_TX_METADATA_LEN } else { 0 },
                tx_metadata_len,
            };
            // SAFETY: the range is a `Mapping`, which is unmapped when its last user is gone.
            unsafe { xsk::register_umem(socket, &umem) }.map(|()| tx_metadata_len > 0)
        };
        match register(self.layout.reserved) {
            Err(nix::Error::EINVAL) if self.layout.has_tx_metadata() => register(0),
            result => result,
        }
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.memory.mapping.is_inherited()
    }

    /// Does the slowest part of registering it now, where the kernel can.
    pub(crate) fn prefault(&self) {
        let _ = self.memory.mapping.prefault();
    }

    /// Refuses use in a forked child, where the memory and the rings are out of reach.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.is_inherited() { Err(FORKED.error()) } else { Ok(()) }
    }

    /// The check that comes before frames of `other` may pass to an owner on `self`.
    #[inline]
    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        if !std::ptr::eq(self, other) {
            return Err(FOREIGN.error());
        }
        self.check_process()
    }

    /// The packet of `len` bytes that starts at the usual place in the frame at `base`.
    #[inline]
    pub(super) fn packet_at(&self, base: u64, len: u32) -> Desc {
        Desc { addr: base + u64::from(self.layout.packet_offset()), len, options: 0 }
    }

    /// Puts the frames that hold `addrs` in the pool.
    ///
    /// # Safety
    ///
    /// The caller owns these frames, each once, and gives them up.
    #[inline]
    pub(crate) unsafe fn return_to_pool(&self, addrs: impl Iterator<Item = u64>) {
        // In a forked child the frames are of no use, and a thread that is gone may have left the pool's
        // queue half updated, so that pushing would spin for ever.
        if !self.is_inherited() {
            self.pool.put(addrs.map(|addr| self.layout.index_of(addr)));
        }
    }

    #[inline]
    pub(crate) fn free_frames(&self) -> usize {
        self.pool.free()
    }

    /// Takes up to `wanted` frames from the pool and says how many. `give` is told how many come
    /// next, and owns the bases that it draws from the iterator.
    #[inline]
    pub(crate) fn acquire(
        &self,
        wanted: usize,
        mut give: impl FnMut(usize, &mut Bases<'_>),
    ) -> usize {
        let mut bases = Bases { region: self, chain: Default::default() };
        let mut taken = 0;
        while taken < wanted {
            let count = self.pool.replenish(&mut bases.chain).min(wanted - taken);
            if count == 0 {
                break;
            }
            give(count, &mut bases);
            taken += count;
        }
        self.pool.put_chain(&mut bases.chain);
        taken
    }

    /// Locks the account of the frames that the kernel holds. Not for a forked child, where a thread
    /// that is gone may hold the lock.
    pub(crate) fn accounts(&self) -> LockedAccounts<'_> {
        let queues = self.queues.lock().unwrap_or_else(PoisonError::into_inner);
        LockedAccounts { queues, pool: &self.pool, layout: &self.layout, frames: self.frames }
    }

    pub(crate) fn census(&self) -> Census {
        if self.is_inherited() {
            return Census { pool: 0, user: 0, kernel: 0, lost: self.frames };
        }
        let awaited = self.accounts().awaited();
        let released = awaited.into_iter().filter(|(_, teardown)| teardown.is_done());
        let released: Vec<_> = released.map(|(id, _)| id).collect();
        self.accounts().census(&released)
    }

    /// Drops an account in a forked child, where its descriptors would keep the parent's queue bound.
    pub(crate) fn forget_account(&self, id: AccountId) {
        if let Ok(mut queues) = self.queues.try_lock() {
            queues.forget(id);
        }
    }
}

/// The base addresses of frames just taken from the pool.
pub(crate) struct Bases<'a> {
    region: &'a Region,
    chain: super::pool::Chain,
}

impl Iterator for Bases<'_> {
    type Item = u64;

    #[inline]
    fn next(&mut self) -> Option<u64> {
        let index = self.region.pool.unlink(&mut self.chain)?;
        Some(self.region.layout.base_of_index(index))
    }
}

impl std::fmt::Debug for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.layout.fmt(f)
    }
}
