//! What is registered with tokio.
//!
//! tokio's own timers count in milliseconds, which is too coarse for a nap. And while a socket is
//! registered with tokio, the kernel notifies epoll of each packet, whether or not a task waits. So the
//! sockets and a timerfd usually go into an [`EpollSet`] of their own, which the sockets leave while they
//! are busy, and tokio watches that.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ::tokio::io::Interest;
use ::tokio::io::unix::AsyncFd;
use nix::errno::Errno;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::sys::epoll::{Epoll, Trigger};
use crate::wait::{Descriptor, WaitSet};

#[derive(Debug)]
pub(super) struct WatchedFd(pub(super) Arc<dyn Descriptor>);

impl WatchedFd {
    /// Registers it for reading. The caller is in a runtime.
    #[expect(unsafe_code, reason = "tokio has no safe way to register a descriptor")]
    pub(super) fn register(self) -> io::Result<AsyncFd<Self>> {
        // SAFETY: the value keeps its descriptor open and unchanged for as long as it lives.
        Ok(unsafe { AsyncFd::register_with_interest(self, Interest::READABLE) }?)
    }
}

impl AsRawFd for WatchedFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// An epoll instance with a fine timer, and at times with the descriptors of one `WaitSet`.
#[derive(Debug)]
pub(super) struct EpollSet {
    pub(super) epoll: Arc<Epoll>,
    timer: TimerFd,
    has_descriptors: bool,
    /// The timer, if it was ever set, fires no sooner than this.
    fires_at: Option<Instant>,
}

impl EpollSet {
    pub(super) fn new() -> io::Result<Self> {
        let epoll = Epoll::new()?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        epoll.add(&timer, Trigger::Readable, 0)?;
        Ok(Self { epoll: Arc::new(epoll), timer, has_descriptors: false, fires_at: None })
    }

    /// Puts the descriptors of `set`, which is always the same, in the epoll instance or takes them out.
    /// Merely masking their events would leave the kernel most of its work for each packet.
    pub(super) fn watch(&mut self, set: &WaitSet, is_wanted: bool) -> io::Result<()> {
        if self.has_descriptors == is_wanted {
            return Ok(());
        }
        for descriptor in set.descriptors() {
            let changed = if is_wanted {
                self.epoll.add(descriptor, Trigger::Readable, 0)
            } else {
                self.epoll.delete(descriptor)
            };
            // An earlier call may have failed halfway.
            if !matches!(changed, Err(Errno::EEXIST | Errno::ENOENT)) {
                changed?;
            }
        }
        self.has_descriptors = is_wanted;
        Ok(())
    }

    /// Makes an event come within `time`, which is not zero. A timer that will do so already is left.
    ///
    /// The timer is never read: tokio waits for edges, and setting the timer again clears it.
    pub(super) fn fire_within(&mut self, time: Duration) -> io::Result<()> {
        let now = Instant::now();
        let deadline = now + time;
        if self.fires_at.is_some_and(|fires_at| now < fires_at && fires_at <= deadline) {
            return Ok(());
        }
        self.timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty())?;
        self.fires_at = Some(deadline);
        Ok(())
    }
}
