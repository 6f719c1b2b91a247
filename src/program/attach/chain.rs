//! Joining and leaving the chain of libxdp's dispatcher.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::statfs::{BPF_FS_MAGIC, fstatfs};
use rustix::thread::CapabilitySet;

use super::dispatcher::{self, ChainKind, ChainMember, Dispatcher, MAX_MEMBERS, OPERATION};
use super::libxdp::Version;
use super::mode::{self, AttachedMode};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::ipc::channel::{Announcement, Name, PATIENCE};
use crate::program::load::libbpf::explain;
use crate::retry;
use crate::sys::bpf;
use crate::sys::bpf_program::Loaded;
use crate::sys::process::{self, OwningProcess};
use crate::want::Want;

/// The function of `bpf/xskit.bpf.c` and of `bpf/udp.bpf.c` that is made to run in a chain. Other releases
/// know an abandoned program by this name too.
pub(in crate::program) const PROGRAM_NAME: &str = "xskit_chained";

/// A program's place in the chain, which it leaves when this is dropped.
///
/// The program is pinned there. If it cannot leave, as after SIGKILL or with no capabilities, the next
/// process to change the chain removes it.
#[derive(Debug)]
pub(super) struct ChainMembership {
    device: Device,
    /// Tells other processes that the program is still in use. `None` only during the drop.
    announcement: Option<Announcement>,
    program_id: u32,
    /// The process that joined. A forked child must not take the program out.
    process: OwningProcess,
}

fn topic(program_id: u32) -> String {
    format!("chain/{program_id}")
}

/// A member is an extension program, which can only be loaded against some dispatcher. This gives a
/// dispatcher for that purpose alone.
pub(in crate::program) fn placeholder_dispatcher() -> Result<Dispatcher> {
    if !process::has(CapabilitySet::SYS_ADMIN) {
        let reason = "it needs CAP_SYS_ADMIN";
        return Err(Error::new(ErrorKind::PermissionDenied, OPERATION, reason, "run as root"));
    }
    Dispatcher::placeholder().map_err(|error| explain(OPERATION, &error))
}

impl ChainMembership {
    /// Starts a chain if `device` has no program.
    pub(super) fn join(
        program: BorrowedFd<'_>,
        has_frags: bool,
        device: &Device,
        native: Want,
    ) -> Result<(Self, AttachedMode)> {
        let failed = |error: io::Error| Error::io(OPERATION, &error);
        let duplicate = || {
            let fd = program.try_clone_to_owned().map_err(failed)?;
            Loaded::new(fd).map_err(|errno| failed(errno.into()))
        };
        let program_id = duplicate()?.id;
        // Announce first, or another process could take the new member for an abandoned one.
        let announcement = Announcement::new(&topic(program_id)).map_err(failed)?;
        let attached_mode = change_members(device, native, |members| {
            members.push(ChainMember::new(duplicate()?, has_frags));
            Ok(())
        })?;
        let membership = Self {
            device: device.clone(),
            announcement: Some(announcement),
            program_id,
            process: OwningProcess::current(),
        };
        Ok((membership, attached_mode))
    }
}

impl Drop for ChainMembership {
    fn drop(&mut self) {
        self.announcement = None;
        if self.process.is_current() && process::has(CapabilitySet::SYS_ADMIN) {
            let _ = change_members(&self.device, Want::Preferred, |members| {
                members.retain(|member| member.program.id != self.program_id);
                Ok(())
            });
        }
    }
}

fn is_bpffs(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    fstatfs(file).is_ok_and(|status| status.filesystem_type() == BPF_FS_MAGIC)
}

/// Takes the lock that every loader holds while it changes a chain. Closing the file releases it.
fn lock_chains() -> Result<File> {
    let directory = dispatcher::pin_root();
    let mount = directory.parent().unwrap_or(&directory);
    if !is_bpffs(mount) {
        let reason = format!("no BPF file system is mounted at {}", mount.display());
        let remedy = format!("run `mount -t bpf bpf {}`", mount.display());
        return Err(Error::new(ErrorKind::Unsupported, OPERATION, reason, remedy));
    }
    let failed = |error: io::Error| Error::io(OPERATION, &error);
    DirBuilder::new().recursive(true).mode(0o700).create(&directory).map_err(failed)?;
    let file = File::open(&directory).map_err(failed)?;
    if retry::until(PATIENCE, || file.try_lock(), Result::is_ok).is_err() {
        let reason = format!("another loader keeps {} locked", directory.display());
        return Err(Error::new(ErrorKind::Busy, OPERATION, reason, "`lslocks` shows its process"));
    }
    Ok(file)
}

/// Whether it is a program of xskit's that no process announces any more.
fn is_abandoned(member: &ChainMember) -> bool {
    member.program.name == PROGRAM_NAME
        && Name::all(&topic(member.program.id)).is_ok_and(|names| names.is_empty())
}

