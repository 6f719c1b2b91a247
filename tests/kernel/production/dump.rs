//! Copies of a live process's packets.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use xskit::dump::Listener;
use xskit::packet::udp;
use xskit::{ErrorKind, Filter};

use super::*;
use crate::allocation::allocations_in;
use crate::rig::{PATIENCE, datagram, kernel_socket, numbered, payload};
use crate::startup::assert_fails;
use crate::tool::xskit;

in_driver_modes!(a_listener_sees_both_ways_and_costs_the_socket_no_allocation);

/// Whether each went out, and its bytes.
fn next_copies(listener: &mut Listener, count: usize) -> Vec<(bool, Vec<u8>)> {
    let mut seen = Vec::new();
    wait_until("the copies have come", || {
        listener.recv(PATIENCE, |copy| seen.push((copy.is_outgoing, copy.bytes.to_vec()))).unwrap();
        seen.len() >= count
    });
    seen
}

fn a_listener_sees_both_ways_and_costs_the_socket_no_allocation(rig: &Rig) {
    assert_fails(Listener::connect(rig.near.name()), ErrorKind::InvalidInput, &["dumpable(true)"]);
    let mut port = rig.port(Filter::udp_port(PORT)).queues([0]).dumpable(true).open().unwrap();
    let socket = &mut port.sockets_mut()[0];
    let client = rig.client();
    client.send(b"before anyone listens").unwrap();
    payload(socket);
    let mut listeners = [(); 4].map(|()| Listener::connect("near0").unwrap());
    assert_fails(Listener::connect("near0"), ErrorKind::Busy, &["busy"]);
    assert_fails(
        as_nobody(|| Listener::connect("near0")),
        ErrorKind::PermissionDenied,
        &["another user"],
    );

    let mut batch = socket.batch(8);
    let answer = rig.outbound(&numbered(20));
    client.send(&numbered(10)).unwrap();
    let turn = || {
        assert_eq!(socket.recv_timeout(&mut batch, PATIENCE).unwrap(), 1);
        socket.send_one(&answer).unwrap();
    };
    assert_eq!(allocations_in(turn), 0);
    assert_eq!(datagram(&client), numbered(20));
    for listener in &mut listeners {
        assert_eq!(
            next_copies(listener, 2),
            [(false, batch.get(0).unwrap().to_vec()), (true, answer.clone())]
        );
    }
}

#[test]
fn a_stalled_listener_loses_only_its_own_copies_and_each_is_counted() {
    Rig::with_veth(VethPair::builder().mtu(9000), Mode::Generic, |rig| {
        let port = rig.port(Filter::none()).multi_buffer().dumpable(true).open();
        let mut port = match port {
            Err(error) if error.kind() == ErrorKind::Unsupported => return crate::rig::skip(error),
            port => port.unwrap(),
        };
        let [mut stalled, mut keen] = [(); 2].map(|()| Listener::connect("near0").unwrap());
        let socket = &mut port.sockets_mut()[0];
        let count = 3000;
        let jumbo = |number: u32| rig.outbound(&number.to_be_bytes().repeat(2200));
        for first in (0..count).step_by(100) {
            let mut expected = Vec::new();
            for number in first..first + 100 {
                socket.send_one(&jumbo(number)).unwrap();
                expected.push((true, jumbo(number)));
            }
            // Not `assert_eq`, which would print megabytes.
            assert!(next_copies(&mut keen, 100) == expected, "from packet {first} on");
        }
        let mut seen = 0;
        wait_until("each is seen or counted", || {
            let whole = stalled.recv(Duration::ZERO, |copy| assert_eq!(copy.len, copy.bytes.len()));
            seen += whole.unwrap() as u64;
            seen + stalled.lost() == u64::from(count)
        });
        assert!(seen > 0 && stalled.lost() > 0 && keen.lost() == 0);

        // Closing does not wait for a listener that has stopped reading.
        for number in 0..100 {
            socket.send_one(&jumbo(number)).unwrap();
        }
        drop(port);
    });
}

