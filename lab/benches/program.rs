//! What the XDP program takes for each packet, beside hand-written C. Needs root and clang.
//!
//! Each program is attached to a private veth pair with a socket in its map, and timed there by
//! `BPF_PROG_TEST_RUN`. Usage: `cargo bench -p xskit-lab --bench program [-- ROUNDS]`

#![expect(unsafe_code, reason = "libbpf-rs cannot run a program that it did not load")]

use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use caps::CapSet;
use libbpf_rs::libbpf_sys::{self as sys, XDP_PASS, XDP_REDIRECT};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapInfo};
use xskit::filter::Prefix;
use xskit::packet::udp::{self, Endpoint};
use xskit::program::CustomProgramBuilder;
use xskit::testing::VethPair;
use xskit::{Action, Filter, Match, Port};
use xskit_lab::{bpf, median_by};

const REPEATS: u32 = 100_000;

struct Case {
    name: String,
    filter: Filter,
    /// The function of peers/filters.bpf.c.
    function: String,
    /// A packet that the filter gives to the socket.
    hit: Vec<u8>,
    /// One that it passes to the kernel.
    miss: Option<Vec<u8>>,
}

fn packet(source: u32, host: u8, port: u16) -> Vec<u8> {
    let mac = [2, 0, 0, 0, 1, 1];
    let from = Endpoint { mac, address: (Ipv4Addr::from(source), 9).into() };
    let to = Endpoint { mac, address: ([198, 18, 0, host], port).into() };
    udp::build(from, to, &[0; 18]).unwrap()
}

/// The starts of /24 networks, spread over all addresses.
fn blocks() -> impl Iterator<Item = u32> {
    (0..100_000_u32).map(|number| number.wrapping_mul(0x9e37_7900))
}

fn with_rules(name: &str, count: u8) -> Case {
    let port_of = |host: u8| 7770 + 7 * u16::from(host);
    let mut filter = Filter::none();
    for host in 1..=count {
        let rule = format!("ip dst host 198.18.0.{host} and udp dst port {}", port_of(host));
        filter = filter.rule(rule.parse().unwrap(), Action::Socket);
    }
    Case {
        name: name.to_owned(),
        filter,
        function: format!("rules_{count}"),
        // The last rule matches, or just fails to.
        hit: packet(1, count, port_of(count)),
        miss: Some(packet(1, 0, port_of(count))),
    }
}

fn with_prefixes() -> Case {
    let prefixes = blocks().map(|start| Prefix::new(Ipv4Addr::from(start).into(), 24).unwrap());
    let member = blocks().nth(5000).unwrap();
    Case {
        name: "100,000 prefixes".to_owned(),
        filter: Filter::none().rule(Match::source(prefixes), Action::Socket),
        function: "prefixes".to_owned(),
        hit: packet(member + 1, 1, 9),
        miss: Some(packet(member + 256, 1, 9)),
    }
}

fn cases() -> Vec<Case> {
    vec![
        Case {
            name: "all".to_owned(),
            filter: Filter::all(),
            function: "all".to_owned(),
            hit: packet(1, 1, 7777),
            miss: None,
        },
        Case {
            name: "one port".to_owned(),
            filter: "udp dst port 7777".parse().unwrap(),
            function: "one_port".to_owned(),
            hit: packet(1, 1, 7777),
            miss: Some(packet(1, 1, 7778)),
        },
        with_rules("host and port", 1),
        with_rules("10 rules", 10),
        with_rules("100 rules", 100),
        with_prefixes(),
    ]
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
                // A process that cannot load programs gets the general one.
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
            if function == "prefixes" {
                for start in blocks() {
                    let key = [24_u32.to_ne_bytes(), start.to_be_bytes()];
                    listed.update(key.as_flattened(), &[0], MapFlags::ANY).unwrap();
                }
            }
            port
        })
    }

    /// Whole nanoseconds for each run, by the kernel's count.
    fn time(&self, packet: &[u8], action: u32) -> f64 {
        // libbpf refuses options whose padding is not zero, so they are written in place.
        let mut options = MaybeUninit::<sys::bpf_test_run_opts>::zeroed();
        let options = options.as_mut_ptr();
        // SAFETY: `options` points to a zeroed struct, which is valid. It and the packet outlive
        // the call.
        let result = unsafe {
            (*options).sz = size_of::<sys::bpf_test_run_opts>() as _;
            (*options).data_in = packet.as_ptr().cast();
            (*options).data_size_in = packet.len() as u32;
            (*options).repeat = REPEATS as i32;
            let status = sys::bpf_prog_test_run_opts(self.program.as_raw_fd(), options);
            assert_eq!(status, 0);
            *options
        };
        assert_eq!(result.retval, action);
        result.duration.into()
    }
}

/// One round's nanoseconds.
struct Times {
    compiled: f64,
    c_counting: f64,
    c_bare: f64,
    general: f64,
    empty: f64,
}

fn print_row(filter: &str, packet: &str, rounds: &[Times]) {
    println!(
        "| {filter} | {packet} | {} | {} | {:.2} | {} | {:.2} | {} | {} |",
        median_by(rounds, |times| times.compiled),
        median_by(rounds, |times| times.c_counting),
        median_by(rounds, |times| times.compiled / times.c_counting),
        median_by(rounds, |times| times.c_bare),
        median_by(rounds, |times| times.compiled / times.c_bare),
        median_by(rounds, |times| times.general),
        median_by(rounds, |times| times.empty),
    );
}

fn main() {
    if let Err(error) = VethPair::builder().build() {
        eprintln!("SKIPPED the program's benchmarks: {error}");
        return;
    }
    let counting_object = bpf::compile("filters.bpf.c", &["-mcpu=v3", "-DCOUNT"]);
    let bare_object = bpf::compile("filters.bpf.c", &["-mcpu=v3"]);
    let empty = Contestant::c(&bare_object, "empty");
    println!(
        "| Filter | Packet | xskit | C | xskit ÷ C | C, no counter | xskit ÷ that | General program | Empty |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for case in cases() {
        let compiled = Contestant::xskit(&case.filter, true);
        let general = Contestant::xskit(&case.filter, false);
        let c_counting = Contestant::c(&counting_object, &case.function);
        let c_bare = Contestant::c(&bare_object, &case.function);
        let measure = |packet: &[u8], action| {
            let mut rounds = Vec::new();
            for _ in 0..xskit_lab::rounds(51) {
                rounds.push(Times {
                    compiled: compiled.time(packet, action),
                    c_counting: c_counting.time(packet, action),
                    c_bare: c_bare.time(packet, action),
                    general: general.time(packet, action),
                    empty: empty.time(packet, XDP_PASS),
                });
            }
            rounds
        };
        print_row(&case.name, "match", &measure(&case.hit, XDP_REDIRECT));
        if let Some(miss) = &case.miss {
            print_row(&case.name, "miss", &measure(miss, XDP_PASS));
        }
    }
}
