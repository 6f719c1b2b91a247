//! The sockets' side of a capture: each worker copies its packets into a backlog of its own.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use xskit::executor::{Executor, Report};
use xskit::{Batch, Framing, Port, RecvOnly};

use super::CaptureArgs;
use crate::support::backlog::Producer;
use crate::support::counter::Counter;
use crate::support::interrupt::Interrupt;
use crate::support::recording::{Arrival, now};
use crate::support::watch::Watch;

pub struct Receiver<'a> {
    args: &'a CaptureArgs,
    taken: Counter,
    overflow: AtomicU64,
}

impl<'a> Receiver<'a> {
    pub fn new(args: &'a CaptureArgs) -> Self {
        Self { args, taken: Counter::new(args.record.count), overflow: AtomicU64::new(0) }
    }

    /// Packets that went into a backlog.
    pub fn taken(&self) -> u64 {
        self.taken.packets()
    }

    /// Packets that found their backlog full.
    pub fn overflow(&self) -> u64 {
        self.overflow.load(Ordering::Relaxed)
    }

    /// Runs until a limit is reached or `executor` is stopped, and says how long that took. Each
    /// socket needs one of `producers`.
    pub fn serve<F: Framing>(
        &self,
        executor: Executor,
        port: Port<RecvOnly, F>,
        producers: Vec<Producer<Arrival>>,
        interrupt: &Interrupt,
    ) -> (xskit::Result<Report>, Duration) {
        let (workers, producers) = (&executor.handle(), Mutex::new(producers));
        let stop_at_limit = || {
            if self.taken.remaining() == 0 {
                workers.stop();
            }
        };
        // With `--count 0` no packet need come to end the run.
        stop_at_limit();
        let duration = self.args.record.duration;
        Watch { interrupt, duration, show: &mut || {}, stop: &|| workers.stop() }.run(|| {
            executor.run(port, |_| {
                let producer = producers.lock().unwrap_or_else(PoisonError::into_inner).pop();
                let mut producer = producer.expect("there are no more workers than sockets");
                move |batch: &mut Batch<F>, _: &mut _| {
                    self.store(batch, &mut producer);
                    stop_at_limit();
                    Ok(())
                }
            })
        })
    }

    /// Copies all of `batch` into the backlog, or drops all of it if there is no room.
    fn store<F: Framing>(&self, batch: &Batch<F>, producer: &mut Producer<Arrival>) {
        let (time, snaplen) = (now(), self.args.record.snaplen as usize);
        let lengths = || batch.packets().map(|pieces| pieces.map(<[u8]>::len).sum::<usize>());
        if producer.has_room(batch.len(), lengths().map(|len| len.min(snaplen)).sum()) {
            let packets = batch.packets().zip(lengths());
            for (pieces, len) in packets.take(self.taken.add(batch.len())) {
                producer.push(Arrival { time, len: len as u32, direction: None }, pieces, snaplen);
            }
        } else if self.taken.remaining() > 0 {
            self.overflow.fetch_add(batch.len() as u64, Ordering::Relaxed);
        }
    }
}
