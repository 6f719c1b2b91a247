//! Capabilities. Each thread has its own, and these functions concern the calling thread.

use std::io;

use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities, set_no_new_privs,
};

/// Empties every capability set, for good.
pub(crate) fn drop_all() -> io::Result<()> {
    keep_only(CapabilitySet::empty())
}

/// Gives up every capability but those in `kept`, for good.
pub(crate) fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    // Otherwise root would get everything back with the next `exec`.
    set_no_new_privs(true)?;
    // With `no_new_privs` the bounding set no longer matters, so failing to empty it is no error. That
    // happens without CAP_SETPCAP, and at the first bit that this kernel does not know.
    for bit in 0..u64::BITS {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        if remove_capability_from_bounding_set(capability).is_err() {
            break;
        }
    }
    // The kernel empties the ambient set along with the inheritable one.
    let held = capabilities(None)?;
    let sets = CapabilitySets {
        effective: held.effective & kept,
        permitted: held.permitted & kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(set_capabilities(None, sets)?)
}
