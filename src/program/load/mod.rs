//! Loading the bundled program into the kernel.
//!
//! Start with [`load`], which loads the *general* program of `bpf/` and with it the maps. That program
//! serves any filter. `entry` later loads a faster one that is compiled for the filter, and switches
//! between the two. `hints` checks that the kernel and the driver can deliver hints, and `libbpf` has
//! what every use of that library shares. [`load_program`] serves the UDP sockets' program too.

mod entry;
pub(super) mod hints;
pub(super) mod libbpf;

use std::os::fd::{AsFd, AsRawFd};

use libbpf_rs::libbpf_sys::BPF_FUNC_xdp_load_bytes;
use libbpf_rs::{MapHandle, Object, ObjectBuilder, ProgramAttachType, ProgramType};

pub(super) use self::entry::{EntryProgram, ProgramForm};
use self::hints::WantedHints;
use self::libbpf::{
    Aligned, check_capabilities, explain, find_program, refuses_helper, share_maps,
};
use super::attach::dispatcher::{self, Dispatcher};
use super::attach::{AttachMethod, chain};
use super::maps::LoadedFilter;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::filter::HintSources;
use crate::sys::bpf::{self, XdpOptions};
use crate::sys::bpf_object;

pub(super) const OPERATION: &str = "load the XDP program";
pub(super) const MAX_SOCKETS_PER_QUEUE: u32 = 256;

static PLAIN_OBJECT: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/xskit.bpf.o")));

static HINTS_OBJECT: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/hints.bpf.o")));

/// For kernels before 5.18. `bpf/no_formulas.bpf.c` says why it has to be an object of its own.
static NO_FORMULAS_OBJECT: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/no_formulas.bpf.o")));

/// What is fixed when the bundled program is loaded.
#[derive(Clone, Copy, Debug)]
pub(super) struct LoadSettings {
    pub(super) multi_buffer: bool,
    pub(super) sockets_per_queue: u32,
    pub(super) hints: WantedHints,
    pub(super) attach_method: AttachMethod,
}

impl Default for LoadSettings {
    fn default() -> Self {
        Self {
            multi_buffer: false,
            sockets_per_queue: 1,
            hints: WantedHints::default(),
            attach_method: AttachMethod::Link,
        }
    }
}

impl LoadSettings {
    /// Whether the program must be bound to its device, and attached in native mode.
    pub(super) fn needs_driver(&self) -> bool {
        self.hints.needs_driver()
    }

    /// The object file with the general program for these settings, and the program's name in it.
    fn general_program(&self, supports_formulas: bool) -> (&'static [u8], String) {
        let (object, name) = if self.attach_method == AttachMethod::Chain {
            (PLAIN_OBJECT, chain::PROGRAM_NAME.to_owned())
        } else if self.hints.is_empty() {
            (PLAIN_OBJECT, "xskit".to_owned())
        } else {
            (HINTS_OBJECT, self.hints.program_name())
        };
        // Drivers have given hints only since 6.3, so the object for old kernels never asks them.
        if supports_formulas || self.needs_driver() {
            (&object.0, name)
        } else {
            (&NO_FORMULAS_OBJECT.0, name)
        }
    }
}

/// Loads the general program. It is not attached, and has no filter until one is set.
///
/// `hint_sources` go with the hints in `settings`. With no `device`, the program has one queue.
pub(super) fn load(
    settings: &LoadSettings,
    hint_sources: HintSources,
    device: Option<&Device>,
) -> Result<LoadedFilter> {
    prepare()?;
    if settings.attach_method == AttachMethod::Chain && !settings.hints.is_empty() {
        let remedy = "do without them, or without the chain";
        return Err(unsupported_in_chain("a program there can write no hints", remedy));
    }
    let supports_formulas = kernel_supports_formulas();
    let (object, name) = settings.general_program(supports_formulas);
    let (object, entry) = load_program(&ProgramInObject {
        object,
        name: &name,
        options: XdpOptions {
            multi_buffer: settings.multi_buffer,
            bound_to: if settings.needs_driver() { device.map(Device::index) } else { None },
        },
        attach_method: settings.attach_method,
        socket_keys: device.map_or(1, most_queues) * settings.sockets_per_queue,
        shared_maps: &[],
    })?;
    LoadedFilter::new(&object, entry, settings.sockets_per_queue, hint_sources, supports_formulas)
        .map_err(|error| explain(OPERATION, &error))
}

/// Formulas call this helper and `bpf_xdp_get_buff_len`, which came together in Linux 5.18.
fn kernel_supports_formulas() -> bool {
    !refuses_helper(BPF_FUNC_xdp_load_bytes)
}

