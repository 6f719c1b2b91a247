//! `xskit top`: what the kernel knows of any process's AF_XDP sockets, each second.

mod diag;
mod iterator;
mod json;
mod rates;
mod sample;
mod survey;
mod text;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::Args;
use console::Term;

use crate::support::args::parse_seconds;
use crate::support::error::Result;
use crate::support::interrupt::Interrupt;
use crate::support::report::{print_json, print_text};
use crate::support::retry::{TICK, retry};
use rates::Report;
use survey::Surveyor;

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
    let (surveyor, terminal) = (Surveyor::new(args.interface.clone()), Term::stdout());
    let is_live = !args.once && !args.json && io::stdout().is_terminal();
    let (mut before, mut screen) = (surveyor.survey()?, None);
    loop {
        let interval =
            if is_live && screen.is_none() { args.interval.min(FIRST_WAIT) } else { args.interval };
        let is_due = || (before.time.elapsed() >= interval).then_some(());
        if retry(TICK.min(args.interval / 20), is_due, || interrupt.is_set()).is_none()
            || interrupt.is_set()
        {
            return Ok(());
        }
        let now = surveyor.survey()?;
        let report = Report::between(&std::mem::replace(&mut before, now), &before);
        let size = terminal.size_checked().map(|(rows, columns)| [rows, columns].map(usize::from));
        let [rows, columns] = size.unwrap_or([usize::MAX; 2]);
        if args.json {
            print_json(&json::render(&report).to_string())?;
        } else if is_live {
            screen.get_or_insert_with(Screen::enter).draw(
                text::render(&report, columns),
                rows,
                columns,
            )?;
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
