//! Choosing cores, and reading their time. A failure here ends the benchmark with a panic.

use std::fs;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::{ClockId, clock_getcpuclockid, clock_gettime};
use nix::unistd::{Pid, SysconfVar, sysconf};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The cores on which this thread may run.
pub fn allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(THIS_THREAD).unwrap();
    (0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap()).collect()
}

/// Keeps this thread on `core`.
pub fn pin(core: usize) {
    let mut set = CpuSet::new();
    set.set(core).unwrap();
    sched_setaffinity(THIS_THREAD, &set).unwrap();
}

fn seconds(clock: ClockId) -> f64 {
    Duration::from(clock_gettime(clock).unwrap()).as_secs_f64()
}

/// The CPU time of this thread so far.
pub fn thread_seconds() -> f64 {
    seconds(ClockId::CLOCK_THREAD_CPUTIME_ID)
}

/// The CPU time of this process so far.
pub fn process_seconds() -> f64 {
    seconds(ClockId::CLOCK_PROCESS_CPUTIME_ID)
}

/// The CPU time of the child process `pid` so far.
pub fn child_seconds(pid: u32) -> f64 {
    seconds(clock_getcpuclockid(Pid::from_raw(pid.cast_signed())).unwrap())
}

/// The CPU time of this process's other threads so far, xskit's own among them.
pub fn other_threads_seconds() -> f64 {
    process_seconds() - thread_seconds()
}

/// The number of cores in the machine.
pub fn machine_cores() -> usize {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    // The first line has the sums.
    stat.lines().filter(|line| line.starts_with("cpu")).count() - 1
}

/// The idle time of all cores so far. The kernel measures it exactly, while it only samples the time of
/// softirqs, so busy time is best taken as what is not idle.
pub fn idle_seconds() -> f64 {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let sums: Vec<&str> = stat.split_whitespace().take(6).collect();
    let idle: f64 = sums[4].parse().unwrap();
    let iowait: f64 = sums[5].parse().unwrap();
    let ticks_per_second = sysconf(SysconfVar::CLK_TCK).unwrap().unwrap();
    (idle + iowait) / ticks_per_second as f64
}

/// The seconds for which any core is busy while `work` runs.
///
/// # Errors
///
/// That of `work`.
pub fn machine_seconds<E>(work: impl FnOnce() -> Result<(), E>) -> Result<f64, E> {
    let idle_before = idle_seconds();
    let start = Instant::now();
    work()?;
    let seconds = start.elapsed().as_secs_f64();
    let idle = idle_seconds() - idle_before;
    Ok(machine_cores() as f64 * seconds - idle)
}

/// The scheduler's ticks that found some threads running, as seconds. A kernel may learn only from
/// these whether time went to user space, so their ratio needs some seconds of CPU to settle.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticks {
    /// Those in user space.
    pub user: f64,
    /// Those in user space or the kernel.
    pub total: f64,
}

impl Ticks {
    /// Those of this process's other threads so far, xskit's own among them.
    pub fn of_other_threads() -> Self {
        // The kernel's CPUCLOCK_PROF and CPUCLOCK_VIRT clocks of the caller. Unlike the times of
        // `getrusage` they are not scaled, so a thread's can be subtracted from the process's.
        const PROCESS_TOTAL: ClockId = ClockId::from_raw(-8);
        const PROCESS_USER: ClockId = ClockId::from_raw(-7);
        const THREAD_TOTAL: ClockId = ClockId::from_raw(-4);
        const THREAD_USER: ClockId = ClockId::from_raw(-3);
        Self {
            user: seconds(PROCESS_USER) - seconds(THREAD_USER),
            total: seconds(PROCESS_TOTAL) - seconds(THREAD_TOTAL),
        }
    }

    /// Those that came after `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        Self { user: self.user - earlier.user, total: self.total - earlier.total }
    }
}
