//! IPv4 and IPv6: writing a new [`Header`], and changing a packet with an [`Editor`].

mod editor;
#[cfg(feature = "route")]
mod fragments;
mod header;
mod layout;

pub use editor::Editor;
#[cfg(feature = "route")]
pub(crate) use fragments::Fragments;
pub use header::{Header, ICMP, ICMPV6, TCP, UDP};
pub(super) use header::{MIXED_FAMILIES, TOO_LONG};
pub(super) use layout::IpLayout;
