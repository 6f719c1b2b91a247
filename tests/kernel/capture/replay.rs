//! `xskit replay`.

use std::fs;
use std::io::{Read, Write};
use std::process::Command;

use nix::pty::{OpenptyResult, openpty};
use serde_json::Value;
use tempfile::tempdir;
use xskit::Mode;
use xskit::testing::VethPair;

use super::{Tool, packets_in, pcap_of};
use crate::rig::{Rig, datagram, numbered, skip};

in_every_mode!(each_loop_arrives_whole_and_in_order);

pub fn traffic(rig: &Rig, count: u32) -> Vec<Vec<u8>> {
    (0..count).map(|number| rig.outbound(&numbered(number))).collect()
}

pub fn sent(summary: &[u8]) -> u64 {
    serde_json::from_slice::<Value>(summary).unwrap()["packets"].as_u64().unwrap()
}

fn each_loop_arrives_whole_and_in_order(rig: &Rig) {
    let directory = tempdir().unwrap();
    let client = rig.client();
    fs::write(directory.path().join("trace"), pcap_of(&traffic(rig, 40))).unwrap();
    let mut tool =
        Tool::spawn(rig, directory.path(), "replay trace --loop 3 --timing --json", None);
    assert_eq!(sent(&tool.ends(0, &[])), 120);
    for number in 0..120 {
        assert_eq!(datagram(&client), numbered(number % 40));
    }
}

#[test]
fn pacing_never_runs_ahead() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let mut file = pcap_of(&traffic(rig, 1));
        let mut later = file[24..].to_vec();
        later[4..8].copy_from_slice(&200_000_u32.to_ne_bytes());
        file.extend(later);
        fs::write(directory.path().join("trace"), file).unwrap();
        for (more, least) in [
            ("--timing --loop 2", 0.4),
            ("--speed 0.5", 0.4),
            ("--pps 20 --loop 5", 0.45),
            ("--pps 0.8", 1.25),
        ] {
            let command = format!("replay trace --json {more}");
            let summary = Tool::spawn(rig, directory.path(), &command, None).summary();
            let seconds = summary["seconds"].as_f64().unwrap();
            assert!(seconds >= least, "{more}: {seconds}");
        }
    });
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let terminal = openpty(None, None);
        let Ok(OpenptyResult { master, slave }) = terminal else {
            return skip("there are no pseudo-terminals");
        };
        let path = directory.path().join("trace");
        fs::write(&path, pcap_of(&traffic(rig, 20))).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_xskit"));
        command.args(["replay", "--pps", "20", "-i", rig.near.name()]).arg(path);
        let output = command.env("TERM", "xterm").env_remove("NO_COLOR").stderr(slave).output();
        assert!(output.unwrap().stdout.starts_with(b"replay: "));
        drop(command);
        let mut drawn = Vec::new();
        // A terminal's end is an error.
        let _ = fs::File::from(master).read_to_end(&mut drawn);
        let drawn = String::from_utf8_lossy(&drawn);
        assert!(drawn.contains("% ") && drawn.contains(" left"), "{drawn}");
    });
}

#[test]
fn memory_does_not_grow_with_the_file() {
    const PACKETS: u64 = 50_000;
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let file = pcap_of(&[rig.outbound(&[0; 1400])]);
        let mut tool = Tool::spawn(rig, directory.path(), "replay - --json", None);
        let mut pipe = tool.child.stdin.take().unwrap();
        pipe.write_all(&file[..24]).unwrap();
        let mut peak_kib_after = |packets| {
            for _ in 0..packets {
                pipe.write_all(&file[24..]).unwrap();
            }
            tool.peak_kib()
        };
        let early = peak_kib_after(PACKETS / 5);
        let late = peak_kib_after(PACKETS / 5 * 4);
        assert!(late < early + 8192, "56 MB more took it from {early} to {late} KiB");
        drop(pipe);
        assert_eq!(sent(&tool.ends(0, &[])), PACKETS);
    });
}

