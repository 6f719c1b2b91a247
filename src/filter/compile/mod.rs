//! Turning a filter into an XDP program of its own.
//!
//! That program does what the general one in bpf/ does with the filter's table, and uses the same maps.
//! Start with [`Filter::compile`].
//!
//! - `check` cuts each step into single checks, and `graph` makes the rules a graph of them.
//! - `parser` emits code that reads only the headers which that graph looks at.
//! - `nodes` emits the code of the graph itself, with `arithmetic` for formulas and `hints` for hints.
//! - `assembler` collects the instructions, and `registers` says what is kept where.
//! - `interpreter` runs the result in this process.
//!
//! The verifier must take the program without `CAP_PERFMON`, so it has no loop and no variable
//! offset. Formulas aside, it also avoids the stack, since each store there would get a speculation barrier.

mod arithmetic;
mod assembler;
mod check;
mod graph;
mod hints;
mod interpreter;
mod nodes;
mod parser;
mod registers;

use std::os::fd::RawFd;
use std::sync::Arc;

use libbpf_rs::libbpf_sys::{self as sys, bpf_insn};

use self::assembler::Assembler;
use self::graph::Graph;
pub(super) use self::interpreter::Interpreter;
use self::nodes::Emitter;
use self::registers::{R0, R1, R2, R3, context};
use super::table::ResolvedAction;
use super::{Filter, LookupSet};

/// What a program is compiled for, apart from its filter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CompileTarget {
    // The maps of bpf/steer.h and bpf/rules.h.
    pub(crate) settings: RawFd,
    pub(crate) sockets: RawFd,
    pub(crate) sets: RawFd,
    pub(crate) hits: RawFd,
    pub(crate) unclaimed: RawFd,
    /// Which entry of `hits` to count in.
    pub(crate) generation: u32,
    pub(crate) sockets_per_queue: u32,
    pub(crate) hints: HintSources,
}

/// The hints to write. Each from the driver has the BTF id of the kernel function that fetches it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct HintSources {
    pub(crate) hash: Option<u32>,
    pub(crate) timestamp: Option<u32>,
    pub(crate) vlan: Option<u32>,
    pub(crate) headers: bool,
    pub(crate) arrival: bool,
}

impl HintSources {
    fn are_written(&self) -> bool {
        *self != Self::default()
    }
}

impl Filter {
    /// The program for a filter that has passed its [`check`](Self::check), or `None` if it would be
    /// too long for BPF's jumps.
    pub(crate) fn compile(
        &self,
        verdicts: &[ResolvedAction],
        set_id: &dyn Fn(&Arc<LookupSet>) -> u32,
        target: &CompileTarget,
    ) -> Option<Vec<bpf_insn>> {
        let graph = Graph::new(self, verdicts, set_id, target);
        let mut emitter = Emitter::new(&graph, target);
        parser::emit(&mut emitter);
        emitter.code.finish()
    }

    /// The filter's program, to be run in this process.
    pub(super) fn interpreter(&self) -> Option<Interpreter> {
        // The interpreter stops at the rule's counter, so the actions do not matter.
        let verdicts = vec![ResolvedAction::Pass; self.actions().count()];
        let sets = self.sets();
        let set_id = |set: &Arc<LookupSet>| {
            let index = sets.iter().position(|&known| known == set).unwrap_or(0);
            2 * index as u32
        };
        let code = self.compile(&verdicts, &set_id, &interpreter::TARGET)?;
        Some(Interpreter::new(code, sets.into_iter().cloned().collect()))
    }
}

/// The program that gives each packet to the program of its queue.
///
/// `programs` is a `PROG_ARRAY`. The kernel gets the packets of a queue that has no entry.
pub(crate) fn by_queue(programs: RawFd) -> Vec<bpf_insn> {
    let mut code = Assembler::default();
    code.set_map(R2, programs);
    code.load(R3, 4, R1, context::RX_QUEUE_INDEX);
    code.call(sys::BPF_FUNC_tail_call);
    code.set(R0, sys::XDP_PASS);
    code.exit();
    code.finish().expect("it has no jump")
}
