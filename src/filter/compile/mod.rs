//! Turning a filter into an XDP program of its own.
//!
//! It does what the general program in bpf/ does with the filter's table, and uses the same maps.
//! `graph` makes the rules a graph of single checks. `parser` emits code that reads only the headers
//! which that graph looks at, and `nodes` the code of the graph itself.
//!
//! The verifier must take the program without `CAP_PERFMON`, so it has no loop and no variable
//! offset. It also avoids the stack, since each store there would get a speculation barrier.

mod assembler;
mod check;
mod graph;
mod hints;
mod nodes;
mod parser;
mod registers;

use std::os::fd::RawFd;
use std::sync::Arc;

use libbpf_rs::libbpf_sys::bpf_insn;

use self::graph::Graph;
use self::nodes::Emitter;
use super::table::Verdict;
use super::{Filter, Set};

/// What a program is compiled for, apart from its filter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    // The maps of bpf/steer.h and bpf/rules.h.
    pub(crate) settings: RawFd,
    pub(crate) sockets: RawFd,
    pub(crate) sets: RawFd,
    pub(crate) hits: RawFd,
    pub(crate) unclaimed: RawFd,
    /// Which entry of `hits` to count in.
    pub(crate) generation: u32,
    pub(crate) sockets_per_queue: u32,
    pub(crate) hints: Hints,
}

/// The hints to write. Each from the driver has the BTF id of the kernel function that fetches it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Hints {
    pub(crate) hash: Option<u32>,
    pub(crate) timestamp: Option<u32>,
    pub(crate) vlan: Option<u32>,
    pub(crate) headers: bool,
}

impl Filter {
    /// The program for a filter that has passed its [`check`](Self::check), or `None` if it would be
    /// too long for BPF's jumps.
    pub(crate) fn compile(
        &self,
        verdicts: &[Verdict],
        set_id: &dyn Fn(&Arc<Set>) -> u32,
        target: &Target,
    ) -> Option<Vec<bpf_insn>> {
        let graph = Graph::new(self, verdicts, set_id, target);
        let mut emitter = Emitter::new(&graph, target);
        parser::emit(&mut emitter);
        emitter.code.finish()
    }
}
