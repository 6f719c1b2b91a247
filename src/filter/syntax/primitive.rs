//! What each of tcpdump's primitives means.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::condition::{Condition, List};
use super::names::{PROTOCOLS, SystemNames};
use super::qualifier::{DirectionQualifier, Protocol, ValueKind};
use super::scope::{IPV4, IPV6, MAX_LENGTH_FIELD, Scope};
use super::value;
use super::words::{Word, Words};
use crate::error::Result;
use crate::filter::prefix::mask;
use crate::filter::step::{Comparison, FlowEnd, HeaderField, StepTest};
use crate::filter::{Match, Prefix};

/// The words before a value.
#[derive(Clone, Copy)]
pub(super) struct Qualifiers<'a> {
    first: Word<'a>,
    protocol: Option<Protocol>,
    direction: DirectionQualifier,
    kind: ValueKind,
}

impl<'a> Qualifiers<'a> {
    pub(super) fn new(
        first: Word<'a>,
        protocol: Option<Protocol>,
        direction: Option<DirectionQualifier>,
        kind: Option<ValueKind>,
    ) -> Result<Self> {
        use Protocol::{Ether, Network, Transport};
        let kind = kind.unwrap_or(ValueKind::Host);
        if matches!(protocol, Some(Protocol::Llc(_))) {
            return Err(first.error(
                "has protocols and addresses that xskit does not take",
                "compare `ether[N]`",
            ));
        }
        let fits = match kind {
            ValueKind::Host => matches!(protocol, None | Some(Ether | Network(_))),
            ValueKind::Net => matches!(protocol, None | Some(Network(_))),
            ValueKind::Port | ValueKind::PortRange => matches!(protocol, None | Some(Transport(_))),
            ValueKind::Proto | ValueKind::ProtoChain => {
                direction.is_none() && matches!(protocol, None | Some(Ether | Network(IPV4 | IPV6)))
            }
        };
        if !fits {
            return Err(first.error("cannot qualify what follows", "join the two with `and`"));
        }
        Ok(Self {
            first,
            protocol,
            direction: direction.unwrap_or(DirectionQualifier::Either),
            kind,
        })
    }

    /// Reads the value that follows, and gives the condition of the whole primitive.
    pub(super) fn apply(
        self,
        words: &mut Words<'_>,
        scope: Scope,
        names: &SystemNames,
    ) -> Result<Condition> {
        let is_ether = self.protocol == Some(Protocol::Ether);
        match self.kind {
            ValueKind::Host if is_ether => self.apply_to_mac(words.next(), scope),
            ValueKind::Host | ValueKind::Net => self.apply_to_address(words, scope),
            ValueKind::Port | ValueKind::PortRange => {
                self.apply_to_ports(words.next(), scope, names)
            }
            ValueKind::Proto | ValueKind::ProtoChain if is_ether => {
                Ok(link_protocol(words.next(), scope)?.into())
            }
            ValueKind::Proto | ValueKind::ProtoChain => {
                self.apply_to_ip_protocol(words.next(), scope, names)
            }
        }
    }

    /// Whether the value can be a member of a [`List`]. A list holds if any member does at one end, so it
    /// cannot ask for both ends. Nor can it look into a tunnel, which only formulas read.
    fn may_be_listed(self, scope: Scope) -> bool {
        self.direction != DirectionQualifier::Both && !scope.is_tunnel()
    }

    fn apply_to_mac(self, word: Word<'_>, scope: Scope) -> Result<Condition> {
        let mac = value::mac(word)?;
        if self.may_be_listed(scope) {
            return Ok(List::of_mac(self.direction, mac).into());
        }
        Ok(self.direction.over(|end| Match::mac(end, mac)).into())
    }

    fn apply_to_address(self, words: &mut Words<'_>, scope: Scope) -> Result<Condition> {
        let word = words.peek(0);
        let (address, mask) = match self.kind {
            ValueKind::Host => value::host(words)?,
            _ => value::network(words)?,
        };
        let mut within = Match::all();
        if let Some(protocol) = self.protocol {
            let wants_ipv6 = protocol == Protocol::Network(IPV6);
            if wants_ipv6 != address.is_ipv6() {
                return Err(word.error("is of the other IP version", "drop the protocol before it"));
            }
            within = protocol.matching(self.first, scope)?;
        }
        // `mask 255.0.0.255` is allowed too, and is no prefix.
        let is_prefix = mask.leading_ones() == mask.count_ones();
        if self.may_be_listed(scope) && is_prefix {
            let prefix = Prefix::new(address, mask.leading_ones() as u8)?;
            return Ok(List::of_prefix(scope, self.direction, within, prefix).into());
        }
        let at_end = |end| within.clone().and(scope.address(end, address, mask));
        Ok(self.direction.over(at_end).into())
    }

