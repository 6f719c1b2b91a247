//! Tests against the real kernel. They need root, and each makes its own network namespaces.
//!
//! They are one program, so that a guest needs one file to run them all. Start with `rig.rs`, which
//! makes the link that nearly every test uses.

#![cfg_attr(
    not(feature = "cli"),
    allow(dead_code, reason = "some helpers serve only the modules that need features")
)]

#[macro_use]
mod rig;

mod allocation;
#[cfg(feature = "tokio")]
mod asynchronous;
mod bench;
mod closing;
mod device;
mod drivers;
mod examples;
mod executor;
mod faults;
mod filters;
mod hints;
mod lifecycle;
mod memory;
mod metadata;
mod napi;
mod offloads;
mod own_hints;
mod own_program;
#[path = "../common/quick_criterion.rs"]
mod quick_criterion;
mod settings;
mod soak;
mod startup;
mod steering;
mod threads;
mod traffic;
mod wakeups;
#[path = "../common/ways.rs"]
mod ways;

// These use the tool or the UDP socket, and each other's helpers. `scripts/test` builds them.
cfg_if::cfg_if! {
    if #[cfg(all(
        feature = "cli",
        feature = "metrics-0_25",
        feature = "quinn-0_11",
        feature = "smoltcp-0_14",
        feature = "tracing"
    ))] {
        mod beside;
        mod capture;
        mod coalescing;
        mod commands;
        mod deferral;
        mod jumbo;
        mod leaks;
        #[path = "../common/load.rs"]
        mod load;
        mod machines;
        mod net;
        mod privilege;
        mod probe;
        mod process;
        mod production;
        mod quic;
        mod remedies;
        mod route;
        mod selftest;
        mod sharing;
        mod smoltcp;
        mod stacking;
        mod tester;
        mod tool;
        mod tune;
    }
}
