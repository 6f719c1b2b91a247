//! A quinn server on either socket and one core, with quinn clients on their own sockets and the other core.

mod work;

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};
use quinn::crypto::rustls::QuicClientConfig;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::rustls::{self, RootCertStore};
use quinn::{ClientConfig, Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::sleep;
use xskit::net::quinn::QuicServer;
use xskit::testing::VethPair;
use xskit_lab::{Server, cpu, median_by, results};

use self::work::{Done, Work};
use crate::rig::{PORT, command, runtime, serve_until_stopped};

const WARM_UP: Duration = Duration::from_millis(500);
const PHASE: Duration = Duration::from_secs(1);
const MANY: usize = 200;
/// What xskit gives its own socket. quinn leaves the size to its user.
const RECEIVE_BUFFER: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Setting {
    /// The datagrams travel one by one, and GRO may merge them again.
    Cable,
    /// A burst that was sent with GSO arrives as one large packet.
    PlainVeth,
    /// As on a cable, with four queues. xskit has four endpoints, and the clients have changed their ports.
    Moved,
    /// As on a cable. xskit's server has been replaced, and the CPU time of the new one counts too.
    Replaced,
}

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    work: Work,
    connections: usize,
    setting: Setting,
}

const fn case(name: &'static str, work: Work, connections: usize, setting: Setting) -> Case {
    Case { name, work, connections, setting }
}

const CASES: [Case; 9] = [
    case("handshakes", Work::Handshakes, 32, Setting::Cable),
    case("requests", Work::Requests, MANY, Setting::Cable),
    case("sending", Work::ServerSends, MANY, Setting::Cable),
    case("receiving", Work::ServerReceives, MANY, Setting::Cable),
    case("sending", Work::ServerSends, 1, Setting::Cable),
    case("receiving", Work::ServerReceives, 1, Setting::Cable),
    case("receiving whole bursts", Work::ServerReceives, 1, Setting::PlainVeth),
    case("requests, steered", Work::Requests, MANY, Setting::Moved),
    case("requests, draining", Work::Requests, MANY, Setting::Replaced),
];

#[derive(Clone, Copy, PartialEq)]
enum Contestant {
    Quinn,
    Xskit,
}

fn configs() -> (ServerConfig, ClientConfig) {
    let identity = rcgen::generate_simple_self_signed(["xskit.test".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let certificate = identity.cert.der();
    let server = ServerConfig::with_single_cert(vec![certificate.clone()], key.into()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    #[allow(deprecated, reason = "ring is the one provider that the lab builds")]
    let builder = rustls::ClientConfig::builder();
    let mut tls = builder.with_root_certificates(roots).with_no_client_auth();
    tls.resumption = rustls::client::Resumption::disabled();
    (server, ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap())))
}

fn kernel_socket(address: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER).unwrap();
    socket
}

fn quinns_endpoint(config: Option<ServerConfig>, address: SocketAddr) -> Endpoint {
    let socket = kernel_socket(address);
    Endpoint::new(EndpointConfig::default(), config, socket, Arc::new(TokioRuntime)).unwrap()
}

fn our_endpoints(config: ServerConfig, address: SocketAddr, setting: Setting) -> Vec<Endpoint> {
    let restarts = setting == Setting::Replaced;
    let socket = xskit::net::UdpSocket::builder("near0").replaceable(restarts).take_over(restarts);
    let count = if setting == Setting::Moved { 4 } else { 1 };
    let builder = QuicServer::builder(socket).runtimes(vec![Handle::current(); count]);
    let server = builder.bind(address, config).unwrap();
    assert_eq!(server.socket().mode(), xskit::Mode::Native, "{:?}", server.socket().fallbacks());
    server.endpoints().to_vec()
}

async fn accept_all(endpoint: Endpoint, work: Work, done: Done) {
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(work::serve(incoming, work, done.clone()));
    }
}

/// The counts at one moment, as the clients' thread reads them.
struct Reading {
    done: u64,
    client_cpu: f64,
    server_cpu: f64,
    time: Instant,
}

impl Reading {
    fn now(done: &Done) -> Self {
        Self {
            done: done.so_far(),
            client_cpu: cpu::thread_seconds(),
            server_cpu: cpu::other_threads_seconds(),
            time: Instant::now(),
        }
    }
}

/// Units of work for each second of three kinds.
struct Rates {
    per_server_cpu: f64,
    per_both_cpus: f64,
    per_second: f64,
}

