//! The thread that writes, so that a slow disk or reader never holds up a socket.

use std::io::{self, ErrorKind, IsTerminal};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::args::RecordArgs;
use super::encode::{Encoder, Summary};
use super::merge::Merge;
use super::rotation::Rotation;
use super::sink::Sink;
use super::writer::Writer;
use crate::support::detached::Detached;
use crate::support::error::{Result, usage};
use crate::support::interrupt::Interrupt;
use crate::support::port::ethernet_device;
use crate::support::report::note;

/// For each source of packets.
pub const BACKLOG_BYTES: usize = 16 << 20;
/// How long a pipe or a terminal may take over what is left after Ctrl-C.
const GRACE: Duration = Duration::from_secs(2);

/// An output that is open, and still untouched.
pub struct Target {
    sink: Sink,
    rotation: Option<Rotation>,
    name: String,
}

pub struct Output {
    name: String,
    /// The thread waits for this once the backlogs have ended.
    summary: Arc<OnceLock<Summary>>,
    thread: Detached<(io::Result<()>, u64)>,
    written: Arc<AtomicU64>,
    /// The output is a regular file, which is always worth waiting for.
    is_regular: bool,
}

pub struct Finished {
    name: String,
    /// The packets that are whole in the output.
    pub written: u64,
    /// As [`Merge::moved`].
    pub moved: u64,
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
        let failed = |error| cannot_write(&name, &error);
        if args.rotate_size.is_some() || args.rotate_time.is_some() {
            let path =
                path.ok_or_else(|| usage("standard output cannot be rotated; give -w a file"))?;
            let mut rotation = Rotation::new(&path, args).map_err(failed)?;
            let sink = rotation.advance(Sink::create).map_err(failed)?;
            return Ok(Some(Self { sink, rotation: Some(rotation), name }));
        }
        let opening = Detached::spawn(move || Sink::open(path.as_deref()))?;
        let Some(sink) = opening.wait(|| interrupt.is_set())? else { return Ok(None) };
        Ok(Some(Self { sink: sink.map_err(failed)?, rotation: None, name }))
    }

    /// `stop` is called when writing has ended, as after a failure.
    pub fn start(
        self,
        mut packets: Merge,
        (interface, args): (&str, &RecordArgs),
        stop: impl Fn() + Send + 'static,
    ) -> Result<Output> {
        // Each format says that its packets are Ethernet frames.
        ethernet_device(interface)?;
        let (Self { sink, rotation, name }, summary) = (self, Arc::new(OnceLock::new()));
        let (format, interface, snaplen) = (args.format(), interface.to_owned(), args.snaplen);
        let (for_thread, is_regular, written) =
            (Arc::clone(&summary), sink.is_regular(), Arc::clone(sink.written()));
        let thread = Detached::spawn(move || {
            let write = || {
                let mut writer = Encoder::new(format, &interface, snaplen)
                    .and_then(|encoder| Writer::begin(encoder, sink, rotation))
                    .inspect_err(|_| stop())?;
                let copied = writer.copy(&mut packets);
                stop();
                copied.and(writer.end(*for_thread.wait()))
            };
            (write(), packets.moved)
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
        let (written, (outcome, moved)) = (self.written.load(Ordering::Relaxed), outcome.unzip());
        Ok(Finished { name: self.name, written, moved: moved.unwrap_or(0), outcome })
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

fn cannot_write(target: &str, error: &io::Error) -> String {
    let remedy = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            "make room, or keep less with --snaplen or --filter"
        }
        _ => "give -w a file that can be written",
    };
    format!("cannot write to {target}: {error}; {remedy}")
}
