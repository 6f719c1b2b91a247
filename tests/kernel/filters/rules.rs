//! What each kind of rule matches, in dry runs.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use xskit::filter::Prefix;
use xskit::{Action, ErrorKind, Filter, Match};

use super::packets::{Sample, TCP};
use super::{BothForms, dropping, matches, with_dry_run};
use crate::rig::scaled;

#[track_caller]
fn assert_splits(dry_run: &mut BothForms, matching: Match, yes: &[Vec<u8>], no: &[Vec<u8>]) {
    let expected = [vec![true; yes.len()], vec![false; no.len()]].concat();
    assert_eq!(matches(dry_run, matching, &[yes, no].concat()), expected);
}

fn dns() -> Match {
    Match::udp().and(Match::destination_ports([53]))
}

#[test]
fn ports_are_found_behind_tags_options_and_extension_headers() {
    let variants = |port| {
        let v4 = Sample::v4(port);
        let v6 = Sample::v6(port);
        let mut packets = Vec::new();
        for tags in [vec![], vec![[0x8100, 5]], vec![[0x88a8, 5], [0x8100, 6]]] {
            for options in (0..=40).step_by(4) {
                packets.push(v4.but(|sample| {
                    sample.tags = tags.clone();
                    sample.options = options;
                }));
            }
            let chains = (8..=256).step_by(8).map(|len| vec![(43, len)]);
            for chain in
                chains.chain([vec![(0, 8), (60, 16), (43, 24), (60, 8)], vec![(60, 8); 32]])
            {
                packets.push(v6.but(|sample| {
                    sample.tags = tags.clone();
                    sample.extensions = chain;
                }));
            }
        }
        packets
    };
    let out_of_reach = [
        Sample::v6(53).but(|sample| sample.extensions = vec![(43, 264)]),
        Sample::v6(53).but(|sample| sample.extensions = vec![(60, 8); 33]),
        Sample::v4(53).but(|sample| sample.tags = vec![[0x8100, 1]; 3]),
    ];
    with_dry_run(|dry_run| {
        assert_splits(dry_run, dns(), &variants(53), &variants(54));
        assert_splits(dry_run, dns(), &[], &out_of_reach);
        let plain = [Sample::v4(53).bytes(), Sample::v6(53).bytes()];
        let with_options =
            [Sample::v4(53).but(|sample| sample.options = 4), out_of_reach[0].clone()];
        assert_splits(dry_run, Match::ip_options(), &with_options, &plain);
        // Some options are in the first fragment alone.
        let first = Sample::v4(53).but(|sample| {
            sample.options = 4;
            sample.fragment = Some((0, true));
        });
        let last = Sample::v4(53).but(|sample| sample.fragment = Some((185, false)));
        assert_splits(dry_run, Match::ip_options(), &[first, last], &plain);
        // What was not read can still be dropped, by the header where reading stopped.
        let unread = Match::protocol(43).or(Match::protocol(60)).or(Match::ether_type(0x8100));
        assert_splits(dry_run, unread, &out_of_reach, &variants(53));
    });
}

#[test]
fn a_header_that_is_cut_short_is_absent() {
    let tagged = vec![[0x8100, 5]];
    let v4 = Sample::v4(53).but(|sample| {
        sample.tags = tagged.clone();
        sample.options = 8;
    });
    let v6 = Sample::v6(53).but(|sample| {
        sample.tags = tagged;
        sample.extensions = vec![(0, 16)];
    });
    let anywhere = ["0.0.0.0/0", "::/0"].map(|prefix| prefix.parse::<Prefix>().unwrap());
    with_dry_run(|dry_run| {
        for (packet, ip_end, udp_end) in [(v4, 38, 54), (v6, 58, 82)] {
            let cuts: Vec<_> = (14..=packet.len()).map(|len| packet[..len].to_vec()).collect();
            for (matching, needed) in
                [(Match::vlan(5), 18), (Match::source(anywhere), ip_end), (dns(), udp_end)]
            {
                let (short, whole) = cuts.split_at(needed - 14);
                assert_splits(dry_run, matching, whole, short);
            }
        }
        assert_eq!(dry_run.verdict(&[0; 13]).unwrap_err().kind(), ErrorKind::InvalidLength);
        assert_eq!(dry_run.verdict(&[0; 9000]).unwrap().action, Action::Pass);
    });
}

