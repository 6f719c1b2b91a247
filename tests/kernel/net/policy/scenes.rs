//! What goes wrong on a real host if the fast path ignores its policy.

use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use xskit::net::{BlockingUdpSocket, Departure};
use xskit::packet::udp::{self, Endpoint};
use xskit::{Mode, Want};

use super::{
    arrives, assert_fast, await_fast, await_obstacle, bind, configure, echo, nft_chain, obstacle,
    with_programs,
};
use crate::net::routes::{behind_router, beyond, branch};
use crate::net::{builder_of, sysctl, via_kernel};
use crate::rig::{
    PORT, bind_when_free, datagram, kernel_socket, search_path, try_script, wait_until,
};

#[test]
fn nothing_passes_in_clear_where_ipsec_is_demanded() {
    with_programs(&[], |rig| {
        let add = "ip xfrm policy add src 0.0.0.0/0 dst 0.0.0.0/0 proto udp";
        configure(rig, &format!("{add} dir in tmpl proto esp"));
        let socket = bind(rig);
        assert!(obstacle(&socket).is_some_and(|reason| reason.contains("IPsec policy")));
        assert!(!arrives(rig, &socket, &rig.client()));
        configure(rig, "ip xfrm policy flush");
        await_fast(rig, &socket);

        configure(rig, &format!("{add} dir out tmpl proto esp"));
        await_obstacle(&socket, "may protect outgoing datagrams");
        let client = rig.client();
        socket.send_to(b"secret", client.local_addr().unwrap()).unwrap();
        configure(rig, "ip xfrm policy flush");
        socket.send_to(b"public", client.local_addr().unwrap()).unwrap();
        assert_eq!(datagram(&client), b"public");
    });
}

#[test]
fn a_ban_that_comes_later_holds_until_it_is_lifted() {
    with_programs(&["nft"], |rig| {
        configure(rig, "nft 'table inet t { set banned { type ipv4_addr; }; }'");
        configure(rig, &nft_chain("inet", "input", "meta l4proto udp ip saddr @banned drop"));
        let socket = bind(rig);
        let fallbacks = socket.fallbacks();
        assert_fast(rig, &socket);

        configure(rig, "nft add element inet t banned { 198.18.0.2 }");
        await_obstacle(&socket, "nftables' chain `inet t input` may drop incoming datagrams");
        assert!(obstacle(&socket).unwrap().contains("`bypass_firewall(true)`"));
        assert!(!arrives(rig, &socket, &rig.client()));
        let other = kernel_socket(&rig.far, (rig.far.ipv6(), 0).into());
        other.connect((rig.near.ipv6(), PORT)).unwrap();
        assert_eq!(echo(&socket, &other), (1, 1));

        configure(rig, "nft flush set inet t banned");
        await_fast(rig, &socket);
        // Its filter is compiled again too.
        assert_eq!(socket.fallbacks(), fallbacks);
    });
}

#[test]
fn behind_a_firewall_it_holds_as_many_unread_datagrams_as_on_the_fast_path() {
    with_programs(&["nft"], |rig| {
        configure(rig, &nft_chain("inet", "input", "ip saddr 192.0.2.7 drop"));
        let socket = bind(rig);
        let client = rig.client();
        for _ in 0..512 {
            client.send(b"unread").unwrap();
        }
        rig.assert_ping_works();
        while socket.try_recv(&mut [0; 8]).is_ok() {}
        assert_eq!(via_kernel(&socket), (512, 0));
    });
}

#[test]
fn an_output_rule_refuses_a_send_and_a_qdisc_counts_it() {
    with_programs(&["nft", "tc"], |rig| {
        let socket = bind(rig);
        let to = (rig.far.ipv4(), PORT);
        configure(rig, &nft_chain("ip", "output", "udp dport 7777 drop"));
        await_obstacle(&socket, "may drop outgoing datagrams");
        assert_eq!(socket.send_to(b"x", to).unwrap_err().kind(), ErrorKind::PermissionDenied);

        // No packet over 200 bytes ever gets through this bucket.
        configure(
            rig,
            "nft flush ruleset; tc qdisc add dev near0 root tbf rate 1mbit burst 200 limit 9999",
        );
        await_obstacle(&socket, "the qdisc `tbf` on near0");
        let client = rig.client();
        socket.send_to(&[0; 1000], to).unwrap();
        socket.send_to(b"short", to).unwrap();
        assert_eq!(datagram(&client), b"short");
    });
}

