//! Saying what keeps a socket off the fast path, and what would let it on.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::rules::{Effect, PolicyDirection, PolicyHook, Remedy, Translation};
use super::walk::ReachedEffect;
use crate::host::ip_version::IpVersion;

/// The source ports that Linux gives clients by default, as in a container. Masquerading keeps a flow's
/// port if it can, so flows with others are rare.
pub(super) const CLIENT_PORTS: RangeInclusive<u16> = 32_768..=60_999;
pub(super) const BYPASS: &str = "bind with `bypass_firewall(true)`";

/// Something on the host that keeps a UDP socket off its fast path, from [`obstacles`](crate::net::obstacles).
///
/// The `Display` form has the reason and the remedy on one line.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Obstacle {
    /// The rule or the setting, and what it may do.
    pub reason: String,
    /// The ways out, in words.
    pub remedy: String,
    /// Shell commands that get the socket's packets past it. Only a firewall's chain has any.
    pub commands: Vec<String>,
}

/// The obstacles of one socket. Only the first is put into words unasked.
#[derive(Clone, Debug)]
pub(crate) struct Obstacles {
    first: Option<Arc<Obstacle>>,
    findings: Arc<[Finding]>,
    ports: RangeInclusive<u16>,
}

/// An obstacle without the socket's ports, so that it can stand for sockets on other ports too.
#[derive(Debug)]
pub(super) struct Finding {
    reason: String,
    remedy: FindingRemedy,
    accept_rules: Vec<AcceptRule>,
}

#[derive(Debug)]
enum FindingRemedy {
    Advice(String),
    /// Running `xskit probe` on the interface with this name.
    Probe(String),
}

/// A rule that would let one kind of the socket's packets past a chain.
#[derive(Debug, PartialEq)]
struct AcceptRule {
    chain: Remedy,
    traffic: TrafficKind,
    version: IpVersion,
}

/// The kinds of packet that a socket's fast path depends on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TrafficKind {
    Incoming,
    Outgoing,
    IcmpErrors,
    /// Datagrams for another address or port, which NAT may send to the socket.
    Redirected,
    /// Datagrams of other senders, to which NAT may give the socket's address and port as their source.
    Masqueraded,
}

impl TrafficKind {
    pub(super) fn direction(self) -> PolicyDirection {
        match self {
            Self::Outgoing | Self::Masqueraded => PolicyDirection::Out,
            Self::Incoming | Self::IcmpErrors | Self::Redirected => PolicyDirection::In,
        }
    }

    /// The protocol of ICMP, and the types of its errors.
    pub(super) fn icmp_errors(version: IpVersion) -> (u8, &'static [u8]) {
        match version {
            // Destination unreachable, time exceeded and parameter problem.
            IpVersion::V4 => (libc::IPPROTO_ICMP as u8, &[3, 11, 12]),
            // Destination unreachable, packet too big, time exceeded and parameter problem.
            IpVersion::V6 => (libc::IPPROTO_ICMPV6 as u8, &[1, 2, 3, 4]),
        }
    }
}

impl Obstacle {
    pub(crate) fn new(reason: String, remedy: String) -> Self {
        Self { reason, remedy, commands: Vec::new() }
    }
}

impl Obstacles {
    pub(super) fn new(findings: Arc<[Finding]>, ports: RangeInclusive<u16>) -> Self {
        let first = findings.first().map(|finding| Arc::new(finding.for_ports(&ports)));
        Self { first, findings, ports }
    }

    pub(crate) fn first(&self) -> Option<&Obstacle> {
        self.first.as_deref()
    }

    pub(crate) fn to_vec(&self) -> Vec<Obstacle> {
        self.findings.iter().map(|finding| finding.for_ports(&self.ports)).collect()
    }
}

impl Finding {
    pub(super) fn new(reason: String, advice: String) -> Self {
        Self { reason, remedy: FindingRemedy::Advice(advice), accept_rules: Vec::new() }
    }

    pub(super) fn of_ipsec(
        hook: &PolicyHook,
        reached: &ReachedEffect<'_>,
        traffic: TrafficKind,
    ) -> Self {
        let Remedy::Advice(advice) = &hook.remedy else { unreachable!("IPsec has no chains") };
        Self::new(reason(reached, traffic), advice.clone())
    }

    pub(super) fn of_firewall(
        hook: &PolicyHook,
        reached: &ReachedEffect<'_>,
        traffic: TrafficKind,
        interface: &str,
        version: IpVersion,
    ) -> Self {
        let reason = reason(reached, traffic);
        let in_words = |advice: &str| Self::new(reason.clone(), format!("{advice}, or {BYPASS}"));
        match (traffic, reached.effect, &hook.remedy) {
            (TrafficKind::Redirected, ..) => {
                let advice = "remove that rule and bind the port that clients use";
                Self::new(reason, advice.to_owned())
            }
            (TrafficKind::Masqueraded, ..) => in_words("give that rule a range of other ports"),
            // Accepting them first would take the port from whoever it is translated to.
            (_, Effect::Dnat(_), _) => in_words("remove that rule, or bind another port"),
            (_, _, Remedy::Advice(advice)) => in_words(advice),
            (_, _, chain) => Self {
                reason,
                remedy: FindingRemedy::Probe(interface.to_owned()),
                accept_rules: vec![AcceptRule { chain: chain.clone(), traffic, version }],
            },
        }
    }

