//! The names that stand for numbers.

use std::cell::OnceCell;
use std::collections::HashMap;

use super::words::Word;

/// tcpdump's own names, for offsets and values.
pub(super) const CONSTANTS: &[(&str, u32)] = &[
    ("tcpflags", 13),
    ("tcp-fin", 0x01),
    ("tcp-syn", 0x02),
    ("tcp-rst", 0x04),
    ("tcp-push", 0x08),
    ("tcp-ack", 0x10),
    ("tcp-urg", 0x20),
    ("tcp-ece", 0x40),
    ("tcp-cwr", 0x80),
    ("icmptype", 0),
    ("icmpcode", 1),
    ("icmp-echoreply", 0),
    ("icmp-unreach", 3),
    ("icmp-sourcequench", 4),
    ("icmp-redirect", 5),
    ("icmp-echo", 8),
    ("icmp-routeradvert", 9),
    ("icmp-routersolicit", 10),
    ("icmp-timxceed", 11),
    ("icmp-paramprob", 12),
    ("icmp-tstamp", 13),
    ("icmp-tstampreply", 14),
    ("icmp-ireq", 15),
    ("icmp-ireqreply", 16),
    ("icmp-maskreq", 17),
    ("icmp-maskreply", 18),
    ("icmp6type", 0),
    ("icmp6code", 1),
    ("icmp6-destinationunreach", 1),
    ("icmp6-packettoobig", 2),
    ("icmp6-timeexceeded", 3),
    ("icmp6-parameterproblem", 4),
    ("icmp6-echo", 128),
    ("icmp6-echoreply", 129),
    ("icmp6-multicastlistenerquery", 130),
    ("icmp6-multicastlistenerreportv1", 131),
    ("icmp6-multicastlistenerdone", 132),
    ("icmp6-routersolicit", 133),
    ("icmp6-routeradvert", 134),
    ("icmp6-neighborsolicit", 135),
    ("icmp6-neighboradvert", 136),
    ("icmp6-redirect", 137),
    ("icmp6-routerrenum", 138),
    ("icmp6-nodeinformationquery", 139),
    ("icmp6-nodeinformationresponse", 140),
    ("icmp6-ineighbordiscoverysolicit", 141),
    ("icmp6-ineighbordiscoveryadvert", 142),
    ("icmp6-multicastlistenerreportv2", 143),
    ("icmp6-homeagentdiscoveryrequest", 144),
    ("icmp6-homeagentdiscoveryreply", 145),
    ("icmp6-mobileprefixsolicit", 146),
    ("icmp6-mobileprefixadvert", 147),
    ("icmp6-certpathsolicit", 148),
    ("icmp6-certpathadvert", 149),
    ("icmp6-multicastrouteradvert", 151),
    ("icmp6-multicastroutersolicit", 152),
    ("icmp6-multicastrouterterm", 153),
];

const TCP: u8 = 6;
const UDP: u8 = 17;

pub(super) const SERVICES: &str = "/etc/services";
pub(super) const PROTOCOLS: &str = "/etc/protocols";

/// Each name or alias in lower case, with its entries in order, such as `53/udp`.
type Entries = HashMap<String, Vec<String>>;

/// The system's lists. Each is read when an expression first needs it.
#[derive(Default)]
pub(super) struct SystemNames {
    services: OnceCell<Entries>,
    protocols: OnceCell<Entries>,
}

impl SystemNames {
    /// The port of a service, and its IP protocol unless both TCP and UDP have it.
    pub(super) fn port(&self, name: Word<'_>) -> Option<(u16, Option<u8>)> {
        let entries = entries(&self.services, SERVICES, name)?;
        let port_over =
            |suffix| entries.iter().find_map(|entry| entry.strip_suffix(suffix)?.parse().ok());
        match (port_over("/tcp"), port_over("/udp")) {
            (Some(tcp), Some(udp)) if tcp == udp => Some((tcp, None)),
            (Some(tcp), _) => Some((tcp, Some(TCP))),
            (None, Some(udp)) => Some((udp, Some(UDP))),
            (None, None) => None,
        }
    }

    pub(super) fn protocol(&self, name: Word<'_>) -> Option<u8> {
        entries(&self.protocols, PROTOCOLS, name)?.first()?.parse().ok()
    }
}

fn entries<'a>(list: &'a OnceCell<Entries>, path: &str, name: Word<'_>) -> Option<&'a Vec<String>> {
    list.get_or_init(|| read(path)).get(&name.unescaped().text.to_ascii_lowercase())
}

/// A list that cannot be read has no names.
fn read(path: &str) -> Entries {
    let text = std::fs::read(path).unwrap_or_default();
    let mut entries = Entries::new();
    for line in String::from_utf8_lossy(&text).to_ascii_lowercase().lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        // A line has a name, its entry, and any aliases.
        let Some(name) = words.next() else { continue };
        let Some(entry) = words.next() else { continue };
        for name in words.chain([name]) {
            entries.entry(name.to_owned()).or_default().push(entry.to_owned());
        }
    }
    entries
}
