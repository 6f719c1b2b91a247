//! Which rules take the fast path away, and which leave it.

use xskit::net::obstacles;

use super::{assert_fast, await_fast, await_obstacle, bind, configure, nft_chain, with_programs};
use crate::net::routes::branch;
use crate::rig::{PORT, Rig};

/// Applies each script in turn. Its words must then be in the reason of an obstacle, or with no words there
/// must be none. `undo` comes after each.
#[track_caller]
fn assert_verdicts(rig: &Rig, undo: &str, cases: &[(String, &str)]) {
    for (script, words) in cases {
        configure(rig, script);
        let found = obstacles("near0", ([0; 8], PORT).into()).unwrap();
        let is_as_expected = match *words {
            "" => found.is_empty(),
            _ => found.iter().any(|obstacle| obstacle.reason.contains(words)),
        };
        assert!(is_as_expected, "{script}\nshould give `{words}`, and gave {found:#?}");
        configure(rig, undo);
    }
}

fn input(rules: &str) -> String {
    nft_chain("inet", "input", rules)
}

fn nat(hook: &str, rules: &str) -> String {
    format!(
        "nft 'table inet n {{ chain {hook} {{ type nat hook {hook} priority 0; {rules}; }}; }}'"
    )
}

fn untracked(condition: &str) -> String {
    let incoming = nft_chain(
        "inet",
        "prerouting priority raw",
        &format!("{condition} udp dport 7777 notrack"),
    );
    format!("{incoming}; {}", nft_chain("inet", "output priority raw", "udp sport 7777 notrack"))
}

const STATEFUL: &str = "policy drop; udp dport 7777 accept; ct state established,related accept";
const DROPS: &str = "may drop incoming datagrams";
const DROPS_ERRORS: &str = "may drop the ICMP errors";
const MASQUERADES: &str = "may give its port to other flows";
const REDIRECTS: &str = "may redirect other datagrams";

#[test]
fn nftables_rules_that_cannot_match_keep_the_fast_path() {
    with_programs(&["nft"], |rig| {
        let errors = "meta l4proto { icmp, ipv6-icmp } accept";
        let scripts = [
            input("counter"),
            input("tcp dport 22 ip saddr 192.0.2.7 drop"),
            input("iifname eth9 drop; iifname \"veth*\" drop; iif lo drop"),
            input("udp dport { 53, 100-7776, 7778-9000 } drop; udp dport > 7777 drop"),
            input("udp dport != 7777 log; icmp type echo-request limit rate 1/second drop"),
            input("ip daddr != 198.18.0.0/23 drop; ip6 daddr fc00::/7 drop"),
            input("ip daddr . udp dport { 198.18.0.1 . 53, 198.18.0.2 . 7777 } drop"),
            input("meta mark { 1-9, 20 } drop; meta pkttype broadcast drop; ip frag-off & 0x1fff != 0 udp sport 0 drop"),
            input(&format!("{errors}; ct state vmap {{ invalid : drop, related : accept }}; {STATEFUL}")),
            format!("{}; {}", untracked(""), input(STATEFUL)),
            format!("{}; {}", untracked(""), nat("postrouting", "masquerade")),
            nft_chain("inet", "forward", "policy drop"),
            nft_chain("arp", "input", "limit rate 1/second drop"),
            nft_chain("bridge", "input", "policy drop"),
            nft_chain("netdev", "ingress device lo priority 0", "policy drop"),
            nft_chain("netdev", "ingress device near0 priority 0", "tcp flags syn drop"),
            format!("{}; nft 'add table inet t {{ flags dormant; }}'", input("policy drop")),
            nat("prerouting", "udp dport 53 redirect to :5353; udp dport 54 dnat ip to 10.9.0.1:7777"),
            nat("prerouting", "udp dport 53 redirect; iifname eth9 udp dport 53 redirect to :7777"),
            nat("output", "fib daddr type local udp dport 53 redirect to :5353"),
            "nft 'table inet t { chain open { udp dport 7777 accept; meta l4proto { 1, 58 } accept; }
                 chain input { type filter hook input priority 0; policy drop; jump open; }; }'"
                .to_owned(),
        ];
        assert_verdicts(rig, "nft flush ruleset", &scripts.map(|script| (script, "")));
    });
}

