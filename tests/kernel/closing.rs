//! Closing sockets, under traffic and on a dead link, wears no UMEM down.
//!
//! The census is worked out from the library's own counters, so each test also asks the kernel or
//! the pool: how large a burst arrives, or how many distinct frames can be allocated.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::thread;
use std::time::Duration;

use libbpf_rs::{MapCore, MapFlags, MapHandle, MapInfo};
use xskit::program::SocketMap;
use xskit::testing::{Generator, VethPair};
use xskit::{
    Action, ErrorKind, FallbackKind, Filter, Match, Mode, Program, Socket, SocketOptions, Umem,
    Want,
};

use crate::rig::{
    PATIENCE, PORT, Rig, datagram, in_own_process, kernel_socket, payload, scaled, wait_until,
};

/// Goes to slot 1, as [`PORT`] goes to slot 0.
pub const OTHER_PORT: u16 = PORT + 1;
const FILL: usize = 640;

in_every_mode!(
    a_driver_that_ran_out_of_frames_is_woken_by_the_close,
    joined_sockets_close_under_a_flood,
    the_first_socket_closes_under_a_flood,
    ports_open_and_close_on_one_umem,
    a_duplicate_descriptor_keeps_the_frames_lost,
);
in_modes!(joined_senders_close_on_a_dead_link: generic = Generic, native = Native);

pub fn program_with_two_slots(rig: &Rig) -> Program {
    let to = |port| Match::udp().and(Match::destination_ports([port]));
    let filter =
        Filter::none().rule(to(PORT), Action::Slot(0)).rule(to(OTHER_PORT), Action::Slot(1));
    let native = if rig.mode == Mode::Generic { Want::Never } else { Want::Required };
    Program::builder(filter).native(native).sockets_per_queue(2).attach(rig.near.name()).unwrap()
}

/// A packet from the far end to `port` here.
fn packet_to(rig: &Rig, port: u16, payload: &[u8]) -> Vec<u8> {
    xskit::packet::udp::build(rig.far.endpoint(PORT), rig.near.endpoint(port), payload).unwrap()
}

fn flood(rig: &Rig, port: u16) -> Generator {
    Generator::start(&rig.far, &packet_to(rig, port, b"x"), u64::MAX, 10 * PATIENCE).unwrap()
}

/// The program's map as another loader would give it to xskit.
fn adopted_map(program: &Program) -> SocketMap {
    let fd = program.socket_map().as_fd().try_clone_to_owned().unwrap();
    SocketMap::from_fd(fd).unwrap()
}

/// Puts `socket` into the program's map without xskit's knowledge.
fn insert_unnoticed(program: &Program, key: u32, socket: BorrowedFd<'_>) {
    let id = MapInfo::new(program.socket_map().as_fd()).unwrap().info.id;
    let map = MapHandle::from_map_id(id).unwrap();
    map.update(&key.to_ne_bytes(), &socket.as_raw_fd().to_ne_bytes(), MapFlags::ANY).unwrap();
}

/// The RX ring is the larger, so that only the fill ring limits a burst.
fn options(rig: &Rig) -> SocketOptions {
    rig.options().fill_frames(FILL as u32).rx_ring(1024)
}

fn first_socket(rig: &Rig, umem: &Umem) -> Socket {
    let socket = Socket::new(rig.binding().options(options(rig)).rx_tx(umem).unwrap()).unwrap();
    rig.await_carrier();
    socket
}

/// Sends `count` packets that nobody reads, so that each needs a frame of its own.
#[track_caller]
pub fn assert_burst_arrives(rig: &Rig, socket: &Socket, count: usize) {
    let client = rig.client();
    let waiting = socket.info().occupancy().rx;
    // A driver refills its own ring in blocks, and may leave the last frames unused.
    let count = if rig.mode == Mode::ZeroCopy { count - 64 } else { count };
    for sent in 1..=count {
        client.send(b"burst").unwrap();
        if sent % 32 == 0 || sent == count {
            let arrived = || socket.info().occupancy().rx == waiting + sent;
            wait_until(&format!("{sent} packets of the burst have arrived"), arrived);
        }
    }
}