#[test]
fn all_fragments_of_a_datagram_match_alike() {
    let mut whole = Vec::new();
    let mut fragments = Vec::new();
    for datagram in [Sample::v4(53), Sample::v6(53)] {
        whole.push(datagram.bytes());
        for fragment in [(0, true), (185, true), (370, false)] {
            fragments.push(datagram.but(|sample| sample.fragment = Some(fragment)));
        }
    }
    with_dry_run(|dry_run| {
        assert_splits(dry_run, dns(), &whole, &fragments);
        assert_splits(dry_run, Match::udp(), &fragments, &[]);
        assert_splits(dry_run, Match::fragment(), &fragments, &whole);
    });
}

#[test]
fn stacked_tags_are_told_apart() {
    let tagged = |ids: &[u16]| {
        Sample::v4(53).but(|sample| sample.tags = ids.iter().map(|&id| [0x8100, id]).collect())
    };
    let packets = [tagged(&[]), tagged(&[5]), tagged(&[5, 0xe006]), tagged(&[6, 5])];
    with_dry_run(|dry_run| {
        assert_eq!(matches(dry_run, Match::untagged(), &packets), [true, false, false, false]);
        assert_eq!(matches(dry_run, Match::vlan(5), &packets), [false, true, true, false]);
        assert_eq!(matches(dry_run, Match::inner_vlan(6), &packets), [false, false, true, false]);
        assert_eq!(matches(dry_run, Match::vlan(0).or(Match::inner_vlan(0)), &packets), [false; 4]);
    });
}

#[test]
fn management_spares_ssh_arp_and_neighbour_discovery() {
    let tcp = |sample: Sample, ports| {
        sample.but(|sample| {
            sample.protocol = TCP;
            sample.ports = ports;
        })
    };
    let icmp = |sample: Sample, protocol, kind: u16| {
        sample.but(|sample| {
            sample.protocol = protocol;
            sample.ports = [kind << 8, 0];
        })
    };
    let v4 = || Sample::v4(0);
    let v6 = || Sample::v6(0);
    let mut spared = vec![tcp(v4(), [5000, 22]), tcp(v6(), [22, 5000])];
    spared.push(v4().but(|sample| sample.ether_type = Some(0x0806)));
    spared.extend([130, 133, 134, 135, 136, 137, 143].map(|kind| icmp(v6(), 58, kind)));
    let others =
        [tcp(v4(), [5000, 23]), Sample::v4(22).bytes(), icmp(v6(), 58, 128), icmp(v4(), 1, 135)];
    with_dry_run(|dry_run| assert_splits(dry_run, Match::management(), &spared, &others));
}

#[test]
fn the_first_of_a_thousand_rules_that_matches_wins() {
    let action =
        |number: u16| [Action::Drop, Action::Socket, Action::Reflect][number as usize % 3].clone();
    // Rule n also matches what every earlier one does.
    let mut filter = Filter::all();
    for number in 0..1023 {
        filter = filter.rule(Match::destination_ports(0..=number), action(number));
    }
    with_dry_run(|dry_run| {
        dry_run.set_filter(&filter).unwrap();
        for port in 0..=1023 {
            let verdict = dry_run.verdict(&Sample::v4(port).bytes()).unwrap();
            let expected = if port < 1023 {
                (Some(port.into()), action(port))
            } else {
                (None, Action::Socket)
            };
            assert_eq!((verdict.rule, verdict.action), expected);
        }
    });
}

