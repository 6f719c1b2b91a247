//! The whole machine's CPU time.

use anyhow::{Context, Result};
use nix::unistd::{SysconfVar, sysconf};

/// The number of cores, and their idle time so far. The kernel measures that exactly, while it only
/// samples the time of softirqs.
pub fn idle_seconds() -> Result<(f64, f64)> {
    let text = std::fs::read_to_string("/proc/stat")?;
    let cores = text.lines().filter(|line| line.starts_with("cpu")).count() - 1;
    let idle_and_iowait = text.split_whitespace().skip(4).take(2).map(str::parse::<f64>);
    let ticks_per_second = sysconf(SysconfVar::CLK_TCK)?.context("no clock tick")?;
    Ok((cores as f64, idle_and_iowait.sum::<Result<f64, _>>()? / ticks_per_second as f64))
}
