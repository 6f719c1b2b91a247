//! Received datagrams, lent in place.

use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use super::addressing::{Arrival, Departure};
use super::inbox::Inbox;
use crate::error::{ErrorKind, Fixed};
use crate::packet::udp::UDP_LEN;
use crate::umem::{Batch, Packet};

pub(super) const MAX_PAYLOAD: usize = u16::MAX as usize - UDP_LEN;
/// The largest capacity of a batch.
pub(super) const MAX_BATCH: usize = 256;
/// The room for a copy of a payload. It is no less than a frame has, and puts neighbours in other cache sets.
const SLOT: usize = 3904;

const TOO_LONG: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: "resize a datagram",
    reason: "it would not fit its frame",
    remedy: "send an answer this long with `send_with`",
};

/// Datagrams that usually lie where they were received, for [`recv_batch`](super::Udp::recv_batch) and
/// [`send_batch`](super::Udp::send_batch). Make one with [`batch`](super::Udp::batch),
/// and reuse it.
///
/// # Examples
///
/// ```no_run
/// # async fn example(socket: xskit::net::UdpSocket) -> Result<(), Box<dyn std::error::Error>> {
/// let mut batch = socket.batch(64);
/// loop {
///     socket.recv_batch(&mut batch).await?;
///     // Only these are answered. `send_batch` discards the others.
///     for mut datagram in batch.iter_mut().filter(|datagram| datagram.starts_with(b"ping")) {
///         datagram[..4].copy_from_slice(b"pong");
///         datagram.reply();
///     }
///     socket.send_batch(&mut batch).await?;
/// }
/// # Ok(()) }
/// ```
pub struct Datagrams {
    /// The packets, while the datagrams lie in place. They are of the UMEM of the queue that they came on.
    pub(super) frames: Batch,
    /// Which of its stack's queues that is.
    pub(super) queue: usize,
    pub(super) notes: Notes,
    /// The payloads, while there is no frame. Each lies at the start of a slot.
    copies: Box<[u8]>,
    /// [`SLOT`], or the whole of `copies` for one datagram that is longer.
    slot_len: usize,
}

/// One for each datagram, in the order of the frames or of the slots. Unlike in a `Vec`, the next is written in place.
pub(super) struct Notes {
    all: Box<[Note]>,
    len: usize,
}

/// What is known of one datagram besides its payload.
#[derive(Clone, Copy, Debug)]
pub(super) struct Note {
    pub(super) arrival: Arrival,
    mark: Mark,
    /// Where the payload starts in its packet, or else the number of its slot.
    pub(super) place: u16,
    /// That of the payload.
    pub(super) len: u16,
}

/// What `send_batch` is to do with a datagram.
#[derive(Clone, Copy, Debug)]
enum Mark {
    Discard,
    Reply,
    Forward(Departure),
}

impl Notes {
    /// Adds one that is not marked. The caller writes every field of its arrival.
    #[inline(always)]
    pub(super) fn push(&mut self, place: usize, len: usize) -> &mut Arrival {
        let note = &mut self.all[self.len];
        self.len += 1;
        note.mark = Mark::Discard;
        note.place = place as u16;
        note.len = len as u16;
        &mut note.arrival
    }

    #[inline]
    pub(super) fn remove_first(&mut self, count: usize) {
        self.all.copy_within(count..self.len, 0);
        self.len -= count;
    }

    fn remove_unmarked(&mut self) {
        let mut kept = 0;
        for index in 0..self.len {
            if self.all[index].is_marked() {
                self.all[kept] = self.all[index];
                kept += 1;
            }
        }
        self.len = kept;
    }
}

impl Deref for Notes {
    type Target = [Note];

    #[inline]
    fn deref(&self) -> &[Note] {
        &self.all[..self.len]
    }
}

impl Note {
    #[inline]
    fn is_marked(&self) -> bool {
        !matches!(self.mark, Mark::Discard)
    }

    /// For a datagram that is marked.
    #[inline(always)]
    pub(super) fn departure(&self) -> Departure {
        if let Mark::Forward(departure) = self.mark { departure } else { self.arrival.reply() }
    }
}

impl Datagrams {
    pub(super) fn new(frames: Batch) -> Self {
        // Pages that are never written take no memory.
        let copies = vec![0; MAX_PAYLOAD.max(SLOT * frames.capacity())].into();
        let blank = Note { arrival: Arrival::BLANK, mark: Mark::Discard, place: 0, len: 0 };
        Self {
            notes: Notes { all: vec![blank; frames.capacity()].into(), len: 0 },
            frames,
            queue: 0,
            copies,
            slot_len: SLOT,
        }
    }

    /// The number of datagrams.
    pub fn len(&self) -> usize {
        self.notes.len()
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.notes.is_empty()
    }

