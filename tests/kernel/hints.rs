//! Hints from the bundled program. Where the kernel refuses metadata, only the refusal is tested.

#![expect(unsafe_code, reason = "libbpf-rs cannot attach a tcx program")]

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use caps::Capability;
use etherparse::{IpFragOffset, IpHeaders, Ipv4Header, PacketBuilder};
use libbpf_rs::libbpf_sys::{BPF_FUNC_xdp_adjust_meta, BPF_TCX_EGRESS, bpf_link_create};
use libbpf_rs::{ObjectBuilder, ProgramType};
use xskit::testing::VethPair;
use xskit::umem::{Framing, Hint, Hints, VlanTag};
use xskit::{
    Action, ErrorKind, Filter, Match, Mode, Port, PortBuilder, Program, Socket, SocketOptions, Want,
};

use crate::examples::Example;
use crate::filters::{Sample, is_compiled, set_general};
use crate::rig::{PATIENCE, PORT, Rig, datagram, kernel_socket, numbered, skip};
use crate::startup::{assert_fails, without};

const ALL: [Hint; 5] = [Hint::Hash, Hint::Timestamp, Hint::Vlan, Hint::Headers, Hint::Arrival];

in_every_mode!(
    headers_are_found_and_a_hinted_packet_can_be_sent,
    the_general_program_finds_the_same_headers
);
in_driver_modes!(what_the_driver_lacks_is_none_and_needs_no_further_capability);

pub fn allows_metadata() -> bool {
    ProgramType::Xdp.is_helper_supported(BPF_FUNC_xdp_adjust_meta).unwrap()
}

/// `None` after a skip, for a kernel without the helper, the function or multi-buffer sockets.
fn open_port<F: Framing>(port: PortBuilder<F>) -> Option<Port<xskit::socket::Duplex, F>> {
    let port = match port.queues([0]).open() {
        Ok(port) => port,
        Err(error) => {
            let is_lacking =
                error.reason().contains("bpf_xdp_") || error.reason().contains("multi-buffer");
            assert!(error.kind() == ErrorKind::Unsupported && is_lacking, "{error}");
            skip(error.reason());
            return None;
        }
    };
    assert!(is_compiled(&port.fallbacks()));
    Some(port)
}

fn open<F: Framing>(port: PortBuilder<F>) -> Option<Socket<xskit::socket::Duplex, F>> {
    open_port(port)?.into_iter().next()
}

/// With the program compiled for `filter`, or else with the general one.
fn open_in_form(port: PortBuilder, filter: &Filter, compiled: bool) -> Option<Socket> {
    let port = open_port(port)?;
    if !compiled {
        set_general(port.program().unwrap(), filter);
    }
    port.into_iter().next()
}

fn monotonic() -> u64 {
    std::time::Duration::from(nix::time::ClockId::CLOCK_MONOTONIC.now().unwrap()).as_nanos() as u64
}

fn next_hints(socket: &mut Socket) -> Hints {
    socket.recv_one_timeout(PATIENCE).unwrap().expect("a packet").hints()
}

fn headers(hints: Hints) -> (Option<u16>, Option<usize>, Option<u8>, Option<usize>) {
    (hints.ether_type, hints.network_offset, hints.protocol, hints.transport_offset)
}

fn headers_are_found_and_a_hinted_packet_can_be_sent(rig: &Rig) {
    assert_headers(rig, true);
}

fn the_general_program_finds_the_same_headers(rig: &Rig) {
    assert_headers(rig, false);
}

