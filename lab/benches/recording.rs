//! `xskit capture` and `xskit replay` beside tcpdump and tcpreplay, on a private veth pair. It needs root and
//! those two.
//!
//! Usage: `cargo build --release --features cli && cargo bench -p xskit-lab --bench recording [-- ROUNDS]`

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{Generator, VethPair};
use xskit_lab::{cpu, median_by, tool_path};

/// Each at its defaults, and tuned. tcpdump would otherwise become a user who cannot write the file.
const CAPTURES: [&str; 3] = [
    "xskit capture -i near0 -w file.pcap",
    "tcpdump -i near0 -Z root -w file.pcap",
    "tcpdump -i near0 -Z root -w file.pcap -B 16384",
];
const REPLAYS: [&str; 3] = [
    "xskit replay -i near0 --loop 10 file.pcap",
    "tcpreplay -i near0 --loop 10 --topspeed file.pcap",
    "tcpreplay -i near0 --loop 10 --topspeed --preload-pcap file.pcap",
];
/// tcpdump hands packets on when a block is full or this old, and loses the rest at Ctrl-C.
const LAST_BLOCK: Duration = Duration::from_millis(1200);

/// From a command's first line until it is surely at work.
const START: Duration = Duration::from_millis(200);

const PCAP_FILE_HEADER: u64 = 24;
const PCAP_RECORD_HEADER: u64 = 16;

/// What one run of a command did, in packets and seconds.
struct Figures {
    offered: u64,
    handled: u64,
    /// How long the packets were moving.
    seconds: f64,
    /// The CPU time of the whole machine.
    machine_cpu: f64,
    command_cpu: f64,
}

impl Figures {
    fn mpps(&self) -> f64 {
        self.handled as f64 / self.seconds / 1e6
    }

    fn machine_nanoseconds(&self) -> f64 {
        self.machine_cpu / self.handled as f64 * 1e9
    }

    fn command_nanoseconds(&self) -> f64 {
        self.command_cpu / self.handled as f64 * 1e9
    }

    fn percent_lost(&self) -> f64 {
        100.0 * (1.0 - self.handled as f64 / self.offered as f64)
    }
}

fn command(line: &str, directory: &Path) -> Result<Command> {
    let (program, arguments) = line.split_once(' ').context("no arguments")?;
    let program = if program == "xskit" { tool_path() } else { program.into() };
    let mut command = Command::new(program);
    command.args(arguments.split(' ')).current_dir(directory);
    command.stdout(Stdio::null()).stderr(Stdio::piped());
    Ok(command)
}

/// The seconds of CPU of all commands that have ended.
fn commands_seconds() -> Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

fn capture(
    veth: &VethPair,
    line: &str,
    directory: &Path,
    packet: &[u8],
    count: u64,
) -> Result<Figures> {
    let file = directory.join("file.pcap");
    // Else each would first spend its time on emptying the last one's file.
    let _ = std::fs::remove_file(&file);
    let cpu_before = commands_seconds()?;
    let mut child = command(line, directory)?.spawn().context(line.to_owned())?;
    let mut messages = BufReader::new(child.stderr.take().context("no pipe")?);
    messages.read_line(&mut String::new())?;
    std::thread::sleep(START);
    let mut seconds = 0.0;
    let machine_cpu = cpu::machine_seconds(|| -> Result<()> {
        let start = Instant::now();
        Generator::start(veth.far(), packet, count, Duration::from_secs(20))?.wait()?;
        seconds = start.elapsed().as_secs_f64();
        std::thread::sleep(LAST_BLOCK);
        Ok(())
    });
    // The command is ended even if the measurement failed.
    kill(Pid::from_raw(child.id() as i32), Signal::SIGINT)?;
    ensure!(child.wait()?.success(), "{line} failed");
    let record_len = PCAP_RECORD_HEADER + packet.len() as u64;
    let written = (file.metadata()?.len() - PCAP_FILE_HEADER) / record_len;
    Ok(Figures {
        offered: count,
        handled: written.min(count),
        seconds,
        machine_cpu: machine_cpu?,
        command_cpu: commands_seconds()? - cpu_before,
    })
}

fn replay(veth: &VethPair, line: &str, directory: &Path, count: u64) -> Result<Figures> {
    let mut command = command(line, directory)?;
    let packets_before = veth.far().received_packets()?;
    let cpu_before = commands_seconds()?;
    let mut seconds = 0.0;
    let machine_cpu = cpu::machine_seconds(|| -> Result<()> {
        let start = Instant::now();
        let output = command.output().context(line.to_owned())?;
        seconds = start.elapsed().as_secs_f64();
        ensure!(output.status.success(), "{output:?}");
        Ok(())
    })?;
    let arrived = veth.far().received_packets()? - packets_before;
    Ok(Figures {
        offered: count,
        handled: arrived.min(count),
        seconds,
        machine_cpu,
        command_cpu: commands_seconds()? - cpu_before,
    })
}

/// A command line without the parts that all have.
fn label(line: &str) -> String {
    let mut label = line.to_owned();
    for part in ["-i near0 ", "-Z root ", "--loop 10 ", " -w file.pcap", " file.pcap"] {
        label = label.replace(part, "");
    }
    label
}

/// `turn` measures one of `lines`. The ratios are to the first.
fn compare(lines: [&str; 3], len: usize, turn: impl Fn(&str) -> Result<Figures>) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..xskit_lab::rounds(9) {
        rounds.push([turn(lines[0])?, turn(lines[1])?, turn(lines[2])?]);
    }
    for (index, line) in lines.into_iter().enumerate() {
        let median =
            |figure: fn(&Figures) -> f64| median_by(&rounds, |round| figure(&round[index]));
        let ratio = |figure: fn(&Figures) -> f64| {
            median_by(&rounds, |round| figure(&round[index]) / figure(&round[0]))
        };
        println!(
            "| {len} | `{}` | {:.2} | {:.2} | {:.0} | {:.2} | {:.0} | {:.1} |",
            label(line),
            median(Figures::mpps),
            ratio(Figures::mpps),
            median(Figures::machine_nanoseconds),
            ratio(Figures::machine_nanoseconds),
            median(Figures::command_nanoseconds),
            median(Figures::percent_lost),
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let veth = VethPair::builder().ipv4(false).build()?;
    let _inside = veth.near().namespace().enter()?;
    let directory = tempfile::tempdir()?;
    let directory = directory.path();
    println!(
        "| Bytes | Command | Mpps | ÷ xskit | ns of CPU | ÷ xskit | ns in the command | % lost |\n|---|---|---|---|---|---|---|---|"
    );
    for (len, count) in [(60, 500_000), (1514, 200_000)] {
        // For another host, as on a mirror port: the stack then spends the least on what tcpdump leaves it.
        let to = Endpoint { mac: [2; 6], ..veth.near().endpoint(9) };
        let packet = udp::build(veth.far().endpoint(9), to, &vec![0; len - 42])?;
        compare(CAPTURES, len, |line| capture(&veth, line, directory, &packet, count))?;
        // This makes the file that each replay sends ten times.
        let in_file = capture(&veth, CAPTURES[0], directory, &packet, count / 4)?.handled;
        compare(REPLAYS, len, |line| replay(&veth, line, directory, 10 * in_file))?;
    }
    Ok(())
}
