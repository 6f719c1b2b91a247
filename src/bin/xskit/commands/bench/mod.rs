//! `xskit bench`: measuring the loss, the latency and the highest rate of a device.
//!
//! This file has the two kinds of run: one trial, and a search. Their flags are in `args`.
//!
//! | Files | Job |
//! |---|---|
//! | `path`, `packets`, `ports` | set-up: the interfaces; the next hop and the traffic; the cores and the sockets |
//! | `workers`, `stamp`, `tally` | the data path: the threads; what they write in a packet; counting what comes back |
//! | `tester`, `trial`, `readings` | running one trial; its result; the kernel's counters that go into that |
//! | `search` | choosing the rates to try |
//! | `output`, `chart` | showing the results |

mod args;
mod chart;
mod output;
mod packets;
mod path;
mod ports;
mod readings;
mod search;
mod stamp;
mod tally;
mod tester;
mod trial;
mod workers;

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

pub use args::{BenchArgs, EXAMPLES, explain_dst_mac};
use indicatif::HumanCount;
use output::SearchReport;
use packets::NextHop;
use path::{TestPath, is_veth};
use ports::{Cores, Ports};
use tester::{Tester, with_tester};
use trial::{Load, Trial};
use xskit::umem::{MultiBuffer, SingleBuffer};

use crate::support::error::{Error, Result};
use crate::support::framing::Framed;
use crate::support::interrupt::Interrupt;
use crate::support::limit::Rate;
use crate::support::report::note;
use crate::support::traffic::check_sizes;

const DURATION: Duration = Duration::from_secs(5);
/// As long as RFC 2544 waits.
const TIMEOUT: Duration = Duration::from_secs(2);
const FINAL_TRIAL: Duration = Duration::from_secs(3);
const SEARCH_TIMEOUT: Duration = Duration::from_millis(100);
/// The loads at which a search measures latency, and the further ones for a chart. Both are percentages of
/// the rate that it has found.
const LATENCY_LOADS: [u32; 3] = [10, 50, 90];
const CHART_LOADS: [u32; 7] = [30, 70, 100, 105, 115, 130, 150];
/// A NIC whose link was reset can have a carrier for seconds before its switch forwards again.
const LINK_WAIT: Duration = Duration::from_secs(15);

pub fn run(args: &BenchArgs, interrupt: &Interrupt) -> Result<()> {
    if args.modes.multi_buffer {
        bench::<MultiBuffer>(args, interrupt)
    } else {
        bench::<SingleBuffer>(args, interrupt)
    }
}

fn bench<F: Framed>(args: &BenchArgs, interrupt: &Interrupt) -> Result<()> {
    let cores = Cores::choose(args)?;
    let path = TestPath::new(args, cores.sending.len())?;
    let next_hop = NextHop::find(args, &path, interrupt)?;
    let traffic = packets::make_traffic(args, &path.tx.device, &next_hop, interrupt)?;
    check_sizes(&args.packets, &traffic, &path.tx.device, args.modes.multi_buffer)?;
    if let Some(file) = &args.chart {
        // Better now than after the search.
        check_writable(file).map_err(|error| in_chart(file, error))?;
    }

    if args.tx.is_none() {
        note(format_args!(
            "bench on a private veth pair; name your own interfaces with --tx and --rx"
        ));
    }
    let ports = Ports::<F>::open(args, &path, traffic, cores)?;
    let mac = next_hop.mac.map(|byte| format!("{byte:02x}")).join(":");
    note(format_args!("  the packets go to {mac} ({})", next_hop.owner));
    with_tester(args, &path, ports, interrupt, |tester| {
        let start = Instant::now();
        let mut session = Session { args, path: &path, interrupt, tester, start, timeout: TIMEOUT };
        if args.searches() { session.search() } else { session.one_trial() }
    })
}

/// It leaves an earlier file as it is, and makes no new one.
fn check_writable(file: &Path) -> io::Result<()> {
    let is_new = !file.exists() && !file.is_symlink();
    File::options().append(true).create(true).open(file)?;
    if is_new { fs::remove_file(file) } else { Ok(()) }
}

fn in_chart(file: &Path, error: io::Error) -> Error {
    format!("cannot write {}: {error}; give --chart another path", file.display()).into()
}

struct Session<'a, 'b> {
    args: &'a BenchArgs,
    path: &'a TestPath,
    interrupt: &'a Interrupt,
    tester: &'a mut Tester<'b>,
    start: Instant,
    /// For the next trial of a search. The first gets a long one, and so shows how slow packets can be.
    timeout: Duration,
}

impl Session<'_, '_> {
    fn one_trial(&mut self) -> Result<()> {
        let args = self.args;
        if self.may_have_reset_link() {
            self.probe(LINK_WAIT)?;
        }
        let mut load = Load { duration: args.duration, count: args.count, ..Load::default() };
        load.pps = args.pps.map(Rate::pps);
        if load.count.is_none() {
            load.duration = load.duration.or(Some(DURATION));
        }
        let start = Instant::now();
        let mut shown = 0;
        let mut show = |sent, received| {
            let seconds = start.elapsed().as_secs();
            if seconds > shown {
                shown = seconds;
                let sent = HumanCount(sent).to_string();
                let received = HumanCount(received).to_string();
                note(format_args!("{seconds:>4} s {sent:>15} sent {received:>15} received"));
            }
        };
        let trial = self.tester.run(load, args.timeout.unwrap_or(TIMEOUT), &mut show)?;
        output::print_trial(self.path, &trial, args.json)?;
        if trial.sent == 0 && trial.refused > 0 {
            return Err(self.silence(&trial).into());
        }
        if trial.sent > 0 && trial.lost == trial.sent {
            note(format_args!("{}", self.silence(&trial)));
        }
        Ok(())
    }

