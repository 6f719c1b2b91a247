//! The thread that writes, so that a slow disk or reader never holds up a socket.

use std::io::{self, ErrorKind, IsTerminal};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::args::RecordArgs;
use super::encode::{Encoder, FileStatistics};
use super::merge::Merge;
use super::now;
use super::rotation::Rotation;
use super::sink::Sink;
use crate::support::backlog::PAUSE;
use crate::support::error::{Result, usage};
use crate::support::interrupt::{Detached, Interrupt};
use crate::support::port::ethernet_device;
use crate::support::report::note;

/// For each source of packets.
pub const BACKLOG_BYTES: usize = 16 << 20;
/// How long a pipe or a terminal may take over what is left after Ctrl-C.
const GRACE: Duration = Duration::from_secs(2);

/// An output that is open, and still untouched.
pub struct UnstartedOutput {
    sink: Sink,
    rotation: Option<Rotation>,
    name: String,
}

/// An output whose thread is writing.
pub struct RunningOutput {
    name: String,
    /// The thread waits for this once the backlogs have ended.
    summary: Arc<OnceLock<FileStatistics>>,
    /// It gives its result, and [`Merge::moved`].
    thread: Detached<(io::Result<()>, u64)>,
    written: Arc<AtomicU64>,
    /// The output is a regular file, which is always worth waiting for.
    is_regular: bool,
}

pub struct FinishedOutput {
    name: String,
    /// The packets that are whole in the output.
    pub written: u64,
    /// As [`Merge::moved`].
    pub moved: u64,
    /// `None` means that the user would not wait for a slow reader.
    outcome: Option<io::Result<()>>,
}

impl UnstartedOutput {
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
        interface: &str,
        args: &RecordArgs,
        stop: impl Fn() + Send + 'static,
    ) -> Result<RunningOutput> {
        // Each format says that its packets are Ethernet frames.
        ethernet_device(interface)?;
        let Self { sink, rotation, name } = self;
        let is_regular = sink.is_regular();
        let written = Arc::clone(sink.written());
        let summary = Arc::new(OnceLock::new());

        let format = args.format();
        let snaplen = args.snaplen;
        let interface = interface.to_owned();
        let awaited_summary = Arc::clone(&summary);
        let thread = Detached::spawn(move || {
            let encoder = Encoder::new(format, &interface, snaplen);
            let mut writer =
                match encoder.and_then(|encoder| FileWriter::begin(encoder, sink, rotation)) {
                    Ok(writer) => writer,
                    Err(error) => {
                        stop();
                        return (Err(error), 0);
                    }
                };
            let copied = writer.copy(&mut packets);
            stop();
            // Also after an error, so that the file says how many packets it lacks.
            let ended = writer.end(*awaited_summary.wait());
            (copied.and(ended), packets.moved)
        })?;
        Ok(RunningOutput { name, summary, thread, written, is_regular })
    }
}

impl RunningOutput {
    /// Writes the rest.
    pub fn finish(self, summary: FileStatistics, interrupt: &Interrupt) -> Result<FinishedOutput> {
        self.summary.get_or_init(|| summary);
        let mut interrupted_at = None;
        let give_up = || {
            if self.is_regular || !interrupt.is_set() {
                return false;
            }
            interrupted_at.get_or_insert_with(Instant::now).elapsed() > GRACE
        };
        let (outcome, moved) = match self.thread.wait(give_up)? {
            Some((outcome, moved)) => (Some(outcome), moved),
            None => (None, 0),
        };
        let written = self.written.load(Ordering::Relaxed);
        Ok(FinishedOutput { name: self.name, written, moved, outcome })
    }
}

impl FinishedOutput {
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

/// Writes packets, file after file.
struct FileWriter {
    encoder: Encoder,
    sink: Sink,
    rotation: Option<Rotation>,
    header: Vec<u8>,
    /// When this file was begun.
    start: Duration,
}

impl FileWriter {
    /// `encoder` holds a file's header.
    fn begin(mut encoder: Encoder, mut sink: Sink, rotation: Option<Rotation>) -> io::Result<Self> {
        let header = encoder.drain(<[u8]>::to_vec);
        let start = now();
        sink.begin(&header)?;
        Ok(Self { encoder, sink, rotation, header, start })
    }

    /// Runs until `packets` have ended.
    fn copy(&mut self, packets: &mut Merge) -> io::Result<()> {
        loop {
            while let Some((reception, bytes)) = packets.pop() {
                if let Some(rotation) = &mut self.rotation
                    && rotation.is_due(self.sink.file_len(), bytes.len(), reception.taken)
                {
                    self.rotate()?;
                }
                self.encoder.packet(reception, bytes)?;
                self.encoder.drain(|record| self.sink.packet(record))?;
            }
            self.sink.flush()?;
            if packets.has_ended() {
                return Ok(());
            }
            thread::sleep(PAUSE);
        }
    }

    fn rotate(&mut self) -> io::Result<()> {
        let end = now();
        self.sink.flush()?;
        self.write_statistics(FileStatistics { start: self.start, end, dropped: None })?;
        self.start = end;
        let rotation = self.rotation.as_mut().expect("it has said that a new file is due");
        rotation.advance(|path| self.sink.move_to(path, &self.header))
    }

    /// The last file has the summary of the whole run.
    fn end(mut self, summary: FileStatistics) -> io::Result<()> {
        let written = self.write_statistics(summary);
        let synced = self.sink.sync();
        written.and(synced)
    }

    /// On a full disk it removes the last packets to make room, because a file without its drop count would
    /// look complete.
    fn write_statistics(&mut self, summary: FileStatistics) -> io::Result<()> {
        let mut outcome = Ok(());
        loop {
            self.encoder.statistics(summary, self.sink.packets_in_file())?;
            let attempt = self.encoder.drain(|record| self.sink.write_whole(record));
            let is_last = attempt.is_ok() || !self.sink.remove_last_packet()?;
            // The first failure stands even if a later attempt fits, since packets were removed.
            outcome = outcome.and(attempt);
            if is_last {
                return outcome;
            }
        }
    }
}
