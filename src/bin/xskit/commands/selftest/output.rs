//! The report, for people and for programs.

use serde_json::{Value, json};
use xskit::Device;

use super::checks::{Check, Trial, have_passed};
use super::series::Tally;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn json(kernel: &str, [near, far]: [&Device; 2], trials: &[Trial]) -> String {
    let interface = |device: &Device| {
        json!({
            "name": device.name(),
            "driver": device.driver(),
            "mtu": device.mtu(),
            "rx_queues": device.rx_queues(),
            "tx_queues": device.tx_queues(),
        })
    };
    let check = |Check { name, tally, failure, note }: &Check| {
        json!({
            "check": name,
            "passed": failure.is_none(),
            "sent": tally.sent,
            "received": tally.received,
            "damaged": tally.damaged,
            "repeated": tally.repeated,
            "failure": failure,
            "note": note,
        })
    };
    let trial = |Trial { mode, refusal, checks }: &Trial| {
        json!({
            "mode": mode.to_string(),
            "granted": refusal.is_none(),
            "refusal": refusal,
            "checks": checks.iter().map(check).collect::<Value>(),
        })
    };
    let report = json!({
        "version": VERSION,
        "kernel": kernel,
        "near": interface(near),
        "far": interface(far),
        "passed": have_passed(trials),
        "modes": trials.iter().map(trial).collect::<Value>(),
    });
    report.to_string()
}

pub fn text(kernel: &str, devices: [&Device; 2], trials: &[Trial]) -> String {
    let mut lines = vec![format!("xskit {VERSION} on Linux {kernel}")];
    for (end, device) in ["near", "far"].into_iter().zip(devices) {
        let (name, driver) = (device.name(), device.driver().unwrap_or("unnamed driver"));
        let (mtu, rx, tx) = (device.mtu(), device.rx_queues(), device.tx_queues());
        lines.push(format!("{end}: {name}, {driver}, MTU {mtu}, {rx} RX and {tx} TX queues"));
    }
    for Trial { mode, refusal, checks } in trials {
        lines.push(format!("\n{mode} mode"));
        lines.extend(refusal.iter().map(|why| format!("  not granted: {why}")));
        for Check { name, tally: Tally { sent, received, .. }, failure, note } in checks {
            let verdict = if failure.is_some() { "FAILED" } else { "ok" };
            let counts =
                if *sent > 0 { format!("{received} of {sent} arrived") } else { String::new() };
            lines.push(format!("  {name:<16}{verdict:<8}{counts}").trim_end().to_owned());
            lines.extend(failure.iter().chain(note).map(|line| format!("    {line}")));
        }
    }
    lines.push(format!("\n{}", if have_passed(trials) { "passed" } else { "FAILED" }));
    lines.join("\n")
}
