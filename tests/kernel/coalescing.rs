//! One wake-up serves many packets, whichever way a socket is driven.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use futures_util::FutureExt;
use xskit::executor::Executor;
use xskit::net::UdpSocket;
use xskit::{AsyncSocket, Runtime};

use crate::allocation::allocations_in;
use crate::rig::{PORT, Rig, numbered};

in_every_mode!(blocking_calls, a_closure, a_future, tokio_sockets, the_udp_socket);

/// The longest there is, so that the stream counts as dense on a slow machine too.
const DELAY: Duration = Duration::from_millis(100);
const PACKETS: usize = 400;
/// Time enough for a receiver that sleeps on its socket to take each packet alone.
const GAP: Duration = Duration::from_micros(300);

#[derive(Default)]
struct Tally {
    packets: AtomicUsize,
    batches: AtomicUsize,
}

impl Tally {
    /// Counts a batch, and says whether more is to come.
    fn add(&self, packets: usize) -> bool {
        self.batches.fetch_add(1, Ordering::Relaxed);
        self.packets.fetch_add(packets, Ordering::Relaxed) + packets < PACKETS
    }
}

/// Sends a steady stream to `receive`, which must take all of it in few batches.
fn assert_gathers(rig: &Rig, receive: impl FnOnce(&Tally)) {
    let (client, tally) = (rig.client(), Tally::default());
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..PACKETS {
                client.send(&numbered(number as u32)).unwrap();
                thread::sleep(GAP);
            }
        });
        receive(&tally);
    });
    let (packets, batches) = (tally.packets.into_inner(), tally.batches.into_inner());
    assert!(packets == PACKETS && batches < PACKETS / 4, "{packets} in {batches} batches");
}

fn blocking_calls(rig: &Rig) {
    let mut socket = rig.socket();
    socket.coalesce(DELAY);
    let mut batch = socket.batch(PACKETS);
    assert_gathers(rig, |tally| {
        let allocations = allocations_in(|| {
            while tally.add(socket.recv(&mut batch).unwrap()) {
                socket.recycle(&mut batch).unwrap();
            }
        });
        assert_eq!(allocations, 0);
    });
}

fn a_closure(rig: &Rig) {
    let (socket, executor) = (rig.socket(), Executor::new().coalesce(DELAY).batch_size(PACKETS));
    let handle = &executor.handle();
    assert_gathers(rig, |tally| {
        let report = executor.run([socket], |_| {
            |batch, _| {
                if !tally.add(batch.len()) {
                    handle.stop();
                }
                Ok(())
            }
        });
        assert_eq!(report.unwrap().workers[0].packets, PACKETS as u64);
    });
}

async fn receive<R: Runtime>(mut socket: AsyncSocket<R>, tally: &Tally) -> xskit::Result<()> {
    let mut batch = socket.batch(PACKETS);
    while tally.add(socket.recv(&mut batch).await?) {
        socket.recycle(&mut batch)?;
    }
    Ok(())
}

fn a_future(rig: &Rig) {
    let (socket, executor) = (rig.socket(), Executor::new().coalesce(DELAY));
    assert_gathers(rig, |tally| {
        executor.run_async([socket], async |socket| receive(socket, tally).await).unwrap();
    });
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn tokio_sockets(rig: &Rig) {
    let mut socket = rig.socket();
    socket.coalesce(DELAY);
    assert_gathers(rig, |tally| {
        let task = async { receive(xskit::tokio::AsyncSocket::new(socket)?, tally).await };
        runtime().block_on(task).unwrap();
    });
}

fn the_udp_socket(rig: &Rig) {
    let runtime = runtime();
    let _inside = runtime.enter();
    let builder = crate::net::builder(rig).coalesce(DELAY);
    let socket: UdpSocket = builder.bind((rig.near.ipv4(), PORT).into()).unwrap();
    assert_gathers(rig, |tally| {
        let next = async || socket.recv_from(&mut [0; 64]).await.unwrap();
        let waiting = || std::iter::from_fn(|| next().now_or_never()).count();
        runtime.block_on(tokio::task::unconstrained(async {
            next().await;
            while tally.add(1 + waiting()) {
                next().await;
            }
        }));
    });
    assert_eq!(socket.statistics().unwrap().received_via_kernel, 0);
}