    fn apply_to_ports(
        self,
        word: Word<'_>,
        scope: Scope,
        names: &SystemNames,
    ) -> Result<Condition> {
        let (range, protocol_of_name) = if self.kind == ValueKind::Port {
            let (port, protocol_of_name) = value::port(word, names)?;
            (port..=port, protocol_of_name)
        } else {
            value::port_range(word, names)?
        };
        // tcpdump refuses `udp port https` where the list has that name for TCP alone.
        let protocol = match self.protocol {
            Some(Protocol::Transport(number)) => Some(number),
            _ => protocol_of_name,
        };
        if self.may_be_listed(scope) {
            return Ok(List::of_ports(scope, self.direction, protocol, range).into());
        }
        Ok(self.direction.over(|end| scope.ports(protocol, end, range.clone())).into())
    }

    fn apply_to_ip_protocol(
        self,
        word: Word<'_>,
        scope: Scope,
        names: &SystemNames,
    ) -> Result<Condition> {
        let number = ip_protocol(word, names)?;
        // The parser follows the chain for `proto` too, but tells only where the chain ends.
        if self.kind == ValueKind::ProtoChain {
            scope.outside_tunnel(self.first)?;
            if [0, 43, 44, 60].contains(&number) {
                let what = "is an extension header, which xskit does not look for in a chain";
                return Err(word.error(what, format!("`ip6[6] = {number}` matches the first")));
            }
        }
        let ether_type = match self.protocol {
            Some(Protocol::Network(ether_type)) => Some(ether_type),
            _ => None,
        };
        Ok(scope.protocol(ether_type, number).into())
    }
}

/// The match for the value of `ether proto`.
fn link_protocol(word: Word<'_>, scope: Scope) -> Result<Match> {
    if let Some(known @ (Protocol::Network(_) | Protocol::Llc(_))) =
        Protocol::named(word.unescaped())
    {
        return known.matching(word, scope);
    }
    match value::number(word, "known EtherType", u16::MAX)? {
        ether_type if ether_type > MAX_LENGTH_FIELD || scope.is_ppp() => {
            scope.network(word, ether_type)
        }
        // Below that it is a service access point of LLC. tcpdump wants these three at both ends.
        point @ (0x06 | 0xf0 | 0xfe) => scope.llc(word, &[Some(point as u8); 2]),
        0xe0 => Err(word.error("is IPX, which xskit does not take", "use `ether proto 0x8137`")),
        point @ ..=0xff => scope.llc(word, &[Some(point as u8)]),
        _ => Err(word.error("is a length and no EtherType", "use one over 1500")),
    }
}

fn ip_protocol(word: Word<'_>, names: &SystemNames) -> Result<u8> {
    match Protocol::named(word.unescaped()) {
        Some(Protocol::Transport(number) | Protocol::Control(_, number)) => Ok(number),
        _ if word.is_number() || !word.may_be_value() => {
            value::number(word, "protocol number", u8::MAX)
        }
        _ => names.protocol(word).ok_or_else(|| {
            word.error(format!("is not an IP protocol in {PROTOCOLS}"), "give its number")
        }),
    }
}

/// The match for `word`, which is `broadcast` or `multicast`.
pub(super) fn broadcast_or_multicast(
    word: Word<'_>,
    protocol: Option<Protocol>,
    scope: Scope,
) -> Result<Match> {
    let to = |version, first, bits| {
        scope.ip(version).and(scope.address(FlowEnd::Destination, first, mask(bits)))
    };
    match (protocol, word.is("multicast")) {
        (None | Some(Protocol::Ether), false) => Ok(Match::destination_mac([0xff; 6])),
        (None | Some(Protocol::Ether), true) => {
            let group_bit = Comparison::Masked { mask: 1 << 120, value: 1 << 120 };
            Ok(Match::of(StepTest::subject(HeaderField::Mac, FlowEnd::Destination, group_bit)))
        }
        // As in tcpdump, which is not told the interface's netmask either.
        (Some(Protocol::Network(IPV4)), false) => {
            let all_ones = to(IPV4, Ipv4Addr::BROADCAST.into(), 32);
            let all_zeros = to(IPV4, Ipv4Addr::UNSPECIFIED.into(), 32);
            Ok(all_ones.or(all_zeros))
        }
        (Some(Protocol::Network(IPV4)), true) => {
            Ok(to(IPV4, Ipv4Addr::new(224, 0, 0, 0).into(), 4))
        }
        (Some(Protocol::Network(IPV6)), true) => {
            Ok(to(IPV6, Ipv6Addr::from(0xff << 120).into(), 8))
        }
        _ => Err(word.error("has no meaning for that protocol", "use it alone, or use `dst net`")),
    }
}
