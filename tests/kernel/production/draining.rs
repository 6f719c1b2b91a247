//! A socket that keeps its peers through a take-over.

use std::net::UdpSocket;
use std::time::Duration;

use nix::sys::signal::Signal;
use xskit::Want;
use xskit::net::{Departure, Ecn};

use super::strangers::announce;
use super::*;
use crate::allocation::allocations_in;
use crate::rig::{PATIENCE, datagram, in_own_process, kernel_socket, second_process};

const LONG: Duration = Duration::from_secs(600);

fn keeping(rig: &Rig) -> UdpBuilder<OnThreads> {
    builder(rig).keep_peers(LONG)
}

/// A server that answers each datagram with its name and the number of the socket.
struct Named {
    sockets: Vec<Arc<BlockingUdpSocket>>,
    threads: Vec<JoinHandle<()>>,
}

impl Named {
    fn start(builder: &UdpBuilder<OnThreads>, name: u8, count: usize) -> Self {
        Self::on(builder.bind_several(any(PORT), count).unwrap(), name)
    }

    /// Returns once its take-over is final.
    fn on(sockets: Vec<BlockingUdpSocket>, name: u8) -> Self {
        let sockets: Vec<_> = sockets.into_iter().map(Arc::new).collect();
        let _ = sockets[0].try_peek_sender();
        let mut threads = Vec::new();
        for (number, socket) in (0..).zip(sockets.clone()) {
            threads.push(thread::spawn(move || {
                loop {
                    match socket.recv_from(&mut []) {
                        Ok((_, peer)) => socket.send_to(&[name, number], peer).unwrap(),
                        Err(error) => {
                            return assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
                        }
                    };
                }
            }));
        }
        Self { sockets, threads }
    }

    fn has_ended(&self) -> bool {
        self.threads.iter().all(JoinHandle::is_finished)
    }
}

impl Drop for Named {
    fn drop(&mut self) {
        self.sockets[0].drain();
        for thread in self.threads.drain(..) {
            assert!(thread.join().is_ok() || thread::panicking());
        }
    }
}

fn peer(rig: &Rig) -> UdpSocket {
    let peer = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
    peer.connect((rig.near.ipv4(), PORT)).unwrap();
    peer
}

/// The name of the server that answers, and the number of its socket.
#[track_caller]
fn ask(peer: &UdpSocket) -> [u8; 2] {
    peer.send(b"who?").unwrap();
    datagram(peer).try_into().unwrap()
}

#[test]
fn each_peer_stays_with_its_process_and_socket_and_new_ones_go_to_the_newest() {
    for fast_path in [Want::Required, Want::Never] {
        with_queues(4, |rig| {
            let builder = keeping(rig).fast_path(fast_path);
            let mut servers = Vec::<Named>::new();
            let mut peers = Vec::new();
            for (name, count) in (0..).zip([4, 1, 3, 4]) {
                assert!(servers.last().is_none_or(|old| !old.sockets[0].is_replaced()));
                servers.push(Named::start(&builder, name, count));
                for _ in 0..12 {
                    let peer = peer(rig);
                    let answer = ask(&peer);
                    assert_eq!(answer[0], name);
                    peers.push((peer, answer));
                }
                for (peer, answer) in &peers {
                    assert_eq!(ask(peer), *answer);
                }
            }
            let draining = servers[3].sockets[0].draining_processes();
            let figures: Vec<_> =
                draining.iter().map(|old| (old.id, old.forwarded, old.dropped)).collect();
            assert_eq!(figures, [(std::process::id(), 12, 0); 3]);
            assert!(servers[..3].iter().all(|old| old.sockets[0].is_replaced()));

            // The newest ends, and then one in the middle. Their peers go to whichever is newest then.
            drop(servers.remove(3));
            drop(servers.remove(1));
            for (peer, answer) in &peers {
                match answer[0] {
                    0 | 2 => assert_eq!(ask(peer), *answer),
                    _ => assert_eq!(ask(peer)[0], 2),
                }
            }
        });
    }
}

