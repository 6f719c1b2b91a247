//! The code of the graph's nodes: checks, counters and actions.

use std::collections::BTreeMap;

use libbpf_rs::libbpf_sys as sys;

use super::CompileTarget;
use super::assembler::{Assembler, If, JumpLabel, Op, Register};
use super::check::{BranchCheck, Family, MaskedValue, ValuePlace};
use super::graph::{Graph, Node, NodeId};
use super::registers::{CONTEXT, FOUND, HITS, NETWORK, R0, R1, R2, R3, R4, STACK, context, word};
use super::{arithmetic, hints};
use crate::filter::step::{FlowEnd, found};

/// Where `struct settings` has the numbers 0 and 1, for lookups to point to.
const KEYS: u32 = 8;
/// Up to this many ranges of one value are tried in turn. More are searched by halves.
const LONGEST_SCAN: usize = 3;

/// A range of numbers, and the node that it leads to.
#[derive(Clone, Copy)]
struct Case {
    first: u32,
    last: u32,
    yes: NodeId,
}

pub(super) struct Emitter<'a> {
    pub(super) code: Assembler,
    pub(super) graph: &'a Graph,
    pub(super) target: &'a CompileTarget,
    /// Gives the packet to the kernel, uncounted.
    pub(super) give_up: JumpLabel,
    /// For each node, where its code starts.
    labels: Vec<JumpLabel>,
    /// For each node, how many others lead to it.
    predecessors: Vec<u32>,
    /// The nodes that are jumped to, and may have no code yet.
    pending: Vec<NodeId>,
}

impl<'a> Emitter<'a> {
    /// Starts the program: it sets `CONTEXT` and `HITS`.
    pub(super) fn new(graph: &'a Graph, target: &'a CompileTarget) -> Self {
        let mut code = Assembler::default();
        let predecessors = graph.predecessors();
        let labels = predecessors.iter().map(|_| code.label()).collect();
        let give_up = code.label();
        let mut emitter =
            Self { code, graph, target, give_up, labels, predecessors, pending: vec![] };
        emitter.code.set(CONTEXT, R1);
        emitter.look_up(target.hits, target.generation, give_up);
        emitter.code.set(HITS, R0);
        emitter
    }

    /// Ends the program.
    pub(super) fn close(&mut self) {
        self.code.place(self.give_up);
        self.answer(sys::XDP_PASS);
    }

    /// Goes on at a node. If it has no code yet, its code comes right here, so that no jump is taken.
    pub(super) fn enter(&mut self, id: NodeId) {
        self.goto(id);
        while let Some(id) = self.pending.pop() {
            if !self.code.is_placed(self.labels[id]) {
                self.code.place(self.labels[id]);
                self.emit(id);
            }
        }
    }

    fn label_of(&mut self, id: NodeId) -> JumpLabel {
        self.pending.push(id);
        self.labels[id]
    }

    fn goto(&mut self, id: NodeId) {
        let label = self.label_of(id);
        self.code.goto(label);
    }

    fn emit(&mut self, id: NodeId) {
        match *self.graph.node(id) {
            Node::Branch { ref check, yes, no } => self.branch(check, yes, no),
            Node::Count { number, then } => {
                self.increment(HITS, 8 * number as i16);
                self.goto(then);
            }
            Node::Slot { slot, then } => {
                self.first_key_of_queue();
                if slot > 0 {
                    self.code.op32(Op::Add, R2, slot);
                }
                self.goto(then);
            }
            Node::Hash { family, then } => {
                self.first_key_of_queue();
                self.add_slot_of_flow(family);
                self.goto(then);
            }
            Node::Deliver => self.deliver(),
            Node::Pass => self.answer(sys::XDP_PASS),
            Node::Drop => self.answer(sys::XDP_DROP),
            Node::Reflect => self.reflect(),
            Node::Redirect { ifindex } => {
                self.code.op32(Op::Move, R1, ifindex);
                self.code.set(R2, 0);
                self.code.call(sys::BPF_FUNC_redirect);
                self.code.exit();
            }
        }
    }

