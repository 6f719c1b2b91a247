//! What one interface can do, from what its driver reports or from a bind, and which of its settings would
//! cost packets or speed.

use std::net::Ipv6Addr;
use std::time::Duration;

use xskit::device::{Features, Pitfall, PitfallKind};
use xskit::net::{self, Obstacle};
use xskit::placement::{self, Place, Work};
use xskit::{Device, FallbackKind, Filter, Mode, Port};

use super::answer::{Availability, FeatureList, Finding, Severity};
use super::host::HostProbe;
use super::kernel;
use crate::support::error::Result;
use crate::support::host::host_address;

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
pub struct InterfaceProbe<'a> {
    pub device: &'a Device,
    /// What a port with the default settings gets, once any errors are mended.
    pub mode: Option<Mode>,
    /// Whether `mode` comes from a bind.
    pub bound: bool,
    pub features: FeatureList,
    pub findings: Vec<Finding>,
    /// Where a receiving worker for each queue would go.
    pub places: Vec<Place>,
    /// If a port was asked about.
    pub udp: Option<UdpPort>,
}

impl<'a> InterfaceProbe<'a> {
    pub fn examine(device: &'a Device, host: &HostProbe) -> Self {
        let reported = device.features();
        let mut features = FeatureList::new();
        for (name, needs, offered) in FEATURES {
            let answer = match (&reported, host.lacks(needs)) {
                (Ok(Some(has)), _) if offered(has) == Some(false) => {
                    Availability::no("not in the driver")
                }
                (_, Some(lack)) => lack.clone(),
                (Ok(Some(has)), _) if offered(has) == Some(true) => Availability::Yes,
                (Ok(_), _) => Availability::unknown("this kernel does not report it"),
                (Err(error), _) => Availability::of(error),
            };
            features.push((name, answer));
        }
        let untried = Availability::unknown("only --bind can tell");
        features.push(("busy_polling", host.lacks("busy_polling").cloned().unwrap_or(untried)));

        let pitfalls = device.pitfalls();
        let mode = expected_mode(device, &pitfalls, reported.ok().flatten());
        let mut findings: Vec<_> = pitfalls.into_iter().map(pitfall_finding).collect();
        findings.extend(host.memlock_shortfall(device.rx_queues()));
        findings.extend(address_finding(device));
        findings.extend(offload_findings(device, mode));
        let places = placement::of_device(device, Work::Receive).unwrap_or_else(|error| {
            findings.push(Severity::Warning.failure("unread", &error));
            Vec::new()
        });
        findings.extend(placement_finding(device, &places));
        findings.sort_by_key(|finding| finding.severity);
        Self { device, mode, bound: false, features, findings, places, udp: None }
    }

    /// Opens a port as a program would, with a filter that leaves every packet to the kernel.
    pub fn try_bind(&mut self) {
        match Port::builder(self.device.name(), Filter::none()).open() {
            Ok(port) => self.learn_from(port),
            Err(error) => self.findings.insert(0, Severity::Error.failure("bind", &error)),
        }
    }

    fn learn_from(&mut self, port: Port) {
        self.mode = Some(port.mode());
        self.bound = true;
        // Attaching may have added queues, or moved their interrupts.
        if let Ok(places) = port.placement() {
            self.places = places;
        }
        let fallbacks = port.fallbacks();
        let modes = [
            ("native", Mode::Native, FallbackKind::NativeXdp),
            ("zero_copy", Mode::ZeroCopy, FallbackKind::ZeroCopy),
        ];
        for (name, mode, kind) in modes {
            let answer = if port.mode() >= mode {
                Availability::Yes
            } else if let Some(fallback) = fallbacks.iter().find(|fallback| fallback.kind() == kind)
            {
                Availability::no(fallback.reason())
            } else {
                Availability::no("the bind did not get it")
            };
            self.set(name, answer);
        }
        let busy_polling = match kernel::busy_poll(port, BUSY_POLL_TIME) {
            Ok(fallback) => kernel::polling_answer(fallback),
            Err(error) => Availability::of(&error),
        };
        self.set("busy_polling", busy_polling);
    }

    fn set(&mut self, name: &str, answer: Availability) {
        if let Some((_, old)) = self.features.iter_mut().find(|(known, _)| *known == name) {
            *old = answer;
        }
    }
}

