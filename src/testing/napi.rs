//! Moving a link's receive work to kernel threads, whose core can be chosen and whose time can be read.

use std::time::Duration;
use std::{fs, io};

use nix::unistd::Pid;

use super::Link;
use crate::device::{DeviceFiles, napi_thread};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::affinity;
use crate::sys::netlink::{Napi, Netdev};

const OPERATION: &str = "give a test interface NAPI threads";

/// The kernel threads that receive for one link, from [`Link::threaded_napi`]. Dropping this gives
/// the link its earlier setting back.
#[derive(Debug)]
#[must_use = "dropping it switches threaded NAPI off again"]
pub struct NapiThreads {
    interface: String,
    pids: Vec<Pid>,
    files: DeviceFiles,
    earlier_setting: String,
}

impl Link {
    /// Has kernel threads on `core` do this link's receive work, one thread for each queue.
    ///
    /// On veth the sender's core otherwise does that work, so a generator limits every receiver. With
    /// the threads on the receiver's core, that core pays for receiving, as it does with a NIC.
    ///
    /// The link must have NAPI by now. A veth has it while a native XDP program is attached or GRO is
    /// on, and the threads end with it.
    ///
    /// ```no_run
    /// use xskit::testing::VethPair;
    /// use xskit::{Filter, Port};
    ///
    /// let veth = VethPair::builder().build()?;
    /// let _inside = veth.near().namespace().enter()?;
    /// let port = Port::builder(veth.near().name(), Filter::all()).open()?;
    /// let threads = veth.near().threaded_napi(1)?;
    /// // Receive on core 1.
    /// println!("the kernel's share was {:?}", threads.cpu_time()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) if the link has no NAPI, if the kernel does not name the
    /// threads, which it does from Linux 6.8, or if a PID namespace hides them.
    /// [`InvalidInput`](ErrorKind::InvalidInput) if they cannot run on `core`.
    pub fn threaded_napi(&self, core: usize) -> Result<NapiThreads> {
        let started = self.namespace.run(|| NapiThreads::start(self, core))?;
        started.map_err(|error| error.on(self.name()))
    }
}

impl NapiThreads {
    /// Runs in the link's namespace.
    fn start(link: &Link, core: usize) -> Result<Self> {
        let device = link.device()?;
        let files = DeviceFiles::open(&device).map_err(cannot_switch)?;
        let earlier_setting = files.read("threaded").map_err(cannot_switch)?;
        files.write("threaded", "1").map_err(cannot_switch)?;
        // From here on, a failure restores the setting.
        let interface = link.name().to_owned();
        let mut threads = Self { interface, pids: Vec::new(), files, earlier_setting };

        let napis = threaded_napis(device.index()).map_err(|error| Error::io(OPERATION, &error))?;
        if napis.is_empty() {
            return Err(unsupported(
                "the kernel does not say which threads are this interface's",
                "use Linux 6.8 or later, and switch the interface on",
            ));
        }
        for napi in &napis {
            let Some(pid) = napi_thread(napi) else {
                return Err(unsupported(
                    "the kernel's threads cannot be seen from this PID namespace",
                    "run outside the container, or give it the host's PID namespace",
                ));
            };
            pin(pid, core)?;
            threads.pids.push(pid);
        }
        Ok(threads)
    }

    /// The threads' process ids, for `renice` or a profiler.
    pub fn pids(&self) -> Vec<u32> {
        self.pids.iter().map(|pid| pid.as_raw().cast_unsigned()).collect()
    }

    /// The CPU time of all the threads so far. The scheduler adds to it whenever a thread stops running,
    /// and at each tick while one runs.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) if the threads have ended, as they do when the link loses
    /// its NAPI.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut total = Duration::ZERO;
        for &pid in &self.pids {
            let Some(time) = run_time(pid) else {
                let error = Error::new(
                    ErrorKind::Unsupported,
                    "read the time of NAPI threads",
                    "a thread has ended, or the kernel keeps no scheduler statistics",
                    "read it while the XDP program is attached, on a kernel with CONFIG_SCHED_INFO",
                );
                return Err(error.on(&self.interface));
            };
            total += time;
        }
        Ok(total)
    }
}

impl Drop for NapiThreads {
    fn drop(&mut self) {
        // An interface that was deleted, or has lost its NAPI, refuses this.
        let _ = self.files.write("threaded", &self.earlier_setting);
    }
}

fn unsupported(reason: &'static str, remedy: &'static str) -> Error {
    Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy)
}

fn cannot_switch(error: io::Error) -> Error {
    if error.raw_os_error() == Some(libc::EOPNOTSUPP) {
        return unsupported(
            "the interface has no NAPI",
            "attach a native XDP program first, or switch GRO on",
        );
    }
    Error::new(
        ErrorKind::Unsupported,
        OPERATION,
        format!("its `threaded` setting in sysfs cannot be changed: {error}"),
        "run as root, where sysfs can be mounted and written",
    )
}

fn pin(pid: Pid, core: usize) -> Result<()> {
    affinity::confine(pid, &[core]).map_err(|errno| match errno {
        nix::errno::Errno::EINVAL => Error::new(
            ErrorKind::InvalidInput,
            OPERATION,
            format!("the threads cannot run on core {core}"),
            "choose a core that is online",
        ),
        _ => Error::os(OPERATION, errno),
    })
}

fn run_time(pid: Pid) -> Option<Duration> {
    let statistics = fs::read_to_string(format!("/proc/{pid}/schedstat")).ok()?;
    let nanoseconds = statistics.split_whitespace().next()?.parse().ok()?;
    Some(Duration::from_nanos(nanoseconds))
}

/// Those of the interface with this index. There are none on a kernel that cannot list them.
fn threaded_napis(index: u32) -> io::Result<Vec<Napi>> {
    let Some(mut netdev) = Netdev::open()? else { return Ok(Vec::new()) };
    let mut napis = netdev.napis(index)?;
    napis.retain(|napi| napi.pid().is_some());
    Ok(napis)
}
