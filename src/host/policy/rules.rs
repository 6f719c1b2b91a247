//! The one form that every source of policy is read into.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::packet::{PacketEnd, PacketField};
use crate::host::ip_version::IpVersion;

/// Reading more from one source would take too long to follow a change within a second.
pub(super) const MOST_RULES: usize = 20_000;

/// All the rules of one source.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Ruleset {
    pub(super) hooks: Vec<PolicyHook>,
    /// What jumps lead to, by index.
    pub(super) chains: Vec<Vec<PolicyRule>>,
}

/// Rules that the kernel runs at one place. A packet that passes them goes on to the next hook.
#[derive(Debug, PartialEq)]
pub(super) struct PolicyHook {
    pub(super) direction: PolicyDirection,
    pub(super) place: HookPlace,
    /// `None` for both.
    pub(super) version: Option<IpVersion>,
    pub(super) rules: Vec<PolicyRule>,
    pub(super) remedy: Remedy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PolicyDirection {
    In,
    Out,
}

/// Where on a packet's way a hook is.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum HookPlace {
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
pub(super) struct PolicyRule {
    /// How a user finds it, as the subject of a sentence.
    pub(super) name: String,
    /// In order, up to the first test that fails.
    pub(super) steps: Vec<RuleStep>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum RuleStep {
    Test(RuleTest),
    /// A test that is not modelled, such as a rate limit. It may go either way.
    UnknownTest,
    Act(Effect),
    Notrack,
    /// Ends this hook for the packet.
    Accept,
    Return,
    /// This and `Goto` have an index of [`Ruleset::chains`].
    Jump(usize),
    Goto(usize),
}

/// What a rule does that the fast path would not.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Effect {
    Drop,
    /// Logs the packet, or puts its address in a list.
    Record,
    Delay,
    /// Changes the packet's bytes or its mark.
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
pub(super) struct RuleTest {
    pub(super) bytes: Vec<Byte>,
    pub(super) intervals: Arc<[Interval]>,
    pub(super) is_inverted: bool,
}

/// One byte that a test reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Byte {
    Constant(u8),
    Masked { field: PacketField, offset: usize, mask: u8 },
}

impl PolicyRule {
    pub(super) fn tests_source_port(&self) -> bool {
        let is_port = |byte: &Byte| {
            matches!(byte, Byte::Masked { field: PacketField::TransportHeader, offset: 0..2, .. })
        };
        // iptables' `udp` match has a range for the source port even if the rule gives none.
        let any_port = [vec![0; 2]..=vec![u8::MAX; 2]];
        let limits_port =
            |test: &RuleTest| test.bytes.iter().any(is_port) && *test.intervals != any_port;
        self.steps.iter().any(|step| matches!(step, RuleStep::Test(test) if limits_port(test)))
    }
}

impl Translation {
    /// For a rule whose address is not fixed.
    pub(super) fn any_address() -> Interval {
        Vec::new()..=vec![u8::MAX; 16]
    }

    /// For a source NAT with these `NF_NAT_RANGE_` flags, which may have it choose a port at random.
    pub(super) fn of_source(mut self, flags: u32) -> Effect {
        const PROTO_RANDOM: u32 = 4;
        const PROTO_RANDOM_FULLY: u32 = 16;
        if flags & (PROTO_RANDOM | PROTO_RANDOM_FULLY) != 0 {
            self.ports.get_or_insert(1024..=u16::MAX);
        }
        Effect::Snat(self)
    }
}

impl Byte {
    pub(super) const UNKNOWN: Self = Self::of(PacketField::Unknown, 0);

    pub(super) const fn of(field: PacketField, offset: usize) -> Self {
        Self::Masked { field, offset, mask: u8::MAX }
    }
}

impl RuleTest {
    pub(super) fn equals(field: PacketField, value: &[u8]) -> Self {
        Self::masked(field, 0, &vec![u8::MAX; value.len()], value)
    }

    /// Whether the bits of `mask`, from `offset` on, are as in `value`.
    pub(super) fn masked(field: PacketField, offset: usize, mask: &[u8], value: &[u8]) -> Self {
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
        let field = PacketField::TransportHeader;
        Self {
            bytes: vec![Byte::of(field, offset), Byte::of(field, offset + 1)],
            intervals: ranges.iter().map(interval).collect(),
            is_inverted: false,
        }
    }

    pub(super) fn ports(end: PacketEnd, ranges: &[RangeInclusive<u16>]) -> Self {
        Self::transport(end.port_offset(), ranges)
    }

    pub(super) fn inverted_if(self, is_inverted: bool) -> Self {
        Self { is_inverted: self.is_inverted != is_inverted, ..self }
    }
}

impl HookPlace {
    /// For a chain of the IP layer with these `NF_INET_` hook number and priority.
    pub(super) fn in_ip_layer(
        hook: i32,
        priority: i32,
        is_nat: bool,
    ) -> Option<(PolicyDirection, Self)> {
        let direction = match hook {
            libc::NF_INET_PRE_ROUTING | libc::NF_INET_LOCAL_IN => PolicyDirection::In,
            libc::NF_INET_LOCAL_OUT | libc::NF_INET_POST_ROUTING => PolicyDirection::Out,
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

impl PolicyHook {
    /// A hook that does `effect` to every packet, such as a qdisc or a BPF program.
    pub(super) fn opaque(
        direction: PolicyDirection,
        place: HookPlace,
        name: String,
        effect: Effect,
        advice: &str,
    ) -> Self {
        let rules = vec![PolicyRule { name, steps: vec![RuleStep::Act(effect)] }];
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
            PolicyHook::opaque(
                direction,
                HookPlace::AfterConntrack,
                name.clone(),
                Effect::Unread,
                advice,
            )
        };
        Self {
            hooks: vec![hook(PolicyDirection::In), hook(PolicyDirection::Out)],
            chains: Vec::new(),
        }
    }
}
