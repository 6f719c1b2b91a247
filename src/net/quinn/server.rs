//! quinn's endpoints on the sockets of one address.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use ::quinn::{
    ConnectionId, ConnectionIdGenerator, Endpoint, EndpointConfig, ServerConfig, TokioRuntime,
    VarInt,
};
use ::tokio::runtime::Handle;
use ::tokio::time::{sleep, timeout};
use futures_util::future::select;
use quinn_proto::InvalidCid;

use super::QuinnSocket;
use super::keys::{ResetKey, TokenKeys, secret_from};
use crate::diagnostics::counters::Counters;
use crate::error::Error;
use crate::net::udp::CONNECTION_ID_LEN;
use crate::net::{SteerBy, UdpBuilder, UdpSocket};
use crate::tokio::Tokio;

const OPERATION: &str = "bind a QUIC server";
const STEERED: &str = "the socket was bound to steer by connection ids";
/// The endpoints send through one kernel socket. This is about what a socket of their own would give each.
const SEND_BUFFER_FOR_EACH: usize = 128 << 10;
/// A process that was killed leaves many connections to reset. quinn would send one reset in 20 ms.
const RESET_INTERVAL: Duration = Duration::from_micros(100);
/// For a handshake whose first packet has come to become a connection.
const SETTLING_TIME: Duration = Duration::from_millis(100);
/// A closed connection repeats that to its peer for three round trips or so, and at most for this long.
const CLOSING_TIME: Duration = Duration::from_secs(3);

/// quinn endpoints that share one address, each for a core.
///
/// A connection stays with its endpoint when its client changes address. If the socket is
/// [replaceable](UdpBuilder::replaceable), the connection also [stays with its process](crate::manual::how_to::quic#restarts)
/// when another process takes over.
///
/// # Examples
///
/// ```no_run
/// use std::time::Duration;
/// use xskit::net::{UdpSocket, quinn::QuicServer};
///
/// # async fn serve(incoming: quinn::Incoming) {}
/// # async fn example(config: quinn::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let socket = UdpSocket::builder("eth0").replaceable(true).take_over(true);
/// let server = QuicServer::bind(socket, "[::]:4433".parse()?, config)?;
/// for endpoint in server.endpoints().to_vec() {
///     tokio::spawn(async move {
///         while let Some(incoming) = endpoint.accept().await {
///             tokio::spawn(serve(incoming));
///         }
///     });
/// }
/// server.replaced().await;
/// server.drain(Duration::from_secs(600), 0_u32.into(), b"restarting").await;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct QuicServer {
    endpoints: Vec<Endpoint>,
    sockets: Vec<Arc<QuinnSocket>>,
}

/// Settings for a [`QuicServer`].
#[derive(Clone)]
#[must_use]
pub struct QuicServerBuilder {
    socket: UdpBuilder<Tokio>,
    endpoint_config: Option<EndpointConfig>,
    runtimes: Option<Vec<Handle>>,
    seed: Option<Vec<u8>>,
}

/// Gives one endpoint the ids that lead to its socket.
struct IdGenerator(Arc<QuinnSocket>);

impl QuicServer {
    /// Binds `socket`, and gives an endpoint for each worker thread of the caller's tokio runtime. It blocks for as
    /// long as [`UdpBuilder::bind`]. A take-over is final when this returns, so do first whatever else may fail.
    ///
    /// The server makes the key for address validation tokens, in place of the one in `config`.
    ///
    /// # Errors
    ///
    /// `InvalidInput` outside a runtime, and otherwise as for [`UdpBuilder::bind`].
    pub fn bind(
        socket: UdpBuilder<Tokio>,
        address: SocketAddr,
        config: ServerConfig,
    ) -> io::Result<Self> {
        Self::builder(socket).bind(address, config)
    }

    /// For more settings than [`bind`](Self::bind) takes.
    pub fn builder(socket: UdpBuilder<Tokio>) -> QuicServerBuilder {
        let socket = socket.steer_by(SteerBy::QuicConnectionId);
        QuicServerBuilder { socket, endpoint_config: None, runtimes: None, seed: None }
    }

