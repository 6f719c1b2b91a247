//! What the host's firewall, NAT, IPsec and traffic control would do to a UDP socket's datagrams.
//!
//! Each source, such as `nftables` or `xfrm`, reads its rules into the one form that `rules` defines.
//! `check` describes the packets of a socket, and `walk` takes them through the rules. `verdict` does
//! that for each of the socket's addresses. `monitor` reads the sources again when they change.

mod cgroup;
mod check;
mod iptables;
mod ipvs;
mod links;
mod monitor;
mod nftables;
mod obstacle;
mod packet;
mod programs;
mod rules;
mod tc;
mod verdict;
mod walk;
mod xfrm;
mod xtables;

pub(crate) use monitor::Monitor;
pub use obstacle::Obstacle;
pub(crate) use verdict::{Cleared, Policy, Subject};
