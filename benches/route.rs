//! What finding the next hop for a random one of a million IPv4 clients takes: from the router's copy,
//! from `bpf_fib_lookup`, and from netlink. Needs root and clang.
//!
//! Usage: `cargo bench --bench route [-- ROUNDS]`

#[path = "common/turns.rs"]
mod turns;

use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Instant;

use libbpf_rs::{Object, ObjectBuilder, ProgramInput};
use turns::median;
use xskit::route::{Flow, Router};
use xskit::testing::VethPair;

/// As in peers/fib_lookup.bpf.c.
const NETWORKS: u32 = 1_000_000;

fn network(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits((16 << 24) + (number << 8))
}

fn ip(lines: impl IntoIterator<Item = String>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, lines.into_iter().map(|line| line + "\n").collect::<String>()).unwrap();
    assert!(Command::new("ip").arg("-batch").arg(file.path()).status().unwrap().success());
}

fn load_program() -> libbpf_rs::Result<Object> {
    let headers = format!("-I/usr/include/{}-linux-gnu", std::env::consts::ARCH);
    let mut clang = Command::new("clang");
    clang.args(["-O2", "-g", "-target", "bpf", &headers, "-o", "-"]);
    let built = clang.args(["-c", "benches/peers/fib_lookup.bpf.c"]).output().expect("clang runs");
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    ObjectBuilder::default().open_memory(&built.stdout)?.load()
}

/// Nanoseconds for each of the `count` lookups that `work` makes.
fn time(count: u32, work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e9 / f64::from(count)
}

fn by_router(router: &mut Router, count: u32) -> f64 {
    let any = || Flow::to(network(fastrand::u32(..NETWORKS)).into());
    time(count, || (0..count).for_each(|_| _ = router.route(&any()).unwrap()))
}

fn by_program(object: &mut Object) -> f64 {
    let program = object.progs_mut().next().unwrap();
    let input = ProgramInput { data_in: Some(&[0; 64]), repeat: NETWORKS, ..Default::default() };
    let passes = || {
        assert_eq!(program.test_run(input).unwrap().return_value, libbpf_rs::libbpf_sys::XDP_PASS)
    };
    time(NETWORKS, passes)
}

fn resident_mebibytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap();
    kibibytes.parse::<f64>().unwrap() / 1024.0
}

fn main() {
    let veth = match VethPair::builder().build() {
        Ok(veth) => veth,
        Err(error) => return eprintln!("SKIPPED the routing benchmark: {error}"),
    };
    let (_inside, gateway) = (veth.near().namespace().enter().unwrap(), veth.far().ipv4());
    // `bpf_fib_lookup` demands it.
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
    let object = load_program();
    let mut object =
        object.inspect_err(|error| eprintln!("SKIPPED `bpf_fib_lookup`: {error}")).ok();
    ip([format!("route add default via {gateway}")]);
    println!(
        "| Routes | The copy | `bpf_fib_lookup` | Netlink | Making the copy |\n|---|---|---|---|---|"
    );
    for routes in [0, NETWORKS] {
        ip((0..routes).map(|number| format!("route add {}/24 via {gateway}", network(number))));
        let (start, before) = (Instant::now(), resident_mebibytes());
        let mut router = Router::new().unwrap();
        let (seconds, memory) = (start.elapsed().as_secs_f64(), resident_mebibytes() - before);
        let round = |_| {
            let (copy, program) =
                (by_router(&mut router, NETWORKS), object.as_mut().map_or(f64::NAN, by_program));
            // The copy does not follow this rule, so the kernel is asked.
            ip(["rule add tos 0x10 table 7".to_owned()]);
            router.refresh();
            let asked = by_router(&mut router, NETWORKS / 100);
            ip(["rule del tos 0x10 table 7".to_owned()]);
            router.refresh();
            [copy, program, asked]
        };
        let rounds: Vec<_> = (0..turns::rounds(5)).map(round).collect();
        let [copy, program, asked] = [0, 1, 2].map(|at| median(rounds.iter().map(|it| it[at])));
        let making = format!("{seconds:.2} s, {memory:.0} MiB");
        println!("| {} | {copy:.0} ns | {program:.0} ns | {asked:.0} ns | {making} |", routes + 1);
    }
}
