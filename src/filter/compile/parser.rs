//! Code that reads headers as bpf/parse.h does, but stops as soon as the rules have what they need.
//!
//! Plain IPv4 comes first and takes no jump. Each count of tags has a copy of the code, and each
//! kind of packet leaves by an exit of its own, so the flags are constants and the checks that they
//! decide are skipped.

use super::assembler::{If, Label, Op, Register};
use super::check::{Check, Fact, Family, Value, flag_facts, needs};
use super::graph::Id;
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
struct Shape {
    tags: u8,
    family: Family,
    /// The flags that were found behind the fixed IP header, or `None` if the parser has not looked.
    inner: Option<u32>,
    protocol: Option<u32>,
}

impl Shape {
    fn new(tags: u8, family: Family) -> Self {
        Self { tags, family, inner: None, protocol: None }
    }

    fn with(self, flags: u32) -> Self {
        Self { inner: Some(self.inner.unwrap_or(0) | flags), ..self }
    }

    fn flags(self) -> u32 {
        flag(((1 << self.tags) - 1) | self.family.flags()) | self.inner.unwrap_or(0)
    }

    fn facts(self) -> Vec<Fact> {
        let inner = self.inner.map_or(0, |_| FRAGMENT | flag(found::PORTS | found::ICMP));
        let protocol = self.protocol.map(|number| (Check::equal(Value::PROTOCOL, number), true));
        let known = flag(found::TAG | found::SECOND_TAG) | inner;
        flag_facts(known, self.flags()).chain(protocol).collect()
    }
}

/// Emits the rest of the program.
pub(super) fn emit(emitter: &mut Emitter<'_>) {
    Parser(emitter).ethernet();
    emitter.close();
}

struct Parser<'a, 'b>(&'a mut Emitter<'b>);

impl Parser<'_, '_> {
    fn entry(&self, shape: Shape) -> Id {
        self.0.graph.entry(shape.family, &shape.facts())
    }

    fn needs(&self, shape: Shape, any_of: u8) -> bool {
        self.0.graph.needs(self.entry(shape)) & any_of != 0
    }

    /// Whether the rules treat a packet of `shape` as one of `other`, so that it need not be told apart.
    fn is_like(&self, shape: Shape, other: Shape, unless_needing: u8) -> bool {
        self.entry(shape) == self.entry(other) && !self.needs(shape, unless_needing)
    }

    /// Whether the rules do the same for each packet with at least `tags`, with nothing more parsed.
    fn is_settled(&self, tags: u8) -> bool {
        let like = |shape| self.is_like(shape, Shape::new(tags, Family::Other), u8::MAX);
        (tags..=MAX_TAGS).all(|tags| Family::ALL.iter().all(|&it| like(Shape::new(tags, it))))
    }

    /// Jumps unless the packet has `len` bytes from `NETWORK` on.
    fn require(&mut self, len: i16, too_short: Label) {
        self.0.code.set_sum(R0, NETWORK, len.into());
        self.0.code.jump(R0, If::Above, PACKET_END, too_short);
    }

    /// Jumps unless `register` is one of `numbers`.
    fn require_one_of(&mut self, register: Register, numbers: &[u32], other: Label) {
        let (code, (&last, earlier)) = (&mut self.0.code, numbers.split_last().expect("not empty"));
        let one = code.label();
        earlier.iter().for_each(|&number| code.jump32(register, If::Equal, number, one));
        code.jump32(register, If::Unequal, last, other);
        code.place(one);
    }

    fn require_ether_type(&mut self, types: &[u16], other: Label) {
        let in_packet: Vec<u32> = types.iter().map(|it| it.to_be().into()).collect();
        self.require_one_of(R1, &in_packet, other);
    }

