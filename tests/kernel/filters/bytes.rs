//! Lengths and bytes: the expressions of tutorials, and the methods of `Match`.

use xskit::filter::{Bits, Layer};
use xskit::program::DryRun;
use xskit::testing::VethPair;
use xskit::{ErrorKind, Filter, Match, Mode};

use super::oracle::libpcap;
use super::packets::{Sample, TCP};
use super::{dropping, is_compiled, matches, set_general, with_dry_run};
use crate::rig::{PATIENCE, PORT, Rig, kernel_socket, skip};

/// `sample`, with `rest` after its ports.
fn ending(sample: Sample, rest: &[u8]) -> Vec<u8> {
    let mut bytes = sample.bytes();
    bytes.splice(bytes.len() - 100.., rest.iter().copied());
    bytes
}

fn tcp(flags: u8, payload: &[u8]) -> Vec<u8> {
    let header = [&[0; 8][..], &[0x80, flags], &[0; 18]].concat();
    let mut bytes = ending(
        Sample { protocol: TCP, options: 4, ..Sample::v4(80) },
        &[&header, payload].concat(),
    );
    bytes[17] = bytes.len() as u8 - 14;
    bytes
}

fn udp(sample: Sample, payload: &[u8]) -> Vec<u8> {
    ending(sample, &[&[0; 4], payload].concat())
}

/// `sample` with this IP protocol, whose header starts with `first_byte`.
fn carrying(protocol: u8, first_byte: u16, sample: Sample) -> Vec<u8> {
    Sample { protocol, ports: [first_byte << 8, 0], ..sample }.bytes()
}

/// An Ethernet frame with `rest` after its addresses.
fn frame(rest: &[u8]) -> Vec<u8> {
    [&[2; 12], rest, &[0; 40]].concat()
}

#[test]
fn the_expressions_of_tutorials_take_one_packet_and_leave_its_neighbour() {
    let v4 = || Sample::v4(53);
    let v6 = || Sample::v6(53);
    let sized = |len| vec![0; len];
    let to = |address| Sample::udp("192.0.2.1", address, [68, 67]).bytes();
    let http_data = "tcp port 80 and (((ip[2:2] - ((ip[0]&0xf)<<2)) - ((tcp[12]&0xf0)>>2)) != 0)";
    let pppoe = |protocol: u8| frame(&[0x88, 0x64, 0x11, 0, 0, 0x27, 0, 0, protocol, 0x21]);
    let cases = [
        ("port domain", v6().bytes(), Sample::v6(54).bytes()),
        ("port ftp or http", tcp(0, b""), Sample::v4(80).bytes()),
        ("esp", carrying(50, 0, v6()), carrying(51, 0, v6())),
        ("vrrp", carrying(112, 0, v4()), carrying(112, 0, v6())),
        ("ip proto ospf", carrying(89, 0, v4()), v4().bytes()),
        ("stp", frame(&[0, 38, 0x42, 0x42, 3]), frame(&[0x42, 0x42, 0x42, 0x42, 3])),
        ("isis", frame(&[0, 38, 0xfe, 0xfe, 3, 0x83]), frame(&[0, 38, 0xfe, 0xfe, 3, 0x81])),
        ("ether proto 0x8100", frame(&[0x81, 0]), frame(&[0x88, 0xa8])),
        ("mpls", frame(&[0x88, 0x47]), frame(&[0x88, 0x48])),
        ("pppoes 0x27 and ppp proto 0xc021", pppoe(0xc0), pppoe(0)),
        ("pppoes and ppp[0] = 0xc0", pppoe(0xc0), pppoe(0)),
        ("ip broadcast", to("255.255.255.255"), to("192.0.2.255")),
        ("greater 100", sized(100), sized(99)),
        ("len <= 576", sized(576), sized(577)),
        ("less 9000 and len > 8999", sized(9000), sized(9001)),
        ("tcp[tcpflags] & tcp-syn != 0", tcp(0x12, b""), tcp(0x10, b"")),
        ("tcp[tcpflags] & (tcp-syn|tcp-ack) == tcp-syn", tcp(0x02, b""), tcp(0x12, b"")),
        ("tcp[13]=18", tcp(0x12, b""), tcp(0x02, b"")),
        ("icmp[icmptype] == icmp-echo", carrying(1, 8, v4()), carrying(1, 0, v4())),
        ("icmp6[icmp6type] = icmp6-echo", carrying(58, 128, v6()), carrying(58, 129, v6())),
        ("udp[8] & 0xc0 == 0xc0", udp(v4(), &[0xc3]), udp(v4(), &[0x43])),
        ("udp[8] & 0xc0 == 0xc0", udp(v4(), &[0xc3]), udp(v6(), &[0xc3])),
        ("udp[8] != 1", udp(v4(), &[0]), udp(v4(), &[])),
        ("ether[0] & 1 = 0 and ip[16] >= 224", to("224.0.0.1"), to("223.0.0.1")),
        (http_data, tcp(0x18, b"x"), tcp(0x10, b"")),
        ("tcp[((tcp[12:1] & 0xf0) >> 2):4] = 0x47455420", tcp(0x18, b"GET /"), tcp(0x18, b"PUT /")),
        ("ether[len - 1] = 0", sized(9000), [sized(8999), vec![1]].concat()),
        ("ether[8000:4] = 0", sized(8004), sized(8003)),
        ("100 / udp[8] > 1", udp(v4(), &[2]), udp(v4(), &[0])),
        ("len + len * (len - len % 7) > 3000", sized(60), sized(50)),
    ];
    with_dry_run(|both| {
        for (expression, taken, left) in cases {
            let packets = [taken, left];
            let matching =
                expression.parse().unwrap_or_else(|error| panic!("{expression}: {error}"));
            assert_eq!(matches(both, matching, &packets), [true, false], "{expression}");
            assert_eq!(libpcap(expression, &packets), [true, false], "libpcap: {expression}");
        }
    });
}

