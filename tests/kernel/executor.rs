//! Workers: pinning, fairness, stopping, failing, and busy polling.

#![expect(unsafe_code, reason = "neither nix nor rustix reads a socket's NAPI id")]

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{fs, thread};

use futures_util::FutureExt;
use futures_util::future::join;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::{Pid, gettid};
use xskit::executor::{Executor, Handle, Wait};
use xskit::packet::udp;
use xskit::testing::VethPair;
use xskit::{Batch, Error, ErrorKind, Filter, Mode, Port, Socket};

use crate::rig::{PATIENCE, PORT, Rig, datagram, kernel_socket, numbered, skip, wait_until};
use crate::settings::deferral;
use crate::wakeups::round_trip;

in_every_mode!(
    a_stop_drains_what_was_waiting,
    a_flood_does_not_hold_up_a_stop,
    busy_polling_says_whether_it_works,
    coalescing_defers_interrupts_only_if_asked_and_restores_them,
);
in_driver_modes!(busy_polling_runs_the_driver_and_restores_the_settings);

fn echo(batch: &mut Batch, socket: &mut Socket) -> xskit::Result<()> {
    batch.retain_mut(|packet| udp::reflect(packet).is_ok());
    socket.send_all(batch)
}

/// Stops the run also when the test fails.
struct StopOnDrop(Handle);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

pub fn while_echoing(executor: Executor, socket: Socket, test: impl FnOnce(&Handle)) {
    thread::scope(|scope| {
        let handle = StopOnDrop(executor.handle());
        let run = scope.spawn(|| executor.run([socket], |_| echo));
        test(&handle.0);
        drop(handle);
        run.join().unwrap().unwrap();
    });
}

pub fn allowed_cores() -> Vec<usize> {
    let set = sched_getaffinity(Pid::from_raw(0)).unwrap();
    (0..CpuSet::count()).filter(|&core| set.is_set(core).unwrap()).collect()
}

/// A port with at least `each` packets waiting on every queue.
fn loaded_port(rig: &Rig, each: usize) -> Port {
    let port = rig.port(Filter::udp_port(PORT)).open().unwrap();
    while port.sockets().iter().any(|socket| socket.info().occupancy().rx < each) {
        kernel_socket(&rig.far, (rig.far.ipv4(), 0).into())
            .send_to(b"flow", (rig.near.ipv4(), PORT))
            .unwrap();
    }
    port
}

#[test]
fn each_worker_is_pinned_to_a_core_of_its_own() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        let executor = Executor::new().drain(PATIENCE);
        let seen = Mutex::new(Vec::new());
        executor.handle().stop();
        let port = loaded_port(rig, 1);
        let counters: Vec<_> =
            port.sockets().iter().map(|socket| socket.info().counters()).collect();
        let result = executor.run(port, |worker| {
            assert_eq!(allowed_cores(), [worker.core.unwrap()]);
            seen.lock().unwrap().push(worker.core);
            echo
        });
        let mut seen = seen.into_inner().unwrap();
        seen.dedup();
        assert_eq!(seen.len(), allowed_cores().len().min(2));
        result.unwrap();
        assert!(counters.iter().all(|socket| socket.read().rx_packets > 0));
    });
}

#[test]
fn one_worker_takes_its_sockets_in_turn() {
    Rig::with_veth(VethPair::builder().queues(3), Mode::Native, |rig| {
        let executor = Executor::new().cores([allowed_cores()[0]]).batch_size(4);
        let handle = executor.handle();
        let turns = Mutex::new(Vec::new());
        let result = executor.run(loaded_port(rig, 20), |_| {
            // State of the worker's own, which need not be `Send`.
            let count = std::rc::Rc::new(std::cell::Cell::new(0));
            let handle = &handle;
            let turns = &turns;
            move |batch, socket| {
                turns.lock().unwrap().push((socket.info().queue(), batch.len()));
                if count.replace(count.get() + 1) == 14 {
                    handle.stop();
                }
                Ok(())
            }
        });
        result.unwrap();
        assert_eq!(turns.into_inner().unwrap()[..15], [(0, 4), (1, 4), (2, 4)].repeat(5));
    });
}