#[track_caller]
fn assert_pool_has(umem: &Umem, frames: usize) {
    let mut all = umem.batch(umem.frames());
    all.alloc_unzeroed(usize::MAX, 1).unwrap();
    let distinct: BTreeSet<_> = all.iter().map(<[u8]>::as_ptr).collect();
    assert_eq!(all.len(), frames);
    assert_eq!(distinct.len(), frames);
}

/// Reads for a moment, and leaves the last batch unrecycled.
fn read_a_little(socket: &mut Socket) {
    let mut batch = socket.batch(64);
    for _ in 0..3 {
        batch.clear();
        assert!(socket.recv_timeout(&mut batch, PATIENCE).unwrap() > 0);
    }
}

fn joined_sockets_close_under_a_flood(rig: &Rig) {
    let program = program_with_two_slots(rig);
    let umem = rig.umem().build().unwrap();
    let mut stays = first_socket(rig, &umem);
    program.register(&stays).unwrap();
    let at_rest = umem.census();
    let flood = flood(rig, OTHER_PORT);
    for round in 0..scaled(200) {
        // A small ring overflows, and a large one uses the fill ring up.
        let ring_size = if round % 2 == 0 { 64 } else { 1024 };
        let mut joined = stays.join(&rig.options().rx_ring(ring_size)).unwrap();
        program.register_slot(&joined, 1).unwrap();
        read_a_little(&mut joined);
    }
    flood.stop().unwrap();
    rig.assert_ping_works();
    assert_eq!(umem.census(), at_rest);
    // The socket that stayed has made no call that could have refilled the ring.
    assert_burst_arrives(rig, &stays, FILL);
    assert_pool_has(&umem, at_rest.pool);
}

/// A zero-copy driver with no frames gets no interrupt, so new frames alone do not start it.
fn a_driver_that_ran_out_of_frames_is_woken_by_the_close(rig: &Rig) {
    let program = program_with_two_slots(rig);
    let umem = rig.umem().build().unwrap();
    let mut stays = first_socket(rig, &umem);
    let joined = stays.join(&options(rig)).unwrap();
    program.register_slot(&joined, 1).unwrap();
    let flood = flood(rig, OTHER_PORT);
    wait_until("the unread packets have every frame", || joined.info().occupancy().rx == FILL);
    flood.stop().unwrap();
    drop(joined);
    rig.assert_ping_works();
}

fn the_first_socket_closes_under_a_flood(rig: &Rig) {
    let program = program_with_two_slots(rig);
    let umem = rig.umem().build().unwrap();
    let mut first = first_socket(rig, &umem);
    let stays = first.join(&options(rig)).unwrap();
    program.register_slot(&first, 1).unwrap();
    program.register(&stays).unwrap();
    let flood = flood(rig, OTHER_PORT);
    read_a_little(&mut first);
    drop(first);
    // Its packets now go to the kernel.
    let local = kernel_socket(&rig.near, (rig.near.ipv4(), OTHER_PORT).into());
    assert_eq!(datagram(&local), b"x");
    flood.stop().unwrap();
    rig.assert_ping_works();
    assert_burst_arrives(rig, &stays, FILL);
}

#[test]
fn a_closing_socket_leaves_the_one_that_replaced_it_in_the_map() {
    Rig::with(Mode::Native, |rig| {
        let program = program_with_two_slots(rig);
        let umem = rig.umem().build().unwrap();
        let mut first = first_socket(rig, &umem);
        let old = first.join(&rig.options()).unwrap();
        let mut new = first.join(&rig.options()).unwrap();
        program.register(&old).unwrap();
        adopted_map(&program).insert(0, &new).unwrap();
        drop(old);
        rig.client().send(b"still").unwrap();
        assert_eq!(payload(&mut new), b"still");
    });
}

