//! What the XDP program takes for each packet, beside hand-written C. Needs root and clang.
//!
//! Each program is attached to a private veth pair with a socket in its map, and timed there by
//! `BPF_PROG_TEST_RUN`. Usage: `cargo bench --bench program [-- ROUNDS]`

#![expect(unsafe_code, reason = "libbpf-rs cannot run a program that it did not load")]

#[path = "common/turns.rs"]
mod turns;

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Command;

use caps::CapSet;
use libbpf_rs::libbpf_sys::{self as sys, XDP_PASS, XDP_REDIRECT};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapInfo};
use turns::median;
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::VethPair;
use xskit::{Action, CustomProgramBuilder, Filter, Match, Port, Prefix};

const REPEATS: u32 = 100_000;

struct Case {
    name: String,
    filter: Filter,
    /// The function of peers/filters.bpf.c.
    function: String,
    /// Each with the action that it must get.
    packets: Vec<(&'static str, Vec<u8>, u32)>,
}

fn packet(source: u32, host: u8, port: u16) -> Vec<u8> {
    let end = |address| Endpoint { mac: [2, 0, 0, 0, 1, 1], address };
    let (from, to) = ((Ipv4Addr::from(source), 9).into(), ([198, 18, 0, host], port).into());
    udp::build(end(from), end(to), &[0; 18]).unwrap()
}

/// The starts of /24 networks, spread over all addresses.
fn blocks() -> impl Iterator<Item = u32> {
    (0..100_000_u32).map(|number| number.wrapping_mul(0x9e37_7900))
}

fn cases() -> Vec<Case> {
    let case = |name: &str, filter, function: &str, hit, miss: Option<Vec<u8>>| {
        let miss = miss.map(|miss| ("miss", miss, XDP_PASS));
        let packets = [("match", hit, XDP_REDIRECT)].into_iter().chain(miss).collect();
        Case { name: name.to_owned(), filter, function: function.to_owned(), packets }
    };
    let (to, port) = (|port| packet(1, 1, port), "udp dst port 7777".parse().unwrap());
    let mut cases = vec![
        case("all", Filter::all(), "all", to(7777), None),
        case("one port", port, "one_port", to(7777), Some(to(7778))),
    ];
    for (name, count) in [("host and port", 1), ("10 rules", 10), ("100 rules", 100)] {
        let port = |number: u8| 7770 + 7 * u16::from(number);
        let rule = |n| format!("ip dst host 198.18.0.{n} and udp dst port {}", port(n));
        let add = |all: Filter, n| all.rule(rule(n).parse().unwrap(), Action::Socket);
        // The last rule matches, or just fails to.
        let [hit, miss] = [count, 0].map(|host| packet(1, host, port(count)));
        let filter = (1..=count).fold(Filter::none(), add);
        cases.push(case(name, filter, &format!("rules_{count}"), hit, Some(miss)));
    }
    let listed = blocks().map(|at| Prefix::new(Ipv4Addr::from(at).into(), 24).unwrap());
    let filter = Filter::none().rule(Match::source(listed), Action::Socket);
    let member = blocks().nth(5000).unwrap();
    let [hit, miss] = [member + 1, member + 256].map(|source| packet(source, 1, 9));
    cases.push(case("100,000 prefixes", filter, "prefixes", hit, Some(miss)));
    cases
}

fn compile_c(flags: &[&str]) -> Vec<u8> {
    let headers = format!("-I/usr/include/{}-linux-gnu", std::env::consts::ARCH);
    let mut clang = Command::new("clang");
    clang.args(["-O2", "-g", "-target", "bpf", "-mcpu=v3", &headers, "-o", "-"]).args(flags);
    let built = clang.args(["-c", "benches/peers/filters.bpf.c"]).output().expect("clang runs");
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    built.stdout
}

/// A program with what keeps it attached.
struct Contestant {
    program: OwnedFd,
    _port: Port,
    _veth: VethPair,
}

impl Contestant {
    fn new(open: impl FnOnce(&str) -> Port) -> Self {
        let veth = VethPair::builder().build().unwrap();
        let inside = veth.near().namespace().enter().unwrap();
        let port = open(veth.near().name());
        let id = veth.near().device().unwrap().program_id().unwrap();
        drop(inside);
        Self { program: libbpf_rs::Program::fd_from_id(id).unwrap(), _port: port, _veth: veth }
    }

