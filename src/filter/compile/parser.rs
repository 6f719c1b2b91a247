//! Code that reads headers as bpf/parse.h does, but stops as soon as the rules have what they need.
//!
//! Plain IPv4 comes first and takes no jump. Each count of tags has a copy of the code, and each
//! kind of packet leaves by an exit of its own, so the flags are constants and the checks that they
//! decide are skipped.

use super::assembler::{If, JumpLabel, Op, Register};
use super::check::{BranchCheck, Fact, Family, MaskedValue, flag_facts, needs};
use super::graph::NodeId;
use super::nodes::Emitter;
use super::registers::{CONTEXT, FOUND, NETWORK, R0, R1, R2, R3, R4, R5, context, word};
use crate::filter::step::found;

const PACKET_END: Register = R2;
const PROTOCOL: Register = R3;
/// In its place in `FOUND`, if the graph reads it.
const TRANSPORT_OFFSET: Register = R4;
/// The first four bytes of the header that `PROTOCOL` names, in host order.
const FIRST_WORD: Register = R5;

const ETHERNET_LEN: i16 = 14;
const TAG_LEN: i16 = 4;
const TAG_TYPES: [u16; 3] = [0x8100, 0x88a8, 0x9100];
const MAX_TAGS: u8 = 2;
/// No header with ports or an ICMP type is shorter, and no IPv6 extension header.
const TRANSPORT_LEN: i16 = 8;
const WITH_PORTS: [u32; 3] = [17, 6, 132];
const FRAGMENT_HEADER: u32 = 44;
const EXTENSION_HEADERS: [u32; 4] = [0, 43, FRAGMENT_HEADER, 60];
const MAX_EXTENSION_BYTES: i16 = 256;

const OPTIONS: u32 = 1 << word::OPTIONS;
const FRAGMENT: u32 = flag(found::FRAGMENT) | OPTIONS;

const fn flag(flags: u8) -> u32 {
    (flags as u32) << word::FLAGS
}

/// A kind of packet, as far as it has been read.
#[derive(Clone, Copy)]
struct PacketShape {
    tags: u8,
    family: Family,
    /// The flags that were found behind the fixed IP header, or `None` if the parser has not looked.
    inner: Option<u32>,
    protocol: Option<u32>,
}

impl PacketShape {
    fn new(tags: u8, family: Family) -> Self {
        Self { tags, family, inner: None, protocol: None }
    }

    fn with(self, flags: u32) -> Self {
        Self { inner: Some(self.inner.unwrap_or(0) | flags), ..self }
    }

    fn flags(self) -> u32 {
        let tag_flags = (1 << self.tags) - 1;
        flag(tag_flags | self.family.flags()) | self.inner.unwrap_or(0)
    }

    fn facts(self) -> Vec<Fact> {
        let mut known = flag(found::TAG | found::SECOND_TAG);
        if self.inner.is_some() {
            known |= FRAGMENT | flag(found::PORTS | found::ICMP);
        }
        let mut facts = flag_facts(known, self.flags());
        if let Some(number) = self.protocol {
            facts.push((BranchCheck::equal(MaskedValue::PROTOCOL, number), true));
        }
        facts
    }
}

/// Emits the rest of the program.
pub(super) fn emit(emitter: &mut Emitter<'_>) {
    let mut parser = HeaderParser { emitter };
    parser.ethernet();
    emitter.close();
}

struct HeaderParser<'a, 'b> {
    emitter: &'a mut Emitter<'b>,
}

impl HeaderParser<'_, '_> {
    fn entry(&self, shape: PacketShape) -> NodeId {
        self.emitter.graph.entry(shape.family, &shape.facts())
    }

    fn needs(&self, shape: PacketShape, any_of: u8) -> bool {
        self.emitter.graph.needs(self.entry(shape)) & any_of != 0
    }

    /// Whether the rules treat a packet of `shape` as one of `other`, so that it need not be told apart.
    fn is_like(&self, shape: PacketShape, other: PacketShape, unless_needing: u8) -> bool {
        self.entry(shape) == self.entry(other) && !self.needs(shape, unless_needing)
    }

