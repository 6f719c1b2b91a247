//! Sending traffic from one socket, up to a count and at a rate. txpush and bench share this.

use std::future::poll_fn;
use std::hint;
use std::pin::pin;
use std::time::{Duration, Instant};

use xskit::Batch;
use xskit::executor::{AsyncSocket, sleep};
use xskit::socket::SendOnly;
use xskit::testing::{Traffic, TrafficCursor};

use super::framing::Framed;
use super::interrupt::TICK;
use super::limit::{Pacer, PacketCounter};

/// A sleep overshoots by about this much, so an even pacer spends the end of each pause awake.
const SLACK: Duration = Duration::from_micros(200);

pub struct PacketSource<F: Framed> {
    socket: AsyncSocket<SendOnly, F>,
    batch: Batch<F>,
    cursor: TrafficCursor,
    longest: usize,
}

impl<F: Framed> PacketSource<F> {
    /// `cursor` is one of `traffic`.
    pub fn new(
        socket: AsyncSocket<SendOnly, F>,
        batch_size: usize,
        traffic: &Traffic,
        cursor: TrafficCursor,
    ) -> Self {
        let longest = traffic.longest();
        // A batch holds frames, and must have room for the frames of one packet.
        let frames = longest.div_ceil(socket.umem().max_packet_len());
        Self { batch: socket.batch(batch_size.max(frames)), socket, cursor, longest }
    }

    /// Sends until `counter` is at its limit or `is_over` says so. `edit` sees each batch just before it is sent.
    ///
    /// It says for how long it had to wait for the interface to take packets or give frames back.
    pub async fn send(
        &mut self,
        counter: &PacketCounter,
        mut pacer: Option<Pacer>,
        is_over: impl Fn() -> bool,
        mut edit: impl FnMut(&mut Batch<F>),
    ) -> xskit::Result<Duration> {
        let Self { socket, batch, cursor, longest } = self;
        let mut held_back = Duration::ZERO;
        while counter.remaining() > 0 && !is_over() {
            let mut wanted = counter.remaining();
            if let Some(pacer) = &mut pacer {
                wanted = wanted.min(pacer.due(counter.packets()));
                if wanted == 0 {
                    wait_for_turn(pacer, counter.packets()).await;
                    continue;
                }
            }
            let wanted = usize::try_from(wanted).unwrap_or(usize::MAX);
            timing_waits(F::load(socket, batch, wanted, cursor, *longest), &mut held_back).await?;
            edit(batch);
            // Counted as they enter the ring, since a stop can cut this wait short.
            let send = poll_fn(|cx| {
                let before = batch.len();
                let sent = socket.poll_send_all(cx, batch);
                counter.add(before - batch.len());
                sent
            });
            timing_waits(send, &mut held_back).await?;
        }
        Ok(held_back)
    }

    /// Waits until the packets have left.
    pub async fn flush(&mut self) -> xskit::Result<()> {
        self.socket.flush().await
    }
}

/// Adds to `total` the time between the polls of `future`. It reads no clock unless the future waits.
async fn timing_waits<T>(future: impl Future<Output = T>, total: &mut Duration) -> T {
    let mut future = pin!(future);
    let mut waiting_since: Option<Instant> = None;
    poll_fn(|cx| {
        if let Some(since) = waiting_since {
            *total += since.elapsed();
        }
        let poll = future.as_mut().poll(cx);
        if poll.is_pending() {
            waiting_since = Some(Instant::now());
        }
        poll
    })
    .await
}

/// It may return before the next packet is due.
async fn wait_for_turn(pacer: &Pacer, sent: u64) {
    let pause = pacer.pause(sent);
    if !pacer.is_even() {
        sleep(pause.min(TICK)).await;
    } else if pause > SLACK {
        sleep((pause - SLACK).min(TICK)).await;
    } else {
        hint::spin_loop();
    }
}
