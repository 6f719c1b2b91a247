//! The program that gives each packet to the program of its queue.

use std::os::fd::RawFd;

use libbpf_rs::libbpf_sys::{self as sys, bpf_insn};

use super::assembler::Assembler;
use super::registers::{R0, R1, R2, R3, context};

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