/// Call this before libbpf loads or probes anything.
pub(super) fn prepare() -> Result<()> {
    check_capabilities()?;
    bpf::keep_memlock_limit();
    Ok(())
}

/// How many receive queues `device` can come to have. Attaching a program may add some.
pub(super) fn most_queues(device: &Device) -> u32 {
    device.rx_queues().max(device.max_queues())
}

/// A program in one of the objects of `bpf/`, and how to load it.
pub(super) struct ProgramInObject<'a> {
    pub(super) object: &'static [u8],
    pub(super) name: &'a str,
    pub(super) options: XdpOptions,
    pub(super) attach_method: AttachMethod,
    /// The size of its map `sockets`.
    pub(super) socket_keys: u32,
    /// Maps that it uses in the place of its own of the same names.
    pub(super) shared_maps: &'a [&'a MapHandle],
}

/// Loads the program and the maps of its object. It is not attached.
pub(super) fn load_program(wanted: &ProgramInObject<'_>) -> Result<(Object, EntryProgram)> {
    if wanted.attach_method != AttachMethod::Chain {
        return load_object(wanted, None).map_err(|error| explain(OPERATION, &error));
    }
    let placeholder = chain::placeholder_dispatcher()?;
    match load_object(wanted, Some(&placeholder)).map_err(|error| explain(OPERATION, &error)) {
        // The capabilities were checked, so it is the kind of program that was refused.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let reason = "this kernel refuses extension programs";
            Err(unsupported_in_chain(reason, "do without the chain"))
        }
        result => result,
    }
}

fn unsupported_in_chain(reason: &str, remedy: &str) -> Error {
    Error::new(ErrorKind::Unsupported, dispatcher::OPERATION, reason, remedy)
}

/// With a `dispatcher`, the program is loaded as an extension that can take a place in one.
fn load_object(
    wanted: &ProgramInObject<'_>,
    dispatcher: Option<&Dispatcher>,
) -> libbpf_rs::Result<(Object, EntryProgram)> {
    let ProgramInObject { name, options, .. } = *wanted;
    let mut object = ObjectBuilder::default().open_memory(wanted.object)?;
    for mut program in object.progs_mut() {
        program.set_autoload(program.name() == name);
        if let Some(dispatcher) = dispatcher {
            program.set_prog_type(ProgramType::Ext);
            // An extension has no attach type, and this type's number is 0.
            program.set_attach_type(ProgramAttachType::CgroupInetIngress);
            program.set_attach_target(dispatcher.as_fd().as_raw_fd(), Some("prog0".to_owned()))?;
        } else {
            program.set_flags(options.flags());
        }
    }
    for mut map in object.maps_mut() {
        if map.name() == "sockets" {
            map.set_max_entries(wanted.socket_keys)?;
        }
        // A trie takes memory only for what is in it, and each live set has a limit of its own.
        if map.name() == "sets" {
            map.set_max_entries(u32::MAX)?;
        }
    }
    share_maps(&mut object, wanted.shared_maps.iter().copied())?;
    if let Some(index) = options.bound_to {
        bpf_object::prepare(&mut object)?;
        bpf_object::bind_to_device(&mut object, index)?;
    }
    let object = object.load()?;
    let program = find_program(&object, name)?;
    Ok((object, EntryProgram::new(program, options)))
}

#[cfg(test)]
mod tests {
    use libbpf_rs::libbpf_sys::{BPF_CALL, BPF_FUNC_xdp_get_buff_len, BPF_JMP};

    use super::*;
    use crate::umem::Hint;

    /// Whether any instruction in `object` calls `helper`.
    fn calls(object: &[u8], helper: u32) -> bool {
        let mut call = [(BPF_JMP | BPF_CALL) as u8, 0, 0, 0, 0, 0, 0, 0];
        call[4..].copy_from_slice(&helper.to_ne_bytes());
        object.as_chunks().0.contains(&call)
    }

    #[test]
    fn an_old_kernel_gets_programs_without_the_helpers_that_it_lacks() {
        let plain = LoadSettings::default();
        let chained = LoadSettings { attach_method: AttachMethod::Chain, ..plain };
        let hints = WantedHints::new([Hint::Headers, Hint::Arrival]);
        for settings in [plain, chained, LoadSettings { hints, ..plain }] {
            for supports_formulas in [false, true] {
                let (bytes, name) = settings.general_program(supports_formulas);
                let object = ObjectBuilder::default().open_memory(bytes).unwrap();
                assert!(object.progs().any(|program| program.name() == name.as_str()), "{name}");
                for helper in [BPF_FUNC_xdp_load_bytes, BPF_FUNC_xdp_get_buff_len] {
                    assert_eq!(calls(bytes, helper), supports_formulas, "{name}");
                }
            }
        }
    }
}
