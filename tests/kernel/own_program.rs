//! Sockets under a program that is not the bundled one.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::{env, process};

use libbpf_rs::{MapCore, MapFlags, MapHandle, MapInfo};
use nix::mount::{MsFlags, mount, umount};
use nix::sched::{CloneFlags, unshare};
use xskit::program::{CustomProgramBuilder, SocketMap};
use xskit::testing::VethPair;
use xskit::umem::Hint;
use xskit::{ErrorKind, Filter, Mode, Port, Socket, Want};

use crate::examples::{Example, assert_echoes};
use crate::rig::{
    PORT, Rig, datagram, in_own_process, kernel_socket, numbered, payload, wait_until,
};
use crate::startup::assert_fails;

pub const STEER: &[u8] = include_bytes!("../../examples/own_program/steer.bpf.o");
const SEVERAL: &[u8] = include_bytes!("objects/several.bpf.o");

in_every_mode!(
    an_object_is_attached_and_steers_until_it_is_dropped,
    a_program_that_aya_has_loaded_feeds_the_sockets
);

fn bound(rig: &Rig) -> Socket {
    let socket = Socket::new(rig.binding().rx_tx(&rig.umem().build().unwrap()).unwrap()).unwrap();
    rig.await_carrier();
    socket
}

pub fn handle(map: BorrowedFd<'_>) -> MapHandle {
    MapHandle::from_map_id(MapInfo::new(map).unwrap().info.id).unwrap()
}

fn an_object_is_attached_and_steers_until_it_is_dropped(rig: &Rig) {
    let native = if rig.mode == Mode::Generic { Want::Never } else { Want::Required };
    let program =
        CustomProgramBuilder::from_bytes(STEER).native(native).attach(rig.near.name()).unwrap();
    assert_eq!(program.is_native(), rig.mode != Mode::Generic);
    let ports = handle(program.map("ports").unwrap());
    let key = PORT.to_ne_bytes();
    ports.update(&key, &[0; 8], MapFlags::ANY).unwrap();
    let mut socket = bound(rig);
    let client = rig.client();
    let local = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
    rig.restore_link();

    program.socket_map().register(&socket).unwrap();
    client.send(b"for the registered socket").unwrap();
    assert_eq!(payload(&mut socket), b"for the registered socket");
    program.socket_map().remove(0).unwrap();
    client.send(b"for the kernel").unwrap();
    assert_eq!(datagram(&local), b"for the kernel");
    assert_eq!(ports.lookup(&key, MapFlags::ANY).unwrap().unwrap(), 2_u64.to_ne_bytes());

    drop(program);
    rig.await_no_program();
}

#[test]
fn a_file_with_several_programs_and_maps_needs_their_names() {
    Rig::with_veth(VethPair::builder().ipv6(false), Mode::Native, |rig| {
        let path = env::temp_dir().join(format!("xskit-{}.bpf.o", process::id()));
        let object = CustomProgramBuilder::from_file(&path);
        let invalid = ErrorKind::InvalidInput;
        assert_fails(object.attach("near0"), invalid, &["cannot be read", ".bpf.o"]);
        for junk in [&[][..], b"not an object", &SEVERAL[..100]] {
            assert_fails(
                CustomProgramBuilder::from_bytes(junk).attach("near0"),
                invalid,
                &["clang"],
            );
        }
        fs::write(&path, SEVERAL).unwrap();
        assert_fails(object.attach("near0"), invalid, &["to_key_five, unverifiable"]);
        let object = object.program("to_key_five");
        assert_fails(object.attach("near0"), invalid, &["socket_map", "by_queue", "fixed"]);
        let object = object.socket_map("fixed");
        assert_fails(object.clone().program("typo").attach("near0"), invalid, &["called typo"]);
        let rejected = object.clone().program("unverifiable").attach("near0");
        assert_fails(rejected, invalid, &["rejected", "verifier"]);

        let program = object.attach("near0").unwrap();
        assert_fails(object.attach("near0"), ErrorKind::Busy, &["never replaces"]);
        fs::remove_file(path).unwrap();
        let sized = program.map("by_queue").unwrap().try_clone_to_owned().unwrap();
        assert!(SocketMap::from_fd(sized).unwrap().capacity() >= 1);
        assert!(program.map("typo").is_none());
        let mut socket = bound(rig);
        program.socket_map().insert(5, &socket).unwrap();
        rig.inject(&[rig.inbound(b"by key five")]);
        assert_eq!(payload(&mut socket), b"by key five");
    });
}