    /// For a rule that the packets meet on other links than the socket's. The reason says so, unless the
    /// rule is listed for the socket's own link too.
    pub(super) fn add_for_other_links(mut self, findings: &mut Vec<Self>) {
        if !findings.iter().any(|known| known.reason == self.reason) {
            self.reason += " that cross another interface";
        }
        self.add_to(findings);
    }

    /// Several packets may meet one rule, which is listed once with the commands for them all.
    pub(super) fn add_to(self, findings: &mut Vec<Self>) {
        let Some(known) = findings.iter_mut().find(|known| known.reason == self.reason) else {
            findings.push(self);
            return;
        };
        for rule in self.accept_rules {
            if !known.accept_rules.contains(&rule) {
                known.accept_rules.push(rule);
            }
        }
    }

    /// Roughly how many bytes it takes.
    pub(super) fn size(&self) -> usize {
        const REMEDY_OR_RULE: usize = 128;
        size_of::<Self>() + self.reason.len() + (1 + self.accept_rules.len()) * REMEDY_OR_RULE
    }

    fn for_ports(&self, ports: &RangeInclusive<u16>) -> Obstacle {
        let remedy = match &self.remedy {
            FindingRemedy::Advice(advice) => advice.clone(),
            FindingRemedy::Probe(interface) => format!(
                "accept them first, with the rules that `xskit probe -i {interface} --udp-port {}` \
                 prints, or {BYPASS}",
                ports.start()
            ),
        };
        let mut commands = Vec::new();
        for rule in &self.accept_rules {
            for command in rule.commands(ports) {
                if !commands.contains(&command) {
                    commands.push(command);
                }
            }
        }
        Obstacle { reason: self.reason.clone(), remedy, commands }
    }
}

impl AcceptRule {
    fn commands(&self, ports: &RangeInclusive<u16>) -> Vec<String> {
        match &self.chain {
            Remedy::Nftables(chain) => vec![nft_command(chain, self.traffic, self.version, ports)],
            Remedy::Iptables(start) => iptables_commands(start, self.traffic, self.version, ports),
            Remedy::Advice(_) => Vec::new(),
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.reason, self.remedy)
    }
}

fn reason(reached: &ReachedEffect<'_>, traffic: TrafficKind) -> String {
    let rule = &reached.rule.name;
    let packets = match traffic {
        TrafficKind::Incoming => "incoming datagrams",
        TrafficKind::Outgoing => "outgoing datagrams",
        TrafficKind::IcmpErrors => "the ICMP errors about its datagrams",
        TrafficKind::Redirected => {
            return format!("{rule} may redirect other datagrams to its port");
        }
        TrafficKind::Masqueraded => {
            let range = match reached.effect {
                Effect::Snat(Translation { ports: Some(ports), .. }) => {
                    format!("get {}", port_text(ports, '-'))
                }
                _ => format!("keep theirs, usually {}", port_text(&CLIENT_PORTS, '-')),
            };
            return format!("{rule} may give its port to other flows, which {range}");
        }
    };
    let verb = match reached.effect {
        Effect::Drop => "drop",
        Effect::Record => "record",
        Effect::Delay => "delay",
        Effect::Change | Effect::Snat(_) => "change",
        Effect::Dnat(_) => "redirect",
        Effect::Ipsec => "protect",
        Effect::Unknown => "act on",
        Effect::Unread => return rule.clone(),
    };
    format!("{rule} may {verb} {packets}")
}

fn port_text(ports: &RangeInclusive<u16>, separator: char) -> String {
    if ports.start() == ports.end() {
        return ports.start().to_string();
    }
    format!("{}{separator}{}", ports.start(), ports.end())
}

fn nft_command(
    chain: &str,
    traffic: TrafficKind,
    version: IpVersion,
    ports: &RangeInclusive<u16>,
) -> String {
    let ports = port_text(ports, '-');
    let packets = match (traffic, version) {
        (TrafficKind::Outgoing, _) => format!("udp sport {ports}"),
        (TrafficKind::IcmpErrors, IpVersion::V4) => {
            "icmp type { destination-unreachable, time-exceeded, parameter-problem }".to_owned()
        }
        (TrafficKind::IcmpErrors, IpVersion::V6) => {
            "icmpv6 type { destination-unreachable, packet-too-big, time-exceeded, parameter-problem }"
                .to_owned()
        }
        _ => format!("udp dport {ports}"),
    };
    format!("nft {}", crate::shell::word(&format!("insert rule {chain} {packets} accept")))
}

fn iptables_commands(
    start: &str,
    traffic: TrafficKind,
    version: IpVersion,
    ports: &RangeInclusive<u16>,
) -> Vec<String> {
    let command = |packets: String| format!("{start} {packets} -j ACCEPT");
    let ports = port_text(ports, ':');
    match traffic {
        TrafficKind::Outgoing => vec![command(format!("-p udp --sport {ports}"))],
        TrafficKind::IcmpErrors => {
            let icmp = if version == IpVersion::V4 { "icmp" } else { "icmpv6" };
            let (_, types) = TrafficKind::icmp_errors(version);
            types
                .iter()
                .map(|number| command(format!("-p {icmp} --{icmp}-type {number}")))
                .collect()
        }
        _ => vec![command(format!("-p udp --dport {ports}"))],
    }
}
