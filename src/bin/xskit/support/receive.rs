//! What rxdrop and l2fwd share: opening ports, keeping to the limits, and the summary.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use xskit::executor::Handle;
use xskit::socket::Direction;
use xskit::testing::Generator;
use xskit::umem::Framing;
use xskit::{Batch, Counters, Device, Filter, Mode, Port, PortBuilder, Program};

use super::args::ReceiveArgs;
use super::error::Result;
use super::framing::Framed;
use super::intake::Intake;
use super::interrupt::{Interrupt, ProgressWatch};
use super::limit::PacketCounter;
use super::report::{self, RunSummary, rate_lines};

/// Starts the traffic of `xskit demo`. It is called once the sockets are ready, and its generator
/// runs as long as they do.
pub type StartLoad<'a> = &'a (dyn Fn() -> xskit::Result<Generator> + Sync);

/// One run of a command that receives.
pub struct ReceiveRun<'a> {
    workload: &'static str,
    args: &'a ReceiveArgs,
    workers: Handle,
    counter: PacketCounter,
    span: Span,
    /// The worst mode of any port.
    mode: Mode,
    programs: Vec<Arc<Program>>,
    /// One for each socket. The halves of a split socket share theirs.
    counters: Vec<Counters>,
    /// After `programs`, so that the interfaces get their settings back once those are detached.
    intakes: Vec<Intake>,
    /// Read at the stop, because the program also counts every packet that comes after the sockets
    /// have closed. `None` inside if it could not be read.
    unclaimed: OnceLock<Option<u64>>,
}

impl<'a> ReceiveRun<'a> {
    pub fn new(workload: &'static str, args: &'a ReceiveArgs, workers: Handle) -> Self {
        Self {
            workload,
            args,
            workers,
            counter: PacketCounter::new(args.run.count),
            span: Span::default(),
            mode: Mode::ZeroCopy,
            programs: Vec::new(),
            counters: Vec::new(),
            intakes: Vec::new(),
            unclaimed: OnceLock::new(),
        }
    }

    /// Opens `device` with one of the builder's `open` calls, and [adds](Self::add) it.
    pub fn open<D: Direction, F: Framed>(
        &mut self,
        device: &Device,
        harm_without_tags: Option<&'static str>,
        open: impl FnOnce(PortBuilder<F>) -> xskit::Result<Port<D, F>>,
    ) -> Result<Port<D, F>> {
        let mut intake = Intake::prepare(&self.args.intake, device, harm_without_tags)?;
        let port = open(F::port(self.args.run.builder(device.name(), intake.filter())))?;
        intake.opened(&port)?;
        self.add(intake, &port);
        Ok(port)
    }

    /// Announces `port`, and includes it in the summary.
    pub fn add<D: Direction, F: Framing>(&mut self, intake: Intake, port: &Port<D, F>) {
        intake.announce(self.workload, port);
        self.mode = self.mode.min(port.mode());
        self.programs.extend(port.program().cloned());
        for socket in port.sockets() {
            self.counters.push(socket.info().counters());
        }
        self.intakes.push(intake);
    }

    /// Each worker or task needs its own, for [`admit`](Self::admit).
    pub fn span(&self) -> WorkerSpan<'_> {
        self.span.for_worker()
    }

    /// Cuts `batch` down to what `--count` still allows, and notes the time. Without that flag, workers
    /// share no counter.
    pub fn admit<F: Framing>(&self, batch: &mut Batch<F>, span: &mut WorkerSpan<'_>) {
        if self.args.run.count.is_some() {
            batch.truncate(self.counter.add(batch.len()));
            self.stop_at_limit();
        }
        if !batch.is_empty() {
            span.note_packets();
        }
    }

    fn stop_at_limit(&self) {
        if self.counter.remaining() == 0 {
            self.stop();
        }
    }

    fn stop(&self) {
        self.unclaimed.get_or_init(|| self.read_unclaimed());
        self.workers.stop();
    }

    fn read_unclaimed(&self) -> Option<u64> {
        let mut unclaimed = 0;
        for program in &self.programs {
            unclaimed += program.statistics().ok()?.unclaimed;
        }
        Some(unclaimed)
    }

    /// Gives further packets to the kernel first, so that none is left unread in a socket.
    fn wind_down(&self) {
        if !self.workers.is_stopping() {
            for program in &self.programs {
                // If this fails, the program lets go when the sockets close.
                let _ = program.set_filter(&Filter::none());
            }
        }
        self.stop();
    }

    /// Calls `serve`, which runs the executor, until a limit is reached or the user interrupts.
    pub fn watch(
        &self,
        interrupt: &Interrupt,
        start_load: Option<StartLoad<'_>>,
        serve: impl FnOnce() -> xskit::Result<()>,
    ) -> Result<RunSummary> {
        let args = &self.args.run;
        let counters: Counters = self.counters.iter().cloned().collect();
        // The sockets also count the packets that `admit` cuts off.
        let limit = args.count.unwrap_or(u64::MAX);
        // With `--count 0` no packet need come to end the run.
        self.stop_at_limit();
        let load = match start_load {
            Some(start) => Some(start()?),
            None => None,
        };
        let show = &mut rate_lines(self.workload, || counters.read().rx_packets.min(limit));
        let watch =
            ProgressWatch { interrupt, duration: args.duration, show, stop: &|| self.wind_down() };
        let (served, _) = watch.run(serve);
        if let Some(load) = load {
            load.stop()?;
        }
        served?;
        report::explain(&self.workers.fallbacks());
        let Some(&Some(unclaimed)) = self.unclaimed.get() else {
            return Err("cannot read the program's counter".into());
        };
        let counts = counters.read();
        Ok(RunSummary {
            workload: self.workload,
            interface: args.port.interface.clone(),
            mode: self.mode,
            packets: counts.rx_packets.min(limit),
            time: self.span.duration(),
            queues: self.counters.len(),
            counts,
            unclaimed,
        })
    }
}

#[derive(Clone, Copy)]
struct PacketTimes {
    first: Instant,
    last: Instant,
}

/// The time from the first packet to the last, over all workers.
#[derive(Default)]
struct Span(Mutex<Option<PacketTimes>>);

/// One worker's part of a [`Span`]. It is added when this is dropped, so that workers share nothing
/// while they run.
pub struct WorkerSpan<'a> {
    whole: &'a Span,
    times: Option<PacketTimes>,
}

impl Span {
    fn for_worker(&self) -> WorkerSpan<'_> {
        WorkerSpan { whole: self, times: None }
    }

    /// Zero unless packets came at two different times.
    fn duration(&self) -> Duration {
        let times = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        times.map_or(Duration::ZERO, |times| times.last - times.first)
    }
}

impl WorkerSpan<'_> {
    fn note_packets(&mut self) {
        let now = Instant::now();
        let times = self.times.get_or_insert(PacketTimes { first: now, last: now });
        times.last = now;
    }
}

impl Drop for WorkerSpan<'_> {
    fn drop(&mut self) {
        let Some(own) = self.times else { return };
        let mut whole = self.whole.0.lock().unwrap_or_else(PoisonError::into_inner);
        let whole = whole.get_or_insert(own);
        whole.first = whole.first.min(own.first);
        whole.last = whole.last.max(own.last);
    }
}
