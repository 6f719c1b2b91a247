//! `xskit capture` into a series of files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::mount::{MsFlags, mount, umount};
use nix::sched::{CloneFlags, unshare};
use tempfile::tempdir;
use xskit::Mode;

use super::packets_in;
use super::record::{capture, statistics, traffic};
use crate::rig::{Rig, wait_until};

fn files(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap();
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

#[test]
fn no_file_passes_the_size_and_only_this_runs_oldest_are_deleted() {
    Rig::with(Mode::Native, |rig| {
        for ending in ["pcap", "pcapng"] {
            let directory = tempdir().unwrap();
            let packets = traffic(rig, 200);
            let run = |more: &str| {
                let flags = format!("-w a.b.{ending} --rotate-size 5k --count 200 {more}");
                let mut tool = capture(rig, directory.path(), &flags);
                rig.inject(&packets);
                tool.ends(0, &["200 packets"]);
                files(directory.path())
            };
            let all = run("");
            assert!(all.len() > 3 && all[0].ends_with(format!("a.b-000001.{ending}")), "{all:?}");
            assert!(all.iter().flat_map(|file| packets_in(file)).eq(packets.iter().cloned()));
            let sizes: Vec<_> = all.iter().map(|file| file.metadata().unwrap().len()).collect();
            assert!(sizes.iter().all(|&size| size <= 5000) && sizes[0] > 4000, "{sizes:?}");

            let more = run("--max-files 2");
            let (old, new) = more.split_at(all.len());
            assert!(old == all && new.len() == 2, "{more:?}");
            assert!(new[1].ends_with(format!("a.b-{:06}.{ending}", 2 * all.len())));
            assert!(packets.ends_with(&[packets_in(&new[0]), packets_in(&new[1])].concat()));
            if ending == "pcapng" {
                assert_eq!(statistics(&new[1]), (packets_in(&new[1]).len() as u64, 0));
            }
        }
    });
}

#[test]
fn a_file_that_is_old_enough_gets_no_more() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let packets = traffic(rig, 3);
        let mut tool = capture(rig, directory.path(), "-w out.pcap --rotate-time 0.01");
        for (number, packet) in packets.chunks(1).enumerate() {
            rig.inject(packet);
            let is_written = |file: &PathBuf| file.metadata().unwrap().len() > 24;
            wait_until("it is written", || {
                files(directory.path()).get(number).is_some_and(is_written)
            });
            // The file is then older than --rotate-time.
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        tool.interrupt();
        tool.ends(0, &["3 packets"]);
        assert!(files(directory.path()).iter().map(|file| packets_in(file)).eq(packets.chunks(1)));
    });
}

#[test]
fn room_for_the_files_that_are_kept_is_enough() {
    Rig::with(Mode::Native, |rig| {
        const NONE: Option<&str> = None;
        let directory = tempdir().unwrap();
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
        // A page for each of two files.
        let size = Some("nr_blocks=2");
        mount(Some("tmpfs"), directory.path(), Some("tmpfs"), MsFlags::empty(), size).unwrap();

        let flags = "-w out --rotate-size 4k --max-files 2 --count 200";
        let mut tool = capture(rig, directory.path(), flags);
        rig.inject(&traffic(rig, 200));
        tool.ends(0, &["200 packets"]);
        assert_eq!(files(directory.path()).len(), 2);
        umount(directory.path()).unwrap();
    });
}

#[test]
fn what_cannot_be_rotated_is_refused() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        for (more, code, words) in [
            ("--rotate-time 1", 2, "--write"),
            ("-w - --rotate-time 1", 2, "cannot be rotated"),
            ("-w out --max-files 3", 2, "--rotate-size"),
            ("-w out --rotate-size 100", 2, "100M"),
            ("-w out --rotate-size 1M --queue 5", 1, "queue"),
            ("-w absent/out --rotate-size 1M", 1, "cannot write to absent/out"),
        ] {
            capture(rig, directory.path(), more).ends(code, &[words]);
        }
        assert!(files(directory.path()).is_empty());
    });
}

/// The statistics never fit, so packets must make way at the rotation, and none again at the end.
#[test]
fn a_file_that_is_full_when_it_rotates_stays_whole() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let packets = vec![rig.inbound(&[0; 18]); 5];
        let mut tool = capture(rig, directory.path(), "-w out --rotate-time 0.5");
        let file = directory.path().join("out-000001");
        wait_until("it has its header", || file.metadata().unwrap().len() > 0);
        let full = file.metadata().unwrap().len() + 5 * 92;
        let limit = format!("--fsize={}", full + 8);
        let pid = tool.child.id().to_string();
        assert!(Command::new("prlimit").args([&limit, "--pid", &pid]).status().unwrap().success());
        tool.while_stopped(|| {
            rig.inject(&packets);
            rig.assert_ping_works();
        });
        wait_until("it is full", || file.metadata().unwrap().len() == full);
        // The file is then older than --rotate-time. A packet that came sooner would overfill it instead.
        std::thread::sleep(std::time::Duration::from_millis(500));
        rig.inject(&packets[..1]);
        tool.ends(1, &["capture: 4 packets", "make room"]);
        assert_eq!(packets_in(&file), packets[..4]);
        assert_eq!(files(directory.path()), [file]);
    });
}