    /// Whether the rules do the same for each packet with at least `tags`, with nothing more parsed.
    fn is_settled(&self, tags: u8) -> bool {
        let other = PacketShape::new(tags, Family::Other);
        for count in tags..=MAX_TAGS {
            for family in Family::ALL {
                if !self.is_like(PacketShape::new(count, family), other, u8::MAX) {
                    return false;
                }
            }
        }
        true
    }

    /// Jumps unless the packet has `len` bytes from `NETWORK` on.
    fn require(&mut self, len: i16, too_short: JumpLabel) {
        self.emitter.code.set_sum(R0, NETWORK, len.into());
        self.emitter.code.jump(R0, If::Above, PACKET_END, too_short);
    }

    /// Jumps unless `register` is one of `numbers`.
    fn require_one_of(&mut self, register: Register, numbers: &[u32], other: JumpLabel) {
        let (&last, earlier) = numbers.split_last().expect("not empty");
        let code = &mut self.emitter.code;
        let one = code.label();
        for &number in earlier {
            code.jump32(register, If::Equal, number, one);
        }
        code.jump32(register, If::Unequal, last, other);
        code.place(one);
    }

    /// Jumps unless the EtherType in R1 is one of `types`.
    fn require_ether_type(&mut self, types: &[u16], other: JumpLabel) {
        let in_packet: Vec<u32> =
            types.iter().map(|ether_type| ether_type.to_be().into()).collect();
        self.require_one_of(R1, &in_packet, other);
    }

    fn ethernet(&mut self) {
        for tags in 0..=MAX_TAGS {
            let other = PacketShape::new(tags, Family::Other);
            if self.is_settled(tags) {
                self.leave(other);
                return;
            }
            if tags == 0 {
                self.emitter.code.load(NETWORK, 4, CONTEXT, context::DATA);
                self.emitter.code.load(PACKET_END, 4, CONTEXT, context::DATA_END);
                self.emitter.code.op(Op::Add, NETWORK, i32::from(ETHERNET_LEN));
                self.emitter.code.jump(NETWORK, If::Above, PACKET_END, self.emitter.give_up);
            }
            self.emitter.code.load(R1, 2, NETWORK, -2);
            let is_other = self.emitter.code.label();
            for family in [Family::Ipv4, Family::Ipv6, Family::Arp] {
                let shape = PacketShape::new(tags, family);
                let next = self.emitter.code.label();
                if !self.is_like(shape, other, needs::FOUND) {
                    self.require_ether_type(family.ether_types(), next);
                    self.require(family.header_len(), is_other);
                    self.network(shape);
                    self.emitter.code.place(next);
                }
            }
            let is_tagged = self.emitter.code.label();
            if tags < MAX_TAGS {
                self.require_ether_type(&TAG_TYPES, is_other);
                self.require(TAG_LEN, is_other);
                self.emitter.code.op(Op::Add, NETWORK, i32::from(TAG_LEN));
                self.emitter.code.goto(is_tagged);
            }
            self.emitter.code.place(is_other);
            self.leave(other);
            self.emitter.code.place(is_tagged);
        }
    }

    fn network(&mut self, shape: PacketShape) {
        if !self.needs(shape, needs::PROTOCOL | needs::TRANSPORT) || !shape.family.is_ip() {
            self.leave(shape);
            return;
        }
        if self.emitter.graph.reads_transport_offset() {
            self.emitter.code.set(TRANSPORT_OFFSET, 0);
        }
        if shape.family == Family::Ipv4 {
            self.ipv4(shape);
        } else {
            self.ipv6(shape);
        }
    }

