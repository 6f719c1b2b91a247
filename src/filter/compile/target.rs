//! What a program is compiled for, apart from its filter.

use std::os::fd::RawFd;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    // The maps of bpf/steer.h and bpf/rules.h.
    pub(crate) settings: RawFd,
    pub(crate) sockets: RawFd,
    pub(crate) sets: RawFd,
    pub(crate) hits: RawFd,
    pub(crate) unclaimed: RawFd,
    /// Which entry of `hits` to count in.
    pub(crate) generation: u32,
    pub(crate) sockets_per_queue: u32,
    pub(crate) hints: Hints,
}

/// The hints to write. Each from the driver has the BTF id of the kernel function that fetches it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Hints {
    pub(crate) hash: Option<u32>,
    pub(crate) timestamp: Option<u32>,
    pub(crate) vlan: Option<u32>,
    pub(crate) headers: bool,
    pub(crate) arrival: bool,
    /// No hint: the function of `vlan`, if a packet whose tag was stripped goes to the kernel.
    pub(crate) untagged_only: Option<u32>,
}

impl Hints {
    pub(super) fn are_written(&self) -> bool {
        Self { untagged_only: None, ..*self } != Self::default()
    }
}