#[test]
fn nftables_rules_that_may_match_are_named() {
    with_programs(&["nft"], |rig| {
        let timed = "nft 'table inet t { set s { type inet_service; flags timeout; elements = { 53 timeout 1h } }; }'";
        let learnt = "nft 'table inet t { set s { type ipv4_addr; flags dynamic; }; }'";
        let cases = [
            (
                input("policy drop"),
                "the policy of nftables' chain `inet t input` may drop incoming",
            ),
            (
                input("accept; drop; policy drop") + "; " + &nft_chain("ip6", "prerouting", "drop"),
                "`ip6 t prerouting`",
            ),
            (
                input("udp dport { 53, 7000-7777 } reject"),
                "rule 1 (handle 3) in nftables' chain `inet t input`",
            ),
            (input("udp sport 53 drop"), DROPS),
            (input("udp dport 7777 limit rate over 10/second drop"), DROPS),
            (input("ip saddr 10.0.0.0/8 accept; udp dport 7777 drop"), DROPS),
            (input("ip daddr . udp dport { 198.18.0.1 . 7777 } drop"), DROPS),
            (input("ip daddr . udp dport { 198.18.0.0/24 . 7000-8000 } drop"), DROPS),
            (input("udp dport vmap { 53 : accept, 7777 : drop }"), DROPS),
            (input("udp dport vmap { 53 : accept, * : drop }"), "may act on incoming datagrams"),
            (input("udp dport 7777 return; accept; policy drop"), DROPS),
            (format!("{timed}; {}", input("udp dport @s drop")), DROPS),
            (
                format!(
                    "{learnt}; {}",
                    input("tcp dport 23 add @s { ip saddr }; ip saddr @s drop")
                ),
                DROPS,
            ),
            (input("udp dport 7777 @th,160,8 >= 0 accept; udp dport 7777 drop"), DROPS),
            (
                format!("{}; {}", untracked("").replace("raw", "-200"), input(STATEFUL)),
                DROPS_ERRORS,
            ),
            (nat("prerouting", "iifname eth9 udp dport 53 dnat ip to 198.18.0.1:7777"), REDIRECTS),
            (
                nat("postrouting", "ip saddr 10.0.0.2 udp sport 7777 snat to 198.18.0.1"),
                MASQUERADES,
            ),
            (input("udp dport 7777 log"), "may record incoming datagrams"),
            (input(STATEFUL), DROPS_ERRORS),
            (input("ct state invalid drop"), DROPS_ERRORS),
            (input("icmpv6 type packet-too-big drop"), DROPS_ERRORS),
            (format!("{}; {}", untracked("ip saddr 10.0.0.1"), input(STATEFUL)), DROPS_ERRORS),
            (format!("{}; {}", untracked("").replace("raw", "0"), input(STATEFUL)), DROPS_ERRORS),
            (nft_chain("inet", "output", "meta skuid 9 drop"), "may drop outgoing datagrams"),
            (nft_chain("inet", "postrouting", "ip dscp set 5"), "may change outgoing datagrams"),
            (nft_chain("inet", "prerouting", "meta mark set 1"), "may change incoming datagrams"),
            (nft_chain("inet", "ingress device near0 priority 0", "udp dport 7777 drop"), DROPS),
            (
                nft_chain(
                    "netdev",
                    "ingress devices = { lo, near0 } priority 0",
                    "udp dport 7777 drop",
                ),
                DROPS,
            ),
            (
                nft_chain("netdev", "egress device near0 priority 0", "udp sport 7777 drop"),
                "outgoing",
            ),
            (nat("postrouting", "ip saddr 10.0.0.0/8 masquerade fully-random"), MASQUERADES),
            (
                nat("postrouting", "ip saddr 10.0.0.0/8 udp dport 53 snat to 198.18.0.1:7000-8000"),
                MASQUERADES,
            ),
            (nat("postrouting", "oifname near0 masquerade"), "may change outgoing datagrams"),
            (nat("prerouting", "udp dport 53 dnat ip to 198.18.0.1:7770-7780"), REDIRECTS),
            (nat("prerouting", "ip daddr 192.0.2.9 dnat ip to 198.18.0.1"), REDIRECTS),
            (nat("prerouting", "udp dport 53 redirect to :udp sport map { 1 : 7777 }"), REDIRECTS),
        ];
        assert_verdicts(rig, "nft flush ruleset", &cases);
    });
}

