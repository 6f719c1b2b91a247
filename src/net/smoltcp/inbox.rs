//! A received batch, handed to smoltcp one packet at a time.

use smoltcp::phy;

use crate::error::Result;
use crate::socket::Socket;
use crate::umem::Batch;

/// The most packets that are taken from an RX ring at once.
const BATCH: usize = 64;

#[derive(Debug)]
pub(super) struct Inbox {
    batch: Batch,
    /// How many packets at the front smoltcp has had.
    taken: usize,
    /// Whether the driver delivers unfinished checksums, which smoltcp would take for bad ones.
    finishes_checksums: bool,
}

impl Inbox {
    pub(super) fn new(socket: &Socket, finishes_checksums: bool) -> Self {
        Self { batch: socket.batch(BATCH), taken: 0, finishes_checksums }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.taken == self.batch.len()
    }

    /// Gives back the frames of an inbox that is used up.
    pub(super) fn recycle(&mut self, socket: &mut Socket) -> Result<()> {
        if self.is_empty() && self.taken > 0 {
            socket.recycle(&mut self.batch)?;
            self.taken = 0;
        }
        Ok(())
    }

    /// Fills an empty inbox with what waits.
    pub(super) fn fetch(&mut self, socket: &mut Socket) -> Result<()> {
        if self.is_empty() {
            socket.try_recv(&mut self.batch)?;
            if self.finishes_checksums {
                for packet in self.batch.iter_mut() {
                    crate::packet::finish_checksum([packet]);
                }
            }
        }
        Ok(())
    }

    pub(super) fn take(&mut self) -> Option<RxToken<'_>> {
        let packet = self.batch.get(self.taken)?;
        self.taken += 1;
        Some(RxToken { packet })
    }
}

/// A received packet, lent in its frame. Dropping the token discards the packet.
#[derive(Debug)]
pub struct RxToken<'a> {
    packet: &'a [u8],
}

impl phy::RxToken for RxToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.packet)
    }
}
