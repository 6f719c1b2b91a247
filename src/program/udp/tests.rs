//! The program on a veth pair in namespaces of its own, loaded without `CAP_PERFMON`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use socket2::{Domain, SockRef, Type};

use super::*;
use crate::diagnostics::RunningFilter;
use crate::diagnostics::counters::{CounterSource, Counts};
use crate::filter::Action;
use crate::packet::udp::{self, Endpoint};
use crate::port::{self, Port, PortConfig, ProgramSource, UdpRings};
use crate::program::{MapContents, Sharing};
use crate::sys::bpf;
use crate::sys::bpf_program::Loaded;
use crate::testing::{Link, VethPair, on_veth, skip};
use crate::want::Want;

const MAC: [u8; 6] = [2, 3, 4, 5, 6, 7];
const PATIENCE: Duration = Duration::from_secs(60);
const PASS: PortRule = PortRule {
    ipv4: None,
    ipv6: None,
    has_bound: false,
    has_connected: false,
    has_shared: false,
    ban_lists: [NO_BANS; 2],
};
const NO_BANS: BanListNumber = BanListNumber::NONE;
const LOCAL: Option<AddressClass> = Some(AddressClass::Local);
const CLEARED: Option<AddressClass> = Some(AddressClass::Cleared);
const TAKE_ALL: PortRule = PortRule { ipv4: LOCAL, ipv6: LOCAL, ..PASS };
const BOUND: PortRule = PortRule { has_bound: true, ..PASS };
const CONNECTED: PortRule = PortRule { has_connected: true, ..PASS };
const EXCLUSIVE: PortRule = PortRule { has_bound: true, has_connected: true, ..PASS };
const ASK: PortRule = PortRule { has_shared: true, ..PASS };

