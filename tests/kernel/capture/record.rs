//! `xskit capture`.

use std::fs;
use std::io::Read;
use std::path::Path;

use nix::mount::{MsFlags, mount, umount};
use nix::sched::{CloneFlags, unshare};
use pcap_file::pcapng::blocks::interface_statistics::InterfaceStatisticsOption as Statistic;
use pcap_file::pcapng::{Block, PcapNgReader};
use tempfile::tempdir;
use xskit::Mode;
use xskit::testing::VethPair;

use super::{Tool, packets_in};
use crate::rig::{Rig, in_own_process, kernel_socket, numbered, wait_until};
use crate::settings::deferral;

in_every_mode!(a_file_holds_exactly_the_count);

pub fn capture(rig: &Rig, directory: &Path, more: &str) -> Tool {
    Tool::spawn(rig, directory, &format!("capture {more}"), Some("udp dst port 7777")).ready()
}

pub fn traffic(rig: &Rig, count: u32) -> Vec<Vec<u8>> {
    (0..count).map(|number| rig.inbound(&numbered(number))).collect()
}

/// The packets written and dropped, by the statistics block that ends the file.
pub fn statistics(path: &Path) -> (u64, u64) {
    let mut reader = PcapNgReader::new(fs::File::open(path).unwrap()).unwrap();
    let mut last = None;
    while let Some(block) = reader.next_block() {
        last = Some(block.unwrap().0.into_owned());
    }
    let Some(Block::InterfaceStatistics(block)) = last else { panic!("it ends in {last:?}") };
    match block.options[..] {
        [.., Statistic::IsbUsrDeliv(written), Statistic::IsbIfDrop(dropped)] => (written, dropped),
        _ => panic!("{block:?}"),
    }
}

fn a_file_holds_exactly_the_count(rig: &Rig) {
    let directory = tempdir().unwrap();
    let packets = traffic(rig, 60);
    let path = directory.path().join("out");
    fs::write(&path, [0xff; 50_000]).unwrap();
    let mut tool = capture(rig, directory.path(), "-w out --count 50");
    rig.inject(&packets);
    assert!(tool.ends(0, &["do not reach the kernel", "50 packets", " 0 dropped"]).is_empty());
    assert_eq!(packets_in(&path), packets[..50]);
    assert_eq!(statistics(&path), (50, 0));
}

/// These settings are those of coalescing, so that is the default.
#[test]
fn interrupts_are_deferred_with_the_default_way_to_wait() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let mut tool = capture(rig, directory.path(), "-w out --count 1 --defer-interrupts");
        wait_until("interrupts are deferred", || deferral(&rig.near) == [2, 20_000]);
        rig.inject(&traffic(rig, 1));
        tool.ends(0, &["1 packet"]);
        assert_eq!(deferral(&rig.near), [0, 0]);
    });
}

#[test]
fn ctrl_c_leaves_a_pcap_of_every_queue() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let path = directory.path().join("out.pcap");
        let mut tool = capture(rig, directory.path(), "-w out.pcap --snaplen 44");
        // Each flow hashes to a queue of its own choosing.
        for _ in 0..40 {
            let flow = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
            flow.send_to(b"abcd", (rig.near.ipv4(), 7777)).unwrap();
        }
        wait_until("all are written", || path.metadata().unwrap().len() == 24 + 40 * (16 + 44));
        tool.interrupt();
        tool.ends(0, &["2 queues", "40 packets"]);
        let packets = packets_in(&path);
        assert!(packets.len() == 40 && packets.iter().all(|packet| packet[42..] == *b"ab"));
    });
}

#[test]
fn drops_are_counted_in_the_summary_and_the_file() {
    const SENT: u64 = 5000;
    Rig::with(Mode::Generic, |rig| {
        let directory = tempdir().unwrap();
        let mut tool = capture(rig, directory.path(), "-w out");
        tool.while_stopped(|| {
            rig.inject(&vec![rig.inbound(&[0; 18]); SENT as usize]);
            rig.assert_ping_works();
        });
        tool.interrupt();
        tool.ends(0, &["dropped by the kernel"]);
        let (written, dropped) = statistics(&directory.path().join("out"));
        assert_eq!(written + dropped, SENT);
        assert!(tool.messages.contains(&format!(" s, {dropped} dropped")), "{}", tool.messages);
    });
}

