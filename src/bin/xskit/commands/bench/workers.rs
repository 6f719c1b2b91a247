//! The threads that send and receive. They live for all trials, since opening a port resets many NICs.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use xskit::executor::{AsyncSocket, Executor};
use xskit::socket::{RecvOnly, SendOnly};
use xskit::testing::Traffic;
use xskit::{Batch, Socket};

use super::stamp::{Clock, Stamp};
use super::tally::Tally;
use crate::support::framing::Framed;
use crate::support::generator::PacketSource;
use crate::support::limit::{Pacer, PacketCounter};

/// One sender's share of a trial.
pub struct SendOrder {
    pub trial: u8,
    pub pacer: Option<Pacer>,
    pub duration: Option<Duration>,
    pub counter: Arc<PacketCounter>,
    pub done: mpsc::Sender<SendReport>,
}

#[derive(Clone, Copy, Default)]
pub struct SendReport {
    /// Until the last packet was handed to the interface.
    pub time: Duration,
    /// The part of that which went to waiting for the interface.
    pub held_back: Duration,
}

/// What the workers share with the thread that runs the trials.
pub struct Workers {
    run: u32,
    pub clock: Clock,
    /// Has the senders end their trial early.
    pub is_cut_short: AtomicBool,
    /// One for each sender.
    orders: Vec<Mutex<mpsc::Receiver<SendOrder>>>,
    started_senders: AtomicUsize,
    pub started_receivers: AtomicUsize,
    /// One for each receiving socket, with its descriptor. It is `None` between trials.
    tallies: Vec<(RawFd, Mutex<Option<Tally>>)>,
}

/// What every sender sends.
pub struct SendSettings<'a> {
    pub traffic: &'a Traffic,
    pub batch_size: usize,
    /// Whether the senders' frames hold nothing but the traffic.
    pub has_own_frames: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Workers {
    /// Also gives the way to reach each sender. A sender ends when that is dropped.
    pub fn new<F: Framed>(
        run: u32,
        senders: usize,
        receivers: &[Socket<RecvOnly, F>],
    ) -> (Self, Vec<mpsc::Sender<SendOrder>>) {
        let mut workers = Self {
            run,
            clock: Clock::start(),
            is_cut_short: AtomicBool::new(false),
            orders: Vec::new(),
            started_senders: AtomicUsize::new(0),
            started_receivers: AtomicUsize::new(0),
            tallies: Vec::new(),
        };
        let mut ways_to_order = Vec::new();
        for _ in 0..senders {
            let (way, orders) = mpsc::channel();
            ways_to_order.push(way);
            workers.orders.push(Mutex::new(orders));
        }
        for socket in receivers {
            workers.tallies.push((socket.as_fd().as_raw_fd(), Mutex::new(None)));
        }
        (workers, ways_to_order)
    }

    /// Locks each socket's tally in turn.
    pub fn tallies(&self) -> impl Iterator<Item = MutexGuard<'_, Option<Tally>>> {
        self.tallies.iter().map(|(_, tally)| lock(tally))
    }

    pub fn have_senders_started(&self) -> bool {
        self.started_senders.load(Relaxed) == self.orders.len()
    }

    /// `executor` must have a core for each socket.
    pub fn send<F: Framed>(
        &self,
        executor: Executor,
        sockets: Vec<Socket<SendOnly, F>>,
        settings: &SendSettings<'_>,
    ) -> xskit::Result<()> {
        executor.run_async(sockets, async |socket: AsyncSocket<SendOnly, F>| {
            let sender = self.started_senders.fetch_add(1, Relaxed);
            let traffic = settings.traffic;
            let mut cursor = traffic.cursor();
            if settings.has_own_frames {
                cursor = cursor.on_own_frames();
            }
            // So that the senders do not all load the same flow at the same time.
            cursor.skip(sender * traffic.packets().len() / self.orders.len());
            let mut source = PacketSource::new(socket, settings.batch_size, traffic, cursor);
            loop {
                // Blocking holds nothing up, since the worker has no other socket.
                let Ok(order) = lock(&self.orders[sender]).recv() else { return Ok(()) };
                self.carry_out(order, sender as u8, &mut source).await?;
            }
        })
    }

    async fn carry_out<F: Framed>(
        &self,
        order: SendOrder,
        sender: u8,
        source: &mut PacketSource<F>,
    ) -> xskit::Result<()> {
        let mut stamp = Stamp { run: self.run, trial: order.trial, sender, number: 0, time: 0 };
        let stamp_all = |batch: &mut Batch<F>| {
            stamp.time = self.clock.now() as u32;
            F::edit_headers(batch, |packet| {
                stamp.write(packet);
                stamp.number += 1;
            });
        };
        let start = Instant::now();
        let duration = order.duration.unwrap_or(Duration::MAX);
        let is_over = || self.is_cut_short.load(Relaxed) || start.elapsed() >= duration;
        let held_back = source.send(&order.counter, order.pacer, is_over, stamp_all).await?;
        let report = SendReport { time: start.elapsed(), held_back };
        source.flush().await?;
        // The trial may have failed meanwhile.
        let _ = order.done.send(report);
        Ok(())
    }

    pub fn receive<F: Framed>(
        &self,
        executor: Executor,
        sockets: Vec<Socket<RecvOnly, F>>,
    ) -> xskit::Result<()> {
        executor.run(sockets, |_| {
            self.started_receivers.fetch_add(1, Relaxed);
            |batch: &mut Batch<F>, socket: &mut Socket<RecvOnly, F>| {
                self.count(batch, socket.as_fd().as_raw_fd());
                Ok(())
            }
        })
    }

    fn count<F: Framed>(&self, batch: &Batch<F>, socket: RawFd) {
        let now = self.clock.now();
        let Some((_, tally)) = self.tallies.iter().find(|(fd, _)| *fd == socket) else { return };
        let Some(tally) = &mut *lock(tally) else { return };
        for mut pieces in batch.packets() {
            tally.count(pieces.next().and_then(Stamp::read), now);
        }
    }
}