/// Runs `work` while this thread has only the capabilities in `kept` switched on.
fn with_only<T>(kept: CapabilitySet, work: impl FnOnce() -> T) -> T {
    let held = capabilities(None).unwrap();
    set_capabilities(None, CapabilitySets { effective: held.effective & kept, ..held }).unwrap();
    let result = work();
    set_capabilities(None, held).unwrap();
    result
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn datagram(from: &str, to: &str) -> Vec<u8> {
    datagram_of(from.parse().unwrap(), to.parse().unwrap(), 20)
}

fn datagram_of(from: SocketAddr, to: SocketAddr, payload_len: usize) -> Vec<u8> {
    let from = Endpoint { mac: [2; 6], address: from };
    let to = Endpoint { mac: MAC, address: to };
    udp::build(from, to, &vec![0; payload_len]).unwrap()
}

fn host() -> UdpHost {
    UdpHost {
        mac: MAC,
        longest: 1500,
        local: ["192.0.2.1", "192.0.2.2", "2001:db8::1", "2001:db8::2"].map(ip).into(),
        cleared: ["192.0.2.2", "192.0.2.3", "2001:db8::2"].map(ip).into(),
        suspect: vec!["127.0.0.0/8".parse().unwrap(), ip("192.0.2.1").into()],
    }
}

/// A generic program, since a test run refuses one that is bound to a device. It has no sockets.
fn attach(devices: &[Device], is_on_bond_members: bool) -> UdpProgram {
    let settings = UdpProgramSettings {
        native: Want::Never,
        sharing: Sharing::default(),
        sees_fragments: false,
        is_on_bond_members,
    };
    let needed = CapabilitySet::BPF | CapabilitySet::NET_ADMIN;
    let program = with_only(needed, || UdpProgram::attach(devices, &settings)).unwrap();
    program.set_host(Some(&host())).unwrap();
    program
}

fn attach_near(veth: &VethPair) -> UdpProgram {
    attach(&[veth.near().device().unwrap()], false)
}

fn loaded(member: &MemberProgram) -> Loaded {
    Loaded::new(member.entry.lock().program().try_clone_to_owned().unwrap()).unwrap()
}

fn taken(program: &Loaded) -> u64 {
    MapContents::read(program).unwrap().unwrap().hits[0]
}

/// Whether the program on the last of its interfaces takes `packet`.
fn takes(program: &UdpProgram, packet: &[u8]) -> bool {
    let program = loaded(program.members.last().unwrap());
    let before = taken(&program);
    bpf::test_run(program.as_fd(), packet).unwrap();
    taken(&program) > before
}

fn takes_for(program: &UdpProgram, to: &str) -> bool {
    let from = if to.starts_with('[') { "[2001:db8::9]:9" } else { "192.0.2.9:9" };
    takes(program, &datagram(from, to))
}

#[test]
fn it_can_be_shared() {
    fn check<T: Send + Sync + RefUnwindSafe>() {}
    check::<UdpProgram>();
}

#[test]
fn a_rule_chooses_versions_and_addresses() {
    on_veth(|veth| {
        let program = attach_near(veth);
        let addresses = ["192.0.2.1", "192.0.2.2", "192.0.2.3", "[2001:db8::1]", "[2001:db8::2]"];
        let take = |ipv4, ipv6| PortRule { ipv4, ipv6, ..PASS };
        for port in [1, 53, 65535] {
            for (rule, expected) in [
                (TAKE_ALL, [true, true, false, true, true]),
                (take(LOCAL, None), [true, true, false, false, false]),
                (take(None, LOCAL), [false, false, false, true, true]),
                (take(CLEARED, CLEARED), [false, true, false, false, true]),
                (take(LOCAL, CLEARED), [true, true, false, false, true]),
                (EXCLUSIVE, [false; 5]),
                (ASK, [false; 5]),
                (PortRule::default(), [false; 5]),
            ] {
                program.set_port(port, rule);
                let found = addresses.map(|to| takes_for(&program, &format!("{to}:{port}")));
                assert_eq!(found, expected, "{rule:?}");
                assert!(!takes_for(&program, "192.0.2.2:54"));
            }
        }
    });
}

#[test]
fn all_but_plain_datagrams_pass() {
    on_veth(|veth| {
        let program = attach_near(veth);
        program.set_port(53, TAKE_ALL);
        let ipv4 = datagram("192.0.2.9:9", "192.0.2.1:53");
        let ipv6 = datagram("[2001:db8::9]:9", "[2001:db8::1]:53");
        for (what, packet, at, byte) in [
            ("the start of the MAC", &ipv4, 0, 4),
            ("the end of the MAC", &ipv6, 5, 0),
            ("the EtherType", &ipv4, 12, 0x81),
            ("options", &ipv4, 14, 0x46),
            ("a first fragment", &ipv4, 20, 0x20),
            ("a later fragment", &ipv4, 21, 1),
            ("TCP", &ipv4, 23, 6),
            ("a suspect network", &ipv4, 26, 127),
            ("a suspect address", &ipv4, 29, 1),
            ("an extension header", &ipv6, 20, 60),
        ] {
            assert!(takes(&program, packet));
            let mut changed = packet.clone();
            changed[at] = byte;
            assert!(!takes(&program, &changed), "{what}");
        }
        assert!(!takes(&program, &ipv4[..41]));
        assert!(!takes(&program, &ipv6[..61]));

        for (from, to, most) in [("192.0.2.9", "192.0.2.1", 1472), ("::9", "2001:db8::1", 1452)] {
            let with_payload = |len| datagram_of((ip(from), 9).into(), (ip(to), 53).into(), len);
            assert!(takes(&program, &with_payload(most)));
            assert!(!takes(&program, &with_payload(most + 1)));
        }
    });
}

fn bound(local: &str) -> SocketKey {
    SocketKey::Bound(local.parse().unwrap())
}

fn connected(local: &str, peer: &str) -> SocketKey {
    SocketKey::Connected { local: local.parse().unwrap(), peer: peer.parse().unwrap() }
}

#[test]
fn an_exclusive_socket_is_found_by_the_packets_addresses_even_on_a_bond() {
    for is_on_bond_members in [false, true] {
        on_veth(|veth| {
            let members = [Device::query("lo").unwrap(), veth.near().device().unwrap()];
            let program = attach(&members, is_on_bond_members);
            check_exclusive(&program, |host, port| format!("192.0.2.{host}:{port}"));
            check_exclusive(&program, |host, port| format!("[2001:db8::{host}]:{port}"));
        });
    }
}

/// `address` makes one from its last part and a port. Of those parts, 1 and 2 are local.
fn check_exclusive(program: &UdpProgram, address: fn(u8, u16) -> String) {
    let local = address(1, 53);
    let peer = address(9, 9);
    let packets = [
        datagram(&peer, &local),
        datagram(&address(9, 10), &local),
        datagram(&address(10, 9), &local),
        datagram(&peer, &address(2, 53)),
        datagram(&peer, &address(1, 54)),
    ];
    let probe = |rule| {
        program.set_port(53, rule);
        program.set_port(54, rule);
        packets.each_ref().map(|packet| takes(program, packet))
    };
    for (key, rule, other_rule, expected) in [
        (bound(&local), BOUND, CONNECTED, [true, true, true, false, false]),
        (connected(&local, &peer), CONNECTED, BOUND, [true, false, false, false, false]),
    ] {
        program.add_socket(&key, AddressClass::Local, NO_BANS).unwrap();
        assert_eq!(probe(rule), expected, "{key:?}");
        assert_eq!(probe(EXCLUSIVE), expected, "{key:?}");
        assert_eq!(probe(other_rule), [false; 5], "{key:?}");
        program.remove_socket(&key).unwrap();
        assert_eq!(probe(EXCLUSIVE), [false; 5], "{key:?}");
    }

    // A socket outlasts its address.
    let lost = address(3, 53);
    program.add_socket(&bound(&lost), AddressClass::Local, NO_BANS).unwrap();
    program.add_socket(&connected(&lost, &peer), AddressClass::Local, NO_BANS).unwrap();
    assert!(!takes(program, &datagram(&peer, &lost)));
}

#[test]
fn mapped_addresses_in_a_packet_match_no_ipv4_socket() {
    on_veth(|veth| {
        let program = attach_near(veth);
        let local = ["192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1"].map(ip).into();
        program.set_host(Some(&UdpHost { local, ..host() })).unwrap();
        program.set_port(53, PortRule { ipv4: LOCAL, ..EXCLUSIVE });
        for key in [
            bound("192.0.2.1:53"),
            connected("192.0.2.1:53", "192.0.2.9:9"),
            connected("[2001:db8::1]:53", "192.0.2.9:9"),
        ] {
            program.add_socket(&key, AddressClass::Local, NO_BANS).unwrap();
        }
        let mut packet = datagram("[2001:db8::9]:9", "[2001:db8::1]:53");
        for (at, address) in [(22, [192, 0, 2, 9]), (38, [192, 0, 2, 1])] {
            let mapped = Ipv4Addr::from(address).to_ipv6_mapped();
            packet[at..at + 16].copy_from_slice(&mapped.octets());
            assert!(!takes(&program, &packet), "{mapped}");
        }
        program.set_port(53, TAKE_ALL);
        assert!(takes(&program, &packet));
    });
}

#[test]
fn one_port_has_every_kind_of_socket() {
    on_veth(|veth| {
        let program = attach_near(veth);
        let local = ["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4", "2001:db8::1"].map(ip);
        program.set_host(Some(&UdpHost { local: local.into(), ..host() })).unwrap();
        program.set_port(53, PortRule { ipv6: LOCAL, has_shared: true, ..EXCLUSIVE });
        let probe = || local.map(|to| takes_for(&program, &SocketAddr::new(to, 53).to_string()));
        for key in [bound("192.0.2.1:53"), connected("192.0.2.2:53", "192.0.2.9:9")] {
            program.add_socket(&key, AddressClass::Local, NO_BANS).unwrap();
        }
        assert_eq!(probe(), [true, true, false, false, true]);
        let shared = bind("0.0.0.0:53".parse().unwrap());
        program.add_socket(&key_of(&shared), AddressClass::Cleared, NO_BANS).unwrap();
        assert_eq!(probe(), [true, true, true, false, true]);
    });
}

/// A socket that may share its port.
fn bind(address: SocketAddr) -> UdpSocket {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&address.into()).unwrap();
    socket.into()
}

