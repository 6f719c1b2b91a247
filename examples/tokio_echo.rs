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
        batch.retain_mut(|packet| udp::reflect(packet).is_ok());
        socket.send_all(&mut batch).await?;
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, interface, udp_port] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: tokio_echo IFACE PORT".into());
    };
    let filter = Filter::udp_to(Device::query(interface)?.addresses()?, udp_port.parse()?);
    let port = Port::builder(interface, filter).open()?;
    eprintln!("echoing on {interface} in {} mode", port.mode());
    let mut tasks = tokio::task::JoinSet::new();
    for socket in port {
        tasks.spawn(echo(AsyncSocket::new(socket)?));
    }
    while let Some(finished) = tasks.join_next().await {
        finished??;
    }
    Ok(())
}
