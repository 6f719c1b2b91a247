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
mod target;

use std::sync::Arc;

use libbpf_rs::libbpf_sys::bpf_insn;

use self::graph::Graph;
use self::nodes::Emitter;
pub(crate) use self::target::{Hints, Target};
use super::table::Verdict;
use super::{Filter, Set};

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
