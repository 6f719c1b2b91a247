//! The UDP socket as quinn wants it.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ::quinn::udp::{EcnCodepoint, RecvMeta, Transmit};
use ::quinn::{AsyncUdpSocket, UdpPoller};
use ::tokio::runtime::Handle;
use ::tokio::sync::Notify;

use crate::net::udp::{Inbox, RecentBursts};
use crate::net::{Departure, Ecn, MtuDiscovery, UdpSocket};

/// The most datagrams in one of quinn's `Transmit`s, as with the kernel's GSO.
const SEGMENTS: usize = 64;
/// The most in one of its receive buffers. It copies each buffer, which should stay in the cache.
const RECEIVE_SEGMENTS: usize = 16;
/// quinn ends its connections without a word when receiving fails, so that error is held back for this long.
const TIME_TO_CLOSE: Duration = Duration::from_secs(2);

/// A [`UdpSocket`] as quinn's `AsyncUdpSocket`, with ECN, path MTU discovery and batched sending.
///
/// If the socket ends because it is drained or [replaced](crate::net::Udp::replaced), the endpoint has two more
/// seconds in which `close` reaches its peers. Then it stops, and `accept` gives `None`.
///
/// # Examples
///
/// A client. For a server, see [`QuicServer`](super::QuicServer).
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
    role: Role,
}

#[derive(Debug)]
enum Role {
    /// In an endpoint that the user has made.
    Alone {
        /// When quinn is told that receiving has ended.
        fails_at: OnceLock<Instant>,
    },
    /// In a `QuicServer`, which closes the endpoint itself. The connections share their kicks.
    InServer { bursts: RecentBursts, kick_is_due: Arc<Notify> },
}

/// Kicks for a socket until that is dropped. It is woken behind the connections that are ready to run, so
/// one kick sends the datagrams of all of them.
async fn kick_when_due(socket: Weak<QuinnSocket>, is_due: Arc<Notify>) {
    loop {
        is_due.notified().await;
        let Some(socket) = socket.upgrade() else { return };
        socket.socket.handle.kick_put_off();
    }
}

impl Drop for Role {
    fn drop(&mut self) {
        if let Self::InServer { kick_is_due, .. } = self {
            kick_is_due.notify_one();
        }
    }
}

impl QuinnSocket {
    /// Takes charge of `socket`, and stops it from fragmenting, as QUIC demands.
    ///
    /// # Errors
    ///
    /// If the kernel refuses that option.
    pub fn new(socket: UdpSocket) -> io::Result<Self> {
        socket.set_mtu_discovery(MtuDiscovery::Probe)?;
        Ok(Self { socket, role: Role::Alone { fails_at: OnceLock::new() } })
    }

    /// For a [`QuicServer`](super::QuicServer), whose endpoint will run on `runtime`.
    pub(super) fn in_server(socket: UdpSocket, runtime: &Handle) -> io::Result<Arc<Self>> {
        let mut socket = Self::new(socket)?;
        let is_due = Arc::new(Notify::new());
        socket.role =
            Role::InServer { bursts: RecentBursts::new(), kick_is_due: Arc::clone(&is_due) };
        let socket = Arc::new(socket);
        runtime.spawn(kick_when_due(Arc::downgrade(&socket), is_due));
        Ok(socket)
    }

    /// Ready when it is time to tell quinn that receiving has ended.
    fn poll_end(&self, cx: &Context<'_>) -> Poll<()> {
        let Role::Alone { fails_at } = &self.role else { return Poll::Pending };
        self.socket.poll_deadline(cx, *fails_at.get_or_init(|| Instant::now() + TIME_TO_CLOSE))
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
        let bursts =
            if let Role::InServer { bursts, .. } = &self.role { Some(bursts) } else { None };
        let sent = self.socket.handle.send_segments(departure, transmit.contents, segment, bursts);
        if let (Ok(true), Role::InServer { kick_is_due, .. }) = (&sent, &self.role) {
            kick_is_due.notify_one();
        }
        match sent {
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
        let received = self.socket.poll_receive(cx, |inbox: &mut Inbox| {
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
        });
        if let Poll::Ready(Err(error)) = &received
            && error.kind() == io::ErrorKind::ConnectionAborted
        {
            ready!(self.poll_end(cx));
        }
        received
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