    fn ipv4(&mut self, shape: PacketShape) {
        self.emitter.code.load(PROTOCOL, 1, NETWORK, 9);
        if !self.needs(shape, needs::TRANSPORT) {
            self.leave(shape);
            return;
        }
        let fragment = self.emitter.code.label();
        let options = self.emitter.code.label();
        let after_options = self.emitter.code.label();
        let cut = self.emitter.code.label();
        self.emitter.code.load(R0, 2, NETWORK, 6);
        self.emitter.code.jump32(R0, If::Shares, u32::from(0x3fff_u16.to_be()), fragment);
        self.emitter.code.load(R1, 1, NETWORK, 0);
        self.emitter.code.op32(Op::And, R1, 0x0f);
        self.emitter.code.jump32(R1, If::Unequal, 5, options);
        self.plain_transport(shape);

        self.emitter.code.place(fragment);
        self.leave(shape.with(FRAGMENT));
        self.emitter.code.place(options);
        if self.looks_past_options(shape) {
            // An offset must be a constant, so each length of the header has its own code.
            for words in 6..=15 {
                let next = self.emitter.code.label();
                self.emitter.code.jump32(R1, If::Unequal, words, next);
                self.read_first_word(4 * words as i16, cut);
                self.note_transport_offset(shape, 4 * words as i16);
                self.emitter.code.goto(after_options);
                self.emitter.code.place(next);
            }
            self.emitter.code.goto(cut);
            self.emitter.code.place(after_options);
            self.blur_transport_offset();
            self.transport(shape.with(OPTIONS), cut);
        }
        self.emitter.code.place(cut);
        self.leave(shape.with(OPTIONS));
    }

    fn ipv6(&mut self, shape: PacketShape) {
        let extended = self.emitter.code.label();
        let after_extensions = self.emitter.code.label();
        let fragment = self.emitter.code.label();
        let cut = self.emitter.code.label();
        self.emitter.code.load(PROTOCOL, 1, NETWORK, 6);
        self.jump_if_extension(extended);
        self.plain_transport(shape);

        self.emitter.code.place(extended);
        if self.looks_past_options(shape) {
            // A header can start at each multiple of eight bytes. R1 counts the places still to skip.
            self.emitter.code.set(R1, 0);
            for skipped in (0..=MAX_EXTENSION_BYTES).step_by(8) {
                let extension = self.emitter.code.label();
                let next = self.emitter.code.label();
                let at = shape.family.header_len() + skipped;
                self.emitter.code.op(Op::Add, R1, -1);
                self.emitter.code.jump(R1, If::Unequal, -1, next);
                self.read_first_word(at, cut);
                self.jump_if_extension(extension);
                self.note_transport_offset(shape, at);
                self.emitter.code.goto(after_extensions);
                self.emitter.code.place(extension);
                self.emitter.code.jump32(PROTOCOL, If::Equal, FRAGMENT_HEADER, fragment);
                self.emitter.code.load(R1, 1, NETWORK, at + 1);
                let places_left = (MAX_EXTENSION_BYTES - skipped) as u32 / 8;
                self.emitter.code.jump32(R1, If::AtLeast, places_left, cut);
                self.emitter.code.load(PROTOCOL, 1, NETWORK, at);
                self.emitter.code.place(next);
            }
            self.emitter.code.goto(cut);
            self.emitter.code.place(fragment);
            self.emitter.code.set(PROTOCOL, FIRST_WORD);
            self.emitter.code.op32(Op::ShiftRight, PROTOCOL, 24);
            self.leave(shape.with(FRAGMENT));
            self.emitter.code.place(after_extensions);
            self.blur_transport_offset();
            self.transport(shape.with(OPTIONS), cut);
        }
        self.emitter.code.place(cut);
        self.leave(shape.with(OPTIONS));
    }

    fn jump_if_extension(&mut self, to: JumpLabel) {
        for kind in EXTENSION_HEADERS {
            self.emitter.code.jump32(PROTOCOL, If::Equal, kind, to);
        }
    }

    /// Whether anything behind IP options can change the verdict.
    fn looks_past_options(&self, shape: PacketShape) -> bool {
        let mut facts = shape.facts();
        facts.push((BranchCheck::Flag(OPTIONS), true));
        let entry = self.emitter.graph.entry(shape.family, &facts);
        self.emitter.graph.needs(entry) & (needs::PROTOCOL | needs::TRANSPORT) != 0
    }