fn key_of(socket: &UdpSocket) -> SocketKey {
    let local = socket.local_addr().unwrap();
    let peer = socket.peer_addr().ok();
    SocketKey::Shared { local, peer, device: 0 }
}

/// Gives the program the addresses of `link`, none of them cleared, and has it ask about port 53.
fn ask_on(program: &UdpProgram, link: &Link) {
    let local = vec![link.ipv4().into(), link.ipv6().into()];
    program.set_host(Some(&UdpHost { local, ..host() })).unwrap();
    program.set_port(53, ASK);
}

#[test]
fn asking_follows_the_kernels_choice_of_socket() {
    on_veth(|veth| {
        let program = attach_near(veth);
        ask_on(&program, veth.near());
        let ipv4: [IpAddr; 2] = [veth.near().ipv4().into(), veth.far().ipv4().into()];
        let ipv6: [IpAddr; 2] = [veth.near().ipv6().into(), veth.far().ipv6().into()];
        let mapped: [IpAddr; 2] =
            [veth.near(), veth.far()].map(|link| link.ipv4().to_ipv6_mapped().into());
        for (any, [near, far]) in [("0.0.0.0", ipv4), ("::", ipv6), ("::", mapped)] {
            let takes_from = |port| {
                let from = (far.to_canonical(), port).into();
                takes(&program, &datagram_of(from, (near.to_canonical(), 53).into(), 20))
            };
            let wildcard = bind((ip(any), 53).into());
            assert!(!takes_from(9), "{near}");
            program.add_socket(&key_of(&wildcard), AddressClass::Cleared, NO_BANS).unwrap();
            assert!(!takes_from(9), "{near}");
            program.add_socket(&key_of(&wildcard), AddressClass::Local, NO_BANS).unwrap();
            assert!(takes_from(9), "{near}");

            let connected = bind((ip(any), 53).into());
            connected.connect((far, 9)).unwrap();
            assert_eq!([takes_from(9), takes_from(10)], [false, true], "{near}");
            program.add_socket(&key_of(&connected), AddressClass::Local, NO_BANS).unwrap();
            assert_eq!([takes_from(9), takes_from(10)], [true, true], "{near}");

            let particular = bind((near, 53).into());
            assert_eq!([takes_from(9), takes_from(10)], [true, false], "{near}");
            program.add_socket(&key_of(&particular), AddressClass::Local, NO_BANS).unwrap();
            assert!(takes_from(10), "{near}");

            for socket in [&wildcard, &connected, &particular, &particular] {
                program.remove_socket(&key_of(socket)).unwrap();
            }
            assert_eq!([takes_from(9), takes_from(10)], [false, false], "{near}");
        }
    });
}

