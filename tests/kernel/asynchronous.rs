//! The async socket's own promises.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt, TryStreamExt};
use xskit::executor::{self, Executor};
use xskit::packet::udp;
use xskit::socket::{AsyncSocket, Runtime};
use xskit::{ErrorKind, Mode};

use crate::rig::{HEADERS, PATIENCE, Rig, datagram, numbered, scaled, wait_until};

in_every_mode!(
    cancellations_lose_and_repeat_nothing,
    halves_forward_a_stream_into_a_sink,
    alloc_waits_for_a_frame,
    send_one_keeps_its_place_among_the_sinks_frames,
    send_one_refuses_bad_lengths,
    send_one_waits_for_a_frame,
);

fn tokio_block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        tokio::time::timeout(PATIENCE * 3, future).await.expect("the test hung")
    })
}

/// Runs the async function `$test` with `$rig` and a socket whose TX ring has [`SMALL_RING`] slots,
/// under tokio and then under the executor. Afterwards no frame may be missing.
macro_rules! under_both_runtimes {
    ($rig:expr, $test:ident) => {{
        let open = || $rig.socket_with($rig.umem(), $rig.options().tx_ring(SMALL_RING));
        tokio_block_on(async {
            let mut socket = xskit::tokio::AsyncSocket::new(open()).unwrap();
            let free = count_free_frames(&mut socket).await;
            $test($rig, &mut socket).await;
            assert_eq!(count_free_frames(&mut socket).await, free);
        });
        let on_executor = async {
            let mut socket = executor::AsyncSocket::new(open()).unwrap();
            let free = count_free_frames(&mut socket).await;
            $test($rig, &mut socket).await;
            assert_eq!(count_free_frames(&mut socket).await, free);
        };
        Executor::new().block_on(on_executor).unwrap();
    }};
}

const SMALL_RING: u32 = 4;

/// How many frames can really be had for sending, once everything sent has completed.
async fn count_free_frames<R: Runtime>(socket: &mut AsyncSocket<R>) -> usize {
    socket.flush().await.unwrap();
    let mut all = socket.batch(usize::MAX);
    while socket.try_alloc(&mut all, usize::MAX, 60).unwrap() > 0 {}
    all.len()
}

/// Polls `future` at most `polls` times without waiting for a wake-up, and then drops it.
async fn cancel_after<T>(mut polls: u8, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|cx| {
        if polls == 0 {
            return Poll::Ready(None);
        }
        polls -= 1;
        let poll = future.as_mut().poll(cx).map(Some);
        if poll.is_pending() {
            cx.waker().wake_by_ref();
        }
        poll
    })
    .await
}

/// Echoes `total` packets while every future is cancelled at random, and counts the receives and
/// sends that were cancelled after they had started.
async fn echo_with_cancellations<R: Runtime>(
    mut socket: AsyncSocket<R>,
    total: usize,
    cancelled: &AtomicUsize,
) {
    let mut random = fastrand::Rng::with_seed(7);
    let mut batch = socket.batch(37);
    let mut spare = socket.batch(4);
    let mut echoed = 0;
    while echoed < total {
        let Some(count) = cancel_after(random.u8(1..3), socket.recv(&mut batch)).await else {
            assert!(batch.is_empty());
            cancelled.fetch_add(1, Ordering::Relaxed);
            continue;
        };
        echoed += count.unwrap();
        batch.retain_mut(|packet| udp::reflect(packet).is_ok());
        while cancel_after(random.u8(1..3), socket.send_all(&mut batch))
            .await
            .transpose()
            .unwrap()
            .is_none()
        {
            cancelled.fetch_add(1, Ordering::Relaxed);
        }
        cancel_after(random.u8(0..2), socket.flush()).await.transpose().unwrap();
        let added = cancel_after(random.u8(0..2), socket.alloc(&mut spare, 4, 60)).await;
        assert_eq!(added.transpose().unwrap().unwrap_or(0), spare.len());
        spare.clear();
    }
    socket.flush().await.unwrap();
    assert_eq!(socket.umem().census().user, 0);
}

