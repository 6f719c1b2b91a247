//! Every field of every `--json` report, with its type, from real runs. Scripts depend on these, so a field is
//! added here with its documentation, and is never taken out.

use std::collections::BTreeSet;
use std::{fs, thread};

use caps::CapSet;
use serde_json::Value;
use tempfile::tempdir;
use xskit::{Filter, Mode};

use crate::capture::{Tool, pcap_of};
use crate::rig::{PORT, Rig, skip, try_script};
use crate::tool::xskit;

/// Each row is the path of some objects and all their fields. In a path, `*` is each element of a list or
/// each value of an object. A field's type is `text`, `int`, `float`, `bool`, `list` or `object`, and `?`
/// allows null.
type Shape = [(&'static str, &'static str)];

const SUMMARY: &Shape = &[(
    "",
    "workload:text interface:text queues:int mode:text packets:int seconds:float mpps:float \
     rx_dropped:int rx_ring_full:int rx_fill_empty:int rx_invalid:int tx_dropped:int tx_invalid:int \
     unclaimed:int",
)];

const FEATURE: &str = "available:bool? reason:text?";
const FINDING: &str = "id:text severity:text problem:text remedy:text";
const PROBE: &Shape = &[
    (
        "",
        "kernel:text capabilities:list memlock:int? features:object findings:list interfaces:list",
    ),
    (
        "features",
        "af_xdp:object program:object multi_buffer:object tx_budget:object rx_metadata:object \
         tx_metadata:object rx_hash:object rx_timestamp:object rx_vlan:object busy_polling:object",
    ),
    ("features.*", FEATURE),
    ("findings.*", FINDING),
    (
        "interfaces.*",
        "name:text driver:text? mtu:int rx_queues:int tx_queues:int ready:bool mode:text? bound:bool \
         features:object findings:list placement:list udp:object",
    ),
    (
        "interfaces.*.features",
        "native:object zero_copy:object native_multi_buffer:object zero_copy_multi_buffer:object \
         rx_hash:object rx_timestamp:object rx_vlan:object tx_checksum:object tx_timestamp:object \
         tx_launch_time:object busy_polling:object",
    ),
    ("interfaces.*.features.*", FEATURE),
    ("interfaces.*.findings.*", FINDING),
    (
        "interfaces.*.placement.*",
        "queue:int interrupt:int? interrupt_core:int? worker_core:int? node:int?",
    ),
    ("interfaces.*.udp", "port:int fast_path:bool obstacles:list commands:list"),
];
const PROBE_OBSTACLES: &Shape = &[("interfaces.*.udp.obstacles.*", "reason:text remedy:text")];

const COUNT: &str = "total:int per_second:float";
const RATE: &str = "packets:float? bytes:float?";
const TOP: &Shape = &[
    ("", "seconds:float withheld:list interfaces:list"),
    ("interfaces.*", "name:text program_id:int? queues:list filters:list"),
    (
        "interfaces.*.queues.*",
        "queue:int mode:text sockets:int processes:list rx_per_second:object tx_per_second:object \
         drops:object rx_fill_empty:object rings:object",
    ),
    ("interfaces.*.queues.*.processes.*", "id:int name:text?"),
    ("interfaces.*.queues.*.rx_per_second", RATE),
    ("interfaces.*.queues.*.tx_per_second", RATE),
    (
        "interfaces.*.queues.*.drops",
        "rx_ring_full:object rx_dropped:object rx_invalid:object tx_invalid:object",
    ),
    ("interfaces.*.queues.*.drops.*", COUNT),
    ("interfaces.*.queues.*.rx_fill_empty", COUNT),
    ("interfaces.*.queues.*.rings", "rx:object tx:object fill:object comp:object"),
    ("interfaces.*.queues.*.rings.*", "used:int? size:int"),
    ("interfaces.*.filters.*", "program_id:int unclaimed:object rules:list"),
    ("interfaces.*.filters.*.unclaimed", COUNT),
    ("interfaces.*.filters.*.rules.*", "rule:int? action:text? hits:object"),
    ("interfaces.*.filters.*.rules.*.hits", COUNT),
];

const TOP_WITHHELD: &Shape = &[("withheld.*", "figures:list reason:text")];

const CABLE_END: &str = "name:text driver:text? mtu:int rx_queues:int tx_queues:int";
const SELFTEST: &Shape = &[
    ("", "version:text kernel:text passed:bool near:object far:object modes:list"),
    ("near", CABLE_END),
    ("far", CABLE_END),
    ("modes.*", "mode:text granted:bool refusal:text? checks:list"),
    (
        "modes.*.checks.*",
        "check:text passed:bool failure:text? note:text? sent:int received:int damaged:int repeated:int",
    ),
];

