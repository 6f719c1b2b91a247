//! When a view can be had quickly, in network namespaces of the tests' own.

use std::net::SocketAddr;
use std::panic::RefUnwindSafe;
use std::thread;

use nix::poll::PollFlags;
use nix::sched::{CloneFlags, unshare};
use socket2::{Domain, SockRef, Socket, Type};

use super::*;
use crate::host::links::LOOPBACK;
use crate::host::policy::Cleared;
use crate::host::{in_new_namespace, run_script};
use crate::sys;

const DROP_PORT_7: &str =
    "nft 'table ip t { chain c { type filter hook input priority 0; udp dport 7 drop; }; }'";

const _: () = {
    const fn can_be_shared<T: Send + Sync + RefUnwindSafe>() {}
    can_be_shared::<Policies>();
    can_be_shared::<PolicyView>();
};

fn reason(view: &PolicyView, port: u16) -> Option<String> {
    let socket = CheckedSocket {
        address: [0; 4].into(),
        is_dual_stack: false,
        ports: port..=port,
        mark: 0,
        bypasses_firewall: false,
    };
    let verdict = view.check(&socket);
    assert_eq!(verdict.cleared == Cleared::Nothing, verdict.obstacles.first().is_some());
    verdict.obstacles.first().map(|obstacle| obstacle.reason.clone())
}

fn is_readable(policies: &Policies) -> bool {
    sys::poll::one(policies.descriptor(), PollFlags::POLLIN, Duration::ZERO).unwrap()
}

/// `view_quickly`, however long the test has been held up.
fn quickly(policies: &Policies, socket: Option<&UdpSocket>, set: &[u32]) -> Option<PolicyView> {
    policies.index.lock().refreshed_at = Instant::now() + Duration::from_secs(3600);
    policies.view_quickly(socket, set)
}

#[test]
fn an_announced_change_stops_quick_views_until_it_is_read() {
    in_new_namespace(|| {
        let policies = Policies::new().unwrap();
        assert!(quickly(&policies, None, &[LOOPBACK]).is_none());
        let view = policies.view(None, &[LOOPBACK]).unwrap();
        assert_eq!(reason(&view, 7), None);
        assert!(!policies.refresh());
        // A read that is under way holds this lock.
        let reading = policies.reading.lock();
        assert!(quickly(&policies, None, &[LOOPBACK, LOOPBACK]).is_some());
        drop(reading);

        run_script(DROP_PORT_7);
        assert!(is_readable(&policies));
        assert!(quickly(&policies, None, &[LOOPBACK]).is_none());
        assert!(policies.refresh());
        assert!(!is_readable(&policies));
        assert!(reason(&view, 7).is_some());
        assert!(quickly(&policies, None, &[LOOPBACK]).is_some());

        policies.index.lock().refreshed_at = Instant::now() - 2 * MOST_AGE;
        assert!(policies.view_quickly(None, &[LOOPBACK]).is_none());
    });
}

#[test]
fn the_owner_hears_of_a_change_that_a_bind_has_read() {
    in_new_namespace(|| {
        let policies = Policies::new().unwrap();
        let view = policies.view(None, &[LOOPBACK]).unwrap();
        run_script(DROP_PORT_7);
        policies.view(None, &[]).unwrap();
        assert_eq!(policies.generation(), 1);
        assert!(reason(&view, 7).is_some());
        assert!(is_readable(&policies));
        assert!(policies.refresh());
        assert!(!is_readable(&policies));
        assert!(!policies.refresh());
    });
}

