//! What finding the next hop for a random one of a million IPv4 clients takes: from the router's copy,
//! from `bpf_fib_lookup`, and from netlink. Needs root and clang.
//!
//! Usage: `cargo bench -p xskit-lab --bench route [-- ROUNDS]`

use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Instant;

use libbpf_rs::libbpf_sys::XDP_PASS;
use libbpf_rs::{Object, ObjectBuilder, ProgramInput};
use xskit::route::{Flow, Router};
use xskit::testing::VethPair;
use xskit_lab::{bpf, median_by};

/// As in peers/fib_lookup.bpf.c.
const NETWORKS: u32 = 1_000_000;

fn network(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits((16 << 24) + (number << 8))
}

/// Runs `commands`, one on each line, through one `ip`.
fn ip(commands: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, commands).unwrap();
    let status = Command::new("ip").arg("-batch").arg(file.path()).status().unwrap();
    assert!(status.success());
}

fn add_routes(count: u32, gateway: Ipv4Addr) {
    let mut commands = String::new();
    for number in 0..count {
        commands += &format!("route add {}/24 via {gateway}\n", network(number));
    }
    ip(&commands);
}

fn load_program() -> libbpf_rs::Result<Object> {
    let object = bpf::compile("fib_lookup.bpf.c", &[]);
    ObjectBuilder::default().open_memory(&object)?.load()
}

/// Nanoseconds for each of the `count` lookups that `work` makes.
fn time(count: u32, work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e9 / f64::from(count)
}

fn by_router(router: &mut Router, count: u32) -> f64 {
    time(count, || {
        for _ in 0..count {
            let client = network(fastrand::u32(..NETWORKS));
            router.route(&Flow::to(client.into())).unwrap();
        }
    })
}

/// The router's copy does not follow a rule on the TOS, so under one the router asks the kernel.
fn by_netlink(router: &mut Router) -> f64 {
    ip("rule add tos 0x10 table 7\n");
    router.refresh();
    let time = by_router(router, NETWORKS / 100);
    ip("rule del tos 0x10 table 7\n");
    router.refresh();
    time
}

fn by_program(object: &mut Object) -> f64 {
    let program = object.progs_mut().next().unwrap();
    let input = ProgramInput { data_in: Some(&[0; 64]), repeat: NETWORKS, ..Default::default() };
    time(NETWORKS, || {
        let output = program.test_run(input).unwrap();
        assert_eq!(output.return_value, XDP_PASS);
    })
}

fn resident_mebibytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let (_, rest) = status.split_once("VmRSS:").unwrap();
    let kibibytes: f64 = rest.split_whitespace().next().unwrap().parse().unwrap();
    kibibytes / 1024.0
}

/// One round's nanoseconds for a lookup.
struct Times {
    copy: f64,
    program: f64,
    netlink: f64,
}

fn main() {
    let veth = match VethPair::builder().build() {
        Ok(veth) => veth,
        Err(error) => {
            eprintln!("SKIPPED the routing benchmark: {error}");
            return;
        }
    };
    let _inside = veth.near().namespace().enter().unwrap();
    let gateway = veth.far().ipv4();
    // `bpf_fib_lookup` demands it.
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
    let mut object = load_program();
    if let Err(error) = &object {
        eprintln!("SKIPPED `bpf_fib_lookup`: {error}");
    }
    ip(&format!("route add default via {gateway}\n"));
    println!(
        "| Routes | The copy | `bpf_fib_lookup` | Netlink | Making the copy |\n|---|---|---|---|---|"
    );
    for routes in [0, NETWORKS] {
        add_routes(routes, gateway);
        let start = Instant::now();
        let memory_before = resident_mebibytes();
        let mut router = Router::new().unwrap();
        let seconds = start.elapsed().as_secs_f64();
        let memory = resident_mebibytes() - memory_before;

        let mut rounds = Vec::new();
        for _ in 0..xskit_lab::rounds(5) {
            rounds.push(Times {
                copy: by_router(&mut router, NETWORKS),
                program: object.as_mut().map_or(f64::NAN, by_program),
                netlink: by_netlink(&mut router),
            });
        }
        println!(
            "| {} | {:.0} ns | {:.0} ns | {:.0} ns | {seconds:.2} s, {memory:.0} MiB |",
            routes + 1,
            median_by(&rounds, |times| times.copy),
            median_by(&rounds, |times| times.program),
            median_by(&rounds, |times| times.netlink),
        );
    }
}
