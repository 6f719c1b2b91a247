//! Conditions on packets, and combining them.

use std::net::IpAddr;
use std::ops::{Bound, Not, RangeBounds, RangeInclusive};
use std::sync::Arc;

use super::formula::{Formula, Operator};
use super::prefix::{left_aligned, mask};
use super::step::{
    Comparison, FlowEnd, HeaderField, MAX_STEPS, MatchStep, Next, StepTest, found, summary,
};
use super::{AddressSet, Bits, Layer, LookupSet, PortSet, Prefix};

/// Up to this many prefixes or port ranges get a step each. More are cheaper as one [`LookupSet`].
const LONGEST_SCAN: usize = 4;
pub(super) const MAX_VLAN: u16 = 4095;

/// A condition on a packet, for a rule of a [`Filter`](super::Filter).
///
/// Combine them with [`and`](Self::and), [`or`](Self::or) and `!`. They see through up to two VLAN
/// tags, IPv4 options, and up to 256 bytes of IPv6 extension headers. A header that is cut short
/// counts as absent.
///
/// **No fragment has ports or an ICMP type**, not even the first. So all fragments of a datagram
/// match the same rule, and a rule for a port leaves them to later rules.
///
/// ```
/// use xskit::filter::Prefix;
/// use xskit::Match;
///
/// let office: Prefix = "192.0.2.0/24".parse()?;
/// let web = Match::tcp().and(Match::destination_ports([80, 443])).and(!Match::source([office]));
/// # Ok::<(), xskit::Error>(())
/// ```
///
/// # tcpdump's syntax
///
/// `parse` reads it in any letter case: protocols, addresses, ports by number or name, `vlan`, `mpls`,
/// `pppoes`, lengths, and arithmetic on bytes such as `tcp[tcpflags] & tcp-syn != 0`.
/// [Filters](crate::manual::reference::filters#tcpdumps-syntax) lists the words, and the few differences.
/// A `#` starts a comment, and a long list of hosts, networks or ports costs one lookup.
///
/// As in tcpdump, and unlike the methods, an expression looks behind a tag only after the word
/// `vlan`; and `and` binds no tighter than `or`.
#[derive(Clone, Debug, Eq, PartialEq)]
#[must_use]
pub struct Match {
    /// Never empty, and every jump is forward. It is a flat list and not a tree, so that no
    /// expression is deep enough to overflow the stack.
    pub(super) steps: Vec<MatchStep>,
    /// Reported when the filter is loaded, so that building one needs no `?`.
    pub(super) invalid: Option<InvalidMatch>,
}

/// Why a [`Match`] cannot be loaded.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum InvalidMatch {
    /// It has more than [`MAX_STEPS`].
    TooLong,
    /// This id is above [`MAX_VLAN`].
    Vlan(u16),
}

impl Match {
    pub(super) fn of(test: StepTest) -> Self {
        let step = MatchStep { test, if_true: Next::Answer(true), if_false: Next::Answer(false) };
        Self { steps: vec![step], invalid: None }
    }

    /// Every packet.
    pub fn all() -> Self {
        Self::of(StepTest::ALWAYS)
    }

    /// What keeps a host reachable: SSH (TCP from or to port 22), ARP, IPv6 neighbour discovery, and
    /// the multicast listener messages that it relies on.
    ///
    /// ```
    /// use xskit::{Action, Filter, Match};
    ///
    /// let filter = Filter::all().rule(Match::management(), Action::Pass);
    /// ```
    pub fn management() -> Self {
        let ssh = Self::tcp().and(Self::source_ports([22]).or(Self::destination_ports([22])));
        let discovery = Self::ipv6().and(Self::icmp_types((130..=137).chain([143])));
        Self::ether_type(0x0806).or(ssh).or(discovery)
    }

    /// The EtherType after any VLAN tags is this one.
    ///
    /// ```
    /// use xskit::Match;
    ///
    /// let ptp = Match::ether_type(0x88f7);
    /// ```
    pub fn ether_type(ether_type: u16) -> Self {
        Self::of(StepTest::ether_type(ether_type))
    }

    /// From this Ethernet address.
    pub fn source_mac(mac: [u8; 6]) -> Self {
        Self::mac(FlowEnd::Source, mac)
    }

    /// To this Ethernet address.
    ///
    /// ```
    /// use xskit::Match;
    ///
    /// let broadcast = Match::destination_mac([0xff; 6]);
    /// ```
    pub fn destination_mac(mac: [u8; 6]) -> Self {
        Self::mac(FlowEnd::Destination, mac)
    }

    /// There is no VLAN tag in the packet. One that the NIC has stripped is not seen.
    pub fn untagged() -> Self {
        Self::of(StepTest::flags(found::TAG, 0))
    }

