//! Reading the tables of legacy iptables. The kernel announces no change to them.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use super::packet::{PacketEnd, PacketField};
use super::rules::{
    Effect, HookPlace, MOST_RULES, PolicyHook, PolicyRule, Remedy, RuleStep, RuleTest, Ruleset,
};
use super::source::copy_of;
use super::xtables::Extension;
use crate::host::fields::{u16_at, u32_at, until_zero};
use crate::host::ip_version::IpVersion;
use crate::sys::iptables;

pub(super) const SOURCE: &str = "the rules of legacy iptables";

/// Each table, and the priority of its chains.
const TABLES: [(&str, i32); 5] =
    [("raw", -300), ("mangle", -150), ("nat", -100), ("filter", 0), ("security", 50)];
/// By the number of the hook.
pub(super) const BUILT_IN_CHAINS: [&str; 5] =
    ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// The length of `struct xt_entry_match` and `xt_entry_target`, before their data.
const EXTENSION_HEADER: usize = 32;
const COUNTERS_LEN: usize = 16;
/// Where two fields of an entry are, counted from the end of its header.
const TARGET_OFFSET: usize = 4;
const NEXT_OFFSET: usize = 6;

pub(super) type LegacyTableName = (IpVersion, &'static str);

pub(super) fn is_table(name: &str) -> bool {
    TABLES.iter().any(|&(known, _)| known == name)
}

pub(super) fn command(version: IpVersion) -> &'static str {
    if version == IpVersion::V4 { "iptables" } else { "ip6tables" }
}

/// The tables that may be in use. Asking the kernel for any other would load its module.
pub(super) fn table_names() -> io::Result<Vec<LegacyTableName>> {
    let mut names = Vec::new();
    for (version, prefix) in [(IpVersion::V4, "ip"), (IpVersion::V6, "ip6")] {
        let is_module = |name: String| Path::new(&format!("/sys/module/{name}/initstate")).exists();
        let listed = fs::read_to_string(format!("/proc/thread-self/net/{prefix}_tables_names"));
        for (table, _) in TABLES {
            let may_be_in_use = match &listed {
                Ok(listed) => listed.lines().any(|line| line == table),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    // Either the module is not loaded, or `/proc` is out of reach.
                    fs::metadata("/proc/thread-self/net")?;
                    break;
                }
                // Only user 0 may read the list.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    !is_module(format!("{prefix}_tables"))
                        || is_module(format!("{prefix}table_{table}"))
                }
                Err(error) => return Err(copy_of(error)),
            };
            if may_be_in_use {
                names.push((version, table));
            }
        }
    }
    Ok(names)
}

/// The tables as the kernel has them. Their counters are zeroed, so that only a change makes two differ.
pub(super) fn read(
    names: &[LegacyTableName],
) -> io::Result<Vec<(LegacyTableName, iptables::Table)>> {
    let mut tables = Vec::new();
    for &(version, name) in names {
        let Some(mut table) = iptables::read(version == IpVersion::V6, name)? else { continue };
        let mut offset = 0;
        while let Some(len @ 1..) =
            u16_at(&table.entries, offset + header_len(version) + NEXT_OFFSET)
        {
            let counters_end = offset + first_match(version);
            if let Some(counters) = table.entries.get_mut(counters_end - COUNTERS_LEN..counters_end)
            {
                counters.fill(0);
            }
            offset += usize::from(len);
        }
        tables.push(((version, name), table));
    }
    Ok(tables)
}

/// Chains with no rules and no drop policy are left out.
pub(super) fn translate(tables: &[(LegacyTableName, iptables::Table)]) -> Ruleset {
    if tables.iter().map(|(_, table)| table.entry_count).sum::<usize>() > MOST_RULES {
        return Ruleset::too_large(SOURCE);
    }
    let mut ruleset = Ruleset::default();
    for ((version, name), table) in tables {
        if add_table(&mut ruleset, *version, name, table).is_none() {
            let cause = format!("the table `{name}` has an unknown layout");
            return Ruleset::unknown(SOURCE, cause, "use iptables-nft");
        }
    }
    ruleset
}

/// The length of `struct ipt_ip` or `ip6t_ip6`, with which an entry begins.
fn header_len(version: IpVersion) -> usize {
    if version == IpVersion::V4 { 84 } else { 136 }
}

