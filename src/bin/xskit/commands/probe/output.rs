//! The report, for people and for programs.

use serde_json::{Value, json};
use xskit::net::Obstacle;
use xskit::placement::Place;

use super::answer::{Availability, FeatureList, Finding, is_clear};
use super::host::HostProbe;
use super::interface::{InterfaceProbe, UdpPort};
use crate::support::report::escape_text;

fn is_ready(host: &HostProbe, interface: &InterfaceProbe<'_>) -> bool {
    is_clear(&host.findings) && is_clear(&interface.findings)
}

pub fn json(host: &HostProbe, interfaces: &[InterfaceProbe<'_>]) -> String {
    let interfaces = interfaces.iter().map(|interface| {
        let device = interface.device;
        json!({
            "name": device.name(),
            "driver": device.driver(),
            "mtu": device.mtu(),
            "rx_queues": device.rx_queues(),
            "tx_queues": device.tx_queues(),
            "ready": is_ready(host, interface),
            "mode": interface.mode.map(|mode| mode.to_string()),
            "bound": interface.bound,
            "features": features_json(&interface.features),
            "findings": findings_json(&interface.findings),
            "placement": interface.places.iter().map(place_json).collect::<Value>(),
            "udp": interface.udp.as_ref().map(|udp| udp_json(udp, is_ready(host, interface))),
        })
    });
    let report = json!({
        "kernel": host.kernel,
        "capabilities": host.capabilities,
        "memlock": host.memlock,
        "features": features_json(&host.features),
        "findings": findings_json(&host.findings),
        "interfaces": interfaces.collect::<Value>(),
    });
    report.to_string()
}

fn place_json(place: &Place) -> Value {
    json!({
        "queue": place.queue,
        "interrupt": place.interrupt.map(|interrupt| interrupt.number),
        "interrupt_core": place.interrupt.and_then(|interrupt| interrupt.core),
        "worker_core": place.core,
        "node": place.node,
    })
}

fn udp_json(udp: &UdpPort, is_ready: bool) -> Value {
    let entry =
        |obstacle: &Obstacle| json!({ "reason": obstacle.reason, "remedy": obstacle.remedy });
    json!({
        "port": udp.port,
        "fast_path": is_ready && udp.obstacles.is_empty(),
        "obstacles": udp.obstacles.iter().map(entry).collect::<Value>(),
        "commands": udp.commands(),
    })
}

fn features_json(features: &FeatureList) -> Value {
    let mut object = json!({});
    for (name, answer) in features {
        let available = match answer {
            Availability::Yes => Value::Bool(true),
            Availability::No(_) => Value::Bool(false),
            Availability::Unknown(_) => Value::Null,
        };
        object[name] = json!({ "available": available, "reason": answer.reason() });
    }
    object
}

fn findings_json(findings: &[Finding]) -> Value {
    let entry = |finding: &Finding| {
        json!({
            "id": finding.id,
            "severity": finding.severity.name(),
            "problem": finding.problem,
            "remedy": finding.remedy,
        })
    };
    findings.iter().map(entry).collect()
}

pub fn text(host: &HostProbe, interfaces: &[InterfaceProbe<'_>]) -> String {
    let capabilities = match host.capabilities.as_deref() {
        None => "unknown, since /proc cannot be read".to_owned(),
        Some([]) => "none".to_owned(),
        Some(held) => held.join(", "),
    };
    let memlock =
        host.memlock.map_or("no limit".to_owned(), |bytes| format!("{} KiB", bytes >> 10));
    let mut lines = vec![
        format!("Host: {}", verdict(is_clear(&host.findings))),
        row("kernel", &host.kernel),
        row("capabilities", &capabilities),
        row("memlock", &memlock),
    ];
    describe(&mut lines, &host.features, &host.findings);

    for interface in interfaces {
        let device = interface.device;
        let mode = match (interface.mode, interface.bound) {
            (Some(mode), true) => format!("bound in {mode} mode"),
            (Some(mode), false) => format!("expect {mode} mode"),
            (None, _) => "only --bind can tell the mode".to_owned(),
        };
        lines.extend([
            format!("\n{}: {}; {mode}", device.name(), verdict(is_ready(host, interface))),
            row("driver", device.driver().unwrap_or("unnamed")),
            row("queues", &format!("{} RX, {} TX", device.rx_queues(), device.tx_queues())),
            row("MTU", &device.mtu().to_string()),
        ]);
        for (index, place) in interface.places.iter().enumerate() {
            lines.push(row(if index == 0 { "workers" } else { "" }, &place.to_string()));
        }
        describe(&mut lines, &interface.features, &interface.findings);
        if let Some(udp) = &interface.udp {
            describe_udp(&mut lines, udp, is_ready(host, interface));
        }
    }
    lines.join("\n")
}

fn describe_udp(lines: &mut Vec<String>, udp: &UdpPort, is_ready: bool) {
    let verdict = match (udp.obstacles.is_empty(), is_ready) {
        (true, true) => "would have the fast path",
        (true, false) => "would have the fast path once the errors above are mended",
        (false, _) => "would go through the kernel",
    };
    lines.push(row("UDP", &format!("port {} {verdict}", udp.port)));
    for obstacle in &udp.obstacles {
        lines.push(row("because", &obstacle.reason));
        if obstacle.commands.is_empty() {
            lines.push(row("", &format!("  fix: {}", obstacle.remedy)));
        }
    }
    let commands = udp.commands();
    if !commands.is_empty() {
        let advice = "accept its packets first, on every interface, with these commands:";
        lines.push(row("fix", advice));
        for command in commands {
            lines.push(row("", &format!("  {command}")));
        }
    }
}

fn verdict(ready: bool) -> &'static str {
    if ready { "ready" } else { "not ready" }
}

fn row(label: &str, text: &str) -> String {
    // A line break in a name must not start a row of its own.
    format!("  {label:<13}{}", escape_text(text))
}

fn label_of(answer: &Availability) -> &'static str {
    match answer {
        Availability::Yes => "has",
        Availability::No(_) => "lacks",
        Availability::Unknown(_) => "unknown",
    }
}

fn describe(lines: &mut Vec<String>, features: &FeatureList, findings: &[Finding]) {
    // Features with the same answer share a line.
    let mut groups: Vec<(&Availability, Vec<&str>)> = Vec::new();
    for (name, answer) in features {
        match groups.iter_mut().find(|(known, _)| *known == answer) {
            Some((_, names)) => names.push(name),
            None => groups.push((answer, vec![name])),
        }
    }
    for label in ["has", "lacks", "unknown"] {
        for (answer, names) in &groups {
            if label_of(answer) != label {
                continue;
            }
            lines.push(row(label, &names.join(", ")));
            if let Some(reason) = answer.reason() {
                lines.push(row("", &format!("  ({reason})")));
            }
        }
    }
    for finding in findings {
        lines.push(row(finding.severity.name(), &finding.problem));
        lines.push(row("", &format!("  fix: {}", finding.remedy)));
    }
}
