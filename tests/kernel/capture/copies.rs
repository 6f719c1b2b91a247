//! `xskit capture` on an interface that the host uses.

use std::path::Path;

use xskit::Mode;
use xskit::packet::udp;
use xskit::testing::VethPair;

use super::{Tool, packets_in};
use crate::beside::{can_copy, echo_by_tcp, has_private_interface, output_of, random_bytes};
use crate::rig::{PORT, Rig, datagram, kernel_socket, wait_until};
use crate::tool::xskit;

fn capture(directory: &Path, more: &str) -> Tool {
    Tool::start(xskit(&format!("capture -i near0 -w out {more}")).current_dir(directory)).ready()
}

#[test]
fn it_copies_both_directions_with_or_without_a_filter() {
    Rig::with_veth(VethPair::builder().queues(2), Mode::Native, |rig| {
        if !can_copy(rig) {
            let directory = tempfile::tempdir().unwrap();
            capture(directory.path(), "").ends(1, &["6.6", "--take"]);
            return;
        }
        rig.near.set_mtu(9000).unwrap();
        rig.far.set_mtu(9000).unwrap();
        let client = rig.client();
        let server = kernel_socket(&rig.near, (rig.near.ipv4(), PORT).into());
        for (more, pings) in [("--count 4", 2), ("--count 2 --filter udp", 0)] {
            let directory = tempfile::tempdir().unwrap();
            let mut tool = capture(directory.path(), more);
            rig.assert_ping_works();
            client.send(b"question").unwrap();
            assert_eq!(datagram(&server), b"question");
            server.send_to(&[7; 8000], client.local_addr().unwrap()).unwrap();
            assert_eq!(client.recv(&mut [0; 9000]).unwrap(), 8000);
            tool.ends(0, &["copies of both directions", "stay with the kernel", " 0 dropped"]);
            let packets = packets_in(&directory.path().join("out"));
            let datagrams = packets.iter().filter_map(|packet| udp::parse(packet).ok());
            assert!(datagrams.map(|datagram| datagram.payload.len()).eq([8, 8000]));
            assert_eq!(packets.len(), pings + 2);
            assert!(!has_private_interface(rig));
        }
    });
}

#[test]
fn the_host_goes_on_while_it_is_stopped_and_nothing_is_left_when_it_is_killed() {
    Rig::with(Mode::Native, |rig| {
        if !can_copy(rig) {
            return;
        }
        let directory = tempfile::tempdir().unwrap();
        let state = || output_of(rig.near.namespace(), "ip -d link; tc qdisc; ethtool -k near0");
        let before = state();
        let tool = capture(directory.path(), "");
        assert_eq!((rig.near.device().unwrap().program_id(), tcx_programs(rig)), (None, 2));
        let bytes = random_bytes(8 << 20);
        let transfer = || {
            echo_by_tcp(
                rig.far.namespace(),
                rig.near.namespace(),
                (rig.near.ipv4(), 0).into(),
                &bytes,
            );
        };
        tool.while_stopped(transfer);
        drop(tool);
        transfer();
        wait_until("all is as before", || state() == before && tcx_programs(rig) == 0);
    });
}

#[expect(unsafe_code, reason = "no wrapper has this call, and old tools do not know tcx")]
fn tcx_programs(rig: &Rig) -> u32 {
    use libbpf_rs::libbpf_sys::{BPF_TCX_EGRESS, BPF_TCX_INGRESS, bpf_prog_query};
    let index = rig.near.device().unwrap().index().cast_signed();
    let mut total = 0;
    for hook in [BPF_TCX_INGRESS, BPF_TCX_EGRESS] {
        let mut count = 0;
        let none = std::ptr::null_mut();
        // SAFETY: libbpf takes null for the flags and for a list of no ids, and writes only `count`.
        assert_eq!(unsafe { bpf_prog_query(index, hook, 0, none, none, &raw mut count) }, 0);
        total += count;
    }
    total
}

#[test]
fn it_takes_where_the_host_has_no_use_for_the_interface_and_never_takes_unasked() {
    let directory = tempfile::tempdir().unwrap();
    Rig::with_veth(VethPair::builder().ipv4(false), Mode::Native, |_| {
        capture(directory.path(), "--duration 0.01").ends(0, &["do not reach the kernel"]);
    });
    Rig::with(Mode::Native, |_| {
        for flag in ["--queue=0", "--zero-copy", "--timestamps=nic"] {
            capture(directory.path(), &format!("--filter udp {flag}")).ends(1, &["add --take"]);
        }
        capture(directory.path(), "--take").ends(1, &["would cut the host off"]);
        for flag in ["--take", "--take-management"] {
            let more = format!("--duration 0.01 --filter udp {flag}");
            capture(directory.path(), &more).ends(0, &["do not reach the kernel"]);
        }
    });
}
