#![forbid(unsafe_code)]
//! A UDP echo that opens as root, and drops every capability before it reads a packet.
//!
//! Usage: `drop_capabilities IFACE PORT`

use xskit::executor::Executor;
use xskit::packet::udp;
use xskit::{Batch, Device, Filter, Port, Socket, privilege};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, interface, udp_port] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: drop_capabilities IFACE PORT".into());
    };
    let filter = Filter::udp_to(Device::query(interface)?.addresses()?, udp_port.parse()?);
    let port = Port::builder(interface, filter).open()?;
    // Before the workers start, since each thread has capabilities of its own.
    privilege::drop_capabilities()?;
    eprintln!("echoing on {interface} with no capabilities");

    let echo = |batch: &mut Batch, socket: &mut Socket| {
        batch.retain_mut(|packet| udp::reflect(packet).is_ok());
        socket.send_all(batch)
    };
    Executor::new().run(port, |_| echo)?;
    Ok(())
}