    /// The first or only VLAN tag has this id, from 0 to 4095.
    ///
    /// ```
    /// use xskit::Match;
    ///
    /// let q_in_q = Match::vlan(100).and(Match::inner_vlan(7));
    /// ```
    pub fn vlan(id: u16) -> Self {
        Self::tag(0, id)
    }

    /// The second of two VLAN tags has this id, from 0 to 4095.
    pub fn inner_vlan(id: u16) -> Self {
        Self::tag(1, id)
    }

    /// IPv4.
    pub fn ipv4() -> Self {
        Self::ether_type(0x0800)
    }

    /// IPv6.
    pub fn ipv6() -> Self {
        Self::ether_type(0x86dd)
    }

    /// IPv4 or IPv6 that carries this protocol, or a fragment of it.
    ///
    /// ```
    /// use xskit::Match;
    ///
    /// let gre_over_ipv4 = Match::ipv4().and(Match::protocol(47));
    /// ```
    pub fn protocol(number: u8) -> Self {
        Self::of(StepTest::protocol(number))
    }

    /// TCP over IPv4 or IPv6.
    pub fn tcp() -> Self {
        Self::protocol(6)
    }

    /// UDP over IPv4 or IPv6.
    pub fn udp() -> Self {
        Self::protocol(17)
    }

    /// Any fragment of an IPv4 or IPv6 datagram.
    pub fn fragment() -> Self {
        Self::of(StepTest::ALWAYS.requiring(found::FRAGMENT))
    }

    /// IPv4 with options, or IPv6 with extension headers. Every fragment matches too, since the
    /// first may have options that the others lack.
    pub fn ip_options() -> Self {
        Self::of(StepTest::ip_options())
    }

    /// IP from any of these networks or addresses. However many there are, it costs one lookup.
    ///
    /// ```
    /// use xskit::filter::Prefix;
    /// use xskit::Match;
    ///
    /// let list = "192.0.2.0/24 198.51.100.7 2001:db8::/32";
    /// let prefixes: Vec<Prefix> = list.split(' ').map(str::parse).collect::<Result<_, _>>()?;
    /// let blocked = Match::source(prefixes);
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn source(prefixes: impl IntoIterator<Item: Into<Prefix>>) -> Self {
        Self::addresses(FlowEnd::Source, prefixes.into_iter().map(Into::into).collect())
    }

    /// IP to any of these networks or addresses. However many there are, it costs one lookup.
    ///
    /// ```
    /// use std::net::Ipv4Addr;
    ///
    /// use xskit::Match;
    ///
    /// let to_server = Match::destination([Ipv4Addr::new(192, 0, 2, 1)]);
    /// ```
    pub fn destination(prefixes: impl IntoIterator<Item: Into<Prefix>>) -> Self {
        Self::addresses(FlowEnd::Destination, prefixes.into_iter().map(Into::into).collect())
    }

    /// IP from an address that `set` has when the packet comes.
    pub fn source_in(set: &AddressSet) -> Self {
        Self::in_set(HeaderField::Address, FlowEnd::Source, set.lookup_set(), found::IP)
    }

    /// IP to an address that `set` has when the packet comes.
    pub fn destination_in(set: &AddressSet) -> Self {
        Self::in_set(HeaderField::Address, FlowEnd::Destination, set.lookup_set(), found::IP)
    }

    /// TCP, UDP or SCTP from any of these ports, such as `[53]` or `1024..=65535`.
    pub fn source_ports(ports: impl IntoIterator<Item = u16>) -> Self {
        Self::numbers(found::PORTS, FlowEnd::Source, ports.into_iter().collect())
    }

    /// TCP, UDP or SCTP to any of these ports, such as `[80, 443]` or `8000..9000`.
    ///
    /// ```
    /// use xskit::Match;
    ///
    /// let web = Match::tcp().and(Match::destination_ports([80, 443]));
    /// ```
    pub fn destination_ports(ports: impl IntoIterator<Item = u16>) -> Self {
        Self::numbers(found::PORTS, FlowEnd::Destination, ports.into_iter().collect())
    }

    /// TCP, UDP or SCTP from a port that `set` has when the packet comes.
    pub fn source_port_in(set: &PortSet) -> Self {
        Self::in_set(HeaderField::Port, FlowEnd::Source, set.lookup_set(), found::PORTS)
    }

    /// TCP, UDP or SCTP to a port that `set` has when the packet comes.
    pub fn destination_port_in(set: &PortSet) -> Self {
        Self::in_set(HeaderField::Port, FlowEnd::Destination, set.lookup_set(), found::PORTS)
    }