/// xskit cannot take a socket out of a map that it does not know, so there frames can be lost.
#[test]
fn frames_lost_through_an_unknown_map_are_counted_and_made_up() {
    Rig::with(Mode::Native, |rig| {
        let program = program_with_two_slots(rig);
        let umem = rig.umem().frames(1 << 15).build().unwrap();
        let mut stays = first_socket(rig, &umem);
        program.register(&stays).unwrap();
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());

        let joined = stays.join(&rig.options()).unwrap();
        insert_unnoticed(&program, 1, joined.as_fd());
        // The duplicate stretches the moment between the last look at the ring and the close.
        let duplicate = joined.as_fd().try_clone_to_owned().unwrap();
        drop(joined);
        for _ in 0..100 {
            client.send_to(b"lost", (rig.near.ipv4(), OTHER_PORT)).unwrap();
        }
        rig.assert_ping_works();
        drop(duplicate);

        drop(stays.join(&rig.options()).unwrap());
        // One missing frame could be the one that the kernel keeps after an overflow.
        assert_eq!(umem.census().lost, 99);
        assert_eq!(umem.census().kernel, FILL);
        assert_burst_arrives(rig, &stays, FILL - 1);
        drop(stays);
        assert_eq!(umem.census().pool, umem.frames());
        assert_pool_has(&umem, umem.frames());
    });
}

/// A socket that xskit knows nothing of takes a frame from the fill ring, so the count is one short.
#[test]
fn a_frame_that_the_user_holds_is_not_freed_for_one_that_went_to_a_foreign_socket() {
    use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem};
    use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

    Rig::with(Mode::Native, |rig| {
        let program = program_with_two_slots(rig);
        let umem = rig.umem().build().unwrap();
        let (fill, mut rx) = rig.binding().options(options(rig)).rx(&umem).unwrap();
        program.register(&rx).unwrap();

        let foreign =
            socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None).unwrap();
        sockopt::set_xdp_rx_ring_size(&foreign, 64).unwrap();
        let index = rig.near.device().unwrap().index();
        let addr = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_SHARED_UMEM, index, 0);
        bind(&foreign, &SocketAddrXdpWithSharedUmem { addr, shared_umem_fd: rx.as_fd() }).unwrap();
        insert_unnoticed(&program, 1, foreign.as_fd());

        rig.inject(&[packet_to(rig, OTHER_PORT, b"held"), packet_to(rig, PORT, b"held")]);
        let mut held = umem.batch(1);
        wait_until("the packet has come", || rx.recv(&mut held).unwrap() == 1);
        drop(foreign);
        drop((fill, rx));

        wait_until("the queue is released", || umem.census().lost < FILL - 1);
        let mut others = umem.batch(umem.frames());
        others.alloc(usize::MAX, 60).unwrap();
        assert!(held.get(0).unwrap().ends_with(b"held"), "the frame has two owners");
        assert_eq!(others.len(), umem.frames() - 2);
        drop((held, others));
        assert_eq!(umem.census().pool, umem.frames());
        assert_pool_has(&umem, umem.frames());
    });
}

fn joined_senders_close_on_a_dead_link(rig: &Rig) {
    let mut stays = rig.socket();
    let client = rig.client();
    let umem = stays.umem();
    let mut batch = stays.batch(25);
    let at_rest = umem.census();
    rig.near.set_up(false).unwrap();
    for _ in 0..20 {
        let mut joined = stays.join(&rig.options()).unwrap();
        for _ in 0..25 {
            batch.push(&rig.outbound(b"late")).unwrap();
        }
        assert_eq!(joined.try_send(&mut batch).unwrap(), 25);
    }
    assert_eq!(umem.census().kernel, at_rest.kernel + 500);
    rig.restore_link();
    wait_until("the frames are back", || {
        stays.try_recv(&mut batch).unwrap() == 0 && umem.census() == at_rest
    });
    for _ in 0..500 {
        assert_eq!(datagram(&client), b"late");
    }
    assert_pool_has(&umem, at_rest.pool);
}

fn ports_open_and_close_on_one_umem(rig: &Rig) {
    let umem = rig.umem().frames(8192).build().unwrap();
    // A guest is slow, and sends a shorter burst.
    let burst = if scaled(20) > 1 { 1000 } else { 128 };
    for _ in 0..9 {
        let port = rig.port(Filter::udp_port(PORT)).queues([0]).shared_umem(&umem).open().unwrap();
        assert!(!port.fallbacks().iter().any(|fallback| fallback.kind() == FallbackKind::Frames));
        assert_burst_arrives(rig, &port.sockets()[0], burst);
    }
    assert_eq!(umem.census().pool, 8192);
    assert_pool_has(&umem, 8192);
}

