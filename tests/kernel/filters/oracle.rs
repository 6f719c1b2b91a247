//! Expressions mean what libpcap says they mean, but for the documented differences.

use fastrand::Rng;
use pcap::{Capture, Linktype};

use super::packets::{Sample, TCP, UDP};
use super::{matches, with_dry_run};
use crate::rig::scaled;

// Few values, so that packets and expressions often meet.
pub const V4: [&str; 6] =
    ["10.0.0.1", "10.0.1.9", "10.1.0.1", "192.168.1.1", "224.0.0.5", "255.255.255.255"];
pub const V6: [&str; 4] = ["2001:db8::1", "2001:db8:0:1::1", "a00:1::", "ff02::1"];
const NETS_V4: [&str; 9] = [
    "10",
    "10.0",
    "192.168.1",
    "10.0.0.1",
    "10.0.0.0/23",
    "10.1/16",
    "0.0.0.0/0",
    "10.0.0.0 mask 255.255.0.0",
    "10.0.0.1 mask 255.0.0.255",
];
const NETS_V6: [&str; 5] = ["2001:db8::/32", "2001:db8::/64", "2001:db8::1", "::/0", "a00::/8"];
/// An older libpcap takes the broadcast address for a multicast one.
const MULTICAST_V4: &str = "(ip multicast and not ip dst host 255.255.255.255)";
pub const PORTS: [u16; 7] = [0, 22, 53, 54, 1024, 13568, 65535];
pub const MACS: [[u8; 6]; 4] =
    [[2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2], [1, 0, 0x5e, 0, 0, 5], [0xff; 6]];

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// It has 100 bytes after the ports, or a few more.
pub fn packet(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = headers(rng);
    bytes.truncate(bytes.len() - 100);
    bytes.extend((0..rng.u8(100..104)).map(|_| pick(rng, &[0, 1, 2, 8, 0x12, 0x50, 0xc0, 0xff])));
    bytes
}

/// An IP [`packet`] inside MPLS or PPPoE.
fn tunnelled(rng: &mut Rng) -> Vec<u8> {
    let mut plain = packet(rng);
    while !matches!(plain[12..14], [8, 0] | [0x86, _]) {
        plain = packet(rng);
    }
    let label = pick(rng, &[0x10, 0x20]);
    let header: &[u8] = match rng.u8(..4) {
        0 => &[0x88, 0x47, 0, 0, label | 1, 64],
        1 => &[0x88, 0x47, 0, 0, 0x10, 64, 0, 0, label | 1, 64],
        2 => {
            &[0x88, 0x64, 0x11, 0, 0, label >> 4, 0, 0, 0, if plain[12] == 8 { 0x21 } else { 0x57 }]
        }
        _ => &[0x88, 0x64, 0x11, 0, 0, 1, 0, 0, 0xc0, 0x21],
    };
    [&plain[..12], pick(rng, &[&[][..], &[], &[0x81, 0, 0, 5]]), header, &plain[14..]].concat()
}

fn headers(rng: &mut Rng) -> Vec<u8> {
    let is_ipv4 = rng.u8(..3) > 0;
    let addresses: &[&str] = if is_ipv4 { &V4 } else { &V6 };
    let ports = [pick(rng, &PORTS), pick(rng, &PORTS)];
    Sample::udp(pick(rng, addresses), pick(rng, addresses), ports).but(|sample| {
        sample.macs = [pick(rng, &MACS), pick(rng, &MACS)];
        sample.protocol = pick(rng, &[UDP, UDP, UDP, TCP, TCP, TCP, 132, 1, 2, 58, 47, 50, 112]);
        for _ in 0..pick(rng, &[0, 0, 0, 1, 1, 2, 3]) {
            let tag = [pick(rng, &[0x8100, 0x88a8, 0x9100]), pick(rng, &[5, 0xe005, 100, 0])];
            sample.tags.push(tag);
        }
        if is_ipv4 {
            sample.options = pick(rng, &[0, 0, 4, 12, 40]);
            if rng.u8(..8) == 0 {
                sample.fragment = Some((rng.u16(1..0x2000), rng.bool()));
            }
            if rng.u8(..5) == 0 {
                sample.ether_type = Some(pick(rng, &[0x0806, 0x8035, 0x88b5, 0x8863, 46]));
            }
        }
    })
}

