//! Sockets share their rings, and tasks share a socket. Whatever becomes of the first to wait, a
//! second must get its datagram, and a datagram must not wake every reader.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use tokio::io::ReadBuf;
use xskit::executor::Executor;
use xskit::net::{BlockingUdpSocket, LocalUdpSocket, Udp, UdpSocket};
use xskit::socket::Runtime;
use xskit::testing::VethPair;
use xskit::{Mode, Want};

use super::helpers::{BOTH_PATHS, client_of, echo_once, new_runtime, run_until, wildcard};
use super::{builder, builder_of, run};
use crate::rig::{PORT, Rig, kernel_socket, scaled, wait_until};

/// What becomes of the first waiter, which is a task on tokio.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Cancelled,
    Completes,
    DroppedWithItsSocket,
    FutureKeptUnpolled,
    PollCallNotRepeated,
    RuntimeBlocked,
    RuntimeIdle,
    RuntimeShutDown,
}

/// Where the second waiter waits. It has a socket of its own, unless the name says otherwise.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    SameRuntime,
    OtherRuntime,
    Executor,
    Thread,
    SameSocket,
    SameSocketOnOtherRuntime,
}

impl Place {
    const ALL: [Self; 6] = [
        Self::SameRuntime,
        Self::OtherRuntime,
        Self::Executor,
        Self::Thread,
        Self::SameSocket,
        Self::SameSocketOnOtherRuntime,
    ];

    fn shares_the_socket(self) -> bool {
        matches!(self, Self::SameSocket | Self::SameSocketOnOtherRuntime)
    }

    fn survives(self, fate: Fate) -> bool {
        match fate {
            Fate::DroppedWithItsSocket => !self.shares_the_socket(),
            Fate::RuntimeBlocked | Fate::RuntimeIdle | Fate::RuntimeShutDown => {
                !matches!(self, Self::SameRuntime | Self::SameSocket)
            }
            _ => true,
        }
    }
}

#[derive(Default)]
struct Progress {
    is_waiting: AtomicBool,
    has_received: AtomicBool,
}

async fn receive<R: Runtime>(socket: Arc<Udp<R>>, progress: Arc<Progress>) {
    let mut receiving = pin!(socket.recv(&mut []));
    let received = poll_fn(|cx| {
        let polled = receiving.as_mut().poll(cx);
        progress.is_waiting.store(true, Relaxed);
        polled
    });
    received.await.unwrap();
    progress.has_received.store(true, Relaxed);
}

async fn wait_first(socket: Arc<UdpSocket>, fate: Fate, progress: Arc<Progress>) {
    match fate {
        Fate::FutureKeptUnpolled => {
            let mut receiving = pin!(socket.recv(&mut []));
            let polled = poll_fn(|cx| Poll::Ready(receiving.as_mut().poll(cx))).await;
            assert!(polled.is_pending());
            progress.is_waiting.store(true, Relaxed);
            pending().await
        }
        Fate::PollCallNotRepeated => {
            let mut buffer = ReadBuf::new(&mut []);
            let polled = poll_fn(|cx| Poll::Ready(socket.poll_recv_from(cx, &mut buffer))).await;
            assert!(polled.is_pending());
            progress.is_waiting.store(true, Relaxed);
            pending().await
        }
        _ => receive(socket, progress).await,
    }
}

/// One combination to try.
#[derive(Clone, Copy, Debug)]
struct Case {
    fate: Fate,
    place: Place,
    fast_path: Want,
    /// The first waiter's. A second socket has the next one.
    port: u16,
}

