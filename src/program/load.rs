//! Loading the general program and its maps into the kernel.

use std::os::fd::{AsFd, AsRawFd};

use libbpf_rs::{ObjectBuilder, ProgramAttachType, ProgramType};

use super::chain;
use super::dispatcher::{self, Dispatcher};
use super::entry::Entry;
use super::hints::Wanted;
use super::hook::Way;
use super::libbpf::{Aligned, LOAD, check_capabilities, explain, missing};
use super::reading;
use super::rules::Rules;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::filter::Hints;
use crate::sys::bpf::XdpOptions;

static OBJECT: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/xskit.bpf.o")));

static HINTS_OBJECT: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/hints.bpf.o")));

pub(super) const MAX_SOCKETS_PER_QUEUE: u32 = 256;

/// What is fixed when the bundled program is loaded.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) multi_buffer: bool,
    pub(super) sockets_per_queue: u32,
    pub(super) hints: Wanted,
    /// Whether the driver may hand it packets in several buffers, though its sockets take none.
    pub(super) sees_fragments: bool,
    /// Whether it leaves a packet to the kernel if the NIC has stripped its tag. It then writes no hints.
    pub(super) untagged_only: bool,
    pub(super) way: Way,
}

impl Settings {
    /// Whether the program must be bound to its device, and attached in native mode.
    pub(super) fn needs_driver(&self) -> bool {
        self.untagged_only || self.hints.needs_driver()
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            multi_buffer: false,
            sockets_per_queue: 1,
            hints: Wanted::default(),
            sees_fragments: false,
            untagged_only: false,
            way: Way::Link,
        }
    }
}

/// The result is not attached, and has no filter until one is set. `functions` are those of the
/// hints in `settings`. With no `device`, it has one queue.
pub(super) fn load(
    settings: &Settings,
    functions: Hints,
    device: Option<&Device>,
) -> Result<Rules> {
    check_capabilities()?;
    crate::sys::bpf::keep_memlock_limit();
    let refusal = |reason: &str, remedy| {
        Error::new(ErrorKind::Unsupported, dispatcher::OPERATION, reason, remedy)
    };
    if settings.way == Way::Chain && !settings.hints.is_empty() {
        return Err(refusal(
            "a program there can write no hints",
            "do without them, or without the chain",
        ));
    }
    let chain = (settings.way == Way::Chain).then(chain::stand_in).transpose()?;
    load_object(settings, functions, device, chain.as_ref()).map_err(|error| {
        match explain(LOAD, &error) {
            error if chain.is_some() && error.kind() == ErrorKind::PermissionDenied => {
                refusal("this kernel refuses extension programs", "do without the chain")
            }
            error => error,
        }
    })
}

fn load_object(
    settings: &Settings,
    functions: Hints,
    device: Option<&Device>,
    chain: Option<&Dispatcher>,
) -> libbpf_rs::Result<Rules> {
    let Settings { sockets_per_queue, hints, .. } = *settings;
    let (bytes, name) = match (settings.untagged_only, hints.is_empty()) {
        _ if chain.is_some() => (OBJECT, chain::ENTRY.to_owned()),
        (true, _) => (HINTS_OBJECT, "xskit_untagged".to_owned()),
        (false, true) => (OBJECT, "xskit".to_owned()),
        (false, false) => (HINTS_OBJECT, hints.entry()),
    };
    let multi_buffer = settings.multi_buffer || settings.sees_fragments;
    let bound_to = device.map(Device::index).filter(|_| settings.needs_driver());
    let (name, options) = (name.as_str(), XdpOptions { multi_buffer, bound_to });
    let reads_bytes = reading::is_possible();
    let bytes = reading::loadable(&bytes.0, reads_bytes);
    let mut object = ObjectBuilder::default().open_memory(&bytes)?;
    for mut program in object.progs_mut() {
        program.set_autoload(program.name() == name);
        program.set_ifindex(bound_to.unwrap_or(0));
        let Some(chain) = chain else {
            program.set_flags(options.flags());
            continue;
        };
        program.set_prog_type(ProgramType::Ext);
        // An extension has none, and this one's number is 0.
        program.set_attach_type(ProgramAttachType::CgroupInetIngress);
        program.set_attach_target(chain.as_fd().as_raw_fd(), Some("prog0".to_owned()))?;
    }
    let queues = device.map_or(1, |device| device.rx_queues().max(device.max_queues()));
    for mut map in object.maps_mut().filter(|map| map.name() == "sockets") {
        map.set_max_entries(queues * sockets_per_queue)?;
    }
    let object = object.load()?;

    let general = object.progs().find(|program| program.name() == name).ok_or_else(missing)?;
    let entry = Entry::new(general.as_fd().try_clone_to_owned()?, options);
    Rules::new(&object, entry, sockets_per_queue, functions, reads_bytes)
}
