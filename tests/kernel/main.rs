//! Tests against the real kernel. They need root, and each makes its own network namespaces.
//!
//! They are one program, so that a guest needs one file to run them all.

#[macro_use]
mod rig;

mod allocation;
mod asynchronous;
mod capture;
mod closing;
mod coalescing;
mod commands;
mod device;
mod drivers;
mod examples;
mod executor;
mod faults;
mod filters;
mod hints;
mod jumbo;
mod leaks;
mod lifecycle;
#[path = "../common/load.rs"]
mod load;
mod machines;
mod memory;
mod metadata;
mod net;
mod offloads;
mod own_program;
mod privilege;
mod probe;
mod process;
mod production;
mod remedies;
mod route;
mod selftest;
mod sharing;
mod smoltcp;
mod soak;
mod stacking;
mod startup;
mod steering;
mod threads;
mod tool;
mod traffic;
mod wakeups;
#[path = "../common/ways.rs"]
mod ways;
