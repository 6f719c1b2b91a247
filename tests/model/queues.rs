//! The operations that move frames through a link, by its bare queues or by a `Socket`.

use xskit::ErrorKind::{BatchNotEmpty, ForeignUmem, InvalidLength};

use crate::batches::ModelledBatch;
use crate::ledger::Ledger;
use crate::link::{Link, Part};
use crate::packet::Tags;
use crate::program::{Api, LINKS, QueueOp, umem_of};
use crate::world::{Event, Events, World, succeeds_unless};

/// One operation in progress. Each method gives `None` if it was refused, or its queue is closed.
struct Call<'a> {
    link: &'a mut Link,
    batch: &'a mut ModelledBatch,
    ledger: &'a Ledger,
    tags: &'a mut Tags,
    events: &'a mut Events,
    /// The free frames of the link's UMEM beforehand.
    pool: usize,
    /// Whether the batch is of another UMEM than the link.
    foreign: bool,
    /// Whether the link is worked through its four queues, and not through a `Socket`.
    bare: bool,
}

impl World {
    pub fn on_queue(&mut self, link_slot: usize, batch_slot: usize, op: QueueOp) {
        let umem = umem_of(link_slot, LINKS);
        let pool = self.pool(umem);
        let Some(link) = self.links[link_slot].as_mut().filter(|link| link.is_open()) else {
            return;
        };
        let batch = &mut self.batches[batch_slot];
        let ledger = &self.ledgers[umem];
        let foreign = batch.umem != umem;
        let bare = matches!(link.rings.api, Api::Queues);
        let mut call = Call {
            link,
            batch,
            ledger,
            tags: &mut self.tags,
            events: &mut self.events,
            pool,
            foreign,
            bare,
        };
        let done = match op {
            QueueOp::Recv => call.recv(),
            QueueOp::Send => call.send(),
            QueueOp::Recycle => call.recycle(),
            QueueOp::Refill { max } => call.refill(max),
            QueueOp::Reap => call.reap(),
            QueueOp::ReapIntoFill => call.reap_into_fill(),
            QueueOp::Alloc { count, len, zeroed } => call.alloc(count, len, zeroed),
        };
        if !bare {
            link.follow_socket();
        }
        // An allocation may keep the batch's reserve or return it, but only as a whole.
        let allocated = done.is_some() && matches!(op, QueueOp::Alloc { .. });
        if allocated && ledger.umem.census().pool != self.pool(umem) {
            self.batches[batch_slot].reserve = 0;
        }
    }
}

