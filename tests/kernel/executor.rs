//! Workers: pinning, fairness, stopping, failing, and busy polling.

#![expect(unsafe_code, reason = "neither nix nor rustix reads a socket's NAPI id")]

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, thread};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, unshare};
use nix::unistd::Pid;
use xskit::executor::{Executor, Handle, Wait};
use xskit::packet::udp;
use xskit::testing::VethPair;
use xskit::{Batch, Error, ErrorKind, Filter, Mode, Port, Socket};

use crate::rig::{PATIENCE, PORT, Rig, datagram, kernel_socket, numbered, skip, wait_until};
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

fn while_echoing(
    executor: Executor,
    socket: Socket,
    test: impl FnOnce(&Handle),
) -> xskit::executor::Report {
    thread::scope(|scope| {
        let handle = StopOnDrop(executor.handle());
        let run = scope.spawn(|| executor.run([socket], |_| echo));
        test(&handle.0);
        drop(handle);
        run.join().unwrap().unwrap()
    })
}

fn allowed_cores() -> Vec<usize> {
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
        let (executor, seen) = (Executor::new().drain(PATIENCE), Mutex::new(Vec::new()));
        executor.handle().stop();
        let report = executor.run(loaded_port(rig, 1), |worker| {
            assert_eq!(allowed_cores(), [worker.core.unwrap()]);
            seen.lock().unwrap().push(worker.core);
            echo
        });
        let mut seen = seen.into_inner().unwrap();
        seen.dedup();
        assert_eq!(seen.len(), allowed_cores().len().min(2));
        assert!(report.unwrap().workers.iter().all(|worker| worker.packets > 0));
    });
}

#[test]
fn one_worker_takes_its_sockets_in_turn() {
    Rig::with_veth(VethPair::builder().queues(3), Mode::Native, |rig| {
        let executor = Executor::new().cores([allowed_cores()[0]]).batch_size(4);
        let (handle, turns) = (executor.handle(), Mutex::new(Vec::new()));
        let report = executor.run(loaded_port(rig, 20), |_| {
            // State of the worker's own, which need not be `Send`.
            let count = std::rc::Rc::new(std::cell::Cell::new(0));
            let (handle, turns) = (&handle, &turns);
            move |batch, socket| {
                turns.lock().unwrap().push((socket.info().queue(), batch.len()));
                if count.replace(count.get() + 1) == 14 {
                    handle.stop();
                }
                Ok(())
            }
        });
        assert_eq!(report.unwrap().workers.len(), 1);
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
        (0..200).for_each(|number| assert!(client.send(&numbered(number)).is_ok()));
        wait_until("all have come", || socket.info().occupancy().rx == 200);
        let executor = Executor::new().drain(PATIENCE);
        executor.handle().stop();
        let report = if with_futures {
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
        let report = report.unwrap();
        assert_eq!(
            (report.workers[0].packets, report.workers[0].batches, report.unsent),
            (200, 4, 0)
        );
        (0..200).for_each(|number| assert_eq!(datagram(&client), numbered(number)));
    }
}

fn a_flood_does_not_hold_up_a_stop(rig: &Rig) {
    let (socket, _flood) = (rig.socket(), rig.flood());
    let executor = Executor::new().drain(Duration::MAX);
    let handle = executor.handle();
    // The handler is slower than the flood, so the ring never runs empty.
    let report = executor.run([socket], |_| {
        |_, _| {
            handle.stop();
            thread::sleep(Duration::from_millis(5));
            Ok(())
        }
    });
    assert!(report.unwrap().workers[0].packets <= 2048 + 2 * 64);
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
        assert_eq!(executor.run([socket], |_| &stop_and_echo).unwrap().unsent, 1);
    });
}

#[test]
fn counters_are_live_and_show_who_sleeps() {
    Rig::with(Mode::Native, |rig| {
        let client = rig.client();
        for (wait, sleeps) in [
            (Wait::Spin, false),
            (Wait::BusyPoll, false),
            (Wait::Sleep, true),
            (Wait::Adaptive, true),
            (Wait::Coalesce, true),
        ] {
            let report = while_echoing(Executor::new().wait(wait), rig.socket(), |handle| {
                for number in 1..4 {
                    round_trip(&client, &numbered(number));
                    assert_eq!(handle.statistics()[0].packets, u64::from(number));
                }
                // A spinner looks so often that an adaptive worker would long be asleep.
                let before = handle.statistics()[0].idle_polls;
                wait_until("it idles", || {
                    let now = handle.statistics()[0];
                    now.idle_polls > 0 && (now.sleeps > 0 || now.idle_polls > before + 10_000)
                });
            });
            assert_eq!(report.workers[0].sleeps > 0, sleeps, "{wait:?}");
        }
    });
}

