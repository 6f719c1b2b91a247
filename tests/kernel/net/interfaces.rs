//! Interfaces that are busy, missing, out of reach, jumbo, or gone and back.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use tokio::time::timeout;
use xskit::net::UdpSocket;
use xskit::testing::{Namespace, VethPair};
use xskit::{Fallback, FallbackKind, Filter, Mode, Want};

use super::{
    bind, builder, ip, next, run, thread_statuses, until_heard_on_the_fast_path, via_kernel,
    with_both_families,
};
use crate::privilege::powerless;
use crate::rig::{
    PATIENCE, PORT, Rig, datagram, in_own_process, kernel_socket, scaled, try_command, wait_until,
};

fn preferring(rig: &Rig) -> UdpSocket {
    builder(rig).fast_path(Want::Preferred).bind(([0; 4], PORT).into()).unwrap()
}

#[track_caller]
fn assert_does_without(socket: &UdpSocket, words: &str) {
    let fallbacks = socket.fallbacks();
    assert_eq!(socket.mode(), Mode::Kernel, "{fallbacks:?}");
    let says_so = |fallback: &Fallback| {
        fallback.kind() == FallbackKind::FastPath && fallback.reason().contains(words)
    };
    assert!(fallbacks.iter().any(says_so), "{fallbacks:?}");
}

/// Says whether both ways took the fast path.
async fn echo(socket: &UdpSocket, client: &std::net::UdpSocket, len: usize) -> bool {
    let before = via_kernel(socket);
    let mut buffer = vec![0; len + 1];
    client.send(&vec![7; len]).unwrap();
    let (payload, arrival) = next(socket).await;
    socket.send_with(&payload, arrival.reply()).await.unwrap();
    assert_eq!(client.recv(&mut buffer).unwrap(), len);
    assert_eq!(payload, vec![7; len]);
    via_kernel(socket) == before
}

#[test]
fn with_no_capability_a_preferred_fast_path_is_done_without() {
    with_both_families(async |rig| {
        let required = powerless(|| builder(rig).bind(([0; 4], 0).into()));
        assert_eq!(required.unwrap_err().kind(), ErrorKind::PermissionDenied);
        let socket = powerless(|| preferring(rig));
        assert_does_without(&socket, "CAP_");
        assert!(!echo(&socket, &rig.client(), 10).await);
        // A setting that can work nowhere is still an error.
        let error =
            builder(rig).fast_path(Want::Preferred).queue_depth(100).bind(([0; 4], 0).into());
        assert!(error.unwrap_err().to_string().contains("queue_depth is 100"));
    });
}