#[test]
fn answers_to_a_redirected_port_come_from_that_port() {
    with_programs(&["nft"], |rig| {
        let rule = "type nat hook prerouting priority -100; udp dport 53 redirect to :7777";
        configure(rig, &format!("nft 'table inet t {{ chain nat {{ {rule}; }}; }}'"));
        let socket = bind(rig);
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        client.connect((rig.near.ipv4(), 53)).unwrap();
        assert_eq!(echo(&socket, &client), (1, 1));
        assert!(obstacle(&socket).unwrap().contains("may redirect other datagrams to its port"));
    });
}

#[test]
fn a_port_that_is_translated_to_a_container_reaches_the_container() {
    with_programs(&["nft"], |rig| {
        let container = branch(&rig.near, 2);
        sysctl(&rig.near, "ipv4/ip_forward", "1");
        let rule = "type nat hook prerouting priority -100; udp dport 7777 dnat to 10.2.0.2:53";
        configure(rig, &format!("nft 'table ip t {{ chain nat {{ {rule}; }}; }}'"));
        let inside = kernel_socket(container.far(), (beyond(2, 2)[0], 53).into());
        let socket = bind(rig);
        assert!(!arrives(rig, &socket, &rig.client()));
        assert_eq!(datagram(&inside), b"query");
        // No command is offered that would cut the container off.
        assert!(obstacle(&socket).unwrap().contains("bind another port"));
    });
}

#[test]
fn behind_a_stateful_firewall_the_path_mtu_is_learnt() {
    with_programs(&["nft"], |rig| {
        let remote = behind_router(rig);
        remote.near().set_mtu(1300).unwrap();
        let rules = "policy drop; ct state established,related accept; udp dport 7777 accept";
        configure(rig, &nft_chain("inet", "input", rules));
        let socket = bind(rig);
        for address in beyond(1, 2) {
            let client = kernel_socket(remote.far(), (address, 0).into());
            client.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
            wait_until("a long datagram gets through", || {
                let _ = socket.send_to(&[0; 1400], client.local_addr().unwrap());
                client.recv(&mut [0; 8]).is_ok()
            });
        }
        assert!(obstacle(&socket).unwrap().contains("may drop the ICMP errors"));
    });
}

#[test]
fn an_address_that_is_masqueraded_goes_through_the_kernel_and_the_others_do_not() {
    with_programs(&["nft"], |rig| {
        let _containers = branch(&rig.near, 2);
        let rule = "type nat hook postrouting priority 100; ip saddr 10.2.0.0/24 oifname != up2 masquerade";
        configure(rig, &format!("nft 'table ip t {{ chain nat {{ {rule}; }}; }}'"));
        let socket = bind(rig);
        assert_fast(rig, &socket);

        let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        let departure = Departure::to(client.local_addr().unwrap()).source(beyond(2, 1)[0]);
        socket.send_with(b"x", departure).unwrap();
        assert_eq!(client.recv_from(&mut [0; 8]).unwrap().1.ip(), rig.near.ipv4());
        crate::rig::ip(&rig.far, "route add 10.2.0.0/24 via 198.18.0.1");
        client.connect((beyond(2, 1)[0], PORT)).unwrap();
        assert!(arrives(rig, &socket, &client));
        assert_eq!(via_kernel(&socket), (1, 1));
    });
}

#[test]
fn a_container_gets_the_replies_to_a_flow_that_is_masqueraded_to_the_sockets_port() {
    with_programs(&["nft"], |rig| {
        let container = branch(&rig.near, 2);
        sysctl(&rig.near, "ipv4/ip_forward", "1");
        let rule = "type nat hook postrouting priority 100; ip saddr 10.2.0.0/24 masquerade";
        configure(rig, &format!("nft 'table ip t {{ chain nat {{ {rule}; }}; }}'"));
        let socket: BlockingUdpSocket = builder_of(rig).bind(([0; 4], 40_000).into()).unwrap();
        let inside = kernel_socket(container.far(), (beyond(2, 2)[0], 40_000).into());
        let server = kernel_socket(&rig.far, (rig.far.ipv4(), 53).into());
        inside.send_to(b"query", server.local_addr().unwrap()).unwrap();
        let (_, source) = server.recv_from(&mut [0; 8]).unwrap();
        assert_eq!(source, (rig.near.ipv4(), 40_000).into());
        server.send_to(b"answer", source).unwrap();
        assert_eq!(datagram(&inside), b"answer");
        assert!(obstacle(&socket).unwrap().contains("may give its port to other flows"));
    });
}

