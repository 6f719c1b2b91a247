//! However a capture ends, its file is whole and its summary is true.

use std::process::Command;
use std::time::Instant;

use nix::sys::socket::{setsockopt, sockopt};
use tempfile::tempdir;
use xskit::Mode;
use xskit::testing::VethPair;

use super::record::{capture, statistics, traffic};
use super::{Tool, packets_in};
use crate::rig::{PATIENCE, PORT, Rig, ip, kernel_socket, try_command, wait_until};

/// Through the shell, since nix knows no real-time signal.
fn signal(tool: &Tool, number: i32) {
    let line = format!("kill -{number} {}", tool.child.id());
    assert!(Command::new("/bin/sh").args(["-c", &line]).status().unwrap().success());
}

#[test]
fn each_signal_that_ends_a_process_ends_a_capture_well() {
    use libc::{SIGABRT, SIGALRM, SIGHUP, SIGQUIT, SIGSEGV, SIGTERM, SIGUSR1, SIGXCPU};
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let packets = traffic(rig, 3);
        let path = directory.path().join("out");
        for number in [
            SIGHUP,
            SIGQUIT,
            SIGTERM,
            SIGUSR1,
            SIGALRM,
            SIGXCPU,
            SIGABRT,
            SIGSEGV,
            libc::SIGRTMAX(),
        ] {
            // A harness under `nohup` or `&` would hand its ignored signals down.
            if number <= SIGQUIT && is_ignored(number) {
                continue;
            }
            let mut tool = capture(rig, directory.path(), "-w out");
            signal(&tool, libc::SIGWINCH);
            rig.inject(&packets);
            rig.assert_ping_works();
            signal(&tool, number);
            tool.ends(0, &["capture: 3 packets"]);
            assert_eq!(packets_in(&path), packets, "{number}");
            assert_eq!(statistics(&path), (3, 0), "{number}");
        }
    });
}

fn is_ignored(number: i32) -> bool {
    let line = format!("kill -{number} $$");
    Command::new("/bin/sh").args(["-c", &line]).current_dir("/proc").status().unwrap().success()
}

#[test]
fn under_nohup_it_outlasts_its_terminal() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let line = format!(
            "trap '' HUP; exec \"$0\" capture -i {} --take --filter udp -w out.pcap",
            rig.near.name()
        );
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &line, env!("CARGO_BIN_EXE_xskit")]).current_dir(directory.path());
        let mut tool = Tool::start(&mut shell).ready();
        // The kernel discards a signal that is ignored, unless it is also blocked.
        let has_sighup = |label| u64::from_str_radix(&tool.status(label), 16).unwrap() & 1 == 1;
        assert!(has_sighup("SigIgn:"));
        // The C library blocks every signal for a moment while it starts a thread.
        wait_until("SIGHUP is not blocked", || !has_sighup("SigBlk:"));
        signal(&tool, libc::SIGHUP);
        rig.inject(&traffic(rig, 1));
        wait_until("it is written", || {
            directory.path().join("out.pcap").metadata().unwrap().len() > 24
        });
        tool.interrupt();
        tool.ends(0, &["capture: 1 packet"]);
    });
}

#[test]
fn the_loss_of_its_interface_leaves_a_whole_file() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        let packets = traffic(rig, 3);
        let mut tool = capture(rig, directory.path(), "-w out.pcap");
        rig.inject(&packets);
        rig.assert_ping_works();
        ip(&rig.near, &format!("link delete {}", rig.near.name()));
        tool.ends(1, &["capture: 3 packets"]);
        assert_eq!(packets_in(&directory.path().join("out.pcap")), packets);
    });
}

