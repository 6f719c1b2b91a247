//! Sending, through AF_XDP where it can be done and through the kernel socket otherwise.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::datagrams::Datagrams;
use super::endpoint::Endpoint;
use super::envelope::Departure;
use super::kernel;
use super::route::Router;
use super::statistics::{Counters, count};
use super::wire::UDP_LEN;
use crate::error::Result;
use crate::socket::{SendOnly, Socket};
use crate::umem::Batch;

/// The most packets that are built before the TX ring gets them.
const OUTBOX: usize = 64;
/// How long a socket that closes waits for the driver to take its last packets.
const LINGER: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(in crate::net) struct Sender {
    socket: Socket<SendOnly>,
    /// One on each other member of a bond, to take over when the bond leaves that of `socket`.
    standby: Vec<Socket<SendOnly>>,
    /// Packets that the current call has built and not yet sent. It is empty between calls.
    outbox: Batch,
    router: Router,
    endpoint: Arc<Endpoint>,
    counters: Arc<Counters>,
}

impl Sender {
    /// `sockets` has one for each of the socket's queues.
    pub(super) fn new(
        mut sockets: Vec<Socket<SendOnly>>,
        endpoint: Arc<Endpoint>,
        counters: Arc<Counters>,
    ) -> Result<Self> {
        sockets.dedup_by_key(|socket| socket.info().ifindex());
        let socket = sockets.remove(0);
        Ok(Self {
            outbox: socket.batch(OUTBOX),
            socket,
            standby: sockets,
            router: Router::new()?,
            endpoint,
            counters,
        })
    }

    /// Copies and sends datagrams from the front of `datagrams`, and says how many. As with
    /// `sendmmsg`, an error shows only if it is about the first.
    pub(super) fn try_send<'a>(
        &mut self,
        datagrams: impl Iterator<Item = (Departure, &'a [u8])>,
    ) -> io::Result<usize> {
        let mut sent = 0;
        let result = self.send_counting(datagrams, &mut sent);
        let flushed = self.empty_outbox(&mut sent);
        if sent > 0 { Ok(sent) } else { flushed.and(result).map(|()| 0) }
    }

    /// Like [`try_send`](Self::try_send), but all or nothing, since quinn cannot be told that only
    /// some were sent. It starts only if the TX ring has room for all, or is empty. Any that are then
    /// left over count as failed.
    #[cfg(feature = "quinn-0_11")]
    pub(in crate::net) fn try_send_all<'a>(
        &mut self,
        datagrams: impl ExactSizeIterator<Item = (Departure, &'a [u8])>,
    ) -> io::Result<()> {
        let (wanted, waiting) = (datagrams.len(), self.socket.info().occupancy().tx);
        if waiting > 0 && waiting + wanted > super::interface::TX_RING as usize {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        (self.try_send(datagrams)?..wanted).for_each(|_| count(&self.counters.send_failed));
        Ok(())
    }

    /// Adds to `sent` as datagrams go. The last of them may still be in the outbox on return.
    fn send_counting<'a>(
        &mut self,
        datagrams: impl Iterator<Item = (Departure, &'a [u8])>,
        sent: &mut usize,
    ) -> io::Result<()> {
        self.outbox.region().check_process()?;
        let (settings, snapshot) =
            (self.endpoint.settings.load(), self.endpoint.link().snapshot.load());
        let room = self.outbox.region().layout.max_packet_len();
        for (departure, payload) in datagrams {
            let headers = self.router.headers(
                (self.endpoint.link(), &snapshot),
                &settings,
                &departure,
                payload.len(),
            );
            // The MTU may have been raised past the frames since the bind.
            let headers = headers.filter(|headers| headers.len() + payload.len() <= room);
            if self.outbox.is_full() {
                self.empty_outbox(sent)?;
            }
            let last = self.outbox.len();
            if let Some(headers) = &headers {
                let len = headers.len() + payload.len();
                self.socket.try_alloc_unzeroed(&mut self.outbox, 1, len)?;
            }
            // With no headers or no free frame, the kernel socket sends it, after the earlier ones. A
            // wait for a frame might never end, since the caller's own batches may hold them all.
            let Some((headers, mut packet)) = headers.zip(self.outbox.get_mut(last)) else {
                self.empty_outbox(sent)?;
                via_kernel(&self.endpoint, &self.counters, &departure, payload)?;
                *sent += 1;
                continue;
            };
            packet[headers.len()..].copy_from_slice(payload);
            headers.write(&mut packet);
        }
        Ok(())
    }

    /// Sends the outbox and adds to `sent`. Packets that find no room in the TX ring are discarded
    /// and not counted, so that the caller offers those datagrams again.
    fn empty_outbox(&mut self, sent: &mut usize) -> io::Result<()> {
        self.follow_bond();
        let waiting = self.outbox.len();
        let result = transmit(&mut self.socket, &self.endpoint, &mut self.outbox);
        if result.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::WouldBlock) {
            *sent += waiting - self.outbox.len();
        }
        self.outbox.clear();
        result
    }

