//! What the host's firewall, NAT, IPsec and traffic control would do to a UDP socket's datagrams.
//!
//! Start at `Policy::check` in `verdict`, which judges each of a socket's addresses. For each, `check`
//! describes the socket's packets, as `packet` holds them, and `walk` takes them through the rules.
//! `obstacle` puts what a walk has found into words. `trace` notes the other ports that would fare alike,
//! as a `port_set`, and `memory` keeps the verdict for them all.
//!
//! The sources of rules are `nftables`, `iptables` (which share `xtables`), `ipvs`, `tc`, `xfrm` and
//! `programs`. Each reads its rules into the one form that `rules` defines. `interfaces` says which links
//! a socket's packets cross, `membership` which cgroup it is in, and `cgroup` where that cgroup is.
//!
//! `monitor` gives sockets their views of the policy, and hears of changes through `announcements`.
//! `sources` and `cgroup_sources` then read the rules again, and keep each copy as a `source`.

mod announcements;
mod cgroup;
mod cgroup_sources;
mod check;
mod interfaces;
mod iptables;
mod ipvs;
mod membership;
mod memory;
mod monitor;
mod nftables;
mod obstacle;
mod packet;
mod port_set;
mod programs;
mod rules;
mod source;
mod sources;
mod tc;
mod trace;
mod verdict;
mod walk;
mod xfrm;
mod xtables;

pub(crate) use monitor::{Policies, PolicyView};
pub use obstacle::Obstacle;
pub(crate) use verdict::{CheckedSocket, Cleared, PolicyVerdict};
