//! The host stays reachable.

use std::net::{IpAddr, TcpListener, TcpStream};

use xskit::Mode;
use xskit::testing::{Link, VethPair};

use super::spawn;
use crate::filters::Sample;
use crate::rig::{PATIENCE, Rig, ip, skip, try_command};
use crate::tool::xskit;

const RECEIVERS: [&str; 3] = ["capture", "rxdrop", "l2fwd"];

/// Runs `test` with the near end's addresses on `top0`, which `lines` make on top of `near0`.
fn with_stack(lines: &[&str], test: impl FnOnce(&Rig)) {
    Rig::with_veth(VethPair::builder().ipv4(false), Mode::Native, |rig| {
        for line in lines {
            if let Err(complaint) = try_command(rig.near.namespace(), &format!("ip link {line}")) {
                return skip(complaint);
            }
        }
        ip(&rig.near, &format!("address add {}/24 dev top0", rig.near.ipv4()));
        ip(&rig.near, "link set top0 up");
        rig.far.add_address(rig.far.ipv4().into()).unwrap();
        test(rig);
    });
}

const BRIDGE: [&str; 2] = ["add top0 type bridge", "set near0 master top0"];

fn assert_refused(rig: &Rig, why: &str) {
    for command in RECEIVERS {
        spawn(rig, &format!("{command} --duration 0.1"), None).ends(1, &[why, "--filter all"]);
    }
}

/// Connects to port 22, after both ends have forgotten each other's Ethernet address.
fn assert_ssh_connects(rig: &Rig, address: IpAddr) {
    let forget = |end: &Link| ip(end, "neighbour flush nud all");
    forget(&rig.near);
    forget(&rig.far);
    let server = TcpListener::bind((address, 22)).unwrap();
    let connect = || TcpStream::connect_timeout(&server.local_addr().unwrap(), PATIENCE);
    rig.far.namespace().run(connect).unwrap().expect("a connection");
}

#[test]
fn a_bridges_port_is_not_taken_whole() {
    with_stack(&BRIDGE, |rig| assert_refused(rig, "near0 belongs to top0"));
}

#[test]
fn the_parent_of_an_interface_with_an_address_is_not_taken_whole() {
    with_stack(&["add top0 link near0 type macvlan"], |rig| {
        let why = "near0 carries top0, which has the address";
        assert_refused(rig, why);
        let selftest = xskit("selftest --near near0 --far lo").output().unwrap();
        assert!(String::from_utf8_lossy(&selftest.stderr).contains(why), "{selftest:?}");
    });
}

#[test]
fn a_wide_filter_on_a_bridges_port_leaves_ssh_and_arp() {
    with_stack(&BRIDGE, |rig| {
        for (command, filter) in [("capture", "not port 22"), ("rxdrop", "tcp or arp")] {
            let mut tool = spawn(rig, command, Some(filter)).ready();
            assert_ssh_connects(rig, rig.near.ipv4().into());
            tool.interrupt();
            tool.ends(0, &["stay with the kernel", "--take-management"]);
        }
    });
}

#[test]
fn a_wide_filter_leaves_neighbour_discovery() {
    Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, |rig| {
        let _tool = spawn(rig, "l2fwd", Some("not port 22")).ready();
        assert_ssh_connects(rig, rig.near.ipv6().into());
    });
}

#[test]
fn only_the_hosts_own_needs_are_left_and_only_unless_asked_for() {
    Rig::with(Mode::Native, |rig| {
        let ssh_to = |address: &str| {
            Sample::udp("192.0.2.1", address, [1024, 22]).but(|sample| sample.protocol = 6)
        };
        let needed = [
            ssh_to(&rig.near.ipv4().to_string()),
            Sample::v4(0).but(|sample| sample.ether_type = Some(0x0806)),
            Sample::v4(68).bytes(),
            Sample::v4(0).but(|sample| sample.macs[0] = [0x01, 0x80, 0xc2, 0, 0, 2]),
        ];
        for (more, filter, taken) in
            [("", "not icmp", 1), ("--take-management", "not icmp", 5), ("", "all", 5)]
        {
            // It ends early if it takes too many, and then misses the last packet.
            let line = format!("capture --count {taken} {more}");
            let mut tool = spawn(rig, &line, Some(filter)).ready();
            rig.inject(&[&needed[..], &[ssh_to("192.0.2.2")]].concat());
            let lines = String::from_utf8(tool.ends(0, &[])).unwrap();
            assert!(lines.lines().last().unwrap().contains("> 192.0.2.2"), "{lines}");
        }
    });
}

#[test]
fn a_spare_interface_gives_all_that_matches() {
    Rig::with_veth(VethPair::builder().ipv4(false), Mode::Native, |rig| {
        let mut tool = spawn(rig, "rxdrop --count 1 --json", Some("arp")).ready();
        rig.inject(&[Sample::v4(0).but(|sample| sample.ether_type = Some(0x0806))]);
        assert_eq!(tool.summary()["packets"], 1);
    });
}
