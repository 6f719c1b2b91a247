//! Finding the directory of a cgroup.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

#[derive(Debug)]
pub(super) struct Cgroup {
    pub(super) id: u64,
    pub(super) path: PathBuf,
    pub(super) directory: File,
}

impl Cgroup {
    /// The cgroup that `/proc` lists as `membership`.
    pub(super) fn find(membership: &str) -> io::Result<Self> {
        let Some((_, path)) = locate(Path::new(membership)) else {
            return Err(io::Error::other("cgroup2 is not mounted"));
        };
        Self::open(path)
    }

    /// The cgroup with this id, in the mount that has `membership`. `None` if it is gone or hidden.
    pub(super) fn find_by_id(membership: &str, id: u64) -> io::Result<Option<Self>> {
        let Some((mount, _)) = locate(Path::new(membership)) else { return Ok(None) };
        search(&mount, id).map(Self::open).transpose()
    }

    fn open(path: PathBuf) -> io::Result<Self> {
        let directory = File::open(&path)?;
        let id = directory.metadata()?.ino();
        Ok(Self { id, path, directory })
    }
}

/// Where cgroup2 is mounted, and the directory of `cgroup` there.
fn locate(cgroup: &Path) -> Option<(PathBuf, PathBuf)> {
    if let Some(found) = locate_in("thread-self", "", cgroup) {
        return Some(found);
    }
    // `ip netns exec` hides the mount, which the process that ran it still has.
    let mut ancestor = parent_of("self")?;
    loop {
        if let Some(found) = locate_in(&ancestor, &format!("/proc/{ancestor}/root"), cgroup) {
            return Some(found);
        }
        ancestor = parent_of(&ancestor)?;
    }
}

/// Searches the mounts of `process`, whose root directory this process sees at `process_root`.
fn locate_in(process: &str, process_root: &str, cgroup: &Path) -> Option<(PathBuf, PathBuf)> {
    let mounts = fs::read(format!("/proc/{process}/mountinfo")).ok()?;
    for line in String::from_utf8_lossy(&mounts).lines() {
        let fields: Vec<_> = line.split(' ').collect();
        let [_, _, _, root, mount_point, ..] = fields[..] else { continue };
        // The kernel escapes backslashes here, and systemd's names have them.
        let root = root.replace(r"\134", r"\");
        let Ok(below_root) = cgroup.strip_prefix(root) else { continue };
        let mount = PathBuf::from(format!("{process_root}{mount_point}"));
        let path = mount.join(below_root);
        if line.contains(" - cgroup2 ") && path.join("cgroup.controllers").exists() {
            return Some((mount, path));
        }
    }
    None
}

fn parent_of(process: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim();
    if parent == "0" { None } else { Some(parent.to_owned()) }
}

/// The directory of the cgroup with this id. A cgroup's id is the inode number of its directory.
fn search(mount: &Path, id: u64) -> Option<PathBuf> {
    if fs::metadata(mount).ok()?.ino() == id {
        return Some(mount.to_owned());
    }
    let mut directories = vec![mount.to_owned()];
    while let Some(directory) = directories.pop() {
        let Ok(entries) = fs::read_dir(directory) else { continue };
        for entry in entries.flatten() {
            if entry.ino() == id {
                return Some(entry.path());
            }
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                directories.push(entry.path());
            }
        }
    }
    None
}
