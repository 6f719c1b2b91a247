//! What processes of different users may do to each other.

use std::os::fd::OwnedFd;

use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_keep_capabilities,
};
use xskit::dump::Listener;
use xskit::{ErrorKind, Filter};

use super::strangers::{announce, pose_as};
use super::*;
use crate::rig::{PATIENCE, in_own_process, payload};
use crate::startup::assert_fails;

/// The user of a server that was given its capabilities, as by systemd.
const SERVICE: u32 = 4242;

/// Runs `work` on a thread of `user` that has those of the test's capabilities that are in `kept`.
fn as_user<T: Send>(user: u32, kept: CapabilitySet, work: impl FnOnce() -> T + Send) -> T {
    let run = || {
        let held = capabilities(None).unwrap().permitted & kept;
        set_keep_capabilities(true).unwrap();
        set_thread_uid(Uid::from_raw(user)).unwrap();
        let inheritable = CapabilitySet::empty();
        set_capabilities(None, CapabilitySets { effective: held, permitted: held, inheritable })
            .unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(run).join().unwrap())
}

fn as_service<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    as_user(SERVICE, CapabilitySet::all(), work)
}

#[test]
fn a_socket_that_another_user_offers_is_refused() {
    with_queues(1, |rig| {
        let (_kept, poser) = as_nobody(|| {
            let kept = std::net::UdpSocket::bind(any(PORT)).unwrap();
            let offered = OwnedFd::from(kept.try_clone().unwrap());
            let topic = format!("udp/::%0/{PORT}+{PORT}");
            (kept, pose_as(&topic, &[&[1, 3, 0], &[1, 3, 0], &[1, 5]], Some(offered)))
        });
        let error = builder(rig).bind(any(PORT)).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::PermissionDenied);
        assert!(error.to_string().contains(&format!("take_over_from({NOBODY})")), "{error}");
        poser.join().unwrap();
    });
}

#[test]
fn root_takes_a_socket_over_from_the_user_that_it_names() {
    with_queues(1, |rig| {
        let builder = builder(rig);
        let old = as_service(|| Echo::start(&builder));
        let load = load(rig, PORT);
        for refused in [builder.clone(), builder.clone().take_over_from(NOBODY)] {
            let error = refused.bind(any(PORT)).unwrap_err();
            assert_eq!(error.kind(), std::io::ErrorKind::PermissionDenied, "{error}");
        }
        old.await_fast_path();

        let builder = builder.take_over_from(SERVICE);
        let new = Echo::start(&builder);
        old.await_end();
        // The same settings serve for the next restart, when the old process is root's own.
        let newer = Echo::start(&builder);
        new.await_end();
        newer.await_fast_path();
        assert_flawless(load);
    });
}

#[test]
fn root_takes_a_port_over_from_the_user_that_it_names() {
    with_queues(1, |rig| {
        let builder = rig.port(Filter::udp_port(PORT)).replaceable(true);
        let mut old = as_service(|| builder.open().unwrap()).into_iter().next().unwrap();
        let serving = thread::spawn(move || old.recv_one_timeout(PATIENCE).map(drop));
        let remedy = format!("take_over_from({SERVICE})");
        let refused = builder.clone().take_over(true).open();
        assert_fails(refused, ErrorKind::PermissionDenied, &[&remedy]);

        let mut new = builder.take_over_from(SERVICE).open().unwrap();
        assert_fails(serving.join().unwrap(), ErrorKind::Stopped, &[]);
        rig.client().send(b"for the new one").unwrap();
        assert_eq!(payload(&mut new.sockets_mut()[0]), b"for the new one");
    });
}

