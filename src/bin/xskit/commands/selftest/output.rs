//! The report, for people and for programs.

use serde_json::{Value, json};
use xskit::Device;

use super::checks::{CheckOutcome, ModeOutcome, have_passed};
use super::series::PacketCounts;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn json(kernel: &str, [near, far]: [&Device; 2], outcomes: &[ModeOutcome]) -> String {
    let interface = |device: &Device| {
        json!({
            "name": device.name(),
            "driver": device.driver(),
            "mtu": device.mtu(),
            "rx_queues": device.rx_queues(),
            "tx_queues": device.tx_queues(),
        })
    };
    let check = |CheckOutcome { name, counts, failure, note }: &CheckOutcome| {
        json!({
            "check": name,
            "passed": failure.is_none(),
            "sent": counts.sent,
            "received": counts.received,
            "damaged": counts.damaged,
            "repeated": counts.repeated,
            "failure": failure,
            "note": note,
        })
    };
    let outcome = |ModeOutcome { mode, refusal, checks }: &ModeOutcome| {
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
        "passed": have_passed(outcomes),
        "modes": outcomes.iter().map(outcome).collect::<Value>(),
    });
    report.to_string()
}

pub fn text(kernel: &str, devices: [&Device; 2], outcomes: &[ModeOutcome]) -> String {
    let mut lines = vec![format!("xskit {VERSION} on Linux {kernel}")];
    for (end, device) in ["near", "far"].into_iter().zip(devices) {
        let name = device.name();
        let driver = device.driver().unwrap_or("unnamed driver");
        let mtu = device.mtu();
        let rx = device.rx_queues();
        let tx = device.tx_queues();
        lines.push(format!("{end}: {name}, {driver}, MTU {mtu}, {rx} RX and {tx} TX queues"));
    }
    for ModeOutcome { mode, refusal, checks } in outcomes {
        lines.push(format!("\n{mode} mode"));
        if let Some(why) = refusal {
            lines.push(format!("  not granted: {why}"));
        }
        for CheckOutcome { name, counts: PacketCounts { sent, received, .. }, failure, note } in
            checks
        {
            let verdict = if failure.is_some() { "FAILED" } else { "ok" };
            let arrived =
                if *sent > 0 { format!("{received} of {sent} arrived") } else { String::new() };
            lines.push(format!("  {name:<16}{verdict:<8}{arrived}").trim_end().to_owned());
            for remark in [failure, note].into_iter().flatten() {
                lines.push(format!("    {remark}"));
            }
        }
    }
    lines.push(format!("\n{}", if have_passed(outcomes) { "passed" } else { "FAILED" }));
    lines.join("\n")
}
