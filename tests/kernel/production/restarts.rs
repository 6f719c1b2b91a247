//! A UDP socket that takes over from another.

use std::io::{ErrorKind, Write};
use std::net::UdpSocket;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::sys::socket::{setsockopt, sockopt};
use xskit::{Mode, Want};

use super::*;
use crate::privilege::powerless;
use crate::rig::{datagram, kernel_socket, numbered};

in_every_mode!(the_program_stays_and_nothing_is_answered_twice);

/// Fails if the near end is found without a program meanwhile.
pub fn while_attached<T>(rig: &Rig, work: impl FnOnce() -> T) -> T {
    let link = rig.near.clone();
    let (stop, stopped) = mpsc::channel::<()>();
    let watcher = thread::spawn(move || {
        while stopped.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout) {
            assert!(link.device().unwrap().program_id().is_some(), "the program was detached");
        }
    });
    let result = work();
    drop(stop);
    watcher.join().unwrap();
    result
}

#[test]
fn a_hundred_take_overs_under_load_lose_and_repeat_nothing() {
    with_queues(2, |rig| {
        let Some(mut old) = udp_server(rig, PORT, &[], Mode::Native) else { return };
        let load = load(rig, PORT);
        let last = while_attached(rig, || {
            for _ in 0..scaled(100) {
                let new = udp_server(rig, PORT, &["--take-over"], Mode::Native).unwrap();
                std::mem::replace(&mut old, new).finish(0);
                load.await_answers(20);
            }
            old
        });
        assert_flawless(load);
        last.signal(Signal::SIGTERM);
        last.finish(0);
        rig.await_no_program();
    });
}

/// The datagrams for which this namespace's kernel sockets had no room.
fn receive_buffer_errors() -> u64 {
    let snmp = std::fs::read_to_string("/proc/thread-self/net/snmp").unwrap();
    let mut udp = snmp.lines().filter(|line| line.starts_with("Udp:")).map(str::split_whitespace);
    let names = udp.next().unwrap();
    let values = udp.next().unwrap();
    let (_, value) = names.zip(values).find(|&(name, _)| name == "RcvbufErrors").unwrap();
    value.parse().unwrap()
}

fn the_program_stays_and_nothing_is_answered_twice(rig: &Rig) {
    const ROUNDS: u32 = 2;
    let mut old = Echo::start(&builder(rig));
    // What a driver loses would use up a window.
    let window = if rig.mode == Mode::ZeroCopy { u64::MAX } else { 100 };
    let load = Load::start(&rig.far, (rig.near.ipv4(), PORT).into(), scaled(5000), window);
    let mut counters = vec![old.socket.counters()];
    let new = while_attached(rig, || {
        for _ in 0..ROUNDS {
            old.await_fast_path();
            let new = Echo::start(&builder(rig));
            counters.push(new.socket.counters());
            assert_eq!(new.socket.mode(), rig.mode);
            std::mem::replace(&mut old, new).await_end();
        }
        old
    });
    new.await_fast_path();
    let outcome = load.finish();
    // An emulated CPU can fall behind. That is counted, and the rest of the loss is the driver's.
    let overflowed =
        counters.iter().map(|counters| counters.read().drops.rx_ring_full).sum::<u64>()
            + receive_buffer_errors();
    // Past the capture, since the manual quotes it.
    let line = format!(
        "\n{ROUNDS} take-overs in {} mode: {outcome:?}, {overflowed} overflowed\n",
        rig.mode
    );
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    assert!(
        outcome.repeated == 0 && (outcome.lost == 0 || rig.mode == Mode::ZeroCopy),
        "{outcome:?}"
    );
}

#[test]
fn the_old_socket_goes_on_and_has_its_fast_path_back_if_the_new_one_never_starts() {
    with_queues(2, |rig| {
        let old = Echo::start(&builder(rig));
        let load = load(rig, PORT);
        while_attached(rig, || {
            // It fails after the old one has let go.
            let error = powerless(|| builder(rig).bind(any(PORT))).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PermissionDenied);
            old.await_fast_path();

            let slow_to_start = builder(rig).bind(any(PORT)).unwrap();
            assert_eq!((slow_to_start.mode(), old.socket.mode()), (Mode::Native, Mode::Kernel));
            assert!(lacks_fast_path(&old.socket.fallbacks(), "is taking over"));
            // More than its rings would hold.
            load.await_answers(scaled(1500).into());
            drop(slow_to_start);
            old.await_fast_path();
        });
        assert!(!lacks_fast_path(&old.socket.fallbacks(), ""));

        // The same where the failed one has put its own program in the place of the table of queues.
        let by_queue = Echo::start(&builder(rig).queues([0, 1]));
        old.await_end();
        drop(builder(rig).bind(any(PORT)).unwrap());
        by_queue.await_fast_path();
        assert_flawless(load);
    });
}