#[test]
fn a_busy_interface_is_taken_once_it_is_free() {
    with_both_families(async |rig| {
        let other = rig.port(Filter::none()).open().unwrap();
        let client = rig.client();
        assert_eq!(
            builder(rig).fast_path(Want::Required).bind(([0; 4], 0).into()).unwrap_err().kind(),
            ErrorKind::ResourceBusy
        );
        let socket = preferring(rig);
        let earlier = socket.fallbacks();
        assert_does_without(&socket, "another XDP program");
        assert!(!echo(&socket, &client, 10).await);
        // A task that waits all the while gets its datagram from the new rings.
        let freeing = async {
            drop(other);
            while socket.mode() == Mode::Kernel {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            client.send(b"fast").unwrap();
        };
        let ((payload, _), ()) = tokio::join!(biased; next(&socket), freeing);
        assert_eq!(payload, b"fast");
        assert_eq!(via_kernel(&socket), (1, 1));
        assert!(echo(&socket, &client, 10).await);
        let lacks_fast_path =
            |all: &[Fallback]| all.iter().any(|fallback| fallback.kind() == FallbackKind::FastPath);
        assert!(lacks_fast_path(&earlier));
        assert!(!lacks_fast_path(&socket.fallbacks()));
    });
}

#[test]
fn an_interface_that_leaves_and_returns_can_be_used_again() {
    with_both_families(async |rig| {
        let preferred = preferring(rig);
        let required = builder(rig).bind(([0; 4], 1).into()).unwrap();
        let client = rig.client();
        let away = Namespace::new().unwrap();
        let path = |namespace: &Namespace| {
            format!("/proc/{}/fd/{}", std::process::id(), namespace.as_fd().as_raw_fd())
        };
        ip(&rig.near, &format!("link set near0 netns {}", path(&away)));
        try_command(&away, &format!("ip link set near0 netns {}", path(rig.near.namespace())))
            .unwrap();
        let fresh = builder(rig).bind(([0; 4], 2).into()).unwrap();
        rig.near.add_address(rig.near.ipv4().into()).unwrap();
        rig.near.set_up(true).unwrap();
        rig.near.set_neighbour(rig.far.ipv4().into(), rig.far.mac()).unwrap();
        rig.restore_link();

        let ended = timeout(PATIENCE, required.recv(&mut [])).await.unwrap().unwrap_err();
        assert!(
            ended.kind() == ErrorKind::NotConnected && ended.to_string().contains("bind again"),
            "{ended}"
        );
        until_heard_on_the_fast_path(&preferred, &client).await;
        client.connect((rig.near.ipv4(), 2)).unwrap();
        until_heard_on_the_fast_path(&fresh, &client).await;
    });
}

#[test]
fn a_missing_interface_is_taken_once_it_is_there() {
    with_both_families(async |rig| {
        let socket = UdpSocket::builder("late0").fast_path(Want::Preferred).frames_per_queue(512);
        let socket = socket.bind(([0; 4], PORT).into()).unwrap();
        assert_does_without(&socket, "no such interface");
        // It gets the name once it is set up.
        let second = super::routes::branch(&rig.near, 2);
        crate::rig::ip(&rig.near, "link property add dev up2 altname late0");
        let client = kernel_socket(second.far(), ([0; 4], 0).into());
        client.connect((rig.near.ipv4(), PORT)).unwrap();
        until_heard_on_the_fast_path(&socket, &client).await;
    });
}

#[test]
fn dropping_capabilities_reaches_the_thread_that_waits_for_an_interface() {
    in_own_process(|| {
        with_both_families(async |rig| {
            let socket = preferring(rig);
            let client = rig.client();
            let is_capable = || {
                let statuses = thread_statuses();
                let status = statuses.iter().find(|status| status.contains("xskit-udp")).unwrap();
                !status.contains("CapPrm:\t0000000000000000")
            };
            assert!(is_capable());
            // It fails for the test harness's own thread.
            let _ = xskit::privilege::drop_capabilities();
            assert!(!is_capable());
            assert!(echo(&socket, &client, 10).await);
        });
    });
}

#[test]
fn datagrams_of_any_length_cross_a_jumbo_link() {
    for mode in [Mode::Generic, Mode::Native] {
        Rig::with_veth(VethPair::builder().mtu(9001), mode, |rig| {
            // Before Linux 5.18, veth takes no program at this MTU.
            let native = if mode == Mode::Native { Want::Preferred } else { Want::Never };
            let socket = builder(rig).native(native);
            let socket = socket.bind(([0; 4], PORT).into()).unwrap();
            let client = rig.client();
            assert!(socket.mode() == mode || scaled(2) < 2, "{:?}", socket.fallbacks());
            let is_fast =
                [10, 3000, 3798, 3799, 8973, 20_000].map(|len| run(echo(&socket, &client, len)));
            assert!(is_fast[..2] == [true; 2] && is_fast[3..] == [false; 3], "{is_fast:?}");
        });
    }
}

#[test]
fn a_raised_mtu_loses_nothing() {
    Rig::with(Mode::Generic, |rig| {
        let socket = bind(rig);
        let client = rig.client();
        rig.near.set_mtu(9000).unwrap();
        rig.far.set_mtu(9000).unwrap();
        assert!(!run(echo(&socket, &client, 8000)));
        wait_until("the fast path takes more", || run(echo(&socket, &client, 3000)));
    });
}

#[test]
fn datagrams_that_a_peer_left_merged_come_one_by_one() {
    Rig::with(Mode::Generic, |rig| {
        let socket = bind(rig);
        let client = rig.client();
        nix::sys::socket::setsockopt(&client, nix::sys::socket::sockopt::UdpGsoSegment, &1000)
            .unwrap();
        client.send(&[5; 2500]).unwrap();
        for len in [1000, 1000, 500] {
            let (payload, _) = run(next(&socket));
            assert_eq!(payload.len(), len);
        }
        socket.try_send_to(b"done", client.local_addr().unwrap()).unwrap();
        assert_eq!(datagram(&client), b"done");
    });
}

#[test]
fn the_kernels_memory_is_at_most_two_mebibytes_a_queue() {
    let queues = scaled(32).max(9);
    Rig::with_veth(VethPair::builder().queues(queues), Mode::Native, |rig| {
        let kibibytes = || -> u32 {
            let text = fs::read_to_string("/proc/meminfo").unwrap();
            let field = |name| {
                text.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse::<u32>()
            };
            field("VmallocUsed:").unwrap() + field("SUnreclaim:").unwrap()
        };
        // The counts are of the whole machine, where other tests come and go.
        let is_small = |_| {
            let before = kibibytes();
            let _socket = UdpSocket::builder(rig.near.name()).bind(([0; 4], 0).into()).unwrap();
            (1..2048 * queues).contains(&kibibytes().saturating_sub(before))
        };
        assert!((0..10).any(is_small));
    });
}
