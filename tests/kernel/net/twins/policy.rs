//! Generating a host's firewall and IPsec policies. Most rules miss the socket narrowly.

use fastrand::Rng;

use super::world::{one_in, pick};

/// Conditions in the words of `nft` and of `iptables`, where that has any. `OWN` and `PEER` stand for the
/// socket's end and the other, `WAY` for the interface's direction, and `ADDRESS` for one of [`ADDRESSES`].
const CONDITIONS: [(&str, &str); 26] = [
    ("udp OWNport 7777", "-p udp --OWNport 7777"),
    ("udp OWNport 7776", "-p udp --OWNport 7776"),
    ("udp OWNport != 7777", "-p udp ! --OWNport 7777"),
    ("udp OWNport 7778-9000", "-p udp --OWNport 7778:9000"),
    ("udp OWNport { 53, 7000-7776, 7778 }", "-p udp -m multiport --OWNports 53,7000:7776,7778"),
    ("udp OWNport { 53, 7700-7777 }", "-p udp -m multiport --OWNports 53,7700:7777"),
    ("udp OWNport != { 53, 7777 }", "-p udp -m multiport ! --OWNports 53,7777"),
    ("udp OWNport < 7777", "-p udp --OWNport :7776"),
    ("udp OWNport >= 7777", "-p udp --OWNport 7777:"),
    ("udp PEERport 53", "-p udp --PEERport 53"),
    ("tcp OWNport 7777", "-p tcp --OWNport 7777"),
    ("meta l4proto != udp", "! -p udp"),
    ("IP OWNaddr ADDRESS", "-OWN ADDRESS"),
    ("IP OWNaddr != ADDRESS", "! -OWN ADDRESS"),
    ("IP PEERaddr ADDRESS", "-PEER ADDRESS"),
    ("IP OWNaddr . udp OWNport { HOST . 7777, HOST . 53 }", ""),
    ("WAYifname near0", "-WAY near0"),
    ("WAYifname near1", "-WAY near1"),
    ("WAYifname \"eth*\"", "-WAY eth+"),
    ("WAYifname != \"near*\"", "! -WAY near+"),
    ("meta mark 5", "-m mark --mark 5"),
    ("meta mark & 4 == 0", "-m mark --mark 0/4"),
    ("meta length > 700", "-m length --length 701:"),
    ("ct state new", "-m conntrack --ctstate NEW"),
    ("ct state untracked", "-m conntrack --ctstate UNTRACKED"),
    ("fib daddr type != local", "-m addrtype ! --dst-type LOCAL"),
];

/// For IPv4, then IPv6. The first two of each are single hosts.
const ADDRESSES: [[&str; 5]; 2] = [
    ["198.18.0.1", "192.0.2.53", "198.18.0.8/29", "10.0.0.0/14", "172.16.0.0/12"],
    ["2001:2::1", "2001:db8:53::53", "2001:2::8/125", "2001:db8::/46", "fc00::/7"],
];

const FILTERING: [(&str, &str); 8] = [
    ("drop", "-j DROP"),
    ("drop", "-j DROP"),
    ("accept", "-j ACCEPT"),
    ("return", "-j RETURN"),
    ("jump CALLED", "-j CALLED"),
    ("goto CALLED", "-g CALLED"),
    ("IP dscp set 4", "-j DSCP --set-dscp 4"),
    ("udp OWNport vmap { 53 : drop, 7777 : jump CALLED }", "-j CALLED"),
];
const UNTRACKING: [(&str, &str); 1] = [("notrack", "-j NOTRACK")];
const REDIRECTING: [(&str, &str); 4] = [
    ("udp dport 53 redirect to :7777", "-p udp --dport 53 -j REDIRECT --to-ports 7777"),
    ("udp dport 53 redirect to :7778", "-p udp --dport 53 -j REDIRECT --to-ports 7778"),
    ("meta l4proto udp redirect to :9", "-p udp -j REDIRECT --to-ports 9"),
    ("dnat IP to HOST", "-j DNAT --to HOST"),
];
/// To one port, since the kernel would settle a clash with a random one.
const MASQUERADING: [(&str, &str); 1] =
    [("meta l4proto udp masquerade to :9", "-p udp -j MASQUERADE --to-ports 9")];

/// The table of iptables, the hook, what `nft` says of the chain's type, and what its rules do.
type Chain = (&'static str, &'static str, &'static str, &'static [(&'static str, &'static str)]);
const CHAINS: [Chain; 8] = [
    ("raw", "prerouting", "filter hook prerouting priority raw", &UNTRACKING),
    ("raw", "output", "filter hook output priority raw", &UNTRACKING),
    ("mangle", "prerouting", "filter hook prerouting priority mangle", &FILTERING),
    ("filter", "input", "filter hook input priority 0", &FILTERING),
    ("filter", "output", "filter hook output priority 0", &FILTERING),
    ("mangle", "postrouting", "filter hook postrouting priority mangle", &FILTERING),
    ("nat", "prerouting", "nat hook prerouting priority -100", &REDIRECTING),
    ("nat", "postrouting", "nat hook postrouting priority 100", &MASQUERADING),
];

