//! The flags of the commands that record packets.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{ArgGroup, Args, value_parser};

use super::encode::OutputFormat;
use crate::support::args::parse_seconds;

/// The most that libpcap accepts in a file of Ethernet packets.
const MAX_SNAPLEN: u32 = 262_144;

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("rotation").multiple(true)))]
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
    /// Start another file before this one passes a size, such as 100M or 1GiB. The files are numbered:
    /// trace-000001.pcapng
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "write", group = "rotation")]
    pub rotate_size: Option<u64>,
    /// Start another file when this one is this many seconds old
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, requires = "write", group = "rotation")]
    pub rotate_time: Option<Duration>,
    /// When rotating, keep only this many files, and delete the oldest
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..), requires = "rotation")]
    pub max_files: Option<u64>,
}

impl RecordArgs {
    pub fn format(&self) -> OutputFormat {
        match &self.write {
            None => OutputFormat::Lines,
            Some(path) if has_extension(path, &["pcap", "cap"]) => OutputFormat::Pcap,
            Some(_) => OutputFormat::Pcapng,
        }
    }
}

fn has_extension(path: &std::path::Path, names: &[&str]) -> bool {
    path.extension().is_some_and(|found| names.iter().any(|name| found.eq_ignore_ascii_case(name)))
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    // A bare 100 would be a file for each packet, where tcpdump's -C means 100M.
    match parse_size::parse_size(text) {
        Ok(size) if size >= 1000 => Ok(size),
        _ => Err("give a size from 1k, with its unit, such as 100M or 1GiB"),
    }
}

fn uncompressed(path: PathBuf) -> Result<PathBuf, &'static str> {
    if has_extension(&path, &["gz", "zst", "xz", "lz4", "bz2"]) {
        return Err("xskit does not compress; use a pipe, such as `-w - | gzip > FILE`");
    }
    Ok(path)
}
