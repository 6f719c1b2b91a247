//! Reading the kernel sockets of one UDP socket, when an event or the end of a nap says so.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::sockets::Kernel;
use crate::net::udp::addressing::Arrival;
use crate::net::udp::demux::{Demux, Origin};
use crate::net::udp::endpoint::SocketState;
use crate::net::udp::pace::Pacer;
use crate::sys::epoll::{Epoll, Trigger};
use crate::sys::messages::{MOST_MESSAGES, ReceiveBuffer};
use crate::wait::{Nap, Until, WaitSet};

/// What the kernel charges for a datagram under an XDP program, which is the most for one that fits the MTU.
const CHARGE: u32 = 4352;

#[derive(Debug)]
pub(crate) struct KernelReader {
    pub(crate) kernel: Arc<Kernel>,
    /// The one kernel socket, or else the epoll instance of `ready`.
    pub(crate) set: Arc<WaitSet>,
    ready: Option<ReadySockets>,
    pacer: Pacer,
}

/// What one read gave.
#[derive(Clone, Copy, Default)]
pub(in crate::net::udp) struct KernelRead {
    pub(in crate::net::udp) count: usize,
    /// Whether the reader's inbox got any.
    pub(in crate::net::udp) has_own: bool,
    pub(in crate::net::udp) may_have_more: bool,
}

/// The sockets that have had an event. An event comes only once, so a socket stays until it is found empty.
#[derive(Debug)]
struct ReadySockets {
    /// Its keys are the sockets' indices.
    events: Arc<Epoll>,
    queue: VecDeque<usize>,
    /// By the index of the socket.
    is_queued: Vec<bool>,
}

impl KernelReader {
    /// A runtime takes a descriptor only once, so each reader but the first gets a duplicate.
    pub(crate) fn new(kernel: &Arc<Kernel>, is_first: bool, delay: Duration) -> io::Result<Self> {
        let mut socket = Arc::clone(&kernel.sockets[0]);
        if !is_first && kernel.sockets.len() == 1 {
            socket = Arc::new(socket.try_clone()?);
        }
        let pacer = Pacer::new(delay, 1, 0);
        let mut reader =
            Self { kernel: Arc::clone(kernel), set: WaitSet::of_other(socket), ready: None, pacer };
        if kernel.sockets.len() > 1 {
            reader.wait_for_edges()?;
        }
        Ok(reader)
    }

    /// Waits on an epoll instance from now on. That serves any number of sockets, and unlike a socket it does not
    /// stay ready for an error queue that nobody reads.
    pub(crate) fn wait_for_edges(&mut self) -> io::Result<()> {
        if self.ready.is_some() {
            return Ok(());
        }
        let events = Arc::new(Epoll::new()?);
        for (index, socket) in self.kernel.sockets.iter().enumerate() {
            events.add(socket, Trigger::Arrival, index)?;
        }
        let count = self.kernel.sockets.len();
        self.set = WaitSet::of_other(Arc::<Epoll>::clone(&events));
        self.ready = Some(ReadySockets {
            events,
            queue: VecDeque::with_capacity(count),
            is_queued: vec![false; count],
        });
        Ok(())
    }

    /// A nap must end before a buffer of this size is full.
    pub(crate) fn fit_naps_to(&mut self, receive_buffer: u32) {
        self.pacer.set_room(receive_buffer / CHARGE);
    }

    /// Whether [`read`](Self::read) is worth its system call.
    #[inline]
    pub(crate) fn take_event(&mut self, may_rest: bool) -> bool {
        !(may_rest && self.pacer.is_resting()) && self.set.take_event()
    }

