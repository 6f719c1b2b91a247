//! What a command prints: notes on standard error, and its results on standard output. Control
//! characters are escaped here, so all text goes through this file.

use std::fmt;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use xskit::diagnostics::Counts;
use xskit::socket::Direction;
use xskit::umem::Framing;
use xskit::{Fallback, Mode, Port};

use super::error::Result;
use super::interrupt::every;

const RATE_INTERVAL: Duration = Duration::from_secs(1);

/// Writes a line to standard error. A closed one is no reason to stop.
pub fn note(line: fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{}", escape_text(&line.to_string()));
}

/// Writes one or more lines to standard output.
pub fn print_text(text: &str) -> Result<()> {
    let lines: Vec<_> = text.split('\n').map(escape_text).collect();
    Ok(writeln!(io::stdout(), "{}", lines.join("\n"))?)
}

/// Writes JSON, which is on one line, to standard output.
pub fn print_json(json: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", escape_json(json))?)
}

fn mpps(packets: u64, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { packets as f64 / time.as_secs_f64() / 1e6 }
}

/// Gives a function to call now and then, which prints a line each second. `read_packets` says how many
/// have been handled.
pub fn rate_lines(workload: &str, read_packets: impl Fn() -> u64) -> impl FnMut() {
    let start = Instant::now();
    let mut before = 0;
    every(RATE_INTERVAL, move |interval| {
        let packets = read_packets();
        let seconds = start.elapsed().as_secs();
        let rate = mpps(packets - before, interval);
        note(format_args!("{workload:>7} {seconds:>4} s {rate:>8.3} Mpps {packets:>14} packets"));
        before = packets;
    })
}

/// Under a summary, says what became of `count` packets, if there were any.
pub fn note_count(count: u64, fate: &str) {
    if count > 0 {
        note(format_args!("  {count} {fate}"));
    }
}

/// Says which mode `port` got, and why not a better one.
pub fn announce<D: Direction, F: Framing>(workload: &str, interface: &str, port: &Port<D, F>) {
    let queues = port.sockets().len();
    let plural = if queues == 1 { "" } else { "s" };
    // Generic and native say where a program runs, and sending needs none.
    let is_copy = port.program().is_none() && port.mode() != Mode::ZeroCopy;
    let mode = if is_copy { "copy".to_owned() } else { port.mode().to_string() };
    note(format_args!("{workload} on {interface}: {mode} mode, {queues} queue{plural}"));
    explain(&port.fallbacks());
}

pub fn explain(fallbacks: &[Fallback]) {
    for fallback in fallbacks {
        note(format_args!("  {fallback}"));
    }
}

/// The result of rxdrop, txpush, l2fwd or replay.
#[derive(Debug)]
pub struct RunSummary {
    pub workload: &'static str,
    pub interface: String,
    pub mode: Mode,
    pub packets: u64,
    /// For a receiver, from its first packet to its last.
    pub time: Duration,
    pub queues: usize,
    /// Of all the sockets together.
    pub counts: Counts,
    /// Packets that the filter meant for a socket, on a queue that had none.
    pub unclaimed: u64,
}

impl RunSummary {
    fn drops(&self) -> [(&'static str, u64); 7] {
        let total = &self.counts;
        [
            ("rx_dropped", total.drops.rx_dropped),
            ("rx_ring_full", total.drops.rx_ring_full),
            ("rx_fill_empty", total.rx_fill_empty),
            ("rx_invalid", total.rx_invalid),
            ("tx_dropped", total.drops.tx_dropped),
            ("tx_invalid", total.drops.tx_invalid),
            ("unclaimed", self.unclaimed),
        ]
    }

    pub fn print(&self, json: bool) -> Result<()> {
        if json { print_json(&self.to_json()) } else { print_text(&self.to_string()) }
    }

    /// The packets that were handed to the device and did not leave.
    pub fn refused(&self) -> u64 {
        self.counts.drops.tx_dropped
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
            "queues": self.queues,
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

impl fmt::Display for RunSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { workload, packets, time, .. } = *self;
        let rate = mpps(packets, time);
        let seconds = time.as_secs_f64();
        write!(f, "{workload}: {rate:.3} Mpps, {packets} packets in {seconds:.2} s")?;
        let drops = self.drops();
        if drops.iter().all(|&(_, count)| count == 0) {
            return write!(f, ", no drops");
        }
        for (name, count) in drops {
            if count > 0 {
                write!(f, ", {name} {count}")?;
            }
        }
        Ok(())
    }
}

/// `text` with each control character written as Rust would, such as `\n` or `\u{1b}`. An interface, a
/// file or a process can have any name, which must not steer the terminal.
pub fn escape_text(text: &str) -> String {
    escape(text, |letter| letter.escape_default().to_string())
}

/// The same JSON on one line, with escapes for the control characters that JSON allows in a string.
fn escape_json(json: &str) -> String {
    escape(json, |letter| format!("\\u{:04x}", u32::from(letter)))
}

fn escape(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        // These break a line, or reorder what follows them.
        let moves_text = matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if letter.is_control() || moves_text {
            escaped += &spell(letter);
        } else {
            escaped.push(letter);
        }
    }
    escaped
}
