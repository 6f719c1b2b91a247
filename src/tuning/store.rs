//! An interface's directory under `/run`: its journal, the lock on that, and a file for each run.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::geteuid;

use super::record::{self, Owner, Record};
use crate::error::{Error, ErrorKind, Result};
use crate::retry;

const ROOT: &str = "/run/xskit";
const OPERATION: &str = "use the journal of the interface's settings";
/// Another process may be changing the channels, which takes some NICs seconds.
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

/// Whether any interface may have a journal.
pub(super) fn is_in_use() -> bool {
    fs::read_dir(ROOT).is_ok_and(|mut entries| entries.next().is_some())
}

/// `identity` is that of the interface.
pub(super) fn exists(identity: u64) -> bool {
    // A caller who may not look is to learn that from opening it.
    directory_of(identity).try_exists().unwrap_or(true)
}

fn directory_of(identity: u64) -> PathBuf {
    Path::new(ROOT).join(format!("interface-{identity}"))
}

/// A file or directory with a lock, which the kernel releases if the process is killed.
#[derive(Debug)]
pub(super) struct Locked(File);

impl Locked {
    /// `None` if someone has the lock.
    fn try_new(file: File) -> io::Result<Option<Self>> {
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Closing alone would leave the lock with any child that is between `fork` and `exec`.
    pub(super) fn unlock(&self) {
        let _ = self.0.unlock();
    }
}

/// The directory, which no other thread or process uses while this lives.
#[derive(Debug)]
pub(super) struct Store {
    directory: PathBuf,
    lock: Locked,
    boot: String,
}

impl Store {
    pub(super) fn lock(identity: u64) -> Result<Self> {
        check_root()?;
        let directory = directory_of(identity);
        let is_final = |tried: &io::Result<_>| !matches!(tried, Ok(None));
        let tried = retry::until(LOCK_PATIENCE, || try_lock_directory(&directory), is_final);
        let Some(lock) = tried.map_err(explain)? else {
            let reason = format!("another process has held it for {LOCK_PATIENCE:?}");
            let remedy = "let that process finish; `lslocks` shows it";
            return Err(Error::new(ErrorKind::Busy, OPERATION, reason, remedy));
        };
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").map_err(explain)?;
        Ok(Self { directory, lock, boot: boot.trim().to_owned() })
    }

    pub(super) fn load(&self) -> Result<Record> {
        let path = self.directory.join("journal");
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Record::new()),
            bytes => bytes.map_err(explain)?,
        };
        record::from_text(&String::from_utf8_lossy(&bytes), &self.boot).map_err(|fault| {
            let reason = format!("{} {fault}", path.display());
            let remedy = "undo with the xskit that wrote it, or delete it to keep today's settings";
            Error::new(ErrorKind::Malformed, OPERATION, reason, remedy)
        })
    }

    /// A process that is killed leaves either the old journal or the new.
    pub(super) fn save(&self, record: &Record) -> Result<()> {
        let draft = self.directory.join("draft");
        fs::write(&draft, record::to_text(record, &self.boot)).map_err(explain)?;
        fs::rename(draft, self.directory.join("journal")).map_err(explain)
    }

    /// Locks the file of a run, unless that run is alive and so has the lock.
    pub(super) fn try_lock_run(&self, run: Owner) -> Result<Option<Locked>> {
        let file = File::create(self.directory.join(run.to_string()));
        file.and_then(Locked::try_new).map_err(explain)
    }

    /// For a journal that has become empty.
    pub(super) fn remove(&self) {
        // What is left would be read as an empty journal.
        let _ = fs::remove_dir_all(&self.directory);
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.lock.unlock();
    }
}

/// Whoever can write there could have this process write other files, and change any setting.
fn check_root() -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(ROOT).map_err(explain)?;
    let root = fs::metadata(ROOT).map_err(explain)?;
    if root.uid() == geteuid().as_raw() && root.mode() & 0o022 == 0 {
        return Ok(());
    }
    let reason = format!("{ROOT} belongs to another user, or others can write to it");
    let remedy = "run as root, and let only root write there";
    Err(Error::new(ErrorKind::PermissionDenied, OPERATION, reason, remedy))
}

fn try_lock_directory(directory: &Path) -> io::Result<Option<Locked>> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let lock_and_check = || {
        let Some(lock) = Locked::try_new(File::open(directory)?)? else { return Ok(None) };
        let is_still_there = lock.0.metadata()?.ino() == fs::metadata(directory)?.ino();
        io::Result::Ok(if is_still_there { Some(lock) } else { None })
    };
    match lock_and_check() {
        // Its last user has just removed it.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        locked => locked,
    }
}

fn explain(error: io::Error) -> Error {
    use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
    if !matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) {
        return Error::io(OPERATION, &error);
    }
    let reason = format!("{ROOT} cannot be written: {error}");
    let remedy = "run as root; under `ProtectSystem=`, add `RuntimeDirectory=xskit` and \
                  `RuntimeDirectoryPreserve=yes`";
    Error::new(ErrorKind::PermissionDenied, OPERATION, reason, remedy)
}