#[test]
fn an_error_or_a_panic_stops_the_others_and_reaches_the_caller() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        let two_workers = || Executor::new().cores([allowed_cores()[0]; 2]);
        let failed = two_workers().run(loaded_port(rig, 1), |worker| {
            let fails = worker.index == 1;
            move |_, _| if fails { Err(Error::other("out of ideas")) } else { Ok(()) }
        });
        assert_eq!(
            std::error::Error::source(&failed.unwrap_err()).unwrap().to_string(),
            "out of ideas"
        );

        let panicked = catch_unwind(AssertUnwindSafe(|| {
            two_workers().run_async(loaded_port(rig, 1), async |mut socket| {
                loop {
                    socket.recv_one().await?;
                    assert!(socket.info().queue() == 0, "on purpose");
                }
            })
        }));
        assert_eq!(panicked.unwrap_err().downcast_ref::<&str>(), Some(&"on purpose"));
    });
}

#[test]
fn bad_settings_are_errors() {
    Rig::with(Mode::Native, |rig| {
        for cores in [vec![], vec![1000], vec![usize::MAX]] {
            let error = Executor::new().cores(cores).run([rig.socket()], |_| echo).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.reason().contains("core"),
                "{error}"
            );
        }
        assert_eq!(Executor::new().run([], |_| echo).unwrap_err().kind(), ErrorKind::InvalidInput);
    });
}

fn a_stop_drains_what_was_waiting(rig: &Rig) {
    let client = rig.client();
    for with_futures in [false, true] {
        let socket = rig.socket();
        for number in 0..200 {
            client.send(&numbered(number)).unwrap();
        }
        wait_until("all have come", || socket.info().occupancy().rx == 200);
        let executor = Executor::new().drain(PATIENCE);
        executor.handle().stop();
        let counters = socket.info().counters();
        let result = if with_futures {
            executor.run_async([socket], async |mut socket| {
                let mut batch = socket.batch(64);
                loop {
                    socket.recv(&mut batch).await?;
                    batch.retain_mut(|packet| udp::reflect(packet).is_ok());
                    socket.send_all(&mut batch).await?;
                }
            })
        } else {
            executor.run([socket], |_| echo)
        };
        result.unwrap();
        assert_eq!(counters.read().rx_packets, 200);
        assert_eq!(counters.read().drops.tx_unsent, 0);
        for number in 0..200 {
            assert_eq!(datagram(&client), numbered(number));
        }
    }
}

fn a_flood_does_not_hold_up_a_stop(rig: &Rig) {
    let socket = rig.socket();
    let _flood = rig.flood();
    let executor = Executor::new().drain(Duration::MAX);
    let handle = executor.handle();
    let counters = socket.info().counters();
    // The handler is slower than the flood, so the ring never runs empty.
    let result = executor.run([socket], |_| {
        |_, _| {
            handle.stop();
            thread::sleep(Duration::from_millis(5));
            Ok(())
        }
    });
    result.unwrap();
    assert!(counters.read().rx_packets <= 2048 + 2 * 64);
}

#[test]
fn the_drain_time_ends_a_send_that_cannot_finish() {
    Rig::with(Mode::Native, |rig| {
        let socket = rig.socket();
        rig.client().send(&numbered(1)).unwrap();
        wait_until("it has come", || socket.info().occupancy().rx == 1);
        rig.near.set_up(false).unwrap();
        let executor = Executor::new().drain(Duration::from_millis(50));
        let handle = executor.handle();
        // Stopping from here, the drain time cannot run out before the send has begun.
        let stop_and_echo = |batch: &mut Batch, socket: &mut Socket| {
            handle.stop();
            echo(batch, socket)
        };
        let counters = socket.info().counters();
        executor.run([socket], |_| &stop_and_echo).unwrap();
        assert_eq!(counters.read().drops.tx_unsent, 1);
    });
}

/// The state of one of this process's threads, and the clock ticks for which it has run.
fn thread_status(thread: Pid) -> (String, u64) {
    let stat = fs::read_to_string(format!("/proc/self/task/{thread}/stat")).unwrap();
    let (_, after_name) = stat.rsplit_once(") ").unwrap();
    let fields: Vec<_> = after_name.split(' ').collect();
    let user: u64 = fields[11].parse().unwrap();
    let system: u64 = fields[12].parse().unwrap();
    (fields[0].to_owned(), user + system)
}

