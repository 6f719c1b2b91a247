#![forbid(unsafe_code)]
//! A UDP echo server on every queue, at the interface's addresses. Ping, ARP and all other traffic stay
//! with the kernel.
//!
//! Usage: `tokio_echo IFACE PORT`

use xskit::packet::udp;
use xskit::tokio::AsyncSocket;
use xskit::{Device, Filter, Port};

async fn echo(mut socket: AsyncSocket) -> xskit::Result<()> {
    let mut batch = socket.batch(64);
    loop {
        socket.recv(&mut batch).await?;
        // `reflect` turns a datagram into its own answer, and refuses a damaged one.
        batch.retain_mut(|packet| udp::reflect(packet).is_ok());
        socket.send_all(&mut batch).await?;
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, udp_port] = arguments.as_slice() else {
        return Err("usage: tokio_echo IFACE PORT".into());
    };
    // Only the host's own addresses, or the echo would also answer for hosts that it routes to.
    let addresses = Device::query(interface)?.addresses()?;
    let filter = Filter::udp_to(addresses, udp_port.parse()?);
    let port = Port::builder(interface, filter).open()?;
    eprintln!("echoing on {interface} in {} mode", port.mode());

    // The port has a socket for each queue of the NIC, and every socket must be read.
    let mut tasks = tokio::task::JoinSet::new();
    for socket in port {
        let socket = AsyncSocket::new(socket)?;
        tasks.spawn(echo(socket));
    }
    // The program ends with the first task that panics or fails.
    while let Some(finished) = tasks.join_next().await {
        finished??;
    }
    Ok(())
}
