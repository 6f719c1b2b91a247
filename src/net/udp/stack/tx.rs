//! Putting datagrams in a queue's TX ring, and having the kernel take them.

use std::cmp::Ordering;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::templates::{Ids, Routing, Templates};
use super::{Queue, Stack};
use crate::diagnostics::tap::TrafficDirection;
use crate::host::route::RouteReader;
use crate::lock::Guard;
use crate::net::udp::addressing::Departure;
use crate::net::udp::counters::count;
use crate::net::udp::datagrams::{Datagrams, MAX_BATCH};
use crate::net::udp::sender::SendSettings;
use crate::queue::Kick;
use crate::socket::{SendOnly, Socket};
use crate::sys::messages::MOST_MESSAGES;
use crate::umem::Batch;

/// In copy mode a kick sends no more than this, so nothing is gained by waiting for more.
const PACKETS_PER_KICK: usize = 32;

#[derive(Debug)]
pub(super) struct TxHalf {
    /// Packets on their way to the ring. Only as many come here as that has room for, so some stay only on a
    /// queue that sends through a packet socket.
    outbox: Batch,
    socket: Socket<SendOnly>,
    routes: RouteReader,
    templates: Templates,
    ids: Ids,
}

/// How datagrams are given to a TX ring.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "quinn-0_11"), allow(dead_code, reason = "only quinn needs all or none"))]
pub(crate) enum Enqueue {
    AsManyAsFit,
    /// None is taken until there is room for all.
    All,
    /// The same, and the kick is put off so that further datagrams can share it. If the sender does not
    /// [make up for it](Queue::kick_put_off), the watchdog does.
    AllWithLateKick,
}

/// Why a queue has taken no further datagram.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rest {
    /// There is none.
    None,
    /// Its TX ring has no room.
    Blocked,
    /// The next leaves by the interface with this index.
    On(u32),
    /// The next ones, this many, are for the kernel socket.
    ForKernel(usize),
}

impl TxHalf {
    pub(super) fn new(socket: Socket<SendOnly>, routes: RouteReader) -> Self {
        let templates = Templates::new(socket.info.region.layout.max_packet_len());
        Self { outbox: socket.batch(MAX_BATCH), socket, routes, templates, ids: Ids::new() }
    }
}

/// How many of the datagrams at `indices` are for the kernel socket in a row. The first is.
#[cold]
fn count_for_kernel<'a>(
    templates: &mut Templates,
    routing: Routing<'_>,
    indices: std::ops::Range<usize>,
    datagram: impl Fn(usize) -> (Departure, &'a [u8]),
) -> Rest {
    let is_for_kernel = |&index: &usize| {
        let (departure, payload) = datagram(index);
        templates.find(routing, departure, payload.len()).is_none()
    };
    Rest::ForKernel(1 + indices.take(MOST_MESSAGES).skip(1).take_while(is_for_kernel).count())
}

impl Queue {
    /// Whether it sends through its TX ring. An idle member of a bond does not, nor a queue that only receives.
    #[inline]
    pub(super) fn has_own_tx(&self) -> bool {
        self.info.device_queue().kernel_path().is_none()
    }

    /// Locks the TX half, and says how many more packets it takes.
    #[inline]
    fn lock_tx(&self, stack: &Stack) -> (Guard<'_, TxHalf>, usize) {
        // In copy mode, a packet that is left in the ring is not with the kernel. So none is added to it.
        let is_blocked =
            self.is_stalled.load(Relaxed) && self.resume(stack) && !self.info.is_zero_copy();
        let half = self.tx.lock();
        let room =
            self.info.tx_room().min(half.outbox.capacity()).saturating_sub(half.outbox.len());
        (half, if is_blocked { 0 } else { room })
    }

    /// Copies and sends datagrams from the front, and says how many.
    #[inline]
    pub(crate) fn send_copies<'a>(
        &self,
        stack: &Stack,
        sending: &SendSettings,
        count: usize,
        enqueue: Enqueue,
        datagram: impl Fn(usize) -> (Departure, &'a [u8]),
    ) -> io::Result<(usize, Rest)> {
        let (mut half, mut room) = self.lock_tx(stack);
        if enqueue != Enqueue::AsManyAsFit && room < count && self.info.occupancy().tx > 0 {
            room = 0;
        }
        let TxHalf { outbox, socket, routes, templates, ids } = &mut *half;
        let tables = routes.tables();
        let routing = Routing { routes, tables: &tables, sending };
        let first = outbox.len();
        let mut sent = 0;
        let mut bytes = 0;
        let mut rest = Rest::None;
        while sent < count {
            let (departure, payload) = datagram(sent);
            let Some(template) = templates.find(routing, departure, payload.len()) else {
                rest = count_for_kernel(templates, routing, sent..count, &datagram);
                break;
            };
            if template.interface != self.interface {
                rest = Rest::On(template.interface);
                break;
            }
            if sent == room {
                rest = Rest::Blocked;
                break;
            }
            let len = template.headers.len() + payload.len();
            if first + sent == outbox.len() {
                let _ = socket.try_alloc_unzeroed(outbox, count.min(room) - sent, len);
            }
            let Some(mut packet) = outbox.get_mut(first + sent) else {
                // A wait for a frame might never end, since the caller's own batches may hold them all.
                rest = Rest::ForKernel(1);
                break;
            };
            // The template allows no packet that is longer than a frame.
            let _ = packet.resize_unzeroed(len);
            packet[template.headers.len()..].copy_from_slice(payload);
            template.write(&mut packet, &departure, ids);
            sent += 1;
            bytes += payload.len();
        }
        drop(tables);
        outbox.truncate(first + sent);
        self.finish(stack, half, sending, (sent, bytes), enqueue)?;
        Ok((sent, rest))
    }

