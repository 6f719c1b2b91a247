//! Copying a table of legacy iptables out of the kernel.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use rustix::net::{AddressFamily, SocketType};

use super::sock;

/// IPv4 and IPv6 give their options the same numbers.
const SO_GET_INFO: i32 = 64;
const SO_GET_ENTRIES: i32 = 65;
const NAME_LEN: usize = 32;
const HOOKS: usize = 5;
/// The length of `struct ipt_getinfo`.
const INFO_LEN: usize = 84;

#[derive(Debug, PartialEq)]
pub(crate) struct Table {
    /// The number of each hook that it has, and the offset of that chain's first entry.
    pub(crate) hooks: Vec<(usize, usize)>,
    pub(crate) entry_count: usize,
    pub(crate) entries: Vec<u8>,
}

/// `None` if the kernel has no such table. It needs `CAP_NET_ADMIN`.
pub(crate) fn read(is_ipv6: bool, name: &str) -> io::Result<Option<Table>> {
    let family = if is_ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let level = if is_ipv6 { libc::IPPROTO_IPV6 } else { libc::IPPROTO_IP };
    let socket = sock::open(family, SocketType::DGRAM)?;
    let request = |len| {
        let mut bytes = name.as_bytes().to_vec();
        bytes.resize(len, 0);
        bytes
    };
    // It fails with `EAGAIN` if the table is replaced between the two calls.
    for _ in 0..10 {
        let mut info = request(INFO_LEN);
        match exchange(&socket, level, SO_GET_INFO, &mut info) {
            Err(Errno::ENOENT) => return Ok(None),
            result => result?,
        }
        // After the name come words: a mask of the hooks, the first entry of each hook, the last entry of
        // each, the number of entries, and their size.
        let (words, _) = info[NAME_LEN..].as_chunks();
        let word = |index: usize| u32::from_ne_bytes(words[index]) as usize;
        let mut hooks = Vec::new();
        for hook in 0..HOOKS {
            if word(0) & (1 << hook) != 0 {
                hooks.push((hook, word(1 + hook)));
            }
        }
        let entry_count = word(1 + 2 * HOOKS);
        let size = word(2 + 2 * HOOKS);

        // `struct ipt_get_entries` has the name and the size, and then the entries.
        let header_len = (NAME_LEN + 4).next_multiple_of(align_of::<u64>());
        let mut bytes = request(header_len + size);
        bytes[NAME_LEN..][..4].copy_from_slice(&(size as u32).to_ne_bytes());
        match exchange(&socket, level, SO_GET_ENTRIES, &mut bytes) {
            Err(Errno::EAGAIN) => continue,
            result => result?,
        }
        return Ok(Some(Table { hooks, entry_count, entries: bytes.split_off(header_len) }));
    }
    Err(Errno::EAGAIN.into())
}

/// Overwrites the request in `bytes` with its answer.
fn exchange(socket: &OwnedFd, level: i32, option: i32, bytes: &mut [u8]) -> nix::Result<()> {
    let mut len = bytes.len() as libc::socklen_t;
    // SAFETY: `bytes` is readable and writable for `len` bytes, and these two options hold no address.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, bytes.as_mut_ptr().cast(), &raw mut len)
    };
    Errno::result(status).map(drop)
}