#[test]
fn what_cannot_be_sent_is_named_and_the_rest_goes() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let client = rig.client();
        let mut packets = traffic(rig, 3);
        packets.insert(1, rig.outbound(&[0; 1473]));
        let mut file = pcap_of(&packets);
        fs::write(directory.path().join("cut"), &file[..file.len() - 1]).unwrap();
        file[20..24].copy_from_slice(&127_u32.to_ne_bytes());
        fs::write(directory.path().join("radio"), &file).unwrap();

        let replay = |more| Tool::spawn(rig, directory.path(), &format!("replay {more}"), None);
        let words = ["packet 2: its 1515 bytes are too large", "skipped 1", "cut off at packet 4"];
        assert_eq!(sent(&replay("cut --json").ends(1, &words)), 2);
        assert_eq!([datagram(&client), datagram(&client)], [numbered(0), numbered(1)]);
        replay("cut radio").ends(1, &["radio: packet 1", "IEEE802_11_RADIOTAP"]);
        replay("absent").ends(1, &["absent: No such file"]);
        replay("cut --pps 5 --timing").ends(2, &["cannot be used"]);
        let mut tool = replay("- --loop 2");
        tool.child.stdin.take().unwrap().write_all(&pcap_of(&packets)).unwrap();
        tool.ends(1, &["cannot read a pipe twice"]);
    });
}

#[test]
fn ctrl_c_ends_a_silent_pipe_and_an_endless_loop() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let client = rig.client();
        let file = pcap_of(&traffic(rig, 2));
        let mut tool = Tool::spawn(rig, directory.path(), "replay - --json", None);
        tool.child.stdin.as_mut().unwrap().write_all(&file).unwrap();
        assert_eq!([datagram(&client), datagram(&client)], [numbered(0), numbered(1)]);
        tool.interrupt();
        assert_eq!(sent(&tool.ends(0, &[])), 2);

        fs::write(directory.path().join("trace"), file).unwrap();
        let command = "replay trace --loop 0 --pps 200 --json";
        let mut tool = Tool::spawn(rig, directory.path(), command, None);
        for number in 0..5 {
            assert_eq!(datagram(&client), numbered(number % 2));
        }
        tool.interrupt();
        assert!(sent(&tool.ends(0, &[])) >= 5);
    });
}

#[test]
fn ctrl_c_ends_a_compressed_pipe_that_is_silent_in_mid_stream() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let client = rig.client();
        let mut tool = Tool::spawn(rig, directory.path(), "replay - --json", None);
        let pipe = tool.child.stdin.take().unwrap();
        let mut gzip = flate2::write::GzEncoder::new(pipe, flate2::Compression::fast());
        gzip.write_all(&pcap_of(&traffic(rig, 60))).unwrap();
        gzip.flush().unwrap();
        for number in 0..60 {
            assert_eq!(datagram(&client), numbered(number));
        }
        tool.interrupt();
        assert_eq!(tool.summary()["packets"], 60);
    });
}

#[test]
fn jumbo_frames_are_replayed_and_captured_whole() {
    Rig::with_veth(VethPair::builder().mtu(9000), Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let payload = |len: usize| (0..len).map(|at| (at % 251) as u8).collect::<Vec<_>>();
        let packets = [8972, 18, 3799, 5000].map(|len| rig.outbound(&payload(len)));
        fs::write(directory.path().join("trace"), pcap_of(&packets)).unwrap();
        let line = "capture -w out --count 4 --multi-buffer";
        let at_far_end = || Tool::spawn_on(&rig.far, rig.mode, directory.path(), line, Some("udp"));
        let mut capture = rig.far.namespace().run(at_far_end).unwrap().ready();
        if capture.messages.contains("this kernel has no multi-buffer sockets") {
            return skip("this kernel has no multi-buffer sockets");
        }
        Tool::spawn(rig, directory.path(), "replay trace --multi-buffer", None).ends(0, &[]);
        capture.ends(0, &["4 packets"]);
        assert!(packets_in(&directory.path().join("out")) == packets);
    });
}
