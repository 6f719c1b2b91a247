//! `xskit probe`, checked against what the library then really gets.

use std::process::Command;
use std::thread;

use caps::CapSet;
use serde_json::Value;
use xskit::testing::VethPair;
use xskit::umem::Hint;
use xskit::{Filter, Mode, Port, Program, SocketOptions};

use crate::process::limit_locked_memory;
use crate::rig::{Rig, in_own_process, skip};
use crate::tool::xskit;

in_driver_modes!(a_bind_shows_the_mode_and_leaves_nothing);

pub fn probe(arguments: &str) -> Value {
    let output = xskit(&format!("probe --json {arguments}")).output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && messages.is_empty(), "{messages}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_finds(part: &Value, id: &str, remedy: &str) {
    let is_it =
        |found: &Value| found["id"] == id && found["remedy"].as_str().unwrap().contains(remedy);
    assert!(part["findings"].as_array().unwrap().iter().any(is_it), "no {id} in {part:#}");
}

fn a_bind_shows_the_mode_and_leaves_nothing(rig: &Rig) {
    let report = probe("-i near0 --bind");
    let near = &report["interfaces"][0];
    assert!(near["ready"] == true && near["bound"] == true, "{report:#}");
    assert_eq!(near["mode"], rig.mode.to_string());
    assert_eq!(near["features"]["zero_copy"]["available"], rig.mode == Mode::ZeroCopy);
    rig.await_no_program();

    let port = || rig.port(Filter::none()).queues([0]).options(SocketOptions::new());
    let has = |name: &str| report["features"][name]["available"].as_bool();
    assert_eq!([has("af_xdp"), has("program"), has("busy_polling")], [Some(true); 3], "{report:#}");
    if rig.mode == Mode::Native {
        let budget = SocketOptions::new().tx_budget(64);
        assert_eq!(has("tx_budget"), Some(port().options(budget).open().is_ok()));
        assert_eq!(has("multi_buffer"), Some(port().multi_buffer().open().is_ok()));
        assert_eq!(has("rx_hash"), Some(port().hints([Hint::Hash]).open().is_ok()));
    }
}

#[test]
fn pitfalls_come_with_their_commands_and_nothing_is_touched() {
    Rig::with_veth(VethPair::builder().queues(2).mtu(3600), Mode::Generic, |rig| {
        let port = Port::builder("near0", Filter::none()).umem(rig.umem()).open().unwrap();
        let program = rig.near.device().unwrap().program_id();
        let report = probe("");
        let [lo, near] = &report["interfaces"].as_array().unwrap()[..] else { panic!("{report}") };
        assert_finds(&report, "other_sockets", "ss --xdp");
        assert_finds(lo, "frame_mtu", "ip link set lo mtu 3822");
        assert_finds(near, "native_mtu", "ip link set near0 mtu 3506");
        assert_finds(near, "program_attached", "bpftool link detach id");
        assert_finds(near, "offload", "ethtool -K PEER txvlan off");
        assert_finds(near, "several_queues", "bind them all");
        assert_finds(near, "address", "--filter");
        assert!(near["ready"] == false && near["bound"] == false && near["rx_queues"] == 2);
        assert_eq!(near["mode"], port.mode().to_string());
        assert_eq!(rig.near.device().unwrap().program_id(), program);

        drop(port);
        for end in [&rig.near, &rig.far] {
            end.set_mtu(3506).unwrap();
        }
        assert!(Program::builder(Filter::none()).attach("near0").unwrap().is_native());
    });
}

#[test]
fn without_privileges_it_says_what_it_could_not_find_out() {
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            rig.near.set_up(false).unwrap();
            limit_locked_memory(8 << 20);
            // Root regains at `exec` whatever is in the bounding set, which belongs to a thread.
            let powerless = || {
                caps::clear(None, CapSet::Bounding).unwrap();
                caps::clear(None, CapSet::Inheritable).unwrap();
                (probe("-i near0 --bind"), xskit("probe -i near0").output().unwrap().stdout)
            };
            let (report, text) = thread::spawn(powerless).join().unwrap();
            let near = &report["interfaces"][0];
            assert!(report["capabilities"] == Value::Array(Vec::new()) && near["ready"] == false);
            assert_eq!(report["memlock"], 8 << 20);
            assert_eq!(report["features"]["af_xdp"]["available"], true);
            assert_eq!(report["features"]["multi_buffer"]["available"], Value::Null);
            assert_finds(&report, "socket", "setcap");
            assert_finds(near, "bind", "setcap");
            assert_finds(near, "memlock", "ulimit -l");
            assert_finds(near, "down", "ip link set near0 up");
            let text = String::from_utf8(text).unwrap();
            assert!(text.contains("near0: not ready") && text.contains("CAP_SYS_ADMIN"), "{text}");
        });
    });
}

#[test]
fn control_characters_in_a_name_are_escaped() {
    Rig::with(Mode::Native, |rig| {
        let name = "a\u{1b}[2J\u{9b}";
        let _odd =
            VethPair::builder().ipv4(false).near_end(rig.near.namespace(), name).build().unwrap();
        for arguments in ["probe --udp-port 9", "probe --udp-port 9 --json"] {
            let output = String::from_utf8(xskit(arguments).output().unwrap().stdout).unwrap();
            assert!(output.contains("1b") && !output.contains(['\u{1b}', '\u{9b}']), "{output}");
        }
        assert_eq!(probe("")["interfaces"][2]["name"], name);
    });
}

#[test]
fn in_a_user_namespace_it_still_reads_the_interface() {
    Rig::with(Mode::Native, |_| {
        let mut unshare = Command::new("unshare");
        unshare.args(["-Ur", env!("CARGO_BIN_EXE_xskit"), "probe", "--json", "-i", "near0"]);
        let output = unshare.output().unwrap();
        if output.stderr.starts_with(b"unshare:") {
            return skip("it needs user namespaces");
        }
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_finds(&report, "program", "the host's root");
        assert_finds(&report["interfaces"][0], "offload", "ethtool -K near0");
        assert_eq!(report["features"]["busy_polling"]["available"], Value::Null);
    });
}
