//! How the socket waits: on threads, on the executor and on tokio.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use socket2::{Domain, Protocol, SockRef, Socket, Type};
use xskit::executor::{Executor, Wait};
use xskit::net::{BlockingUdpSocket, Departure, LocalUdpSocket};

use super::{bind, builder_of, ip, run, sysctl, via_kernel, with_both_families};
use crate::rig::{PATIENCE, PORT, Rig, datagram, kernel_socket, numbered, scaled, wait_until};

in_every_mode!(
    threads_share_a_socket,
    the_executor_serves_in_each_way,
    sending_needs_no_timer_of_tokio
);

/// One for each path.
fn clients(rig: &Rig) -> [std::net::UdpSocket; 2] {
    // It is down beside a guest's NICs.
    ip(&rig.near, "link set lo up");
    let local = kernel_socket(&rig.near, ([127, 0, 0, 1], 0).into());
    local.connect(("127.0.0.1", PORT)).unwrap();
    [rig.client(), local]
}

/// Gives what comes back.
fn ask_both_ways(clients: &[std::net::UdpSocket; 2], each: u32) -> BTreeSet<Vec<u8>> {
    for number in 0..2 * each {
        clients[number as usize % 2].send(&numbered(number)).unwrap();
    }
    (0..2 * each).map(|number| datagram(&clients[number as usize % 2])).collect()
}

fn threads_share_a_socket(rig: &Rig) {
    let socket: BlockingUdpSocket = builder_of(rig).bind(([0; 4], PORT).into()).unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
    assert_eq!(socket.recv(&mut []).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(
        socket.set_read_timeout(Some(Duration::ZERO)).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let rounds = scaled(100);
    let clients = clients(rig);
    for _ in 0..rounds {
        thread::scope(|scope| {
            // Each thread takes one datagram and ends, so each must be woken.
            for _ in 0..6 {
                scope.spawn(|| {
                    let mut buffer = [0; 2048];
                    let (len, peer) = socket.recv_from(&mut buffer).unwrap();
                    socket.send_to(&buffer[..len], peer).unwrap();
                });
            }
            assert_eq!(ask_both_ways(&clients, 3), (0..6).map(numbered).collect());
        });
    }
    assert_eq!(via_kernel(&socket), (3 * u64::from(rounds), 3 * u64::from(rounds)));
}

fn the_executor_serves_in_each_way(rig: &Rig) {
    let socket: LocalUdpSocket = builder_of(rig).bind(([0; 4], PORT).into()).unwrap();
    let echo = async || -> std::io::Result<()> {
        let mut batch = socket.batch(8);
        loop {
            socket.recv_batch(&mut batch).await?;
            for mut datagram in batch.iter_mut() {
                datagram.reply();
            }
            socket.send_batch(&mut batch).await?;
        }
    };
    let clients = clients(rig);
    for wait in [Wait::Coalesce, Wait::Sleep, Wait::Adaptive, Wait::Spin, Wait::BusyPoll] {
        let executor = Executor::new().wait(wait).drain(PATIENCE);
        let handle = executor.handle();
        thread::scope(|scope| {
            let worker = scope.spawn(|| executor.block_on(echo()));
            let asked = scope.spawn(|| [(); 3].map(|()| ask_both_ways(&clients, 20))).join();
            handle.stop();
            assert_eq!(asked.unwrap(), [(); 3].map(|()| (0..40).map(numbered).collect()));
            let ended = xskit::Error::from(worker.join().unwrap().unwrap().unwrap_err());
            assert_eq!(ended.kind(), xskit::ErrorKind::Stopped);
        });
    }
    assert_eq!(via_kernel(&socket), (300, 300));
    let error = run(socket.recv(&mut [])).unwrap_err();
    assert!(error.to_string().contains("no executor runs here"), "{error}");
}

fn without_timers() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap()
}

/// In zero-copy mode the TX ring fills.
fn sending_needs_no_timer_of_tokio(rig: &Rig) {
    let socket = bind(rig);
    let client = rig.client();
    let payload = [7; 1000];
    let mut sent = 0;
    let datagrams = vec![(&payload[..], Departure::to(client.local_addr().unwrap())); 4000];
    while sent < datagrams.len() {
        sent += without_timers().block_on(socket.send_many(&datagrams[sent..])).unwrap();
    }
    assert_eq!(datagram(&client), payload);
    assert_eq!(via_kernel(&socket), (0, 0));
}

#[test]
fn senders_wait_for_room_in_the_kernel_socket() {
    with_both_families(async |rig| {
        let socket = Arc::new(bind(rig));
        let listener = kernel_socket(&rig.far, ([0; 4], PORT).into());
        // Datagrams for a neighbour that does not answer use up the send buffer.
        sysctl(&rig.near, "ipv4/neigh/near0/mcast_solicit", "600");
        SockRef::from(&*socket).set_send_buffer_size(8000).unwrap();
        let to = ([198, 18, 0, 7], PORT).into();
        let taken = std::iter::from_fn(|| socket.try_send_to(b"early", to).ok()).take(1000).count();
        assert!(taken < 1000);
        let blocked = Arc::new(AtomicUsize::new(0));
        let mut sends = Vec::new();
        for _ in 0..20 {
            let socket = Arc::clone(&socket);
            let blocked = Arc::clone(&blocked);
            sends.push(async move {
                let mut send = pin!(socket.send_to(b"late", to));
                assert!(poll_fn(|cx| Poll::Ready(send.as_mut().poll(cx))).await.is_pending());
                blocked.fetch_add(1, Relaxed);
                send.await
            });
        }
        let sending = thread::spawn(move || {
            without_timers().block_on(async {
                let tasks: tokio::task::JoinSet<_> = sends.into_iter().collect();
                assert!(tasks.join_all().await.iter().all(Result::is_ok));
            });
        });
        wait_until("every task has found no room", || blocked.load(Relaxed) == 20);
        rig.far.add_address(to.ip()).unwrap();
        let late = (0..taken + 20).filter(|_| datagram(&listener) == b"late").count();
        assert_eq!((late, sending.join().unwrap()), (20, ()));
    });
}

#[test]
fn ten_thousand_waiting_tasks_are_left_alone() {
    with_both_families(async |rig| {
        const TASKS: usize = 10_000;
        let socket = Arc::new(bind(rig));
        let polls = Arc::new(AtomicUsize::new(0));
        let wait = async |(socket, polls): (Arc<xskit::net::UdpSocket>, Arc<AtomicUsize>)| {
            let mut receiving = pin!(socket.recv(&mut []));
            poll_fn(|cx| {
                polls.fetch_add(1, Relaxed);
                receiving.as_mut().poll(cx)
            })
            .await
        };
        let descriptor = socket.as_fd().try_clone_to_owned().unwrap();
        let each = std::iter::repeat_n((Arc::clone(&socket), Arc::clone(&polls)), TASKS);
        let mut tasks: tokio::task::JoinSet<_> = each.map(wait).collect();
        while polls.load(Relaxed) < TASKS {
            tokio::task::yield_now().await;
        }
        // Only the periodic look of the socket's own thread finds an option that was set on a kept
        // descriptor. So each new TTL on the wire shows that the thread has had another turn.
        let open_raw = || Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP));
        let mut wire = rig.far.namespace().run(open_raw).unwrap().unwrap();
        wire.set_read_timeout(Some(PATIENCE)).unwrap();
        for ttl in [7, 8] {
            SockRef::from(&descriptor).set_ttl_v4(ttl.into()).unwrap();
            let mut ip_header = [0; 20];
            let follow = async {
                while ip_header[8] != ttl {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    socket.try_send_to(b"probe", (rig.far.ipv4(), PORT).into()).unwrap();
                    wire.read_exact(&mut ip_header).unwrap();
                }
            };
            tokio::time::timeout(PATIENCE, follow).await.unwrap();
        }
        assert_eq!(via_kernel(&socket), (0, 0));
        assert_eq!(polls.load(Relaxed), TASKS);
        rig.client().send(b"one").unwrap();
        tokio::time::timeout(PATIENCE, tasks.join_next()).await.unwrap().unwrap().unwrap().unwrap();
    });
}