#[test]
fn take_overs_under_load_lose_and_repeat_nothing_and_move_no_peer() {
    with_queues(2, |rig| {
        let first = Echo::start(&keeping(rig));
        let load = load(rig, PORT);
        load.await_answers(500);
        let mut later = Vec::new();
        for _ in 0..3 {
            let socket = keeping(rig).bind(any(PORT)).unwrap();
            let _ = socket.try_peek_sender();
            later.push(Echo::on(socket));
            // With no peer of its own, it would end when it is replaced.
            let own = peer(rig);
            own.send(b"hello").unwrap();
            datagram(&own);
            load.await_answers(500);
        }
        for server in &later {
            assert_eq!(server.socket.statistics().unwrap().rx_packets, 1);
        }
        // The newest ends in good order, and then the one that has the peers.
        drop(later.pop());
        load.await_answers(500);
        first.socket.drain();
        first.await_end();
        load.await_answers(500);
        assert_flawless(load);
    });
}

#[test]
fn a_peer_that_comes_while_the_new_process_starts_stays_with_the_old_one() {
    with_queues(2, |rig| {
        let _old = Named::start(&keeping(rig), 0, 1);
        let slow_to_start = keeping(rig).bind(any(PORT)).unwrap();
        let peer = peer(rig);
        assert_eq!(ask(&peer)[0], 0);
        let _new = Named::on(vec![slow_to_start], 1);
        assert_eq!(ask(&peer)[0], 0);
    });
}

#[test]
fn a_new_process_that_takes_longer_to_start_than_peers_are_kept_forgets_none() {
    with_queues(1, |rig| {
        let idle = Duration::from_millis(500);
        let _old = Named::start(&keeping(rig), 0, 1);
        let peer = peer(rig);
        assert_eq!(ask(&peer)[0], 0);
        let slow_to_start = builder(rig).keep_peers(idle).bind(any(PORT)).unwrap();
        thread::sleep(5 * idle);
        let _new = Named::on(vec![slow_to_start], 1);
        assert_eq!(ask(&peer)[0], 0);
    });
}

#[test]
fn older_processes_end_with_the_newest_only_while_one_that_forwards_nothing_takes_over() {
    with_queues(1, |rig| {
        let oldest = Named::start(&keeping(rig), 0, 1);
        let peer = peer(rig);
        assert_eq!(ask(&peer)[0], 0);
        let newest = Named::start(&keeping(rig), 1, 1);
        drop(builder(rig).bind(any(PORT)).unwrap());
        wait_until("the take-over has failed", || newest.sockets[0].mode() == Mode::Native);
        drop(newest);
        assert_eq!(ask(&peer)[0], 0);

        let newest = Named::start(&keeping(rig), 2, 1);
        let _slow_to_start = builder(rig).bind(any(PORT)).unwrap();
        drop(newest);
        wait_until("the oldest has ended", || oldest.has_ended());
    });
}

#[test]
fn a_drained_socket_whose_older_processes_have_ended_can_be_taken_over() {
    with_queues(1, |rig| {
        let first = Named::start(&keeping(rig), 0, 1);
        let second = Named::start(&keeping(rig), 1, 1);
        wait_until("the first has ended, for lack of peers", || first.has_ended());
        second.sockets[0].drain();
        let _third = Named::start(&keeping(rig), 2, 1);
        assert_eq!(ask(&peer(rig))[0], 2);
    });
}

#[test]
fn the_old_socket_ends_when_its_peers_fall_silent_or_at_its_deadline() {
    with_queues(2, |rig| {
        let peer = peer(rig);
        let forgetful = Named::start(&builder(rig).keep_peers(Duration::from_secs(2)), 0, 2);
        assert_eq!(ask(&peer)[0], 0);
        let impatient = keeping(rig).drain_deadline(Duration::from_millis(300));
        let impatient = Named::start(&impatient, 1, 2);
        wait_until("it has no peer left", || forgetful.has_ended());
        assert_eq!(ask(&peer)[0], 1);

        let _last = Named::start(&keeping(rig), 2, 2);
        // Each question is answered, though the peer never falls silent.
        wait_until("the deadline has passed", || ask(&peer)[0] == 2);
        wait_until("it has ended", || impatient.has_ended());
    });
}