    fn xskit(filter: &Filter, compiled: bool) -> Self {
        Self::new(|name| {
            let port = Port::builder(name, filter.clone()).open().unwrap();
            if !compiled {
                let held = caps::read(None, CapSet::Effective).unwrap();
                caps::clear(None, CapSet::Effective).unwrap();
                port.program().unwrap().set_filter(filter).unwrap();
                caps::set(None, CapSet::Effective, &held).unwrap();
            }
            assert_eq!(port.program().unwrap().fallbacks().is_empty(), compiled);
            port
        })
    }

    fn c(object: &[u8], function: &str) -> Self {
        Self::new(|name| {
            let program = CustomProgramBuilder::from_bytes(object).program(function);
            let port = Port::with_program(name, program).open().unwrap();
            let listed = port.custom_program().unwrap().map("listed").unwrap();
            let listed = MapHandle::from_map_id(MapInfo::new(listed).unwrap().info.id).unwrap();
            for start in blocks().filter(|_| function == "prefixes") {
                let key = [24_u32.to_ne_bytes(), start.to_be_bytes()];
                listed.update(key.as_flattened(), &[0], MapFlags::ANY).unwrap();
            }
            port
        })
    }

    /// Whole nanoseconds for each run, by the kernel's count.
    fn time(&self, packet: &[u8], action: u32) -> f64 {
        let mut options = std::mem::MaybeUninit::<sys::bpf_test_run_opts>::zeroed();
        let options = options.as_mut_ptr();
        // SAFETY: `options` points to a zeroed struct, which is valid. It and the packet outlive
        // the call.
        let (status, result) = unsafe {
            (*options).sz = size_of::<sys::bpf_test_run_opts>() as _;
            (*options).data_in = packet.as_ptr().cast();
            (*options).data_size_in = packet.len() as u32;
            (*options).repeat = REPEATS as i32;
            (sys::bpf_prog_test_run_opts(self.program.as_fd().as_raw_fd(), options), *options)
        };
        assert_eq!((status, result.retval), (0, action));
        result.duration.into()
    }
}

fn main() {
    if let Err(error) = VethPair::builder().build() {
        return eprintln!("SKIPPED the program's benchmarks: {error}");
    }
    let (rounds, [counting, bare]) = (turns::rounds(51), [&["-DCOUNT"][..], &[]].map(compile_c));
    let empty = Contestant::c(&bare, "empty");
    println!(
        "| Filter | Packet | xskit | C | xskit ÷ C | C, no counter | xskit ÷ that | General program | Empty |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for Case { name, filter, function, packets } in cases() {
        let [compiled, general] =
            [true, false].map(|compiled| Contestant::xskit(&filter, compiled));
        let [counting, bare] = [&counting, &bare].map(|object| Contestant::c(object, &function));
        for (kind, packet, action) in packets {
            let round = |_| {
                let [ours, c, bare, general] =
                    [&compiled, &counting, &bare, &general].map(|it| it.time(&packet, action));
                [ours, c, ours / c, bare, ours / bare, general, empty.time(&packet, XDP_PASS)]
            };
            let rounds: Vec<_> = (0..rounds).map(round).collect();
            let [ours, c, to_c, bare, to_bare, general, empty] =
                std::array::from_fn(|column| median(rounds.iter().map(|round| round[column])));
            println!(
                "| {name} | {kind} | {ours} | {c} | {to_c:.2} | {bare} | {to_bare:.2} | {general} | {empty} |"
            );
        }
    }
}
