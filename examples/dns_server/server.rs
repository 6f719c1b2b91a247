//! Answering DNS queries with hickory, on any UDP socket.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt};
use hickory_server::net::BufDnsStreamHandle;
use hickory_server::net::runtime::TokioTime;
use hickory_server::net::xfer::Protocol;
use hickory_server::proto::op::MessageType;
use hickory_server::proto::serialize::txt::Parser;
use hickory_server::server::{Request, RequestHandler, ResponseHandle};
use hickory_server::store::in_memory::InMemoryZoneHandler;
use hickory_server::zone_handler::{AxfrPolicy, Catalog, ZoneType};

/// The two calls that the server makes. Both sockets have them, with the same types.
pub trait Socket {
    async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)>;
    async fn send_to(&self, payload: &[u8], peer: SocketAddr) -> io::Result<usize>;
}

/// Implements [`Socket`] with each type's own methods of the same names.
macro_rules! sockets {
    ($($socket:ty),+) => {$(
        impl Socket for $socket {
            async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
                <$socket>::recv_from(self, buffer).await
            }

            async fn send_to(&self, payload: &[u8], peer: SocketAddr) -> io::Result<usize> {
                <$socket>::send_to(self, payload, peer).await
            }
        }
    )+};
}

sockets!(tokio::net::UdpSocket, xskit::net::UdpSocket);

/// `text` is a zone file with an `$ORIGIN`.
pub fn load(text: &str) -> Result<Catalog, Box<dyn Error>> {
    let (origin, records) = Parser::new(text, None, None).parse()?;
    let zone: InMemoryZoneHandler =
        InMemoryZoneHandler::new(origin.clone(), records, ZoneType::Primary, AxfrPolicy::Deny)?;
    let mut catalog = Catalog::new();
    catalog.upsert(origin.into(), vec![Arc::new(zone)]);
    Ok(catalog)
}

pub async fn serve(socket: &impl Socket, catalog: &Catalog) -> io::Result<()> {
    // hickory writes its answers to a channel, and not to a socket.
    let (outbox, mut answers) = BufDnsStreamHandle::new(([0; 4], 0).into());
    let mut buffer = [0; 4096];
    loop {
        let (len, peer) = socket.recv_from(&mut buffer).await?;
        let Ok(request) = Request::from_bytes(buffer[..len].to_vec(), peer, Protocol::Udp) else {
            continue;
        };
        // Answering an answer could start an endless exchange with another server.
        if request.metadata.message_type != MessageType::Query {
            continue;
        }
        let handle = ResponseHandle::new(peer, outbox.with_remote_addr(peer), Protocol::Udp);
        catalog.handle_request::<_, TokioTime>(&request, handle).await;
        // The answer is in the channel by now, if there is one, so this does not wait.
        while let Some(Some(answer)) = answers.next().now_or_never() {
            // A client that cannot be reached is no reason to stop.
            let _ = socket.send_to(answer.bytes(), peer).await;
        }
    }
}