#[test]
fn the_kernel_sockets_datagrams_go_to_whichever_asks() {
    Rig::with_veth(xskit::testing::VethPair::builder().queues(2), xskit::Mode::Native, |rig| {
        let sockets = super::builder(rig).bind_each_queue(([0; 4], PORT).into()).unwrap();
        let local = kernel_socket(&rig.near, ([127, 0, 0, 1], 0).into());
        for number in 0..2 {
            local.send_to(&numbered(number), ("127.0.0.1", PORT)).unwrap();
        }
        for (socket, number) in sockets.iter().zip(0..) {
            assert_eq!(run(super::next(socket)).0, numbered(number));
        }
    });
}

#[test]
fn every_datagram_is_delivered_or_counted() {
    with_both_families(async |rig| {
        let socket = super::builder(rig).queue_depth(64).bind(([0; 4], PORT).into()).unwrap();
        SockRef::from(&socket).set_recv_buffer_size(10_000).unwrap();
        let client = rig.client();
        let local = kernel_socket(&rig.near, ([127, 0, 0, 1], 0).into());
        for _ in 0..200 {
            client.send(b"fast").unwrap();
            local.send_to(b"slow", ("127.0.0.1", PORT)).unwrap();
        }
        wait_until("the socket is full", || {
            socket.statistics().unwrap().drops.rx_ring_full == 200 - 64
        });
        let mut delivered = 0;
        wait_until("all are accounted for", || {
            delivered += std::iter::from_fn(|| socket.try_recv(&mut []).ok()).count() as u64;
            delivered + socket.statistics().unwrap().drops.total() == 400
        });
        assert!((65..200).contains(&delivered), "{delivered}");
    });
}
