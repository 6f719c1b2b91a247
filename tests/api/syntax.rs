//! Reading filter expressions. What they mean is tested on the kernel, beside libpcap.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use xskit::filter::Prefix;
use xskit::{ErrorKind, Match};

fn parse(expression: &str) -> xskit::Result<Match> {
    expression.parse()
}

#[test]
fn letter_case_and_spacing_do_not_matter() {
    let plain = parse("udp dst port 0x35 and not (net 2001:db8::/32 or vlan 5)").unwrap();
    for other in [
        "UDP Dst PORT 0X35 AND NOT (NET 2001:DB8::/32 OR VLAN 5)",
        "\tudp\n dst  port 53&&!(net 2001:db8:: / 32||vlan 5) ",
    ] {
        assert_eq!(parse(other).unwrap(), plain);
    }
    assert_ne!(parse("udp src port 53 and not (net 2001:db8::/32 or vlan 5)").unwrap(), plain);
}

#[test]
fn an_error_points_at_the_word() {
    for (expression, expected) in [
        ("", "the end at column 1"),
        ("udp and", "the end at column 8"),
        ("udp port", "the end at column 9"),
        ("udp port nonesuch", "`nonesuch` at column 10 is not a port in /etc/services"),
        ("ip proto nonesuch", "`nonesuch` at column 10 is not an IP protocol in /etc/protocols"),
        ("port 65536", "`65536` at column 6"),
        ("portrange 1-x", "`1-x` at column 11"),
        ("host example.com", "`example.com` at column 6"),
        ("host 10.0.0.0/8", "`/` at column 14"),
        ("net 10.0.0.1/8", "`10.0.0.1` at column 5"),
        ("net 10.0.0.0/33", "`33` at column 14"),
        ("ip6 host 10.0.0.1", "`10.0.0.1` at column 10"),
        ("tcp host 10.0.0.1", "`tcp` at column 1"),
        ("tcp[13] & 2", "the end at column 12 is where a comparison must be"),
        ("(tcp[13] & 2) and ip", "`)` at column 13 is where a comparison must be"),
        ("tcp[13 = 2", "`=` at column 8"),
        ("tcp[0:3] = 2", "`3` at column 7 is not a size"),
        ("tcp[13] = tcp-nonesuch", "`tcp-nonesuch` at column 11 is not a number"),
        ("ip[12:4] = 10.0.0.1", "`10.0.0.1` at column 12 is not a number"),
        ("dns[2] = 0", "`dns` at column 1 has no bytes"),
        ("len / (2 - 2) = 1", "`/` at column 5 divides by 0"),
        ("len << 32 = 1", "`<<` at column 5 shifts"),
        ("len = 4294967296", "`4294967296` at column 7"),
        (
            "len = len + (len + (len + len))",
            "`len` at column 1 starts a comparison that keeps over 4",
        ),
        ("greater", "the end at column 8"),
        (
            "port 53 or inbound",
            "`inbound` at column 12 is a word of tcpdump that xskit does not take",
        ),
        ("http", "`http` at column 1 does not start a condition"),
        ("mpls and arp", "`arp` at column 10 cannot come after `mpls`"),
        ("pppoes or vlan", "`vlan` at column 11 cannot come after `pppoes`"),
        ("ip6 protochain 43", "`43` at column 16 is an extension header"),
        ("iso proto 0x81", "`iso` at column 1 has protocols"),
        ("mpls 1048576", "`1048576` at column 6"),
        ("udp or 53", "`53` at column 8"),
        ("udp tcp", "`tcp` at column 5"),
        ("é or (udp", "`é` at column 1"),
        ("ip or (udp", "`(` at column 7"),
        ("udp)", "`)` at column 4"),
        ("vlan 4096", "`4096` at column 6"),
        ("vlan 1 or vlan 2 or vlan 3", "`vlan` at column 21"),
        ("ether host 1:2:3", "`1:2:3` at column 12"),
        ("ether host 192.168.100.100", "`192.168.100.100` at column 12"),
        ("ether proto 1000", "`1000` at column 13"),
        ("ip6 broadcast", "`broadcast` at column 5"),
    ] {
        let error = parse(expression).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.reason().starts_with(expected), "{expression}: {error}");
        assert!(!error.remedy().is_empty());
    }
}

