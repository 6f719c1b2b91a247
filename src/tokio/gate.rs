//! What tokio watches in a socket's place: the socket, a fine timer, or nothing.
//!
//! tokio's own timers count in milliseconds. And while a socket is registered with tokio, the kernel
//! notifies epoll of each packet, whether or not a task waits. So both go into an epoll set of their
//! own, which the socket leaves while it is busy.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

#[derive(Clone, Copy)]
pub(super) enum Watch {
    Socket,
    Timer(Duration),
    Nothing,
}

#[derive(Debug)]
pub(super) struct Gate {
    set: Epoll,
    timer: TimerFd,
    /// Whether the socket is in the set.
    has_socket: bool,
    /// Whether the timer was set after the last event, and so is sure to make another.
    is_ticking: bool,
}

fn readable() -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN, 0)
}

impl Gate {
    pub(super) fn new(socket: BorrowedFd<'_>) -> nix::Result<Self> {
        let set = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        set.add(&timer, readable())?;
        set.add(socket, readable())?;
        Ok(Self { set, timer, has_socket: true, is_ticking: false })
    }

    /// Makes `what` the reason for the set's next event.
    pub(super) fn watch(&mut self, socket: BorrowedFd<'_>, what: Watch) -> nix::Result<()> {
        let wants_socket = matches!(what, Watch::Socket);
        // Merely masking its events would leave the kernel most of its work for each packet.
        match (wants_socket, self.has_socket) {
            (true, false) => self.set.add(socket, readable())?,
            (false, true) => self.set.delete(socket)?,
            _ => {}
        }
        self.has_socket = wants_socket;
        if let (Watch::Timer(time), false) = (what, self.is_ticking) {
            self.timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty())?;
            self.is_ticking = true;
        }
        Ok(())
    }

    /// The set was readable, so the timer may have fired.
    pub(super) fn note_event(&mut self) {
        self.is_ticking = false;
    }
}

impl AsRawFd for Gate {
    fn as_raw_fd(&self) -> RawFd {
        self.set.0.as_fd().as_raw_fd()
    }
}
