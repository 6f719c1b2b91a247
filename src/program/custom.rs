//! Loading and attaching an XDP program of the user's own.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fmt, fs};

use libbpf_rs::libbpf_sys::BPF_F_XDP_DEV_BOUND_ONLY;
use libbpf_rs::{MapCore, MapType, ObjectBuilder, OpenObject, ProgramType};

use super::attach::{AttachedMode, Attachment, Sharing, XdpLinks};
use super::held_queues::HeldQueues;
use super::load::hints::{self, DriverCalls};
use super::load::libbpf;
use super::socket_map::SocketMap;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{bpf, bpf_object};
use crate::umem::Region;
use crate::want::{Fallback, Want};

const OPERATION: &str = "load your XDP program";

/// An XDP program from your own object file, attached to one interface.
///
/// It is detached when this value is dropped or the process ends. For a loader of your own, or to
/// set globals before loading, use a [`SocketMap`] alone.
///
/// The program may [ask the driver](crate::manual::how_to::own_program#asking-the-driver-for-hints) for a
/// packet's hash, timestamp and VLAN tag. xskit sees such a call, and binds the program to its interface.
///
/// A [`Port`](crate::Port::with_program) attaches one, and registers a socket for every queue:
///
/// ```no_run
/// use xskit::program::CustomProgramBuilder;
/// use xskit::Port;
///
/// let port = Port::with_program("eth0", CustomProgramBuilder::from_file("steer.bpf.o")).open()?;
/// let counters = port.custom_program().and_then(|program| program.map("counters"));
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct CustomProgram {
    attachment: Mutex<Attachment>,
    attached_mode: AttachedMode,
    loaded: LoadedObject,
    pub(super) held_queues: HeldQueues,
}

/// An object's program and maps, with the descriptors that keep them in the kernel.
#[derive(Debug)]
struct LoadedObject {
    program: OwnedFd,
    sockets: SocketMap,
    maps: Vec<(String, OwnedFd)>,
    is_bound_to_device: bool,
    /// The hints that the program asks for and the driver lacks.
    fallbacks: Vec<Fallback>,
}

/// Settings for a [`CustomProgram`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CustomProgramBuilder {
    source: ObjectSource,
    program: Option<String>,
    socket_map: Option<String>,
    pub(crate) native: Want,
}

#[derive(Clone)]
enum ObjectSource {
    File(PathBuf),
    Bytes(Vec<u8>),
}

impl fmt::Debug for ObjectSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.fmt(f),
            Self::Bytes(bytes) => write!(f, "{} bytes", bytes.len()),
        }
    }
}

impl CustomProgram {
    /// The map to register sockets in.
    pub fn socket_map(&self) -> &SocketMap {
        &self.loaded.sockets
    }

    /// The descriptor of any of the object's maps, by its name in the source.
    pub fn map(&self, name: &str) -> Option<BorrowedFd<'_>> {
        let (_, fd) = self.loaded.maps.iter().find(|(map_name, _)| map_name == name)?;
        Some(fd.as_fd())
    }

    /// Whether the program runs in the driver.
    pub fn is_native(&self) -> bool {
        self.attached_mode.is_native
    }

    /// Whether the program asks the driver for hints, and so was loaded for this interface alone.
    pub fn is_bound_to_device(&self) -> bool {
        self.loaded.is_bound_to_device
    }

    /// The preferred features that the program does without, and the hints that it asks for in vain.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        [&self.attached_mode.fallbacks[..], &self.loaded.fallbacks].concat()
    }

    fn attachment(&self) -> MutexGuard<'_, Attachment> {
        self.attachment.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn activate(&self) -> Result<()> {
        self.attachment().activate(self.loaded.program.as_fd())
    }

    pub(super) fn links(&self) -> XdpLinks {
        self.attachment().links()
    }
}

impl CustomProgramBuilder {
    /// Starts from an object file, as `clang -O2 -g -target bpf` makes. It is read on attaching.
    pub fn from_file(path: impl AsRef<Path>) -> Self {
        Self::new(ObjectSource::File(path.as_ref().to_owned()))
    }

    /// Starts from the contents of an object file, such as `include_bytes!` gives.
    pub fn from_bytes(object: &[u8]) -> Self {
        Self::new(ObjectSource::Bytes(object.to_vec()))
    }

