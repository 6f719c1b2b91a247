//! The rules that choose a routing table, as `ip rule` shows them.

use std::io;
use std::ops::RangeInclusive;

use super::flow::Flow;
use super::host::Host;
use super::parse::{self, FAMILIES, HEADER, request, word};
use crate::filter::Prefix;
use crate::sys::netlink::{Dump, attributes};

pub(super) const LOCAL: u32 = libc::RT_TABLE_LOCAL as u32;
pub(super) const MAIN: u32 = libc::RT_TABLE_MAIN as u32;
const DEFAULT: u32 = libc::RT_TABLE_DEFAULT as u32;
/// The kernel's rules see the host's own packets as coming from `lo`.
const LOOPBACK: u32 = 1;
/// The index of an interface that does not exist.
const DETACHED: u32 = u32::MAX;

/// The attributes of `linux/fib_rules.h`.
mod fra {
    pub const DST: u16 = 1;
    pub const SRC: u16 = 2;
    pub const IIFNAME: u16 = 3;
    pub const GOTO: u16 = 4;
    pub const PRIORITY: u16 = 6;
    pub const FWMARK: u16 = 10;
    pub const FLOW: u16 = 11;
    pub const SUPPRESS_PREFIXLEN: u16 = 14;
    pub const TABLE: u16 = 15;
    pub const FWMASK: u16 = 16;
    pub const OIFNAME: u16 = 17;
    pub const PAD: u16 = 18;
    pub const L3MDEV: u16 = 19;
    pub const UID_RANGE: u16 = 20;
    pub const PROTOCOL: u16 = 21;
    pub const IP_PROTO: u16 = 22;
    pub const SPORT_RANGE: u16 = 23;
    pub const DPORT_RANGE: u16 = 24;
    pub const SPORT_MASK: u16 = 28;
    pub const DPORT_MASK: u16 = 29;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Table(u32),
    /// Goes on at the first rule with this priority, if there is one.
    Goto(u32),
    Nothing,
    Refuse,
}

/// One thing that a rule asks of a flow.
#[derive(Clone, Debug, PartialEq)]
enum Selector {
    Source(Prefix),
    Destination(Prefix),
    Input(u32),
    Output(u32),
    Mark {
        value: u32,
        mask: u32,
    },
    Users(RangeInclusive<u32>),
    Protocol(u8),
    /// The index is that of [`Flow::ports`].
    Ports(usize, RangeInclusive<u16>),
    /// The flow is in a VRF. The kernel is asked about those, so here it never holds.
    InVrf,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rule {
    pub(super) priority: u32,
    pub(super) action: Action,
    /// A route with a prefix this short, or shorter, is passed over.
    pub(super) suppressed_bits: Option<u8>,
    /// False if it has more than the selectors here, such as a `tos`.
    pub(super) is_understood: bool,
    is_inverted: bool,
    selectors: Vec<Selector>,
}

/// For IPv4, then IPv6, each in order.
pub(super) type Rules = [Vec<Rule>; 2];

pub(super) fn read(host: &Host) -> io::Result<Rules> {
    let [v4, v6] = FAMILIES.map(|family| {
        let mut rules = Vec::new();
        Dump::start(libc::RTM_GETRULE, &request::<HEADER>(family))?
            .read_all(|message| rules.extend(Rule::parse(message.body, host)))?;
        // A kernel without policy routing lists none.
        Ok::<_, io::Error>(if rules.is_empty() {
            [LOCAL, MAIN].map(Rule::for_all).into()
        } else {
            rules
        })
    });
    Ok([v4?, v6?])
}

impl Rule {
    fn for_all(table: u32) -> Self {
        Self {
            priority: 0,
            action: Action::Table(table),
            suppressed_bits: None,
            is_understood: true,
            is_inverted: false,
            selectors: Vec::new(),
        }
    }

    /// Whether it is one of those that the kernel starts with.
    pub(super) fn is_standard(&self) -> bool {
        let is_for = |table| *self == Self { priority: self.priority, ..Self::for_all(table) };
        [LOCAL, MAIN, DEFAULT].into_iter().any(is_for)
    }

    /// Whether it can tell two datagrams apart that arrive for one address.
    pub(super) fn looks_at_sender(&self) -> bool {
        let does = |it: &Selector| matches!(it, Selector::Source(_) | Selector::Ports(..));
        !self.is_understood || self.selectors.iter().any(does)
    }

    pub(super) fn looks_at_mark(&self) -> bool {
        self.selectors.iter().any(|selector| matches!(selector, Selector::Mark { .. }))
    }

