//! The socket as a `Stream` and a `Sink` of frames.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_core::Stream;
use futures_sink::Sink;

use super::AsyncSocket;
use crate::error::{Error, Result};
use crate::socket::{Receives, Sends};
use crate::umem::{Frame, Framing};
use crate::wait::Runtime;

/// Yields what [`recv_one`](AsyncSocket::recv_one) would, and never ends. It buffers nothing, so it
/// mixes freely with the batch calls.
///
/// # Cancel safety
///
/// If the future of `StreamExt::next` is dropped, no packet has been taken.
impl<R: Runtime, D: Receives, F: Framing> Stream for AsyncSocket<R, D, F> {
    type Item = Result<Frame<F>>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<F>>>> {
        self.get_mut().poll_recv_one(cx).map(Some)
    }
}

/// Gathers up to 64 frames, and sends them when it is full or flushed, or before a later send.
/// Closing also waits for their completions. A frame of another UMEM, or with more pieces than the socket
/// sends, is an error, and returns to its own pool.
///
/// # Cancel safety
///
/// A frame that the sink has accepted is sent exactly once, whichever future is dropped. One that
/// `SinkExt::send` has yet to hand over is dropped with that future.
///
/// # Examples
///
/// ```
/// # use xskit::executor::{AsyncSocket, Executor};
/// # use xskit::{Socket, SocketOptions, Umem, testing::MemoryKernel};
/// # let umem = Umem::builder().frames(64).build()?;
/// # let (mut kernel, queues) = MemoryKernel::new(&umem, &SocketOptions::new())?;
/// # Executor::new().block_on(async {
/// # let mut socket = AsyncSocket::new(Socket::new(queues)?)?;
/// use futures_util::{SinkExt, StreamExt};
///
/// kernel.deliver(b"ping");
/// let frame = socket.next().await.expect("the stream never ends")?;
/// socket.send(frame).await?;
/// assert_eq!(kernel.transmit(1, |packet| assert_eq!(packet, b"ping")), 1);
/// # Ok::<(), xskit::Error>(()) })??;
/// # Ok::<(), xskit::Error>(())
/// ```
impl<R: Runtime, D: Sends, F: Framing> Sink<Frame<F>> for AsyncSocket<R, D, F> {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let this = self.get_mut();
        let has_room = this.outbox.room() >= this.info().max_tx_pieces();
        if has_room { Poll::Ready(Ok(())) } else { this.poll_send_outbox(cx) }
    }

    fn start_send(self: Pin<&mut Self>, frame: Frame<F>) -> Result<()> {
        // It would block the outbox for good.
        self.info().check_pieces(frame.descs().count())?;
        Ok(self.get_mut().outbox.push_frame(frame)?)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().poll_send_outbox(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        AsyncSocket::poll_flush(self.get_mut(), cx)
    }
}
