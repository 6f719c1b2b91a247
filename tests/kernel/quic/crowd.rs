//! Clients that each keep one stream going, and check what is echoed on it.

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use quinn::{ClientConfig, Connection, ConnectionError, Endpoint, TokioRuntime};
use tokio::runtime::Runtime;
use tokio::sync::Notify;
use xskit::testing::Link;

use super::{address, in_time, runtime};
use crate::rig::{Rig, kernel_socket, numbered, scaled, wait_until};

/// Connections beyond this many share their ports.
const MOST_ENDPOINTS: usize = 50;
/// A client pauses for this long for each client of the crowd, which bounds their load.
const PAUSE_FOR_EACH: Duration = Duration::from_micros(500);
/// Well within the idle timeout.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct Crowd {
    runtime: Runtime,
    far: Link,
    endpoints: Vec<Endpoint>,
    clients: Vec<Arc<Client>>,
}

struct Client {
    connection: Connection,
    /// The index of its endpoint.
    endpoint: usize,
    echoes: AtomicU32,
    /// It makes no pause until it has had this many.
    awaited_echoes: AtomicU32,
    is_awaited: Notify,
    failure: OnceLock<String>,
}

impl Client {
    async fn transfer(&self, pause: Duration) -> anyhow::Result<()> {
        let (mut send, mut recv) = self.connection.open_bi().await?;
        let start = self.connection.stable_id() as u32;
        for number in 0.. {
            let sent = numbered(start.wrapping_add(number));
            send.write_all(&sent).await?;
            let mut echoed = vec![0; sent.len()];
            recv.read_exact(&mut echoed).await?;
            anyhow::ensure!(echoed == sent, "echo {number} differs");
            self.echoes.store(number + 1, Relaxed);
            if number + 1 >= self.awaited_echoes.load(Relaxed) {
                let _ = tokio::time::timeout(pause, self.is_awaited.notified()).await;
            }
        }
        Ok(())
    }
}

fn any_port(far: &Link) -> UdpSocket {
    kernel_socket(far, (far.ipv4(), 0).into())
}

impl Crowd {
    /// Returns once each client has had an echo.
    #[track_caller]
    pub fn connect(rig: &Rig, config: &ClientConfig, count: usize) -> Self {
        Self::connect_to(address(rig), &rig.far, config, count)
    }

    #[track_caller]
    pub fn connect_to(server: SocketAddr, far: &Link, config: &ClientConfig, count: usize) -> Self {
        let runtime = runtime(1);
        let inside = runtime.enter();
        let mut endpoints = Vec::new();
        for _ in 0..count.min(MOST_ENDPOINTS) {
            let socket = any_port(far);
            let endpoint = Endpoint::new(Default::default(), None, socket, Arc::new(TokioRuntime));
            endpoints.push(endpoint.unwrap());
        }
        let slowdown = 1000 / scaled(1000);
        let pause = (PAUSE_FOR_EACH * slowdown * count.max(200) as u32).min(LONGEST_PAUSE);
        let mut clients = Vec::new();
        while clients.len() < count {
            let mut handshakes = Vec::new();
            for endpoint in endpoints.iter().take(count - clients.len()) {
                handshakes
                    .push(endpoint.connect_with(config.clone(), server, "localhost").unwrap());
            }
            for (endpoint, handshake) in handshakes.into_iter().enumerate() {
                let connection = in_time(&runtime, handshake).unwrap();
                let client = Arc::new(Client {
                    connection,
                    endpoint,
                    echoes: 0.into(),
                    awaited_echoes: 0.into(),
                    is_awaited: Notify::new(),
                    failure: OnceLock::new(),
                });
                clients.push(Arc::clone(&client));
                tokio::spawn(async move {
                    let ended = client.transfer(pause).await;
                    client.failure.get_or_init(|| format!("{ended:?}"));
                });
            }
        }
        drop(inside);
        let crowd = Self { runtime, far: far.clone(), endpoints, clients };
        crowd.await_echoes();
        crowd
    }

    /// Returns once each client has had an echo of something that it sent after this call.
    #[track_caller]
    pub fn await_echoes(&self) {
        self.in_groups(|_| {});
    }

    /// Returns once each client has had an echo on its new port.
    #[track_caller]
    pub fn change_ports(&self) {
        let _inside = self.runtime.enter();
        self.in_groups(|endpoint| endpoint.rebind(any_port(&self.far)).unwrap());
    }

    /// Runs `step` on each endpoint, and waits for its clients' echoes. An emulator takes a few at a time.
    #[track_caller]
    fn in_groups(&self, step: impl Fn(&Endpoint)) {
        let size = scaled(MOST_ENDPOINTS as u32).max(1) as usize;
        for (group, endpoints) in self.endpoints.chunks(size).enumerate() {
            for endpoint in endpoints {
                step(endpoint);
            }
            let clients = || self.clients.iter().filter(|client| client.endpoint / size == group);
            for client in clients() {
                client.awaited_echoes.store(client.echoes.load(Relaxed) + 2, Relaxed);
                client.is_awaited.notify_one();
            }
            for client in clients() {
                let has_echo =
                    || client.echoes.load(Relaxed) >= client.awaited_echoes.load(Relaxed);
                wait_until("a client has its echo", || {
                    has_echo() || client.failure.get().is_some()
                });
                assert_eq!(client.failure.get(), None);
            }
        }
    }

    /// Waits until the server has ended every connection, each as `expected`.
    #[track_caller]
    pub fn await_end(self, expected: impl Fn(&ConnectionError) -> bool) {
        for client in &self.clients {
            let ended = in_time(&self.runtime, client.connection.closed());
            assert!(expected(&ended), "{ended:?}");
        }
    }

    #[track_caller]
    pub fn await_reset(self) {
        self.await_end(|ended| *ended == ConnectionError::Reset);
    }

    #[track_caller]
    pub fn await_close(self, reason: &str) {
        self.await_end(|ended| {
            matches!(ended, ConnectionError::ApplicationClosed(close) if close.reason == reason)
        });
    }

    /// Checks that all are well, and closes them.
    #[track_caller]
    pub fn close(self) {
        self.await_echoes();
        for endpoint in &self.endpoints {
            endpoint.close(0_u32.into(), b"");
        }
        for endpoint in &self.endpoints {
            in_time(&self.runtime, endpoint.wait_idle());
        }
    }
}
