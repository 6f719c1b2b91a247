//! `xskit selftest`, on working and on broken cables.

use serde_json::Value;
use xskit::testing::Link;
use xskit::{Action, Filter, Match, Mode, Program};

use crate::remedies::apply;
use crate::rig::{Rig, guest_namespace, ip, skip, try_command};
use crate::tool::xskit;

/// The report, if there is one, and what it says on standard error.
fn selftest(arguments: &str) -> (Value, String) {
    let output = xskit(&format!("selftest --json {arguments}")).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    assert_eq!(output.status.success(), report["passed"] == true, "{report:#}");
    (report, String::from_utf8(output.stderr).unwrap())
}

/// How many checks ran in each mode.
#[track_caller]
fn passed_checks(arguments: &str) -> Vec<usize> {
    let (report, messages) = selftest(arguments);
    assert_eq!(report["passed"], true, "{report:#}\n{messages}");
    let modes = report["modes"].as_array().unwrap().iter();
    modes.map(|mode| mode["checks"].as_array().unwrap().len()).collect()
}

/// Makes a veth pair with both ends in the namespace of `link`.
fn add_pair(link: &Link, [one, other]: [&str; 2], mtu: u32) {
    ip(link, &format!("link add {one} mtu {mtu} type veth peer name {other} mtu {mtu}"));
    for end in [one, other] {
        ip(link, &format!("link set {end} up"));
    }
}

#[test]
fn with_no_arguments_it_tries_a_veth_pair() {
    Rig::with(Mode::Native, |_| {
        let output = xskit("selftest").output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success() && text.ends_with("\npassed\n"), "{text}");
        assert_eq!(text.matches("ok      2910 of 2910 arrived").count(), 2, "{text}");
        assert!(text.contains("not granted: the veth driver has no zero-copy"), "{text}");
        // Only in native mode does a veth receive on the queue that its peer sent on.
        let (generic, native) = text.split_once("native mode").unwrap();
        assert!(generic.contains("queues [1]") && !native.contains("steered"), "{text}");
    });
}

#[test]
fn jumbo_frames_are_tried_where_the_mtu_allows() {
    Rig::with(Mode::Native, |rig| {
        if rig.port(Filter::none()).multi_buffer().open().is_err() {
            return skip("it needs multi-buffer");
        }
        add_pair(&rig.near, ["one0", "other0"], 9000);
        assert_eq!(passed_checks("--near one0 --far other0"), [6, 6, 0]);
    });
}

#[test]
fn an_interface_in_use_is_refused_until_the_remedy_is_applied() {
    Rig::with(Mode::Native, |rig| {
        add_pair(&rig.near, ["one0", "other0"], 1500);
        ip(&rig.near, "address add 198.19.0.1/24 dev other0");
        ip(&rig.near, "link set one0 down");
        ip(&rig.near, "link add bridge0 type bridge");
        ip(&rig.near, "link set one0 master bridge0");
        for words in ["switched off", "belong to bridge0", "has the address 198.19.0.1"] {
            let (report, message) = selftest("--near one0 --far other0");
            assert!(report.is_null() && message.contains(words), "{message}");
            apply(rig, &message);
        }
        assert_eq!(passed_checks("--near one0 --far other0"), [6, 6, 0]);
    });
}

#[test]
fn a_cable_that_loses_one_packet_fails() {
    Rig::with(Mode::Native, |rig| {
        add_pair(&rig.near, ["one0", "wire0"], 1500);
        add_pair(&rig.near, ["other0", "wire1"], 1500);
        let forward = |from: &str, to: &str| {
            let filter = Filter::none()
                .rule("udp src port 2400".parse::<Match>().unwrap(), Action::Drop)
                .otherwise(Action::Redirect(to.to_owned()));
            Program::builder(filter).native(xskit::Want::Never).attach(from).unwrap()
        };
        let _cable = [forward("wire0", "wire1"), forward("wire1", "wire0")];
        let (report, _) = selftest("--near one0 --far other0");
        let sizes = &report["modes"][0]["checks"][0];
        assert!(report["passed"] == false && sizes["received"] == 1454, "{report:#}");
        assert_eq!(sizes["failure"], "1 of 1455 packets to be sent were lost");
    });
}

mod a_nic_passes_in_every_mode {
    use super::*;

    #[test]
    fn zero_copy() {
        let Some(namespace) = guest_namespace("loop") else { return };
        for end in ["one0", "other0"] {
            try_command(&namespace, &format!("ip link set {end} up")).unwrap();
        }
        let _inside = namespace.enter().unwrap();
        assert_eq!(passed_checks("--near one0 --far other0"), [6, 6, 6]);
    }
}
