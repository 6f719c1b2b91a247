//! Where the words of an expression look. Each `vlan`, `mpls` or `pppoes` moves that for all later words.
//!
//! The program's parser sees through tags. It does not see into a tunnel, so there each word is a formula.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::words::Word;
use crate::error::Result;
use crate::filter::formula::{Formula, Operator};
use crate::filter::matching::masked_address;
use crate::filter::prefix::left_aligned;
use crate::filter::step::{End, Test, found};
use crate::filter::{Bits, Layer, Match};

pub(super) const IPV4: u16 = 0x0800;
pub(super) const IPV6: u16 = 0x86dd;
/// An EtherType field up to this value holds an 802.3 length instead, and an LLC header follows.
pub(super) const MAX_LENGTH_FIELD: u16 = 1500;
const TAGS: [u16; 3] = [0x8100, 0x88a8, 0x9100];
const MPLS: u16 = 0x8847;
const PPPOE_SESSION: u16 = 0x8864;
const PPPOE_LEN: u16 = 6;
const FRAGMENT_HEADER: u8 = 44;

#[derive(Clone, Copy, PartialEq)]
enum Tunnel {
    Mpls { labels: u8 },
    Pppoe,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Scope {
    tags: u8,
    tunnel: Option<Tunnel>,
}

fn byte(at: u16) -> Bits {
    Bits::u8(Layer::Ethernet, at)
}

fn half(at: u16) -> Bits {
    Bits::u16(Layer::Ethernet, at)
}

fn word(at: u16) -> Bits {
    Bits::u32(Layer::Ethernet, at)
}

impl Scope {
    pub(super) fn enter_vlan(&mut self, word: Word<'_>, id: Option<u16>) -> Result<Match> {
        let depth = self.outside_tunnel(word)?.tags;
        if depth == 2 {
            let remedy = "each `vlan` looks one tag deeper; for a list, write `vlan and (ether[14:2] & \
                          0xfff = 1 or ether[14:2] & 0xfff = 2)`";
            return Err(word.error("would be a third tag, and two are read", remedy));
        }
        self.tags += 1;
        Ok(Match::of(match id {
            Some(id) => Test::vlan(depth, id),
            None => Test::ALWAYS.requiring(found::TAG << depth),
        }))
    }

    pub(super) fn enter_mpls(&mut self, first: Word<'_>, label: Option<u32>) -> Result<Match> {
        let at = self.network_start();
        let labels = match self.tunnel {
            Some(Tunnel::Mpls { labels }) => labels.saturating_add(1),
            _ => self.outside_tunnel(first).map(|_| 1)?,
        };
        self.tunnel = Some(Tunnel::Mpls { labels });
        let label = label.map(|label| Match::equals(word(at).masked(!0 << 12), label << 12));
        Ok(label.into_iter().fold(self.all(), Match::and))
    }

    pub(super) fn enter_pppoe(&mut self, word: Word<'_>, session: Option<u32>) -> Result<Match> {
        let at = self.outside_tunnel(word)?.network_start();
        self.tunnel = Some(Tunnel::Pppoe);
        let session = session.map(|session| Match::equals(half(at + 2), session));
        Ok(session.into_iter().fold(self.all(), Match::and))
    }

    /// Refuses `word` if it would look into a tunnel.
    pub(super) fn outside_tunnel(self, word: Word<'_>) -> Result<Self> {
        let name = match self.tunnel {
            None => return Ok(self),
            Some(Tunnel::Mpls { .. }) => "mpls",
            Some(Tunnel::Pppoe) => "pppoes",
        };
        let remedy = format!("all later words look into the tunnel, so put it before `{name}`");
        Err(word.error(format!("cannot come after `{name}`"), remedy))
    }

    fn past_tags(self) -> u16 {
        14 + 4 * u16::from(self.tags)
    }

    pub(super) fn network_start(self) -> u16 {
        self.past_tags()
            + match self.tunnel {
                None => 0,
                Some(Tunnel::Mpls { labels }) => 4 * u16::from(labels),
                Some(Tunnel::Pppoe) => PPPOE_LEN + 2,
            }
    }

    /// The packets that have the innermost link header, and where it starts.
    pub(super) fn link(self) -> (Match, u16) {
        match self.tunnel {
            Some(Tunnel::Pppoe) => (self.all(), self.past_tags() + PPPOE_LEN),
            _ => (Match::all(), 0),
        }
    }

    /// The packets with exactly these tags, and at least this tunnel.
    pub(super) fn all(self) -> Match {
        let tagged = Match::of(Test::flags(found::TAG | found::SECOND_TAG, (1 << self.tags) - 1));
        match self.tunnel {
            None => tagged,
            Some(Tunnel::Pppoe) => tagged.and(Match::ether_type(PPPOE_SESSION)),
            Some(Tunnel::Mpls { labels }) => (1..labels)
                .map(|label| Match::equals(self.bottom_of_stack(label), 0))
                .fold(tagged.and(Match::ether_type(MPLS)), Match::and),
        }
    }

    /// The bit that says that no label follows this one, which is counted from 1.
    fn bottom_of_stack(self, label: u8) -> Bits {
        byte(self.past_tags() + 4 * u16::from(label) - 2).masked(1)
    }

