//! Reading IPsec's policies, as `ip xfrm policy` shows them.

use std::io;
use std::net::IpAddr;

use netlink_sys::protocols::NETLINK_XFRM;

use super::packet::{PacketEnd, PacketField};
use super::rules::{
    Effect, HookPlace, MOST_RULES, PolicyDirection, PolicyHook, PolicyRule, Remedy, RuleStep,
    RuleTest, Ruleset,
};
use crate::host::fields::{u16_at, u32_at};
use crate::host::ip_version::IpVersion;
use crate::sys::netlink::{self, Dump, attribute, attribute_u32};

pub(super) const SOURCE: &str = "IPsec's policies";
/// `XFRMNLGRP_POLICY`, and `XFRMNLGRP_EXPIRE` for a policy whose time is up.
pub(super) const GROUPS: [u32; 2] = [4, 2];
/// That second group also tells of keys that expire, which changes no policy.
pub(super) const XFRM_MSG_EXPIRE: u16 = 0x18;
const ADVICE: &str =
    "IPsec always needs the kernel, so narrow that policy if it is not meant for this port";

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRM_MSG_GETSPDINFO: u16 = 0x25;
const XFRM_MSG_GETDEFAULT: u16 = 0x28;
const XFRMA_TMPL: u16 = 5;
const XFRMA_SEC_CTX: u16 = 8;
const XFRMA_POLICY_TYPE: u16 = 16;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;
const XFRM_POLICY_BLOCK: u8 = 1;
const XFRM_USERPOLICY_BLOCK: u8 = 1;
/// In `struct xfrm_userpolicy_info`, the selector and the lifetimes come before the priority.
const PRIORITY_OFFSET: usize = 152;

/// How many policies there are of each kind. The kernel announces no policy that is set on a socket,
/// so these counts are all that tells of one.
pub(super) fn counts() -> io::Result<Vec<u8>> {
    const XFRMA_SPD_INFO: u16 = 1;
    let answer = netlink::get(NETLINK_XFRM, XFRM_MSG_GETSPDINFO, [0; 4])?;
    let list = answer.get(4..).unwrap_or_default();
    Ok(attribute(list, XFRMA_SPD_INFO).unwrap_or_default().to_vec())
}

struct XfrmPolicy {
    direction: PolicyDirection,
    rank: XfrmRank,
    rule: PolicyRule,
}

/// The kernel takes the first policy that matches, in this order. `false` comes before `true`.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct XfrmRank {
    /// It is neither a socket's own policy nor a sub-policy.
    is_main: bool,
    priority: u32,
    /// Of two policies with the same priority, the stricter counts.
    accepts: bool,
}

pub(super) fn read() -> io::Result<Ruleset> {
    let mut policies = Vec::new();
    Dump::start_on(NETLINK_XFRM, XFRM_MSG_GETPOLICY, &[])?
        .read_all(|message| policies.extend(parse(message.body)))?;
    if policies.len() > MOST_RULES {
        return Ok(Ruleset::too_large(SOURCE));
    }
    policies.sort_by_key(|policy| policy.rank);
    // The answer has the default policies for in, forward and out.
    let defaults = match netlink::get(NETLINK_XFRM, XFRM_MSG_GETDEFAULT, [0; 4]) {
        // Before Linux 5.16 a packet with no policy always passes.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Vec::new(),
        defaults => defaults?,
    };

    let mut ruleset = Ruleset::default();
    for (direction, default) in
        [(PolicyDirection::In, defaults.first()), (PolicyDirection::Out, defaults.get(2))]
    {
        let of_direction = policies.iter().filter(|policy| policy.direction == direction);
        let mut rules: Vec<_> = of_direction.map(|policy| policy.rule.clone()).collect();
        if default == Some(&XFRM_USERPOLICY_BLOCK) {
            let name = "IPsec's default policy".to_owned();
            rules.push(PolicyRule { name, steps: vec![RuleStep::Act(Effect::Drop)] });
        }
        let remedy = Remedy::Advice(ADVICE.to_owned());
        ruleset.hooks.push(PolicyHook {
            direction,
            place: HookPlace::BeforeConntrack,
            version: None,
            rules,
            remedy,
        });
    }
    Ok(ruleset)
}