fn values_at<'a>(report: &'a Value, path: &str) -> Vec<&'a Value> {
    let mut values = vec![report];
    for step in path.split_terminator('.') {
        let mut next = Vec::new();
        for value in values {
            match (step, value) {
                ("*", Value::Array(elements)) => next.extend(elements),
                ("*", Value::Object(fields)) => next.extend(fields.values()),
                _ => next.push(&value[step]),
            }
        }
        values = next;
    }
    values
}

fn has_type(value: &Value, name: &str) -> bool {
    let found = match value {
        Value::Null => return name.ends_with('?'),
        Value::Bool(_) => "bool",
        Value::Number(number) if number.is_f64() => "float",
        Value::Number(_) => "int",
        Value::String(_) => "text",
        Value::Array(_) => "list",
        Value::Object(_) => "object",
    };
    found == name.trim_end_matches('?')
}

/// The run must have given at least one object for each row.
#[track_caller]
fn assert_shape(report: &Value, shape: &Shape) {
    for (path, fields) in shape {
        let objects = values_at(report, path);
        assert!(!objects.is_empty(), "nothing at `{path}` in {report:#}");
        for object in objects {
            let mut names: BTreeSet<_> =
                object.as_object().expect(path).keys().map(String::as_str).collect();
            for field in fields.split(' ') {
                let (name, kind) = field.split_once(':').unwrap();
                let is_right = names.remove(name) && has_type(&object[name], kind);
                assert!(is_right, "`{path}` lacks {field}: {object}");
            }
            assert!(names.is_empty(), "`{path}` has fields that are not listed here: {names:?}");
        }
    }
}

fn report_of(line: &str) -> Value {
    let output = xskit(&format!("{line} --json")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn a_summary_has_its_fields() {
    Rig::with(Mode::Native, |rig| {
        let directory = tempdir().unwrap();
        fs::write(directory.path().join("trace"), pcap_of(&[rig.outbound(b"x")])).unwrap();
        for (workload, more) in [
            ("rxdrop", "--count 0 --filter udp"),
            ("l2fwd", "--count 0 --filter udp"),
            ("txpush", "--count 1"),
            ("replay", "trace"),
        ] {
            let line = format!("{workload} {more} --json");
            let summary = Tool::spawn(rig, directory.path(), &line, None).summary();
            assert_shape(&summary, SUMMARY);
            assert_eq!(summary["workload"], workload);
            assert_eq!(summary["interface"], "near0");
            assert_eq!(summary["mode"], "native");
            assert_eq!(summary["queues"], 1);
        }
    });
}

#[test]
fn probe_has_its_fields() {
    Rig::with(Mode::Native, |rig| {
        // An open socket gives the host a finding.
        let _port = rig.port(Filter::none()).open().unwrap();
        let line = format!("probe --udp-port {PORT}");
        let report = report_of(&line);
        assert_shape(&report, PROBE);
        for severity in values_at(&report, "interfaces.*.findings.*.severity") {
            assert!(matches!(severity.as_str(), Some("error" | "warning" | "note")), "{severity}");
        }

        // A firewall that drops everything is an obstacle.
        let rules = "nft add table ip t && \
                     nft add chain ip t c '{ type filter hook input priority 0; policy drop; }'";
        if let Err(complaint) = try_script(rig.near.namespace(), rules) {
            return skip(complaint);
        }
        assert_shape(&report_of(&line), PROBE_OBSTACLES);
    });
}

#[test]
fn top_has_its_fields() {
    Rig::with(Mode::Native, |rig| {
        let _port = rig.port(Filter::udp_port(PORT)).open().unwrap();
        assert_shape(&report_of("top --once --interval 0.01"), TOP);

        // Nothing is withheld from root. It regains at `exec` what is in its thread's bounding set.
        let powerless = || {
            caps::clear(None, CapSet::Bounding).unwrap();
            caps::clear(None, CapSet::Inheritable).unwrap();
            report_of("top --once --interval 0.01")
        };
        assert_shape(&thread::spawn(powerless).join().unwrap(), TOP_WITHHELD);
    });
}

#[test]
fn selftest_has_its_fields() {
    Rig::with(Mode::Native, |_| {
        let report = report_of("selftest");
        assert_shape(&report, SELFTEST);
        assert_eq!(values_at(&report, "modes.*.mode"), ["generic", "native", "zero-copy"]);
        let checks = ["sizes", "queues", "burst", "stalled_reader", "reopen", "frames"];
        assert_eq!(values_at(&report["modes"][0], "checks.*.check"), checks);
    });
}