    /// Accept on every one of them: each gets its share of the new connections.
    pub fn endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }

    /// The first endpoint's socket, for its address, mode, fallbacks and options. All the sockets share those.
    pub fn socket(&self) -> &UdpSocket {
        self.sockets[0].get_ref()
    }

    /// Those of all the sockets.
    pub fn counters(&self) -> Counters {
        self.sockets.iter().map(|socket| socket.get_ref().counters()).collect()
    }

    /// Completes once another process has taken over. New connections go to that process, and those that are open
    /// go on here. Call [`drain`](Self::drain) next.
    pub async fn replaced(&self) {
        self.socket().replaced().await;
    }

    /// Waits until the last connection has closed, for at most `deadline`, and then [closes](Self::close) the server.
    /// Go on accepting meanwhile: a handshake may have begun just before the take-over.
    ///
    /// If the new process ends meanwhile, new connections come here again, and the deadline still holds. So have a
    /// supervisor start the next process.
    ///
    /// It closes at once if the new process does not forward QUIC's packets. The runtime must have timers.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the endpoints may have stopped taking new connections.
    pub async fn drain(&self, deadline: Duration, code: VarInt, reason: &[u8]) {
        let last_connection = pin!(async {
            sleep(SETTLING_TIME).await;
            self.wait_idle().await;
            // A connection that one endpoint took while this waited for another is served too.
            self.ignore_new_connections();
            sleep(SETTLING_TIME).await;
            self.wait_idle().await;
        });
        let last_datagram = pin!(self.socket().ended());
        let _ = timeout(deadline, select(last_connection, last_datagram)).await;
        self.close(code, reason).await;
    }

    /// Closes every connection with `code` and `reason`, and waits up to three seconds so that the clients learn of
    /// it. `accept` then gives `None`. The runtime must have timers.
    pub async fn close(&self, code: VarInt, reason: &[u8]) {
        self.ignore_new_connections();
        for endpoint in &self.endpoints {
            endpoint.close(code, reason);
        }
        let _ = timeout(CLOSING_TIME, self.wait_idle()).await;
    }

    /// A client that is refused gives up. One that is ignored tries again, and then reaches the next process.
    fn ignore_new_connections(&self) {
        for endpoint in &self.endpoints {
            endpoint.set_server_config(None);
        }
    }

    async fn wait_idle(&self) {
        for endpoint in &self.endpoints {
            endpoint.wait_idle().await;
        }
    }
}

impl QuicServerBuilder {
    /// Gives an endpoint for each of these runtimes, in their order. That suits a single-threaded runtime on each
    /// core. Accept on each endpoint's own runtime, since a connection runs where it was accepted.
    pub fn runtimes(mut self, runtimes: impl IntoIterator<Item = Handle>) -> Self {
        self.runtimes = Some(runtimes.into_iter().collect());
        self
    }

    /// Settings for every endpoint. The server sets the generator of connection ids and the reset key itself.
    ///
    /// Without this call the settings are quinn's, but for a `min_reset_interval` of 100 µs. Set that in `config` too,
    /// or resetting the clients of a killed process takes long.
    pub fn endpoint_config(mut self, config: EndpointConfig) -> Self {
        self.endpoint_config = Some(config);
        self
    }

    /// Makes the server's keys from `seed` and its address, and not at random. A server that starts afresh after a
    /// crash can then reset the earlier one's connections, whose clients would otherwise wait for their timeout. A
    /// server that takes over inherits its keys all the same.
    ///
    /// The seed must be secret and have at least 16 bytes. Give no two hosts the same seed, since either
    /// could then be made to reset the other's connections.
    pub fn seed(mut self, seed: &[u8]) -> Self {
        self.seed = Some(seed.to_vec());
        self
    }