#[test]
fn an_idle_worker_spins_or_sleeps_as_it_was_told() {
    Rig::with(Mode::Native, |rig| {
        let client = rig.client();
        for (wait, sleeps) in [
            (Wait::Spin, false),
            (Wait::BusyPoll, false),
            (Wait::Sleep, true),
            (Wait::Adaptive, true),
            (Wait::Coalesce, true),
        ] {
            let socket = rig.socket();
            let counters = socket.info().counters();
            let executor = Executor::new().wait(wait);
            let worker = OnceLock::new();
            let make_handler = |_: &xskit::executor::Worker| {
                worker.set(gettid()).unwrap();
                echo
            };
            thread::scope(|scope| {
                let _stop = StopOnDrop(executor.handle());
                scope.spawn(|| executor.run([socket], make_handler).unwrap());
                for number in 1..4 {
                    round_trip(&client, &numbered(number));
                    assert_eq!(counters.read().rx_packets, u64::from(number));
                }
                let status = || thread_status(*worker.get().unwrap());
                if sleeps {
                    wait_until("it sleeps", || status().0 == "S");
                } else {
                    let (_, before) = status();
                    wait_until("it spins", || status().1 > before + 3);
                }
            });
        }
    });
}

fn busy_poll_rx_packets() -> u64 {
    let table = fs::read_to_string("/proc/thread-self/net/netstat").unwrap();
    let rows: Vec<_> = table.lines().take(2).map(str::split_whitespace).collect();
    let (_, value) = rows[0]
        .clone()
        .zip(rows[1].clone())
        .find(|(name, _)| *name == "BusyPollRxPackets")
        .unwrap();
    value.parse().unwrap()
}

fn busy_poller() -> Executor {
    Executor::new().wait(Wait::BusyPoll).defer_interrupts(true)
}

fn napi_id(socket: &OwnedFd) -> u32 {
    let mut id = 0_u32;
    let mut len = size_of::<u32>() as libc::socklen_t;
    let level = libc::SOL_SOCKET;
    let option = libc::SO_INCOMING_NAPI_ID;
    // SAFETY: `id` has room for the `len` bytes that the kernel may write.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut id).cast(), &mut len)
    };
    assert_eq!(status, 0);
    id
}

/// Calls `test` after a first packet, with whether the kernel lets the socket busy-poll. If it does,
/// the executor has noticed by then.
fn while_busy_polling(rig: &Rig, test: impl FnOnce(&Handle, bool)) {
    let socket = rig.socket();
    let descriptor = socket.as_fd().try_clone_to_owned().unwrap();
    while_echoing(busy_poller(), socket, |handle| {
        round_trip(&rig.client(), &numbered(1));
        let has_napi_id = napi_id(&descriptor) != 0;
        if has_napi_id {
            wait_until("the executor has seen the NAPI id", || handle.is_busy_polling());
        }
        test(handle, has_napi_id);
    });
}

fn busy_polling_says_whether_it_works(rig: &Rig) {
    let mut without_napi_id = None;
    while_busy_polling(rig, |handle, has_napi_id| {
        if has_napi_id {
            assert_eq!(handle.fallbacks(), []);
        } else {
            assert_ne!(rig.mode, Mode::ZeroCopy);
            assert_eq!(deferral(&rig.near), [0, 0]);
            without_napi_id = Some(handle.clone());
        }
    });
    // The executor looks for a NAPI id once more as its run ends, which was after the packet.
    if let Some(handle) = without_napi_id {
        assert!(!handle.is_busy_polling());
        assert!(handle.fallbacks()[0].reason().contains("no NAPI id"));
        assert_eq!(busy_poll_rx_packets(), 0);
    }
}

fn busy_polling_runs_the_driver_and_restores_the_settings(rig: &Rig) {
    let before = deferral(&rig.near);
    while_busy_polling(rig, |_, has_napi_id| {
        if !has_napi_id {
            return skip("this kernel gives the device no NAPI id");
        }
        assert_eq!(deferral(&rig.near), [2, 200_000]);
        let client = rig.client();
        let polled = busy_poll_rx_packets();
        wait_until("the kernel counts a busy-polled packet", || {
            for number in 0..50 {
                client.send(&numbered(number)).unwrap();
            }
            for number in 0..50 {
                assert_eq!(datagram(&client), numbered(number));
            }
            busy_poll_rx_packets() > polled
        });
    });
    assert_eq!(deferral(&rig.near), before);
}