#[test]
fn only_drops_before_the_last_packet_count() {
    const BURST: usize = 5000;
    Rig::with(Mode::Generic, |rig| {
        let directory = tempdir().unwrap();
        let path = directory.path().join("out");
        let overrun = |more: &str| {
            // The tool may be stopped before it has emptied the last one.
            let _ = std::fs::remove_file(&path);
            let tool = capture(rig, directory.path(), &format!("-w out {more}"));
            tool.while_stopped(|| {
                rig.inject(&vec![rig.inbound(&[0; 18]); BURST]);
                rig.assert_ping_works();
            });
            tool
        };
        let mut tool = overrun("");
        tool.interrupt();
        tool.ends(0, &["dropped by the kernel"]);
        let (held, dropped) = statistics(&path);
        for count in [1, held / 2, held] {
            overrun(&format!("--count {count}")).ends(0, &[" s, 0 dropped"]);
            assert_eq!(statistics(&path), (count, 0));
        }

        let mut tool = overrun(&format!("--count {}", held + 1));
        wait_until("the ring is empty", || path.metadata().unwrap().len() > held * 92);
        rig.inject(&traffic(rig, 1));
        tool.ends(0, &["dropped by the kernel"]);
        assert_eq!(statistics(&path), (held + 1, dropped));
    });
}

#[test]
fn packets_on_a_queue_that_was_added_meanwhile_are_counted() {
    const FLOWS: u64 = 60;
    Rig::with_veth(VethPair::builder().queues(4), Mode::Native, |rig| {
        let set_queues = |link: &xskit::testing::Link, counts: &str| {
            try_command(link.namespace(), &format!("ethtool -L {} {counts}", link.name())).unwrap();
        };
        set_queues(&rig.far, "tx 1");
        set_queues(&rig.near, "rx 1");
        let directory = tempdir().unwrap();
        let mut tool = capture(rig, directory.path(), "-w out");
        set_queues(&rig.near, "rx 4");
        set_queues(&rig.far, "tx 4");
        rig.restore_link();

        let local = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        for _ in 0..FLOWS {
            let flow = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
            flow.send_to(b"abcd", local.local_addr().unwrap()).unwrap();
        }
        rig.assert_ping_works();
        // In older kernels veth does not run the program on a new queue.
        let filters =
            xskit::diagnostics::RunningFilter::all_on(&rig.near.device().unwrap()).unwrap();
        let runs_on_new_queues = filters[0].unclaimed > 0;
        tool.interrupt();
        tool.ends(0, &["queues were added"]);
        if !runs_on_new_queues {
            assert!(tool.messages.contains("an unknown number dropped"), "{}", tool.messages);
            return;
        }
        let (written, dropped) = statistics(&directory.path().join("out"));
        assert_eq!(written + dropped, FLOWS);
    });
}

/// The kernel's socket gets what comes after the capture, so no packet may be missing from both.
#[test]
fn ending_under_traffic_loses_no_packet_uncounted() {
    for mode in [Mode::Native, Mode::Generic] {
        Rig::with(mode, |rig| {
            let directory = tempdir().unwrap();
            let path = directory.path().join("out");
            let mut tool = capture(rig, directory.path(), "-w out");
            let local = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
            local.set_nonblocking(true).unwrap();
            let client = rig.client();
            // With this, a packet that the link drops is an error.
            setsockopt(&client, sockopt::Ipv4RecvErr, &true).unwrap();
            let start = Instant::now();
            let mut sent = 0;
            let mut after_the_end = 0;
            while after_the_end < 100 {
                assert!(start.elapsed() < PATIENCE, "the capture does not end");
                if client.send(b"abcd").is_ok() {
                    sent += 1;
                    if sent == 500 {
                        tool.interrupt();
                    }
                }
                while local.recv(&mut [0; 8]).is_ok() {
                    after_the_end += 1;
                }
            }
            tool.ends(0, &[]);
            rig.assert_ping_works();
            while local.recv(&mut [0; 8]).is_ok() {
                after_the_end += 1;
            }
            let (written, dropped) = statistics(&path);
            assert_eq!(written + dropped + after_the_end, sent, "{}", tool.messages);
        });
    }
}
