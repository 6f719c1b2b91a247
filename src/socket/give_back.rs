//! Handing packets to the kernel's stack.

use std::io::{self, IoSlice};

use super::direction::Receives;
use super::state::Socket;
use crate::error::{Error, ErrorKind, Fixed, Result};
use crate::packet::{ETHERNET_LEN, MACS_LEN, finish_checksum};
use crate::program::GiveBack;
use crate::umem::{Batch, Framing, Iter, VlanTag};

const OPERATION: &str = "give packets back";
/// Enough for a tag and 64 KiB in the smallest frames.
const MOST_PIECES: usize = 64;

const NOT_PREPARED: Fixed = Fixed {
    kind: ErrorKind::InvalidInput,
    operation: OPERATION,
    reason: "the socket's port was not opened for that",
    remedy: "open it with `PortBuilder::give_back(true)`",
};

const BAD_LENGTH: Fixed = Fixed {
    kind: ErrorKind::InvalidLength,
    operation: OPERATION,
    reason: "a packet's first piece is shorter than an Ethernet header, or it has over 62 pieces",
    remedy: "drop that packet, which is now the batch's first",
};

impl<D: Receives, F: Framing> Socket<D, F> {
    /// Hands the packets of `batch` to the kernel's stack, as if they had just arrived on the port's
    /// interface, and empties the batch. The filter does not see them again.
    ///
    /// The port must have been [opened for this](crate::PortBuilder::give_back). The call needs no
    /// capability and never waits, but it takes a system call for each packet. So let the filter pass what it
    /// can tell apart by itself. [Beside the kernel](crate::manual::how_to::beside_the_kernel#giving-back)
    /// says more.
    ///
    /// ```no_run
    /// use xskit::{Filter, Port, packet::udp};
    ///
    /// let mut port = Port::builder("eth0", Filter::udp_port(53)).give_back(true).open()?;
    /// let socket = &mut port.sockets_mut()[0];
    /// let mut batch = socket.batch(64);
    /// socket.recv(&mut batch)?;
    /// // The name server behind the kernel's socket gets only the queries that are short enough.
    /// batch.retain_mut(|packet| udp::parse(packet).is_ok_and(|query| query.payload.len() <= 512));
    /// socket.give_back(&mut batch)?;
    /// # Ok::<(), xskit::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the port was not opened for this,
    /// [`InvalidLength`](ErrorKind::InvalidLength) for a packet that is shorter than an Ethernet header, or
    /// [`DeviceGone`](ErrorKind::DeviceGone) if someone has deleted the port's tap or switched it off. The
    /// packets that the kernel did not get stay in the batch.
    pub fn give_back(&mut self, batch: &mut Batch<F>) -> Result<()> {
        let resources = self.port_resources.as_deref();
        let Some(way_back) = resources.and_then(|resources| resources.give_back.as_ref()) else {
            return Err(NOT_PREPARED.error());
        };
        batch.region().check_process()?;
        batch.settle_requests()?;
        // The kernel knew that it need not verify such a checksum, but the tap cannot tell it so.
        if way_back.has_unfinished_checksums {
            for pieces in batch.packets_mut() {
                finish_checksum(pieces);
            }
        }
        let mut given = 0;
        let mut result = Ok(());
        for (pieces, hints) in batch.packets().zip(batch.hints()) {
            result = send(way_back, pieces, hints.vlan);
            if result.is_err() {
                break;
            }
            given += 1;
        }
        batch.drop_front(given);
        result.map_err(|error| self.info.locate(error))
    }
}

/// Puts `stripped_tag` back into the packet on the way.
fn send(way_back: &GiveBack, mut pieces: Iter<'_>, stripped_tag: Option<VlanTag>) -> Result<()> {
    let first = pieces.next().unwrap_or_default();
    let count = 3 + pieces.len();
    if first.len() < ETHERNET_LEN || count > MOST_PIECES {
        return Err(BAD_LENGTH.error());
    }
    let tag = stripped_tag.map(VlanTag::to_bytes);
    let (macs, rest) = first.split_at(MACS_LEN);
    let front = [macs, tag.as_slice().as_flattened(), rest];
    let mut slices = [IoSlice::new(&[]); MOST_PIECES];
    for (slice, bytes) in slices.iter_mut().zip(front.into_iter().chain(pieces)) {
        *slice = IoSlice::new(bytes);
    }
    way_back.send(&slices[..count]).map_err(|error| explain(&error))
}

#[cold]
fn explain(error: &io::Error) -> Error {
    if !matches!(error.raw_os_error(), Some(libc::EIO | libc::EBADFD)) {
        return Error::io(OPERATION, error);
    }
    let reason = "someone has deleted the port's tap, or switched it off";
    let remedy = "open the port again, and have your network manager leave `xskit*` alone";
    Error::new(ErrorKind::DeviceGone, OPERATION, reason, remedy)
}