/// `None` for a policy that has no bearing on the fast path.
fn parse(body: &[u8]) -> Option<XfrmPolicy> {
    let list = body.get((PRIORITY_OFFSET + 12).next_multiple_of(align_of::<u64>())..)?;
    let priority = u32_at(body, PRIORITY_OFFSET)?;
    let index = u32_at(body, PRIORITY_OFFSET + 4)?;
    // Directions from 3 on are those of a policy that is set on some socket, which may be ours.
    let (direction, is_of_socket) = match body[PRIORITY_OFFSET + 8] {
        0 => (PolicyDirection::In, false),
        1 => (PolicyDirection::Out, false),
        3 => (PolicyDirection::In, true),
        4 => (PolicyDirection::Out, true),
        _ => return None,
    };
    let is_sub_policy =
        attribute(list, XFRMA_POLICY_TYPE).is_some_and(|kind| kind.first() != Some(&0));
    let is_main = !is_of_socket && !is_sub_policy;
    // A policy with an id is for the packets of an XFRM interface.
    if attribute_u32(list, XFRMA_IF_ID).unwrap_or(0) != 0 {
        return None;
    }
    let verdict = if body[PRIORITY_OFFSET + 9] == XFRM_POLICY_BLOCK {
        RuleStep::Act(Effect::Drop)
    } else if attribute(list, XFRMA_TMPL).is_some() {
        RuleStep::Act(Effect::Ipsec)
    } else if is_main {
        RuleStep::Accept
    } else {
        return None;
    };
    let rank = XfrmRank { is_main, priority, accepts: verdict == RuleStep::Accept };

    let (mut steps, selector) = selector(body, direction)?;
    if let Some((value, mask)) =
        attribute(list, XFRMA_MARK).and_then(|mark| mark.split_at_checked(4))
    {
        steps.push(RuleStep::Test(RuleTest::masked(PacketField::Mark, 0, mask, value)));
        // The kernel does not mask the value, so one with further bits matches nothing.
        if value.iter().zip(mask).any(|(value, mask)| value & !mask != 0) {
            return None;
        }
    }
    if attribute(list, XFRMA_SEC_CTX).is_some() {
        steps.push(RuleStep::UnknownTest);
    }
    steps.push(verdict);
    let name = format!("the IPsec policy with index {index} (`{selector}`)");
    Some(XfrmPolicy { direction, rank, rule: PolicyRule { name, steps } })
}

/// The tests of the `struct xfrm_selector` that `body` begins with, and its addresses in words.
fn selector(body: &[u8], direction: PolicyDirection) -> Option<(Vec<RuleStep>, String)> {
    // The offsets of the struct's fields.
    const DADDR: usize = 0;
    const SADDR: usize = 16;
    const DPORT: usize = 32;
    const SPORT: usize = 36;
    const FAMILY: usize = 40;
    const PREFIXLEN_D: usize = 42;
    const PREFIXLEN_S: usize = 43;
    const PROTO: usize = 44;
    const IFINDEX: usize = 48;
    let family = u8::try_from(u16_at(body, FAMILY)?).ok()?;
    let version = IpVersion::of_family(family)?;
    let mut tests = vec![RuleTest::equals(PacketField::Family, &[version.family()])];
    let mut words = Vec::new();
    for (end, word, address_at, bits_at, port_at) in [
        (PacketEnd::Source, "src", SADDR, PREFIXLEN_S, SPORT),
        (PacketEnd::Destination, "dst", DADDR, PREFIXLEN_D, DPORT),
    ] {
        let bytes = *body[address_at..].first_chunk::<16>()?;
        let bits = body[bits_at];
        let mask = (!u128::MAX.unbounded_shr(bits.into())).to_be_bytes();
        let mask = &mask[..version.address_len()];
        tests.push(RuleTest::masked(
            PacketField::NetworkHeader,
            version.address_offset(end),
            mask,
            &bytes,
        ));
        let (port, port_mask) = body[port_at..][..4].split_at(2);
        tests.push(RuleTest::masked(
            PacketField::TransportHeader,
            end.port_offset(),
            port_mask,
            port,
        ));
        let address = match version {
            IpVersion::V4 => IpAddr::from(*bytes.first_chunk::<4>()?),
            IpVersion::V6 => IpAddr::from(bytes),
        };
        words.push(format!("{word} {address}/{bits}"));
    }
    let protocol = body[PROTO];
    if protocol != 0 {
        tests.push(RuleTest::equals(PacketField::Protocol, &[protocol]));
    }
    let interface = u32_at(body, IFINDEX)?;
    if interface != 0 && direction == PolicyDirection::Out {
        tests.push(RuleTest::equals(PacketField::OutputIndex, &interface.to_ne_bytes()));
    }
    let mut steps: Vec<_> = tests.into_iter().map(RuleStep::Test).collect();
    // Whether the kernel knows a flow's interface at this point depends on the flow, and on the release.
    if interface != 0 {
        steps.push(RuleStep::UnknownTest);
    }
    Some((steps, words.join(" ")))
}