    fn read_first_word(&mut self, at: i16, too_short: JumpLabel) {
        self.require(at + TRANSPORT_LEN, too_short);
        self.emitter.code.load(FIRST_WORD, 4, NETWORK, at);
        self.emitter.code.swap_order(FIRST_WORD, 4);
    }

    fn note_transport_offset(&mut self, shape: PacketShape, at: i16) {
        if self.emitter.graph.reads_transport_offset() {
            let offset = ETHERNET_LEN + TAG_LEN * i16::from(shape.tags) + at;
            self.emitter.code.set(TRANSPORT_OFFSET, i32::from(offset) << word::TRANSPORT_OFFSET);
        }
    }

    /// Has the verifier forget the offset's value. It would otherwise check all rules again for each of some 80.
    fn blur_transport_offset(&mut self) {
        if self.emitter.graph.reads_transport_offset() {
            self.emitter.code.op32(Op::Xor, TRANSPORT_OFFSET, FIRST_WORD);
            self.emitter.code.op32(Op::Xor, TRANSPORT_OFFSET, FIRST_WORD);
            self.emitter.code.op32(Op::And, TRANSPORT_OFFSET, u32::MAX << word::TRANSPORT_OFFSET);
        }
    }

    /// Reads the header right after the fixed IP header.
    fn plain_transport(&mut self, shape: PacketShape) {
        let other = self.emitter.code.label();
        let at = shape.family.header_len();
        if self.needs(shape, needs::TRANSPORT) {
            self.read_first_word(at, other);
            self.note_transport_offset(shape, at);
            self.transport(shape.with(0), other);
        }
        self.emitter.code.place(other);
        self.leave(shape.with(0));
    }

    /// Leaves with the ports or the ICMP type that `FIRST_WORD` has, or else jumps to `other`.
    fn transport(&mut self, shape: PacketShape, other: JumpLabel) {
        let icmp = if shape.family == Family::Ipv4 { 1 } else { 58 };
        let kinds = WITH_PORTS.map(|protocol| (protocol, found::PORTS));
        for (protocol, kind) in kinds.into_iter().chain([(icmp, found::ICMP)]) {
            let unread = PacketShape { protocol: Some(protocol), ..shape };
            if !self.is_like(unread.with(flag(kind)), unread, needs::TRANSPORT) {
                let next = self.emitter.code.label();
                self.emitter.code.jump32(PROTOCOL, If::Unequal, protocol, next);
                self.leave(unread.with(flag(kind)));
                self.emitter.code.place(next);
            }
        }
        self.emitter.code.goto(other);
    }

    /// Sets `FOUND` if the rules read it, and goes on to them.
    fn leave(&mut self, shape: PacketShape) {
        let entry = self.entry(shape);
        let flags = shape.flags();
        let has_protocol =
            shape.family.is_ip() && self.needs(shape, needs::PROTOCOL | needs::TRANSPORT);
        let reads_found = self.needs(shape, needs::FOUND);
        let code = &mut self.emitter.code;
        match shape.protocol {
            _ if !reads_found => {}
            Some(protocol) => {
                code.set(FOUND, FIRST_WORD);
                if flags & flag(found::ICMP) != 0 {
                    code.op32(Op::ShiftRight, FOUND, 24);
                    code.op(Op::ShiftLeft, FOUND, u32::from(word::SOURCE_PORT));
                } else {
                    code.op(Op::ShiftLeft, FOUND, u32::from(word::DESTINATION_PORT));
                }
                code.op(Op::Or, FOUND, flags | protocol);
            }
            None if has_protocol => {
                code.set(FOUND, PROTOCOL);
                code.op(Op::Or, FOUND, flags);
            }
            None => code.set(FOUND, flags),
        }
        if has_protocol && self.emitter.graph.reads_transport_offset() {
            code.op(Op::Or, FOUND, TRANSPORT_OFFSET);
        }
        self.emitter.enter(entry);
    }
}
