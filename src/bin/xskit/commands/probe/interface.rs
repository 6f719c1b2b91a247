//! What one interface can do, from what its driver reports or from a bind.

use std::time::Duration;

use xskit::{Device, FallbackKind, Features, Filter, Mode, Port};

use super::answer::{Answer, Answers, Finding, Severity};
use super::host::Host;
use super::udp::UdpPort;
use super::{kernel, pitfalls};

/// Long enough for the executor, which looks for a NAPI id four times a second, to look again.
const BUSY_POLL_TIME: Duration = Duration::from_millis(400);

type Offered = fn(&Features) -> Option<bool>;

/// Each feature's name, the kernel feature that it also needs, and what the driver reports.
const FEATURES: [(&str, &str, Offered); 10] = [
    ("native", "af_xdp", |has| Some(has.native && has.redirect)),
    ("zero_copy", "af_xdp", |has| Some(has.zero_copy)),
    ("native_multi_buffer", "multi_buffer", |has| Some(has.multi_buffer)),
    ("zero_copy_multi_buffer", "multi_buffer", |has| Some(has.zero_copy_max_pieces > 1)),
    ("rx_hash", "rx_hash", |has| has.rx_hash),
    ("rx_timestamp", "rx_timestamp", |has| has.rx_timestamp),
    ("rx_vlan", "rx_vlan", |has| has.rx_vlan),
    ("tx_checksum", "tx_metadata", |has| Some(has.tx_checksum)),
    ("tx_timestamp", "tx_metadata", |has| Some(has.tx_timestamp)),
    ("tx_launch_time", "tx_metadata", |has| Some(has.tx_launch_time)),
];

#[derive(Debug)]
pub struct Interface<'a> {
    pub device: &'a Device,
    /// What a port with the default settings gets, once any errors are mended.
    pub mode: Option<Mode>,
    /// Whether `mode` comes from a bind.
    pub bound: bool,
    pub features: Answers,
    pub findings: Vec<Finding>,
    /// If a port was asked about.
    pub udp: Option<UdpPort>,
}

impl<'a> Interface<'a> {
    pub fn examine(device: &'a Device, host: &Host) -> Self {
        let reported = device.features();
        let answer = |needs, offered: Offered| match (&reported, host.lacks(needs)) {
            (Ok(Some(has)), _) if offered(has) == Some(false) => Answer::no("not in the driver"),
            (_, Some(lack)) => lack.clone(),
            (Ok(Some(has)), _) if offered(has) == Some(true) => Answer::YES,
            (Ok(_), _) => Answer::unknown("this kernel does not report it"),
            (Err(error), _) => Answer::of(error),
        };
        let mut features: Answers =
            FEATURES.map(|(name, needs, offered)| (name, answer(needs, offered))).into();
        let untried = Answer::unknown("only --bind can tell");
        features.push(("busy_polling", host.lacks("busy_polling").cloned().unwrap_or(untried)));

        let best = reported.ok().flatten().map(|has| match has.native && has.redirect {
            false => Mode::Generic,
            true if has.zero_copy => Mode::ZeroCopy,
            true => Mode::Native,
        });
        let mut findings = pitfalls::of_settings(device);
        let mode = match pitfalls::rule_out_native(device, &findings) {
            true => Some(Mode::Generic),
            // It depends on the members.
            false if findings.iter().any(|finding| finding.id == "bond") => None,
            false => best,
        };
        findings.extend(host.memlock_shortfall(device.rx_queues()));
        findings.extend(pitfalls::addresses(device));
        findings.extend(pitfalls::offloads(device, mode));
        findings.sort_by_key(|finding| finding.severity);
        Self { device, mode, bound: false, features, findings, udp: None }
    }

    /// Opens a port as a program would, with a filter that leaves every packet to the kernel.
    pub fn try_bind(&mut self) {
        match Port::builder(self.device.name(), Filter::none()).open() {
            Ok(port) => self.learn_from(port),
            Err(error) => self.findings.insert(0, Severity::Error.failure("bind", &error)),
        }
    }

    fn learn_from(&mut self, port: Port) {
        (self.mode, self.bound) = (Some(port.mode()), true);
        let modes = [
            ("native", Mode::Native, FallbackKind::NativeXdp),
            ("zero_copy", Mode::ZeroCopy, FallbackKind::ZeroCopy),
        ];
        for (name, mode, kind) in modes {
            let fallback = port.fallbacks().iter().find(|fallback| fallback.kind() == kind);
            let reason = fallback.map_or("the bind did not get it", |fallback| fallback.reason());
            self.set(name, if port.mode() >= mode { Answer::YES } else { Answer::no(reason) });
        }
        let polled = kernel::busy_poll(port, BUSY_POLL_TIME);
        self.set(
            "busy_polling",
            polled.map_or_else(|error| Answer::of(&error), kernel::polling_answer),
        );
    }

    fn set(&mut self, name: &str, answer: Answer) {
        if let Some((_, old)) = self.features.iter_mut().find(|(known, _)| *known == name) {
            *old = answer;
        }
    }
}