    fn search(&mut self) -> Result<()> {
        let patience = if self.may_have_reset_link() { LINK_WAIT } else { Duration::ZERO };
        let probe = self.probe(patience)?;
        if probe.received == 0 && !self.interrupt.is_set() {
            return Err(self.silence(&probe).into());
        }
        let duration = self.args.duration.unwrap_or(FINAL_TRIAL);
        let mut trials = Vec::new();
        let rates = search::search(self.args.pps.map(Rate::pps), duration, &mut |load| {
            let trial = self.measure("search", load)?;
            trials.extend(trial.clone());
            Ok(trial)
        })?;
        let rates = rates.ok_or("the search was interrupted before it had a result")?;

        let mut report = SearchReport { rates, latencies: Vec::new(), trials };
        let found = report.reference().pps();
        for percent in LATENCY_LOADS {
            let pps = found * f64::from(percent) / 100.0;
            if let Some(trial) = self.measure_at("latency", pps, duration / 3)? {
                report.latencies.push((percent, trial));
            }
        }
        let drawn = match &self.args.chart {
            Some(file) => self.draw_chart(file, &report, duration / 6),
            None => Ok(()),
        };
        report.print(self.path, self.args.json)?;
        drawn
    }

    fn draw_chart(&mut self, file: &Path, report: &SearchReport, duration: Duration) -> Result<()> {
        let highest = report.rates.highest_pps;
        let found = report.reference().trial.as_ref().map_or(highest, Trial::sent_pps);
        let mut further = Vec::new();
        for percent in CHART_LOADS {
            let pps = found * f64::from(percent) / 100.0;
            further.extend(self.measure_at("chart", pps.min(highest), duration)?);
            if pps >= highest {
                break;
            }
        }
        let mut points: Vec<_> = report.latencies.iter().map(|(_, trial)| trial).collect();
        points.extend(&further);
        if further.is_empty() {
            // After Ctrl-C, the trials of the search are all that there is.
            points.extend(&report.trials);
        }
        let svg = chart::draw(&self.path.title(), &report.rates, points)?;
        fs::write(file, svg).map_err(|error| in_chart(file, error))
    }

    fn measure_at(&mut self, stage: &str, pps: f64, duration: Duration) -> Result<Option<Trial>> {
        if pps == 0.0 {
            return Ok(None);
        }
        self.measure(stage, Load::lasting(duration, Some(pps)))
    }

    /// Runs one of a search's trials, and shows it. `None` if the user has interrupted.
    fn measure(&mut self, stage: &str, load: Load) -> Result<Option<Trial>> {
        if self.interrupt.is_set() {
            return Ok(None);
        }
        let timeout = self.args.timeout.unwrap_or(self.timeout);
        self.timeout = SEARCH_TIMEOUT;
        let trial = self.tester.run(load, timeout, &mut |_, _| {})?;
        if self.interrupt.is_set() {
            return Ok(None);
        }
        if trial.sent == 0 {
            return Err(self.silence(&trial).into());
        }
        output::show_trial(stage, self.start.elapsed(), &trial);
        Ok(Some(trial))
    }

    fn may_have_reset_link(&self) -> bool {
        !is_veth(&self.path.tx) || !is_veth(self.path.rx())
    }

    /// Sends a few packets at a time until one comes back, and gives the last of these trials. That also has
    /// the device resolve its own next hop.
    fn probe(&mut self, patience: Duration) -> Result<Trial> {
        let load = Load { count: Some(16), ..Load::lasting(TIMEOUT, Some(1000.0)) };
        let start = Instant::now();
        let timeout = self.args.timeout.unwrap_or(TIMEOUT);
        loop {
            let trial = self.tester.run(load, timeout, &mut |_, _| {})?;
            if trial.received > 0 || start.elapsed() > patience || self.interrupt.is_set() {
                return Ok(trial);
            }
        }
    }

    /// Words for a trial of which nothing came back.
    fn silence(&self, trial: &Trial) -> String {
        let tx = self.path.tx.device.name();
        let rx = self.path.rx().device.name();
        if trial.sent == 0 && trial.refused == 0 {
            "a trial ended before its first packet; give a longer --duration".to_owned()
        } else if trial.sent == 0 {
            format!("{tx} refused every packet; check the link and the MTU at both ends")
        } else if trial.damaged > 0 {
            "every packet came back damaged; the device must keep the first 18 bytes of a datagram"
                .to_owned()
        } else if self.args.has_destination() {
            format!(
                "no packet reached {rx}; check the destination, and the device's routes and firewall"
            )
        } else if self.path.is_echo() {
            format!("no packet came back to {tx}; give the echo's address with --dst, or name --rx")
        } else {
            format!(
                "no packet reached {rx}; check the cables, and give a router --dst or --dst-mac"
            )
        }
    }
}