async fn measure_phase(done: &Done, work: Work) -> Rates {
    sleep(WARM_UP).await;
    let first = Reading::now(done);
    sleep(PHASE).await;
    let last = Reading::now(done);
    let client_cpu = last.client_cpu - first.client_cpu;
    let server_cpu = last.server_cpu - first.server_cpu;
    let units = (last.done - first.done) as f64 / work.unit().1;
    assert!(units > 0.0, "nothing moves");
    Rates {
        per_server_cpu: units / server_cpu,
        per_both_cpus: units / (server_cpu + client_cpu),
        per_second: units / (last.time - first.time).as_secs_f64(),
    }
}

fn link(setting: Setting) -> VethPair {
    let queues = if setting == Setting::Moved { 4 } else { 1 };
    let veth = VethPair::builder().queues(queues).build().unwrap();
    if setting != Setting::PlainVeth {
        for end in [veth.near(), veth.far()] {
            // veth does GRO only for a peer that has no TSO.
            let line = format!("ethtool -K {} tx-udp-segmentation off tso off gro on", end.name());
            end.namespace().run(|| command(&line)).unwrap();
        }
    }
    veth
}

fn measure(case: Case, contestant: Contestant, core: usize) -> Rates {
    let Case { work, connections, setting, .. } = case;
    let veth = link(setting);
    let (server_config, client_config) = configs();
    let address = (veth.near().ipv4(), PORT).into();
    let done = Done::default();
    let start_server = || {
        let _near = veth.near().namespace().enter().unwrap();
        let config = server_config.clone();
        let done = done.clone();
        Server::start(core, move |control| {
            runtime().block_on(async {
                let endpoints = match contestant {
                    Contestant::Quinn => vec![quinns_endpoint(Some(config), address)],
                    Contestant::Xskit => our_endpoints(config, address, setting),
                };
                for endpoint in endpoints {
                    tokio::spawn(accept_all(endpoint, work, done.clone()));
                }
                serve_until_stopped(&control, std::future::pending::<()>(), sleep).await;
            });
        })
    };
    let mut servers = vec![start_server()];
    let _far = veth.far().namespace().enter().unwrap();
    let any_port = (veth.far().ipv4(), 0).into();
    runtime().block_on(async {
        let mut clients = Vec::new();
        for _ in 0..connections {
            let mut endpoint = quinns_endpoint(None, any_port);
            endpoint.set_default_client_config(client_config.clone());
            clients.push((work::connect(&endpoint, address).await.unwrap(), endpoint));
        }
        if (setting, contestant) == (Setting::Replaced, Contestant::Xskit) {
            // The last handshakes are confirmed meanwhile.
            sleep(Duration::from_millis(50)).await;
            servers.push(start_server());
        }
        let mut tasks = JoinSet::new();
        for (connection, endpoint) in clients {
            if setting == Setting::Moved {
                endpoint.rebind(kernel_socket(any_port)).unwrap();
            }
            tasks.spawn(work::drive(endpoint, connection, work, done.clone()));
        }
        let rates = measure_phase(&done, work).await;
        assert!(tasks.try_join_next().is_none(), "a client has failed");
        rates
    })
}

/// For a profiler, `XSKIT_BENCH_QUIC` names one row by its number, from 0.
pub fn run(rounds: usize, core: usize) {
    let only_row = std::env::var("XSKIT_BENCH_QUIC").ok().map(|row| row.parse().unwrap());
    let mut rows = Vec::new();
    for (index, case) in CASES.into_iter().enumerate() {
        if only_row.is_some_and(|only: usize| only != index) {
            continue;
        }
        let mut figures = Vec::new();
        for _ in 0..rounds {
            figures
                .push([Contestant::Quinn, Contestant::Xskit].map(|who| measure(case, who, core)));
        }
        rows.push(format!(
            "{} | {} | {} | {:.0} | {:.0} | {:.2} | {:.2} | {:.2}",
            case.name,
            case.connections,
            case.work.unit().0,
            median_by(&figures, |[theirs, _]| theirs.per_server_cpu),
            median_by(&figures, |[_, ours]| ours.per_server_cpu),
            median_by(&figures, |[theirs, ours]| ours.per_server_cpu / theirs.per_server_cpu),
            median_by(&figures, |[theirs, ours]| ours.per_both_cpus / theirs.per_both_cpus),
            median_by(&figures, |[theirs, ours]| ours.per_second / theirs.per_second),
        ));
    }
    let heading = "Work | Connections | Unit | quinn's socket, for a CPU-second | xskit's | Ratio \
                   | With the clients' CPU | Ratio of the rates";
    let table = results::table(heading, &rows);
    print!("{table}");
    results::save("quic.md", &table);
}
