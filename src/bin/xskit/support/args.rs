//! The flags that several commands have.
//!
//! clap prints the doc comment of a flag as its help, and that of a struct as the command's.

use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, ValueEnum, value_parser};
use xskit::executor::{Executor, Wait};
use xskit::filter::Classifier;
use xskit::{Action, Filter, Match, PortBuilder};

use super::intake::IntakeArgs;
use super::port::PortArgs;
use super::report::escape_text;

/// Locally administered, so that no NIC comes with it.
pub const DEFAULT_DST_MAC: [u8; 6] = [0x02, 0, 0, 0, 0x01, 0x02];

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum WaitMode {
    /// Read the rings in a loop, while the kernel works on another core
    Spin,
    /// Run the driver on the worker's own core
    BusyPoll,
    /// Spin, while a kernel thread busy-polls the driver on another core
    ThreadedBusyPoll,
    /// Block in the kernel
    Sleep,
    /// Spin briefly, then sleep
    Adaptive,
    /// Sleep on a timer while packets are dense, for at most --delay
    Coalesce,
}

#[derive(Clone, Debug, Args)]
pub struct WaitArgs {
    /// How a worker waits
    #[arg(long, value_enum, default_value_t = WaitMode::Coalesce)]
    wait: WaitMode,
    /// With coalesce, the longest that a packet waits for its worker
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 200, value_parser = value_parser!(u64).range(50..=100_000))]
    delay: u64,
    /// With busy-poll or coalesce, mask the NIC's interrupts under load; restored at exit
    #[arg(long)]
    defer_interrupts: bool,
    /// The same, with the time after which the kernel runs the driver [default: 20, or with busy-poll 200]
    #[arg(long, value_name = "MICROSECONDS", value_parser = value_parser!(u64).range(1..=100_000))]
    deferral_timeout: Option<u64>,
}

#[derive(Clone, Debug, Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub port: PortArgs,
    /// Stop after this many seconds, which may be fractional
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub duration: Option<Duration>,
    /// Stop after exactly this many packets
    #[arg(long, value_name = "N")]
    pub count: Option<u64>,
    /// Packets in each batch
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u16).range(1..=4096))]
    pub batch: u16,
    #[command(flatten)]
    pub waiting: WaitArgs,
    /// The cores for the workers, such as 2,4-7 [default: by the queues' interrupts]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_cores)]
    pub cores: Vec<RangeInclusive<u16>>,
    /// Print the summary as one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Debug, Args)]
pub struct ReceiveArgs {
    #[command(flatten)]
    pub run: RunArgs,
    #[command(flatten)]
    pub intake: IntakeArgs,
}

impl WaitArgs {
    pub fn executor(&self) -> Executor {
        let mut executor = Executor::new().defer_interrupts(self.defer_interrupts);
        if let Some(timeout) = self.deferral_timeout {
            executor = executor.deferral_timeout(Duration::from_micros(timeout));
        }
        match self.wait {
            WaitMode::Spin => executor.wait(Wait::Spin),
            WaitMode::BusyPoll => executor.wait(Wait::BusyPoll),
            WaitMode::ThreadedBusyPoll => executor.wait(Wait::ThreadedBusyPoll),
            WaitMode::Sleep => executor.wait(Wait::Sleep),
            WaitMode::Adaptive => executor.wait(Wait::Adaptive),
            WaitMode::Coalesce => executor.coalesce(Duration::from_micros(self.delay)),
        }
    }
}

impl RunArgs {
    pub fn executor(&self) -> Executor {
        let executor = self.waiting.executor().batch_size(self.batch.into());
        if self.cores.is_empty() {
            return executor;
        }
        executor.cores(each_core(&self.cores))
    }

    /// Has the port's memory follow `--cores`.
    pub fn builder(&self, interface: &str, filter: Filter) -> PortBuilder {
        let builder = self.port.builder(interface, filter);
        if self.cores.is_empty() { builder } else { builder.cores(each_core(&self.cores)) }
    }
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    match text.parse().map(Duration::try_from_secs_f64) {
        Ok(Ok(duration)) if !duration.is_zero() => Ok(duration),
        _ => Err("give a number above 0, such as 0.5"),
    }
}

/// Reads one value, or two with a dash between them of which the first is no higher.
pub fn parse_range<T: FromStr + PartialOrd>(text: &str) -> Option<RangeInclusive<T>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    if range.is_empty() { None } else { Some(range) }
}

pub fn parse_cores(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    parse_range(text).ok_or("give core numbers and ranges, such as 2,4-7")
}

/// Each core of a list that [`parse_cores`] has read.
pub fn each_core(list: &[RangeInclusive<u16>]) -> Vec<usize> {
    list.iter().cloned().flatten().map(usize::from).collect()
}

pub fn parse_mac(text: &str) -> Result<[u8; 6], &'static str> {
    const HINT: &str = "give six pairs of hex digits, such as 02:00:5e:10:00:01";
    let mut bytes = Vec::new();
    for pair in text.split([':', '-']) {
        // `from_str_radix` alone would take a sign, or a single digit.
        if pair.len() != 2 || !pair.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(HINT);
        }
        bytes.push(u8::from_str_radix(pair, 16).map_err(|_| HINT)?);
    }
    bytes.try_into().map_err(|_| HINT)
}

/// The library's limit on an expression.
const MAX_FILTER_FILE_BYTES: u64 = 16 << 20;

/// A command sets the help of `--filter` itself, since each does something else with a match.
#[derive(Clone, Debug, Args)]
pub struct FilterArgs {
    #[arg(long, value_name = "EXPR", value_parser = parse_filter)]
    filter: Option<Match>,
    /// Read the filter from a file, as tcpdump does; # starts a comment
    #[arg(short = 'F', long, value_name = "FILE", conflicts_with = "filter", value_parser = PathBufValueParser::new().try_map(read_filter))]
    filter_file: Option<Match>,
}

impl FilterArgs {
    pub fn expression(&self) -> Option<&Match> {
        self.filter.as_ref().or(self.filter_file.as_ref())
    }

    /// For a command that filters packets itself. What matches the expression gets [`Action::Socket`].
    pub fn classifier(&self) -> xskit::Result<Option<Classifier>> {
        let Some(expression) = self.expression() else { return Ok(None) };
        let filter = Filter::none().rule(expression.clone(), Action::Socket);
        Ok(Some(Classifier::new(&filter)?))
    }
}

fn parse_filter(text: &str) -> Result<Match, String> {
    // clap would drop a control character that the reason quotes.
    let explain =
        |error: xskit::Error| format!("{}; {}", escape_text(error.reason()), error.remedy());
    text.parse().map_err(explain)
}

fn read_filter(path: PathBuf) -> Result<Match, String> {
    let cannot_read = |error| format!("cannot read it: {error}");
    let file = File::open(path).map_err(cannot_read)?;
    let mut bytes = Vec::new();
    file.take(MAX_FILTER_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(cannot_read)?;
    if bytes.len() as u64 > MAX_FILTER_FILE_BYTES {
        let limit = MAX_FILTER_FILE_BYTES >> 20;
        return Err(format!("it has over {limit} MiB; merge neighbouring hosts into networks"));
    }
    // This follows a byte order mark, as Windows writes one.
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    parse_filter(&text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_ethernet_addresses_are_refused() {
        assert_eq!(parse_mac("02-aB-00-00-00-ff"), Ok([2, 0xab, 0, 0, 0, 0xff]));
        for text in ["", "02:00:00:00:00", "02:00:00:00:00:00:00", "+2:00:00:00:00:00", "é:0"] {
            assert!(parse_mac(text).is_err(), "{text}");
        }
    }
}
