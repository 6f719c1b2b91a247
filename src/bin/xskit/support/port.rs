//! Opening an interface, and the flags for that.

use std::time::Duration;

use clap::{Args, ValueEnum};
use xskit::socket::SendOnly;
use xskit::testing::{Entered, Namespace};
use xskit::{Device, Filter, Port, PortBuilder, Want};

use super::error::Result;
use super::framing::Framed;
use super::report;

/// Binding makes many NICs drop their link, and what is sent before it returns is lost.
pub const CARRIER_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum ModeFlag {
    /// Native if the driver has it, else generic
    Auto,
    /// In the driver
    Native,
    /// In the network stack; works anywhere
    Generic,
}

#[derive(Clone, Debug, Args)]
pub struct PortArgs {
    /// The network interface
    #[arg(short, long, value_name = "IFACE")]
    pub interface: String,
    /// Use this queue alone [default: all to receive, 0 to send]
    #[arg(long, value_name = "N")]
    pub queue: Option<u32>,
    #[command(flatten)]
    pub modes: ModeArgs,
}

#[derive(Clone, Debug, Args)]
pub struct ModeArgs {
    /// Where the XDP program runs
    #[arg(long, value_enum, default_value_t = ModeFlag::Auto)]
    pub mode: ModeFlag,
    /// Fail unless zero-copy mode works
    #[arg(long, conflicts_with = "copy")]
    pub zero_copy: bool,
    /// Do not try zero-copy mode
    #[arg(long)]
    pub copy: bool,
    /// Let a packet span several frames, as jumbo frames must
    #[arg(long)]
    pub multi_buffer: bool,
}

impl ModeArgs {
    pub fn builder(&self, interface: &str, filter: Filter) -> PortBuilder {
        let native = match self.mode {
            ModeFlag::Auto => Want::Preferred,
            ModeFlag::Native => Want::Required,
            ModeFlag::Generic => Want::Never,
        };
        let zero_copy = if self.zero_copy {
            Want::Required
        } else if self.copy {
            Want::Never
        } else {
            Want::Preferred
        };
        Port::builder(interface, filter).native(native).zero_copy(zero_copy)
    }
}

impl PortArgs {
    pub fn builder(&self, interface: &str, filter: Filter) -> PortBuilder {
        let builder = self.modes.builder(interface, filter);
        match self.queue {
            Some(queue) => builder.queues([queue]),
            None => builder,
        }
    }

    /// Opens one queue of `device` for sending, waits for the link, and announces the port. `builder` is
    /// one that these flags have made.
    pub fn open_sender<F: Framed>(
        &self,
        workload: &str,
        device: &Device,
        builder: PortBuilder,
    ) -> Result<Port<SendOnly, F>> {
        let port = F::port(builder).queues([self.queue.unwrap_or(0)]).open_senders()?;
        device.wait_for_carrier(CARRIER_WAIT)?;
        report::announce(workload, device.name(), &port);
        Ok(port)
    }
}

/// One end of the cable in a test: one of the user's interfaces, or an end of a private veth pair.
#[derive(Debug)]
pub struct TestInterface {
    pub device: Device,
    /// Present if it is not this thread's.
    pub namespace: Option<Namespace>,
}

impl TestInterface {
    /// Keeps this thread in the interface's namespace for as long as the result lives.
    pub fn enter(&self) -> xskit::Result<Option<Entered>> {
        self.namespace.as_ref().map(Namespace::enter).transpose()
    }
}

/// Looks up an interface whose packets a command reads or writes as Ethernet frames.
pub fn ethernet_device(name: &str) -> Result<Device> {
    let device = Device::query(name)?;
    if device.has_ethernet_header() {
        return Ok(device);
    }
    Err(format!(
        "the packets of {name} have no Ethernet header, which this command needs; use an Ethernet \
         interface, or tcpdump to watch this one"
    )
    .into())
}
