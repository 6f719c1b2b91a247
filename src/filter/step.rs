//! What the XDP program can check in one step.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::LookupSet;
use super::formula::Formula;

/// `MAX_STEPS` of bpf/rules.h: the steps of all of a filter's rules together.
pub(super) const MAX_STEPS: usize = 1024;

/// A test, and where to go on from it.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) struct MatchStep {
    pub(super) test: StepTest,
    pub(super) if_true: Next,
    pub(super) if_false: Next,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Next {
    /// The step this many places further on.
    Ahead(usize),
    /// The end: whether the packet matches.
    Answer(bool),
}

/// The `FOUND_` flags of bpf/parse.h.
pub(super) mod found {
    pub const TAG: u8 = 1 << 0;
    pub const SECOND_TAG: u8 = 1 << 1;
    pub const IP: u8 = 1 << 2;
    pub const IPV4_ADDRESSES: u8 = 1 << 3;
    pub const IPV6_ADDRESSES: u8 = 1 << 4;
    pub const FRAGMENT: u8 = 1 << 5;
    pub const PORTS: u8 = 1 << 6;
    pub const ICMP: u8 = 1 << 7;
}

/// The bit at which each part of a packet's summary starts, as bpf/parse.h packs that word.
pub(super) mod summary {
    pub const ETHER_TYPE: u32 = 0;
    pub const PROTOCOL: u32 = 16;
    /// The [`found`](super::found) flags.
    pub const FLAGS: u32 = 24;
    /// The ids of the outer tag and the inner.
    pub const VLANS: [u32; 2] = [32, 48];
    /// One bit: there are IP options.
    pub const OPTIONS: u32 = 63;
}

/// Whose address or port is meant: the sender's or the receiver's.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum FlowEnd {
    Source,
    Destination,
}

/// What a [`Comparison`] reads. Its number plus that of an [`FlowEnd`] is a `subject` of bpf/rules.h.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum HeaderField {
    Address = 1,
    Mac = 3,
    Port = 5,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) enum Comparison {
    /// The field's bits under `mask` equal `value`. A field shorter than 128 bits is in the top ones.
    Masked { mask: u128, value: u128 },
    /// The field is in the set.
    In(Arc<LookupSet>),
}

/// The one costly check that a step has room for.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) enum TestSubject {
    Field(HeaderField, FlowEnd, Comparison),
    /// It ends in a comparison.
    Formula(Formula),
}

/// Three checks, all of which a packet must pass: of the summary, the ports and the subject.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) struct StepTest {
    /// The bits of a packet's [`summary`] that must equal those of the next field.
    pub(super) summary_mask: u64,
    pub(super) summary: u64,
    /// Indexed by [`FlowEnd`]. Neither range is empty.
    pub(super) ports: [RangeInclusive<u16>; 2],
    pub(super) subject: Option<TestSubject>,
}

impl StepTest {
    pub(super) const ALWAYS: Self =
        Self { summary_mask: 0, summary: 0, ports: [0..=u16::MAX, 0..=u16::MAX], subject: None };

    fn bits(shift: u32, mask: u16, value: u16) -> Self {
        Self {
            summary_mask: u64::from(mask) << shift,
            summary: u64::from(value) << shift,
            ..Self::ALWAYS
        }
    }

    pub(super) fn ether_type(ether_type: u16) -> Self {
        Self::bits(summary::ETHER_TYPE, u16::MAX, ether_type)
    }

    pub(super) fn protocol(protocol: u8) -> Self {
        Self::bits(summary::PROTOCOL, 0xff, protocol.into()).requiring(found::IP)
    }

    /// Of the flags in `mask`, exactly `flags` are set.
    pub(super) fn flags(mask: u8, flags: u8) -> Self {
        Self::bits(summary::FLAGS, mask.into(), flags.into())
    }

    /// `depth` is 0 for the outer tag and 1 for the inner.
    pub(super) fn vlan(depth: u8, id: u16) -> Self {
        Self::bits(summary::VLANS[usize::from(depth)], 0x0fff, id).requiring(found::TAG << depth)
    }

    pub(super) fn ip_options() -> Self {
        Self::bits(summary::OPTIONS, 1, 1)
    }

    /// The program keeps an ICMP type as the source port, so with [`found::ICMP`] this tests the type.
    pub(super) fn ports(end: FlowEnd, range: RangeInclusive<u16>) -> Self {
        let mut test = Self::ALWAYS;
        test.ports[end as usize] = range;
        test
    }

    pub(super) fn subject(field: HeaderField, end: FlowEnd, comparison: Comparison) -> Self {
        Self { subject: Some(TestSubject::Field(field, end, comparison)), ..Self::ALWAYS }
    }

    pub(super) fn formula(formula: Formula) -> Self {
        Self { subject: Some(TestSubject::Formula(formula)), ..Self::ALWAYS }
    }

    /// How many of the general program's steps it takes.
    pub(super) fn cost(&self) -> usize {
        match &self.subject {
            Some(TestSubject::Formula(formula)) => formula.operations().len(),
            _ => 1,
        }
    }

    /// Also demands these [`found`] flags.
    pub(super) fn requiring(mut self, flags: u8) -> Self {
        self.summary_mask |= u64::from(flags) << summary::FLAGS;
        self.summary |= u64::from(flags) << summary::FLAGS;
        self
    }

    /// One test for both, unless they have two subjects or contradict each other.
    pub(super) fn merged(&self, other: &Self) -> Option<Self> {
        let common_bits = self.summary_mask & other.summary_mask;
        if (self.summary ^ other.summary) & common_bits != 0 {
            return None;
        }
        let ports = [0, 1].map(|end| overlap(&self.ports[end], &other.ports[end]));
        if ports.iter().any(RangeInclusive::is_empty) {
            return None;
        }
        let subject = match (&self.subject, &other.subject) {
            (Some(_), Some(_)) => return None,
            (subject, None) | (None, subject) => subject.clone(),
        };
        Some(Self {
            summary_mask: self.summary_mask | other.summary_mask,
            summary: self.summary | other.summary,
            ports,
            subject,
        })
    }
}

fn overlap(one: &RangeInclusive<u16>, other: &RangeInclusive<u16>) -> RangeInclusive<u16> {
    *one.start().max(other.start())..=*one.end().min(other.end())
}