#[test]
fn the_tool_filters_follows_a_take_over_and_writes_what_libpcap_reads() {
    with_queues(2, |rig| {
        let Some(old) = udp_server(rig, PORT, &[], Mode::Native) else { return };
        let directory = tempfile::tempdir().unwrap();
        let load = load(rig, PORT);
        let file = directory.path().join("both.pcapng");
        let start = |more: &str| {
            let mut dump =
                Example::of(xskit(&format!("dump -i near0 {more} --filter")).arg("udp port 4444"));
            assert!(
                dump.next_message()
                    .contains(&format!("listening to process {} of user 0", old.id()))
            );
            dump
        };
        let mut recording = start(&format!("-w {}", file.display()));
        let printing = start("--count 2");
        // More listeners come and go than there are places for.
        for _ in 0..5 {
            drop(start(""));
        }
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), 4444).into());
        let ask = |number| {
            client.send_to(&numbered(number), (rig.near.ipv4(), PORT)).unwrap();
            assert_eq!(datagram(&client), numbered(number));
        };
        ask(1);
        let (lines, _) = printing.finish(0);
        let lines: Vec<_> = lines.lines().map(|line| line.split_once(' ').unwrap().1).collect();
        let near = "198.18.0.1:7777";
        let far = "198.18.0.2:4444";
        assert_eq!(
            lines,
            [
                format!("in  {far} > {near} UDP, 61 bytes"),
                format!("out {near} > {far} UDP, 61 bytes")
            ]
        );

        let new = udp_server(rig, PORT, &["--take-over"], Mode::Native).unwrap();
        old.finish(0);
        while !recording.next_message().contains(&format!("listening to process {}", new.id())) {}
        ask(2);
        assert_flawless(load);
        new.signal(Signal::SIGTERM);
        let closed = format!("process {} has closed", new.id());
        while !recording.next_message().contains(&closed) {}
        recording.signal(Signal::SIGINT);
        let (_, summary) = recording.finish(0);
        assert!(summary.contains("dump: 4 packets"), "{summary}");
        let mut read = pcap::Capture::from_file(&file).unwrap();
        for number in [1, 1, 2, 2] {
            assert_eq!(
                udp::parse(read.next_packet().unwrap().data).unwrap().payload,
                numbered(number)
            );
        }
    });
}

#[test]
fn a_listener_that_is_behind_when_the_port_closes_has_each_packet_or_its_count() {
    with_queues(1, |rig| {
        let mut port = rig.port(Filter::none()).dumpable(true).open().unwrap();
        let mut listener = Listener::connect("near0").unwrap();
        // More than the connection holds, and less than the process keeps for a listener.
        let count = 900;
        let packet = rig.outbound(&[0; 1400]);
        for _ in 0..count {
            port.sockets_mut()[0].send_one(&packet).unwrap();
        }
        drop(port);
        let mut seen = 0;
        wait_until("the process has gone", || {
            seen += listener.recv(Duration::ZERO, |_| {}).unwrap() as u64;
            listener.processes().is_empty()
        });
        assert_eq!(seen + listener.lost(), count);
    });
}

#[test]
fn a_dump_that_ends_while_it_is_behind_has_each_packet_written_or_counted() {
    with_queues(1, |rig| {
        let mut port = rig.port(Filter::none()).dumpable(true).open().unwrap();
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("behind.pcapng");
        let mut duration = Duration::from_secs(1);
        // Its time is to run out while it is stopped. A busy machine needs a longer one for that.
        let dump = loop {
            let start = Instant::now();
            let line = format!("dump -i near0 --duration {}", duration.as_secs());
            let mut dump = Example::of(xskit(&line).arg("-w").arg(&file));
            assert!(dump.next_message().contains("listening to process"));
            dump.signal(Signal::SIGSTOP);
            if start.elapsed() < duration / 2 {
                break dump;
            }
            duration *= 2;
        };
        let count = 3000;
        let packet = rig.outbound(&[0; 1400]);
        for _ in 0..count {
            port.sockets_mut()[0].send_one(&packet).unwrap();
        }
        thread::sleep(duration);
        dump.signal(Signal::SIGCONT);

        let (_, summary) = dump.finish(0);
        let (before, _) = summary.split_once(" copies lost").unwrap();
        let lost: u64 = before.rsplit(' ').next().unwrap().parse().unwrap();
        let mut capture = pcap::Capture::from_file(&file).unwrap();
        let mut written = 0;
        while capture.next_packet().is_ok() {
            written += 1;
        }
        assert_eq!(written + lost, count, "{summary}");
    });
}
