//! What is registered with tokio.
//!
//! tokio's own timers count in milliseconds, which is too coarse for a nap. And while a socket is
//! registered with tokio, the kernel notifies epoll of each packet, whether or not a task waits. So the
//! sockets and a timerfd usually go into an [`EpollSet`] of their own, which the sockets leave while they
//! are busy, and tokio watches that.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ::tokio::io::Interest;
use ::tokio::io::unix::AsyncFd;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::queue::SocketInfo;

#[derive(Debug)]
pub(super) enum WatchedFd {
    Socket(Arc<SocketInfo>),
    EpollSet(EpollSet),
    /// A copy of a set's other descriptors, since tokio must own what it watches.
    Others(OwnedFd),
}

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
        match self {
            Self::Socket(socket) => socket.as_fd().as_raw_fd(),
            Self::EpollSet(set) => set.epoll.0.as_raw_fd(),
            Self::Others(others) => others.as_raw_fd(),
        }
    }
}

/// An epoll instance with a fine timer, and at times with the sockets of one `WaitSet`.
#[derive(Debug)]
pub(super) struct EpollSet {
    epoll: Epoll,
    timer: TimerFd,
    has_sockets: bool,
    /// The timer, if it was ever set, fires no sooner than this.
    fires_at: Option<Instant>,
}

fn readable() -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN, 0)
}

impl EpollSet {
    pub(super) fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        epoll.add(&timer, readable())?;
        Ok(Self { epoll, timer, has_sockets: false, fires_at: None })
    }

    /// Puts `sockets`, which are always the same, in the set or takes them out. Merely masking their
    /// events would leave the kernel most of its work for each packet.
    pub(super) fn watch(&mut self, sockets: &[Arc<SocketInfo>], is_wanted: bool) -> io::Result<()> {
        if self.has_sockets == is_wanted {
            return Ok(());
        }
        for socket in sockets {
            if is_wanted {
                self.epoll.add(socket, readable())?;
            } else {
                self.epoll.delete(socket)?;
            }
        }
        self.has_sockets = is_wanted;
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
