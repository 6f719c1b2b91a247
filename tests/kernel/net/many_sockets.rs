//! Thousands of sockets on one interface, and what each costs.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use xskit::executor::{Executor, spawn_local};
use xskit::net::{BlockingUdpSocket, LocalUdpSocket};
use xskit::{Device, Mode};

use super::helpers::{
    Usage, allow_descriptors, blocking_socket, echo_once, echo_once_blocking, let_the_rings_empty,
    next_payload, run_until, wildcard,
};
use super::{bind, builder, builder_of, via_kernel, with_both_families};
use crate::rig::{
    PATIENCE, PORT, Rig, datagram, in_own_process, kernel_socket, scaled, wait_until,
};

const KIB_FOR_EACH_SOCKET: usize = 16;
/// What an interface may add once, however many sockets it has.
const SPARE_DESCRIPTORS: usize = 8;

/// They lie below the ports that the kernel picks by itself.
fn ports(count: u32) -> Range<u16> {
    10_000..10_000 + count as u16
}

/// It is not connected, so it can ask every port.
fn client(rig: &Rig) -> std::net::UdpSocket {
    kernel_socket(&rig.far, (rig.far.ipv4(), PORT).into())
}

fn program_id(rig: &Rig) -> u32 {
    Device::query(rig.near.name()).unwrap().program_id().expect("a program")
}

/// Asks some ports at a time, and checks that each answer comes from the port that was asked.
fn assert_each_echoes(client: &std::net::UdpSocket, server: std::net::Ipv4Addr, ports: Range<u16>) {
    let ports: Vec<u16> = ports.collect();
    for asked in ports.chunks(50) {
        for &port in asked {
            client.send_to(&port.to_be_bytes(), (server, port)).unwrap();
        }
        let mut answered = Vec::new();
        for _ in asked {
            let mut payload = [0; 2];
            let (_, source) = client.recv_from(&mut payload).expect("an echo");
            assert_eq!(source.port(), u16::from_be_bytes(payload));
            answered.push(source.port());
        }
        answered.sort_unstable();
        assert_eq!(answered, asked);
    }
}

#[track_caller]
fn assert_cheap(before: &Usage, sockets: usize) {
    let now = Usage::now();
    let report = format!("{sockets} sockets took the process from {before:?} to {now:?}");
    assert!(now.descriptors <= before.descriptors + sockets + SPARE_DESCRIPTORS, "{report}");
    assert!(now.threads <= before.threads, "{report}");
    assert!(now.memory_kib < before.memory_kib + sockets * KIB_FOR_EACH_SOCKET, "{report}");
}

#[test]
fn ten_thousand_sockets_wait_at_once_and_each_costs_one_descriptor() {
    in_own_process(|| {
        let ports = ports(scaled(10_000).max(1000));
        if !allow_descriptors(ports.len() as u64 + 200) {
            return;
        }
        with_both_families(async |rig| {
            let client = client(rig);
            let builder = builder(rig);
            let _first = bind(rig);
            let program = program_id(rig);
            let before = Usage::now();

            let mut sockets = Vec::new();
            let waiting = Arc::new(AtomicUsize::new(0));
            for port in ports.clone() {
                let socket = Arc::new(builder.bind(wildcard(port)).unwrap());
                if port % 2 == 0 {
                    socket.connect(client.local_addr().unwrap()).await.unwrap();
                }
                sockets.push(Arc::clone(&socket));
                let waiting = Arc::clone(&waiting);
                tokio::spawn(async move {
                    loop {
                        waiting.fetch_add(1, Relaxed);
                        echo_once(&socket).await;
                    }
                });
            }
            run_until("every socket waits", || waiting.load(Relaxed) == sockets.len()).await;
            assert_cheap(&before, sockets.len());
            assert_eq!(program_id(rig), program);

            let server = rig.near.ipv4();
            let asking = thread::spawn(move || assert_each_echoes(&client, server, ports));
            run_until("every socket has been asked", || asking.is_finished()).await;
            asking.join().unwrap();
            for socket in &sockets {
                assert_eq!((socket.mode(), via_kernel(socket)), (Mode::Native, (0, 0)));
            }
            wait_until("the client's thread is gone", || Usage::now().threads <= before.threads);
            assert_cheap(&before, sockets.len());
        });
    });
}