/// With a container that publishes a TCP and a UDP port. `up2` stands for `docker0`.
const DOCKER: &str = "*raw
-A PREROUTING -d 10.2.0.2/32 ! -i up2 -j DROP
COMMIT
*filter
:FORWARD DROP
:DOCKER -
:DOCKER-USER -
-A FORWARD -j DOCKER-USER
-A FORWARD -o up2 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A FORWARD -o up2 -j DOCKER
-A FORWARD -i up2 ! -o up2 -j ACCEPT
-A DOCKER -d 10.2.0.2/32 ! -i up2 -o up2 -p udp -m udp --dport 53 -j ACCEPT
-A DOCKER-USER -j RETURN
COMMIT
*nat
:DOCKER -
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j DOCKER
-A POSTROUTING -s 10.2.0.0/24 ! -o up2 -j MASQUERADE
-A POSTROUTING -s 10.2.0.2/32 -d 10.2.0.2/32 -p udp -m udp --dport 53 -j MASQUERADE
-A DOCKER -i up2 -j RETURN
-A DOCKER ! -i up2 -p tcp -m tcp --dport 7777 -j DNAT --to-destination 10.2.0.2:80
-A DOCKER ! -i up2 -p udp -m udp --dport 5353 -j DNAT --to-destination 10.2.0.2:7777
COMMIT";

