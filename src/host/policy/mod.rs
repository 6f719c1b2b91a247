//! What the host's firewall, NAT, IPsec and traffic control would do to a UDP socket's datagrams.
//!
//! Start at `Policy::check` in `verdict`, which judges each of a socket's addresses. For each, `check`
//! describes the socket's packets, as `packet` holds them, and `walk` takes them through the rules.
//! `obstacle` puts what a walk has found into words.
//!
//! The sources of rules are `nftables`, `iptables` (which share `xtables`), `ipvs`, `tc`, `xfrm` and
//! `programs` (with `cgroup`). Each reads its rules into the one form that `rules` defines. `interfaces`
//! says which links a socket's packets cross. `monitor` reads the sources again when they change.

mod cgroup;
mod check;
mod interfaces;
mod iptables;
mod ipvs;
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

pub(crate) use monitor::PolicyMonitor;
pub use obstacle::Obstacle;
pub(crate) use verdict::{CheckedSocket, Cleared, Policy};