fn assert_headers(rig: &Rig, compiled: bool) {
    const MAC: [u8; 6] = [2, 0, 0, 0, 7, 7];
    let filter = Filter::udp_port(PORT).rule(Match::source_mac(MAC), Action::Socket);
    let port = rig.port(filter.clone()).hints([Hint::Headers]);
    let Some(mut socket) = open_in_form(port, &filter, compiled) else { return };
    let ethernet = || PacketBuilder::ethernet2(MAC, rig.near.mac());
    let mut tagged = Vec::new();
    let mut fragment = Vec::new();
    let tcp =
        ethernet().single_vlan(7.try_into().unwrap()).ipv6([1; 16], [2; 16], 9).tcp(1, 2, 3, 4);
    tcp.write(&mut tagged, &[]).unwrap();
    let fragment_offset = IpFragOffset::try_new(8).unwrap();
    let later =
        IpHeaders::Ipv4(Ipv4Header { fragment_offset, ..Default::default() }, Default::default());
    ethernet().ip(later).udp(1, 2).write(&mut fragment, &[0; 18]).unwrap();
    let not_ip = [&rig.near.mac()[..], &MAC, &[0x88, 0xb5], &[0; 46]].concat();
    // A NIC may take a tag out before the program sees it.
    let device = rig.near.device().unwrap();
    let offloads = device.interfering_offloads().unwrap();
    let strips = device.driver() == Some("igb") && offloads.iter().any(|on| on.name == "rxvlan");
    let tag = if strips { 0 } else { 4 };
    // Or it may drop the packet, as one of a VLAN that the host is not in.
    let _every_vlan = rig.near.device().unwrap().promiscuous().unwrap();
    let with = |sample: Sample, change: fn(&mut Sample)| {
        Sample { macs: [rig.near.mac(), MAC], ..sample }.but(change)
    };
    let options = with(Sample::v4(1), |sample| {
        sample.options = 40;
        sample.protocol = 47;
    });
    let extended = with(Sample::v6(1), |sample| sample.extensions = vec![(0, 8), (60, 248)]);
    let too_far = with(Sample::v6(1), |sample| sample.extensions = vec![(0, 8), (60, 256)]);
    rig.inject(&[tagged, fragment, not_ip, options, extended, too_far]);
    for expected in [
        (Some(0x86dd), Some(14 + tag), Some(6), Some(54 + tag)),
        (Some(0x0800), Some(14), Some(17), None),
        (Some(0x88b5), Some(14), None, None),
        (Some(0x0800), Some(14), Some(47), Some(74)),
        (Some(0x86dd), Some(14), Some(17), Some(310)),
        (Some(0x86dd), Some(14), Some(60), None),
    ] {
        assert_eq!(headers(next_hints(&mut socket)), expected);
    }

    let client = rig.client();
    let mut batch = socket.batch(1);
    for number in 0..50 {
        client.send(&numbered(number)).unwrap();
        socket.recv(&mut batch).unwrap();
        let mut packet = batch.get_mut(0).unwrap();
        let hints = packet.hints();
        assert_eq!(headers(hints), (Some(0x0800), Some(14), Some(17), Some(34)));
        assert_eq!((hints.hash, hints.timestamp, hints.vlan), (None, None, None));
        xskit::packet::udp::reflect(&mut packet).unwrap();
        socket.send_all(&mut batch).unwrap();
        assert_eq!(datagram(&client), numbered(number));
    }
    assert_eq!(socket.info().counters().read().drops.tx_invalid, 0);
}

fn what_the_driver_lacks_is_none_and_needs_no_further_capability(rig: &Rig) {
    let lost = [Capability::CAP_SYS_ADMIN, Capability::CAP_PERFMON];
    let port = rig.port(Filter::udp_port(PORT)).hints(ALL);
    let Some(mut socket) = without(&lost, || open(port)) else { return };
    rig.client().send(&numbered(0)).unwrap();
    let hints = next_hints(&mut socket);
    assert_eq!(hints.transport_offset, Some(34));
    assert_eq!((hints.timestamp, hints.vlan), (None, None));
    assert_eq!(hints.hash.is_some(), rig.mode == Mode::Native);
}

#[test]
fn a_program_that_is_bound_to_its_device_has_room_to_grow() {
    for compiled in [true, false] {
        Rig::with(Mode::Native, |rig| {
            let filter = Filter::udp_port(PORT);
            let port = rig.port(filter.clone()).hints(ALL);
            // The verifier adds most to the program of a process without these.
            let lost = [Capability::CAP_SYS_ADMIN, Capability::CAP_PERFMON];
            if let Some(_socket) = without(&lost, || open_in_form(port, &filter, compiled)) {
                rig.assert_program_has_not_moved();
            }
        });
    }
}

/// The far end's namespace has a device with the same index, or none.
#[test]
fn a_filter_set_from_another_namespace_keeps_the_drivers_hints() {
    Rig::with(Mode::Native, |rig| {
        let Some(port) = open_port(rig.port(Filter::none()).hints([Hint::Hash])) else { return };
        let program = Arc::clone(port.program().unwrap());
        rig.far.namespace().run(|| program.set_filter(&Filter::udp_port(PORT))).unwrap().unwrap();
        assert!(program.fallbacks()[0].reason().contains("another network namespace"));
        rig.client().send(&numbered(0)).unwrap();
        assert!(next_hints(&mut port.into_iter().next().unwrap()).hash.is_some());
        program.set_filter(&Filter::none()).unwrap();
        assert!(is_compiled(&program.fallbacks()));
    });
}

