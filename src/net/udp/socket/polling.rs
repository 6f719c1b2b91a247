//! The loops behind every future and every `poll_` call.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use super::base::Udp;
use crate::net::udp::addressing::Departure;
use crate::net::udp::receiver::Receiver;
use crate::net::udp::sender::would_block;
use crate::net::udp::waiters::Ticket;
use crate::wait::{Runtime, STOPPED, Until, yield_to_others};

/// Of the tasks that make these calls in one direction, only the latest is woken. Each fails as its
/// future does.
#[allow(clippy::missing_errors_doc, reason = "the block says it for all")]
impl<R: Runtime> Udp<R> {
    /// Repeats `take` until it gives something.
    #[inline]
    fn receive_as<T>(
        &self,
        ticket: &mut Ticket<'_>,
        cx: &mut Context<'_>,
        mut take: impl FnMut(&mut Receiver) -> io::Result<Option<T>>,
    ) -> Poll<io::Result<T>> {
        R::in_turn(&self.budget, cx, |cx| {
            let mut receiver = self.receiver()?;
            ticket.leave();
            loop {
                if let Some(taken) = take(&mut receiver)? {
                    return Poll::Ready(Ok(taken));
                }
                if R::is_stopping() {
                    return Poll::Ready(Err(STOPPED.error().into()));
                }
                ticket.enter(cx.waker());
                let until = receiver.sources.until();
                let wake_all = &mut Context::from_waker(&self.lane().readers.wake_all);
                ready!(self.receiving.lock().poll_wait(
                    wake_all,
                    &receiver.sources.wait_set,
                    until
                ))?;
                // The event is used up, and this call may end without a new wait being set up.
                ticket.leave();
                self.lane().readers.wake_any();
            }
        })
    }

    #[inline]
    pub(in crate::net) fn poll_receive<T>(
        &self,
        cx: &mut Context<'_>,
        take: impl FnMut(&mut Receiver) -> io::Result<Option<T>>,
    ) -> Poll<io::Result<T>> {
        self.receive_as(&mut self.lane().readers.for_poll(), cx, take)
    }

    #[inline]
    pub(super) async fn receive<T>(
        &self,
        mut take: impl FnMut(&mut Receiver) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        let mut ticket = self.lane().readers.ticket();
        poll_fn(|cx| self.receive_as(&mut ticket, cx, &mut take)).await
    }

    /// Ready once the pause after a send that would block is over.
    fn room_as(&self, ticket: &mut Ticket<'_>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut sender = self.sender()?;
        let writers = &self.lane().writers;
        while let Some(pause) = sender.pause() {
            ticket.enter(cx.waker());
            let wake_all = &mut Context::from_waker(&writers.wake_all);
            ready!(self.sending.lock().poll_wait(wake_all, &sender.wait_set, Until::Retry(pause)))?;
            ticket.leave();
            writers.wake_any();
        }
        Poll::Ready(Ok(()))
    }

    pub(super) async fn room(&self) -> io::Result<()> {
        let mut ticket = self.lane().writers.ticket();
        poll_fn(|cx| R::in_turn(&self.budget, cx, |cx| self.room_as(&mut ticket, cx))).await
    }

    /// Repeats `attempt` while it would block.
    #[inline]
    fn send_as<T>(
        &self,
        ticket: &mut Ticket<'_>,
        cx: &mut Context<'_>,
        attempt: impl FnOnce() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        R::in_turn(&self.budget, cx, |cx| {
            let result = attempt();
            if !would_block(&result) {
                return Poll::Ready(result);
            }
            ready!(self.room_as(ticket, cx))?;
            yield_to_others(cx)
        })
    }

    #[inline]
    pub(super) async fn retry_send<T>(
        &self,
        mut attempt: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let mut ticket = self.lane().writers.ticket();
        poll_fn(|cx| self.send_as(&mut ticket, cx, &mut attempt)).await
    }

    /// The poll form of [`readable`](Self::readable).
    pub fn poll_recv_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_receive(cx, |receiver| Ok(receiver.readiness()))
    }

    /// The poll form of [`writable`](Self::writable).
    pub fn poll_send_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        R::in_turn(&self.budget, cx, |cx| self.room_as(&mut self.lane().writers.for_poll(), cx))
    }

    /// The poll form of [`send_with`](Self::send_with).
    pub fn poll_send_with(
        &self,
        cx: &mut Context<'_>,
        payload: &[u8],
        departure: Departure,
    ) -> Poll<io::Result<usize>> {
        self.send_as(&mut self.lane().writers.for_poll(), cx, || {
            self.try_send_with(payload, departure)
        })
    }

    /// The poll form of `send_to`.
    pub fn poll_send_to(
        &self,
        cx: &mut Context<'_>,
        payload: &[u8],
        target: SocketAddr,
    ) -> Poll<io::Result<usize>> {
        self.poll_send_with(cx, payload, Departure::to(target))
    }

    /// The poll form of [`send`](Self::send).
    pub fn poll_send(&self, cx: &mut Context<'_>, payload: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_send_with(cx, payload, self.to_peer()?)
    }

    /// The poll form of [`peek_sender`](Self::peek_sender).
    pub fn poll_peek_sender(&self, cx: &mut Context<'_>) -> Poll<io::Result<SocketAddr>> {
        self.poll_receive(cx, |receiver| Ok(receiver.peek()?.map(|(_, arrival)| arrival.source)))
    }

    /// Like [`poll_send_ready`](Self::poll_send_ready), for any number of tasks. One that stops waiting
    /// keeps its place until the pause is over.
    #[cfg(feature = "quinn-0_11")]
    pub(in crate::net) fn poll_room(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut ticket = std::mem::ManuallyDrop::new(self.lane().writers.ticket());
        R::in_turn(&self.budget, cx, |cx| self.room_as(&mut ticket, cx))
    }
}
