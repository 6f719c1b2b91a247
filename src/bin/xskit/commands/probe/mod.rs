//! `xskit probe`: finding out whether AF_XDP will work here, and in which mode.
//!
//! `host` examines this process and, with `kernel`, the kernel's features. `interface` examines each interface.
//! Both give what `answer` defines, and `output` prints it.

mod answer;
mod host;
mod interface;
mod kernel;
mod output;

use clap::Args;
use host::HostProbe;
use interface::{InterfaceProbe, UdpPort};
use nix::net::if_::if_nameindex;
use xskit::{Device, ErrorKind};

use crate::support::error::Result;
use crate::support::report;

pub const EXAMPLES: &str = "\
Examples:
  xskit probe
  xskit probe -i eth0 --json
  xskit probe -i eth0 --bind
  xskit probe -i eth0 --udp-port 7777";

#[derive(Debug, Args)]
pub struct ProbeArgs {
    /// Report on this interface alone [default: all]
    #[arg(short, long, value_name = "IFACE")]
    interface: Option<String>,
    /// Attach a program and bind every queue for a moment, to see the real mode. This takes no
    /// packets, but many NICs drop their link for a few seconds
    #[arg(long, requires = "interface")]
    bind: bool,
    /// Say whether a UDP socket on this port would have the fast path, and print the firewall rules that
    /// would let it
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    udp_port: Option<u16>,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

pub fn run(args: &ProbeArgs) -> Result<()> {
    let devices = match &args.interface {
        Some(name) => vec![Device::query(name)?],
        None => every_device()?,
    };
    let host = HostProbe::examine()?;
    let mut interfaces: Vec<_> =
        devices.iter().map(|device| InterfaceProbe::examine(device, &host)).collect();
    for interface in &mut interfaces {
        if args.bind {
            interface.try_bind();
        }
        if let Some(port) = args.udp_port {
            interface.udp = Some(UdpPort::examine(interface.device, port)?);
        }
    }
    if args.json {
        report::print_json(&output::json(&host, &interfaces))
    } else {
        report::print_text(&output::text(&host, &interfaces))
    }
}

fn every_device() -> Result<Vec<Device>> {
    let names = if_nameindex()
        .map_err(|errno| format!("cannot list the interfaces: {errno}; name one with -i"))?;
    let mut devices = Vec::new();
    for entry in &names {
        match Device::query(&entry.name().to_string_lossy()) {
            Ok(device) => devices.push(device),
            // Containers' interfaces come and go.
            Err(error) if error.kind() == ErrorKind::NoSuchDevice => {
                report::note(format_args!("xskit: {error}"));
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(devices)
}
