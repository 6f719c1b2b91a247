//! Actions, counters and updates, on real traffic.

use std::net::Ipv4Addr;

use caps::CapSet;
use xskit::packet::{swap_macs, udp};
use xskit::testing::{Link, VethPair};
use xskit::{Action, ErrorKind, Filter, Match, Mode, Port, Program, Socket};

use super::{is_compiled, set_general};
use crate::rig::{PATIENCE, PORT, Rig, datagram, kernel_socket, payload, scaled, wait_until};

in_every_mode!(
    each_action_is_carried_out_and_counted,
    the_general_program_carries_out_each_action_too,
    no_packet_meets_a_mix_of_two_filters
);

/// Takes UDP at `end`. Its native program also lets a veth peer send from XDP.
fn listener(end: &Link) -> Socket {
    let options = xskit::SocketOptions::new().zero_copy(xskit::Want::Never);
    let builder = Port::builder(end.name(), "udp".parse().unwrap()).options(options);
    end.namespace().run(|| builder.open()).unwrap().unwrap().into_iter().next().unwrap()
}

fn to_port(port: u16) -> Match {
    Match::destination_ports([port])
}

fn each_action_is_carried_out_and_counted(rig: &Rig) {
    assert_each_action(rig, |program, _| assert!(is_compiled(&program.fallbacks())));
}

fn the_general_program_carries_out_each_action_too(rig: &Rig) {
    assert_each_action(rig, set_general);
}

fn assert_each_action(rig: &Rig, prepare: fn(&Program, &Filter)) {
    let filter = Filter::none()
        .rule(to_port(1), Action::Socket)
        .rule(to_port(2), Action::Drop)
        .rule(to_port(3), Action::Reflect)
        .rule(Match::destination_ports(1..=4), Action::Pass)
        .rule(Match::udp(), Action::Drop);
    let mut port = rig.port(filter.clone()).open().unwrap();
    prepare(port.program().unwrap(), &filter);
    let at_first = port.program().unwrap().statistics().unwrap();
    let passed_before = at_first.pass - at_first.otherwise;
    let mut far = listener(&rig.far);
    let [blocked, passed] =
        [2, 4].map(|port| kernel_socket(&rig.near, (rig.near.ipv4(), port).into()));
    let packet = |port| {
        udp::build(rig.far.endpoint(PORT), rig.near.endpoint(port), &[port as u8; 20]).unwrap()
    };
    for port in [5, 2, 2, 3, 1, 4, 4, 4] {
        far.send_one(&packet(port)).unwrap();
    }

    let mut reflected = packet(3);
    swap_macs(&mut reflected);
    // virtio-net drops what is reflected from a zero-copy queue.
    if rig.near.device().unwrap().driver() != Some("virtio_net") {
        assert_eq!(far.recv_one_timeout(PATIENCE).unwrap().unwrap()[..], reflected);
    }
    assert_eq!(payload(&mut port.sockets_mut()[0]), [1; 20]);
    for _ in 0..3 {
        assert_eq!(datagram(&passed), [4; 20]);
    }
    // The dropped packets were sent before those, so they would have come by now.
    blocked.set_nonblocking(true).unwrap();
    assert!(blocked.recv(&mut [0; 8]).is_err());

    let program = port.program().unwrap();
    let counted = program.statistics().unwrap();
    assert_eq!(counted.rules, [1, 2, 1, 3, 1]);
    assert_eq!((counted.socket, counted.drop, counted.reflect), (1, 3, 1));
    assert_eq!(counted.pass - passed_before, 3 + counted.otherwise);

    // The third filter has the first one's table.
    for _ in 0..2 {
        program.set_filter(&Filter::udp_port(9)).unwrap();
        let later = program.statistics().unwrap();
        assert_eq!((later.rules, later.socket, later.drop, later.reflect), (vec![0], 1, 3, 1));
    }
}

#[test]
fn a_redirect_leaves_through_the_other_interface() {
    for mode in [Mode::Generic, Mode::Native] {
        Rig::with_veth(VethPair::builder(), mode, |rig| {
            let second = VethPair::builder().ipv4(false).near_end(rig.near.namespace(), "out0");
            let second = second.build().unwrap();
            let mut beyond = listener(second.far());
            let redirect =
                |to: &str| Filter::none().rule(to_port(PORT), Action::Redirect(to.into()));
            let program = rig.program(redirect("out0"));

            let error = program.set_filter(&redirect("absent0")).unwrap_err();
            assert_eq!(
                (error.kind(), error.interface()),
                (ErrorKind::NoSuchDevice, Some("absent0"))
            );
            let packet = rig.inbound(b"onwards");
            rig.inject(std::slice::from_ref(&packet));
            assert_eq!(beyond.recv_one_timeout(PATIENCE).unwrap().unwrap()[..], packet);
            set_general(&program, &redirect("out0"));
            rig.inject(std::slice::from_ref(&packet));
            assert_eq!(beyond.recv_one_timeout(PATIENCE).unwrap().unwrap()[..], packet);
            assert_eq!(program.statistics().unwrap().redirect, 2);
        });
    }
}