/// Where an entry's first match begins. Three words follow the header, and then the counters.
fn first_match(version: IpVersion) -> usize {
    (header_len(version) + 12).next_multiple_of(align_of::<u64>()) + COUNTERS_LEN
}

/// A `struct ipt_entry` or `ip6t_entry`, with what follows it.
struct IptEntry<'a> {
    /// In the table.
    offset: usize,
    next_offset: usize,
    /// `struct ipt_ip` or `ip6t_ip6`.
    header: &'a [u8],
    matches: Vec<Extension<'a>>,
    target: Extension<'a>,
}

fn entries(version: IpVersion, table: &[u8]) -> Option<Vec<IptEntry<'_>>> {
    let header_len = header_len(version);
    let mut entries = Vec::new();
    let mut offset = 0;
    while offset < table.len() {
        let rest = &table[offset..];
        let target_offset = usize::from(u16_at(rest, header_len + TARGET_OFFSET)?);
        let len = usize::from(u16_at(rest, header_len + NEXT_OFFSET)?);
        let mut match_bytes = rest.get(first_match(version)..target_offset)?;
        let mut matches = Vec::new();
        while !match_bytes.is_empty() {
            matches.push(take_extension(&mut match_bytes)?);
        }
        let target = take_extension(&mut rest.get(target_offset..len)?)?;
        let header = &rest[..header_len];
        entries.push(IptEntry { offset, next_offset: offset + len, header, matches, target });
        offset += len;
    }
    Some(entries)
}

fn take_extension<'a>(bytes: &mut &'a [u8]) -> Option<Extension<'a>> {
    let whole = bytes.split_off(..usize::from(u16_at(bytes, 0)?))?;
    let (header, data) = whole.split_first_chunk::<EXTENSION_HEADER>()?;
    Some(Extension { name: until_zero(&header[2..31]), revision: header[31], data })
}

fn add_table(
    ruleset: &mut Ruleset,
    version: IpVersion,
    name: &str,
    table: &iptables::Table,
) -> Option<()> {
    let entries = entries(version, &table.entries)?;
    // The name of each chain, by the offset of its first rule.
    let mut chain_names = BTreeMap::new();
    for &(hook, offset) in &table.hooks {
        chain_names.insert(offset, BUILT_IN_CHAINS[hook].into());
    }
    // An error target comes before each of the user's chains, and ends the table.
    for entry in entries.iter().filter(|entry| entry.target.name == b"ERROR") {
        chain_names
            .insert(entry.next_offset, String::from_utf8_lossy(until_zero(entry.target.data)));
    }
    // The index of each chain in `ruleset`, by the same offset.
    let mut indices = BTreeMap::new();
    for &offset in chain_names.keys() {
        indices.insert(offset, ruleset.chains.len());
        ruleset.chains.push(Vec::new());
    }

    let command = command(version);
    let describe =
        |chain: &str| format!("the chain `{chain}` of {command}-legacy's table `{name}`");
    for entry in entries.iter().filter(|entry| entry.target.name != b"ERROR") {
        let (start, chain_name) = chain_names.range(..=entry.offset).next_back()?;
        let rules = &mut ruleset.chains[indices[start]];
        let name = format!("rule {} in {}", rules.len() + 1, describe(chain_name));
        rules.push(PolicyRule { name, steps: steps(entry, version, &indices)? });
    }

    let (_, priority) = TABLES.into_iter().find(|&(known, _)| known == name)?;
    for &(hook, offset) in &table.hooks {
        let chain = indices[&offset];
        // The last rule of a built-in chain is its policy, which also follows a return.
        let mut policy = ruleset.chains[chain].pop()?;
        policy.name = format!("the policy of {}", describe(BUILT_IN_CHAINS[hook]));
        if ruleset.chains[chain].is_empty() && policy.steps == [RuleStep::Accept] {
            continue;
        }
        let place = HookPlace::in_ip_layer(hook as i32, priority, name == "nat");
        let Some((direction, place)) = place else { continue };
        let jump = PolicyRule { name: String::new(), steps: vec![RuleStep::Jump(chain)] };
        let insert = format!("{command}-legacy -t {name} -I {}", BUILT_IN_CHAINS[hook]);
        ruleset.hooks.push(PolicyHook {
            direction,
            place,
            version: Some(version),
            rules: vec![jump, policy],
            remedy: Remedy::Iptables(insert),
        });
    }
    Some(())
}