/// `back_end` is `nft` or `legacy`.
fn iptables_is_understood(back_end: &str) {
    let ipv4 = format!("iptables-{back_end}");
    let ipv6 = format!("ip6tables-{back_end}");
    with_programs(&[&ipv4, &ipv6], |rig| {
        // Each line is a command's arguments, with `6` before those for IPv6.
        let script = |lines: &str| {
            let command = |line: &str| match line.strip_prefix("6 ") {
                Some(arguments) => format!("{ipv6} -w {arguments}\n"),
                None => format!("{ipv4} -w {line}\n"),
            };
            lines.split("; ").map(command).collect::<String>()
        };
        let stateful = "-P INPUT DROP; -A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT; \
                        -A INPUT -p udp --dport 7777 -j ACCEPT";
        let notrack = "-t raw -A PREROUTING -p udp --dport 7777 -j NOTRACK; \
                       -t raw -A OUTPUT -p udp --sport 7777 -j CT --notrack";
        let cases = [
            ("-A INPUT -p tcp --dport 22 -m recent --set -j DROP; -A INPUT -p udp", ""),
            ("-A INPUT -i veth+ -j DROP; -A OUTPUT ! -o near0 -j DROP; -P FORWARD DROP", ""),
            (
                "-A INPUT -p udp -m multiport --dports 53,100:7776,9000 -m comment --comment x -j DROP",
                "",
            ),
            (
                "-A INPUT -p udp ! --dport 7000:8000 -j DROP; -A INPUT -m mark --mark 8/8 -j DROP",
                "",
            ),
            (
                "-A INPUT -p icmp --icmp-type 8 -j DROP; 6 -A INPUT -p icmpv6 --icmpv6-type 128 -j DROP",
                "",
            ),
            (
                "6 -A INPUT -d fc00::/7 -j DROP; 6 -A INPUT -p tcp -j DROP; -A INPUT -p udp -f -j DROP",
                "",
            ),
            ("-N A; -A A -p udp -j RETURN; -A A -p tcp -j DROP; -A INPUT -j A", ""),
            ("-N A; -A INPUT -g A; -A INPUT -j DROP", ""),
            (&format!("{stateful}; {notrack}"), ""),
            (&format!("{stateful}; -A INPUT -p icmp -j ACCEPT"), ""),
            ("-t nat -A PREROUTING -p udp --dport 53 -j REDIRECT --to-ports 7778", ""),
            ("6 -t nat -A PREROUTING -p udp --dport 53 -j DNAT --to [2001:db8::1]:7777", ""),
            ("-A INPUT -s 192.0.2.7 -j DROP", "INPUT"),
            ("6 -A OUTPUT -d 2001:db8::/32 -j REJECT", "may drop outgoing datagrams"),
            ("-P INPUT DROP; -A INPUT -j RETURN; -A INPUT -j ACCEPT", "the policy of"),
            ("-N A; -A INPUT -j A; -A INPUT -j DROP", DROPS),
            (
                "6 -N A; 6 -A A -p udp -m multiport --dports 53,7000:7777 -j DROP; 6 -A INPUT -g A",
                DROPS,
            ),
            ("-A INPUT -p udp -m hashlimit --hashlimit-above 9 --hashlimit-name a -j DROP", DROPS),
            ("-A INPUT -p udp -m recent --set", "may record incoming datagrams"),
            ("-t nat -A POSTROUTING -s 10.0.0.0/8 -j MASQUERADE --random-fully", MASQUERADES),
            (
                "-t nat -A POSTROUTING -s 10.0.0.0/8 -p udp -j SNAT --to 198.18.0.1:7777",
                MASQUERADES,
            ),
            ("-t nat -A POSTROUTING -s 10.0.0.0/8 -p udp -j SNAT --to 198.18.0.5:7777", ""),
            ("-t nat -A POSTROUTING -s 10.0.0.0/8 -p udp --dport 53 -j MASQUERADE", ""),
            (
                "-t nat -A POSTROUTING -s 10.0.0.0/8 -p udp -m conntrack --ctstate DNAT -j SNAT --to 198.18.0.1:7777",
                MASQUERADES,
            ),
            (stateful, DROPS_ERRORS),
            ("-A INPUT -m state --state INVALID -j DROP", DROPS_ERRORS),
            ("-A INPUT -p icmp --icmp-type 3/4 -j DROP", DROPS_ERRORS),
            ("-t mangle -A POSTROUTING -j TTL --ttl-set 9", "may act on outgoing datagrams"),
            ("-t nat -A PREROUTING -p udp --dport 53 -j REDIRECT --to-ports 7777", REDIRECTS),
            ("6 -t nat -A PREROUTING -p udp --dport 53 -j REDIRECT --to-ports 7777", REDIRECTS),
            ("-t nat -A PREROUTING -p udp --dport 53 -j DNAT --to 198.18.0.1:7777", REDIRECTS),
            ("6 -t nat -A PREROUTING -p udp --dport 53 -j DNAT --to [2001:2::1]:7777", REDIRECTS),
        ];
        let empty = r"printf '*%s\nCOMMIT\n' raw mangle nat filter";
        let undo = format!(
            "{empty} | {ipv4}-restore -w; {empty} | {ipv6}-restore -w; {ipv4} -w -P INPUT ACCEPT"
        );
        assert_verdicts(rig, &undo, &cases.map(|(lines, words)| (script(lines), words)));

        let _containers = branch(&rig.near, 2);
        configure(rig, &format!("echo '{DOCKER}' | {ipv4}-restore -w"));
        let socket = bind(rig);
        assert_fast(rig, &socket);
        configure(rig, &script("-A INPUT -s 198.18.0.2 -p udp -j DROP"));
        await_obstacle(&socket, DROPS);
        assert!(!super::arrives(rig, &socket, &rig.client()));
        // The table keeps its size and its number of rules.
        configure(rig, &script("-R INPUT 1 -s 198.18.0.2 -p tcp -j DROP"));
        await_fast(rig, &socket);
    });
}

#[test]
fn iptables_on_nftables_is_understood() {
    iptables_is_understood("nft");
}

#[test]
fn legacy_iptables_is_understood() {
    iptables_is_understood("legacy");
}

#[test]
fn too_many_rules_or_addresses_are_not_walked() {
    with_programs(&["iptables-legacy", "iptables-nft"], |rig| {
        let rules = |back_end, count| {
            let bans = format!("seq {count} | sed 's/.*/-A INPUT -p tcp --dport & -j DROP/'");
            let ban = "-A INPUT -d 10.9.9.9 -j DROP";
            format!(
                "(echo '*filter'; {bans}; echo '{ban}'; echo COMMIT) | iptables-{back_end}-restore -w"
            )
        };
        let addresses = "seq 200 | sed 's/.*/address add 10.0.0.& dev lo/' | ip -batch -";
        let cases = [
            (
                rules("nft", 20_001),
                "the rules of nftables cannot be read (it has over 20000 rules)",
            ),
            (rules("legacy", 20_001), "legacy iptables cannot be read (it has over 20000 rules)"),
            (rules("legacy", 1000), ""),
            (format!("{}; {addresses}", rules("legacy", 1000)), "too many rules to check"),
        ];
        assert_verdicts(rig, "iptables-nft -F; iptables-legacy -w -F", &cases);
    });
}

