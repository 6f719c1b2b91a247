//! Finding the sockets that share a port through `SO_REUSEADDR` or `SO_REUSEPORT`, whoever owns them.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use super::ip_version::IpVersion;
use super::sock_diag::SockDiag;
use crate::lock::Lock;

/// The kernel tries every socket on each range in turn. With more ranges, that would take longer than
/// hearing of some sockets that were not asked for.
const MOST_RANGES: usize = 64;

/// Lists the UDP sockets of one network namespace. It needs no capability.
#[derive(Debug)]
pub(crate) struct BoundSockets(Lock<SockDiag>);

/// A UDP socket of any process. Its addresses are as `getsockname` and `getpeername` give them, but
/// have no scope id and no flow info.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct BoundSocket {
    /// As `fstat` gives it.
    pub(crate) inode: u64,
    pub(crate) local: SocketAddr,
    pub(crate) peer: Option<SocketAddr>,
    /// The index of the interface that it is bound to, or 0.
    pub(crate) device: u32,
}

impl BoundSockets {
    /// For this thread's network namespace.
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(Lock::new(SockDiag::new()?)))
    }

    /// The sockets of both families on `ports`. It fails if the kernel lacks `udp_diag`.
    ///
    /// The kernel passes over every UDP socket of the host for each call, so ask for many ports at once.
    pub(crate) fn on_ports(
        &self,
        ports: &[u16],
        unconnected_only: bool,
    ) -> io::Result<Vec<BoundSocket>> {
        if ports.is_empty() {
            return Ok(Vec::new());
        }
        let mut ports = ports.to_vec();
        ports.sort_unstable();
        let ranges = covering_ranges(&ports);
        let mut sockets = Vec::new();
        let mut sock_diag = self.0.lock();
        for family in IpVersion::BOTH {
            sock_diag.list(family, &ranges, unconnected_only, |report| {
                if ports.binary_search(&report.local.port()).is_ok() {
                    sockets.push(BoundSocket {
                        inode: report.inode,
                        local: report.local,
                        peer: report.peer,
                        device: report.device,
                    });
                }
            })?;
        }
        Ok(sockets)
    }
}

/// At most [`MOST_RANGES`] ranges that have all of the sorted `ports`, and the fewest others.
fn covering_ranges(ports: &[u16]) -> Vec<RangeInclusive<u16>> {
    let gap_before = |index: usize| ports[index] - ports[index - 1];
    let mut starts: Vec<_> = (1..ports.len()).filter(|&index| gap_before(index) > 1).collect();
    starts.sort_unstable_by_key(|&index| std::cmp::Reverse(gap_before(index)));
    starts.truncate(MOST_RANGES - 1);
    starts.extend([0, ports.len()]);
    starts.sort_unstable();
    starts.windows(2).map(|pair| ports[pair[0]]..=ports[pair[1] - 1]).collect()
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use nix::sys::stat::fstat;
    use socket2::{Domain, SockRef, Socket, Type};

    use super::*;
    use crate::host::in_new_namespace;

    fn bind_shared(address: &str) -> UdpSocket {
        let address: SocketAddr = address.parse().unwrap();
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None).unwrap();
        socket.set_reuse_port(true).unwrap();
        socket.bind(&address.into()).unwrap();
        socket.into()
    }

    fn describe(socket: &UdpSocket) -> BoundSocket {
        let device = SockRef::from(socket).device_index_v4().unwrap();
        BoundSocket {
            inode: crate::sys::sock::inode(&fstat(socket).unwrap()),
            local: socket.local_addr().unwrap(),
            peer: socket.peer_addr().ok(),
            device: device.map_or(0, u32::from),
        }
    }

    #[test]
    fn it_lists_the_sockets_on_the_ports_as_they_describe_themselves() {
        in_new_namespace(|| {
            let addresses = ["0.0.0.0", "127.0.0.1", "[::]", "[::1]", "[::ffff:127.0.0.1]"];
            let mut rng = fastrand::Rng::with_seed(1);
            let mut sockets = vec![bind_shared("0.0.0.0:65535"), bind_shared("[::]:1")];
            for _ in 0..400 {
                let address = rng.choice(addresses).unwrap();
                let socket = bind_shared(&format!("{address}:{}", rng.u16(2000..2400)));
                if rng.bool() {
                    socket.connect((socket.local_addr().unwrap().ip(), 9)).unwrap();
                }
                if rng.bool() {
                    SockRef::from(&socket).bind_device(Some(b"lo")).unwrap();
                }
                sockets.push(socket);
            }
            crate::sys::capabilities::drop_all().unwrap();

            let bound = BoundSockets::new().unwrap();
            for count in [0, 1, 1, 1, 2, 3, 10, 100, 200, 5000] {
                let mut ports: Vec<_> = (0..count).map(|_| rng.u16(2000..2400)).collect();
                if count > 2 {
                    ports.extend([u16::MAX, 1]);
                }
                for unconnected_only in [false, true] {
                    let mut expected: Vec<_> = sockets.iter().map(describe).collect();
                    expected.retain(|socket| ports.contains(&socket.local.port()));
                    expected.retain(|socket| !unconnected_only || socket.peer.is_none());
                    expected.sort_by_key(|socket| socket.inode);
                    let mut found = bound.on_ports(&ports, unconnected_only).unwrap();
                    found.sort_by_key(|socket| socket.inode);
                    assert_eq!(found, expected, "{ports:?}");
                }
            }
        });
    }

    #[test]
    fn the_kernel_leaves_out_the_sockets_between_the_ranges() {
        in_new_namespace(|| {
            let _sockets: Vec<_> =
                (10..20).map(|port| bind_shared(&format!("0.0.0.0:{port}"))).collect();
            let ranges = covering_ranges(&[11, 12, 12, 15, 18]);
            let mut ports = Vec::new();
            let note =
                |report: crate::host::sock_diag::SocketReport| ports.push(report.local.port());
            SockDiag::new().unwrap().list(IpVersion::V4, &ranges, false, note).unwrap();
            ports.sort_unstable();
            assert_eq!(ports, [11, 12, 15, 18]);
        });
    }
}