    /// Turns the datagrams that are to go into whole packets, and discards the others. Those for the
    /// kernel socket leave at once, or are counted as failed.
    #[inline]
    pub(super) fn add_headers(&mut self, batch: &mut Datagrams) -> io::Result<()> {
        self.outbox.region().check_same(batch.frames.region())?;
        let Some(first) = batch.notes.first() else { return Ok(()) };
        let (endpoint, counters) = (&*self.endpoint, &*self.counters);
        let send_or_drop = |departure: &Departure, payload: &[u8]| {
            let result = via_kernel(endpoint, counters, departure, payload);
            if result.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                count(&counters.send_failed);
            }
        };
        // A note with no frame is that of a datagram from the kernel socket, which goes back that
        // way.
        if let Some(departure) = first.departure.filter(|_| batch.frames.is_empty()) {
            send_or_drop(&departure, &batch.spill.buffer[..batch.spill.len]);
        }
        let (settings, snapshot) = (endpoint.settings.load(), endpoint.link().snapshot.load());
        let mut departures = batch.notes.drain(..).map(|note| note.departure);
        batch.frames.retain_mut(|packet| {
            let Some(departure) = departures.next().flatten() else { return false };
            match self.router.headers(
                (endpoint.link(), &snapshot),
                &settings,
                &departure,
                packet.len() - UDP_LEN,
            ) {
                Some(headers) if packet.grow_front(headers.len() - UDP_LEN).is_ok() => {
                    headers.write(packet);
                    true
                }
                _ => {
                    send_or_drop(&departure, &packet[UDP_LEN..]);
                    false
                }
            }
        });
        Ok(())
    }

    /// Sends whole packets. With `WouldBlock`, some are left in `packets`.
    pub(super) fn transmit(&mut self, packets: &mut Batch) -> io::Result<()> {
        self.follow_bond();
        transmit(&mut self.socket, &self.endpoint, packets)
    }

    /// A socket on a member that the bond does not use sends too, but copies each packet.
    #[inline]
    fn follow_bond(&mut self) {
        let is_idle =
            |socket: &Socket<SendOnly>| socket.info().device_queue().idle_member().is_some();
        if is_idle(&self.socket)
            && let Some(active) = self.standby.iter_mut().find(|socket| !is_idle(socket))
        {
            std::mem::swap(&mut self.socket, active);
        }
    }
}

/// If the device is busy or down, the watcher's thread goes on kicking: a UDP socket has no `flush`.
#[inline]
fn transmit(
    socket: &mut Socket<SendOnly>,
    endpoint: &Endpoint,
    packets: &mut Batch,
) -> io::Result<()> {
    if !packets.is_empty() && socket.send_some(packets)?.needs_kick {
        endpoint.interface().watcher.keep_kicking(&socket.info);
    }
    if packets.is_empty() { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
}

fn via_kernel(
    endpoint: &Endpoint,
    counters: &Counters,
    departure: &Departure,
    payload: &[u8],
) -> io::Result<()> {
    let result = kernel::send(&endpoint.kernel, departure, payload);
    match &result {
        Ok(()) => count(&counters.sent_via_kernel),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
        Err(_) => count(&counters.send_failed),
    }
    result
}

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = self.socket.flush_timeout(LINGER);
    }
}
