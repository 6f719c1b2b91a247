//! One of the files on the command line, which may be read many times.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::file::Reader;
use super::link::Link;
use crate::support::error::Result;

/// Counts the bytes read from the files, before they are decompressed.
pub type Position = Arc<AtomicU64>;

struct Counted(BufReader<File>, Position);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        // Only this thread writes the count, so it needs no atomic add for each small read.
        self.1.store(self.1.load(Ordering::Relaxed) + count as u64, Ordering::Relaxed);
        Ok(count)
    }
}

pub struct Origin {
    path: PathBuf,
    /// Where the capture starts in a regular file, and its size.
    extent: Option<(u64, u64)>,
    /// A pipe stays open. A regular file is opened again, since there may be thousands.
    pipe: Option<Reader>,
}

pub fn name_of(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

impl Origin {
    /// Checks the file's header.
    pub fn open(path: &Path, position: &Position) -> Result<Self> {
        let mut file = open(path)?;
        if file.is_terminal() {
            return Err("it is a terminal; pipe a capture in, or name a file".into());
        }
        let metadata = file.metadata()?;
        let start = metadata.is_file().then(|| file.stream_position()).transpose()?;
        let extent = start.map(|start| (start, metadata.len().saturating_sub(start)));
        let reader = reader(file, position)?;
        let link = reader.link_type().map(Link::of).transpose();
        link.map_err(|reason| format!("packet 1 and all others: {reason}"))?;
        Ok(Self { path: path.to_owned(), extent, pipe: extent.is_none().then_some(reader) })
    }

    pub fn name(&self) -> String {
        name_of(&self.path)
    }

    /// `None` for a pipe, which can be read only once.
    pub fn size(&self) -> Option<u64> {
        self.extent.map(|(_, size)| size)
    }

    /// Starts at the first packet.
    pub fn read(&mut self, position: &Position) -> Result<Reader> {
        if let Some(reader) = self.pipe.take() {
            return Ok(reader);
        }
        let mut file = open(&self.path)?;
        file.seek(SeekFrom::Start(self.extent.unwrap_or_default().0))?;
        reader(file, position)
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

fn reader(file: File, position: &Position) -> Result<Reader> {
    Ok(Reader::new(Counted(BufReader::with_capacity(64 << 10, file), Arc::clone(position)))?)
}
