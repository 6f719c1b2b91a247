//! Received datagrams, lent in place.

use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use super::addressing::{Arrival, Departure};
use crate::error::{ErrorKind, Fixed};
use crate::packet::udp::UDP_LEN;
use crate::umem::{Batch, Packet};

pub(super) const MAX_PAYLOAD: usize = u16::MAX as usize - UDP_LEN;

const TOO_LONG: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: "resize a datagram",
    reason: "it would not fit its frame",
    remedy: "send an answer this long with `send_with`",
};

/// Datagrams that lie where they were received, for [`recv_batch`](super::Udp::recv_batch) and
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
    /// Each is a UDP header and its payload. The header stays because a payload may be empty and a
    /// packet may not. The batch is of the UMEM of whichever queue filled it last.
    pub(super) frames: Batch,
    /// One for each frame, in the same order. If there is no frame, at most one, for `spill`.
    pub(super) notes: Vec<Note>,
    /// A datagram from the kernel socket, which may be larger than any frame.
    pub(super) spill: Spill,
}

/// What is known of one datagram besides its payload.
#[derive(Debug)]
pub(super) struct Note {
    pub(super) arrival: Arrival,
    /// `Some` once it is marked to be sent.
    pub(super) departure: Option<Departure>,
}

/// A payload outside the UMEM: the first `len` bytes of a buffer of [`MAX_PAYLOAD`].
pub(super) struct Spill {
    pub(super) buffer: Box<[u8]>,
    pub(super) len: usize,
}

impl Datagrams {
    pub(super) fn new(frames: Batch) -> Self {
        let spill = Spill { buffer: vec![0; MAX_PAYLOAD].into(), len: 0 };
        Self { notes: Vec::with_capacity(frames.capacity()), frames, spill }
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
        let bodies = self.frames.iter_mut().map(Body::Frame).chain([Body::Spill(&mut self.spill)]);
        self.notes.iter_mut().zip(bodies).map(|(note, body)| Datagram { note, body })
    }

    /// Discards every datagram, also those that were to be sent.
    pub fn clear(&mut self) {
        self.frames.clear();
        self.notes.clear();
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<(&[u8], &Arrival)> {
        let spilled = || &self.spill.buffer[..self.spill.len];
        let payload = self.frames.get(index).map_or_else(spilled, |frame| &frame[UDP_LEN..]);
        Some((payload, &self.notes.get(index)?.arrival))
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.notes.iter().any(|note| note.departure.is_some())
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
    Spill(&'a mut Spill),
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
        match &mut self.body {
            Body::Frame(packet) => {
                packet.resize(len.saturating_add(UDP_LEN)).map_err(|_| TOO_LONG.error())?;
            }
            Body::Spill(spill) => {
                if len > spill.buffer.len() {
                    return Err(TOO_LONG.error().into());
                }
                if len > spill.len {
                    spill.buffer[spill.len..len].fill(0);
                }
                spill.len = len;
            }
        }
        Ok(())
    }

    /// Has the next [`send_batch`](super::Udp::send_batch) send the payload
    /// [back](Arrival::reply), without copying it.
    #[inline]
    pub fn reply(&mut self) {
        self.forward(self.note.arrival.reply());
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
        self.note.departure = Some(departure);
    }
}

impl Deref for Datagram<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.body {
            Body::Frame(packet) => &packet[UDP_LEN..],
            Body::Spill(spill) => &spill.buffer[..spill.len],
        }
    }
}

impl DerefMut for Datagram<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.body {
            Body::Frame(packet) => &mut packet[UDP_LEN..],
            Body::Spill(spill) => &mut spill.buffer[..spill.len],
        }
    }
}

impl fmt::Debug for Datagram<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Datagram").field("len", &self.len()).field("note", self.note).finish()
    }
}
