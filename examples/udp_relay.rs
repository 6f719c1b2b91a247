#![forbid(unsafe_code)]
//! A UDP relay with a socket for each session, as a proxy or a TURN server has.
//!
//! A client's first datagram starts a session, whose socket is connected to the upstream server. So
//! the server sees each client as a port of its own. A session ends when it has been idle in both
//! directions. While the limit on sessions is reached, new clients are ignored.
//!
//! Each session takes a descriptor, so `ulimit -n` must be above the limit on sessions.
//!
//! Usage: `udp_relay IFACE PORT UPSTREAM_ADDRESS:PORT [MAX_SESSIONS [IDLE_SECONDS]]`

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use xskit::net::{Departure, UdpSocket};

const USAGE: &str =
    "usage: udp_relay IFACE PORT UPSTREAM_ADDRESS:PORT [MAX_SESSIONS [IDLE_SECONDS]]";
const LONGEST_DATAGRAM: usize = 65_535;
/// How many of a client's datagrams may wait for its session.
const SESSION_BACKLOG: usize = 64;

/// What all sessions share.
struct Relay {
    interface: String,
    listener: UdpSocket,
    upstream: SocketAddr,
    idle_timeout: Duration,
}

impl Relay {
    /// Relays one client's datagrams, and the answers to them, until the session is idle.
    async fn run_session(
        &self,
        mut from_client: mpsc::Receiver<Vec<u8>>,
        to_client: Departure,
    ) -> io::Result<()> {
        let any_port: SocketAddr = match self.upstream {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        let socket = UdpSocket::bind(&self.interface, any_port).await?;
        socket.connect(self.upstream).await?;

        // Only the part that a datagram fills takes up memory.
        let mut answer = Vec::with_capacity(LONGEST_DATAGRAM);
        loop {
            tokio::select! {
                Some(payload) = from_client.recv() => {
                    socket.send(&payload).await?;
                }
                received = socket.recv_buf(&mut answer) => {
                    received?;
                    self.listener.send_with(&answer, to_client).await?;
                    answer.clear();
                }
                () = tokio::time::sleep(self.idle_timeout) => return Ok(()),
            }
        }
    }
}

async fn serve(relay: Arc<Relay>, max_sessions: usize) -> io::Result<()> {
    let mut sessions: HashMap<SocketAddr, mpsc::Sender<Vec<u8>>> = HashMap::new();
    let mut tasks = JoinSet::new();
    let mut buffer = vec![0; LONGEST_DATAGRAM];
    loop {
        tokio::select! {
            // A session that has ended makes room before the next datagram is read.
            biased;
            Some(finished) = tasks.join_next() => {
                let (client, result) = finished?;
                sessions.remove(&client);
                match result {
                    Ok(()) => eprintln!("the session of {client} was idle"),
                    Err(error) => eprintln!("the session of {client} failed: {error}"),
                }
            }
            received = relay.listener.recv_with(&mut buffer) => {
                let (len, arrival) = received?;
                let client = arrival.source;
                if !sessions.contains_key(&client) {
                    if sessions.len() >= max_sessions {
                        continue;
                    }
                    let (to_session, from_client) = mpsc::channel(SESSION_BACKLOG);
                    sessions.insert(client, to_session);
                    let relay = Arc::clone(&relay);
                    tasks.spawn(async move {
                        (client, relay.run_session(from_client, arrival.reply()).await)
                    });
                }
                // A session that falls behind loses its own datagrams, and holds up no other.
                let _ = sessions[&client].try_send(buffer[..len].to_vec());
            }
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, port, upstream, limits @ ..] = arguments.as_slice() else {
        return Err(USAGE.into());
    };
    let port: u16 = port.parse()?;
    let upstream: SocketAddr = upstream.parse()?;
    let (max_sessions, idle_seconds) = match limits {
        [] => ("1000", "60"),
        [sessions] => (sessions.as_str(), "60"),
        [sessions, seconds] => (sessions.as_str(), seconds.as_str()),
        _ => return Err(USAGE.into()),
    };
    let max_sessions: usize = max_sessions.parse()?;
    let idle_timeout = Duration::from_secs(idle_seconds.parse()?);

    let listener = UdpSocket::bind(interface, (Ipv6Addr::UNSPECIFIED, port)).await?;
    eprintln!("relaying on {interface} in {} mode", listener.mode());
    for fallback in listener.fallbacks() {
        eprintln!("{fallback}");
    }
    let relay = Relay { interface: interface.clone(), listener, upstream, idle_timeout };
    serve(Arc::new(relay), max_sessions).await?;
    Ok(())
}
