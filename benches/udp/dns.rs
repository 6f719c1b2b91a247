//! The example DNS server on either socket, under simulated clients and under `dnsperf`.

#[path = "../../examples/dns_server/server.rs"]
mod server;

use xskit::testing::VethPair;

use crate::echo::{cell, tokio_socket};
use crate::load::{Figures, Load, in_rounds};
use crate::rig::{Duty, PORT, Server, command, cpu, runtime};

const ZONE: &str = include_str!("../../examples/dns_server/example.zone");
/// For the IPv4 address of www.example.com.
const QUERY: &[u8] = b"\0\x07\0\0\0\x01\0\0\0\0\0\0\x03www\x07example\x03com\0\0\x01\0\x01";
const RATE: u64 = 50_000;

fn serve<S: server::Socket>(duty: Duty, bind: impl FnOnce() -> S) {
    let catalog = server::load(ZONE).unwrap();
    runtime()
        .block_on(async { duty.race(server::serve(&bind(), &catalog), tokio::time::sleep).await });
}

const SERVERS: [fn(Duty); 2] = [
    |duty| serve(duty, tokio_socket),
    |duty| {
        serve(duty, || xskit::net::UdpSocket::builder("near0").bind(([0; 8], PORT).into()).unwrap())
    },
];

/// Also the mean latency, in microseconds. Its `all` leaves `dnsperf` out.
fn under_dnsperf(core: usize, serve: fn(Duty)) -> (Figures, f64) {
    let veth = VethPair::builder().build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    let (_server, queries) = (Server::start(core, serve), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&queries, "www.example.com A\nwww.example.com AAAA\nnone.example.com A\n")
        .unwrap();
    let (file, to) = (queries.path().display(), veth.near().ipv4());
    let line = format!("dnsperf -s {to} -p {PORT} -d {file} -c 20 -l 2 -t 1 -Q {RATE}");
    let before = cpu()[1];
    let report = veth.far().namespace().run(|| command(&line)).unwrap();
    let figure = |label: &str| -> f64 {
        let rest = report.split_once(label).unwrap_or_else(|| panic!("no {label} in {report}")).1;
        rest.split_whitespace().next().unwrap().parse().unwrap()
    };
    let (answers, sent) = (figure("Queries completed:"), figure("Queries sent:"));
    let own = answers / (cpu()[1] - before);
    (Figures { own, all: own, share: answers / sent }, figure("Average Latency (s):") * 1e6)
}

pub fn run(rounds: usize, core: usize) {
    println!("| DNS, {RATE} queries a second | tokio's socket | xskit's |\n|---|---|---|");
    let load = Load { clients: 1_000_000, is_ipv6: false, payload: QUERY, rate: RATE, routes: 0 };
    let all = in_rounds(&load, (rounds, core), |one| SERVERS.map(|it| one(Box::new(it))));
    println!("| a million clients | {} | {} |", cell(&all, 0), cell(&all, 1));

    let all: Vec<_> = (0..rounds).map(|_| SERVERS.map(|it| under_dnsperf(core, it))).collect();
    let figures: Vec<_> = all.iter().map(|round| round.map(|it| it.0)).collect();
    let ratio = crate::turns::median(figures.iter().map(|it| it[1].own / it[0].own));
    let own = crate::turns::median(figures.iter().map(|it| it[1].own / 1e3));
    println!("| `dnsperf` | {} | {own:.0}, {ratio:.2} |", cell(&figures, 0));
    let [theirs, ours] = [0, 1].map(|at| crate::turns::median(all.iter().map(|it| it[at].1)));
    println!("| its mean latency, in µs | {theirs:.0} | {ours:.0} |");
}