/// Swaps the dispatcher for one whose members `edit` has changed, or for none if no member is left.
fn change_members(
    known: &Device,
    native: Want,
    edit: impl Fn(&mut Vec<ChainMember>) -> Result<()>,
) -> Result<AttachedMode> {
    // libxdp swaps without the lock, so the dispatcher can change after it has been read here.
    let is_settled = |result: &Result<_>| !result.as_ref().is_err_and(is_lost_swap);
    retry::until(PATIENCE, || try_change_members(known, native, &edit), is_settled)
}

fn lost_swap() -> Error {
    let reason = "other loaders keep changing the chain";
    Error::new(ErrorKind::Busy, OPERATION, reason, "try again").errno(Errno::EAGAIN)
}

fn is_lost_swap(error: &Error) -> bool {
    error.kind() == ErrorKind::Busy && error.raw_os_error() == Some(libc::EAGAIN)
}

fn try_change_members(
    known: &Device,
    native: Want,
    edit: impl Fn(&mut Vec<ChainMember>) -> Result<()>,
) -> Result<AttachedMode> {
    let _lock = lock_chains()?;
    let device = Device::query(known.name())?;
    if device.namespace() != known.namespace() || device.index() != known.index() {
        let reason = "the interface of that name is another one now";
        return Err(Error::new(ErrorKind::DeviceGone, OPERATION, reason, "open it again"));
    }

    let old = Dispatcher::on(&device);
    let (kind, mut members) = match &old {
        Some(old) => old.read(&device)?,
        None => (ChainKind { version: Version::installed(), is_device_bound: false }, Vec::new()),
    };
    members.retain(|member| !is_abandoned(member));
    edit(&mut members)?;
    members.sort_by(|a, b| a.rank().cmp(&b.rank()));
    if members.len() > MAX_MEMBERS {
        let reason = format!("it has {MAX_MEMBERS} programs already");
        let remedy = "`xdp-loader status` lists them";
        return Err(Error::new(ErrorKind::Busy, OPERATION, reason, remedy));
    }

    let new = if members.is_empty() {
        None
    } else {
        Some(
            Dispatcher::load(kind, &device, &members)
                .map_err(|error| explain(OPERATION, &error))?,
        )
    };
    let result = pin_and_swap(&device, native, old.as_ref(), new.as_ref(), &members);
    let unused = if result.is_ok() { old } else { new };
    if let Some(unused) = unused {
        unused.unpin(&device);
    }
    if result.is_err() && Device::query(device.name())?.program_id() != device.program_id() {
        return Err(lost_swap());
    }
    result
}

/// Links `members` to the `new` dispatcher, and attaches it in place of the `old` one.
fn pin_and_swap(
    device: &Device,
    native: Want,
    old: Option<&Dispatcher>,
    new: Option<&Dispatcher>,
    members: &[ChainMember],
) -> Result<AttachedMode> {
    if let Some(new) = new {
        new.pin(device, members).map_err(|error| explain(OPERATION, &error))?;
    }
    let old_fd = old.map(AsFd::as_fd);
    let new_fd = new.map(AsFd::as_fd);
    let swap = |flags| bpf::swap_xdp(device.index(), flags, old_fd, new_fd);
    if old.is_none() {
        let ((), attached_mode) = mode::attach_in_best_mode(device, native, swap)?;
        return Ok(attached_mode);
    }
    let attached_mode = mode::keep_present_mode(device, native)?;
    swap(mode::flags(attached_mode.is_native)).map_err(|errno| Error::os(OPERATION, errno))?;
    Ok(attached_mode)
}

#[cfg(feature = "testing")]
#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use nix::mount::{MsFlags, mount};
    use nix::sched::{CloneFlags, unshare};

    use super::*;
    use crate::testing::on_veth;

    #[test]
    fn a_swap_that_another_loader_wins_is_made_again() {
        on_veth(|veth| {
            const NONE: Option<&str> = None;
            unshare(CloneFlags::CLONE_NEWNS).unwrap();
            mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
            mount(Some("bpf"), "/sys/fs/bpf", Some("bpf"), MsFlags::empty(), NONE).unwrap();

            let device = veth.near().device().unwrap();
            let kind = ChainKind { version: Version::V3, is_device_bound: false };
            let first = Dispatcher::load(kind, &device, &[]).unwrap();
            let second = Dispatcher::load(kind, &device, &[]).unwrap();
            let swap = |old, new| bpf::swap_xdp(device.index(), mode::flags(true), old, Some(new));
            swap(None, first.as_fd()).unwrap();

            let tries = Cell::new(0);
            let lose_once = |_: &mut Vec<ChainMember>| {
                if tries.replace(tries.get() + 1) == 0 {
                    swap(Some(first.as_fd()), second.as_fd()).unwrap();
                }
                Ok(())
            };
            change_members(&device, Want::Preferred, lose_once).unwrap();
            assert_eq!(tries.get(), 2);
            assert_eq!(veth.near().device().unwrap().program_id(), None);
        });
    }
}