/// With frames in other hands, those of the closed port must each be known. No ring names the one that the
/// kernel keeps for the next packet when an RX ring is full.
#[test]
fn a_port_that_comes_and_goes_beside_another_gives_its_frames_back() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        let umem = rig.umem().frames(8192).build().unwrap();
        let stays = xskit::Binding::new(rig.near.name(), 1).rx(&umem).unwrap();
        let mut held = umem.batch(1);
        let mut batch = umem.batch(300);
        held.push(b"held").unwrap();
        let at_rest = umem.census();
        let mut lost = 0;
        for round in 0..8 {
            let ring_size = if round % 2 == 0 { 64 } else { 2048 };
            let builder = rig.port(Filter::udp_port(PORT)).queues([0]).shared_umem(&umem);
            let port = builder.options(rig.options().rx_ring(ring_size)).open().unwrap();
            let mut socket = port.into_iter().next().unwrap();
            let flood = rig.flood();
            read_a_little(&mut socket);
            if round < 4 {
                socket.send_one(&rig.outbound(b"sent")).unwrap();
                rig.near.set_up(false).unwrap();
                batch.alloc(300, 60).unwrap();
                assert_eq!(socket.try_send(&mut batch).unwrap(), 300);
            }
            drop((socket, flood));
            let census = umem.census();
            assert!(census.lost <= lost + 1, "round {round}: {census:?}");
            lost = census.lost;
            assert_eq!(census.pool + lost, at_rest.pool, "round {round}: {census:?}");
            rig.near.set_up(true).unwrap();
            rig.await_carrier();
        }
        assert_pool_has(&umem, at_rest.pool - lost);
        assert_eq!(held.get(0).unwrap(), b"held");
        drop((stays, held, batch));
        assert_eq!(umem.census().pool, umem.frames());
    });
}

/// The duplicate holds the release up, as the reset of a NIC does when its program is detached.
#[test]
fn the_first_census_waits_for_a_release_that_comes_long_after_the_close() {
    Rig::with(Mode::Native, |rig| {
        let _program = rig.program(Filter::none());
        let umem = rig.umem().build().unwrap();
        let socket = first_socket(rig, &umem);
        let duplicate = socket.as_fd().try_clone_to_owned().unwrap();
        drop(socket);
        thread::sleep(Duration::from_secs(1));
        drop(duplicate);
        assert_eq!(umem.census().pool, umem.frames());
    });
}

/// The socket lives on in the duplicate, and can still be given packets.
fn a_duplicate_descriptor_keeps_the_frames_lost(rig: &Rig) {
    let _program = rig.program(Filter::none());
    let umem = rig.umem().build().unwrap();
    let socket = first_socket(rig, &umem);
    let duplicate = socket.as_fd().try_clone_to_owned().unwrap();
    drop(socket);
    assert_eq!(umem.census().lost, FILL);
    assert_eq!(umem.census().kernel, 0);
    assert_pool_has(&umem, umem.frames() - FILL);
    drop(duplicate);
    wait_until("the frames are back", || umem.census().lost == 0);
    assert_pool_has(&umem, umem.frames());
}

#[test]
fn an_open_that_is_short_of_frames_says_so() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        let umem = rig.umem().frames(3000).build().unwrap();
        let open = |queue| rig.port(Filter::none()).queues([queue]).shared_umem(&umem).open();
        let shortage = |port: &xskit::Port| {
            let found = port
                .fallbacks()
                .into_iter()
                .find(|fallback| fallback.kind() == FallbackKind::Frames);
            found.map(|fallback| fallback.reason().to_owned())
        };
        let port = open(0).unwrap();
        assert_eq!(shortage(&port), None);
        let _duplicate = port.sockets()[0].as_fd().try_clone_to_owned().unwrap();
        drop(port);
        let reason = shortage(&open(1).unwrap()).expect("a fallback");
        assert!(reason.contains("618 of 2176") && reason.contains("2176 are lost"), "{reason}");

        let required = rig.options().fill_frames(2176);
        let refused = xskit::Binding::new(rig.near.name(), 1).options(required).rx(&umem);
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::OutOfFrames);
    });
}

