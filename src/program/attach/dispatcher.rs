//! A dispatcher by libxdp's protocol: a program that calls up to ten others in turn.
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

use super::libxdp::Version;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::program::load::libbpf::{Aligned, ONLY_KEY, explain, not_found};
use crate::sys::bpf::XdpOptions;
use crate::sys::bpf_program::Loaded;
use crate::sys::{bpf, bpf_map};

static OBJECT_V2: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/dispatcher_v2.bpf.o")));
static OBJECT_V3: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/dispatcher_v3.bpf.o")));

pub(in crate::program) const OPERATION: &str = "run in libxdp's chain";
const NAME: &str = "xdp_dispatcher";
const MAGIC: u8 = 236;
pub(super) const MAX_MEMBERS: usize = 10;
/// What libxdp gives a program that names no priority. Firewalls such as xdp-filter come earlier.
const DEFAULT_PRIORITY: u32 = 50;
/// What a place in the dispatcher returns once its program has gone.
const EMPTY_PLACE: u32 = 31;

/// What a chain keeps through every change of its members.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ChainKind {
    pub(super) version: Version,
    /// Whether its members may ask the driver for hints.
    pub(super) is_device_bound: bool,
}

/// A member's part of the dispatcher's settings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Place {
    /// A bit for each XDP action after which the next member runs.
    chain_call_actions: u32,
    priority: u32,
    /// The flags that the member was loaded with.
    flags: u32,
}

#[derive(Debug)]
pub(super) struct ChainMember {
    pub(super) program: Loaded,
    place: Place,
}

impl ChainMember {
    pub(super) fn new(program: Loaded, has_frags: bool) -> Self {
        let place = Place {
            chain_call_actions: (1 << XDP_PASS) | (1 << EMPTY_PLACE),
            priority: DEFAULT_PRIORITY,
            flags: if has_frags { BPF_F_XDP_HAS_FRAGS } else { 0 },
        };
        Self { program, place }
    }

