//! nftables' tables and chains, and the hooks that they are on.

use std::collections::{HashMap, HashSet};
use std::io;

use super::expressions::{self, Context};
use super::message::{self, Attributes, Path};
use super::sets::Sets;
use crate::policy::iptables;
use crate::policy::packet::Version;
use crate::policy::rules::{
    Direction, Effect, Hook, MOST_RULES, Place, Remedy, Rule, Ruleset, Step,
};
use crate::sys::netlink::attributes;

pub(in crate::policy) const SOURCE: &str = "the rules of nftables";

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

pub(in crate::policy) fn read() -> io::Result<Ruleset> {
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
pub(in crate::policy) type TableName = (u8, Vec<u8>);

/// The tables that belong to a process. The kernel removes those, unannounced, when it ends.
pub(in crate::policy) fn owned_tables() -> io::Result<HashSet<TableName>> {
    tables_with(NFT_TABLE_F_OWNER)
}

fn tables_with(flag: u32) -> io::Result<HashSet<TableName>> {
    let mut tables = HashSet::new();
    message::dump(libc::NFT_MSG_GETTABLE, None, |family, list| {
        if list.number(NFTA_TABLE_FLAGS).unwrap_or(0) & flag != 0 {
            tables.extend(list.name(NFTA_TABLE_NAME).map(|name| (family, name.to_vec())));
        }
        true
    })?;
    Ok(tables)
}

fn read_once() -> io::Result<Ruleset> {
    let dormant = tables_with(NFT_TABLE_F_DORMANT)?;
    let owned = owned_tables()?;
    let is_owned = |path: &Path| owned.contains(&(path.family, path.table.clone()));
    let mut ruleset = Ruleset::default();
    let mut indices = HashMap::new();
    message::dump(libc::NFT_MSG_GETCHAIN, None, |family, list| {
        if let Some(path) = Path::of(family, list, NFTA_CHAIN_NAME)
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
    let is_whole = message::dump(libc::NFT_MSG_GETRULE, None, |family, list| {
        if let Some(path) = Path::of(family, list, NFTA_RULE_CHAIN) {
            let added_to =
                list.members(NFTA_RULE_EXPRESSIONS).filter_map(expressions::set_added_to);
            changed_by_packets.extend(added_to.map(|name| path.sibling(name)));
            rules.push((path, list.0.to_vec()));
        }
        rules.len() <= MOST_RULES
    })?;
    if !is_whole {
        return Ok(Ruleset::too_large(SOURCE));
    }

    let mut sets = Sets::new(&changed_by_packets)?;
    let mut positions = vec![0; ruleset.chains.len()];
    for (path, list) in &rules {
        let Some(&index) = indices.get(path) else { continue };
        let list = Attributes(list);
        let handle = list.bytes(NFTA_RULE_HANDLE).and_then(|bytes| bytes.try_into().ok());
        let handle = u64::from_be_bytes(handle.unwrap_or_default());
        positions[index] += 1;
        let chain = describe(path);
        let name =
            format!("rule {} (handle {handle}) in nftables' chain `{chain}`", positions[index]);
        let context = Context { chain: path, chains: &indices, sets: &mut sets };
        for mut steps in expressions::translate(list.members(NFTA_RULE_EXPRESSIONS), context) {
            // The table may be gone at any moment, so nothing can rely on its `notrack`.
            if steps.contains(&Step::Notrack) && is_owned(path) {
                steps.insert(0, Step::UnknownTest);
            }
            ruleset.chains[index].push(Rule { name: name.clone(), steps });
        }
    }
    Ok(ruleset)
}

/// As `nft list chain` takes it.
fn describe(chain: &Path) -> String {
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
fn hook(path: &Path, list: Attributes<'_>, index: usize, is_owned: bool) -> Option<Hook> {
    let hook = list.nested(NFTA_CHAIN_HOOK)?;
    let number = hook.number(NFTA_HOOK_HOOKNUM)?.cast_signed();
    let priority = hook.number(NFTA_HOOK_PRIORITY)?.cast_signed();
    let is_nat = list.name(NFTA_CHAIN_TYPE) == Some(b"nat");
    let (direction, place) = match (i32::from(path.family), number) {
        (libc::NFPROTO_ARP, _) => return None,
        (libc::NFPROTO_NETDEV, libc::NF_NETDEV_INGRESS) => (Direction::In, devices(hook)),
        (libc::NFPROTO_NETDEV, _) => (Direction::Out, devices(hook)),
        (libc::NFPROTO_INET, NF_INET_INGRESS) => (Direction::In, devices(hook)),
        // A bridge numbers its hooks as the IP layer does.
        (libc::NFPROTO_BRIDGE, _) => {
            (Place::in_ip_layer(number, priority, false)?.0, Place::Bridge)
        }
        _ => Place::in_ip_layer(number, priority, is_nat)?,
    };

    let mut rules = vec![Rule { name: String::new(), steps: vec![Step::Jump(index)] }];
    if list.number(NFTA_CHAIN_POLICY) == Some(libc::NF_DROP.cast_unsigned()) {
        let name = format!("the policy of nftables' chain `{}`", describe(path));
        rules.push(Rule { name, steps: vec![Step::Touch(Effect::Drop)] });
    }
    let version = expressions::version_of(path.family);
    let remedy = if is_owned {
        let advice = "have the program that owns that table, such as firewalld, accept them first";
        Remedy::Advice(advice.to_owned())
    } else {
        remedy(path, version)
    };
    Some(Hook { direction, place, version, rules, remedy })
}

fn devices(hook: Attributes<'_>) -> Place {
    let mut names = Vec::from_iter(hook.bytes(NFTA_HOOK_DEV).map(<[u8]>::to_vec));
    for (kind, name) in attributes(hook.bytes(NFTA_HOOK_DEVS).unwrap_or_default()) {
        // Anything but a name is a prefix, whose closing zero is no part of it.
        let prefix = name.strip_suffix(&[0]).filter(|_| kind != NFTA_DEVICE_NAME);
        names.push(prefix.unwrap_or(name).to_vec());
    }
    Place::Devices(names)
}

/// iptables refuses a table of its own once `nft` has put a rule there that it cannot show.
fn remedy(chain: &Path, version: Option<Version>) -> Remedy {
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
