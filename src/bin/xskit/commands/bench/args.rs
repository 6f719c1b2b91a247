//! The command line of `xskit bench`.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, value_parser};

use crate::support::args::{parse_cores, parse_seconds};
use crate::support::limit::{Rate, parse_pps};
use crate::support::port::ModeArgs;
use crate::support::traffic::TrafficArgs;

pub const EXAMPLES: &str = "\
It sends numbered, stamped UDP packets, and takes only those from the kernel when they come back.

Examples:
  xskit bench
  xskit bench --tx eth1 --rx eth2 --pps 1M --size imix --duration 10
  xskit bench --tx eth1 --rx eth2 --search --chart rates.svg
  xskit bench --tx eth0 --dst 192.0.2.7:7 --pps 10k --count 100000 --json
  xskit bench --tx eth1 --rx eth2 --cores 2-5 --src 10.0.0.0/16";

#[derive(Debug, Args)]
pub struct BenchArgs {
    /// The interface that sends [default: a private veth pair]
    #[arg(long, value_name = "IFACE")]
    pub tx: Option<String>,
    /// The interface that receives [default: --tx itself, behind which an echo must be]
    #[arg(long, value_name = "IFACE", requires = "tx")]
    pub rx: Option<String>,
    /// Packets a second, such as 500, 10k or 1.5M; with --search, the most to try [default: as many as
    /// possible]
    #[arg(long, value_name = "N", value_parser = parse_pps)]
    pub pps: Option<Rate>,
    /// Stop after exactly this many packets
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..), conflicts_with_all = ["search", "chart"])]
    pub count: Option<u64>,
    /// How long to send [default: 5 without --count; with --search, 3 for each final trial]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub duration: Option<Duration>,
    /// Find the highest rates with no loss and with 0.5%, and the latency below them
    #[arg(long)]
    search: bool,
    /// Search, and draw loss and latency against the rate in this SVG file
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(check_svg))]
    pub chart: Option<PathBuf>,
    /// Count the missing packets as lost once none has come for this long [default: 2; with --search, 0.1
    /// after the first trial]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub timeout: Option<Duration>,
    /// The next hop [default: the one that this host has for --dst]
    #[arg(long, value_name = "IP", requires = "tx", conflicts_with = "dst_mac")]
    pub gateway: Option<IpAddr>,
    /// The cores that send, each on a queue of its own, such as 2,4-7 [default: one allowed core]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_cores)]
    pub cores: Vec<RangeInclusive<u16>>,
    /// The cores that receive [default: the other allowed cores]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_cores)]
    pub rx_cores: Vec<RangeInclusive<u16>>,
    /// The most packets in each batch
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u16).range(1..=4096))]
    pub batch: u16,
    #[command(flatten)]
    pub modes: ModeArgs,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub packets: TrafficArgs,
}

impl BenchArgs {
    pub fn searches(&self) -> bool {
        self.search || self.chart.is_some()
    }

    pub fn has_destination(&self) -> bool {
        self.packets.dst.is_some() || self.packets.dst_mac.is_some() || self.gateway.is_some()
    }
}

/// txpush has the same flag, with a fixed default.
pub fn explain_dst_mac(flag: clap::Arg) -> clap::Arg {
    flag.help("The destination Ethernet address [default: the next hop's, or else that of --rx]")
}

fn check_svg(path: PathBuf) -> Result<PathBuf, &'static str> {
    match path.extension() {
        Some(extension) if !extension.eq_ignore_ascii_case("svg") => {
            Err("the chart is an SVG image; end its name in .svg")
        }
        _ => Ok(path),
    }
}
