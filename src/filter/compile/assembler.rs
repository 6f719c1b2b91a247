//! BPF instructions, with labels in place of jump distances.

use std::os::fd::RawFd;

use libbpf_rs::libbpf_sys::{self as sys, bpf_insn};

/// R0 holds a call's result and R1 to R5 its arguments. Only R6 and above survive a call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Register(pub(super) u8);

#[derive(Clone, Copy, Debug)]
pub(super) enum Operand {
    Register(Register),
    Number(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(number: i32) -> Self {
        Self::Number(number)
    }
}

impl From<u32> for Operand {
    fn from(number: u32) -> Self {
        Self::Number(number as i32)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Op {
    Add = 0x00,
    Subtract = 0x10,
    Multiply = 0x20,
    Divide = 0x30,
    Or = 0x40,
    And = 0x50,
    ShiftLeft = 0x60,
    ShiftRight = 0x70,
    Remainder = 0x90,
    Xor = 0xa0,
    Move = 0xb0,
}

/// How a jump compares. All are unsigned.
#[derive(Clone, Copy, Debug)]
pub(super) enum If {
    Equal = 0x10,
    Above = 0x20,
    AtLeast = 0x30,
    /// They have a bit in common.
    Shares = 0x40,
    Unequal = 0x50,
    Below = 0xa0,
    AtMost = 0xb0,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct JumpLabel(usize);

const GOTO: u8 = (sys::BPF_JMP | sys::BPF_JA) as u8;
const EXIT: u8 = (sys::BPF_JMP | sys::BPF_EXIT) as u8;

#[derive(Default)]
pub(super) struct Assembler {
    /// Each with the label that it may jump to.
    instructions: Vec<(bpf_insn, Option<JumpLabel>)>,
    /// Where each label is in `instructions`.
    places: Vec<Option<usize>>,
}

impl Assembler {
    pub(super) fn label(&mut self) -> JumpLabel {
        self.places.push(None);
        JumpLabel(self.places.len() - 1)
    }

    pub(super) fn place(&mut self, label: JumpLabel) {
        self.places[label.0] = Some(self.instructions.len());
    }

    pub(super) fn is_placed(&self, label: JumpLabel) -> bool {
        self.places[label.0].is_some()
    }

    fn push(&mut self, code: u32, to: Register, from: u8, off: i16, imm: i32) {
        let mut instruction = bpf_insn { code: code as u8, off, imm, ..bpf_insn::default() };
        instruction.set_dst_reg(to.0);
        instruction.set_src_reg(from);
        self.instructions.push((instruction, None));
    }

    fn binary(&mut self, code: u32, left: Register, right: Operand) {
        match right {
            Operand::Register(right) => self.push(code | sys::BPF_X, left, right.0, 0, 0),
            Operand::Number(right) => self.push(code | sys::BPF_K, left, 0, 0, right),
        }
    }

    /// On all 64 bits. A number is sign-extended.
    pub(super) fn op(&mut self, op: Op, to: Register, with: impl Into<Operand>) {
        self.binary(sys::BPF_ALU64 | op as u32, to, with.into());
    }

    /// On the low 32 bits. The others become zero.
    pub(super) fn op32(&mut self, op: Op, to: Register, with: impl Into<Operand>) {
        self.binary(sys::BPF_ALU | op as u32, to, with.into());
    }

    pub(super) fn set(&mut self, to: Register, value: impl Into<Operand>) {
        self.op(Op::Move, to, value);
    }

    pub(super) fn set_sum(&mut self, to: Register, base: Register, offset: i32) {
        self.set(to, base);
        self.op(Op::Add, to, offset);
    }

    /// Converts the low `bytes` between host and network order, and clears the others.
    pub(super) fn swap_order(&mut self, register: Register, bytes: i32) {
        self.push(sys::BPF_ALU | sys::BPF_END | sys::BPF_TO_BE, register, 0, 0, 8 * bytes);
    }

    pub(super) fn load(&mut self, to: Register, bytes: u8, base: Register, offset: i16) {
        self.push(sys::BPF_LDX | sys::BPF_MEM | width(bytes), to, base.0, offset, 0);
    }

    pub(super) fn store(&mut self, from: Register, bytes: u8, base: Register, offset: i16) {
        self.push(sys::BPF_STX | sys::BPF_MEM | width(bytes), base, from.0, offset, 0);
    }

    fn set_wide(&mut self, to: Register, kind: u32, low: i32, high: i32) {
        self.push(sys::BPF_LD | sys::BPF_IMM | sys::BPF_DW, to, kind as u8, 0, low);
        self.push(0, Register(0), 0, 0, high);
    }

    /// Sets `to` to what these bytes give when they are loaded from memory.
    pub(super) fn set_bytes(&mut self, to: Register, bytes: [u8; 8]) {
        let value = u64::from_ne_bytes(bytes);
        self.set_wide(to, 0, value as i32, (value >> 32) as i32);
    }

    pub(super) fn set_map(&mut self, to: Register, map: RawFd) {
        self.set_wide(to, sys::BPF_PSEUDO_MAP_FD, map, 0);
    }

    /// Points `to` into the only value of an array.
    pub(super) fn set_map_value(&mut self, to: Register, map: RawFd, offset: u32) {
        self.set_wide(to, sys::BPF_PSEUDO_MAP_VALUE, map, offset as i32);
    }

    pub(super) fn call(&mut self, helper: u32) {
        self.push(sys::BPF_JMP | sys::BPF_CALL, Register(0), 0, 0, helper as i32);
    }

    pub(super) fn call_kfunc(&mut self, btf_id: u32) {
        let kind = sys::BPF_PSEUDO_KFUNC_CALL as u8;
        self.push(sys::BPF_JMP | sys::BPF_CALL, Register(0), kind, 0, btf_id as i32);
    }

    pub(super) fn exit(&mut self) {
        self.push(EXIT.into(), Register(0), 0, 0, 0);
    }

    /// Compares all 64 bits, as pointers must be.
    pub(super) fn jump(
        &mut self,
        left: Register,
        is: If,
        right: impl Into<Operand>,
        to: JumpLabel,
    ) {
        self.binary(sys::BPF_JMP | is as u32, left, right.into());
        self.aim_last_at(to);
    }

    pub(super) fn jump32(
        &mut self,
        left: Register,
        is: If,
        right: impl Into<Operand>,
        to: JumpLabel,
    ) {
        self.binary(sys::BPF_JMP32 | is as u32, left, right.into());
        self.aim_last_at(to);
    }

    pub(super) fn goto(&mut self, to: JumpLabel) {
        self.push(GOTO.into(), Register(0), 0, 0, 0);
        self.aim_last_at(to);
    }

    fn aim_last_at(&mut self, label: JumpLabel) {
        let (_, target) = self.instructions.last_mut().expect("a jump was just pushed");
        *target = Some(label);
    }

    fn target_of(&self, at: usize) -> Option<usize> {
        let (_, label) = self.instructions[at];
        Some(self.places[label?.0].expect("its label is placed"))
    }

    /// For each instruction, whether any path from the first leads to it.
    fn reachable(&self) -> Vec<bool> {
        let mut reached = vec![false; self.instructions.len()];
        let mut to_visit = vec![0];
        while let Some(at) = to_visit.pop() {
            if reached[at] {
                continue;
            }
            reached[at] = true;
            if let Some(target) = self.target_of(at) {
                to_visit.push(target);
            }
            if !matches!(self.instructions[at].0.code, GOTO | EXIT) {
                to_visit.push(at + 1);
            }
        }
        reached
    }

    /// `None` if a jump is too far. Unreachable code is left out, since the verifier refuses it.
    pub(super) fn finish(self) -> Option<Vec<bpf_insn>> {
        let mut kept = self.reachable();
        // How many instructions are kept from each one to the end.
        let mut remaining = vec![0_i32; kept.len() + 1];
        for at in (0..kept.len()).rev() {
            // A jump over no instruction is dropped.
            if let Some(target) = self.target_of(at)
                && target > at
                && remaining[target] == remaining[at + 1]
            {
                kept[at] = false;
            }
            remaining[at] = remaining[at + 1];
            if kept[at] {
                remaining[at] += 1;
            }
        }

        let mut program = Vec::new();
        for (at, &(mut instruction, _)) in self.instructions.iter().enumerate() {
            if !kept[at] {
                continue;
            }
            if let Some(target) = self.target_of(at) {
                instruction.off = (remaining[at + 1] - remaining[target]).try_into().ok()?;
            }
            program.push(instruction);
        }
        Some(program)
    }
}

fn width(bytes: u8) -> u32 {
    match bytes {
        1 => sys::BPF_B,
        2 => sys::BPF_H,
        4 => sys::BPF_W,
        _ => sys::BPF_DW,
    }
}
