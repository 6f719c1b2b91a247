//! QUIC, with unmodified clients on kernel sockets at the far end.
//!
//! This file has what the tests share: a certificate, and a server in this process. `crowd` has the clients.
//! `one_socket` tests `QuinnSocket`; `endpoints`, `restarts` and `http3` test `QuicServer`; and `example` runs
//! `quic_server` in processes of its own.

mod crowd;
mod endpoints;
mod example;
mod http3;
mod one_socket;
mod restarts;

use std::net::SocketAddr;
use std::sync::Arc;

use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use quinn::{ClientConfig, Connection, Endpoint, Incoming, ServerConfig};
use tokio::runtime::{Builder, Runtime};
use xskit::Mode;
use xskit::net::UdpBuilder;
use xskit::net::quinn::QuicServer;
use xskit::testing::VethPair;
use xskit::tokio::Tokio;

use crate::rig::{PATIENCE, PORT, Rig, bind_when_free, unhide_tags};

struct Identity {
    certificate: CertificateDer<'static>,
    key: PrivatePkcs8KeyDer<'static>,
}

impl Identity {
    fn new() -> Self {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        Self { certificate: made.cert.der().clone(), key: made.signing_key.serialize_der().into() }
    }

    fn server(&self) -> ServerConfig {
        let chain = vec![self.certificate.clone()];
        ServerConfig::with_single_cert(chain, self.key.clone_key().into()).unwrap()
    }

    fn client(&self) -> ClientConfig {
        trusting(self.certificate.clone())
    }
}

fn trusting(certificate: CertificateDer<'static>) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add(certificate).unwrap();
    ClientConfig::with_root_certificates(Arc::new(roots)).unwrap()
}

fn with_four_queues(test: impl FnOnce(&Rig)) {
    Rig::with_veth(VethPair::builder().queues(4), Mode::Native, |rig| {
        unhide_tags(&rig.near);
        test(rig);
    });
}

fn address(rig: &Rig) -> SocketAddr {
    (rig.near.ipv4(), PORT).into()
}

fn replaceable(rig: &Rig) -> UdpBuilder<Tokio> {
    crate::net::builder(rig).replaceable(true).take_over(true)
}

/// Its threads go on while the test's own thread waits for something else.
fn runtime(workers: usize) -> Runtime {
    Builder::new_multi_thread().worker_threads(workers).enable_all().build().unwrap()
}

#[track_caller]
fn in_time<T>(runtime: &Runtime, work: impl Future<Output = T>) -> T {
    runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await }).expect("it ends in time")
}

/// A server in this process. Dropping it is like killing it: no connection is closed.
struct Server {
    /// First, so that its tasks are gone before the endpoints are dropped.
    runtime: Runtime,
    quic: QuicServer,
}

impl Server {
    fn start<F>(
        socket: UdpBuilder<Tokio>,
        endpoints: usize,
        config: ServerConfig,
        serve: impl Fn(Incoming) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let runtime = runtime(endpoints);
        let inside = runtime.enter();
        let bind = || QuicServer::bind(socket.clone(), ([0; 8], PORT).into(), config.clone());
        let quic = bind_when_free(bind);
        assert_eq!(quic.endpoints().len(), endpoints);
        for endpoint in quic.endpoints() {
            tokio::spawn(accept_all(endpoint.clone(), serve.clone()));
        }
        drop(inside);
        Self { runtime, quic }
    }

    fn echoing(socket: UdpBuilder<Tokio>, endpoints: usize, identity: &Identity) -> Self {
        Self::start(socket, endpoints, identity.server(), echo)
    }

    /// How many connections each endpoint has.
    fn connections(&self) -> Vec<usize> {
        self.quic.endpoints().iter().map(Endpoint::open_connections).collect()
    }

    fn all_connections(&self) -> usize {
        self.connections().iter().sum()
    }

    #[track_caller]
    fn await_replaced(&self) {
        in_time(&self.runtime, self.quic.replaced());
    }
}

async fn accept_all<F>(endpoint: Endpoint, serve: impl Fn(Incoming) -> F)
where
    F: Future<Output: Send> + Send + 'static,
{
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(serve(incoming));
    }
}

/// Echoes the first stream.
async fn echo(incoming: Incoming) -> anyhow::Result<Connection> {
    let connection = incoming.await?;
    let (mut send, mut recv) = connection.accept_bi().await?;
    tokio::io::copy(&mut recv, &mut send).await?;
    Ok(connection)
}

/// The same, after the client has proven its address.
async fn echo_after_retry(incoming: Incoming) -> anyhow::Result<()> {
    if incoming.remote_address_validated() {
        echo(incoming).await?;
    } else {
        incoming.retry()?;
    }
    Ok(())
}
