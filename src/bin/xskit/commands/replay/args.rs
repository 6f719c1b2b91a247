//! The command line of `xskit replay`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use crate::support::args::{FilterArgs, parse_mac};
use crate::support::limit::{Rate, parse_pps};
use crate::support::port::PortArgs;

pub const EXAMPLES: &str = "\
Packets go out as fast as possible unless --pps or --timing is given. Those of `tcpdump -i any`, a
tunnel or a loopback device get an Ethernet header.

Examples:
  xskit replay -i eth1 trace.pcapng --timing
  xskit replay -i eth1 trace.pcap.zst --pps 50000 --loop 10
  xskit replay -i eth1 monday.pcap tuesday.pcap --speed 10 --max-gap 0.5 --filter 'port domain'
  xskit replay -i eth1 any.pcap --dst-mac 02:00:5e:10:00:01 --truncated pad";

const FILTER_HELP: &str =
    "What to send, in tcpdump's syntax, such as 'udp dst port 53' [default: all]";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Truncated {
    /// Leave it out, and say so
    Skip,
    /// Add zeros up to its length on the wire
    Pad,
    /// Send the bytes that were kept
    Send,
}

#[derive(Debug, Args)]
pub struct ReplayArgs {
    #[command(flatten)]
    pub port: PortArgs,
    /// pcap or pcapng files, compressed or not, in the order to send them; - is standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Send this many packets a second, such as 0.5, 500, 10k or 1.5M
    #[arg(long, value_name = "N", value_parser = parse_pps, conflicts_with_all = ["timing", "speed", "max_gap"])]
    pub pps: Option<Rate>,
    /// Keep the recorded gaps between packets
    #[arg(long)]
    timing: bool,
    /// Like --timing, but this many times as fast, such as 2 or 0.5
    #[arg(long, value_name = "FACTOR", value_parser = parse_speed)]
    pub speed: Option<f64>,
    /// Like --timing, but wait no longer than this between two packets
    #[arg(long, value_name = "SECONDS", value_parser = parse_gap)]
    pub max_gap: Option<Duration>,
    /// Send the files this many times; 0 is until Ctrl-C
    #[arg(long = "loop", value_name = "N", default_value_t = 1)]
    pub loops: u64,
    /// Print the summary as one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub packets: FrameArgs,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Packets", mut_arg("filter", |filter| filter.help(FILTER_HELP)))]
pub struct FrameArgs {
    #[command(flatten)]
    pub filter: FilterArgs,
    /// The source Ethernet address [default: an Ethernet capture's own, or else the interface's]
    #[arg(long, value_name = "MAC", value_parser = parse_mac)]
    pub src_mac: Option<[u8; 6]>,
    /// The destination Ethernet address [default: an Ethernet capture's own, or else 02:00:00:00:01:02]
    #[arg(long, value_name = "MAC", value_parser = parse_mac)]
    pub dst_mac: Option<[u8; 6]>,
    /// What to do with a packet that a snap length has cut
    #[arg(long, value_enum, value_name = "WHAT", default_value_t = Truncated::Skip)]
    pub truncated: Truncated,
}

impl ReplayArgs {
    pub fn keeps_gaps(&self) -> bool {
        self.timing || self.speed.is_some() || self.max_gap.is_some()
    }
}

fn parse_speed(text: &str) -> Result<f64, &'static str> {
    match text.parse::<f64>() {
        Ok(speed) if speed.is_finite() && speed > 0.0 => Ok(speed),
        _ => Err("give a number above 0, such as 2 or 0.5"),
    }
}

fn parse_gap(text: &str) -> Result<Duration, &'static str> {
    match text.parse().map(Duration::try_from_secs_f64) {
        Ok(Ok(gap)) => Ok(gap),
        _ => Err("give a number of seconds, such as 0.5"),
    }
}
