//! Sharing an interface among processes that each have queues of their own.
//!
//! The attached program only looks the packet's queue up in a table of programs. Each process holds the link,
//! that program and the table, and gives them to the next that asks. It enters its own program for the queues that it
//! has bound. An entry outlasts its process, and then finds no socket and passes everything.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use libbpf_rs::{MapHandle, MapType, libbpf_sys};

use super::attach::{self, OPERATION, Placed};
use super::libbpf::explain;
use super::links::Links;
use crate::channel::{self, Answer, Capability, Fault, Name, Others, Peer, Server};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::filter;
use crate::sys::bpf::{self, XdpOptions};
use crate::sys::bpf_map::FdMap;
use crate::want::Want;

pub(super) const NAME: &std::ffi::CStr = c"xskit_queues";
const MOST_CLIENTS: usize = 16;

#[derive(Debug)]
pub(super) struct QueueTable {
    shared: Arc<Shared>,
    _server: Server,
}

#[derive(Debug)]
struct Shared {
    link: Arc<OwnedFd>,
    /// The program for the link.
    root: OwnedFd,
    programs: FdMap,
}

fn topic(device: &Device) -> String {
    format!("queues/{}", device.index())
}

impl QueueTable {
    pub(super) fn is_on(device: &Device) -> bool {
        Name::all(&topic(device)).is_ok_and(|names| !names.is_empty())
    }

    /// The table that `device` has, or else a new one.
    pub(super) fn open(
        device: &Device,
        native: Want,
        options: XdpOptions,
        inherited: &Links,
    ) -> Result<(Self, Placed)> {
        let join = || -> Result<_> {
            let shared = Shared::ask(device)?;
            shared.map(|it| Ok((it, attach::in_present_mode(device, native)?))).transpose()
        };
        let (shared, placed) = match join()? {
            Some(joined) => joined,
            None => match Shared::create(device, native, options, inherited) {
                // Another process may have been quicker.
                Err(error) if error.kind() == ErrorKind::Busy => join()?.ok_or(error)?,
                created => created?,
            },
        };
        let shared = Arc::new(shared);
        let offered = Arc::clone(&shared);
        let serve = move |peer: &Peer| {
            let _ = peer.send_descriptors(&[
                offered.link.as_fd(),
                offered.root.as_fd(),
                offered.programs.fd().as_fd(),
            ]);
        };
        let server = Server::start(&topic(device), MOST_CLIENTS, Capability::NetAdmin, serve);
        Ok((
            Self { shared, _server: server.map_err(|error| Error::io(OPERATION, &error))? },
            placed,
        ))
    }

    pub(super) fn enter(&self, queues: &[u32], program: BorrowedFd<'_>) -> nix::Result<()> {
        let Shared { link, root, programs } = &*self.shared;
        queues.iter().try_for_each(|&queue| programs.update(queue, program))?;
        // After a take-over, or a failed one, the link can have another. If not, the driver sees nothing.
        bpf::update_link(link.as_fd(), root.as_fd(), None)
    }

    pub(super) fn link(&self) -> &Arc<OwnedFd> {
        &self.shared.link
    }
}

impl Shared {
    fn ask(device: &Device) -> Result<Option<Self>> {
        let hear = |peer: Peer, deadline| {
            let descriptors = peer.expect_descriptors(3, deadline)?;
            let [link, root, programs] = descriptors.try_into().map_err(|_| Fault::Garbled)?;
            let link = Links::received(vec![link]).and_then(|links| links.on(device).cloned());
            let programs = FdMap::new(programs, MapType::ProgArray).ok().flatten();
            link.zip(programs)
                .map(|(link, programs)| Self { link, root, programs })
                .ok_or(Fault::Garbled)
        };
        if Device::query(device.name())?.program_id().is_none() {
            return Ok(None);
        }
        // Whoever can send the link of the device decides about its packets already.
        let refusal = match channel::ask(&topic(device), Others::Any, hear)
            .map_err(|error| Error::io(OPERATION, &error))?
        {
            Answer::Given(shared) => return Ok(Some(shared)),
            Answer::Refused(fault, process) => fault.explain(OPERATION, process),
            Answer::Nobody => return Ok(None),
        };
        let reason = format!("it is shared by queue, and {}", refusal.reason());
        Err(Error::new(ErrorKind::Busy, OPERATION, reason, refusal.remedy()))
    }

    fn create(
        device: &Device,
        native: Want,
        options: XdpOptions,
        inherited: &Links,
    ) -> Result<(Self, Placed)> {
        let create_map = || {
            let plain = libbpf_sys::bpf_map_create_opts {
                sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
                ..Default::default()
            };
            let (kind, queues) = (MapType::ProgArray, device.rx_queues().max(device.max_queues()));
            let map = MapHandle::create(kind, Some("programs"), 4, 4, queues, &plain)?;
            FdMap::new(map.as_fd().try_clone_to_owned()?, kind)?.ok_or_else(super::libbpf::missing)
        };
        let programs = create_map().map_err(|error| explain(OPERATION, &error))?;
        let failed = |errno| Error::os(OPERATION, errno);
        let code = filter::by_queue(programs.fd().as_raw_fd());
        let root = bpf::load_xdp(NAME, &code, options).map_err(failed)?;
        if let Some(link) = inherited.on(device) {
            let placed = attach::in_present_mode(device, native)?;
            return Ok((Self { link: Arc::clone(link), root, programs }, placed));
        }
        let link = |flags| bpf::link_xdp(root.as_fd(), device.index(), flags);
        let (link, placed) = attach::in_best_mode(device, native, link)?;
        Ok((Self { link: Arc::new(link), root, programs }, placed))
    }
}
