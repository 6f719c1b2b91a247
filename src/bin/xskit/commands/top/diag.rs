//! Reading sockets with `sock_diag`, which needs no capability, and tells nothing of their rings' indices.

use std::collections::HashMap;
use std::path::PathBuf;
use std::{fs, io};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use netlink_sys::{Socket, SocketAddr};

use super::survey::SocketSample;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// `XDP_SHOW_INFO`, `XDP_SHOW_RING_CFG`, `XDP_SHOW_UMEM` and `XDP_SHOW_STATS`.
const SHOW: u32 = 0b1_0111;
/// The length of `struct xdp_diag_msg`.
const HEADER: usize = 16;

// The kinds of attribute in a reply.
const XDP_DIAG_INFO: u16 = 1;
const XDP_DIAG_RX_RING: u16 = 3;
const XDP_DIAG_TX_RING: u16 = 4;
const XDP_DIAG_UMEM: u16 = 5;
const XDP_DIAG_UMEM_FILL_RING: u16 = 6;
const XDP_DIAG_UMEM_COMPLETION_RING: u16 = 7;
const XDP_DIAG_STATS: u16 = 9;

/// A netlink header of 16 bytes, and a `struct xdp_diag_req`.
fn request() -> Vec<u8> {
    let mut bytes = vec![0; 36];
    bytes[16] = libc::AF_XDP as u8;
    bytes[24..28].copy_from_slice(&SHOW.to_ne_bytes());
    let mut request = NetlinkBuffer::new(bytes);
    request.set_length(36);
    request.set_message_type(SOCK_DIAG_BY_FAMILY);
    request.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
    request.into_inner()
}

/// It fails with `NotFound` on a kernel without `CONFIG_XDP_SOCKETS_DIAG`.
pub fn read() -> io::Result<Vec<SocketSample>> {
    let socket = Socket::new(NETLINK_SOCK_DIAG)?;
    socket.send_to(&request(), &SocketAddr::new(0, 0), 0)?;
    let mut samples = Vec::new();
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
            let sample = parse(body);
            let is_bound = sample.ifindex != 0;
            if is_bound {
                samples.push(sample);
            }
            let next = (message.length() as usize).next_multiple_of(4);
            rest = rest.get(next..).unwrap_or_default();
        }
    }
}

/// The `u32` with the index `at`. What an older kernel leaves out is 0.
fn word(bytes: &[u8], at: usize) -> u32 {
    bytes.as_chunks().0.get(at).copied().map_or(0, u32::from_ne_bytes)
}

fn parse(body: &[u8]) -> SocketSample {
    let mut sample = SocketSample { inode: word(body, 1).into(), ..SocketSample::default() };
    let attributes = NlasIterator::new(body.get(HEADER..).unwrap_or_default());
    for attribute in attributes.map_while(Result::ok) {
        let value = attribute.value();
        let count = |at: usize| value.as_chunks().0.get(at).copied().map_or(0, u64::from_ne_bytes);
        match attribute.kind() {
            XDP_DIAG_INFO => {
                sample.ifindex = word(value, 0);
                sample.queue = word(value, 1);
            }
            XDP_DIAG_RX_RING => sample.rings[0].size = word(value, 0),
            XDP_DIAG_TX_RING => sample.rings[1].size = word(value, 0),
            XDP_DIAG_UMEM_FILL_RING => sample.rings[2].size = word(value, 0),
            XDP_DIAG_UMEM_COMPLETION_RING => sample.rings[3].size = word(value, 0),
            // `XDP_DU_F_ZEROCOPY`, in the flags.
            XDP_DIAG_UMEM => sample.is_zero_copy = word(value, 8) & 1 != 0,
            XDP_DIAG_STATS => {
                let [rx_dropped, rx_invalid, rx_ring_full, fill_empty, tx_invalid] =
                    std::array::from_fn(count);
                sample.drops = [rx_ring_full, rx_dropped, rx_invalid, tx_invalid];
                sample.fill_empty = fill_empty;
            }
            _ => {}
        }
    }
    sample
}

/// Looks for the sockets among the descriptors of those processes that this one may look at.
fn with_processes(mut samples: Vec<SocketSample>) -> Vec<SocketSample> {
    let mut by_link = HashMap::new();
    for sample in &mut samples {
        by_link.insert(PathBuf::from(format!("socket:[{}]", sample.inode)), sample);
    }
    for entry in readable_entries("/proc") {
        let Ok(process) = entry.file_name().to_string_lossy().parse::<u32>() else { continue };
        for descriptor in readable_entries(&format!("/proc/{process}/fd")) {
            if let Ok(link) = fs::read_link(descriptor.path())
                && let Some(sample) = by_link.get_mut(&link)
            {
                sample.processes.push(process);
            }
        }
    }
    samples
}

fn readable_entries(directory: &str) -> Vec<fs::DirEntry> {
    match fs::read_dir(directory) {
        Ok(entries) => entries.flatten().collect(),
        Err(_) => Vec::new(),
    }
}