#[test]
fn ipsec_policies_count_if_they_may_select_its_datagrams() {
    with_programs(&[], |rig| {
        let add = |selector: &str| format!("ip xfrm policy add {selector} tmpl proto esp");
        let all = "src 0.0.0.0/0 dst 0.0.0.0/0";
        let exempt = |priority| {
            format!("ip xfrm policy add {all} proto udp sport 7777 dir out priority {priority}")
        };
        let cases = [
            (add("src 10.0.0.0/8 dst 0.0.0.0/0 dir out"), ""),
            (add("src ::/0 dst 2001:2::2 dir in"), ""),
            (add(&format!("{all} proto tcp dir out")), ""),
            (add(&format!("{all} proto udp dport 1701 dir in")), ""),
            (add(&format!("{all} dir fwd")), ""),
            (add(&format!("{all} dir out mark 9")), ""),
            (add(&format!("{all} dir out if_id 9")), ""),
            (add(&format!("{all} dev lo dir out")), ""),
            (format!("{}; {}", exempt(1), add(&format!("{all} dir out priority 2"))), ""),
            (
                format!("{}; {}", exempt(3), add(&format!("{all} dir out priority 2"))),
                "may protect outgoing",
            ),
            (add("src 198.18.0.0/24 dst 10.0.0.0/8 dir out"), "`src 198.18.0.0/24 dst 10.0.0.0/8`"),
            (
                add("src 2001:db8::/32 dst 2001:2::1 proto udp dport 7777 dir in"),
                "may protect incoming",
            ),
            (format!("ip xfrm policy add {all} dir in action block"), DROPS),
            ("ip xfrm policy setdefault out block".to_owned(), "IPsec's default policy"),
        ];
        assert_verdicts(rig, "ip xfrm policy flush", &cases);
    });
}

#[test]
fn filters_and_qdiscs_that_shape_count() {
    with_programs(&["tc"], |rig| {
        let filter = |rest| {
            format!(
                "tc qdisc add dev near0 clsact; tc filter add dev near0 {rest} u32 match u32 0 0"
            )
        };
        let on_ingress = "tc qdisc add dev near0 ingress; tc filter add dev near0 parent ffff: u32 match u32 0 0";
        let cases = [
            ("tc qdisc add dev near0 root pfifo; tc qdisc add dev near0 clsact".to_owned(), ""),
            ("tc qdisc replace dev lo root tbf rate 1mbit burst 9999 limit 9999".to_owned(), ""),
            (filter("ingress protocol arp"), ""),
            (
                filter("ingress prio 7 protocol ip"),
                "`u32` with priority 7 on near0 may act on incoming",
            ),
            (filter("egress protocol all"), "may act on outgoing"),
            (on_ingress.to_owned(), "may act on incoming"),
            ("tc qdisc add dev near0 root pfifo limit 0".to_owned(), "the qdisc `pfifo`"),
            (
                "tc qdisc add dev near0 root tbf rate 1mbit burst 9999 limit 9999".to_owned(),
                "`tbf`",
            ),
        ];
        let undo =
            "for place in root clsact ingress; do tc qdisc del dev near0 $place || true; done";
        assert_verdicts(rig, undo, &cases);
    });
}

#[test]
fn on_a_bridge_its_own_rules_and_those_of_its_ports_count() {
    with_programs(&["nft", "tc"], |rig| {
        configure(
            rig,
            "ip link add br0 type bridge; ip link set near0 master br0; ip link set br0 up",
        );
        configure(rig, "ip address add 198.19.0.1/24 dev br0");
        let cases = [
            (nft_chain("bridge", "output", "udp sport 7777 drop"), "`bridge t output`"),
            (nft_chain("bridge", "postrouting", "oifname near0 drop"), "`bridge t postrouting`"),
            (
                nft_chain("netdev", "egress device near0 priority 0", "udp dport 53 drop"),
                "`netdev t egress`",
            ),
            (
                "tc qdisc add dev near0 root tbf rate 1mbit burst 9999 limit 9999".to_owned(),
                "`tbf` on near0",
            ),
        ];
        assert_verdicts(rig, "nft flush ruleset", &cases);
    });
}