    /// Moves up to `most` datagrams to the inbox of `socket`, or to those that `demux` chooses. An error counts
    /// as one datagram.
    pub(in crate::net::udp) fn read(
        &mut self,
        buffer: &mut ReceiveBuffer,
        most: usize,
        socket: &SocketState,
        demux: Option<&Demux>,
    ) -> KernelRead {
        let _turn = demux.map(|demux| demux.kernel_turn.lock());
        let most = most.min(MOST_MESSAGES);
        if let Some(ready) = &mut self.ready {
            ready.look();
        }
        loop {
            let index = match &mut self.ready {
                Some(ready) => ready.queue.pop_front(),
                None => Some(0),
            };
            let Some(index) = index else { return KernelRead::default() };
            let received = buffer.receive(&*self.kernel.sockets[index], most);
            let mut may_have_more = received.is_err() || received == Ok(most);
            if let Some(ready) = &mut self.ready {
                ready.is_queued[index] = may_have_more;
                if may_have_more {
                    ready.queue.push_back(index);
                }
                may_have_more = !ready.queue.is_empty();
            }
            let mut read =
                KernelRead { count: received.unwrap_or(1), has_own: true, may_have_more };
            match received {
                Ok(0) if may_have_more => continue,
                Ok(0) => return KernelRead::default(),
                Ok(count) => {
                    match demux {
                        Some(demux) => read.has_own = self.steer(buffer, index, socket, demux),
                        None if socket.bans.is_some() => {
                            read.has_own = self.keep_unbanned(buffer, index, socket);
                        }
                        None => self.keep(buffer, index, socket),
                    }
                    self.pacer.note(1, count, may_have_more);
                }
                Err(errno) => socket.inbox.lock().fail(errno.into()),
            }
            if may_have_more {
                self.set.note_event();
            }
            return read;
        }
    }

    /// Gives `socket` all that the kernel socket with this index has received.
    #[inline]
    fn keep(&self, buffer: &ReceiveBuffer, index: usize, socket: &SocketState) {
        let mut inbox = socket.inbox.lock();
        for message in buffer.messages() {
            let arrival = inbox.push(message.payload, true);
            self.kernel.describe(index, &message, arrival);
        }
    }

    /// The same for a socket with a ban list. It says whether that got any.
    fn keep_unbanned(&self, buffer: &ReceiveBuffer, index: usize, socket: &SocketState) -> bool {
        let mut has_own = false;
        for message in buffer.messages() {
            let mut arrival = Arrival::BLANK;
            self.kernel.describe(index, &message, &mut arrival);
            if !socket.refuses(|| arrival.source.ip()) {
                *socket.inbox.lock().push(message.payload, true) = arrival;
                has_own = true;
            }
        }
        has_own
    }

    /// Gives each datagram to its recipient instead, and says whether `socket` got any.
    fn steer(
        &self,
        buffer: &ReceiveBuffer,
        index: usize,
        socket: &SocketState,
        demux: &Demux,
    ) -> bool {
        let mut has_own = false;
        for message in buffer.messages() {
            let mut arrival = Arrival::BLANK;
            self.kernel.describe(index, &message, &mut arrival);
            has_own |= demux.deliver(message.payload, &arrival, Origin::KernelSocket, Some(socket));
        }
        demux.flush();
        has_own
    }

    /// How to wait, now that nothing was found.
    pub(crate) fn until(&mut self) -> Until {
        match self.pacer.nap() {
            Some(nap @ Nap::For(_)) => {
                // No event will tell of what comes meanwhile.
                self.set.note_event();
                Until::Nap(nap)
            }
            _ if self.set.has_event() => Until::Packet(Some(Duration::ZERO)),
            // Looking costs a system call, so spinning gains nothing here.
            _ => Until::Packet(None),
        }
    }
}

impl ReadySockets {
    fn look(&mut self) {
        loop {
            let queued = self.queue.len();
            let (indices, may_have_more) = self.events.take_events();
            for index in indices {
                if !std::mem::replace(&mut self.is_queued[index], true) {
                    self.queue.push_back(index);
                }
            }
            // The second test ends it under a flood.
            if !may_have_more || self.queue.len() == queued {
                return;
            }
        }
    }
}
