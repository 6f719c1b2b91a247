//! Which packets the XDP program takes, and which it leaves to the kernel.

use std::net::{IpAddr, SocketAddr};

use xskit::packet::udp::{self, Endpoint};
use xskit::testing::VethPair;
use xskit::{Filter, Mode, Port};

use crate::rig::{HEADERS, PATIENCE, PORT, Rig, datagram, kernel_socket, payload, wait_until};

in_every_mode!(
    other_ports_stay_with_the_kernel,
    filter_all_takes_any_ethertype,
    headers_are_walked_with_care
);

fn other_ports_stay_with_the_kernel(rig: &Rig) {
    let mut port = rig.port(Filter::udp_ports([1, PORT, 65535])).open().unwrap();
    let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
    for taken in [1, PORT, 65535] {
        client.send_to(&[taken as u8; 20], (rig.near.ipv4(), taken)).unwrap();
        assert_eq!(payload(&mut port.sockets_mut()[0]), [taken as u8; 20]);
    }
    for left in [PORT - 1, PORT + 1, PORT.swap_bytes()] {
        let local = kernel_socket(&rig.near, (rig.near.ipv4(), left).into());
        client.send_to(b"for the kernel", (rig.near.ipv4(), left)).unwrap();
        assert_eq!(datagram(&local), b"for the kernel");
    }
    assert_eq!(port.sockets()[0].info().occupancy().rx, 0);
}

fn filter_all_takes_any_ethertype(rig: &Rig) {
    let mut port = rig.port(Filter::all()).open().unwrap();
    let experimental = [&rig.near.mac()[..], &rig.far.mac(), &[0x88, 0xb5], &[7; 46]].concat();
    rig.inject(std::slice::from_ref(&experimental));
    assert_eq!(
        port.sockets_mut()[0].recv_one_timeout(PATIENCE).unwrap().unwrap()[..],
        experimental
    );
}

fn headers_are_walked_with_care(rig: &Rig) {
    let insert =
        |packet: &[u8], at: usize, bytes: &[u8]| [&packet[..at], bytes, &packet[at..]].concat();
    let set = |mut packet: Vec<u8>, at: usize, byte: u8| {
        packet[at] = byte;
        packet
    };
    let v4 = rig.inbound(&[1; 30]);
    let over_ipv6 = |link: &xskit::testing::Link| Endpoint {
        mac: link.mac(),
        address: (link.ipv6(), PORT).into(),
    };
    let v6 = udp::build(over_ipv6(&rig.far), over_ipv6(&rig.near), &[2; 30]).unwrap();
    let extension = |kind| set(insert(&v6, 54, &[17, 0, 0, 0, 0, 0, 0, 0]), 20, kind);

    let left = [
        set(v4.clone(), 20, 0x20),         // a first fragment
        set(v4.clone(), 21, 1),            // a later fragment
        set(v4.clone(), 23, 6),            // TCP
        set(v4.clone(), 14, 0x4f),         // options that run over the port
        insert(&v4, 12, &[0x81, 0, 0, 5]), // a VLAN tag
        extension(44),                     // an IPv6 fragment
        v6[..60].to_vec(),                 // half a UDP header
    ];
    let taken = [
        v4.clone(),
        set(insert(&v4, 34, &[1; 8]), 14, 0x47),
        v6.clone(),
        extension(0),
        extension(60),
    ];
    let mut socket = rig.socket();
    rig.inject(&[&left[..], &taken].concat());
    for expected in taken {
        assert_eq!(socket.recv_one_timeout(PATIENCE).unwrap().unwrap()[..], expected);
    }
    assert_eq!(socket.info().occupancy().rx, 0);
}

#[test]
fn the_kernels_ipv6_datagrams_are_taken() {
    Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, |rig| {
        let mut socket = rig.socket();
        let client = kernel_socket(&rig.far, SocketAddr::new(IpAddr::V6(rig.far.ipv6()), 0));
        client.send_to(b"over six", (rig.near.ipv6(), PORT)).unwrap();
        assert_eq!(
            &socket.recv_one_timeout(PATIENCE).unwrap().unwrap()[HEADERS + 20..],
            b"over six"
        );
    });
}

/// Sends from many ports, so that the flows spread over the queues.
fn send_flows(rig: &Rig, flows: usize) {
    for _ in 0..flows {
        kernel_socket(&rig.far, (rig.far.ipv4(), 0).into())
            .send_to(b"flow", (rig.near.ipv4(), PORT))
            .unwrap();
    }
}

fn waiting(port: &Port) -> Vec<usize> {
    port.sockets().iter().map(|socket| socket.info().occupancy().rx).collect()
}

#[test]
fn a_port_hears_every_queue() {
    Rig::with_veth(VethPair::builder().queues(4), Mode::Native, |rig| {
        let port = rig.port(Filter::udp_port(PORT)).open().unwrap();
        send_flows(rig, 200);
        wait_until("all have come", || waiting(&port).iter().sum::<usize>() == 200);
        assert!(waiting(&port).len() == 4 && !waiting(&port).contains(&0), "{:?}", waiting(&port));
        assert_eq!(port.program().unwrap().statistics().unwrap().unclaimed, 0);
    });
}

#[test]
fn packets_on_a_queue_with_no_socket_are_counted_and_reach_the_kernel() {
    Rig::with_veth(VethPair::builder().queues(4), Mode::Native, |rig| {
        let local = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        let port = rig.port(Filter::udp_port(PORT)).queues([2]).open().unwrap();
        let unclaimed = || port.program().unwrap().statistics().unwrap().unclaimed as usize;
        send_flows(rig, 100);
        wait_until("each is taken or counted", || waiting(&port)[0] + unclaimed() == 100);
        assert!((1..100).contains(&unclaimed()));
        for _ in 0..unclaimed() {
            assert_eq!(datagram(&local), b"flow");
        }
        // A datagram that had gone both ways would be ahead of this one.
        let own = kernel_socket(&rig.near, (rig.near.ipv4(), 0).into());
        own.send_to(b"the last", (rig.near.ipv4(), PORT)).unwrap();
        assert_eq!(datagram(&local), b"the last");
    });
}
