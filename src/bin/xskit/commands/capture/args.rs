//! The command line of `xskit capture`.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, value_parser};
use xskit::Filter;

use super::encode::Format;
use crate::support::args::{WaitArgs, parse_filter, parse_seconds};
use crate::support::port::PortArgs;

pub const EXAMPLES: &str = "\
Captured packets do not reach the kernel. tcpdump watches the kernel's packets without taking
them. Neither sees those of another AF_XDP program: record them there, or at their sender.

Examples:
  xskit capture -i eth1 -w mirror.pcapng
  xskit capture -i eth0 --filter 'udp dst port 7777' --count 10
  xskit capture -i eth1 --snaplen 128 -w - | gzip > headers.pcapng.gz";

/// The most that libpcap accepts in a file of Ethernet packets.
const MAX_SNAPLEN: u32 = 262_144;

#[derive(Debug, Args)]
pub struct CaptureArgs {
    #[command(flatten)]
    pub port: PortArgs,
    /// What to take from the kernel, in tcpdump's syntax, such as 'udp dst port 53' [default: all,
    /// but only on an interface without an IP address]
    #[arg(long, value_name = "EXPR", value_parser = parse_filter)]
    pub filter: Option<Filter>,
    /// Write pcap if FILE ends in .pcap or .cap, else pcapng; - is standard output [default: print
    /// a line for each packet]
    #[arg(short, long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(uncompressed))]
    pub write: Option<PathBuf>,
    /// Keep only this much of each packet
    #[arg(long, value_name = "BYTES", default_value_t = MAX_SNAPLEN, value_parser = value_parser!(u32).range(1..=i64::from(MAX_SNAPLEN)))]
    pub snaplen: u32,
    /// Stop after exactly this many packets
    #[arg(long, value_name = "N")]
    pub count: Option<u64>,
    /// Stop after this many seconds, which may be fractional
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub duration: Option<Duration>,
    #[command(flatten)]
    pub waiting: WaitArgs,
}

impl CaptureArgs {
    pub fn format(&self) -> Format {
        match &self.write {
            None => Format::Lines,
            Some(path) if has_extension(path, &["pcap", "cap"]) => Format::Pcap,
            Some(_) => Format::Pcapng,
        }
    }
}

fn has_extension(path: &std::path::Path, names: &[&str]) -> bool {
    path.extension().is_some_and(|found| names.iter().any(|name| found.eq_ignore_ascii_case(name)))
}

fn uncompressed(path: PathBuf) -> Result<PathBuf, &'static str> {
    if has_extension(&path, &["gz", "zst", "xz", "lz4", "bz2"]) {
        return Err("capture does not compress; use a pipe, such as `-w - | gzip > FILE`");
    }
    Ok(path)
}