/// Has the far end give its packets the hash and tag of `objects/offload.bpf.c`, until dropped.
pub fn offload(rig: &Rig) -> OwnedFd {
    let bytes = include_bytes!("objects/offload.bpf.o").to_vec();
    let object = ObjectBuilder::default().open_memory(&bytes).unwrap().load().unwrap();
    let program = object.progs().next().unwrap().as_fd().as_raw_fd();
    let ifindex = rig.far.device().unwrap().index() as i32;
    // SAFETY: null stands for no options.
    let attach = || unsafe { bpf_link_create(program, ifindex, BPF_TCX_EGRESS, std::ptr::null()) };
    let link = rig.far.namespace().run(attach).unwrap();
    assert!(link >= 0, "errno {link}");
    // SAFETY: the descriptor is new.
    unsafe { OwnedFd::from_raw_fd(link) }
}

#[test]
fn each_set_of_hints_brings_the_drivers_values_and_no_others() {
    Rig::with(Mode::Native, |rig| {
        let port = || rig.port(Filter::udp_port(PORT)).umem(rig.umem().frames(16));
        if open(port().hints(ALL)).is_none() {
            return;
        }
        let client = rig.client();
        let _offload = offload(rig);
        // Each set of the driver's hints, with and without the headers, in each form. The arrival
        // time is asked for in half of the turns, by a parity that mixes it with all of those.
        for turn in 0..32 {
            let wants_arrival = (turn ^ (turn >> 3) ^ (turn >> 4)) & 1;
            let set = (turn & 15) | (wants_arrival << 4);
            let asked: Vec<Hint> =
                (0..5).filter(|at| set & (1 << at) != 0).map(|at| ALL[at]).collect();
            let port = port().hints(asked.clone());
            let mut socket = open_in_form(port, &Filter::udp_port(PORT), turn < 16).unwrap();
            // The frames come round with and without a tag.
            for len in (0..40).map(|number| 60 + number / 3) {
                let before = monotonic();
                client.send(&vec![0; len - 42]).unwrap();
                let hints = next_hints(&mut socket);
                let is_between = hints.arrival.map(|time| (before..=monotonic()).contains(&time));
                assert_eq!(is_between, asked.contains(&Hint::Arrival).then_some(true));
                let has_tag = asked.contains(&Hint::Vlan) && len % 2 == 0;
                assert_eq!(
                    hints.hash,
                    asked.contains(&Hint::Hash).then_some(0xabc0_0000 + len as u32)
                );
                assert_eq!(hints.vlan, has_tag.then_some(VlanTag { tpid: 0x8100, tci: 0xa007 }));
                assert_eq!(hints.transport_offset, asked.contains(&Hint::Headers).then_some(34));
                assert_eq!(hints.timestamp, None);
            }
        }
    });
}

#[test]
fn the_first_piece_of_a_jumbo_frame_has_the_hints() {
    Rig::with_veth(VethPair::builder().mtu(9000), Mode::Native, |rig| {
        let port = rig.port(Filter::udp_port(PORT)).hints([Hint::Hash, Hint::Headers]);
        let Some(mut socket) = open(port.multi_buffer()) else { return };
        let mut batch = socket.batch(8);
        rig.client().send(&[7; 8000]).unwrap();
        socket.recv(&mut batch).unwrap();
        let hints: Vec<Hints> = batch.packets_mut().flatten().map(|piece| piece.hints()).collect();
        assert!(hints[0].hash.is_some() && hints[0].transport_offset == Some(34), "{hints:?}");
        assert_eq!(hints[1..], [Hints::default(); 2]);
    });
}