/// It reads only `header`, and never past a packet's end or with a divisor of 0.
fn formula(rng: &mut Rng, header: &str, depth: u8) -> String {
    let size = pick(rng, &["", "", ":1", ":2", ":4"]);
    match rng.u8(..if depth == 0 { 5 } else { 12 }) {
        0..3 => format!("{header}[{}{size}]", rng.u8(..24)),
        3 => pick(rng, &["len", "tcp-syn", "icmp-echo", "0xc0", "138", "0xffffffff"]).into(),
        4 => rng.u8(..4).to_string(),
        5 => format!("{header}[({}) & 31{size}]", formula(rng, header, depth - 1)),
        6 => format!("({})", formula(rng, header, depth - 1)),
        7 => format!("-{}", formula(rng, header, depth - 1)),
        8 => {
            let by = pick(
                rng,
                &["/ 3", "% 5", "<< 2", ">> 4", ">> (len - 110)", "<< len", "/ len", "% len"],
            );
            format!("({} {by})", formula(rng, header, depth - 1))
        }
        _ => {
            let operator = pick(rng, &["+", "-", "*", "&", "&", "|", "^"]);
            format!("{} {operator} {}", formula(rng, header, depth - 1), formula(rng, header, 0))
        }
    }
}

fn relation(rng: &mut Rng, headers: &[&str]) -> String {
    let header = pick(rng, headers);
    let comparison = pick(rng, &["=", "==", "!=", "<", "<=", ">", ">="]);
    // libpcap asks for a protocol only if the leftmost operand of an operator reads it.
    let first = rng.u8(..24);
    let operator = pick(rng, &["+", "&", "|", "^", "-"]);
    format!(
        "{header}[{first}] {operator} {} {comparison} {}",
        formula(rng, header, 1),
        formula(rng, header, 1)
    )
}

/// What has a meaning inside a tunnel too.
fn of_ip(rng: &mut Rng) -> String {
    const OF_LINK: [&str; 7] = ["ether", "arp", "cast", "pppoed", "llc", "stp", "iso"];
    loop {
        let candidate = primitive(rng);
        if !OF_LINK.iter().any(|word| candidate.contains(word)) {
            return candidate;
        }
    }
}

fn primitive(rng: &mut Rng) -> String {
    let direction = pick(rng, &["", "", "src", "dst", "src or dst", "dst and src"]);
    let transport = pick(rng, &["", "tcp", "udp", "sctp"]);
    let over_v4 = pick(rng, &["", "", "ip", "arp", "rarp"]);
    let over_v6 = pick(rng, &["", "ip6"]);
    let join = pick(rng, &["or", "and", "or not", "&& !"]);
    let one = pick(rng, &PORTS);
    let other = pick(rng, &PORTS);
    match rng.u8(..24) {
        16 => pick(
            rng,
            &["esp", "ah", "vrrp", "pim", "igrp", "ip broadcast", "pppoed", "llc", "stp", "iso"],
        )
        .into(),
        17 => format!(
            "{} {}",
            pick(rng, &["less", "greater", "len =", "len >"]),
            pick(rng, &[139, 140, 160])
        ),
        18 => format!("{direction} port {} {join} domain", pick(rng, &["ssh", "domain"])),
        19..24 => {
            relation(rng, &["ether", "ip", "ip6", "arp", "tcp", "udp", "udp", "icmp", "icmp6"])
        }
        0 | 1 => pick(rng, &["ip", "ip6", "arp", "rarp", "tcp", "udp", "sctp"]).into(),
        2 => pick(rng, &["icmp", "icmp6", "igmp", "broadcast", "multicast"]).into(),
        3 => {
            pick(rng, &["ether broadcast", MULTICAST_V4, "ip6 multicast", "ether multicast"]).into()
        }
        4 => format!("{over_v4} {direction} host {}", pick(rng, &V4)),
        5 => format!("{over_v6} {direction} host {}", pick(rng, &V6)),
        6 => format!("{over_v4} {direction} net {}", pick(rng, &NETS_V4)),
        7 => format!("{over_v6} {direction} net {}", pick(rng, &NETS_V6)),
        8 => format!("{transport} {direction} port {one}"),
        9 => format!("{transport} {direction} portrange {one}-{other}"),
        10 => format!("{transport} {direction} port {one:#x} {join} 0{other:o}"),
        11 => format!("{transport} {direction} port ({one} {join} {other})"),
        12 => {
            format!("{} {} {join} {}", pick(rng, &["src", "dst"]), pick(rng, &V4), pick(rng, &V6))
        }
        13 => {
            let mac = pick(rng, &MACS).map(|byte| format!("{byte:x}")).join(":");
            format!("ether {} {mac}", pick(rng, &["host", "src", "dst", "src host"]))
        }
        14 => format!(
            "ether proto {}",
            pick(rng, &["0x88b5", "2048", "\\ip6", "\\arp", "0", "\\stp"])
        ),
        _ => {
            let over = pick(rng, &["", "ip", "ip6"]);
            format!("{over} proto {}", pick(rng, &["47", "6", "\\udp", "\\icmp", "gre"]))
        }
    }
}