#[test]
fn a_key_has_the_family_and_the_device_and_no_former_peer() {
    on_veth(|veth| {
        let program = attach_near(veth);
        program.set_port(53, ASK);
        let dual_stack = bind("[::]:53".parse().unwrap());
        dual_stack.connect((veth.far().ipv6(), 9)).unwrap();
        rustix::net::connect_unspec(&dual_stack).unwrap();
        program.add_socket(&key_of(&dual_stack), AddressClass::Local, NO_BANS).unwrap();
        assert!(takes_for(&program, "192.0.2.1:53"));
        let former_peer = (veth.far().ipv6(), 10).into();
        assert!(takes(&program, &datagram_of(former_peer, (ip("2001:db8::1"), 53).into(), 20)));

        let ipv4 = bind("0.0.0.0:53".parse().unwrap());
        assert!(!takes_for(&program, "192.0.2.1:53"));
        program.add_socket(&key_of(&ipv4), AddressClass::Local, NO_BANS).unwrap();
        // A test run's packet comes in on `lo`.
        SockRef::from(&ipv4).bind_device(Some(b"lo")).unwrap();
        assert!(!takes_for(&program, "192.0.2.1:53"));
        let on_lo = SocketKey::Shared { local: ipv4.local_addr().unwrap(), peer: None, device: 1 };
        program.add_socket(&on_lo, AddressClass::Local, NO_BANS).unwrap();
        assert!(takes_for(&program, "192.0.2.1:53"));
    });
}

#[test]
fn a_bonds_members_share_the_maps_and_trust_the_kernel_only_about_a_connected_socket() {
    on_veth(|veth| {
        let members = [Device::query("lo").unwrap(), veth.near().device().unwrap()];
        let program = attach(&members, true);
        assert_eq!(program.links().descriptors().len(), 2);
        ask_on(&program, veth.near());
        let near = (veth.near().ipv4(), 53).into();
        let far = (veth.far().ipv4(), 9).into();
        let packet = datagram_of(far, near, 20);

        let socket = bind(near);
        program.add_socket(&key_of(&socket), AddressClass::Local, NO_BANS).unwrap();
        assert!(!takes(&program, &packet));
        socket.connect(far).unwrap();
        program.add_socket(&key_of(&socket), AddressClass::Local, NO_BANS).unwrap();
        assert!(takes(&program, &packet));
        drop(socket);
        program.set_port(53, TAKE_ALL);
        assert!(takes(&program, &packet));
    });
}