#[test]
fn a_stalled_reader_costs_counted_packets_and_no_more() {
    const SENT: u64 = 14_000;
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let mut tool = capture(rig, directory.path(), "-w -");
        // More than the backlog holds, in bursts that the socket's ring takes.
        for _ in 0..SENT / 500 {
            rig.inject(&vec![rig.inbound(&[0; 1400]); 500]);
            rig.assert_ping_works();
        }
        let path = directory.path().join("out");
        let mut pipe = tool.child.stdout.take().unwrap();
        let mut file = fs::File::create(&path).unwrap();
        std::io::copy(&mut pipe.by_ref().take(16 << 20), &mut file).unwrap();
        tool.interrupt();
        std::io::copy(&mut pipe, &mut file).unwrap();
        tool.ends(0, &["the output fell behind"]);
        let (written, dropped) = statistics(&path);
        assert_eq!(packets_in(&path).len() as u64, written);
        assert_eq!(written + dropped, SENT);
    });
}

#[test]
fn a_full_disk_leaves_whole_packets() {
    let in_own_mounts = |rig: &Rig| {
        const NONE: Option<&str> = None;
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
        let directory = tempdir().unwrap();
        let packets = traffic(rig, 600);
        let disk = directory.path();
        mount(Some("tmpfs"), disk, Some("tmpfs"), MsFlags::empty(), Some("size=64k")).unwrap();
        for name in ["out.pcap", "out.pcapng"] {
            let mut tool = capture(rig, disk, &format!("-w {name}"));
            let path = disk.join(name);
            rig.inject(&packets);
            tool.ends(1, &["No space left", "make room", "could not be written"]);
            let kept = packets_in(&path);
            assert!(kept.len() > 200 && packets.starts_with(&kept));
            assert!(tool.messages.contains(&format!("capture: {} packets", kept.len())));
            if name == "out.pcapng" {
                assert_eq!(statistics(&path), (kept.len() as u64, 0));
            }
            fs::remove_file(path).unwrap();
        }
        capture(rig, disk, "-w /dev/full").ends(1, &["capture: 0 packets", "No space left"]);
        umount(disk).unwrap();
    };
    in_own_process(|| Rig::with(Mode::Native, in_own_mounts));
}

#[test]
fn a_pipe_may_be_read_closed_or_ignored() {
    // Another test's child would keep the closed pipe open until its `exec`.
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let directory = tempdir().unwrap();
            let packets = traffic(rig, 600);
            let mut tool = capture(rig, directory.path(), "--count 1");
            rig.inject(&packets[..1]);
            let line = String::from_utf8(tool.ends(0, &[])).unwrap();
            assert!(
                line.ends_with(&format!("> {}:7777 UDP, 60 bytes\n", rig.near.ipv4())),
                "{line}"
            );

            let mut tool = capture(rig, directory.path(), "-w -");
            tool.child.stdout.take().unwrap().read_exact(&mut [0; 4]).unwrap();
            rig.inject(&packets[..1]);
            tool.ends(141, &["capture: 0 packets", "closed the pipe"]);

            let mut tool = capture(rig, directory.path(), "-w -");
            rig.inject(&packets);
            rig.assert_ping_works();
            tool.interrupt();
            let path = directory.path().join("piped");
            fs::write(&path, tool.ends(1, &["too slow", "could not be written"])).unwrap();
            let kept = packets_in(&path);
            assert!(!kept.is_empty() && packets.starts_with(&kept));
            assert!(tool.messages.contains(&format!("capture: {} packets", kept.len())));
        });
    });
}

#[test]
fn a_refusal_spares_an_old_file() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        fs::write(directory.path().join("old"), "precious").unwrap();
        Tool::spawn(rig, directory.path(), "capture -w old", None).ends(1, &["--filter all"]);
        for (more, code, words) in [
            ("-w old --queue 5", 1, "queue"),
            ("-w absent/out", 1, "cannot write to absent/out"),
            ("-w out.pcap.gz", 2, "| gzip"),
            ("--snaplen 0", 2, "1..=262144"),
        ] {
            capture(rig, directory.path(), more).ends(code, &[words]);
        }
        assert_eq!(fs::read(directory.path().join("old")).unwrap(), b"precious");
    });
}