#[test]
fn a_closing_socket_spares_a_key_that_another_loader_has_reassigned() {
    Rig::with(Mode::Native, |rig| {
        let program = program_with_two_slots(rig);
        let umem = rig.umem().frames(8192).build().unwrap();
        let adopted = adopted_map(&program);
        let mut stays = first_socket(rig, &umem);

        let replaced = stays.join(&rig.options()).unwrap();
        adopted.insert(0, &replaced).unwrap();
        insert_unnoticed(&program, 0, stays.as_fd());
        drop(replaced);
        rig.client().send(b"still").unwrap();
        assert_eq!(payload(&mut stays), b"still");
    });
}

/// The duplicate keeps the socket open, so only xskit can have emptied its key.
#[test]
fn a_socket_under_a_flood_leaves_another_loaders_map() {
    Rig::with(Mode::Native, |rig| {
        let program = program_with_two_slots(rig);
        let umem = rig.umem().build().unwrap();
        let adopted = adopted_map(&program);
        let mut stays = first_socket(rig, &umem);
        let _flood = flood(rig, OTHER_PORT);
        let unclaimed = || program.statistics().unwrap().unclaimed;
        // On a busy machine the flood can pause for the whole of one close.
        wait_until("a close empties the key", || {
            let mut joined = stays.join(&rig.options().rx_ring(64)).unwrap();
            adopted.insert(1, &joined).unwrap();
            read_a_little(&mut joined);
            let _duplicate = joined.as_fd().try_clone_to_owned().unwrap();
            let before = unclaimed();
            drop(joined);
            rig.client().send_to(b"x", (rig.near.ipv4(), OTHER_PORT)).unwrap();
            unclaimed() > before
        });
    });
}

#[test]
fn a_receiver_that_closed_alone_leaves_the_map_when_another_joins() {
    Rig::with(Mode::Native, |rig| {
        let program = program_with_two_slots(rig);
        let umem = rig.umem().build().unwrap();
        let (fill, rx) = rig.binding().options(options(rig)).rx(&umem).unwrap();
        program.register(&rx).unwrap();
        drop(rx);
        let _joined = fill.join_rx(&rig.options()).unwrap();
        let local = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        rig.client().send(b"for the kernel").unwrap();
        assert_eq!(datagram(&local), b"for the kernel");
        assert_eq!(fill.info().occupancy().fill, FILL);
    });
}

#[test]
fn passed_sockets_reuse_a_umem_without_any_capability() {
    Rig::with(Mode::Native, |rig| {
        let umem = rig.umem().frames(1000).build().unwrap();
        let sockets: Vec<_> = (0..4).map(|_| xskit::bind::UnboundSocket::new().unwrap()).collect();
        crate::startup::without(&[caps::Capability::CAP_NET_RAW], || {
            for socket in sockets {
                let binding = rig.binding().options(options(rig)).socket(socket);
                let (fill, _rx) = binding.rx(&umem).unwrap();
                assert_eq!(fill.info().occupancy().fill, FILL);
                assert_eq!(umem.census().lost, 0);
            }
            assert_eq!(umem.census().lost, FILL);
        });
        assert_eq!(umem.census().pool, 1000);
        assert_pool_has(&umem, 1000);
    });
}

#[test]
fn only_so_many_closed_senders_are_kept() {
    // Another test's child would keep the closed sockets, and so their frames, until its `exec`.
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let mut stays = rig.socket();
            let umem = stays.umem();
            let mut batch = stays.batch(1);
            let at_rest = umem.census();
            let shares_ring = |socket: &Socket| {
                socket
                    .info()
                    .fallbacks()
                    .iter()
                    .any(|fallback| fallback.kind() == FallbackKind::OwnTxRing)
            };
            // Each closed sender with a TX ring of its own is kept until that ring empties, up to 64 of them.
            let given_up = if shares_ring(&stays.join(&rig.options()).unwrap()) { 0 } else { 6 };
            rig.near.set_up(false).unwrap();
            for _ in 0..70 {
                batch.push(&rig.outbound(b"late")).unwrap();
                let mut joined = stays.join(&rig.options()).unwrap();
                assert_eq!(joined.try_send(&mut batch).unwrap(), 1);
            }
            assert_eq!(umem.census().lost, given_up);
            rig.restore_link();
            wait_until("the others are back", || {
                stays.try_flush().is_ok() && umem.census().kernel == at_rest.kernel
            });
            assert_pool_has(&umem, at_rest.pool - given_up);
            drop(stays);
            assert_eq!(umem.census().pool, umem.frames());
        });
    });
}

