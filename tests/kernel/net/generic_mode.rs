//! Generic mode switches GRO off for the host, so a socket takes it only when asked to.

use xskit::net::BlockingUdpSocket;
use xskit::testing::VethPair;
use xskit::{Fallback, FallbackKind, Filter, Mode, Want};

use super::helpers::{echo_once_blocking, wildcard};
use crate::remedies::apply;
use crate::rig::{PORT, Rig, datagram, try_command, wait_until};

/// Commands for the far end, after each of which the near end has no native mode. The driver reports
/// the first, and only an attempt to attach shows the second.
const MORE_QUEUES: &str = "ethtool -L far0 tx 2";
const LARGE_MTU: &str = "ip link set far0 mtu 9000";

/// The near end has GRO, as a NIC does.
fn without_native_mode(spoil: &str, test: impl FnOnce(&Rig)) {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Generic, |rig| {
        try_command(rig.far.namespace(), "ethtool -L far0 tx 1").unwrap();
        try_command(rig.near.namespace(), "ethtool -L near0 rx 1 tx 1").unwrap();
        try_command(rig.near.namespace(), "ethtool -K near0 gro on").unwrap();
        try_command(rig.far.namespace(), spoil).unwrap();
        test(rig);
    });
}

fn bind(fast_path: Option<Want>, port: u16) -> BlockingUdpSocket {
    let mut builder = BlockingUdpSocket::builder("near0").frames_per_queue(256);
    if let Some(want) = fast_path {
        builder = builder.fast_path(want);
    }
    builder.bind(wildcard(port)).unwrap()
}

fn reason(fallbacks: &[Fallback], kind: FallbackKind) -> Option<&str> {
    fallbacks.iter().find(|fallback| fallback.kind() == kind).map(Fallback::reason)
}

#[test]
fn the_host_keeps_its_gro_where_the_driver_reports_no_native_mode() {
    keeps_gro_until_native_mode_can_be_had(MORE_QUEUES);
}

#[test]
fn the_host_keeps_its_gro_where_the_driver_refuses_the_program() {
    keeps_gro_until_native_mode_can_be_had(LARGE_MTU);
}

fn keeps_gro_until_native_mode_can_be_had(spoil: &str) {
    without_native_mode(spoil, |rig| {
        let sockets = [bind(None, PORT), bind(Some(Want::Preferred), PORT + 1)];
        for socket in &sockets {
            assert_eq!(socket.mode(), Mode::Kernel);
            let fallbacks = socket.fallbacks();
            assert!(reason(&fallbacks, FallbackKind::FastPath).unwrap().contains("GRO off"));
        }
        assert_eq!(rig.near.device().unwrap().program_id(), None);
        let client = rig.client();
        client.send(b"ping").unwrap();
        echo_once_blocking(&sockets[0]);
        assert_eq!(datagram(&client), b"ping");

        apply(rig, reason(&sockets[0].fallbacks(), FallbackKind::FastPath).unwrap());
        wait_until("both have native mode", || {
            sockets.iter().all(|socket| socket.mode() == Mode::Native)
        });
    });
}

#[test]
fn a_required_fast_path_takes_generic_mode_and_names_its_cost() {
    without_native_mode(LARGE_MTU, |_| {
        let socket = bind(Some(Want::Required), PORT);
        assert_eq!(socket.mode(), Mode::Generic);
        assert!(reason(&socket.fallbacks(), FallbackKind::Gro).is_some());
        // The cost is paid now, so a further socket has no reason to decline.
        assert_eq!(bind(None, PORT + 1).mode(), Mode::Generic);
    });
}

#[test]
fn without_gro_generic_mode_costs_nothing_and_is_taken() {
    without_native_mode(LARGE_MTU, |rig| {
        try_command(rig.near.namespace(), "ethtool -K near0 gro off").unwrap();
        let socket = bind(None, PORT);
        assert_eq!(socket.mode(), Mode::Generic);
        assert_eq!(reason(&socket.fallbacks(), FallbackKind::Gro), None);
    });
}

#[test]
fn a_port_has_no_other_way_and_names_the_cost() {
    without_native_mode(LARGE_MTU, |rig| {
        let port = xskit::Port::builder("near0", Filter::none()).umem(rig.umem()).open().unwrap();
        assert_eq!(port.mode(), Mode::Generic);
        assert!(reason(&port.fallbacks(), FallbackKind::Gro).is_some());
    });
}
