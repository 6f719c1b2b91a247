//! What each of tcpdump's primitives means.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::condition::Condition;
use super::direction::Direction;
use super::list::List;
use super::names::{Lists, PROTOCOLS};
use super::protocol::Protocol;
use super::scope::{IPV4, IPV6, MAX_LENGTH_FIELD, Scope};
use super::value;
use super::words::{Word, Words};
use crate::error::Result;
use crate::filter::prefix::mask;
use crate::filter::step::{Comparison, End, Field, Test};
use crate::filter::{Match, Prefix};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Host,
    Net,
    Port,
    PortRange,
    Proto,
    ProtoChain,
}

impl Kind {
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

/// The words before a value.
#[derive(Clone, Copy)]
pub(super) struct Qualifiers<'a> {
    first: Word<'a>,
    protocol: Option<Protocol>,
    direction: Direction,
    kind: Kind,
}

impl<'a> Qualifiers<'a> {
    pub(super) fn new(
        first: Word<'a>,
        protocol: Option<Protocol>,
        direction: Option<Direction>,
        kind: Option<Kind>,
    ) -> Result<Self> {
        use Protocol::{Ether, Network, Transport};
        let kind = kind.unwrap_or(Kind::Host);
        if matches!(protocol, Some(Protocol::Llc(_))) {
            return Err(first.error(
                "has protocols and addresses that xskit does not take",
                "compare `ether[N]`",
            ));
        }
        let fits = match kind {
            Kind::Host => matches!(protocol, None | Some(Ether | Network(_))),
            Kind::Net => matches!(protocol, None | Some(Network(_))),
            Kind::Port | Kind::PortRange => matches!(protocol, None | Some(Transport(_))),
            Kind::Proto | Kind::ProtoChain => {
                direction.is_none() && matches!(protocol, None | Some(Ether | Network(IPV4 | IPV6)))
            }
        };
        if !fits {
            return Err(first.error("cannot qualify what follows", "join the two with `and`"));
        }
        Ok(Self { first, protocol, direction: direction.unwrap_or(Direction::Either), kind })
    }

    /// Reads the value that follows, and gives the condition of the whole primitive.
    pub(super) fn apply(
        self,
        words: &mut Words<'_>,
        scope: Scope,
        lists: &Lists,
    ) -> Result<Condition> {
        let word = words.peek(0);
        // A list holds if any member does at one end, and tunnels are read by formulas.
        let may_be_listed = self.direction != Direction::Both && !scope.is_tunnel();
        match (self.kind, self.protocol) {
            (Kind::Host, Some(Protocol::Ether)) => {
                let mac = value::mac(words.next())?;
                if may_be_listed {
                    return Ok(List::of_mac(self.direction, mac).into());
                }
                Ok(self.direction.over(|end| Match::mac(end, mac)).into())
            }
            (Kind::Host | Kind::Net, protocol) => {
                let read = if self.kind == Kind::Host { value::host } else { value::network };
                let (address, mask) = read(words)?;
                if protocol.is_some_and(|it| (it == Protocol::Network(IPV6)) != address.is_ipv6()) {
                    return Err(
                        word.error("is of the other IP version", "drop the protocol before it")
                    );
                }
                let within =
                    protocol.map_or(Ok(Match::all()), |it| it.matching(self.first, scope))?;
                let is_prefix = mask.leading_ones() == mask.count_ones();
                if may_be_listed && is_prefix {
                    let prefix = Prefix::new(address, mask.leading_ones() as u8)?;
                    return Ok(List::of_prefix(scope, self.direction, within, prefix).into());
                }
                let at = |end| within.clone().and(scope.address(end, address, mask));
                Ok(self.direction.over(at).into())
            }
            (Kind::Port | Kind::PortRange, protocol) => {
                let (range, of_name) = match self.kind {
                    Kind::Port => value::port(words.next(), lists).map(|(it, of)| (it..=it, of))?,
                    _ => value::port_range(words.next(), lists)?,
                };
                // tcpdump refuses `udp port https` where the list has that name for TCP alone.
                let over = match protocol {
                    Some(Protocol::Transport(number)) => Some(number),
                    _ => of_name,
                };
                if may_be_listed {
                    return Ok(List::of_ports(scope, self.direction, over, range).into());
                }
                Ok(self.direction.over(|end| scope.ports(over, end, range.clone())).into())
            }
            (_, Some(Protocol::Ether)) => link_protocol(words.next(), scope).map(Condition::from),
            (Kind::Proto | Kind::ProtoChain, protocol) => {
                let number = ip_protocol(words.next(), lists)?;
                // The parser follows the chain for `proto` too, but tells only where that ends.
                if self.kind == Kind::ProtoChain {
                    scope.outside_tunnel(self.first)?;
                    if [0, 43, 44, 60].contains(&number) {
                        let what =
                            "is an extension header, which xskit does not look for in a chain";
                        return Err(
                            word.error(what, format!("`ip6[6] = {number}` matches the first"))
                        );
                    }
                }
                let over =
                    if let Some(Protocol::Network(over)) = protocol { Some(over) } else { None };
                Ok(scope.protocol(over, number).into())
            }
        }
    }
}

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

fn ip_protocol(word: Word<'_>, lists: &Lists) -> Result<u8> {
    match Protocol::named(word.unescaped()) {
        Some(Protocol::Transport(number) | Protocol::Control(_, number)) => Ok(number),
        _ if word.is_number() || !word.may_be_value() => {
            value::number(word, "protocol number", u8::MAX)
        }
        _ => lists.protocol(word).ok_or_else(|| {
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
        scope.ip(version).and(scope.address(End::Destination, first, mask(bits)))
    };
    match (protocol, word.is("multicast")) {
        (None | Some(Protocol::Ether), false) => Ok(Match::destination_mac([0xff; 6])),
        (None | Some(Protocol::Ether), true) => {
            let group_bit = Comparison::Masked { mask: 1 << 120, value: 1 << 120 };
            Ok(Match::of(Test::subject(Field::Mac, End::Destination, group_bit)))
        }
        // As in tcpdump, which is not told the interface's netmask either.
        (Some(Protocol::Network(IPV4)), false) => Ok(
            to(IPV4, Ipv4Addr::BROADCAST.into(), 32).or(to(IPV4, Ipv4Addr::UNSPECIFIED.into(), 32))
        ),
        // As in tcpdump, everything from 224 up.
        (Some(Protocol::Network(IPV4)), true) => {
            Ok(to(IPV4, Ipv4Addr::new(224, 0, 0, 0).into(), 3))
        }
        (Some(Protocol::Network(IPV6)), true) => {
            Ok(to(IPV6, Ipv6Addr::from(0xff << 120).into(), 8))
        }
        _ => Err(word.error("has no meaning for that protocol", "use it alone, or use `dst net`")),
    }
}
