//! Finding a packet's next hop as the kernel would, from a copy of its tables. Needs the `route`
//! feature.
//!
//! ```no_run
//! use xskit::packet::{self, ip::Editor};
//! use xskit::route::{Flow, Router};
//!
//! # fn example(mut batch: xskit::Batch, ifindex: u32) -> xskit::Result<()> {
//! let mut router = Router::new()?;
//! batch.retain_mut(|packet| {
//!     let Ok(editor) = Editor::new(packet) else { return false };
//!     let Ok(route) = router.route(&Flow::to(editor.destination())) else { return false };
//!     packet::set_macs(packet, route.source_mac, route.next_hop_mac);
//!     route.interface == ifindex
//! });
//! # Ok(()) }
//! ```

// Start at `Router::route` in `router`, which takes and gives the types of `flow`.
//
// - The copy is `tables`. Its parts are `config` (links, addresses and sysctls), `rules`, `fib` (routes)
//   and `neighbours`. `source` chooses a source address, and `prefixes` searches one table of routes.
// - `reach` finds, during a lookup, the other destinations that have the same result.
// - `multipath` chooses among the next hops of a route that has several.
// - Where the copy cannot tell, `ask` asks the kernel.
// - `reader` shares one copy within a process. The thread of `follower` keeps the copy current, from
//   `notifications` and from the ICMP messages that `exceptions` hears. When `schedule` says so, the
//   thread of `dumper` reads a table again, and `route_dump` does that for the routes.
// - `raw` sends a forwarded packet through the kernel.
// - `message` parses what the messages about routes share.
// - `written` makes the same tables of what a test says, with no kernel.
// - `udp` has all that only the UDP socket asks.

mod ask;
mod config;
mod dumper;
mod exceptions;
mod fib;
mod flow;
mod follower;
mod message;
mod multipath;
mod neighbours;
mod notifications;
mod prefixes;
mod raw;
mod reach;
#[cfg(all(test, feature = "udp"))]
mod reach_tests;
mod reader;
mod route_dump;
mod router;
mod rules;
mod schedule;
mod source;
mod tables;
#[cfg(feature = "udp")]
mod udp;
mod written;

pub use flow::{Exit, Flow, NoRoute, Route};
pub use router::Router;
pub use written::RouteTable;
#[cfg(feature = "udp")]
pub(crate) use {
    config::LinkConfig, reach::Reach, reader::RouteReader, tables::RoutingTables, udp::SourceCheck,
};