#[test]
fn the_host_changes_without_capabilities() {
    on_veth(|veth| {
        let program = attach_near(veth);
        if !with_only(CapabilitySet::empty(), || program.can_use_maps()) {
            return skip("this kernel wants capabilities for using a map");
        }
        let set = |host| with_only(CapabilitySet::empty(), || program.set_host(host)).unwrap();
        let probe =
            || ["192.0.2.1:53", "192.0.2.2:53", "192.0.2.3:53"].map(|to| takes_for(&program, to));
        program.set_port(53, PortRule { ipv4: CLEARED, ..PASS });
        let first = host();
        let moved = UdpHost {
            local: ["192.0.2.1", "192.0.2.2", "192.0.2.3"].map(ip).into(),
            cleared: ["192.0.2.1", "192.0.2.3"].map(ip).into(),
            ..host()
        };
        let wary = UdpHost { suspect: vec![ip("192.0.2.9").into()], ..host() };
        let renamed = UdpHost { mac: [2; 6], ..host() };
        for (other, expected) in [
            (Some(&moved), [true, false, true]),
            (Some(&wary), [false; 3]),
            (Some(&renamed), [false; 3]),
            (None, [false; 3]),
        ] {
            set(other);
            assert_eq!(probe(), expected, "{other:?}");
            set(Some(&first));
            assert_eq!(probe(), [false, true, false], "after {other:?}");
        }
    });
}

#[test]
fn too_many_addresses_pass_everything_until_they_are_fewer() {
    on_veth(|veth| {
        let program = attach_near(veth);
        program.set_port(53, TAKE_ALL);
        let mut crowded = host();
        for number in 0..program.maps.local_ipv4.max_entries() - 1 {
            crowded.local.push(IpAddr::from((10 << 24 | number).to_be_bytes()));
        }
        let error = program.set_host(Some(&crowded)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ResourceLimit, "{error}");
        assert!(!takes_for(&program, "192.0.2.1:53"));
        crowded.local.pop();
        program.set_host(Some(&crowded)).unwrap();
        assert!(takes_for(&program, "192.0.2.1:53"));
        assert!(takes_for(&program, "10.0.100.1:53"));
    });
}

#[test]
fn a_change_never_takes_what_neither_host_does() {
    on_veth(|veth| {
        let program = attach_near(veth);
        program.set_port(53, TAKE_ALL);
        // One has the packet's destination, and the other trusts its source.
        let packet = datagram("192.0.2.9:9", "192.0.2.1:53");
        let wary = UdpHost { suspect: vec![ip("192.0.2.9").into()], ..host() };
        let elsewhere = UdpHost { local: vec![ip("192.0.2.2")], ..host() };
        program.set_host(Some(&wary)).unwrap();

        let running = loaded(&program.members[0]);
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    bpf::test_run(running.as_fd(), &packet).unwrap();
                }
            });
            let mut hosts = [&elsewhere, &wary].into_iter().cycle().take(10_000);
            let result = hosts.try_for_each(|host| program.set_host(Some(host)));
            is_done.store(true, Ordering::Relaxed);
            result.unwrap();
        });
        assert_eq!(taken(&running), 0);
    });
}

fn udp_config(native: Want) -> PortConfig {
    let mut config = PortConfig::new(ProgramSource::Udp);
    config.native = native;
    config.udp =
        Some(UdpRings { has_long_packets: false, frame_limit: None, is_replaceable: false });
    config
}

fn open(veth: &VethPair, config: &PortConfig) -> Result<Port> {
    let needed = CapabilitySet::BPF
        | CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_RAW
        | CapabilitySet::IPC_LOCK;
    with_only(needed, || port::open_port(veth.near().name(), config))
}

