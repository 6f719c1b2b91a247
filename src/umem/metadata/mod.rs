//! A struct that an XDP program of your own puts in front of each packet.
//!
//! Declare it with [`rx_metadata!`](crate::rx_metadata), name it to
//! [`UmemBuilder::rx_metadata`](crate::umem::UmemBuilder::rx_metadata), and read it with
//! [`Packet::metadata`](crate::Packet::metadata). The program writes it through
//! `bpf/xskit_metadata.h`, which adds the marker that tells it from leftover bytes.

// The kernel has RX and TX metadata in the bytes just before a packet, which the user can overwrite by
// growing its front. So while the user owns a frame, its metadata is in a table beside the UMEM.
//
// - `received.rs` copies RX metadata to its table, and reads it there. Start with that file.
// - `format.rs` has that table, and says which struct is in it: a user's, declared through `custom.rs`,
//   or the bundled program's, in `hints.rs`.
// - `btf.rs` compares the struct with the program's.
// - `requests.rs` has the other direction: the TX offloads that a packet asks for.

mod btf;
mod custom;
pub(super) mod format;
pub(super) mod hints;
mod received;
pub(super) mod requests;

pub use btf::check;
pub use custom::{Field, Metadata, Value};
