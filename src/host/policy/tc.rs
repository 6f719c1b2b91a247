//! Reading traffic control: the qdiscs that shape, and the filters.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::interfaces::{CrossedLink, FastPathInterface, LinkLayout};
use super::rules::{Effect, HookPlace, PolicyDirection, PolicyHook, Ruleset};
use crate::host::fields::{u32_at, until_zero};
use crate::host::ip_version::IpVersion;
use crate::sys::netlink::{Dump, attribute, attribute_u32};

pub(super) const SOURCE: &str = "traffic control";

/// The length of `struct tcmsg`.
const HEADER: usize = 20;
const TCA_KIND: u16 = 1;
const TCA_OPTIONS: u16 = 2;
const TCA_FQ_FLOW_MAX_RATE: u16 = 7;
const ROOT: u32 = 0xffff_ffff;
/// The parents of the filters on a `clsact` qdisc. An `ingress` qdisc answers to the first.
const INGRESS: u32 = 0xffff_fff2;
const EGRESS: u32 = 0xffff_fff3;

/// A qdisc or a filter.
struct TcObject<'a> {
    link: u32,
    handle: u32,
    parent: u32,
    /// A filter's priority and protocol.
    info: u32,
    kind: &'a [u8],
    options: &'a [u8],
}

impl<'a> TcObject<'a> {
    fn parse(body: &'a [u8]) -> Option<Self> {
        let list = body.get(HEADER..)?;
        Some(Self {
            link: u32_at(body, 4)?,
            handle: u32_at(body, 8)?,
            parent: u32_at(body, 12)?,
            info: u32_at(body, 16)?,
            kind: until_zero(attribute(list, TCA_KIND)?),
            options: attribute(list, TCA_OPTIONS).unwrap_or_default(),
        })
    }

    /// Whether this qdisc holds packets only while the device is busy.
    fn only_queues(&self) -> bool {
        match self.kind {
            b"noqueue" | b"noop" | b"mq" | b"pfifo_fast" | b"prio" | b"sfq" => true,
            b"fq_codel" | b"codel" | b"fq_pie" | b"pie" | b"ingress" | b"clsact" => true,
            // With a limit of zero it drops everything.
            b"pfifo" | b"bfifo" | b"pfifo_head_drop" => u32_at(self.options, 0) != Some(0),
            b"fq" => attribute_u32(self.options, TCA_FQ_FLOW_MAX_RATE) == Some(u32::MAX),
            _ => false,
        }
    }
}

pub(super) fn read(links: &LinkLayout) -> io::Result<Ruleset> {
    let crossed = links.interfaces.iter().flat_map(FastPathInterface::all_links);
    let crossed: BTreeMap<_, _> = crossed.map(|link| (link.index, link)).collect();
    let mut ruleset = Ruleset::default();
    // Where filters may be attached: a link, and a parent on it.
    let mut filter_parents = Vec::new();
    Dump::start(libc::RTM_GETQDISC, &[0; HEADER])?.read_all(|message| {
        let Some(qdisc) = TcObject::parse(message.body) else { return };
        let Some(&link) = crossed.get(&qdisc.link) else { return };
        if !qdisc.only_queues() {
            let kind = String::from_utf8_lossy(qdisc.kind);
            let name = format!("the qdisc `{kind}` on {}", link.display_name());
            let place = HookPlace::device(&link.name);
            let hook = PolicyHook::opaque(
                PolicyDirection::Out,
                place,
                name,
                Effect::Delay,
                "remove that qdisc",
            );
            ruleset.hooks.push(hook);
        } else if qdisc.kind == b"ingress" {
            filter_parents.push((link, INGRESS));
        } else if qdisc.kind == b"clsact" {
            filter_parents.extend([(link, INGRESS), (link, EGRESS)]);
        } else if qdisc.handle != 0 || qdisc.parent == ROOT {
            filter_parents.push((link, qdisc.handle));
        }
    })?;
    for (link, parent) in filter_parents {
        add_filters(&mut ruleset, link, parent)?;
    }
    Ok(ruleset)
}

/// Of a filter only the protocol is understood.
fn add_filters(ruleset: &mut Ruleset, link: &CrossedLink, parent: u32) -> io::Result<()> {
    let mut request = [0; HEADER];
    request[4..8].copy_from_slice(&link.index.to_ne_bytes());
    request[12..16].copy_from_slice(&parent.to_ne_bytes());
    let direction = if parent == INGRESS { PolicyDirection::In } else { PolicyDirection::Out };
    // The kernel lists a filter once for each of its parts.
    let mut seen = BTreeSet::new();
    Dump::start(libc::RTM_GETTFILTER, &request)?.read_all(|message| {
        let Some(filter) = TcObject::parse(message.body) else { return };
        let version = match i32::from(u16::from_be(filter.info as u16)) {
            libc::ETH_P_IP => Some(IpVersion::V4),
            libc::ETH_P_IPV6 => Some(IpVersion::V6),
            libc::ETH_P_ALL | libc::ETH_P_8021Q | libc::ETH_P_8021AD => None,
            _ => return,
        };
        if seen.insert(filter.info) {
            let kind = String::from_utf8_lossy(filter.kind);
            let priority = filter.info >> 16;
            let name = format!(
                "the tc filter `{kind}` with priority {priority} on {}",
                link.display_name()
            );
            let place = HookPlace::device(&link.name);
            let hook =
                PolicyHook::opaque(direction, place, name, Effect::Unknown, "remove that filter");
            ruleset.hooks.push(PolicyHook { version, ..hook });
        }
    })
}
