//! An older process that still serves the address, and the datagrams on their way to it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Demux, record};
use crate::ipc::channel::Fault;
use crate::ipc::forwarding::{MOST_BYTES, Sender};
use crate::ipc::generations::Generation;
use crate::lock::Lock;
use crate::net::udp::addressing::Arrival;
use crate::net::udp::counters::count;

/// A process that has been replaced and still serves, from [`Udp::draining_processes`](crate::net::Udp::draining_processes).
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct DrainingProcess {
    /// Its process id, in its own PID namespace.
    pub id: u32,
    /// The datagrams that this process has forwarded to it.
    pub forwarded: u64,
    /// Those that were dropped instead, because it was too far behind.
    pub dropped: u64,
    /// The kernel's memory for the datagrams that it has yet to read.
    pub held_bytes: usize,
}

#[derive(Debug)]
pub(in crate::net::udp) struct Older {
    pub(super) generation: u8,
    process: u32,
    /// Whether the outbox has a sender. Each of its datagrams asks.
    is_living: AtomicBool,
    /// It is locked before any inbox.
    outbox: Lock<Outbox>,
}

#[derive(Debug)]
struct Outbox {
    sender: Option<Sender>,
    /// Those of the next message. Empty except while a ring or the kernel socket is read.
    records: Vec<u8>,
    record_count: usize,
    forwarded: u64,
    dropped: u64,
}

impl Older {
    pub(super) fn new(Generation { number, process, sender }: Generation) -> Self {
        let outbox = Outbox {
            sender: Some(sender),
            records: Vec::with_capacity(MOST_BYTES),
            record_count: 0,
            forwarded: 0,
            dropped: 0,
        };
        Self { generation: number, process, is_living: true.into(), outbox: Lock::new(outbox) }
    }

    #[inline]
    pub(super) fn is_living(&self) -> bool {
        self.is_living.load(Relaxed)
    }

    /// The datagram leaves at the next [`flush`](Self::flush), or earlier.
    pub(super) fn push(&self, demux: &Demux, payload: &[u8], arrival: &Arrival) {
        let mut outbox = self.outbox.lock();
        if outbox.records.len() + record::HEADER_LEN + payload.len() > MOST_BYTES {
            self.send(demux, &mut outbox);
        }
        record::append(&mut outbox.records, payload, arrival);
        outbox.record_count += 1;
    }

    pub(super) fn flush(&self, demux: &Demux) {
        let mut outbox = self.outbox.lock();
        if outbox.record_count > 0 {
            self.send(demux, &mut outbox);
        }
    }

    fn send(&self, demux: &Demux, outbox: &mut Outbox) {
        let sent = match &outbox.sender {
            Some(sender) => sender.send(&outbox.records),
            None => Err(Fault::Gone),
        };
        match sent {
            Ok(()) => {
                outbox.forwarded += outbox.record_count as u64;
                count(&demux.counts().forwarded, outbox.record_count);
            }
            Err(Fault::Gone) => {
                self.forget(outbox);
                demux.deliver_forwarded(&outbox.records);
            }
            Err(_) => {
                outbox.dropped += outbox.record_count as u64;
                count(&demux.counts().not_forwarded, outbox.record_count);
            }
        }
        outbox.records.clear();
        outbox.record_count = 0;
    }

    fn forget(&self, outbox: &mut Outbox) {
        self.is_living.store(false, Relaxed);
        outbox.sender = None;
    }

    /// `None` if it has ended. That is noticed here even if no datagram comes for it.
    pub(super) fn look(&self) -> Option<DrainingProcess> {
        let mut outbox = self.outbox.lock();
        if outbox.sender.as_ref()?.is_receiver_gone() {
            self.forget(&mut outbox);
        }
        let held_bytes = outbox.sender.as_ref()?.held_bytes();
        let Outbox { forwarded, dropped, .. } = *outbox;
        Some(DrainingProcess { id: self.process, forwarded, dropped, held_bytes })
    }

    /// For the process that is taking over. `None` if it has ended.
    pub(super) fn share(&self) -> io::Result<Option<Generation<OwnedFd>>> {
        self.look();
        let outbox = self.outbox.lock();
        let Some(sender) = &outbox.sender else { return Ok(None) };
        let sender = sender.as_fd().try_clone_to_owned()?;
        Ok(Some(Generation { number: self.generation, process: self.process, sender }))
    }

    pub(super) fn send_end_at_close(&self, ends: bool) {
        if let Some(sender) = &self.outbox.lock().sender {
            sender.send_end_at_close(ends);
        }
    }

    pub(super) fn close(&self) {
        self.forget(&mut self.outbox.lock());
    }

    /// In a forked child, a thread that is gone may hold the lock.
    pub(super) fn close_inherited(&self) {
        if let Some(mut outbox) = self.outbox.try_lock() {
            self.forget(&mut outbox);
        }
    }
}
