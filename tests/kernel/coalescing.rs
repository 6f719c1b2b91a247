//! One wake-up serves many packets, whichever way a socket is driven.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use futures_util::FutureExt;
use xskit::executor::{self, Executor, spawn_local, yield_now};
use xskit::net::UdpSocket;
use xskit::socket::{AsyncSocket, Runtime};
use xskit::{ErrorKind, Filter, Mode, Program, Socket};

use crate::allocation::allocations_in;
use crate::rig::{PATIENCE, PORT, Rig, numbered, wait_until};

in_every_mode!(blocking_calls, a_closure, a_future, tokio_sockets, the_udp_socket);

/// The longest there is, so that the stream counts as dense on a slow machine too.
const DELAY: Duration = Duration::from_millis(100);
const PACKETS: usize = 400;
/// Time enough for a receiver that sleeps on its socket to take each packet alone.
const GAP: Duration = Duration::from_micros(300);

#[derive(Default)]
struct Received {
    packets: AtomicUsize,
    batches: AtomicUsize,
}

impl Received {
    /// Counts a batch, and says whether more is to come.
    fn add(&self, packets: usize) -> bool {
        self.batches.fetch_add(1, Ordering::Relaxed);
        self.packets.fetch_add(packets, Ordering::Relaxed) + packets < PACKETS
    }
}

/// Sends a steady stream to `receive`, which must take all of it in few batches.
fn assert_gathers(rig: &Rig, receive: impl FnOnce(&Received)) {
    let client = rig.client();
    let received = Received::default();
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..PACKETS {
                client.send(&numbered(number as u32)).unwrap();
                thread::sleep(GAP);
            }
        });
        receive(&received);
    });
    let packets = received.packets.into_inner();
    let batches = received.batches.into_inner();
    assert!(packets == PACKETS && batches < PACKETS / 4, "{packets} in {batches} batches");
}

fn blocking_calls(rig: &Rig) {
    let mut socket = rig.socket();
    socket.coalesce(DELAY);
    let mut batch = socket.batch(PACKETS);
    assert_gathers(rig, |received| {
        let allocations = allocations_in(|| {
            while received.add(socket.recv(&mut batch).unwrap()) {
                socket.recycle(&mut batch).unwrap();
            }
        });
        assert_eq!(allocations, 0);
    });
}

fn a_closure(rig: &Rig) {
    let socket = rig.socket();
    let executor = Executor::new().coalesce(DELAY).batch_size(PACKETS);
    let handle = &executor.handle();
    assert_gathers(rig, |received| {
        let counters = socket.info().counters();
        let result = executor.run([socket], |_| {
            |batch, _| {
                if !received.add(batch.len()) {
                    handle.stop();
                }
                Ok(())
            }
        });
        result.unwrap();
        assert_eq!(counters.read().rx_packets, PACKETS as u64);
    });
}

async fn receive<R: Runtime>(mut socket: AsyncSocket<R>, received: &Received) -> xskit::Result<()> {
    let mut batch = socket.batch(PACKETS);
    while received.add(socket.recv(&mut batch).await?) {
        socket.recycle(&mut batch)?;
    }
    Ok(())
}

fn a_future(rig: &Rig) {
    let socket = rig.socket();
    let executor = Executor::new().coalesce(DELAY);
    assert_gathers(rig, |received| {
        executor.run_async([socket], async |socket| receive(socket, received).await).unwrap();
    });
}

#[test]
fn a_stop_wakes_a_spawned_task_that_naps() {
    Rig::with(Mode::Native, |rig| {
        let socket = rig.socket();
        let client = rig.client();
        let executor = Executor::new().coalesce(DELAY).drain(PATIENCE);
        let handle = executor.handle();
        let run = async {
            let mut socket = executor::AsyncSocket::new(socket).unwrap();
            let mut batch = socket.batch(PACKETS);
            for number in 0..100 {
                client.send(&numbered(number)).unwrap();
            }
            wait_until("all have come", || socket.info().occupancy().rx == 100);
            thread::sleep(GAP);
            assert_eq!(socket.recv(&mut batch).await.unwrap(), 100);
            socket.recycle(&mut batch).unwrap();
            let napper = spawn_local(async move { socket.recv(&mut batch).await });
            yield_now().await;
            handle.stop();
            for _ in 0..3 {
                yield_now().await;
            }
            napper.now_or_never().map(|received| received.unwrap_err().kind())
        };
        assert_eq!(executor.block_on(run).unwrap(), Some(ErrorKind::Stopped));
    });
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn tokio_sockets(rig: &Rig) {
    let mut socket = rig.socket();
    socket.coalesce(DELAY);
    assert_gathers(rig, |received| {
        let task = async { receive(xskit::tokio::AsyncSocket::new(socket)?, received).await };
        runtime().block_on(task).unwrap();
    });
}

/// It has no epoll set, and so no fine timer, until it first naps.
#[test]
fn a_tokio_socket_that_has_joined_its_queue() {
    Rig::with(Mode::Native, |rig| {
        let builder = Program::builder(Filter::udp_port(PORT));
        let program = builder.attach(rig.near.name()).unwrap();
        let umem = rig.umem().build().unwrap();
        let mut first = Socket::new(rig.binding().rx_tx(&umem).unwrap()).unwrap();
        let mut joined = first.join(&rig.options()).unwrap();
        program.register(&joined).unwrap();
        joined.coalesce(DELAY);
        assert_gathers(rig, |received| {
            let task = async { receive(xskit::tokio::AsyncSocket::new(joined)?, received).await };
            runtime().block_on(task).unwrap();
        });
    });
}

fn the_udp_socket(rig: &Rig) {
    let runtime = runtime();
    let _inside = runtime.enter();
    let builder = crate::net::builder(rig).queue_depth(512).coalesce(DELAY);
    let socket: UdpSocket = builder.bind((rig.near.ipv4(), PORT).into()).unwrap();
    assert_gathers(rig, |received| {
        let next = async || socket.recv_from(&mut [0; 64]).await.unwrap();
        let waiting = || std::iter::from_fn(|| next().now_or_never()).count();
        runtime.block_on(tokio::task::unconstrained(async {
            next().await;
            while received.add(1 + waiting()) {
                next().await;
            }
        }));
    });
    assert_eq!(socket.statistics().unwrap().rx_via_kernel, 0);
}