impl Call<'_> {
    fn fill_room(&self) -> usize {
        self.link.rings.fill - self.link.fill
    }

    fn recv(&mut self) -> Option<()> {
        let batch = &mut self.batch.real;
        let result = self.link.parts.iter_mut().find_map(|part| match part {
            Part::Rx(rx) => Some(rx.recv(batch)),
            Part::Duplex(socket) => Some(socket.try_recv(batch)),
            Part::Receiver(socket) => Some(socket.try_recv(batch)),
            _ => None,
        })?;
        let occupied = !self.batch.packets.is_empty();
        let count =
            succeeds_unless(result, &[(self.foreign, ForeignUmem), (occupied, BatchNotEmpty)])?;
        assert_eq!(count, self.batch.room().min(self.link.rx.len()));
        for (view, bytes) in self.batch.real.iter().zip(self.link.rx.drain(..count)) {
            self.batch.packets.push(self.ledger.admit(view, bytes));
        }
        Some(())
    }

    fn send(&mut self) -> Option<()> {
        let link = &mut *self.link;
        let batch = &mut self.batch.real;
        let result = link.parts.iter_mut().find_map(|part| match part {
            Part::Tx(tx) => Some(tx.send(batch)),
            Part::Duplex(socket) => Some(socket.try_send(batch)),
            Part::Sender(socket) => Some(socket.try_send(batch)),
            _ => None,
        })?;
        if self.foreign {
            self.events.insert(Event::ForeignUmemRefused);
        }
        let count = succeeds_unless(result, &[(self.foreign, ForeignUmem)])?;
        let mut room = link.rings.tx - link.tx.len();
        if !self.bare {
            // A socket sends no more than the completion ring can take back.
            room = room.min(link.rings.comp - link.tx.len() - link.in_flight.len());
        }
        assert_eq!(count, room.min(self.batch.packets.len()));
        link.tx.extend(self.batch.take_front(count));
        link.sent += count;
        if link.rings.first_index.checked_add(link.sent as u32).is_none() {
            self.events.insert(Event::IndexWrapped);
        }
        Some(())
    }

    fn recycle(&mut self) -> Option<()> {
        let batch = &mut self.batch.real;
        let all = self.batch.packets.len();
        let result = self.link.parts.iter_mut().find_map(|part| match part {
            Part::Fill(fill) => Some(fill.recycle(batch)),
            Part::Duplex(socket) => Some(socket.recycle(batch).map(|()| all)),
            Part::Receiver(socket) => Some(socket.recycle(batch).map(|()| all)),
            _ => None,
        })?;
        let count = succeeds_unless(result, &[(self.foreign, ForeignUmem)])?;
        if self.bare {
            assert_eq!(count, all.min(self.fill_room()));
            self.link.fill += count;
        }
        self.batch.take_front(count);
        Some(())
    }

    fn refill(&mut self, max: usize) -> Option<()> {
        let Part::Fill(fill) = self.link.parts.first_mut()? else { return None };
        let count = fill.refill(max).unwrap();
        assert_eq!(count, max.min(self.fill_room()).min(self.pool));
        self.link.fill += count;
        Some(())
    }

    fn reap(&mut self) -> Option<()> {
        let link = &mut *self.link;
        let flushed = link.tx.is_empty() && link.in_flight.is_empty();
        for part in &mut link.parts {
            match part {
                Part::Comp(comp) => assert_eq!(comp.reap().unwrap(), link.comp.drain(..).len()),
                Part::Duplex(socket) => assert_eq!(socket.try_flush().unwrap(), flushed),
                Part::Sender(socket) => assert_eq!(socket.try_flush().unwrap(), flushed),
                _ => {}
            }
        }
        Some(())
    }

    fn reap_into_fill(&mut self) -> Option<()> {
        let [Part::Fill(fill), Part::Comp(comp), ..] = &mut self.link.parts[..] else {
            return None;
        };
        let count = comp.reap_into(fill).unwrap();
        assert_eq!(count, self.link.comp.drain(..).len());
        self.link.fill += count.min(self.fill_room());
        Some(())
    }

    fn alloc(&mut self, count: usize, len: usize, zeroed: bool) -> Option<()> {
        let batch = &mut self.batch.real;
        let result = self.link.parts.iter_mut().find_map(|part| match (part, zeroed) {
            (Part::Comp(comp), true) => Some(comp.alloc(batch, count, len)),
            (Part::Comp(comp), false) => Some(comp.alloc_unzeroed(batch, count, len)),
            (Part::Duplex(socket), true) => Some(socket.try_alloc(batch, count, len)),
            (Part::Duplex(socket), false) => Some(socket.try_alloc_unzeroed(batch, count, len)),
            (Part::Sender(socket), true) => Some(socket.try_alloc(batch, count, len)),
            (Part::Sender(socket), false) => Some(socket.try_alloc_unzeroed(batch, count, len)),
            _ => None,
        })?;
        let reasons = [(self.foreign, ForeignUmem), (!self.ledger.fits(len), InvalidLength)];
        let added = succeeds_unless(result, &reasons)?;
        let first = self.batch.packets.len();
        let completed = self.link.comp.len();
        let available = completed + self.batch.reserve + self.pool;
        assert_eq!(added, count.min(self.batch.room()).min(available));
        self.batch.admit_allocated(len, zeroed, self.ledger, self.tags);

        let reused = self.link.comp.drain(..added.min(completed));
        for (frame, packet) in reused.zip(&self.batch.packets[first..]) {
            assert_eq!(packet.frame, frame, "completed frames come first");
            self.events.insert(Event::CompletionReused);
        }
        if added > completed {
            self.batch.reserve = 0;
        }
        Some(())
    }
}
