//! Putting a thread to sleep until a receiver has something to do.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::async_socket::{Until, Watchlist};
use crate::sys::xsk;

/// A `timespec` cannot hold every `Duration`.
const LONGEST_SLEEP: Duration = Duration::from_secs(1 << 30);

#[derive(Debug)]
struct Event(EventFd);

impl Wake for Event {
    fn wake(self: Arc<Self>) {
        let _ = self.0.write(1);
    }
}

#[derive(Debug)]
pub(super) struct Sleeper {
    /// Ends the sleep.
    pub(super) waker: Waker,
    event: Arc<Event>,
    /// Kept so that sleeping does not allocate.
    fds: Vec<libc::pollfd>,
}

impl Sleeper {
    pub(super) fn new() -> io::Result<Self> {
        let event =
            Arc::new(Event(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?));
        Ok(Self { waker: Arc::clone(&event).into(), event, fds: Vec::new() })
    }

    pub(super) fn sleep(
        &mut self,
        list: &Watchlist,
        until: Until,
        most: Duration,
    ) -> io::Result<()> {
        let sockets = list.sockets.iter().filter(|_| !until.naps()).map(|socket| socket.as_fd());
        let fds = [self.event.0.as_fd(), list.others.0.as_fd()].into_iter().chain(sockets);
        self.fds.clear();
        self.fds.extend(fds.map(|fd| libc::pollfd {
            fd: fd.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        }));
        xsk::poll_many(&mut self.fds, until.limit().unwrap_or(LONGEST_SLEEP).min(most))?;
        if self.fds[0].revents != 0 {
            let _ = self.event.0.read();
        }
        if self.fds[1].revents != 0 {
            list.note_event();
        }
        Ok(())
    }
}
