//! One long QUIC stream between quinn on either socket and quinn on its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::{ClientConfig, Connection, Endpoint, ServerConfig, TokioRuntime};
use xskit::net::UdpSocket;
use xskit::net::quinn::QuinnSocket;
use xskit::testing::VethPair;

use crate::rig::{PORT, Server, command, cpu, runtime};
use crate::turns::median;

const WARM_UP: Duration = Duration::from_millis(200);
const PHASE: Duration = Duration::from_secs(1);
static BLOCK: [u8; 1 << 16] = [7; _];

fn configs() -> (ServerConfig, ClientConfig) {
    let identity = rcgen::generate_simple_self_signed(["xskit.test".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let server = ServerConfig::with_single_cert(vec![identity.cert.der().clone()], key.into());
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    (server.unwrap(), ClientConfig::with_root_certificates(Arc::new(roots)).unwrap())
}

/// Sends or receives until the connection ends, and tells `moved` of each piece.
async fn stream(connection: &Connection, sends: bool, mut moved: impl FnMut(usize) -> bool) {
    if sends {
        let mut stream = connection.open_uni().await.unwrap();
        let block = bytes::Bytes::from_static(&BLOCK);
        while stream.write_chunk(block.clone()).await.is_ok() && moved(BLOCK.len()) {}
    } else {
        let mut stream = connection.accept_uni().await.unwrap();
        while let Ok(Some(chunk)) = stream.read_chunk(usize::MAX, true).await
            && moved(chunk.bytes.len())
        {}
    }
}

/// Megabytes for each CPU-second of the server, the same for both ends together, and for each second.
fn measure(core: usize, is_ours: bool, server_sends: bool, is_wire: bool) -> [f64; 3] {
    let (veth, (server_config, client_config)) = (VethPair::builder().build().unwrap(), configs());
    let _inside = veth.near().namespace().enter().unwrap();
    if is_wire {
        // As on a cable, the datagrams come one by one, and the receiver may merge them again.
        let peer = || command("ethtool -K far0 tx-udp-segmentation off");
        veth.far().namespace().run(peer).unwrap();
        command("ethtool -K near0 gro on");
    }
    let address = (veth.near().ipv4(), PORT).into();
    let _server = Server::start(core, move |duty| {
        runtime().block_on(async {
            let endpoint = if is_ours {
                let socket = QuinnSocket::new(UdpSocket::builder("near0").bind(address).unwrap());
                let (socket, runtime) = (Arc::new(socket.unwrap()), Arc::new(TokioRuntime));
                Endpoint::new_with_abstract_socket(
                    Default::default(),
                    Some(server_config),
                    socket,
                    runtime,
                )
            } else {
                Endpoint::server(server_config, address)
            };
            let serving = async {
                let connection = endpoint.as_ref().unwrap().accept().await.unwrap().await.unwrap();
                tokio::spawn(async move { stream(&connection, server_sends, |_| true).await });
                std::future::pending::<()>().await;
            };
            duty.race(serving, tokio::time::sleep).await;
        });
    });
    let _far = veth.far().namespace().enter().unwrap();
    runtime().block_on(async {
        let client = Endpoint::client((veth.far().ipv4(), 0).into()).unwrap();
        let connection =
            client.connect_with(client_config, address, "xskit.test").unwrap().await.unwrap();
        let (start, mut bytes, mut before) = (Instant::now(), 0, None);
        let moved = |len| {
            if start.elapsed() >= WARM_UP {
                before.get_or_insert_with(|| (cpu(), Instant::now()));
                bytes += len;
            }
            start.elapsed() < WARM_UP + PHASE
        };
        let streaming = tokio::time::timeout(10 * PHASE, stream(&connection, !server_sends, moved));
        streaming.await.expect("the stream moves");
        let (([own, others], since), after) = (before.unwrap(), cpu());
        let (client, server) = (after[0] - own, after[1] - others);
        [server, server + client, since.elapsed().as_secs_f64()]
            .map(|seconds| bytes as f64 / 1e6 / seconds)
    })
}

pub fn run(rounds: usize, core: usize) {
    println!(
        "| QUIC | MB a CPU-second, quinn's socket | xskit's | Ratio | With the peer's CPU | Of MB a second |"
    );
    println!("|---|---|---|---|---|---|");
    for (name, sends, is_wire) in [
        ("sending", true, false),
        ("receiving", false, false),
        ("receiving, segmented", false, true),
    ] {
        let all: Vec<_> = (0..rounds)
            .map(|_| [false, true].map(|ours| measure(core, ours, sends, is_wire)))
            .collect();
        let [theirs, ours] = [0, 1].map(|at| median(all.iter().map(|it| it[at][0])));
        let [own, both, speed] =
            [0, 1, 2].map(|at| median(all.iter().map(|it| it[1][at] / it[0][at])));
        println!("| {name} | {theirs:.0} | {ours:.0} | {own:.2} | {both:.2} | {speed:.2} |");
    }
}
