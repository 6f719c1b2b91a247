//! A dispatcher by version 2 of libxdp's protocol: a program that calls up to ten others in turn.
//!
//! A dispatcher never changes. Whoever wants other members loads a new one, links each member to it,
//! pins the members where every loader looks, and swaps the new dispatcher for the old.

use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use libbpf_rs::btf::types::Func;
use libbpf_rs::libbpf_sys::{BPF_F_XDP_HAS_FRAGS, XDP_PASS};
use libbpf_rs::{Btf, MapCore, MapFlags, MapHandle, ObjectBuilder};

use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::program::load::libbpf::{Aligned, ONLY_KEY, explain, not_found};
use crate::sys::bpf_program::Loaded;
use crate::sys::{bpf, bpf_map};

static OBJECT: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/dispatcher.bpf.o")));

pub(in crate::program) const OPERATION: &str = "run in libxdp's chain";
const NAME: &str = "xdp_dispatcher";
const MAGIC: u8 = 236;
const VERSION: u8 = 2;
pub(super) const MAX_MEMBERS: usize = 10;
/// What libxdp gives a program that names no priority. Firewalls such as xdp-filter come earlier.
const DEFAULT_PRIORITY: u32 = 50;
/// What a place in the dispatcher returns once its program has gone.
const EMPTY_PLACE: u32 = 31;

/// A program in the chain, with its part of the dispatcher's settings.
#[derive(Debug)]
pub(super) struct ChainMember {
    pub(super) program: Loaded,
    /// A bit for each XDP action after which the next member runs.
    chain_call_actions: u32,
    pub(super) priority: u32,
    /// The flags that it was loaded with.
    flags: u32,
}

impl ChainMember {
    pub(super) fn new(program: Loaded, has_frags: bool) -> Self {
        Self {
            program,
            chain_call_actions: (1 << XDP_PASS) | (1 << EMPTY_PLACE),
            priority: DEFAULT_PRIORITY,
            flags: if has_frags { BPF_F_XDP_HAS_FRAGS } else { 0 },
        }
    }

    fn has_frags(&self) -> bool {
        self.flags & BPF_F_XDP_HAS_FRAGS != 0
    }
}

#[derive(Debug)]
pub(in crate::program) struct Dispatcher {
    program: Loaded,
}

/// The directory under which every loader pins, and which it locks meanwhile.
pub(super) fn pin_root() -> PathBuf {
    let mount = env::var_os("LIBXDP_BPFFS").unwrap_or("/sys/fs/bpf".into());
    Path::new(&mount).join("xdp")
}

fn pin_at(object: BorrowedFd<'_>, path: PathBuf) -> io::Result<()> {
    let path = CString::new(path.into_os_string().into_vec())?;
    bpf_map::pin(object, &path)?;
    Ok(())
}

/// The struct `chain` of `bpf/dispatcher.bpf.c`: four bytes, and three arrays with a word for each place.
fn encode_settings(members: &[ChainMember], has_frags: bool) -> Vec<u8> {
    let mut chain_call_actions = [0; MAX_MEMBERS];
    let mut priorities = [0; MAX_MEMBERS];
    let mut flags = [0; MAX_MEMBERS];
    for (place, member) in members.iter().enumerate() {
        chain_call_actions[place] = member.chain_call_actions;
        priorities[place] = member.priority;
        flags[place] = member.flags;
    }
    // A placeholder has no member, and still needs one place to load a program against.
    let count = members.len().max(1) as u8;
    let mut settings = vec![MAGIC, VERSION, count, has_frags.into()];
    for word in [chain_call_actions, priorities, flags].as_flattened() {
        settings.extend(word.to_ne_bytes());
    }
    settings
}

/// The count of members, and the words of the three arrays. `None` if `settings` are of another version.
fn decode_settings(settings: &[u8]) -> Option<(usize, Vec<u32>)> {
    let [MAGIC, VERSION, count, _has_frags, arrays @ ..] = settings else { return None };
    let (words, _) = arrays.as_chunks();
    if words.len() != 3 * MAX_MEMBERS {
        return None;
    }
    let words = words.iter().copied().map(u32::from_ne_bytes).collect();
    Some((usize::from(*count).min(MAX_MEMBERS), words))
}

