//! Finding the cgroup whose BPF programs see a socket's packets.

use std::fs::{self, File};
use std::io;
use std::net::UdpSocket;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use nix::sys::stat::fstat;

use crate::host::fields::u32_at;
use crate::host::ip_version::IpVersion;
use crate::sys::netlink::{Dump, attribute_u64};

#[derive(Debug)]
pub(super) struct Cgroup {
    pub(super) path: PathBuf,
    pub(super) directory: File,
}

impl Cgroup {
    /// The cgroup of this thread, and so of the sockets that it makes. A socket that another process made
    /// stays in that process's cgroup, which counts if it can still be found.
    ///
    /// `None` if the second version of cgroups was never mounted, so that none can have a program.
    pub(super) fn find(made_elsewhere: Option<&UdpSocket>) -> io::Result<Option<Self>> {
        let memberships = fs::read("/proc/thread-self/cgroup")?;
        let memberships = String::from_utf8_lossy(&memberships);
        let Some(own) = memberships.lines().find_map(|line| line.strip_prefix("0::")) else {
            return Ok(None);
        };
        let (mount, mut path) =
            locate(Path::new(own)).ok_or_else(|| io::Error::other("cgroup2 is not mounted"))?;
        if let Some(id) = made_elsewhere.and_then(id_of)
            && id != fs::metadata(&path)?.ino()
        {
            path = search(&mount, id).unwrap_or(path);
        }
        Ok(Some(Self { directory: File::open(&path)?, path }))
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

/// The id of a socket's cgroup, as `ss --cgroup` finds it.
fn id_of(socket: &UdpSocket) -> Option<u64> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const INET_DIAG_CGROUP_ID: u16 = 21;
    /// The length of `struct inet_diag_msg`, which ends with the inode number.
    const HEADER: usize = 72;
    let address = socket.local_addr().ok()?;
    let inode = fstat(socket).ok()?.st_ino as u32;
    // `struct inet_diag_req_v2`: the family, the protocol, any state, and the socket's port.
    let mut request = [0; 56];
    request[0] = IpVersion::of(address.ip()).family();
    request[1] = libc::IPPROTO_UDP as u8;
    request[4..8].fill(u8::MAX);
    request[8..10].copy_from_slice(&address.port().to_be_bytes());

    let mut id = None;
    let dump = Dump::start_on(NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, &request).ok()?;
    dump.read_all(|message| {
        if u32_at(message.body, HEADER - 4) == Some(inode) {
            id = attribute_u64(&message.body[HEADER..], INET_DIAG_CGROUP_ID);
        }
    })
    .ok()?;
    id
}