/// Starts the second waiter. Its thread is not joined, so that a lost wake-up fails the test and does
/// not hang it.
fn wait_second(
    rig: &Rig,
    case: Case,
    runtime: &tokio::runtime::Runtime,
    first_socket: &Arc<UdpSocket>,
    progress: Arc<Progress>,
) {
    let address = wildcard(case.port + 1);
    let tokio_socket = || {
        if case.place.shares_the_socket() {
            return Arc::clone(first_socket);
        }
        Arc::new(builder(rig).fast_path(case.fast_path).bind(address).unwrap())
    };
    match case.place {
        Place::SameRuntime | Place::SameSocket => {
            runtime.spawn(receive(tokio_socket(), progress));
        }
        Place::OtherRuntime | Place::SameSocketOnOtherRuntime => {
            let socket = tokio_socket();
            thread::spawn(move || run(receive(socket, progress)));
        }
        Place::Executor => {
            let builder = builder_of(rig).fast_path(case.fast_path);
            let socket: Arc<LocalUdpSocket> = Arc::new(builder.bind(address).unwrap());
            thread::spawn(move || Executor::new().block_on(receive(socket, progress)).unwrap());
        }
        Place::Thread => {
            let builder = builder_of(rig).fast_path(case.fast_path);
            let socket: BlockingUdpSocket = builder.bind(address).unwrap();
            thread::spawn(move || {
                progress.is_waiting.store(true, Relaxed);
                socket.recv(&mut []).unwrap();
                progress.has_received.store(true, Relaxed);
            });
        }
    }
}

fn assert_second_receives(rig: &Rig, case: Case) {
    let runtime = new_runtime();
    let socket = builder(rig).fast_path(case.fast_path).bind(wildcard(case.port)).unwrap();
    let socket = Arc::new(socket);
    let first = Arc::<Progress>::default();
    let first_task = runtime.spawn(wait_first(Arc::clone(&socket), case.fate, Arc::clone(&first)));
    runtime.block_on(run_until("the first waits", || first.is_waiting.load(Relaxed)));

    let second = Arc::<Progress>::default();
    wait_second(rig, case, &runtime, &socket, Arc::clone(&second));
    runtime.block_on(run_until("the second waits", || second.is_waiting.load(Relaxed)));
    // A thread tells of its wait just before it falls asleep.
    thread::sleep(Duration::from_millis(5));

    let second_port = if case.place.shares_the_socket() { case.port } else { case.port + 1 };
    let client = client_of(rig, second_port);
    let send = || assert_eq!(client.send(b"second").unwrap(), 6);
    let has_received = || second.has_received.load(Relaxed);
    let what = format!("the second has its datagram in {case:?}");
    match case.fate {
        Fate::Cancelled | Fate::DroppedWithItsSocket => {
            if case.fate == Fate::DroppedWithItsSocket {
                drop(socket);
            }
            first_task.abort();
            assert!(runtime.block_on(first_task).unwrap_err().is_cancelled());
            send();
            runtime.block_on(run_until(&what, has_received));
        }
        Fate::Completes => {
            client_of(rig, case.port).send(b"first").unwrap();
            // On one socket, either task may take it.
            runtime
                .block_on(run_until("one has it", || first_task.is_finished() || has_received()));
            send();
            let both_have_one = || first.has_received.load(Relaxed) && has_received();
            runtime.block_on(run_until(&what, both_have_one));
        }
        Fate::FutureKeptUnpolled | Fate::PollCallNotRepeated => {
            send();
            runtime.block_on(run_until(&what, has_received));
        }
        Fate::RuntimeBlocked => runtime.block_on(async {
            send();
            wait_until(&what, has_received);
        }),
        Fate::RuntimeIdle => {
            send();
            wait_until(&what, has_received);
        }
        Fate::RuntimeShutDown => {
            drop(runtime);
            send();
            wait_until(&what, has_received);
        }
    }
}

fn assert_every_second_waiter_survives(fate: Fate) {
    Rig::with(Mode::Native, |rig| {
        let mut port = PORT;
        for fast_path in BOTH_PATHS {
            for place in Place::ALL {
                if place.survives(fate) {
                    assert_second_receives(rig, Case { fate, place, fast_path, port });
                    port += 2;
                }
            }
        }
    });
}

#[test]
fn the_first_waiter_is_cancelled() {
    assert_every_second_waiter_survives(Fate::Cancelled);
}

#[test]
fn the_first_waiter_completes() {
    assert_every_second_waiter_survives(Fate::Completes);
}

#[test]
fn the_first_waiter_is_dropped_with_its_socket() {
    assert_every_second_waiter_survives(Fate::DroppedWithItsSocket);
}

#[test]
fn the_first_waiter_keeps_its_future_unpolled() {
    assert_every_second_waiter_survives(Fate::FutureKeptUnpolled);
}

#[test]
fn the_first_waiter_never_repeats_its_poll_call() {
    assert_every_second_waiter_survives(Fate::PollCallNotRepeated);
}

