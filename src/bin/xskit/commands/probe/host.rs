//! What this process may do, and what its kernel has.

use std::fs;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::utsname::uname;
use rustix::thread::CapabilitySet;
use xskit::bind::UnboundSocket;
use xskit::program::DryRun;
use xskit::{Filter, Umem};

use super::answer::{Availability, FeatureList, Finding, Severity};
use super::kernel;
use crate::support::error::Result;
use crate::support::host::effective_capabilities;

/// The capabilities that xskit can use.
const CAPABILITIES: [(&str, CapabilitySet); 5] = [
    ("CAP_NET_RAW", CapabilitySet::NET_RAW),
    ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
    ("CAP_BPF", CapabilitySet::BPF),
    ("CAP_IPC_LOCK", CapabilitySet::IPC_LOCK),
    ("CAP_SYS_ADMIN", CapabilitySet::SYS_ADMIN),
];
/// The size of a default UMEM.
const BYTES_PER_QUEUE: u64 = 32 << 20;

#[derive(Debug)]
pub struct HostProbe {
    /// For bug reports. Nothing is concluded from it.
    pub kernel: String,
    /// Those held, or `None` without `/proc`.
    pub capabilities: Option<Vec<&'static str>>,
    /// In bytes, or `None` if no limit applies.
    pub memlock: Option<u64>,
    pub features: FeatureList,
    pub findings: Vec<Finding>,
}

impl HostProbe {
    pub fn examine() -> Result<Self> {
        let capabilities = capabilities();
        let may_lock = capabilities.as_ref().is_some_and(|held| held.contains(&"CAP_IPC_LOCK"));
        let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
        // The kernel looks for the capability in the first user namespace.
        let is_unlimited = limit == RLIM_INFINITY || (may_lock && !in_user_namespace());
        #[allow(clippy::useless_conversion, reason = "it has 32 bits on some targets")]
        let memlock = if is_unlimited { None } else { Some(limit.into()) };

        // Counted before this process opens any.
        let open_sockets = open_sockets();
        let socket = UnboundSocket::new().map(drop);
        let program = DryRun::new(&Filter::none()).map(drop);
        let umem = Umem::builder().build().map(drop);
        // Without the privilege to open a socket, the kernel's list of families still tells.
        let af_xdp = match Availability::of_trial(&socket) {
            Availability::Unknown(_) if open_sockets.is_some() => Availability::Yes,
            answer => answer,
        };
        let mut features = vec![("af_xdp", af_xdp), ("program", Availability::of_trial(&program))];
        features.extend(kernel::features()?);

        let mut findings = Vec::new();
        for (id, trial) in [("socket", socket), ("program", program), ("memlock", umem)] {
            if let Err(error) = trial {
                findings.push(Severity::Error.failure(id, &error));
            }
        }
        if let Some(count @ 1..) = open_sockets {
            findings.push(Severity::Note.finding(
                "other_sockets",
                format!("AF_XDP sockets are open already ({count}), and their queues are taken"),
                "`ss --xdp -p` shows their queues and processes",
            ));
        }
        Ok(Self {
            kernel: uname()?.release().to_string_lossy().into_owned(),
            capabilities,
            memlock,
            features,
            findings,
        })
    }

    /// The answer about the feature `name`, if it is that the kernel lacks it.
    pub fn lacks(&self, name: &str) -> Option<&Availability> {
        let (_, answer) = self.features.iter().find(|(known, _)| *known == name)?;
        match answer {
            Availability::No(_) => Some(answer),
            _ => None,
        }
    }

    /// A warning, if the memlock limit is too low for a default UMEM on each of `queues`.
    pub fn memlock_shortfall(&self, queues: u32) -> Option<Finding> {
        // The default size leaves a quarter of the limit to the user's other processes.
        let wanted = (u64::from(queues) * BYTES_PER_QUEUE).div_ceil(3 * 1024) * 4;
        let limit = self.memlock? / 1024;
        if limit >= wanted {
            return None;
        }
        Some(Severity::Warning.finding(
            "memlock",
            format!("the memlock limit of {limit} KiB leaves each queue fewer frames than usual"),
            format!(
                "run `ulimit -l {wanted}`, which takes root above the hard limit (LimitMEMLOCK= in \
                 systemd), or grant CAP_IPC_LOCK"
            ),
        ))
    }
}

fn capabilities() -> Option<Vec<&'static str>> {
    let effective = effective_capabilities()?;
    let mut held = Vec::new();
    for (name, capability) in CAPABILITIES {
        if effective.contains(capability) {
            held.push(name);
        }
    }
    Some(held)
}

fn in_user_namespace() -> bool {
    // Only the first namespace maps every user to itself.
    let Ok(map) = fs::read_to_string("/proc/self/uid_map") else { return false };
    !map.split_whitespace().eq(["0", "0", "4294967295"])
}

/// The AF_XDP sockets of this network namespace, or `None` if the kernel does not list the family.
fn open_sockets() -> Option<u64> {
    let protocols = fs::read_to_string("/proc/net/protocols").ok()?;
    let columns = protocols.lines().find_map(|line| line.strip_prefix("XDP "))?;
    columns.split_whitespace().nth(1)?.parse().ok()
}
