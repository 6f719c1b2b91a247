//! The NAPI settings that last for a run: who can ask for them, and that they never outlast it.

use std::path::Path;
use std::time::Duration;

use nix::sched::sched_getaffinity;
use nix::unistd::Pid;
use xskit::executor::{Executor, Wait};
use xskit::testing::VethPair;
use xskit::{ErrorKind, FallbackKind, Filter, Mode, Port, PortBuilder};

use crate::capture::Tool;
use crate::executor::{allowed_cores, while_echoing};
use crate::rig::{PATIENCE, PORT, Rig, in_own_process, ip, numbered, skip, wait_until};
use crate::settings::{deferral, interface_deferral, napis};
use crate::tune::{journal_of, shell, tune};
use crate::wakeups::round_trip;

in_every_mode!(a_port_defers_while_any_of_its_sockets_lives, a_udp_socket_defers);

const OFF: [u32; 2] = [0, 0];
const DEFAULT: [u32; 2] = [2, 20_000];

fn port(rig: &Rig) -> PortBuilder {
    rig.port(Filter::udp_port(PORT))
}

/// Keeps a veth's NAPI instances, and so whatever was left in them, when no program is attached.
fn keep_napis(rig: &Rig) {
    shell(&rig.near, "ethtool -K near0 gro on");
}

/// Skips the test on a kernel that has the settings only for whole interfaces.
fn has_settings_for_each_napi(rig: &Rig) -> bool {
    keep_napis(rig);
    let has = napis(&rig.near).iter().any(|napi| napi.deferral.is_some());
    if !has {
        skip("this kernel has no settings for each NAPI instance");
    }
    has
}

fn each_deferral(rig: &Rig) -> Vec<[u32; 2]> {
    napis(&rig.near).iter().map(|napi| napi.deferral.unwrap()).collect()
}

fn a_port_defers_while_any_of_its_sockets_lives(rig: &Rig) {
    let port = port(rig).queues([0]).defer_interrupts(true).open().unwrap();
    let is_of_deferral = |kind| kind == FallbackKind::InterruptDeferral;
    assert!(!port.fallbacks().iter().any(|fallback| is_of_deferral(fallback.kind())));
    let _program = port.program().cloned();
    let (mut receiver, sender) = port.into_iter().next().unwrap().split();
    drop(sender);
    assert_eq!(deferral(&rig.near), DEFAULT);
    rig.client().send(b"ping").unwrap();
    assert_eq!(crate::rig::payload(&mut receiver), b"ping");
    drop(receiver);
    assert_eq!(deferral(&rig.near), OFF);
    assert!(!journal_of(&rig.near).exists());
}

fn a_udp_socket_defers(rig: &Rig) {
    let builder = crate::net::builder(rig);
    let address = (rig.near.ipv4(), 0).into();
    let deferring = builder.clone().deferral_timeout(Duration::from_micros(30));
    let socket = deferring.bind(address).unwrap();
    assert_eq!(deferral(&rig.near), [2, 30_000]);
    let beside = [deferring.bind(address).unwrap(), builder.bind(address).unwrap()];
    let refusal = builder.defer_interrupts(true).bind(address).unwrap_err();
    assert!(refusal.to_string().contains("defer_interrupts"), "{refusal}");
    drop(socket);
    assert_eq!(deferral(&rig.near), [2, 30_000]);
    drop(beside);
    wait_until("the settings are back", || deferral(&rig.near) == OFF);
}

#[test]
fn only_the_sockets_own_queues_are_deferred() {
    Rig::with_veth(VethPair::builder().queues(3), Mode::Native, |rig| {
        if has_settings_for_each_napi(rig) {
            let _port = port(rig).queues([1]).defer_interrupts(true).open().unwrap();
            assert_eq!(each_deferral(rig), [OFF, DEFAULT, OFF]);
            assert_eq!(interface_deferral(&rig.near), OFF);
        }
    });
}

