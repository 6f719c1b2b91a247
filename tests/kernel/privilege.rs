//! Working with no capabilities: after dropping them, and on sockets that another opened.

#![expect(unsafe_code, reason = "giving a socket rings and a UMEM behind xskit's back")]

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use caps::CapSet;
use caps::Capability::{CAP_BPF, CAP_NET_ADMIN, CAP_NET_RAW};
use xskit::bind::UnboundSocket;
use xskit::privilege::{drop_capabilities, receive_descriptors, send_descriptors};
use xskit::program::SocketMap;
use xskit::testing::VethPair;
use xskit::{Binding, ErrorKind, Filter, Mode, Socket, Want};

use crate::examples::{Example, assert_echoes};
use crate::process::limit_locked_memory;
use crate::rig::{PORT, Rig, datagram, in_own_process, payload, skip, wait_until};
use crate::startup::assert_fails;

const INVALID: ErrorKind = ErrorKind::InvalidInput;

in_every_mode!(a_passed_socket_gets_the_best_mode_with_no_capability);

/// Capabilities belong to a thread, so this leaves the other tests theirs.
pub fn powerless<T>(work: impl FnOnce() -> T) -> T {
    let before = caps::read(None, CapSet::Effective).unwrap();
    caps::clear(None, CapSet::Effective).unwrap();
    let result = work();
    caps::set(None, CapSet::Effective, &before).unwrap();
    result
}

fn duplicate(fd: impl AsFd) -> OwnedFd {
    fd.as_fd().try_clone_to_owned().unwrap()
}

fn assert_no_thread_has(process: u32, sets: &[&str]) {
    for task in fs::read_dir(format!("/proc/{process}/task")).unwrap() {
        let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap();
        for set in sets {
            assert!(status.contains(&format!("Cap{set}:\t0000000000000000")), "{status}");
        }
    }
}

fn a_passed_socket_gets_the_best_mode_with_no_capability(rig: &Rig) {
    let program = rig.program(Filter::udp_port(PORT));
    let client = rig.client();
    let (parent, child) = UnixStream::pair().unwrap();
    // Each round finds the queue still held by the socket of the one before.
    for _ in 0..3 {
        let unbound = UnboundSocket::new().unwrap();
        send_descriptors(&parent, &[program.socket_map().as_fd(), unbound.as_fd()]).unwrap();
        drop(unbound);
        let mut socket = powerless(|| {
            assert_fails(UnboundSocket::new(), ErrorKind::PermissionDenied, &["CAP_NET_RAW"]);
            let [map, socket] = receive_descriptors(&child).unwrap().try_into().unwrap();
            let binding =
                Binding::new(rig.near.name(), 0).socket(UnboundSocket::from_fd(socket).unwrap());
            let umem = rig.umem().frames(512).build().unwrap();
            let socket = Socket::new(binding.rx_tx(&umem).unwrap()).unwrap();
            SocketMap::from_fd(map).unwrap().register(&socket).unwrap();
            socket
        });
        let info = socket.info();
        let fell_back = info
            .fallbacks()
            .iter()
            .any(|fallback| fallback.kind() == xskit::FallbackKind::ZeroCopy);
        assert_eq!(info.is_zero_copy(), rig.mode == Mode::ZeroCopy);
        assert_eq!(fell_back, rig.mode != Mode::ZeroCopy);
        rig.restore_link();
        powerless(|| {
            client.send(b"to the powerless").unwrap();
            assert_eq!(payload(&mut socket), b"to the powerless");
            socket.send_one(&rig.outbound(b"from the powerless")).unwrap();
            assert_eq!(datagram(&client), b"from the powerless");
        });
    }
}

#[test]
fn the_three_documented_capabilities_are_enough_and_each_is_needed() {
    Rig::with(Mode::Native, |rig| {
        let client = rig.client();
        let all = caps::read(None, CapSet::Effective).unwrap();
        let three = [CAP_NET_RAW, CAP_NET_ADMIN, CAP_BPF];
        let open_without = |missing| {
            let kept = three.into_iter().filter(|&own| Some(own) != missing).collect();
            caps::set(None, CapSet::Effective, &kept).unwrap();
            let port = rig.port(Filter::udp_port(PORT)).umem(rig.umem().frames(128)).open();
            caps::set(None, CapSet::Effective, &all).unwrap();
            port
        };
        for missing in three {
            let name = missing.to_string();
            assert_fails(open_without(Some(missing)), ErrorKind::PermissionDenied, &[&name]);
        }
        let mut port = open_without(None).unwrap();
        rig.restore_link();
        client.send(b"with just three").unwrap();
        assert_eq!(payload(&mut port.sockets_mut()[0]), b"with just three");
    });
}

