//! The sockets' side of a capture: each socket's packets are copied into a backlog of its own.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use xskit::executor::{Executor, Report};
use xskit::{Batch, Framing, Port, RecvOnly, Socket};

use super::CaptureArgs;
use super::clock::{Clock, Timestamps};
use super::drops::{Drops, dropped};
use super::steering::Steering;
use crate::support::backlog::Producer;
use crate::support::counter::Counter;
use crate::support::interrupt::Interrupt;
use crate::support::recording::Arrival;
use crate::support::watch::{Watch, every};

const QUEUE_CHECK: Duration = Duration::from_millis(250);

pub struct Receiver<'a> {
    args: &'a CaptureArgs,
    timestamps: Timestamps,
    clock: Clock,
    taken: Counter,
    /// Packets that found their backlog full.
    pub overflow: AtomicU64,
    /// Packets that came without the hint that was asked for.
    pub unstamped: AtomicU64,
    /// With `--count`, what the kernel dropped before the last packet.
    dropped_within_count: AtomicU64,
}

/// What a worker keeps for the socket of one queue.
struct Lane {
    /// A bond's members have queues of the same numbers.
    interface: String,
    queue: u32,
    producer: Producer<Arrival>,
    drops: Drops,
}

impl<'a> Receiver<'a> {
    pub fn new(args: &'a CaptureArgs, timestamps: Timestamps) -> Self {
        let (taken, (overflow, unstamped, dropped_within_count)) =
            (Counter::new(args.record.count), Default::default());
        Self {
            args,
            timestamps,
            clock: Clock::new(),
            taken,
            overflow,
            unstamped,
            dropped_within_count,
        }
    }

    /// Packets that went into a backlog.
    pub fn taken(&self) -> u64 {
        self.taken.packets()
    }

    /// The packets that are missing from the capture because the kernel dropped them.
    pub fn dropped_by_kernel(&self, served: &Report) -> u64 {
        match self.taken.remaining() {
            0 => self.dropped_within_count.load(Ordering::Relaxed),
            _ => served.sockets.iter().map(dropped).sum(),
        }
    }

    /// Runs until a limit is reached or `steering` winds down, and says how long that took. Each
    /// socket needs one of `producers`.
    pub fn serve<F: Framing>(
        &self,
        executor: Executor,
        port: Port<RecvOnly, F>,
        producers: Vec<Producer<Arrival>>,
        steering: &Steering,
        interrupt: &Interrupt,
    ) -> (xskit::Result<Report>, Duration) {
        let sockets = producers.len();
        let lane = |(socket, producer): (&Socket<RecvOnly, F>, _)| Lane {
            interface: socket.info().interface().to_owned(),
            queue: socket.info().queue(),
            producer,
            drops: Drops::new(),
        };
        let unclaimed = &Mutex::new(Vec::from_iter(port.sockets().iter().zip(producers).map(lane)));
        let stop_at_limit = || {
            if self.taken.remaining() == 0 || self.lacks_nic_stamps() {
                steering.stop_now();
            }
        };
        // With `--count 0` no packet need come to end the run.
        stop_at_limit();
        let duration = self.args.record.duration;
        let show = &mut every(QUEUE_CHECK, |_| steering.look_for_new_queues());
        Watch { interrupt, duration, show, stop: &|| steering.wind_down() }.run(|| {
            executor.run(port, |_| {
                let mut lanes = Vec::<Lane>::with_capacity(sockets);
                move |batch: &mut Batch<F>, socket: &mut Socket<RecvOnly, F>| {
                    let info = socket.info();
                    let is_its = |lane: &Lane| {
                        lane.queue == info.queue() && lane.interface == info.interface()
                    };
                    // A worker learns of a socket with its first batch, and only that takes the lock.
                    if !lanes.iter().any(is_its) {
                        let mut all = unclaimed.lock().unwrap_or_else(PoisonError::into_inner);
                        lanes.extend(all.extract_if(.., |lane| is_its(lane)));
                    }
                    let lane = lanes.iter_mut().find(|lane| is_its(lane)).expect("each has one");
                    let wanted = self.store(batch, &mut lane.producer);
                    if self.args.record.count.is_some() {
                        let (so_far, waiting) =
                            (info.statistics()?, info.occupancy().rx + batch.len() - wanted);
                        let more = lane.drops.note(wanted, waiting, &so_far);
                        self.dropped_within_count.fetch_add(more, Ordering::Relaxed);
                    }
                    stop_at_limit();
                    Ok(())
                }
            })
        })
    }

    /// Two clocks cannot share a file, so a packet that the NIC has not stamped ends the capture.
    pub fn lacks_nic_stamps(&self) -> bool {
        self.timestamps == Timestamps::Nic && self.unstamped.load(Ordering::Relaxed) > 0
    }

    /// Copies `batch` into the backlog, or drops all of it if there is no room. It says how many of its
    /// packets were within `--count`.
    fn store<F: Framing>(&self, batch: &Batch<F>, producer: &mut Producer<Arrival>) -> usize {
        let (of_batch, taken, snaplen) =
            (self.clock.now(), Instant::now(), self.args.record.snaplen as usize);
        let lengths = || batch.packets().map(|pieces| pieces.map(<[u8]>::len).sum::<usize>());
        let times = || batch.hints().map(|hints| self.clock.read(hints));
        if self.timestamps != Timestamps::Batch
            && let count @ 1.. = times().filter(Option::is_none).count()
        {
            self.unstamped.fetch_add(count as u64, Ordering::Relaxed);
            if self.lacks_nic_stamps() {
                return 0;
            }
        }
        if !producer.has_room(batch.len(), lengths().map(|len| len.min(snaplen)).sum()) {
            let wanted = if self.taken.remaining() > 0 { batch.len() } else { 0 };
            self.overflow.fetch_add(wanted as u64, Ordering::Relaxed);
            return wanted;
        }
        let wanted = self.taken.add(batch.len());
        for ((pieces, len), time) in batch.packets().zip(lengths()).zip(times()).take(wanted) {
            let time = time.unwrap_or(of_batch);
            producer.push(
                Arrival { time, taken, len: len as u32, direction: None },
                pieces,
                snaplen,
            );
        }
        wanted
    }
}
