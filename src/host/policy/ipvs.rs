//! Reading the virtual services of IPVS, which translates addresses without a firewall rule.

use std::net::{IpAddr, Ipv4Addr};
use std::{fs, io};

use super::packet::{PacketEnd, PacketField, octets};
use super::rules::{
    Effect, HookPlace, PolicyDirection, PolicyHook, PolicyRule, Remedy, RuleStep, RuleTest, Ruleset,
};
use crate::host::ip_version::IpVersion;
use crate::packet::ip::UDP;

pub(super) const SOURCE: &str = "the list of IPVS services";

pub(super) fn read() -> io::Result<Ruleset> {
    match fs::read_to_string("/proc/thread-self/net/ip_vs") {
        Ok(listing) => Ok(parse(&listing)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            // Either the module is not loaded, or `/proc` is out of reach.
            fs::metadata("/proc/thread-self/net")?;
            Ok(Ruleset::default())
        }
        Err(error) => Err(error),
    }
}

/// A socket must not take the datagrams for a service, nor answer in a real server's own name.
fn parse(listing: &str) -> Ruleset {
    let mut rules = Vec::new();
    let mut may_be_udp = false;
    for line in listing.lines() {
        let mut words = line.split_whitespace();
        let role = match words.next() {
            Some("->") => "real server",
            protocol => {
                // A service by mark needs a rule that sets the mark, which counts by itself.
                may_be_udp = matches!(protocol, Some("UDP" | "FWM"));
                "service"
            }
        };
        if !may_be_udp {
            continue;
        }
        let Some((address, port)) = words.next().and_then(endpoint) else { continue };
        let version = IpVersion::of(address);
        let bytes = octets(address);
        let offset = version.address_offset(PacketEnd::Destination);
        let ports = if port == 0 { 0..=u16::MAX } else { port..=port };
        let steps = vec![
            RuleStep::Test(RuleTest::equals(PacketField::Family, &[version.family()])),
            RuleStep::Test(RuleTest::equals(PacketField::Protocol, &[UDP])),
            RuleStep::Test(RuleTest::masked(
                PacketField::NetworkHeader,
                offset,
                &[u8::MAX; 16],
                &bytes,
            )),
            RuleStep::Test(RuleTest::ports(PacketEnd::Destination, &[ports])),
            RuleStep::Act(Effect::Change),
        ];
        rules.push(PolicyRule {
            name: format!("the IPVS {role} on {address}, port {port},"),
            steps,
        });
    }
    let remedy = Remedy::Advice("remove it with `ipvsadm`".to_owned());
    let hook = PolicyHook {
        direction: PolicyDirection::In,
        place: HookPlace::AfterConntrack,
        version: None,
        rules,
        remedy,
    };
    Ruleset { hooks: vec![hook], chains: Vec::new() }
}

/// The port is in hexadecimal, and so is an IPv4 address. An IPv6 address is in brackets.
fn endpoint(word: &str) -> Option<(IpAddr, u16)> {
    let (address, port) = word.rsplit_once(':')?;
    let address = match address.strip_prefix('[') {
        Some(v6) => IpAddr::V6(v6.strip_suffix(']')?.parse().ok()?),
        None => Ipv4Addr::from_bits(u32::from_str_radix(address, 16).ok()?).into(),
    };
    Some((address, u16::from_str_radix(port, 16).ok()?))
}
