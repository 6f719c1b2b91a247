//! A datagram from a VLAN that the host lacks is not the socket's, even if its tag was stripped.

use xskit::net::BlockingUdpSocket;
use xskit::testing::Link;
use xskit::{Mode, Want};

use super::policy::obstacle;
use super::via_kernel;
use crate::commands::tags::sender;
use crate::remedies::apply;
use crate::rig::{PATIENCE, PORT, Rig, bind_when_free, in_own_process, ip, try_command};

fn bind(interface: &Link, native: Want) -> BlockingUdpSocket {
    let builder = BlockingUdpSocket::builder(interface.name()).native(native).frames_per_queue(512);
    let socket = bind_when_free(|| builder.bind(([0; 4], PORT).into()));
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// Sends a datagram in VLAN 5 and then an untagged one. Only the second may come.
#[track_caller]
fn assert_ignores_vlan(rig: &Rig, send: &impl Fn(&[Vec<u8>]), socket: &BlockingUdpSocket) {
    let mut tagged = rig.inbound(b"tagged");
    tagged.splice(12..12, [0x81, 0, 0, 5]);
    send(&[tagged, rig.inbound(b"plain")]);
    let mut buffer = [0; 16];
    let len = socket.recv(&mut buffer).unwrap();
    assert_eq!(&buffer[..len], b"plain");
}

#[test]
fn the_program_that_asks_the_driver_for_tags_has_room_to_grow() {
    Rig::with(Mode::Native, |rig| {
        if crate::own_hints::can_ask_driver() {
            let _socket = bind(&rig.near, Want::Required);
            rig.assert_program_has_not_moved();
        }
    });
}

#[test]
fn where_the_tag_is_hidden_the_kernel_receives_until_the_remedy_is_applied() {
    Rig::with(Mode::Generic, |rig| {
        let send = &sender(rig);
        // A native program can ask the driver for the tag, on kernels that have that call.
        assert_ignores_vlan(rig, send, &bind(&rig.near, Want::Required));
        rig.await_no_program();

        let socket = bind(&rig.near, Want::Never);
        assert_ignores_vlan(rig, send, &socket);
        assert_eq!(via_kernel(&socket).0, 1);
        apply(rig, &obstacle(&socket).unwrap());
        drop(socket);
        let socket = bind(&rig.near, Want::Never);
        assert_ignores_vlan(rig, send, &socket);
        assert_eq!(via_kernel(&socket).0, 0);
        assert_eq!(obstacle(&socket), None);
    });
}

#[test]
fn a_bind_that_cannot_see_the_other_end_leaves_the_fast_path_alone() {
    in_own_process(|| {
        Rig::with(Mode::Generic, |rig| {
            let command = "ethtool -K far0 tx-vlan-hw-insert off tx-vlan-stag-hw-insert off";
            try_command(rig.far.namespace(), command).unwrap();
            let first = bind(&rig.near, Want::Never);
            assert_eq!(obstacle(&first), None);
            // It fails for the test harness's own thread.
            let _ = xskit::privilege::drop_capabilities();
            // The program does not know this address, so the bind looks at the host again.
            let builder = BlockingUdpSocket::builder(rig.near.name()).native(Want::Never);
            let _second = builder.bind(([127, 0, 0, 1], PORT + 1).into()).unwrap();
            assert_eq!(obstacle(&first), None);
        });
    });
}

#[test]
fn on_a_bridge_the_kernel_receives() {
    Rig::with(Mode::Generic, |rig| {
        let send = &sender(rig);
        ip(&rig.near, "address flush dev near0");
        ip(&rig.near, "link add br0 up type bridge");
        ip(&rig.near, "link set near0 master br0");
        ip(&rig.near, "address add 198.18.0.1/24 dev br0");
        let socket = bind(&rig.near, Want::Preferred);
        assert_ignores_vlan(rig, send, &socket);
        assert!(obstacle(&socket).unwrap().contains("VLAN tags"));
    });
}
