//! Which interfaces the tester takes, whom it sends to, and what it leaves alone.

use std::fs;

use tempfile::tempdir;
use xskit::packet::ip::Editor;
use xskit::testing::Traffic;
use xskit::{Filter, Mode, Port};

use super::{Bed, counts, start, through_device};
use crate::capture::pcap_of;
use crate::rig::{PATIENCE, Rig, datagram, kernel_socket, wait_until};

#[test]
fn with_no_interface_it_shows_itself() {
    Rig::with(Mode::Native, |_| {
        let result = start("--json --count 5000").summary();
        assert_eq!(counts(&result), [5000, 5000, 0, 0, 0]);
        let [mpps, cores, per_core] =
            ["mpps", "busy_cores", "mpps_per_core"].map(|name| result[name].as_f64().unwrap());
        assert!(mpps > 0.0 && (mpps / cores - per_core).abs() < 1e-9, "{result}");
    });
}

#[test]
fn it_finds_the_next_hop_to_its_own_other_port() {
    Bed::with(1, |bed| {
        bed.on_device(
            "ip address add 10.0.1.1/24 dev in0; ip address add 2001:db8:1::1/64 dev in0 nodad
             ip address add 10.0.2.1/24 dev out0; ip address add 2001:db8:2::1/64 dev out0 nodad
             ip address add fe80::1/64 dev out0 nodad
             echo 1 > /proc/sys/net/ipv4/ip_forward; echo 1 > /proc/sys/net/ipv6/conf/all/forwarding",
        );
        bed.on_tester(
            "ip address add 10.0.1.2/24 dev tx0; ip address add 2001:db8:1::2/64 dev tx0 nodad
             ip address add 10.0.2.2/24 dev rx0; ip address add 2001:db8:2::2/64 dev rx0 nodad",
        );
        let flags = "--count 20 --timeout 20";
        start("--tx tx0 --rx rx0 --dst 10.0.2.2").ends(1, &["to 10.0.2.2 on tx0", "--gateway"]);
        let result = through_device(&format!("{flags} --dst 10.0.2.2 --gateway 10.0.1.1"));
        assert_eq!(counts(&result)[..3], [20, 20, 0]);

        bed.on_tester("ip route add default via 10.0.1.1; ip route add default via 2001:db8:1::1");
        for destination in ["10.0.2.2", "2001:db8:2::2"] {
            let result = through_device(&format!("{flags} --dst {destination}"));
            assert_eq!(counts(&result)[..3], [20, 20, 0], "{destination}");
        }
    });
}

#[test]
fn a_bridge_between_ports_of_one_network_needs_no_next_hop() {
    Bed::bridged(1, |bed| {
        bed.on_tester("ip address add 10.0.1.2/24 dev tx0; ip address add 10.0.1.3/24 dev rx0");
        assert_eq!(counts(&through_device("--count 20 --dst 10.0.1.3")), [20, 20, 0, 0, 0]);
    });
}

#[test]
fn the_host_keeps_its_own_traffic_on_the_same_port() {
    Rig::with(Mode::Native, |rig| {
        let own = kernel_socket(&rig.near, (rig.near.ipv4(), 9).into());
        let peer = kernel_socket(&rig.far, (rig.far.ipv4(), 7).into());
        let destination = rig.far.ipv4();
        let mut tool =
            start(&format!("--tx near0 --dst {destination}:7 --json --count 1 --timeout 60"));
        let stamped = datagram(&peer);
        let mut foreign = stamped.clone();
        foreign[0] ^= 1;
        for payload in [&foreign[..], b"a"] {
            peer.send_to(payload, own.local_addr().unwrap()).unwrap();
            assert_eq!(datagram(&own), payload);
        }
        rig.assert_ping_works();
        peer.send_to(&stamped, own.local_addr().unwrap()).unwrap();
        assert_eq!(counts(&tool.summary()), [1, 1, 0, 0, 0]);
        rig.await_no_program();
    });
}