#[test]
fn what_cannot_be_delivered_is_refused_with_its_cause() {
    Rig::with(Mode::Native, |rig| {
        let port = || rig.port(Filter::udp_port(PORT));
        let generic = port().native(Want::Never).hints([Hint::Hash]).open();
        assert_fails(generic, ErrorKind::InvalidInput, &["native mode", "Hint::Headers"]);
        let shared = port().hints([Hint::Headers]).shared_umem(&rig.umem().build().unwrap()).open();
        assert_fails(shared, ErrorKind::InvalidInput, &["rx_hints"]);
        if !allows_metadata() {
            let refused = port().hints([Hint::Headers]).open();
            assert_fails(
                refused,
                ErrorKind::Unsupported,
                &["refuses `bpf_xdp_adjust_meta`", "near0"],
            );
        } else {
            let on_loopback = Program::builder(Filter::none()).hints([Hint::Hash]).attach("lo");
            let has_functions = rig.near.device().unwrap().features().unwrap().is_some();
            let cause = if has_functions { "no native XDP" } else { "Linux 6.3" };
            assert_fails(on_loopback, ErrorKind::Unsupported, &[cause]);
        }
        rig.await_no_program();
    });
}

/// How many flows a test of the example balancer has.
pub const FLOWS: u16 = 60;

/// A socket at the far end for the packets that a balancer sends to its backends.
pub fn backends_socket(rig: &Rig) -> Socket {
    let options = SocketOptions::new().zero_copy(Want::Never);
    let filter = Filter::none().rule(Match::destination_ports([PORT]), Action::Socket);
    let far = Port::builder(rig.far.name(), filter).options(options).umem(rig.umem());
    rig.far.namespace().run(|| far.open()).unwrap().unwrap().into_iter().next().unwrap()
}

/// Checks that the flows use all three backends, and that each keeps to one. `send` sends a payload in a flow.
pub fn assert_spreads(rig: &Rig, far: &mut Socket, mut send: impl FnMut(&mut Socket, u16, &[u8])) {
    let mut chosen = BTreeMap::new();
    // Backwards too, so that taking turns with no memory would not pass.
    for flow in (0..FLOWS).chain((0..FLOWS).rev()) {
        let payload = numbered(flow.into());
        send(far, flow, &payload);
        let forwarded = far.recv_one_timeout(PATIENCE).unwrap().expect("a forwarded packet");
        assert!(forwarded.ends_with(&payload));
        assert_eq!(forwarded[..5], [2, 0, 0, 0, 2]);
        assert_eq!(forwarded[6..12], rig.near.mac());
        assert_eq!(*chosen.entry(flow).or_insert(forwarded[5]), forwarded[5], "flow {flow} moved");
    }
    assert_eq!(chosen.into_values().collect::<BTreeSet<_>>(), [1, 2, 3].into());
}

fn assert_balances(rig: &Rig, flags: &[&str]) {
    let service = PORT.to_string();
    let backends = ["02:00:00:00:02:01", "02:00:00:00:02:02", "02:00:00:00:02:03"];
    let arguments = [&[rig.near.name(), &service], flags, &backends].concat();
    let Some(mut example) = Example::spawn("load_balancer", arguments) else { return };
    let message = example.next_message();
    assert!(message.starts_with("balancing"), "{message}");

    let client = |flow| kernel_socket(&rig.far, (rig.far.ipv4(), 1000 + flow).into());
    let clients: Vec<_> = (0..FLOWS).map(client).collect();
    assert_spreads(rig, &mut backends_socket(rig), |far, flow, payload| {
        // veth has no steady hash for what an AF_XDP socket sends, so with hints all flows are the kernel's.
        if flow % 4 == 0 && !flags.contains(&"--hints") {
            let ethernet = PacketBuilder::ethernet2(rig.far.mac(), rig.near.mac());
            let segment = ethernet.ipv6([1; 16], [2; 16], 9).tcp(flow, PORT, 0, 0);
            let mut packet = Vec::new();
            segment.write(&mut packet, payload).unwrap();
            far.send_one(&packet).unwrap();
        } else {
            clients[usize::from(flow)].send_to(payload, (rig.near.ipv4(), PORT)).unwrap();
        }
    });
}

#[test]
fn the_load_balancer_spreads_flows_and_keeps_each_on_its_backend() {
    for flags in [&[][..], &["--track"]] {
        Rig::with(Mode::Native, |rig| assert_balances(rig, flags));
    }
}

#[test]
fn the_load_balancer_does_the_same_with_hints() {
    for flags in [&["--hints"][..], &["--hints", "--track"]] {
        Rig::with(Mode::Native, |rig| {
            if open(rig.port(Filter::none()).hints([Hint::Hash])).is_some() {
                assert_balances(rig, flags);
            }
        });
    }
}