fn coalescing_defers_interrupts_only_if_asked_and_restores_them(rig: &Rig) {
    let before = deferral(&rig.near);
    for (executor, expected) in [
        (Executor::new(), before),
        (Executor::new().defer_interrupts(true), [2, 20_000]),
        (Executor::new().deferral_timeout(Duration::from_micros(70)), [2, 70_000]),
    ] {
        while_echoing(executor, rig.socket(), |handle| {
            round_trip(&rig.client(), &numbered(1));
            wait_until("the settings are as asked", || deferral(&rig.near) == expected);
            round_trip(&rig.client(), &numbered(2));
            assert_eq!(handle.fallbacks(), []);
        });
        assert_eq!(deferral(&rig.near), before);
    }
}

#[test]
fn a_future_that_ignores_the_stop_is_dropped() {
    Rig::with(Mode::Native, |rig| {
        let executor = Executor::new().drain(Duration::from_millis(10));
        executor.handle().stop();
        let result = executor.run_async([rig.socket()], async |mut socket| {
            loop {
                assert_eq!(socket.recv_one().await.unwrap_err().kind(), ErrorKind::Stopped);
            }
        });
        result.unwrap();
    });
}

#[test]
fn futures_that_finish_with_the_link_down_end_the_run() {
    Rig::with(Mode::Native, |rig| {
        let socket = rig.socket();
        let packet = rig.outbound(b"stuck");
        rig.near.set_up(false).unwrap();
        let counters = socket.info().counters();
        let result = Executor::new().drain(Duration::from_millis(10)).run_async(
            [socket],
            async |mut socket| {
                let mut batch = socket.batch(1);
                batch.push(&packet)?;
                socket.try_send(&mut batch).map(drop)
            },
        );
        result.unwrap();
        assert_eq!(counters.read().drops.tx_unsent, 1);
    });
}

#[test]
fn an_async_socket_waits_on_whichever_run_polls_it() {
    Rig::with(Mode::Native, |rig| {
        let make = async { xskit::executor::AsyncSocket::new(rig.socket()).unwrap() };
        let mut socket = Executor::new().block_on(make).unwrap();

        let stopped = Executor::new();
        stopped.handle().stop();
        let error = stopped.block_on(socket.recv_one()).unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Stopped);

        // The receive is polled first, and so waits before the packet is sent.
        let send = async { rig.client().send(&numbered(1)).unwrap() };
        let (frame, _) = Executor::new().block_on(join(socket.recv_one(), send)).unwrap();
        assert!(frame.unwrap().ends_with(&numbered(1)));

        let outside = socket.recv_one().now_or_never().unwrap().unwrap_err();
        assert_eq!(outside.reason(), "no executor runs here");
    });
}

#[test]
fn the_last_of_many_futures_ends_the_run_with_its_error() {
    const SOCKETS: usize = 40;
    Rig::with(Mode::Native, |rig| {
        let options = rig.options();
        let mut sockets = vec![rig.socket()];
        while sockets.len() < SOCKETS {
            let joined = sockets[0].join(&options).unwrap();
            sockets.push(joined);
        }
        let last = sockets[SOCKETS - 1].as_fd().as_raw_fd();
        let executor = Executor::new().cores([allowed_cores()[0]]);
        let result = executor.run_async(sockets, async |socket| {
            if socket.as_fd().as_raw_fd() == last {
                return Err(Error::other("from the last"));
            }
            xskit::executor::sleep(PATIENCE).await;
            Err(Error::other("the run went on"))
        });
        let error = result.unwrap_err();
        assert_eq!(std::error::Error::source(&error).unwrap().to_string(), "from the last");
    });
}

#[test]
fn the_queue_of_a_future_that_ends_early_goes_to_the_kernel() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        let listener = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        listener.set_nonblocking(true).unwrap();
        let port = rig.port(Filter::udp_port(PORT)).open().unwrap();
        let executor = Executor::new().cores([allowed_cores()[0]]);
        let serve = async |mut socket: xskit::executor::AsyncSocket| {
            while socket.info().queue() == 0 {
                socket.recv_one().await?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let _stop = StopOnDrop(executor.handle());
            scope.spawn(|| executor.run_async(port, serve).unwrap());
            wait_until("a flow of the other queue reaches the kernel", || {
                let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
                client.send_to(b"flow", (rig.near.ipv4(), PORT)).unwrap();
                listener.recv(&mut []).is_ok()
            });
        });
    });
}