    /// `flow` as a socket of the host would have to change it for every selector to hold, if one can. A
    /// socket chooses its mark, user, ports and interface, and its source if `flow` has none.
    pub(super) fn example(&self, mut flow: Flow, host: &Host) -> Option<Flow> {
        for selector in &self.selectors {
            match selector {
                Selector::Source(prefix) => {
                    let own =
                        || host.addresses.iter().copied().filter(|&own| prefix.contains(own)).min();
                    flow.source =
                        Some(flow.source.or_else(own).filter(|&own| prefix.contains(own))?);
                }
                Selector::Destination(prefix) if prefix.contains(flow.destination) => {}
                Selector::Input(LOOPBACK) => {}
                Selector::Destination(_)
                | Selector::Input(_)
                | Selector::Output(DETACHED)
                | Selector::InVrf => return None,
                Selector::Output(index) => flow.output = *index,
                Selector::Mark { value, mask } => flow.mark = (flow.mark & !mask) | (value & mask),
                Selector::Users(range) => flow.user = *range.start(),
                Selector::Protocol(number) => flow.protocol = *number,
                Selector::Ports(end, range) => flow.ports[*end] = *range.start(),
            }
        }
        Some(flow)
    }

    /// Whether it makes the kernel read the protocol and the ports of packets that come in.
    #[inline]
    pub(super) fn has_packets_dissected(&self) -> bool {
        let needs = |it: &Selector| matches!(it, Selector::Protocol(_) | Selector::Ports(..));
        self.selectors.iter().any(needs) && !self.selectors.contains(&Selector::Input(LOOPBACK))
    }

    /// `None` if only the kernel can tell.
    #[inline]
    pub(super) fn matches(&self, flow: &Flow) -> Option<bool> {
        let holds = |selector: &Selector| match selector {
            Selector::Source(prefix) => match flow.source {
                Some(source) => prefix.contains(source),
                None => prefix.address().is_ipv4() && prefix.address().is_unspecified(),
            },
            Selector::Destination(prefix) => prefix.contains(flow.destination),
            Selector::Input(index) => *index == flow.input.max(LOOPBACK),
            Selector::Output(index) => *index == flow.output,
            Selector::Mark { value, mask } => (value ^ flow.mark) & mask == 0,
            Selector::Users(range) => range.contains(&flow.user),
            Selector::Protocol(number) => *number == flow.protocol,
            Selector::Ports(end, range) => range.contains(&flow.ports[*end]),
            Selector::InVrf => false,
        };
        let all_hold = self.selectors.iter().all(holds);
        (self.is_understood || !(all_hold || self.is_inverted))
            .then_some(all_hold != self.is_inverted)
    }

    fn parse(body: &[u8], host: &Host) -> Option<Self> {
        const FIB_RULE_INVERT: u32 = 2;
        const FIB_RULE_FIND_SADDR: u32 = 1 << 16;
        let (header, list) = body.split_first_chunk::<HEADER>()?;
        let (&[_, destination_bits, source_bits, tos, table, _, _, action, ..], flags) =
            (header, word(header, 2)?);
        let mut rule = Self {
            is_understood: tos == 0 && flags & FIB_RULE_FIND_SADDR == 0,
            is_inverted: flags & FIB_RULE_INVERT != 0,
            ..Self::for_all(table.into())
        };
        let (mut target, mut mark) = (0, 0);
        let index = |name: &[u8]| {
            let found = host.links.iter().find(|(_, link)| link.name == name);
            found.map_or(DETACHED, |(&index, _)| index)
        };
        for (kind, value) in attributes(list) {
            let half = |at: usize| value.as_chunks().0.get(at).copied().map(u16::from_ne_bytes);
            match kind {
                fra::TABLE => rule.action = Action::Table(word(value, 0)?),
                fra::GOTO => target = word(value, 0)?,
                fra::PRIORITY => rule.priority = word(value, 0)?,
                fra::SUPPRESS_PREFIXLEN => rule.suppressed_bits = word(value, 0)?.try_into().ok(),
                // The mask follows it.
                fra::FWMARK => mark = word(value, 0)?,
                fra::FLOW | fra::PAD | fra::PROTOCOL => {}
                fra::SPORT_MASK | fra::DPORT_MASK if half(0)? == u16::MAX => {}
                // The range beside such a mask means something else.
                fra::SPORT_MASK | fra::DPORT_MASK => {
                    rule.selectors.retain(|it| !matches!(it, Selector::Ports(..)));
                    rule.is_understood = false;
                }
                _ => rule.selectors.push(match kind {
                    fra::SRC => Selector::Source(parse::prefix(value, source_bits)?),
                    fra::DST => Selector::Destination(parse::prefix(value, destination_bits)?),
                    fra::IIFNAME => Selector::Input(index(value)),
                    fra::OIFNAME => Selector::Output(index(value)),
                    fra::FWMASK => Selector::Mark { value: mark, mask: word(value, 0)? },
                    fra::UID_RANGE => Selector::Users(word(value, 0)?..=word(value, 1)?),
                    fra::IP_PROTO => Selector::Protocol(*value.first()?),
                    fra::SPORT_RANGE => Selector::Ports(0, half(0)?..=half(1)?),
                    fra::DPORT_RANGE => Selector::Ports(1, half(0)?..=half(1)?),
                    fra::L3MDEV => Selector::InVrf,
                    _ => {
                        rule.is_understood = false;
                        continue;
                    }
                }),
            }
        }
        // The `FR_ACT_` values.
        rule.action = match action {
            1 => rule.action,
            2 => Action::Goto(target),
            3 => Action::Nothing,
            _ => Action::Refuse,
        };
        Some(rule)
    }
}
