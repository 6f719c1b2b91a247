//! What every handle on one UMEM shares: the memory, the pool, and the account of the kernel's frames.

use std::cell::UnsafeCell;
use std::os::fd::BorrowedFd;
use std::panic::RefUnwindSafe;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use super::Census;
use super::account::{AccountId, Accounts, LockedAccounts};
use super::layout::Layout;
use super::memory::{Memory, Pages};
use super::metadata::format::{RxFormat, RxMetadataTable};
use super::metadata::requests::TxRequest;
use super::pool::{Chain, Pool};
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

/// One UMEM. Every value that owns a frame or a ring of it keeps an `Arc` of this, so the memory is
/// mapped for as long as anything can reach it.
///
/// The tables have a row for each of the layout's frames. Only a frame's owner touches its row.
pub(crate) struct Region {
    /// Never changes. Every frame in it lies within `memory`.
    pub(crate) layout: Layout,
    pub(super) pool: Pool,
    /// The frames in use. The layout may have more, which straddle huge pages and never have an owner.
    pub(super) frames: usize,
    /// The table of TX offload requests. Empty without TX metadata.
    pub(super) requests: Box<[TxRequest]>,
    /// The table of what the XDP program put before each packet, if the UMEM keeps that.
    pub(super) rx_metadata: Option<RxMetadataTable>,
    /// The table that links the pieces of a `Frame`, which so needs no memory of its own. Empty for
    /// single buffers.
    pub(super) next_pieces: Box<[NextPiece]>,
    pub(super) memory: Memory,
    /// The frames that the kernel holds. The data path never takes this lock.
    accounts: Mutex<Accounts>,
}

/// A table with a default row for each frame, or an empty one if it is not needed.
fn table<Row: Default>(layout: &Layout, is_needed: bool) -> Box<[Row]> {
    let rows = if is_needed { layout.frames } else { 0 };
    (0..rows).map(|_| Row::default()).collect()
}

impl Region {
    pub(super) fn new(layout: Layout, memory: Memory, rx_format: Option<RxFormat>) -> Self {
        // Each batch can hold one chain of free frames in reserve. Chains are short in a small pool, so
        // that a few batches cannot empty it that way.
        let longest_chain = (layout.frames / 64).clamp(1, 64);
        let pool = Pool::new(layout.frames, longest_chain);
        if memory.pages == Pages::ExplicitHuge {
            // A frame in two huge pages is not in one piece for DMA, so it leaves the pool for good.
            let all = pool.take_up_to(usize::MAX);
            pool.put(all.into_iter().filter(|&index| !layout.straddles(index, HUGE_PAGE)));
        }
        Self {
            layout,
            frames: pool.free(),
            pool,
            requests: table(&layout, layout.has_tx_metadata()),
            rx_metadata: rx_format.map(|format| RxMetadataTable::new(format, layout.frames)),
            next_pieces: table(&layout, layout.multi_buffer),
            memory,
            accounts: Mutex::default(),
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
        if self.layout.has_tx_metadata() {
            match self.register_with(socket, self.layout.reserved) {
                Ok(()) => return Ok(true),
                Err(nix::Error::EINVAL) => {}
                Err(errno) => return Err(errno),
            }
        }
        self.register_with(socket, 0)?;
        Ok(false)
    }

    fn register_with(&self, socket: BorrowedFd<'_>, tx_metadata_len: u32) -> nix::Result<()> {
        let mut flags = 0;
        if !self.layout.is_aligned() {
            flags |= libc::XDP_UMEM_UNALIGNED_CHUNK_FLAG;
        }
        if tx_metadata_len > 0 {
            flags |= libc::XDP_UMEM_TX_METADATA_LEN;
        }
        let umem = libc::xdp_umem_reg {
            addr: self.base().as_ptr().expose_provenance() as u64,
            // Not the rest of a last huge page, which would count against the memlock limit.
            len: self.layout.bytes().next_multiple_of(process::page_size().into()),
            chunk_size: self.layout.frame_size,
            headroom: self.layout.headroom,
            flags,
            tx_metadata_len,
        };
        // SAFETY: the range is a `Mapping`, which is unmapped when its last user is gone.
        unsafe { xsk::register_umem(socket, &umem) }
    }

    /// Whether this process is a forked child of the one that made the UMEM.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.memory.mapping.is_inherited()
    }

    /// Gives every page its memory, where the kernel can. That is the slowest part of registering.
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
        let mut bases = Bases { region: self, chain: Chain::default() };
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
        let accounts = self.accounts.lock().unwrap_or_else(PoisonError::into_inner);
        LockedAccounts { accounts, pool: &self.pool, layout: &self.layout, frames: self.frames }
    }

    pub(crate) fn census(&self) -> Census {
        if self.is_inherited() {
            return Census { pool: 0, user: 0, kernel: 0, lost: self.frames };
        }
        // Checking a release can wait, so the accounts are unlocked meanwhile.
        let awaited = self.accounts().awaited();
        let mut released = Vec::new();
        for (id, teardown) in awaited {
            if teardown.is_done() {
                released.push(id);
            }
        }
        self.accounts().census(&released)
    }

    /// Drops an account in a forked child, where its descriptors would keep the parent's queue bound.
    pub(crate) fn forget_account(&self, id: AccountId) {
        if let Ok(mut accounts) = self.accounts.try_lock() {
            accounts.forget(id);
        }
    }
}

/// The base addresses of frames just taken from the pool.
pub(crate) struct Bases<'a> {
    region: &'a Region,
    chain: Chain,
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
