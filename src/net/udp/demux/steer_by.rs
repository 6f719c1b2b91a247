//! What decides which of an address's sockets gets a datagram.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::net::udp::OPERATION;
use crate::net::udp::datagrams::MAX_PAYLOAD;

/// What decides which of an address's sockets gets a datagram, for [`UdpBuilder::steer_by`](crate::net::UdpBuilder::steer_by).
///
/// A datagram that comes on the queue of the right socket is received in place, as any other. One that comes on
/// another queue is copied to the right socket. All but [`Queue`](Self::Queue) hold on the kernel's path too.
///
/// # Examples
///
/// ```no_run
/// use xskit::net::{BlockingUdpSocket, SteerBy};
///
/// // Each datagram has its session's number after a byte for its type. Session 5 is served by socket 1.
/// let builder = BlockingUdpSocket::builder("eth0").steer_by(SteerBy::Payload(1..5));
/// let sockets = builder.bind_several("[::]:7777".parse()?, 4)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum SteerBy {
    /// The queue that it came on, as the NIC has chosen. If the queues cannot be dealt out evenly to the sockets,
    /// this is the same as [`Peer`](Self::Peer).
    #[default]
    Queue,
    /// A hash of its source's address and port, and of the port that it is for.
    Peer,
    /// These bytes of its payload, of which there are 1 to 8. They are read as a big-endian number, and that
    /// modulo the number of sockets is the socket's index. A shorter datagram goes by its queue.
    Payload(Range<usize>),
    /// Its QUIC connection id, if that is from [`new_connection_id`](crate::net::Udp::new_connection_id). A client's
    /// first packets go by their queue.
    ///
    /// The id names a process too. So after a take-over the old process
    /// [goes on receiving](crate::manual::how_to::restarts#keeping-state) for its own ids, until it drops its sockets.
    QuicConnectionId,
}

impl SteerBy {
    pub(in crate::net::udp) fn validate(&self) -> Result<()> {
        if let Self::Payload(bytes) = self
            && (!(1..=8).contains(&bytes.len()) || bytes.end > MAX_PAYLOAD)
        {
            let reason = format!("it is to steer by the bytes {bytes:?} of the payload");
            return Err(Error::invalid(OPERATION, reason, "name 1 to 8 bytes that a datagram has"));
        }
        Ok(())
    }
}
