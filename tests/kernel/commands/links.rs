//! Links that are not Ethernet, and links that refuse packets.

use std::fs;
use std::process::Output;

use serde_json::Value;
use tempfile::tempdir;
use xskit::{Filter, Mode, Port};

use super::spawn;
use crate::capture::{Tool, pcap_of};
use crate::rig::{Rig, ip, skip, try_command};
use crate::tool::xskit;

#[test]
fn without_an_ethernet_header_a_command_is_right_or_refuses() {
    Rig::with(Mode::Native, |rig| {
        if let Err(complaint) = try_command(rig.near.namespace(), "ip tuntap add tun0 mode tun") {
            return skip(complaint);
        }
        ip(&rig.near, "link set tun0 up");
        ip(&rig.near, "link set lo mtu 1500");
        let directory = tempdir().unwrap();
        fs::write(directory.path().join("trace"), pcap_of(&[rig.outbound(b"x")])).unwrap();
        let run =
            |line: &str| -> Output { xskit(line).current_dir(directory.path()).output().unwrap() };
        let assert_refused = |line: &str| {
            let output = run(line);
            let message = String::from_utf8_lossy(&output.stderr);
            assert_eq!(output.status.code(), Some(1), "{line}: {message}");
            assert!(message.contains("no Ethernet header"), "{line}: {message}");
        };
        for line in [
            "capture -i tun0 --duration 0.01 -w out",
            "rxdrop -i tun0 --duration 0.01 --filter udp",
            "l2fwd -i tun0 --duration 0.01",
            "l2fwd -i near0 --to tun0 --duration 0.01 --filter all",
            "txpush -i tun0 --count 1",
            "replay -i tun0 trace",
            "selftest --near tun0 --far lo",
        ] {
            assert_refused(line);
        }
        assert!(!directory.path().join("out").exists());
        // These read no header, or have one after all.
        for line in
            ["rxdrop -i tun0 --duration 0.01", "capture -i lo --duration 0.01 --take --filter udp"]
        {
            let output = run(&format!("{line} --mode generic"));
            assert!(output.status.success(), "{output:?}");
        }
    });
}

#[test]
fn dump_refuses_packets_without_an_ethernet_header() {
    Rig::with(Mode::Native, |rig| {
        if let Err(complaint) = try_command(rig.near.namespace(), "ip tuntap add tun0 mode tun") {
            return skip(complaint);
        }
        let _server = Port::builder("tun0", Filter::all()).dumpable(true).open().unwrap();
        let output = xskit("dump -i tun0 --duration 0.01").output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains("no Ethernet"), "{message}");
    });
}

/// A veth refuses what is over its other end's MTU.
#[test]
fn packets_that_the_device_refuses_are_not_counted_as_sent() {
    Rig::with(Mode::Generic, |rig| {
        rig.far.set_mtu(500).unwrap();
        let directory = tempdir().unwrap();
        let small = rig.outbound(&[0; 100]);
        let large = rig.outbound(&[0; 1000]);
        fs::write(directory.path().join("all"), pcap_of(&vec![large.clone(); 100])).unwrap();
        fs::write(directory.path().join("one"), pcap_of(&[small.clone(), large, small])).unwrap();
        for (line, sent, refused) in [
            ("replay all", 0, 100),
            ("replay one --pps 1k", 2, 1),
            ("txpush --size 1000 --count 1000", 0, 1000),
            ("txpush --size 1000 --count 20 --pps 1k", 0, 20),
        ] {
            let mut tool = Tool::spawn(rig, directory.path(), &format!("{line} --json"), None);
            let summary = tool.ends(1, &[&format!("the device refused {refused} of the packets")]);
            let summary: Value = serde_json::from_slice(&summary).unwrap();
            assert_eq!(summary["packets"], sent, "{line}");
            assert_eq!(summary["tx_dropped"], refused, "{line}");
        }

        let mut tool = spawn(rig, "l2fwd --count 1", Some("udp")).ready();
        rig.inject(&[rig.inbound(&[0; 1000])]);
        tool.ends(1, &["the device refused 1 of the packets"]);
    });
}
