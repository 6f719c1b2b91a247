//! An interface's facts follow its settings, and its guards undo themselves.

use std::io::{self, Read};
use std::net::Ipv6Addr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use caps::{CapSet, Capability};
use netlink_packet_core::{NLA_F_NESTED, NLM_F_ACK, NLM_F_REQUEST};
use netlink_sys::protocols::NETLINK_GENERIC;
use xskit::device::{Features, Offload, ProgramMode};
use xskit::testing::{Link, VethPair};
use xskit::{Device, ErrorKind, Filter, Mode};

use crate::rig::{HEADERS, PATIENCE, Rig, kernel_socket, skip, wait_until};
use crate::startup::assert_fails;

const GROUP: [u8; 6] = [0x01, 0x00, 0x5e, 0x01, 0x02, 0x03];

in_every_mode!(the_attached_program_has_an_id_and_a_mode);
in_driver_modes!(features_agree_with_what_binds, guards_are_counted_and_end_on_drop);

/// Skips on a kernel that cannot tell, which only an old one may be.
fn features(link: &Link) -> Option<Features> {
    let device = link.device().unwrap();
    let features = link.namespace().run(|| device.features()).unwrap().unwrap();
    if features.is_none() {
        assert!(kernel() < [6, 3]);
        skip("this kernel does not report XDP features");
    }
    features
}

fn kernel() -> [u32; 2] {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    [(); 2].map(|()| numbers.next().unwrap().parse().unwrap())
}

/// The users of promiscuous mode and of [`GROUP`] at the near end.
fn users(rig: &Rig) -> (u32, u32) {
    let address = GROUP.map(|byte| format!("{byte:02x}")).concat();
    let table = fs::read_to_string("/proc/thread-self/net/dev_mcast").unwrap();
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let row = rows.find(|row| row[1] == rig.near.name() && row[4] == address);
    (rig.near.device().unwrap().promiscuity(), row.map_or(0, |row| row[2].parse().unwrap()))
}