#[test]
fn a_map_refuses_what_could_never_work() {
    Rig::with(Mode::Native, |rig| {
        let program = CustomProgramBuilder::from_bytes(STEER).attach("near0").unwrap();
        let map = program.socket_map();
        let invalid = ErrorKind::InvalidInput;
        let other_map = program.map("ports").unwrap().try_clone_to_owned().unwrap();
        for fd in [other_map, File::open("/dev/null").unwrap().into()] {
            assert_fails(SocketMap::from_fd(fd), invalid, &["not an XSKMAP"]);
        }
        let sender = Socket::sender(rig.binding().tx(&rig.umem().build().unwrap()).unwrap());
        assert_fails(map.register(&sender.unwrap()), invalid, &["only sends"]);
        let socket = bound(rig);
        assert_fails(map.insert(256, &socket), invalid, &["near0 queue 0", "256 entries"]);
        assert_fails(map.remove(256), invalid, &["max_entries"]);
        handle(map.as_fd()).freeze().unwrap();
        assert_fails(map.register(&socket), ErrorKind::PermissionDenied, &["read-only"]);
    });
}

#[test]
fn a_pinned_map_takes_sockets() {
    let in_own_mounts = |rig: &Rig| {
        const NONE: Option<&str> = None;
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
        let directory = env::temp_dir().join(format!("xskit-bpffs-{}", process::id()));
        fs::create_dir(&directory).unwrap();
        mount(Some("bpf"), &directory, Some("bpf"), MsFlags::empty(), NONE).unwrap();

        let program = rig.program(Filter::udp_port(PORT));
        let path = directory.join("sockets");
        assert_fails(
            SocketMap::from_pinned(&path),
            ErrorKind::InvalidInput,
            &["nothing is pinned"],
        );
        assert_fails(SocketMap::from_pinned("a\0b"), ErrorKind::InvalidInput, &["nothing"]);
        let plain_file = SocketMap::from_pinned("/dev/null");
        assert_fails(plain_file, ErrorKind::PermissionDenied, &["not a pinned object"]);
        handle(program.socket_map().as_fd()).pin(&path).unwrap();
        let mut socket = bound(rig);
        SocketMap::from_pinned(&path).unwrap().register(&socket).unwrap();
        rig.client().send(b"through the pin").unwrap();
        assert_eq!(payload(&mut socket), b"through the pin");
        umount(&directory).unwrap();
        fs::remove_dir(directory).unwrap();
    };
    in_own_process(|| Rig::with(Mode::Native, in_own_mounts));
}

#[test]
fn the_libbpf_example_echoes() {
    Rig::with(Mode::Native, |rig| {
        let Some(_example) = Example::start("own_program", rig) else { return };
        assert_echoes(rig, 20);
        rig.assert_ping_works();
    });
}

