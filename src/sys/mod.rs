//! Kernel structs, and one small function for each system call.

#![allow(unsafe_code)]

pub(crate) mod abi;
pub(crate) mod bpf;
pub(crate) mod bpf_map;
pub(crate) mod bpf_program;
pub(crate) mod control;
pub(crate) mod cpu;
pub(crate) mod ethtool;
#[allow(dead_code, reason = "only the host's policy is read so")]
pub(crate) mod iptables;
pub(crate) mod mapping;
pub(crate) mod membership;
pub(crate) mod netlink;
pub(crate) mod packet_socket;
pub(crate) mod process;
pub(crate) mod rights;
pub(crate) mod sysfs;
pub(crate) mod xsk;
