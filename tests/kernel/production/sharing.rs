//! Several processes, or another loader's program, on one interface.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::AsFd;

use libbpf_rs::{MapCore, MapFlags};
use nix::sys::signal::Signal;
use xskit::Want;
use xskit::diagnostics::RunningFilter;
use xskit::program::{CustomProgramBuilder, SocketMap};

use super::restarts::while_attached;
use super::*;
use crate::own_program::{STEER, handle};

const OTHER: u16 = PORT + 1;

#[test]
fn a_second_process_goes_through_the_kernel_until_the_first_has_ended() {
    with_queues(2, |rig| {
        let Some(first) = udp_server(rig, OTHER, &[], Mode::Native) else { return };
        let second = Echo::on(BlockingUdpSocket::bind("near0", any(PORT)).unwrap());
        let owner = format!("of xskit in process {}", first.id());
        assert!(
            second.socket.mode() == Mode::Kernel
                && lacks_fast_path(&second.socket.fallbacks(), &owner)
        );
        let own = load(rig, PORT);
        let others = load(rig, OTHER);
        others.await_answers(100);
        assert_flawless(others);
        first.signal(Signal::SIGTERM);
        first.finish(0);
        second.await_fast_path();
        assert_flawless(own);
    });
}

fn echo_on_queue_one() {
    let builder = BlockingUdpSocket::builder("near0").queues([1]).fast_path(Want::Required);
    let echo = Echo::on(builder.frames_per_queue(2048).bind(any(OTHER)).unwrap());
    echo.await_fast_path();
    eprintln!("fast");
    thread::sleep(crate::rig::PATIENCE);
}

/// The AF_XDP sockets whose rings a process has mapped. Only through one could another reach its frames.
fn mapped_sockets(process: u32) -> BTreeSet<String> {
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    maps.lines().filter_map(|line| Some(line.split_once("socket:")?.1.to_owned())).collect()
}

/// The sockets for which this process has a descriptor, named as by `mapped_sockets`.
fn own_sockets() -> BTreeSet<String> {
    let mut sockets = BTreeSet::new();
    for entry in fs::read_dir("/proc/self/fd").unwrap().flatten() {
        // Another test may just have closed it.
        let Ok(target) = fs::read_link(entry.path()) else { continue };
        if let Some(socket) = target.to_string_lossy().strip_prefix("socket:") {
            sockets.insert(socket.to_owned());
        }
    }
    sockets
}

#[test]
fn with_queues_of_their_own_both_have_the_fast_path_and_outlast_each_other() {
    let Some(second_process) = crate::rig::second_process(echo_on_queue_one) else { return };
    with_queues(3, |rig| {
        let on_queue_zero = builder(rig).queues([0]);
        let first = Echo::start(&on_queue_zero);
        let own = load(rig, PORT);
        let others = Load::start(&rig.far, (rig.near.ipv4(), OTHER).into(), 1000, u64::MAX);
        let _last = while_attached(rig, || {
            let mut second = Example::of(&mut second_process());
            assert_eq!(second.next_message(), "fast\n");
            first.await_fast_path();
            assert_eq!(RunningFilter::all_on(&rig.near.device().unwrap()).unwrap().len(), 2);
            let theirs = mapped_sockets(second.id());
            assert!(!theirs.is_empty() && theirs.is_disjoint(&own_sockets()));

            let replacement = Echo::start(&on_queue_zero);
            first.await_end();
            replacement.await_fast_path();
            // The process that made the table has gone, and the other passes it on.
            assert_flawless(own);
            drop(replacement);
            let refusal =
                builder(rig).queues([1]).fast_path(Want::Required).bind(any(PORT)).unwrap_err();
            assert!(refusal.to_string().contains("bound to this queue"), "{refusal}");
            let last = Echo::start(&builder(rig).queues([0, 2]));
            let own = load(rig, PORT);
            others.await_answers(100);
            drop(second);
            last.await_fast_path();
            assert_flawless(own);
            last
        });
    });
}

#[test]
fn under_another_loaders_program_a_stray_datagram_is_counted_while_nobody_receives() {
    with_queues(1, |rig| {
        let program = CustomProgramBuilder::from_bytes(STEER).attach("near0").unwrap();
        let ports = handle(program.map("ports").unwrap());
        ports.update(&OTHER.to_ne_bytes(), &[0; 8], MapFlags::ANY).unwrap();
        let map = SocketMap::from_fd(program.socket_map().as_fd().try_clone_to_owned().unwrap());
        let socket = builder(rig).socket_map(map.unwrap()).bind(any(PORT)).unwrap();
        rig.client().send_to(&[0; 8], (rig.near.ipv4(), OTHER)).unwrap();
        wait_until("the stray one is counted", || socket.statistics().unwrap().drops.rejected == 1);
    });
}

#[test]
fn under_another_loaders_program_the_socket_gets_its_own_datagrams_and_can_be_taken_over() {
    with_queues(2, |rig| {
        let program = CustomProgramBuilder::from_bytes(STEER).attach("near0").unwrap();
        let refusal = BlockingUdpSocket::bind("near0", any(PORT)).unwrap_err().to_string();
        assert!(refusal.contains("(steer, id") && refusal.contains("`SocketMap`"), "{refusal}");

        for port in [PORT, OTHER] {
            handle(program.map("ports").unwrap())
                .update(&port.to_ne_bytes(), &[0; 8], MapFlags::ANY)
                .unwrap();
        }
        let map = || {
            SocketMap::from_fd(program.socket_map().as_fd().try_clone_to_owned().unwrap()).unwrap()
        };
        let old = Echo::start(&builder(rig).socket_map(map()));
        let load = load(rig, PORT);
        old.await_fast_path();
        rig.client().send_to(&[0; 8], (rig.near.ipv4(), OTHER)).unwrap();
        wait_until("the stray one is dropped", || {
            old.socket.statistics().unwrap().drops.rejected == 1
        });
        let second = builder(rig).socket_map(map()).bind(any(OTHER)).unwrap_err();
        assert!(second.to_string().contains("only one"), "{second}");

        let new = Echo::start(&builder(rig).socket_map(map()));
        old.await_end();
        new.await_fast_path();
        // What the fast path cannot follow takes the socket out of the map.
        nix::sys::socket::setsockopt(&*new.socket, nix::sys::socket::sockopt::DontRoute, &true)
            .unwrap();
        let before = new.socket.statistics().unwrap().rx_via_kernel;
        wait_until("the kernel has them", || {
            new.socket.statistics().unwrap().rx_via_kernel > before + 100
        });
        assert_flawless(load);
    });
}
