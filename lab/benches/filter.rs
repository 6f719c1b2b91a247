//! What shedding packets costs in native XDP, in generic XDP and in nftables, over a private veth
//! pair. Needs root and `nft`.
//!
//! On veth the sender's core also does the receiver's work, so each rate is that of one core doing
//! both. Usage: `cargo bench -p xskit-lab --bench filter [-- ROUNDS]`

use std::io::Write;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use xskit::filter::Prefix;
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{Generator, Link, VethPair};
use xskit::{Action, Filter, Match, Program, Want};
use xskit_lab::median_by;

const TURN: Duration = Duration::from_millis(400);
const PORT: u16 = 7777;

struct Case {
    name: String,
    filter: Filter,
    /// The family and the name of the nftables hook.
    hook: &'static str,
    /// The same as `filter`, for nftables. The last rule counts.
    rules: String,
    over_ipv6: bool,
}

/// Where a host's firewall usually is, and where iptables has its `INPUT` chain.
const INPUT: &str = "inet input";
/// The only hook that can send a packet back as it is.
const INGRESS: &str = "netdev ingress device near0";

impl Case {
    fn new(name: &str, filter: Filter, hook: &'static str, rules: &str) -> Self {
        let over_ipv6 = name.contains("IPv6");
        Self { name: name.to_owned(), filter, hook, rules: rules.to_owned(), over_ipv6 }
    }
}

fn dropping(matching: Match) -> Filter {
    Filter::none().rule(matching, Action::Drop)
}

fn to_port(port: u16) -> Match {
    Match::udp().and(Match::destination_ports([port]))
}

fn last_of_rules(count: u16) -> Case {
    let mut filter = Filter::none();
    let mut rules = String::new();
    for port in (1..count).chain([PORT]) {
        filter = filter.rule(to_port(port), Action::Drop);
        rules += &format!("udp dport {port} counter drop\n");
    }
    let name = if count == 1 { "1 rule".to_owned() } else { format!("last of {count} rules") };
    Case::new(&name, filter, INPUT, &rules)
}

/// They are spread over all addresses, and the first holds the sender's.
fn many_prefixes() -> Case {
    let mut prefixes = Vec::new();
    for number in 0..100_000_u32 {
        let start = 0xc612_0000_u32.wrapping_add(number.wrapping_mul(0x9e37_7900));
        prefixes.push(Prefix::new(Ipv4Addr::from(start).into(), 24).unwrap());
    }
    let listed: Vec<_> = prefixes.iter().map(Prefix::to_string).collect();
    let rule = format!("ip saddr {{ {} }} counter drop", listed.join(","));
    Case::new("100,000 prefixes", dropping(Match::source(prefixes)), INPUT, &rule)
}

fn cases() -> Vec<Case> {
    let send_back =
        "ether saddr set 02:00:00:00:00:01 ether daddr set 02:00:00:00:00:02 counter fwd to near0";
    let mut cases = vec![
        Case::new("drop", Filter::none().otherwise(Action::Drop), INPUT, "counter drop"),
        Case::new("reflect", Filter::none().otherwise(Action::Reflect), INGRESS, send_back),
    ];
    for (name, ip, network) in [("IPv4", "ip", "198.18.0.0/15"), ("IPv6", "ip6", "2001:2::/48")] {
        let prefix: Prefix = network.parse().unwrap();
        let filter = dropping(Match::source([prefix]).and(to_port(PORT)));
        let rule = format!("{ip} saddr {network} udp dport {PORT} counter drop");
        cases.push(Case::new(&format!("{name} prefix and port"), filter, INPUT, &rule));
    }
    cases.extend([1, 10, 100].map(last_of_rules));
    cases.push(many_prefixes());
    cases
}

/// Runs in the calling thread's namespace.
fn nft(script: &str) -> String {
    let mut command = Command::new("nft");
    command.args(["--terse", "-f", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().expect("nft is installed");
    child.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

fn load_rules(case: &Case) {
    let (family, hook) = case.hook.split_once(' ').unwrap();
    let rules = &case.rules;
    nft(&format!(
        "table {family} t {{\nchain c {{\ntype filter hook {hook} priority 0\n{rules}\n}}\n}}"
    ));
}

fn packets_at_last_rule() -> u64 {
    let listing = nft("list ruleset");
    let (_, counter) = listing.rsplit_once("counter packets ").unwrap();
    counter.split(' ').next().unwrap().parse().unwrap()
}

/// What applies the rule.
#[derive(Clone, Copy)]
enum Contestant {
    Native,
    Generic,
    Nftables,
}

/// Millions of packets a second that met the rule.
fn measure(case: &Case, contestant: Contestant) -> f64 {
    let veth = VethPair::builder().ipv6(case.over_ipv6).build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    let endpoint = |link: &Link| {
        if case.over_ipv6 {
            Endpoint { mac: link.mac(), address: (link.ipv6(), PORT).into() }
        } else {
            link.endpoint(PORT)
        }
    };
    let packet = udp::build(endpoint(veth.far()), endpoint(veth.near()), &[0; 18]).unwrap();
    // It counts the packets that are sent back.
    let sink = Program::builder(Filter::none().otherwise(Action::Drop));
    let sink = veth.far().namespace().run(|| sink.attach(veth.far().name())).unwrap().unwrap();
    let attach = |native| Program::builder(case.filter.clone()).native(native).attach("near0");
    let program = match contestant {
        Contestant::Native => Some(attach(Want::Required).unwrap()),
        Contestant::Generic => Some(attach(Want::Never).unwrap()),
        Contestant::Nftables => {
            load_rules(case);
            None
        }
    };

    let generator = Generator::start(veth.far(), &packet, u64::MAX, TURN * 10).unwrap();
    let start = Instant::now();
    thread::sleep(TURN);
    let seconds = start.elapsed().as_secs_f64();
    generator.stop().unwrap();
    let packets = match program {
        _ if case.name == "reflect" => sink.statistics().unwrap().drop,
        Some(program) => program.statistics().unwrap().drop,
        None => packets_at_last_rule(),
    };
    assert!(packets > 1000, "{}: only {packets} packets met the rule", case.name);
    packets as f64 / seconds / 1e6
}

/// One case's rates in one round.
struct Rates {
    native: f64,
    generic: f64,
    nftables: f64,
}

fn main() {
    if let Err(error) = VethPair::builder().build() {
        eprintln!("SKIPPED the filter benchmarks: {error}");
        return;
    }
    let mut results: Vec<_> = cases().into_iter().map(|case| (case, Vec::new())).collect();
    for _ in 0..xskit_lab::rounds(7) {
        for (case, rounds) in &mut results {
            rounds.push(Rates {
                native: measure(case, Contestant::Native),
                generic: measure(case, Contestant::Generic),
                nftables: measure(case, Contestant::Nftables),
            });
        }
    }

    println!("| Rule | Native | Generic | nftables | Native / nftables | Generic / nftables |");
    println!("|---|---|---|---|---|---|");
    for (case, rounds) in &results {
        println!(
            "| {} | {:.2} | {:.2} | {:.2} | {:.2} | {:.2} |",
            case.name,
            median_by(rounds, |rates| rates.native),
            median_by(rounds, |rates| rates.generic),
            median_by(rounds, |rates| rates.nftables),
            median_by(rounds, |rates| rates.native / rates.nftables),
            median_by(rounds, |rates| rates.generic / rates.nftables),
        );
    }
}
