#![forbid(unsafe_code)]
//! The shortest receiver: prints the length of each UDP packet for a port, from every queue.
//!
//! Usage: `receive IFACE PORT`

use xskit::executor::Executor;
use xskit::{Filter, Port};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, interface, udp_port] = arguments.as_slice() else {
        return Err("usage: receive IFACE PORT".into());
    };
    // Packets that the filter does not match stay with the kernel.
    let filter = Filter::udp_port(udp_port.parse()?);
    let port = Port::builder(interface, filter).open()?;
    // The outer closure runs once on each worker thread, and gives that worker's handler.
    Executor::new().run(port, |_worker| {
        |batch, _socket| {
            for packet in batch.iter() {
                println!("{} bytes", packet.len());
            }
            // The executor drops the packets that are left in the batch.
            Ok(())
        }
    })?;
    Ok(())
}