#[test]
fn a_huge_expression_is_refused_without_overflowing_the_stack() {
    for (repeated, end, words) in [
        ("(", "udp", "deep"),
        ("not ", "udp", "deep"),
        ("port (", "1", "deep"),
        ("ip[", "0", "deep"),
        ("-", "1 = 1", "deep"),
        ("len ^ ", "1 = 1", "deep"),
        ("(port 1 and udp) or ", "udp", "1024 tests"),
        ("len + ", "1 = 1", "1024 tests"),
    ] {
        let error = parse(&(repeated.repeat(6000) + end)).unwrap_err();
        assert!(error.reason().contains(words), "{error}");
    }
}

#[test]
fn an_expression_may_have_16_mib_and_no_more() {
    let longest = "udp #".to_owned() + &"x".repeat((16 << 20) - 5);
    assert_eq!(parse(&longest).unwrap(), parse("udp").unwrap());
    let error = parse(&(longest + " ")).unwrap_err();
    assert_eq!(error.reason(), "it has 16777217 bytes, and the limit is 16777216");
}

#[test]
fn comments_end_with_their_line_and_errors_name_it() {
    let plain = parse("udp and (len + 1) > 60").unwrap();
    for line_end in ["\n", "\r\n", "\r"] {
        let lines = ["# ours (mostly", "udp and# or tcp", "(len # )", "+ 1) > 60 # the end"];
        assert_eq!(parse(&lines.join(line_end)).unwrap(), plain);
    }
    let error = parse("# hosts\r\nhost 10.0.0.1 or # é\r\n  host 10.0.0.256\r\n").unwrap_err();
    assert_eq!(error.reason(), "`10.0.0.256` at line 3, column 8 is not an IP address");
}

#[test]
fn each_way_to_write_a_thing_gives_the_same() {
    for (plain, other) in [
        ("udp port 53", "udp port DOMAIN"),
        ("tcp port 22 or 80", "port ssh or \\www"),
        ("tcp portrange 21-23", "portrange ftp-telnet"),
        ("ip proto 47", "ip protochain gre"),
        ("ether src 2:0:5e:0:53:1", "ether src 0200.5e00.5301"),
        ("ether src 2:0:5e:0:53:1", "ether src 02-00-5E-00-53-01"),
        ("tcp[13] & 18 = 2", "tcp[tcpflags]&(tcp-syn|tcp-ack)==tcp-syn"),
        ("len - 14 > ip[2:2] - 20", "length-14>ip[2:2]-20"),
    ] {
        assert_eq!(parse(other).unwrap(), parse(plain).unwrap(), "{other}");
    }
}

#[test]
fn a_prefix_drops_its_host_bits_and_refuses_nonsense() {
    for (text, read) in
        [("10.1.2.3/8", "10.0.0.0/8"), ("::1", "::1/128"), ("1.2.3.4/0", "0.0.0.0/0")]
    {
        assert_eq!(text.parse::<Prefix>().unwrap().to_string(), read);
    }
    for text in ["10.0.0.0/33", "::/129", "10/8", "1.2.3.4/", ""] {
        assert_eq!(text.parse::<Prefix>().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

fn word() -> impl Strategy<Value = String> {
    prop_oneof![
        4 => "and|or|not|&&|!|\\(|\\)|src|dst|host|net|mask|port|portrange|proto|vlan|/",
        2 => "ether|ip|ip6|arp|tcp|udp|icmp|all|multicast|broadcast|\\\\udp",
        3 => "len|less|mpls|pppoes|stp|esp|domain|tcp-syn|(ip|udp|ether)\\[|\\]|[-+*%^&|:<=>]|<<|!=",
        3 => "[0-9]{1,6}|0x[0-9a-f]{0,5}|[0-9]{1,3}([.:-][0-9]{0,3}){1,6}|[0-9a-f]{0,4}::",
        1 => "\\PC{0,4}",
    ]
}

proptest! {
    #![proptest_config(Config { cases: 10_000, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_words_parse_or_are_pointed_at(words in prop::collection::vec(word(), 0..7), gap in " ?") {
        let expression = words.join(&gap);
        match parse(&expression) {
            Ok(matching) => {
                let shouted = format!(" ( {}\n) ", expression.to_ascii_uppercase());
                prop_assert_eq!(parse(&shouted).unwrap(), matching);
            }
            Err(error) => {
                let (what, rest) = error.reason().split_once(" at column ").unwrap();
                let column: usize = rest.split(' ').next().unwrap().parse().unwrap();
                let there: String = expression.chars().skip(column - 1).collect();
                match what {
                    "the end" => prop_assert_eq!(there, ""),
                    quoted => prop_assert!(there.starts_with(&quoted[1..quoted.len() - 1])),
                }
            }
        }
    }
}
