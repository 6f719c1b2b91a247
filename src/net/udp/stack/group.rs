//! Some of a stack's queues, and the sockets that wait for packets on them.

use std::any::Any;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::Stack;
use super::rx::Reader;
use crate::executor::Local;
use crate::lock::Lock;
use crate::net::udp::pace::Pacer;
use crate::net::udp::waiters::Waiters;
use crate::queue::SocketInfo;
#[cfg(feature = "net")]
use crate::tokio::Tokio;
use crate::wait::{Runtime, Until, WaitSet};

/// All the sockets that hear the same queues, and coalesce alike, share one group.
#[derive(Debug)]
pub(crate) struct QueueGroup {
    /// Indices into the stack's queues.
    pub(super) queues: Vec<usize>,
    pub(super) delay: Duration,
    pub(crate) set: Arc<WaitSet>,
    /// The index into `queues` to read first.
    next: AtomicUsize,
    /// A hint, so that a reader need not lock `state` to ask the pacer.
    may_be_resting: AtomicBool,
    pub(crate) state: Lock<GroupState>,
}

#[derive(Debug)]
pub(crate) struct GroupState {
    /// Only their leader uses `backends`.
    pub(crate) waiters: Waiters,
    pub(crate) backends: Backends,
    pacer: Pacer,
}

/// One for each kind of runtime, since any kind of socket may lead.
#[derive(Debug, Default)]
pub(crate) struct Backends {
    pub(crate) local: Local,
    #[cfg(feature = "net")]
    tokio: Tokio,
}

impl Backends {
    #[inline]
    pub(crate) fn of<R: Runtime>(&mut self) -> Option<&mut R> {
        #[cfg(feature = "net")]
        if let Some(backend) = <dyn Any>::downcast_mut(&mut self.tokio) {
            return Some(backend);
        }
        <dyn Any>::downcast_mut(&mut self.local)
    }
}

impl QueueGroup {
    /// It takes every descriptor that its waits will need.
    pub(super) fn new(stack: &Stack, queues: Vec<usize>, delay: Duration) -> io::Result<Self> {
        let sockets: Vec<_> =
            queues.iter().map(|&queue| Arc::clone(&stack.queues[queue].info)).collect();
        let room = sockets.iter().map(|socket| socket.rx_room()).min().unwrap_or(0);
        let state = GroupState {
            waiters: Waiters::with_capacity(64),
            backends: Backends {
                local: Local::default(),
                #[cfg(feature = "net")]
                tokio: Tokio::for_rings()?,
            },
            pacer: Pacer::new(delay, queues.len(), room),
        };
        Ok(Self {
            queues,
            delay,
            set: WaitSet::of_sockets(sockets),
            next: AtomicUsize::new(0),
            may_be_resting: AtomicBool::new(false),
            state: Lock::new(state),
        })
    }

    /// Reads the rings in turn, and says whether `reader` has a datagram now. It stops there, or when the rings
    /// are empty, or after `most` packets for others.
    #[inline]
    pub(crate) fn read(&self, stack: &Stack, reader: &mut Reader<'_>, most: usize) -> bool {
        let mut next = self.next.load(Relaxed);
        let mut packets = 0;
        let mut visited = 0;
        let mut emptied = 0;
        let mut may_have_more = false;
        let mut has_own = false;
        while emptied < self.queues.len() && packets < most && !has_own {
            let queue = &stack.queues[self.queues[next]];
            next = if next + 1 < self.queues.len() { next + 1 } else { 0 };
            visited += 1;
            emptied += 1;
            if queue.is_due() {
                let read = queue.read(stack, Some(reader));
                packets += read.packets;
                has_own = read.has_own;
                if read.may_have_more {
                    may_have_more = true;
                    emptied = 0;
                }
            }
        }
        if packets > 0 {
            self.next.store(next, Relaxed);
            let rests = self.state.lock().pacer.note(visited, packets, may_have_more);
            self.may_be_resting.store(rests, Relaxed);
        }
        has_own
    }

    /// Gives the packets that wait to their sockets, unless there are more than `most`.
    pub(crate) fn empty_if_few(&self, stack: &Stack, most: usize) {
        let waiting = |socket: &Arc<SocketInfo>| {
            socket.rx_produced().wrapping_sub(socket.rx_position()) as usize
        };
        if (1..=most).contains(&self.set.sockets.iter().map(waiting).fold(0, usize::saturating_add))
        {
            for &queue in &self.queues {
                stack.queues[queue].empty(stack);
            }
        }
    }

    /// Whether the rings are to be left alone for now, so that packets gather.
    #[inline]
    pub(crate) fn is_resting(&self) -> bool {
        self.may_be_resting.load(Relaxed) && self.state.lock().pacer.is_resting()
    }

    /// How the leader is to wait, now that it has found nothing.
    pub(crate) fn until(&self, state: &mut GroupState) -> Until {
        self.may_be_resting.store(false, Relaxed);
        if let Some(nap) = state.pacer.nap() {
            Until::Nap(nap)
        } else if self.set.sockets.iter().any(|socket| socket.is_readable()) {
            // An earlier leader may have used the event for these packets up.
            Until::Packet(Some(Duration::ZERO))
        } else {
            Until::Packet(None)
        }
    }

    /// Whether its packets were left to gather at `time` or since.
    pub(super) fn has_napped_since(&self, time: Instant) -> bool {
        let state = self.state.lock();
        !state.waiters.is_empty() && state.pacer.naps_until.is_some_and(|end| end > time)
    }
}