#[test]
fn the_first_waiters_runtime_is_blocked() {
    assert_every_second_waiter_survives(Fate::RuntimeBlocked);
}

#[test]
fn the_first_waiters_runtime_is_idle() {
    assert_every_second_waiter_survives(Fate::RuntimeIdle);
}

#[test]
fn the_first_waiters_runtime_is_shut_down() {
    assert_every_second_waiter_survives(Fate::RuntimeShutDown);
}

#[test]
fn hundreds_of_calls_behind_abandoned_ones_all_receive() {
    const SOCKETS: u16 = 200;
    Rig::with(Mode::Native, |rig| {
        let runtime = new_runtime();
        let mut tasks = Vec::new();
        for port in PORT..PORT + SOCKETS {
            let socket = builder(rig).fast_path(Want::Never).bind(wildcard(port)).unwrap();
            let progress = Arc::<Progress>::default();
            tasks.push(Arc::clone(&progress));
            runtime.spawn(async move {
                let polled = poll_fn(|cx| Poll::Ready(socket.poll_recv_ready(cx))).await;
                assert!(polled.is_pending());
                receive(Arc::new(socket), progress).await;
            });
        }
        let all_wait = || tasks.iter().all(|task| task.is_waiting.load(Relaxed));
        runtime.block_on(run_until("all wait", all_wait));
        for port in PORT..PORT + SOCKETS {
            client_of(rig, port).send(b"query").unwrap();
        }
        let all_have_one = || tasks.iter().all(|task| task.has_received.load(Relaxed));
        runtime.block_on(run_until("each has its datagram", all_have_one));
    });
}

const READERS: u32 = 16;

/// Gives each of `readers` a task, and sends one datagram at a time.
fn assert_few_polls(readers: Vec<Arc<UdpSocket>>, client: std::net::UdpSocket) {
    const DATAGRAMS: usize = 100;
    assert_eq!(readers.len(), READERS as usize);
    let polls = Arc::new(AtomicU32::new(0));
    let runtime = new_runtime();
    for socket in readers {
        let polls = Arc::clone(&polls);
        runtime.spawn(async move {
            let mut serving = pin!(async {
                loop {
                    echo_once(&socket).await;
                }
            });
            poll_fn(|cx| -> Poll<()> {
                polls.fetch_add(1, Relaxed);
                serving.as_mut().poll(cx)
            })
            .await;
        });
    }
    runtime.block_on(run_until("every reader waits", || polls.load(Relaxed) >= READERS));

    // The client runs between the readers' turns, so that no reader finds a second datagram in one poll.
    client.set_nonblocking(true).unwrap();
    let mut polls_for_each = Vec::new();
    for _ in 0..DATAGRAMS {
        polls.store(0, Relaxed);
        client.send(b"query").unwrap();
        runtime.block_on(run_until("the echo has come", || client.recv(&mut [0; 8]).is_ok()));
        polls_for_each.push(polls.load(Relaxed));
    }
    // Timers wake all readers too, and the slower the machine is, the more datagrams coincide with one.
    let with_few_polls = polls_for_each.iter().filter(|&&polls| polls < 4).count();
    let least = scaled(DATAGRAMS as u32 * 3 / 4).max(DATAGRAMS as u32 / 4);
    assert!(with_few_polls > least as usize, "the polls for each datagram: {polls_for_each:?}");
}

#[test]
fn a_datagram_wakes_few_of_the_tasks_on_one_socket() {
    for fast_path in BOTH_PATHS {
        Rig::with(Mode::Native, |rig| {
            let socket = Arc::new(builder(rig).fast_path(fast_path).bind(wildcard(PORT)).unwrap());
            assert_few_polls(vec![socket; READERS as usize], rig.client());
        });
    }
}

#[test]
fn a_datagram_through_the_kernel_wakes_few_of_the_sockets_for_each_queue() {
    Rig::with_veth(VethPair::builder().queues(READERS), Mode::Native, |rig| {
        let sockets = builder(rig).frames_per_queue(512).bind_each_queue(wildcard(PORT)).unwrap();
        let local = kernel_socket(&rig.near, ([127, 0, 0, 1], 0).into());
        local.connect(("127.0.0.1", PORT)).unwrap();
        assert_few_polls(sockets.into_iter().map(Arc::new).collect(), local);
    });
}
