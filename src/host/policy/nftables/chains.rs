//! nftables' tables and chains, and the hooks that they are on.

use std::collections::{HashMap, HashSet};
use std::io;

use super::expressions::{self, RuleContext};
use super::message::{self, NftAttributes, NftPath};
use super::sets::NftSets;
use crate::host::ip_version::IpVersion;
use crate::host::policy::iptables;
use crate::host::policy::rules::{
    Effect, HookPlace, MOST_RULES, PolicyDirection, PolicyHook, PolicyRule, Remedy, RuleStep,
    Ruleset,
};
use crate::sys::netlink::attributes;

pub(in crate::host::policy) const SOURCE: &str = "the rules of nftables";

const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_HOOK_DEV: u16 = 3;
const NFTA_HOOK_DEVS: u16 = 4;
const NFTA_DEVICE_NAME: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_HANDLE: u16 = 3;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFT_TABLE_F_OWNER: u32 = 2;
const NF_INET_INGRESS: i32 = 5;

/// It starts again if the rules change while they are being read.
pub(in crate::host::policy) fn read() -> io::Result<Ruleset> {
    for _ in 0..3 {
        let generation = match message::generation() {
            // The kernel has no nftables.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                return Ok(Ruleset::default());
            }
            generation => generation?,
        };
        let ruleset = read_once();
        if message::generation()? == generation {
            return ruleset;
        }
    }
    Err(io::Error::other("the rules change faster than they can be read"))
}

/// The family and the name of a table.
pub(in crate::host::policy) type NftTableName = (u8, Vec<u8>);

/// The tables that belong to a process. The kernel removes those, unannounced, when it ends.
pub(in crate::host::policy) fn owned_tables() -> io::Result<HashSet<NftTableName>> {
    tables_with(NFT_TABLE_F_OWNER)
}

fn tables_with(flag: u32) -> io::Result<HashSet<NftTableName>> {
    let mut tables = HashSet::new();
    message::dump(libc::NFT_MSG_GETTABLE, None, |family, list| {
        let flags = list.number(NFTA_TABLE_FLAGS).unwrap_or(0);
        if flags & flag != 0
            && let Some(name) = list.name(NFTA_TABLE_NAME)
        {
            tables.insert((family, name.to_vec()));
        }
        true
    })?;
    Ok(tables)
}

fn read_once() -> io::Result<Ruleset> {
    let dormant = tables_with(NFT_TABLE_F_DORMANT)?;
    let owned = owned_tables()?;
    let is_owned = |path: &NftPath| owned.contains(&(path.family, path.table.clone()));
    let mut ruleset = Ruleset::default();
    let mut indices = HashMap::new();
    message::dump(libc::NFT_MSG_GETCHAIN, None, |family, list| {
        if let Some(path) = NftPath::of(family, list, NFTA_CHAIN_NAME)
            && !dormant.contains(&(family, path.table.clone()))
        {
            ruleset.hooks.extend(hook(&path, list, ruleset.chains.len(), is_owned(&path)));
            indices.insert(path, ruleset.chains.len());
            ruleset.chains.push(Vec::new());
        }
        true
    })?;
    if ruleset.hooks.is_empty() {
        return Ok(Ruleset::default());
    }

    let mut rules = Vec::new();
    let mut changed_by_packets = HashSet::new();
    let is_complete = message::dump(libc::NFT_MSG_GETRULE, None, |family, list| {
        if let Some(path) = NftPath::of(family, list, NFTA_RULE_CHAIN) {
            for expression in list.members(NFTA_RULE_EXPRESSIONS) {
                if let Some(set) = expressions::set_added_to(expression) {
                    changed_by_packets.insert(path.sibling(set));
                }
            }
            rules.push((path, list.0.to_vec()));
        }
        rules.len() <= MOST_RULES
    })?;
    if !is_complete {
        return Ok(Ruleset::too_large(SOURCE));
    }

    let mut sets = NftSets::new(&changed_by_packets)?;
    let mut positions = vec![0; ruleset.chains.len()];
    for (path, list) in &rules {
        let Some(&index) = indices.get(path) else { continue };
        let list = NftAttributes(list);
        let handle = list.bytes(NFTA_RULE_HANDLE).and_then(|bytes| bytes.try_into().ok());
        let handle = u64::from_be_bytes(handle.unwrap_or_default());
        positions[index] += 1;
        let chain = describe(path);
        let name =
            format!("rule {} (handle {handle}) in nftables' chain `{chain}`", positions[index]);
        let context = RuleContext { chain: path, chains: &indices, sets: &mut sets };
        for mut steps in expressions::translate(list.members(NFTA_RULE_EXPRESSIONS), context) {
            // The table may be gone at any moment, so nothing can rely on its `notrack`.
            if steps.contains(&RuleStep::Notrack) && is_owned(path) {
                steps.insert(0, RuleStep::UnknownTest);
            }
            ruleset.chains[index].push(PolicyRule { name: name.clone(), steps });
        }
    }
    Ok(ruleset)
}

