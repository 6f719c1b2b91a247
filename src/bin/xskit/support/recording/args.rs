//! The flags of the commands that record packets.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, value_parser};

use super::encode::Format;
use crate::support::args::parse_seconds;

/// The most that libpcap accepts in a file of Ethernet packets.
const MAX_SNAPLEN: u32 = 262_144;

#[derive(Debug, Args)]
pub struct RecordArgs {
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
}

impl RecordArgs {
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
        return Err("xskit does not compress; use a pipe, such as `-w - | gzip > FILE`");
    }
    Ok(path)
}
