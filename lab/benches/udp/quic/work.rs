//! What a client and the server do on their connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use bytes::Bytes;
use quinn::{Connection, Endpoint, Incoming};

static BLOCK: [u8; 1 << 16] = [7; _];
const REQUEST_LEN: usize = 100;
const RESPONSE_LEN: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// Full handshakes, each of whose connections the client closes at once.
    Handshakes,
    /// One at a time on each connection, with a stream for each.
    Requests,
    ServerSends,
    ServerReceives,
}

impl Work {
    /// The name of its unit, and how many of what it counts make one.
    pub fn unit(self) -> (&'static str, f64) {
        match self {
            Self::Handshakes => ("handshakes", 1.0),
            Self::Requests => ("requests", 1.0),
            Self::ServerSends | Self::ServerReceives => ("MB", 1e6),
        }
    }
}

/// Counts handshakes, requests or bytes, at whichever end has had all of one.
#[derive(Clone, Default)]
pub struct Done(Arc<AtomicU64>);

impl Done {
    fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    pub fn so_far(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

async fn send_for_ever(connection: &Connection) -> Result<()> {
    let mut stream = connection.open_uni().await?;
    loop {
        stream.write_chunk(Bytes::from_static(&BLOCK)).await?;
    }
}

async fn receive_for_ever(connection: &Connection, done: &Done) -> Result<()> {
    let mut stream = connection.accept_uni().await?;
    while let Some(chunk) = stream.read_chunk(usize::MAX, true).await? {
        done.add(chunk.bytes.len());
    }
    Ok(())
}

pub async fn serve(incoming: Incoming, work: Work, done: Done) -> Result<()> {
    let connection = incoming.await?;
    match work {
        Work::Handshakes => {
            done.add(1);
            connection.send_datagram(Bytes::from_static(b"done"))?;
            Err(connection.closed().await.into())
        }
        Work::Requests => loop {
            let (mut send, mut recv) = connection.accept_bi().await?;
            recv.read_to_end(REQUEST_LEN).await?;
            send.write_chunk(Bytes::from_static(&BLOCK[..RESPONSE_LEN])).await?;
            send.finish()?;
        },
        Work::ServerSends => send_for_ever(&connection).await,
        Work::ServerReceives => receive_for_ever(&connection, &done).await,
    }
}

pub async fn connect(endpoint: &Endpoint, server: SocketAddr) -> Result<Connection> {
    Ok(endpoint.connect(server, "xskit.test")?.await?)
}

/// It goes on until something fails.
pub async fn drive(
    endpoint: Endpoint,
    mut connection: Connection,
    work: Work,
    done: Done,
) -> Result<()> {
    match work {
        Work::Handshakes => loop {
            // The server has finished its handshake too.
            connection.read_datagram().await?;
            connection.close(0_u32.into(), b"");
            connection = connect(&endpoint, connection.remote_address()).await?;
        },
        Work::Requests => loop {
            let (mut send, mut recv) = connection.open_bi().await?;
            send.write_chunk(Bytes::from_static(&BLOCK[..REQUEST_LEN])).await?;
            send.finish()?;
            recv.read_to_end(RESPONSE_LEN).await?;
            done.add(1);
        },
        Work::ServerSends => receive_for_ever(&connection, &done).await,
        Work::ServerReceives => send_for_ever(&connection).await,
    }
}