#[test]
fn bits_are_found_behind_tags_options_and_extension_headers() {
    let samples = [
        Sample::v4(443),
        Sample { options: 40, tags: vec![[0x8100, 1]], ..Sample::v4(443) },
        Sample::v6(443),
        Sample {
            extensions: vec![(0, 8), (60, 248)],
            tags: vec![[0x88a8, 1]; 2],
            ..Sample::v6(443)
        },
    ];
    let starting = |payload: &[u8]| samples.clone().map(|sample| udp(sample, payload));
    let long_header = || Match::equals(Bits::u8(Layer::Transport, 8).masked(0xc0), 0xc0);
    let version = Bits::u32(Layer::Transport, 9);
    with_dry_run(|both| {
        for (matching, payload, expected) in [
            (long_header(), &[0xc3][..], [true; 4]),
            (long_header(), &[0x43], [false; 4]),
            (long_header(), &[], [false; 4]),
            (Match::within(version, 1..3), &[0, 0, 0, 0, 2], [true; 4]),
            (Match::within(version, 1..3), &[0, 0, 0, 0, 3], [false; 4]),
            (Match::within(version, 1..3), &[0; 5], [false; 4]),
            (Match::within(version, ..0), &[0; 5], [false; 4]),
            (Match::within(version, ..), &[0; 4], [false; 4]),
            (
                Match::equals(Bits::u8(Layer::Network, 0).masked(0xf0), 0x60),
                &[],
                [false, false, true, true],
            ),
            (Match::equals(Bits::u8(Layer::Network, 4128), 7), &[7; 4101], [true; 4]),
            (
                Match::equals(Bits::u8(Layer::Network, 4129), 7),
                &[7; 4101],
                [false, true, true, true],
            ),
            (
                Match::equals(Bits::u16(Layer::Ethernet, 12), 0x8100),
                &[],
                [false, true, false, false],
            ),
            (Match::length(43..=63), &[0], [true, false, true, false]),
        ] {
            assert_eq!(
                matches(both, matching.clone(), &starting(payload)),
                expected,
                "{matching:?}"
            );
        }
        let fragment = udp(Sample { fragment: Some((0, true)), ..Sample::v4(443) }, &[0xc3]);
        assert_eq!(matches(both, long_header(), &[fragment]), [false]);
    });
}

#[test]
fn each_operation_counts_against_the_limit() {
    let rule = |number| Match::equals(Bits::u16(Layer::Transport, 8), number);
    let filter = |rules| dropping((0..rules).map(rule));
    with_dry_run(|both| {
        both.set_filter(&filter(100)).unwrap();
        assert_eq!(both.verdict(&udp(Sample::v6(1), &[0, 99])).unwrap().rule, Some(99));
        // So many may get no program of their own.
        let mut dry_run = DryRun::new(&filter(512)).unwrap();
        assert_eq!(dry_run.verdict(&udp(Sample::v6(1), &[1, 255])).unwrap().rule, Some(511));
        assert!(dry_run.set_filter(&filter(513)).unwrap_err().reason().contains("1024 tests"));
    });
}

#[test]
fn a_live_packet_is_read_to_the_end_of_its_last_buffer() {
    for mode in [Mode::Generic, Mode::Native] {
        Rig::with_veth(VethPair::builder().mtu(9000), mode, |rig| {
            let filter: Filter = "len = 8042 and udp[8007] = 1".parse().unwrap();
            let mut port = match rig.port(filter.clone()).multi_buffer().open() {
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    skip(error.reason());
                    return;
                }
                port => port.unwrap(),
            };
            assert!(is_compiled(&port.fallbacks()));
            let _for_the_others = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
            let client = rig.client();
            let mut batch = port.sockets()[0].batch(8);
            for _form in 0..2 {
                for payload in [&[0; 8000][..], &[1; 8001], &[1; 8000]] {
                    client.send(payload).unwrap();
                }
                batch.clear();
                port.sockets_mut()[0].recv_timeout(&mut batch, PATIENCE).unwrap();
                let packet = batch.packets().next().unwrap().collect::<Vec<_>>().concat();
                assert!(packet[42..] == [1; 8000]);
                set_general(port.program().unwrap(), &filter);
            }
        });
    }
}
