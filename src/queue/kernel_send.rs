//! Sending past a socket's TX ring, where that would lose the packets.
//!
//! That is so on a queue that only receives. It is also so on a bond's member that the bond does not
//! use, where the switch could even learn the wrong port. Each packet is then copied through the
//! interface's ordinary path, or the bond's.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::errno::Errno;

use crate::error::Result;
use crate::sys::packet_socket::PacketSocket;
use crate::umem::{Batch, Framing, TxOffloads};

/// More than any socket's `max_tx_pieces`.
const MAX_PIECES: usize = 32;

/// An interface that was bound in the place of its bond.
#[derive(Debug)]
pub(crate) struct BondMember {
    /// Whether the bond uses this member just now. The port keeps it up to date.
    pub(crate) is_active: AtomicBool,
    /// Sends through the bond while the member is idle.
    pub(crate) bond: Arc<PacketSocket>,
}

impl BondMember {
    pub(super) fn is_idle(&self) -> bool {
        !self.is_active.load(Relaxed)
    }
}

/// Sends packets of up to `max_pieces` from the front of `batch`, and frees their frames. It says how
/// many, and how many of those the interface dropped. `observe` sees each at the front, and its pieces.
#[cold]
pub(super) fn send<F: Framing>(
    via: &PacketSocket,
    batch: &mut Batch<F>,
    max_pieces: usize,
    observe: impl Fn(&Batch<F>, usize),
) -> Result<(usize, u64)> {
    // Checksums are computed here, and other requests come to nothing.
    let offloads = TxOffloads { checksum: false, timestamp: true, launch_time: true };
    let mut sent = 0;
    let mut dropped = 0;
    while !batch.is_empty() {
        let packet = batch.pieces_of_packet_at(0);
        if packet.len() > max_pieces.min(MAX_PIECES) {
            break;
        }
        if batch.region().layout.has_tx_metadata() {
            match batch.write_request(packet.clone(), offloads) {
                Err(error) if sent == 0 => return Err(error),
                Err(_) => break,
                Ok(()) => batch.withdraw_first_request(),
            }
        }
        let mut pieces = [IoSlice::new(&[]); MAX_PIECES];
        for (slice, bytes) in pieces.iter_mut().zip(batch.packets().take(1).flatten()) {
            *slice = IoSlice::new(bytes);
        }
        match via.send(&pieces[..packet.len()]) {
            Ok(()) => {}
            Err(Errno::EAGAIN | Errno::EINTR) => break,
            Err(_) => dropped += 1,
        }
        observe(batch, packet.len());
        batch.drop_pieces(packet);
        sent += 1;
    }
    Ok((sent, dropped))
}

/// On an idle member, drops the broadcasts and multicasts, which the active member gets too. It says how
/// many frames they had.
#[cold]
pub(super) fn drop_repeats<F: Framing>(batch: &mut Batch<F>) -> usize {
    let before = batch.frames();
    // The lowest bit of a MAC address's first byte marks a group.
    batch.retain_by_first_byte(|destination| destination & 1 == 0);
    before - batch.frames()
}
