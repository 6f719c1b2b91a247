//! IPv4 and IPv6: writing a new [`Header`], and changing a packet with an [`Editor`].

mod editor;
mod header;

pub use editor::Editor;
pub use header::{Header, TCP, UDP};
pub(super) use header::{MIXED_FAMILIES, TOO_LONG};
