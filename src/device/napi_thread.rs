//! Finding the kernel thread of a threaded NAPI instance.

use std::fs;

use nix::unistd::Pid;

use crate::sys::netlink::Napi;

/// The flag of a kernel thread in `/proc/PID/stat`.
const PF_KTHREAD: u64 = 0x0020_0000;

/// `None` if `napi` has no thread, or this PID namespace hides it. Older kernels give a PID of the first
/// namespace, which in another is nobody's or a stranger's.
pub(crate) fn napi_thread(napi: &Napi) -> Option<Pid> {
    let pid = napi.pid()?;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let (start, fields) = stat.rsplit_once(')')?;
    // The flags are the seventh field after the name.
    let flags: u64 = fields.split_whitespace().nth(6)?.parse().ok()?;
    if flags & PF_KTHREAD == 0 || !start.starts_with(&format!("{pid} (napi/")) {
        return None;
    }
    Some(Pid::from_raw(pid.cast_signed()))
}
