//! Following the kernel's routes and neighbours.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use tokio::time::timeout;
use xskit::FallbackKind;
use xskit::net::{Departure, UdpSocket};
use xskit::packet::udp::{self, Endpoint};
use xskit::testing::{Link, VethPair};

use super::{bind, ip, next, sysctl, until_heard_on_the_fast_path, via_kernel, with_both_families};
use crate::rig::{PATIENCE, PORT, Rig, datagram, kernel_socket, numbered, wait_until};
use crate::route::{StalledRead, with_own_mounts};

/// A second link from the namespace of `from`, with the host 2 of 10.`net`.0 and 2001:db8:`net`::
/// at its far end, whose default route is back.
pub fn branch(from: &Link, net: u8) -> VethPair {
    let name = format!("up{net}");
    let veth = VethPair::builder()
        .ipv4(false)
        .ipv6(true)
        .far_host(10 + net)
        .near_end(from.namespace(), &name);
    let veth = veth.build().unwrap();
    crate::rig::unhide_tags(veth.near());
    ip(veth.near(), &format!("address del 2001:2::1/64 dev {name}"));
    ip(veth.far(), &format!("address del {}/64 dev far0", veth.far().ipv6()));
    for (own, other) in beyond(net, 1).into_iter().zip(beyond(net, 2)) {
        veth.near().add_address(own).unwrap();
        veth.far().add_address(other).unwrap();
        veth.near().set_neighbour(other, veth.far().mac()).unwrap();
        veth.far().set_neighbour(own, veth.near().mac()).unwrap();
        let default = if own.is_ipv4() { "0.0.0.0/0" } else { "::/0" };
        ip(veth.far(), &format!("route add {default} via {own}"));
    }
    veth
}

/// The IPv4 and the IPv6 address of `host` on the [`branch`] with the number `net`.
pub fn beyond(net: u8, host: u8) -> [IpAddr; 2] {
    [[10, net, 0, host].into(), [0x2001, 0xdb8, net.into(), 0, 0, 0, 0, host.into()].into()]
}

/// Makes the far end a router to network 1.
pub fn behind_router(rig: &Rig) -> VethPair {
    sysctl(&rig.far, "ipv4/ip_forward", "1");
    sysctl(&rig.far, "ipv6/conf/all/forwarding", "1");
    ip(&rig.near, &format!("route add 10.1.0.0/24 via {}", rig.far.ipv4()));
    ip(&rig.near, &format!("route add 2001:db8:1::/64 via {}", rig.far.ipv6()));
    branch(&rig.far, 1)
}

/// Sends until a datagram reaches `listener` by the wanted path, and says where that came from.
async fn until_heard(
    socket: &UdpSocket,
    listener: &std::net::UdpSocket,
    len: usize,
    is_fast: bool,
) -> SocketAddr {
    let start = Instant::now();
    let mut buffer = [0; 2048];
    listener.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    for number in 0_u32.. {
        assert!(start.elapsed() < PATIENCE, "nothing came the wanted way");
        let before = via_kernel(socket).1;
        let payload = number.to_be_bytes().repeat(len / 4);
        socket.send_to(&payload, listener.local_addr().unwrap()).await.unwrap();
        while let Ok((len, from)) = listener.recv_from(&mut buffer) {
            if buffer[..len] == payload && (via_kernel(socket).1 == before) == is_fast {
                return from;
            }
        }
    }
    unreachable!()
}

#[test]
fn datagrams_cross_a_router_and_learn_the_path_mtu() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        let remote = behind_router(rig);
        remote.near().set_mtu(1300).unwrap();
        for (far, own) in
            beyond(1, 2).into_iter().zip([IpAddr::from(rig.near.ipv4()), rig.near.ipv6().into()])
        {
            let client = kernel_socket(remote.far(), (far, 0).into());
            assert_eq!(until_heard(&socket, &client, 1200, true).await, (own, PORT).into());
            client.send_to(b"back", (own, PORT)).unwrap();
            let (payload, arrival) = next(&socket).await;
            assert_eq!(payload, b"back");
            assert_eq!(arrival.ttl, 63);
            assert_eq!(via_kernel(&socket).0, 0);
            // The router refuses the first. Then the kernel knows, and fragments.
            until_heard(&socket, &client, 1400, false).await;
            until_heard(&socket, &client, 1200, true).await;
        }
    });
}

