//! Asking the kernel about the UDP sockets of a network namespace, as `ss` does. It needs no capability.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::fields::u32_at;
use super::ip_version::IpVersion;
use super::links::parse_address;
use crate::sys::netlink::{Message, Requester, attribute_u64};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_REQ_BYTECODE: u16 = 1;
const INET_DIAG_CGROUP_ID: u16 = 21;
/// The length of `struct inet_diag_req_v2`, and where its `struct inet_diag_sockid` begins.
const REQUEST_LEN: usize = 56;
const REQUEST_ID: usize = 8;
/// The length of `struct inet_diag_msg`, which ends with the inode number, and where its id begins.
const ANSWER_LEN: usize = 72;
const ANSWER_ID: usize = 4;
/// The offsets in `struct inet_diag_sockid`.
const SOURCE_PORT: usize = 0;
const DESTINATION_PORT: usize = 2;
const SOURCE: usize = 4;
const DESTINATION: usize = 20;
const DEVICE: usize = 36;
const COOKIE: usize = 40;
/// A UDP socket that is not connected is in the state `TCP_CLOSE`.
const UNCONNECTED_STATE: u32 = 1 << 7;

/// What the kernel says of one socket.
#[derive(Clone, Copy, Debug)]
pub(super) struct SocketReport {
    pub(super) inode: u64,
    pub(super) local: SocketAddr,
    pub(super) peer: Option<SocketAddr>,
    /// The index of the interface that it is bound to, or 0.
    pub(super) device: u32,
    pub(super) cgroup_id: Option<u64>,
}

/// One netlink socket. Its requests fail with `ENOENT` if the kernel lacks `udp_diag`.
#[derive(Debug)]
pub(super) struct SockDiag(Requester);

impl SockDiag {
    /// In this thread's network namespace.
    pub(super) fn new() -> io::Result<Self> {
        Requester::new(NETLINK_SOCK_DIAG).map(Self)
    }

    /// Shows `each` the sockets of one family on `ports`, which must be in order and not empty. The
    /// kernel goes through every UDP socket for this, and tries each on the ranges in turn.
    pub(super) fn list(
        &mut self,
        family: IpVersion,
        ports: &[RangeInclusive<u16>],
        unconnected_only: bool,
        mut each: impl FnMut(SocketReport),
    ) -> io::Result<()> {
        let states = if unconnected_only { UNCONNECTED_STATE } else { u32::MAX };
        let mut request = request(family, states).to_vec();
        if let [only] = ports
            && only.start() == only.end()
        {
            request[REQUEST_ID + SOURCE_PORT..][..2].copy_from_slice(&only.start().to_be_bytes());
        } else {
            let bytecode = port_filter(ports);
            request.extend((4 + bytecode.len() as u16).to_ne_bytes());
            request.extend(INET_DIAG_REQ_BYTECODE.to_ne_bytes());
            request.extend(bytecode);
        }
        self.0.dump(SOCK_DIAG_BY_FAMILY, &request, |message| {
            if let Some(report) = SocketReport::parse(message) {
                each(report);
            }
        })
    }

    /// The socket that would get a datagram from `peer` to `local` on the interface `device`. The kernel
    /// finds it in a hash table. Both addresses must be of one version, and not IPv4-mapped.
    pub(super) fn look_up(
        &mut self,
        local: SocketAddr,
        peer: SocketAddr,
        device: u32,
    ) -> Option<SocketReport> {
        let mut request = request(IpVersion::of(local.ip()), u32::MAX);
        let id = &mut request[REQUEST_ID..];
        // Unlike everywhere else in sock_diag, the source here is that of the datagram.
        id[SOURCE_PORT..][..2].copy_from_slice(&peer.port().to_be_bytes());
        id[DESTINATION_PORT..][..2].copy_from_slice(&local.port().to_be_bytes());
        write_address(&mut id[SOURCE..], peer.ip());
        write_address(&mut id[DESTINATION..], local.ip());
        id[DEVICE..][..4].copy_from_slice(&device.to_ne_bytes());
        // `INET_DIAG_NOCOOKIE`.
        id[COOKIE..].fill(u8::MAX);
        let mut report = None;
        let keep = |message: Message<'_>| report = SocketReport::parse(message);
        self.0.get(SOCK_DIAG_BY_FAMILY, &request, keep).ok()?;
        report
    }
}

impl SocketReport {
    fn parse(message: Message<'_>) -> Option<Self> {
        let (header, attributes) = message.body.split_first_chunk::<ANSWER_LEN>()?;
        let family = IpVersion::of_family(header[0])?;
        let address_len = if family == IpVersion::V4 { 4 } else { 16 };
        let id = &header[ANSWER_ID..];
        let end_at = |address_offset: usize, port_offset: usize| {
            let address = parse_address(&id[address_offset..][..address_len])?;
            let port = u16::from_be_bytes(*id[port_offset..].first_chunk()?);
            Some(SocketAddr::new(address, port))
        };
        Some(Self {
            inode: u32_at(header, ANSWER_LEN - 4)?.into(),
            local: end_at(SOURCE, SOURCE_PORT)?,
            peer: end_at(DESTINATION, DESTINATION_PORT).filter(|peer| peer.port() != 0),
            device: u32_at(id, DEVICE)?,
            cgroup_id: attribute_u64(attributes, INET_DIAG_CGROUP_ID),
        })
    }
}

fn request(family: IpVersion, states: u32) -> [u8; REQUEST_LEN] {
    let mut request = [0; REQUEST_LEN];
    request[0] = family.family();
    request[1] = libc::IPPROTO_UDP as u8;
    request[4..8].copy_from_slice(&states.to_ne_bytes());
    request
}

fn write_address(field: &mut [u8], address: IpAddr) {
    match address {
        IpAddr::V4(v4) => field[..4].copy_from_slice(&v4.octets()),
        IpAddr::V6(v6) => field[..16].copy_from_slice(&v6.octets()),
    }
}

/// A program of `struct inet_diag_bc_op` that accepts the sockets on `ports`.
///
/// An operation says how many bytes to go forward if it holds, and how many if not. A jump to the end
/// accepts the socket, and a jump to four bytes beyond rejects it.
fn port_filter(ports: &[RangeInclusive<u16>]) -> Vec<u8> {
    const JUMP: u8 = 1;
    const PORT_AT_LEAST: u8 = 2;
    const PORT_AT_MOST: u8 = 3;
    const BYTES_FOR_EACH_RANGE: usize = 20;
    let mut bytecode = Vec::new();
    let mut add = |code: u8, if_true: u8, if_false: u16| {
        bytecode.extend([code, if_true]);
        bytecode.extend(if_false.to_ne_bytes());
    };
    for (index, range) in ports.iter().enumerate() {
        let to_end = ((ports.len() - index) * BYTES_FOR_EACH_RANGE) as u16;
        let is_last = index + 1 == ports.len();
        // A comparison has its port in the place of a second operation.
        add(PORT_AT_LEAST, 8, to_end + 4);
        add(0, 0, *range.start());
        add(PORT_AT_MOST, 8, if is_last { 16 } else { 12 });
        add(0, 0, *range.end());
        // A jump never holds.
        add(JUMP, 4, to_end - 16);
    }
    bytecode
}
