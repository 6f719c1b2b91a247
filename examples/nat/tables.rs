//! What the workers share. An answer can come on any queue, so each entry is one atomic word.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use xskit::packet::ip::{ICMP, TCP, UDP};

/// Above those that Linux gives to its own sockets. Each protocol has all of them.
pub const PUBLIC_PORTS: RangeInclusive<u16> = 61_000..=65_535;
const PORT_COUNT: usize = (*PUBLIC_PORTS.end() - *PUBLIC_PORTS.start()) as usize + 1;
/// A port closes when its inside socket has sent nothing for this long. Where ports are short, one that was
/// not used in this minute is given away sooner.
const IDLE_MINUTES: u16 = 10;
/// How many neighbouring ports an inside socket may have, from the one that its hash names.
const CHOICES: usize = 64;
const DATAGRAMS: usize = 1024;

/// The inside socket that has a public port, and when it last used that. Zero is an entry never used.
#[derive(Clone, Copy)]
struct Mapping(u64);

impl Mapping {
    fn new(inside: SocketAddrV4, minute: u16) -> Self {
        let address = u64::from(inside.ip().to_bits());
        Self(address << 32 | u64::from(inside.port()) << 16 | u64::from(minute))
    }

    fn inside(self) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::from_bits((self.0 >> 32) as u32), (self.0 >> 16) as u16)
    }

    fn idle_minutes(self, minute: u16) -> u16 {
        // Another worker's clock may be a little ahead.
        let idle = minute.wrapping_sub(self.0 as u16).cast_signed();
        if self.0 == 0 { u16::MAX } else { idle.unsigned_abs() }
    }
}

/// What tells one fragmented datagram from another: its source, its protocol and its identification.
pub type DatagramKey = (Ipv4Addr, u8, u32);

pub struct Tables {
    /// For TCP, UDP and ping, by public port.
    mappings: [Vec<AtomicU64>; 3],
    /// By the hash of a [`DatagramKey`]: the upper half of that hash, and the host that the datagram is for.
    datagrams: Vec<AtomicU64>,
    hasher: RandomState,
    /// Odd and secret, so that nobody outside can foresee a port.
    multiplier: u64,
    start: Instant,
}

fn zeros(count: usize) -> Vec<AtomicU64> {
    (0..count).map(|_| AtomicU64::new(0)).collect()
}

/// Notes the use of a mapping. Most calls only read, so the workers can share its cache line.
fn renew(entry: &AtomicU64, mapping: Mapping, minute: u16) {
    let renewed = Mapping::new(mapping.inside(), minute);
    if renewed.0 != mapping.0 {
        let _ = entry.compare_exchange(mapping.0, renewed.0, Relaxed, Relaxed);
    }
}

impl Tables {
    pub fn new() -> Self {
        let hasher = RandomState::new();
        Self {
            mappings: [PORT_COUNT; 3].map(zeros),
            datagrams: zeros(DATAGRAMS),
            multiplier: hasher.hash_one(0) | 1,
            hasher,
            start: Instant::now(),
        }
    }

    pub fn seconds(&self) -> u64 {
        self.start.elapsed().as_secs()
    }

    fn mappings_of(&self, protocol: u8) -> Option<&[AtomicU64]> {
        let index = [TCP, UDP, ICMP].iter().position(|&known| known == protocol)?;
        Some(&self.mappings[index])
    }

    /// The public port of an inside socket, which gets one if it has none. `None` if none is free.
    pub fn public_port(&self, protocol: u8, inside: SocketAddrV4, minute: u16) -> Option<u16> {
        let entries = self.mappings_of(protocol)?;
        let hash = (Mapping::new(inside, 0).0 >> 16).wrapping_mul(self.multiplier) >> 32;
        let first = (hash as usize * PORT_COUNT) >> 32;
        let port_at = |index: usize| PUBLIC_PORTS.start() + index as u16;
        loop {
            let mut idlest = None;
            let mut longest_idle = 0;
            for index in (first..PORT_COUNT).chain(0..first).take(CHOICES) {
                let mapping = Mapping(entries[index].load(Relaxed));
                if mapping.inside() == inside {
                    renew(&entries[index], mapping, minute);
                    return Some(port_at(index));
                }
                if mapping.idle_minutes(minute) > longest_idle {
                    longest_idle = mapping.idle_minutes(minute);
                    idlest = Some((index, mapping));
                }
            }
            let (index, old) = idlest?;
            let new = Mapping::new(inside, minute);
            // If another worker was faster, the search starts again.
            if entries[index].compare_exchange(old.0, new.0, Relaxed, Relaxed).is_ok() {
                return Some(port_at(index));
            }
        }
    }

    /// The inside socket that has a public port. Packets from outside do not keep a port open.
    pub fn inside(&self, protocol: u8, port: u16, minute: u16) -> Option<SocketAddrV4> {
        let index = port.checked_sub(*PUBLIC_PORTS.start())?;
        let mapping = Mapping(self.mappings_of(protocol)?[usize::from(index)].load(Relaxed));
        if mapping.idle_minutes(minute) <= IDLE_MINUTES { Some(mapping.inside()) } else { None }
    }

    /// Only a datagram's first fragment has its ports, so this keeps the host for the later ones. A fragment
    /// that overtakes the first is lost.
    pub fn note_datagram(&self, key: DatagramKey, host: Option<Ipv4Addr>) {
        let hash = self.hasher.hash_one(key);
        let entry = host.map_or(0, |host| hash >> 32 << 32 | u64::from(host.to_bits()));
        self.datagrams[hash as usize % DATAGRAMS].store(entry, Relaxed);
    }

    pub fn host_of_datagram(&self, key: DatagramKey) -> Option<Ipv4Addr> {
        let hash = self.hasher.hash_one(key);
        let entry = self.datagrams[hash as usize % DATAGRAMS].load(Relaxed);
        if entry >> 32 == hash >> 32 { Some(Ipv4Addr::from_bits(entry as u32)) } else { None }
    }
}