    fn branch(&mut self, check: &BranchCheck, yes: NodeId, no: NodeId) {
        match *check {
            BranchCheck::Flag(bit) => {
                let yes = self.label_of(yes);
                self.code.jump32(FOUND, If::Shares, bit, yes);
                self.goto(no);
            }
            BranchCheck::Within(value, ref range) => {
                let case = Case { first: *range.start(), last: *range.end(), yes };
                let (cases, no) = self.cases(value, case, no);
                let no = self.label_of(no);
                self.read(value, no);
                self.search(&cases, no);
            }
            BranchCheck::AddressIn { set, at, bytes: 16 } => {
                self.code.load(R3, 8, NETWORK, at);
                self.code.load(R4, 8, NETWORK, at + 8);
                self.look_up_member(set, 128, yes, no);
            }
            BranchCheck::AddressIn { set, at, .. } => {
                self.code.load(R0, 4, NETWORK, at);
                self.code.swap_order(R0, 4);
                self.look_up_number(set, 32, yes, no);
            }
            BranchCheck::MacIn { set, at } => {
                self.find_start(R3, at + 6, self.give_up);
                self.code.load(R0, 4, R3, at);
                self.code.swap_order(R0, 4);
                self.code.op(Op::ShiftLeft, R0, 16);
                self.code.load(R3, 2, R3, at + 4);
                self.code.swap_order(R3, 2);
                self.code.op(Op::Add, R0, R3);
                self.look_up_number(set, 48, yes, no);
            }
            BranchCheck::PortIn { set, end } => {
                self.read(MaskedValue::port(end), self.give_up);
                self.look_up_number(set, 16, yes, no);
            }
            BranchCheck::Holds { ref formula, header_len } => {
                let yes = self.label_of(yes);
                let no = self.label_of(no);
                arithmetic::emit(&mut self.code, formula, header_len, [yes, no]);
            }
        }
    }

    /// Gathers the checks of `value` that follow one another from `no` on, as a list of ports or
    /// hosts gives them. Returns their ranges in order, and where to go if none holds.
    fn cases(&self, value: MaskedValue, case: Case, mut no: NodeId) -> (Vec<Case>, NodeId) {
        let mut cases = BTreeMap::from([(case.first, case)]);
        // A node that others lead to as well gets code of its own, and taking it would repeat that.
        while let Node::Branch { check: BranchCheck::Within(of, range), yes, no: next } =
            self.graph.node(no)
            && *of == value
            && self.predecessors[no] == 1
        {
            let case = Case { first: *range.start(), last: *range.end(), yes: *yes };
            match cases.range(..=case.last).next_back() {
                // An earlier range covers this one, which therefore never holds.
                Some((_, earlier)) if earlier.first <= case.first && case.last <= earlier.last => {}
                // The two overlap in part, so their order matters.
                Some((_, earlier)) if case.first <= earlier.last => break,
                _ => {
                    cases.insert(case.first, case);
                }
            }
            no = *next;
        }
        (cases.into_values().collect(), no)
    }

    /// Finds R0 among `cases`.
    fn search(&mut self, cases: &[Case], no: JumpLabel) {
        if cases.len() > LONGEST_SCAN {
            let (lower, upper) = cases.split_at(cases.len() / 2);
            let above = self.code.label();
            self.code.jump32(R0, If::AtLeast, upper[0].first, above);
            self.search(lower, no);
            self.code.place(above);
            self.search(upper, no);
            return;
        }
        for (index, &Case { first, last, yes }) in cases.iter().enumerate() {
            let is_last = index + 1 == cases.len();
            let yes = self.label_of(yes);
            if first == last && !is_last {
                self.code.jump32(R0, If::Equal, first, yes);
                continue;
            }
            let next = if is_last { no } else { self.code.label() };
            if first == last {
                self.code.jump32(R0, If::Unequal, first, next);
            } else {
                self.code.jump32(R0, If::Below, first, no);
                self.code.jump32(R0, If::Above, last, next);
            }
            self.code.goto(yes);
            if !is_last {
                self.code.place(next);
            }
        }
    }

    /// Puts `value` in R0. Each check reads afresh: of a number kept in a register the verifier
    /// would learn more at each rule, and go through the later rules again for each thing learnt.
    fn read(&mut self, MaskedValue { place, mask }: MaskedValue, too_short: JumpLabel) {
        let width = match place {
            ValuePlace::Link { at, bytes } => {
                self.find_start(R0, at + i16::from(bytes), too_short);
                self.code.load(R0, bytes, R0, at);
                8 * bytes
            }
            ValuePlace::Network { at, bytes } => {
                self.code.load(R0, bytes, NETWORK, at);
                8 * bytes
            }
            ValuePlace::Found { shift } => {
                self.code.set(R0, FOUND);
                if shift > 0 {
                    self.code.op(Op::ShiftRight, R0, u32::from(shift));
                }
                64 - shift
            }
        };
        if mask.count_ones() < width.into() {
            self.code.op32(Op::And, R0, mask);
        }
    }

    /// Points `to` at the packet, if that has `len` bytes. It changes R1 and R2.
    fn find_start(&mut self, to: Register, len: i16, too_short: JumpLabel) {
        self.code.load(to, 4, CONTEXT, context::DATA);
        self.code.load(R1, 4, CONTEXT, context::DATA_END);
        self.code.set_sum(R2, to, len.into());
        self.code.jump(R2, If::Above, R1, too_short);
    }

