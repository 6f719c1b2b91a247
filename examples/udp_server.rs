#![forbid(unsafe_code)]
//! A UDP echo server on `net::UdpSocket`, over IPv4 and IPv6, with a task for each queue. Without
//! the capabilities for AF_XDP, or while the interface is busy, it serves through the kernel.
//!
//! With `--take-over` it replaces a running server of the same user, and in copy mode no datagram
//! is lost. Root can name another user whom it trusts with `--take-over-from`. Once the server has
//! been replaced, or on SIGTERM, it answers the datagrams that it holds and exits.
//!
//! `xskit dump` can watch the server. If systemd passes it a socket, it uses that socket.
//!
//! Usage: `udp_server IFACE PORT [--take-over | --take-over-from USER]`

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, spawn_blocking};
use xskit::Want;
use xskit::net::UdpSocket;

const USAGE: &str = "usage: udp_server IFACE PORT [--take-over | --take-over-from USER]";

/// `user` is a name or a number.
fn user_id(user: &str) -> Result<u32, Box<dyn std::error::Error>> {
    if let Ok(id) = user.parse() {
        return Ok(id);
    }
    match nix::unistd::User::from_name(user) {
        Ok(Some(found)) => Ok(found.uid.as_raw()),
        _ => Err(format!("cannot find the user {}; give a number", user.escape_debug()).into()),
    }
}

async fn echo(socket: Arc<UdpSocket>) -> io::Result<()> {
    let mut batch = socket.batch(64);
    loop {
        match socket.recv_batch(&mut batch).await {
            // The socket was drained or replaced, and holds nothing more.
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => return Ok(()),
            received => received?,
        };
        // The payload stays as it is, so the reply is an echo.
        for mut datagram in batch.iter_mut() {
            datagram.reply();
        }
        socket.send_batch(&mut batch).await?;
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, port, flags @ ..] = arguments.as_slice() else { return Err(USAGE.into()) };
    let port: u16 = port.parse()?;
    let builder =
        UdpSocket::builder(interface).fast_path(Want::Preferred).replaceable(true).dumpable(true);
    let builder = match flags {
        [] => builder,
        [flag] if flag == "--take-over" => builder.take_over(true),
        [flag, user] if flag == "--take-over-from" => builder.take_over_from(user_id(user)?),
        _ => return Err(USAGE.into()),
    };
    // From here on SIGTERM no longer kills the process, which would lose what the sockets hold.
    let mut terminate = signal(SignalKind::terminate())?;
    let sockets = match listenfd::ListenFd::from_env().take_udp_socket(0)? {
        Some(from_systemd) => builder.adopt_each_queue(from_systemd)?,
        None => builder.bind_each_queue((Ipv6Addr::UNSPECIFIED, port).into())?,
    };
    let sockets: Vec<_> = sockets.into_iter().map(Arc::new).collect();
    eprintln!("echoing on {interface} in {} mode", sockets[0].mode());
    for fallback in sockets[0].fallbacks() {
        eprintln!("{fallback}");
    }

    let mut tasks = JoinSet::new();
    for socket in &sockets {
        tasks.spawn(echo(Arc::clone(socket)));
    }
    loop {
        tokio::select! {
            _ = terminate.recv() => {
                // Draining one socket drains those of all queues. The call blocks for a moment.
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
