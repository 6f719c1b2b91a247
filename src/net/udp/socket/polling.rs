//! The loops behind every future and every `poll_` call.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use super::base::Udp;
use crate::error::Result;
use crate::lock::Lock;
use crate::net::udp::addressing::Departure;
use crate::net::udp::inbox::Inbox;
use crate::net::udp::receiver::{Taker, Wait, Watcher};
use crate::net::udp::sender::would_block;
use crate::net::udp::stack::{Backends, QueueGroup};
use crate::wait::{Runtime, Until, WaitSet, yield_to_others};

/// Has a runtime carry out the waits of one poll.
struct RuntimeWatcher<'a, 'b, R> {
    cx: &'a mut Context<'b>,
    of_kernel: &'a Lock<R>,
}

impl<R: Runtime> Watcher for RuntimeWatcher<'_, '_, R> {
    #[inline]
    fn waker(&self) -> &Waker {
        self.cx.waker()
    }

    fn is_stopping(&self) -> bool {
        R::is_stopping()
    }

    fn watch_rings(
        &mut self,
        group: &QueueGroup,
        backends: &mut Backends,
        until: Until,
    ) -> Poll<Result<()>> {
        backends
            .of::<R>()
            .expect("a group has a back end of each kind")
            .poll_wait(self.cx, &group.set, until)
    }

    fn watch_kernel(&mut self, set: &Arc<WaitSet>, until: Until) -> Poll<Result<()>> {
        self.of_kernel.lock().poll_wait(self.cx, set, until)
    }
}

/// Of the tasks that make these calls to receive, only the latest is woken. Each fails as its future does.
#[allow(clippy::missing_errors_doc, reason = "the block says it for all")]
impl<R: Runtime> Udp<R> {
    #[inline]
    fn poll_wait<T: Taker>(
        &self,
        wait: &mut Wait<'_>,
        cx: &mut Context<'_>,
        taker: &mut T,
    ) -> Poll<io::Result<T::Output>> {
        R::in_turn(&self.budget, cx, |cx| {
            wait.poll(&mut RuntimeWatcher { cx, of_kernel: &self.waiting }, taker)
        })
    }

    #[inline]
    pub(in crate::net) fn poll_receive<T: Taker>(
        &self,
        cx: &mut Context<'_>,
        mut taker: T,
    ) -> Poll<io::Result<T::Output>> {
        self.poll_wait(&mut self.handle.wait_for_poll(), cx, &mut taker)
    }

    #[inline]
    pub(super) async fn receive<T: Taker>(&self, mut taker: T) -> io::Result<T::Output> {
        let mut wait = self.handle.wait();
        poll_fn(|cx| self.poll_wait(&mut wait, cx, &mut taker)).await
    }

    /// Ready once the pause after a send that would block is over.
    fn poll_pause(&self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        self.handle.endpoint.catch_up()?;
        let Some(end) = self.handle.socket.pause.end() else { return Poll::Ready(Ok(())) };
        self.handle.endpoint.namespace.watchdog.wake_at(end, cx.waker());
        Poll::Pending
    }

    /// Makes `attempt`, and is pending if that would block.
    #[inline]
    pub(super) fn poll_attempt<T>(
        &self,
        cx: &mut Context<'_>,
        attempt: impl FnOnce() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        R::in_turn(&self.budget, cx, |cx| {
            let result = attempt();
            if !would_block(&result) {
                return Poll::Ready(result);
            }
            ready!(self.poll_pause(cx))?;
            yield_to_others(cx)
        })
    }

    #[inline]
    pub(super) async fn retry_send<T>(
        &self,
        mut attempt: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        poll_fn(|cx| self.poll_attempt(cx, &mut attempt)).await
    }

    /// The poll form of [`readable`](Self::readable).
    pub fn poll_recv_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_receive(cx, |inbox: &mut Inbox| Ok(inbox.is_ready().then_some(())))
    }

    /// The poll form of [`writable`](Self::writable).
    pub fn poll_send_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        R::in_turn(&self.budget, cx, |cx| self.poll_pause(cx))
    }

    /// The poll form of [`send_with`](Self::send_with).
    pub fn poll_send_with(
        &self,
        cx: &mut Context<'_>,
        payload: &[u8],
        departure: Departure,
    ) -> Poll<io::Result<usize>> {
        self.poll_attempt(cx, || self.try_send_with(payload, departure))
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
        self.poll_send_with(cx, payload, self.handle.to_peer()?)
    }

    /// The poll form of [`peek_sender`](Self::peek_sender).
    pub fn poll_peek_sender(&self, cx: &mut Context<'_>) -> Poll<io::Result<SocketAddr>> {
        self.poll_receive(cx, |inbox: &mut Inbox| {
            Ok(inbox.peek()?.map(|(_, arrival)| arrival.source))
        })
    }
}
