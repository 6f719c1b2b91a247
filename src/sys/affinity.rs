//! The cores that a thread may run on.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

pub(crate) const THIS_THREAD: Pid = Pid::from_raw(0);

/// The calling thread's, which its cpuset limits.
pub(crate) fn allowed_cores() -> nix::Result<Vec<usize>> {
    let set = sched_getaffinity(THIS_THREAD)?;
    Ok((0..CpuSet::count()).filter(|&core| set.is_set(core) == Ok(true)).collect())
}

/// The cores need not be among the thread's present ones, as one set aside with `isolcpus` is not.
pub(crate) fn confine(thread: Pid, cores: &[usize]) -> nix::Result<()> {
    let mut set = CpuSet::new();
    for &core in cores {
        set.set(core)?;
    }
    sched_setaffinity(thread, &set)
}
