//! The flags that several commands have.
//!
//! clap prints the doc comment of a flag as its help, and that of a struct as the command's.

use std::ops::RangeInclusive;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use xskit::executor::{Executor, Wait};

use super::intake::IntakeArgs;
use super::port::PortArgs;

/// Locally administered, so that no NIC comes with it.
pub const DEFAULT_DST_MAC: [u8; 6] = [0x02, 0, 0, 0, 0x01, 0x02];

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum WaitMode {
    /// Read the rings in a loop, while the kernel works on another core
    Spin,
    /// Run the driver on the worker's own core
    BusyPoll,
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
    /// The cores for the workers, such as 2,4-7 [default: the allowed ones, nearest the NIC first]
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
        let executor = Executor::new().defer_interrupts(self.defer_interrupts);
        match self.wait {
            WaitMode::Spin => executor.wait(Wait::Spin),
            WaitMode::BusyPoll => executor.wait(Wait::BusyPoll),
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
        executor.cores(self.cores.iter().cloned().flatten().map(usize::from))
    }
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("give a number above 0, such as 0.5")
}

fn parse_cores(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("give core numbers and ranges, such as 2,4-7"),
    }
}

pub fn parse_mac(text: &str) -> Result<[u8; 6], &'static str> {
    let byte = |pair: &str| {
        let is_hex = pair.len() == 2 && pair.bytes().all(|digit| digit.is_ascii_hexdigit());
        u8::from_str_radix(pair, 16).ok().filter(|_| is_hex)
    };
    let bytes: Option<Vec<u8>> = text.split([':', '-']).map(byte).collect();
    let mac = bytes.and_then(|bytes| bytes.try_into().ok());
    mac.ok_or("give six pairs of hex digits, such as 02:00:5e:10:00:01")
}
