//! Which of the sockets on one port gets a datagram. It is the one that the kernel would choose.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use socket2::{Domain, Socket, Type};
use xskit::net::BlockingUdpSocket;
use xskit::testing::VethPair;
use xskit::{FallbackKind, Mode};

use super::helpers::{blocking_socket, client_of, next_payload, wildcard};
use super::{builder_of, via_kernel};
use crate::rig::{PATIENCE, PORT, Rig, in_own_process, kernel_socket, wait_until};

const ANY_V4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const ANY_V6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
/// The near end has it beside its usual address.
const SECOND_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 9));
/// Ports at the far end.
const PEER: u16 = 5000;
const STRANGER: u16 = 5001;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Ordinary,
    Xskit,
}

enum Receiver {
    Ordinary(UdpSocket),
    Xskit(BlockingUdpSocket),
}

impl Receiver {
    fn new(rig: &Rig, kind: Kind, socket: Socket) -> Self {
        if kind == Kind::Xskit {
            return Self::Xskit(builder_of(rig).adopt(socket.into()).unwrap());
        }
        socket.set_nonblocking(true).unwrap();
        Self::Ordinary(socket.into())
    }

    fn takes_a_datagram(&self) -> bool {
        let received = match self {
            Self::Ordinary(socket) => socket.recv(&mut [0; 8]),
            Self::Xskit(socket) => socket.try_recv(&mut [0; 8]),
        };
        if let Err(error) = &received {
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
        }
        received.is_ok()
    }

    fn lacks_fast_path(&self) -> bool {
        let Self::Xskit(socket) = self else { return true };
        socket.fallbacks().iter().any(|fallback| fallback.kind() == FallbackKind::FastPath)
    }
}

/// How many datagrams xskit's sockets among `receivers` have had through the kernel.
fn received_via_kernel(receivers: &[Receiver]) -> u64 {
    let mut count = 0;
    for receiver in receivers {
        if let Receiver::Xskit(socket) = receiver {
            count += via_kernel(socket).0;
        }
    }
    count
}

/// Waits for the one datagram that is under way, and gives the index of its receiver.
fn receiver_of_next(receivers: &[Receiver]) -> usize {
    let mut found = None;
    wait_until("a socket has the datagram", || {
        found = receivers.iter().position(Receiver::takes_a_datagram);
        found.is_some()
    });
    found.unwrap()
}

fn with_two_addresses(test: impl FnOnce(&Rig)) {
    Rig::with_veth(VethPair::builder().ipv6(true).queues(2), Mode::Native, |rig| {
        rig.near.add_address(SECOND_ADDRESS).unwrap();
        rig.far.set_neighbour(SECOND_ADDRESS, rig.near.mac()).unwrap();
        test(rig);
    });
}

/// How one of the sockets on a port is bound.
#[derive(Clone, Copy, Debug)]
struct Binding {
    address: IpAddr,
    peer: Option<SocketAddr>,
    device: Option<&'static str>,
}

impl Binding {
    fn to(address: impl Into<IpAddr>) -> Self {
        Self { address: address.into(), peer: None, device: None }
    }

    fn connected(self, peer: impl Into<IpAddr>) -> Self {
        Self { peer: Some((peer.into(), PEER).into()), ..self }
    }

    fn on_device(self, device: &'static str) -> Self {
        Self { device: Some(device), ..self }
    }

    fn open(&self, port: u16) -> Socket {
        let address = SocketAddr::new(self.address, port);
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        if let Some(device) = self.device {
            socket.bind_device(Some(device.as_bytes())).unwrap();
        }
        socket.bind(&address.into()).unwrap();
        if let Some(peer) = self.peer {
            socket.connect(&peer.into()).unwrap();
        }
        socket
    }
}

/// A datagram's source port and destination, and the index of the binding that must get it.
type Probe = (u16, IpAddr, usize);

fn assert_probes_arrive(
    rig: &Rig,
    receivers: &[Receiver],
    port: u16,
    probes: &[Probe],
    case: &str,
) {
    for &(source_port, destination, expected) in probes {
        let source: IpAddr =
            if destination.is_ipv4() { rig.far.ipv4().into() } else { rig.far.ipv6().into() };
        let client = kernel_socket(&rig.far, (source, source_port).into());
        client.send_to(b"probe", (destination, port)).unwrap();
        let receiver = receiver_of_next(receivers);
        assert_eq!(receiver, expected, "from port {source_port} to {destination}, {case}");
    }
}

