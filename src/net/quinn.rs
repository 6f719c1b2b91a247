//! QUIC through quinn 0.11. Needs the `quinn-0_11` feature.
//!
//! ```no_run
//! use std::sync::Arc;
//! use xskit::net::{UdpSocket, quinn::QuinnSocket};
//!
//! # async fn serve(server: quinn::ServerConfig, config: quinn::EndpointConfig) -> std::io::Result<()> {
//! let socket = QuinnSocket::new(UdpSocket::bind("eth0", "[::]:4433").await?)?;
//! let runtime = Arc::new(quinn::TokioRuntime);
//! let endpoint = quinn::Endpoint::new_with_abstract_socket(config, Some(server), Arc::new(socket), runtime)?;
//! # Ok(()) }
//! ```

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use ::quinn::udp::{EcnCodepoint, RecvMeta, Transmit};
use ::quinn::{AsyncUdpSocket, UdpPoller};

use super::udp::Inbox;
use super::{Departure, Ecn, MtuDiscovery, UdpSocket};

/// The most datagrams in one of quinn's `Transmit`s, as with the kernel's GSO.
const SEGMENTS: usize = 64;
/// The most in one of its receive buffers. It copies each buffer, which should stay in the cache.
const RECEIVE_SEGMENTS: usize = 16;

/// A [`UdpSocket`] as quinn's `AsyncUdpSocket`, with ECN, path MTU discovery and batched sending.
///
/// # Examples
///
/// A client. The [module's example](self) is a server.
///
/// ```no_run
/// use std::sync::Arc;
/// use quinn::{Endpoint, TokioRuntime};
/// use xskit::net::{UdpSocket, quinn::QuinnSocket};
///
/// # async fn example(client: quinn::ClientConfig, config: quinn::EndpointConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let socket = Arc::new(QuinnSocket::new(UdpSocket::bind("eth0", "0.0.0.0:0").await?)?);
/// let endpoint = Endpoint::new_with_abstract_socket(config, None, socket.clone(), Arc::new(TokioRuntime))?;
/// let connection = endpoint.connect_with(client, "192.0.2.7:4433".parse()?, "example.com")?.await?;
/// println!("{:?}, {:?}", connection.rtt(), socket.get_ref().statistics()?);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct QuinnSocket {
    socket: UdpSocket,
}

impl QuinnSocket {
    /// Takes charge of `socket`, and stops it from fragmenting, as QUIC demands.
    ///
    /// # Errors
    ///
    /// If the kernel refuses that option.
    pub fn new(socket: UdpSocket) -> io::Result<Self> {
        socket.set_mtu_discovery(MtuDiscovery::Probe)?;
        Ok(Self { socket })
    }

    /// The socket, for its counters.
    pub fn get_ref(&self) -> &UdpSocket {
        &self.socket
    }
}

impl AsyncUdpSocket for QuinnSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller(self))
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let ecn = Ecn::of(transmit.ecn.map_or(0, |bits| bits as u8));
        let mut departure = Departure::to(transmit.destination).ecn(ecn);
        if let Some(source) = transmit.src_ip {
            departure = departure.source(source);
        }
        let segment = transmit.segment_size.unwrap_or(usize::MAX).max(1);
        match self.socket.handle.send_segments(departure, transmit.contents, segment) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(error),
            // quinn would end the connection on any other error. QUIC recovers from a lost
            // datagram, and path MTU discovery expects a probe that is too long to be lost.
            _ => Ok(()),
        }
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.socket.poll_receive(cx, |inbox: &mut Inbox| {
            let mut count = 0;
            for (buffer, meta) in buffers.iter_mut().zip(metas.iter_mut()) {
                let Some((payload, &first)) = inbox.peek()? else { break };
                let stride = payload.len().min(buffer.len());
                buffer[..stride].copy_from_slice(&payload[..stride]);
                meta.addr = first.source;
                meta.dst_ip = first.reply_source();
                meta.len = stride;
                meta.stride = stride;
                meta.ecn = EcnCodepoint::from_bits(first.ecn as u8);
                inbox.advance();
                // quinn allocates for each buffer, so a run of like datagrams shares one.
                while inbox.has_datagrams()
                    && let Some((payload, arrival)) = inbox.peek()?
                    && *arrival == first
                    && payload.len() == stride
                    && let Some(room) = buffer.get_mut(meta.len..meta.len + stride)
                {
                    room.copy_from_slice(payload);
                    meta.len += stride;
                    inbox.advance();
                }
                count += 1;
                if !inbox.has_datagrams() {
                    break;
                }
            }
            Ok(if count > 0 { Some(count) } else { None })
        })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        SEGMENTS
    }

    fn max_receive_segments(&self) -> usize {
        RECEIVE_SEGMENTS
    }

    fn may_fragment(&self) -> bool {
        false
    }
}

#[derive(Debug)]
struct Poller(Arc<QuinnSocket>);

impl UdpPoller for Poller {
    fn poll_writable(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.0.socket.poll_send_ready(cx)
    }
}
