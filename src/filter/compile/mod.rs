//! Turning a filter into an XDP program of its own.
//!
//! It does what the general program in bpf/ does with the filter's table, and uses the same maps.
//! `graph` makes the rules a graph of single checks. `parser` emits code that reads only the headers
//! which that graph looks at, and `nodes` the code of the graph itself, with `arithmetic` for formulas.
//!
//! The verifier must take the program without `CAP_PERFMON`, so it has no loop and no variable
//! offset. Formulas aside, it also avoids the stack, since each store there would get a speculation barrier.

mod arithmetic;
mod assembler;
mod by_queue;
mod check;
mod graph;
mod hints;
mod interpreter;
mod nodes;
mod parser;
mod registers;
mod target;

use std::sync::Arc;

use libbpf_rs::libbpf_sys::bpf_insn;

pub(crate) use self::by_queue::by_queue;
use self::graph::Graph;
pub(crate) use self::interpreter::Interpreter;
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

    /// The same, to be run in this process.
    pub(crate) fn interpreter(&self) -> Option<Interpreter> {
        let (sets, verdicts) = (self.sets(), vec![Verdict::Pass; self.actions().count()]);
        let id = |set: &Arc<Set>| 2 * sets.iter().position(|&it| it == set).unwrap_or(0) as u32;
        let code = self.compile(&verdicts, &id, &interpreter::TARGET)?;
        Some(Interpreter::new(code, sets.iter().flat_map(|set| set.keys(id(set)))))
    }
}