    fn new(source: ObjectSource) -> Self {
        Self { source, program: None, socket_map: None, native: Want::Preferred }
    }

    /// The function to attach, if the object has several XDP programs. No other is loaded.
    pub fn program(mut self, name: &str) -> Self {
        self.program = Some(name.to_owned());
        self
    }

    /// The map for [`CustomProgram::socket_map`], if the object has several `XSKMAP`s.
    pub fn socket_map(mut self, name: &str) -> Self {
        self.socket_map = Some(name.to_owned());
        self
    }

    /// Whether the program runs in the driver; see
    /// [`ProgramBuilder::native`](crate::program::ProgramBuilder::native). Preferred by default, and
    /// required for a program that asks the driver for hints.
    pub fn native(mut self, want: Want) -> Self {
        self.native = want;
        self
    }

    /// Loads the program and attaches it. This needs `CAP_BPF` and `CAP_NET_ADMIN`, and for some
    /// programs `CAP_PERFMON`. An `XSKMAP` with no `max_entries` gets one for each queue.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the object cannot be read, if it leaves the program or the map
    /// in doubt, or if the verifier rejects it; libbpf then prints the log to standard error.
    /// [`ErrorKind::Unsupported`] if it asks for hints where the kernel or the interface cannot give them.
    /// Otherwise as for [`ProgramBuilder::attach`](crate::program::ProgramBuilder::attach).
    pub fn attach(&self, interface: &str) -> Result<CustomProgram> {
        self.attach_for_sockets(interface, &Sharing::default(), &[])
    }

    /// Attaches only if the socket map can take each of `sockets`, given by its key and its UMEM. Of
    /// `sharing`, only the inherited links count.
    pub(crate) fn attach_for_sockets(
        &self,
        interface: &str,
        sharing: &Sharing,
        sockets: &[(u32, &Region)],
    ) -> Result<CustomProgram> {
        let located = |error: Error| error.on(interface);
        crate::sys::closing::finish_here();
        let device = Device::query(interface)?;
        let loaded = self.load(&device).map_err(located)?;
        for &(key, region) in sockets {
            loaded.sockets.check_room_for(key, region).map_err(located)?;
        }
        let program = loaded.program.as_fd();
        let native = if loaded.is_bound_to_device { Want::Required } else { self.native };
        let (attachment, attached_mode) =
            Attachment::by_link(program, &device, native, &sharing.inherited).map_err(located)?;
        Ok(CustomProgram {
            attachment: Mutex::new(attachment),
            attached_mode,
            loaded,
            held_queues: HeldQueues::default(),
        })
    }

    fn load(&self, device: &Device) -> Result<LoadedObject> {
        // libbpf reads these in place until the object is loaded.
        let bytes = self.read()?;
        let mut object = ObjectBuilder::default().open_memory(&bytes).map_err(|error| {
            let reason = format!("it is not a BPF object that libbpf can open: {error:#}");
            Error::invalid(OPERATION, reason, "build it with `clang -O2 -g -target bpf -c`")
        })?;
        let program_name = self.choose_program(&object)?;
        let socket_map_name = self.choose_socket_map(&object)?;
        for mut program in object.progs_mut() {
            program.set_autoload(program.name() == program_name.as_str());
        }
        for mut map in object.maps_mut() {
            if map.map_type() == MapType::Xskmap && map.max_entries() == 0 {
                let queues = device.rx_queues().max(device.max_queues());
                map.set_max_entries(queues).map_err(explain_refusal)?;
            }
        }
        libbpf::check_capabilities()?;
        bpf::keep_memlock_limit();
        let explain = |error| {
            let general = explain_refusal(error);
            if general.kind() == ErrorKind::ResourceLimit {
                return general;
            }
            hints::missing_function(OPERATION, &bytes).unwrap_or(general)
        };
        bpf_object::prepare(&mut object).map_err(explain)?;
        let mut is_bound_to_device = false;
        let mut fallbacks = Vec::new();
        for mut program in object.progs_mut().filter(|program| program.autoload()) {
            if hints::writes_metadata(program.insns()) {
                hints::check_adjust_meta(OPERATION)?;
            }
            if let Some(calls) = DriverCalls::among(program.insns()).map_err(explain_refusal)? {
                fallbacks = calls.check(OPERATION, device, self.native)?;
                // libbpf adds the flag for `xdp.frags` by itself.
                program.set_flags(BPF_F_XDP_DEV_BOUND_ONLY);
                is_bound_to_device = true;
            }
        }
        if is_bound_to_device {
            bpf_object::bind_to_device(&mut object, device.index()).map_err(explain)?;
        }
        let object = object.load().map_err(explain)?;

        // The object closes its descriptors when it is dropped, so keep copies.
        let program = libbpf::find_program(&object, &program_name).map_err(explain_refusal)?;
        let mut sockets = None;
        let mut maps = Vec::new();
        // A map that libbpf did not create has no descriptor.
        for map in object.maps().filter(|map| map.autocreate()) {
            if map.name() == socket_map_name.as_str() {
                sockets = Some(SocketMap::duplicate(map.as_fd())?.of_object(&bytes));
            }
            maps.push((text(map.name()), duplicate(map.as_fd())?));
        }
        Ok(LoadedObject {
            program,
            sockets: sockets.ok_or_else(|| explain_refusal(libbpf::not_found()))?,
            maps,
            is_bound_to_device,
            fallbacks,
        })
    }