/// The mode that a port would get, by what the driver has `reported`. `None` if only a bind can tell.
fn expected_mode(
    device: &Device,
    pitfalls: &[Pitfall],
    reported: Option<Features>,
) -> Option<Mode> {
    let rules_out_native = |pitfall: &Pitfall| match pitfall.kind {
        PitfallKind::NativeMtu => device.native_mtu_limit().is_some(),
        // Where the kernel reports nothing, one ENA driver cannot be told from the other.
        PitfallKind::NativeQueues => reported.is_some(),
        PitfallKind::NativeLro | PitfallKind::NativeElsewhere => true,
        _ => false,
    };
    if pitfalls.iter().any(rules_out_native) {
        return Some(Mode::Generic);
    }
    // A bond's mode depends on its members.
    if pitfalls.iter().any(|pitfall| pitfall.kind == PitfallKind::Bond) {
        return None;
    }
    let has = reported?;
    let copies = pitfalls.iter().any(|pitfall| pitfall.kind == PitfallKind::CopyMode);
    if !has.native || !has.redirect {
        Some(Mode::Generic)
    } else if has.zero_copy && !copies {
        Some(Mode::ZeroCopy)
    } else {
        Some(Mode::Native)
    }
}

fn pitfall_finding(pitfall: Pitfall) -> Finding {
    let severity = match pitfall.kind {
        PitfallKind::Down
        | PitfallKind::NoCarrier
        | PitfallKind::ProgramAttached
        | PitfallKind::FrameMtu => Severity::Error,
        PitfallKind::Promiscuous
        | PitfallKind::SeveralQueues
        | PitfallKind::Driver
        | PitfallKind::UnfinishedChecksums
        | PitfallKind::LinkReset => Severity::Note,
        _ => Severity::Warning,
    };
    severity.finding(pitfall.kind.id(), pitfall.problem, pitfall.remedy)
}

fn placement_finding(device: &Device, places: &[Place]) -> Option<Finding> {
    let lacks_core = |place: &&Place| place.interrupt.is_some() && place.core.is_none();
    let count = places.iter().filter(lacks_core).count();
    if count == 0 {
        return None;
    }
    let problem = format!(
        "{count} of its {} queues have no free core beside their interrupt, so their workers may have \
         to share a core with the driver",
        places.len()
    );
    let remedy = format!("see what `xskit tune -i {}` would change", device.name());
    Some(Severity::Note.finding("placement", problem, remedy))
}

fn address_finding(device: &Device) -> Option<Finding> {
    let address = match host_address(device) {
        Ok(address) => address?,
        Err(error) => return Some(Severity::Warning.failure("unread", &error)),
    };
    let problem = format!(
        "the host uses it as {address}; what a filter takes is lost to the kernel, and unseen by \
         the firewall and tcpdump"
    );
    let remedy = "take only your own traffic, as with `--filter 'udp dst port 7777'`";
    Some(Severity::Note.finding("address", problem, remedy))
}

fn offload_findings(device: &Device, mode: Option<Mode>) -> Vec<Finding> {
    let offloads = match device.interfering_offloads() {
        Ok(offloads) => offloads,
        Err(error) => return vec![Severity::Warning.failure("unread", &error)],
    };
    let mut findings = Vec::new();
    for offload in offloads {
        let severity = match offload.name {
            // A native program runs before GRO.
            "gro" if mode > Some(Mode::Generic) => continue,
            "lro" | "rx-gro-hw" => Severity::Warning,
            _ => Severity::Note,
        };
        let problem = format!("{} is on: {}", offload.name, offload.effect);
        let remedy = match offload.remedy {
            Some(command) => format!("run `{command}`"),
            None => "none here; the driver keeps it on".to_owned(),
        };
        findings.push(severity.finding("offload", problem, remedy));
    }
    findings
}

/// Whether a UDP socket on one port would have the fast path.
#[derive(Debug)]
pub struct UdpPort {
    pub port: u16,
    pub obstacles: Vec<Obstacle>,
}

impl UdpPort {
    /// For a socket on every address of both IP versions.
    pub fn examine(device: &Device, port: u16) -> Result<Self> {
        let obstacles = net::obstacles(device.name(), (Ipv6Addr::UNSPECIFIED, port).into())?;
        Ok(Self { port, obstacles })
    }

    /// The commands of all obstacles, each once.
    pub fn commands(&self) -> Vec<&str> {
        let mut commands = Vec::new();
        for command in self.obstacles.iter().flat_map(|obstacle| &obstacle.commands) {
            if !commands.contains(&command.as_str()) {
                commands.push(command.as_str());
            }
        }
        commands
    }
}
