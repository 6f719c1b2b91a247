#![forbid(unsafe_code)]
//! An authoritative DNS server for one zone, on hickory's crates. It uses `net::UdpSocket` if an
//! interface is named, and tokio's socket otherwise. It serves UDP only.
//!
//! Usage: `dns_server ZONE_FILE ADDRESS:PORT [IFACE]`

mod server;

use xskit::Want;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let ([_, zone, address] | [_, zone, address, _]) = arguments.as_slice() else {
        return Err("usage: dns_server ZONE_FILE ADDRESS:PORT [IFACE]".into());
    };
    let zone_text = std::fs::read_to_string(zone)?;
    let catalog = server::load(&zone_text)?;
    if let Some(interface) = arguments.get(3) {
        // With a fast path that is only preferred, the socket also works without AF_XDP.
        let builder = xskit::net::UdpSocket::builder(interface).fast_path(Want::Preferred);
        let socket = builder.bind(address.parse()?)?;
        eprintln!("serving on {address} in {} mode", socket.mode());
        for fallback in socket.fallbacks() {
            eprintln!("{fallback}");
        }
        Ok(server::serve(&socket, &catalog).await?)
    } else {
        let socket = tokio::net::UdpSocket::bind(address).await?;
        eprintln!("serving on {address} with tokio's socket");
        Ok(server::serve(&socket, &catalog).await?)
    }
}
