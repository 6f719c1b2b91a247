//! What tokio watches in the place of sockets: those sockets, a fine timer, or nothing.
//!
//! tokio's own timers count in milliseconds. And while a socket is registered with tokio, the kernel
//! notifies epoll of each packet, whether or not a task waits. So both go into an epoll set of their
//! own, which the sockets leave while they are busy.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::async_socket::Until;
use crate::queue::SocketInfo;
use crate::socket::Nap;

#[derive(Debug)]
pub(super) struct Gate {
    set: Epoll,
    timer: TimerFd,
    /// Whether the sockets are in the set.
    has_sockets: bool,
    /// Whether the timer was set after the last event, and so is sure to make another.
    is_ticking: bool,
}

fn readable() -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN, 0)
}

impl Gate {
    pub(super) fn new() -> nix::Result<Self> {
        let set = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        set.add(&timer, readable())?;
        Ok(Self { set, timer, has_sockets: false, is_ticking: false })
    }

    /// Makes `until` the reason for the set's next event. The `sockets` are always the same.
    pub(super) fn watch(&mut self, sockets: &[Arc<SocketInfo>], until: Until) -> nix::Result<()> {
        // Merely masking their events would leave the kernel most of its work for each packet.
        if self.has_sockets == until.naps() {
            for socket in sockets {
                if until.naps() {
                    self.set.delete(socket)
                } else {
                    self.set.add(socket, readable())
                }?;
            }
            (self.has_sockets, self.is_ticking) = (!until.naps(), false);
        }
        if let (Until::Nap(Nap::For(time)) | Until::Packet(Some(time)), false) =
            (until, self.is_ticking)
        {
            self.set_timer(time)?;
        }
        Ok(())
    }

    /// `time` is not zero, which would stop it.
    pub(super) fn set_timer(&mut self, time: Duration) -> nix::Result<()> {
        self.timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty())?;
        self.is_ticking = true;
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
