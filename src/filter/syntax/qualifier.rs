//! The three qualifiers that can come before a value, as in `udp dst port 53`: a protocol, a direction and
//! the kind of value.

use super::scope::{IPV4, IPV6, Scope};
use super::words::Word;
use crate::error::Result;
use crate::filter::formula::Formula;
use crate::filter::step::FlowEnd;
use crate::filter::{Layer, Match};

/// A protocol that has a keyword.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    /// The innermost link header.
    Ether,
    /// By EtherType.
    Network(u16),
    /// By the first bytes of its LLC header and beyond. `None` is any byte.
    Llc(&'static [Option<u8>]),
    /// An IP protocol with ports.
    Transport(u8),
    /// An IP protocol without ports: the EtherType that carries it if only one does, and its number.
    Control(Option<u16>, u8),
}

const NAMES: &[(&str, Protocol)] = &[
    ("ether", Protocol::Ether),
    ("link", Protocol::Ether),
    ("ppp", Protocol::Ether),
    ("ip", Protocol::Network(IPV4)),
    ("ip6", Protocol::Network(IPV6)),
    ("arp", Protocol::Network(0x0806)),
    ("rarp", Protocol::Network(0x8035)),
    ("pppoed", Protocol::Network(0x8863)),
    ("llc", Protocol::Llc(&[])),
    ("stp", Protocol::Llc(&[Some(0x42)])),
    ("netbeui", Protocol::Llc(&[Some(0xf0); 2])),
    ("iso", Protocol::Llc(&[Some(0xfe); 2])),
    ("isis", Protocol::Llc(&[Some(0xfe), Some(0xfe), None, Some(0x83)])),
    ("tcp", Protocol::Transport(6)),
    ("udp", Protocol::Transport(17)),
    ("sctp", Protocol::Transport(132)),
    ("icmp", Protocol::Control(Some(IPV4), 1)),
    ("igmp", Protocol::Control(Some(IPV4), 2)),
    ("igrp", Protocol::Control(Some(IPV4), 9)),
    ("esp", Protocol::Control(None, 50)),
    ("ah", Protocol::Control(None, 51)),
    ("icmp6", Protocol::Control(Some(IPV6), 58)),
    ("pim", Protocol::Control(None, 103)),
    ("vrrp", Protocol::Control(Some(IPV4), 112)),
    ("carp", Protocol::Control(Some(IPV4), 112)),
];

impl Protocol {
    pub(super) fn named(word: Word<'_>) -> Option<Self> {
        word.look_up(NAMES)
    }

    /// Its packets. `word` is its name.
    pub(super) fn matching(self, word: Word<'_>, scope: Scope) -> Result<Match> {
        match self {
            Self::Ether => {
                let remedy = "follow it with host, src, dst, proto, broadcast, multicast or `[`";
                Err(word.error("is incomplete", remedy))
            }
            Self::Network(ether_type) => scope.network(word, ether_type),
            Self::Llc(start) => scope.llc(word, start),
            Self::Transport(number) => Ok(scope.protocol(None, number)),
            Self::Control(over, number) => Ok(scope.protocol(over, number)),
        }
    }

    /// The packets that have its header, and the number `index` bytes into that. As in tcpdump, a
    /// protocol that both versions of IP carry is read in IPv4 alone.
    pub(super) fn bytes(
        self,
        word: Word<'_>,
        scope: Scope,
        index: Formula,
        bytes: u8,
    ) -> Result<Option<(Match, Formula)>> {
        let (header, start) = match self {
            Self::Ether => scope.link(),
            Self::Network(_) => (self.matching(word, scope)?, scope.network_start()),
            Self::Llc(_) => return Ok(None),
            Self::Control(Some(over), number) => {
                return Ok(Some(scope.transport(over, &[number], index, bytes)));
            }
            Self::Transport(number) | Self::Control(None, number) => {
                return Ok(Some(scope.transport(IPV4, &[number], index, bytes)));
            }
        };
        Ok(Some((header, index.read_further(Layer::Ethernet, start, bytes))))
    }
}

/// Which end of a packet a primitive looks at.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DirectionQualifier {
    Source,
    Destination,
    Either,
    Both,
}

impl DirectionQualifier {
    pub(super) fn named(word: Word<'_>) -> Option<Self> {
        word.look_up(&[("src", Self::Source), ("dst", Self::Destination)])
    }

    /// Applies the condition `at` to the end or ends that this direction names.
    pub(super) fn over(self, at: impl Fn(FlowEnd) -> Match) -> Match {
        match self {
            Self::Source => at(FlowEnd::Source),
            Self::Destination => at(FlowEnd::Destination),
            Self::Either => at(FlowEnd::Source).or(at(FlowEnd::Destination)),
            Self::Both => at(FlowEnd::Source).and(at(FlowEnd::Destination)),
        }
    }
}

/// What a primitive's value is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ValueKind {
    Host,
    Net,
    Port,
    PortRange,
    Proto,
    ProtoChain,
}

impl ValueKind {
    pub(super) fn named(word: Word<'_>) -> Option<Self> {
        let names = [
            ("host", Self::Host),
            ("net", Self::Net),
            ("port", Self::Port),
            ("portrange", Self::PortRange),
            ("proto", Self::Proto),
            ("protochain", Self::ProtoChain),
        ];
        word.look_up(&names)
    }
}
