//! Memory mappings that a forked child can neither share nor mistake for other memory.
//!
//! A fork handler replaces each of them with inaccessible memory in the child. `MADV_DONTFORK`
//! would not do: it leaves a hole, which another library's handler could fill before ours runs.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use nix::errno::Errno;
use nix::sys::mman::{self, MapFlags, MmapAdvise, ProtFlags};

/// The length of every live mapping, by address. Locked across a fork.
type Ranges = BTreeMap<usize, usize>;
static RANGES: Mutex<Ranges> = Mutex::new(BTreeMap::new());

/// How many forks lie between the first process and this one.
static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

thread_local! {
    // `ManuallyDrop` spares the key a destructor, so it stays usable while its thread exits.
    static HELD_FOR_FORK: Cell<Option<ManuallyDrop<MutexGuard<'static, Ranges>>>> =
        const { Cell::new(None) };
}

pub(crate) const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// A readable and writable range of address space, unmapped on drop.
#[derive(Debug)]
pub(crate) struct Mapping {
    base: NonNull<u8>,
    len: usize,
    fork_depth: u32,
}

// SAFETY: the type only hands out its address; those who use that answer for their accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed private memory.
    pub(crate) fn anonymous(len: usize) -> nix::Result<Self> {
        let mapping = Self::guarded(len, |len| map_anonymous(len, MapFlags::MAP_PRIVATE))?;
        mapping.wiped_on_fork()
    }

    /// Zeroed private memory that the kernel is asked to back with huge pages. `len` is a multiple
    /// of [`HUGE_PAGE`].
    pub(crate) fn transparent_huge(len: usize) -> nix::Result<Self> {
        let mapping = Self::guarded(len, |len| {
            // Only aligned ranges get huge pages, so take too much and trim it.
            let start = map_anonymous(len.saturating_add(HUGE_PAGE), MapFlags::MAP_PRIVATE)?;
            let before = start.addr().get().next_multiple_of(HUGE_PAGE) - start.addr().get();
            // SAFETY: both ends lie in the new mapping, which nothing uses yet. An empty one fails.
            unsafe {
                let _ = mman::munmap(start, before);
                let _ = mman::munmap(start.byte_add(before + len.get()), HUGE_PAGE - before);
                Ok(start.byte_add(before))
            }
        })?;
        // SAFETY: the advice leaves the contents alone.
        unsafe { mman::madvise(mapping.base.cast(), len, MmapAdvise::MADV_HUGEPAGE) }?;
        mapping.wiped_on_fork()
    }

    /// Zeroed memory from the reserved huge pages. `len` is a multiple of [`HUGE_PAGE`].
    pub(crate) fn explicit_huge(len: usize) -> nix::Result<Self> {
        // `MADV_WIPEONFORK` does not work on huge pages. As a shared mapping, a fork at least does not
        // copy them.
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_HUGETLB | MapFlags::MAP_HUGE_2MB;
        Self::guarded(len, |len| map_anonymous(len, flags))
    }

    /// Has a child get none of the pages. A fork would otherwise copy those that are pinned, and make
    /// the others copy-on-write.
    fn wiped_on_fork(self) -> nix::Result<Self> {
        // SAFETY: the advice changes only what a child sees, and that cannot reach the range.
        unsafe { mman::madvise(self.base.cast(), self.len, MmapAdvise::MADV_WIPEONFORK) }?;
        Ok(self)
    }

    /// Has pages that are touched from now on come from `node`: only from there, if `strictly`.
    pub(crate) fn place_on(&self, node: u32, strictly: bool) -> nix::Result<()> {
        const WORD: usize = libc::c_ulong::BITS as usize;
        const MOST_NODES: usize = 1024;
        let mut mask = [0 as libc::c_ulong; MOST_NODES / WORD];
        let word = mask.get_mut(node as usize / WORD).ok_or(Errno::EINVAL)?;
        *word = 1 << (node as usize % WORD);
        let mode = if strictly { libc::MPOL_BIND } else { libc::MPOL_PREFERRED };
        // SAFETY: the kernel reads one bit fewer than it is told, which is the whole mask.
        let status = unsafe {
            libc::syscall(
                libc::SYS_mbind,
                self.base.as_ptr(),
                self.len,
                mode,
                mask.as_ptr(),
                MOST_NODES + 1,
                0,
            )
        };
        Errno::result(status).map(drop)
    }

    /// The NUMA node of the first page.
    pub(crate) fn node(&self) -> nix::Result<u32> {
        /// `MPOL_F_NODE | MPOL_F_ADDR`.
        const NODE_OF_ADDRESS: usize = 3;
        let mut node = 0_u32;
        let no_mask = ptr::null_mut::<libc::c_ulong>();
        // SAFETY: the call writes one `int`, to `node`.
        let status = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut node,
                no_mask,
                0_usize,
                self.base.as_ptr(),
                NODE_OF_ADDRESS,
            )
        };
        Errno::result(status)?;
        Ok(node)
    }

    /// Gives every page its memory now. Needs Linux 5.14.
    pub(crate) fn prefault(&self) -> nix::Result<()> {
        // SAFETY: the advice leaves the contents alone.
        let status = unsafe {
            libc::madvise(self.base.as_ptr().cast(), self.len, libc::MADV_POPULATE_WRITE)
        };
        Errno::result(status).map(drop)
    }

    /// Memory shared with the kernel through `fd`.
    pub(crate) fn shared(fd: BorrowedFd<'_>, offset: i64, len: usize) -> nix::Result<Self> {
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_POPULATE;
        let access = READ_WRITE.bits();
        let fd = fd.as_raw_fd();
        Self::guarded(len, |len| {
            // SAFETY: the kernel picks the address, so nothing is replaced. `mmap64`, since two of the
            // rings' offsets do not fit the `off_t` of a 32-bit target.
            let base = unsafe {
                libc::mmap64(ptr::null_mut(), len.get(), access, flags.bits(), fd, offset)
            };
            if base == libc::MAP_FAILED {
                return Err(Errno::last());
            }
            NonNull::new(base).ok_or(Errno::ENOMEM)
        })
    }

    /// Calls `map`, and lists the result for the fork handler. No fork can come between the two.
    fn guarded(
        len: usize,
        map: impl FnOnce(NonZeroUsize) -> nix::Result<NonNull<c_void>>,
    ) -> nix::Result<Self> {
        install_fork_handlers()?;
        let mut ranges = lock_ranges();
        // No pointer may be offset by more.
        if isize::try_from(len).is_err() {
            return Err(Errno::ENOMEM);
        }
        let base = map(NonZeroUsize::new(len).ok_or(Errno::ENOMEM)?)?;
        ranges.insert(base.addr().get(), len);
        Ok(Self { base: base.cast(), len, fork_depth: FORK_DEPTH.load(Ordering::Relaxed) })
    }

    #[inline]
    pub(crate) fn base(&self) -> NonNull<u8> {
        self.base
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Whether an ancestor process made the mapping. Touching it then faults.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.fork_depth != FORK_DEPTH.load(Ordering::Relaxed)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A ring's mapping can be what closes its socket, which takes an RCU grace period. So that is done
        // without the lock, and the range stays ours meanwhile.
        // SAFETY: as for the unmapping below.
        let _ = unsafe { make_inaccessible(self.base.as_ptr().cast(), self.len) };
        let mut ranges = lock_ranges();
        ranges.remove(&self.base.addr().get());
        // SAFETY: the range is ours, and whatever points into it keeps `self` alive.
        // A failure could only leak it.
        let _ = unsafe { mman::munmap(self.base.cast(), self.len) };
    }
}

