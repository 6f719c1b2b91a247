//! Code that puts `struct xskit_hints` of bpf/hints.h before the packet.

use libbpf_rs::libbpf_sys as sys;

use super::HintSources;
use super::assembler::{Assembler, If, Op, Register};
use super::registers::{CONTEXT, FOUND, HITS, NETWORK, R0, R1, R2, R3, STACK, context, word};
use crate::filter::step::found;
use crate::umem::{HAS_PROTOCOL, HINTS_MARKER, Hint};

// The struct's fields, and the marker that follows it.
const TIMESTAMP: i16 = 0;
const HASH: i16 = 8;
const VLAN_TPID: i16 = 12;
const VLAN_TCI: i16 = 14;
const ETHER_TYPE: i16 = 16;
const NETWORK_OFFSET: i16 = 18;
const TRANSPORT_OFFSET: i16 = 20;
const PROTOCOL: i16 = 22;
const PRESENT: i16 = 23;
const MARKER: i16 = 24;
const LEN: i16 = 28;

/// The bits of `present` so far. The packet has been counted, so this register is free.
const BITS: Register = HITS;
/// Adjusting the metadata ends all pointers into the packet, so this takes the place of one.
const READ_ETHER_TYPE: Register = NETWORK;

/// The stack slots where the driver's functions leave their results, one for each.
const SLOTS: [i16; 5] = [-8, -16, -24, -32, -40];

pub(super) fn emit(code: &mut Assembler, wanted: HintSources) {
    fetch(code, wanted);
    write_struct(code, wanted);
}

/// Leaves the values in [`SLOTS`], and sets a bit in [`BITS`] for each that is there.
fn fetch(code: &mut Assembler, wanted: HintSources) {
    let [timestamp, hash, hash_type, tpid, tci] = SLOTS;
    code.set(BITS, 0);
    let from_driver: [(_, _, &[i16]); 3] = [
        (Hint::Hash, wanted.hash, &[hash, hash_type]),
        (Hint::Timestamp, wanted.timestamp, &[timestamp]),
        (Hint::Vlan, wanted.vlan, &[tpid, tci]),
    ];
    for (hint, function, results) in from_driver {
        let Some(function) = function else { continue };
        let absent = code.label();
        code.set(R0, 0);
        for (&slot, argument) in results.iter().zip([R2, R3]) {
            code.store(R0, 8, STACK, slot);
            code.set_sum(argument, STACK, slot.into());
        }
        code.set(R1, CONTEXT);
        code.call_kfunc(function);
        code.jump32(R0, If::Unequal, 0, absent);
        // Some drivers, veth among them, report success and 0 for a packet that has no timestamp.
        if hint == Hint::Timestamp {
            code.load(R0, 8, STACK, timestamp);
            code.jump(R0, If::Equal, 0, absent);
        }
        code.op(Op::Or, BITS, u32::from(hint.bit()));
        code.place(absent);
    }
    if wanted.arrival {
        let stamped = code.label();
        if wanted.timestamp.is_some() {
            code.jump32(BITS, If::Shares, u32::from(Hint::Timestamp.bit()), stamped);
        }
        code.call(sys::BPF_FUNC_ktime_get_ns);
        code.store(R0, 8, STACK, timestamp);
        code.op(Op::Or, BITS, u32::from(Hint::Arrival.bit()));
        code.place(stamped);
    }
    if wanted.headers {
        code.load(READ_ETHER_TYPE, 2, NETWORK, -2);
    }
}

/// Makes room before the packet, and fills it in. R2 points to the struct.
fn write_struct(code: &mut Assembler, wanted: HintSources) {
    let [timestamp, hash, _hash_type, tpid, tci] = SLOTS;
    let done = code.label();
    code.set(R1, CONTEXT);
    code.set(R2, -i32::from(LEN));
    code.call(sys::BPF_FUNC_xdp_adjust_meta);
    code.jump32(R0, If::Unequal, 0, done);
    code.load(R2, 4, CONTEXT, context::DATA_META);
    code.load(R1, 4, CONTEXT, context::DATA);
    code.set_sum(R0, R2, LEN.into());
    code.jump(R0, If::Above, R1, done);
    code.set(R0, 0);
    for at in (0..MARKER).step_by(8) {
        code.store(R0, 8, R2, at);
    }
    let copies = [
        (wanted.timestamp.is_some() || wanted.arrival, timestamp, TIMESTAMP, 8),
        (wanted.hash.is_some(), hash, HASH, 4),
        (wanted.vlan.is_some(), tpid, VLAN_TPID, 2),
        (wanted.vlan.is_some(), tci, VLAN_TCI, 2),
    ];
    for (is_wanted, slot, field, bytes) in copies {
        if !is_wanted {
            continue;
        }
        code.load(R0, bytes, STACK, slot);
        if field == VLAN_TPID {
            code.swap_order(R0, 2);
        }
        code.store(R0, bytes, R2, field);
    }
    if wanted.headers {
        write_headers(code);
    }
    code.store(BITS, 1, R2, PRESENT);
    code.set(R0, HINTS_MARKER);
    code.store(R0, 4, R2, MARKER);
    code.place(done);
}

/// Fills in the fields of [`Hint::Headers`], from what the parser left in [`FOUND`].
fn write_headers(code: &mut Assembler) {
    let take = |code: &mut Assembler, to, shift: u32, mask: u32| {
        code.set(to, FOUND);
        code.op32(Op::ShiftRight, to, shift);
        code.op32(Op::And, to, mask);
    };
    let take_flag = |code: &mut Assembler, to, flag: u8, worth: u8| {
        take(code, to, u32::from(word::FLAGS) + flag.ilog2(), 1);
        code.op32(Op::Multiply, to, u32::from(worth));
    };
    code.swap_order(READ_ETHER_TYPE, 2);
    code.store(READ_ETHER_TYPE, 2, R2, ETHER_TYPE);
    take_flag(code, R0, found::TAG, 4);
    take_flag(code, R1, found::SECOND_TAG, 4);
    code.op32(Op::Add, R0, R1);
    code.op32(Op::Add, R0, 14);
    code.store(R0, 2, R2, NETWORK_OFFSET);
    take(code, R0, word::TRANSPORT_OFFSET.into(), 0x1ff);
    code.store(R0, 2, R2, TRANSPORT_OFFSET);
    code.store(FOUND, 1, R2, PROTOCOL);
    take_flag(code, R0, found::IP, HAS_PROTOCOL);
    code.op(Op::Or, BITS, R0);
    code.op(Op::Or, BITS, u32::from(Hint::Headers.bit()));
}