#[test]
fn user_0_needs_capabilities_for_the_server_of_another_user() {
    with_queues(1, |rig| {
        let builder = builder(rig).dumpable(true);
        let old = as_service(|| Echo::start(&builder));
        let load = load(rig, PORT);
        let listen = |kept| as_user(0, kept, || Listener::connect("near0"));
        assert_fails(listen(CapabilitySet::empty()), ErrorKind::PermissionDenied, &["CAP_NET_RAW"]);
        // Linux before 5.17 lets only `CAP_NET_ADMIN` set the mark that serves as proof.
        let may_mark = as_user(0, CapabilitySet::NET_RAW, || {
            let socket = std::net::UdpSocket::bind(any(0)).unwrap();
            nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::Mark, &1).is_ok()
        });
        assert_eq!(listen(CapabilitySet::NET_RAW).is_ok(), may_mark);

        let taking = builder.take_over_from(SERVICE).fast_path(xskit::Want::Preferred);
        for kept in [CapabilitySet::empty(), CapabilitySet::NET_RAW] {
            let error = as_user(0, kept, || taking.bind(any(PORT))).unwrap_err();
            assert_eq!(error.kind(), std::io::ErrorKind::PermissionDenied);
            assert!(error.to_string().contains("CAP_NET_ADMIN"), "{error}");
        }
        old.await_fast_path();
        assert_flawless(load);
    });
}

#[test]
fn user_0_needs_capabilities_for_the_table_of_another_users_queues() {
    with_queues(2, |rig| {
        let builder = builder(rig).replaceable(false).take_over(false);
        let _first = as_service(|| builder.clone().queues([0]).bind(any(PORT)).unwrap());
        let client = as_user(0, CapabilitySet::empty(), || super::strangers::connect_to("queues"));
        // A list of descriptors, in answer to a proof that shows nothing.
        assert!(!super::strangers::kinds_after_empty_proof(client).contains(&3));
    });
}

#[test]
fn made_up_packets_of_another_user_stay_out_of_a_dump() {
    with_queues(1, |rig| {
        let topic = format!("dump/{}", rig.near.device().unwrap().index());
        let start = [1, 7, 0, 0, 0, 0, 0, 0, 0, 0];
        let copy = [&start[..], &[0; 8], &[4, 0, 0, 0, 4, 0, 0, 0, 0], b"fake"].concat();
        // It sends no proof, and then one that anybody can make.
        for has_proof in [false, true] {
            let poser = as_nobody(|| {
                if has_proof {
                    let (proof, _) = std::os::unix::net::UnixStream::pair().unwrap();
                    pose_as(&topic, &[&[1, 8], &start, &copy], Some(proof.into()))
                } else {
                    pose_as(&topic, &[&start, &copy], None)
                }
            });
            let user = NOBODY.to_string();
            assert_fails(Listener::connect("near0"), ErrorKind::PermissionDenied, &[&user]);
            poser.join().unwrap();
        }
    });
}

#[test]
fn silent_offers_of_another_user_do_not_crowd_the_server_out() {
    // The offers take hundreds of descriptors.
    in_own_process(serve_among_silent_offers);
}

fn serve_among_silent_offers() {
    with_queues(1, |rig| {
        let index = rig.near.device().unwrap().index();
        let builder = builder(rig).dumpable(true);
        let old = as_service(|| Echo::start(&builder));
        // They sort before the real names.
        let _offers = as_nobody(|| {
            let mut offers = Vec::new();
            for number in 0..300 {
                offers.push(announce(&format!("dump/{index}/0-{number}")));
            }
            for number in 0..70 {
                offers.push(announce(&format!("udp/::%0/{PORT}+{PORT}/0-{number}")));
            }
            offers
        });
        let mut listener = Listener::connect("near0").unwrap();
        let client = rig.client();
        wait_until("the real server is heard", || {
            client.send(b"real").unwrap();
            let wait = std::time::Duration::from_millis(10);
            listener.recv(wait, |copy| assert!(copy.bytes.ends_with(b"real"))).unwrap() > 0
        });
        let users: Vec<_> = listener.processes().iter().map(|process| process.user).collect();
        assert_eq!(users, [SERVICE]);

        let _new = Echo::start(&builder.take_over_from(SERVICE));
        old.await_end();
    });
}