/// Checks that a datagram goes to a kernel socket until the program has that socket, and then to `port`.
fn check_delivery(veth: &VethPair, port: &mut Port) {
    let program = Arc::clone(port.udp_program().unwrap());
    let near = veth.near();
    let local = vec![near.ipv4().into()];
    program.set_host(Some(&UdpHost { mac: near.mac(), local, ..host() })).unwrap();
    program.set_port(53, ASK);
    let server = bind((near.ipv4(), 53).into());
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    let client = veth.far().namespace().run(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();

    client.send_to(b"passed", (near.ipv4(), 53)).unwrap();
    assert_eq!(server.recv(&mut [0; 16]).unwrap(), 6);
    program.add_socket(&key_of(&server), AddressClass::Local, NO_BANS).unwrap();
    client.send_to(b"taken", (near.ipv4(), 53)).unwrap();
    let packet = port.sockets_mut()[0].recv_one_timeout(PATIENCE).unwrap().unwrap();
    assert!(packet.ends_with(b"taken"));

    let running = RunningFilter::all_on(&near.device().unwrap()).unwrap();
    assert_eq!(running.len(), 1);
    assert_eq!(running[0].actions, [Action::Socket, Action::Pass]);
    assert_eq!((running[0].hits[0], running[0].unclaimed), (1, 0));
    assert!(running[0].hits[1] > 0);
}

#[test]
fn a_port_receives_in_each_mode_with_a_link_or_a_table_of_programs() {
    for native in [Want::Never, Want::Required] {
        for queues in [None, Some(vec![0])] {
            on_veth(|veth| {
                let mut config = udp_config(native);
                config.sharing.queues = queues;
                let mut port = open(veth, &config).unwrap();
                check_delivery(veth, &mut port);

                let device = veth.near().device().unwrap();
                let may_ask = native == Want::Required && config.sharing.queues.is_none();
                let tells = crate::program::tag_function(&device).is_some();
                assert_eq!(port.udp_program().unwrap().passes_stripped_tags(), may_ask && tells);
                assert_eq!(crate::program::process_on(&device), Some(std::process::id()));
                drop(port);
                assert_eq!(veth.near().device().unwrap().program_id(), None);
            });
        }
    }
}

#[test]
fn it_attaches_where_packets_can_span_buffers() {
    on_veth(|veth| {
        veth.near().set_mtu(9000).unwrap();
        veth.far().set_mtu(9000).unwrap();
        let mut config = udp_config(Want::Required);
        config.udp =
            Some(UdpRings { has_long_packets: true, frame_limit: None, is_replaceable: false });
        config.options.drop_oversize = true;
        check_delivery(veth, &mut open(veth, &config).unwrap());
    });
}

#[test]
fn it_takes_the_place_of_a_filter_on_an_inherited_link() {
    for native in [Want::Never, Want::Required] {
        on_veth(|veth| {
            let builder = crate::Program::builder(crate::Filter::none()).native(native);
            let old = builder.attach(veth.near().name()).unwrap();
            let mut config = udp_config(Want::Preferred);
            config.sharing.inherited = old.links();
            let mut port = open(veth, &config).unwrap();
            drop(old);
            check_delivery(veth, &mut port);
        });
    }
}

#[test]
fn the_empty_maps_take_about_four_mebibytes() {
    on_veth(|veth| {
        let program = attach_near(veth);
        program.set_host(Some(&UdpHost { suspect: Vec::new(), ..host() })).unwrap();
        let mut total = 0;
        for map in program.maps.all() {
            let fd = map.as_fd().as_raw_fd();
            let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap();
            let bytes = info.lines().find_map(|line| line.strip_prefix("memlock:")).unwrap();
            let bytes: u64 = bytes.trim().parse().unwrap();
            // Before Linux 6.4 the kernel reports what a full map would take.
            if map.name() == "udp_suspects" && bytes > 0 {
                return skip("this kernel does not tell what a map takes");
            }
            total += bytes;
        }
        assert!(total < 4350 << 10, "{total}");
    });
}

#[test]
fn each_version_of_a_port_has_its_own_ban_list_on_every_member() {
    on_veth(|veth| {
        let second = VethPair::builder().ipv4(false).near_end(veth.near().namespace(), "second0");
        let second = second.build().unwrap();
        let program = attach(&[veth, &second].map(|pair| pair.near().device().unwrap()), true);
        let set = AddressSet::new();
        let list = program.ban_list(&set).unwrap();
        set.insert_all(["192.0.2.9", "2001:db8::9"].map(ip)).unwrap();
        for (ban_lists, expected) in [
            ([list.number, NO_BANS], [false, true]),
            ([NO_BANS, list.number], [true, false]),
            ([NO_BANS; 2], [true; 2]),
        ] {
            program.set_port(53, PortRule { ban_lists, ..TAKE_ALL });
            let found = ["192.0.2.1:53", "[2001:db8::1]:53"].map(|to| takes_for(&program, to));
            assert_eq!(found, expected);
        }
        // What the host only routes is not the socket's to drop.
        program.set_port(53, PortRule { ban_lists: [list.number; 2], ..TAKE_ALL });
        assert!(!takes_for(&program, "192.0.2.3:53"));
        let mut counts = Counts::default();
        list.drops.add_to(&mut counts);
        assert_eq!(counts.drops.filtered, 2);
    });
}
