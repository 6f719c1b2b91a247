//! Fetching packets' headers into the cache before a loop reaches them.
//!
//! A NIC or another core has just written each packet, so its first read misses the cache. A loop with real
//! work for each packet would take those misses one after another.

use super::packet::UmemStart;
use crate::simd::{Cache, prefetch};
use crate::sys::abi::Desc;

/// A packet this far ahead is fetched into the L2 cache.
const FAR: usize = 16;
/// A packet this far ahead is fetched into the L1 cache. With frames a page apart, all headers fall into one
/// set of that cache, which holds only 8 or 12 lines.
const NEAR: usize = 6;

impl UmemStart {
    /// For a loop that is about to go through `descs`.
    #[inline(always)]
    pub(super) fn prefetch_first(self, descs: &[Desc]) {
        // The first packet is read at once anyway.
        for desc in descs.get(1..descs.len().min(NEAR)).unwrap_or_default() {
            prefetch(self.address_of(desc), Cache::L1);
        }
        for desc in descs.get(NEAR..descs.len().min(FAR)).unwrap_or_default() {
            prefetch(self.address_of(desc), Cache::L2);
        }
    }

    /// For a loop that has reached the first of `rest`.
    #[inline(always)]
    pub(super) fn prefetch_ahead(self, rest: &[Desc]) {
        // So that most packets pay for one comparison.
        if rest.len() > FAR {
            prefetch(self.address_of(&rest[NEAR]), Cache::L1);
            prefetch(self.address_of(&rest[FAR]), Cache::L2);
        } else if rest.len() > NEAR {
            prefetch(self.address_of(&rest[NEAR]), Cache::L1);
        }
    }

    #[inline(always)]
    fn address_of(self, desc: &Desc) -> *const u8 {
        self.0.as_ptr().wrapping_add(desc.addr as usize)
    }
}