fn cancellations_lose_and_repeat_nothing(rig: &Rig) {
    const BURST: u32 = 50;
    let client = rig.client();
    let total = scaled(400) * BURST;
    for on_tokio in [true, false] {
        let socket = rig.socket_with(rig.umem(), rig.options().tx_ring(4));
        let cancelled = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&cancelled);
        let server = thread::spawn(move || {
            if on_tokio {
                tokio_block_on(async {
                    echo_with_cancellations(
                        xskit::tokio::AsyncSocket::new(socket).unwrap(),
                        total as usize,
                        &count,
                    )
                    .await
                })
            } else {
                let serve = async {
                    echo_with_cancellations(
                        executor::AsyncSocket::new(socket).unwrap(),
                        total as usize,
                        &count,
                    )
                    .await
                };
                Executor::new().block_on(serve).unwrap()
            }
        });
        for first in (0..total).step_by(BURST as usize) {
            wait_until("more futures are cancelled", || cancelled.load(Ordering::Relaxed) >= 10);
            cancelled.store(0, Ordering::Relaxed);
            for number in first..first + BURST {
                client.send(&numbered(number)).unwrap();
            }
            for number in first..first + BURST {
                assert_eq!(datagram(&client), numbered(number));
            }
        }
        server.join().unwrap();
    }
}

/// In copy mode a send waits only while the link is down, so that is where it can be cut midway.
#[test]
fn a_send_that_is_cancelled_midway_keeps_the_rest_in_order() {
    Rig::with(Mode::Native, |rig| {
        let socket = rig.socket_with(rig.umem(), rig.options().tx_ring(8));
        let client = rig.client();
        tokio_block_on(async {
            let mut socket = xskit::tokio::AsyncSocket::new(socket).unwrap();
            let mut batch = socket.batch(64);
            let mut random = fastrand::Rng::with_seed(3);
            for _ in 0..10 {
                let count = random.u32(9..64);
                for number in 0..count {
                    batch.push(&rig.outbound(&numbered(number))).unwrap();
                }
                rig.near.set_up(false).unwrap();
                for _ in 0..200 {
                    assert!(
                        cancel_after(random.u8(1..4), socket.send_all(&mut batch)).await.is_none()
                    );
                    assert_eq!(batch.len() as u32, count - 8);
                }
                rig.near.set_up(true).unwrap();
                socket.send_all(&mut batch).await.unwrap();
                for number in 0..count {
                    assert_eq!(datagram(&client), numbered(number));
                }
                socket.flush().await.unwrap();
            }
        });
    });
}

fn halves_forward_a_stream_into_a_sink(rig: &Rig) {
    let socket = rig.socket();
    let client = rig.client();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _inside = runtime.enter();
    let (receiver, mut sender) = xskit::tokio::AsyncSocket::new(socket).unwrap().split();
    let (forward, mut forwarded) = tokio::sync::mpsc::unbounded_channel();
    let receiving = tokio::spawn(receiver.take(1000).try_for_each(move |frame| {
        forward.send(frame).unwrap();
        async { Ok(()) }
    }));
    let sending = tokio::spawn(async move {
        let mut replies =
            futures_util::stream::poll_fn(|cx| forwarded.poll_recv(cx)).map(|mut frame| {
                udp::reflect(&mut frame)?;
                Ok(frame)
            });
        SinkExt::send_all(&mut sender, &mut replies).await?;
        sender.close().await
    });
    for first in (0..1000).step_by(100) {
        for number in first..first + 100 {
            client.send(&numbered(number)).unwrap();
        }
        for number in first..first + 100 {
            assert_eq!(datagram(&client), numbered(number));
        }
    }
    runtime.block_on(receiving).unwrap().unwrap();
    runtime.block_on(sending).unwrap().unwrap();
}

#[test]
fn a_send_waits_out_a_link_that_is_down() {
    Rig::with(Mode::Native, send_while_down);
}