#[test]
fn a_changed_route_is_followed_to_another_interface_and_back() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        let routed = behind_router(rig);
        let direct = branch(&rig.near, 2);
        direct.far().add_address(beyond(1, 2)[0]).unwrap();
        let address = SocketAddr::from((beyond(1, 2)[0], PORT));
        let [by_router, by_branch] =
            [&routed, &direct].map(|veth| kernel_socket(veth.far(), address));
        until_heard(&socket, &by_router, 8, true).await;

        ip(&rig.near, "route add 10.1.0.2/32 via 10.2.0.2");
        assert_eq!(until_heard(&socket, &by_branch, 8, false).await.ip(), beyond(2, 1)[0]);
        ip(&rig.near, "route del 10.1.0.2/32");
        until_heard(&socket, &by_router, 8, true).await;

        ip(&rig.near, "route del 10.1.0.0/24");
        let refused = async {
            while socket.send_to(b"", address).await.is_ok() {
                tokio::task::yield_now().await;
            }
        };
        timeout(PATIENCE, refused).await.expect("the route is still in use");
        assert_eq!(
            socket.send_to(b"", address).await.unwrap_err().kind(),
            ErrorKind::NetworkUnreachable
        );
    });
}

#[test]
fn a_source_that_is_not_ours_is_refused() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        for (to, from) in
            [IpAddr::from(rig.far.ipv4()), rig.far.ipv6().into()].into_iter().zip(beyond(7, 7))
        {
            socket
                .send_with(b"forged", Departure::to((to, PORT).into()).source(from))
                .await
                .unwrap_err();
        }
    });
}

#[test]
fn an_unknown_neighbour_is_resolved_while_its_datagrams_wait() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        // By default the kernel gives a neighbour up after three requests, a second apart.
        let requests = |count| {
            sysctl(&rig.near, "ipv4/neigh/near0/mcast_solicit", count);
            sysctl(&rig.near, "ipv6/neigh/near0/mcast_solicit", count);
        };
        requests("60");
        for address in ["198.18.0.7", "2001:2::7"].map(|address| address.parse::<IpAddr>().unwrap())
        {
            // Nobody answers the first request, so all of these wait for the second.
            for number in 0..20 {
                socket.send_to(&numbered(number), (address, PORT)).await.unwrap();
            }
            let listener = kernel_socket(&rig.far, ([0; 8], PORT).into());
            rig.far.add_address(address).unwrap();
            for number in 0..20 {
                assert_eq!(datagram(&listener), numbered(number));
            }
            drop(listener);
            until_heard(&socket, &kernel_socket(&rig.far, (address, 0).into()), 8, true).await;
        }

        // The queue for one that never answers is bounded, and holds up no other for good.
        requests("3");
        sysctl(&rig.near, "ipv4/neigh/near0/unres_qlen_bytes", "10000");
        for number in 0..1000 {
            socket.send_to(&numbered(number), "198.18.0.8:7777").await.unwrap();
        }
        until_heard(&socket, &rig.client(), 8, true).await;
    });
}

#[test]
fn a_neighbour_that_silently_changes_its_mac_is_found_again() {
    with_both_families(async |rig| {
        for (setting, value) in [
            ("base_reachable_time_ms", "200"),
            ("retrans_time_ms", "100"),
            ("delay_first_probe_time", "1"),
        ] {
            sysctl(&rig.near, &format!("ipv4/neigh/near0/{setting}"), value);
        }
        rig.far.add_address([198, 18, 0, 7].into()).unwrap();
        let socket = bind(rig);
        let listener = kernel_socket(&rig.far, ([198, 18, 0, 7], 0).into());
        until_heard(&socket, &listener, 8, true).await;
        ip(&rig.far, "link set far0 address 02:00:00:00:00:77");
        until_heard(&socket, &listener, 12, true).await;

        // An entry that the administrator changes counts too, as does our own MTU.
        rig.near.set_neighbour(rig.far.ipv4().into(), [2, 0, 0, 0, 0, 0x77]).unwrap();
        let client = rig.client();
        until_heard(&socket, &client, 1400, true).await;
        rig.near.set_mtu(1280).unwrap();
        until_heard(&socket, &client, 1400, false).await;
    });
}