#[test]
fn lists_of_ports_match_exactly_their_members() {
    let mut rng = Rng::with_seed(1);
    with_dry_run(|dry_run| {
        for runs in [0, 1, 4, 5, 300] {
            let starts: Vec<u16> =
                [0, 65535].into_iter().chain((0..).map(|_| rng.u16(..))).take(runs).collect();
            let ports: Vec<u16> =
                starts.iter().flat_map(|&at| at..=at.saturating_add(at % 37)).collect();
            let near = |&at: &u16| {
                [0, 1, at % 37 + 1, at % 37 + 2].map(|by| at.wrapping_sub(1).wrapping_add(by))
            };
            let tried: Vec<u16> = starts.iter().take(50).flat_map(near).chain([7]).collect();
            let expected: Vec<bool> = tried.iter().map(|port| ports.contains(port)).collect();
            let to: Vec<_> = tried.iter().map(|&port| Sample::v6(port).bytes()).collect();
            let from: Vec<_> = tried
                .iter()
                .map(|&port| Sample::v4(0).but(|sample| sample.ports[0] = port))
                .collect();
            assert_eq!(matches(dry_run, Match::destination_ports(ports.clone()), &to), expected);
            assert_eq!(matches(dry_run, Match::source_ports(ports), &from), expected);
        }
    });
}

fn contains(prefix: &Prefix, address: IpAddr) -> bool {
    Prefix::new(address, prefix.bits()).is_ok_and(|own| own == *prefix)
}

#[test]
fn a_block_list_of_100_000_prefixes_matches_exactly_its_members() {
    let mut rng = Rng::with_seed(2);
    let mut random = |is_ipv4| -> (IpAddr, u8) {
        if is_ipv4 {
            (Ipv4Addr::from(rng.u32(..)).into(), rng.u8(20..=32))
        } else {
            (Ipv6Addr::from(rng.u128(..)).into(), rng.u8(20..=128))
        }
    };
    let listed: Vec<_> = (0..scaled(100_000)).map(|index| random(index % 2 == 0)).collect();
    let prefixes: Vec<_> =
        listed.iter().map(|&(at, bits)| Prefix::new(at, bits).unwrap()).collect();
    // A member, the same with its last bit that counts flipped, and its bytes in the other family.
    let tried = listed.iter().take(100).flat_map(|&(address, bits)| match address {
        IpAddr::V4(v4) => {
            let other = Ipv6Addr::from(u128::from(v4.to_bits()) << 96);
            [address, Ipv4Addr::from(v4.to_bits() ^ 1 << (32 - bits)).into(), other.into()]
        }
        IpAddr::V6(v6) => {
            let other = Ipv4Addr::from((v6.to_bits() >> 96) as u32);
            [address, Ipv6Addr::from(v6.to_bits() ^ 1 << (128 - bits)).into(), other.into()]
        }
    });
    let sample_for =
        |address: IpAddr| if address.is_ipv4() { Sample::v4(1) } else { Sample::v6(1) };
    let mut from = Vec::new();
    let mut to = Vec::new();
    for address in tried.clone() {
        from.push(sample_for(address).but(|sample| sample.source = address));
        to.push(sample_for(address).but(|sample| sample.destination = address));
    }
    with_dry_run(|dry_run| {
        for list in [&prefixes[..], &prefixes[..5], &prefixes[..4], &prefixes[1..6]] {
            let expected: Vec<_> =
                tried.clone().map(|at| list.iter().any(|prefix| contains(prefix, at))).collect();
            assert!(expected.contains(&true) && expected.contains(&false));
            assert_eq!(matches(dry_run, Match::source(list.to_vec()), &from), expected);
            assert_eq!(matches(dry_run, Match::destination(list.to_vec()), &to), expected);
        }
    });
}

#[test]
fn a_filter_past_a_limit_is_refused_and_the_old_one_stays() {
    let host = |number: u32| Match::source([Ipv4Addr::from(number)]);
    let cases = [
        (dropping((0..1024).map(host)), "1023 rules"),
        (dropping((0..513).map(|number| host(number).or(Match::tcp()))), "1024 tests"),
        (dropping([(0..100_000).map(host).reduce(Match::or).unwrap()]), "1024 tests"),
        (dropping([Match::source((0..=1_000_000).map(Ipv4Addr::from))]), "1000001 prefixes"),
        (dropping([Match::tcp().and(!Match::vlan(4096))]), "rule 0 has the VLAN id 4096"),
    ];
    with_dry_run(|dry_run| {
        dry_run.set_filter(&Filter::udp_port(53)).unwrap();
        for (filter, words) in cases {
            let error = dry_run.set_filter(&filter).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.reason().contains(words),
                "{error}"
            );
            assert_eq!(dry_run.verdict(&Sample::v4(53).bytes()).unwrap().action, Action::Socket);
        }
    });
}
