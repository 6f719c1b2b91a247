//! Choosing a backend for each TCP or UDP packet. `lab/benches/load_balancer.rs` measures this code.

use etherparse::{EtherType, IpSlice};
use xskit::Packet;
use xskit::umem::Hints;

pub type Mac = [u8; 6];

const ETHERNET_LEN: usize = 14;
const TCP: u8 = 6;
const UDP: u8 = 17;
/// The connection table has this many buckets. A flow's hash chooses its bucket.
const BUCKETS: usize = 1 << 14;
const FLOWS_PER_BUCKET: usize = 4;

/// What tells one connection from another. An IPv4 pair takes only the first address word.
#[derive(Clone, Copy, Default, PartialEq)]
struct Flow {
    addresses: [u64; 4],
    ports: u32,
    ether_type: u16,
    protocol: u8,
}

impl Flow {
    /// Finds the flow by walking the packet's headers.
    #[inline]
    fn parse(packet: &[u8]) -> Option<Self> {
        let (ethernet, rest) = packet.split_first_chunk::<ETHERNET_LEN>()?;
        let ip = IpSlice::from_slice(rest).ok()?;
        let carried = ip.payload();
        // Only the first fragment has ports.
        if carried.fragmented {
            return None;
        }
        let ether_type = u16::from_be_bytes([ethernet[12], ethernet[13]]);
        Self::read(ether_type, rest, carried.ip_number.0, carried.payload)
    }

    /// Goes straight to the headers that the XDP program has found.
    #[inline]
    fn hinted(packet: &[u8], hints: &Hints) -> Option<Self> {
        let ip = packet.get(hints.network_offset?..)?;
        let transport = packet.get(hints.transport_offset?..)?;
        Self::read(hints.ether_type?, ip, hints.protocol?, transport)
    }

    #[inline]
    fn read(ether_type: u16, ip: &[u8], protocol: u8, transport: &[u8]) -> Option<Self> {
        let word = |offset: usize| {
            let bytes = ip.get(offset..)?.first_chunk()?;
            Some(u64::from_le_bytes(*bytes))
        };
        // The source and destination addresses start at byte 12 of IPv4, and at byte 8 of IPv6.
        let addresses = match EtherType(ether_type) {
            EtherType::IPV4 => [word(12)?, 0, 0, 0],
            EtherType::IPV6 => [word(8)?, word(16)?, word(24)?, word(32)?],
            _ => return None,
        };
        let ports = u32::from_le_bytes(*transport.first_chunk()?);
        if !matches!(protocol, TCP | UDP) {
            return None;
        }
        Some(Self { addresses, ports, ether_type, protocol })
    }

    /// Fast and unkeyed, so a hostile client can pick its backend.
    #[inline]
    fn hash(&self) -> u32 {
        let mix = |hash: u64, word: u64| {
            (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let mut hash = mix(0, self.ports.into());
        for word in self.addresses {
            hash = mix(hash, word);
        }
        // A product's high bits depend on the most input bits.
        (hash >> 32) as u32
    }
}

#[derive(Clone, Copy, Default)]
struct Connection {
    flow: Flow,
    backend: Mac,
    /// The balancer's count of packets when this flow last had one.
    last_seen: u64,
}

/// Sends each flow to one backend by rewriting its Ethernet addresses alone.
pub struct Balancer {
    backends: Vec<Mac>,
    /// Empty if stateless.
    connections: Vec<[Connection; FLOWS_PER_BUCKET]>,
    /// The packets that have been tracked, which serve as the table's clock.
    packets: u64,
    /// The flows that have been seen, which says whose turn it is to get a new flow.
    flows: usize,
}

impl Balancer {
    /// A stateless balancer picks by hash. One that tracks gives new flows to the backends in turn,
    /// and remembers each flow's backend. There must be at least one backend.
    pub fn new(backends: &[Mac], track: bool) -> Self {
        let buckets = if track { BUCKETS } else { 0 };
        let connections = vec![Default::default(); buckets];
        Self { backends: backends.to_vec(), connections, packets: 0, flows: 0 }
    }

    /// Readdresses `packet`, or says false if it is not whole TCP or UDP.
    #[inline]
    pub fn forward(&mut self, packet: &mut Packet<'_>) -> bool {
        let Some(backend) = self.choose(packet, &packet.hints()) else { return false };
        // The packet was addressed to us, so its old destination becomes its source.
        packet.copy_within(..6, 6);
        packet[..6].copy_from_slice(&backend);
        true
    }

    /// Works out for itself whatever the hints leave out.
    #[inline]
    fn choose(&mut self, packet: &[u8], hints: &Hints) -> Option<Mac> {
        let flow = || Flow::hinted(packet, hints).or_else(|| Flow::parse(packet));
        if !self.connections.is_empty() {
            let flow = flow()?;
            let hash = hints.hash.unwrap_or_else(|| flow.hash());
            return Some(self.track(flow, hash));
        }
        // With the NIC's hash, a stateless balancer need not read the packet at all.
        let hash = match (hints.hash, hints.protocol, hints.transport_offset) {
            (Some(hash), Some(TCP | UDP), Some(_)) => hash,
            _ => flow()?.hash(),
        };
        Some(self.backends[scale(hash, self.backends.len())])
    }

    /// A full bucket forgets the flow that has been quiet for longest.
    #[inline]
    fn track(&mut self, flow: Flow, hash: u32) -> Mac {
        self.packets += 1;
        let bucket = &mut self.connections[scale(hash, BUCKETS)];
        for known in bucket.iter_mut() {
            if known.flow == flow {
                known.last_seen = self.packets;
                return known.backend;
            }
        }

        let mut oldest = 0;
        for slot in 1..FLOWS_PER_BUCKET {
            if bucket[slot].last_seen < bucket[oldest].last_seen {
                oldest = slot;
            }
        }
        let backend = self.backends[self.flows % self.backends.len()];
        self.flows += 1;
        bucket[oldest] = Connection { flow, backend, last_seen: self.packets };
        backend
    }
}

/// Maps `hash` to a number below `count`, by its high bits. A NIC picks the queue by the low bits, so
/// those hardly vary within a queue.
#[inline]
fn scale(hash: u32, count: usize) -> usize {
    ((u64::from(hash) * count as u64) >> 32) as usize
}
