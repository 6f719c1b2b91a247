//! Linux AF_XDP sockets in safe Rust.
//!
//! AF_XDP lets a program take packets from a NIC's queues, and give it packets, without the
//! kernel's network stack in between. xskit wraps it so that the compiler checks who owns each
//! packet, at no cost for each packet.
//!
//! ```no_run
//! use xskit::{Filter, Port, executor::Executor};
//!
//! // UDP to port 7777 comes to us. Everything else stays with the kernel.
//! let port = Port::builder("eth0", Filter::udp_port(7777)).open()?;
//! // The port has a socket for each queue of the NIC, and the executor reads them all.
//! Executor::new().run(port, |_worker| {
//!     |batch, _socket| {
//!         batch.iter().for_each(|packet| println!("{} bytes", packet.len()));
//!         Ok(())
//!     }
//! })?;
//! # Ok::<(), xskit::Error>(())
//! ```
//!
//! The [`manual`] has a [guide](manual::start::guide), recipes, reference pages and
//! [whole programs](manual::files).
//!
//! # Layers
//!
//! Each can be used without those above it.
//!
//! | Layer | Types |
//! |---|---|
//! | UDP, TCP and QUIC | `net`, with the features `udp`, `net`, `smoltcp-0_14` and `quinn-0_11` |
//! | Next hops | `route`, with the feature `route` |
//! | Driving sockets | [`executor`], [`AsyncSocket`], and `tokio` with the feature of that name |
//! | A whole interface | [`Port`] |
//! | One queue of it, refilled and reaped for you | [`Socket`] |
//! | Steering | [`Program`], [`Filter`], [`Match`], [`DryRun`]; or [your own](manual::how_to::own_program), with [`CustomProgram`] and [`SocketMap`] |
//! | The four rings | [`Binding`], [`FillQueue`], [`RxQueue`], [`TxQueue`], [`CompQueue`] |
//! | Seeing inside | [`Counters`], [`dump`], [`RunningFilter`] |
//! | Memory | [`Umem`], [`Batch`], [`Packet`], [`Frame`] |
//!
//! # Ownership
//!
//! Every frame of a [`Umem`] is in exactly one place: its pool, a [`Batch`] or [`Frame`] of yours,
//! or the kernel. Queues move frames in and out of batches, and dropping returns them to the pool.
//!
//! After a `fork`, all of this stays with the parent. In the child, calls fail with
//! [`ErrorKind::Forked`], dropping is harmless, and reading an inherited packet faults.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod async_socket;
mod bind;
mod channel;
mod checksum;
mod counters;
mod device;
pub mod dump;
mod error;
pub mod executor;
mod filter;
mod lock;
#[cfg(any(doc, doctest))]
pub mod manual;
#[cfg(feature = "metrics-0_25")]
mod metrics;
#[cfg(any(feature = "udp", feature = "smoltcp-0_14"))]
pub mod net;
pub mod packet;
#[cfg(feature = "udp")]
mod policy;
mod port;
pub mod privilege;
mod program;
mod queue;
mod retry;
mod ring;
#[cfg(feature = "route")]
pub mod route;
mod simd;
mod socket;
mod sys;
mod takeover;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "tokio")]
pub mod tokio;
mod trace;
mod umem;
mod want;

pub use async_socket::{AsyncSocket, Runtime};
pub use bind::{Binding, SocketOptions, UnboundSocket};
pub use counters::{Counters, Counts, Drops};
pub use device::{Device, Features, KeptTags, Membership, Offload, Pitfall, ProgramMode};
pub use error::{Error, ErrorKind, Refused, Result};
pub use filter::{Action, Bits, Filter, Layer, Match, Prefix};
pub use port::{Mode, Port, PortBuilder};
pub use program::{
    Classifier, CustomProgram, CustomProgramBuilder, DryRun, FilterStatistics, Program,
    ProgramBuilder, RunningFilter, SocketMap, Verdict,
};
pub use queue::{
    CompQueue, FillQueue, Kick, Occupancy, Queues, RxQueue, SocketInfo, Statistics, TxQueue,
};
pub use socket::{Direction, Duplex, Receives, RecvOnly, SendOnly, Sends, Socket};
pub use umem::{
    Batch, Census, Drain, Frame, Framing, Iter, IterMut, MultiBuffer, Packet, Pages, SingleBuffer,
    TxOffloads, TxTimestamp, Umem, UmemBuilder,
};
pub use umem::{Hint, Hints, VlanTag, metadata};
pub use want::{Fallback, FallbackKind, Want};