/// Tries two bindings as ordinary sockets, as xskit's, and one of each, made in either order. The
/// ordinary pair shows that `probes` expect what the kernel does.
fn assert_choice(rig: &Rig, bindings: [Binding; 2], probes: &[Probe]) {
    use Kind::{Ordinary, Xskit};
    // These two may count as having the same address, and then a mixed pair uses the kernel.
    let differ_in_device = bindings[0].device != bindings[1].device;
    let differ_in_family = bindings[0].address.is_ipv4() != bindings[1].address.is_ipv4();
    let mut port = PORT;
    for kinds in [[Ordinary; 2], [Xskit; 2], [Xskit, Ordinary], [Ordinary, Xskit]] {
        for order in [[0, 1], [1, 0]] {
            port += 1;
            let open = |index: usize| Receiver::new(rig, kinds[index], bindings[index].open(port));
            let mut receivers = order.map(open);
            if order[0] == 1 {
                receivers.reverse();
            }
            let case = format!("with {kinds:?} made in the order {order:?}");
            assert_probes_arrive(rig, &receivers, port, probes, &case);

            if kinds[0] != kinds[1] && (differ_in_device || differ_in_family) {
                continue;
            }
            wait_until(&format!("the fast path serves, {case}"), || {
                let before = received_via_kernel(&receivers);
                assert_probes_arrive(rig, &receivers, port, probes, &case);
                received_via_kernel(&receivers) == before
            });
        }
    }
}

#[test]
fn a_connected_socket_comes_before_a_bound_one() {
    with_two_addresses(|rig| {
        let own = rig.near.ipv4().into();
        let bindings = [Binding::to(own), Binding::to(own).connected(rig.far.ipv4())];
        assert_choice(rig, bindings, &[(PEER, own, 1), (STRANGER, own, 0)]);
    });
}

#[test]
fn a_connected_socket_comes_before_the_wildcard_over_ipv6() {
    with_two_addresses(|rig| {
        let own = rig.near.ipv6().into();
        let bindings = [Binding::to(ANY_V6), Binding::to(own).connected(rig.far.ipv6())];
        assert_choice(rig, bindings, &[(PEER, own, 1), (STRANGER, own, 0)]);
    });
}

#[test]
fn a_particular_address_comes_before_the_wildcard() {
    with_two_addresses(|rig| {
        let bindings = [Binding::to(ANY_V4), Binding::to(SECOND_ADDRESS)];
        let probes = [(PEER, SECOND_ADDRESS, 1), (PEER, rig.near.ipv4().into(), 0)];
        assert_choice(rig, bindings, &probes);
    });
}

#[test]
fn an_ipv4_socket_comes_before_a_dual_stack_one() {
    with_two_addresses(|rig| {
        let bindings = [Binding::to(ANY_V6), Binding::to(ANY_V4)];
        let probes = [(PEER, rig.near.ipv4().into(), 1), (PEER, rig.near.ipv6().into(), 0)];
        assert_choice(rig, bindings, &probes);
    });
}

#[test]
fn a_mapped_address_comes_before_the_ipv4_wildcard() {
    with_two_addresses(|rig| {
        let bindings = [Binding::to(ANY_V4), Binding::to(rig.near.ipv4().to_ipv6_mapped())];
        let probes = [(PEER, rig.near.ipv4().into(), 1), (PEER, SECOND_ADDRESS, 0)];
        assert_choice(rig, bindings, &probes);
    });
}

#[test]
fn a_socket_that_is_bound_to_the_device_comes_first() {
    with_two_addresses(|rig| {
        let bindings = [Binding::to(ANY_V4), Binding::to(ANY_V4).on_device("near0")];
        assert_choice(rig, bindings, &[(PEER, rig.near.ipv4().into(), 1)]);
    });
}

#[test]
fn a_socket_that_is_bound_to_another_device_gets_nothing() {
    with_two_addresses(|rig| {
        let own = rig.near.ipv4().into();
        let bindings = [Binding::to(ANY_V4), Binding::to(own).on_device("lo")];
        assert_choice(rig, bindings, &[(PEER, own, 0)]);
    });
}

fn group_member(rig: &Rig, kind: Kind, port: u16) -> Receiver {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
    socket.set_reuse_port(true).unwrap();
    socket.bind(&wildcard(port).into()).unwrap();
    Receiver::new(rig, kind, socket)
}

