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
//!         for packet in batch.iter() {
//!             println!("{} bytes", packet.len());
//!         }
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
//! | Driving sockets | [`executor`], [`socket::AsyncSocket`], and `tokio` with the feature of that name |
//! | Cores, interrupts and the NIC's settings | [`placement`], [`tuning`] |
//! | A whole interface | [`Port`] |
//! | One queue of it, refilled and reaped for you | [`Socket`] |
//! | Steering | [`Program`], [`Filter`], [`Match`], [`program::DryRun`]; or [your own](manual::how_to::own_program), with [`program::CustomProgram`] and [`program::SocketMap`] |
//! | The four rings | [`Binding`], [`FillQueue`], [`RxQueue`], [`TxQueue`], [`CompQueue`] |
//! | Seeing inside | [`Counters`], [`dump`], [`diagnostics::RunningFilter`] |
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

pub mod bind;
mod checksum;
pub mod device;
pub mod diagnostics;
pub mod error;
pub mod executor;
pub mod filter;
#[cfg(feature = "route")]
mod host;
mod ipc;
mod lock;
#[cfg(any(doc, doctest))]
pub mod manual;
#[cfg(any(feature = "udp", feature = "smoltcp-0_14"))]
pub mod net;
pub mod packet;
pub mod placement;
mod port;
pub mod privilege;
pub mod program;
pub mod queue;
mod retry;
mod ring;
mod shell;
mod simd;
pub mod socket;
mod sys;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "tokio")]
pub mod tokio;
pub mod tuning;
pub mod umem;
mod wait;
mod want;

#[cfg(feature = "route")]
pub use host::route;
pub use ipc::dump;

pub use bind::{Binding, SocketOptions};
pub use device::Device;
pub use diagnostics::Counters;
pub use error::{Error, ErrorKind, Result};
pub use filter::{Action, Filter, Match};
pub use port::{Mode, Port, PortBuilder};
pub use program::Program;
pub use queue::{CompQueue, FillQueue, RxQueue, TxQueue};
pub use socket::Socket;
pub use umem::{Batch, Frame, Packet, Umem, metadata};
pub use want::{Fallback, FallbackKind, Want};

// The manual names these without a module. Rustdoc lists each in its module alone.
#[doc(hidden)]
pub use {
    bind::UnboundSocket,
    device::{Features, Membership},
    diagnostics::Drops,
    filter::{Bits, Layer, Prefix, Verdict},
    program::{CustomProgram, CustomProgramBuilder, DryRun, ProgramBuilder, SocketMap},
    queue::{Kick, Queues, SocketInfo},
    socket::{AsyncSocket, RecvOnly, Runtime, SendOnly, Sends},
    umem::{Framing, Hint, Hints, MultiBuffer, UmemBuilder},
};