#[test]
fn a_forwarded_datagram_is_whole_and_costs_no_allocation() {
    with_queues(1, |rig| {
        let builder = keeping(rig).last_port(PORT + 1);
        let old = builder.bind(any(PORT)).unwrap();
        old.set_read_timeout(Some(PATIENCE)).unwrap();
        let bind_far =
            || BlockingUdpSocket::builder("far0").fast_path(Want::Never).bind(([0; 4], 0).into());
        let peer = rig.far.namespace().run(bind_far).unwrap().unwrap();
        let departure =
            Departure::to((rig.near.ipv4(), PORT + 1).into()).dscp(9).ecn(Ecn::Ect1).ttl(7);
        peer.send_with(b"first", departure).unwrap();
        let mut buffer = vec![0; 1 << 16];
        let (_, direct) = old.recv_with(&mut buffer).unwrap();

        let new = builder.bind(any(PORT)).unwrap();
        let _ = new.try_recv(&mut []);
        // The longest comes in fragments, and so through the kernel.
        for len in [0, 1400, 65_507] {
            let payload: Vec<_> = (0..len).map(|index| (index % 251) as u8).collect();
            let forwarded = new.statistics().unwrap().rx_forwarded;
            peer.send_with(&payload, departure).unwrap();
            wait_until("it is forwarded", || {
                assert_eq!(allocations_in(|| assert!(new.try_recv(&mut []).is_err())), 0);
                new.statistics().unwrap().rx_forwarded > forwarded
            });
            assert_eq!(old.recv_with(&mut buffer).unwrap(), (len, direct));
            assert!(buffer[..len] == payload);
        }
    });
}

fn keep_peers_until_killed() {
    let builder = BlockingUdpSocket::builder("near0").replaceable(true).keep_peers(LONG);
    let server = Named::start(&builder, 0, 1);
    eprintln!("serving");
    wait_until("it is replaced", || server.sockets[0].is_replaced());
    eprintln!("replaced");
    wait_until("it ends", || server.has_ended());
}

#[test]
fn what_is_held_for_a_stopped_process_is_bounded_and_counted() {
    const FLOOD: u64 = 8000;
    let Some(old) = second_process(keep_peers_until_killed) else { return };
    with_queues(1, |rig| {
        let mut old = Example::of(&mut old());
        assert_eq!(old.next_message(), "serving\n");
        let early = peer(rig);
        assert_eq!(ask(&early)[0], 0);
        let new = Named::start(&keeping(rig), 1, 1);
        assert_eq!(old.next_message(), "replaced\n");
        old.signal(Signal::SIGSTOP);

        let late = peer(rig);
        for _ in 0..FLOOD / 100 {
            for _ in 0..100 {
                early.send(&[0; 1400]).unwrap();
            }
            assert_eq!(ask(&late)[0], 1);
        }
        let socket = &new.sockets[0];
        let [stopped] = socket.draining_processes()[..] else { panic!("it is not listed") };
        assert_eq!((stopped.id, stopped.forwarded + stopped.dropped), (old.id(), FLOOD));
        assert!((4 << 20..17 << 18).contains(&stopped.held_bytes), "{stopped:?}");
        let counts = socket.statistics().unwrap();
        assert_eq!(
            (counts.rx_forwarded, counts.drops.not_forwarded),
            (stopped.forwarded, stopped.dropped)
        );

        // Even with no room, it learns that it must end.
        let _plain = Named::start(&builder(rig), 2, 1);
        wait_until("the second has ended", || new.has_ended());
        old.signal(Signal::SIGCONT);
        old.finish(0);
    });
}

