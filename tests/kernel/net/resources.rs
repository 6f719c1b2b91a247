//! What the socket needs, and how it does with less: frames, allocations and capabilities.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::timeout;
use xskit::net::Departure;

use super::{
    bind, builder, ip, next, thread_statuses, until_heard_on_the_fast_path, via_kernel,
    with_both_families,
};
use crate::allocation::allocations_in;
use crate::rig::{PATIENCE, PORT, bind_when_free, datagram, in_own_process, kernel_socket};

#[test]
fn batches_that_are_kept_leave_frames_for_sending() {
    with_both_families(async |rig| {
        let socket = builder(rig).frames_per_queue(512).bind(([0; 4], PORT).into()).unwrap();
        let client = rig.client();
        let mut held = Vec::new();
        // Together they have more datagrams than there are frames.
        for _ in 0..70 {
            for _ in 0..8 {
                client.send(b"held").unwrap();
            }
            rig.assert_ping_works();
            let mut received = 0;
            while received < 8 {
                let mut batch = socket.batch(8);
                received +=
                    timeout(PATIENCE, socket.recv_batch(&mut batch)).await.unwrap().unwrap();
                held.push(batch);
            }
        }
        let sending = socket.send_to(b"answer", client.local_addr().unwrap());
        timeout(PATIENCE, sending).await.unwrap().unwrap();
        assert_eq!(datagram(&client), b"answer");
        assert_eq!(via_kernel(&socket), (0, 0));
    });
}

#[test]
fn sockets_that_close_unread_leave_the_kernel_its_frames() {
    with_both_families(async |rig| {
        let own = rig.near.ipv4();
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        let builder = builder(rig).frames_per_queue(512).queue_depth(64);
        let on = |port| bind_when_free(|| builder.bind((own, port).into()));
        let _never_reads = on(1);
        for _ in 0..7 {
            let _unread = on(2);
            for _ in 0..64 {
                client.send_to(b"unread", (own, 2)).unwrap();
            }
            rig.assert_ping_works();
        }
        let socket = on(3);
        client.send_to(b"early", (own, 3)).unwrap();
        rig.assert_ping_works();
        assert_eq!(socket.statistics().unwrap().drops.total(), 0);
        assert_eq!(next(&socket).await.0, b"early");
    });
}

fn at_once<T>(call: impl Future<Output = std::io::Result<T>>) -> T {
    tokio::task::unconstrained(call).now_or_never().expect("it need not wait").unwrap()
}

#[test]
fn new_destinations_cost_no_allocation_on_either_path() {
    with_both_families(async |rig| {
        ip(&rig.near, &format!("route add 10.0.0.0/8 via {}", rig.far.ipv4()));
        let socket = builder(rig).coalesce(Duration::ZERO).bind(([0; 8], PORT).into()).unwrap();
        let client = rig.client();
        let mut random = fastrand::Rng::with_seed(1);
        let mut any = || SocketAddr::from(([10, random.u8(..), random.u8(..), random.u8(..)], 9));
        let send = || {
            for _ in 0..3000 {
                at_once(socket.send_to(b"x", any()));
            }
        };
        assert_eq!(allocations_in(send), 0);

        let mut batch = socket.batch(8);
        for _ in 0..9 {
            client.send(b"x").unwrap();
        }
        // The ping takes the same queue, so the datagrams have come when it is answered.
        rig.assert_ping_works();
        let echo = || {
            let (_, peer) = at_once(socket.recv_from(&mut [0; 8]));
            at_once(socket.send_to(b"x", peer));
            let mut received = 0;
            while received < 8 {
                received += at_once(socket.recv_batch(&mut batch));
                for mut datagram in batch.iter_mut() {
                    datagram.reply();
                }
                at_once(socket.send_batch(&mut batch));
            }
        };
        assert_eq!(allocations_in(echo), 0);
        assert_eq!(via_kernel(&socket), (0, 0));

        let to_itself = || {
            at_once(socket.send_with(b"x", Departure::to(([127, 0, 0, 1], PORT).into()).ttl(3)));
            while socket.try_recv(&mut []).is_err() {}
        };
        assert_eq!(allocations_in(to_itself), 0);
        assert_eq!(via_kernel(&socket), (1, 1));
    });
}

#[test]
fn the_sockets_threads_keep_two_capabilities_at_most_and_follow_addresses() {
    in_own_process(|| {
        with_both_families(async |rig| {
            let socket = bind(rig);
            let mut ours = thread_statuses();
            ours.retain(|status| status.contains("xskit-"));
            // The one that reads the host's policy has `CAP_NET_ADMIN` and `CAP_BPF`.
            for (name, set) in [
                ("xskit-routes", "0000000000000000"),
                ("xskit-tables", "0000000000000000"),
                ("xskit-watchdog", "0000000000000000"),
                ("xskit-udp", "0000008000001000"),
            ] {
                let status = ours.iter().find(|status| status.contains(name)).unwrap();
                assert!(status.contains(&format!("CapPrm:\t{set}")), "{status}");
            }
            assert_eq!(ours.len(), 4);

            let added = [198, 18, 0, 9].into();
            let client = rig.client();
            rig.near.add_address(added).unwrap();
            rig.far.set_neighbour(added, rig.near.mac()).unwrap();
            client.connect((added, PORT)).unwrap();
            until_heard_on_the_fast_path(&socket, &client).await;
        });
    });
}