#[test]
fn a_flow_that_comes_in_by_one_link_and_goes_out_by_another_is_tracked_and_translated() {
    with_programs(&["nft"], |rig| {
        // The far end is on both links. It asks by the fast one, and is answered by the other.
        let other = branch(&rig.near, 2);
        let client = kernel_socket(other.far(), (beyond(2, 2)[0], 5000).into());
        let from = Endpoint { mac: rig.far.mac(), address: client.local_addr().unwrap() };
        let rules = "policy drop; ct state established accept; oifname near0 accept";
        configure(rig, &nft_chain("ip", "output", rules));
        let socket = bind(rig);
        rig.inject(&[udp::build(from, rig.near.endpoint(PORT), b"query").unwrap()]);
        let answer = || {
            let (_, arrival) = socket.recv_with(&mut [0; 8]).unwrap();
            socket.send_with(b"answer", arrival.reply()).unwrap();
        };
        answer();
        assert_eq!(datagram(&client), b"answer");
        assert!(obstacle(&socket).unwrap().contains("that cross another interface"));

        // Now it asks by the other link, at a redirected port, and is answered by the fast one.
        let rule =
            "type nat hook prerouting priority -100; iifname up2 udp dport 53 redirect to :7777";
        configure(rig, &format!("nft 'flush ruleset; table ip t {{ chain nat {{ {rule}; }}; }}'"));
        await_fast(rig, &socket);
        other.far().add_address(rig.far.ipv4().into()).unwrap();
        let asking = kernel_socket(other.far(), (rig.far.ipv4(), PORT).into());
        asking.send_to(b"query", (beyond(2, 1)[0], 53)).unwrap();
        let hearing = kernel_socket(&rig.far, (rig.far.ipv4(), PORT).into());
        answer();
        assert_eq!(hearing.recv_from(&mut [0; 8]).unwrap().1, (beyond(2, 1)[0], 53).into());
    });
}

#[test]
fn a_table_that_ends_with_its_owner_is_not_relied_on_and_not_remembered() {
    with_programs(&["nft"], |rig| {
        let own_table = |chains: &str| {
            let mut nft = Command::new("nft");
            nft.arg("-i").env("PATH", search_path()).stdin(Stdio::piped()).stdout(Stdio::null());
            let mut owner = nft.spawn().unwrap();
            writeln!(
                owner.stdin.as_mut().unwrap(),
                "table inet owned {{ flags owner; {chains}; }}"
            )
            .unwrap();
            wait_until("it has its table", || {
                try_script(rig.near.namespace(), "nft list table inet owned").is_ok()
            });
            owner
        };
        let socket = bind(rig);
        let mut owner =
            own_table("chain c { type filter hook input priority 0; udp dport 7777 drop; }");
        await_obstacle(&socket, "have the program that owns that table");
        owner.wait().unwrap();
        await_fast(rig, &socket);

        let mut owner = own_table("chain c { type filter hook prerouting priority raw; notrack; }");
        configure(rig, &nft_chain("inet", "input", "udp dport 7777 ct state != untracked drop"));
        await_obstacle(&socket, "`inet t input`");
        owner.wait().unwrap();
    });
}

#[test]
fn a_required_fast_path_is_refused_before_anything_is_attached() {
    with_programs(&["nft"], |rig| {
        configure(rig, &nft_chain("inet", "input", "udp dport 7000 drop"));
        let builder = builder_of(rig).fast_path(Want::Required).last_port(PORT);
        let refused: std::io::Result<BlockingUdpSocket> = builder.bind(([0; 4], 7000).into());
        let message = refused.unwrap_err().to_string();
        assert!(
            message.contains("`inet t input`") && message.contains("--udp-port 7000"),
            "{message}"
        );
        let builder = builder.last_port(7003);
        let socket = bind_when_free(|| builder.bind(([0; 4], 7001).into()));
        assert_eq!(socket.mode(), Mode::Native);
    });
}

#[test]
fn a_renamed_interface_and_a_new_mark_are_checked_again() {
    with_programs(&["nft"], |rig| {
        configure(rig, &nft_chain("inet", "input", "iifname wan drop"));
        configure(rig, &nft_chain("inet", "output", "meta mark 5 drop"));
        let socket = bind(rig);
        assert_fast(rig, &socket);
        socket2::SockRef::from(&socket).set_mark(5).unwrap();
        let refused = socket.send_to(b"x", (rig.far.ipv4(), PORT));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::PermissionDenied);
        socket2::SockRef::from(&socket).set_mark(6).unwrap();
        assert_fast(rig, &socket);

        configure(rig, "ip link set near0 down; ip link set near0 name wan; ip link set wan up");
        await_obstacle(&socket, "`inet t input`");
    });
}
