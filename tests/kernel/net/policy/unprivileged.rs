//! Following the host's policy with few capabilities, or none.

use std::thread;

use rustix::thread::{self as credentials, CapabilitySet, CapabilitySets};
use xskit::net::quinn::QuinnSocket;
use xskit::net::{BlockingUdpSocket, obstacles};
use xskit::privilege::drop_capabilities;

use super::{
    arrives, assert_fast, await_obstacle, bind, configure, echo, nft_chain, obstacle,
    send_segments, with_programs,
};
use crate::net::{builder, builder_of};
use crate::rig::{PORT, datagram, in_own_process};

/// Takes every capability from the socket's threads, and leaves this one its own.
fn drop_the_sockets_capabilities() {
    // It fails since this thread keeps its own, by which time the socket's have lost theirs.
    assert!(thread::spawn(drop_capabilities).join().unwrap().is_err());
}

#[test]
fn a_change_that_cannot_be_read_counts_against_the_fast_path() {
    in_own_process(|| {
        with_programs(&["nft"], |rig| {
            configure(rig, &nft_chain("inet", "input", "tcp dport 22 drop"));
            let socket = bind(rig);
            let builder = builder_of(rig).bypass_firewall(true);
            let bypassing: BlockingUdpSocket = builder.bind(([0; 4], 9).into()).unwrap();
            drop_the_sockets_capabilities();
            assert_fast(rig, &socket);

            configure(rig, "nft add rule inet t input tcp dport 23 drop");
            await_obstacle(
                &socket,
                "the rules of nftables cannot be read (that takes CAP_NET_ADMIN)",
            );
            assert_eq!(echo(&socket, &rig.client()), (1, 1));
            assert_eq!(obstacle(&bypassing), None);
            configure(rig, "ip xfrm policy add src 10.0.0.1 dst 10.0.0.2 dir fwd");
            await_obstacle(&bypassing, "IPsec's policies cannot be read");
        });
    });
}

#[test]
fn an_exemption_from_ipsec_that_expires_is_heard_of() {
    in_own_process(|| {
        with_programs(&[], |rig| {
            let add = "ip xfrm policy add src 0.0.0.0/0 dst 0.0.0.0/0";
            let socket = bind(rig);
            configure(rig, &format!("{add} proto udp dir out priority 1 limit time-hard 2"));
            configure(rig, &format!("{add} dir out priority 2 tmpl proto esp"));
            drop_the_sockets_capabilities();
            await_obstacle(&socket, "IPsec");
        });
    });
}

#[test]
fn legacy_tables_that_cannot_be_read_count_unless_they_were_empty() {
    in_own_process(|| {
        with_programs(&["iptables-legacy"], |rig| {
            configure(rig, "iptables-legacy -w -t mangle -L");
            let socket = bind(rig);
            drop_the_sockets_capabilities();
            assert_fast(rig, &socket);
            configure(rig, "iptables-legacy -w -A INPUT -p udp -j DROP");
            await_obstacle(&socket, "legacy iptables cannot be read");
            assert!(!arrives(rig, &socket, &rig.client()));
            drop(socket);

            // A further rule in this table would go unheard.
            configure(rig, "iptables-legacy -w -R INPUT 1 -p tcp -j DROP");
            let socket = bind(rig);
            assert_fast(rig, &socket);
            drop_the_sockets_capabilities();
            await_obstacle(&socket, "legacy iptables cannot be read");
        });
    });
}

#[test]
fn an_ordinary_user_with_the_capability_reads_legacy_tables() {
    // Changing a thread's user also changes who owns the process's files in `/proc`.
    in_own_process(|| {
        with_programs(&["iptables-legacy"], |rig| {
            let check = || {
                credentials::set_keep_capabilities(true).unwrap();
                credentials::set_thread_uid(rustix::thread::Uid::from_raw(65_534)).unwrap();
                let kept = CapabilitySet::NET_ADMIN;
                let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: kept };
                credentials::set_capabilities(None, sets).unwrap();
                let mut found = obstacles("near0", ([0; 4], PORT).into()).unwrap();
                // It cannot look at the other end of the veth pair either.
                found.retain(|obstacle| !obstacle.reason.contains("VLAN tags"));
                found
            };
            assert_eq!(thread::spawn(check).join().unwrap(), []);
            configure(rig, "iptables-legacy -w -A INPUT -p udp -j DROP");
            let found = thread::spawn(check).join().unwrap();
            assert!(found[0].reason.starts_with("rule 1 in the chain `INPUT`"), "{found:?}");
        });
    });
}

#[test]
fn quinns_segments_are_not_sent_past_the_kernels_refusal() {
    in_own_process(|| {
        with_programs(&["iptables-legacy"], |rig| {
            configure(rig, "iptables-legacy -w -L");
            let socket = builder(rig).bind(([0; 4], PORT).into()).unwrap();
            let socket = QuinnSocket::new(socket).unwrap();
            // The socket never hears of this rule, so the refusal is all that it has to go by.
            drop_the_sockets_capabilities();
            configure(rig, "iptables-legacy -w -A OUTPUT -p udp -j DROP");
            let client = rig.client();
            send_segments(&socket, &client, b"dropdropdrop");
            send_segments(&socket, &client, b"drop");
            configure(rig, "iptables-legacy -w -F");
            send_segments(&socket, &client, b"pass");
            assert_eq!(datagram(&client), b"pass");
            assert_eq!(socket.get_ref().statistics().unwrap().drops.tx_dropped, 4);
        });
    });
}
