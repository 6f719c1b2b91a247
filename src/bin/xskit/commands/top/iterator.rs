//! Reading sockets with the BPF iterator of `bpf/top.bpf.c`.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use libbpf_rs::{Iter, IterOpts, Link, ObjectBuilder};

use super::survey::{Lengths, RingSample, SocketSample};
use crate::support::error::Result;

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/top.bpf.o"));
/// The numbers in a `struct report`.
const NUMBERS: usize = 34;

pub struct FileIterator(Link);

impl FileIterator {
    /// Says why not, if it cannot be had.
    pub fn load() -> std::result::Result<Self, String> {
        libbpf_rs::set_print(None);
        let load = || {
            // libelf wants it aligned, as the heap's memory is.
            let bytes = OBJECT.to_vec();
            let object = ObjectBuilder::default().open_memory(&bytes)?.load()?;
            let program = object.progs_mut().next().expect("the object has one");
            program.attach_iter_with_opts(IterOpts::None)
        };
        load().map(Self).map_err(|error| {
            format!("the BPF iterator, which needs CAP_BPF, CAP_PERFMON and the kernel's BTF, is refused ({error:#})")
        })
    }

    /// The sockets of this network namespace, in the processes of this PID namespace.
    pub fn read(&self) -> Result<Vec<SocketSample>> {
        let namespace = fs::metadata("/proc/thread-self/ns/net")?.ino();
        let mut bytes = Vec::new();
        let mut iterator = Iter::new(&self.0)?;
        // The kernel interrupts the walk with `EAGAIN` after each million files.
        while let Err(error) = iterator.read_to_end(&mut bytes) {
            if error.kind() != std::io::ErrorKind::WouldBlock {
                return Err(error.into());
            }
        }
        let numbers: Vec<_> = bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        // There is a report for each descriptor, and several may be of one socket.
        let mut by_inode = BTreeMap::new();
        for report in numbers.as_chunks::<NUMBERS>().0 {
            let &[inode, process, its_namespace, ..] = report;
            if its_namespace == namespace {
                let sample = by_inode.entry(inode).or_insert_with(|| parse(report));
                sample.processes.push(process as u32);
            }
        }
        Ok(by_inode.into_values().collect())
    }
}

fn parse(report: &[u64; NUMBERS]) -> SocketSample {
    let &[inode, _, _, ifindex, queue, zero_copy, rx_dropped, rx_ring_full, ref rest @ ..] = report;
    let (rings, lengths) = rest.split_at(20);
    let rings: [[u64; 5]; 4] = std::array::from_fn(|at| rings.as_chunks().0[at]);
    let [[.., rx_invalid, _], [.., tx_invalid, _], [.., fill_empty], _] = rings;
    let lengths: [[u64; 3]; 2] = std::array::from_fn(|at| lengths.as_chunks().0[at]);
    SocketSample {
        inode,
        processes: Vec::new(),
        ifindex: ifindex as u32,
        queue: queue as u32,
        is_zero_copy: zero_copy != 0,
        drops: [rx_ring_full, rx_dropped, rx_invalid, tx_invalid],
        fill_empty,
        rings: rings.map(|[size, produced, consumed, ..]| RingSample {
            size: size as u32,
            indices: Some([produced as u32, consumed as u32]),
        }),
        lengths: lengths.map(|[descriptors, packets, bytes]| Lengths {
            descriptors,
            packets,
            bytes,
        }),
    }
}
