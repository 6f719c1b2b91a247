//! VLAN tags that would be stripped before XDP sees them.

use std::path::Path;
use std::process::Command;

use caps::Capability::CAP_SYS_ADMIN;
use tempfile::tempdir;
use xskit::testing::{Link, VethPair};
use xskit::{ErrorKind, Filter, Mode, Port};

use super::{bridge, spawn};
use crate::capture::{Tool, packets_in};
use crate::rig::{PATIENCE, Rig, ip, wait_until};
use crate::startup::{assert_fails, without};

in_every_mode!(capture_matches_and_writes_a_tag);

fn tagged(rig: &Rig, id: u8) -> Vec<u8> {
    let plain = rig.inbound(&[id; 18]);
    [&plain[..12], &[0x81, 0, 0, id], &plain[12..]].concat()
}

/// Gives what sends packets to the near end. Over veth they pass a bridge at the far end, which moves
/// each tag out of the packet's bytes, as a NIC does.
pub fn sender(rig: &Rig) -> impl Fn(&[Vec<u8>]) {
    let mut near = rig.near.clone();
    let mut far = rig.far.clone();
    if rig.mode != Mode::ZeroCopy {
        let feed = VethPair::builder().ipv4(false).near_end(rig.far.namespace(), "feed0");
        let feed = feed.build().unwrap();
        // The bridge would keep packets for its port's address.
        ip(&rig.far, "link set feed0 address 02:00:00:00:77:01");
        ip(&rig.far, "link set far0 address 02:00:00:00:77:02");
        ip(&rig.far, "link add switch0 type bridge mcast_snooping 0");
        ip(&rig.far, "link set switch0 addrgenmode none");
        for port in ["feed0", "far0"] {
            ip(&rig.far, &format!("link set {port} master switch0"));
        }
        ip(&rig.far, "link set switch0 up");
        near = feed.near().clone();
        far = feed.far().clone();
    }
    move |packets| Rig::between(near.clone(), far.clone(), Mode::Native).inject(packets)
}

fn offloads(link: &Link) -> String {
    let mut ethtool = Command::new("ethtool");
    ethtool.args(["-k", link.name()]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    let output = link.namespace().run(|| ethtool.output()).unwrap().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

fn capture_matches_and_writes_a_tag(rig: &Rig) {
    let send = sender(rig);
    let directory = tempdir().unwrap();
    let before = [offloads(&rig.near), offloads(&rig.far)];
    let line = "capture -w out --count 1";
    let mut tool = Tool::spawn(rig, directory.path(), line, Some("vlan 5")).ready();
    send(&[tagged(rig, 6), tagged(rig, 5)]);
    tool.ends(0, &[]);
    assert_eq!(packets_in(&directory.path().join("out")), [tagged(rig, 5)]);

    let vlan_lines = |all: &String| -> Vec<String> {
        all.lines().filter(|line| line.contains("vlan")).map(str::to_owned).collect()
    };
    let after = [offloads(&rig.near), offloads(&rig.far)];
    assert_eq!(after.each_ref().map(vlan_lines), before.each_ref().map(vlan_lines));
}

#[test]
fn l2fwd_keeps_a_packet_in_its_vlan() {
    Rig::with_veth(VethPair::builder().ipv4(false), Mode::Native, |rig| {
        let send = sender(rig);
        let right = VethPair::builder().ipv4(false).near_end(rig.near.namespace(), "right0");
        let right = right.build().unwrap();
        let open = || Port::builder(right.far().name(), Filter::all()).umem(rig.umem()).open();
        let mut far = right.far().namespace().run(open).unwrap().unwrap();
        let _tool = bridge(rig, "near0", "right0", "");

        let q_in_q = [&tagged(rig, 5)[..12], &[0x88, 0xa8, 0, 9], &tagged(rig, 5)[12..]].concat();
        for packet in [tagged(rig, 5), q_in_q] {
            send(std::slice::from_ref(&packet));
            let forwarded = far.sockets_mut()[0].recv_one_timeout(PATIENCE).unwrap().unwrap();
            assert_eq!(forwarded[..], packet);
        }
    });
}

#[test]
fn where_tags_cannot_be_kept_what_needs_them_is_refused() {
    Rig::with_veth(VethPair::builder().ipv4(false), Mode::Native, |rig| {
        ip(&rig.near, "link add top0 type bridge");
        ip(&rig.near, "link set top0 up");
        let right = VethPair::builder().ipv4(false).near_end(rig.near.namespace(), "port0");
        let _right = right.build().unwrap();
        ip(&rig.near, "link set port0 master top0");
        let top = Link::existing(rig.near.namespace().clone(), "top0").unwrap();
        let run = |line: &str, filter| {
            let line = format!("{line} --duration 0.01");
            Tool::spawn_on(&top, Mode::Generic, Path::new("/"), &line, filter)
        };
        let why = "the kernel strips them before a packet reaches this bridge";
        run("rxdrop", Some("vlan 5")).ends(1, &["asks for a VLAN", why]);
        run("l2fwd --to near0", None).ends(1, &["wrong VLAN", why, "--allow-stripped-tags"]);
        run("l2fwd --to near0 --allow-stripped-tags", None).ends(0, &[]);
        run("rxdrop --allow-stripped-tags", Some("vlan 5")).ends(0, &[]);
        run("l2fwd", None).ends(1, &["wrong VLAN", why, "--allow-stripped-tags"]);
        run("l2fwd --allow-stripped-tags", None).ends(0, &[]);
        run("capture", None).ends(1, &["recorded as untagged", why, "--allow-stripped-tags"]);
        run("capture --allow-stripped-tags", None).ends(0, &[]);
        run("rxdrop", None).ends(0, &["may come without their tags", why]);
    });
}

#[test]
fn a_veths_other_end_may_be_out_of_reach_or_in_the_same_namespace() {
    Rig::with(Mode::Native, |rig| {
        let device = rig.near.device().unwrap();
        let refused = without(&[CAP_SYS_ADMIN], || device.keep_vlan_tags());
        assert_fails(refused, ErrorKind::PermissionDenied, &["ethtool -K PEER txvlan off"]);

        ip(&rig.near, "link add one0 type veth peer name other0");
        let other = Link::existing(rig.near.namespace().clone(), "other0").unwrap();
        let one = xskit::Device::query("one0").unwrap();
        let kept = without(&[CAP_SYS_ADMIN], || one.keep_vlan_tags()).unwrap();
        assert!(offloads(&other).contains("tx-vlan-offload: off"));
        drop(kept);
        assert!(offloads(&other).contains("tx-vlan-offload: on"));
    });
}

/// A handle on the other end would keep its namespace, and so the pair.
#[test]
fn a_capture_ends_with_the_container_at_the_other_end() {
    Rig::with(Mode::Native, |rig| {
        let pair = VethPair::builder().ipv4(false).near_end(rig.near.namespace(), "guest0");
        let guest = pair.build().unwrap();
        let inside = Rig::between(guest.near().clone(), guest.far().clone(), Mode::Native);
        let mut tool = spawn(&inside, "capture", None).ready();
        assert!(offloads(guest.far()).contains("tx-vlan-offload: off"));
        drop(inside);
        drop(guest);
        wait_until("the pair is gone", || xskit::Device::query("guest0").is_err());
        tool.ends(1, &["deleted"]);
    });
}
