//! `xskit capture` and `xskit replay` beside tcpdump and tcpreplay, on a private veth pair. It needs root and
//! those two. Usage: `cargo bench --bench recording [-- ROUNDS]`

#[path = "common/cpu.rs"]
mod cpu;
#[path = "common/turns.rs"]
mod turns;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use turns::median;
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{Generator, VethPair};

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

/// Millions of packets a second; the nanoseconds of CPU for each, in the machine and in the command; and the
/// percentage lost.
type Figures = [f64; 4];

fn command(line: &str, directory: &Path) -> Command {
    let mut words =
        line.split(' ').map(|it| if it == "xskit" { env!("CARGO_BIN_EXE_xskit") } else { it });
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).current_dir(directory).stdout(Stdio::null()).stderr(Stdio::piped());
    command
}

/// The seconds that `work` takes, and those that any core is busy meanwhile.
fn measure(work: impl FnOnce() -> Result<()>) -> Result<(f64, f64)> {
    let ((cores, idle), start) = (cpu::idle_seconds()?, Instant::now());
    work()?;
    let seconds = start.elapsed().as_secs_f64();
    Ok((seconds, cores * seconds - (cpu::idle_seconds()?.1 - idle)))
}

/// The seconds of CPU of all commands that have ended.
fn commands_seconds() -> Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

fn figures(done: u64, offered: u64, seconds: f64, busy: f64, own: f64) -> Figures {
    let done = done as f64;
    let lost = 100.0 * (1.0 - done / offered as f64);
    [done / seconds / 1e6, busy / done * 1e9, own / done * 1e9, lost]
}

fn capture(
    veth: &VethPair,
    line: &str,
    directory: &Path,
    packet: &[u8],
    count: u64,
) -> Result<Figures> {
    // Else each would first spend its time on emptying the last one's file.
    let (file, earlier) = (directory.join("file.pcap"), commands_seconds()?);
    let _ = std::fs::remove_file(&file);
    let mut child = command(line, directory).spawn().context(line.to_owned())?;
    let mut messages = BufReader::new(child.stderr.take().context("no pipe")?);
    messages.read_line(&mut String::new())?;
    std::thread::sleep(START);
    let mut sending = 0.0;
    let measured = measure(|| {
        let start = Instant::now();
        Generator::start(veth.far(), packet, count, Duration::from_secs(20))?.wait()?;
        sending = start.elapsed().as_secs_f64();
        std::thread::sleep(LAST_BLOCK);
        Ok(())
    });
    kill(Pid::from_raw(child.id() as i32), Signal::SIGINT)?;
    ensure!(child.wait()?.success(), "{line} failed");
    let written = (file.metadata()?.len() - 24) / (16 + packet.len() as u64);
    Ok(figures(written.min(count), count, sending, measured?.1, commands_seconds()? - earlier))
}

fn replay(veth: &VethPair, line: &str, directory: &Path, count: u64) -> Result<Figures> {
    let (before, earlier) = (veth.far().received_packets()?, commands_seconds()?);
    let (seconds, busy) = measure(|| {
        let output = command(line, directory).output().context(line.to_owned())?;
        ensure!(output.status.success(), "{output:?}");
        Ok(())
    })?;
    let arrived = (veth.far().received_packets()? - before).min(count);
    Ok(figures(arrived, count, seconds, busy, commands_seconds()? - earlier))
}

/// `turn` measures one of `lines`. The ratios are to the first.
fn compare(lines: [&str; 3], len: usize, turn: impl Fn(&str) -> Result<Figures>) -> Result<()> {
    let round = |_| lines.into_iter().map(&turn).collect();
    let rounds: Vec<Vec<Figures>> = (0..turns::rounds(9)).map(round).collect::<Result<_>>()?;
    for (at, line) in lines.into_iter().enumerate() {
        let [mpps, nanos, own, lost] =
            [0, 1, 2, 3].map(|it| median(rounds.iter().map(|round| round[at][it])));
        let [rate, cpu] =
            [0, 1].map(|it| median(rounds.iter().map(|round| round[at][it] / round[0][it])));
        let shown = ["-i near0 ", "-Z root ", "--loop 10 ", " -w file.pcap", " file.pcap"];
        let name = shown.iter().fold(line.to_owned(), |name, part| name.replace(part, ""));
        println!(
            "| {len} | `{name}` | {mpps:.2} | {rate:.2} | {nanos:.0} | {cpu:.2} | {own:.0} | {lost:.1} |"
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let (veth, directory) = (VethPair::builder().ipv4(false).build()?, tempfile::tempdir()?);
    let (_inside, directory) = (veth.near().namespace().enter()?, directory.path());
    println!(
        "| Bytes | Command | Mpps | ÷ xskit | ns of CPU | ÷ xskit | ns in the command | % lost |\n|---|---|---|---|---|---|---|---|"
    );
    for (len, count) in [(60, 1_000_000), (1514, 400_000)] {
        // For another host, as on a mirror port: the stack then spends the least on what tcpdump leaves it.
        let to = Endpoint { mac: [2; 6], ..veth.near().endpoint(9) };
        let packet = udp::build(veth.far().endpoint(9), to, &vec![0; len - 42])?;
        compare(CAPTURES, len, |line| capture(&veth, line, directory, &packet, count))?;
        let [.., lost] = capture(&veth, CAPTURES[0], directory, &packet, count / 4)?;
        let in_file = ((count / 4) as f64 * (1.0 - lost / 100.0)).round() as u64;
        compare(REPLAYS, len, |line| replay(&veth, line, directory, 10 * in_file))?;
    }
    Ok(())
}
