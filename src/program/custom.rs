//! Loading and attaching an XDP program of the user's own.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fmt, fs};

use libbpf_rs::{MapCore, MapType, ObjectBuilder, OpenObject, ProgramType};

use super::attach::Placed;
use super::hook::{Hook, Sharing, Way};
use super::links::Links;
use super::socket_map::SocketMap;
use super::{hints, libbpf};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::bpf::XdpOptions;
use crate::want::{Fallback, Want};

const OPERATION: &str = "load your XDP program";

/// An XDP program from your own object file, attached to one interface.
///
/// It is detached when this value is dropped or the process ends. For a loader of your own, or to
/// set globals before loading, use a [`SocketMap`] alone.
///
/// A [`Port`](crate::Port::with_program) attaches one, and registers a socket for every queue:
///
/// ```no_run
/// use xskit::{CustomProgramBuilder, Port};
///
/// let port = Port::with_program("eth0", CustomProgramBuilder::from_file("steer.bpf.o")).open()?;
/// let counters = port.custom_program().and_then(|program| program.map("counters"));
/// # Ok::<(), xskit::Error>(())
/// ```
#[derive(Debug)]
pub struct CustomProgram {
    hook: Mutex<Hook>,
    placed: Placed,
    loaded: Loaded,
}

#[derive(Debug)]
struct Loaded {
    program: OwnedFd,
    sockets: SocketMap,
    maps: Vec<(String, OwnedFd)>,
}

/// Settings for a [`CustomProgram`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CustomProgramBuilder {
    source: Source,
    program: Option<String>,
    socket_map: Option<String>,
    pub(crate) native: Want,
}

#[derive(Clone)]
enum Source {
    File(PathBuf),
    Bytes(Vec<u8>),
}

impl fmt::Debug for Source {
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
        self.loaded.maps.iter().find(|(own, _)| own == name).map(|(_, fd)| fd.as_fd())
    }

    /// Whether the program runs in the driver.
    pub fn is_native(&self) -> bool {
        self.placed.native
    }

    /// The preferred features that the program does without.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.placed.fallbacks
    }

    fn hook(&self) -> MutexGuard<'_, Hook> {
        self.hook.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn activate(&self) -> Result<()> {
        self.hook().activate(self.loaded.program.as_fd())
    }

    pub(super) fn links(&self) -> Links {
        self.hook().links()
    }
}

impl CustomProgramBuilder {
    /// Starts from an object file, as `clang -O2 -g -target bpf` makes. It is read on attaching.
    pub fn from_file(path: impl AsRef<Path>) -> Self {
        Self::new(Source::File(path.as_ref().to_owned()))
    }

    /// Starts from the contents of an object file, such as `include_bytes!` gives.
    pub fn from_bytes(object: &[u8]) -> Self {
        Self::new(Source::Bytes(object.to_vec()))
    }

    fn new(source: Source) -> Self {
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
    /// [`ProgramBuilder::native`](crate::ProgramBuilder::native). Preferred by default.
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
    /// Otherwise as for [`ProgramBuilder::attach`](crate::ProgramBuilder::attach).
    pub fn attach(&self, interface: &str) -> Result<CustomProgram> {
        self.attach_sharing(interface, &Sharing::default())
    }

    /// Of `sharing`, only the inherited links count.
    pub(crate) fn attach_sharing(
        &self,
        interface: &str,
        sharing: &Sharing,
    ) -> Result<CustomProgram> {
        let device = Device::query(interface)?;
        let loaded = self.load(&device).map_err(|error| error.on(interface))?;
        let program = (loaded.program.as_fd(), XdpOptions { multi_buffer: false, bound_to: None });
        let (hook, placed) = Hook::new(program, &device, self.native, (Way::Link, sharing))
            .map_err(|error| error.on(interface))?;
        Ok(CustomProgram { hook: hook.into(), placed, loaded })
    }

    fn load(&self, device: &Device) -> Result<Loaded> {
        // libbpf reads these in place until the object is loaded.
        let bytes = self.read()?;
        let mut object = ObjectBuilder::default().open_memory(&bytes).map_err(|error| {
            let reason = format!("it is not a BPF object that libbpf can open: {error:#}");
            Error::invalid(OPERATION, reason, "build it with `clang -O2 -g -target bpf -c`")
        })?;
        let (entry, sockets) = self.choose(&object)?;
        for mut program in object.progs_mut() {
            program.set_autoload(program.name() == OsStr::new(&entry));
        }
        for mut map in object.maps_mut() {
            if map.map_type() == MapType::Xskmap && map.max_entries() == 0 {
                map.set_max_entries(device.rx_queues().max(device.max_queues()))
                    .map_err(refused)?;
            }
        }
        libbpf::check_capabilities()?;
        crate::sys::bpf::keep_memlock_limit();
        if object.progs().any(|own| own.autoload() && hints::writes_metadata(own.insns())) {
            hints::check_helper(OPERATION)?;
        }
        let object = object.load().map_err(refused)?;

        let own =
            |fd: BorrowedFd<'_>| fd.try_clone_to_owned().map_err(|e| Error::io(OPERATION, &e));
        let missing = || refused(libbpf_rs::Error::from_raw_os_error(libc::ENOENT));
        // A map that libbpf did not create has no descriptor.
        let created = || object.maps().filter(|map| map.autocreate());
        let program = object.progs().find(|program| program.name() == OsStr::new(&entry));
        let sockets = created().find(|map| map.name() == OsStr::new(&sockets));
        Ok(Loaded {
            program: own(program.ok_or_else(missing)?.as_fd())?,
            sockets: SocketMap::duplicate(sockets.ok_or_else(missing)?.as_fd())?.of_object(&bytes),
            maps: created()
                .map(|map| Ok((text(map.name()), own(map.as_fd())?)))
                .collect::<Result<_>>()?,
        })
    }

    fn read(&self) -> Result<Vec<u8>> {
        match &self.source {
            Source::Bytes(bytes) => Ok(bytes.clone()),
            Source::File(path) => fs::read(path).map_err(|error| match error.raw_os_error() {
                Some(libc::EMFILE | libc::ENFILE) => Error::io(OPERATION, &error),
                _ => Error::invalid(
                    OPERATION,
                    format!("{} cannot be read: {error}", path.display()),
                    "check the path and its permissions",
                ),
            }),
        }
    }

    /// The names of the program and of its socket map.
    fn choose(&self, object: &OpenObject) -> Result<(String, String)> {
        let programs = object.progs().filter(|program| program.prog_type() == ProgramType::Xdp);
        let programs = programs.map(|program| text(program.name())).collect();
        let maps = object.maps().filter(|map| map.map_type() == MapType::Xskmap);
        let maps = maps.map(|map| text(map.name())).collect();
        Ok((
            one_of(programs, self.program.as_deref(), "XDP program", "program")?,
            one_of(maps, self.socket_map.as_deref(), "XSKMAP", "socket_map")?,
        ))
    }
}

fn text(name: &OsStr) -> String {
    name.to_string_lossy().into_owned()
}

fn one_of(names: Vec<String>, wanted: Option<&str>, what: &str, setter: &str) -> Result<String> {
    let reason = match (wanted, &names[..]) {
        (None, [only]) => return Ok(only.clone()),
        (Some(name), _) if names.iter().any(|own| own == name) => return Ok(name.to_owned()),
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
fn refused(error: libbpf_rs::Error) -> Error {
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