/// The near end's deferral settings, through a sysfs mounted in a private mount namespace.
pub fn deferral_settings(rig: &Rig) -> [String; 2] {
    let name = rig.near.name();
    let read = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
            .unwrap();
        mount(Some("sysfs"), "/sys/class", Some("sysfs"), MsFlags::empty(), None::<&str>).unwrap();
        ["napi_defer_hard_irqs", "gro_flush_timeout"].map(|file| {
            fs::read_to_string(format!("/sys/class/class/net/{name}/{file}"))
                .unwrap()
                .trim()
                .to_owned()
        })
    };
    thread::scope(|scope| scope.spawn(read).join().unwrap())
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
    let (mut id, mut len) = (0_u32, size_of::<u32>() as libc::socklen_t);
    let (level, option) = (libc::SOL_SOCKET, libc::SO_INCOMING_NAPI_ID);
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
    while_busy_polling(rig, |handle, has_napi_id| {
        if has_napi_id {
            assert_eq!(handle.fallbacks(), []);
        } else {
            // Gives the executor's periodic look a chance to go wrong. A late one fails nothing.
            thread::sleep(Duration::from_millis(700));
            assert!(!handle.is_busy_polling());
            assert!(
                rig.mode != Mode::ZeroCopy && handle.fallbacks()[0].reason().contains("no NAPI id")
            );
            assert_eq!(
                (deferral_settings(rig), busy_poll_rx_packets()),
                (["0", "0"].map(String::from), 0)
            );
        }
    });
}

fn busy_polling_runs_the_driver_and_restores_the_settings(rig: &Rig) {
    let before = deferral_settings(rig);
    while_busy_polling(rig, |_, has_napi_id| {
        if !has_napi_id {
            return skip("this kernel gives the device no NAPI id");
        }
        assert_eq!(deferral_settings(rig), ["2", "200000"]);
        let (client, polled) = (rig.client(), busy_poll_rx_packets());
        wait_until("the kernel counts a busy-polled packet", || {
            (0..50).for_each(|number| assert!(client.send(&numbered(number)).is_ok()));
            (0..50).for_each(|number| assert_eq!(datagram(&client), numbered(number)));
            busy_poll_rx_packets() > polled
        });
    });
    assert_eq!(deferral_settings(rig), before);
}

fn coalescing_defers_interrupts_only_if_asked_and_restores_them(rig: &Rig) {
    let before = deferral_settings(rig);
    for (defer, expected) in [(false, before.clone()), (true, ["2", "50000"].map(String::from))] {
        while_echoing(Executor::new().defer_interrupts(defer), rig.socket(), |handle| {
            round_trip(&rig.client(), &numbered(1));
            wait_until("the settings are as asked", || deferral_settings(rig) == expected);
            round_trip(&rig.client(), &numbered(2));
            assert_eq!(handle.fallbacks(), []);
        });
        assert_eq!(deferral_settings(rig), before);
    }
}

#[test]
fn a_future_that_ignores_the_stop_is_dropped() {
    Rig::with(Mode::Native, |rig| {
        let executor = Executor::new().drain(Duration::from_millis(10));
        executor.handle().stop();
        let report = executor.run_async([rig.socket()], async |mut socket| {
            loop {
                assert_eq!(socket.recv_one().await.unwrap_err().kind(), ErrorKind::Stopped);
            }
        });
        assert_eq!(report.unwrap().workers[0].packets, 0);
    });
}

#[test]
fn futures_that_finish_with_the_link_down_end_the_run() {
    Rig::with(Mode::Native, |rig| {
        let (socket, packet) = (rig.socket(), rig.outbound(b"stuck"));
        rig.near.set_up(false).unwrap();
        let report = Executor::new().drain(Duration::from_millis(10)).run_async(
            [socket],
            async |mut socket| {
                let mut batch = socket.batch(1);
                batch.push(&packet)?;
                socket.try_send(&mut batch).map(drop)
            },
        );
        assert_eq!(report.unwrap().unsent, 1);
    });
}

#[test]
fn an_async_socket_belongs_to_its_run() {
    Rig::with(Mode::Native, |rig| {
        let make = async { xskit::executor::AsyncSocket::new(rig.socket()).unwrap() };
        let mut socket = Executor::new().block_on(make).unwrap();
        let error = Executor::new().block_on(socket.recv_one()).unwrap().unwrap_err();
        assert!(error.remedy().contains("into_inner"), "{error}");
    });
}
