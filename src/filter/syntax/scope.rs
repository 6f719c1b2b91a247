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
use crate::filter::step::{FlowEnd, StepTest, found};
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
/// TCP, UDP and SCTP.
const WITH_PORTS: [u8; 3] = [6, 17, 132];

#[derive(Clone, Copy, PartialEq)]
enum Tunnel {
    Mpls { labels: u8 },
    Pppoe,
}

/// The tags and the tunnel that the words so far have gone past.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Scope {
    tags: u8,
    tunnel: Option<Tunnel>,
}

// The numbers of 8, 16 and 32 bits at an offset from the start of the packet.

fn u8_at(at: u16) -> Bits {
    Bits::u8(Layer::Ethernet, at)
}

fn u16_at(at: u16) -> Bits {
    Bits::u16(Layer::Ethernet, at)
}

fn u32_at(at: u16) -> Bits {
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
            Some(id) => StepTest::vlan(depth, id),
            None => StepTest::ALWAYS.requiring(found::TAG << depth),
        }))
    }

    pub(super) fn enter_mpls(&mut self, first: Word<'_>, label: Option<u32>) -> Result<Match> {
        let at = self.network_start();
        let labels = match self.tunnel {
            Some(Tunnel::Mpls { labels }) => labels.saturating_add(1),
            _ => {
                self.outside_tunnel(first)?;
                1
            }
        };
        self.tunnel = Some(Tunnel::Mpls { labels });
        let Some(label) = label else { return Ok(self.all()) };
        // The label is the top 20 bits of its entry.
        Ok(self.all().and(Match::equals(u32_at(at).masked(!0 << 12), label << 12)))
    }

    pub(super) fn enter_pppoe(&mut self, word: Word<'_>, session: Option<u32>) -> Result<Match> {
        let at = self.outside_tunnel(word)?.network_start();
        self.tunnel = Some(Tunnel::Pppoe);
        let Some(session) = session else { return Ok(self.all()) };
        Ok(self.all().and(Match::equals(u16_at(at + 2), session)))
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
        let tunnel_len = match self.tunnel {
            None => 0,
            Some(Tunnel::Mpls { labels }) => 4 * u16::from(labels),
            // PPP's protocol field follows the PPPoE header.
            Some(Tunnel::Pppoe) => PPPOE_LEN + 2,
        };
        self.past_tags() + tunnel_len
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
        let tagged =
            Match::of(StepTest::flags(found::TAG | found::SECOND_TAG, (1 << self.tags) - 1));
        match self.tunnel {
            None => tagged,
            Some(Tunnel::Pppoe) => tagged.and(Match::ether_type(PPPOE_SESSION)),
            Some(Tunnel::Mpls { labels }) => {
                let mut matching = tagged.and(Match::ether_type(MPLS));
                for label in 1..labels {
                    matching = matching.and(Match::equals(self.bottom_of_stack(label), 0));
                }
                matching
            }
        }
    }

    /// The bit that says that no label follows this one, which is counted from 1.
    fn bottom_of_stack(self, label: u8) -> Bits {
        u8_at(self.past_tags() + 4 * u16::from(label) - 2).masked(1)
    }

    /// The packets of this IP version.
    pub(super) fn ip(self, ether_type: u16) -> Match {
        let at = self.network_start();
        let (version, ppp_protocol) = if ether_type == IPV4 { (4, 0x21) } else { (6, 0x57) };
        self.all().and(match self.tunnel {
            None => Match::ether_type(ether_type),
            Some(Tunnel::Pppoe) => Match::equals(u16_at(at - 2), ppp_protocol),
            // MPLS does not say what it carries.
            Some(Tunnel::Mpls { labels }) => Match::equals(self.bottom_of_stack(labels), 1)
                .and(Match::equals(u8_at(at).masked(0xf0), version << 4)),
        })
    }

    /// The packets of this EtherType, which `word` names.
    pub(super) fn network(self, word: Word<'_>, ether_type: u16) -> Result<Match> {
        let in_place = Match::equals(u16_at(self.network_start() - 2), ether_type.into());
        if ether_type == IPV4 || ether_type == IPV6 {
            return Ok(self.ip(ether_type));
        }
        if self.is_ppp() && word.is_number() {
            return Ok(self.all().and(in_place));
        }
        self.outside_tunnel(word)?;
        // The parser goes past a tag, so a tag's own EtherType has to be read in place.
        if TAGS.contains(&ether_type) {
            return Ok(in_place);
        }
        Ok(self.all().and(Match::ether_type(ether_type)))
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
        let has_length = Match::within(u16_at(at - 2), ..=u32::from(MAX_LENGTH_FIELD));
        let mut matching = self.all().and(has_length);
        for (at, byte) in (at..).zip(start) {
            if let Some(byte) = *byte {
                matching = matching.and(Match::equals(u8_at(at), byte.into()));
            }
        }
        if start.is_empty() {
            // Two bytes of ones there are bare IPX.
            matching = matching.and(Match::within(u16_at(at), ..0xffff));
        }
        Ok(matching)
    }

    /// The packets of this IP protocol, over the version with the EtherType `over` or else over both.
    pub(super) fn protocol(self, over: Option<u16>, number: u8) -> Match {
        let is = |at, number: u8| Match::equals(u8_at(self.network_start() + at), number.into());
        match (over, self.tunnel) {
            (None, None) => self.all().and(Match::protocol(number)),
            (Some(over), None) => self.ip(over).and(Match::protocol(number)),
            (None, _) => self.protocol(Some(IPV4), number).or(self.protocol(Some(IPV6), number)),
            (Some(IPV4), _) => self.ip(IPV4).and(is(9, number)),
            (Some(_), _) => {
                let in_fragment = is(6, FRAGMENT_HEADER).and(is(40, number));
                self.ip(IPV6).and(is(6, number).or(in_fragment))
            }
        }
    }

    /// The packets of this IP protocol, or all packets if none is given.
    pub(super) fn carrying(self, protocol: Option<u8>) -> Match {
        match protocol {
            Some(number) => self.protocol(None, number),
            None => self.all(),
        }
    }

    /// Compares an address of IP or ARP. `mask` is left-aligned.
    pub(super) fn address(self, end: FlowEnd, address: IpAddr, mask: u128) -> Match {
        if self.tunnel.is_none() {
            return self.all().and(Match::of(masked_address(end, address, mask)));
        }
        let (version, offsets, words) =
            if address.is_ipv4() { (IPV4, [12, 16], 1) } else { (IPV6, [8, 24], 4) };
        let start = self.network_start() + offsets[end as usize];
        let mut matching = self.ip(version);
        for index in 0..words {
            let word_of = |whole: u128| (whole >> (96 - 32 * index)) as u32;
            let bits = u32_at(start + 4 * index).masked(word_of(mask));
            matching = matching.and(Match::equals(bits, word_of(left_aligned(address))));
        }
        matching
    }

    /// Compares a port of one protocol, or of any that has ports.
    pub(super) fn ports(
        self,
        protocol: Option<u8>,
        end: FlowEnd,
        range: RangeInclusive<u16>,
    ) -> Match {
        if self.tunnel.is_none() {
            let test = StepTest::ports(end, range).requiring(found::PORTS);
            return self.carrying(protocol).and(Match::of(test));
        }
        let protocols = match protocol {
            Some(number) => vec![number],
            None => WITH_PORTS.to_vec(),
        };
        let offset = 2 * end as u32;
        let range = u32::from(*range.start())..=u32::from(*range.end());
        let over = |version| {
            let (has_header, port) = self.transport(version, &protocols, offset.into(), 2);
            has_header.and(Match::number_within(port, range.clone()))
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
        let protocol_field = u8_at(at + if version == IPV4 { 9 } else { 6 });
        let has_protocol = |&number: &u8| match self.tunnel {
            None => Match::protocol(number),
            Some(_) => Match::equals(protocol_field, number.into()),
        };
        let has_any = protocols.iter().map(has_protocol).reduce(Match::or);
        let has_header = self.ip(version).and(has_any.expect("there is a protocol"));
        if self.tunnel.is_none() {
            return (has_header, index.read_further(Layer::Transport, 0, bytes));
        }
        if version == IPV6 {
            return (has_header, index.read_further(Layer::Ethernet, at + 40, bytes));
        }
        let first_byte = Formula::read(Layer::Ethernet, at, 1);
        let header_len = first_byte.apply(Operator::And, 0x0f).apply(Operator::Multiply, 4);
        let number =
            index.apply(Operator::Add, header_len).read_further(Layer::Ethernet, at, bytes);
        let is_no_fragment = Match::equals(u16_at(at + 6).masked(0x3fff), 0);
        (has_header.and(is_no_fragment), number)
    }
}
