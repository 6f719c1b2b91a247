//! Kernel structs, and one small function for each system call. `xsk` is the place to start.
//!
//! | Subject | Files |
//! |---|---|
//! | AF_XDP | `xsk` has the calls, `abi` the structs, and `mapping` the memory of UMEMs and rings |
//! | BPF | `bpf` loads and attaches; `bpf_object` and `bpf_padding` bind programs to a device; `bpf_map` and `bpf_program` work on what others may have made |
//! | Interfaces | `netlink`, `ethtool`, `sysfs`, `membership`, `tun`, `namespace` |
//! | Other sockets | `sock` opens them and has their options; `packet_socket`; `rights` and `messages` have control messages |
//! | The process | `process` has the check for a fork, and `thread` the handle of a background thread; `closing` closes things without blocking; `affinity`, `capabilities`, `poll`, `epoll`, `cpu`, `random` |
//! | The firewall | `iptables` |
//!
//! Each kind of call has one library: rustix for sockets, capabilities and mounts; socket2 for socket
//! options; nix for waiting, timers, scheduling, mappings, signals and control messages. Where that
//! library lacks a call, another serves, and libc last of all.

#![allow(unsafe_code)]

pub(crate) mod abi;
pub(crate) mod affinity;
pub(crate) mod bpf;
pub(crate) mod bpf_map;
pub(crate) mod bpf_object;
mod bpf_padding;
pub(crate) mod bpf_program;
pub(crate) mod capabilities;
pub(crate) mod closing;
pub(crate) mod cpu;
pub(crate) mod epoll;
pub(crate) mod ethtool;
#[cfg(feature = "udp")]
pub(crate) mod iptables;
pub(crate) mod mapping;
pub(crate) mod membership;
#[cfg(feature = "route")]
#[cfg_attr(not(feature = "udp"), expect(dead_code, reason = "a router only sends single packets"))]
pub(crate) mod messages;
pub(crate) mod namespace;
pub(crate) mod netlink;
pub(crate) mod packet_socket;
pub(crate) mod poll;
pub(crate) mod process;
#[cfg(feature = "udp")]
pub(crate) mod random;
pub(crate) mod rights;
pub(crate) mod sock;
pub(crate) mod sysfs;
pub(crate) mod thread;
pub(crate) mod tun;
pub(crate) mod xsk;