    /// The packets of this IP version.
    pub(super) fn ip(self, ether_type: u16) -> Match {
        let (at, (version, ppp)) =
            (self.network_start(), if ether_type == IPV4 { (4, 0x21) } else { (6, 0x57) });
        self.all().and(match self.tunnel {
            None => Match::ether_type(ether_type),
            Some(Tunnel::Pppoe) => Match::equals(half(at - 2), ppp),
            // MPLS does not say what it carries.
            Some(Tunnel::Mpls { labels }) => Match::equals(self.bottom_of_stack(labels), 1)
                .and(Match::equals(byte(at).masked(0xf0), version << 4)),
        })
    }

    /// The packets of this EtherType, which `word` names.
    pub(super) fn network(self, word: Word<'_>, ether_type: u16) -> Result<Match> {
        let in_place = Match::equals(half(self.network_start() - 2), ether_type.into());
        Ok(match ether_type {
            IPV4 | IPV6 => self.ip(ether_type),
            _ if self.is_ppp() && word.is_number() => self.all().and(in_place),
            // The parser has gone past the tag.
            _ if TAGS.contains(&ether_type) => self.outside_tunnel(word).map(|_| in_place)?,
            _ => self.outside_tunnel(word)?.all().and(Match::ether_type(ether_type)),
        })
    }

    pub(super) fn is_tunnel(self) -> bool {
        self.tunnel.is_some()
    }

    pub(super) fn is_ppp(self) -> bool {
        self.tunnel == Some(Tunnel::Pppoe)
    }

    /// The packets with an LLC header whose first bytes are `start`.
    pub(super) fn llc(self, word: Word<'_>, start: &[Option<u8>]) -> Result<Match> {
        let at = self.outside_tunnel(word)?.network_start();
        let has_length = Match::within(half(at - 2), ..=u32::from(MAX_LENGTH_FIELD));
        let bytes =
            (at..).zip(start).filter_map(|(at, it)| Some(Match::equals(byte(at), (*it)?.into())));
        // Two bytes of ones there are bare IPX.
        let is_llc = start.is_empty().then(|| Match::within(half(at), ..0xffff));
        Ok(bytes.chain(is_llc).fold(self.all().and(has_length), Match::and))
    }

    /// The packets of this IP protocol, over one version or both.
    pub(super) fn protocol(self, over: Option<u16>, number: u8) -> Match {
        let is = |at, number: u8| Match::equals(byte(self.network_start() + at), number.into());
        match (over, self.tunnel) {
            (None, None) => self.all().and(Match::protocol(number)),
            (Some(over), None) => self.ip(over).and(Match::protocol(number)),
            (None, _) => self.protocol(Some(IPV4), number).or(self.protocol(Some(IPV6), number)),
            (Some(IPV4), _) => self.ip(IPV4).and(is(9, number)),
            _ => self.ip(IPV6).and(is(6, number).or(is(6, FRAGMENT_HEADER).and(is(40, number)))),
        }
    }

    /// Compares an address of IP or ARP. `mask` is left-aligned.
    pub(super) fn address(self, end: End, address: IpAddr, mask: u128) -> Match {
        if self.tunnel.is_none() {
            return self.all().and(Match::of(masked_address(end, address, mask)));
        }
        let (version, at, words) =
            if address.is_ipv4() { (IPV4, [12, 16], 1) } else { (IPV6, [8, 24], 4) };
        let each = (0..words).map(|index| {
            let [mask, value] =
                [mask, left_aligned(address)].map(|all| (all >> (96 - 32 * index)) as u32);
            Match::equals(
                word(self.network_start() + at[end as usize] + 4 * index).masked(mask),
                value,
            )
        });
        each.fold(self.ip(version), Match::and)
    }

    /// Compares a port of one protocol, or of any that has ports.
    pub(super) fn ports(self, protocol: Option<u8>, end: End, range: RangeInclusive<u16>) -> Match {
        if self.tunnel.is_none() {
            let scope = protocol.map_or(self.all(), |number| self.protocol(None, number));
            return scope.and(Match::of(Test::ports(end, range).requiring(found::PORTS)));
        }
        let over = |version| {
            let (carries, at) = (protocol.map_or(vec![6, 17, 132], |it| vec![it]), 2 * end as u32);
            let (is_there, port) = self.transport(version, &carries, at.into(), 2);
            is_there.and(Match::number_within(
                port,
                u32::from(*range.start())..=u32::from(*range.end()),
            ))
        };
        over(IPV4).or(over(IPV6))
    }

    /// The packets with a transport header of one of `protocols`, and the number `index` bytes into it.
    pub(super) fn transport(
        self,
        version: u16,
        protocols: &[u8],
        index: Formula,
        bytes: u8,
    ) -> (Match, Formula) {
        let at = self.network_start();
        let carrying = |is: &dyn Fn(u8) -> Match| {
            protocols
                .iter()
                .map(|&it| is(it))
                .reduce(Match::or)
                .into_iter()
                .fold(self.ip(version), Match::and)
        };
        if self.tunnel.is_none() {
            return (carrying(&Match::protocol), index.read_further(Layer::Transport, 0, bytes));
        }
        let field = byte(at + if version == IPV4 { 9 } else { 6 });
        let carrying = carrying(&|number| Match::equals(field, number.into()));
        if version == IPV6 {
            return (carrying, index.read_further(Layer::Ethernet, at + 40, bytes));
        }
        let header_len = Formula::read(Layer::Ethernet, at, 1)
            .then(Operator::And, 0x0f)
            .then(Operator::Multiply, 4);
        let is_whole = Match::equals(half(at + 6).masked(0x3fff), 0);
        (
            carrying.and(is_whole),
            index.then(Operator::Add, header_len).read_further(Layer::Ethernet, at, bytes),
        )
    }
}
