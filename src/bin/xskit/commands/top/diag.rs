//! Reading sockets with `sock_diag`, which needs no capability, and tells nothing of their rings' indices.

use std::collections::HashMap;
use std::{fs, io};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_SOCK_DIAG};

use super::sample::Sample;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// `XDP_SHOW_INFO`, `XDP_SHOW_RING_CFG`, `XDP_SHOW_UMEM` and `XDP_SHOW_STATS`.
const SHOW: u32 = 0b1_0111;
/// The length of `struct xdp_diag_msg`.
const HEADER: usize = 16;

/// It fails with `NotFound` on a kernel without `CONFIG_XDP_SOCKETS_DIAG`.
pub fn read() -> io::Result<Vec<Sample>> {
    // `struct xdp_diag_req`, after the netlink header.
    let mut request = NetlinkBuffer::new(
        [&[0; 16][..], &[libc::AF_XDP as u8], &[0; 7], &SHOW.to_ne_bytes(), &[0; 8]].concat(),
    );
    request.set_length(36);
    request.set_message_type(SOCK_DIAG_BY_FAMILY);
    request.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
    let (socket, mut samples) = (Socket::new(NETLINK_SOCK_DIAG)?, Vec::new());
    socket.send_to(&request.into_inner(), &SocketAddr::new(0, 0), 0)?;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while let Ok(message) = NetlinkBuffer::new_checked(rest) {
            let body = message.payload();
            if let NLMSG_DONE | NLMSG_ERROR = message.message_type() {
                return match word(body, 0).cast_signed() {
                    0 => Ok(with_processes(samples)),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            samples.extend(Some(parse(body)).filter(|sample| sample.ifindex != 0));
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// What an older kernel leaves out is 0.
fn word(bytes: &[u8], at: usize) -> u32 {
    bytes.as_chunks().0.get(at).copied().map_or(0, u32::from_ne_bytes)
}

fn parse(body: &[u8]) -> Sample {
    let mut sample = Sample { inode: word(body, 1).into(), ..Sample::default() };
    for attribute in NlasIterator::new(body.get(HEADER..).unwrap_or_default()).map_while(Result::ok)
    {
        let value = attribute.value();
        let count = |at: usize| value.as_chunks().0.get(at).copied().map_or(0, u64::from_ne_bytes);
        // The kinds are `XDP_DIAG_*`.
        match attribute.kind() {
            1 => (sample.ifindex, sample.queue) = (word(value, 0), word(value, 1)),
            kind @ (3 | 4) => sample.rings[usize::from(kind) - 3].size = word(value, 0),
            5 => sample.is_zero_copy = word(value, 8) & 1 != 0,
            kind @ (6 | 7) => sample.rings[usize::from(kind) - 4].size = word(value, 0),
            9 => (sample.drops, sample.fill_empty) = ([2, 0, 1, 4].map(count), count(3)),
            _ => {}
        }
    }
    sample
}

/// Looks for the sockets among the descriptors of those processes that this one may look at.
fn with_processes(mut samples: Vec<Sample>) -> Vec<Sample> {
    let mut by_link: HashMap<_, _> =
        samples.iter_mut().map(|it| (format!("socket:[{}]", it.inode), it)).collect();
    let entries = |path: String| fs::read_dir(path).into_iter().flatten().flatten();
    for process in
        entries("/proc".into()).filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok())
    {
        for link in entries(format!("/proc/{process}/fd"))
            .filter_map(|entry| fs::read_link(entry.path()).ok())
        {
            by_link
                .get_mut(&*link.to_string_lossy())
                .into_iter()
                .for_each(|it| it.processes.push(process));
        }
    }
    samples
}