#[test]
fn whichever_process_is_killed_at_whichever_moment_the_other_serves() {
    with_queues(2, |rig| {
        let Some(mut survivor) = udp_server(rig, PORT, &["--take-over"], Mode::Native) else {
            return;
        };
        let load = Load::start(&rig.far, (rig.near.ipv4(), PORT).into(), 1000, u64::MAX);
        let port = PORT.to_string();
        let start = std::time::Instant::now();
        let spawn = || Example::spawn("udp_server", ["near0", &port, "--take-over"]).unwrap();
        let timed = spawn();
        std::mem::replace(&mut survivor, timed).finish(0);
        let whole = start.elapsed();
        // How far into a take-over a process is killed, and whether it is the new one.
        let moments = [0, 1, 3, 6].map(|tenths| [(tenths, true), (tenths, false)]);
        for &(tenths, kills_new) in moments.as_flattened() {
            let new = spawn();
            thread::sleep(whole * tenths / 10);
            new.signal(Signal::SIGSTOP);
            // Once it has greeted, it may have taken over.
            if kills_new && !new.has_message() {
                drop(new);
            } else {
                drop(std::mem::replace(&mut survivor, new));
                survivor.signal(Signal::SIGCONT);
            }
            let delivered_to_rings = || {
                let filters =
                    xskit::diagnostics::RunningFilter::all_on(&rig.near.device().unwrap()).unwrap();
                let Some(filter) = filters.first() else { return 0 };
                filter.hits.first().map_or(0, |hits| hits.saturating_sub(filter.unclaimed))
            };
            wait_until("a fast path is back", || {
                let before = delivered_to_rings();
                load.await_answers(40);
                delivered_to_rings() >= before + 20
            });
            assert_eq!(survivor.status(), None);
        }
        assert_eq!(load.finish().repeated, 0);
    });
}

#[test]
fn a_reader_that_is_behind_keeps_what_was_in_its_rings() {
    with_queues(1, |rig| {
        let old = builder(rig).queue_depth(512).bind(any(PORT)).unwrap();
        let client = rig.client();
        for number in 0..300 {
            client.send(&numbered(number)).unwrap();
        }
        rig.assert_ping_works();
        let new = builder(rig).bind(any(PORT)).unwrap();
        assert_eq!(new.try_recv(&mut []).unwrap_err().kind(), ErrorKind::WouldBlock);
        let mut batch = old.batch(7);
        while old.recv_batch(&mut batch).is_ok() {
            for mut datagram in batch.iter_mut() {
                datagram.reply();
            }
            old.send_batch(&mut batch).unwrap();
        }
        for number in 0..300 {
            assert_eq!(datagram(&client), numbered(number));
        }
        assert!(old.recv(&mut []).unwrap_err().to_string().contains("taken over"));
    });
}

#[test]
fn on_sigterm_the_server_answers_what_it_holds_on_both_paths() {
    with_queues(1, |rig| {
        let Some(server) = udp_server(rig, PORT, &[], Mode::Native) else { return };
        let clients = [rig.client(), kernel_socket(&rig.near, ([127, 0, 0, 1], 0).into())];
        clients[1].connect(("127.0.0.1", PORT)).unwrap();
        server.signal(Signal::SIGSTOP);
        for client in &clients {
            for number in 0..200 {
                client.send(&numbered(number)).unwrap();
            }
        }
        rig.assert_ping_works();
        server.signal(Signal::SIGTERM);
        server.signal(Signal::SIGCONT);
        server.finish(0);
        for client in &clients {
            let mut answers: Vec<_> = (0..200).map(|_| datagram(client)).collect();
            answers.sort();
            assert!(answers.into_iter().eq((0..200).map(numbered)));
        }
    });
}