#[test]
fn the_last_of_two_runs_restores_the_settings_whichever_that_is() {
    for port_ends_first in [false, true] {
        Rig::with(Mode::Native, |rig| {
            keep_napis(rig);
            shell(&rig.near, "echo 7 > /sys/class/net/near0/gro_flush_timeout");
            let port = port(rig).defer_interrupts(true).open().unwrap();
            let (receiver, sender) = port.into_iter().next().unwrap().split();
            let executor = Executor::new().deferral_timeout(Duration::from_micros(90));
            let mut receiver = Some(receiver);
            let mut sender = Some(sender);
            let run = async {
                let socket = xskit::executor::AsyncSocket::new(receiver.take().unwrap()).unwrap();
                wait_until("the executor has its way", || deferral(&rig.near) == [2, 90_000]);
                if port_ends_first {
                    drop(socket);
                    sender = None;
                    assert_eq!(deferral(&rig.near), [2, 90_000]);
                }
            };
            executor.block_on(run).unwrap();
            if sender.is_some() {
                assert_eq!(deferral(&rig.near), DEFAULT);
            }
            drop(sender);
            assert_eq!(deferral(&rig.near), [0, 7]);
        });
    }
}

fn kill_a_run(rig: &Rig) {
    let line =
        format!("rxdrop --filter udp --deferral-timeout 40 --duration {}", PATIENCE.as_secs());
    let tool = Tool::spawn(rig, Path::new("/"), &line, None).ready();
    wait_until("interrupts are deferred", || deferral(&rig.near) == [2, 40_000]);
    // This sends SIGKILL.
    drop(tool);
    rig.await_no_program();
    assert_eq!(deferral(&rig.near), [2, 40_000]);
}

#[test]
fn what_a_killed_run_left_is_restored_by_an_undo_or_by_the_next_port() {
    for mode in [Mode::Generic, Mode::Native] {
        Rig::with(mode, |rig| {
            if mode == Mode::Native {
                keep_napis(rig);
            }
            kill_a_run(rig);
            assert!(tune(&rig.near, "--undo").contains("without restoring"));
            assert_eq!(deferral(&rig.near), OFF);

            for defers in [false, true] {
                kill_a_run(rig);
                let port = port(rig).defer_interrupts(defers).open().unwrap();
                assert_eq!(deferral(&rig.near), if defers { DEFAULT } else { OFF });
                drop(port);
                assert_eq!(deferral(&rig.near), OFF);
                assert!(!journal_of(&rig.near).exists());
                rig.await_no_program();
            }
        });
    }
}

#[test]
fn an_undo_leaves_a_live_run_its_settings_and_that_run_then_leaves_none() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        tune(&rig.near, "--apply");
        // Its NAPI instances are made now, and inherit the tuned values.
        let port =
            port(rig).queues([0]).deferral_timeout(Duration::from_micros(60)).open().unwrap();
        let _program = port.program().cloned();
        tune(&rig.near, "--undo");
        assert_eq!(deferral(&rig.near), [2, 60_000]);
        drop(port);
        assert_eq!(deferral(&rig.near), OFF);
        assert!(!journal_of(&rig.near).exists());
    });
}

#[test]
fn the_executor_defers_the_instances_that_a_reset_makes() {
    Rig::with(Mode::Native, |rig| {
        while_echoing(Executor::new().defer_interrupts(true), rig.socket(), |_| {
            wait_until("interrupts are deferred", || deferral(&rig.near) == DEFAULT);
            ip(&rig.near, "link set near0 down");
            rig.restore_link();
            wait_until("they are deferred again", || deferral(&rig.near) == DEFAULT);
        });
        assert!(!journal_of(&rig.near).exists());
    });
}

#[test]
fn a_port_that_opens_while_the_link_is_down_defers_once_it_is_up() {
    Rig::with(Mode::Native, |rig| {
        rig.near.set_up(false).unwrap();
        let port = port(rig).defer_interrupts(true).open().unwrap();
        let _program = port.program().cloned();
        rig.restore_link();
        assert_eq!(deferral(&rig.near), DEFAULT);
        drop(port);
        assert_eq!(deferral(&rig.near), OFF);
    });
}

#[test]
fn a_deleted_interface_leaves_no_journal() {
    Rig::with(Mode::Native, |rig| {
        let port = port(rig).defer_interrupts(true).open().unwrap();
        let journal = journal_of(&rig.near);
        assert!(journal.exists());
        rig.near.delete().unwrap();
        drop(port);
        assert!(!journal.exists());
    });
}

