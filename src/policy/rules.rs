//! The one form that every source of policy is read into.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::packet::{End, Field, Version};

/// Reading more from one source would take too long to follow a change within a second.
pub(super) const MOST_RULES: usize = 20_000;

/// All the rules of one source.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Ruleset {
    pub(super) hooks: Vec<Hook>,
    /// What jumps lead to, by index.
    pub(super) chains: Vec<Vec<Rule>>,
}

/// Rules that the kernel runs at one place. A packet that passes them goes on to the next hook.
#[derive(Debug, PartialEq)]
pub(super) struct Hook {
    pub(super) direction: Direction,
    pub(super) place: Place,
    /// `None` for both.
    pub(super) version: Option<Version>,
    pub(super) rules: Vec<Rule>,
    pub(super) remedy: Remedy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Direction {
    In,
    Out,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Place {
    /// On each device whose name, with its closing zero, begins with one of these.
    Devices(Vec<Vec<u8>>),
    Bridge,
    /// In the IP layer, before conntrack has seen the packet. Only here can a rule keep it untracked.
    BeforeConntrack,
    /// At conntrack's own priority, where either may come first.
    BesideConntrack,
    AfterConntrack,
    /// A NAT chain, which sees only the first packet of a tracked flow.
    Nat,
}

/// How a user gets a port past a hook.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Remedy {
    /// By a rule at the top of this chain, which is given as its family, table and name.
    Nftables(String),
    /// By a rule at the top of a chain. This is the start of the command that puts it there.
    Iptables(String),
    /// In words.
    Advice(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rule {
    /// How a user finds it, as the subject of a sentence.
    pub(super) name: String,
    /// In order, up to the first test that fails.
    pub(super) steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Step {
    Test(Test),
    /// A test that is not modelled, such as a rate limit. It may go either way.
    UnknownTest,
    Touch(Effect),
    Notrack,
    /// Ends this hook for the packet.
    Accept,
    Return,
    Jump(usize),
    Goto(usize),
}

/// What a rule does that the fast path would not.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Effect {
    Drop,
    /// Logs it, or puts its address in a list.
    Record,
    Delay,
    /// Changes its bytes or its mark.
    Change,
    Dnat(Translation),
    Snat(Translation),
    Ipsec,
    Unknown,
    /// It stands for rules that could not be read.
    Unread,
}

/// What a NAT rule puts in the place of a packet's destination, or of its source.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Translation {
    /// `None` for the address of the link that the packet crosses, as with a redirect or masquerading.
    pub(super) addresses: Option<Interval>,
    /// `None` if a packet keeps its port.
    pub(super) ports: Option<RangeInclusive<u16>>,
}

/// Strings of one length, in the order of `memcmp`.
pub(super) type Interval = RangeInclusive<Vec<u8>>;

/// Whether some bytes of the packet, put side by side, lie in one of the intervals.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Test {
    pub(super) bytes: Vec<Byte>,
    pub(super) intervals: Arc<[Interval]>,
    pub(super) is_inverted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Byte {
    Constant(u8),
    Masked { field: Field, offset: usize, mask: u8 },
}

impl Rule {
    pub(super) fn tests_source_port(&self) -> bool {
        let is_port = |byte: &Byte| {
            matches!(byte, Byte::Masked { field: Field::TransportHeader, offset: 0..2, .. })
        };
        // iptables' `udp` match has a range for the source port even if the rule gives none.
        let any_port = [vec![0; 2]..=vec![u8::MAX; 2]];
        let tests_it = |test: &Test| test.bytes.iter().any(is_port) && *test.intervals != any_port;
        self.steps.iter().any(|step| matches!(step, Step::Test(test) if tests_it(test)))
    }
}

impl Translation {
    /// For a rule whose address is not fixed.
    pub(super) fn any_address() -> Interval {
        Vec::new()..=vec![u8::MAX; 16]
    }

    /// For a source NAT with these `NF_NAT_RANGE_` flags, which may have it choose a port at random.
    pub(super) fn of_source(mut self, flags: u32) -> Effect {
        const RANDOM: u32 = 4 | 16;
        if flags & RANDOM != 0 {
            self.ports.get_or_insert(1024..=u16::MAX);
        }
        Effect::Snat(self)
    }
}

impl Byte {
    pub(super) const UNKNOWN: Self = Self::of(Field::Unknown, 0);

    pub(super) const fn of(field: Field, offset: usize) -> Self {
        Self::Masked { field, offset, mask: u8::MAX }
    }
}

impl Test {
    pub(super) fn equals(field: Field, value: &[u8]) -> Self {
        Self::masked(field, 0, &vec![u8::MAX; value.len()], value)
    }

    /// Whether the bits of `mask`, from `offset` on, are as in `value`.
    pub(super) fn masked(field: Field, offset: usize, mask: &[u8], value: &[u8]) -> Self {
        let mut bytes = Vec::new();
        let mut wanted = Vec::new();
        for (index, (&mask, &value)) in mask.iter().zip(value).enumerate() {
            bytes.push(Byte::Masked { field, offset: offset + index, mask });
            wanted.push(value & mask);
        }
        Self { bytes, intervals: [wanted.clone()..=wanted].into(), is_inverted: false }
    }

    /// Whether the two bytes at `offset` of the transport header, as one number, lie in `ranges`.
    pub(super) fn transport(offset: usize, ranges: &[RangeInclusive<u16>]) -> Self {
        let interval = |range: &RangeInclusive<u16>| {
            range.start().to_be_bytes().to_vec()..=range.end().to_be_bytes().to_vec()
        };
        let field = Field::TransportHeader;
        Self {
            bytes: vec![Byte::of(field, offset), Byte::of(field, offset + 1)],
            intervals: ranges.iter().map(interval).collect(),
            is_inverted: false,
        }
    }

    pub(super) fn ports(end: End, ranges: &[RangeInclusive<u16>]) -> Self {
        Self::transport(end.port_offset(), ranges)
    }

    pub(super) fn inverted_if(self, is_inverted: bool) -> Self {
        Self { is_inverted: self.is_inverted != is_inverted, ..self }
    }
}

impl Place {
    /// For a chain of the IP layer with these `NF_INET_` hook number and priority.
    pub(super) fn in_ip_layer(hook: i32, priority: i32, is_nat: bool) -> Option<(Direction, Self)> {
        let direction = match hook {
            libc::NF_INET_PRE_ROUTING | libc::NF_INET_LOCAL_IN => Direction::In,
            libc::NF_INET_LOCAL_OUT | libc::NF_INET_POST_ROUTING => Direction::Out,
            _ => return None,
        };
        let is_first_hook = matches!(hook, libc::NF_INET_PRE_ROUTING | libc::NF_INET_LOCAL_OUT);
        let place = if is_nat {
            Self::Nat
        } else if is_first_hook && priority < libc::NF_IP_PRI_CONNTRACK {
            Self::BeforeConntrack
        } else if is_first_hook && priority == libc::NF_IP_PRI_CONNTRACK {
            Self::BesideConntrack
        } else {
            Self::AfterConntrack
        };
        Some((direction, place))
    }

    pub(super) fn device(name: &[u8]) -> Self {
        Self::Devices(vec![[name, &[0]].concat()])
    }
}

impl Hook {
    /// One that does `effect` to every packet, such as a qdisc or a BPF program.
    pub(super) fn opaque(
        direction: Direction,
        place: Place,
        name: String,
        effect: Effect,
        advice: &str,
    ) -> Self {
        let rules = vec![Rule { name, steps: vec![Step::Touch(effect)] }];
        Self { direction, place, version: None, rules, remedy: Remedy::Advice(advice.to_owned()) }
    }
}

impl Ruleset {
    /// Stands in for `source`, which has more than [`MOST_RULES`].
    pub(super) fn too_large(source: &str) -> Self {
        let cause = format!("it has over {MOST_RULES} rules");
        Self::unknown(source, cause, "put long lists of rules into sets")
    }

    /// How many rules it has.
    pub(super) fn len(&self) -> usize {
        let of_hooks = self.hooks.iter().map(|hook| &hook.rules);
        of_hooks.chain(&self.chains).map(Vec::len).sum()
    }

    /// Stands in for `source`, whose rules are not known because of `cause`.
    pub(super) fn unknown(source: &str, cause: impl Display, advice: &str) -> Self {
        let name = format!("{source} cannot be read ({cause})");
        let hook = |direction| {
            Hook::opaque(direction, Place::AfterConntrack, name.clone(), Effect::Unread, advice)
        };
        Self { hooks: vec![hook(Direction::In), hook(Direction::Out)], chains: Vec::new() }
    }
}