fn steps(
    entry: &IptEntry<'_>,
    version: IpVersion,
    chains: &BTreeMap<usize, usize>,
) -> Option<Vec<RuleStep>> {
    const DROP: i32 = -1;
    const ACCEPT: i32 = -2;
    const RETURN: i32 = -5;
    let (mut steps, is_goto) = header_steps(entry.header, version)?;
    steps.extend(entry.matches.iter().flat_map(Extension::match_steps));
    if !entry.target.name.is_empty() {
        steps.push(entry.target.target_step(version));
        return Some(steps);
    }
    // The standard target has a verdict, or else the offset to go on at.
    let verdict = u32_at(entry.target.data, 0)?;
    steps.push(match (verdict.cast_signed(), chains.get(&(verdict as usize))) {
        (DROP, _) => RuleStep::Act(Effect::Drop),
        (ACCEPT, _) => RuleStep::Accept,
        (RETURN, _) => RuleStep::Return,
        _ if verdict as usize == entry.next_offset => return Some(steps),
        (_, Some(&chain)) if is_goto => RuleStep::Goto(chain),
        (_, Some(&chain)) => RuleStep::Jump(chain),
        (_, None) => RuleStep::Act(Effect::Unknown),
    });
    Some(steps)
}

/// The tests of a `struct ipt_ip` or `ip6t_ip6`, and whether the rule is a goto.
fn header_steps(mut header: &[u8], version: IpVersion) -> Option<(Vec<RuleStep>, bool)> {
    const INVERT_INPUT: u8 = 0x01;
    const INVERT_OUTPUT: u8 = 0x02;
    const INVERT_SOURCE: u8 = 0x08;
    const INVERT_DESTINATION: u8 = 0x10;
    const INVERT_FRAGMENT: u8 = 0x20;
    const INVERT_PROTOCOL: u8 = 0x40;
    const IPT_F_FRAG: u8 = 0x01;
    const IPT_F_GOTO: u8 = 0x02;
    const IP6T_F_GOTO: u8 = 0x04;
    let len = version.address_len();
    let addresses = header.split_off(..2 * len)?;
    let address_masks = header.split_off(..2 * len)?;
    let names = header.split_off(..2 * libc::IFNAMSIZ)?;
    let name_masks = header.split_off(..2 * libc::IFNAMSIZ)?;
    let protocol = u16_at(header, 0)? as u8;
    let (flags, inversions) = match version {
        IpVersion::V4 => (header[2], header[3]),
        IpVersion::V6 => (header[3], header[4]),
    };

    let mut steps = Vec::new();
    let mut add = |test: RuleTest, is_used: bool, inversion: u8| {
        let is_inverted = inversions & inversion != 0;
        if is_used || is_inverted {
            steps.push(RuleStep::Test(test.inverted_if(is_inverted)));
        }
    };
    let is_used = |mask: &[u8]| mask.iter().any(|&byte| byte != 0);
    for (index, end, inversion) in
        [(0, PacketEnd::Source, INVERT_SOURCE), (1, PacketEnd::Destination, INVERT_DESTINATION)]
    {
        let mask = &address_masks[index * len..][..len];
        let offset = version.address_offset(end);
        let test =
            RuleTest::masked(PacketField::NetworkHeader, offset, mask, &addresses[index * len..]);
        add(test, is_used(mask), inversion);
    }
    for (index, field, inversion) in
        [(0, PacketField::InputName, INVERT_INPUT), (1, PacketField::OutputName, INVERT_OUTPUT)]
    {
        let mask = &name_masks[index * libc::IFNAMSIZ..][..libc::IFNAMSIZ];
        let test = RuleTest::masked(field, 0, mask, &names[index * libc::IFNAMSIZ..]);
        add(test, is_used(mask), inversion);
    }
    add(RuleTest::equals(PacketField::Protocol, &[protocol]), protocol != 0, INVERT_PROTOCOL);
    if version == IpVersion::V6 {
        return Some((steps, flags & IP6T_F_GOTO != 0));
    }
    let is_first_fragment = RuleTest::masked(PacketField::NetworkHeader, 6, &[0x1f, 0xff], &[0, 0]);
    add(is_first_fragment.inverted_if(true), flags & IPT_F_FRAG != 0, INVERT_FRAGMENT);
    Some((steps, flags & IPT_F_GOTO != 0))
}
