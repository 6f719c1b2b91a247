//! `xskit capture` and `xskit replay`. libpcap reads and writes the files.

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
        let mut child = Command::new(env!("CARGO_BIN_EXE_xskit"))
            .args(format!("{command} -i {} {mode}", link.name()).split_whitespace())
            .args(filter.map(|filter| format!("--filter={filter}")))
            .current_dir(directory)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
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

    fn peak_kib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim().trim_end_matches(" kB").parse().unwrap()
    }

    /// Runs `work` while the tool is stopped.
    fn misses(&self, work: impl FnOnce()) {
        let pid = Pid::from_raw(self.child.id() as i32);
        kill(pid, Signal::SIGSTOP).unwrap();
        waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
        work();
        kill(pid, Signal::SIGCONT).unwrap();
    }

    /// Checks the exit code and the words on standard error, and gives standard output.
    #[track_caller]
    pub fn ends(&mut self, code: i32, words: &[&str]) -> Vec<u8> {
        wait_until("the tool ends", || self.child.try_wait().unwrap().is_some());
        self.stderr.read_to_string(&mut self.messages).unwrap();
        let (status, messages) = (self.child.wait().unwrap(), &self.messages);
        assert_eq!(status.code(), Some(code), "{messages}");
        words.iter().for_each(|words| assert!(messages.contains(words), "{words}: {messages}"));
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

/// The same, with their times.
#[track_caller]
fn records_in(path: &Path) -> Vec<(Duration, Vec<u8>)> {
    let mut file = pcap::Capture::from_file_with_precision(path, pcap::Precision::Nano).unwrap();
    let mut records = Vec::new();
    loop {
        let pcap::Packet { header: pcap::PacketHeader { ts, .. }, data } = match file.next_packet()
        {
            Err(pcap::Error::NoMorePackets) => return records,
            packet => packet.unwrap(),
        };
        records.push((Duration::new(ts.tv_sec as u64, ts.tv_usec as u32), data.to_vec()));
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
        writer.write(&pcap::Packet::new(
            &pcap::PacketHeader { ts, caplen, len: caplen + cut },
            packet,
        ));
    }
    drop(writer);
    std::fs::read(file.path()).unwrap()
}
