//! A socket that prefers the fast path takes it once whatever stood in its way has gone.

use std::io::ErrorKind;

use nix::sys::resource::{Resource, setrlimit};
use xskit::net::{UdpBuilder, UdpSocket};
use xskit::testing::VethPair;
use xskit::tokio::Tokio;
use xskit::{FallbackKind, Mode, Want};

use super::helpers::{BOTH_PATHS, fill_descriptor_table, wildcard};
use super::{builder, run, until_heard_on_the_fast_path};
use crate::own_program::STEER;
use crate::process::limit_locked_memory;
use crate::rig::{PORT, Rig, in_own_process, ip, kernel_socket, skip, wait_until};

/// It requires native mode, if it has a fast path at all.
fn preferring(rig: &Rig) -> UdpBuilder<Tokio> {
    builder(rig).fast_path(Want::Preferred).frames_per_queue(512)
}

fn lacks_fast_path(socket: &UdpSocket) -> bool {
    socket.fallbacks().iter().any(|fallback| fallback.kind() == FallbackKind::FastPath)
}

#[track_caller]
fn assert_regains(rig: &Rig, socket: &UdpSocket, remove_the_cause: impl FnOnce()) {
    assert_eq!(socket.mode(), Mode::Kernel);
    assert!(lacks_fast_path(socket), "{:?}", socket.fallbacks());
    remove_the_cause();
    wait_until("the socket is in native mode", || socket.mode() == Mode::Native);
    run(until_heard_on_the_fast_path(socket, &rig.client()));
    assert!(!lacks_fast_path(socket), "{:?}", socket.fallbacks());
}

#[test]
fn when_descriptors_are_free_again() {
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let builder = preferring(rig);
            let mut fillers = fill_descriptor_table();
            // This leaves just enough for a socket that works through the kernel.
            let socket = loop {
                fillers.pop().expect("a bind with fewer descriptors than the limit");
                if let Ok(socket) = builder.bind(wildcard(PORT)) {
                    break socket;
                }
            };
            assert_regains(rig, &socket, || drop(fillers));
        });
    });
}

#[test]
fn when_the_memlock_limit_is_raised() {
    const ENOUGH: u64 = 4 << 20;
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let builder = preferring(rig);
            limit_locked_memory(ENOUGH);
            let set_soft_limit =
                |bytes| setrlimit(Resource::RLIMIT_MEMLOCK, bytes, ENOUGH).unwrap();
            set_soft_limit(64 << 10);
            let socket = builder.bind(wildcard(PORT)).unwrap();
            assert_regains(rig, &socket, || set_soft_limit(ENOUGH));
        });
    });
}

#[test]
fn when_the_mtu_allows_native_mode() {
    // A packet of this size fits a frame, but not the one buffer that veth gives a native program.
    Rig::with_veth(VethPair::builder().mtu(3700), Mode::Native, |rig| {
        let socket = preferring(rig).bind(wildcard(PORT)).unwrap();
        if socket.mode() == Mode::Native {
            return skip("this kernel's veth has native mode at this MTU");
        }
        assert_regains(rig, &socket, || {
            rig.near.set_mtu(1500).unwrap();
            rig.far.set_mtu(1500).unwrap();
        });
    });
}

#[test]
fn when_the_sockets_in_another_mode_have_closed() {
    Rig::with(Mode::Native, |rig| {
        let generic = builder(rig).native(Want::Never).bind(wildcard(PORT + 1)).unwrap();
        let socket = preferring(rig).bind(wildcard(PORT)).unwrap();
        assert_regains(rig, &socket, || drop(generic));
    });
}

#[test]
fn when_a_foreign_program_is_detached() {
    Rig::with(Mode::Native, |rig| {
        let object = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&object, STEER).unwrap();
        let path = object.path().display();
        ip(&rig.near, &format!("link set near0 xdpdrv object {path} section xdp"));
        let socket = preferring(rig).bind(wildcard(PORT)).unwrap();
        assert_regains(rig, &socket, || ip(&rig.near, "link set near0 xdpdrv off"));
    });
}

#[test]
fn a_range_of_ports_names_the_one_that_is_busy() {
    const BUSY: u16 = PORT + 5;
    for fast_path in BOTH_PATHS {
        Rig::with(Mode::Native, |rig| {
            let _busy = kernel_socket(&rig.near, wildcard(BUSY));
            let builder = builder(rig).fast_path(fast_path).last_port(PORT + 9);
            let error = builder.bind(wildcard(PORT)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::AddrInUse, "{error}");
            assert!(error.to_string().contains(&BUSY.to_string()), "{error}");
            // The ports before the busy one are free again.
            kernel_socket(&rig.near, wildcard(PORT));
        });
    }
}