#[test]
fn what_a_run_without_capabilities_cannot_restore_stays_in_the_journal() {
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            if !has_settings_for_each_napi(rig) {
                return;
            }
            let port: Port = port(rig).defer_interrupts(true).open().unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    caps::clear(None, caps::CapSet::Effective).unwrap();
                    drop(port);
                });
            });
            assert_eq!(deferral(&rig.near), DEFAULT);
            tune(&rig.near, "--undo");
            assert_eq!(deferral(&rig.near), OFF);
        });
    });
}

#[test]
fn a_journal_that_cannot_be_read_keeps_the_settings_as_they_are() {
    Rig::with(Mode::Native, |rig| {
        let journal = journal_of(&rig.near);
        std::fs::create_dir_all(&journal).unwrap();
        std::fs::write(journal.join("journal"), "xskit-journal 2\n").unwrap();
        let port = port(rig).defer_interrupts(true).open().unwrap();
        let fallbacks = port.fallbacks();
        let undone = xskit::tuning::undo(&rig.near.device().unwrap());
        std::fs::remove_dir_all(journal).unwrap();

        assert_eq!(deferral(&rig.near), OFF);
        let fallback = fallbacks.last().unwrap();
        assert_eq!(fallback.kind(), FallbackKind::InterruptDeferral);
        assert!(fallback.reason().contains("has version 2"), "{fallback}");
        assert_eq!(undone.unwrap_err().kind(), ErrorKind::Malformed);
    });
}

mod threaded_busy_polling {
    use super::*;

    fn executor() -> Executor {
        Executor::new().wait(Wait::ThreadedBusyPoll)
    }

    #[test]
    fn a_kernel_thread_polls_the_queue_off_the_workers_core_until_the_run_ends() {
        Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
            keep_napis(rig);
            while_echoing(executor(), rig.socket(), |handle| {
                wait_until("it has tried", || {
                    handle.is_busy_polling() || !handle.fallbacks().is_empty()
                });
                if let [fallback] = &handle.fallbacks()[..] {
                    assert!(fallback.reason().contains("Linux 6.19"), "{fallback}");
                    return skip(fallback);
                }
                let [polled, other] = napis(&rig.near)[..] else { panic!("there are two queues") };
                assert_eq!([polled.threaded, other.threaded], [Some(2), Some(0)]);
                rig.near.set_up(false).unwrap();
                wait_until("it has seen the link go", || !handle.is_busy_polling());
                rig.restore_link();
                wait_until("a new thread polls", || handle.is_busy_polling());
                let polled = napis(&rig.near)[0];
                let worker = handle.placement()[0].core.unwrap();
                let cores = sched_getaffinity(Pid::from_raw(polled.pid.unwrap().cast_signed()));
                assert_eq!(cores.unwrap().is_set(worker), Ok(allowed_cores().len() == 1));
            });
            assert!(napis(&rig.near).iter().all(|napi| napi.pid.is_none()));
        });
    }

    in_every_mode!(packets_are_answered_with_it_or_without);

    fn packets_are_answered_with_it_or_without(rig: &Rig) {
        while_echoing(executor(), rig.socket(), |handle| {
            wait_until("it has tried", || {
                handle.is_busy_polling() || !handle.fallbacks().is_empty()
            });
            for fallback in handle.fallbacks() {
                assert_eq!(fallback.kind(), FallbackKind::ThreadedBusyPolling);
                // The guests' NICs tell their NAPI instances, so only an old kernel is an excuse.
                let is_old_kernel = fallback.reason().contains("cannot busy-poll");
                assert!(rig.mode != Mode::ZeroCopy || is_old_kernel, "{fallback}");
            }
            let polling = napis(&rig.near).iter().filter(|napi| napi.threaded == Some(2)).count();
            assert_eq!(polling, usize::from(handle.is_busy_polling()));
            // A veth with a generic program has no NAPI instance.
            assert!(rig.mode != Mode::Generic || !handle.is_busy_polling());
            let client = rig.client();
            for number in 0..20 {
                round_trip(&client, &numbered(number));
            }
        });
        assert!(napis(&rig.near).iter().all(|napi| napi.pid.is_none()));
    }
}
