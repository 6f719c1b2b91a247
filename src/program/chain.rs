//! Joining and leaving the chain of libxdp's dispatcher.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;

use nix::sys::statfs::{BPF_FS_MAGIC, fstatfs};
use rustix::thread::CapabilitySet;

use super::attach::{self, Placed};
use super::dispatcher::{self, Dispatcher, Member, OPERATION, PLACES};
use super::libbpf::explain;
use crate::channel::{Announcement, Name, PATIENCE};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::retry;
use crate::sys::bpf_program::Loaded;
use crate::sys::{bpf, process};
use crate::want::Want;

/// The function of `bpf/xskit.bpf.c` that is made for this.
pub(super) const ENTRY: &str = "xskit_chained";

/// A program's place in the chain. It is pinned there, so if it cannot leave, as after SIGKILL or with no
/// capabilities, the next process to change the chain removes it.
#[derive(Debug)]
pub(super) struct Chained {
    device: Device,
    /// Says that it is still in use. `None` only during the drop.
    announcement: Option<Announcement>,
    program_id: u32,
    process: u32,
}

fn topic(program_id: u32) -> String {
    format!("chain/{program_id}")
}

/// Something for a member to be loaded against.
pub(super) fn stand_in() -> Result<Dispatcher> {
    if !process::has(CapabilitySet::SYS_ADMIN) {
        let (reason, remedy) = ("it needs CAP_SYS_ADMIN", "run as root");
        return Err(Error::new(ErrorKind::PermissionDenied, OPERATION, reason, remedy));
    }
    Dispatcher::load(&[]).map_err(|error| explain(OPERATION, &error))
}

impl Chained {
    /// Starts a chain if `device` has no program.
    pub(super) fn join(
        program: BorrowedFd<'_>,
        has_frags: bool,
        device: &Device,
        native: Want,
    ) -> Result<(Self, Placed)> {
        let failed = |error| Error::io(OPERATION, &error);
        let program =
            program.try_clone_to_owned().and_then(|fd| Ok(Loaded::new(fd)?)).map_err(failed)?;
        let (announcement, program_id) =
            (Announcement::new(&topic(program.id)).map_err(failed)?, program.id);
        let placed =
            change(device, native, |members| members.push(Member::new(program, has_frags)))?;
        let (device, process) = (device.clone(), std::process::id());
        Ok((Self { device, announcement: Some(announcement), program_id, process }, placed))
    }
}

impl Drop for Chained {
    fn drop(&mut self) {
        self.announcement = None;
        if self.process == std::process::id() && process::has(CapabilitySet::SYS_ADMIN) {
            let leave =
                |members: &mut Vec<Member>| members.retain(|it| it.program.id != self.program_id);
            let _ = change(&self.device, Want::Preferred, leave);
        }
    }
}

fn lock() -> Result<File> {
    let directory = dispatcher::directory();
    let mount = directory.parent().unwrap_or(&directory);
    let is_bpffs = File::open(mount)
        .is_ok_and(|it| fstatfs(it).is_ok_and(|it| it.filesystem_type() == BPF_FS_MAGIC));
    if !is_bpffs {
        let reason = format!("no BPF file system is mounted at {}", mount.display());
        let remedy = format!("run `mount -t bpf bpf {}`", mount.display());
        return Err(Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy));
    }
    let opened = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
    let file = opened
        .and_then(|()| File::open(&directory))
        .map_err(|error: io::Error| Error::io(OPERATION, &error))?;
    retry::until(PATIENCE, || file.try_lock(), Result::is_ok).map(|()| file).map_err(|_| {
        let reason = format!("another loader keeps {} locked", directory.display());
        Error::new(ErrorKind::Busy, OPERATION, reason, "`lslocks` shows its process")
    })
}

fn is_abandoned(member: &Member) -> bool {
    member.program.name == ENTRY
        && Name::all(&topic(member.program.id)).is_ok_and(|names| names.is_empty())
}

/// Swaps the dispatcher for one whose members `edit` has changed, or for none if none is left.
fn change(known: &Device, native: Want, edit: impl FnOnce(&mut Vec<Member>)) -> Result<Placed> {
    let _lock = lock()?;
    let device = &Device::query(known.name())?;
    if (device.namespace(), device.index()) != (known.namespace(), known.index()) {
        let reason = "the interface of that name is another one now";
        return Err(Error::new(ErrorKind::DeviceGone, OPERATION, reason, "open it again"));
    }
    let old = Dispatcher::on(device);
    let mut members = old.as_ref().map_or(Ok(Vec::new()), |old| old.members(device))?;
    members.retain(|member| !is_abandoned(member));
    edit(&mut members);
    members.sort_by_key(|member| member.priority);
    if members.len() > PLACES {
        let reason = format!("it has {PLACES} programs already");
        return Err(Error::new(
            ErrorKind::Busy,
            OPERATION,
            reason,
            "`xdp-loader status` lists them",
        ));
    }
    let new = (!members.is_empty()).then(|| Dispatcher::load(&members)).transpose();
    let new = new.map_err(|error| explain(OPERATION, &error))?;
    let [old_fd, new_fd] = [&old, &new].map(|it| it.as_ref().map(AsFd::as_fd));
    let swap = |flags| bpf::swap_xdp(device.index(), flags, old_fd, new_fd);
    let pinned = new.iter().try_for_each(|new| new.pin(device, &members));
    let placed = pinned.map_err(|error| explain(OPERATION, &error)).and_then(|()| {
        if old.is_none() {
            return attach::in_best_mode(device, native, swap).map(|((), placed)| placed);
        }
        let placed = attach::in_present_mode(device, native)?;
        swap(attach::flags(placed.native)).map_err(|errno| Error::os(OPERATION, errno))?;
        Ok(placed)
    });
    (if placed.is_ok() { old } else { new }).inspect(|unused| unused.unpin(device));
    placed
}
