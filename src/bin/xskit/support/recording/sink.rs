//! Writing records so that the output ends between two of them, whatever goes wrong.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// How much to gather for one write to a regular file.
const FILE_WRITE: usize = 256 << 10;
/// How many packets can be removed again, to make room for the statistics block. Two of the
/// smallest are enough, and the third is to spare.
const REMOVABLE: usize = 3;

#[derive(Debug)]
pub struct Sink {
    file: File,
    is_regular: bool,
    /// The file was opened by name, and still has its old contents.
    is_stale: bool,
    /// The file was made here, and is removed again unless it gets its header.
    remove_on_drop: Option<PathBuf>,
    /// Whole packets that are not yet written.
    pending: Vec<u8>,
    /// The length of each pending packet.
    lengths: Vec<usize>,
    /// The lengths of the last packets written, the newest first.
    recent: VecDeque<usize>,
    written: Arc<AtomicU64>,
    /// How many of those are in earlier files.
    earlier: u64,
    /// The bytes that this file has been given.
    file_len: u64,
}

impl Sink {
    /// Opens `path` or standard output. An existing file keeps its contents until [`begin`](Self::begin).
    pub fn open(path: Option<&Path>) -> io::Result<Self> {
        let file = match path {
            Some(path) => OpenOptions::new().write(true).create(true).truncate(false).open(path)?,
            None => io::stdout().as_fd().try_clone_to_owned()?.into(),
        };
        let is_regular = file.metadata()?.is_file();
        let mut sink = Self::of(file, is_regular);
        sink.is_stale = is_regular && path.is_some();
        Ok(sink)
    }

    /// Makes a file that is not there yet.
    pub fn create(path: PathBuf) -> io::Result<Self> {
        let mut sink = Self::of(File::create_new(&path)?, true);
        sink.remove_on_drop = Some(path);
        Ok(sink)
    }

    fn of(file: File, is_regular: bool) -> Self {
        Self {
            file,
            is_regular,
            is_stale: false,
            remove_on_drop: None,
            pending: Vec::new(),
            lengths: Vec::new(),
            recent: VecDeque::new(),
            written: Arc::default(),
            earlier: 0,
            file_len: 0,
        }
    }

    /// Goes on in a new file, or after an error in this one. Nothing may be pending.
    pub fn move_to(&mut self, path: PathBuf, header: &[u8]) -> io::Result<()> {
        let mut next = Self::create(path)?;
        next.begin(header)?;
        next.written = Arc::clone(&self.written);
        next.earlier = self.written.load(Ordering::Relaxed);
        *self = next;
        Ok(())
    }

    pub fn file_len(&self) -> u64 {
        self.file_len
    }

    pub fn packets_in_file(&self) -> u64 {
        self.written.load(Ordering::Relaxed) - self.earlier
    }

    pub fn is_regular(&self) -> bool {
        self.is_regular
    }

    /// Counts the packets that are whole in the output.
    pub fn written(&self) -> &Arc<AtomicU64> {
        &self.written
    }

    pub fn begin(&mut self, header: &[u8]) -> io::Result<()> {
        if self.is_stale {
            self.file.set_len(0)?;
        }
        self.write_whole(header)?;
        self.file_len = header.len() as u64;
        self.remove_on_drop = None;
        Ok(())
    }

    /// Writes a record that is not a packet, whole or not at all. Nothing may be pending.
    pub fn write_whole(&mut self, record: &[u8]) -> io::Result<()> {
        let (done, result) = write_counting(&self.file, record);
        if result.is_err() {
            self.cut(done)?;
        } else {
            // No packet is at the end any more.
            self.recent.clear();
        }
        result
    }

    pub fn packet(&mut self, record: &[u8]) -> io::Result<()> {
        // A pipe takes up to PIPE_BUF bytes all or nothing, so a reader that stalls gets no part.
        let limit = if self.is_regular { FILE_WRITE } else { libc::PIPE_BUF };
        if self.pending.len() + record.len() > limit {
            self.flush()?;
        }
        self.pending.extend_from_slice(record);
        self.lengths.push(record.len());
        self.file_len += record.len() as u64;
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let (mut done, result) = write_counting(&self.file, &self.pending);
        let mut whole = 0;
        for len in self.lengths.drain(..) {
            if done < len {
                break;
            }
            done -= len;
            whole += 1;
            self.recent.truncate(REMOVABLE - 1);
            self.recent.push_front(len);
        }
        self.pending.clear();
        self.written.fetch_add(whole, Ordering::Relaxed);
        // What is left of `done` is part of a packet.
        self.cut(done)?;
        result
    }

    /// Takes the last packet out of a file to make room, and says whether it could.
    pub fn remove_last_packet(&mut self) -> io::Result<bool> {
        if !self.is_regular {
            return Ok(false);
        }
        let Some(len) = self.recent.pop_front() else { return Ok(false) };
        self.cut(len)?;
        self.written.fetch_sub(1, Ordering::Relaxed);
        Ok(true)
    }

    /// Some file systems report a lack of space only now.
    pub fn sync(&self) -> io::Result<()> {
        if self.is_regular { self.file.sync_data() } else { Ok(()) }
    }

    /// Removes the last `bytes` of a regular file.
    fn cut(&mut self, bytes: usize) -> io::Result<()> {
        if bytes == 0 || !self.is_regular {
            return Ok(());
        }
        let explain =
            |error| io::Error::other(format!("part of a record is left at its end: {error}"));
        let end = self.file.seek(SeekFrom::Current(-(bytes as i64))).map_err(explain)?;
        self.file.set_len(end).map_err(explain)
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        if let Some(path) = &self.remove_on_drop {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// Like `write_all`, and says how far it got.
fn write_counting(mut file: &File, bytes: &[u8]) -> (usize, io::Result<()>) {
    let mut done = 0;
    while done < bytes.len() {
        match file.write(&bytes[done..]) {
            Ok(0) => return (done, Err(io::ErrorKind::WriteZero.into())),
            Ok(count) => done += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return (done, Err(error)),
        }
    }
    (done, Ok(()))
}
