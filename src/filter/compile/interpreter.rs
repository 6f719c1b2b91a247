//! Running a compiled program in this process, so that a filter means the same here as in the kernel.
//!
//! It knows only the instructions and helpers that the compiler emits for a filter that passes everything.
//! A pointer is the number of an area in the bits from [`AREA`] on, and an offset into that.

use std::collections::{BTreeSet, HashSet};

use libbpf_rs::libbpf_sys::{self as sys, bpf_insn};

use super::assembler::{If, Op};
use super::registers::context;
use super::target::{Hints, Target};
use crate::filter::prefix::mask;

const AREA: u32 = 24;
const PACKET: u64 = 1 << AREA;
const CONTEXT: u64 = 2 << AREA;
const STACK: u64 = 3 << AREA;
const HITS: u64 = 4 << AREA;
const STACK_BYTES: usize = 512;

/// Numbers stand in for the maps' descriptors.
pub(super) const TARGET: Target = Target {
    settings: 0,
    sockets: 0,
    sets: 1,
    hits: 2,
    unclaimed: 0,
    generation: 0,
    sockets_per_queue: 1,
    hints: Hints {
        hash: None,
        timestamp: None,
        vlan: None,
        headers: false,
        arrival: false,
        untagged_only: None,
    },
};

#[derive(Debug)]
pub(crate) struct Interpreter {
    code: Vec<bpf_insn>,
    /// What the kernel's trie would have: the set's id, the length of a prefix, and the prefix.
    members: HashSet<(u32, u32, u128)>,
    /// The first two of those.
    lengths: BTreeSet<(u32, u32)>,
}

/// Splits a `struct member`.
fn member(key: &[u8; 24]) -> (u32, u32, u128) {
    let word = |at: usize| u32::from_ne_bytes(std::array::from_fn(|n| key[at + n]));
    (word(4), word(0) - u32::BITS, u128::from_be_bytes(std::array::from_fn(|n| key[8 + n])))
}

fn prefix(address: u128, bits: u32) -> u128 {
    address & mask(bits as u8)
}

fn width(code: u32) -> usize {
    match code & 0x18 {
        sys::BPF_B => 1,
        sys::BPF_H => 2,
        sys::BPF_W => 4,
        _ => 8,
    }
}

fn number(bytes: &[u8]) -> u64 {
    let append = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
    if cfg!(target_endian = "big") {
        bytes.iter().fold(0, append)
    } else {
        bytes.iter().rfold(0, append)
    }
}

fn calculate(op: u32, left: u64, right: u64) -> u64 {
    let is = |known: Op| op == known as u32;
    match () {
        () if is(Op::Add) => left.wrapping_add(right),
        () if is(Op::Multiply) => left.wrapping_mul(right),
        () if is(Op::Subtract) => left.wrapping_sub(right),
        () if is(Op::Divide) => left / right,
        () if is(Op::Remainder) => left % right,
        () if is(Op::Xor) => left ^ right,
        () if is(Op::Or) => left | right,
        () if is(Op::And) => left & right,
        () if is(Op::ShiftLeft) => left << right,
        () if is(Op::ShiftRight) => left >> right,
        () if is(Op::Move) => right,
        () => unreachable!("the assembler has no operation {op:#x}"),
    }
}

fn holds(op: u32, left: u64, right: u64) -> bool {
    let is = |known: If| op == known as u32;
    match () {
        () if op == sys::BPF_JA => true,
        () if is(If::Equal) => left == right,
        () if is(If::Unequal) => left != right,
        () if is(If::Above) => left > right,
        () if is(If::AtLeast) => left >= right,
        () if is(If::Below) => left < right,
        () if is(If::AtMost) => left <= right,
        () if is(If::Shares) => left & right != 0,
        () => unreachable!("the assembler has no jump {op:#x}"),
    }
}

impl Interpreter {
    pub(super) fn new(code: Vec<bpf_insn>, keys: impl Iterator<Item = [u8; 24]>) -> Self {
        let members: HashSet<_> = keys
            .map(|key| member(&key))
            .map(|(set, bits, it)| (set, bits, prefix(it, bits)))
            .collect();
        Self { code, lengths: members.iter().map(|&(set, bits, _)| (set, bits)).collect(), members }
    }