/// As `nft list chain` takes it.
fn describe(chain: &NftPath) -> String {
    let family = match i32::from(chain.family) {
        libc::NFPROTO_IPV4 => "ip",
        libc::NFPROTO_IPV6 => "ip6",
        libc::NFPROTO_BRIDGE => "bridge",
        libc::NFPROTO_NETDEV => "netdev",
        _ => "inet",
    };
    let table = String::from_utf8_lossy(&chain.table);
    format!("{family} {table} {}", String::from_utf8_lossy(&chain.name))
}

/// `None` unless the chain with this index is a base chain that the host's own IP packets can meet.
fn hook(
    path: &NftPath,
    list: NftAttributes<'_>,
    index: usize,
    is_owned: bool,
) -> Option<PolicyHook> {
    let hook = list.nested(NFTA_CHAIN_HOOK)?;
    let number = hook.number(NFTA_HOOK_HOOKNUM)?.cast_signed();
    let priority = hook.number(NFTA_HOOK_PRIORITY)?.cast_signed();
    let is_nat = list.name(NFTA_CHAIN_TYPE) == Some(b"nat");
    let (direction, place) = match (i32::from(path.family), number) {
        (libc::NFPROTO_ARP, _) => return None,
        (libc::NFPROTO_NETDEV, libc::NF_NETDEV_INGRESS) => (PolicyDirection::In, devices(hook)),
        (libc::NFPROTO_NETDEV, _) => (PolicyDirection::Out, devices(hook)),
        (libc::NFPROTO_INET, NF_INET_INGRESS) => (PolicyDirection::In, devices(hook)),
        // A bridge numbers its hooks as the IP layer does.
        (libc::NFPROTO_BRIDGE, _) => {
            let (direction, _) = HookPlace::in_ip_layer(number, priority, false)?;
            (direction, HookPlace::Bridge)
        }
        _ => HookPlace::in_ip_layer(number, priority, is_nat)?,
    };

    let mut rules = vec![PolicyRule { name: String::new(), steps: vec![RuleStep::Jump(index)] }];
    if list.number(NFTA_CHAIN_POLICY) == Some(libc::NF_DROP.cast_unsigned()) {
        let name = format!("the policy of nftables' chain `{}`", describe(path));
        rules.push(PolicyRule { name, steps: vec![RuleStep::Act(Effect::Drop)] });
    }
    let version = IpVersion::of_family(path.family);
    let remedy = if is_owned {
        let advice = "have the program that owns that table, such as firewalld, accept them first";
        Remedy::Advice(advice.to_owned())
    } else {
        remedy(path, version)
    };
    Some(PolicyHook { direction, place, version, rules, remedy })
}

fn devices(hook: NftAttributes<'_>) -> HookPlace {
    let mut names = Vec::new();
    if let Some(name) = hook.bytes(NFTA_HOOK_DEV) {
        names.push(name.to_vec());
    }
    for (kind, name) in attributes(hook.bytes(NFTA_HOOK_DEVS).unwrap_or_default()) {
        if kind == NFTA_DEVICE_NAME {
            names.push(name.to_vec());
        } else {
            // Anything but a name is a prefix, whose closing zero is no part of it.
            names.push(name.strip_suffix(&[0]).unwrap_or(name).to_vec());
        }
    }
    HookPlace::Devices(names)
}

/// iptables refuses a table of its own once `nft` has put a rule there that it cannot show.
fn remedy(chain: &NftPath, version: Option<IpVersion>) -> Remedy {
    let table = String::from_utf8_lossy(&chain.table);
    let name = String::from_utf8_lossy(&chain.name);
    match version {
        Some(version)
            if iptables::is_table(&table) && iptables::BUILT_IN_CHAINS.contains(&&*name) =>
        {
            Remedy::Iptables(format!("{}-nft -t {table} -I {name}", iptables::command(version)))
        }
        _ => Remedy::Nftables(describe(chain)),
    }
}
