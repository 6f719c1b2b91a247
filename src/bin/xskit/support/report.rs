//! What a command prints: notes on standard error, and its results on standard output. Control
//! characters are escaped here, so all text goes through this file.

use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use xskit::{Direction, Fallback, Framing, Mode, Port, Statistics};

use super::error::Result;
use super::escape;

/// Writes a line to standard error. A closed one is no reason to stop.
pub fn note(line: fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{}", escape::text(&line.to_string()));
}

/// Writes one or more lines to standard output.
pub fn print_text(text: &str) -> Result<()> {
    let lines: Vec<_> = text.split('\n').map(escape::text).collect();
    Ok(writeln!(io::stdout(), "{}", lines.join("\n"))?)
}

/// Writes JSON, which is on one line, to standard output.
pub fn print_json(json: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", escape::json(json))?)
}

pub fn mpps(packets: u64, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { packets as f64 / time.as_secs_f64() / 1e6 }
}

/// Says which mode `port` got, and why not a better one.
pub fn announce<D: Direction, F: Framing>(workload: &str, interface: &str, port: &Port<D, F>) {
    let queues = port.sockets().len();
    let plural = if queues == 1 { "" } else { "s" };
    // Generic and native say where a program runs, and sending needs none.
    let is_copy = port.program().is_none() && port.mode() != Mode::ZeroCopy;
    let mode = if is_copy { "copy".to_owned() } else { port.mode().to_string() };
    note(format_args!("{workload} on {interface}: {mode} mode, {queues} queue{plural}"));
    explain(port.fallbacks());
}

pub fn explain(fallbacks: &[Fallback]) {
    for fallback in fallbacks {
        note(format_args!("  {fallback}"));
    }
}

#[derive(Debug)]
pub struct Report {
    pub workload: &'static str,
    pub interface: String,
    pub mode: Mode,
    pub packets: u64,
    /// For a receiver, from its first packet to its last.
    pub time: Duration,
    /// One for each queue.
    pub statistics: Vec<Statistics>,
    /// Packets that the filter meant for a socket, on a queue that had none.
    pub unclaimed: u64,
}

impl Report {
    fn drops(&self) -> [(&'static str, u64); 7] {
        let total: Statistics = self.statistics.iter().sum();
        [
            ("rx_dropped", total.rx_dropped),
            ("rx_ring_full", total.rx_ring_full),
            ("rx_fill_empty", total.rx_fill_empty),
            ("rx_invalid", total.rx_invalid),
            ("tx_dropped", total.tx_dropped),
            ("tx_invalid", total.tx_invalid),
            ("unclaimed", self.unclaimed),
        ]
    }

    pub fn print(&self, json: bool) -> Result<()> {
        if json { print_json(&self.to_json()) } else { print_text(&self.to_string()) }
    }

    /// The packets that were handed to the device and did not leave.
    pub fn refused(&self) -> u64 {
        self.statistics.iter().sum::<Statistics>().tx_dropped
    }

    /// For a sender whose `packets` are those that it handed over: leaves out the refused ones.
    pub fn without_refused(mut self) -> Self {
        self.packets = self.packets.saturating_sub(self.refused());
        self
    }

    /// Words for an error about [refused](Self::refused) packets.
    pub fn refusal(&self) -> String {
        format!(
            "the device refused {} of the packets; check the link and the MTU at both ends, and send \
             more slowly if the receiver is full",
            self.refused()
        )
    }

    fn to_json(&self) -> String {
        let mut object = serde_json::json!({
            "workload": self.workload,
            "interface": self.interface,
            "mode": self.mode.to_string(),
            "queues": self.statistics.len(),
            "packets": self.packets,
            "seconds": self.time.as_secs_f64(),
            "mpps": mpps(self.packets, self.time),
        });
        for (name, count) in self.drops() {
            object[name] = count.into();
        }
        object.to_string()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { workload, packets, time, .. } = *self;
        let (rate, seconds) = (mpps(packets, time), time.as_secs_f64());
        write!(f, "{workload}: {rate:.3} Mpps, {packets} packets in {seconds:.2} s")?;
        let mut drops = self.drops().into_iter().filter(|&(_, count)| count > 0).peekable();
        if drops.peek().is_none() {
            return write!(f, ", no drops");
        }
        drops.try_for_each(|(name, count)| write!(f, ", {name} {count}"))
    }
}
