//! The rules that choose a routing table, as `ip rule` shows them.

use std::io;
use std::ops::RangeInclusive;

use super::config::HostConfig;
use super::flow::Flow;
use super::message::{self, HEADER};
use super::reach::ReachFinder;
use crate::filter::Prefix;
use crate::host::fields::{u16_at, u32_at, until_zero};
use crate::host::ip_version::{IpVersion, PerVersion};
use crate::host::links::{LOOPBACK, parse_prefix};
use crate::sys::netlink::attributes;

pub(super) const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;
pub(super) const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;
const DEFAULT_TABLE: u32 = libc::RT_TABLE_DEFAULT as u32;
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
pub(super) enum FibAction {
    Table(u32),
    /// Goes on at the first rule with this priority, if there is one.
    Goto(u32),
    Nothing,
    Refuse,
}

/// One thing that a rule asks of a flow.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Selector {
    Source(Prefix),
    Destination(Prefix),
    /// The kernel's rules see the host's own packets as coming from `lo`.
    Input(u32),
    Output(u32),
    Mark {
        value: u32,
        mask: u32,
    },
    Users(RangeInclusive<u32>),
    Protocol(u8),
    SourcePorts(RangeInclusive<u16>),
    DestinationPorts(RangeInclusive<u16>),
    /// The flow is in a VRF. The kernel is asked about such flows, so here it never holds.
    InVrf,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct FibRule {
    pub(super) priority: u32,
    pub(super) action: FibAction,
    /// A route with a prefix this short, or shorter, is passed over.
    pub(super) suppressed_bits: Option<u8>,
    /// False if the rule asks for more than `selectors` can hold, such as a `tos`.
    pub(super) is_understood: bool,
    pub(super) is_inverted: bool,
    pub(super) selectors: Vec<Selector>,
}

/// Whether a rule applies to a flow.
pub(super) enum RuleMatch {
    Yes,
    No,
    AskKernel,
}

/// Each list is in order.
pub(super) type FibRules = PerVersion<Vec<FibRule>>;

/// `host` gives the index of each interface that a rule names.
pub(super) fn dump(host: &HostConfig) -> io::Result<FibRules> {
    let mut all = FibRules::default();
    for version in IpVersion::BOTH {
        let rules = &mut all[version];
        message::start_dump(libc::RTM_GETRULE, version)?
            .read_all(|message| rules.extend(FibRule::parse(message.body, host)))?;
        // A kernel without policy routing lists none.
        if rules.is_empty() {
            *rules = vec![FibRule::for_all(LOCAL_TABLE), FibRule::for_all(MAIN_TABLE)];
        }
    }
    Ok(all)
}

impl Selector {
    #[inline]
    pub(super) fn is_of_ports(&self) -> bool {
        matches!(self, Self::SourcePorts(_) | Self::DestinationPorts(_))
    }

    #[inline]
    fn holds_for(&self, flow: &Flow) -> bool {
        match self {
            Self::Source(prefix) => match flow.source {
                Some(source) => prefix.contains(source),
                // IPv4 looks such a flow up with the source 0.0.0.0.
                None => prefix.address().is_ipv4() && prefix.address().is_unspecified(),
            },
            Self::Destination(prefix) => prefix.contains(flow.destination),
            Self::Input(index) => *index == flow.input.max(LOOPBACK),
            Self::Output(index) => *index == flow.output,
            Self::Mark { value, mask } => (value ^ flow.mark) & mask == 0,
            Self::Users(range) => range.contains(&flow.user),
            Self::Protocol(number) => *number == flow.protocol,
            Self::SourcePorts(range) => range.contains(&flow.source_port),
            Self::DestinationPorts(range) => range.contains(&flow.destination_port),
            Self::InVrf => false,
        }
    }
}

impl FibRule {
    /// A rule that looks every flow up in `table`.
    pub(super) fn for_all(table: u32) -> Self {
        Self {
            priority: 0,
            action: FibAction::Table(table),
            suppressed_bits: None,
            is_understood: true,
            is_inverted: false,
            selectors: Vec::new(),
        }
    }

    /// Whether it is one of the rules that the kernel starts with.
    pub(super) fn is_standard(&self) -> bool {
        matches!(self.action, FibAction::Table(LOCAL_TABLE | MAIN_TABLE | DEFAULT_TABLE))
            && self.selectors.is_empty()
            && self.suppressed_bits.is_none()
            && self.is_understood
            && !self.is_inverted
    }

    #[inline]
    pub(super) fn matches(&self, flow: &Flow) -> RuleMatch {
        let all_hold = self.selectors.iter().all(|selector| selector.holds_for(flow));
        // A selector that is not understood cannot make a plain rule match once another has failed.
        if !self.is_understood && (all_hold || self.is_inverted) {
            RuleMatch::AskKernel
        } else if all_hold != self.is_inverted {
            RuleMatch::Yes
        } else {
            RuleMatch::No
        }
    }

    /// Whether it may match just one of two flows that differ in no selector that is not understood.
    pub(super) fn tells_apart(&self, one: &Flow, other: &Flow) -> bool {
        let all_hold = |flow| self.selectors.iter().all(|selector| selector.holds_for(flow));
        all_hold(one) != all_hold(other)
    }

