//! What `l2fwd` does to checksums and counts between two interfaces, and what the receivers time.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use xskit::Mode;
use xskit::packet::udp;
use xskit::testing::Link;

use super::{bridge, spawn};
use crate::rig::{HEADERS, PATIENCE, PORT, Rig, datagram, ip, kernel_socket, skip};
use crate::sharing::with_two_links;

/// The kernels at the two ends exchange a datagram of `len` bytes and a TCP stream, with the checksums
/// that veth leaves unfinished.
pub fn assert_kernels_talk(left: &Link, right: &Link, len: usize) {
    let bytes: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
    let server = kernel_socket(right, (right.ipv4(), 0).into());
    let client = kernel_socket(left, (left.ipv4(), 0).into());
    client.send_to(&bytes, server.local_addr().unwrap()).unwrap();
    let mut received = vec![0; len];
    server.recv(&mut received).expect("the datagram");
    assert!(received == bytes);

    let listener = right.namespace().run(|| TcpListener::bind((right.ipv4(), 0))).unwrap().unwrap();
    let connect = || TcpStream::connect_timeout(&listener.local_addr().unwrap(), PATIENCE);
    left.namespace().run(connect).unwrap().unwrap().write_all(&bytes).unwrap();
    let (mut stream, _) = listener.accept().unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    received.clear();
    stream.read_to_end(&mut received).unwrap();
    assert!(received == bytes);
}

#[test]
fn kernels_talk_through_l2fwd_and_a_damaged_datagram_stays_damaged() {
    with_two_links(|left, right| {
        let rig = between_links(left);
        let _tool = bridge(&rig, "left0", "right0", "");
        assert_kernels_talk(left, right, 1400);

        let server = kernel_socket(right, (right.ipv4(), PORT).into());
        let build = |payload| udp::build(left.endpoint(PORT), right.endpoint(PORT), payload);
        let mut damaged = build(b"damaged").unwrap();
        damaged[HEADERS] ^= 1;
        rig.inject(&[damaged, build(b"intact!").unwrap()]);
        assert_eq!(datagram(&server), b"intact!");
    });
}

#[test]
fn a_bridge_counts_the_packets_of_both_interfaces() {
    with_two_links(|left, right| {
        let rig = between_links(left);
        let mut tool = bridge(&rig, "left0", "right0", "--json --filter udp");
        for (from, to, count) in [(left, right, 3), (right, left, 2)] {
            let server = kernel_socket(to, (to.ipv4(), PORT).into());
            let packet = udp::build(from.endpoint(PORT), to.endpoint(PORT), b"across").unwrap();
            let towards_bridge = Rig::between(rig.near.clone(), from.clone(), Mode::Native);
            towards_bridge.inject(&vec![packet; count]);
            for _ in 0..count {
                assert_eq!(datagram(&server), b"across");
            }
        }
        tool.interrupt();
        let summary = tool.summary();
        assert_eq!(summary["packets"], 5, "{summary}");
        assert_eq!(summary["queues"], 2 * rig.near.device().unwrap().rx_queues(), "{summary}");
    });
}

#[test]
fn kernels_talk_through_l2fwd_with_jumbo_frames() {
    with_two_links(|left, right| {
        let rig = between_links(left);
        for name in ["left0", "right0"] {
            ip(&rig.near, &format!("link set {name} mtu 9000"));
        }
        left.set_mtu(9000).unwrap();
        right.set_mtu(9000).unwrap();
        let tool = bridge(&rig, "left0", "right0", "--multi-buffer");
        if tool.messages.contains("this kernel has no multi-buffer") {
            return skip("this kernel has no multi-buffer sockets");
        }
        assert_kernels_talk(left, right, 8001);
    });
}

#[test]
fn kernels_talk_through_l2fwd_in_a_tunnel() {
    with_two_links(|left, right| {
        let mut inner = Vec::new();
        for (host, end, other) in [(1, left, right), (2, right, left)] {
            let remote = other.ipv4();
            let add =
                format!("ip link add top0 type vxlan id 5 dstport 4789 remote {remote} udpcsum");
            if let Err(complaint) = crate::rig::try_command(end.namespace(), &add) {
                return skip(complaint);
            }
            ip(end, &format!("address add 192.0.2.{host}/24 dev top0"));
            ip(end, "link set top0 up");
            inner.push(Link::existing(end.namespace().clone(), "top0").unwrap());
        }
        let _tool = bridge(&between_links(left), "left0", "right0", "");
        assert_kernels_talk(&inner[0], &inner[1], 1000);
    });
}

/// A rig from this namespace's `left0` to `left`.
fn between_links(left: &Link) -> Rig {
    let here = xskit::testing::Namespace::open("/proc/thread-self/ns/net").unwrap();
    Rig::between(Link::existing(here, "left0").unwrap(), left.clone(), Mode::Native)
}

#[test]
fn what_l2fwd_sends_back_has_its_checksum_finished() {
    Rig::with(Mode::Native, |rig| {
        let _tool = spawn(rig, "l2fwd", Some("udp")).ready();
        let open = || xskit::Port::builder(rig.far.name(), "udp".parse().unwrap()).open();
        let mut far = rig.far.namespace().run(open).unwrap().unwrap();
        rig.client().send(b"there and back").unwrap();
        let packet = far.sockets_mut()[0].recv_one_timeout(PATIENCE).unwrap().unwrap();
        let mut bytes = packet.to_vec();
        assert!(xskit::packet::ip::Editor::new(&mut bytes).unwrap().has_valid_checksums());
    });
}

/// One packet spans no time, however long the tool has waited for it. Two batches span some.
#[test]
fn the_rate_is_from_the_first_packet_to_the_last() {
    Rig::with(Mode::Native, |rig| {
        for (command, count) in [("rxdrop", 1), ("rxdrop", 2), ("l2fwd", 1), ("l2fwd", 2)] {
            let line = format!("{command} --json --batch 1 --count {count}");
            let mut tool = spawn(rig, &line, Some("udp")).ready();
            rig.inject(&vec![rig.inbound(&[0; 18]); count]);
            let summary = tool.summary();
            assert_eq!(summary["packets"], count);
            assert_eq!(summary["seconds"] == 0.0, count == 1, "{summary}");
        }
    });
}