#[test]
fn the_interfaces_ipv6_mtu_counts_and_is_followed() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        let listener = kernel_socket(&rig.far, (rig.far.ipv6(), 0).into());
        until_heard(&socket, &listener, 1400, true).await;
        sysctl(&rig.near, "ipv6/conf/near0/mtu", "1280");
        until_heard(&socket, &listener, 1236, false).await;
        until_heard(&socket, &listener, 1232, true).await;
    });
}

fn lacks_fast_path(socket: &UdpSocket, words: &str) -> bool {
    let mut fallbacks = socket.fallbacks().into_iter();
    fallbacks.any(|fallback| {
        fallback.kind() == FallbackKind::FastPath && fallback.reason().contains(words)
    })
}

#[test]
fn ipv4_is_left_to_the_kernel_while_a_mark_can_decide_the_reverse_path() {
    with_both_families(async |rig| {
        sysctl(&rig.near, "ipv4/conf/near0/rp_filter", "1");
        ip(&rig.near, "route add unreachable default table 7");
        ip(&rig.near, "rule add fwmark 7 table 7");
        let socket = bind(rig);
        let client = rig.client();
        let six = kernel_socket(&rig.far, (rig.far.ipv6(), 0).into());
        six.connect((rig.near.ipv6(), PORT)).unwrap();
        for setting in ["ipv4/conf/near0/src_valid_mark", "ipv4/conf/all/src_valid_mark"] {
            until_heard_on_the_fast_path(&socket, &client).await;
            assert!(!lacks_fast_path(&socket, "src_valid_mark"));
            sysctl(&rig.near, setting, "1");
            wait_until("a fallback says why", || lacks_fast_path(&socket, "src_valid_mark"));
            let before = via_kernel(&socket).0;
            let start = Instant::now();
            while via_kernel(&socket).0 == before {
                assert!(start.elapsed() < PATIENCE, "IPv4 stays on the fast path");
                client.send(b"four").unwrap();
                next(&socket).await;
            }
            until_heard_on_the_fast_path(&socket, &six).await;
            sysctl(&rig.near, setting, "0");
        }
    });
}

#[test]
fn a_prefix_that_is_routed_as_local_comes_through_the_kernel_and_a_fallback_says_so() {
    with_both_families(async |rig| {
        let socket = bind(rig);
        assert!(!lacks_fast_path(&socket, "routed as local"));
        ip(&rig.near, "route add local 100.64.0.0/24 dev lo");
        ip(&rig.far, &format!("route add 100.64.0.0/24 via {}", rig.near.ipv4()));
        wait_until("a fallback names it", || lacks_fast_path(&socket, "100.64.0.0/24"));
        rig.client().send_to(b"any address", ("100.64.0.9", PORT)).unwrap();
        assert_eq!(next(&socket).await.0, b"any address");
        assert_eq!(via_kernel(&socket).0, 1);
        ip(&rig.near, "route del local 100.64.0.0/24 dev lo");
        wait_until("the fallback is gone", || !lacks_fast_path(&socket, "routed as local"));
    });
}

