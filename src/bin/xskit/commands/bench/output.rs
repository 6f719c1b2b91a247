//! What `xskit bench` prints: its progress, and its results as text or JSON.

use std::time::Duration;

use indicatif::HumanCount;
use serde_json::{Value, json};

use super::path::TestPath;
use super::search::{Found, Rates};
use super::tally::Latency;
use super::trial::Trial;
use crate::support::error::Result;
use crate::support::report::{note, print_json, print_text};

/// A delay that has grown by less than this is not worth a word.
const NOTABLE_GROWTH: Duration = Duration::from_millis(1);

/// What a search has found, and the trials after it.
pub struct SearchReport {
    pub rates: Rates,
    /// Each with its percentage of the rate that was found.
    pub latencies: Vec<(u32, Trial)>,
    /// Those of the search itself, in order.
    pub trials: Vec<Trial>,
}

pub fn pps_text(pps: f64) -> String {
    if pps < 100.0 {
        format!("{pps:.1} pps")
    } else {
        format!("{} pps", HumanCount(pps.round() as u64))
    }
}

pub fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

fn lost_text(trial: &Trial) -> String {
    let percent = trial.loss() * 100.0;
    if trial.lost == 0 {
        "0".to_owned()
    } else if percent < 0.001 {
        format!("{} (under 0.001%)", HumanCount(trial.lost))
    } else {
        format!("{} ({percent:.3}%)", HumanCount(trial.lost))
    }
}

fn latency_text(latency: Option<Latency>) -> String {
    let Some(Latency { p50, p99, max }) = latency else { return "none".to_owned() };
    format!("p50 {:.1}, p99 {:.1}, max {:.1}", micros(p50), micros(p99), micros(max))
}

fn latency_json(latency: Option<Latency>) -> Value {
    json!({
        "p50": latency.map(|latency| micros(latency.p50)),
        "p99": latency.map(|latency| micros(latency.p99)),
        "max": latency.map(|latency| micros(latency.max)),
    })
}

fn trial_json(trial: &Trial) -> Value {
    json!({
        "sent": trial.sent,
        "received": trial.received,
        "lost": trial.lost,
        "duplicated": trial.duplicated,
        "reordered": trial.reordered,
        "damaged": trial.damaged,
        "tester_dropped": trial.tester_dropped,
        "refused": trial.refused,
        "latency_us": latency_json(trial.latency),
        "seconds": trial.send_time.as_secs_f64(),
        "pps": trial.sent_pps(),
        "mpps": trial.received_pps() / 1e6,
        "mpps_per_core": trial.mpps_per_core(),
        "busy_cores": trial.busy_cores,
        "tester_cores": trial.tester_cores,
    })
}

fn result_json(path: &TestPath, trial: &Trial, tester_limits: &[String]) -> Value {
    let mut object = trial_json(trial);
    object["tx"] = path.tx.device.name().into();
    object["rx"] = path.rx().device.name().into();
    object["tester_limited"] = (!tester_limits.is_empty()).into();
    object["tester_limits"] = tester_limits.into();
    object
}

/// Lines of a name and a value.
#[derive(Default)]
struct Table(Vec<String>);

impl Table {
    fn row(&mut self, name: &str, value: impl std::fmt::Display) {
        self.0.push(format!("{name:<15} {value}"));
    }

    fn rate_per_core(&mut self, trial: &Trial) {
        let per_core = format!(
            "{:.3}, with {:.2} cores busy on this machine and {:.2} in the tester",
            trial.mpps_per_core(),
            trial.busy_cores,
            trial.tester_cores
        );
        self.row("mpps_per_core", per_core);
    }

    fn print(mut self, remarks: &[String]) -> Result<()> {
        if !remarks.is_empty() {
            self.0.push(String::new());
            self.0.extend_from_slice(remarks);
        }
        print_text(&self.0.join("\n"))
    }
}

fn limit_remarks(tester_limits: &[String]) -> Vec<String> {
    tester_limits.iter().map(|limit| format!("The tester was the limit: {limit}.")).collect()
}

