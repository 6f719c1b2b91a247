//! `xskit capture` and `xskit replay`. libpcap reads and writes the files.
//!
//! This file runs the tool, and makes and reads captures. `record`, `copies`, `ending`, `rotation` and `stamps` test
//! `capture`; `replay` and `inputs` test `replay`.

mod copies;
mod ending;
mod inputs;
mod record;
mod replay;
mod rotation;
mod stamps;

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use serde_json::Value;
use xskit::Mode;
use xskit::testing::Link;

use crate::rig::{Rig, wait_until};

/// The tool, which is killed if a test fails first.
pub struct Tool {
    child: Child,
    stderr: BufReader<ChildStderr>,
    pub messages: String,
}

impl Tool {
    /// Runs `command` on the near end, in `directory`. `filter` may have spaces, and so stands alone.
    pub fn spawn(rig: &Rig, directory: &Path, command: &str, filter: Option<&str>) -> Self {
        Self::spawn_on(&rig.near, rig.mode, directory, command, filter)
    }

    pub fn spawn_on(
        link: &Link,
        mode: Mode,
        directory: &Path,
        command: &str,
        filter: Option<&str>,
    ) -> Self {
        let mode = match mode {
            Mode::Generic => "--mode generic",
            Mode::Native => "--mode native --copy",
            _ => "--zero-copy",
        };
        let mut tool = Command::new(env!("CARGO_BIN_EXE_xskit"));
        tool.args(format!("{command} -i {} {mode}", link.name()).split_whitespace());
        // `copies` has the tests of a capture without it.
        if command.starts_with("capture") {
            tool.arg("--take");
        }
        if let Some(filter) = filter {
            tool.arg(format!("--filter={filter}"));
        }
        Self::start(tool.current_dir(directory))
    }

    pub fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        Self { child, stderr, messages: String::new() }
    }

    /// Waits until the sockets are open, or the tool has failed.
    pub fn ready(mut self) -> Self {
        self.stderr.read_line(&mut self.messages).unwrap();
        self
    }

    pub fn interrupt(&self) {
        kill(Pid::from_raw(self.child.id() as i32), Signal::SIGINT).unwrap();
    }

    /// What follows `label` in the tool's `/proc/PID/status`.
    fn status(&self, label: &str) -> String {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.lines().find_map(|line| line.strip_prefix(label)).unwrap().trim().to_owned()
    }

    fn peak_kib(&self) -> u64 {
        self.status("VmHWM:").trim_end_matches(" kB").parse().unwrap()
    }

    /// Runs `work` while the tool is stopped.
    pub fn while_stopped(&self, work: impl FnOnce()) {
        let pid = Pid::from_raw(self.child.id() as i32);
        kill(pid, Signal::SIGSTOP).unwrap();
        waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
        work();
        kill(pid, Signal::SIGCONT).unwrap();
    }

    fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for a run with `--json` to succeed, and gives what it printed.
    #[track_caller]
    pub fn summary(&mut self) -> Value {
        serde_json::from_slice(&self.ends(0, &[])).unwrap()
    }

    /// Checks the exit code and the words on standard error, and gives standard output.
    #[track_caller]
    pub fn ends(&mut self, code: i32, words: &[&str]) -> Vec<u8> {
        wait_until("the tool ends", || self.has_ended());
        self.stderr.read_to_string(&mut self.messages).unwrap();
        let status = self.child.wait().unwrap();
        let messages = &self.messages;
        assert_eq!(status.code(), Some(code), "{messages}");
        for words in words {
            assert!(messages.contains(words), "{words}: {messages}");
        }
        let mut output = Vec::new();
        if let Some(mut stdout) = self.child.stdout.take() {
            stdout.read_to_end(&mut output).unwrap();
        }
        output
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Every packet of a file that must be whole.
#[track_caller]
pub fn packets_in(path: &Path) -> Vec<Vec<u8>> {
    records_in(path).into_iter().map(|(_, packet)| packet).collect()
}

/// Every packet of a file that must be whole, with its time.
#[track_caller]
fn records_in(path: &Path) -> Vec<(Duration, Vec<u8>)> {
    let mut file = pcap::Capture::from_file_with_precision(path, pcap::Precision::Nano).unwrap();
    let mut records = Vec::new();
    loop {
        let packet = match file.next_packet() {
            Err(pcap::Error::NoMorePackets) => return records,
            packet => packet.unwrap(),
        };
        // With this precision, the field for microseconds has nanoseconds.
        let time = Duration::new(packet.header.ts.tv_sec as u64, packet.header.ts.tv_usec as u32);
        records.push((time, packet.data.to_vec()));
    }
}

pub fn pcap_of(packets: &[Vec<u8>]) -> Vec<u8> {
    let records = (1_000_000..).zip(packets).map(|(micros, packet)| (micros, &packet[..], 0));
    pcap_with(pcap::Linktype::ETHERNET, records)
}

/// Each record is a time in microseconds, the bytes that were kept, and how many more there were.
fn pcap_with<'a>(
    link: pcap::Linktype,
    records: impl IntoIterator<Item = (i64, &'a [u8], u32)>,
) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = pcap::Capture::dead(link).unwrap().savefile(file.path()).unwrap();
    for (micros, packet, cut) in records {
        let ts =
            libc::timeval { tv_sec: (micros / 1_000_000) as _, tv_usec: (micros % 1_000_000) as _ };
        let caplen = packet.len() as u32;
        let header = pcap::PacketHeader { ts, caplen, len: caplen + cut };
        writer.write(&pcap::Packet::new(&header, packet));
    }
    drop(writer);
    std::fs::read(file.path()).unwrap()
}