    fn read(&self) -> Result<Vec<u8>> {
        let path = match &self.source {
            ObjectSource::Bytes(bytes) => return Ok(bytes.clone()),
            ObjectSource::File(path) => path,
        };
        fs::read(path).map_err(|error| match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => Error::io(OPERATION, &error),
            _ => {
                let reason = format!("{} cannot be read: {error}", path.display());
                Error::invalid(OPERATION, reason, "check the path and its permissions")
            }
        })
    }

    /// The name of the program to attach.
    fn choose_program(&self, object: &OpenObject) -> Result<String> {
        let programs = object.progs().filter(|program| program.prog_type() == ProgramType::Xdp);
        let names = programs.map(|program| text(program.name())).collect();
        choose(names, self.program.as_deref(), "XDP program", "program")
    }

    /// The name of the map to register sockets in.
    fn choose_socket_map(&self, object: &OpenObject) -> Result<String> {
        let maps = object.maps().filter(|map| map.map_type() == MapType::Xskmap);
        let names = maps.map(|map| text(map.name())).collect();
        choose(names, self.socket_map.as_deref(), "XSKMAP", "socket_map")
    }
}

fn duplicate(fd: BorrowedFd<'_>) -> Result<OwnedFd> {
    fd.try_clone_to_owned().map_err(|error| Error::io(OPERATION, &error))
}

fn text(name: &OsStr) -> String {
    name.to_string_lossy().into_owned()
}

/// The `wanted` one of `names`, or else the only one. An error calls them `what`, and points to `setter`.
fn choose(names: Vec<String>, wanted: Option<&str>, what: &str, setter: &str) -> Result<String> {
    let reason = match (wanted, &names[..]) {
        (None, [only]) => return Ok(only.clone()),
        (Some(name), _) if names.iter().any(|known| known == name) => return Ok(name.to_owned()),
        (_, []) => {
            let remedy = "put the program in `SEC(\"xdp\")`, and an XSKMAP in `SEC(\".maps\")`";
            return Err(Error::invalid(OPERATION, format!("the object has no {what}"), remedy));
        }
        (Some(name), _) => format!("the object has no {what} called {name}"),
        (None, _) => format!("the object has more than one {what}"),
    };
    let remedy = format!("give `CustomProgramBuilder::{setter}` one of: {}", names.join(", "));
    Err(Error::invalid(OPERATION, reason, remedy))
}

/// The capabilities were checked, so here even EACCES is the verifier's word on the program.
fn explain_refusal(error: libbpf_rs::Error) -> Error {
    let general = libbpf::explain(OPERATION, &error);
    if general.kind() == ErrorKind::ResourceLimit {
        return general;
    }
    Error::invalid(
        OPERATION,
        format!("the kernel rejected it: {error:#}"),
        "read the verifier's log on standard error; without root, it may need CAP_PERFMON",
    )
}