#[test]
fn while_the_copy_is_in_doubt_the_kernel_decides_what_is_received() {
    with_own_mounts(|rig| {
        let second = branch(&rig.near, 2);
        sysctl(&rig.near, "ipv4/conf/near0/rp_filter", "2");
        ip(&rig.near, "route add 100.1.0.0/16 via 10.2.0.2");
        ip(&rig.near, "address add 198.18.0.9/32 dev lo");
        let socket = bind(rig);
        let packet = |from: [u8; 4], to: [u8; 4]| {
            let source = Endpoint { address: (from, PORT).into(), ..rig.far.endpoint(PORT) };
            let destination = Endpoint { address: (to, PORT).into(), ..rig.near.endpoint(PORT) };
            udp::build(source, destination, b"first").unwrap()
        };
        // Says whether a packet got in before one that must.
        let is_heard = |first: &Vec<u8>| {
            rig.inject(&[first.clone(), rig.inbound(b"last")]);
            let mut count = 0;
            while receive(&socket) != b"last" {
                count += 1;
            }
            count > 0
        };
        let from_beyond = packet([100, 1, 0, 1], rig.near.ipv4().octets());
        let to_service = packet(rig.far.ipv4().octets(), [198, 18, 0, 9]);
        assert!(is_heard(&from_beyond) && is_heard(&to_service));

        let _stall = StalledRead::new();
        // The route back goes with its link, unannounced.
        second.near().set_up(false).unwrap();
        wait_until("`rp_filter` holds", || !is_heard(&from_beyond));
        ip(&rig.near, "address del 198.18.0.9/32 dev lo");
        wait_until("the address is given up", || !is_heard(&to_service));
    });
}

#[test]
fn a_strict_rp_filter_takes_any_of_several_next_hops_on_the_fast_path() {
    with_both_families(async |rig| {
        let _second = branch(&rig.near, 2);
        let _third = branch(&rig.near, 3);
        sysctl(&rig.near, "ipv4/conf/all/rp_filter", "0");
        sysctl(&rig.near, "ipv4/conf/near0/rp_filter", "1");
        ip(
            &rig.near,
            "route add 100.1.0.0/16 nexthop via 10.2.0.2 weight 200 nexthop via 198.18.0.2",
        );
        ip(&rig.near, "route add 100.2.0.0/16 nexthop via 10.2.0.2 nexthop via 10.3.0.2");
        let socket = bind(rig);
        let ordinary = kernel_socket(&rig.near, (rig.near.ipv4(), PORT + 1).into());
        assert!(!lacks_fast_path(&socket, "rp_filter"));
        let packet = |from: [u8; 4], port, payload: &[u8]| {
            let source = Endpoint { address: (from, PORT).into(), ..rig.far.endpoint(PORT) };
            udp::build(source, rig.near.endpoint(port), payload).unwrap()
        };
        for host in 1..20 {
            for port in [PORT, PORT + 1] {
                let refused = packet([100, 2, 0, host], port, b"refused");
                rig.inject(&[refused, packet([100, 1, 0, host], port, b"accepted")]);
            }
            assert_eq!(next(&socket).await.0, b"accepted");
            assert_eq!(datagram(&ordinary), b"accepted");
        }
        assert_eq!(via_kernel(&socket).0, 0);
    });
}

#[test]
fn a_socket_does_not_go_by_answers_that_differ_from_the_kernel_sockets_choice() {
    with_both_families(async |rig| {
        // Under this policy, `ip route get` has a hash of its own.
        sysctl(&rig.near, "ipv4/fib_multipath_hash_policy", "3");
        rig.near.set_neighbour([198, 18, 0, 3].into(), rig.far.mac()).unwrap();
        ip(&rig.near, "route add 100.1.0.0/16 nexthop via 198.18.0.2 nexthop via 198.18.0.3");
        let socket = bind(rig);
        for host in 1..=20 {
            socket.send_to(b"", SocketAddr::from(([100, 1, 0, host], PORT))).await.unwrap();
        }
        assert_eq!(via_kernel(&socket).1, 20);
    });
}

/// The next payload, for a test that is not itself asynchronous.
fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = [0; 64];
    let mut len = None;
    wait_until("a datagram comes", || {
        len = socket.try_recv(&mut buffer).ok();
        len.is_some()
    });
    buffer[..len.unwrap()].to_vec()
}
