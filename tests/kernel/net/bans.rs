//! A socket's ban list, on each of the ways that a datagram can come.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::time::Duration;

use caps::Capability::{CAP_PERFMON, CAP_SYS_ADMIN};
use libbpf_rs::{MapCore, MapFlags};
use socket2::{Domain, Socket, Type};
use xskit::filter::AddressSet;
use xskit::net::{BlockingUdpSocket, OnThreads, SteerBy, UdpBuilder};
use xskit::program::{CustomProgramBuilder, SocketMap};
use xskit::testing::VethPair;
use xskit::{FallbackKind, Mode, Want};

use super::helpers::{BOTH_PATHS, client_of, next_payload, wildcard};
use super::{builder_of, via_kernel};
use crate::allocation::allocations_in;
use crate::filters::map_on;
use crate::own_hints::has_functions;
use crate::own_program::{STEER, handle};
use crate::rig::{
    PATIENCE, PORT, Rig, bind_when_free, datagram, in_own_process, ip, kernel_socket, scaled,
    try_command, wait_until,
};
use crate::startup::without;

/// A second address of the far end, which is never banned.
const FRIEND: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 77);

in_every_mode!(the_program_sheds_a_flood_while_the_list_changes);

fn banning(rig: &Rig, banned: &AddressSet) -> UdpBuilder<OnThreads> {
    builder_of(rig).ban_list(banned)
}

fn set_of(address: impl Into<IpAddr>) -> AddressSet {
    let set = AddressSet::new();
    set.insert(address.into()).unwrap();
    set
}

fn bind(builder: &UdpBuilder<OnThreads>, address: SocketAddr) -> BlockingUdpSocket {
    let socket = bind_when_free(|| builder.bind(address));
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn friend(rig: &Rig) -> UdpSocket {
    ip(&rig.far, &format!("address add {FRIEND}/32 dev {}", rig.far.name()));
    rig.near.set_neighbour(FRIEND.into(), rig.far.mac()).unwrap();
    let friend = kernel_socket(&rig.far, (FRIEND, 0).into());
    friend.connect((rig.near.ipv4(), PORT)).unwrap();
    friend
}

fn filtered(socket: &BlockingUdpSocket) -> u64 {
    socket.statistics().unwrap().drops.filtered
}

/// What the XDP program has dropped, for all lists.
fn dropped_in_program(rig: &Rig) -> u64 {
    let map = map_on(&rig.near, "udp_ban_drops");
    let mut sum = 0;
    for key in map.keys() {
        for count in map.lookup_percpu(&key, MapFlags::ANY).unwrap().unwrap() {
            sum += u64::from_ne_bytes(count.try_into().unwrap());
        }
    }
    sum
}

/// Sends `payload` from `client`, and sees that `socket` counts it and does not give it.
#[track_caller]
fn assert_refused(socket: &BlockingUdpSocket, client: &UdpSocket, payload: &[u8]) {
    let before = filtered(socket);
    client.send(payload).unwrap();
    wait_until("it is counted", || {
        assert_eq!(socket.try_recv(&mut [0; 8]).unwrap_err().kind(), ErrorKind::WouldBlock);
        filtered(socket) == before + 1
    });
}

fn lacks_list_in_program(socket: &BlockingUdpSocket) -> bool {
    socket.fallbacks().iter().any(|fallback| fallback.kind() == FallbackKind::BanList)
}

#[test]
fn a_peer_is_banned_by_the_address_that_came_with_its_datagram_on_every_path() {
    for fast_path in BOTH_PATHS {
        for steer_by in [SteerBy::Queue, SteerBy::Peer] {
            Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, |rig| {
                let banned = AddressSet::new();
                let builder = banning(rig, &banned).fast_path(fast_path).steer_by(steer_by.clone());
                let socket = bind(&builder, ([0; 8], PORT).into());
                let ipv6 = kernel_socket(&rig.far, (rig.far.ipv6(), 0).into());
                ipv6.connect((rig.near.ipv6(), PORT)).unwrap();
                ip(&rig.near, "link set lo up");
                let on_loopback = kernel_socket(&rig.near, ([127, 0, 0, 9], 0).into());
                on_loopback.connect((Ipv4Addr::LOCALHOST, PORT)).unwrap();

                for client in [client_of(rig, PORT), ipv6, on_loopback] {
                    // The longer one comes in fragments.
                    for payload in [&[1; 20][..], &[2; 2000]] {
                        client.send(payload).unwrap();
                        let (len, peer) = socket.recv_from(&mut [0; 2048]).unwrap();
                        assert_eq!(len, payload.len());
                        assert!(banned.insert(peer.ip()).unwrap());
                        assert_refused(&socket, &client, payload);
                        assert!(banned.remove(peer.ip()).unwrap());
                    }
                }
                assert_eq!(filtered(&socket), 6);
                if fast_path == Want::Required {
                    assert_eq!(dropped_in_program(rig), 2);
                }
            });
        }
    }
}