#[test]
fn the_addresses_of_one_interface_are_taken_one_by_one_and_so_is_a_range() {
    with_queues(2, |rig| {
        let ranged = builder(rig).last_port(PORT + 300);
        let bind =
            || [builder(rig).fast_path(Want::Required).bind(any(PORT)), ranged.bind(any(PORT + 1))];
        let old = bind().map(|socket| Echo::on(socket.unwrap()));
        let loads = [load(rig, PORT), load(rig, PORT + 300)];
        let _new = while_attached(rig, || {
            let new = bind().map(|socket| Echo::on(socket.unwrap()));
            for server in old {
                server.await_end();
            }
            for server in &new {
                server.await_fast_path();
            }
            new
        });
        for load in loads {
            assert_flawless(load);
        }
    });
}

fn serve_two_ports_until_killed() {
    let builder = BlockingUdpSocket::builder("near0").replaceable(true);
    let _servers = [PORT, PORT + 1].map(|port| Echo::on(builder.bind(any(port)).unwrap()));
    eprintln!("serving");
    thread::sleep(crate::rig::PATIENCE * 10);
}

#[test]
fn a_socket_that_waits_for_the_interface_does_not_keep_a_successor_off_it() {
    let Some(old) = crate::rig::second_process(serve_two_ports_until_killed) else { return };
    with_queues(2, |rig| {
        let mut old = Example::of(&mut old());
        assert_eq!(old.next_message(), "serving\n");
        // This one has its turn first. The old program is in its way, since the successor has its link.
        let plain = Echo::on(BlockingUdpSocket::bind("near0", any(PORT + 2)).unwrap());
        let successor = Echo::start(&BlockingUdpSocket::builder("near0").take_over(true));
        let loads = [load(rig, PORT), load(rig, PORT + 2)];
        loads[0].await_answers(100);
        drop(old);
        successor.await_fast_path();
        plain.await_fast_path();
    });
}

#[test]
fn a_take_over_that_cannot_be_says_why_and_disturbs_nothing() {
    with_queues(1, |rig| {
        let old = Echo::start(&builder(rig).only_v6(false));
        let load = load(rig, PORT);
        let refusal = |result: std::io::Result<BlockingUdpSocket>, kind, words| {
            let error = result.unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
        };
        refusal(builder(rig).take_over(false).bind(any(PORT)), ErrorKind::AddrInUse, "in use");
        refusal(
            builder(rig).last_port(PORT + 1).bind(any(PORT)),
            ErrorKind::AddrInUse,
            "`replaceable(true)`",
        );
        refusal(builder(rig).only_v6(true).bind(any(PORT)), ErrorKind::InvalidInput, "only_v6");
        let builder = builder(rig);
        refusal(as_nobody(|| builder.bind(any(PORT))), ErrorKind::PermissionDenied, "another user");
        assert_eq!(old.socket.statistics().unwrap().rx_via_kernel, 0);
        refusal(builder.native(Want::Never).bind(any(PORT)), ErrorKind::Unsupported, "native mode");
        old.await_fast_path();
        assert_flawless(load);
    });
}

/// This plays systemd, which keeps the socket across restarts.
#[test]
fn an_activated_socket_loses_nothing_in_a_restart_or_a_take_over() {
    with_queues(2, |rig| {
        let Some(path) = Example::path("udp_server") else { return };
        let socket = UdpSocket::bind(any(PORT)).unwrap();
        // As in the manual's socket unit. Under an XDP program the default holds fewer than the load leaves unanswered.
        setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20)).unwrap();
        let activate = |flag: &str| {
            let script =
                format!("exec 3<&0; LISTEN_FDS=1 LISTEN_PID=$$ exec \"$0\" near0 1 {flag}");
            let passed: OwnedFd = socket.as_fd().try_clone_to_owned().unwrap();
            let mut server =
                Example::of(Command::new("sh").args(["-c", &script]).arg(&path).stdin(passed));
            assert!(server.next_message().contains("native mode"));
            server
        };
        let first = activate("");
        let load = load(rig, PORT);
        load.await_answers(100);
        first.signal(Signal::SIGTERM);
        first.finish(0);
        let second = activate("");
        load.await_answers(100);
        let _third = activate("--take-over");
        second.finish(0);
        load.await_answers(100);
        assert_flawless(load);
    });
}

#[test]
fn a_connected_socket_is_taken_over_again_and_again_with_its_peer() {
    with_queues(1, |rig| {
        let first = builder(rig).bind(([0; 4], PORT).into()).unwrap();
        let client = rig.client();
        first.connect(client.local_addr().unwrap()).unwrap();
        let _all = [b"second", b"third!"].map(|payload| {
            let next = builder(rig).bind(([0; 4], PORT).into()).unwrap();
            next.send(payload).unwrap();
            assert_eq!(datagram(&client), payload);
            next
        });
    });
}