/// The recipe in docs/how-to/own-program.md.
fn a_program_that_aya_has_loaded_feeds_the_sockets(rig: &Rig) {
    use aya::maps::{HashMap, Map};
    use aya::programs::{Xdp, XdpMode};

    // Another test's child would keep the closed sockets in aya's map until its `exec`.
    in_own_process(|| {
        // aya wants an object's bytes aligned.
        let mut ebpf =
            aya::Ebpf::load(aya::include_bytes_aligned!("../../examples/own_program/steer.bpf.o"))
                .unwrap();
        let program: &mut Xdp = ebpf.program_mut("steer").unwrap().try_into().unwrap();
        program.load().unwrap();
        let mode = if rig.mode == Mode::Generic { XdpMode::Skb } else { XdpMode::Driver };
        program.attach(rig.near.name(), mode).unwrap();
        let Some(Map::XskMap(sockets)) = ebpf.map("sockets") else { panic!("it has no XSKMAP") };
        let map = SocketMap::from_fd(sockets.fd().as_fd().try_clone_to_owned().unwrap()).unwrap();
        let builder = Port::with_socket_map(rig.near.name(), map).umem(rig.umem());
        let mut port = builder.options(rig.options()).open().unwrap();
        assert_eq!(port.mode(), rig.mode);
        rig.restore_link();

        let mut ports = HashMap::<_, u16, u64>::try_from(ebpf.map_mut("ports").unwrap()).unwrap();
        ports.insert(PORT, 0, 0).unwrap();
        let client = rig.client();
        for number in 0..20 {
            client.send(&numbered(number)).unwrap();
            assert_eq!(payload(&mut port.sockets_mut()[0]), numbered(number));
        }
        assert_eq!(ports.get(&PORT, 0).unwrap(), 20);

        // The sockets leave aya's map as they close, and the program stays aya's.
        let local = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        drop(port);
        rig.restore_link();
        client.send(b"for the kernel").unwrap();
        assert_eq!(datagram(&local), b"for the kernel");
        assert_eq!(ports.get(&PORT, 0).unwrap(), 21);
        drop(ebpf);
        rig.await_no_program();
    });
}

/// Sends flows until every socket of `port` has had a packet.
fn assert_every_queue_receives(rig: &Rig, port: &mut Port, ports_map: BorrowedFd<'_>) {
    handle(ports_map).update(&PORT.to_ne_bytes(), &[0; 8], MapFlags::ANY).unwrap();
    let mut heard = [false; 3];
    assert_eq!(port.sockets().len(), heard.len());
    wait_until("every queue has had a packet", || {
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        client.send_to(b"any queue", (rig.near.ipv4(), PORT)).unwrap();
        for (socket, heard) in port.sockets_mut().iter_mut().zip(&mut heard) {
            if socket.try_recv(&mut socket.batch(8)).unwrap() > 0 {
                *heard = true;
            }
        }
        heard == [true; 3]
    });
}

#[test]
fn a_port_opens_every_queue_under_a_program_or_a_map() {
    Rig::with_veth(VethPair::builder().queues(3), Mode::Native, |rig| {
        let name = rig.near.name();
        let steer = CustomProgramBuilder::from_bytes(STEER);
        let attached = || rig.near.device().unwrap().program_id().is_some();
        let mut port = Port::with_program(name, steer.clone()).umem(rig.umem()).open().unwrap();
        assert_eq!(port.mode(), Mode::Native);
        assert!(port.program().is_none());
        let ports = port.custom_program().unwrap().map("ports").unwrap().try_clone_to_owned();
        assert_every_queue_receives(rig, &mut port, ports.unwrap().as_fd());
        let last = port.into_iter().last();
        assert!(attached());
        drop(last);
        rig.await_no_program();

        let generic = Port::with_program(name, steer.clone().native(Want::Never));
        assert_eq!(generic.umem(rig.umem()).open().unwrap().mode(), Mode::Generic);
        let hints = Port::with_program(name, steer.clone()).hints([Hint::Hash]).open();
        assert_fails(hints, ErrorKind::InvalidInput, &["bundled program", "rx_metadata"]);

        let program = steer.attach(name).unwrap();
        let map = SocketMap::from_fd(program.socket_map().as_fd().try_clone_to_owned().unwrap());
        let builder = Port::with_socket_map(name, map.unwrap()).umem(rig.umem());
        let mut port = builder.clone().native(Want::Required).open().unwrap();
        assert_eq!(port.mode(), Mode::Native);
        assert_every_queue_receives(rig, &mut port, program.map("ports").unwrap());
        drop(port);
        drop(program);
        rig.await_no_program();
        let unattached = builder.native(Want::Required).open();
        assert_fails(unattached, ErrorKind::InvalidInput, &["no program is attached"]);
    });
}