fn the_program_sheds_a_flood_while_the_list_changes(rig: &Rig) {
    let banned = set_of(rig.far.ipv4());
    let socket = bind(&banning(rig, &banned), wildcard(PORT));
    assert_eq!(socket.mode(), rig.mode);
    let friend = friend(rig);
    friend.set_nonblocking(true).unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
    let flood = rig.flood();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..scaled(100) {
        for _ in 0..200 {
            let other = Ipv4Addr::new(198, 18, 0, random.u8(3..77));
            assert!(banned.insert(other).unwrap() || banned.remove(other).unwrap());
        }
        let before = filtered(&socket);
        wait_until("more are dropped", || filtered(&socket) > before);
        // The flood may crowd a datagram out before the program sees it.
        wait_until("the friend is heard", || {
            let _ = friend.send(b"friend");
            let Ok((_, peer)) = socket.recv_from(&mut []) else { return false };
            assert_eq!(peer.ip(), FRIEND);
            true
        });
    }
    flood.stop().unwrap();
    wait_until("the counts agree", || filtered(&socket) == dropped_in_program(rig));
    assert_eq!(via_kernel(&socket).0, 0);
    ip(&rig.far, &format!("address del {FRIEND}/32 dev {}", rig.far.name()));
}

/// The verifier is at its strictest without these capabilities.
#[test]
fn the_program_bans_without_further_capabilities() {
    Rig::with(Mode::Native, |rig| {
        let banned = set_of(rig.far.ipv4());
        // While veth strips tags, only the program that asks the driver for them takes datagrams.
        let builder = if has_functions() {
            BlockingUdpSocket::builder(rig.near.name()).ban_list(&banned)
        } else {
            // Without CAP_SYS_ADMIN the socket cannot see that the far end keeps its tags.
            let line = "ethtool -K near0 rx-vlan-hw-parse off rx-vlan-stag-hw-parse off";
            try_command(rig.near.namespace(), line).unwrap();
            banning(rig, &banned)
        };
        let socket = without(&[CAP_SYS_ADMIN, CAP_PERFMON], || bind(&builder, wildcard(PORT)));
        assert_refused(&socket, &rig.client(), b"banned");
        assert_eq!(dropped_in_program(rig), 1, "{:?}", socket.fallbacks());
    });
}