/// The index of the member that gets each of 200 flows.
fn members_by_flow(rig: &Rig, group: &[Receiver], port: u16) -> Vec<usize> {
    let mut members = Vec::new();
    for source_port in 20_000..20_200 {
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), source_port).into());
        client.send_to(b"flow", (rig.near.ipv4(), port)).unwrap();
        members.push(receiver_of_next(group));
    }
    members
}

#[track_caller]
fn assert_spreads(rig: &Rig, group: &[Receiver], port: u16) {
    let members = members_by_flow(rig, group, port);
    for member in 0..group.len() {
        let flows = members.iter().filter(|&&chosen| chosen == member).count();
        // A fair hash gives one of four members fewer than this less than once in a million runs.
        assert!(flows >= 20, "member {member} got {flows} flows");
    }
    assert_eq!(members_by_flow(rig, group, port), members, "a flow moved");
}

#[test]
fn a_group_spreads_flows_and_keeps_each_on_one_member() {
    // Another test's child could keep the closed member in the kernel's group.
    in_own_process(|| {
        with_two_addresses(|rig| {
            for (kind, port) in [(Kind::Ordinary, PORT), (Kind::Xskit, PORT + 1)] {
                let mut group: Vec<_> = (0..4).map(|_| group_member(rig, kind, port)).collect();
                assert_spreads(rig, &group, port);
                group.remove(0);
                assert_spreads(rig, &group, port);
                assert_eq!(received_via_kernel(&group), 0);
            }
        });
    });
}

#[test]
fn an_ordinary_member_that_came_first_keeps_its_share() {
    with_two_addresses(|rig| {
        let group = [Kind::Ordinary, Kind::Xskit].map(|kind| group_member(rig, kind, PORT));
        assert!(group[1].lacks_fast_path());
        assert_spreads(rig, &group, PORT);
    });
}

#[test]
fn an_ordinary_member_that_comes_later_gets_its_share_until_it_closes() {
    in_own_process(|| {
        with_two_addresses(|rig| {
            let mut group = vec![group_member(rig, Kind::Xskit, PORT)];
            assert!(!group[0].lacks_fast_path());
            group.push(group_member(rig, Kind::Ordinary, PORT));
            wait_until("the ordinary member is noticed", || group[0].lacks_fast_path());
            assert_spreads(rig, &group, PORT);

            group.pop();
            wait_until("the fast path is back", || !group[0].lacks_fast_path());
            let before = received_via_kernel(&group);
            assert_eq!(members_by_flow(rig, &group, PORT), [0; 200]);
            assert_eq!(received_via_kernel(&group), before);
        });
    });
}

#[test]
fn a_stranger_to_a_connected_socket_is_refused() {
    Rig::with(Mode::Native, |rig| {
        let peer = rig.client();
        let ordinary = kernel_socket(&rig.near, wildcard(PORT + 1));
        ordinary.connect(peer.local_addr().unwrap()).unwrap();
        let socket = blocking_socket(rig, PORT);
        socket.connect(peer.local_addr().unwrap()).unwrap();
        for port in [PORT + 1, PORT] {
            let stranger = client_of(rig, port);
            stranger.send(b"stranger").unwrap();
            let refusal = stranger.recv(&mut [0; 8]).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused, "port {port}");
        }
        peer.send(b"peer").unwrap();
        assert_eq!(next_payload(&socket), b"peer");
        assert_eq!(via_kernel(&socket), (0, 0));
    });
}

#[test]
fn a_new_socket_gets_nothing_that_came_for_the_last_one_on_its_port() {
    // Another test's child could keep the port of a closed socket.
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            let _keeps_the_interface_open = blocking_socket(rig, PORT + 1);
            let builder = builder_of(rig);
            let client = rig.client();
            let mut socket = blocking_socket(rig, PORT);
            for _ in 0..50 {
                for _ in 0..10 {
                    client.send(b"for the old one").unwrap();
                }
                rig.assert_ping_works();
                drop(socket);
                socket = builder.bind(wildcard(PORT)).unwrap();
                socket.set_read_timeout(Some(PATIENCE)).unwrap();
                client.send(b"for the new one").unwrap();
                assert_eq!(next_payload(&socket), b"for the new one");
            }
        });
    });
}
