//! A running contestant, and the protocol that all of them speak.
//!
//! A contestant is a process in the near namespace. It reads its job from the `BENCH_` variables
//! set here, starts work, and answers each line on its standard input with `RX-packets: N`, the
//! number it has received so far. At the end of its input it detaches and exits. The wording is
//! testpmd's, so DPDK needs no adapter. It answers on the generator's core, since its own may be
//! overloaded.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use xskit::testing::Link;
use xskit_lab::cpu;

use crate::cases::{Entrant, Job, Program, Workload};
use crate::rig::{PORT, Rig, stranger};

const PATIENCE: Duration = Duration::from_secs(20);
/// As long as the executor coalesces by default.
const NAP: Duration = Duration::from_micros(200);

pub struct Contestant {
    child: Child,
    answers: Receiver<u64>,
    log: PathBuf,
}

fn command(rig: &Rig, program: Program) -> Result<Command> {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("peers");
    let mut command = Command::new("unshare");
    command.args(["--mount", "--propagation", "private"]).arg(sources.join("isolate"));
    match program {
        Program::Xskit => command.arg(env::current_exe()?).arg("--contestant"),
        Program::Libxdp => command.arg(rig.peers.join("libxdp")),
        Program::XskRs => command.arg(rig.peers.join("release/xsk-rs-peer")),
        Program::Dpdk => command.arg(sources.join("dpdk")),
        Program::AfPacket => command.arg(rig.peers.join("af_packet")),
        Program::Udp => command.arg(rig.peers.join("udp")),
        Program::IoUring => command.arg(rig.peers.join("io_uring")),
    };
    Ok(command)
}

/// One core for each queue, as far as they go. txpush has no generator, so it may have that core too.
fn worker_cores(rig: &Rig, job: &Job) -> String {
    let mut cores = rig.cores[1..].to_vec();
    if job.workload == Workload::Txpush {
        cores.push(rig.cores[0]);
    }
    cores.truncate(job.queues as usize);
    let words: Vec<_> = cores.iter().map(usize::to_string).collect();
    words.join(" ")
}

/// The count in a line of a contestant's output, if the line is an answer.
fn parse_answer(line: &str) -> Option<u64> {
    let (_, rest) = line.split_once("RX-packets:")?;
    rest.split_whitespace().next()?.parse().ok()
}

impl Contestant {
    /// Returns once it is at work. `packet` is what txpush sends.
    pub fn start(rig: &Rig, near: &Link, job: &Job, who: &Entrant, packet: &[u8]) -> Result<Self> {
        let packet_file = rig.scratch.path().join("packet");
        let capture = rig.scratch.path().join("capture.pcap");
        let log = rig.scratch.path().join("log");
        fs::write(&packet_file, packet)?;
        let mut command = command(rig, who.program)?;
        command
            .env("BENCH_WORKLOAD", job.workload.name())
            .env("BENCH_VARIANT", who.variant)
            .env("BENCH_INTERFACE", near.name())
            .env("BENCH_MODE", job.mode)
            .env("BENCH_WAIT", job.wait)
            .env("BENCH_NAP_MICROS", NAP.as_micros().to_string())
            .env("BENCH_DEFERS", who.defers.to_string())
            .env("BENCH_PORT", PORT.to_string())
            .env("BENCH_QUEUES", job.queues.to_string())
            .env("BENCH_BATCH", who.batch.unwrap_or(job.batch).to_string())
            .env("BENCH_CORES", worker_cores(rig, job))
            .env("BENCH_SPARE_CORE", rig.cores[0].to_string())
            .env("BENCH_STRANGER_IP", stranger(1).address.ip().to_string())
            .env("BENCH_STRANGER_MAC", stranger(1).mac.map(|byte| format!("{byte:02x}")).join(":"))
            .env("BENCH_PACKET", packet_file)
            .env("BENCH_CAPTURE", capture)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log)?);
        let mut child = near.namespace().run(|| command.spawn())??;

        let output = BufReader::new(child.stdout.take().context("no output")?);
        let (sender, answers) = mpsc::channel();
        let spare_core = rig.cores[0];
        thread::spawn(move || {
            cpu::pin(spare_core);
            for line in output.lines().map_while(Result::ok) {
                if let Some(packets) = parse_answer(&line) {
                    // Reading goes on regardless, so that a contestant can print as it exits.
                    let _ = sender.send(packets);
                }
            }
        });
        let mut contestant = Self { child, answers, log };
        contestant.received()?;
        Ok(contestant)
    }

    pub fn received(&mut self) -> Result<u64> {
        let input = self.child.stdin.as_mut().context("no input")?;
        if input.write_all(b"show port stats 0\n").is_ok()
            && let Ok(packets) = self.answers.recv_timeout(PATIENCE)
        {
            return Ok(packets);
        }
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        bail!("it gave no answer: {log}")
    }

    pub fn cpu_seconds(&self) -> f64 {
        cpu::child_seconds(self.child.id())
    }
}

impl Drop for Contestant {
    fn drop(&mut self) {
        // The end of its input tells it to exit.
        drop(self.child.stdin.take());
        let start = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(2));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