#[test]
fn a_captures_packets_keep_their_sizes_and_flows() {
    Bed::with(1, |bed| {
        let builder = Traffic::builder().payload(b"old").destination_ports(53..=53);
        let small = builder.clone().build().unwrap().first();
        let large = builder.ipv6().size(900).vlans(7..=7).build().unwrap().first();
        let mut tcp = Traffic::builder().size(200).build().unwrap().first();
        tcp[23] = 6;
        tcp[46] = 0x50;
        let not_ip = [&small[..12], &[0x88, 0xcc], &[0; 46]].concat();
        let directory = tempdir().unwrap();
        let file = directory.path().join("a.pcap");
        let originals = [small, large, tcp];
        fs::write(&file, pcap_of(&[&[not_ip][..], &originals].concat())).unwrap();

        let mut port =
            bed.device.run(|| Port::builder("in0", Filter::all()).open()).unwrap().unwrap();
        let mut tool = start(&format!("--tx tx0 --rx rx0 --count 6 --pcap {}", file.display()));
        let socket = &mut port.sockets_mut()[0];
        wait_until("all have come", || socket.info().occupancy().rx == 6);
        for original in originals.iter().cycle().take(6) {
            let mut packet = socket.recv_one_timeout(PATIENCE).unwrap().unwrap().to_vec();
            assert_eq!(packet.len(), original.len());
            // The addresses and the ports.
            let flow = if original[12] == 0x81 { 26..62 } else { 26..38 };
            assert_eq!(packet[flow.clone()], original[flow]);
            if original[12] == 0x81 {
                assert!(packet.drain(12..16).eq([0x81, 0, 0, 7]));
            }
            let editor = Editor::new(&mut packet).unwrap();
            assert!(editor.protocol() == 17 && editor.has_valid_checksums());
        }
        tool.interrupt();
        tool.ends(0, &["leaving out 1 of the capture's 4 packets"]);
    });
}

#[test]
fn jumbo_frames_are_counted_whole() {
    Bed::bridged(1, |bed| {
        bed.on_tester("ip link set tx0 mtu 9000; ip link set rx0 mtu 9000");
        bed.on_device("ip link set in0 mtu 9000; ip link set out0 mtu 9000");
        start("--tx tx0 --rx rx0 --size 9018").ends(2, &["add --multi-buffer"]);
        let probe = Port::builder("rx0", Filter::none()).multi_buffer().open().map(drop);
        if let Err(error) = probe {
            return crate::rig::skip(error);
        }
        let result = through_device("--size 64,9018 --multi-buffer --batch 1 --count 500");
        assert_eq!(counts(&result), [500, 500, 0, 0, 0]);
    });
}

#[test]
fn mistakes_are_explained_before_anything_is_sent() {
    Rig::with(Mode::Native, |rig| {
        crate::rig::ip(&rig.near, "link add spare0 up type veth peer name down0");
        for (flags, code, words) in [
            ("--tx near0", 1, "has the address 198.18.0.1"),
            ("--tx spare0 --rx near0", 1, "--dst"),
            ("--tx down0", 1, "ip link set down0 up"),
            ("--tx absent0", 1, "no such interface"),
            ("--tx near0 --dst 198.18.0.1", 1, "an address of this host"),
            ("--tx spare0 --gateway 10.0.0.1", 1, "ip address add"),
            ("--tx near0 --pcap a.pcap", 1, "with --gateway or --dst-mac"),
            ("--rx near0", 2, "--tx"),
            ("--size 1519", 1, "at most 1518"),
            ("--size 64 --vlan 5", 2, "at least 68"),
            ("--search --count 5", 2, "cannot be used"),
            ("--chart rates.png", 2, ".svg"),
            ("--chart /absent/rates.svg", 1, "another path"),
            ("--pcap /absent", 1, "check the path"),
            ("--cores 1000", 1, "core 1000 does not exist"),
            ("--rx-cores 1000", 1, "core 1000 does not exist"),
            ("--cores 0-256", 2, "at most 256"),
        ] {
            start(flags).ends(code, &[words]);
        }
        assert_eq!(rig.far.received_packets().unwrap(), 0);
    });
}
