//! Making the receiver's core do the kernel's receive work on veth, as it does with a NIC. A failure
//! here ends the benchmark with a panic.

use std::process::Command;
use std::time::Duration;

use xskit::testing::{Link, NapiThreads};

/// What `Executor::defer_interrupts` sets when it coalesces.
const DEFERRAL: Duration = Duration::from_micros(20);
const EMPTY_POLLS: u32 = 2;

fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

fn run_beside(link: &Link, command: &mut Command) {
    link.namespace().run(|| run(command)).unwrap();
}

/// Has threads on `core` receive all that `far` sends to `near`, with or without an XDP program.
pub fn receive_on(core: usize, near: &Link, far: &Link) -> NapiThreads {
    // GRO gives a veth its NAPI. With no program, only packets from a peer without TSO are queued there.
    run_beside(near, Command::new("ethtool").args(["-K", near.name(), "gro", "on"]));
    run_beside(far, Command::new("ethtool").args(["-K", far.name(), "tso", "off"]));
    near.threaded_napi(core).unwrap_or_else(|error| panic!("{error}"))
}

/// Gives the threads a nice value, which sets their share of a core that is overloaded.
pub fn renice(threads: &NapiThreads, nice: i32) {
    for pid in threads.pids() {
        run(Command::new("renice").args([&nice.to_string(), "-p", &pid.to_string()]));
    }
}

/// Defers the link's interrupts as xskit's executor would, for a contestant that has no such setting.
pub fn defer_interrupts(link: &Link) {
    // Only a sysfs that was mounted in the link's namespace shows it.
    let script = format!(
        "mount -n -t sysfs sysfs /sys; cd /sys/class/net/{}; \
         echo {EMPTY_POLLS} > napi_defer_hard_irqs; echo {} > gro_flush_timeout",
        link.name(),
        DEFERRAL.as_nanos()
    );
    let in_own_mounts = ["--mount", "--propagation", "private", "sh", "-ec", &script];
    run_beside(link, Command::new("unshare").args(in_own_mounts));
}