fn send_while_down(rig: &Rig) {
    let mut socket = rig.socket();
    let client = rig.client();
    let packet = rig.outbound(&numbered(1));
    rig.near.set_up(false).unwrap();
    let counters = socket.info().counters();
    let sender = thread::spawn(move || {
        socket.send_one(&packet).unwrap();
        socket
    });
    wait_until("the send has kicked again and again", || counters.read().kicks > 8);
    assert!(!sender.is_finished());
    rig.near.set_up(true).unwrap();
    assert_eq!(datagram(&client), numbered(1));

    let socket = sender.join().unwrap();
    rig.near.set_up(false).unwrap();
    tokio_block_on(async {
        let mut socket = xskit::tokio::AsyncSocket::new(socket).unwrap();
        let mut batch = socket.batch(1);
        batch.push(&rig.outbound(&numbered(2))).unwrap();
        let restore = async {
            tokio::time::sleep(Duration::from_millis(50)).await;
            rig.near.set_up(true).unwrap();
        };
        tokio::join!(socket.send_all(&mut batch), restore).0.unwrap();
        assert_eq!(datagram(&client), numbered(2));

        rig.near.set_up(false).unwrap();
        batch.push(&rig.outbound(&numbered(3))).unwrap();
        let (sent, ()) =
            tokio::join!(socket.send_all(&mut batch), async { rig.near.delete().unwrap() });
        assert_eq!(sent.unwrap_err().kind(), ErrorKind::DeviceGone);
    });
}

fn alloc_waits_for_a_frame(rig: &Rig) {
    let socket = rig.socket();
    tokio_block_on(async {
        let mut socket = xskit::tokio::AsyncSocket::new(socket).unwrap();
        let mut hoard = socket.batch(usize::MAX);
        let mut batch = socket.batch(8);
        socket.alloc(&mut hoard, usize::MAX, 60).await.unwrap();
        assert_eq!(socket.try_alloc(&mut batch, 8, 60).unwrap(), 0);
        let release = async {
            tokio::time::sleep(Duration::from_millis(20)).await;
            hoard.truncate(hoard.len() - 3);
        };
        assert_eq!(tokio::join!(socket.alloc(&mut batch, 8, 60), release).0.unwrap(), 3);
    });
}

fn send_one_keeps_its_place_among_the_sinks_frames(rig: &Rig) {
    async fn test<R: Runtime>(rig: &Rig, socket: &mut AsyncSocket<R>) {
        let client = rig.client();
        let mut batch = socket.batch(1);
        // Between two calls the sink gathers more than the TX ring holds.
        for number in 0..40 {
            let packet = rig.outbound(&numbered(number));
            if number % 10 == 9 {
                socket.send_one(&packet).await.unwrap();
            } else {
                batch.push(&packet).unwrap();
                socket.feed(batch.pop().unwrap()).await.unwrap();
            }
        }
        for number in 0..40 {
            assert_eq!(datagram(&client), numbered(number));
        }
    }
    under_both_runtimes!(rig, test);
}

fn send_one_refuses_bad_lengths(rig: &Rig) {
    async fn test<R: Runtime>(rig: &Rig, socket: &mut AsyncSocket<R>) {
        let client = rig.client();
        for len in [0, socket.umem().max_packet_len() + 1, 1 << 20] {
            let error = socket.send_one(&vec![0; len]).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidLength, "{len}");
        }
        socket.send_one(&rig.outbound(&numbered(1))).await.unwrap();
        assert_eq!(datagram(&client), numbered(1));
    }
    under_both_runtimes!(rig, test);
}

fn send_one_waits_for_a_frame(rig: &Rig) {
    async fn test<R: Runtime>(rig: &Rig, socket: &mut AsyncSocket<R>) {
        let client = rig.client();
        let mut all = socket.batch(usize::MAX);
        socket.alloc(&mut all, usize::MAX, 60).await.unwrap();
        let [cancelled, awaited] = [1, 2].map(|number| rig.outbound(&numbered(number)));
        assert!(cancel_after(20, socket.send_one(&cancelled)).await.is_none());

        let mut sending = pin!(socket.send_one(&awaited));
        assert!(cancel_after(20, sending.as_mut()).await.is_none());
        all.truncate(all.len() - 1);
        sending.await.unwrap();
        assert_eq!(datagram(&client), numbered(2));
    }
    under_both_runtimes!(rig, test);
}

