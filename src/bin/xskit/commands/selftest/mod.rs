//! `xskit selftest`: trying a NIC's driver in each mode, over a cable to a second port.
//!
//! `checks` has what is tried. Each check has `cable` send a `series` of numbered packets from one end to the
//! other. `output` prints the report.

mod cable;
mod checks;
mod output;
mod series;

use checks::ModeOutcome;
use clap::Args;
use xskit::device::PitfallKind;
use xskit::testing::{Link, Namespace, VethPair};
use xskit::umem::{MultiBuffer, SingleBuffer};
use xskit::{Device, Mode};

use crate::support::error::{Result, usage};
use crate::support::framing::{ETHERNET_HEADER, ONE_FRAME, VLAN_TAG};
use crate::support::host::host_address;
use crate::support::port::TestInterface;
use crate::support::{host, report};

pub const EXAMPLES: &str = "\
Both links drop many times meanwhile. The exit code is 1 if a check fails.

Examples:
  xskit selftest
  xskit selftest --near eth2 --far eth3
  xskit selftest --near eth2 --far eth3 --json > report.json";

const VETH_QUEUES: u32 = 2;

#[derive(Debug, Args)]
pub struct SelftestArgs {
    /// The interface to test [default: one end of a private veth pair]
    #[arg(long, value_name = "IFACE", requires = "far")]
    near: Option<String>,
    /// The interface at the other end of its cable, which is used in generic mode
    #[arg(long, value_name = "IFACE", requires = "near")]
    far: Option<String>,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

pub fn run(args: &SelftestArgs) -> Result<()> {
    let [near, far] = match args.near.as_deref().zip(args.far.as_deref()) {
        Some((near, far)) if near == far => {
            return Err(usage("--near and --far must be two interfaces with a cable between them"));
        }
        Some((near, far)) => [spare(near, None)?, spare(far, None)?],
        None => {
            let veth = VethPair::builder().ipv4(false).queues(VETH_QUEUES).build()?;
            let interface_of =
                |end: &Link| end.namespace().run(|| spare(end.name(), Some(end.namespace())));
            [interface_of(veth.near())??, interface_of(veth.far())??]
        }
    };
    let mtu = near.device.mtu().max(far.device.mtu()) as usize;
    let is_jumbo = mtu + ETHERNET_HEADER + VLAN_TAG > ONE_FRAME;
    let run =
        if is_jumbo { ModeOutcome::run::<MultiBuffer> } else { ModeOutcome::run::<SingleBuffer> };
    let mut outcomes = Vec::new();
    for mode in [Mode::Generic, Mode::Native, Mode::ZeroCopy] {
        outcomes.push(run(&near, &far, mode)?);
    }

    let kernel = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    let devices = [&near.device, &far.device];
    if args.json {
        report::print_json(&output::json(&kernel, devices, &outcomes))?;
    } else {
        report::print_text(&output::text(&kernel, devices, &outcomes))?;
    }
    if checks::have_passed(&outcomes) { Ok(()) } else { Err("the self-test failed".into()) }
}

/// Refuses an interface that the host uses, or that cannot carry packets.
fn spare(name: &str, namespace: Option<&Namespace>) -> Result<TestInterface> {
    let device = Device::query(name)?;
    if let Some(address) = host_address(&device)? {
        return Err(format!(
            "{name} has the address {address}, and the test would cut the host off there; choose a \
             spare port, or run `ip address flush dev {name}`"
        )
        .into());
    }
    for pitfall in device.pitfalls() {
        let remedy = match pitfall.kind {
            PitfallKind::HasMaster => {
                format!("choose a spare port, or run `ip link set {name} nomaster`")
            }
            PitfallKind::Down | PitfallKind::NotEthernet | PitfallKind::ProgramAttached => {
                pitfall.remedy
            }
            _ => continue,
        };
        return Err(format!("cannot test {name}: {}; {remedy}", pitfall.problem).into());
    }
    if let Some(usage) = host::use_of(&device)? {
        return Err(format!(
            "{name} {usage}, and the test would cut the host off there; choose a spare port"
        )
        .into());
    }
    Ok(TestInterface { device, namespace: namespace.cloned() })
}