    /// ICMP or ICMPv6 of any of these types. The two number them differently, so add
    /// [`ipv4`](Self::ipv4) or [`ipv6`](Self::ipv6).
    ///
    /// ```
    /// use xskit::Match;
    ///
    /// let ping = Match::ipv4().and(Match::icmp_types([8]));
    /// let ping6 = Match::ipv6().and(Match::icmp_types([128]));
    /// ```
    pub fn icmp_types(types: impl IntoIterator<Item = u8>) -> Self {
        Self::numbers(found::ICMP, FlowEnd::Source, types.into_iter().map(u16::from).collect())
    }

    /// The packet has these bits, and they have this value. It needs Linux 5.18.
    ///
    /// Only the packet's end bounds a read, so on a short packet it may see Ethernet's padding.
    ///
    /// ```
    /// use xskit::filter::{Bits, Layer};
    /// use xskit::Match;
    ///
    /// let first_byte = Bits::u8(Layer::Transport, 8);
    /// let quic_long_header = Match::udp().and(Match::equals(first_byte.masked(0xc0), 0xc0));
    /// ```
    pub fn equals(bits: Bits, value: u32) -> Self {
        Self::within(bits, value..=value)
    }

    /// Like [`equals`](Self::equals), for a range of values.
    ///
    /// ```
    /// use xskit::filter::{Bits, Layer};
    /// use xskit::Match;
    ///
    /// let about_to_expire = Match::ipv4().and(Match::within(Bits::u8(Layer::Network, 8), ..2));
    /// ```
    pub fn within(bits: Bits, range: impl RangeBounds<u32>) -> Self {
        let read = Formula::read(bits.layer, bits.offset, bits.bytes);
        let number =
            if bits.mask == u32::MAX { read } else { read.apply(Operator::And, bits.mask) };
        Self::number_within(number, range)
    }

    /// The packet's length is in this range. It counts the Ethernet header and not the frame check
    /// sequence, and needs Linux 5.18.
    ///
    /// ```
    /// use xskit::Match;
    ///
    /// let may_start_quic = Match::udp().and(Match::length(1242..));
    /// ```
    pub fn length(range: impl RangeBounds<u32>) -> Self {
        Self::number_within(Formula::length(), range)
    }

