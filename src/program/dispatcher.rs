//! A dispatcher by version 2 of libxdp's protocol: a program that calls up to ten others in turn.
//!
//! It never changes. Whoever wants other members loads a new one, links each member to it, pins those
//! where every loader looks, and swaps it for the old one.

use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use libbpf_rs::btf::types::Func;
use libbpf_rs::libbpf_sys::{BPF_F_XDP_HAS_FRAGS, XDP_PASS};
use libbpf_rs::{Btf, MapCore, MapFlags, MapHandle, ObjectBuilder};

use super::libbpf::{Aligned, ONLY_KEY, explain, missing};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::bpf_program::Loaded;
use crate::sys::{bpf, bpf_map};

static OBJECT: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/dispatcher.bpf.o")));

pub(super) const OPERATION: &str = "run in libxdp's chain";
const NAME: &str = "xdp_dispatcher";
const MAGIC: u8 = 236;
const VERSION: u8 = 2;
pub(super) const PLACES: usize = 10;
/// What libxdp gives a program that names none. Firewalls such as xdp-filter come earlier.
const USUAL_PRIORITY: u32 = 50;
/// The answer of a place whose program has gone.
const EMPTY_PLACE: u32 = 31;

#[derive(Debug)]
pub(super) struct Member {
    pub(super) program: Loaded,
    /// A bit for each of its answers after which the next member runs.
    goes_on: u32,
    pub(super) priority: u32,
    flags: u32,
}

impl Member {
    pub(super) fn new(program: Loaded, has_frags: bool) -> Self {
        let flags = if has_frags { BPF_F_XDP_HAS_FRAGS } else { 0 };
        Self { program, goes_on: 1 << XDP_PASS | 1 << EMPTY_PLACE, priority: USUAL_PRIORITY, flags }
    }
}

#[derive(Debug)]
pub(super) struct Dispatcher(Loaded);

/// Where every loader pins, and what it locks meanwhile.
pub(super) fn directory() -> PathBuf {
    Path::new(&env::var_os("LIBXDP_BPFFS").unwrap_or("/sys/fs/bpf".into())).join("xdp")
}

fn c_path(path: PathBuf) -> io::Result<CString> {
    Ok(CString::new(path.into_os_string().into_vec())?)
}

impl Dispatcher {
    /// `None` if `device` has no program or another, or if this thread may not look.
    pub(super) fn on(device: &Device) -> Option<Self> {
        Loaded::by_id(device.program_id()?).ok().filter(|it| it.name == NAME).map(Self)
    }

    /// It has places for `members`, which are still empty.
    pub(super) fn load(members: &[Member]) -> libbpf_rs::Result<Self> {
        let has_frags = members.iter().all(|member| member.flags & BPF_F_XDP_HAS_FRAGS != 0);
        let has_frags = has_frags && !members.is_empty();
        // With no member it is only something to load one against, which takes a place.
        let mut settings = vec![MAGIC, VERSION, members.len().max(1) as u8, has_frags.into()];
        let fields: [fn(&Member) -> u32; 3] = [|it| it.goes_on, |it| it.priority, |it| it.flags];
        for field in fields {
            settings
                .extend((0..PLACES).flat_map(|at| members.get(at).map_or(0, field).to_ne_bytes()));
        }
        // libbpf remarks on the section that holds the version.
        let mut object = bpf::quietly(|| ObjectBuilder::default().open_memory(&OBJECT.0))?;
        object.maps_mut().next().ok_or_else(missing)?.set_initial_value(&settings)?;
        let flags = if has_frags { BPF_F_XDP_HAS_FRAGS } else { 0 };
        object.progs_mut().for_each(|mut program| program.set_flags(flags));
        let object = object.load()?;
        let program = object.progs().next().ok_or_else(missing)?.as_fd().try_clone_to_owned()?;
        Ok(Self(Loaded::new(program).map_err(io::Error::from)?))
    }

    fn pins(&self, device: &Device) -> PathBuf {
        directory().join(format!("dispatch-{}-{}", device.index(), self.0.id))
    }

    /// In their order.
    pub(super) fn members(&self, device: &Device) -> Result<Vec<Member>> {
        let read = |&id| MapHandle::from_map_id(id)?.lookup(&ONLY_KEY, MapFlags::ANY);
        let settings = self.0.map_ids.first().map(read).transpose();
        let settings =
            settings.map_err(|error| explain(OPERATION, &error))?.flatten().unwrap_or_default();
        let Some(([[MAGIC, VERSION, count, _]], words)) =
            settings.as_chunks().0.split_first_chunk().filter(|it| it.1.len() == 3 * PLACES)
        else {
            let reason = format!("the dispatcher (id {}) is not of version {VERSION}", self.0.id);
            let remedy = "unload it with `xdp-loader unload --all`, and use libxdp 1.3 to 1.5";
            return Err(Error::new(ErrorKind::Busy, OPERATION, reason, remedy));
        };
        let member = |at: usize| {
            let path = self.pins(device).join(format!("prog{at}-prog"));
            let program = libbpf_rs::Program::fd_from_pinned_path(&path)
                .ok()
                .and_then(|fd| Loaded::new(fd).ok());
            let [goes_on, priority, flags] =
                [0, 1, 2].map(|n| u32::from_ne_bytes(words[n * PLACES + at]));
            program.map(|program| Member { program, goes_on, priority, flags }).ok_or_else(|| {
                let reason =
                    format!("no program of the dispatcher is pinned at {}", path.display());
                let remedy =
                    "mount the BPF file system that its loader used, or name it in LIBXDP_BPFFS";
                Error::new(ErrorKind::Busy, OPERATION, reason, remedy)
            })
        };
        (0..usize::from(*count).min(PLACES)).map(member).collect()
    }

    /// Has each of `members` take its place, until [`unpin`](Self::unpin).
    pub(super) fn pin(&self, device: &Device, members: &[Member]) -> libbpf_rs::Result<()> {
        let (pins, btf) = (self.pins(device), Btf::from_prog_id(self.0.id)?);
        fs::create_dir(&pins)?;
        for (at, Member { program, .. }) in members.iter().enumerate() {
            let place = btf.type_by_name::<Func<'_>>(&format!("prog{at}")).ok_or_else(missing)?;
            let link = bpf::link_extension(program.as_fd(), self.as_fd(), place.type_id().into());
            for (kind, object) in
                [("link", link.map_err(io::Error::from)?.as_fd()), ("prog", program.as_fd())]
            {
                let path = c_path(pins.join(format!("prog{at}-{kind}")))?;
                bpf_map::pin(object, &path).map_err(io::Error::from)?;
            }
        }
        Ok(())
    }

    pub(super) fn unpin(&self, device: &Device) {
        let _ = fs::remove_dir_all(self.pins(device));
    }
}

impl AsFd for Dispatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
