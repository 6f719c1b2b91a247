#![forbid(unsafe_code)]
//! A UDP echo that opens as root, and drops every capability before it reads a packet.
//!
//! Usage: `drop_capabilities IFACE PORT`

use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::{Batch, Device, Filter, Port, Socket, privilege};

/// Turns each datagram into its own answer, and sends the answers. It drops damaged datagrams.
fn echo(batch: &mut Batch, socket: &mut Socket) -> xskit::Result<()> {
    batch.retain_mut(|packet| udp::reflect(packet).is_ok());
    socket.send_all(batch)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, udp_port] = arguments.as_slice() else {
        return Err("usage: drop_capabilities IFACE PORT".into());
    };
    // Only the host's own addresses, or the echo would also answer for hosts that it routes to.
    let addresses = Device::query(interface)?.addresses()?;
    let filter = Filter::udp_to(addresses, udp_port.parse()?);
    let port = Port::builder(interface, filter).open()?;
    // This comes before the workers start, since each thread has capabilities of its own.
    privilege::drop_capabilities()?;
    eprintln!("echoing on {interface} with no capabilities");

    Executor::new().run(port, |_worker| echo)?;
    Ok(())
}