#[test]
fn a_ban_holds_for_its_own_socket_alone() {
    Rig::with(Mode::Native, |rig| {
        let banned = set_of(rig.far.ipv4());
        let with_list = banning(rig, &banned);
        let particular = |port| SocketAddr::from((rig.near.ipv4(), port));
        let clients = [1, 2, 3].map(|port| client_of(rig, port));
        let refusing = [wildcard(1), particular(2), particular(3)].map(|at| bind(&with_list, at));
        refusing[2].connect(clients[2].local_addr().unwrap()).unwrap();
        let others = [
            bind(&builder_of(rig), wildcard(4)),
            bind(&banning(rig, &set_of(FRIEND)), wildcard(5)),
        ];
        let ordinary = kernel_socket(&rig.near, wildcard(6));

        for (socket, client) in refusing.iter().zip(&clients) {
            assert_refused(socket, client, b"banned");
        }
        assert_eq!(dropped_in_program(rig), 3);
        for (socket, port) in others.iter().zip(4..) {
            client_of(rig, port).send(b"welcome").unwrap();
            assert_eq!(next_payload(socket), b"welcome");
            assert_eq!(filtered(socket), 0);
        }
        client_of(rig, 6).send(b"welcome").unwrap();
        assert_eq!(datagram(&ordinary), b"welcome");

        // Nor does it hold for the next socket on the port. The counts outlast their socket.
        let counters = refusing[0].counters();
        drop(refusing);
        let successor = bind(&builder_of(rig), wildcard(1));
        clients[0].send(b"welcome").unwrap();
        assert_eq!(next_payload(&successor), b"welcome");
        let again = bind(&with_list, wildcard(2));
        assert_refused(&again, &clients[1], b"banned");
        assert_eq!((filtered(&again), counters.read().drops.filtered), (1, 3));
    });
}

#[test]
fn the_sockets_of_a_group_each_keep_their_own_list() {
    const FLOWS: u64 = 64;
    Rig::with(Mode::Native, |rig| {
        let in_group = |builder: &UdpBuilder<OnThreads>| {
            let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
            socket.set_reuse_port(true).unwrap();
            socket.bind(&wildcard(PORT).into()).unwrap();
            builder.adopt(socket.into()).unwrap()
        };
        let with_list = banning(rig, &set_of(rig.far.ipv4()));
        let refusing = in_group(&with_list);
        assert_refused(&refusing, &client_of(rig, PORT), b"banned");
        assert_eq!(dropped_in_program(rig), 1);

        let open = in_group(&builder_of(rig));
        for _ in 0..FLOWS {
            client_of(rig, PORT).send(b"for either").unwrap();
        }
        let mut received = 0;
        wait_until("each is received or counted", || {
            assert!(refusing.try_recv(&mut []).is_err());
            received += u64::from(open.try_recv(&mut []).is_ok());
            received + filtered(&refusing) == FLOWS + 1
        });
        assert!((1..FLOWS).contains(&received), "{received}");
        assert_eq!((dropped_in_program(rig), via_kernel(&open).0), (1, 0));
    });
}

#[test]
fn a_list_that_the_program_has_no_room_for_holds_too_and_unused_ones_are_freed() {
    Rig::with(Mode::Native, |rig| {
        let bind_with_own_list =
            |port| bind(&banning(rig, &set_of(rig.far.ipv4())), wildcard(port));
        let mut sockets = Vec::from_iter((1..=64).map(bind_with_own_list));
        for (socket, port) in sockets.iter().zip(1..) {
            assert_refused(socket, &client_of(rig, port), b"banned");
            assert_eq!(lacks_list_in_program(socket), port == 64);
        }
        assert_eq!(dropped_in_program(rig), 63);

        // A number that is used again brings none of its old entries.
        sockets.truncate(62);
        let later = bind(&banning(rig, &AddressSet::new()), wildcard(PORT));
        assert!(!lacks_list_in_program(&later));
        rig.client().send(b"welcome").unwrap();
        assert_eq!(next_payload(&later), b"welcome");
        sockets.clear();
        wait_until("the lists are gone", || map_on(&rig.near, "udp_bans").keys().count() == 0);
    });
}

