//! Sets that change while their filters run.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use caps::CapSet;
use libbpf_rs::query::{ProgInfoIter, ProgInfoQueryOptions};
use libbpf_rs::{MapCore, MapHandle};
use xskit::filter::{AddressSet, PortSet, Prefix};
use xskit::program::DryRun;
use xskit::testing::Link;
use xskit::{Action, ErrorKind, Filter, Match, Mode, Port};

use super::{Sample, dropping, is_compiled, set_general, with_dry_run};
use crate::rig::{PORT, Rig, datagram, kernel_socket, payload, scaled, skip, wait_until};
use crate::startup::assert_fails;

in_every_mode!(no_packet_gets_a_wrong_verdict_while_sets_and_filters_change);

/// The map of this name that the program on `link` uses.
pub fn map_on(link: &Link, name: &str) -> MapHandle {
    let id = link.device().unwrap().program_id().unwrap();
    let options = ProgInfoQueryOptions::default().include_map_ids(true);
    let program = ProgInfoIter::with_query_opts(options).find(|program| program.id == id).unwrap();
    let mut maps = program.map_ids.iter().map(|&id| MapHandle::from_map_id(id).unwrap());
    maps.find(|map| map.name() == name).unwrap()
}

fn network(address: impl Into<IpAddr>, bits: u8) -> Prefix {
    Prefix::new(address.into(), bits).unwrap()
}

#[test]
fn every_form_follows_each_change_of_addresses() {
    let address = |is_ipv6: bool, host: u8| -> IpAddr {
        if is_ipv6 {
            Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()).into()
        } else {
            Ipv4Addr::new(192, 0, 2, host).into()
        }
    };
    with_dry_run(|forms| {
        let mut random = fastrand::Rng::with_seed(1);
        let set = AddressSet::new();
        let mut listed = vec![Prefix::from(address(false, 1))];
        set.insert(listed[0]).unwrap();
        let filter = dropping([Match::source_in(&set), Match::destination_in(&set)]);
        forms.set_filter(&filter).unwrap();
        for _ in 0..scaled(4000) {
            let is_ipv6 = random.bool();
            if random.usize(..12) < listed.len() {
                assert!(set.remove(listed.swap_remove(random.usize(..listed.len()))).unwrap());
            } else {
                let bits = if is_ipv6 { 128 } else { 32 } - random.u8(..4);
                let entry = network(address(is_ipv6, random.u8(..32)), bits);
                if set.insert(entry).unwrap() {
                    listed.push(entry);
                }
            }
            let ends = [(); 2].map(|()| address(is_ipv6, random.u8(..32)));
            let is_listed = |&end: &IpAddr| {
                let covers = |entry: &Prefix| Prefix::new(end, entry.bits()).ok() == Some(*entry);
                listed.iter().any(covers)
            };
            let packet = Sample { source: ends[0], destination: ends[1], ..Sample::v4(1) }.bytes();
            assert_eq!(forms.verdict(&packet).unwrap().rule, ends.iter().position(is_listed));
        }
    });
}

#[test]
fn every_form_follows_each_change_of_ports() {
    with_dry_run(|forms| {
        // Both are empty, and must not be taken for one.
        let sources = PortSet::new();
        let destinations = PortSet::new();
        let rules = [Match::source_port_in(&sources), Match::destination_port_in(&destinations)];
        forms.set_filter(&dropping(rules)).unwrap();
        let mut rule_for = |port| {
            let over_ipv4 = forms.verdict(&Sample::v4(port).bytes()).unwrap().rule;
            assert_eq!(forms.verdict(&Sample::v6(port).bytes()).unwrap().rule, over_ipv4);
            over_ipv4
        };
        assert_eq!(rule_for(0), None);
        destinations.insert_all((0..2000).chain([u16::MAX])).unwrap();
        destinations.remove_all(100..200).unwrap();
        let found = [0, 99, 100, 199, 200, 1999, 2000, u16::MAX].map(|to| rule_for(to).is_some());
        assert_eq!(found, [true, true, false, false, true, true, false, true]);
        assert_eq!(rule_for(0), Some(1));
        assert!(sources.insert(1024).unwrap());
        assert_eq!(rule_for(100), Some(0));
        assert_eq!(sources.to_vec(), [1024]);
        sources.clear().unwrap();
        assert_eq!(rule_for(100), None);
    });
}