    /// Sends datagrams from the front of `batch` in their own frames, which are of this queue, and says how many.
    #[inline]
    pub(crate) fn send_in_place(
        &self,
        stack: &Stack,
        sending: &SendSettings,
        batch: &mut Datagrams,
    ) -> io::Result<(usize, Rest)> {
        let (mut half, room) = self.lock_tx(stack);
        let TxHalf { outbox, routes, templates, ids, .. } = &mut *half;
        let tables = routes.tables();
        let routing = Routing { routes, tables: &tables, sending };
        let mut sent = 0;
        let mut bytes = 0;
        let mut rest = Rest::None;
        for (note, mut packet) in batch.notes.iter().zip(batch.frames.iter_without_prefetch()) {
            let departure = note.departure();
            let Some(template) = templates.find(routing, departure, note.len.into()) else {
                rest = Rest::ForKernel(1);
                break;
            };
            if template.interface != self.interface {
                rest = Rest::On(template.interface);
                break;
            }
            if sent == room {
                rest = Rest::Blocked;
                break;
            }
            // The headers of the other IP version have another length. XDP leaves room for that in front.
            let has = usize::from(note.place);
            let needs = template.headers.len();
            let is_fitted = match has.cmp(&needs) {
                Ordering::Equal => true,
                Ordering::Less => packet.grow_front(needs - has).is_ok(),
                Ordering::Greater => packet.shrink_front(has - needs).is_ok(),
            };
            if !is_fitted {
                rest = Rest::ForKernel(1);
                break;
            }
            template.write(&mut packet, &departure, ids);
            sent += 1;
            bytes += usize::from(note.len);
        }
        if let Rest::ForKernel(_) = rest {
            let datagram = |index: usize| (batch.notes[index].departure(), batch.payload(index));
            rest = count_for_kernel(templates, routing, sent..batch.len(), datagram);
        }
        drop(tables);
        outbox.append_up_to(&mut batch.frames, sent)?;
        batch.notes.remove_first(sent);
        self.finish(stack, half, sending, (sent, bytes), Enqueue::AsManyAsFit)?;
        Ok((sent, rest))
    }

    /// Sends the outbox, whose last `sent` packets are new. The kick comes after the unlock, so that other
    /// threads need not wait for a system call.
    #[inline]
    fn finish(
        &self,
        stack: &Stack,
        mut half: Guard<'_, TxHalf>,
        sending: &SendSettings,
        (sent, bytes): (usize, usize),
        enqueue: Enqueue,
    ) -> io::Result<()> {
        if sent == 0 {
            return Ok(());
        }
        let TxHalf { outbox, socket, .. } = &mut *half;
        if let Some(tap) = sending.tap_on(self.interface) {
            tap.copy(self.info.queue(), TrafficDirection::Outgoing, || {
                outbox.packets().skip(outbox.len() - sent)
            });
        }
        let enqueued = socket.enqueue(outbox);
        let is_left = !outbox.is_empty();
        drop(half);
        if enqueue == Enqueue::AllWithLateKick
            && enqueued.is_ok()
            && !is_left
            && self.info.occupancy().tx < PACKETS_PER_KICK
        {
            sending.counts.add_sent(sent, bytes);
            self.is_kick_put_off.store(true, SeqCst);
            stack.alarm.ring();
            return Ok(());
        }
        let kick = enqueued
            .and_then(|_| self.info.kick_tx())
            .inspect_err(|_| count(&sending.counts.send_failed, sent))?;
        sending.counts.add_sent(sent, bytes);
        if is_left || kick != Kick::Done {
            self.note_stall(stack);
        }
        Ok(())
    }

    /// Makes up for a kick that was put off, and says whether packets are left in the ring.
    pub(crate) fn kick_put_off(&self, stack: &Stack) -> bool {
        let was_put_off =
            self.is_kick_put_off.load(Relaxed) && self.is_kick_put_off.swap(false, SeqCst);
        // Another thread may be in the middle of its kick. In copy mode a second kick waits for that.
        let may_have_more = !self.info.is_zero_copy() && self.info.is_sending();
        if !was_put_off && !may_have_more {
            return false;
        }
        let is_left = self.info.kick_tx().is_ok_and(|kick| kick != Kick::Done);
        if is_left {
            self.note_stall(stack);
        }
        is_left
    }

    /// Has the watchdog send what is left, since a UDP socket has no `flush`.
    #[cold]
    fn note_stall(&self, stack: &Stack) {
        self.is_stalled.store(true, SeqCst);
        stack.alarm.ring();
    }

    /// Tries again to send what a busy device has left, and says whether any is still left.
    #[cold]
    pub(super) fn resume(&self, stack: &Stack) -> bool {
        // It is cleared first, so that a sender which stalls meanwhile says so again.
        if !self.is_stalled.swap(false, SeqCst) {
            return false;
        }
        let mut half = self.tx.lock();
        let TxHalf { outbox, socket, .. } = &mut *half;
        let is_left = socket.enqueue(outbox).is_ok() && !outbox.is_empty();
        drop(half);
        let is_stalled = self.info.kick_tx().is_ok_and(|kick| kick != Kick::Done || is_left);
        if is_stalled {
            self.note_stall(stack);
        }
        is_stalled
    }
}
