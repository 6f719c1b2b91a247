//! The command line of `xskit capture`.

use clap::Args;

use super::clock::Timestamps;
use crate::support::args::WaitArgs;
use crate::support::intake::IntakeArgs;
use crate::support::port::PortArgs;
use crate::support::recording::RecordArgs;

pub const EXAMPLES: &str = "\
Captured packets do not reach the kernel. tcpdump watches the kernel's packets without taking
them. `xskit dump` watches those of another xskit program.

Examples:
  xskit capture -i eth1 -w mirror.pcapng
  xskit capture -i eth0 --filter 'udp dst port 7777' --count 10
  xskit capture -i eth1 -w ring.pcapng --rotate-size 100M --max-files 10
  xskit capture -i eth1 --snaplen 128 -w - | gzip > headers.pcapng.gz";

#[derive(Debug, Args)]
pub struct CaptureArgs {
    #[command(flatten)]
    pub port: PortArgs,
    #[command(flatten)]
    pub intake: IntakeArgs,
    /// Where each packet's time comes from
    #[arg(long, value_enum, value_name = "CLOCK", default_value_t = Timestamps::Auto)]
    pub timestamps: Timestamps,
    #[command(flatten)]
    pub record: RecordArgs,
    #[command(flatten)]
    pub waiting: WaitArgs,
}
