#![forbid(unsafe_code)]
//! A UDP echo server that logs xskit's events to standard error, and serves its counters to Prometheus
//! on the TCP port of the same number.
//!
//! Usage: `prometheus IFACE PORT`, then `curl localhost:PORT/metrics`

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use xskit::net::UdpSocket;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, port] = arguments.as_slice() else {
        return Err("usage: prometheus IFACE PORT".into());
    };
    let port: u16 = port.parse()?;
    // The subscriber comes first, so that it hears the events of the bind.
    tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr).init();
    PrometheusBuilder::new().with_http_listener((Ipv4Addr::LOCALHOST, port)).install()?;

    let socket = UdpSocket::bind(interface, (Ipv6Addr::UNSPECIFIED, port)).await?;
    // Any thread can read the counters. Prometheus gets the values of the latest `export`.
    let counters = socket.counters();
    let interface = interface.clone();
    std::thread::spawn(move || {
        loop {
            counters.export(&[("interface", &interface)]);
            std::thread::sleep(Duration::from_secs(1));
        }
    });

    let mut buffer = [0; 1500];
    loop {
        let (len, peer) = socket.recv_from(&mut buffer).await?;
        socket.send_to(&buffer[..len], peer).await?;
    }
}
