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
    /// What comes before and after the number.
    name: (OsString, OsString),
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
        let (mut before, mut after) = (path.with_extension("").into_os_string(), OsString::new());
        before.push("-");
        after.extend(path.extension().iter().flat_map(|&it| [".".as_ref(), it]));
        let start = Path::new(&before).file_name().unwrap_or_default().as_bytes();
        let number = |entry: io::Result<fs::DirEntry>| {
            let name = entry.ok()?.file_name();
            let digits = name.as_bytes().strip_prefix(start)?.strip_suffix(after.as_bytes())?;
            str::from_utf8(digits).ok()?.parse::<u32>().ok()
        };
        let highest =
            fs::read_dir(Path::new(&before).with_file_name("."))?.filter_map(number).max();
        let first = u64::from(highest.unwrap_or(0)) + 1;
        Ok(Self {
            name: (before, after),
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
        let is_due = self.began.is_some_and(|began| {
            self.size.is_some_and(|size| file_len + len as u64 + OVERHEAD > size)
                || self.time.is_some_and(|time| taken - began >= time)
        });
        self.began = self.began.filter(|_| !is_due).or(Some(taken));
        is_due
    }

    /// Has `create` make the next file, and then deletes the oldest if there are too many.
    pub fn advance<T>(&mut self, create: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
        let created = create(self.path(self.numbers.end))?;
        self.numbers.end += 1;
        if self.numbers.end - self.numbers.start > self.max_files {
            match fs::remove_file(self.path(self.numbers.start)) {
                // It may have been moved away once it was complete.
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => self.numbers.start += 1,
            }
        }
        Ok(created)
    }

    fn path(&self, number: u64) -> PathBuf {
        let number = OsString::from(format!("{number:06}"));
        [&self.name.0, &number, &self.name.1].into_iter().cloned().collect::<OsString>().into()
    }
}
