//! Seeing what sockets do: their counters, and with the features of those names, metrics and tracing.

// - `counters.rs` has the handle that users read counts through. Start there.
// - `metrics.rs` gives those counts to the `metrics` crate, and `trace.rs` gives events to `tracing`.
// - `tap.rs` copies packets for `dump`.
// - `running_filter.rs` reads the counters of any process's filter from outside.

pub(crate) mod counters;
#[cfg(feature = "metrics-0_25")]
mod metrics;
mod running_filter;
pub(crate) mod tap;
pub(crate) mod trace;

pub use counters::{Counters, Counts, Drops};
pub use running_filter::RunningFilter;
