//! The code of a formula. The top of its stack is R0, and the rest is on BPF's stack.

use libbpf_rs::libbpf_sys as sys;

use super::assembler::{Assembler, If, JumpLabel, Op, Operand, Register};
use super::registers::{CONTEXT, FOUND, NETWORK, R0, R1, R2, R3, R4, STACK, context, word};
use crate::filter::Layer;
use crate::filter::formula::{Formula, Operation, Operator, Read};
use crate::filter::step::found;

/// Where the kernel copies bytes to. Only 0 is ever stored there: Linux 6.1 refuses to change a part of a slot
/// that has any other register.
const COPIED: i16 = -48;
/// A read beyond this is seldom in the packet's first buffer.
const FARTHEST_IN_PLACE: u16 = 4096;

/// Jumps to `yes` if `formula` is true, and else to `no`.
pub(super) fn emit(
    code: &mut Assembler,
    formula: &Formula,
    header_len: i16,
    [yes, no]: [JumpLabel; 2],
) {
    let slot = |depth: isize| -8 * depth as i16;
    let mut depth = 0;
    for &operation in formula.operations() {
        if operation.growth() > 0 && depth > 0 {
            code.store(R0, 8, STACK, slot(depth));
        }
        depth += operation.growth();
        match operation {
            Operation::Number(number) => code.op32(Op::Move, R0, number),
            Operation::Length => {
                code.set(R1, CONTEXT);
                code.call(sys::BPF_FUNC_xdp_get_buff_len);
            }
            Operation::Read(read) => {
                let done = code.label();
                read_in_place(code, read, header_len, [done, no]);
                code.set(R0, 0);
                read_through_kernel(code, read, no);
                code.place(done);
            }
            Operation::ReadFurther(read) => {
                code.jump32(R0, If::Above, u32::from(u16::MAX), no);
                read_through_kernel(code, read, no);
            }
            Operation::With(operator, number) => apply(code, operator, number.into(), yes),
            Operation::Combine(operator) => {
                code.set(R1, R0);
                code.load(R0, 8, STACK, slot(depth));
                guard(code, operator, no);
                apply(code, operator, R1.into(), yes);
            }
        }
    }
    code.goto(no);
}

/// Gives R0 and R1 libpcap's meaning, where BPF has another.
fn guard(code: &mut Assembler, operator: Operator, no: JumpLabel) {
    match operator {
        Operator::Divide | Operator::Remainder => code.jump32(R1, If::Equal, 0, no),
        Operator::ShiftLeft | Operator::ShiftRight => {
            let near = code.label();
            code.jump32(R1, If::Below, u32::BITS, near);
            code.set(R0, 0);
            code.set(R1, 0);
            code.place(near);
        }
        _ => {}
    }
}

/// A comparison jumps to `yes` if it holds.
fn apply(code: &mut Assembler, operator: Operator, right: Operand, yes: JumpLabel) {
    match operator {
        Operator::Add => code.op32(Op::Add, R0, right),
        Operator::Subtract => code.op32(Op::Subtract, R0, right),
        Operator::Multiply => code.op32(Op::Multiply, R0, right),
        Operator::Divide => code.op32(Op::Divide, R0, right),
        Operator::Remainder => code.op32(Op::Remainder, R0, right),
        Operator::And => code.op32(Op::And, R0, right),
        Operator::Or => code.op32(Op::Or, R0, right),
        Operator::Xor => code.op32(Op::Xor, R0, right),
        Operator::ShiftLeft => code.op32(Op::ShiftLeft, R0, right),
        Operator::ShiftRight => code.op32(Op::ShiftRight, R0, right),
        Operator::Equal => code.jump32(R0, If::Equal, right, yes),
        Operator::Unequal => code.jump32(R0, If::Unequal, right, yes),
        Operator::Below => code.jump32(R0, If::Below, right, yes),
        Operator::AtMost => code.jump32(R0, If::AtMost, right, yes),
        Operator::Above => code.jump32(R0, If::Above, right, yes),
        Operator::AtLeast => code.jump32(R0, If::AtLeast, right, yes),
    }
}

/// Jumps to `done` with the number in R0, if it has a fixed place in the packet's first buffer.
fn read_in_place(code: &mut Assembler, read: Read, header_len: i16, [done, no]: [JumpLabel; 2]) {
    if read.at > FARTHEST_IN_PLACE {
        return;
    }
    let elsewhere = code.label();
    let mut at = read.at as i16;
    let mut base = NETWORK;
    match read.layer {
        Layer::Ethernet => {
            base = R0;
            code.load(base, 4, CONTEXT, context::DATA);
        }
        Layer::Network => {}
        Layer::Transport => {
            find_transport(code, no);
            code.jump32(FOUND, If::Shares, 1 << word::OPTIONS, elsewhere);
            at += header_len;
        }
    }
    code.load(R1, 4, CONTEXT, context::DATA_END);
    code.set_sum(R2, base, i32::from(at) + i32::from(read.bytes));
    code.jump(R2, If::Above, R1, elsewhere);
    load_number(code, read.bytes, base, at);
    code.goto(done);
    code.place(elsewhere);
}

/// Reads R0 bytes further on. Only the kernel may add a variable to a pointer, or look in later buffers.
fn read_through_kernel(code: &mut Assembler, read: Read, no: JumpLabel) {
    match read.layer {
        Layer::Ethernet => code.set(R2, 0),
        Layer::Network => {
            // The Ethernet header, and 4 bytes for each tag: its flag is shifted to be worth 4.
            code.set(R2, 14);
            for tag in [found::TAG, found::SECOND_TAG] {
                code.set(R1, FOUND);
                code.op32(Op::ShiftRight, R1, u32::from(word::FLAGS) + tag.ilog2() - 2);
                code.op32(Op::And, R1, 4);
                code.op32(Op::Add, R2, R1);
            }
        }
        Layer::Transport => find_transport(code, no),
    }
    code.op32(Op::Add, R2, R0);
    code.op32(Op::Add, R2, u32::from(read.at));
    code.set(R0, 0);
    code.store(R0, 8, STACK, COPIED);
    code.set(R1, CONTEXT);
    code.set_sum(R3, STACK, COPIED.into());
    code.set(R4, u32::from(read.bytes));
    code.call(sys::BPF_FUNC_xdp_load_bytes);
    code.jump32(R0, If::Unequal, 0, no);
    load_number(code, read.bytes, STACK, COPIED);
}

/// Puts the transport header's offset in R2.
fn find_transport(code: &mut Assembler, absent: JumpLabel) {
    code.set(R2, FOUND);
    code.op32(Op::ShiftRight, R2, u32::from(word::TRANSPORT_OFFSET));
    code.jump32(R2, If::Equal, 0, absent);
}

/// Puts a number that lies in network order in R0.
fn load_number(code: &mut Assembler, bytes: u8, base: Register, at: i16) {
    code.load(R0, bytes, base, at);
    if bytes > 1 {
        code.swap_order(R0, bytes.into());
    }
}