    /// libxdp runs members in this order, so any other would change at its next load.
    pub(super) fn rank(&self) -> (u32, &str) {
        (self.place.priority, &self.program.name)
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

/// The struct `chain` of `bpf/dispatcher.h`.
#[derive(Debug, PartialEq)]
struct Settings {
    kind: ChainKind,
    has_frags: bool,
    places: Vec<Place>,
}

impl Settings {
    /// Four bytes, three arrays with a word for each place, and in version 3 a byte with its padding.
    fn encode(&self) -> Vec<u8> {
        let ChainKind { version, is_device_bound } = self.kind;
        let mut arrays = [[0; MAX_MEMBERS]; 3];
        for (index, place) in self.places.iter().enumerate() {
            arrays[0][index] = place.chain_call_actions;
            arrays[1][index] = place.priority;
            arrays[2][index] = place.flags;
        }
        let mut bytes = vec![MAGIC, version as u8, self.places.len() as u8, self.has_frags.into()];
        for word in arrays.as_flattened() {
            bytes.extend(word.to_ne_bytes());
        }
        if version == Version::V3 {
            bytes.extend([is_device_bound.into(), 0, 0, 0]);
        }
        bytes
    }

    /// `None` if `bytes` are of another version.
    fn decode(bytes: &[u8]) -> Option<Self> {
        let [MAGIC, version, count, has_frags, rest @ ..] = bytes else { return None };
        let version = Version::from_number(usize::from(*version))?;
        let (words, _) = rest.as_chunks::<4>();
        let is_device_bound = match (version, words.get(3 * MAX_MEMBERS..)?) {
            (Version::V2, []) => false,
            (Version::V3, [[is_device_bound, ..]]) => *is_device_bound != 0,
            _ => return None,
        };
        let mut places = Vec::new();
        for index in 0..usize::from(*count).min(MAX_MEMBERS) {
            let in_array = |array| u32::from_ne_bytes(words[array * MAX_MEMBERS + index]);
            places.push(Place {
                chain_call_actions: in_array(0),
                priority: in_array(1),
                flags: in_array(2),
            });
        }
        let kind = ChainKind { version, is_device_bound };
        Some(Self { kind, has_frags: *has_frags != 0, places })
    }
}

impl Dispatcher {
    /// `None` if `device` has no program or another, or if this thread may not look.
    pub(super) fn on(device: &Device) -> Option<Self> {
        let program = Loaded::by_id(device.program_id()?).ok()?;
        if program.name == NAME { Some(Self { program }) } else { None }
    }

    /// Loads one for `device`, with a place for each of `members`. The places are empty until
    /// [`pin`](Self::pin).
    pub(super) fn load(
        kind: ChainKind,
        device: &Device,
        members: &[ChainMember],
    ) -> libbpf_rs::Result<Self> {
        let places: Vec<_> = members.iter().map(|member| member.place).collect();
        let has_frags = places.iter().all(|place| place.flags & BPF_F_XDP_HAS_FRAGS != 0);
        let bound_to = kind.is_device_bound.then_some(device.index());
        Self::load_with(&Settings { kind, has_frags, places }, bound_to)
    }

    /// Loads one that has no member, and one place to load a program against.
    pub(super) fn placeholder() -> libbpf_rs::Result<Self> {
        let kind = ChainKind { version: Version::V2, is_device_bound: false };
        Self::load_with(&Settings { kind, has_frags: false, places: vec![Place::default()] }, None)
    }

    fn load_with(settings: &Settings, bound_to: Option<u32>) -> libbpf_rs::Result<Self> {
        let bytes = match settings.kind.version {
            Version::V2 => &OBJECT_V2.0,
            Version::V3 => &OBJECT_V3.0,
        };
        // libbpf would print a remark on the section that holds the version.
        let mut object = bpf::quietly(|| ObjectBuilder::default().open_memory(bytes))?;
        let mut map = object.maps_mut().next().ok_or_else(not_found)?;
        map.set_initial_value(&settings.encode())?;
        for mut program in object.progs_mut() {
            program.set_flags(XdpOptions { multi_buffer: settings.has_frags, bound_to }.flags());
            // It fills under half a page, and so needs no padding.
            program.set_ifindex(bound_to.unwrap_or(0));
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

    /// The chain's kind, and its members in the order in which they run.
    pub(super) fn read(&self, device: &Device) -> Result<(ChainKind, Vec<ChainMember>)> {
        let bytes = self.read_settings().map_err(|error| explain(OPERATION, &error))?;
        let Some(settings) = Settings::decode(&bytes) else {
            let id = self.program.id;
            let reason = format!("the dispatcher (id {id}) is not of version 2 or 3");
            let remedy = "unload it with `xdp-loader unload --all`, and use libxdp 1.3 to 1.6";
            return Err(Error::new(ErrorKind::Busy, OPERATION, reason, remedy));
        };
        let mut members = Vec::new();
        for (index, place) in settings.places.into_iter().enumerate() {
            members.push(ChainMember { program: self.pinned_program(device, index)?, place });
        }
        Ok((settings.kind, members))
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

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(version: Version, is_device_bound: bool) -> Settings {
        let place = Place { chain_call_actions: 4, priority: 50, flags: 32 };
        Settings {
            kind: ChainKind { version, is_device_bound },
            has_frags: true,
            places: vec![place],
        }
    }

    /// libxdp refuses a map of any other size than its struct's.
    #[test]
    fn the_settings_have_libxdps_layout() {
        assert_eq!(settings(Version::V2, false).encode().len(), 124);
        let bytes = settings(Version::V3, true).encode();
        assert_eq!(bytes[..4], [236, 3, 1, 1]);
        for (offset, word) in [(4, 4_u32), (44, 50), (84, 32)] {
            assert_eq!(bytes[offset..][..4], word.to_ne_bytes());
        }
        assert_eq!(bytes[124..], [1, 0, 0, 0]);
        assert_eq!(Settings::decode(&bytes), Some(settings(Version::V3, true)));
    }

    #[test]
    fn settings_of_another_version_or_size_are_not_guessed_at() {
        let with_version = |version, number| {
            let mut bytes = settings(version, false).encode();
            bytes[1] = number;
            Settings::decode(&bytes)
        };
        assert_eq!(with_version(Version::V2, 2), Some(settings(Version::V2, false)));
        assert_eq!(with_version(Version::V2, 3), None);
        assert_eq!(with_version(Version::V3, 2), None);
        assert_eq!(with_version(Version::V3, 4), None);
    }
}