    fn ethernet(&mut self) {
        for tags in 0..=MAX_TAGS {
            let other = Shape::new(tags, Family::Other);
            if self.is_settled(tags) {
                return self.leave(other);
            }
            if tags == 0 {
                self.0.code.load(NETWORK, 4, CONTEXT, context::DATA);
                self.0.code.load(PACKET_END, 4, CONTEXT, context::DATA_END);
                self.0.code.op(Op::Add, NETWORK, i32::from(ETHERNET_LEN));
                self.0.code.jump(NETWORK, If::Above, PACKET_END, self.0.give_up);
            }
            self.0.code.load(R1, 2, NETWORK, -2);
            let is_other = self.0.code.label();
            for family in [Family::Ipv4, Family::Ipv6, Family::Arp] {
                let (shape, next) = (Shape::new(tags, family), self.0.code.label());
                if !self.is_like(shape, other, needs::FOUND) {
                    self.require_ether_type(family.ether_types(), next);
                    self.require(family.header_len(), is_other);
                    self.network(shape);
                    self.0.code.place(next);
                }
            }
            let is_tagged = self.0.code.label();
            if tags < MAX_TAGS {
                self.require_ether_type(&TAG_TYPES, is_other);
                self.require(TAG_LEN, is_other);
                self.0.code.op(Op::Add, NETWORK, i32::from(TAG_LEN));
                self.0.code.goto(is_tagged);
            }
            self.0.code.place(is_other);
            self.leave(other);
            self.0.code.place(is_tagged);
        }
    }

    fn network(&mut self, shape: Shape) {
        if !self.needs(shape, needs::PROTOCOL | needs::TRANSPORT) || !shape.family.is_ip() {
            return self.leave(shape);
        }
        if self.0.graph.reads_transport_offset() {
            self.0.code.set(TRANSPORT_OFFSET, 0);
        }
        if shape.family == Family::Ipv4 { self.ipv4(shape) } else { self.ipv6(shape) }
    }

    fn ipv4(&mut self, shape: Shape) {
        self.0.code.load(PROTOCOL, 1, NETWORK, 9);
        if !self.needs(shape, needs::TRANSPORT) {
            return self.leave(shape);
        }
        let [fragment, options, after_options, cut] = [(); 4].map(|()| self.0.code.label());
        self.0.code.load(R0, 2, NETWORK, 6);
        self.0.code.jump32(R0, If::Shares, u32::from(0x3fff_u16.to_be()), fragment);
        self.0.code.load(R1, 1, NETWORK, 0);
        self.0.code.op32(Op::And, R1, 0x0f);
        self.0.code.jump32(R1, If::Unequal, 5, options);
        self.plain_transport(shape);

        self.0.code.place(fragment);
        self.leave(shape.with(FRAGMENT));
        self.0.code.place(options);
        if self.looks_past_options(shape) {
            for words in 6..=15 {
                let next = self.0.code.label();
                self.0.code.jump32(R1, If::Unequal, words, next);
                self.read_first_word(4 * words as i16, cut);
                self.note_transport_offset(shape, 4 * words as i16);
                self.0.code.goto(after_options);
                self.0.code.place(next);
            }
            self.0.code.goto(cut);
            self.0.code.place(after_options);
            self.blur_transport_offset();
            self.transport(shape.with(OPTIONS), cut);
        }
        self.0.code.place(cut);
        self.leave(shape.with(OPTIONS));
    }

    fn ipv6(&mut self, shape: Shape) {
        let [extended, after_extensions, fragment, cut] = [(); 4].map(|()| self.0.code.label());
        let if_extension = |parser: &mut Self, to| {
            let jump = |&kind| parser.0.code.jump32(PROTOCOL, If::Equal, kind, to);
            EXTENSION_HEADERS.iter().for_each(jump);
        };
        self.0.code.load(PROTOCOL, 1, NETWORK, 6);
        if_extension(self, extended);
        self.plain_transport(shape);

        self.0.code.place(extended);
        if self.looks_past_options(shape) {
            // A header can start at each multiple of eight bytes. R1 counts the places still to skip.
            self.0.code.set(R1, 0);
            for skipped in (0..=MAX_EXTENSION_BYTES).step_by(8) {
                let [extension, next] = [(); 2].map(|()| self.0.code.label());
                let at = shape.family.header_len() + skipped;
                self.0.code.op(Op::Add, R1, -1);
                self.0.code.jump(R1, If::Unequal, -1, next);
                self.read_first_word(at, cut);
                if_extension(self, extension);
                self.note_transport_offset(shape, at);
                self.0.code.goto(after_extensions);
                self.0.code.place(extension);
                self.0.code.jump32(PROTOCOL, If::Equal, FRAGMENT_HEADER, fragment);
                self.0.code.load(R1, 1, NETWORK, at + 1);
                self.0.code.jump32(
                    R1,
                    If::AtLeast,
                    (MAX_EXTENSION_BYTES - skipped) as u32 / 8,
                    cut,
                );
                self.0.code.load(PROTOCOL, 1, NETWORK, at);
                self.0.code.place(next);
            }
            self.0.code.goto(cut);
            self.0.code.place(fragment);
            self.0.code.set(PROTOCOL, FIRST_WORD);
            self.0.code.op32(Op::ShiftRight, PROTOCOL, 24);
            self.leave(shape.with(FRAGMENT));
            self.0.code.place(after_extensions);
            self.blur_transport_offset();
            self.transport(shape.with(OPTIONS), cut);
        }
        self.0.code.place(cut);
        self.leave(shape.with(OPTIONS));
    }