pub fn print_trial(path: &TestPath, trial: &Trial, json: bool) -> Result<()> {
    let tester_limits = trial.tester_limits();
    if json {
        return print_json(&result_json(path, trial, &tester_limits).to_string());
    }
    let mut table = Table::default();
    let seconds = trial.send_time.as_secs_f64();
    let rate = pps_text(trial.sent_pps());
    table.row("sent", format_args!("{} in {seconds:.2} s, at {rate}", HumanCount(trial.sent)));
    table.row("received", HumanCount(trial.received));
    table.row("lost", lost_text(trial));
    table.row("duplicated", HumanCount(trial.duplicated));
    table.row("reordered", HumanCount(trial.reordered));
    for (name, count) in [
        ("damaged", trial.damaged),
        ("tester_dropped", trial.tester_dropped),
        ("refused", trial.refused),
    ] {
        if count > 0 {
            table.row(name, HumanCount(count));
        }
    }
    table.row("latency_us", latency_text(trial.latency));
    table.row("mpps", format_args!("{:.3}", trial.received_pps() / 1e6));
    table.rate_per_core(trial);
    let mut remarks = limit_remarks(&tester_limits);
    if trial.was_held_back_by_device() {
        remarks.push("The device was the limit: its queue held the sender back.".to_owned());
    }
    table.print(&remarks)
}

/// One line for a trial of a search, which began `elapsed` ago.
pub fn show_trial(stage: &str, elapsed: Duration, trial: &Trial) {
    let mut line = format!(
        "{:>4} s {stage:<7} {:>14} for {:.1} s: lost {}",
        elapsed.as_secs(),
        pps_text(trial.sent_pps()),
        trial.send_time.as_secs_f64(),
        lost_text(trial),
    );
    if trial.lost == 0 && trial.queue_growth >= NOTABLE_GROWTH {
        line += &format!(", but its delay grew by {} ms", trial.queue_growth.as_millis());
    }
    if trial.tester_dropped > 0 {
        line += &format!(", and the tester dropped {}", HumanCount(trial.tester_dropped));
    }
    note(format_args!("{line}"));
}

impl SearchReport {
    /// The rate that the latencies were measured below: the no-drop rate if there is one.
    pub fn reference(&self) -> &Found {
        if self.rates.ndr.trial.is_some() { &self.rates.ndr } else { &self.rates.pdr }
    }

    fn tester_limits(&self) -> &[String] {
        let ndr = &self.rates.ndr.tester_limits;
        if ndr.is_empty() { &self.rates.pdr.tester_limits } else { ndr }
    }

    fn is_settled(&self) -> bool {
        self.rates.ndr.is_settled && self.rates.pdr.is_settled
    }

    /// The trial of the rate that was found, or else the last that was tried.
    fn main_trial(&self) -> &Trial {
        self.reference().trial.as_ref().or(self.trials.last()).expect("a search has a trial")
    }

    pub fn print(&self, path: &TestPath, json: bool) -> Result<()> {
        if json {
            return print_json(&self.to_json(path).to_string());
        }
        let mut table = Table::default();
        table.row("ndr_pps", self.rate_text(&self.rates.ndr, "no loss"));
        table.row("pdr_pps", self.rate_text(&self.rates.pdr, "at most 0.5% loss"));
        for (percent, trial) in &self.latencies {
            let rate = pps_text(trial.sent_pps());
            table.row(
                "latency_us",
                format!("at {percent}% ({rate}): {}", latency_text(trial.latency)),
            );
        }
        if let Some(trial) = &self.reference().trial {
            for (name, count) in [("duplicated", trial.duplicated), ("reordered", trial.reordered)]
            {
                table
                    .row(name, format_args!("{} of {}", HumanCount(count), HumanCount(trial.sent)));
            }
            table.rate_per_core(trial);
        }
        let mut remarks = limit_remarks(self.tester_limits());
        if !self.is_settled() {
            remarks.push(
                "The search ended before it had settled the rates, so they are rough.".to_owned(),
            );
        }
        table.print(&remarks)
    }

    fn rate_text(&self, found: &Found, goal: &str) -> String {
        let Some(trial) = &found.trial else {
            let lowest = pps_text(self.rates.lowest_pps);
            if !found.is_settled {
                return format!("0: found no rate with {goal}");
            }
            return format!("0: found no rate with {goal}, down to {lowest}");
        };
        let mut text = format!("{}, with {goal}", HumanCount(found.pps().round() as u64));
        if trial.load.pps == Some(self.rates.highest_pps) {
            text += "; --pps allowed no more";
        }
        text
    }

    fn to_json(&self, path: &TestPath) -> Value {
        let mut object = result_json(path, self.main_trial(), self.tester_limits());
        object["ndr_pps"] = (self.rates.ndr.pps().round() as u64).into();
        object["pdr_pps"] = (self.rates.pdr.pps().round() as u64).into();
        object["settled"] = self.is_settled().into();
        let mut latencies = Vec::new();
        for (percent, trial) in &self.latencies {
            let mut entry = trial_json(trial);
            entry["percent"] = (*percent).into();
            latencies.push(entry);
        }
        object["latencies"] = latencies.into();
        object["trials"] = self.trials.iter().map(trial_json).collect();
        object
    }
}