#[test]
fn a_socket_gives_back_the_memory_of_a_backlog() {
    // Three times what an idle socket may keep.
    const BACKLOG: usize = 40;
    const PAYLOAD: [u8; 1200] = [7; 1200];
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let client = client(rig);
            let _first = blocking_socket(rig, PORT);
            let before = Usage::now();
            let mut sockets = Vec::new();
            for port in ports(200) {
                let socket = blocking_socket(rig, port);
                for _ in 0..BACKLOG {
                    client.send_to(&PAYLOAD, (rig.near.ipv4(), port)).unwrap();
                }
                let_the_rings_empty(rig);
                for _ in 0..BACKLOG {
                    assert_eq!(next_payload(&socket), PAYLOAD);
                }
                sockets.push(socket);
            }
            let limit = before.memory_kib + sockets.len() * KIB_FOR_EACH_SOCKET;
            wait_until("the idle sockets are small", || Usage::now().memory_kib < limit);
        });
    });
}

#[test]
fn sockets_bind_and_connect_after_the_capabilities_are_dropped() {
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let client = client(rig);
            let builder = builder_of(rig);
            let _first = blocking_socket(rig, PORT);
            let program = program_id(rig);
            // It fails for the test harness's own thread.
            let _ = xskit::privilege::drop_capabilities();
            assert!(caps::read(None, caps::CapSet::Permitted).unwrap().is_empty());

            let mut sockets = Vec::new();
            for port in ports(20) {
                let socket: BlockingUdpSocket = builder.bind(wildcard(port)).unwrap();
                socket.set_read_timeout(Some(PATIENCE)).unwrap();
                if port % 2 == 0 {
                    socket.connect(client.local_addr().unwrap()).unwrap();
                }
                client.send_to(b"powerless", (rig.near.ipv4(), port)).unwrap();
                echo_once_blocking(&socket);
                assert_eq!(datagram(&client), b"powerless");
                assert_eq!(via_kernel(&socket), (0, 0), "{:?}", socket.fallbacks());
                sockets.push(socket);
            }
            assert_eq!(program_id(rig), program);
        });
    });
}

#[test]
fn hundreds_of_sockets_wait_on_the_executor() {
    // Its descriptors would be missed by the other tests.
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let ports = ports(500);
            let builder = builder_of(rig);
            let mut sockets: Vec<LocalUdpSocket> = Vec::new();
            for port in ports.clone() {
                sockets.push(builder.bind(wildcard(port)).unwrap());
            }
            let serve = async move || {
                let mut tasks = Vec::new();
                for socket in sockets {
                    tasks.push(spawn_local(async move {
                        echo_once(&socket).await;
                        via_kernel(&socket)
                    }));
                }
                for task in tasks {
                    assert_eq!(task.await, (0, 0));
                }
            };
            let worker = thread::spawn(move || Executor::new().block_on(serve()).unwrap());
            assert_each_echoes(&client(rig), rig.near.ipv4(), ports);
            worker.join().unwrap();
        });
    });
}

#[test]
fn dozens_of_sockets_wait_on_a_thread_each() {
    const ROUNDS: u32 = 10;
    Rig::with(Mode::Native, |rig| {
        let ports = ports(40);
        let client = client(rig);
        let sockets: Vec<_> = ports.clone().map(|port| blocking_socket(rig, port)).collect();
        thread::scope(|scope| {
            for socket in sockets {
                scope.spawn(move || {
                    for _ in 0..ROUNDS {
                        echo_once_blocking(&socket);
                    }
                    assert_eq!(via_kernel(&socket), (0, 0));
                });
            }
            for _ in 0..ROUNDS {
                assert_each_echoes(&client, rig.near.ipv4(), ports.clone());
            }
        });
    });
}
