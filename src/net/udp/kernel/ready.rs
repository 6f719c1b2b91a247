//! Receiving from those kernel sockets that have something, in turns.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::sockets::Kernel;
use crate::net::udp::addressing::Arrival;

/// An event comes only once, so a socket stays here until it is found empty. Each receiver has its own.
#[derive(Debug)]
pub(crate) struct ReadySockets {
    /// Has an event for each new datagram or error, with the socket's index. Unlike the socket, it
    /// does not stay ready for an error queue that nobody reads.
    pub(crate) events: Arc<Epoll>,
    queue: VecDeque<u16>,
    /// By the index of the socket.
    is_queued: Vec<bool>,
}

impl ReadySockets {
    pub(crate) fn new(kernel: &Kernel) -> io::Result<Self> {
        let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let count = kernel.sockets.len();
        for (socket, index) in kernel.sockets.iter().zip(0..) {
            events
                .add(socket, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, index))?;
        }
        Ok(Self {
            events: Arc::new(events),
            queue: VecDeque::with_capacity(count),
            is_queued: vec![false; count],
        })
    }

    /// Takes the events that wait, with a system call.
    pub(crate) fn look(&mut self) {
        let mut events = [EpollEvent::empty(); 32];
        loop {
            let count = self.events.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            let queued = self.queue.len();
            for index in events[..count].iter().map(|event| event.data() as u16) {
                if !std::mem::replace(&mut self.is_queued[usize::from(index)], true) {
                    self.queue.push_back(index);
                }
            }
            // The second test ends it under a flood.
            if count < events.len() || self.queue.len() == queued {
                return;
            }
        }
    }

    #[inline]
    pub(crate) fn recv(
        &mut self,
        kernel: &Kernel,
        buffer: &mut [u8],
    ) -> io::Result<Option<(usize, Arrival)>> {
        while let Some(index) = self.queue.pop_front() {
            match kernel.recv(index, buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.is_queued[usize::from(index)] = false;
                }
                result => {
                    self.queue.push_back(index);
                    return result.map(Some);
                }
            }
        }
        Ok(None)
    }
}
