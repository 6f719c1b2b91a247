//! What the comparisons in `benches/` share. The peers that they run are in `peers/`.
//!
//! A machine's noise drifts. So the contestants take turns within each round, and each figure is a
//! median over the rounds. `README.md` has the methods.

pub mod bpf;
pub mod chart;
pub mod cpu;
pub mod napi;
pub mod results;
mod rounds;
mod server;
mod tool;

pub use rounds::{median, median_by, rounds};
pub use server::{Control, Server, become_client};
pub use tool::tool_path;
