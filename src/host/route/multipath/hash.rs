//! The hash by which the kernel spreads the host's own flows over next hops.

use std::hash::Hasher;
use std::net::IpAddr;

use crate::host::ip_version::IpVersion;
use crate::host::route::config::sysctl;
use crate::host::route::flow::Flow;

/// The bits of `fib_multipath_hash_fields`. The others are for the inside of a tunnel, and for the flow
/// label, which a socket's datagram gets only after it has been routed.
mod field {
    pub const SOURCE: u32 = 1;
    pub const DESTINATION: u32 = 1 << 1;
    pub const PROTOCOL: u32 = 1 << 2;
    pub const SOURCE_PORT: u32 = 1 << 4;
    pub const DESTINATION_PORT: u32 = 1 << 5;
    pub const ADDRESSES: u32 = SOURCE | DESTINATION;
    pub const PORTS: u32 = SOURCE_PORT | DESTINATION_PORT;
    pub const ALL: u32 = ADDRESSES | PROTOCOL | PORTS;
}

/// The values of `fib_multipath_hash_policy`.
mod policy {
    pub const LAYER_3: u8 = 0;
    pub const LAYER_4: u8 = 1;
    pub const INNER_LAYER_3: u8 = 2;
    pub const CUSTOM: u8 = 3;
}

/// Where the fields lie in the hashed part of the kernel's `struct flow_keys`. The rest of it is zero.
mod offset {
    pub const PROTOCOL: usize = 2;
    pub const PORTS: usize = 28;
    pub const ADDRESSES: usize = 36;
}

/// The kernel counts the padding at the end of that struct into the length, so zeros follow the addresses.
const PADDING: usize = 4;

/// The sysctls of one IP version that shape the hash.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::host::route) struct HashSettings {
    /// The `field` bits that the policy comes to.
    fields: u32,
    /// `None` if the kernel has no such sysctl. With 0, the kernel has drawn a secret one.
    pub(super) seed: Option<u32>,
    /// Whether `ip route get` hashes as for a forwarded packet, and so differently from a socket.
    pub(in crate::host::route) answers_differ_from_sockets: bool,
}

impl HashSettings {
    /// `None` if they are out of reach, or the policy is unknown.
    pub(in crate::host::route) fn read(version: IpVersion) -> Option<Self> {
        let directory = match version {
            IpVersion::V4 => "ipv4",
            IpVersion::V6 => "ipv6",
        };
        let policy = sysctl(&format!("{directory}/fib_multipath_hash_policy"))?;
        let fields = match (policy, version) {
            (policy::LAYER_3 | policy::INNER_LAYER_3, IpVersion::V4) => field::ADDRESSES,
            (policy::LAYER_3 | policy::INNER_LAYER_3, IpVersion::V6) => {
                field::ADDRESSES | field::PROTOCOL
            }
            (policy::LAYER_4, _) => field::ALL,
            (policy::CUSTOM, _) => sysctl(&format!("{directory}/fib_multipath_hash_fields"))?,
            _ => return None,
        };
        Some(Self {
            fields,
            // IPv6 uses this one too.
            seed: sysctl("ipv4/fib_multipath_hash_seed"),
            answers_differ_from_sockets: policy == policy::CUSTOM && version == IpVersion::V4,
        })
    }

    #[inline]
    fn has(&self, fields: u32) -> bool {
        self.fields & fields != 0
    }

    pub(super) fn has_destination(&self) -> bool {
        self.has(field::DESTINATION)
    }

    pub(super) fn has_destination_port(&self) -> bool {
        self.has(field::DESTINATION_PORT)
    }

    pub(super) fn has_ports(&self) -> bool {
        self.has(field::PORTS)
    }

    pub(super) fn has_known_seed(&self) -> bool {
        self.seed.is_some_and(|seed| seed != 0)
    }

    /// The 31 bits by which a socket's datagram gets its next hop. The seed must be known.
    #[inline]
    pub(super) fn for_socket(&self, flow: &Flow) -> u32 {
        self.of_fields(flow) >> 1
    }

    /// The 31 bits by which the kernel answers a question about `flow`. The seed must be known.
    pub(super) fn for_question(&self, flow: &Flow) -> u32 {
        if self.answers_differ_from_sockets {
            mix_with_no_inner_packet(self.of_fields(flow)) >> 1
        } else {
            self.for_socket(flow)
        }
    }

    fn of_fields(&self, flow: &Flow) -> u32 {
        let mut input = [0; offset::ADDRESSES + 32 + PADDING];
        if self.has(field::PROTOCOL) {
            input[offset::PROTOCOL] = flow.protocol;
        }

        // The kernel sorts each pair, so that both directions have one hash. It compares ports and IPv4
        // addresses as numbers in the machine's byte order, without converting them.
        let port = |field, port: u16| if self.has(field) { port.to_be() } else { 0 };
        let source_port = port(field::SOURCE_PORT, flow.source_port);
        let destination_port = port(field::DESTINATION_PORT, flow.destination_port);
        let ports = &mut input[offset::PORTS..];
        ports[..2].copy_from_slice(&source_port.min(destination_port).to_ne_bytes());
        ports[2..4].copy_from_slice(&source_port.max(destination_port).to_ne_bytes());

        let address = |field, address: Option<IpAddr>| match address {
            Some(IpAddr::V4(v4)) if self.has(field) => v4.to_bits().to_be().into(),
            Some(IpAddr::V6(v6)) if self.has(field) => v6.to_bits(),
            _ => 0,
        };
        let source = address(field::SOURCE, flow.source);
        let destination = address(field::DESTINATION, Some(flow.destination));
        let lower = source.min(destination);
        let higher = source.max(destination);
        let addresses = &mut input[offset::ADDRESSES..];
        let addresses_len = if flow.destination.is_ipv4() {
            addresses[..4].copy_from_slice(&(lower as u32).to_ne_bytes());
            addresses[4..8].copy_from_slice(&(higher as u32).to_ne_bytes());
            8
        } else {
            addresses[..16].copy_from_slice(&lower.to_be_bytes());
            addresses[16..32].copy_from_slice(&higher.to_be_bytes());
            32
        };

        let seed = u64::from(self.seed.unwrap_or(0));
        let key = seed << 32 | seed;
        #[expect(deprecated, reason = "its successor does not promise SipHash-2-4, or take a key")]
        let mut hasher = std::hash::SipHasher::new_with_keys(key, key);
        hasher.write(&input[..offset::ADDRESSES + addresses_len + PADDING]);
        hasher.finish() as u32
    }
}

/// Bob Jenkins's lookup3 hash of the two words `outer` and 0.
fn mix_with_no_inner_packet(outer: u32) -> u32 {
    const INITIAL: u32 = 0xdead_beef + 8;
    let mut words = [INITIAL.wrapping_add(outer), INITIAL, INITIAL];
    // Each round mixes a word into the next, starting with the second into the third.
    for (round, rotation) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let previous = words[(round + 1) % 3];
        let word = &mut words[(round + 2) % 3];
        *word = (*word ^ previous).wrapping_sub(previous.rotate_left(rotation));
    }
    words[2]
}