impl Dispatcher {
    /// `None` if `device` has no program or another, or if this thread may not look.
    pub(super) fn on(device: &Device) -> Option<Self> {
        let program = Loaded::by_id(device.program_id()?).ok()?;
        if program.name == NAME { Some(Self { program }) } else { None }
    }

    /// Loads one with a place for each of `members`. The places are empty until [`pin`](Self::pin).
    pub(super) fn load(members: &[ChainMember]) -> libbpf_rs::Result<Self> {
        let has_frags = !members.is_empty() && members.iter().all(ChainMember::has_frags);
        // libbpf would print a remark on the section that holds the version.
        let mut object = bpf::quietly(|| ObjectBuilder::default().open_memory(&OBJECT.0))?;
        let mut settings = object.maps_mut().next().ok_or_else(not_found)?;
        settings.set_initial_value(&encode_settings(members, has_frags))?;
        for mut program in object.progs_mut() {
            program.set_flags(if has_frags { BPF_F_XDP_HAS_FRAGS } else { 0 });
        }
        let object = object.load()?;
        let fd = object.progs().next().ok_or_else(not_found)?.as_fd().try_clone_to_owned()?;
        let program = Loaded::new(fd).map_err(io::Error::from)?;
        Ok(Self { program })
    }

    fn pin_directory(&self, device: &Device) -> PathBuf {
        pin_root().join(format!("dispatch-{}-{}", device.index(), self.program.id))
    }

    /// The value of its only map. It is empty if there is no map.
    fn read_settings(&self) -> libbpf_rs::Result<Vec<u8>> {
        let Some(&map_id) = self.program.map_ids.first() else { return Ok(Vec::new()) };
        let value = MapHandle::from_map_id(map_id)?.lookup(&ONLY_KEY, MapFlags::ANY)?;
        Ok(value.unwrap_or_default())
    }

    /// Its members, in the order in which they run.
    pub(super) fn members(&self, device: &Device) -> Result<Vec<ChainMember>> {
        let settings = self.read_settings().map_err(|error| explain(OPERATION, &error))?;
        let Some((count, words)) = decode_settings(&settings) else {
            let id = self.program.id;
            let reason = format!("the dispatcher (id {id}) is not of version {VERSION}");
            let remedy = "unload it with `xdp-loader unload --all`, and use libxdp 1.3 to 1.5";
            return Err(Error::new(ErrorKind::Busy, OPERATION, reason, remedy));
        };
        let mut members = Vec::new();
        for place in 0..count {
            members.push(ChainMember {
                program: self.pinned_program(device, place)?,
                chain_call_actions: words[place],
                priority: words[MAX_MEMBERS + place],
                flags: words[2 * MAX_MEMBERS + place],
            });
        }
        Ok(members)
    }

    fn pinned_program(&self, device: &Device, place: usize) -> Result<Loaded> {
        let path = self.pin_directory(device).join(format!("prog{place}-prog"));
        if let Ok(fd) = libbpf_rs::Program::fd_from_pinned_path(&path)
            && let Ok(program) = Loaded::new(fd)
        {
            return Ok(program);
        }
        let reason = format!("no program of the dispatcher is pinned at {}", path.display());
        let remedy = "mount the BPF file system that its loader used, or name it in LIBXDP_BPFFS";
        Err(Error::new(ErrorKind::Busy, OPERATION, reason, remedy))
    }

    /// Has each of `members` take its place, until [`unpin`](Self::unpin).
    pub(super) fn pin(&self, device: &Device, members: &[ChainMember]) -> libbpf_rs::Result<()> {
        let directory = self.pin_directory(device);
        let btf = Btf::from_prog_id(self.program.id)?;
        fs::create_dir(&directory)?;
        for (place, member) in members.iter().enumerate() {
            let program = member.program.as_fd();
            let name = format!("prog{place}");
            let function = btf.type_by_name::<Func<'_>>(&name).ok_or_else(not_found)?;
            let link = bpf::link_extension(program, self.as_fd(), function.type_id().into())
                .map_err(io::Error::from)?;
            pin_at(link.as_fd(), directory.join(format!("{name}-link")))?;
            pin_at(program, directory.join(format!("{name}-prog")))?;
        }
        Ok(())
    }

    pub(super) fn unpin(&self, device: &Device) {
        let _ = fs::remove_dir_all(self.pin_directory(device));
    }
}

impl AsFd for Dispatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }
}
