//! Loading the UDP sockets' program, and attaching it to one interface.

use std::os::fd::AsFd;

use libbpf_rs::MapHandle;

use super::SharedMaps;
use crate::device::{Device, ProgramMode};
use crate::error::{ErrorKind, Result};
use crate::lock::Lock;
use crate::program::attach::{AttachMethod, AttachedMode, Sharing, XdpLinks, chain};
use crate::program::load::libbpf::{Aligned, explain, find_map};
use crate::program::load::{self, EntryProgram, ProgramInObject, hints};
use crate::program::socket_map::SocketMap;
use crate::queue::SocketInfo;
use crate::sys::bpf::XdpOptions;
use crate::want::Want;

static PLAIN_OBJECT: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/udp.bpf.o")));

static UNTAGGED_OBJECT: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/udp_untagged.bpf.o")));

/// What is fixed when the program is attached.
#[derive(Debug)]
pub(crate) struct UdpProgramSettings {
    pub(crate) native: Want,
    pub(crate) sharing: Sharing,
    /// Whether the driver may hand it packets in several buffers, though its sockets take none.
    pub(crate) sees_fragments: bool,
    pub(crate) is_on_bond_members: bool,
}

/// The program on one interface, which may be a member of a bond.
#[derive(Debug)]
pub(super) struct MemberProgram {
    pub(super) entry: Lock<EntryProgram>,
    socket_map: SocketMap,
    pub(super) device: Device,
    pub(super) mode: AttachedMode,
    pub(super) passes_stripped_tags: bool,
}

impl MemberProgram {
    /// The program uses `shared_maps` in the place of its own of the same names.
    pub(super) fn attach(
        interface: &str,
        settings: &UdpProgramSettings,
        shared_maps: &[&MapHandle],
    ) -> Result<(Self, SharedMaps)> {
        let device = Device::query(interface)?;
        let method =
            settings.sharing.attach_method(&device).map_err(|error| error.on(interface))?;
        let attempt = |asks_driver| {
            Self::load_and_attach(&device, settings, shared_maps, method, asks_driver)
                .map_err(|error| error.on(interface))
        };

        // Only a native program that has the interface to itself can ask the driver about tags.
        let may_ask_driver = settings.native != Want::Never && method == AttachMethod::Link;
        if may_ask_driver && hints::tag_function(&device).is_some() {
            match attempt(true) {
                Ok(attached) => return Ok(attached),
                Err(error) if error.kind() == ErrorKind::Busy => return Err(error),
                // A program that does not ask may still be accepted.
                Err(_) => {}
            }
        }
        attempt(false)
    }

    /// If it `asks_driver`, the program passes each packet whose tag the NIC has stripped.
    fn load_and_attach(
        device: &Device,
        settings: &UdpProgramSettings,
        shared_maps: &[&MapHandle],
        attach_method: AttachMethod,
        asks_driver: bool,
    ) -> Result<(Self, SharedMaps)> {
        let is_chained = attach_method == AttachMethod::Chain;
        load::prepare()?;
        let (object, mut entry) = load::load_program(&ProgramInObject {
            object: if asks_driver { &UNTAGGED_OBJECT.0 } else { &PLAIN_OBJECT.0 },
            name: if is_chained { chain::PROGRAM_NAME } else { "xskit_udp" },
            options: XdpOptions {
                multi_buffer: settings.sees_fragments,
                bound_to: if asks_driver { Some(device.index()) } else { None },
            },
            attach_method,
            socket_keys: load::most_queues(device),
            shared_maps,
        })?;
        let failed = |error| explain(load::OPERATION, &error);
        let maps = SharedMaps::of(&object).map_err(failed)?;
        let sockets = find_map(&object, "sockets").map_err(failed)?;
        // Attaching takes descriptors too.
        drop(object);
        let socket_map = SocketMap::duplicate(sockets.as_fd())?;

        let native = if asks_driver { Want::Required } else { settings.native };
        let mode = entry.attach(device, native, attach_method, &settings.sharing)?;
        let member = Self {
            entry: Lock::new(entry),
            socket_map,
            device: device.clone(),
            mode,
            passes_stripped_tags: asks_driver,
        };
        Ok((member, maps))
    }

    pub(super) fn register(&self, socket: &SocketInfo) -> Result<()> {
        let mode = if self.mode.is_native { ProgramMode::Native } else { ProgramMode::Generic };
        self.socket_map.insert_under(socket.queue(), socket, Some((&self.device, mode)))
    }

    pub(super) fn activate(&self) -> Result<()> {
        self.entry.lock().activate().map_err(|error| error.on(self.device.name()))
    }

    pub(super) fn links(&self) -> XdpLinks {
        self.entry.lock().links()
    }
}