#[test]
fn a_ban_holds_under_another_loaders_program_and_allocates_nothing() {
    Rig::with(Mode::Native, |rig| {
        let program = CustomProgramBuilder::from_bytes(STEER).attach(rig.near.name()).unwrap();
        let ports = handle(program.map("ports").unwrap());
        ports.update(&PORT.to_ne_bytes(), &[0; 8], MapFlags::ANY).unwrap();
        let map = SocketMap::from_fd(program.socket_map().as_fd().try_clone_to_owned().unwrap());
        let builder = banning(rig, &set_of(rig.far.ipv4())).socket_map(map.unwrap());
        let socket = bind(&builder, wildcard(PORT));
        assert!(lacks_list_in_program(&socket));
        let friend = friend(rig);
        let client = rig.client();
        let mut batch = socket.batch(8);
        let mut exchange = || {
            // Datagrams of one batch take turns, since a socket remembers the last one's recipient.
            for sender in [&friend, &client, &friend] {
                sender.send(b"any").unwrap();
            }
            let mut received = 0;
            while received < 2 {
                received += socket.recv_batch(&mut batch).unwrap();
                assert!(batch.iter_mut().all(|datagram| datagram.arrival().source.ip() == FRIEND));
            }
        };
        exchange();
        assert_eq!(allocations_in(exchange), 0);
        assert_eq!((filtered(&socket), via_kernel(&socket).0), (2, 0));
    });
}

#[test]
fn a_drained_socket_gives_what_waits_behind_many_banned_datagrams() {
    Rig::with(Mode::Native, |rig| {
        let builder = banning(rig, &set_of(rig.far.ipv4())).fast_path(Want::Never);
        let socket = bind(&builder, wildcard(PORT));
        let friend = friend(rig);
        let client = rig.client();
        for _ in 0..600 {
            client.send(b"banned").unwrap();
        }
        friend.send(b"last").unwrap();
        rig.assert_ping_works();
        socket.drain();
        assert_eq!(next_payload(&socket), b"last");
        assert_eq!(socket.recv(&mut []).unwrap_err().kind(), ErrorKind::ConnectionAborted);
    });
}

#[test]
fn the_lists_of_both_processes_hold_after_a_take_over() {
    Rig::with(Mode::Native, |rig| {
        let [old_list, new_list] = [AddressSet::new(), AddressSet::new()];
        let start = |list| {
            let builder = banning(rig, list).replaceable(true).take_over(true);
            bind(&builder.keep_peers(PATIENCE), wildcard(PORT))
        };
        let client = rig.client();
        let old = start(&old_list);
        client.send(b"first").unwrap();
        assert_eq!(next_payload(&old), b"first");
        new_list.insert(rig.far.ipv4()).unwrap();
        let new = start(&new_list);
        let _ = new.try_peek_sender();
        wait_until("it is replaced", || old.is_replaced());

        assert_refused(&new, &client, b"banned by the new");
        assert_eq!(dropped_in_program(rig), 1);
        new_list.clear().unwrap();
        old_list.insert(rig.far.ipv4()).unwrap();
        assert_refused(&old, &client, b"banned by the old");
        old_list.clear().unwrap();
        client.send(b"forwarded").unwrap();
        assert_eq!(next_payload(&old), b"forwarded");
    });
}

#[test]
fn a_list_is_loaded_and_changed_after_the_capabilities_are_dropped() {
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let banned = AddressSet::new();
            let with_list = banning(rig, &banned);
            let _first = bind(&builder_of(rig), wildcard(1));
            let client = rig.client();
            let entries = map_on(&rig.near, "udp_bans");
            // The error is about the test harness's own thread.
            let _ = xskit::privilege::drop_capabilities();
            assert!(caps::read(None, caps::CapSet::Permitted).unwrap().is_empty());

            let socket = bind(&with_list, wildcard(PORT));
            banned.insert(rig.far.ipv4()).unwrap();
            assert_eq!(entries.keys().count(), 1);
            assert_refused(&socket, &client, b"banned");
            banned.clear().unwrap();
            client.send(b"welcome").unwrap();
            assert_eq!(next_payload(&socket), b"welcome");
            assert_eq!(via_kernel(&socket).0, 0);
        });
    });
}
