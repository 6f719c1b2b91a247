//! An epoll instance that can itself be waited on, which nix's type does not allow.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::epoll::{self, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

/// What makes an event.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Trigger {
    /// There is one for as long as the descriptor is readable.
    #[cfg(any(feature = "udp", feature = "tokio", feature = "smoltcp-0_14"))]
    Readable,
    /// There is one for each new packet or error.
    Arrival,
    /// There is one for each new error.
    #[cfg(feature = "udp")]
    Error,
}

#[derive(Debug)]
pub(crate) struct Epoll(epoll::Epoll);

impl Epoll {
    pub(crate) fn new() -> nix::Result<Self> {
        Ok(Self(epoll::Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    pub(crate) fn add(
        &self,
        descriptor: impl AsFd,
        trigger: Trigger,
        key: usize,
    ) -> nix::Result<()> {
        let flags = match trigger {
            #[cfg(any(feature = "udp", feature = "tokio", feature = "smoltcp-0_14"))]
            Trigger::Readable => EpollFlags::EPOLLIN,
            Trigger::Arrival => EpollFlags::EPOLLIN | EpollFlags::EPOLLET,
            #[cfg(feature = "udp")]
            Trigger::Error => EpollFlags::EPOLLERR | EpollFlags::EPOLLET,
        };
        self.0.add(descriptor, EpollEvent::new(flags, key as u64))
    }

    pub(crate) fn delete(&self, descriptor: impl AsFd) -> nix::Result<()> {
        self.0.delete(descriptor)
    }

    /// The keys of up to 64 events that wait now. It says too whether there may be more.
    pub(crate) fn take_events(&self) -> (impl Iterator<Item = usize> + use<>, bool) {
        let mut events = [EpollEvent::empty(); 64];
        let count = self.0.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        let keys = events.into_iter().take(count).map(|event| event.data() as usize);
        (keys, count == events.len())
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}