fn no_packet_gets_a_wrong_verdict_while_sets_and_filters_change(rig: &Rig) {
    // The flood's source is always in the set, by one entry or the other. Its destination never is.
    let source = rig.far.ipv4();
    let own = Prefix::from(source);
    let wider = network(source, 31);
    let sets = [AddressSet::new(), AddressSet::new()];
    let filter = |set: &AddressSet| {
        let flooded = Match::destination_ports([PORT]);
        Filter::none()
            .rule(Match::destination_in(set).and(flooded.clone()), Action::Reflect)
            .rule(Match::source_in(set), Action::Drop)
            .rule(flooded, Action::Reflect)
    };
    for set in &sets {
        set.insert(own).unwrap();
    }
    let program = rig.program(filter(&sets[0]));
    rig.await_carrier();
    let _flood = rig.flood();
    let is_done = AtomicBool::new(false);
    let churn = || {
        let mut random = fastrand::Rng::with_seed(1);
        let mut rounds = 0;
        // A limit of its own ends it if the other thread panics.
        while !is_done.load(Relaxed) && rounds < 10_000_000 {
            let set = &sets[rounds % 2];
            for (next, last) in [(wider, own), (own, wider)] {
                assert!(set.insert(next).unwrap() && set.remove(last).unwrap());
                let neighbour = Ipv4Addr::from(source.to_bits() + random.u32(1..200));
                assert!(set.insert(neighbour).unwrap() || set.remove(neighbour).unwrap());
            }
            rounds += 1;
        }
        rounds
    };
    thread::scope(|scope| {
        let changing = scope.spawn(churn);
        for round in 0..scaled(120) as usize {
            // A set stays for one change of the filter, and is unloaded at the next.
            let filter = filter(&sets[round / 2 % 2]);
            if round % 3 == 0 {
                set_general(&program, &filter);
            } else {
                program.set_filter(&filter).unwrap();
            }
            let dropped = program.statistics().unwrap().drop;
            wait_until("more are dropped", || program.statistics().unwrap().drop > dropped);
        }
        is_done.store(true, Relaxed);
        assert!(changing.join().unwrap() > 0);
    });
    assert_eq!(program.statistics().unwrap().reflect, 0);

    // Nothing is left of the other set, or of entries that were removed.
    program.set_filter(&filter(&sets[0])).unwrap();
    assert_eq!(map_on(&rig.near, "sets").keys().count(), sets[0].len());
}

#[test]
fn a_change_takes_no_capability_and_keeps_the_compiled_program() {
    Rig::with(Mode::Native, |rig| {
        let set = AddressSet::new();
        let taken = Match::udp().and(Match::source_in(&set));
        let mut port = rig.port(Filter::none().rule(taken, Action::Socket)).open().unwrap();
        let program_id = rig.near.device().unwrap().program_id();
        let local = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        let client = rig.client();
        let all = caps::read(None, CapSet::Effective).unwrap();
        caps::clear(None, CapSet::Effective).unwrap();
        for _ in 0..100 {
            set.insert(rig.far.ipv4()).unwrap();
            client.send(b"listed").unwrap();
            assert_eq!(payload(&mut port.sockets_mut()[0]), b"listed");
            set.remove(rig.far.ipv4()).unwrap();
            client.send(b"not listed").unwrap();
            assert_eq!(datagram(&local), b"not listed");
        }
        caps::set(None, CapSet::Effective, &all).unwrap();
        assert!(is_compiled(&port.fallbacks()));
        assert_eq!(rig.near.device().unwrap().program_id(), program_id);
    });
}

#[test]
fn a_change_that_one_program_refuses_is_made_in_none() {
    Rig::with(Mode::Native, |rig| {
        let [old, new] = ["192.0.2.1", "192.0.2.9"];
        let prefix = |text: &str| text.parse::<Prefix>().unwrap();
        let set = AddressSet::new();
        set.insert(prefix(old)).unwrap();
        let filter = dropping([Match::source_in(&set)]);
        let mut earlier = DryRun::new(&filter).unwrap();
        let mut is_dropped = |source| {
            let packet = Sample::udp(source, "198.51.100.2", [1, 2]).bytes();
            earlier.verdict(&packet).unwrap().rule.is_some()
        };
        let refusing = rig.program(filter.clone());
        map_on(&rig.near, "sets").freeze().unwrap();

        assert_fails(set.insert(prefix(new)), ErrorKind::PermissionDenied, &["frozen"]);
        assert_fails(set.remove(prefix(old)), ErrorKind::PermissionDenied, &["frozen"]);
        assert_eq!(set.to_vec(), [prefix(old)]);
        assert!(is_dropped(old) && !is_dropped(new));
        drop(refusing);
        set.insert(prefix(new)).unwrap();
        assert!(is_dropped(new));
    });
}

#[test]
fn a_filter_has_room_for_a_full_set_beside_a_full_list() {
    with_dry_run(|forms| {
        let addresses = |count| (1..=scaled(count)).map(Ipv4Addr::from);
        let set = AddressSet::new();
        set.insert_all(addresses(AddressSet::LIMIT as u32)).unwrap();
        let filter = dropping([Match::destination(addresses(1_000_000)), Match::source_in(&set)]);
        forms.compiled.set_filter(&filter).unwrap();
        let last = Ipv4Addr::from(set.len() as u32);
        let packet = Sample::v4(1).but(|sample| sample.source = last.into());
        assert_eq!(forms.compiled.verdict(&packet).unwrap().rule, Some(1));
    });
}

#[test]
fn copies_follow_a_set_too() {
    Rig::with(Mode::Native, |rig| {
        let set = PortSet::new();
        let filter = Filter::none().rule(Match::destination_port_in(&set), Action::Socket);
        let mut port = match Port::builder(rig.near.name(), filter).umem(rig.umem()).open_copies() {
            Err(error) if error.kind() == ErrorKind::Unsupported => return skip(error.reason()),
            port => port.unwrap(),
        };
        let local = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
        for message in [&b"not listed"[..], b"listed"] {
            client.send_to(message, local.local_addr().unwrap()).unwrap();
            assert_eq!(datagram(&local), message);
            set.insert(PORT).unwrap();
        }
        assert_eq!(payload(&mut port.sockets_mut()[0]), b"listed");
    });
}