fn map_anonymous(len: NonZeroUsize, flags: MapFlags) -> nix::Result<NonNull<c_void>> {
    // SAFETY: the kernel picks the address, so nothing is replaced.
    unsafe { mman::mmap_anonymous(None, len, READ_WRITE, flags) }
}

/// Replaces a range with memory that faults when it is touched, and says whether it could.
///
/// # Safety
///
/// The range is that of a [`Mapping`], whose contents nothing needs any more.
unsafe fn make_inaccessible(base: *mut c_void, len: usize) -> bool {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
    // SAFETY: by the contract.
    unsafe { libc::mmap(base, len, libc::PROT_NONE, flags, -1, 0) != libc::MAP_FAILED }
}

fn lock_ranges() -> MutexGuard<'static, Ranges> {
    RANGES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn install_fork_handlers() -> nix::Result<()> {
    static STATUS: OnceLock<i32> = OnceLock::new();
    // SAFETY: the handlers neither unwind nor allocate.
    let install = || unsafe {
        libc::pthread_atfork(
            Some(before_fork),
            Some(after_fork_in_parent),
            Some(after_fork_in_child),
        )
    };
    match *STATUS.get_or_init(install) {
        0 => Ok(()),
        errno => Err(Errno::from_raw(errno)),
    }
}

extern "C" fn before_fork() {
    HELD_FOR_FORK.set(Some(ManuallyDrop::new(lock_ranges())));
}

fn take_held_ranges() -> Option<MutexGuard<'static, Ranges>> {
    HELD_FOR_FORK.take().map(ManuallyDrop::into_inner)
}

extern "C" fn after_fork_in_parent() {
    drop(take_held_ranges());
}

extern "C" fn after_fork_in_child() {
    FORK_DEPTH.fetch_add(1, Ordering::Relaxed);
    let Some(ranges) = take_held_ranges() else { return };
    for (&base, &len) in ranges.iter() {
        let base = ptr::without_provenance_mut(base);
        // SAFETY: the range is one of ours, and a later touch faults instead of reading stale data.
        if !unsafe { make_inaccessible(base, len) } {
            std::process::abort();
        }
    }
}