    fn has_member(&self, key: &[u8; 24]) -> bool {
        let (set, longest, address) = member(key);
        let mut lengths = self.lengths.range((set, 0)..=(set, longest));
        lengths.any(|&(_, bits)| self.members.contains(&(set, bits, prefix(address, bits))))
    }

    /// The number of the verdict that the program counts, or `None` if it gives up on the packet.
    pub(crate) fn run(&self, packet: &[u8]) -> Option<usize> {
        let packet = &packet[..packet.len().min(1 << (AREA - 1))];
        let (mut registers, mut stack, mut at) = ([0_u64; 11], [0_u8; STACK_BYTES], 0_usize);
        (registers[1], registers[10]) = (CONTEXT, STACK + STACK_BYTES as u64);
        let split = |pointer: u64| (pointer >> AREA << AREA, (pointer % (1 << AREA)) as usize);
        loop {
            let instruction = self.code[at];
            let (code, to) = (u32::from(instruction.code), usize::from(instruction.dst_reg()));
            let (class, op) = (code & 0x07, code & 0xf0);
            let (left, source) = (registers[to], registers[usize::from(instruction.src_reg())]);
            let right = if code & sys::BPF_X != 0 { source } else { instruction.imm as u64 };
            let mask =
                if [sys::BPF_ALU, sys::BPF_JMP32].contains(&class) { 0xffff_ffff } else { !0 };
            let place = |base: u64| split(base.wrapping_add_signed(instruction.off.into()));
            at += 1;
            match (class, op) {
                (sys::BPF_LD, _) => {
                    registers[to] =
                        u64::from(instruction.imm as u32) | (self.code[at].imm as u64) << 32;
                    at += 1;
                }
                (sys::BPF_LDX, _) => {
                    registers[to] = match place(source) {
                        (PACKET, offset) => number(packet.get(offset..offset + width(code))?),
                        (STACK, offset) => number(&stack[offset..][..width(code)]),
                        (CONTEXT, _) if instruction.off == context::DATA => PACKET,
                        (CONTEXT, _) if instruction.off == context::DATA_END => {
                            PACKET + packet.len() as u64
                        }
                        _ => 0,
                    };
                }
                (sys::BPF_STX, _) => match place(left) {
                    (HITS, offset) => return Some(offset / size_of::<u64>()),
                    (_, offset) => stack[offset..][..8].copy_from_slice(&source.to_ne_bytes()),
                },
                (sys::BPF_ALU, sys::BPF_END) => {
                    registers[to] = number(&left.to_be_bytes()[8 - instruction.imm as usize / 8..]);
                }
                (sys::BPF_ALU | sys::BPF_ALU64, _) => {
                    registers[to] = calculate(op, left & mask, right & mask) & mask;
                }
                (_, sys::BPF_EXIT) => return None,
                (_, sys::BPF_CALL) if right == sys::BPF_FUNC_xdp_get_buff_len.into() => {
                    registers[0] = packet.len() as u64;
                }
                (_, sys::BPF_CALL) if right == sys::BPF_FUNC_xdp_load_bytes.into() => {
                    let [from, to, len] = [2, 3, 4].map(|at| split(registers[at]).1);
                    let bytes = packet.get(from..from + len).filter(|_| from <= u16::MAX.into());
                    bytes.inspect(|bytes| stack[to..][..len].copy_from_slice(bytes));
                    registers[0] = bytes.is_none().into();
                }
                (_, sys::BPF_CALL) if registers[1] == TARGET.hits as u64 => registers[0] = HITS,
                (_, sys::BPF_CALL) => {
                    registers[0] =
                        self.has_member(stack[split(registers[2]).1..].first_chunk()?).into();
                }
                _ if holds(op, left & mask, right & mask) => {
                    at = at.wrapping_add_signed(instruction.off.into());
                }
                _ => {}
            }
        }
    }
}