#[test]
fn a_cancelled_send_one_sends_its_packet_at_most_once() {
    async fn test<R: Runtime>(rig: &Rig, socket: &mut AsyncSocket<R>) {
        let client = rig.client();
        rig.near.set_up(false).unwrap();
        // The first few get into the ring, once each however often they are polled.
        for number in 0..SMALL_RING + 3 {
            let packet = rig.outbound(&numbered(number));
            assert!(cancel_after(20, socket.send_one(&packet)).await.is_none());
            assert_eq!(socket.info().occupancy().tx as u32, SMALL_RING.min(number + 1));
            assert_eq!(socket.umem().census().user, 0);
        }
        let last = rig.outbound(&numbered(99));
        let mut sending = pin!(socket.send_one(&last));
        assert!(cancel_after(20, sending.as_mut()).await.is_none());
        rig.near.set_up(true).unwrap();
        sending.await.unwrap();
        for number in (0..SMALL_RING).chain([99]) {
            assert_eq!(datagram(&client), numbered(number));
        }
    }
    Rig::with(Mode::Native, |rig| under_both_runtimes!(rig, test));
}

#[test]
fn send_one_reports_a_deleted_device() {
    async fn test<R: Runtime>(rig: &Rig, mut socket: AsyncSocket<R>) {
        let packet = rig.outbound(&numbered(1));
        rig.near.set_up(false).unwrap();
        let mut sending = pin!(socket.send_one(&packet));
        assert!(cancel_after(20, sending.as_mut()).await.is_none());
        rig.near.delete().unwrap();
        assert_eq!(sending.await.unwrap_err().kind(), ErrorKind::DeviceGone);
    }
    Rig::with(Mode::Native, |rig| {
        let open = || xskit::tokio::AsyncSocket::new(rig.socket()).unwrap();
        tokio_block_on(async { test(rig, open()).await });
    });
    Rig::with(Mode::Native, |rig| {
        let open = || executor::AsyncSocket::new(rig.socket()).unwrap();
        Executor::new().block_on(async { test(rig, open()).await }).unwrap();
    });
}

/// Receives one packet at a time, and checks that `others` moved on while the ring was never empty.
async fn receive_without_a_break<R: Runtime>(mut socket: AsyncSocket<R>, others: Arc<AtomicUsize>) {
    let mut batch = socket.batch(1);
    for _ in 0..600 {
        socket.recv(&mut batch).await.unwrap();
        socket.recycle(&mut batch).unwrap();
        // Lets the other task's timer fall due.
        thread::sleep(Duration::from_micros(50));
    }
    assert!(others.load(Ordering::Relaxed) >= 2, "the other task starved");
}

#[test]
fn a_flood_starves_neither_timers_nor_other_tasks() {
    async fn tick<S: Future<Output = ()>>(ticks: Arc<AtomicUsize>, sleep: fn(Duration) -> S) {
        loop {
            sleep(Duration::from_millis(1)).await;
            ticks.fetch_add(1, Ordering::Relaxed);
        }
    }
    Rig::with(Mode::Native, |rig| {
        let flooded = || {
            let socket = rig.socket();
            rig.inject(&vec![rig.inbound(&[0; 18]); 700]);
            wait_until("the ring is loaded", || socket.info().occupancy().rx >= 600);
            (socket, Arc::new(AtomicUsize::new(0)))
        };
        let (socket, ticks) = flooded();
        tokio_block_on(async {
            tokio::spawn(tick(Arc::clone(&ticks), tokio::time::sleep));
            let socket = xskit::tokio::AsyncSocket::new(socket).unwrap();
            tokio::spawn(receive_without_a_break(socket, ticks)).await.unwrap();
        });
        let (socket, ticks) = flooded();
        let on_executor = async {
            executor::spawn_local(tick(Arc::clone(&ticks), executor::sleep));
            receive_without_a_break(executor::AsyncSocket::new(socket).unwrap(), ticks).await;
        };
        Executor::new().block_on(on_executor).unwrap();
    });
}

#[test]
fn a_socket_needs_its_runtime_and_can_leave_it() {
    Rig::with(Mode::Native, |rig| {
        assert_eq!(
            xskit::tokio::AsyncSocket::new(rig.socket()).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        assert_eq!(
            executor::AsyncSocket::new(rig.socket()).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        let mut socket = tokio_block_on(async {
            xskit::tokio::AsyncSocket::new(rig.socket()).unwrap().into_inner()
        });
        rig.client().send(&numbered(1)).unwrap();
        assert_eq!(socket.recv_one().unwrap()[HEADERS..], numbered(1));
    });
}
