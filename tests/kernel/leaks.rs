//! Opening and closing a port many times leaves nothing behind, in the process or in the kernel.

#![expect(unsafe_code, reason = "libbpf-rs can list BPF objects only by opening everyone's")]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{fs, thread};

use libbpf_rs::libbpf_sys as bpf;
use xskit::{ErrorKind, Mode};

use crate::process::{limit_locked_memory, open_descriptors};
use crate::rig::{Rig, datagram, in_own_process, numbered, payload, scaled, wait_until};
use crate::startup::assert_fails;

const CYCLES: u32 = 1000;
/// A link for each, side by side. More would be no faster and would hold up other tests: attaching
/// and detaching each wait for RCU under a lock that all namespaces share.
const MODES: [Mode; 2] = [Mode::Native, Mode::Generic];
const FRAME_SIZE: u32 = 4096;
const FRAMES: u32 = 16;
/// The memlock limit: enough for the sockets that are still closing, and far short of all.
const LOCKABLE_FRAMES: u32 = 64 * FRAMES;

/// Something in the kernel, by its id. Other programs come and go meanwhile, so totals say nothing.
#[derive(Clone, Copy, Debug)]
enum BpfObject {
    Program(u32),
    Map(u32),
    Link(u32),
    Types(u32),
}

impl BpfObject {
    fn exists(self) -> bool {
        let (id, next_id): (_, unsafe extern "C" fn(u32, *mut u32) -> i32) = match self {
            Self::Program(id) => (id, bpf::bpf_prog_get_next_id),
            Self::Map(id) => (id, bpf::bpf_map_get_next_id),
            Self::Link(id) => (id, bpf::bpf_link_get_next_id),
            Self::Types(id) => (id, bpf::bpf_btf_get_next_id),
        };
        let mut next = 0;
        // SAFETY: the call only writes one id to `next`.
        let status = unsafe { next_id(id - 1, &raw mut next) };
        assert!(status == 0 || status == -libc::ENOENT, "cannot list {self:?}: {status}");
        next == id
    }

    /// A program that this process has attached, and all that came with it.
    fn all_of(program: u32) -> Vec<Self> {
        let mut maps = [0_u32; 16];
        let mut info = bpf::bpf_prog_info {
            nr_map_ids: maps.len() as u32,
            map_ids: maps.as_mut_ptr().expose_provenance() as u64,
            ..Default::default()
        };
        let mut len = size_of_val(&info) as u32;
        // SAFETY: the descriptor is new, and `info` and `maps` have the sizes that are given.
        unsafe {
            let fd = bpf::bpf_prog_get_fd_by_id(program);
            assert!(fd >= 0, "cannot open program {program}: {fd}");
            let fd = OwnedFd::from_raw_fd(fd);
            assert_eq!(bpf::bpf_prog_get_info_by_fd(fd.as_raw_fd(), &mut info, &mut len), 0);
        }
        assert!(info.nr_map_ids > 0);
        let mut objects = vec![Self::Program(program), Self::Link(link_of(program))];
        for &id in &maps[..info.nr_map_ids as usize] {
            objects.push(Self::Map(id));
        }
        if info.btf_id != 0 {
            objects.push(Self::Types(info.btf_id));
        }
        objects
    }
}

/// The id of the BPF link by which this process has attached `program`.
fn link_of(program: u32) -> u32 {
    for entry in fs::read_dir("/proc/self/fdinfo").unwrap().flatten() {
        // Another thread may have closed the descriptor.
        let Ok(facts) = fs::read_to_string(entry.path()) else { continue };
        let field =
            |name| facts.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
        if field("prog_id:") == Some(program)
            && let Some(link) = field("link_id:")
        {
            return link;
        }
    }
    panic!("program {program} has no BPF link");
}

/// How many memory mappings the process has.
#[derive(Debug)]
struct Mappings {
    all: usize,
    /// Rings, which map a socket, and UMEMs, which are wiped on fork.
    ours: usize,
}

fn mappings() -> Mappings {
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let flags: Vec<_> = smaps.lines().filter_map(|line| line.strip_prefix("VmFlags:")).collect();
    let umems = flags.iter().filter(|flags| flags.contains(" wf")).count();
    let rings = smaps.matches("socket:[").count();
    Mappings { all: flags.len(), ours: umems + rings }
}

/// Opens a port, passes a packet each way and closes it, `count` times.
fn cycle(rig: &Rig, count: u32) -> Vec<BpfObject> {
    let client = rig.client();
    let mut seen = Vec::new();
    for number in 0..count {
        let umem = rig.umem().frames(FRAMES).frame_size(FRAME_SIZE);
        let mut socket = rig.socket_with(umem, rig.options());
        let objects = BpfObject::all_of(rig.near.device().unwrap().program_id().unwrap());
        assert!(objects.iter().all(|object| object.exists()));
        seen.extend(objects);

        client.send(&numbered(number)).unwrap();
        assert_eq!(payload(&mut socket), numbered(number));
        socket.send_one(&rig.outbound(&numbered(number))).unwrap();
        assert_eq!(datagram(&client), numbered(number));
    }
    seen
}

/// Cycles on a link of its own, and checks the kernel while the link is still there: deleting it
/// would clean up after a leak.
fn cycle_and_check(mode: Mode, count: u32) {
    Rig::with(mode, |rig| {
        let mut left = cycle(rig, count);
        wait_until("every BPF object is gone", || {
            left.retain(|object| object.exists());
            left.is_empty()
        });
    });
}

#[test]
fn a_thousand_opens_and_closes_leak_nothing() {
    in_own_process(|| {
        Rig::with(Mode::Native, |rig| {
            limit_locked_memory((LOCKABLE_FRAMES * FRAME_SIZE).into());
            let cycle_in_each_mode = |count| {
                thread::scope(|scope| {
                    for mode in MODES {
                        scope.spawn(move || cycle_and_check(mode, count));
                    }
                });
            };
            let descriptors = open_descriptors();
            let own_mappings = mappings().ours;
            // The allocator keeps what it maps for its first threads and its first sizes.
            cycle_in_each_mode(1);
            let all_mappings = mappings().all;
            cycle_in_each_mode(scaled(CYCLES).div_ceil(MODES.len() as u32));
            assert_eq!(open_descriptors(), descriptors);
            assert_eq!(mappings().ours, own_mappings);
            assert!(mappings().all < all_mappings + 32, "{all_mappings}, then {:?}", mappings());

            // The whole limit fits only if not one page is still counted.
            let bind = |frames| {
                rig.binding().tx(&rig.umem().frames(frames).frame_size(FRAME_SIZE).build()?)
            };
            assert_fails(bind(LOCKABLE_FRAMES + 1), ErrorKind::ResourceLimit, &["memlock"]);
            wait_until("all locked memory is released", || {
                bind(LOCKABLE_FRAMES).is_ok_and(|_open| mappings().ours > own_mappings)
            });
        });
    });
}