#[test]
fn a_rule_can_choose_among_the_sockets_of_a_queue() {
    Rig::with(Mode::Native, |rig| {
        let to_slot =
            |filter: Filter, slot| filter.rule(to_port(slot as u16 + 1), Action::Slot(slot));
        let mut filter = Filter::none();
        for slot in 0..3 {
            filter = to_slot(filter, slot);
        }
        let mut port = rig.port(filter).sockets_per_queue(3).open().unwrap();
        let error = port.program().unwrap().set_filter(&to_slot(Filter::none(), 3)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        for _flow in 0..10 {
            let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
            for (socket, to) in port.sockets_mut().iter_mut().zip(1..) {
                client.send_to(&[to as u8], (rig.near.ipv4(), to)).unwrap();
                assert_eq!(payload(socket), [to as u8]);
            }
        }
    });
}

fn no_packet_meets_a_mix_of_two_filters(rig: &Rig) {
    // Each drops the flood by a rule of another number, with lists of its own. A mix of the tests,
    // lists or verdicts of different filters would reflect it.
    let filter = |round: u32| {
        let list =
            |member| Match::source((0..20).map(|n| Ipv4Addr::from(round << 8 | n)).chain(member));
        let mut decoys = Filter::none();
        for port in 0..round % 7 * 40 {
            decoys = decoys.rule(to_port(port as u16), Action::Reflect);
        }
        decoys
            .rule(list(None), Action::Reflect)
            .rule(list(Some(rig.far.ipv4())).and(to_port(PORT)), Action::Drop)
            .rule(to_port(PORT), Action::Reflect)
    };
    let received_before = rig.near.received_packets().unwrap();
    let program = rig.program(filter(0));
    rig.await_carrier();
    let flood = rig.flood();
    for round in 1..=scaled(200) {
        // Each form follows each.
        if round % 4 < 2 {
            program.set_filter(&filter(round)).unwrap();
            assert!(is_compiled(&program.fallbacks()));
        } else {
            set_general(&program, &filter(round));
        }
        let dropped = program.statistics().unwrap().drop;
        wait_until("more are dropped", || program.statistics().unwrap().drop > dropped);
    }
    let sent = flood.stop().unwrap();
    let counted = program.statistics().unwrap();
    assert_eq!(counted.reflect, 0);
    if rig.mode == Mode::Generic {
        // veth drops a sent packet if the backlog is full. Each one that it counts reaches the program.
        let received = rig.near.received_packets().unwrap() - received_before;
        let what = format!("{received} of {sent} packets are counted once, after {counted:?}");
        wait_until(&what, || {
            let counted = program.statistics().unwrap();
            counted.drop + counted.pass == received
        });
    }
}

#[test]
fn a_host_stays_reachable_when_management_is_spared() {
    Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, |rig| {
        // Both ends forget their neighbours, and must find each other again.
        for up in [false, true] {
            rig.near.set_up(up).unwrap();
            rig.far.set_up(up).unwrap();
        }
        for end in [&rig.near, &rig.far] {
            end.add_address(end.ipv6().into()).unwrap();
        }
        let filter = Filter::none().rule(Match::management(), Action::Pass).otherwise(Action::Drop);
        let program = rig.program(filter);
        let _listening = [22, 23].map(|port| std::net::TcpListener::bind(("::", port)).unwrap());
        let connect = |to, wait| {
            rig.far.namespace().run(|| std::net::TcpStream::connect_timeout(&to, wait)).unwrap()
        };
        connect((rig.near.ipv4(), 22).into(), PATIENCE).unwrap();
        connect((rig.near.ipv6(), 22).into(), PATIENCE).unwrap();
        connect((rig.near.ipv4(), 23).into(), PATIENCE / 100).unwrap_err();
        assert!(program.statistics().unwrap().drop > 0);
    });
}

#[test]
fn changing_the_filter_takes_no_capability() {
    Rig::with(Mode::Native, |rig| {
        let mut port = rig.port(Filter::none()).open().unwrap();
        let client = rig.client();
        let listed = Match::source((0..10).map(Ipv4Addr::from).chain([rig.far.ipv4()]));
        let all = caps::read(None, CapSet::Effective).unwrap();
        caps::clear(None, CapSet::Effective).unwrap();
        let program = port.program().unwrap();
        let changed = program
            .set_filter(&Filter::none().rule(listed, Action::Socket))
            .and_then(|()| program.statistics());
        caps::set(None, CapSet::Effective, &all).unwrap();
        assert_eq!(changed.unwrap().rules, [0]);
        assert!(program.fallbacks()[0].reason().contains("without CAP_BPF"));
        client.send(b"now taken").unwrap();
        assert_eq!(payload(&mut port.sockets_mut()[0]), b"now taken");
    });
}

#[test]
fn generic_mode_compiles_whatever_the_driver() {
    Rig::with(Mode::Generic, |_| {
        let program = Program::builder(Filter::udp_port(PORT)).attach("lo").unwrap();
        assert!(!program.is_native() && is_compiled(&program.fallbacks()));
    });
}