fn untagged(rng: &mut Rng, depth: u8) -> String {
    match if depth == 0 { 0 } else { rng.u8(..6) } {
        0 => primitive(rng),
        1 => format!("not {}", untagged(rng, depth - 1)),
        2 => format!("({})", untagged(rng, depth - 1)),
        _ => {
            let join = pick(rng, &["and", "or", "or", "&&", "||"]);
            format!("{} {join} {}", untagged(rng, depth - 1), untagged(rng, depth - 1))
        }
    }
}

/// What follows `vlan` is joined to it by `and`: elsewhere libpcap reads four bytes off.
fn expression(rng: &mut Rng) -> String {
    let [outer, inner] = [(); 2].map(|()| pick(rng, &["vlan", "vlan 5", "vlan 100", "vlan 0"]));
    match rng.u8(..6) {
        0 => format!("{outer} and ({})", untagged(rng, 2)),
        1 => format!("{outer} and {inner} and ({})", untagged(rng, 1)),
        2 => format!("{} or ({outer} and ({}))", untagged(rng, 1), untagged(rng, 1)),
        _ => untagged(rng, 3),
    }
}

fn tunnel_expression(rng: &mut Rng) -> String {
    let tunnel =
        pick(rng, &["mpls", "mpls 1", "mpls and mpls", "mpls 1 and mpls 2", "pppoes", "pppoes 2"]);
    let tag = pick(rng, &["", "", "vlan and"]);
    let join = pick(rng, &["or", "and", "and not"]);
    format!("{tag} {tunnel} and ({} {join} {})", of_ip(rng), of_ip(rng))
}

pub fn libpcap(expression: &str, packets: &[Vec<u8>]) -> Vec<bool> {
    let program = Capture::dead(Linktype::ETHERNET).unwrap().compile(expression, false);
    let program = program.unwrap_or_else(|error| panic!("{expression}: {error}"));
    packets.iter().map(|packet| program.filter(packet)).collect()
}

#[test]
fn random_expressions_agree_with_libpcap() {
    assert_agreement(scaled(1200), expression, packet);
}

#[test]
fn expressions_that_look_into_a_tunnel_agree_with_libpcap() {
    assert_agreement(scaled(400), tunnel_expression, tunnelled);
}

fn assert_agreement(
    rounds: u32,
    expression: fn(&mut Rng) -> String,
    packet: fn(&mut Rng) -> Vec<u8>,
) {
    with_dry_run(|dry_run| {
        let mut rng = Rng::with_seed(6);
        // An expression that treats all packets alike shows little.
        let mut telling = 0;
        for _ in 0..rounds {
            let expression = expression(&mut rng);
            let packets: Vec<_> = (0..100).map(|_| packet(&mut rng)).collect();
            let matching =
                expression.parse().unwrap_or_else(|error| panic!("{expression}: {error}"));
            let ours = matches(dry_run, matching, &packets);
            let theirs = libpcap(&expression, &packets);
            for ((ours, theirs), packet) in ours.iter().zip(&theirs).zip(&packets) {
                assert_eq!(ours, theirs, "{expression}\n{packet:02x?}");
            }
            if ours.contains(&true) && ours.contains(&false) {
                telling += 1;
            }
        }
        assert!(telling > rounds / 3, "only {telling} expressions split their packets");
    });
}

#[test]
fn ip_multicast_ends_where_the_reserved_addresses_begin() {
    let to = |first_byte| {
        let mut packet = Sample::v4(53).bytes();
        packet[30] = first_byte;
        packet
    };
    with_dry_run(|dry_run| {
        let packets = [223, 224, 239, 240, 255].map(to);
        let matched = matches(dry_run, "ip multicast".parse().unwrap(), &packets);
        assert_eq!(matched, [false, true, true, false, false]);
    });
}

