//! The settings of an interface that commonly cost AF_XDP users their packets or their speed.

use xskit::{Device, Mode, Pitfall};

use super::answer::Finding;
use super::answer::Severity::{Error, Note, Warning};
use crate::support::port::host_address;

pub fn of_settings(device: &Device) -> Vec<Finding> {
    let finding = |Pitfall { id, problem, remedy, .. }| {
        let severity = match id {
            "down" | "no_carrier" | "program_attached" | "frame_mtu" => Error,
            "promiscuous" | "several_queues" | "driver" | "unfinished_checksums" | "link_reset" => {
                Note
            }
            _ => Warning,
        };
        severity.finding(id, problem, remedy)
    };
    device.pitfalls().into_iter().map(finding).collect()
}

/// Whether a port on `device`, which has these findings, is known to get no native program.
pub fn rule_out_native(device: &Device, findings: &[Finding]) -> bool {
    findings.iter().any(|finding| match finding.id {
        "native_mtu" => device.native_mtu_limit().is_some(),
        id => ["native_queues", "native_lro", "native_elsewhere"].contains(&id),
    })
}

pub fn addresses(device: &Device) -> Option<Finding> {
    match host_address(device) {
        Err(error) => Some(Warning.failure("unread", &error)),
        Ok(address) => Some(Note.finding(
            "address",
            format!(
                "the host uses it as {}; what a filter takes is lost to the kernel, and unseen by \
                 the firewall and tcpdump",
                address?
            ),
            "take only your own traffic, as with `--filter 'udp dst port 7777'`",
        )),
    }
}

pub fn offloads(device: &Device, mode: Option<Mode>) -> Vec<Finding> {
    let offloads = match device.interfering_offloads() {
        Ok(offloads) => offloads,
        Err(error) => return vec![Warning.failure("unread", &error)],
    };
    // A native program runs before GRO.
    let harmless = |name| name == "gro" && mode > Some(Mode::Generic);
    let findings = offloads.into_iter().filter(|offload| !harmless(offload.name)).map(|offload| {
        let severity = if matches!(offload.name, "lro" | "rx-gro-hw") { Warning } else { Note };
        let remedy = match offload.remedy {
            Some(command) => format!("run `{command}`"),
            None => "none here; the driver keeps it on".to_owned(),
        };
        severity.finding("offload", format!("{} is on: {}", offload.name, offload.effect), remedy)
    });
    findings.collect()
}
