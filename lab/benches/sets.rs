//! How fast a live set of a million entries changes, while a flood is looked up in it. Needs root.
//!
//! A change adds a random address or removes the oldest one, in turn. The flood's source is always in the set, so
//! each of its packets that gets through is a wrong verdict.
//! Usage: `cargo bench -p xskit-lab --bench sets [-- ROUNDS]`

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use xskit::filter::{AddressSet, Prefix};
use xskit::net::BlockingUdpSocket;
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{Generator, Link, VethPair};
use xskit::{Action, FallbackKind, Filter, Match, Program, Want};
use xskit_lab::median_by;

const ENTRIES: usize = 1_000_000;
const TURN: Duration = Duration::from_millis(300);
const PORT: u16 = 7777;

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    is_ipv6: bool,
    is_ban_list: bool,
    /// Whether a network covers every entry, so that removing one must wait for the lookups.
    is_covered: bool,
}

const IPV4: Case =
    Case { name: "IPv4, in a filter", is_ipv6: false, is_ban_list: false, is_covered: false };
const CASES: [Case; 4] = [
    IPV4,
    Case { name: "IPv6, in a filter", is_ipv6: true, ..IPV4 },
    Case { name: "IPv4, all within another entry", is_covered: true, ..IPV4 },
    Case { name: "IPv4, as a UDP socket's ban list", is_ban_list: true, ..IPV4 },
];

/// What uses the set.
enum User {
    Filter(Box<Program>),
    Socket(BlockingUdpSocket),
}

impl User {
    fn open(case: Case, set: &AddressSet, interface: &str) -> Self {
        if case.is_ban_list {
            let builder = BlockingUdpSocket::builder(interface).fast_path(Want::Required);
            let socket = builder.ban_list(set).bind(([0; 4], PORT).into()).unwrap();
            for fallback in socket.fallbacks() {
                let is_slow =
                    matches!(fallback.kind(), FallbackKind::FastPath | FallbackKind::BanList);
                assert!(!is_slow, "{fallback}");
            }
            return Self::Socket(socket);
        }
        let filter = Filter::none()
            .rule(Match::source_in(set), Action::Drop)
            .rule(Match::destination_ports([PORT]), Action::Socket);
        Self::Filter(Box::new(Program::builder(filter).attach(interface).unwrap()))
    }

    /// The packets that have been dropped, and those that have got through.
    fn verdicts(&self) -> (u64, u64) {
        match self {
            Self::Filter(program) => {
                let counted = program.statistics().unwrap();
                (counted.drop, counted.socket)
            }
            Self::Socket(socket) => {
                while socket.try_recv(&mut []).is_ok() {}
                let counted = socket.statistics().unwrap();
                (counted.drops.filtered, counted.rx_packets)
            }
        }
    }
}

/// A set, and its random entries from the oldest on.
struct Churn {
    set: AddressSet,
    entries: VecDeque<IpAddr>,
    random: fastrand::Rng,
    is_ipv6: bool,
}

impl Churn {
    fn new(is_ipv6: bool) -> Self {
        let random = fastrand::Rng::with_seed(1);
        let mut churn = Self { set: AddressSet::new(), entries: VecDeque::new(), random, is_ipv6 };
        for _ in 0..ENTRIES {
            churn.add();
        }
        churn
    }

    fn add(&mut self) {
        loop {
            // The IPv4 addresses are in the lower half, and so never the flood's source.
            let address: IpAddr = if self.is_ipv6 {
                Ipv6Addr::from(self.random.u128(..)).into()
            } else {
                Ipv4Addr::from(self.random.u32(..) >> 1).into()
            };
            if self.set.insert(address).unwrap() {
                return self.entries.push_back(address);
            }
        }
    }

    /// Changes a second, for one turn.
    fn rate(&mut self) -> f64 {
        let start = Instant::now();
        let mut changes = 0;
        while start.elapsed() < TURN {
            for _ in 0..100 {
                self.add();
                assert!(self.set.remove(self.entries.pop_front().unwrap()).unwrap());
                changes += 2;
            }
        }
        f64::from(changes) / start.elapsed().as_secs_f64()
    }
}

/// Each is for a second.
struct Rates {
    idle_changes: f64,
    flooded_changes: f64,
    drops_while_changing: f64,
    drops_at_rest: f64,
}

fn print_row(case: Case, rounds: usize) {
    let veth = VethPair::builder().ipv6(case.is_ipv6).build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    let _tags = veth.near().device().unwrap().keep_vlan_tags();
    let endpoint = |link: &Link| {
        let address: IpAddr = if case.is_ipv6 { link.ipv6().into() } else { link.ipv4().into() };
        Endpoint { mac: link.mac(), address: (address, PORT).into() }
    };
    let source = endpoint(veth.far());
    let packet = udp::build(source, endpoint(veth.near()), &[0; 18]).unwrap();
    let mut churn = Churn::new(case.is_ipv6);
    churn.set.insert(source.address.ip()).unwrap();
    if case.is_covered {
        churn.set.insert("0.0.0.0/1".parse::<Prefix>().unwrap()).unwrap();
    }
    let start = Instant::now();
    let user = User::open(case, &churn.set, veth.near().name());
    let loading = start.elapsed().as_secs_f64();

    let drops_during = |work: &mut dyn FnMut()| {
        let start = Instant::now();
        let (before, _) = user.verdicts();
        work();
        (user.verdicts().0 - before) as f64 / start.elapsed().as_secs_f64()
    };
    let mut measured = Vec::new();
    for _ in 0..rounds {
        let idle_changes = churn.rate();
        let flood = Generator::start(veth.far(), &packet, u64::MAX, 10 * TURN).unwrap();
        let drops_at_rest = drops_during(&mut || std::thread::sleep(TURN));
        let mut flooded_changes = 0.0;
        let drops_while_changing = drops_during(&mut || flooded_changes = churn.rate());
        flood.stop().unwrap();
        measured.push(Rates { idle_changes, flooded_changes, drops_while_changing, drops_at_rest });
    }
    println!(
        "| {} | {loading:.1} | {:.0} | {:.0} | {:.2} | {:.2} | {} |",
        case.name,
        median_by(&measured, |rates| rates.idle_changes / 1e3),
        median_by(&measured, |rates| rates.flooded_changes / 1e3),
        median_by(&measured, |rates| rates.drops_while_changing / 1e6),
        median_by(&measured, |rates| rates.drops_while_changing / rates.drops_at_rest),
        user.verdicts().1,
    );
}

fn main() {
    if let Err(error) = VethPair::builder().build() {
        eprintln!("SKIPPED the benchmarks of live sets: {error}");
        return;
    }
    println!(
        "| Set | Opening, s | Thousand changes a second | Under a flood | The flood, Mpps \
         | ÷ with no changes | Wrong verdicts |"
    );
    println!("|---|---|---|---|---|---|---|");
    for case in CASES {
        print_row(case, xskit_lab::rounds(9));
    }
}