    /// Whether anything behind IP options can change the verdict.
    fn looks_past_options(&self, shape: Shape) -> bool {
        let mut facts = shape.facts();
        facts.push((Check::Flag(OPTIONS), true));
        let entry = self.0.graph.entry(shape.family, &facts);
        self.0.graph.needs(entry) & (needs::PROTOCOL | needs::TRANSPORT) != 0
    }

    fn read_first_word(&mut self, at: i16, too_short: Label) {
        self.require(at + TRANSPORT_LEN, too_short);
        self.0.code.load(FIRST_WORD, 4, NETWORK, at);
        self.0.code.swap_order(FIRST_WORD, 4);
    }

    fn note_transport_offset(&mut self, shape: Shape, at: i16) {
        if self.0.graph.reads_transport_offset() {
            let offset = ETHERNET_LEN + TAG_LEN * i16::from(shape.tags) + at;
            self.0.code.set(TRANSPORT_OFFSET, i32::from(offset) << word::TRANSPORT_OFFSET);
        }
    }

    /// Has the verifier forget the offset's value. It would otherwise check all rules again for each of some 80.
    fn blur_transport_offset(&mut self) {
        if self.0.graph.reads_transport_offset() {
            self.0.code.op32(Op::Xor, TRANSPORT_OFFSET, FIRST_WORD);
            self.0.code.op32(Op::Xor, TRANSPORT_OFFSET, FIRST_WORD);
            self.0.code.op32(Op::And, TRANSPORT_OFFSET, u32::MAX << word::TRANSPORT_OFFSET);
        }
    }

    /// Reads the header right after the fixed IP header.
    fn plain_transport(&mut self, shape: Shape) {
        let (other, at) = (self.0.code.label(), shape.family.header_len());
        if self.needs(shape, needs::TRANSPORT) {
            self.read_first_word(at, other);
            self.note_transport_offset(shape, at);
            self.transport(shape.with(0), other);
        }
        self.0.code.place(other);
        self.leave(shape.with(0));
    }

    /// Leaves with the ports or the ICMP type that `FIRST_WORD` has, or else jumps to `other`.
    fn transport(&mut self, shape: Shape, other: Label) {
        let icmp = if shape.family == Family::Ipv4 { 1 } else { 58 };
        let kinds = WITH_PORTS.map(|protocol| (protocol, found::PORTS));
        for (protocol, kind) in kinds.into_iter().chain([(icmp, found::ICMP)]) {
            let unread = Shape { protocol: Some(protocol), ..shape };
            if !self.is_like(unread.with(flag(kind)), unread, needs::TRANSPORT) {
                let next = self.0.code.label();
                self.0.code.jump32(PROTOCOL, If::Unequal, protocol, next);
                self.leave(unread.with(flag(kind)));
                self.0.code.place(next);
            }
        }
        self.0.code.goto(other);
    }

    /// Sets `FOUND` if the rules read it, and goes on to them.
    fn leave(&mut self, shape: Shape) {
        let (entry, flags) = (self.entry(shape), shape.flags());
        let is_deep = shape.family.is_ip() && self.needs(shape, needs::PROTOCOL | needs::TRANSPORT);
        let (reads_found, code) = (self.needs(shape, needs::FOUND), &mut self.0.code);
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
            None if is_deep => {
                code.set(FOUND, PROTOCOL);
                code.op(Op::Or, FOUND, flags);
            }
            None => code.set(FOUND, flags),
        }
        if is_deep && self.0.graph.reads_transport_offset() {
            code.op(Op::Or, FOUND, TRANSPORT_OFFSET);
        }
        self.0.enter(entry);
    }
}
