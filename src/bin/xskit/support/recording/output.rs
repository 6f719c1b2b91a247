//! The thread that writes, so that a slow disk or reader never holds up a socket.

use std::io::{self, ErrorKind, IsTerminal};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use signal_hook::consts::SIGXFSZ;

use super::args::RecordArgs;
use super::arrival::Arrival;
use super::encode::{Encoder, Summary};
use super::sink::Sink;
use crate::support::backlog::{Consumer, PAUSE};
use crate::support::detached::Detached;
use crate::support::error::Result;
use crate::support::interrupt::Interrupt;
use crate::support::report::note;
use crate::support::retry::retry;

/// For each source of packets.
pub const BACKLOG_BYTES: usize = 16 << 20;
/// How long a pipe or a terminal may take over what is left after Ctrl-C.
const GRACE: Duration = Duration::from_secs(2);

/// An output that is open, and still untouched.
pub struct Target {
    sink: Sink,
    name: String,
}

pub struct Output {
    name: String,
    /// The thread waits for this once the backlogs have ended.
    summary: Arc<OnceLock<Summary>>,
    thread: Detached<io::Result<()>>,
    written: Arc<AtomicU64>,
    /// The output is a regular file, which is always worth waiting for.
    is_regular: bool,
}

pub struct Finished {
    name: String,
    /// The packets that are whole in the output.
    pub written: u64,
    /// `None` means that the user would not wait for a slow reader.
    outcome: Option<io::Result<()>>,
}

impl Target {
    /// `None` if the user gives up first: a named pipe blocks until it has a reader.
    pub fn open(args: &RecordArgs, interrupt: &Interrupt) -> Result<Option<Self>> {
        let path = args.write.clone().filter(|path| path != Path::new("-"));
        if args.write.is_some() && path.is_none() && io::stdout().is_terminal() {
            return Err("`-w -` would write pcapng to a terminal; pipe it, or leave out -w".into());
        }
        let name =
            path.as_ref().map_or("standard output".into(), |path| path.display().to_string());
        let opening = Detached::spawn(move || Sink::open(path.as_deref()))?;
        let Some(sink) = opening.wait(|| interrupt.is_set())? else { return Ok(None) };
        Ok(Some(Self { sink: sink.map_err(|error| cannot_write(&name, &error))?, name }))
    }

    /// `stop` is called when writing has ended, as after a failure.
    pub fn start(
        self,
        backlogs: Vec<Consumer<Arrival>>,
        (interface, args): (&str, &RecordArgs),
        stop: impl Fn() + Send + 'static,
    ) -> Result<Output> {
        // Passing `ulimit -f` would kill the process in mid-packet. With a handler, the write fails.
        signal_hook::flag::register(SIGXFSZ, Arc::new(AtomicBool::new(false)))?;
        let (Self { mut sink, name }, summary) = (self, Arc::new(OnceLock::new()));
        let (format, interface, snaplen) = (args.format(), interface.to_owned(), args.snaplen);
        let (for_thread, is_regular, written) =
            (Arc::clone(&summary), sink.is_regular(), Arc::clone(sink.written()));
        let thread = Detached::spawn(move || {
            let mut encoder = Encoder::new(format, &interface, snaplen)
                .and_then(|mut encoder| encoder.drain(|head| sink.begin(head)).map(|()| encoder))
                .inspect_err(|_| stop())?;
            let copied = copy(backlogs, &mut encoder, &mut sink);
            stop();
            let ended = end(*for_thread.wait(), &mut encoder, &mut sink);
            copied.and(ended).and(sink.sync())
        })?;
        Ok(Output { name, summary, thread, written, is_regular })
    }
}

impl Output {
    /// Writes the rest.
    pub fn finish(self, summary: Summary, interrupt: &Interrupt) -> Result<Finished> {
        self.summary.get_or_init(|| summary);
        let mut interrupted = None;
        let outcome = self.thread.wait(|| {
            !self.is_regular
                && interrupt.is_set()
                && interrupted.get_or_insert_with(Instant::now).elapsed() > GRACE
        })?;
        Ok(Finished { name: self.name, written: self.written.load(Ordering::Relaxed), outcome })
    }
}

impl Finished {
    pub fn into_result(self) -> Result<()> {
        match self.outcome {
            Some(Ok(())) => Ok(()),
            // The reader has had enough, as `head` does.
            Some(Err(error)) if error.kind() == ErrorKind::BrokenPipe => {
                note(format_args!("  stopped because the reader closed the pipe"));
                Err(error.into())
            }
            Some(Err(error)) => Err(cannot_write(&self.name, &error).into()),
            None => Err(format!("the reader of {} is too slow; write to a file", self.name).into()),
        }
    }
}

/// Writes the oldest batch that waits in any backlog, again and again until all have ended.
fn copy(
    mut backlogs: Vec<Consumer<Arrival>>,
    encoder: &mut Encoder,
    sink: &mut Sink,
) -> io::Result<()> {
    loop {
        let waiting = backlogs.iter_mut().filter_map(|each| Some((each.peek()?.time, each)));
        if let Some((time, backlog)) = waiting.min_by_key(|&(time, _)| time) {
            while backlog.peek().is_some_and(|next| next.time == time)
                && let Some((arrival, bytes)) = backlog.pop()
            {
                encoder.packet(arrival, bytes)?;
                encoder.drain(|record| sink.packet(record))?;
            }
            continue;
        }
        sink.flush()?;
        let any_waiting = || backlogs.iter().find(|backlog| !backlog.is_empty());
        if retry(PAUSE, any_waiting, || backlogs.iter().all(Consumer::has_ended)).is_none() {
            return Ok(());
        }
    }
}

/// Writes the statistics. On a full disk it removes the last packets to make room, because a file
/// without its drop count would look complete.
fn end(summary: Summary, encoder: &mut Encoder, sink: &mut Sink) -> io::Result<()> {
    let mut outcome = Ok(());
    loop {
        encoder.statistics(summary, sink.written().load(Ordering::Relaxed))?;
        let attempt = encoder.drain(|record| sink.write_whole(record));
        let is_last = attempt.is_ok() || !sink.remove_last_packet()?;
        outcome = outcome.and(attempt);
        if is_last {
            return outcome;
        }
    }
}

fn cannot_write(target: &str, error: &io::Error) -> String {
    let remedy = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            "make room, or keep less with --snaplen or --filter"
        }
        _ => "give -w a file that can be written",
    };
    format!("cannot write to {target}: {error}; {remedy}")
}