    pub(super) fn number_within(number: Formula, range: impl RangeBounds<u32>) -> Self {
        let first = match range.start_bound() {
            Bound::Included(&first) => Some(first),
            Bound::Excluded(before) => before.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let last = match range.end_bound() {
            Bound::Included(&last) => Some(last),
            Bound::Excluded(after) => after.checked_sub(1),
            Bound::Unbounded => Some(u32::MAX),
        };
        let formula = match (first, last) {
            (Some(first), Some(last)) if first == last => number.apply(Operator::Equal, first),
            // A number below `first` wraps around to a high one.
            (Some(first), Some(last)) if first < last => {
                number.apply(Operator::Subtract, first).apply(Operator::AtMost, last - first)
            }
            // The range is empty.
            _ => Formula::from(0),
        };
        Self::holds(formula)
    }

    /// `formula` ends in a comparison.
    pub(super) fn holds(formula: Formula) -> Self {
        let flags = if formula.reads(Layer::Transport) { found::IP } else { 0 };
        match formula.constant() {
            Some(0) => !Self::all(),
            Some(_) => Self::all(),
            None => Self::of(StepTest::formula(formula).requiring(flags)),
        }
    }

    /// Both match.
    ///
    /// ```
    /// use xskit::Match;
    ///
    /// let whole_udp = Match::udp().and(!Match::fragment());
    /// ```
    pub fn and(mut self, mut other: Self) -> Self {
        if let Some(test) = self.merged_with_first_of(&other) {
            other.steps[0].test = test;
            self.steps.pop();
        }
        self.continue_with(true, other)
    }

    /// Either matches.
    ///
    /// ```
    /// use xskit::Match;
    ///
    /// // Calls group from the left: (TCP or UDP) and port 53.
    /// let dns = Match::tcp().or(Match::udp()).and(Match::destination_ports([53]));
    /// ```
    pub fn or(self, other: Self) -> Self {
        self.continue_with(false, other)
    }

    /// Whether any of its conditions asks for a VLAN tag. Such a condition never holds for a tag that was
    /// [stripped](crate::Device::keep_vlan_tags).
    ///
    /// ```
    /// use xskit::Match;
    ///
    /// assert!("udp or vlan 5".parse::<Match>()?.asks_for_vlan());
    /// assert!(!"udp".parse::<Match>()?.asks_for_vlan());
    /// # Ok::<(), xskit::Error>(())
    /// ```
    pub fn asks_for_vlan(&self) -> bool {
        let tagged = u64::from(found::TAG | found::SECOND_TAG) << summary::FLAGS;
        self.steps.iter().any(|step| step.test.summary & tagged != 0)
    }

    /// This match's last test and the first of `other` as one test, which saves the program a step.
    /// That is right only if no packet can match both sides without passing both tests.
    fn merged_with_first_of(&self, other: &Self) -> Option<StepTest> {
        const YES: Next = Next::Answer(true);
        const NO: Next = Next::Answer(false);
        let (last, earlier) = self.steps.split_last()?;
        let first = other.steps.first()?;
        let last_is_needed = last.if_true == YES
            && last.if_false == NO
            && earlier.iter().all(|step| step.if_true != YES && step.if_false != YES);
        let first_is_needed = first.if_false == NO;
        if self.invalid.is_some() || !last_is_needed || !first_is_needed {
            return None;
        }
        last.test.merged(&first.test)
    }

    /// Appends the steps of `other`, and jumps to them wherever this match would end with `answer`.
    fn continue_with(mut self, answer: bool, other: Self) -> Self {
        let len = self.steps.len();
        self.invalid = self.invalid.or(other.invalid);
        if self.cost() + other.cost() > MAX_STEPS {
            self.invalid = self.invalid.or(Some(InvalidMatch::TooLong));
        }
        // It can never be loaded, so drop the steps: each later call would walk all of them.
        if self.invalid.is_some() {
            return Self { invalid: self.invalid, ..Self::all() };
        }
        for (index, step) in self.steps.iter_mut().enumerate() {
            for next in [&mut step.if_true, &mut step.if_false] {
                if *next == Next::Answer(answer) {
                    *next = Next::Ahead(len - index);
                }
            }
        }
        self.steps.extend(other.steps);
        self
    }

    /// How many of the general program's steps it takes.
    pub(super) fn cost(&self) -> usize {
        self.steps.iter().map(|step| step.test.cost()).sum()
    }

    fn any_of(tests: impl Iterator<Item = StepTest>) -> Self {
        tests.map(Self::of).reduce(Self::or).unwrap_or_else(|| !Self::all())
    }

    fn tag(depth: u8, id: u16) -> Self {
        let mut matching = Self::of(StepTest::vlan(depth, id));
        if id > MAX_VLAN {
            matching.invalid = Some(InvalidMatch::Vlan(id));
        }
        matching
    }

    pub(super) fn mac(end: FlowEnd, mac: [u8; 6]) -> Self {
        let mut padded = [0; 16];
        padded[..6].copy_from_slice(&mac);
        let comparison = Comparison::Masked { mask: mask(48), value: u128::from_be_bytes(padded) };
        Self::of(StepTest::subject(HeaderField::Mac, end, comparison))
    }

    /// The packet has the [`found`] `flags`, and its `field` is in `set`.
    fn in_set(field: HeaderField, end: FlowEnd, set: Arc<LookupSet>, flags: u8) -> Self {
        Self::of(StepTest::subject(field, end, Comparison::In(set)).requiring(flags))
    }

    fn addresses(end: FlowEnd, mut prefixes: Vec<Prefix>) -> Self {
        prefixes.sort_unstable();
        prefixes.dedup();
        if prefixes.len() > LONGEST_SCAN {
            let set = Arc::new(LookupSet::of_prefixes(&prefixes));
            return Self::in_set(HeaderField::Address, end, set, found::IP);
        }
        let test = |prefix: &Prefix| masked_address(end, prefix.address(), mask(prefix.bits()));
        Self::any_of(prefixes.iter().map(|prefix| test(prefix).requiring(found::IP)))
    }

    /// Ports if `kind` is `found::PORTS`, and ICMP types if it is `found::ICMP`.
    fn numbers(kind: u8, end: FlowEnd, mut numbers: Vec<u16>) -> Self {
        numbers.sort_unstable();
        let runs = numbers.chunk_by(|number, next| next - number <= 1);
        let ranges: Vec<RangeInclusive<u16>> =
            runs.map(|run| run[0]..=run[run.len() - 1]).collect();
        if ranges.len() > LONGEST_SCAN {
            let set = Arc::new(LookupSet::of_ports(&ranges));
            return Self::in_set(HeaderField::Port, end, set, kind);
        }
        Self::any_of(ranges.into_iter().map(|range| StepTest::ports(end, range).requiring(kind)))
    }
}

/// Compares the address in an IP header or in an ARP packet. `mask` is left-aligned.
pub(super) fn masked_address(end: FlowEnd, address: IpAddr, mask: u128) -> StepTest {
    let family = if address.is_ipv4() { found::IPV4_ADDRESSES } else { found::IPV6_ADDRESSES };
    let comparison = Comparison::Masked { mask, value: left_aligned(address) };
    StepTest::subject(HeaderField::Address, end, comparison).requiring(family)
}

/// Matches exactly the packets that the original does not.
impl Not for Match {
    type Output = Self;

    fn not(mut self) -> Self {
        for step in &mut self.steps {
            for next in [&mut step.if_true, &mut step.if_false] {
                if let Next::Answer(answer) = next {
                    *answer = !*answer;
                }
            }
        }
        self
    }
}
