//! Sharing an interface among processes that each have queues of their own.
//!
//! The attached program, the *root*, only looks the packet's queue up in a table of programs. Each
//! process holds the link, the root and the table, and sends them to the next process that asks. It
//! inserts its own program for the queues that it has bound. An entry outlasts its process, and then
//! finds no socket and passes everything.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, libbpf_sys};

use super::OPERATION;
use super::links::XdpLinks;
use super::mode::{self, AttachedMode};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::filter;
use crate::ipc::channel::Server;
use crate::ipc::sharing::{self, TableDescriptors};
use crate::program::load::libbpf::{explain, not_found, open_maps};
use crate::sys::bpf::{self, XdpOptions};
use crate::sys::bpf_map::FdMap;
use crate::sys::bpf_program::Loaded;
use crate::want::Want;

const ROOT_NAME: &CStr = c"xskit_queues";

/// This process's share in an interface's table of programs.
#[derive(Debug)]
pub(super) struct QueueTable {
    objects: Arc<TableObjects>,
    /// Sends the objects to other processes.
    _server: Server,
}

/// The kernel's objects, which each of the processes holds.
#[derive(Debug)]
struct TableObjects {
    link: Arc<OwnedFd>,
    root: OwnedFd,
    /// A `PROG_ARRAY`, with a key for each queue.
    programs: FdMap,
}

impl QueueTable {
    /// The table that `device` has, or else a new one.
    pub(super) fn open(
        device: &Device,
        native: Want,
        options: XdpOptions,
        inherited: &XdpLinks,
    ) -> Result<(Self, AttachedMode)> {
        let (objects, attached_mode) =
            TableObjects::join_or_create(device, native, options, inherited)?;
        let objects = Arc::new(objects);
        let server = sharing::offer(device, Arc::clone(&objects), TableObjects::lend)
            .map_err(|error| Error::io(OPERATION, &error))?;
        Ok((Self { objects, _server: server }, attached_mode))
    }

    /// Has the packets of `queues` come to `program`.
    pub(super) fn insert(&self, queues: &[u32], program: BorrowedFd<'_>) -> nix::Result<()> {
        let TableObjects { link, root, programs } = &*self.objects;
        for &queue in queues {
            programs.update(queue, program)?;
        }
        // After a take-over, or a failed one, the link can have another program than the root. If it
        // has the root already, the driver sees no change.
        bpf::update_link(link.as_fd(), root.as_fd(), None)
    }

    pub(super) fn link(&self) -> &Arc<OwnedFd> {
        &self.objects.link
    }
}

impl TableObjects {
    fn join_or_create(
        device: &Device,
        native: Want,
        options: XdpOptions,
        inherited: &XdpLinks,
    ) -> Result<(Self, AttachedMode)> {
        if let Some(joined) = Self::join(device, native)? {
            return Ok(joined);
        }
        match Self::create(device, native, options, inherited) {
            // Another process may have been quicker.
            Err(error) if error.kind() == ErrorKind::Busy => {
                Self::join(device, native)?.ok_or(error)
            }
            created => created,
        }
    }

    /// Asks the processes that share `device` for the objects. `None` if there is no such process.
    fn join(device: &Device, native: Want) -> Result<Option<(Self, AttachedMode)>> {
        if Device::query(device.name())?.program_id().is_none() {
            return Ok(None);
        }
        let accept = |offered| Self::accept(offered, device);
        let Some(objects) = sharing::ask(device, OPERATION, accept)? else { return Ok(None) };
        let attached_mode = mode::keep_present_mode(device, native)?;
        Ok(Some((objects, attached_mode)))
    }

    fn lend(&self) -> TableDescriptors<BorrowedFd<'_>> {
        TableDescriptors {
            link: self.link.as_fd(),
            root: self.root.as_fd(),
            programs: self.programs.fd().as_fd(),
        }
    }

    /// `None` unless the link is that of `device`, and the table is a `PROG_ARRAY`.
    fn accept(offered: TableDescriptors<OwnedFd>, device: &Device) -> Option<Self> {
        let links = XdpLinks::received(vec![offered.link])?;
        let link = Arc::clone(links.on(device)?);
        let Ok(Some(programs)) = FdMap::new(offered.programs, MapType::ProgArray) else {
            return None;
        };
        Some(Self { link, root: offered.root, programs })
    }

    fn create(
        device: &Device,
        native: Want,
        options: XdpOptions,
        inherited: &XdpLinks,
    ) -> Result<(Self, AttachedMode)> {
        let programs = create_table(device).map_err(|error| explain(OPERATION, &error))?;
        let code = filter::by_queue(programs.fd().as_raw_fd());
        let root = bpf::load_xdp(ROOT_NAME, &code, options)
            .map_err(|errno| Error::os(OPERATION, errno))?;
        if let Some(link) = inherited.on(device) {
            let attached_mode = mode::keep_present_mode(device, native)?;
            return Ok((Self { link: Arc::clone(link), root, programs }, attached_mode));
        }
        let create_link = |flags| bpf::link_xdp(root.as_fd(), device.index(), flags);
        let (link, attached_mode) = mode::attach_in_best_mode(device, native, create_link)?;
        Ok((Self { link: Arc::new(link), root, programs }, attached_mode))
    }
}

fn create_table(device: &Device) -> libbpf_rs::Result<FdMap> {
    let options = libbpf_sys::bpf_map_create_opts {
        sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
        ..Default::default()
    };
    let queues = device.rx_queues().max(device.max_queues());
    let map = MapHandle::create(MapType::ProgArray, Some("programs"), 4, 4, queues, &options)?;
    let fd = map.as_fd().try_clone_to_owned()?;
    FdMap::new(fd, MapType::ProgArray)?.ok_or_else(not_found)
}

/// Whether `program` is the root of a table.
pub(super) fn is_root(program: &Loaded) -> bool {
    program.name.as_bytes() == ROOT_NAME.to_bytes()
}

/// Each program in the table of `root`, once.
pub(super) fn programs_under(root: &Loaded) -> Vec<Loaded> {
    let Some(table) = open_maps(root).next() else { return Vec::new() };
    let mut ids = BTreeSet::new();
    for queue in 0..table.max_entries() {
        // A lookup in a `PROG_ARRAY` gives the program's id.
        if let Ok(Some(value)) = table.lookup(&queue.to_ne_bytes(), MapFlags::ANY)
            && let Ok(id) = value.try_into()
        {
            ids.insert(u32::from_ne_bytes(id));
        }
    }
    ids.into_iter().filter_map(|id| Loaded::by_id(id).ok()).collect()
}