    /// Looks for R0, a number of `bits` bits, in a set.
    fn look_up_number(&mut self, set: u32, bits: u32, yes: NodeId, no: NodeId) {
        self.code.set(R3, R0);
        self.code.op(Op::ShiftLeft, R3, 64 - bits);
        self.code.swap_order(R3, 8);
        self.code.set(R4, 0);
        self.look_up_member(set, bits, yes, no);
    }

    /// Looks for the first `bits` of the bytes in R3 and R4 in a set.
    fn look_up_member(&mut self, set: u32, bits: u32, yes: NodeId, no: NodeId) {
        // `struct member`, in whole stack slots: Linux 6.1 refuses to change a part of one.
        let head = [u32::BITS + bits, set].map(u32::to_ne_bytes);
        self.code.set_bytes(R0, head.as_flattened().try_into().expect("it has eight bytes"));
        for (register, at) in [(R0, -24), (R3, -16), (R4, -8)] {
            self.code.store(register, 8, STACK, at);
        }
        self.code.set_map(R1, self.target.sets);
        self.code.set_sum(R2, STACK, -24);
        self.code.call(sys::BPF_FUNC_map_lookup_elem);
        let no = self.label_of(no);
        self.code.jump(R0, If::Equal, 0, no);
        self.goto(yes);
    }

    /// Points R0 at entry 0 or 1 of an array.
    fn look_up(&mut self, map: i32, key: u32, missing: JumpLabel) {
        self.code.set_map(R1, map);
        self.code.set_map_value(R2, self.target.settings, KEYS + 4 * key);
        self.code.call(sys::BPF_FUNC_map_lookup_elem);
        self.code.jump(R0, If::Equal, 0, missing);
    }

    fn increment(&mut self, counters: Register, at: i16) {
        self.code.load(R1, 8, counters, at);
        self.code.op(Op::Add, R1, 1);
        self.code.store(R1, 8, counters, at);
    }

    /// Puts in R2 the socket map's key for slot 0 of the packet's queue.
    fn first_key_of_queue(&mut self) {
        self.code.load(R2, 4, CONTEXT, context::RX_QUEUE_INDEX);
        if self.target.sockets_per_queue > 1 {
            self.code.op32(Op::Multiply, R2, self.target.sockets_per_queue);
        }
    }

    /// Adds to R2 the slot that `flow_hash` of bpf/steer.h gives, so that a flow stays with its
    /// socket when the general program replaces this one.
    fn add_slot_of_flow(&mut self, family: Family) {
        let with_ports = self.code.label();
        let summed = self.code.label();
        self.code.set(R3, 0);
        for end in [FlowEnd::Source, FlowEnd::Destination] {
            let (start, len) = family.address(end);
            for at in (start..start + i16::from(len)).step_by(2) {
                self.code.load(R0, 2, NETWORK, at);
                self.code.op(Op::Add, R3, R0);
            }
        }
        self.code.jump32(FOUND, If::Shares, u32::from(found::PORTS) << word::FLAGS, with_ports);
        self.code.goto(summed);
        self.code.place(with_ports);
        for end in [FlowEnd::Source, FlowEnd::Destination] {
            self.read(MaskedValue::port(end), self.give_up);
            self.code.op(Op::Add, R3, R0);
        }
        self.code.place(summed);
        self.code.op32(Op::Multiply, R3, 0x9e37_79b1_u32);
        self.code.op(Op::Multiply, R3, self.target.sockets_per_queue);
        self.code.op(Op::ShiftRight, R3, 32);
        self.code.op32(Op::Add, R2, R3);
    }

    /// R2 has the socket's key.
    fn deliver(&mut self) {
        let unclaimed = self.code.label();
        self.code.set_map(R1, self.target.sockets);
        self.code.set(R3, sys::XDP_PASS);
        self.code.call(sys::BPF_FUNC_redirect_map);
        self.code.jump32(R0, If::Unequal, sys::XDP_REDIRECT, unclaimed);
        if self.target.hints.are_written() {
            hints::emit(&mut self.code, self.target.hints);
        }
        self.answer(sys::XDP_REDIRECT);
        self.code.place(unclaimed);
        self.look_up(self.target.unclaimed, 0, self.give_up);
        self.increment(R0, 0);
        self.answer(sys::XDP_PASS);
    }

    /// Swaps the two Ethernet addresses, and sends the packet back.
    fn reflect(&mut self) {
        self.find_start(R0, 12, self.give_up);
        for at in [0, 2, 4] {
            self.code.load(R1, 2, R0, at);
            self.code.load(R2, 2, R0, at + 6);
            self.code.store(R2, 2, R0, at);
            self.code.store(R1, 2, R0, at + 6);
        }
        self.answer(sys::XDP_TX);
    }

    fn answer(&mut self, action: u32) {
        self.code.set(R0, action);
        self.code.exit();
    }
}
