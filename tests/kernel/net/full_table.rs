//! A server whose descriptor table fills between its bind and its first wait.
//!
//! Following the firewall takes descriptors. So the tests of the waits bypass it, to stay on the fast path.

use std::thread::{self, JoinHandle};
use std::time::Duration;

use xskit::executor::Executor;
use xskit::net::{BlockingUdpSocket, LocalUdpSocket, Udp};
use xskit::socket::Runtime;
use xskit::{FallbackKind, Mode, Want};

use super::helpers::{
    BOTH_PATHS, assert_echoed, blocking_socket, echo_once, echo_once_blocking,
    fill_descriptor_table, next_payload, wildcard,
};
use super::{builder, builder_of, run, via_kernel};
use crate::rig::{PATIENCE, PORT, Rig, in_own_process, wait_until};

const QUERIES: u64 = 3;

fn start_asking(rig: &Rig) -> JoinHandle<()> {
    let client = rig.client();
    thread::spawn(move || {
        for number in 0..QUERIES {
            // The server must find nothing at first, or it would not wait.
            thread::sleep(Duration::from_millis(50));
            assert_echoed(&client, &number.to_be_bytes());
        }
    })
}

/// `serve` binds a socket, starts the client, echoes with a full table, and gives what `via_kernel` says.
fn assert_serves_on_both_paths(serve: impl Fn(&Rig, Want) -> (u64, u64)) {
    in_own_process(|| {
        // The kernel's path goes first: an interface that closes would free descriptors later.
        for fast_path in BOTH_PATHS.into_iter().rev() {
            Rig::with(Mode::Native, |rig| {
                let expected = if fast_path == Want::Never { QUERIES } else { 0 };
                assert_eq!(serve(rig, fast_path), (expected, expected));
            });
        }
    });
}

async fn echo_with_a_full_table<R: Runtime>(rig: &Rig, socket: Udp<R>) -> (u64, u64) {
    let asking = start_asking(rig);
    let _fillers = fill_descriptor_table();
    for _ in 0..QUERIES {
        echo_once(&socket).await;
    }
    asking.join().unwrap();
    via_kernel(&socket)
}

#[test]
fn a_server_on_tokio_serves() {
    assert_serves_on_both_paths(|rig, fast_path| {
        let socket =
            builder(rig).bypass_firewall(true).fast_path(fast_path).bind(wildcard(PORT)).unwrap();
        let serving = echo_with_a_full_table(rig, socket);
        run(async { tokio::time::timeout(PATIENCE, serving).await.unwrap() })
    });
}

#[test]
fn a_server_on_the_executor_serves() {
    assert_serves_on_both_paths(|rig, fast_path| {
        let builder = builder_of(rig).bypass_firewall(true).fast_path(fast_path);
        let socket: LocalUdpSocket = builder.bind(wildcard(PORT)).unwrap();
        let serving = async {
            tokio::select! {
                counts = echo_with_a_full_table(rig, socket) => counts,
                () = xskit::executor::sleep(PATIENCE) => panic!("the server never woke"),
            }
        };
        Executor::new().block_on(serving).unwrap()
    });
}

#[test]
fn a_server_on_a_thread_serves() {
    assert_serves_on_both_paths(|rig, fast_path| {
        let builder = builder_of(rig).bypass_firewall(true).fast_path(fast_path);
        let socket: BlockingUdpSocket = builder.bind(wildcard(PORT)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let asking = start_asking(rig);
        let _fillers = fill_descriptor_table();
        for _ in 0..QUERIES {
            echo_once_blocking(&socket);
        }
        asking.join().unwrap();
        via_kernel(&socket)
    });
}

#[test]
fn the_kernel_serves_for_as_long_as_the_firewall_cannot_be_read() {
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let socket = blocking_socket(rig, PORT);
            let client = rig.client();
            let comes_via_kernel = || {
                let (before, _) = via_kernel(&socket);
                client.send(b"query").unwrap();
                assert_eq!(next_payload(&socket), b"query");
                via_kernel(&socket).0 > before
            };
            assert!(!comes_via_kernel());

            let mut fillers = Vec::new();
            wait_until("a fallback names the limit", || {
                // A read that was under way gives its descriptors back.
                fillers.extend(fill_descriptor_table());
                socket.fallbacks().iter().any(|fallback| {
                    let has_remedy = fallback.to_string().contains("ulimit -n");
                    fallback.kind() == FallbackKind::FastPath && has_remedy
                })
            });
            wait_until("the kernel socket receives", comes_via_kernel);
            drop(fillers);
            wait_until("the fast path is back", || !comes_via_kernel());
        });
    });
}
