#![forbid(unsafe_code)]
//! A UDP echo server on `net::UdpSocket`, over IPv4 and IPv6, with a task for each queue. Without
//! the capabilities for AF_XDP, or while the interface is busy, it serves through the kernel.
//!
//! Usage: `udp_server IFACE PORT`

use std::io;
use std::net::Ipv6Addr;

use xskit::Want;
use xskit::net::UdpSocket;

async fn echo(socket: UdpSocket) -> io::Result<()> {
    let mut batch = socket.batch(64);
    loop {
        socket.recv_batch(&mut batch).await?;
        batch.iter_mut().for_each(|mut datagram| datagram.reply());
        socket.send_batch(&mut batch).await?;
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, interface, port] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: udp_server IFACE PORT".into());
    };
    let address = (Ipv6Addr::UNSPECIFIED, port.parse()?).into();
    let sockets =
        UdpSocket::builder(interface).fast_path(Want::Preferred).bind_each_queue(address)?;
    eprintln!("echoing on {interface} in {} mode", sockets[0].mode());
    sockets[0].fallbacks().iter().for_each(|fallback| eprintln!("{fallback}"));
    let mut tasks: tokio::task::JoinSet<_> = sockets.into_iter().map(echo).collect();
    while let Some(finished) = tasks.join_next().await {
        finished??;
    }
    Ok(())
}