    /// As [`QuicServer::bind`].
    ///
    /// # Errors
    ///
    /// As for [`QuicServer::bind`], and `InvalidInput` for a seed that is too short.
    pub fn bind(&self, address: SocketAddr, config: ServerConfig) -> io::Result<QuicServer> {
        let runtimes = self.runtime_of_each()?;
        let sockets = self.socket_at(address)?.bind_several(address, runtimes.len())?;
        self.start(sockets, &runtimes, config)
    }

    /// Like [`bind`](Self::bind), for an ordinary socket that is bound already, such as one from systemd.
    ///
    /// # Errors
    ///
    /// As for [`bind`](Self::bind) and [`UdpBuilder::adopt`].
    pub fn adopt(
        &self,
        socket: std::net::UdpSocket,
        config: ServerConfig,
    ) -> io::Result<QuicServer> {
        let runtimes = self.runtime_of_each()?;
        let sockets =
            self.socket_at(socket.local_addr()?)?.adopt_several(socket, runtimes.len())?;
        self.start(sockets, &runtimes, config)
    }

    fn runtime_of_each(&self) -> io::Result<Vec<Handle>> {
        if let Some(runtimes) = &self.runtimes {
            return Ok(runtimes.clone());
        }
        let Ok(current) = Handle::try_current() else {
            let remedy = "call this from a task, or name the `runtimes`";
            return Err(
                Error::invalid(OPERATION, "this thread is in no tokio runtime", remedy).into()
            );
        };
        Ok(vec![current.clone(); current.metrics().num_workers()])
    }

    fn socket_at(&self, address: SocketAddr) -> io::Result<UdpBuilder<Tokio>> {
        let Some(seed) = &self.seed else { return Ok(self.socket.clone()) };
        if seed.len() < 16 {
            let reason = format!("the seed has {} bytes", seed.len());
            return Err(Error::invalid(OPERATION, reason, "give it 16 random bytes or more").into());
        }
        Ok(self.socket.clone().secret(secret_from(seed, address)))
    }

    fn start(
        &self,
        sockets: Vec<UdpSocket>,
        runtimes: &[Handle],
        mut config: ServerConfig,
    ) -> io::Result<QuicServer> {
        sockets[0].enlarge_send_buffer(sockets.len() * SEND_BUFFER_FOR_EACH)?;
        let secret = sockets[0].secret().expect(STEERED);
        config.token_key(Arc::new(TokenKeys::new(secret)));
        let reset_key = Arc::new(ResetKey::new(secret));
        let mut common = self.endpoint_config.clone().unwrap_or_else(|| {
            let mut defaults = EndpointConfig::new(Arc::<ResetKey>::clone(&reset_key));
            defaults.min_reset_interval(RESET_INTERVAL);
            defaults
        });
        common.reset_key(reset_key);

        let mut server = QuicServer { endpoints: Vec::new(), sockets: Vec::new() };
        for (socket, runtime) in sockets.into_iter().zip(runtimes) {
            server.sockets.push(QuinnSocket::in_server(socket, runtime)?);
        }
        server.socket().finish_take_over()?;
        for (socket, runtime) in server.sockets.iter().zip(runtimes) {
            let mut own = common.clone();
            let for_ids = Arc::clone(socket);
            own.cid_generator(move || Box::new(IdGenerator(Arc::clone(&for_ids))));
            let _inside = runtime.enter();
            server.endpoints.push(Endpoint::new_with_abstract_socket(
                own,
                Some(config.clone()),
                Arc::<QuinnSocket>::clone(socket),
                Arc::new(TokioRuntime),
            )?);
        }
        Ok(server)
    }
}

impl fmt::Debug for QuicServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QuicServerBuilder").field("socket", &self.socket).finish_non_exhaustive()
    }
}

impl ConnectionIdGenerator for IdGenerator {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&self.0.get_ref().new_connection_id().expect(STEERED))
    }

    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        if self.0.get_ref().knows_connection_id(id) { Ok(()) } else { Err(InvalidCid) }
    }

    fn cid_len(&self) -> usize {
        CONNECTION_ID_LEN
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}