/// Shell commands. Some contradict themselves, and are refused.
pub fn generate(rng: &mut Rng) -> Vec<String> {
    let mut commands = Vec::new();
    for _ in 0..rng.u8(1..4) {
        match rng.u8(..5) {
            0 => commands.push(xfrm_policy(rng)),
            1 => commands.extend(chain(rng, Some("legacy"))),
            2 => commands.extend(chain(rng, Some("nft"))),
            _ => commands.extend(chain(rng, None)),
        }
    }
    commands
}

/// A base chain and one that it may call, made with this back end of iptables or else with `nft`.
fn chain(rng: &mut Rng, back_end: Option<&str>) -> Vec<String> {
    let (table, hook, chain_type, actions) = pick(rng, &CHAINS);
    let is_ipv6 = rng.bool();
    let called = format!("after_{hook}");
    let tool = back_end
        .map(|name| format!("{}tables-{name} -w -t {table}", if is_ipv6 { "ip6" } else { "ip" }));
    let mut commands = match &tool {
        Some(tool) => vec![format!("{tool} -N {called}")],
        None => vec![format!(
            "nft 'table inet x{table} {{ chain {called} {{}}; chain {hook} {{ type {chain_type}; }}; }}'"
        )],
    };
    for _ in 0..rng.u8(1..4) {
        let mut parts: Vec<_> = (0..rng.u8(1..3)).map(|_| pick(rng, &CONDITIONS)).collect();
        parts.push(pick(rng, actions));
        let is_in_called = actions == FILTERING && one_in(rng, 3);
        let words =
            parts.iter().map(|&(nft, iptables)| if tool.is_some() { iptables } else { nft });
        let is_incoming = matches!(hook, "prerouting" | "input");
        let rule = fill(rng, &words.collect::<Vec<_>>().join(" "), is_ipv6, is_incoming)
            .replace("CALLED", &called);
        commands.push(match (&tool, is_in_called) {
            (Some(tool), true) => format!("{tool} -A {called} {rule}"),
            (Some(tool), false) => format!("{tool} -A {} {rule}", hook.to_uppercase()),
            (None, true) => format!("nft 'add rule inet x{table} {called} {rule}'"),
            (None, false) => format!("nft 'add rule inet x{table} {hook} {rule}'"),
        });
    }
    commands
}

fn fill(rng: &mut Rng, template: &str, is_ipv6: bool, is_incoming: bool) -> String {
    let addresses = &ADDRESSES[usize::from(is_ipv6)];
    let [own, peer, way] = if is_incoming { ["d", "s", "i"] } else { ["s", "d", "o"] };
    let text = template.replace("OWN", own).replace("PEER", peer).replace("WAY", way);
    let text = text.replace("IP ", if is_ipv6 { "ip6 " } else { "ip " });
    text.replace("ADDRESS", pick(rng, addresses)).replace("HOST", pick(rng, &addresses[..2]))
}

fn xfrm_policy(rng: &mut Rng) -> String {
    let selectors = [
        "OWN ADDRESS PEER ANY",
        "OWN ANY PEER ADDRESS",
        "OWN ANY PEER ANY proto udp oport 7777",
        "OWN ANY PEER ANY proto udp oport 7776",
        "OWN ANY PEER ANY proto udp pport 53",
        "OWN ANY PEER ANY proto tcp",
    ];
    let is_ipv6 = rng.bool();
    let [direction, own, peer] = pick(rng, &[["in", "dst", "src"], ["out", "src", "dst"]]);
    let mut commands = Vec::new();
    for priority in 0..rng.u8(1..3) {
        let selector = pick(rng, &selectors).replace("OWN", own).replace("PEER", peer);
        let selector = selector.replace("oport", &format!("{}port", &own[..1]));
        let selector = selector.replace("pport", &format!("{}port", &peer[..1]));
        let selector = selector.replace("ANY", if is_ipv6 { "::/0" } else { "0.0.0.0/0" });
        let selector = selector.replace("ADDRESS", pick(rng, &ADDRESSES[usize::from(is_ipv6)]));
        let action =
            pick(rng, &["action allow", "action block", "tmpl proto esp", "mark 5 action block"]);
        commands.push(format!(
            "ip xfrm policy add {selector} dir {direction} priority {priority} {action}"
        ));
    }
    commands.join("; ")
}
