//! A series of numbered files, in place of one.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::args::RecordArgs;

/// The most that either format adds to a packet, and then the statistics that end a file.
const OVERHEAD: u64 = 48 + 80;

pub struct Rotation {
    /// What comes before the number in a file's path, such as `dir/trace-`.
    prefix: OsString,
    /// What comes after the number, such as `.pcapng`.
    suffix: OsString,
    size: Option<u64>,
    time: Option<Duration>,
    max_files: u64,
    /// The numbers of this run's files.
    numbers: Range<u64>,
    /// When the newest got its first packet.
    began: Option<Instant>,
}

impl Rotation {
    /// The numbers go on from those of an earlier run, so that no file is overwritten.
    pub fn new(path: &Path, args: &RecordArgs) -> io::Result<Self> {
        let mut prefix = path.with_extension("").into_os_string();
        prefix.push("-");
        let mut suffix = OsString::new();
        if let Some(extension) = path.extension() {
            suffix.push(".");
            suffix.push(extension);
        }
        let name_prefix = Path::new(&prefix).file_name().unwrap_or_default().as_bytes();
        let number_in = |name: OsString| {
            let digits =
                name.as_bytes().strip_prefix(name_prefix)?.strip_suffix(suffix.as_bytes())?;
            str::from_utf8(digits).ok()?.parse::<u32>().ok()
        };
        let mut highest = 0;
        for entry in fs::read_dir(Path::new(&prefix).with_file_name("."))?.flatten() {
            if let Some(number) = number_in(entry.file_name()) {
                highest = highest.max(number);
            }
        }
        let first = u64::from(highest) + 1;
        Ok(Self {
            prefix,
            suffix,
            size: args.rotate_size,
            time: args.rotate_time,
            max_files: args.max_files.unwrap_or(u64::MAX),
            numbers: first..first,
            began: None,
        })
    }

    /// Whether a packet of `len` bytes belongs in a new file, when the newest has `file_len`. The first
    /// packet of a file never does.
    pub fn is_due(&mut self, file_len: u64, len: usize, taken: Instant) -> bool {
        let Some(began) = self.began else {
            self.began = Some(taken);
            return false;
        };
        let is_full = self.size.is_some_and(|size| file_len + len as u64 + OVERHEAD > size);
        let is_old = self.time.is_some_and(|time| taken - began >= time);
        let is_due = is_full || is_old;
        if is_due {
            self.began = Some(taken);
        }
        is_due
    }

    /// Has `create` make the next file, and deletes the oldest if there would be too many.
    pub fn advance<T>(&mut self, create: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
        // Deleting first makes room on a full disk. But a lone file stays until the next one exists.
        self.keep_newest((self.max_files - 1).max(1))?;
        let created = create(self.path(self.numbers.end))?;
        self.numbers.end += 1;
        self.keep_newest(self.max_files)?;
        Ok(created)
    }

    fn keep_newest(&mut self, count: u64) -> io::Result<()> {
        while self.numbers.end - self.numbers.start > count {
            match fs::remove_file(self.path(self.numbers.start)) {
                // It may have been moved away once it was complete.
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => self.numbers.start += 1,
            }
        }
        Ok(())
    }

    fn path(&self, number: u64) -> PathBuf {
        let mut path = self.prefix.clone();
        path.push(format!("{number:06}"));
        path.push(&self.suffix);
        path.into()
    }
}
