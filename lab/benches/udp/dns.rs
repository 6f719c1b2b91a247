//! The example DNS server on either socket, under simulated clients and under `dnsperf`.

#[path = "../../../examples/dns_server/server.rs"]
mod server;

use xskit::testing::VethPair;
use xskit_lab::{Control, Server, cpu, median_by};

use crate::echo::{LOAD, tokio_socket};
use crate::load::{Figures, Load, cell, in_rounds};
use crate::rig::{PORT, Serve, command, runtime, serve_until_stopped};

const ZONE: &str = include_str!("../../../examples/dns_server/example.zone");
/// For the IPv4 address of www.example.com.
const QUERY: &[u8] = b"\0\x07\0\0\0\x01\0\0\0\0\0\0\x03www\x07example\x03com\0\0\x01\0\x01";
const RATE: u64 = 50_000;

fn serve<S: server::Socket>(control: &Control, bind: impl FnOnce() -> S) {
    let catalog = server::load(ZONE).unwrap();
    runtime().block_on(async {
        let socket = bind();
        serve_until_stopped(control, server::serve(&socket, &catalog), tokio::time::sleep).await;
    });
}

fn our_socket() -> xskit::net::UdpSocket {
    xskit::net::UdpSocket::builder("near0").bind(([0; 8], PORT).into()).unwrap()
}

const SERVERS: [Serve; 2] =
    [|control| serve(&control, tokio_socket), |control| serve(&control, our_socket)];

/// The number after `label` in dnsperf's report.
fn reported(report: &str, label: &str) -> f64 {
    let Some((_, rest)) = report.split_once(label) else { panic!("no {label} in {report}") };
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// Gives the figures, whose `all` leaves `dnsperf` out, and the mean latency in microseconds.
fn under_dnsperf(core: usize, serve: Serve) -> (Figures, f64) {
    let veth = VethPair::builder().build().unwrap();
    let _inside = veth.near().namespace().enter().unwrap();
    let _server = Server::start(core, serve);
    let queries = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&queries, "www.example.com A\nwww.example.com AAAA\nnone.example.com A\n")
        .unwrap();
    let line = format!(
        "dnsperf -s {} -p {PORT} -d {} -c 20 -l 2 -t 1 -Q {RATE}",
        veth.near().ipv4(),
        queries.path().display()
    );
    let cpu_before = cpu::other_threads_seconds();
    let report = veth.far().namespace().run(|| command(&line)).unwrap();
    let answers = reported(&report, "Queries completed:");
    let own = answers / (cpu::other_threads_seconds() - cpu_before);
    let share = answers / reported(&report, "Queries sent:");
    let latency = reported(&report, "Average Latency (s):") * 1e6;
    (
        Figures { own, all: own, rate: RATE as f64 * share, share, ticks: cpu::Ticks::default() },
        latency,
    )
}

pub fn run(rounds: usize, core: usize) {
    println!("| DNS, {RATE} queries a second | tokio's socket | xskit's |\n|---|---|---|");
    let load = Load { payload: QUERY, rate: RATE, ..LOAD };
    let simulated = in_rounds(&load, SERVERS, rounds, core);
    println!("| a million clients | {} | {} |", cell(&simulated, 0), cell(&simulated, 1));

    let mut figures = Vec::new();
    let mut latencies = Vec::new();
    for _ in 0..rounds {
        let (theirs, their_latency) = under_dnsperf(core, SERVERS[0]);
        let (ours, our_latency) = under_dnsperf(core, SERVERS[1]);
        figures.push([theirs, ours]);
        latencies.push([their_latency, our_latency]);
    }
    println!(
        "| `dnsperf` | {} | {:.0}, {:.2} |",
        cell(&figures, 0),
        median_by(&figures, |[_, ours]| ours.own / 1e3),
        median_by(&figures, |[theirs, ours]| ours.own / theirs.own),
    );
    println!(
        "| its mean latency, in µs | {:.0} | {:.0} |",
        median_by(&latencies, |[theirs, _]| *theirs),
        median_by(&latencies, |[_, ours]| *ours),
    );
}
