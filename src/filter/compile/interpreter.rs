//! Running a compiled program in this process, so that a filter means the same here as in the kernel.
//!
//! It knows only the instructions and helpers that the compiler emits for a filter that passes everything.
//! A pointer is the number of an area in the bits from [`AREA`] on, and an offset into that.

use std::sync::Arc;

use libbpf_rs::libbpf_sys::{self as sys, bpf_insn};

use super::registers::context;
use super::{CompileTarget, HintSources};
use crate::filter::{LookupSet, SetMember};

const AREA: u32 = 24;
const PACKET: u64 = 1 << AREA;
const CONTEXT: u64 = 2 << AREA;
const STACK: u64 = 3 << AREA;
const HITS: u64 = 4 << AREA;
const STACK_BYTES: usize = 512;

/// Numbers stand in for the maps' descriptors.
pub(super) const TARGET: CompileTarget = CompileTarget {
    settings: 0,
    sockets: 0,
    sets: 1,
    hits: 2,
    unclaimed: 0,
    generation: 0,
    sockets_per_queue: 1,
    hints: HintSources { hash: None, timestamp: None, vlan: None, headers: false, arrival: false },
};

#[derive(Debug)]
pub(crate) struct Interpreter {
    code: Vec<bpf_insn>,
    /// The id of each is twice its index.
    sets: Vec<Arc<LookupSet>>,
}

/// A pointer's area, and its offset into that area.
fn split(pointer: u64) -> (u64, usize) {
    let offset = pointer % (1 << AREA);
    (pointer - offset, offset as usize)
}

fn width(code: u32) -> usize {
    match code & 0x18 {
        sys::BPF_B => 1,
        sys::BPF_H => 2,
        sys::BPF_W => 4,
        _ => 8,
    }
}

/// What a load of these `bytes` gives.
fn number(bytes: &[u8]) -> u64 {
    let append = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
    if cfg!(target_endian = "big") {
        bytes.iter().fold(0, append)
    } else {
        bytes.iter().rfold(0, append)
    }
}

fn calculate(op: u32, left: u64, right: u64) -> u64 {
    match op {
        sys::BPF_ADD => left.wrapping_add(right),
        sys::BPF_SUB => left.wrapping_sub(right),
        sys::BPF_MUL => left.wrapping_mul(right),
        sys::BPF_DIV => left / right,
        sys::BPF_MOD => left % right,
        sys::BPF_XOR => left ^ right,
        sys::BPF_OR => left | right,
        sys::BPF_AND => left & right,
        sys::BPF_LSH => left << right,
        sys::BPF_RSH => left >> right,
        sys::BPF_MOV => right,
        _ => unreachable!("the assembler has no operation {op:#x}"),
    }
}

fn is_jump_taken(op: u32, left: u64, right: u64) -> bool {
    match op {
        sys::BPF_JA => true,
        sys::BPF_JEQ => left == right,
        sys::BPF_JNE => left != right,
        sys::BPF_JGT => left > right,
        sys::BPF_JGE => left >= right,
        sys::BPF_JLT => left < right,
        sys::BPF_JLE => left <= right,
        sys::BPF_JSET => left & right != 0,
        _ => unreachable!("the assembler has no jump {op:#x}"),
    }
}

impl Interpreter {
    pub(super) fn new(code: Vec<bpf_insn>, sets: Vec<Arc<LookupSet>>) -> Self {
        Self { code, sets }
    }

    fn has_member(&self, key: &[u8; 24]) -> bool {
        let (id, wanted) = SetMember::of_key(key);
        self.sets[id as usize / 2].covers(wanted)
    }

    /// The number of the verdict that the program counts, or `None` if it gives up on the packet.
    pub(crate) fn run(&self, packet: &[u8]) -> Option<usize> {
        // A pointer to the packet's end must stay in the packet's area.
        let packet = &packet[..packet.len().min(1 << (AREA - 1))];
        let mut stack = [0_u8; STACK_BYTES];
        let mut registers = [0_u64; 11];
        registers[1] = CONTEXT;
        registers[10] = STACK + STACK_BYTES as u64;
        let mut at = 0;
        loop {
            let instruction = self.code[at];
            let code = u32::from(instruction.code);
            let class = code & 0x07;
            let op = code & 0xf0;
            let to = usize::from(instruction.dst_reg());
            let left = registers[to];
            let source = registers[usize::from(instruction.src_reg())];
            let right = if code & sys::BPF_X != 0 { source } else { instruction.imm as u64 };
            let is_32_bits = matches!(class, sys::BPF_ALU | sys::BPF_JMP32);
            let mask = if is_32_bits { u64::from(u32::MAX) } else { u64::MAX };
            let place = |base: u64| split(base.wrapping_add_signed(instruction.off.into()));
            at += 1;
            match (class, op) {
                // A 64-bit constant takes two instructions.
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
                (_, sys::BPF_CALL) => {
                    registers[0] =
                        self.call(instruction.imm as u32, &registers, packet, &mut stack)?;
                }
                _ => {
                    if is_jump_taken(op, left & mask, right & mask) {
                        at = at.wrapping_add_signed(instruction.off.into());
                    }
                }
            }
        }
    }

    /// What `helper` returns for the arguments in `registers`.
    fn call(
        &self,
        helper: u32,
        registers: &[u64; 11],
        packet: &[u8],
        stack: &mut [u8],
    ) -> Option<u64> {
        let offset_in = |register: usize| split(registers[register]).1;
        match helper {
            sys::BPF_FUNC_xdp_get_buff_len => Some(packet.len() as u64),
            sys::BPF_FUNC_xdp_load_bytes => {
                let from = offset_in(2);
                let to = offset_in(3);
                let len = offset_in(4);
                // The kernel also refuses an offset beyond 16 bits.
                if from > u16::MAX.into() || from + len > packet.len() {
                    return Some(1);
                }
                stack[to..][..len].copy_from_slice(&packet[from..][..len]);
                Some(0)
            }
            // What is left is `bpf_map_lookup_elem`, on the counters or on the sets.
            _ if registers[1] == TARGET.hits as u64 => Some(HITS),
            _ => {
                let key = stack[offset_in(2)..].first_chunk()?;
                Some(self.has_member(key).into())
            }
        }
    }
}