#[test]
fn the_peers_of_a_killed_process_go_to_the_new_one_and_lose_nothing_more() {
    let Some(old) = second_process(keep_peers_until_killed) else { return };
    with_queues(1, |rig| {
        let mut old = Example::of(&mut old());
        assert_eq!(old.next_message(), "serving\n");
        let peer = peer(rig);
        assert_eq!(ask(&peer)[0], 0);
        let new = Named::start(&keeping(rig), 1, 1);
        assert_eq!(ask(&peer)[0], 0);
        drop(old);
        assert_eq!(ask(&peer)[0], 1);
        assert_eq!(new.sockets[0].draining_processes(), []);
    });
}

#[test]
fn a_take_over_beyond_the_limit_is_refused_until_a_process_has_ended() {
    with_queues(1, |rig| {
        let builder = keeping(rig).fast_path(Want::Never).most_peers(100);
        let mut generations = Vec::new();
        for name in 0..=32 {
            let server = Named::start(&builder, name, 1);
            let peer = peer(rig);
            assert_eq!(ask(&peer)[0], name);
            generations.push((server, peer, name));
        }
        let error = builder.bind(any(PORT)).unwrap_err().to_string();
        let remedy = format!("stop the oldest, process {}", std::process::id());
        assert!(
            error.contains("32 processes that still drain") && error.contains(&remedy),
            "{error}"
        );
        drop(generations.remove(0));
        let _next = Named::start(&builder, 33, 1);
        for (_, peer, name) in &generations {
            assert_eq!(ask(peer)[0], *name);
        }
    });
}

#[test]
fn a_peer_that_the_table_has_no_room_for_is_served_and_counted() {
    with_queues(1, |rig| {
        let old = Named::start(&keeping(rig).most_peers(2), 0, 1);
        let peers = [(); 3].map(|()| peer(rig));
        assert_eq!(peers.each_ref().map(|peer| ask(peer)[0]), [0, 0, 0]);
        assert_eq!(old.sockets[0].statistics().unwrap().rx_from_unkept_peers, 1);
        let _new = Named::start(&keeping(rig), 1, 1);
        assert_eq!(peers.each_ref().map(|peer| ask(peer)[0]), [0, 0, 1]);
    });
}

#[test]
fn a_socket_from_systemd_keeps_its_peers_too() {
    with_queues(2, |rig| {
        let passed = UdpSocket::bind(any(PORT)).unwrap();
        let adopt = || keeping(rig).adopt_several(passed.try_clone().unwrap(), 2).unwrap();
        let _old = Named::on(adopt(), 0);
        let early = peer(rig);
        assert_eq!(ask(&early)[0], 0);
        let new = Named::on(adopt(), 1);
        assert_eq!((ask(&early)[0], ask(&peer(rig))[0]), (0, 1));
        drop(new);
        let _next = Named::on(adopt(), 2);
        assert_eq!((ask(&early)[0], ask(&peer(rig))[0]), (0, 2));
    });
}

#[test]
fn a_socket_from_systemd_is_not_read_beside_a_stopped_process_that_drains_whatever_strangers_say() {
    // Another test's child would keep the strangers' names until its `exec`.
    in_own_process(|| {
        with_queues(1, |rig| {
            let passed = UdpSocket::bind(any(PORT)).unwrap();
            let builder = keeping(rig).fast_path(Want::Never);
            let adopt = || builder.adopt(passed.try_clone().unwrap());
            let topic = format!("udp/::%0/{PORT}+{PORT}/1-0");
            let draining = format!("draining/{topic}");
            let strangers = as_nobody(|| [announce(&topic), announce(&draining)]);
            drop(adopt().unwrap());
            drop(strangers);

            let _stopped = announce(&format!("{draining}1"));
            let error = adopt().unwrap_err().to_string();
            assert!(error.contains("still drains"), "{error}");
        });
    });
}