    /// Narrows `reach` to the flows that it treats as it does `flow`.
    #[inline]
    pub(super) fn narrow(&self, flow: &Flow, reach: &mut ReachFinder) {
        if self.selectors.is_empty() || !reach.is_active() {
            return;
        }
        let mut destinations = None;
        let mut looks_at_ports = false;
        for selector in &self.selectors {
            match selector {
                Selector::Destination(prefix) => destinations = Some(*prefix),
                Selector::DestinationPorts(_) => looks_at_ports = true,
                Selector::SourcePorts(_) if reach.spans_source_ports => looks_at_ports = true,
                _ if selector.holds_for(flow) => {}
                // This selector fails for all of those flows, so the others do not count.
                _ => return,
            }
        }
        if let Some(prefix) = destinations {
            reach.split_at_prefix(prefix);
        }
        if looks_at_ports && destinations.is_none_or(|prefix| prefix.contains(flow.destination)) {
            reach.give_up();
        }
    }

    /// `flow` as a socket of the host would have to change it for every selector to hold, if one can. A
    /// socket chooses its mark, user, ports and interface, and its source if `flow` has none.
    pub(super) fn example(&self, mut flow: Flow, host: &HostConfig) -> Option<Flow> {
        for selector in &self.selectors {
            match selector {
                Selector::Source(prefix) => match flow.source {
                    Some(source) if prefix.contains(source) => {}
                    Some(_) => return None,
                    None => {
                        let in_prefix = host.addresses.iter().filter(|&&own| prefix.contains(own));
                        flow.source = Some(*in_prefix.min()?);
                    }
                },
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
                Selector::SourcePorts(range) => flow.source_port = *range.start(),
                Selector::DestinationPorts(range) => flow.destination_port = *range.start(),
            }
        }
        Some(flow)
    }

    fn parse(body: &[u8], host: &HostConfig) -> Option<Self> {
        const FIB_RULE_INVERT: u32 = 2;
        const FIB_RULE_FIND_SADDR: u32 = 1 << 16;
        const FR_ACT_TO_TBL: u8 = 1;
        const FR_ACT_GOTO: u8 = 2;
        const FR_ACT_NOP: u8 = 3;
        let (header, list) = body.split_first_chunk::<HEADER>()?;
        let &[_, destination_bits, source_bits, tos, table, _, _, action, ..] = header;
        let flags = u32_at(header, 8)?;
        let mut rule = Self {
            is_understood: tos == 0 && flags & FIB_RULE_FIND_SADDR == 0,
            is_inverted: flags & FIB_RULE_INVERT != 0,
            ..Self::for_all(table.into())
        };
        let mut goto_priority = 0;
        let mut mark = 0;
        for (kind, value) in attributes(list) {
            let number = u32_at(value, 0);
            let ports = || Some(u16_at(value, 0)?..=u16_at(value, 2)?);
            let mut select = |selector| rule.selectors.push(selector);
            match kind {
                fra::TABLE => rule.action = FibAction::Table(number?),
                fra::GOTO => goto_priority = number?,
                fra::PRIORITY => rule.priority = number?,
                fra::SUPPRESS_PREFIXLEN => rule.suppressed_bits = number?.try_into().ok(),
                fra::SRC => select(Selector::Source(parse_prefix(value, source_bits)?)),
                fra::DST => select(Selector::Destination(parse_prefix(value, destination_bits)?)),
                fra::IIFNAME => select(Selector::Input(index_of(value, host))),
                fra::OIFNAME => select(Selector::Output(index_of(value, host))),
                // The mask follows the mark.
                fra::FWMARK => mark = number?,
                fra::FWMASK => select(Selector::Mark { value: mark, mask: number? }),
                fra::UID_RANGE => select(Selector::Users(number?..=u32_at(value, 4)?)),
                fra::IP_PROTO => select(Selector::Protocol(*value.first()?)),
                fra::SPORT_RANGE => select(Selector::SourcePorts(ports()?)),
                fra::DPORT_RANGE => select(Selector::DestinationPorts(ports()?)),
                fra::L3MDEV => select(Selector::InVrf),
                fra::SPORT_MASK | fra::DPORT_MASK if u16_at(value, 0)? == u16::MAX => {}
                // The range beside any other mask means something else.
                fra::SPORT_MASK | fra::DPORT_MASK => {
                    rule.selectors.retain(|selector| !selector.is_of_ports());
                    rule.is_understood = false;
                }
                fra::FLOW | fra::PAD | fra::PROTOCOL => {}
                _ => rule.is_understood = false,
            }
        }
        rule.action = match action {
            FR_ACT_TO_TBL => rule.action,
            FR_ACT_GOTO => FibAction::Goto(goto_priority),
            FR_ACT_NOP => FibAction::Nothing,
            _ => FibAction::Refuse,
        };
        Some(rule)
    }
}

/// The index of the interface that a rule names.
fn index_of(name: &[u8], host: &HostConfig) -> u32 {
    for (&index, link) in &host.links {
        if link.name == until_zero(name) {
            return index;
        }
    }
    DETACHED
}
