//! What it costs a host to be watched by `xskit capture`, or by tcpdump.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{Generator, VethPair};
use xskit_lab::{cpu, median_by, results, tool_path};

use crate::{Running, stream};

const TURN: Duration = Duration::from_secs(1);
/// From a command's first line until it is surely at work.
const START: Duration = Duration::from_millis(200);
/// No packet of the benchmark has this port.
const MATCHES_NOTHING: &str = "port 1";

#[derive(Clone, Copy)]
enum Watcher {
    Nobody,
    Xskit,
    Tcpdump,
}

#[derive(Clone, Copy)]
enum Load {
    /// Of 64-byte packets, which the host drops.
    Flood,
    Tcp,
}

/// A unit of work is a packet of the flood, or a kilobyte of the stream.
struct Figures {
    units_per_second: f64,
    /// The CPU time of the whole machine for each unit.
    nanoseconds: f64,
    percent_lost: f64,
}

fn start(watcher: Watcher, filter: Option<&str>) -> Result<Option<Running>> {
    let mut command;
    match watcher {
        Watcher::Nobody => return Ok(None),
        Watcher::Xskit => {
            command = Command::new(tool_path());
            command.args("capture -i near0 -w /dev/null".split(' '));
            command.args(filter.map(|filter| format!("--filter={filter}")));
        }
        Watcher::Tcpdump => {
            command = Command::new("tcpdump");
            command.args("-i near0 -Z root -B 16384 -w /dev/null".split(' ')).args(filter);
        }
    }
    let running = Running::start(&mut command)?;
    thread::sleep(START);
    Ok(Some(running))
}

/// The number that comes before `words` in a command's summary.
fn number_before(summary: &str, words: &str) -> Option<f64> {
    let (before, _) = summary.split_once(words)?;
    before.split_whitespace().next_back()?.parse().ok()
}

fn percent_lost(watcher: Watcher, summary: &str) -> Result<f64> {
    let words = match watcher {
        Watcher::Tcpdump => [" packets captured", " packets dropped by kernel"],
        _ => [" packets in ", " dropped"],
    };
    let [written, dropped] =
        words.map(|words| number_before(summary, words).context(summary.to_owned()));
    let dropped = dropped?;
    Ok(100.0 * dropped / (written? + dropped).max(1.0))
}

fn turn(veth: &VethPair, load: Load, watcher: Watcher, filter: Option<&str>) -> Result<Figures> {
    let (near, far) = (veth.near(), veth.far());
    let running = start(watcher, filter)?;
    let mut units = 0.0;
    let start = Instant::now();
    let cpu_seconds = cpu::machine_seconds(|| {
        units = match load {
            Load::Flood => {
                let to = Endpoint { mac: [2; 6], ..near.endpoint(9) };
                let packet = udp::build(far.endpoint(9), to, &[0; 18])?;
                Generator::start(far, &packet, u64::MAX, TURN)?.wait()? as f64
            }
            Load::Tcp => {
                let address = (near.ipv4(), 0).into();
                stream(far.namespace(), near.namespace(), address, TURN)? as f64 / 1000.0
            }
        };
        Ok::<_, anyhow::Error>(())
    })?;
    let seconds = start.elapsed().as_secs_f64();
    let mut lost = 0.0;
    if let Some(running) = running {
        lost = percent_lost(watcher, &running.interrupt()?)?;
    }
    let nanoseconds = cpu_seconds / units * 1e9;
    Ok(Figures { units_per_second: units / seconds, nanoseconds, percent_lost: lost })
}

pub fn run() -> Result<()> {
    let veth = VethPair::builder().build()?;
    let _inside = veth.near().namespace().enter()?;
    let contestants = [
        ("nobody", Watcher::Nobody, None),
        ("`xskit capture`, matching nothing", Watcher::Xskit, Some(MATCHES_NOTHING)),
        ("tcpdump, matching nothing", Watcher::Tcpdump, Some(MATCHES_NOTHING)),
        ("`xskit capture`", Watcher::Xskit, None),
        ("tcpdump", Watcher::Tcpdump, None),
    ];
    let mut rows = Vec::new();
    for (load, name, unit) in [(Load::Flood, "64-byte packets", "Mpps"), (Load::Tcp, "TCP", "GB/s")]
    {
        let mut rounds = Vec::new();
        for _ in 0..xskit_lab::rounds(7) {
            let turns =
                contestants.iter().map(|&(_, watcher, filter)| turn(&veth, load, watcher, filter));
            rounds.push(turns.collect::<Result<Vec<_>>>()?);
        }
        for (index, (watcher, ..)) in contestants.into_iter().enumerate() {
            rows.push(format!(
                "{name} | {watcher} | {:.2} {unit} | {:.2} | {:.0} | {:.2} | {:.1}",
                median_by(&rounds, |round| round[index].units_per_second) / 1e6,
                median_by(&rounds, |round| round[index].units_per_second
                    / round[0].units_per_second),
                median_by(&rounds, |round| round[index].nanoseconds),
                median_by(&rounds, |round| round[index].nanoseconds / round[0].nanoseconds),
                median_by(&rounds, |round| round[index].percent_lost),
            ));
        }
    }
    let heading = "The host's traffic | Watched by | Rate | ÷ unwatched | ns of CPU for a packet or kB | ÷ unwatched | % of copies lost";
    let table = results::table(heading, &rows);
    println!("{table}");
    results::save("copies.md", &table);
    Ok(())
}
