//! What `net::quinn` needs of a socket, beyond its public calls.

use std::io;
use std::os::fd::AsFd;
use std::task::{Context, Poll};
use std::time::Instant;

use super::base::Udp;
use crate::ipc::generations::Secret;
use crate::sys::sock;

impl<W> Udp<W> {
    /// That of the generations of its address. `None` if it goes by queues alone.
    pub(in crate::net) fn secret(&self) -> Option<&Secret> {
        Some(&self.handle.endpoint.demux.as_ref()?.secret)
    }

    /// Whether any generation may have issued `id`.
    pub(in crate::net) fn knows_connection_id(&self, id: &[u8]) -> bool {
        self.handle.endpoint.demux.as_ref().is_some_and(|demux| demux.knows_connection_id(id))
    }

    /// Does what the first receive would.
    pub(in crate::net) fn finish_take_over(&self) -> io::Result<()> {
        self.handle.endpoint.catch_up()
    }

    /// Completes once no more datagrams are to come.
    pub(in crate::net) async fn ended(&self) {
        self.handle.endpoint.ended.wait().await;
    }

    /// A timer that needs nothing of the runtime.
    pub(in crate::net) fn poll_deadline(&self, cx: &Context<'_>, deadline: Instant) -> Poll<()> {
        if Instant::now() >= deadline {
            return Poll::Ready(());
        }
        self.handle.endpoint.namespace.watchdog.wake_at(deadline, cx.waker());
        Poll::Pending
    }

    /// Gives the kernel sockets a send buffer of `bytes`, unless they have more.
    pub(in crate::net) fn enlarge_send_buffer(&self, bytes: usize) -> io::Result<()> {
        self.handle.endpoint.change(|socket, _| {
            // The kernel reports twice what it was asked for.
            if socket2::SockRef::from(socket).send_buffer_size()? < 2 * bytes {
                sock::enlarge_send_buffer(socket.as_fd(), bytes);
            }
            Ok(())
        })
    }
}
