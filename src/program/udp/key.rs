//! How the UDP sockets' program knows a kernel socket.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libbpf_rs::MapHandle;

use super::SharedMaps;

/// A kernel socket. The program ignores the scope and the flow of its addresses.
///
/// An *exclusive* socket has neither `SO_REUSEADDR` nor `SO_REUSEPORT`. It overlaps no other socket, so a
/// packet's own addresses tell whether it is for that one. In its key an IPv4 address is never mapped.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum SocketKey {
    /// An exclusive socket that has a particular address and no peer.
    Bound(SocketAddr),
    /// An exclusive socket that has a peer.
    Connected { local: SocketAddr, peer: SocketAddr },
    /// Any socket, as `getsockname`, `getpeername` and `SO_BINDTOIFINDEX` describe it. An IPv6 socket has
    /// IPv6 addresses, which may be IPv4-mapped.
    ///
    /// The sockets of an `SO_REUSEPORT` group all have the same key, whichever process they are in.
    Shared { local: SocketAddr, peer: Option<SocketAddr>, device: u32 },
}

impl SocketKey {
    /// The socket's map, and its key there. `None` if its ends differ in IP version, as no packet's do.
    pub(super) fn place_in(self, maps: &SharedMaps) -> Option<(&MapHandle, Vec<u8>)> {
        match self {
            Self::Bound(local) => tuple_place(maps, no_peer(local), local),
            Self::Connected { local, peer } => tuple_place(maps, peer, local),
            Self::Shared { local, peer, device } => {
                Some((&maps.shared_sockets, shared_key(local, peer, device)))
            }
        }
    }
}

fn no_peer(local: SocketAddr) -> SocketAddr {
    match local {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

/// The key is a `struct bpf_sock_tuple`, which has the order of a packet's headers.
fn tuple_place(
    maps: &SharedMaps,
    source: SocketAddr,
    destination: SocketAddr,
) -> Option<(&MapHandle, Vec<u8>)> {
    let (map, mut tuple) = match (source.ip(), destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            (&maps.tuples_ipv4, [from.octets(), to.octets()].concat())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            (&maps.tuples_ipv6, [from.octets(), to.octets()].concat())
        }
        _ => return None,
    };
    tuple.extend(source.port().to_be_bytes());
    tuple.extend(destination.port().to_be_bytes());
    Some((map, tuple))
}

/// The `struct shared_key` of `bpf/udp.h`.
fn shared_key(local: SocketAddr, peer: Option<SocketAddr>, device: u32) -> Vec<u8> {
    let local_words = address_words(local.ip());
    let mut peer_words = [0; 2];
    let mut peer_port = 0;
    if let Some(address) = peer
        && address.port() != 0
    {
        peer_words = address_words(address.ip());
        peer_port = address.port().to_be();
    }
    let ports = join(local.port().into(), peer_port.into());
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let family_and_device = join(family as u32, device);

    let words = [local_words, peer_words, [ports, family_and_device]];
    words.into_iter().flatten().flat_map(u64::to_ne_bytes).collect()
}

fn address_words(address: IpAddr) -> [u64; 2] {
    match address {
        IpAddr::V4(v4) => [join(u32::from_ne_bytes(v4.octets()), 0), 0],
        IpAddr::V6(v6) => {
            let octets = v6.octets();
            let (quarters, _) = octets.as_chunks();
            let quarter = |at: usize| u32::from_ne_bytes(quarters[at]);
            [join(quarter(0), quarter(1)), join(quarter(2), quarter(3))]
        }
    }
}

fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}
