//! The `xskit` tool, run as a user would.

use std::collections::BTreeSet;
use std::io::BufRead;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::VethPair;
use xskit::{Filter, Mode};

use crate::capture::{Tool, pcap_of};
use crate::rig::{PATIENCE, Rig, wait_until};
use crate::settings::deferral;

in_every_mode!(
    txpush_sends_exactly_its_count,
    txpush_builds_the_packets_asked_for,
    txpush_mixes_sizes_and_flows,
    txpush_repeats_a_capture_with_the_given_address,
    rxdrop_stops_at_its_count,
    l2fwd_sends_back_with_swapped_addresses
);

pub fn xskit(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xskit"));
    command.args(arguments.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Starts a workload with `--json`, and waits until its sockets are open in the rig's mode.
fn start(rig: &Rig, workload: &str, more: &str) -> Tool {
    let line = format!("{workload} --json --duration {} {more}", PATIENCE.as_secs());
    let tool = Tool::spawn(rig, Path::new("/"), &line, None).ready();
    // Unless it is to be native, a sender in copy mode needs no program.
    let has_program = workload != "txpush" || rig.mode != Mode::Generic;
    let mode = if has_program { rig.mode.to_string() } else { "copy".to_owned() };
    assert!(tool.messages.contains(&format!("{mode} mode")), "{}", tool.messages);
    tool
}

/// Takes everything that reaches the far end.
fn far_port(rig: &Rig) -> xskit::Port {
    let options = xskit::SocketOptions::new().zero_copy(xskit::Want::Never);
    let builder =
        xskit::Port::builder(rig.far.name(), Filter::all()).umem(rig.umem()).options(options);
    let builder = builder.native(xskit::Want::Never).queues([0]);
    rig.far.namespace().run(|| builder.open()).unwrap().unwrap()
}

fn txpush_sends_exactly_its_count(rig: &Rig) {
    let mut far = far_port(rig);
    let summary = start(rig, "txpush", "--count 501 --batch 100 --size 100").summary();
    assert_eq!(summary["workload"], "txpush");
    assert_eq!(summary["packets"], 501);
    let socket = &mut far.sockets_mut()[0];
    wait_until("all have come", || socket.info().occupancy().rx >= 501);
    let mut batch = socket.batch(1024);
    assert_eq!(socket.recv(&mut batch).unwrap(), 501);
    assert!(batch.iter().all(|packet| packet.len() == 96 && packet[6..12] == rig.near.mac()));
}

fn txpush_builds_the_packets_asked_for(rig: &Rig) {
    let mut far = far_port(rig);
    let socket = &mut far.sockets_mut()[0];
    let own = rig.near.mac();
    let given = [2, 0xab, 0, 0, 0, 7];
    let far_mac = rig.far.mac().map(|byte| format!("{byte:02x}")).join(":");
    let ipv4 = "--src 192.0.2.1:65533 --dst 192.0.2.2:53 --src-mac 02:ab:00:00:00:07 --size 99";
    let ipv6 = "--dst 2001:db8::2 --pps 2k";
    let mut cases = vec![
        (ipv4, given, "192.0.2.1:65533", "192.0.2.2:53", 53, &[][..]),
        (ipv6, own, "[2001:2::1]:9", "[2001:db8::2]:9", 0, &[]),
    ];
    // A NIC at the far end would strip or drop a tag.
    if rig.mode != Mode::ZeroCopy {
        let tagged = "--vlan 300 --size 1522";
        cases.push((tagged, own, "198.19.0.1:9", "198.19.0.2:9", 1472, &[0x81, 0, 1, 44]));
    }
    for (options, mac, from, to, payload, tag) in cases {
        let options = format!("{options} --dst-mac {far_mac} --flows 3 --batch 4 --count 10");
        assert_eq!(start(rig, "txpush", &options).summary()["packets"], 10);
        for number in 0..10 {
            let mut from = Endpoint { mac, address: from.parse().unwrap() };
            from.address.set_port(from.address.port() + number % 3);
            let to = Endpoint { mac: rig.far.mac(), address: to.parse().unwrap() };
            let plain = udp::build(from, to, &vec![0; payload]).unwrap();
            let packet = socket.recv_one_timeout(PATIENCE).unwrap().unwrap();
            assert_eq!(packet[..], [&plain[..12], tag, &plain[12..]].concat(), "{options}");
        }
    }
}

/// What reaches the far end when txpush sends `count` packets there.
fn pushed(rig: &Rig, options: &str, count: usize) -> Vec<Vec<u8>> {
    let mut far = far_port(rig);
    let socket = &mut far.sockets_mut()[0];
    let far_mac = rig.far.mac().map(|byte| format!("{byte:02x}")).join(":");
    let options = format!("{options} --dst-mac {far_mac} --count {count}");
    assert_eq!(start(rig, "txpush", &options).summary()["packets"], count);
    (0..count).map(|_| socket.recv_one_timeout(PATIENCE).unwrap().unwrap().to_vec()).collect()
}

fn txpush_mixes_sizes_and_flows(rig: &Rig) {
    let options = "--size 64,200 --src 192.0.2.4/31:7000-7001 --dst 192.0.2.9:53";
    let mut lens = BTreeSet::new();
    let mut sources = BTreeSet::new();
    for packet in pushed(rig, options, 200) {
        lens.insert(packet.len());
        let datagram = udp::parse(&packet).unwrap();
        sources.insert(datagram.source.address.to_string());
    }
    assert_eq!(lens, BTreeSet::from([60, 196]));
    let flows = ["192.0.2.4:7000", "192.0.2.4:7001", "192.0.2.5:7000", "192.0.2.5:7001"];
    assert_eq!(Vec::from_iter(sources), flows);
}

fn txpush_repeats_a_capture_with_the_given_address(rig: &Rig) {
    let wanted = [rig.outbound(&[1; 300]), rig.outbound(&[2; 18])];
    let captured = wanted.clone().map(|packet| [&[2, 0, 0, 0, 9, 9], &packet[6..]].concat());
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("two.pcap");
    std::fs::write(&path, pcap_of(&captured)).unwrap();
    let sent = pushed(rig, &format!("--pcap {}", path.display()), 5);
    assert!(sent.iter().eq(wanted.iter().cycle().take(5)), "{sent:02x?}");
}

fn rxdrop_stops_at_its_count(rig: &Rig) {
    for wait in ["spin", "busy-poll", "sleep", "adaptive", "coalesce", "coalesce --delay 5000"] {
        let mut tool = start(rig, "rxdrop", &format!("--filter all --count 70 --wait {wait}"));
        rig.inject(&vec![rig.inbound(&[0; 18]); 100]);
        let summary = tool.summary();
        assert_eq!(summary["packets"], 70, "{wait}");
        assert_eq!(summary["rx_dropped"], 0, "{wait}");
    }
}

/// These settings are those of coalescing, so that is the default.
#[test]
fn rxdrop_defers_interrupts_with_its_default_way_to_wait() {
    Rig::with(Mode::Native, |rig| {
        let mut tool = start(rig, "rxdrop", "--filter all --count 1 --defer-interrupts");
        wait_until("interrupts are deferred", || deferral(&rig.near) == [2, 20_000]);
        rig.inject(&[rig.inbound(&[0; 18])]);
        assert_eq!(tool.summary()["packets"], 1);
        assert_eq!(deferral(&rig.near), [0, 0]);
    });
}

#[test]
fn a_receiver_takes_only_what_its_expression_matches() {
    Rig::with(Mode::Native, |rig| {
        let mut tool = start(rig, "rxdrop", "--filter !icmp&&(udp||arp) --count 2");
        rig.assert_ping_works();
        rig.inject(&vec![rig.inbound(&[0; 18]); 2]);
        assert_eq!(tool.summary()["packets"], 2);
    });
}

fn l2fwd_sends_back_with_swapped_addresses(rig: &Rig) {
    let mut far = far_port(rig);
    let socket = &mut far.sockets_mut()[0];
    let mut tool = start(rig, "l2fwd", "--filter all");
    for number in 0..50 {
        let mut packet = rig.inbound(&crate::rig::numbered(number));
        socket.send_one(&packet).unwrap();
        packet[..12].rotate_left(6);
        assert_eq!(socket.recv_one_timeout(PATIENCE).unwrap().unwrap()[..], packet);
    }
    tool.interrupt();
    assert_eq!(tool.summary()["packets"], 50);
}

#[test]
fn a_receiver_spares_an_interface_with_an_address() {
    Rig::with(Mode::Native, |_| {
        let refused = xskit("rxdrop -i near0 --duration 0.1").output().unwrap();
        let message = String::from_utf8_lossy(&refused.stderr);
        assert!(refused.status.code() == Some(1) && message.contains("--filter all"), "{message}");
        let mut narrow = xskit("l2fwd -i near0 --duration 0.1 --filter");
        assert!(narrow.arg("UDP dst port 53").output().unwrap().status.success());
    });
    Rig::with_veth(VethPair::builder().ipv4(false), Mode::Native, |_| {
        assert!(xskit("rxdrop -i near0 --duration 0.1").output().unwrap().status.success());
    });
}

#[test]
fn bad_arguments_are_explained() {
    Rig::with(Mode::Native, |_| {
        for (arguments, code, words) in [
            ("txpush -i near0 --size 1519", 1, "at most 1518"),
            ("txpush -i near0 --size 10", 2, "64"),
            ("txpush -i near0 --duration nan", 2, "above 0"),
            ("txpush -i near0 --batch 0", 2, "1..=4096"),
            ("txpush -i near0 --copy --zero-copy", 2, "cannot be used"),
            ("txpush -i near0 --queue 3", 1, "1 transmit"),
            ("txpush -i near0 --cores 3-1", 2, "such as 2,4-7"),
            ("txpush -i near0 --cores 1000", 1, "core 1000 does not exist"),
            ("txpush -i near0 --pps 0", 2, "above 0"),
            ("txpush -i near0 --dst ::2 --size 64", 2, "at least 66"),
            ("txpush -i near0 --src ::1 --dst 192.0.2.1", 2, "different families"),
            ("txpush -i near0 --flows 65535", 2, "lower port"),
            ("rxdrop -i near0 --size 64", 2, "unexpected argument"),
            ("probe --bind", 2, "--interface"),
            ("probe -i absent0", 1, "no such interface"),
            ("rxdrop -i absent0", 1, "no such interface"),
            ("rxdrop -i near0 --filter udp||quic", 2, "`quic` at column 6"),
        ] {
            let output = xskit(arguments).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.code() == Some(code) && message.contains(words),
                "{arguments}: {message}"
            );
        }
    });
}

#[test]
fn the_demo_reports_three_workloads() {
    Rig::with(Mode::Native, |_| {
        let output = xskit("demo --json").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let lines: Vec<Value> =
            output.stdout.lines().map(|line| line.unwrap().parse().unwrap()).collect();
        let workloads: Vec<_> =
            lines.iter().map(|line| line["workload"].as_str().unwrap()).collect();
        assert_eq!(workloads, ["rxdrop", "txpush", "l2fwd"]);
        for line in lines {
            let [packets, seconds, mpps] =
                ["packets", "seconds", "mpps"].map(|key| line[key].as_f64().unwrap());
            assert!(packets > 0.0 && (packets / seconds / 1e6 - mpps).abs() < 1e-9, "{line}");
        }
    });
}