fn offload(link: &Link, name: &str) -> Option<Offload> {
    let device = link.device().unwrap();
    let all = link.namespace().run(|| device.interfering_offloads()).unwrap().unwrap();
    all.into_iter().find(|offload| offload.name == name)
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Sends a generic netlink request, and gives the attributes of the answer.
fn request(family: u16, command: u8, attributes: &[u8]) -> Vec<u8> {
    let len = (20 + attributes.len() as u32).to_ne_bytes();
    let family = family.to_ne_bytes();
    let flags = (NLM_F_REQUEST | NLM_F_ACK).to_ne_bytes();
    let message = [&len[..], &family, &flags, &[0; 8], &[command, 1, 0, 0], attributes].concat();
    let socket = netlink_sys::Socket::new(NETLINK_GENERIC).unwrap();
    socket.send(&message, 0).unwrap();
    let (answer, _) = socket.recv_from_full().unwrap();
    let is_status = answer[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes();
    assert!(!is_status || answer[16..20] == [0; 4], "netlink refused: {:?}", &answer[16..20]);
    answer[20..].to_vec()
}

/// Does what `ethtool -K` does, given the kernel's name for the feature.
fn switch(link: &Link, feature: &str, on: bool) {
    const ETHTOOL_MSG_FEATURES_SET: u8 = 12;
    let _inside = link.namespace().enter().unwrap();
    let name = attribute(libc::CTRL_ATTR_FAMILY_NAME as u16, b"ethtool\0");
    let list = request(libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8, &name);
    let mut list = netlink_packet_core::NlasIterator::new(&list[..]).map(Result::unwrap);
    let id = list.find(|nla| nla.kind() == libc::CTRL_ATTR_FAMILY_ID as u16).unwrap();
    let family = u16::from_ne_bytes(id.value().try_into().unwrap());

    // The numbers are those of `ETHTOOL_A_FEATURES_*` and `ETHTOOL_A_BITSET_*` in `ethtool_netlink.h`.
    let nest = |kind, inner: &[u8]| attribute(kind | NLA_F_NESTED, inner);
    let header = nest(1, &attribute(1, &link.device().unwrap().index().to_ne_bytes()));
    let mut bit = attribute(2, format!("{feature}\0").as_bytes());
    if on {
        bit.extend(attribute(3, &[]));
    }
    let wanted = nest(3, &nest(3, &nest(1, &bit)));
    request(family, ETHTOOL_MSG_FEATURES_SET, &[header, wanted].concat());
}

fn the_attached_program_has_an_id_and_a_mode(rig: &Rig) {
    let attached = || {
        let device = rig.near.device().unwrap();
        (device.program_id().is_some(), device.program_mode())
    };
    assert_eq!(attached(), (false, None));
    let program = rig.program(Filter::none());
    let mode = if rig.mode == Mode::Generic { ProgramMode::Generic } else { ProgramMode::Native };
    assert_eq!(attached(), (true, Some(mode)));
    drop(program);
    wait_until("the program is gone", || attached() == (false, None));
}

fn features_agree_with_what_binds(rig: &Rig) {
    let Some(features) = features(&rig.near) else { return };
    let _bound = rig.socket();
    assert!(features.native && features.redirect, "{features:?}");
    assert_eq!(features.zero_copy, rig.mode == Mode::ZeroCopy);
    assert_eq!(features.zero_copy_max_pieces > 0, features.zero_copy);
}

#[test]
fn features_differ_by_driver_and_follow_its_state() {
    Rig::with(Mode::Native, |rig| {
        let Some(veth) = features(&rig.far) else { return };
        let loopback = Device::query("lo").unwrap().features().unwrap().unwrap();
        assert!(veth.multi_buffer && !loopback.multi_buffer && !loopback.native);
        assert!(!veth.tx_checksum && !veth.tx_timestamp && !veth.tx_launch_time);
        if kernel() >= [6, 8] {
            assert_eq!([veth.rx_timestamp, veth.rx_hash, veth.rx_vlan], [Some(true); 3]);
            assert_eq!(loopback.rx_hash, Some(false));
        }
        // A veth can send redirected packets only while its peer polls for them.
        assert!(!veth.redirect_target);
        let _program = rig.program(Filter::none());
        assert!(features(&rig.far).unwrap().redirect_target);
    });
}

#[test]
fn a_virtual_interface_has_no_numa_node() {
    Rig::with(Mode::Native, |rig| assert_eq!(rig.near.device().unwrap().numa_node(), None));
}

#[test]
fn offloads_are_reported_while_they_are_on() {
    Rig::with(Mode::Native, |rig| {
        for (feature, name) in [
            ("rx-vlan-hw-parse", "rxvlan"),
            ("rx-vlan-stag-hw-parse", "rx-vlan-stag-hw-parse"),
            ("rx-gro", "gro"),
            ("tx-tcp-segmentation", "tso"),
            ("tx-udp-segmentation", "tx-udp-segmentation"),
            ("tx-checksum-ip-generic", "tx"),
        ] {
            switch(&rig.near, feature, true);
            let found = offload(&rig.near, name).expect(name);
            let command = match name {
                "rxvlan" => "ethtool -K PEER txvlan off".to_owned(),
                "rx-vlan-stag-hw-parse" => "ethtool -K PEER tx-vlan-stag-hw-insert off".to_owned(),
                _ => format!("ethtool -K near0 {name} off"),
            };
            assert!(found.to_string().contains(&command), "{found}");
            assert_eq!(found.remedy, Some(command));
            switch(&rig.near, feature, false);
            assert_eq!(offload(&rig.near, name), None);
        }
        assert_eq!(rig.near.device().unwrap().interfering_offloads().unwrap(), []);
    });
}

#[test]
fn switching_off_the_reported_offload_finishes_checksums() {
    Rig::with(Mode::Generic, |rig| {
        let mut socket = rig.socket();
        let client = rig.client();
        let checksum = |packet: &[u8]| packet[HEADERS - 2..HEADERS].to_vec();
        let mut arrives_finished = || {
            client.send(b"payload").unwrap();
            let packet = socket.recv_one_timeout(PATIENCE).unwrap().unwrap();
            checksum(&packet) == checksum(&rig.inbound(b"payload"))
        };
        assert!(offload(&rig.far, "tx").is_some() && !arrives_finished());
        switch(&rig.far, "tx-checksum-ip-generic", false);
        assert!(offload(&rig.far, "tx").is_none() && arrives_finished());
    });
}

fn guards_are_counted_and_end_on_drop(rig: &Rig) {
    let device = rig.near.device().unwrap();
    let (before, _) = users(rig);
    let [first, second] = [(); 2].map(|()| device.promiscuous().unwrap());
    assert_eq!(users(rig), (before + 2, 0));
    let group = device.join_multicast(GROUP).unwrap();
    drop(first);
    assert_eq!(users(rig), (before + 1, 1));
    drop(second);
    assert_eq!(users(rig), (before, 1));
    drop(group);
    assert_eq!(users(rig), (before, 0));
}

#[test]
fn guards_end_with_a_killed_process() {
    const HOLDER: &str = "XSKIT_HOLD_GUARDS_ON";
    if let Ok(name) = env::var(HOLDER) {
        let device = Device::query(&name).unwrap();
        let _guards = (device.promiscuous().unwrap(), device.join_multicast(GROUP).unwrap());
        // The pipe closes if the test fails, so the holder never outlives it.
        io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    Rig::with(Mode::Native, |rig| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap()]).env(HOLDER, rig.near.name());
        let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        let _open = holder.stdin.take();
        wait_until("the holder has both guards", || users(rig) == (1, 1));
        holder.kill().unwrap();
        assert_eq!(holder.wait().unwrap().signal(), Some(libc::SIGKILL));
        wait_until("both have ended", || users(rig) == (0, 0));
    });
}

