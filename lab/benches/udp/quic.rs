//! One long QUIC stream between quinn on either socket and quinn on its own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::{ClientConfig, Connection, Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use xskit::net::UdpSocket;
use xskit::net::quinn::QuinnSocket;
use xskit::testing::VethPair;
use xskit_lab::{Server, cpu, median_by};

use crate::rig::{PORT, command, runtime, serve_until_stopped};

const WARM_UP: Duration = Duration::from_millis(200);
const PHASE: Duration = Duration::from_secs(1);
static BLOCK: [u8; 1 << 16] = [7; _];

fn configs() -> (ServerConfig, ClientConfig) {
    let identity = rcgen::generate_simple_self_signed(["xskit.test".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let certificate = identity.cert.der();
    let server = ServerConfig::with_single_cert(vec![certificate.clone()], key.into()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    let client = ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();
    (server, client)
}

/// Sends or receives until the connection ends. `moved` is told of each piece, and says whether to go on.
async fn stream(connection: &Connection, sends: bool, mut moved: impl FnMut(usize) -> bool) {
    if sends {
        let mut stream = connection.open_uni().await.unwrap();
        let block = bytes::Bytes::from_static(&BLOCK);
        while stream.write_chunk(block.clone()).await.is_ok() {
            if !moved(BLOCK.len()) {
                break;
            }
        }
    } else {
        let mut stream = connection.accept_uni().await.unwrap();
        while let Ok(Some(chunk)) = stream.read_chunk(usize::MAX, true).await {
            if !moved(chunk.bytes.len()) {
                break;
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    server_sends: bool,
    /// As on a cable, the datagrams come one by one, and the receiver may merge them again.
    is_segmented: bool,
}

const CASES: [Case; 3] = [
    Case { name: "sending", server_sends: true, is_segmented: false },
    Case { name: "receiving", server_sends: false, is_segmented: false },
    Case { name: "receiving, segmented", server_sends: false, is_segmented: true },
];

/// Makes the server's endpoint, within its runtime.
type Bind = fn(ServerConfig, SocketAddr) -> Endpoint;

fn on_quinns_socket(config: ServerConfig, address: SocketAddr) -> Endpoint {
    Endpoint::server(config, address).unwrap()
}

fn on_our_socket(config: ServerConfig, address: SocketAddr) -> Endpoint {
    let socket = UdpSocket::builder("near0").bind(address).unwrap();
    let socket = Arc::new(QuinnSocket::new(socket).unwrap());
    let runtime = Arc::new(TokioRuntime);
    Endpoint::new_with_abstract_socket(EndpointConfig::default(), Some(config), socket, runtime)
        .unwrap()
}

async fn serve_one_client(endpoint: &Endpoint, sends: bool) {
    let incoming = endpoint.accept().await.unwrap();
    let connection = incoming.await.unwrap();
    tokio::spawn(async move { stream(&connection, sends, |_| true).await });
    std::future::pending().await
}

/// The clocks at one moment, as the client's thread reads them.
struct Clocks {
    client_cpu: f64,
    server_cpu: f64,
    time: Instant,
}

impl Clocks {
    fn now() -> Self {
        Self {
            client_cpu: cpu::thread_seconds(),
            server_cpu: cpu::other_threads_seconds(),
            time: Instant::now(),
        }
    }
}

/// Megabytes for each second of three kinds.
struct Megabytes {
    per_server_cpu: f64,
    per_both_cpus: f64,
    per_second: f64,
}

async fn measure_stream(connection: &Connection, sends: bool) -> Megabytes {
    let start = Instant::now();
    let mut bytes = 0;
    let mut after_warm_up = None;
    let moved = |len| {
        if start.elapsed() >= WARM_UP {
            after_warm_up.get_or_insert_with(Clocks::now);
            bytes += len;
        }
        start.elapsed() < WARM_UP + PHASE
    };
    let streaming = tokio::time::timeout(10 * PHASE, stream(connection, sends, moved));
    streaming.await.expect("the stream moves");
    let first = after_warm_up.unwrap();
    let last = Clocks::now();
    let client_cpu = last.client_cpu - first.client_cpu;
    let server_cpu = last.server_cpu - first.server_cpu;
    let megabytes = bytes as f64 / 1e6;
    Megabytes {
        per_server_cpu: megabytes / server_cpu,
        per_both_cpus: megabytes / (server_cpu + client_cpu),
        per_second: megabytes / (last.time - first.time).as_secs_f64(),
    }
}

fn measure(case: Case, bind: Bind, core: usize) -> Megabytes {
    let veth = VethPair::builder().build().unwrap();
    let (server_config, client_config) = configs();
    let _inside = veth.near().namespace().enter().unwrap();
    if case.is_segmented {
        let segment = || command("ethtool -K far0 tx-udp-segmentation off");
        veth.far().namespace().run(segment).unwrap();
        command("ethtool -K near0 gro on");
    }
    let address = (veth.near().ipv4(), PORT).into();
    let _server = Server::start(core, move |control| {
        runtime().block_on(async {
            let endpoint = bind(server_config, address);
            let serving = serve_one_client(&endpoint, case.server_sends);
            serve_until_stopped(&control, serving, tokio::time::sleep).await;
        });
    });
    let _far = veth.far().namespace().enter().unwrap();
    runtime().block_on(async {
        let client = Endpoint::client((veth.far().ipv4(), 0).into()).unwrap();
        let connecting = client.connect_with(client_config, address, "xskit.test").unwrap();
        let connection = connecting.await.unwrap();
        measure_stream(&connection, !case.server_sends).await
    })
}

pub fn run(rounds: usize, core: usize) {
    println!(
        "| QUIC | MB a CPU-second, quinn's socket | xskit's | Ratio | With the peer's CPU | Of MB a second |"
    );
    println!("|---|---|---|---|---|---|");
    for case in CASES {
        let mut figures = Vec::new();
        for _ in 0..rounds {
            let theirs = measure(case, on_quinns_socket, core);
            let ours = measure(case, on_our_socket, core);
            figures.push([theirs, ours]);
        }
        println!(
            "| {} | {:.0} | {:.0} | {:.2} | {:.2} | {:.2} |",
            case.name,
            median_by(&figures, |[theirs, _]| theirs.per_server_cpu),
            median_by(&figures, |[_, ours]| ours.per_server_cpu),
            median_by(&figures, |[theirs, ours]| ours.per_server_cpu / theirs.per_server_cpu),
            median_by(&figures, |[theirs, ours]| ours.per_both_cpus / theirs.per_both_cpus),
            median_by(&figures, |[theirs, ours]| ours.per_second / theirs.per_second),
        );
    }
}
