//! `xskit top`: what the kernel knows of any process's AF_XDP sockets, each second.
//!
//! `survey` takes a reading of all sockets, with the BPF `iterator` or else with `diag`. `rates` compares two
//! readings, and `text` or `json` prints the result.

mod diag;
mod iterator;
mod json;
mod rates;
mod survey;
mod text;

use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::Duration;

use clap::Args;
use console::Term;
use rates::TopReport;
use survey::Surveyor;

use crate::support::args::parse_seconds;
use crate::support::error::Result;
use crate::support::interrupt::{Interrupt, TICK};
use crate::support::report::{print_json, print_text};

pub const EXAMPLES: &str = "\
The processes need not cooperate, nor use xskit. Run it as root; otherwise it says what it cannot see.
Bytes are estimated from the lengths of each ring's last 128 packets.

Examples:
  xskit top
  xskit top -i eth0 --interval 0.2
  xskit top -i eth0 --once --json";

/// A terminal is not left blank for longer.
const FIRST_WAIT: Duration = Duration::from_millis(200);

#[derive(Debug, Args)]
pub struct TopArgs {
    /// Show this interface alone [default: all that have an AF_XDP socket or an XDP program]
    #[arg(short, long, value_name = "IFACE")]
    interface: Option<String>,
    /// The time between two reports, which may be fractional
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = parse_seconds)]
    interval: Duration,
    /// Print one report, after one interval
    #[arg(long)]
    once: bool,
    /// Print each report as one JSON object on one line
    #[arg(long)]
    json: bool,
}

pub fn run(args: &TopArgs, interrupt: &Interrupt) -> Result<()> {
    let surveyor = Surveyor::new(args.interface.clone());
    let terminal = Term::stdout();
    let is_live = !args.once && !args.json && io::stdout().is_terminal();
    // Short enough not to stretch a short interval much.
    let pause = TICK.min(args.interval / 20);
    let mut before = surveyor.survey()?;
    let mut screen = None;
    loop {
        let interval =
            if is_live && screen.is_none() { args.interval.min(FIRST_WAIT) } else { args.interval };
        while before.time.elapsed() < interval && !interrupt.is_set() {
            thread::sleep(pause);
        }
        if interrupt.is_set() {
            return Ok(());
        }
        let now = surveyor.survey()?;
        let report = TopReport::between(&before, &now);
        before = now;

        let (rows, columns) = match terminal.size_checked() {
            Some((rows, columns)) => (rows.into(), columns.into()),
            None => (usize::MAX, usize::MAX),
        };
        if args.json {
            print_json(&json::render(&report))?;
        } else if is_live {
            let screen = screen.get_or_insert_with(Screen::enter);
            screen.draw(text::render(&report, columns), rows, columns)?;
        } else {
            let gap = if args.once { "" } else { "\n" };
            print_text(&(text::render(&report, columns).join("\n") + gap))?;
        }
        if args.once {
            return Ok(());
        }
    }
}

/// The terminal's alternate screen, which gives back what was there before.
struct Screen;

impl Screen {
    fn enter() -> Self {
        let _ = write!(io::stdout(), "\x1b[?1049h");
        Self
    }

    /// Each line overwrites the one before, since clearing first would flicker.
    fn draw(&self, mut lines: Vec<String>, rows: usize, columns: usize) -> io::Result<()> {
        if lines.len() > rows {
            let more = format!("{} more lines; --once prints all", lines.len() - rows + 1);
            lines.truncate(rows.saturating_sub(1));
            lines.push(console::truncate_str(&more, columns, "").into());
        }
        let mut out = io::stdout().lock();
        write!(out, "\x1b[H\x1b[2K{}\x1b[J", lines.join("\r\n\x1b[2K"))?;
        out.flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write!(io::stdout(), "\x1b[?1049l").and_then(|()| io::stdout().flush());
    }
}
