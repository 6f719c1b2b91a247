//! The sockets' side of a capture: each socket's packets are copied into a backlog of its own.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use xskit::diagnostics::{Counters, Counts};
use xskit::executor::Executor;
use xskit::queue::SocketInfo;
use xskit::socket::RecvOnly;
use xskit::umem::Framing;
use xskit::{Batch, Port, Socket};

use super::CaptureArgs;
use super::clock::{Clock, Timestamps};
use super::program::CaptureProgram;
use crate::support::backlog::BacklogProducer;
use crate::support::interrupt::{Interrupt, ProgressWatch, every};
use crate::support::limit::PacketCounter;
use crate::support::recording::Reception;

const QUEUE_CHECK: Duration = Duration::from_millis(250);

pub struct CaptureReceiver<'a> {
    args: &'a CaptureArgs,
    timestamps: Timestamps,
    clock: Clock,
    taken: PacketCounter,
    /// Packets that found their backlog full.
    pub overflow: AtomicU64,
    /// Packets that came without the hint that was asked for.
    pub unstamped: AtomicU64,
    /// With `--count`, what the kernel dropped before the last packet.
    dropped_within_count: AtomicU64,
}

/// What a worker keeps for the socket of one queue.
struct QueueCapture {
    /// A bond's members have queues of the same numbers.
    interface: String,
    queue: u32,
    producer: BacklogProducer<Reception>,
    counters: Counters,
    drops: DropsWithinCount,
}

impl QueueCapture {
    fn new(socket: &SocketInfo, producer: BacklogProducer<Reception>) -> Self {
        Self {
            interface: socket.interface().to_owned(),
            queue: socket.queue(),
            producer,
            counters: socket.counters(),
            drops: DropsWithinCount::new(),
        }
    }

    fn is_for(&self, socket: &SocketInfo) -> bool {
        self.queue == socket.queue() && self.interface == socket.interface()
    }

    /// Finds the one for `socket` among a worker's `own`. A worker learns of a socket with its first batch,
    /// and only then takes the lock.
    fn find<'a>(
        socket: &SocketInfo,
        own: &'a mut Vec<Self>,
        unassigned: &Mutex<Vec<Self>>,
    ) -> &'a mut Self {
        if let Some(at) = own.iter().position(|queue| queue.is_for(socket)) {
            return &mut own[at];
        }
        let mut unassigned = unassigned.lock().unwrap_or_else(PoisonError::into_inner);
        let at = unassigned.iter().position(|queue| queue.is_for(socket));
        own.push(unassigned.swap_remove(at.expect("each socket has one")));
        own.last_mut().expect("it was just added")
    }
}

impl<'a> CaptureReceiver<'a> {
    pub fn new(args: &'a CaptureArgs, timestamps: Timestamps) -> Self {
        Self {
            args,
            timestamps,
            clock: Clock::new(),
            taken: PacketCounter::new(args.record.count),
            overflow: AtomicU64::new(0),
            unstamped: AtomicU64::new(0),
            dropped_within_count: AtomicU64::new(0),
        }
    }

    /// Packets that went into a backlog.
    pub fn taken(&self) -> u64 {
        self.taken.packets()
    }

    /// The packets that are missing from the capture because the kernel dropped them.
    pub fn dropped_by_kernel(&self, counts: &Counts) -> u64 {
        if self.taken.remaining() == 0 {
            self.dropped_within_count.load(Ordering::Relaxed)
        } else {
            kernel_drops(counts)
        }
    }

    /// Runs until a limit is reached or `program` winds down, and says how long that took. Each
    /// socket needs one of `producers`.
    pub fn serve<F: Framing>(
        &self,
        executor: Executor,
        port: Port<RecvOnly, F>,
        producers: Vec<BacklogProducer<Reception>>,
        program: &CaptureProgram,
        interrupt: &Interrupt,
    ) -> (xskit::Result<()>, Duration) {
        let sockets = producers.len();
        let mut queues = Vec::new();
        for (socket, producer) in port.sockets().iter().zip(producers) {
            queues.push(QueueCapture::new(socket.info(), producer));
        }
        let unassigned = &Mutex::new(queues);
        let stop_at_limit = || {
            if self.taken.remaining() == 0 || self.lacks_nic_stamps() {
                program.stop_now();
            }
        };
        // With `--count 0` no packet need come to end the run.
        stop_at_limit();
        let make_handler = |_: &_| {
            let mut own = Vec::with_capacity(sockets);
            move |batch: &mut Batch<F>, socket: &mut Socket<RecvOnly, F>| {
                let queue = QueueCapture::find(socket.info(), &mut own, unassigned);
                let wanted = self.store(batch, &mut queue.producer);
                if self.args.record.count.is_some() {
                    let counts = queue.counters.read();
                    let waiting = socket.info().occupancy().rx + batch.len() - wanted;
                    let more = queue.drops.note(wanted, waiting, &counts);
                    self.dropped_within_count.fetch_add(more, Ordering::Relaxed);
                }
                stop_at_limit();
                Ok(())
            }
        };
        let duration = self.args.record.duration;
        let show = &mut every(QUEUE_CHECK, |_| program.look_for_new_queues());
        let watch = ProgressWatch { interrupt, duration, show, stop: &|| program.wind_down() };
        watch.run(|| executor.run(port, make_handler))
    }

