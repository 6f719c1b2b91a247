//! What rxdrop and l2fwd share: opening ports, keeping to the limits, and the summary.

use std::sync::{Arc, OnceLock};

use xskit::executor::{self, Handle};
use xskit::testing::Generator;
use xskit::{Batch, Device, Direction, Filter, Framing, Mode, Port, PortBuilder, Program};

use super::args::ReceiveArgs;
use super::counter::Counter;
use super::error::Result;
use super::framing::Framed;
use super::intake::Intake;
use super::interrupt::Interrupt;
use super::report::{self, Report};
use super::span::{Span, WorkerSpan};
use super::watch::{Watch, rate_lines};

/// Starts the traffic of `xskit demo`. It is called once the sockets are ready, and its generator
/// runs as long as they do.
pub type StartLoad<'a> = &'a (dyn Fn() -> xskit::Result<Generator> + Sync);

/// One run of a command that receives.
pub struct Run<'a> {
    workload: &'static str,
    args: &'a ReceiveArgs,
    workers: Handle,
    counter: Counter,
    span: Span,
    /// The worst mode of any port.
    mode: Mode,
    programs: Vec<Arc<Program>>,
    /// After `programs`, so that the interfaces get their settings back once those are detached.
    intakes: Vec<Intake>,
    /// Read at the stop, because the program also counts every packet that comes after the sockets
    /// have closed. `None` inside if it could not be read.
    unclaimed: OnceLock<Option<u64>>,
}

impl<'a> Run<'a> {
    pub fn new(workload: &'static str, args: &'a ReceiveArgs, workers: Handle) -> Self {
        Self {
            workload,
            args,
            workers,
            counter: Counter::new(args.run.count),
            span: Span::default(),
            mode: Mode::ZeroCopy,
            programs: Vec::new(),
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
        let port = open(F::port(self.args.run.port.builder(device.name(), intake.filter())))?;
        intake.opened(&port)?;
        self.add(intake, &port);
        Ok(port)
    }

    /// Announces `port`, and includes it in the summary.
    pub fn add<D: Direction, F: Framing>(&mut self, intake: Intake, port: &Port<D, F>) {
        intake.announce(self.workload, port);
        self.mode = self.mode.min(port.mode());
        self.programs.extend(port.program().cloned());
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
        self.unclaimed.get_or_init(|| {
            self.programs.iter().map(|program| Some(program.statistics().ok()?.unclaimed)).sum()
        });
        self.workers.stop();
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
        serve: impl FnOnce() -> xskit::Result<executor::Report>,
    ) -> Result<Report> {
        let Self { workload, mode, args: ReceiveArgs { run, .. }, .. } = *self;
        let packets = || {
            let received: u64 = self.workers.statistics().iter().map(|worker| worker.packets).sum();
            received.min(run.count.unwrap_or(u64::MAX))
        };
        // With `--count 0` no packet need come to end the run.
        self.stop_at_limit();
        let load = start_load.map(|start| start()).transpose()?;
        let show = &mut rate_lines(workload, packets);
        let watch = Watch { interrupt, duration: run.duration, show, stop: &|| self.wind_down() };
        let (served, _) = watch.run(serve);
        load.map(Generator::stop).transpose()?;
        let served = served?;
        report::explain(&served.fallbacks);
        let unclaimed = self.unclaimed.get().copied().flatten();
        Ok(Report {
            workload,
            interface: run.port.interface.clone(),
            mode,
            packets: packets(),
            time: self.span.duration(),
            statistics: served.sockets,
            unclaimed: unclaimed.ok_or("cannot read the program's counter")?,
        })
    }
}
