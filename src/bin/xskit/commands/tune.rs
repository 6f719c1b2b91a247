//! `xskit tune`: fitting a NIC's settings to AF_XDP, and putting them back.

use std::fs;

use clap::{Args, value_parser};
use serde_json::{Value, json};
use xskit::Device;
use xskit::tuning::{self, Change};

use crate::support::error::Result;
use crate::support::report::{self, escape_text};

pub const EXAMPLES: &str = "\
Examples:
  xskit tune -i eth0
  xskit tune -i eth0 --queues 4 --apply
  xskit tune -i eth0 --undo";

#[derive(Debug, Args)]
pub struct TuneArgs {
    /// The network interface
    #[arg(short, long, value_name = "IFACE")]
    interface: String,
    /// The number of queues [default: one for every two physical cores near the NIC]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    queues: Option<u32>,
    /// Make the changes. Many NICs drop their link for a few seconds
    #[arg(long)]
    apply: bool,
    /// Put back what was there before the first --apply, and what a killed process left
    #[arg(long, conflicts_with_all = ["apply", "queues"])]
    undo: bool,
    /// Print one JSON object instead of commands
    #[arg(long)]
    json: bool,
}

pub fn run(args: &TuneArgs) -> Result<()> {
    let device = Device::query(&args.interface)?;
    let (changes, ending) = if args.undo {
        (tuning::undo(&device)?, "These were run.")
    } else if args.apply {
        (tuning::apply(&device, args.queues)?, "These were run, and --undo puts the settings back.")
    } else {
        (tuning::advise(&device, args.queues)?, "Nothing was changed; --apply runs these.")
    };
    if args.json {
        let changes: Value = changes.iter().map(change_json).collect();
        report::print_json(&json!({ "interface": device.name(), "changes": changes }).to_string())?;
    } else if changes.is_empty() {
        let verb = if args.undo { "undo" } else { "change" };
        report::print_text(&format!("# There is nothing to {verb}."))?;
    } else {
        report::print_text(&format!("{}# {ending}", script(&changes)))?;
    }
    if !args.undo && is_irqbalance_running() {
        report::note(format_args!(
            "irqbalance is running, and will move interrupts onto the workers' cores; stop it, or ban \
             this NIC's interrupts in its settings"
        ));
    }
    match changes.iter().filter(|change| change.refusal.is_some()).count() {
        0 => Ok(()),
        count => Err(format!("{count} of the {} changes were refused", changes.len()).into()),
    }
}

/// Commands with the same reason share a paragraph.
fn script(changes: &[Change]) -> String {
    let mut script = String::new();
    for paragraph in changes.chunk_by(|one, other| one.reason == other.reason) {
        script += &format!("# {}\n", paragraph[0].reason);
        for change in paragraph {
            let line = match &change.refusal {
                Some(error) => format!("# refused: {}: {}", change.command, error.reason()),
                None => change.command.clone(),
            };
            script += &format!("{}\n", escape_text(&line));
        }
        script.push('\n');
    }
    script
}

fn change_json(change: &Change) -> Value {
    let refusal = change.refusal.as_ref().map(xskit::Error::reason);
    json!({ "reason": change.reason, "command": change.command, "refusal": refusal })
}

fn is_irqbalance_running() -> bool {
    let Ok(processes) = fs::read_dir("/proc") else { return false };
    let name = |process: fs::DirEntry| fs::read(process.path().join("comm")).unwrap_or_default();
    processes.flatten().map(name).any(|name| name == b"irqbalance\n")
}
