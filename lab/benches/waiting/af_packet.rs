//! A `TPACKET_V3` receive ring, with the shortest timeout that it has.

#![expect(unsafe_code, reason = "no safe crate maps this ring")]

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

use crate::servers::TICK;

const BLOCK: usize = 1 << 16;
const BLOCKS: usize = 64;
const FRAME: usize = 2048;

pub struct PacketRing {
    socket: OwnedFd,
    memory: *mut u8,
    /// The block that the kernel hands over next.
    next: usize,
}

fn set_option<T>(socket: &OwnedFd, name: i32, value: T) {
    let value = (&raw const value).cast();
    let len = size_of::<T>() as u32;
    // SAFETY: the value is as long as stated.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, name, value, len) };
    assert_eq!(status, 0);
}

impl PacketRing {
    /// It hears every interface of the namespace, where only one has traffic.
    pub fn open() -> Self {
        let flags = SockFlag::SOCK_CLOEXEC;
        let socket =
            socket(AddressFamily::Packet, SockType::Raw, flags, SockProtocol::EthIp).unwrap();
        set_option(&socket, libc::PACKET_VERSION, libc::tpacket_versions::TPACKET_V3);
        let request = libc::tpacket_req3 {
            tp_block_size: BLOCK as u32,
            tp_block_nr: BLOCKS as u32,
            tp_frame_size: FRAME as u32,
            tp_frame_nr: (BLOCKS * BLOCK / FRAME) as u32,
            tp_retire_blk_tov: 1,
            tp_sizeof_priv: 0,
            tp_feature_req_word: 0,
        };
        set_option(&socket, libc::PACKET_RX_RING, request);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let fd = socket.as_raw_fd();
        // SAFETY: this makes a new mapping.
        let memory = unsafe {
            libc::mmap(std::ptr::null_mut(), BLOCKS * BLOCK, access, libc::MAP_SHARED, fd, 0)
        };
        assert_ne!(memory, libc::MAP_FAILED);
        Self { socket, memory: memory.cast(), next: 0 }
    }

    /// Shows the packets of one block to `read`, or else waits a while for one.
    pub fn next_block(&mut self, read: impl FnOnce(&mut dyn Iterator<Item = &[u8]>)) {
        // SAFETY: the block lies in the mapping. The kernel leaves it alone while its status says that
        // it is ours, and the offsets that it wrote stay within it.
        unsafe {
            let block = self.memory.add(self.next * BLOCK);
            let header = &raw mut (*block.cast::<libc::tpacket_block_desc>()).hdr.bh1;
            let status = AtomicU32::from_ptr(&raw mut (*header).block_status);
            if status.load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
                let mut fds = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
                ppoll(&mut fds, Some(TICK.into()), None).unwrap();
                return;
            }
            let mut at = block.add((*header).offset_to_first_pkt as usize);
            read(&mut (0..(*header).num_pkts).map(|_| {
                let frame = &*at.cast::<libc::tpacket3_hdr>();
                let start = at.add(frame.tp_mac.into());
                at = at.add(frame.tp_next_offset as usize);
                std::slice::from_raw_parts(start, frame.tp_snaplen as usize)
            }));
            status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
        }
        self.next = (self.next + 1) % BLOCKS;
    }
}

impl Drop for PacketRing {
    fn drop(&mut self) {
        // SAFETY: nothing is borrowed from the mapping any more.
        unsafe { libc::munmap(self.memory.cast(), BLOCKS * BLOCK) };
    }
}