fn set_option<T>(socket: &impl AsFd, name: i32, value: &T) {
    let fd = socket.as_fd().as_raw_fd();
    let len = size_of::<T>() as u32;
    let value = std::ptr::from_ref(value).cast();
    // SAFETY: `value` is readable. A socket that is never bound writes to no UMEM.
    assert_eq!(unsafe { libc::setsockopt(fd, libc::SOL_XDP, name, value, len) }, 0);
}

#[test]
fn a_socket_with_a_ring_a_umem_or_a_device_is_refused() {
    #[repr(align(4096))]
    struct Page(#[expect(dead_code)] [u8; 4096]);

    Rig::with(Mode::Native, |rig| {
        let umem = rig.umem().build().unwrap();
        let page = Box::new(Page([0; 4096]));
        let assert_refused = |spoil: &dyn Fn(&OwnedFd), words| {
            let socket = UnboundSocket::new().unwrap();
            let kept = duplicate(&socket);
            spoil(&kept);
            assert_fails(UnboundSocket::from_fd(kept), INVALID, &[words]);
            // This one was spoiled after it had been accepted.
            assert_fails(rig.binding().socket(socket).rx(&umem), INVALID, &[words]);
        };
        for (option, words) in [
            (libc::XDP_RX_RING, "RX ring"),
            (libc::XDP_TX_RING, "TX ring"),
            (libc::XDP_UMEM_FILL_RING, "fill ring"),
            (libc::XDP_UMEM_COMPLETION_RING, "completion ring"),
        ] {
            assert_refused(&|socket| set_option(socket, option, &1_u32), words);
        }
        // `struct xdp_umem_reg` has the chunk size and the headroom in one of its 64-bit words.
        let chunk_size =
            u64::from_ne_bytes([2048_u32.to_ne_bytes(), [0; 4]].concat().try_into().unwrap());
        let registration = [(&raw const *page).addr() as u64, 4096, chunk_size, 0];
        assert_refused(&|socket| set_option(socket, libc::XDP_UMEM_REG, &registration), "a UMEM");
        assert_eq!(umem.census().pool, umem.frames());

        assert_fails(UnboundSocket::from_fd(duplicate(rig.socket())), INVALID, &["is bound"]);
        for other in [duplicate(rig.client()), File::open("/dev/null").unwrap().into()] {
            assert_fails(UnboundSocket::from_fd(other), INVALID, &["not an AF_XDP socket"]);
        }
    });
}

#[test]
fn a_passed_socket_serves_one_bind_in_its_own_namespace() {
    Rig::with(Mode::Native, |rig| {
        let umem = rig.umem().build().unwrap();
        let foreign = rig.far.namespace().run(UnboundSocket::new).unwrap().unwrap();
        assert_fails(rig.binding().socket(foreign).tx(&umem), INVALID, &["network namespace"]);

        let passed = || rig.binding().socket(UnboundSocket::new().unwrap());
        let required = passed().options(rig.options().zero_copy(Want::Required));
        assert_fails(required.rx_tx(&umem), ErrorKind::Unsupported, &["zero-copy"]);
        assert_eq!(umem.census().pool, umem.frames());

        let binding = passed();
        assert_fails(binding.clone().options(rig.options().tx_ring(3)).tx(&umem), INVALID, &["3"]);
        let first = binding.tx(&umem).unwrap();
        assert_fails(binding.tx(&umem), INVALID, &["used up"]);
        assert_fails(passed().rx_tx(&umem), ErrorKind::Busy, &["another AF_XDP socket"]);
        // `binding` lives on, and must not hold the queue.
        drop(first);
        passed().rx_tx(&umem).unwrap();
    });
}

#[test]
fn a_duplicate_finds_no_frames_after_a_failed_bind() {
    use libbpf_rs::{MapCore, MapFlags, MapHandle, MapInfo};
    use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags};

    Rig::with(Mode::Native, |rig| {
        let program = rig.program(Filter::udp_port(PORT));
        let client = rig.client();
        let [umem, other] = [(); 2].map(|()| rig.umem().frames(64).build().unwrap());
        let blocker = rig.binding().rx(&other).unwrap();
        let socket = UnboundSocket::new().unwrap();
        let kept = duplicate(&socket);
        assert_fails(rig.binding().socket(socket).rx(&umem), ErrorKind::Busy, &[]);
        let mut all = umem.batch(64);
        assert_eq!(all.alloc(64, 60).unwrap(), 64);

        drop(blocker);
        let index = rig.near.device().unwrap().index();
        let address = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_COPY, index, 0);
        wait_until("the queue is free", || rustix::net::bind(&kept, &address).is_ok());
        let id = MapInfo::new(program.socket_map().as_fd()).unwrap().info.id;
        let key = 0_u32.to_ne_bytes();
        let value = kept.as_raw_fd().to_ne_bytes();
        MapHandle::from_map_id(id).unwrap().update(&key, &value, MapFlags::ANY).unwrap();
        client.send(b"for nobody").unwrap();
        rig.assert_ping_works();
        assert!(all.iter().all(|packet| packet == [0; 60]));
    });
}

