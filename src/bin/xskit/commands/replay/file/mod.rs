//! Reading pcap and pcapng as a stream.
//!
//! This is written here because neither crate for it will do. pcap-file reports an absurd length
//! as an early end of the file, and refuses a packet for a comment that is not UTF-8. pcap-parser
//! misreads binary timestamp resolutions and big-endian time offsets.

mod compression;
mod error;
mod input;
mod order;
mod pcap;
mod pcapng;
mod reader;
mod record;
#[cfg(test)]
mod tests;

pub use reader::{Packet, Reader};
