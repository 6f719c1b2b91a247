//! Getting a UMEM's memory: page size, NUMA node and prefaulting.

use std::fs;
use std::ops::Range;

use nix::errno::Errno;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::mapping::{HUGE_PAGE, Mapping};
use crate::sys::process;
use crate::want::{Fallback, FallbackKind, Want};

pub(super) const OPERATION: &str = "build a Umem";

/// The kind of pages under a [`Umem`](super::Umem).
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Pages {
    /// Ordinary pages.
    Normal,
    /// Transparent huge pages, for all of it when it was built.
    TransparentHuge,
    /// Huge pages of 2 MiB from the pool that the administrator reserved.
    ExplicitHuge,
}

/// What the user asked of the memory. At most one kind of huge pages is required.
#[derive(Clone, Copy, Debug)]
pub(super) struct Placement {
    pub(super) explicit_huge: Want,
    pub(super) transparent_huge: Want,
    /// `None` leaves the choice to the kernel.
    pub(super) node: Option<NumaNode>,
    pub(super) prefault: bool,
}

/// The NUMA node that the memory should come from.
#[derive(Clone, Copy, Debug)]
pub(super) struct NumaNode {
    pub(super) id: u32,
    /// The user's choice is required, and a port's is only preferred.
    pub(super) is_required: bool,
}

/// The memory that was mapped, and each preferred kind of pages that it lacks.
#[derive(Debug)]
pub(super) struct Memory {
    pub(super) mapping: Mapping,
    pub(super) pages: Pages,
    pub(super) fallbacks: Vec<Fallback>,
}

fn round_up(bytes: u64, unit: usize) -> Result<usize> {
    let rounded = bytes.next_multiple_of(unit as u64);
    rounded.try_into().map_err(|_| Error::os(OPERATION, Errno::ENOMEM))
}

impl Placement {
    /// Maps the first kind of pages that is wanted and can be had. `bytes` says how much is needed
    /// with each kind.
    pub(super) fn map(&self, bytes: impl Fn(Pages) -> u64) -> Result<Memory> {
        let mut fallbacks = Vec::new();
        let choices = [
            (self.explicit_huge, Pages::ExplicitHuge, FallbackKind::ExplicitHugePages),
            (self.transparent_huge, Pages::TransparentHuge, FallbackKind::TransparentHugePages),
        ];
        for (want, pages, kind) in choices {
            if want == Want::Never {
                continue;
            }
            // Explicit pages come first, but must not win over transparent ones that are required.
            if want == Want::Preferred && self.transparent_huge == Want::Required {
                continue;
            }
            match self.map_as(pages, bytes(pages)) {
                Ok(mapping) => return Ok(Memory { mapping, pages, fallbacks }),
                Err(error) if want == Want::Required => return Err(error),
                Err(error) => fallbacks.push(Fallback::new(kind, error.reason())),
            }
        }
        let mapping = self.map_as(Pages::Normal, bytes(Pages::Normal))?;
        Ok(Memory { mapping, pages: Pages::Normal, fallbacks })
    }

    fn map_as(&self, pages: Pages, bytes: u64) -> Result<Mapping> {
        let failed = |errno| Error::os(OPERATION, errno);
        let mapping = match pages {
            Pages::ExplicitHuge => {
                let len = round_up(bytes, HUGE_PAGE)?;
                Mapping::explicit_huge(len).map_err(|errno| no_explicit_pages(bytes, errno))?
            }
            Pages::TransparentHuge => {
                let len = round_up(bytes, HUGE_PAGE)?;
                Mapping::transparent_huge(len).map_err(|_| no_transparent_pages())?
            }
            Pages::Normal => {
                // The kernel registers whole pages only.
                let len = round_up(bytes, process::page_size() as usize)?;
                Mapping::anonymous(len).map_err(failed)?
            }
        };
        if let Some(node) = self.node {
            match mapping.place_on(node.id, node.is_required) {
                Err(errno) if node.is_required => return Err(no_such_node(node.id, errno)),
                _ => {}
            }
        }
        match pages {
            // A reserved page can still be missing on the chosen node, which would be a SIGBUS later.
            Pages::ExplicitHuge => {
                mapping.prefault().map_err(|errno| no_explicit_pages(bytes, errno))?
            }
            // The kernel decides on transparent pages only at the fault.
            Pages::TransparentHuge => {
                mapping.prefault().map_err(failed)?;
                if !is_all_huge(&mapping) {
                    return Err(no_transparent_pages());
                }
            }
            Pages::Normal if self.prefault => mapping.prefault().map_err(failed)?,
            Pages::Normal => {}
        }
        Ok(mapping)
    }
}

fn no_explicit_pages(bytes: u64, errno: Errno) -> Error {
    let pages = bytes.div_ceil(HUGE_PAGE as u64);
    let reason = format!("{pages} free huge pages of 2 MiB are needed");
    let remedy = "reserve them with `sysctl vm.nr_hugepages`";
    Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy).errno(errno)
}

fn no_transparent_pages() -> Error {
    let reason = "the kernel did not back all of it with transparent huge pages";
    let remedy = "set transparent_hugepage to `madvise`, or free some memory";
    Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy)
}

fn no_such_node(node: u32, errno: Errno) -> Error {
    let reason = format!("NUMA node {node} does not exist, has no memory, or is not allowed here");
    Error::invalid(OPERATION, reason, "`numactl -H` lists the nodes").errno(errno)
}

/// Whether `/proc/self/smaps` shows that transparent huge pages back the whole mapping.
fn is_all_huge(mapping: &Mapping) -> bool {
    let Ok(smaps) = fs::read_to_string("/proc/self/smaps") else { return false };
    let address = mapping.base().addr().get();
    let starts_its_entry =
        |line: &str| address_range(line).is_some_and(|range| range.contains(&address));
    let entry = smaps.lines().skip_while(|line| !starts_its_entry(line));
    let field = |name| entry.clone().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let size = field("Size:");
    size.is_some() && size == field("AnonHugePages:")
}

/// The addresses in the first line of an entry in `smaps`, such as `7f3a1000-7f3a5000 rw-p ...`.
fn address_range(line: &str) -> Option<Range<usize>> {
    let (range, _) = line.split_once(' ')?;
    let (start, end) = range.split_once('-')?;
    let start = usize::from_str_radix(start, 16).ok()?;
    let end = usize::from_str_radix(end, 16).ok()?;
    Some(start..end)
}