/// The rows of the table in docs/reference/filters.md.
#[test]
fn the_documented_differences_are_real() {
    let behind_options = Sample::v6(53).but(|sample| sample.extensions = vec![(0, 8)]);
    let arp = Sample::v4(53).but(|sample| sample.ether_type = Some(0x0806));
    let cases = [
        ("udp port 53", behind_options.clone(), true),
        ("ip6 proto 0", behind_options, false),
        ("udp port 53", Sample::v4(53).but(|sample| sample.fragment = Some((0, true))), false),
        ("udp port 53", Sample::v4(53).bytes()[..40].to_vec(), false),
        ("not port 53", Sample::v4(53).bytes()[..30].to_vec(), true),
        ("vlan or ip", arp, false),
        ("udp[8] = 0", Sample::v4(53).but(|sample| sample.fragment = Some((0, true))), false),
        ("udp[200] = 0 or udp", Sample::v4(53).bytes(), true),
        ("ip[9] + tcp[4] = 17", Sample::v4(53).bytes(), false),
    ];
    with_dry_run(|dry_run| {
        for (expression, packet, ours) in cases {
            let packets = [packet];
            assert_eq!(
                matches(dry_run, expression.parse().unwrap(), &packets),
                [ours],
                "{expression}"
            );
            assert_eq!(libpcap(expression, &packets), [!ours], "{expression}");
        }
    });
}

/// The values of a list: those that packets have, and those that no packet has.
struct Members {
    seen: Vec<String>,
    unseen: Vec<String>,
}

/// Each shape has `LIST` for thousands of members, among them a few that packets have. libpcap is given
/// those few alone.
#[test]
fn long_lists_become_sets_that_agree_with_libpcap() {
    let mac_text = |mac: [u8; 6]| mac.map(|byte| format!("{byte:x}")).join(":");
    let mut hosts = Members { seen: vec![V4[0].to_owned(), V6[1].to_owned()], unseen: Vec::new() };
    let mut nets =
        Members { seen: vec![NETS_V4[0].to_owned(), NETS_V6[0].to_owned()], unseen: Vec::new() };
    let mut ports =
        Members { seen: vec![PORTS[1].to_string(), PORTS[2].to_string()], unseen: Vec::new() };
    let mut ranges =
        Members { seen: vec!["20-60".to_owned(), "50-70".to_owned()], unseen: Vec::new() };
    let mut macs = Members { seen: vec![mac_text(MACS[0])], unseen: Vec::new() };
    for number in 0..scaled(1300).max(600) as u16 {
        let [high, low] = number.to_be_bytes();
        hosts.unseen.extend([format!("100.64.{high}.{low}"), format!("fd77::{number:x}")]);
        nets.unseen
            .extend([format!("100.{}.{low}.0/24", 64 + high), format!("fd77:{number:x}::/32")]);
        ports.unseen.push((20_000 + 2 * number).to_string());
        ranges.unseen.push(format!("{}-{}", 20_000 + 9 * number, 20_005 + 9 * number));
        macs.unseen.push(mac_text([6, 7, 7, 7, high, low]));
    }
    let shapes = [
        ("LIST", "host X", " or ", &hosts),
        ("src LIST", "X", " or ", &hosts),
        ("icmp or LIST or tcp", "(src host X or dst host X)", " or ", &hosts),
        ("udp and LIST", "not dst host X", " and ", &hosts),
        ("vlan and not (LIST)", "net X", " or ", &nets),
        ("LIST", "(udp dst port X or tcp port X)", " or ", &ports),
        ("ip and (LIST)", "portrange X", " or ", &ranges),
        ("LIST", "ether host X", " or ", &macs),
    ];
    with_dry_run(|dry_run| {
        let mut rng = Rng::with_seed(7);
        for (shape, member, join, Members { seen, unseen }) in shapes {
            let write = |values: &[String]| {
                let members: Vec<_> =
                    values.iter().map(|value| member.replace('X', value)).collect();
                shape.replace("LIST", &members.join(join))
            };
            let (before, after) = unseen.split_at(unseen.len() / 2);
            let long = write(&[before, seen, after].concat());
            let packets: Vec<_> = (0..400).map(|_| packet(&mut rng)).collect();
            let ours = matches(dry_run, long.parse().unwrap(), &packets);
            assert_eq!(ours, libpcap(&write(seen), &packets), "{shape} of {member}");
            assert!(ours.contains(&true) && ours.contains(&false), "{shape} of {member}");
        }
    });
}
