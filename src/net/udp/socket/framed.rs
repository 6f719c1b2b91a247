//! A socket as a `Stream` and a `Sink`.

use std::borrow::Borrow;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use futures_core::Stream;
use futures_sink::Sink;

use super::tokio::UdpSocket;
use crate::net::udp::addressing::Departure;
use crate::net::udp::inbox::Inbox;

/// Payloads are cut from blocks of this size, so that few of them cost an allocation.
const BLOCK: usize = 64 << 10;
/// The sink flushes by itself when it has this many datagrams.
const MOST_UNSENT: usize = 64;

/// A [`UdpSocket`] as a `Stream` and a `Sink` of payloads and addresses, like tokio-util's `UdpFramed`
/// with its `BytesCodec`. `S` is the socket, or a reference or an `Arc` to it. Needs the `net` feature.
///
/// The stream never ends, and goes on after an error. A payload that you keep holds on to a block of
/// 64 KiB. Of several streams on one socket, only the one that was polled last is woken.
///
/// The sink holds up to 64 datagrams until it is flushed, and then sends them with one system call.
///
/// # Examples
///
/// ```no_run
/// use futures_util::{StreamExt, TryStreamExt};
/// use xskit::net::{UdpFramed, UdpSocket};
///
/// # async fn example() -> std::io::Result<()> {
/// let (sink, stream) = UdpFramed::new(UdpSocket::bind("eth0", "[::]:7777").await?).split();
/// stream.map_ok(|(payload, peer)| (payload.freeze(), peer)).forward(sink).await
/// # }
/// ```
#[derive(Debug)]
pub struct UdpFramed<S = UdpSocket> {
    socket: S,
    block: BytesMut,
    /// What the sink has accepted and not yet sent.
    unsent: Vec<(Bytes, SocketAddr)>,
}

impl<S> Unpin for UdpFramed<S> {}

impl<S: Borrow<UdpSocket>> UdpFramed<S> {
    /// Wraps `socket`.
    pub fn new(socket: S) -> Self {
        Self { socket, block: BytesMut::new(), unsent: Vec::new() }
    }

    /// The socket.
    pub fn get_ref(&self) -> &S {
        &self.socket
    }

    /// Gives the socket back. Datagrams that the sink has not flushed are dropped.
    pub fn into_inner(self) -> S {
        self.socket
    }
}

impl<S: Borrow<UdpSocket>> Stream for UdpFramed<S> {
    type Item = io::Result<(BytesMut, SocketAddr)>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { socket, block, .. } = self.get_mut();
        let polled = S::borrow(socket).poll_receive(cx, |inbox: &mut Inbox| {
            let Some((payload, &arrival)) = inbox.peek()? else { return Ok(None) };
            if block.capacity() < payload.len() {
                block.reserve(BLOCK);
            }
            block.extend_from_slice(payload);
            inbox.advance();
            Ok(Some((block.split(), arrival.source)))
        });
        polled.map(Some)
    }
}

impl<S: Borrow<UdpSocket>> Sink<(Bytes, SocketAddr)> for UdpFramed<S> {
    type Error = io::Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unsent.len() < MOST_UNSENT { Poll::Ready(Ok(())) } else { self.poll_flush(cx) }
    }

    fn start_send(mut self: Pin<&mut Self>, datagram: (Bytes, SocketAddr)) -> io::Result<()> {
        self.unsent.push(datagram);
        Ok(())
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { socket, unsent, .. } = self.get_mut();
        let socket = S::borrow(socket);
        while !unsent.is_empty() {
            let datagram = |index: usize| (Departure::to(unsent[index].1), &unsent[index].0[..]);
            let sent =
                ready!(socket.poll_attempt(cx, || socket.handle.send(unsent.len(), datagram)));
            // A datagram that is refused is dropped, and those after it stay.
            unsent.drain(..*sent.as_ref().unwrap_or(&1));
            sent?;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}
