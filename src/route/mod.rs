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
//!     let route = router.route(&Flow::to(editor.destination())).ok();
//!     let route = route.filter(|route| route.interface == ifindex);
//!     route.map(|it| packet::set_macs(packet, it.source_mac, it.next_hop_mac)).is_some()
//! });
//! # Ok(()) }
//! ```

#![allow(dead_code, reason = "the parts that only the UDP socket uses")]

mod arrivals;
mod ask;
mod dumper;
mod exceptions;
mod fib;
mod flow;
mod follower;
mod host;
mod lookups;
mod neighbours;
mod news;
mod parse;
mod reader;
mod reload;
mod router;
mod rules;
mod schedule;
mod source;
mod tables;

pub use flow::{Flow, NoRoute, Route};
pub use router::Router;
#[allow(unused_imports, reason = "only the UDP socket asks")]
pub(crate) use {host::is_link_local, parse::address as parse_ip, reader::Reader, tables::Tables};