    /// Each datagram, in order.
    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = Datagram<'_>> {
        let mut frames = self.frames.iter_without_prefetch();
        let mut slots = self.copies.chunks_mut(self.slot_len);
        let mut next_slot = 0;
        self.notes.all[..self.notes.len].iter_mut().map(move |note| {
            if let Some(packet) = frames.next() {
                return Datagram { note, body: Body::Frame(packet) };
            }
            let slot = slots.nth(usize::from(note.place - next_slot)).unwrap_or_default();
            next_slot = note.place + 1;
            Datagram { note, body: Body::Slot(slot) }
        })
    }

    /// Discards every datagram, also those that were to be sent.
    pub fn clear(&mut self) {
        self.frames.clear();
        self.notes.len = 0;
    }

    #[inline]
    pub(super) fn payload(&self, index: usize) -> &[u8] {
        let Note { place, len, .. } = self.notes[index];
        match self.frames.get(index) {
            Some(packet) => &packet[place.into()..],
            None => &self.copies[usize::from(place) * self.slot_len..][..len.into()],
        }
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        self.notes.iter().any(Note::is_marked)
    }

    #[inline]
    pub(super) fn discard_unmarked(&mut self) {
        if self.notes.iter().all(Note::is_marked) {
            return;
        }
        let mut notes = self.notes.iter();
        self.frames.retain_mut(|_| notes.next().is_some_and(Note::is_marked));
        self.notes.remove_unmarked();
    }

    pub(super) fn discard_first(&mut self, count: usize) {
        let mut first = 0..count;
        self.frames.retain_mut(|_| first.next().is_none());
        self.notes.remove_first(count);
    }

    /// Moves datagrams from `inbox` to the empty batch.
    #[inline]
    pub(super) fn fill_from(&mut self, inbox: &mut Inbox) -> io::Result<()> {
        self.slot_len = SLOT;
        while self.notes.len() < self.frames.capacity()
            && self.slot_len == SLOT
            && let Some((payload, arrival)) = inbox.peek()?
        {
            if payload.len() > SLOT {
                if !self.notes.is_empty() {
                    break;
                }
                self.slot_len = self.copies.len();
            }
            let place = self.notes.len();
            self.copies[place * SLOT..][..payload.len()].copy_from_slice(payload);
            *self.notes.push(place, payload.len()) = *arrival;
            inbox.advance();
        }
        Ok(())
    }
}

impl fmt::Debug for Datagrams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Datagrams").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// One of some [`Datagrams`]. It derefs to its payload, which can be changed into an answer.
pub struct Datagram<'a> {
    note: &'a mut Note,
    body: Body<'a>,
}

enum Body<'a> {
    Frame(Packet<'a>),
    Slot(&'a mut [u8]),
}

impl Datagram<'_> {
    /// How it came.
    #[inline]
    pub fn arrival(&self) -> &Arrival {
        &self.note.arrival
    }

    /// Sets the payload's length. New bytes are zero.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if it does not fit. There is room for at least 3700 bytes.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(mut batch: xskit::net::Datagrams) -> Result<(), Box<dyn std::error::Error>> {
    /// for mut datagram in batch.iter_mut() {
    ///     // Tells each peer its own port.
    ///     let port = datagram.arrival().source.port();
    ///     datagram.resize(2)?;
    ///     datagram.copy_from_slice(&port.to_be_bytes());
    ///     datagram.reply();
    /// }
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn resize(&mut self, len: usize) -> io::Result<()> {
        if len > MAX_PAYLOAD {
            return Err(TOO_LONG.error().into());
        }
        match &mut self.body {
            Body::Frame(packet) => {
                packet.resize(usize::from(self.note.place) + len).map_err(|_| TOO_LONG.error())?;
            }
            Body::Slot(slot) => {
                let payload = slot.get_mut(..len).ok_or_else(|| TOO_LONG.error())?;
                payload[len.min(self.note.len.into())..].fill(0);
            }
        }
        self.note.len = len as u16;
        Ok(())
    }

    /// Has the next [`send_batch`](super::Udp::send_batch) send the payload
    /// [back](Arrival::reply), without copying it.
    #[inline]
    pub fn reply(&mut self) {
        self.note.mark = Mark::Reply;
    }

    /// Like [`reply`](Self::reply), to anywhere.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # fn example(mut batch: xskit::net::Datagrams) -> Result<(), Box<dyn std::error::Error>> {
    /// let backend = xskit::net::Departure::to("192.0.2.7:7777".parse()?);
    /// for mut datagram in batch.iter_mut() {
    ///     datagram.forward(backend);
    /// }
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn forward(&mut self, departure: Departure) {
        self.note.mark = Mark::Forward(departure);
    }
}

impl Deref for Datagram<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.body {
            Body::Frame(packet) => &packet[self.note.place.into()..],
            Body::Slot(slot) => &slot[..self.note.len.into()],
        }
    }
}

impl DerefMut for Datagram<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.body {
            Body::Frame(packet) => &mut packet[self.note.place.into()..],
            Body::Slot(slot) => &mut slot[..self.note.len.into()],
        }
    }
}

impl fmt::Debug for Datagram<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Datagram").field("len", &self.len()).field("note", self.note).finish()
    }
}
