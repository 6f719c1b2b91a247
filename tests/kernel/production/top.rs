//! `xskit top`, on a process that does nothing for it.

use std::io::{BufRead, BufReader};
use std::process::Command;

use serde_json::{Value, json};
use xskit::{Action, Filter, Match, Port, SocketOptions};

use super::*;
use crate::rig::{kernel_socket, skip};
use crate::tool::xskit;

const ONCE: &str = "top -i near0 --once --interval 0.05";

fn report(command: &mut Command) -> Value {
    let (output, _) = Example::of(command.arg("--json")).finish(0);
    serde_json::from_str(&output).unwrap()
}

/// It has 64 packets in its RX ring and has dropped 36 more, and its filter has dropped 7.
fn overrun_port(rig: &Rig) -> Port {
    let filter = Filter::udp_port(PORT).rule(Match::destination_ports([9]), Action::Drop);
    let port = rig.port(filter).options(SocketOptions::new().rx_ring(64)).open().unwrap();
    let client = rig.client();
    for _ in 0..100 {
        client.send(&[0; 58]).unwrap();
    }
    for _ in 0..7 {
        client.send_to(&[], (rig.near.ipv4(), 9)).unwrap();
    }
    rig.assert_ping_works();
    port
}

#[track_caller]
fn assert_shows_the_overrun(report: &Value) -> &Value {
    let queue = &report["interfaces"][0]["queues"][0];
    assert_eq!((&queue["queue"], &queue["mode"]), (&json!(0), &json!("native")), "{report}");
    assert_eq!(queue["drops"]["rx_ring_full"], json!({ "total": 36, "per_second": 0.0 }));
    let processes = queue["processes"].as_array().unwrap();
    assert!(processes.iter().any(|process| process["id"] == std::process::id()));
    assert_eq!(queue["rings"]["rx"]["size"], 64);
    queue
}

#[test]
fn it_shows_rings_drops_rules_and_the_owner() {
    with_queues(1, |rig| {
        let _port = overrun_port(rig);
        let report = report(&mut xskit(ONCE));
        assert_eq!(assert_shows_the_overrun(&report)["rings"]["rx"]["used"], 64);
        let rules = report["interfaces"][0]["filters"][0]["rules"].as_array().unwrap().iter();
        let rules: Value = rules
            .map(|rule| json!([rule["rule"], rule["action"], rule["hits"]["total"]]))
            .collect();
        assert_eq!(
            rules.as_array().unwrap()[..2],
            [json!([0, "socket", 100]), json!([1, "drop", 7])]
        );
        assert_eq!(
            (&rules[2][0], &rules[2][1], &report["withheld"]),
            (&Value::Null, &json!("pass"), &json!([]))
        );

        let (text, _) = Example::of(&mut xskit("top --once --interval 0.05")).finish(0);
        assert!(text.starts_with("near0: XDP program") && text.contains("0/s of 36"), "{text}");
        let (_, complaint) = Example::of(&mut xskit("top -i none0 --once")).finish(1);
        assert!(complaint.contains("no such interface"), "{complaint}");
    });
}

#[test]
fn its_rates_add_up_to_what_was_sent() {
    with_queues(2, |rig| {
        let _server = Echo::start(&builder(rig));
        let mut top = xskit("top --json --interval 0.05").spawn().unwrap();
        let lines = BufReader::new(top.stdout.take().unwrap()).lines();
        let mut reports =
            lines.take(1200).map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        reports.next().unwrap();
        for _ in 0..200 {
            let client = kernel_socket(&rig.far, (rig.far.ipv4(), 0).into());
            client.send_to(&[0; 58], (rig.near.ipv4(), PORT)).unwrap();
            crate::rig::datagram(&client);
        }
        let mut sums = [0.0; 4];
        let has_all = reports.any(|report| {
            for queue in report["interfaces"][0]["queues"].as_array().unwrap() {
                let fields = ["rx_per_second", "tx_per_second"]
                    .map(|direction| ["packets", "bytes"].map(|unit| &queue[direction][unit]));
                for (sum, field) in sums.iter_mut().zip(fields.as_flattened()) {
                    *sum += field.as_f64().unwrap() * report["seconds"].as_f64().unwrap();
                }
            }
            sums.map(f64::round) == [200.0, 20_000.0, 200.0, 20_000.0]
        });
        top.kill().unwrap();
        top.wait().unwrap();
        assert!(has_all, "{sums:?}");
    });
}

#[test]
fn without_bpf_it_uses_sock_diag_and_says_what_is_missing() {
    with_queues(1, |rig| {
        let _port = overrun_port(rig);
        let mut command = Command::new("/usr/bin/setpriv");
        command.args(["--bounding-set=-bpf,-perfmon,-sys_admin", env!("CARGO_BIN_EXE_xskit")]);
        let report = report(command.args(ONCE.split(' ')));
        let reason = |at: usize| report["withheld"][at]["reason"].as_str().unwrap();
        assert!(
            reason(0).contains("CAP_PERFMON") && reason(1).contains("CAP_SYS_ADMIN"),
            "{report}"
        );
        if reason(0).contains("CONFIG_XDP_SOCKETS_DIAG") {
            assert_eq!(report["withheld"][0]["figures"], json!(["queues"]));
            return skip("this kernel has no sock_diag for AF_XDP");
        }
        let queue = assert_shows_the_overrun(&report);
        assert_eq!(
            [&queue["rings"]["rx"]["used"], &queue["rx_per_second"]["packets"]],
            [&Value::Null; 2]
        );
    });
}