#[test]
fn a_refused_guard_names_the_cause() {
    Rig::with(Mode::Native, |rig| {
        let device = rig.near.device().unwrap();
        assert_fails(device.join_multicast(rig.far.mac()), ErrorKind::InvalidInput, &["unicast"]);
        caps::drop(None, CapSet::Effective, Capability::CAP_NET_RAW).unwrap();
        let refused = device.promiscuous();
        caps::raise(None, CapSet::Effective, Capability::CAP_NET_RAW).unwrap();
        assert_fails(refused, ErrorKind::PermissionDenied, &["near0", "CAP_NET_RAW"]);
        assert_eq!(users(rig), (0, 0));
    });
}

#[test]
fn a_device_out_of_reach_is_not_mistaken_for_another() {
    Rig::with(Mode::Native, |rig| {
        // The near namespace has an interface of the same name and index.
        let foreign = rig.far.namespace().run(|| Device::query("lo")).unwrap().unwrap();
        let deleted = rig.near.device().unwrap();
        let _outlives_its_interface = deleted.promiscuous().unwrap();
        rig.near.delete().unwrap();
        for (device, kind, word) in [
            (foreign, ErrorKind::NoSuchDevice, "namespace"),
            (deleted, ErrorKind::DeviceGone, "deleted"),
        ] {
            assert_fails(device.features(), kind, &[word]);
            assert_fails(device.interfering_offloads(), kind, &[word]);
            assert_fails(device.promiscuous(), kind, &[word]);
            assert_fails(device.join_multicast(GROUP), kind, &[word]);
        }
    });
}

#[test]
fn a_test_link_receives_at_a_new_ipv6_address_at_once() {
    Rig::with_veth(VethPair::builder().ipv6(true), Mode::Native, |rig| {
        let server = std::net::UdpSocket::bind("[::]:0").unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        let port = server.local_addr().unwrap().port();
        let client = kernel_socket(&rig.far, (rig.far.ipv6(), 0).into());
        for host in 10..200_u16 {
            let network = rig.near.ipv6().to_bits() & !0xffff;
            let address = Ipv6Addr::from_bits(network | u128::from(host));
            rig.far.set_neighbour(address.into(), rig.near.mac()).unwrap();
            rig.near.add_address(address.into()).unwrap();
            client.send_to(b"at once", (address, port)).unwrap();
            server.recv(&mut [0; 8]).unwrap();
        }
    });
}

#[test]
fn a_test_link_can_finish_its_checksums() {
    Rig::with_veth(VethPair::builder().unfinished_checksums(false), Mode::Native, |rig| {
        let mut socket = rig.socket();
        rig.client().send(b"whole").unwrap();
        let packet = socket.recv_one_timeout(PATIENCE).unwrap().unwrap();
        assert_eq!(packet[34..], rig.inbound(b"whole")[34..]);
    });
}
