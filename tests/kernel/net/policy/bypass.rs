//! A socket that has chosen to skip the firewall.

use std::io::ErrorKind;

use xskit::Want;
use xskit::net::BlockingUdpSocket;
use xskit::net::quinn::QuinnSocket;

use super::{
    arrives, assert_fast, await_fast, await_obstacle, configure, nft_chain, send_segments,
    with_programs,
};
use crate::net::{builder, builder_of};
use crate::rig::{PATIENCE, PORT, Rig, datagram, ip, kernel_socket, wait_until};

fn bind(rig: &Rig) -> BlockingUdpSocket {
    let builder = builder_of(rig).bypass_firewall(true).fast_path(Want::Required);
    let socket: BlockingUdpSocket = builder.bind(([0; 8], PORT).into()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

#[test]
fn it_skips_rules_and_qdiscs_and_never_ipsec() {
    with_programs(&["nft", "tc"], |rig| {
        configure(rig, &nft_chain("inet", "input", "udp dport 7777 drop"));
        configure(rig, &nft_chain("inet", "output", "udp sport 7777 drop"));
        configure(rig, "tc qdisc add dev near0 root tbf rate 1mbit burst 9999 limit 9999");
        let socket = bind(rig);
        assert_fast(rig, &socket);

        // The kernel drops each datagram before it would have resolved this neighbour.
        ip(&rig.far, "address add 198.18.0.7/24 dev far0");
        let stranger = kernel_socket(&rig.far, ([198, 18, 0, 7], 0).into());
        wait_until("the neighbour is known", || {
            match socket.send_to(b"x", stranger.local_addr().unwrap()) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => false,
                sent => sent.unwrap() == 1,
            }
        });
        assert_eq!(datagram(&stranger), b"x");

        configure(
            rig,
            "ip xfrm policy add src 0.0.0.0/0 dst 0.0.0.0/0 proto udp dir in tmpl proto esp",
        );
        await_obstacle(&socket, "IPsec policy");
        configure(rig, "nft flush ruleset");
        assert!(!arrives(rig, &socket, &rig.client()));
    });
}

#[test]
fn ipsec_holds_where_a_skipped_rule_would_have_set_its_mark() {
    with_programs(&["nft"], |rig| {
        configure(
            rig,
            "ip xfrm policy add src 0.0.0.0/0 dst 0.0.0.0/0 dir out mark 9 tmpl proto esp",
        );
        let socket = bind(rig);
        assert_fast(rig, &socket);
        configure(rig, &nft_chain("inet", "output", "udp sport 7777 meta mark set 9"));
        await_obstacle(&socket, "IPsec policy");
        configure(rig, "nft flush ruleset");
        await_fast(rig, &socket);
    });
}

#[test]
fn quinn_skips_the_firewall_too() {
    with_programs(&["nft"], |rig| {
        configure(rig, &nft_chain("inet", "output", "udp sport 7777 drop"));
        let socket = builder(rig).bypass_firewall(true).bind(([0; 4], PORT).into()).unwrap();
        let client = rig.client();
        send_segments(&QuinnSocket::new(socket).unwrap(), &client, b"pingpong");
        assert_eq!([datagram(&client), datagram(&client)], [b"ping", b"pong"]);
    });
}
