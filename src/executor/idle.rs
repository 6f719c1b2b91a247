//! What a worker does when it has nothing to do.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::launch::{OPERATION, Seat};
use crate::error::{Error, Result};
use crate::queue::SocketInfo;
use crate::sys::xsk;

/// About what sleeping and waking again would cost in latency.
const ADAPTIVE_SPIN: Duration = Duration::from_micros(50);

/// How a worker waits for packets.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Wait {
    /// Reads the rings in a loop with no system call, while the kernel works on another core. The
    /// highest rate, for two cores a queue. Steer the queue's interrupt away from the worker's core.
    Spin,
    /// Runs the driver's receive loop on the worker's own core, so that one core does it all. Needs
    /// `CAP_NET_ADMIN` and a driver that has it;
    /// [`Handle::is_busy_polling`](super::Handle::is_busy_polling) tells. Otherwise it spins.
    BusyPoll,
    /// Blocks in the kernel. An idle worker costs nothing, and each burst pays for a wake-up.
    Sleep,
    /// Spins for 50 µs after the last packet, and then sleeps.
    #[default]
    Adaptive,
}

/// Wakes one worker. It costs a system call only while that worker sleeps.
#[derive(Debug)]
pub(super) struct Bell {
    rung: AtomicBool,
    sleeping: AtomicBool,
    event: EventFd,
}

impl Bell {
    pub(super) fn new() -> Result<Arc<Self>> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|errno| Error::os(OPERATION, errno))?;
        Ok(Arc::new(Self { rung: false.into(), sleeping: false.into(), event }))
    }

    pub(super) fn ring(&self) {
        // With `Idler::sleep`, one side is sure to see the other's flag.
        self.rung.store(true, Ordering::SeqCst);
        if self.sleeping.load(Ordering::SeqCst) {
            // Fails only when the count is huge, and then the worker wakes anyway.
            let _ = self.event.write(1);
        }
    }

    /// Whether it has rung since the last call.
    #[inline]
    pub(super) fn answer(&self) -> bool {
        self.rung.load(Ordering::Relaxed) && self.rung.swap(false, Ordering::SeqCst)
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ring();
    }
}

/// One worker's waiting.
#[derive(Debug)]
pub(super) struct Idler<'a> {
    seat: &'a Seat,
    idle_since: Option<Instant>,
    fds: Vec<libc::pollfd>,
}

impl<'a> Idler<'a> {
    pub(super) fn new(seat: &'a Seat, sockets: usize) -> Self {
        Self { seat, idle_since: None, fds: Vec::with_capacity(sockets + 1) }
    }

    #[inline]
    pub(super) fn note_work(&mut self) {
        self.idle_since = None;
    }

    /// Waits a little for one of `sockets` or the bell, and at most for what `limit` says.
    pub(super) fn wait<'s>(
        &mut self,
        mut sockets: impl Iterator<Item = &'s SocketInfo>,
        limit: impl FnOnce() -> Duration,
    ) -> Result<()> {
        self.seat.meter.idle_polls.add(1);
        let wait = self.seat.wait;
        match wait {
            // The probe is the system call that runs the driver. A dead device is reported elsewhere.
            Wait::BusyPoll => sockets.for_each(|socket| drop(socket.is_up())),
            Wait::Sleep => self.sleep(&mut sockets, limit())?,
            Wait::Adaptive if self.has_spun_enough() => self.sleep(&mut sockets, limit())?,
            Wait::Spin | Wait::Adaptive => std::hint::spin_loop(),
        }
        Ok(())
    }

    fn has_spun_enough(&mut self) -> bool {
        self.idle_since.get_or_insert_with(Instant::now).elapsed() >= ADAPTIVE_SPIN
    }

    fn sleep<'s>(
        &mut self,
        sockets: impl Iterator<Item = &'s SocketInfo>,
        limit: Duration,
    ) -> Result<()> {
        let bell = &self.seat.bell;
        let fds = std::iter::once(bell.event.as_fd()).chain(sockets.map(|socket| socket.as_fd()));
        self.fds.clear();
        self.fds.extend(fds.map(|fd| libc::pollfd {
            fd: fd.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        }));

        bell.sleeping.store(true, Ordering::SeqCst);
        let mut slept = Ok(());
        if !bell.rung.load(Ordering::SeqCst) && !limit.is_zero() {
            self.seat.meter.sleeps.add(1);
            slept = xsk::poll_many(&mut self.fds, limit);
        }
        bell.sleeping.store(false, Ordering::Relaxed);
        if self.fds[0].revents != 0 {
            let _ = bell.event.read();
        }
        slept.map_err(|errno| Error::os("wait for packets", errno))
    }
}