#[test]
fn passed_sockets_lock_a_shared_umem_once() {
    in_own_process(|| {
        Rig::with_veth(VethPair::builder().queues(3), Mode::Native, |rig| {
            limit_locked_memory(3 << 20);
            let passed = |queue| Binding::new("near0", queue).socket(UnboundSocket::new().unwrap());
            let [shared, other] = [(); 2].map(|()| rig.umem().frames(512).build().unwrap());
            let bound = [0, 1].map(|queue| passed(queue).rx_tx(&shared).unwrap());
            assert!(bound[1].2.info().shares_registration());
            assert_fails(passed(2).rx_tx(&other), ErrorKind::ResourceLimit, &["ulimit -l"]);
        });
    });
}

#[test]
fn descriptors_arrive_in_order_and_mistakes_are_named() {
    let (mut sender, receiver) = UnixStream::pair().unwrap();
    let files = ["/dev/null", "/dev/zero"].map(|path| File::open(path).unwrap());
    let many: Vec<_> = files.iter().map(AsFd::as_fd).cycle().take(254).collect();
    assert_fails(send_descriptors(&sender, &[]), INVALID, &["1 to 253"]);
    assert_fails(send_descriptors(&sender, &many), INVALID, &["254"]);
    send_descriptors(&sender, &many[..253]).unwrap();
    send_descriptors(&sender, &many[1..2]).unwrap();
    let path = |fd: i32| fs::read_link(format!("/proc/self/fd/{fd}")).unwrap();
    for sent in [&many[..253], &many[1..2]] {
        let received = receive_descriptors(&receiver).unwrap();
        let received = received.iter().map(|fd| path(fd.as_raw_fd()));
        assert!(received.eq(sent.iter().map(|fd| path(fd.as_raw_fd()))));
    }

    sender.write_all(b"x").unwrap();
    assert_fails(receive_descriptors(&receiver), INVALID, &["no descriptors"]);
    receiver.set_nonblocking(true).unwrap();
    assert_fails(receive_descriptors(&receiver), ErrorKind::TimedOut, &["not ready"]);
    sender.shutdown(std::net::Shutdown::Both).unwrap();
    assert_fails(receive_descriptors(&receiver), ErrorKind::Other, &["has closed"]);
    assert_fails(send_descriptors(&receiver, &many[..1]), ErrorKind::Other, &["has closed"]);
}

#[test]
fn dropping_is_for_good_and_names_a_thread_that_kept_its_own() {
    in_own_process(|| {
        let Ok(_) = UnboundSocket::new() else { return skip("it needs root") };
        // The harness's main thread has them all.
        assert_fails(drop_capabilities(), INVALID, &[&format!("thread {}", std::process::id())]);
        assert!(caps::read(None, CapSet::Permitted).unwrap().is_empty());
        let after_exec = Command::new("cat").arg("/proc/self/status").output().unwrap().stdout;
        assert!(String::from_utf8(after_exec).unwrap().contains("CapPrm:\t0000000000000000"));
    });
}

#[test]
fn the_example_that_drops_capabilities_echoes() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        let Some(mut example) = Example::start("drop_capabilities", rig) else { return };
        assert!(example.next_message().starts_with("echoing"));
        assert_echoes(rig, 50);
        assert_no_thread_has(example.id(), &["Inh", "Prm", "Eff", "Bnd", "Amb"]);
    });
}

#[test]
fn the_example_that_hands_over_echoes_from_a_powerless_child() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        let arguments = [rig.near.name(), &PORT.to_string()];
        let Some(mut example) = Example::spawn("hand_over", arguments) else { return };
        let message = example.next_message();
        let child = message.trim().strip_prefix("echoing on near0 in process ").expect(&message);
        rig.restore_link();
        assert_echoes(rig, 50);
        assert_no_thread_has(child.parse().unwrap(), &["Prm", "Eff", "Amb"]);

        drop(example);
        let umem = rig.umem().build().unwrap();
        wait_until("the child has let go", || rig.binding().tx(&umem).is_ok());
    });
}