#[test]
fn the_copy_stands_for_binds_after_a_chroot_and_without_capabilities() {
    in_new_namespace(|| {
        run_script(DROP_PORT_7);
        run_script("ip link add one index 20 type veth peer name two index 21");
        run_script("ip address add 10.0.0.1/32 dev lo");
        let policies = Policies::new().unwrap();
        policies.view(None, &[20, 21]).unwrap();
        policies.close_directories();
        let empty = tempfile::tempdir().unwrap();
        let confined = || {
            unshare(CloneFlags::CLONE_FS).unwrap();
            nix::unistd::chroot(empty.path()).unwrap();
            sys::capabilities::drop_all().unwrap();
            assert!(!policies.refresh());
            let passed = UdpSocket::bind("0.0.0.0:0").unwrap();
            let views = [
                quickly(&policies, None, &[21, 20]).unwrap(),
                quickly(&policies, Some(&passed), &[20, 21]).unwrap(),
                policies.view(None, &[20]).unwrap(),
                policies.view(Some(&passed), &[21]).unwrap(),
            ];
            for view in views {
                assert!(reason(&view, 7).unwrap().contains("may drop"));
                assert_eq!(reason(&view, 8), None);
            }
            let never_read = policies.view(None, &[LOOPBACK]).unwrap();
            assert!(reason(&never_read, 8).unwrap().contains("BPF programs cannot be read"));
        };
        thread::scope(|scope| scope.spawn(confined).join().unwrap());
        assert_eq!(policies.generation(), 0);
    });
}

#[test]
fn only_the_owners_refusal_makes_legacy_tables_unknown() {
    in_new_namespace(|| {
        run_script("iptables-legacy -w -A INPUT -p tcp -j DROP");
        let policies = Policies::new().unwrap();
        policies.view(None, &[LOOPBACK]).unwrap();
        sys::capabilities::drop_all().unwrap();
        let view = policies.view(None, &[LOOPBACK]).unwrap();
        assert_eq!(reason(&view, 7), None);
        assert!(policies.refresh());
        assert!(reason(&view, 7).unwrap().contains("legacy iptables cannot be read"));
    });
}

#[test]
fn a_socket_that_is_passed_in_is_found_without_a_search() {
    in_new_namespace(|| {
        let policies = Policies::new().unwrap();
        let own = policies.view(None, &[LOOPBACK]).unwrap();
        let bind = |address: &str| {
            let address: SocketAddr = address.parse().unwrap();
            let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None).unwrap();
            socket.set_reuse_address(true).unwrap();
            socket.bind(&address.into()).unwrap();
            UdpSocket::from(socket)
        };
        let is_found = |socket: &UdpSocket| quickly(&policies, Some(socket), &[LOOPBACK]).is_some();
        for address in ["0.0.0.0:7", "127.0.0.1:7", "[::]:7", "[::1]:7", "[::ffff:127.0.0.1]:7"] {
            let socket = bind(address);
            assert!(is_found(&socket), "{address}");
            SockRef::from(&socket).bind_device(Some(b"lo")).unwrap();
            assert!(is_found(&socket), "{address}");
            socket.connect((socket.local_addr().unwrap().ip(), 9)).unwrap();
            assert!(is_found(&socket), "{address}");
        }

        // One of these gets no datagram, so only a search finds it.
        let twins = [bind("0.0.0.0:7"), bind("0.0.0.0:7")];
        assert_eq!(twins.iter().filter(|socket| is_found(socket)).count(), 1);
        for socket in &twins {
            assert!(policies.memberships.of_socket(socket).unwrap().is_some());
            assert!(Arc::ptr_eq(&policies.view(Some(socket), &[LOOPBACK]).unwrap().0, &own.0));
        }
    });
}

#[test]
fn only_the_oldest_views_that_no_socket_has_are_forgotten() {
    in_new_namespace(|| {
        let policies = Policies::new().unwrap();
        let _held = policies.view(None, &[LOOPBACK]).unwrap();
        for index in 100..=100 + MOST_IDLE_VIEWS as u32 {
            policies.view(None, &[index]).unwrap();
        }
        assert!(quickly(&policies, None, &[100]).is_some());
        policies.refresh();
        for (index, is_kept) in [(LOOPBACK, true), (100, true), (101, false), (102, true)] {
            assert_eq!(quickly(&policies, None, &[index]).is_some(), is_kept, "{index}");
        }
    });
}
