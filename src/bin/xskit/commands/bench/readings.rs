//! The kernel's counters that a trial reads before and after: CPU time, and an interface's drops.

use std::fs;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use nix::unistd::{SysconfVar, sysconf};

use crate::support::error::Result;
use crate::support::port::TestInterface;

fn read_proc(path: &str) -> Result<String> {
    let bytes =
        fs::read(path).map_err(|error| format!("cannot read {path}: {error}; mount /proc"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn numbers(text: &str) -> Vec<u64> {
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

/// CPU time so far.
pub struct CpuReading {
    at: Instant,
    cores: usize,
    /// Of all cores. The kernel measures it exactly, while it only samples the time of softirqs.
    idle_seconds: f64,
    process: Duration,
}

impl CpuReading {
    pub fn now() -> Result<Self> {
        let stat = read_proc("/proc/stat")?;
        let at = Instant::now();
        let mut lines = stat.lines();
        let [_user, _nice, _system, idle, iowait, ..] = numbers(lines.next().unwrap_or(""))[..]
        else {
            return Err("cannot find the idle time in /proc/stat".into());
        };
        let ticks_per_second = sysconf(SysconfVar::CLK_TCK)?.ok_or("the clock has no ticks")?;
        Ok(Self {
            at,
            cores: lines.filter(|line| line.starts_with("cpu")).count(),
            idle_seconds: (idle + iowait) as f64 / ticks_per_second as f64,
            process: clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)?.into(),
        })
    }

    /// How many cores this process has kept busy since `start`.
    pub fn process_cores_since(&self, start: &Self) -> f64 {
        (self.process - start.process).div_duration_f64(self.at - start.at)
    }

    /// How many cores of the machine have been busy since `start`.
    pub fn busy_cores_since(&self, start: &Self) -> f64 {
        let idle = (self.idle_seconds - start.idle_seconds) / (self.at - start.at).as_secs_f64();
        // The idle time comes in whole ticks, which is coarse for a short trial.
        (self.cores as f64 - idle).max(self.process_cores_since(start))
    }
}

/// What an interface has dropped so far.
pub struct InterfaceDrops {
    pub rx: u64,
    pub tx: u64,
}

impl InterfaceDrops {
    pub fn read(interface: &TestInterface) -> Result<Self> {
        let _inside = interface.enter()?;
        let name = interface.device.name();
        // Unlike sysfs, this file is always that of the thread's own network namespace.
        let table = read_proc("/proc/thread-self/net/dev")?;
        let mut rows = table.lines().filter_map(|line| line.split_once(':'));
        let row = rows.find(|(label, _)| label.trim_start_matches(' ') == name);
        let Some(&[_, _, _, rx_dropped, rx_fifo, _, _, _, _, _, _, tx_dropped, ..]) =
            row.map(|(_, counters)| numbers(counters)).as_deref()
        else {
            return Err(format!("{name} has been deleted or renamed").into());
        };
        // The first has what the NIC missed for lack of a buffer.
        Ok(Self { rx: rx_dropped + rx_fifo, tx: tx_dropped })
    }
}