    /// Two clocks cannot share a file, so a packet that the NIC has not stamped ends the capture.
    pub fn lacks_nic_stamps(&self) -> bool {
        self.timestamps == Timestamps::Nic && self.unstamped.load(Ordering::Relaxed) > 0
    }

    /// Copies `batch` into the backlog, or drops all of it if there is no room. It says how many of its
    /// packets were within `--count`.
    fn store<F: Framing>(
        &self,
        batch: &Batch<F>,
        producer: &mut BacklogProducer<Reception>,
    ) -> usize {
        let batch_time = self.clock.now();
        let taken = Instant::now();
        let snaplen = self.args.record.snaplen as usize;
        let lengths = || batch.packets().map(|pieces| pieces.map(<[u8]>::len).sum::<usize>());
        let times = || batch.hints().map(|hints| self.clock.read(hints));
        if self.timestamps != Timestamps::Batch {
            let unstamped = times().filter(Option::is_none).count();
            if unstamped > 0 {
                self.unstamped.fetch_add(unstamped as u64, Ordering::Relaxed);
                if self.lacks_nic_stamps() {
                    return 0;
                }
            }
        }
        let bytes = lengths().map(|len| len.min(snaplen)).sum();
        if !producer.has_room(batch.len(), bytes) {
            let wanted = if self.taken.remaining() > 0 { batch.len() } else { 0 };
            self.overflow.fetch_add(wanted as u64, Ordering::Relaxed);
            return wanted;
        }
        let wanted = self.taken.add(batch.len());
        for ((pieces, len), time) in batch.packets().zip(lengths()).zip(times()).take(wanted) {
            let time = time.unwrap_or(batch_time);
            let reception = Reception { time, taken, len: len as u32, direction: None };
            producer.push(reception, pieces, snaplen);
        }
        wanted
    }
}

/// With more, a reading is left out, and a later one covers it.
const MAX_READINGS: usize = 256;

/// The packets that were meant for the sockets, and that the kernel dropped.
pub fn kernel_drops(counts: &Counts) -> u64 {
    counts.drops.rx_dropped + counts.drops.rx_ring_full
}

/// Works out which of a socket's drops came before the last packet that `--count` allows.
///
/// A full ring drops what comes after the packets in it. So a drop is a hole in the capture only once the
/// capture has gone on beyond the packets that were in the ring then.
struct DropsWithinCount {
    /// The socket's packets that were within the count.
    wanted: u64,
    unconfirmed: VecDeque<DropReading>,
    confirmed: u64,
}

struct DropReading {
    drops: u64,
    /// The drops are holes in the capture once this many packets were wanted.
    holds_from: u64,
}

impl DropsWithinCount {
    fn new() -> Self {
        Self { wanted: 0, unconfirmed: VecDeque::with_capacity(MAX_READINGS), confirmed: 0 }
    }

    /// Takes the number of a batch's packets that were `wanted`, the number `waiting` behind them, and the
    /// socket's `counts`, which were read before `waiting`. It gives the further drops that are now certain.
    fn note(&mut self, wanted: usize, waiting: usize, counts: &Counts) -> u64 {
        self.wanted += wanted as u64;
        let drops = kernel_drops(counts);
        let known = self.unconfirmed.back().map_or(self.confirmed, |reading| reading.drops);
        if drops > known && self.unconfirmed.len() < MAX_READINGS {
            let mut holds_from = self.wanted + waiting as u64;
            // Where no ring has overrun, the packets were too large, and need no later one to show that they came.
            let has_overrun = counts.drops.rx_ring_full + counts.rx_fill_empty > 0;
            if has_overrun {
                holds_from += 1;
            }
            self.unconfirmed.push_back(DropReading { drops, holds_from });
        }
        let before = self.confirmed;
        while let Some(reading) = self.unconfirmed.front()
            && reading.holds_from <= self.wanted
        {
            self.confirmed = reading.drops;
            self.unconfirmed.pop_front();
        }
        self.confirmed - before
    }
}
