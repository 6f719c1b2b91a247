#![forbid(unsafe_code)]
//! A UDP echo server on `net::UdpSocket`, over IPv4 and IPv6, with a task for each queue. Without
//! the capabilities for AF_XDP, or while the interface is busy, it serves through the kernel.
//!
//! With `--take-over` it replaces a running one, and no datagram is lost. Once it is replaced, or on
//! SIGTERM, it answers what it holds and exits. `xskit dump` can watch it, and it takes its socket from
//! systemd if that passes one.
//!
//! Usage: `udp_server IFACE PORT [--take-over]`

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, spawn_blocking};
use xskit::Want;
use xskit::net::UdpSocket;

async fn echo(socket: Arc<UdpSocket>) -> io::Result<()> {
    let mut batch = socket.batch(64);
    loop {
        match socket.recv_batch(&mut batch).await {
            // It was drained or replaced, and holds nothing more.
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => return Ok(()),
            received => received?,
        };
        batch.iter_mut().for_each(|mut datagram| datagram.reply());
        socket.send_batch(&mut batch).await?;
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let (interface, port, take_over) = match &arguments[..] {
        [_, interface, port] => (interface, port.parse()?, false),
        [_, interface, port, flag] if flag == "--take-over" => (interface, port.parse()?, true),
        _ => return Err("usage: udp_server IFACE PORT [--take-over]".into()),
    };
    let mut terminate = signal(SignalKind::terminate())?;
    let builder = UdpSocket::builder(interface).fast_path(Want::Preferred);
    let builder = builder.replaceable(true).take_over(take_over).dumpable(true);
    let sockets = match listenfd::ListenFd::from_env().take_udp_socket(0)? {
        Some(from_systemd) => builder.adopt_each_queue(from_systemd)?,
        None => builder.bind_each_queue((Ipv6Addr::UNSPECIFIED, port).into())?,
    };
    let sockets: Vec<_> = sockets.into_iter().map(Arc::new).collect();
    eprintln!("echoing on {interface} in {} mode", sockets[0].mode());
    sockets[0].fallbacks().iter().for_each(|fallback| eprintln!("{fallback}"));

    let mut tasks: JoinSet<_> = sockets.iter().cloned().map(echo).collect();
    loop {
        tokio::select! {
            _ = terminate.recv() => {
                let socket = Arc::clone(&sockets[0]);
                spawn_blocking(move || socket.drain()).await?;
            }
            finished = tasks.join_next() => match finished {
                Some(finished) => finished??,
                None => return Ok(()),
            },
        }
    }
}