#[cfg(feature = "net")]
mod udp {
    use std::net::SocketAddr;

    use futures_util::FutureExt;
    use xskit::net::UdpSocket;

    use super::*;

    fn with_two_ports(
        frames: u32,
        depth: u32,
        test: impl AsyncFnOnce(&Rig, &dyn Fn(u16) -> UdpSocket),
    ) {
        // A child that another test is starting would hold the closed socket's port for a moment.
        in_own_process(|| {
            Rig::with(Mode::Native, |rig| {
                crate::rig::unhide_tags(&rig.near);
                let builder =
                    UdpSocket::builder(rig.near.name()).frames_per_queue(frames).queue_depth(depth);
                let bind = |port| builder.bind((rig.near.ipv4(), port).into()).unwrap();
                let runtime =
                    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
                runtime.block_on(test(rig, &bind));
            })
        });
    }

    #[test]
    fn sockets_close_under_a_flood() {
        with_two_ports(4096, 512, async |rig, bind| {
            let stays = bind(PORT);
            let flood = flood(rig, OTHER_PORT);
            for _ in 0..scaled(600) {
                let socket = bind(OTHER_PORT);
                let mut batch = socket.batch(64);
                let received = tokio::time::timeout(PATIENCE, socket.recv_batch(&mut batch));
                received.await.unwrap().unwrap();
            }
            flood.stop().unwrap();
            rig.assert_ping_works();
            // The flood may have overflowed the ring that the two share.
            let earlier_drops = stays.statistics().unwrap().drops.total();
            let client = rig.client();
            for _ in 0..10 {
                rig.assert_ping_works();
                for _ in 0..50 {
                    client.send(b"burst").unwrap();
                }
            }
            rig.assert_ping_works();
            assert_eq!(stays.statistics().unwrap().drops.total(), earlier_drops);
            for _ in 0..500 {
                let mut buffer = [0; 8];
                let received = tokio::time::timeout(PATIENCE, stays.recv_from(&mut buffer));
                received.await.unwrap().unwrap();
            }
            assert_eq!(stays.statistics().unwrap().rx_via_kernel, 0);
        });
    }

    /// Whether one datagram left without a wait.
    fn send_at_once(socket: &UdpSocket, payload: &[u8], to: SocketAddr) -> bool {
        let sending = tokio::task::unconstrained(socket.send_to(payload, to));
        matches!(sending.now_or_never(), Some(Ok(_)))
    }

    /// Whether one datagram left at once, and through AF_XDP.
    fn send_fast(socket: &UdpSocket, to: SocketAddr) -> bool {
        let before = socket.statistics().unwrap().tx_via_kernel;
        send_at_once(socket, b"fast", to) && socket.statistics().unwrap().tx_via_kernel == before
    }

    #[test]
    fn senders_close_on_a_dead_link() {
        with_two_ports(512, 64, async |rig, bind| {
            let stays = bind(PORT);
            let client = rig.client();
            let nobody = SocketAddr::from((rig.far.ipv4(), 9));
            for _ in 0..20 {
                let socket = bind(OTHER_PORT);
                wait_until("it sends through AF_XDP", || send_fast(&socket, nobody));
                // Packets enter the ring until the socket hears that its route is gone.
                std::thread::scope(|scope| {
                    let near = &rig.near;
                    scope.spawn(|| near.set_up(false).unwrap());
                    while send_at_once(&socket, b"late", nobody) {}
                });
                drop(socket);
                rig.near.set_up(true).unwrap();
                rig.near.set_neighbour(rig.far.ipv4().into(), rig.far.mac()).unwrap();
                rig.restore_link();
            }
            let peer = client.local_addr().unwrap();
            wait_until("the other sends through AF_XDP", || send_fast(&stays, peer));
            assert_eq!(datagram(&client), b"fast");
        });
    }
}
