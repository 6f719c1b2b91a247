//! The thread that reads the files, as often as asked, and passes on what can be sent.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use xskit::testing::capture::{CaptureReader, FileKind};

use super::frame::{Framer, SizeLimits};
use super::schedule::Stamp;
use crate::support::backlog::BacklogProducer;
use crate::support::error::{Error, Result};

/// Further packets that cannot be sent are only counted.
const MAX_COMPLAINTS: u64 = 10;

/// What the sender needs to know about a packet.
#[derive(Debug)]
pub struct PacketInfo {
    pub stamp: Stamp,
    /// Bytes of the files read so far, in all loops.
    pub position: u64,
}

/// The files on the command line.
pub struct InputFiles {
    files: Vec<InputFile>,
    /// 0 is for ever.
    loops: u64,
    position: Position,
    framer: Framer,
}

impl InputFiles {
    /// Checks the header of each file.
    pub fn open(paths: &[PathBuf], loops: u64, framer: Framer) -> Result<Self> {
        let position = Position::default();
        let mut files = Vec::new();
        for path in paths {
            let name = name_of(path);
            let file = InputFile::open(path, &position).map_err(|error| in_file(&name, error))?;
            if file.size().is_none() && loops != 1 {
                return Err(in_file(
                    &name,
                    "--loop cannot read a pipe twice; save it to a file first",
                ));
            }
            files.push(file);
        }
        position.store(0, Ordering::Relaxed);
        Ok(Self { files, loops, position, framer })
    }

    /// The last [`PacketInfo::position`], if that is known.
    pub fn total(&self) -> Option<u64> {
        let mut size = 0;
        for file in &self.files {
            size += file.size()?;
        }
        match size.checked_mul(self.loops)? {
            0 => None,
            total => Some(total),
        }
    }

    /// Runs until the end, or until the sender has gone. `skipped` counts in the first loop alone.
    pub fn feed(
        mut self,
        limits: &SizeLimits,
        mut backlog: BacklogProducer<PacketInfo>,
        skipped: &AtomicU64,
        complain: impl Fn(String),
    ) -> Result<()> {
        for round in 1.. {
            let mut has_any = false;
            for file in &mut self.files {
                let name = name_of(&file.path);
                let mut reader =
                    file.read(&self.position).map_err(|error| in_file(&name, error))?;
                let mut starts_file = true;
                while let Some(packet) =
                    reader.next_packet().map_err(|error| in_file(&name, error))?
                {
                    let frame = match self.framer.frame(&packet, limits) {
                        Ok(Some(frame)) => frame,
                        Ok(None) => continue,
                        Err(_) if round > 1 => continue,
                        Err(objection) => {
                            let earlier = skipped.fetch_add(1, Ordering::Relaxed);
                            if earlier < MAX_COMPLAINTS {
                                let number = packet.number;
                                complain(format!("{name}: skipping packet {number}: {objection}"));
                            }
                            continue;
                        }
                    };
                    if !backlog.wait_for_room(frame.len()) {
                        return Ok(());
                    }
                    let stamp = Stamp { time: packet.time, starts_file };
                    let position = self.position.load(Ordering::Relaxed);
                    backlog.push(PacketInfo { stamp, position }, [frame], usize::MAX);
                    has_any = true;
                    starts_file = false;
                }
            }
            if !has_any || round == self.loops {
                break;
            }
        }
        Ok(())
    }
}

fn in_file(name: &str, error: impl Into<Error>) -> Error {
    format!("{name}: {}", error.into()).into()
}

/// Counts the bytes read from the files, before they are decompressed.
type Position = Arc<AtomicU64>;

struct CountingReader {
    file: BufReader<File>,
    position: Position,
}

impl Read for CountingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        // Only this thread writes the count, so it needs no atomic add for each small read.
        let before = self.position.load(Ordering::Relaxed);
        self.position.store(before + count as u64, Ordering::Relaxed);
        Ok(count)
    }
}

/// One of the files on the command line.
struct InputFile {
    path: PathBuf,
    contents: FeedContents,
}

enum FeedContents {
    /// It is opened again for each pass, since there may be thousands. `start` is where the capture
    /// begins, which on standard input need not be 0.
    Regular { start: u64, size: u64 },
    /// It stays open, and can be read only once.
    Pipe(Option<CaptureReader>),
}

fn name_of(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

impl InputFile {
    /// Checks the file's header.
    fn open(path: &Path, position: &Position) -> Result<Self> {
        let mut file = open(path)?;
        if file.is_terminal() {
            return Err("it is a terminal; pipe a capture in, or name a file".into());
        }
        let metadata = file.metadata()?;
        let contents = if metadata.is_file() {
            let start = file.stream_position()?;
            check_link_type(&reader(file, FileKind::Regular, position)?)?;
            FeedContents::Regular { start, size: metadata.len().saturating_sub(start) }
        } else {
            let reader = reader(file, FileKind::Pipe, position)?;
            check_link_type(&reader)?;
            FeedContents::Pipe(Some(reader))
        };
        Ok(Self { path: path.to_owned(), contents })
    }

    /// `None` for a pipe, which can be read only once.
    fn size(&self) -> Option<u64> {
        match self.contents {
            FeedContents::Regular { size, .. } => Some(size),
            FeedContents::Pipe(_) => None,
        }
    }

    /// Starts at the first packet.
    fn read(&mut self, position: &Position) -> Result<CaptureReader> {
        match &mut self.contents {
            FeedContents::Pipe(reader) => Ok(reader.take().expect("--loop is refused for a pipe")),
            FeedContents::Regular { start, .. } => {
                let mut file = open(&self.path)?;
                file.seek(SeekFrom::Start(*start))?;
                reader(file, FileKind::Regular, position)
            }
        }
    }
}

fn open(path: &Path) -> Result<File> {
    let file = if path == Path::new("-") {
        io::stdin().as_fd().try_clone_to_owned().map(File::from)
    } else {
        File::open(path)
    };
    Ok(file.map_err(|error| format!("{error}; check the path"))?)
}

fn reader(file: File, kind: FileKind, position: &Position) -> Result<CaptureReader> {
    let file = BufReader::with_capacity(64 << 10, file);
    Ok(CaptureReader::new(CountingReader { file, position: Arc::clone(position) }, kind)?)
}

/// A pcap file has one link type for all its packets, so an unusable one is refused at once.
fn check_link_type(reader: &CaptureReader) -> Result<()> {
    reader.check_link_type().map_err(|reason| format!("packet 1 and all others: {reason}"))?;
    Ok(())
}
