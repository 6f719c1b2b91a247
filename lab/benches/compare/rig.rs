//! The link, the cores and the files that turns use.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use xskit::packet::udp::Endpoint;
use xskit::testing::{Link, Namespace, VethPair};
use xskit_lab::cpu;

use crate::cases::{Case, Group, Job, Workload};

pub const PORT: u16 = 9;
pub const NEAR_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The kernel frees a queue some time after its socket is closed.
const REBIND_PAUSE: Duration = Duration::from_millis(200);

/// A host that does not exist. The kernel drops what is sent to it as early as it can.
pub fn stranger(host: u8) -> Endpoint {
    Endpoint { mac: [2, 0, 0, 0, 1, host], address: ([198, 18, 0, 100 + host], PORT).into() }
}

pub struct Rig {
    pub peers: PathBuf,
    pub scratch: TempDir,
    /// At least two. The first is the generator's.
    pub cores: Vec<usize>,
    /// Without these, each turn gets a new veth pair.
    nics: Option<Nics>,
}

/// The user's NICs, at the two ends of one cable.
struct Nics {
    near: Link,
    far: Link,
    near_queues: u32,
}

/// Asking for a namespace keeps the benchmark off the interfaces that the host uses.
fn open_nic(name: &str) -> Result<Link> {
    let (namespace, nic) =
        name.split_once('/').with_context(|| format!("{name} is not NAMESPACE/NIC"))?;
    let namespace = Namespace::open(Path::new("/run/netns").join(namespace))
        .with_context(|| format!("{name} needs a namespace made by `ip netns add`"))?;
    let link = Link::existing(namespace, nic)?;
    let address = link.ipv4();
    ensure!(
        address.is_unspecified() || address == NEAR_IP,
        "{name} has the address {address}, so it seems to be in use"
    );
    Ok(link)
}

impl Rig {
    pub fn new(peers: &Path, nics: Option<(&str, &str)>) -> Result<Self> {
        let cores = cpu::allowed_cores();
        ensure!(cores.len() >= 2, "the comparison needs two cores");
        let mut rig =
            Self { peers: peers.canonicalize()?, scratch: TempDir::new()?, cores, nics: None };
        if let Some((near, far)) = nics {
            let near = open_nic(near)?;
            let far = open_nic(far)?;
            near.set_up(true)?;
            far.set_up(true)?;
            if near.ipv4().is_unspecified() {
                near.add_address(IpAddr::V4(NEAR_IP))?;
            }
            let near_queues = near.device()?.rx_queues();
            rig.nics = Some(Nics { near, far, near_queues });
        }
        Ok(rig)
    }

    /// The user's NICs keep their settings, which rules out some cases.
    pub fn suits(&self, case: &Case) -> bool {
        match &self.nics {
            Some(nics) => case.job.queues == nics.near_queues && case.group != Group::Tuning,
            None => true,
        }
    }

    /// Whether the job's receive work is to be moved to NAPI threads. A NIC's driver already does that
    /// work away from the generator.
    pub fn needs_napi_threads(&self, job: &Job) -> bool {
        self.nics.is_none() && job.workload != Workload::Txpush
    }

    /// The near and the far end, with nothing left of the turn before.
    pub fn links(&self, queues: u32) -> Result<[Link; 2]> {
        let [near, far] = if let Some(nics) = &self.nics {
            thread::sleep(REBIND_PAUSE);
            [nics.near.clone(), nics.far.clone()]
        } else {
            let veth = VethPair::builder().queues(queues).build()?;
            [veth.near().clone(), veth.far().clone()]
        };
        near.set_neighbour(stranger(1).address.ip(), stranger(1).mac)?;
        Ok([near, far])
    }
}
