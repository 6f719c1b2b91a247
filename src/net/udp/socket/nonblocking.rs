//! The calls that never wait.

use std::io;
use std::net::SocketAddr;

use bytes::BufMut;

use super::base::Udp;
use crate::net::udp::addressing::{Arrival, Departure};
use crate::net::udp::datagrams::Datagrams;
use crate::net::udp::inbox::Inbox;
use crate::net::udp::receiver::{IntoBatch, Taker};

#[inline]
pub(super) fn source_of(arrival: &Arrival) -> SocketAddr {
    arrival.source
}

/// Takes the next datagram, and appends as much of it as `buffer` has room for without growing.
pub(super) fn append(
    inbox: &mut Inbox,
    buffer: &mut impl BufMut,
) -> io::Result<Option<(usize, SocketAddr)>> {
    let Some((payload, &Arrival { source, .. })) = inbox.peek()? else { return Ok(None) };
    let len = payload.len().min(buffer.chunk_mut().len());
    buffer.put_slice(&payload[..len]);
    inbox.advance();
    Ok(Some((len, source)))
}

/// Each is like the call without `try_`, but fails with `WouldBlock` where that would wait. None
/// arranges for a task to be woken.
///
/// # Examples
///
/// ```no_run
/// # async fn example(socket: xskit::net::UdpSocket) -> std::io::Result<()> {
/// let mut buffer = [0; 1500];
/// loop {
///     socket.readable().await?;
///     match socket.try_recv_from(&mut buffer) {
///         Ok((len, peer)) => println!("{len} bytes from {peer}"),
///         // Another task took it.
///         Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
///         Err(error) => return Err(error),
///     }
/// }
/// # }
/// ```
#[allow(clippy::missing_errors_doc, reason = "the block says it for all")]
impl<W> Udp<W> {
    #[inline]
    fn try_receive<T: Taker>(&self, mut taker: T) -> io::Result<T::Output> {
        self.handle.receive_now(&mut taker, false)?.ok_or_else(|| io::ErrorKind::WouldBlock.into())
    }

    /// Copies as much of a datagram as fits, and says how much and how it came.
    pub fn try_recv_with(&self, buffer: &mut [u8]) -> io::Result<(usize, Arrival)> {
        self.try_receive(|inbox: &mut Inbox| inbox.copy(buffer, true, Arrival::clone))
    }

    /// Copies as much of a datagram as fits, and says how much and who sent it.
    pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.try_receive(|inbox: &mut Inbox| inbox.copy(buffer, true, source_of))
    }

    /// Copies as much of a datagram as fits, and says how much.
    pub fn try_recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.try_receive(|inbox: &mut Inbox| inbox.copy(buffer, true, |_| ())).map(|(len, ())| len)
    }

    /// Appends as much of a datagram as fits, and says how much and who sent it.
    pub fn try_recv_buf_from<B: BufMut>(&self, buffer: &mut B) -> io::Result<(usize, SocketAddr)> {
        self.try_receive(|inbox: &mut Inbox| append(inbox, buffer))
    }

    /// Appends as much of a datagram as fits, and says how much.
    pub fn try_recv_buf<B: BufMut>(&self, buffer: &mut B) -> io::Result<usize> {
        self.try_recv_buf_from(buffer).map(|(len, _)| len)
    }

    /// Like [`try_recv_from`](Self::try_recv_from), but the datagram stays for the next call.
    pub fn try_peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.try_receive(|inbox: &mut Inbox| inbox.copy(buffer, false, source_of))
    }

    /// Like [`try_recv`](Self::try_recv), but the datagram stays for the next call.
    pub fn try_peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.try_peek_from(buffer).map(|(len, _)| len)
    }

    /// Who sent the next datagram.
    pub fn try_peek_sender(&self) -> io::Result<SocketAddr> {
        self.try_peek_from(&mut []).map(|(_, source)| source)
    }

    /// Discards what `batch` held, fills it, and says how many datagrams it now has.
    pub fn try_recv_batch(&self, batch: &mut Datagrams) -> io::Result<usize> {
        self.try_receive(IntoBatch(batch))
    }

    /// Sends `payload` as one datagram, and gives its length.
    #[inline]
    pub fn try_send_with(&self, payload: &[u8], departure: Departure) -> io::Result<usize> {
        self.handle.send(1, |_| (departure, payload)).map(|_| payload.len())
    }

    /// Sends `payload` as one datagram to `target`, and gives its length.
    pub fn try_send_to(&self, payload: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.try_send_with(payload, Departure::to(target))
    }

    /// Sends `payload` as one datagram to the connected peer, and gives its length.
    pub fn try_send(&self, payload: &[u8]) -> io::Result<usize> {
        self.try_send_with(payload, self.handle.to_peer()?)
    }

    /// Copies and sends datagrams from the front of `datagrams`, and says how many.
    pub fn try_send_many(&self, datagrams: &[(&[u8], Departure)]) -> io::Result<usize> {
        self.handle.send(datagrams.len(), |index| (datagrams[index].1, datagrams[index].0))
    }

    /// Sends the marked datagrams, and discards the others. With `WouldBlock`, those that have not
    /// gone stay in `batch` for the next call.
    #[inline]
    pub fn try_send_batch(&self, batch: &mut Datagrams) -> io::Result<()> {
        self.handle.send_batch(batch)
    }
}
